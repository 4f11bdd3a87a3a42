//! SD2, SDXL and FLUX against diffusers' results, which `scripts/reference/families.py` wrote.

mod flow;

use std::fs;

use crate::replay::{F32, compare};
use crate::support::*;

/// Each family, and the flags of its step.
const FAMILIES: [(&str, &str); 3] = [
    ("sd2", "--clip-skip 2 --max-tokens 150"),
    ("sdxl", "--max-tokens 225"),
    ("flux", "--max-tokens 24 --t5-mask"),
];

/// A place with the tiny models in folders named after their families.
pub fn with_families() -> Place {
    let place = Place::new();
    copy(&project("tests/fixtures/families"), &place.at(""));
    for (family, _) in FAMILIES {
        ["vae", "tokenizer"]
            .iter()
            .for_each(|part| copy(&place.at("model").join(part), &place.at(family).join(part)));
    }
    place
}

fn replay(place: &Place, family: &str, lora: &str, flags: &str) -> Tensors {
    place.run(&format!("replay --model {family} --lora {lora} --batch batch.safetensors --out ours.safetensors {flags}")).succeeded();
    read(&place.at("ours.safetensors"))
}

/// Compares `x.png` with the one of the family's stored pictures that is under `key`.
#[track_caller]
fn compare_picture(place: &Place, family: &str, key: &str) {
    let ours = image::open(place.at("x.png")).unwrap().into_rgb8();
    let theirs = &read(&place.at(family).join("picture.safetensors"))[key].1;
    assert_eq!(ours.len(), theirs.len());
    let errors = ours.iter().zip(theirs).map(|(ours, theirs)| (f32::from(*ours) - theirs).abs());
    let worst = errors.fold(0.0, f32::max);
    assert!(worst < 1.0, "{family}'s {key} is off by {worst} of 255");
}

#[test]
fn each_familys_step_agrees_with_diffusers() {
    let place = with_families();
    let devices = ["cpu"].into_iter().chain(has("webgpu").then_some("webgpu"));
    for (device, (family, flags)) in
        devices.flat_map(|device| FAMILIES.map(|family| (device, family)))
    {
        let flags = format!("{flags} --device {device} --precision f32");
        replay(&place, family, &format!("{family}/lora.safetensors"), &flags);
        compare(&place, &format!("{family}/expected.safetensors"), F32, &flags);
    }
}

#[test]
fn from_the_same_noise_each_family_ends_at_diffusers_picture() {
    let place = with_families();
    for (family, flags) in [
        ("sd2", "--sampler dpmpp-2m --negative a+ring"),
        ("sdxl", "--sampler euler"),
        ("flux", "--max-tokens 24"),
    ] {
        let usual = "--prompt a+red+star --strength 0.7 --steps 4 --guidance 3 --size 48x32 --noise noise.safetensors --out x.png";
        place
            .run(&format!(
                "sample --model {family} --lora {family}/lora.safetensors {usual} {flags}"
            ))
            .succeeded();
        compare_picture(&place, family, "picture");
    }
}

#[test]
fn values_beyond_f16_in_the_vae_and_in_fluxs_streams_do_no_harm_in_f16() {
    let place = with_families();
    for (file, key) in
        [("flux/vae", "encoder.conv_in.bias"), ("flux/transformer", "context_embedder.bias")]
    {
        let path = place.at(file).join("diffusion_pytorch_model.safetensors");
        let mut weights = read(&path);
        weights.get_mut(key).unwrap().1[0] = 3e5;
        write(&path, &weights);
    }
    let [half, whole] = ["f16", "f32"].map(|precision| {
        replay(&place, "flux", "flux/lora.safetensors", &format!("--precision {precision}"))
    });
    for key in ["latents", "prediction", "lora_unet_single_blocks_0_linear1.lora_up.weight.grad"] {
        assert!(distance(&half[key].1, &whole[key].1) < 2e-2, "{key}");
    }
}

