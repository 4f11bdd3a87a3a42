//! Base LoRAs, against models into which they were merged by hand.

use std::fs;

use crate::families::with_families;
use crate::replay::{F32, compare};
use crate::support::*;

const UNET: &str = "unet/diffusion_pytorch_model.safetensors";
const CLIP: &str = "text_encoder/model.safetensors";

/// Numbers within ±`spread` that follow no pattern.
fn scattered(count: usize, seed: usize, spread: f32) -> Vec<f32> {
    (0..count).map(|index| spread * ((index * index + 31 * seed) as f64).sin() as f32).collect()
}

/// Writes `name`, a LoRA of rank 1 for every layer in the blocks of the model `merged`, and merges
/// it there. With `dora`, it also makes each row a tenth longer than it was.
fn write_and_merge(place: &Place, name: &str, strength: f32, dora: bool) {
    let mut lora = Tensors::new();
    for (network, file) in [("unet", UNET), ("text_encoder", CLIP)] {
        let path = place.at("merged").join(file);
        let mut weights = read(&path);
        let is_adapted = |key: &str| key.contains("block") || key.contains(".layers.");
        for (key, (shape, values)) in weights.iter_mut().filter(|(key, _)| is_adapted(key)) {
            let Some(layer) = key.strip_suffix(".weight") else { continue };
            let seed = lora.len() + name.len();
            let mut add = |ending: &str, shape: Vec<usize>, values: &[f32]| {
                lora.insert(format!("{network}.{layer}.{ending}"), (shape, values.into()))
            };
            if shape.len() == 1 {
                let change = scattered(values.len(), seed, 0.1);
                values.iter_mut().zip(&change).for_each(|(value, add)| *value += strength * add);
                add("w_norm", shape.clone(), &change);
                continue;
            }

            let width = values.len() / shape[0];
            let down = scattered(width, seed, (width as f32).sqrt().recip());
            let up = scattered(shape[0], seed + 1, 0.2);
            let magnitudes = Vec::from_iter(values.chunks(width).map(|row| 1.1 * norm(row)));
            for ((row, up), magnitude) in values.chunks_mut(width).zip(&up).zip(&magnitudes) {
                let updated = Vec::from_iter(row.iter().zip(&down).map(|(w, down)| w + up * down));
                let gain = if dora { magnitude / norm(&updated) } else { 1.0 };
                row.iter_mut().zip(updated).for_each(|(w, v)| *w += strength * (gain * v - *w));
            }
            add("lora_A.weight", [&[1], &shape[1..]].concat(), &down);
            add("lora_B.weight", vec![shape[0], 1], &up);
            if dora {
                add("dora_scale", vec![shape[0], 1], &magnitudes);
            }
        }
        write(&path, &weights);
    }
    write(&place.at(name), &lora);
}

/// A place with the replay's fixtures in `given`, and a copy of Doodle in `merged`.
fn with_copy() -> Place {
    let place = Place::new();
    copy(&project("tests/fixtures/replay"), &place.at("given"));
    copy(&place.at("model"), &place.at("merged"));
    place
}

/// Writes `still.safetensors`, a copy of a plain LoRA that changes nothing.
fn write_still(place: &Place, lora: &str) {
    let mut lora = read(&place.at(lora));
    let ups = lora.iter_mut().filter(|(key, _)| key.contains("lora_up") || key.contains("lora_B"));
    ups.for_each(|(_, (_, values))| values.fill(0.0));
    write(&place.at("still.safetensors"), &lora);
}

