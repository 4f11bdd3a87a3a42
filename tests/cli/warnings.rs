//! What a run says when it goes wrong, and how users' text is shown.

use std::fs;

use serde_json::json;

use crate::support::*;

const USUAL: &str =
    "train --model model --data subject --out lora.safetensors --resolution 32 --rank 2 --restart";

#[test]
fn a_run_that_is_being_wrecked_is_warned_of_and_a_sound_one_is_not() {
    let place = Place::new();
    for (flags, sign) in [
        ("--lr 1 --steps 30", Some("hardly better than zeros")),
        ("--lr 1 --steps 5 --held-out 0.2", Some("the held-out loss is")),
        ("--lr 2e-3 --steps 30 --held-out 0.2", None),
    ] {
        let ran = place.run(&format!("{USUAL} {flags}")).succeeded();
        assert_eq!(
            ran.stderr.matches("may be wrecked").count(),
            usize::from(sign.is_some()),
            "{}",
            ran.stderr
        );
        sign.inspect(|sign| ran.said(sign));
        assert_eq!(ran.stderr.contains("only Prodigy"), sign.is_some());
    }
}

#[test]
fn a_run_that_cannot_move_stops_in_its_first_steps_and_a_slow_one_does_not() {
    let place = Place::new();
    place.run(&format!("{USUAL} --steps 1").replace("lora.", "first.")).succeeded();
    fs::create_dir(place.at("black")).unwrap();
    for number in 0..12 {
        image::GrayImage::new(32, 32).save(place.at(&format!("black/{number:02}.png"))).unwrap();
    }
    let long = format!("{USUAL} --steps 5000");
    for words in [
        format!("{long} --lr 1e-30"),
        format!("{long} --lr 1e-15"),
        format!("{long} --masks black"),
        long.replace("--rank 2", "--from-lora first.safetensors --lr 1e-30"),
        long.replace("--rank 2", "--full --lr 1e-30").replace("lora.safetensors", "tuned"),
    ] {
        let ran = place.run(&words);
        ran.said("never moved");
        assert!(ran.status == Some(1) && ran.steps().len() < 25, "{words}");
    }
    let masked = place.run(&format!("{long} --masks black"));
    masked.said("`black/00.png` is black");
    assert!(masked.steps().len() <= 1);
    // A GPU's other faults are tried again.
    if has("vulkan") {
        let ran = place.run(&format!("{long} --lr 1e-30 --device vulkan --precision f32"));
        assert_eq!((ran.status, ran.stderr.matches("never moved").count()), (Some(1), 1));
    }
    place
        .run(&format!("{USUAL} --steps 8 --lr 1e-15 --set saving.precision=f32"))
        .succeeded()
        .said("moves too little");
    for flags in
        ["--lr 1e-7 --schedule constant", "--optimizer prodigy", "--schedule linear --warm-up 6"]
    {
        place.run(&format!("{USUAL} --steps 8 {flags}")).succeeded();
    }
}

#[test]
fn events_tell_of_epochs_of_the_time_left_and_of_errors() {
    let place = Place::new();
    let ran = place.run(&format!("{USUAL} --batch 6 --epochs 2 --sample-prompt a+sks")).succeeded();
    let steps = ran.of("step");
    assert_eq!(json!(Vec::from_iter(steps.iter().map(|step| &step["epoch"]))), json!([1, 1, 2, 2]));
    // After the last step, only its sample picture is left.
    assert!(steps[3]["seconds_left"].as_f64().unwrap() > 0.0);

    for (words, cause) in [
        (USUAL.replace("subject", "gone"), "`gone` does not exist"),
        (format!("{USUAL} --steps many"), "invalid value 'many'"),
        ("sample --model gone --prompt a --out x.png".into(), "`gone` does not exist"),
    ] {
        let ran = place.run(&words);
        let error = ran.events.last().unwrap();
        assert_eq!(
            (ran.status, &error["event"], &error["kind"]),
            (Some(2), &json!("error"), &json!("BadInput"))
        );
        assert!(
            error["message"].as_str().unwrap().starts_with(cause) && error["remedy"] != "",
            "{error}"
        );
    }
}

#[cfg(unix)]
#[test]
fn escape_codes_in_names_captions_and_configs_do_not_reach_the_terminal() {
    let place = Place::new();
    let code = "\u{1b}]0;title\u{7}\u{9b}2J\u{202e}\nerror: forged";
    fs::write(place.at(&format!("subject/a{code}.png")), "no picture").unwrap();
    copy(&place.at("subject/00.png"), &place.at(&format!("subject/b{code}.png")));
    fs::write(place.at("subject/00.txt"), format!("\u{1b}[2J{}", "word ".repeat(100))).unwrap();
    fs::write(place.at("run.json"), json!({"rank": 2, code: 1}).to_string()).unwrap();
    let train = format!(
        "train --model model --data subject --resolution 32 --steps 1 --device cpu --out {}",
        "CODE"
    );
    for words in
        [&train, "data subject", "inspect CODE", "plan run.json", "train --steps CODE", "CODE"]
    {
        for json in [&[][..], &["--json"]] {
            let mut command = place.program(BINARY);
            command.args(words.split(' ').map(|word| word.replace("CODE", code))).args(json);
            let output = command.output().unwrap();
            let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(shown.contains("\\u001b") || !json.is_empty(), "{words}: {shown}");
            assert!(!shown.contains("\nerror: forged"), "{words}: {shown}");
            assert!(
                !shown.contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}']),
                "{words}: {shown:?}"
            );
        }
    }
}
