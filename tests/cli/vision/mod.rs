//! `caption`, `score`, `data --vet` and `train --score`. `scripts/reference/vision_networks.py` wrote the tiny
//! networks, and what transformers and timm make of the pictures.

mod captions;
mod networks;
mod published;
mod scores;

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use crate::support::*;

const ASK: &str = "caption pictures --model smolvlm --max-tokens 12";

/// With each tiny network and the five `pictures`.
fn place() -> Place {
    let place = Place::new();
    copy(&project("tests/fixtures/vision"), &place.at(""));
    place
}

fn expected(name: &str) -> Value {
    serde_json::from_slice(&fs::read(project("tests/fixtures/vision").join(name)).unwrap()).unwrap()
}

/// The `field` of each row that has it, by its file's name.
fn by_file(ran: &Ran, field: &str) -> BTreeMap<String, Value> {
    let entry = |row: &Value| {
        let name = row["file"].as_str()?.rsplit(['/', '\\']).next()?;
        Some((name.to_owned(), row.get(field)?.clone()))
    };
    ran.events.iter().filter_map(entry).collect()
}

fn numbers(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

/// Demands that each picture's list be within `limit` of the expected one, in every number.
#[track_caller]
fn assert_near(found: &BTreeMap<String, Value>, expected: &Value, limit: f32) {
    assert_eq!(found.len(), expected.as_object().unwrap().len());
    for (name, list) in found {
        let [found, expected] = [list, &expected[name]].map(numbers);
        assert_eq!(found.len(), expected.len());
        let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(error <= limit, "{name} is off by {error}");
    }
}

#[track_caller]
fn refused(place: &Place, words: &str, text: &str) {
    let ran = place.run(words);
    assert_eq!(ran.status, Some(2), "{}", ran.stderr);
    ran.said(text);
}
