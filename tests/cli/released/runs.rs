//! Runs that the release left half done. Between them they have each optimizer, and each kind of
//! setting by which a state knows its run.

use std::fs;

use super::fixture;
use crate::families::with_families;
use crate::support::*;

const LOSS_ROUNDING: f64 = 1e-3;
/// Rounding may turn one of Lion's signs, or move one of 8-bit AdamW's moments to the next level.
const LORA_ROUNDING: f32 = 1e-2;

fn resumes(name: &str) {
    let place = with_families();
    copy(&project("tests/fixtures/released/runs").join(name), &place.at(""));
    let ran = place.run("train run.toml").succeeded();

    let losses: Vec<(u64, f64)> =
        serde_json::from_str(&fixture(&format!("runs/{name}/losses.json"))).unwrap();
    let steps: Vec<_> = losses.iter().map(|(step, _)| *step).collect();
    assert!(steps[0] > 1);
    assert_eq!(ran.steps(), steps, "it did not resume:\n{}", ran.stderr);
    for (event, (step, expected)) in ran.of("step").into_iter().zip(losses) {
        let loss = event["loss"].as_f64().unwrap();
        assert!((loss / expected - 1.0).abs() < LOSS_ROUNDING, "step {step}: {loss}, {expected}");
    }
    if name != "full" {
        compare(&read(&place.at("run.safetensors")), &read(&place.at("finished.safetensors")));
    }
}

/// The up matrices start at zero, so the other tensors' first values would hide their errors.
fn compare(ours: &Tensors, theirs: &Tensors) {
    assert!(ours.keys().eq(theirs.keys()));
    for kind in ["lora_up", "lora_down", "dora_scale", "alpha"] {
        let [ours, theirs] = [ours, theirs].map(|lora| {
            let tensors = lora.iter().filter(|(key, _)| key.contains(kind));
            Vec::from_iter(tensors.flat_map(|(_, (_, values))| values).copied())
        });
        let error = if ours == theirs { 0.0 } else { distance(&ours, &theirs) };
        assert!(error < LORA_ROUNDING, "{kind} is off by {error}");
    }
}

#[test]
fn a_stored_state_is_drawn_with_as_the_lora_of_its_step_is() {
    for name in ["adamw", "prodigy", "flow-mode", "from-lora", "text-only"] {
        let place = with_families();
        copy(&project("tests/fixtures/released/runs").join(name), &place.at(""));
        let config: toml::Table = fixture(&format!("runs/{name}/run.toml")).parse().unwrap();
        // The release printed it beside the state.
        copy(&place.at("run.toml"), &place.at("run.lorakiln.toml"));
        let draw = |lora: &str| {
            let model = config["model"].as_str().unwrap();
            place.run(&format!("sample --model {model} --lora {lora} --prompt a --size 32 --steps 2 --out x.png")).succeeded();
            place.pixels("x.png")
        };
        let from_state = draw("run.state");
        let step =
            place.run("inspect run.state").succeeded().events[0]["settings"]["ss_steps"].clone();
        let flags = "--naming kohya --set saving.precision=f32";
        place
            .run(&format!("train run.toml --steps {} {flags}", step.as_str().unwrap()))
            .succeeded();
        assert!(from_state == draw("run.safetensors"), "{name}");
    }
}

#[test]
fn a_stored_run_continues_and_keeps_the_name_that_it_shared() {
    let place = with_families();
    let stored = project("tests/fixtures/released/runs/adamw");
    copy(&stored, &place.at(""));
    copy(&stored.join("run.state"), &place.at("m-v1.state"));
    let config = fixture("runs/adamw/run.toml").replace("run.safetensors", "m-v1.5");
    fs::write(place.at("m-v1.lorakiln.toml"), config).unwrap();
    assert_eq!(place.run("train run.toml --out m-v1.6").succeeded().steps()[0], 1);
    assert!(place.run("train run.toml --out m-v1.5").succeeded().steps()[0] > 1);
    assert!(place.run("train run.toml --lr 1e-5 --continue").succeeded().steps()[0] > 1);
}

/// A test for each run, under its folder's name.
macro_rules! runs {
    ($($name:ident)*) => {
        $(
            #[test]
            fn $name() {
                resumes(&stringify!($name).replace('_', "-"));
            }
        )*

        #[test]
        fn every_stored_run_has_a_test() {
            for folder in fs::read_dir(project("tests/fixtures/released/runs")).unwrap() {
                let name = folder.unwrap().file_name().to_string_lossy().replace('-', "_");
                assert!([$(stringify!($name)),*].contains(&&*name), "{name}");
            }
        }
    };
}

runs! {
    adamw adamw8bit adafactor lion prodigy
    flow_sigmoid flow_discrete flow_logit_normal flow_mode
    from_lora text_only full
}
