//! What the plan and `data` say that a run will do.

use std::fs;

use image::RgbImage;
use serde_json::json;

use crate::support::*;

const PLAN: &str = "plan --model model --data subject";

#[test]
fn the_plan_tells_the_epochs_the_schedule_and_alpha() {
    let place = Place::new();
    let plan =
        |flags: &str| place.run(&format!("{PLAN} {flags}")).succeeded().events[0].to_string();
    let usual = plan("");
    let chosen = plan("--steps 45 --repeats 3 --batch 2 --alpha 4 --conv-rank 2 --schedule linear");
    for (plan, words) in [
        (&usual, "1200 steps of batch 1, which is 100 epochs of 12 steps."),
        (&usual, "0.0002, with adamw. It warms up for 60 steps, and then falls along a cosine."),
        (&usual, "a LoRA of rank 16 and alpha 16 on 120 layers"),
        (&usual, "Device: the CPU"),
        (&chosen, "about 2.5 epochs of 18 steps (36 pictures, counting repeats)"),
        (&chosen, "It falls in a straight line, with no warm-up."),
        (&chosen, "rank 2 and alpha 2, or rank 16 and alpha 4"),
    ] {
        assert!(plan.contains(words), "no `{words}` in {plan}");
    }
}

#[test]
fn the_plan_tells_the_size_that_the_result_will_have() {
    let place = Place::new();
    for (out, flags) in [
        ("small.safetensors", "--rank 1"),
        ("wide.safetensors", "--dora --text-lora --set saving.precision=f32"),
        ("whole", "--full"),
    ] {
        let train = "train --model model --data subject --resolution 32 --steps 1 --lr 1e-3";
        let ran = place.run(&format!("{train} --out {out} {flags}")).succeeded();
        let plan = ran.of("plan")[0].to_string();
        let (amount, rest) = plan.split_once(" of about ").unwrap().1.split_once(' ').unwrap();
        let unit = if rest.starts_with("KiB") { 1 << 10 } else { 1 << 20 };
        let told = amount.parse::<f64>().unwrap() * f64::from(unit);

        let files = walkdir::WalkDir::new(place.at(out)).into_iter();
        let files = files.map(|entry| entry.unwrap().metadata().unwrap());
        let written: u64 = files.filter(|file| file.is_file()).map(|file| file.len()).sum();
        assert!((told / written as f64 - 1.0).abs() < 0.02, "{out}: {told} for {written}");
    }
}

#[test]
fn upscaled_and_heavily_cropped_pictures_are_warned_of_once() {
    let place = Place::new();
    let fitting = place.run(PLAN).succeeded();
    assert!(!fitting.stderr.contains("upscaled") && !fitting.stderr.contains("cropped"));

    RgbImage::new(16, 16).save(place.at("subject/small.png")).unwrap();
    RgbImage::new(128, 64).save(place.at("subject/wide.png")).unwrap();
    for command in [PLAN, &format!("{TRAIN} --steps 1"), "data subject"] {
        let side = if command.contains("--resolution") { "" } else { "--resolution 32" };
        let ran = place.run(&format!("{command} {side} --set pictures.buckets=false")).succeeded();
        for words in [
            "1 picture is upscaled, `subject/small.png` by 2.0 times",
            "1 picture is heavily cropped, `subject/wide.png` by 50% of its area; buckets are off",
        ] {
            assert_eq!(ran.stderr.matches(words).count(), 1, "{}", ran.stderr);
        }
    }
}

#[test]
fn data_shows_the_buckets_of_the_model_or_says_what_it_assumes() {
    let place = Place::new();
    for (name, model) in [("here", "model"), ("gone", "gone.safetensors"), ("hub", "some/model")] {
        let config = format!("model = '{model}'\ndata = 'subject'");
        fs::write(place.at(&format!("{name}.toml")), config).unwrap();
    }
    for (words, side, notice) in [
        ("subject --model model", 128, None),
        ("here.toml", 128, None),
        ("gone.toml --model model", 128, None),
        ("subject --resolution 64", 64, None),
        ("subject", 512, Some("no model is named, so a resolution of 512 px is assumed")),
        ("gone.toml", 512, Some("512 px is assumed: `gone.safetensors` does not exist")),
        ("hub.toml", 512, Some("512 px is assumed: `some/model` is neither a path nor downloaded")),
    ] {
        let ran = place.run(&format!("data {words}")).succeeded();
        assert_eq!(ran.events[0]["bucket"], json!([side, side]), "{words}");
        match notice {
            Some(notice) => ran.said(notice),
            None => assert!(!ran.stderr.contains("note:"), "{}", ran.stderr),
        }
    }

    for (words, cause) in
        [("--model some/model", "downloads nothing"), ("--clip-skip 2", "add --model")]
    {
        let ran = place.run(&format!("data subject {words}"));
        assert_eq!(ran.status, Some(2));
        ran.said(cause);
    }
}
