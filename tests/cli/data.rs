//! What `lorakiln data` says would be trained on.

mod choices;
mod folders;
mod kohya;
mod resuming;

use std::fs;

use image::{GrayImage, Luma, Rgb, RgbImage};
use serde_json::{Value, json};

use crate::support::*;

fn put(place: &Place, name: &str, [width, height]: [u32; 2], shade: u8) {
    fs::create_dir_all(place.at(name).parent().unwrap()).unwrap();
    RgbImage::from_fn(width, height, |x, _| Rgb([shade, (255 * x / width) as u8, 0]))
        .save(place.at(name))
        .unwrap();
}

/// Each file, and these of its fields or else why it was skipped.
fn rows(ran: &Ran, fields: &[&str]) -> Value {
    let row = |row: &Value| {
        let values = row
            .get("skipped")
            .cloned()
            .unwrap_or_else(|| fields.iter().map(|field| row[field].clone()).collect());
        (row["file"].as_str().unwrap().to_owned(), values)
    };
    Value::Object(ran.events.iter().map(row).collect())
}

#[test]
fn every_file_is_accounted_for_and_what_looks_wrong_is_said() {
    let place = Place::new();
    for (name, size, shade) in [
        ("a.b c.tif", [128, 64], 1),
        ("5_dog/猫.PNG", [64, 64], 2),
        ("copy.png", [64, 64], 2),
        ("deep/listed.png", [16, 16], 3),
    ] {
        put(&place, &format!("d/{name}"), size, shade);
    }
    for (name, text) in [
        ("a.b c.caption", "own"),
        ("orphan.txt", "unused"),
        ("empty.jpg", ""),
        (
            "deep/metadata.jsonl",
            "{\"file_name\": \"listed.png\", \"text\": \"listed\"}\r\n\n{\"file_name\": \"gone.png\"}",
        ),
    ] {
        fs::write(place.at("d").join(name), text).unwrap();
    }
    let ran = place.run("data d --resolution 64 --export seen").succeeded();
    let expected = json!({
        "a.b c.tif": ["own", 1, [88, 40]], "5_dog/猫.PNG": ["dog", 5, [64, 64]], "copy.png": ["", 1, [64, 64]],
        "deep/listed.png": ["listed", 1, [64, 64]], "empty.jpg": "is empty",
    });
    assert_eq!(rows(&ran, &["caption", "repeats", "bucket"]), expected);
    for text in [
        "1 of 4 pictures have no caption",
        "2 files are duplicates",
        "listed.png` by 4.0 times",
        "1 caption files are not used",
        "gone.png",
    ] {
        ran.said(text);
    }
    assert_eq!(image::image_dimensions(place.at("seen/a.b c.tif.png")).unwrap(), (88, 40));
    place.run("data d --export d/seen").said("its copies would be trained on");
}

#[test]
fn a_dataset_toml_has_its_resolutions_regularization_metadata_and_masks() {
    let place = Place::new();
    for name in ["a/1.png", "a/2.png", "a/3.png", "a/inner/4.png", "class/1.png", "class/2.png"] {
        put(&place, name, [96, 64], name.as_bytes()[name.len() - 5]);
    }
    fs::create_dir(place.at("masks")).unwrap();
    GrayImage::from_fn(48, 32, |x, _| Luma([255 * u8::from(x < 24)]))
        .save(place.at("masks/1.bmp"))
        .unwrap();
    GrayImage::new(9, 40).save(place.at("masks/2.png")).unwrap();
    fs::write(place.at("listed.json"), r#"{"3": {"caption": "three", "tags": "a, b"}}"#).unwrap();
    let text = "[[datasets]]\nresolution = 32\n[[datasets.subsets]]\nimage_dir = 'a'\nconditioning_data_dir = 'masks'\nnum_repeats = 2\nclass_tokens = 'sks'
        [[datasets.subsets]]\nimage_dir = 'class'\nis_reg = true\nnum_repeats = 4\nclass_tokens = 'dog'";
    fs::write(place.at("sets.toml"), text).unwrap();
    let ran = place.run("data sets.toml --masked_loss --export seen").succeeded();
    let expected = json!({
        "a/1.png": ["sks", 2, true], "a/3.png": ["sks", 2, false], "class/1.png": ["dog", 4, false],
        "a/2.png": format!("has a mask, `masks{}2.png`, that is 9 × 40, which is another shape", std::path::MAIN_SEPARATOR),
        "a/inner/4.png": "is in a subfolder, and the config names none",
        "class/2.png": "is beyond as many regularization pictures as there are others",
    });
    assert_eq!(rows(&ran, &["caption", "repeats", "masked"]), expected);
    let mask = image::open(place.at("seen/a/1.png.mask.png")).unwrap().into_luma8();
    assert_eq!([mask[(10, 5)], mask[(22, 5)]], [Luma([255]), Luma([0])]);

    let ran = place
        .run("data a --in_json listed.json --dataset_repeats 7 --resolution 48,32")
        .succeeded();
    let rows = rows(&ran, &["caption", "repeats", "bucket"]);
    assert_eq!(
        [&rows["3.png"], &rows["1.png"]],
        [&json!(["three, a, b", 7, [48, 32]]), &json!("is not in the metadata file")]
    );
}