#[test]
fn every_kind_learns_over_base_loras_as_over_the_merged_model() {
    let place = with_copy();
    let agrees = |trained: &str, bases: &str, devices: &[&str]| {
        let replay = format!("replay {trained} --batch given/batch.safetensors");
        place.run(&format!("{replay} --model merged --out theirs.safetensors")).succeeded();
        for device in devices {
            let flags = format!("{bases} {device}");
            place
                .run(&format!("{replay} --model model --out ours.safetensors {flags}"))
                .succeeded();
            compare(&place, "theirs.safetensors", F32, &flags);
        }
    };
    let every_kind = "--lora given/lycoris.safetensors";
    let streamed = has("vulkan").then_some("--device vulkan --precision f32 --vram 16MiB");

    write_and_merge(&place, "a.safetensors", -0.7, false);
    agrees(every_kind, "--base-lora a.safetensors:-0.7", &[streamed.unwrap_or("")]);
    write_and_merge(&place, "dora.safetensors", 0.5, true);
    let both = "--base-lora a.safetensors:-0.7 --base-lora dora.safetensors:0.5";
    agrees(every_kind, both, &[""]);
}

#[test]
fn a_full_fine_tune_learns_over_a_base_lora_and_refuses_a_dora() {
    let place = with_copy();
    write_and_merge(&place, "a.safetensors", 1.0, false);
    let replay = "replay --full --batch given/batch.safetensors";
    place.run(&format!("{replay} --model merged --out theirs.safetensors")).succeeded();
    let ours = format!("{replay} --model model --out ours.safetensors --base-lora");
    place.run(&format!("{ours} a.safetensors")).succeeded();
    let [ours_all, theirs] = ["ours", "theirs"].map(|name| {
        let tensors = read(&place.at(&format!("{name}.safetensors")));
        let gradients = tensors.into_iter().filter(|(key, _)| key.ends_with(".grad"));
        Vec::from_iter(gradients.flat_map(|(_, (_, values))| values))
    });
    assert!(distance(&ours_all, &theirs) < 1e-4);
    place.run(&format!("{ours} given/lycoris.safetensors")).said("is a DoRA, which rescales");
}

#[test]
fn a_base_lora_of_any_kind_changes_the_model_as_in_lycoris() {
    let place = with_copy();
    write_still(&place, "given/lora.safetensors");
    let expected = &read(&place.at("given/lycoris-expected.safetensors"))["prediction"].1;
    for (precision, limit) in [("f32", F32.0), ("f16", 2e-2), ("bf16", 6e-2)] {
        place.run(&format!("replay --model model --lora still.safetensors --base-lora given/lycoris.safetensors --batch given/batch.safetensors --out ours.safetensors --precision {precision}")).succeeded();
        let error = distance(&read(&place.at("ours.safetensors"))["prediction"].1, expected);
        assert!(error < limit, "{error} in {precision}");
    }
}

/// Merged before packing, a change this small would be lost.
#[test]
fn packed_and_fused_layers_keep_a_faint_base_lora() {
    let place = with_families();
    write_still(&place, "flux/lora.safetensors");
    let mut faint = read(&place.at("flux/lora.safetensors"));
    let alphas = faint.iter_mut().filter(|(key, _)| key.ends_with(".alpha"));
    alphas.for_each(|(_, (_, alpha))| alpha[0] *= 0.01);
    write(&place.at("faint.safetensors"), &faint);
    let [plain, as_base, as_lora] = [
        "still.safetensors",
        "still.safetensors --base-lora flux/lora.safetensors:0.01",
        "faint.safetensors",
    ]
    .map(|lora| {
        place.run(&format!("replay --model flux --max-tokens 24 --quantize nf4 --lora {lora} --batch batch.safetensors --out ours.safetensors")).succeeded();
        read(&place.at("ours.safetensors")).remove("prediction").unwrap().1
    });
    assert!(distance(&as_base, &as_lora) < 0.01 * distance(&plain, &as_lora));
}

#[test]
fn each_newer_family_takes_a_base_lora_as_diffusers_takes_the_lora() {
    let place = with_families();
    for family in ["z-image", "klein", "krea2", "anima", "chroma"] {
        let lora = format!("{family}/lora.safetensors");
        write_still(&place, &lora);
        let expected = &read(&place.at(&format!("{family}/expected.safetensors")))["prediction"].1;
        place.run(&format!("replay --model {family} --lora still.safetensors --base-lora {lora} --batch {family}/batch.safetensors --out ours.safetensors")).succeeded();
        let error = distance(&read(&place.at("ours.safetensors"))["prediction"].1, expected);
        assert!(error < F32.0, "{family} is off by {error}");
    }
}

