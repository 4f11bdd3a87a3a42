//! Runs that the first release began on folders that are now read otherwise.
//!
//! That release wrote each state with `words(name, 2)`, and then any losses up to step 6.

use std::fs;

use crate::support::*;

fn words(name: &str, steps: usize) -> String {
    let flags = "--layers mid_block.attentions.0.proj_in --batch 2";
    format!("train {name}.toml {flags} --out {name}.safetensors --steps {steps}")
}

#[test]
fn a_run_keeps_the_first_releases_reading_through_every_resume() {
    for name in ["native", "kohya"] {
        let place = Place::new();
        copy(&project("tests/fixtures/released/folders"), &place.at(""));
        let recorded = fs::read(place.at(&format!("{name}.json"))).unwrap();
        let recorded: Vec<f64> = serde_json::from_slice(&recorded).unwrap();
        let resume = |last: usize, flags: &str| {
            let ran = place.run(&format!("{} {flags}", words(name, last))).succeeded();
            ran.said("its pictures and captions otherwise");
            for event in ran.of("step") {
                let expected = recorded[event["step"].as_u64().unwrap() as usize - 3];
                assert!((event["loss"].as_f64().unwrap() / expected - 1.0).abs() < 1e-3, "{name}");
            }
            ran.steps()
        };
        assert_eq!(resume(4, ""), [3, 4]);
        let mistyped = place.run(&format!("{} --seed 9", words(name, 1))).succeeded();
        mistyped.said("differs in --seed");
        assert_eq!(resume(5, ""), [5]);
        // Nor does it hang on the command's being the same to the letter.
        assert_eq!(resume(6, "--rank 1"), [6]);

        let afresh = place.run(&format!("{} --restart", words(name, 1))).succeeded();
        afresh.said("leaving out `img/rejects/d.png`");
        assert!(!afresh.stderr.contains("otherwise"));
    }
}

#[test]
fn a_run_whose_folder_reads_as_before_resumes_under_its_trainers_conventions() {
    let place = Place::new();
    copy(&project("tests/fixtures/released/folders"), &place.at(""));
    for step in [3, 4] {
        let ran = place.run(&words("alike", step)).succeeded();
        assert_eq!(ran.steps(), [step as u64]);
        assert!(!ran.stderr.contains("pictures and captions otherwise"), "{}", ran.stderr);
    }
}