#[test]
fn quantizing_changes_the_prediction_a_little() {
    let place = with_families();
    let predict = |flags| {
        replay(&place, "flux", "flux/lora.safetensors", flags).remove("prediction").unwrap().1
    };
    let [int8, nf4] =
        ["--quantize int8", "--quantize nf4"].map(|flags| distance(&predict(flags), &predict("")));
    assert!(0.0 < int8 && int8 < 0.02 && int8 < nf4 && nf4 < 0.3, "{int8} {nf4}");
}

#[test]
fn fluxs_missing_parts_are_named_and_may_be_given_beside_it() {
    let place = with_families();
    let whole = replay(&place, "flux", "flux/lora.safetensors", "");
    for part in ["text_encoder_2", "tokenizer_2", "vae"] {
        fs::rename(place.at("flux").join(part), place.at(part)).unwrap();
    }
    let parts = "--t5 text_encoder_2/model.safetensors --vae vae";
    let sample =
        |flags: &str| place.run(&format!("sample --model flux --prompt x --out x.png {flags}"));
    sample("").said("`flux` has no VAE and no T5 text encoder");
    sample("").said("from comfyanonymous/flux_text_encoders, as --t5");
    sample(parts).said("give it as --t5-tokenizer");
    // With no config of its own left, the model has the published scale of latents.
    let apart = replay(
        &place,
        "flux",
        "flux/lora.safetensors",
        &format!("{parts} --t5-tokenizer tokenizer_2"),
    );
    assert_eq!(apart["text"], whole["text"]);
}

#[test]
fn each_family_trains_samples_and_resumes_and_either_naming_holds_the_same_lora() {
    let place = with_families();
    for (family, objective, version, key) in [
        (
            "sd2",
            "v-prediction with zero terminal SNR",
            "sd_v2_v",
            "lora_unet_mid_block_attentions_0_proj_in",
        ),
        (
            "sdxl",
            "noise prediction (epsilon)",
            "sdxl_base_v1-0",
            "lora_unet_middle_block_1_transformer_blocks_1_attn2_to_k",
        ),
        ("flux", "flow matching", "flux1", "lora_unet_single_blocks_0_linear1"),
    ] {
        let usual = "--data subject --resolution 32 --rank 2 --alpha 1 --lr 1e-2 --text-lora --sample-prompt a+sks";
        let train = |flags: &str| {
            place
                .run(&format!("train --model {family} {usual} --out {family}.safetensors {flags}"))
                .succeeded()
        };
        train("--steps 1").said(&format!("Objective: {objective}"));
        assert_eq!(train("--steps 3").steps(), [2, 3]);
        let lora = format!("{family}.safetensors");
        assert!(
            read(&place.at(&lora)).contains_key(&format!("{key}.alpha"))
                && place.at(&format!("{family}-samples/step00000000-1.png")).exists()
        );
        assert_eq!(metadata(&place.at(&lora))["ss_base_model_version"], version);

        let kohyas = replay(&place, family, &lora, "");
        train("--steps 3 --naming diffusers");
        assert!(
            read(&place.at(&lora))
                .keys()
                .all(|key| key.contains(".lora_A.") || key.contains(".lora_B."))
        );
        assert!(
            distance(&replay(&place, family, &lora, "")["prediction"].1, &kohyas["prediction"].1)
                < 1e-4
        );
    }
}

#[test]
fn a_run_resumes_with_t5s_tokenizer_from_anywhere_but_not_with_another() {
    let place = with_families();
    let train = |flags: &str| {
        let usual = "--data subject --resolution 32 --rank 2 --lr 1e-2 --max-tokens 24";
        place.run(&format!("train --model flux {usual} --out x.safetensors {flags}")).succeeded()
    };
    train("--steps 1");
    fs::copy(place.at("flux/tokenizer_2/tokenizer.json"), place.at("t5.json")).unwrap();
    train("--steps 2 --t5-tokenizer t5.json").said("resuming after step 1");
    edit(&place.at("t5.json"), "red", "rod");
    train("--steps 2 --t5-tokenizer t5.json").said("differs in --t5-tokenizer");
}
