//! The real SmolVLM-256M and DINOv2, which are downloaded by name, on scikit-image's photographs.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use image::codecs::jpeg::JpegEncoder;
use image::imageops::FilterType;
use serde_json::json;

use super::*;

const SMOLVLM: &str = "--model HuggingFaceTB/SmolVLM-256M-Instruct --tiles 1";

/// Their folder. Its absence is announced.
fn photographs() -> Option<PathBuf> {
    let folder = std::env::var_os("LORAKILN_PHOTOGRAPHS").map(PathBuf::from);
    if folder.is_none() {
        // Written past the test harness, which would swallow it.
        let warning = b"\n*** NOT TESTED ON THE PUBLISHED MODELS. Run scripts/test. ***\n";
        std::io::stderr().write_all(warning).unwrap();
    }
    folder
}

/// Puts the photographs that `names` has as its keys in the folder `photos`.
fn bring(place: &Place, from: &Path, names: &Value) {
    fs::create_dir(place.at("photos")).unwrap();
    for name in names.as_object().unwrap().keys() {
        copy(&from.join(name), &place.at("photos").join(name));
    }
}

/// With the hub in reach. Its files are kept from one run of the tests to the next.
fn online(mut command: Command) -> Command {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hf");
    command.env("HF_HOME", home).env_remove("HF_HUB_OFFLINE");
    command
}

/// With a cache of its own, so that all features are computed here and now.
fn run(place: &Place, words: &str) -> Ran {
    let mut command = online(place.lorakiln(words));
    command.env("LORAKILN_CACHE", place.at("cache"));
    watch(command, |_, _| ()).succeeded()
}

#[test]
fn captions_equal_transformers_token_for_token() {
    let Some(photographs) = photographs() else { return };
    let expected = &expected("published.json")["tokens"];
    let place = Place::new();
    bring(&place, &photographs, expected);
    let ran = run(&place, &format!("caption photos {SMOLVLM} --max-tokens 32"));
    assert_eq!(json!(by_file(&ran, "tokens")), *expected);
    let caption = fs::read_to_string(place.at("photos/chelsea.txt")).unwrap();
    assert_eq!(caption, "In this image we can see a cat.\n");
}

#[cfg(target_os = "linux")]
#[test]
fn a_caption_is_the_same_on_a_card_that_is_smaller_than_the_model() {
    use crate::card;
    let Some((photographs, place)) = photographs().zip(card::place()) else { return };
    let expected = json!({ "chelsea.png": expected("published.json")["tokens"]["chelsea.png"] });
    bring(&place, &photographs, &expected);
    let words = format!("caption photos {SMOLVLM} --device vulkan");
    let run = card::watch_card(online(card::card_command(&place, "256", &words)), |_, _| ());
    let ran = run.ran.succeeded();
    ran.said("stream their weights");
    assert_eq!(json!(by_file(&ran, "tokens")), expected);
    let forecast = ran.of("plan")[0]["vram_bytes"].as_f64().unwrap() / f64::from(1 << 20);
    assert!(run.refused == 0 && run.peak_mib <= forecast && forecast <= 256.0, "{}", ran.stderr);
}

#[test]
fn features_agree_with_transformers() {
    let Some(photographs) = photographs() else { return };
    let expected = &expected("published.json")["features"];
    let place = Place::new();
    bring(&place, &photographs, expected);
    assert_near(
        &by_file(&run(&place, "score --data photos photos --features"), "features"),
        expected,
        1e-3,
    );
}

#[test]
fn vetting_names_the_planted_pictures_and_no_others() {
    let Some(photographs) = photographs() else { return };
    let open = |name: &str| image::open(photographs.join(name)).unwrap();
    let [left, right] = ["motorcycle_left.png", "motorcycle_right.png"].map(open);
    let mirrored = left.fliph();
    let front = right.crop_imm(300, 60, 440, 420);
    let pictures = [
        ("whole.png", left.clone()),
        ("mirrored.png", mirrored.clone()),
        ("front.png", front.clone()),
        ("rear.png", right.crop_imm(40, 100, 400, 380)),
        ("tank.png", mirrored.crop_imm(170, 90, 300, 280)),
        ("resized.png", front.resize(200, 200, FilterType::Triangle)),
        ("cropped.png", left.crop_imm(50, 15, 670, 450)),
        ("blurred.png", right.fliph().crop_imm(0, 60, 440, 420).blur(2.5)),
        ("stranger.png", open("chelsea.png")),
    ];
    let place = Place::new();
    fs::create_dir(place.at("photos")).unwrap();
    pictures
        .iter()
        .for_each(|(name, picture)| picture.save(place.at("photos").join(name)).unwrap());
    let file = fs::File::create(place.at("photos/recompressed.jpg")).unwrap();
    JpegEncoder::new_with_quality(file, 25).encode_image(&mirrored.to_rgb8()).unwrap();
    let before = place.contents("photos");

    let found = by_file(&run(&place, "data photos --vet"), "findings");
    let brief = |finding: &Value| json!([finding["kind"], finding["of"]]);
    let named = found
        .iter()
        .flat_map(|(name, all)| all.as_array().unwrap().iter().map(move |one| (name, brief(one))));
    let expected = json!([
        ["blurred.png", ["blurred", null]],
        ["cropped.png", ["near_duplicate", "whole.png"]],
        ["recompressed.jpg", ["near_duplicate", "mirrored.png"]],
        ["resized.png", ["near_duplicate", "front.png"]],
        ["stranger.png", ["stranger", null]],
    ]);
    assert_eq!((found.len(), json!(Vec::from_iter(named))), (10, expected));
    assert!(place.contents("photos") == before);
}

/// Doodle's VAE gives a picture back so soft that its file is no nearer to a copy than 0.75.
#[test]
fn likeness_rises_on_doodle_and_a_run_that_learns_its_pictures_by_heart_is_told_so() {
    let Some(_) = photographs() else { return };
    let place = Place::new();
    bring(
        &place,
        &place.at("subject"),
        &json!({"00.png": 0, "00.txt": 0, "01.png": 0, "01.txt": 0}),
    );
    let recipe = "--rank 32 --lr 3e-3 --batch 2 --steps 400 --sample-every 100";
    let prompt = "--sample-prompt a+sks+on+a+green+background --score";
    let ran = run(
        &place,
        &format!("train --model model --data photos --out x.safetensors {recipe} {prompt}"),
    );
    let figures =
        |name| Vec::from_iter(ran.of("score").iter().map(|score| score[name].as_f64().unwrap()));
    let [likeness, copying] = ["likeness", "copying"].map(figures);
    assert!(
        likeness[4] > likeness[0] + 0.15 && copying[0] < 0.7 && copying[4] > 0.9,
        "{}",
        ran.stderr
    );
    let recommended = ran.of("recommended")[0];
    assert!(recommended["step"].as_u64() < Some(400), "{}", ran.stderr);
    assert!(recommended["reason"].as_str().unwrap().contains("copying sets in"), "{recommended}");
}
