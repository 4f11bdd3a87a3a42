//! `--engine`, and what both engines share.

use crate::support::*;

fn engine(ran: &Ran) -> &str {
    ran.of("plan").last().unwrap()["engine"].as_str().unwrap()
}

fn with(place: &Place, name: &str, value: &str, words: &str) -> Ran {
    let mut command = place.lorakiln(words);
    command.env(name, value);
    watch(command, |_, _| ())
}

/// What so many steps on the native engine learn.
fn calm(place: &Place, flags: &str) -> Vec<f32> {
    let ran = place.run(&format!("{} {flags}", TRAIN.replace("lora.", "calm."))).succeeded();
    assert_eq!(engine(&ran), "native");
    place.changes("calm.safetensors")
}

#[test]
fn the_flag_and_the_variable_choose_the_engine_and_the_plan_names_it() {
    let place = Place::new();
    let plan = format!("{TRAIN} --steps 2").replacen("train", "plan", 1);
    let on_burn = with(&place, "LORAKILN_ENGINE", "burn", &plan).succeeded();
    assert_eq!(engine(&on_burn), "burn");
    assert!(on_burn.of("plan")[0]["description"].to_string().contains("an upper bound"));
    let flagged = with(&place, "LORAKILN_ENGINE", "burn", &format!("{plan} --engine native"));
    assert_eq!(engine(&flagged.succeeded()), "native");

    let wrong = with(&place, "LORAKILN_ENGINE", "torch", &plan);
    assert_eq!(wrong.status, Some(2));
    wrong.said("native");
}

#[test]
fn a_run_goes_from_one_engine_to_the_other_and_back() {
    let place = Place::new();
    for (steps, name) in [(2, "native"), (4, "burn"), (6, "native")] {
        let ran = place.run(&format!("{TRAIN} --steps {steps} --engine {name}")).succeeded();
        assert_eq!((engine(&ran), ran.steps()), (name, vec![steps - 1, steps]));
        let native = calm(&place, &format!("--steps {steps}"));
        assert!(distance(&place.changes("lora.safetensors"), &native) < 0.01);
    }
}

#[test]
fn a_card_whose_attention_is_wrong_does_it_in_chunks_on_burn() {
    if !has("webgpu") {
        return;
    }
    let place = Place::new();
    let words = format!("{TRAIN} --steps 2 --device webgpu --precision f32 --engine burn");
    let ran = with(&place, "LORAKILN_WRONG_ATTENTION", "always", &words).succeeded();
    ran.said("going on without");
    assert!(distance(&place.changes("lora.safetensors"), &calm(&place, "--steps 2")) < 0.01);
}
