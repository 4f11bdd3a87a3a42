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
