//! The families after FLUX.1 against diffusers' results, which `scripts/reference/flow_families.py`
//! wrote. Its docstring says what each stored file is.

use std::collections::BTreeMap;
use std::fs;

use serde::Deserialize;

use super::{compare_picture, with_families};
use crate::replay::F32;
use crate::support::*;

const FAMILIES: [&str; 5] = ["z-image", "klein", "krea2", "anima", "chroma"];
const F16_MAX: f32 = 65504.0;

/// The stored folder of Kontext holds only what differs from FLUX's.
fn with_kontext() -> Place {
    let place = with_families();
    for folder in [place.at("flux"), project("tests/fixtures/families/kontext")] {
        copy(&folder, &place.at("kontext"));
    }
    place
}

/// The results of the stored batch whose name starts with `case`, without the text's states.
fn replay(place: &Place, family: &str, case: &str, flags: &str) -> Tensors {
    let files =
        format!("--lora {family}/lora.safetensors --batch {family}/{case}batch.safetensors");
    place
        .run(&format!("replay --model {family} {files} --out ours.safetensors {flags}"))
        .succeeded();
    let mut ours = read(&place.at("ours.safetensors"));
    ours.remove("text");
    ours
}

#[track_caller]
fn agrees(place: &Place, family: &str, case: &str, flags: &str) {
    let ours = replay(place, family, case, &format!("--precision f32 {flags}"));
    let theirs = read(&place.at(&format!("{family}/{case}expected.safetensors")));
    for (key, (shape, expected)) in &theirs {
        let error = distance(&ours[key].1, expected);
        let limit = if key.ends_with(".grad") { F32.1 } else { F32.0 };
        assert!(
            ours[key].0 == *shape && error <= limit,
            "{family}'s {case}{key} is off by {error} with `{flags}`"
        );
    }
}

#[track_caller]
fn draws(place: &Place, family: &str, case: &str, flags: &str) {
    let files = format!("--lora {family}/lora.safetensors --noise {family}/noise.safetensors");
    let usual = "--prompt a+red+star --strength 0.7 --steps 4 --size 48x32 --out x.png";
    place.run(&format!("sample --model {family} {files} {usual} {flags}")).succeeded();
    compare_picture(place, family, case);
}

#[test]
fn each_step_agrees_with_diffusers_for_a_short_a_longer_and_an_empty_caption() {
    let place = with_families();
    for family in FAMILIES {
        agrees(&place, family, "", "");
    }
    // Compiling kernels is slow, so one family stands for all. It has grouped heads and both RoPEs.
    if has("webgpu") {
        agrees(&place, "krea2", "", "--device webgpu");
    }
}

#[test]
fn a_caption_of_more_than_512_tokens_is_cut_where_diffusers_cuts_it() {
    let place = with_families();
    for family in FAMILIES {
        agrees(&place, family, "cut-", "");
    }
}

#[test]
fn steps_with_references_agree_with_diffusers() {
    let place = with_kontext();
    agrees(&place, "klein", "edit-", "");
    agrees(&place, "kontext", "", "--max-tokens 24");
}

#[test]
fn from_the_same_noise_each_family_ends_at_diffusers_picture() {
    let place = with_families();
    for family in FAMILIES {
        draws(&place, family, "base", "--guidance 3");
    }
}

