//! Pictures with references.

mod pairs;

use std::fs;

use image::{Rgb, RgbImage};
use lorakiln::{DeviceName, Event, SampleConfig};

use crate::support::*;

const EDIT: &str =
    "train --model klein --data after --caption a+hat --resolution 32 --rank 2 --lr 1e-2 --batch 2";

/// A picture that no crop or flip leaves as it was.
fn put(place: &Place, name: &str, [width, height]: [u32; 2], shade: u8) {
    fs::create_dir_all(place.at(name).parent().unwrap()).unwrap();
    let colour = |x, y| Rgb([shade, (255 * x / width) as u8, (255 * y / height) as u8]);
    RgbImage::from_fn(width, height, colour).save(place.at(name)).unwrap();
}

/// A tiny klein, and four pictures with references: of their shape, of another, and both.
fn with_pairs() -> Place {
    let place = Place::new();
    copy(&project("tests/fixtures/families/klein"), &place.at("klein"));
    for (shade, name) in (0..).zip(["a", "b", "c", "d"]) {
        put(&place, &format!("after/{name}.png"), [40, 32], 60 * shade);
    }
    for (shade, name) in (0..).zip(["a", "b", "d_0"]) {
        put(&place, &format!("before/{name}.png"), [80, 64], 255 - 60 * shade);
    }
    put(&place, "before/c.png", [32, 96], 7);
    put(&place, "before/d_1.png", [96, 32], 9);
    place
}

fn losses(ran: &Ran, event: &str) -> Vec<f64> {
    ran.of(event).iter().map(|event| event["loss"].as_f64().unwrap()).collect()
}

fn size(place: &Place, name: &str) -> (u32, u32) {
    image::image_dimensions(place.at(name)).unwrap()
}

#[test]
fn references_reach_the_steps_the_held_out_loss_and_the_previews() {
    let place = with_pairs();
    let config = "lorakiln_config_version = 1
        pictures = { references = 'before', reference_fit = 'own', flip = true, random_crop = true }
        loss.preservation = 1.0
        samples.prompts = [{ prompt = 'a hat', steps = 1, references = ['before/c.png'] }]";
    fs::write(place.at("run.toml"), config).unwrap();
    let train = |name: &str| {
        let flags = "run.toml --steps 2 --held-out 0.25 --set samples.skip_first=false";
        let ran = place.run(&format!("{EDIT} {flags} --out {name}.safetensors")).succeeded();
        let first_preview = place.contents(&format!("{name}-samples")).pop_first().unwrap().1;
        (losses(&ran, "step")[0], losses(&ran, "held_out")[0], first_preview)
    };
    let first = train("first");
    assert_eq!(size(&place, "first-samples/step00000000-1.png"), (32, 48));
    assert_eq!(train("again"), first);

    for name in place.names("before") {
        let name = format!("before/{name}");
        put(&place, &name, size(&place, &name).into(), 128);
    }
    let other = train("other");
    assert!(other.0 != first.0 && other.1 != first.1 && other.2 != first.2);
}

#[test]
fn a_run_resumes_wherever_its_references_lie_but_not_with_others() {
    let place = with_pairs();
    let run = |flags: &str| place.run(&format!("{EDIT} --schedule constant {flags}")).succeeded();
    let train = |flags: &str| run(&format!("--out lora.safetensors {flags}"));
    let whole = losses(&run("--references before --steps 2 --out whole.safetensors"), "step");
    train("--references before --steps 1");
    fs::rename(place.at("before"), place.at("after/moved")).unwrap();
    assert_eq!(losses(&train("--references after/moved --steps 2"), "step"), whole[1..]);

    put(&place, "after/moved/d_1.png", [96, 32], 10);
    let changed = train("--references after/moved --steps 3");
    changed.said("`after/d.png` has another reference in `after/moved/d_1.png`");
    assert_eq!(changed.steps(), [1, 2, 3]);
}

#[test]
fn the_first_reference_gives_a_picture_its_size() {
    let place = with_pairs();
    put(&place, "odd.png", [75, 50], 1);
    let sample = "sample --model klein --prompt a+hat --steps 1 --out x.png --reference odd.png";
    for (flags, expected) in [
        ("--reference before/c.png", (64, 48)),
        ("--reference-resolution 42", (48, 32)),
        ("--size 32x48", (32, 48)),
    ] {
        place.run(&format!("{sample} {flags}")).succeeded();
        assert_eq!(size(&place, "x.png"), expected, "{flags}");
    }
}

#[test]
fn a_program_draws_in_the_models_own_steps_if_it_asks_to() {
    let place = with_pairs();
    edit(&place.at("klein/model_index.json"), "\"is_distilled\": false", "\"is_distilled\": true");
    let mut config = SampleConfig::new(place.at("klein"), "a hat", place.at("x.png"));
    config.size = Some((32, 32));
    config.hardware.device = Some(DeviceName::CPU);
    let steps = |config: &SampleConfig| {
        let mut steps = 0;
        let count = |event: &Event| {
            let event = serde_json::to_value(event).unwrap();
            steps += usize::from(event["task"] == "drawing");
        };
        lorakiln::sample(config, count).unwrap();
        steps
    };
    assert_eq!(steps(&config), 20);
    config.prefers_model_steps = true;
    assert_eq!(steps(&config), 4);
}

#[test]
fn references_that_cannot_be_used_are_refused_before_any_work() {
    let place = with_pairs();
    fs::write(place.at("text.png"), "no picture").unwrap();
    let sample = "sample --prompt a+hat --out x.png --model";
    let train = format!("{EDIT} --out lora.safetensors");
    for (words, cause) in [
        (format!("{sample} model --reference before/a.png"), "use FLUX.1 Kontext or FLUX.2 klein"),
        (format!("{TRAIN} --references before"), "klein"),
        (
            format!("{TRAIN} --sample-prompt a --sample-reference before/a.png"),
            "takes no references",
        ),
        (format!("{sample} klein --reference text.png"), "`text.png` is not a JPEG"),
        (format!("{sample} klein --reference-resolution 64"), "add --reference"),
        (format!("{sample} klein {}", "--reference before/a.png ".repeat(11)), "from 0 to 10"),
        (
            format!("{train} --sample-prompt a --sample-reference gone.png"),
            "`gone.png` cannot be read",
        ),
        (format!("{train} --sample-reference before/a.png"), "add --sample-prompt"),
        (
            "sample --model klein --prompt a --reference before/a.png --out before/a.png".into(),
            "input",
        ),
    ] {
        let ran = place.run(&words);
        assert_eq!(ran.status, Some(2), "{words}");
        ran.said(cause);
    }
}