#[test]
fn a_run_learns_and_measures_with_it_and_draws_without_it() {
    let place = with_copy();
    write_and_merge(&place, "a.safetensors", 0.5, false);
    let run = |name: &str, flags: &str| {
        let usual = "--data subject --resolution 32 --rank 2 --lr 1e-3 --steps 2 --held-out 0.1 --trigger sks --set loss.preservation=1 --set samples.prompts=[{prompt='x',steps=1}]";
        let ran = place.run(&format!("train --out {name}.safetensors {usual} {flags}")).succeeded();
        let events = ran.of("step").into_iter().chain(ran.of("held_out"));
        Vec::from_iter(events.map(|event| event["loss"].as_f64().unwrap() as f32))
    };
    let first_picture = |name: &str| {
        let (_, bytes) = place.contents(&format!("{name}-samples")).pop_first().unwrap();
        let picture = image::load_from_memory(&bytes).unwrap().into_rgb8();
        Vec::from_iter(picture.iter().map(|value| f32::from(*value)))
    };
    // The first run leaves the encodings of the plain text encoder in the cache.
    let plain = run("plain", "--model model");
    let merged = run("merged", "--model merged");
    let based = "--model model --base-lora a.safetensors:0.5";
    let ours = run("ours", based);
    assert!(distance(&ours, &merged) < 1e-4 && distance(&plain, &merged) > 1e-2, "{ours:?}");

    run("kept", &format!("{based} --set samples.with_base_loras=true"));
    let apart = |a: &str, b: &str| distance(&first_picture(a), &first_picture(b));
    let effect = apart("plain", "merged");
    assert!(apart("kept", "merged") < 0.05 * effect && apart("ours", "plain") < 0.05 * effect);
    assert_eq!(
        metadata(&place.at("ours.safetensors"))["lorakiln_base_loras"],
        r#"[{"name":"a.safetensors","strength":0.5}]"#
    );
}

#[test]
fn a_resumed_run_must_have_the_same_base_lora_wherever_it_lies() {
    let place = with_copy();
    let train = |steps: usize, base: &str| {
        place.run(&format!("{TRAIN} --steps {steps} --base-lora {base}")).succeeded()
    };
    train(1, "given/lora.safetensors");
    fs::rename(place.at("given/lora.safetensors"), place.at("moved.safetensors")).unwrap();
    assert_eq!(train(2, "moved.safetensors:1").steps(), [2]);
    train(1, "moved.safetensors:0.9").said("differs in base_loras");
    place.run(&format!("{TRAIN} --base-lora gone.safetensors")).said("does not exist");
    place.run(&format!("{TRAIN} --base-lora lora.safetensors")).said("input");
}

#[test]
fn a_distilled_model_without_a_base_lora_gets_a_warning() {
    let place = with_families();
    edit(
        &place.at("flux/transformer/config.json"),
        r#""guidance_embeds": true"#,
        r#""guidance_embeds": false"#,
    );
    let path = place.at("flux/transformer/diffusion_pytorch_model.safetensors");
    let mut weights = read(&path);
    weights.retain(|key, _| !key.contains("guidance_embedder"));
    write(&path, &weights);

    let plan =
        "plan --model flux --data subject --resolution 32 --max-tokens 24 --out x.safetensors";
    let bare = place.run(plan).succeeded();
    bare.said("was distilled to draw in a few steps");
    let based = place.run(&format!("{plan} --base-lora flux/lora.safetensors")).succeeded();
    assert!(!based.stderr.contains("distilled"), "{}", based.stderr);
    let bytes = |ran: &Ran| {
        let stages = ran.of("plan")[0]["stages"].as_array().unwrap();
        stages.iter().map(|stage| stage["weight_bytes"].as_u64().unwrap()).sum::<u64>()
    };
    assert!(bytes(&based) > bytes(&bare));
}