#[test]
fn a_distilled_model_draws_with_its_own_shift_and_no_guidance() {
    let place = with_families();
    for family in ["klein", "krea2"] {
        let index = place.at(family).join("model_index.json");
        edit(&index, r#""is_distilled": false"#, r#""is_distilled": true"#);
        draws(&place, family, "distilled", "");
    }
    let scheduler = place.at("z-image/scheduler/scheduler_config.json");
    edit(&scheduler, r#""shift": 6.0"#, r#""shift": 3.0"#);
    draws(&place, "z-image", "distilled", "--distilled");
}

#[test]
fn edits_end_at_diffusers_picture() {
    let place = with_kontext();
    let references = "--reference klein/reference-0.png --reference klein/reference-1.png";
    draws(&place, "klein", "edit", &format!("--guidance 3 {references}"));
    let reference = "--reference kontext/reference-0.png";
    draws(&place, "kontext", "edit", &format!("--guidance 3 --max-tokens 24 {reference}"));
}

/// Factors for some of a denoiser's weights, and the largest value that diffusers then holds in f32.
#[derive(Deserialize)]
struct Overflow {
    factors: BTreeMap<String, f32>,
    peak: f32,
}

#[test]
fn streams_and_gated_products_beyond_f16_do_no_harm_in_f16() {
    let place = with_families();
    for family in FAMILIES {
        let path = place.at(family).join("transformer/diffusion_pytorch_model.safetensors");
        let plain = read(&path);
        let cases = fs::read(place.at(family).join("overflow.json")).unwrap();
        let cases: BTreeMap<String, Overflow> = serde_json::from_slice(&cases).unwrap();
        for (case, Overflow { factors, peak }) in cases {
            assert!(peak > F16_MAX);
            let mut weights = plain.clone();
            for (key, factor) in factors {
                weights.get_mut(&key).unwrap().1.iter_mut().for_each(|value| *value *= factor);
            }
            write(&path, &weights);

            let [half, whole] = ["f16", "f32"]
                .map(|precision| replay(&place, family, "", &format!("--precision {precision}")));
            for (key, (_, expected)) in &whole {
                let error = distance(&half[key].1, expected);
                let limit = if key.ends_with(".grad") { 6e-2 } else { 2e-2 };
                assert!(error < limit, "with {family}'s {case} at {peak}, {key} is off by {error}");
            }
        }
    }
}

#[test]
fn each_family_trains_draws_and_resumes_under_its_trainers_keys() {
    let place = with_families();
    for family in FAMILIES {
        let usual = "--data subject --resolution 32 --rank 2 --lr 1e-2 --max-tokens 64 --sample-prompt a+sks";
        let lora = format!("{family}.safetensors");
        let train = |steps: usize| {
            place
                .run(&format!("train --model {family} {usual} --out {lora} --steps {steps}"))
                .succeeded()
        };
        train(1).said("Objective: flow matching");
        assert_eq!(train(3).steps(), [2, 3]);
        assert!(place.at(&format!("{family}-samples/step00000000-1.png")).exists());

        let ours = read(&place.at(&lora));
        let theirs = read(&place.at(family).join("lora.safetensors"));
        // Z-Image's modulations are adapted by only some trainers.
        for (key, (shape, _)) in theirs.iter().filter(|(key, _)| !key.contains("adaLN")) {
            let (our_shape, values) =
                ours.get(key).unwrap_or_else(|| panic!("{family} lacks {key}"));
            assert!(our_shape == shape && norm(values) > 0.0, "{family}'s {key}");
        }
    }
}

#[test]
fn a_fine_tuned_folder_keeps_its_pipelines_settings_and_opens_again() {
    let place = with_families();
    let json = |file: &str| {
        let text = fs::read(place.at(file)).ok()?;
        serde_json::from_slice::<serde_json::Value>(&text).ok()
    };
    let index = |folder: &str| json(&format!("{folder}/model_index.json"));
    for family in FAMILIES {
        let out = format!("{family}-tuned");
        let usual = "--data subject --resolution 32 --max-tokens 64 --steps 1 --full";
        place.run(&format!("train --model {family} {usual} --out {out}")).succeeded();
        assert_eq!(index(&out), index(family));
        let drawn = "--prompt a --size 32x32 --max-tokens 64 --steps 1 --out x.png";
        place.run(&format!("sample --model {out} {drawn}")).succeeded();
    }

    let source = &json("anima-tuned/modular_model_index.json").unwrap()["transformer"][2];
    let [root, inner] =
        ["pretrained_model_name_or_path", "subfolder"].map(|key| source[key].as_str().unwrap());
    assert!(root.ends_with("anima-tuned") && inner == "transformer", "{source}");
}
