//! Which references `lorakiln data` finds for each picture. No model is needed for that.

use std::fs;

use serde_json::{Value, json};

use super::put;
use crate::support::*;

/// Each file with its references' names, or else why it was left out.
fn pairs(ran: &Ran) -> Value {
    let row = |row: &Value| {
        let references = row["references"].as_array().into_iter().flatten();
        let names = references.map(|reference| reference["file"].clone()).collect();
        (row["file"].as_str().unwrap().to_owned(), row.get("skipped").cloned().unwrap_or(names))
    };
    Value::Object(ran.events.iter().map(row).collect())
}

fn put_all(place: &Place, names: &str) {
    for (shade, name) in (0..).zip(names.split_whitespace()) {
        put(place, name, [32, 32], shade);
    }
}

#[test]
fn both_layouts_pair_up_and_all_that_does_not_is_named() {
    let place = Place::new();
    put_all(
        &place,
        "d/a.jpg d/one/a_1.png d/one/a_0000.png two/a.webp d/x/b.png d/one/x/b.jpg d/single.png \
         d/twice.png d/one/twice.png d/one/twice.jpg d/cut.png d/one/cut.png d/text.png two/stray.png",
    );
    let whole = fs::read(place.at("d/one/cut.png")).unwrap();
    fs::write(place.at("d/one/cut.png"), &whole[..whole.len() - 30]).unwrap();
    fs::write(place.at("two/text.png"), "not a picture").unwrap();

    let command = "data d --references d/one --references two --resolution 32 --caption edit";
    let ran = place.run(command).succeeded();
    let mut found = pairs(&ran);
    for (name, flaw) in [("one/cut.png", "is damaged"), ("two/text.png", "is not a JPEG")] {
        let said = found.as_object_mut().unwrap().remove(name).unwrap();
        assert!(said.as_str().unwrap().starts_with(&format!("is a reference, and {flaw}")));
    }
    let rival = "is one of several references for the same place, so only one may stay";
    let expected = json!({
        "a.jpg": ["one/a_0000.png", "one/a_1.png", "two/a.webp"],
        "x/b.png": ["one/x/b.jpg"],
        "single.png": "has no reference in `d/one`, `two`",
        "twice.png": "has several references for the same place",
        "one/twice.png": rival,
        "one/twice.jpg": rival,
        "cut.png": "has a reference that cannot be used",
        "text.png": "has a reference that cannot be used",
        "two/stray.png": "is a reference for no picture",
    });
    assert_eq!(found, expected);
    ran.said("nothing in `two`, and so fewer references: `d/cut.png`, `d/x/b.png`");

    let kept = place.run(&format!("{command} --set pictures.keep_unpaired=true")).succeeded();
    assert_eq!(pairs(&kept)["single.png"], json!([]));
    kept.said("`d/single.png` has no reference, and will be trained on without one");
}

#[test]
fn a_list_names_references_anywhere_and_a_table_among_the_pictures_only_inside() {
    let place = Place::new();
    put_all(&place, "d/a.png d/b.png d/c.png d/from/a.png d/from/a2.png far/b.png");
    let lines = [
        json!({"image_path": "a.png", "caption": "one", "control_path_10": "from/a2.png", "control_path_2": "from/a.png"}),
        json!({"image_path": place.at("d/b.png"), "caption": "two", "control_path": "far/b.png"}),
        json!({"image_path": "d/c.png", "caption": "three"}),
    ];
    fs::write(place.at("d/metadata.jsonl"), lines.map(|line| format!("{line}\n")).concat())
        .unwrap();

    let listed = pairs(&place.run("data d/metadata.jsonl --resolution 32").succeeded());
    assert_eq!(listed["a.png"], json!(["from/a.png", "from/a2.png"]));
    let absolute = place.at("d/b.png").to_str().unwrap().replace('\\', "/");
    assert_eq!((&listed[absolute], &listed["c.png"]), (&json!(["far/b.png"]), &json!([])));

    let beside = pairs(&place.run("data d --resolution 32").succeeded());
    assert_eq!((&beside["a.png"], beside.as_object().unwrap().len()), (&listed["a.png"], 3));
    assert!(beside["b.png"].as_str().unwrap().contains("a reference outside its folder"));

    let ran = place.run("data d/metadata.jsonl --model model").succeeded();
    assert_eq!(pairs(&ran)["a.png"], json!([]));
    ran.said("2 pictures have references in the metadata");
}

#[test]
fn under_musubis_conventions_a_picture_needs_a_caption_file_which_is_read_whole() {
    let place = Place::new();
    put_all(&place, "d/a.png d/b.png r/a_0.png r/b.png");
    fs::write(place.at("d/a.txt"), "one\ntwo").unwrap();
    let ran = place.run("data d --references r --set pictures.conventions=musubi").succeeded();
    let uncaptioned = "has no caption file, which musubi-tuner asks for";
    assert_eq!(pairs(&ran), json!({"a.png": ["r/a_0.png"], "b.png": uncaptioned}));
    assert_eq!(ran.events[1]["caption"], "one\ntwo");
}

#[test]
fn an_export_shows_a_pair_cropped_alike_and_another_shape_in_its_own_bucket() {
    let place = Place::new();
    put(&place, "d/a.png", [192, 64], 1);
    put(&place, "r/a_0.png", [192, 64], 1);
    put(&place, "r/a_1.png", [64, 64], 2);
    let ran = place.run("data d --references r --resolution 64 --export seen").succeeded();
    let seen = place.contents("seen");
    assert_eq!(seen["a.png.png"], seen["a.png.reference0.png"]);
    assert_eq!(image::image_dimensions(place.at("seen/a.png.reference1.png")).unwrap(), (64, 64));
    let first = json!({"file": "r/a_0.png", "size": [192, 64], "bucket": ran.events[0]["bucket"]});
    assert_eq!(ran.events[0]["references"][0], first);
}

#[test]
fn folders_that_cannot_be_meant_are_refused() {
    let place = Place::new();
    put_all(&place, "d/a.png r/a.png other/b.png");
    for (flags, cause) in [
        ("--references other", "holds a reference for none of the pictures"),
        ("--references missing", "`missing`"),
        ("--references d", "is given for the pictures and for their references"),
        ("--references r --references ./r", "is given twice"),
        ("--references r --export r/seen", "export to another folder"),
        ("--references r --model model", "takes no references"),
        (&"--references r ".repeat(11), "from 0 to 10"),
    ] {
        let ran = place.run(&format!("data d {flags}"));
        assert_eq!(ran.status, Some(2), "{flags}");
        ran.said(cause);
    }
}
