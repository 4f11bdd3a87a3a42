//! The file that leaves pictures out and moves their crops.

use std::fs;

use super::put;
use crate::support::*;

const CHOICES: &str = "subject/.lorakiln-pictures.json";

fn place() -> (Place, String) {
    let place = Place::new();
    put(&place, "subject/wide.png", [640, 32], 0);
    let stored = fs::read_to_string(project("tests/fixtures/version-1/pictures.json")).unwrap();
    (place, stored)
}

#[test]
fn version_1_is_read_however_it_was_saved_and_a_damaged_one_is_named() {
    let (place, stored) = place();
    for text in [stored.clone(), format!("\u{feff}{}", stored.replace('\n', "\r\n"))] {
        fs::write(place.at(CHOICES), text).unwrap();
        let ran = place.run("data subject --resolution 32 --export seen").succeeded();
        let skipped = Vec::from_iter(ran.events.iter().filter(|row| row["skipped"].is_string()));
        assert!(skipped.len() == 1 && skipped[0]["file"] == "03.png");
        // Its green rises from 0 at its left edge.
        assert!(place.pixels("seen/wide.png.png")[1] < 4);
    }
    for (from, to, words) in [
        ("version\": 1", "version\": 2", "a newer lorakiln"),
        ("0.5", "50", "the crop of `wide.png` is not from 0 to 1"),
        ("left_out", "leftout", "unknown field `leftout`"),
    ] {
        fs::write(place.at(CHOICES), stored.replace(from, to)).unwrap();
        let ran = place.run("data subject");
        assert_eq!(ran.status, Some(2));
        ran.said(words);
    }
    fs::write(place.at(CHOICES), stored.replace("03.png", "renamed.png")).unwrap();
    place.run("data subject").succeeded().said("has lost that choice");
}

#[test]
fn a_choice_is_a_change_to_a_stored_run_and_is_then_part_of_it() {
    let (place, stored) = place();
    place.run(&format!("{TRAIN} --steps 1")).succeeded();
    fs::write(place.at(CHOICES), stored).unwrap();
    let continued = place.run(&format!("{TRAIN} --steps 2 --continue")).succeeded();
    continued.said("wide.png` has another crop");
    continued.said("03.png` is gone");
    assert_eq!(place.run(&format!("{TRAIN} --steps 3")).succeeded().steps(), [3]);
}
