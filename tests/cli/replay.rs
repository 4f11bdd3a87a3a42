//! One step of Doodle against diffusers' results, which `scripts/reference/doodle.py` wrote.

use std::fs;

use serde_json::json;

use crate::support::*;

/// The limits on the relative error of the forward results, and of each gradient.
pub const F32: (f32, f32) = (3e-4, 2e-3);
const F16: (f32, f32) = (2e-2, 6e-2);
const BF16: (f32, f32) = (1.2e-1, 4e-1);

#[track_caller]
fn agrees(place: &Place, flags: &str, limits: (f32, f32)) -> Ran {
    copy(&project("tests/fixtures/replay"), &place.at("given"));
    let ran = place.run(&format!("replay --model model --lora given/lora.safetensors --batch given/batch.safetensors --out ours.safetensors {flags}"));
    let ran = ran.succeeded();
    compare(place, "given/expected.safetensors", limits, flags);
    ran
}

/// Compares `ours.safetensors` with `expected`. A gradient that is zero there must be zero here.
#[track_caller]
pub fn compare(place: &Place, expected: &str, (forward, gradient): (f32, f32), flags: &str) {
    let (ours, theirs) = (read(&place.at("ours.safetensors")), read(&place.at(expected)));
    assert!(ours.keys().eq(theirs.keys()));
    for (key, (shape, expected)) in &theirs {
        let error = if ours[key].1 == *expected { 0.0 } else { distance(&ours[key].1, expected) };
        let limit = if key.ends_with(".grad") { gradient } else { forward };
        assert!(ours[key].0 == *shape && error <= limit, "{key} is off by {error} with {flags}");
    }
}

#[test]
fn the_cpu_agrees_with_diffusers_in_every_precision() {
    let place = Place::new();
    for (flags, limits) in [("", F32), ("--precision f16", F16), ("--precision bf16", BF16)] {
        agrees(&place, flags, limits);
    }
}

/// The adapter has every kind and form. `scripts/reference/adapters.py` wrote it and its results.
#[test]
fn lokr_loha_tucker_forms_norms_and_both_doras_agree_with_lycoris() {
    let place = Place::new();
    copy(&project("tests/fixtures/replay"), &place.at("given"));
    let on_vulkan = has("vulkan").then_some(("--device vulkan --precision f32 --vram 16MiB", F32));
    for (flags, limits) in [("", F32), ("--precision f16", F16)].into_iter().chain(on_vulkan) {
        place.run(&format!("replay --model model --lora given/lycoris.safetensors --batch given/batch.safetensors --out ours.safetensors {flags}")).succeeded();
        compare(&place, "given/lycoris-expected.safetensors", limits, flags);
    }
}

#[test]
fn vulkan_agrees_with_diffusers_with_room_and_with_the_least_memory() {
    if has("vulkan") {
        let place = Place::new();
        agrees(&place, "--device vulkan --precision f32", F32)
            .said("Training: everything stays on the GPU");
        agrees(&place, "--device vulkan --precision f32 --vram 16MiB", F32)
            .said("stages stream their weights");
    }
}

#[test]
fn webgpu_agrees_with_diffusers_in_f32_and_f16() {
    if has("webgpu") {
        let place = Place::new();
        agrees(&place, "--device webgpu --precision f32", F32);
        agrees(&place, "--device webgpu --precision f16", F16);
    }
}

#[test]
fn shards_variants_and_older_names_hold_the_same_model() {
    let place = Place::new();
    let take = |name: &str| {
        let tensors = read(&place.at(name));
        fs::remove_file(place.at(name)).unwrap();
        tensors
    };
    let mut first = take("model/unet/diffusion_pytorch_model.safetensors");
    let shards = [("second.safetensors", first.split_off("mid")), ("first.safetensors", first)];
    let map: serde_json::Map<_, _> = shards
        .iter()
        .flat_map(|(name, shard)| shard.keys().map(move |key| (key.clone(), json!(name))))
        .collect();
    shards.iter().for_each(|(name, shard)| write(&place.at("model/unet").join(name), shard));
    fs::write(
        place.at("model/unet/diffusion_pytorch_model.safetensors.index.json"),
        json!({ "weight_map": map }).to_string(),
    )
    .unwrap();

    let older = |key: String| {
        key.replace("to_q", "query")
            .replace("to_k", "key")
            .replace("to_v", "value")
            .replace("to_out.0", "proj_attn")
    };
    let vae = take("model/vae/diffusion_pytorch_model.safetensors")
        .into_iter()
        .map(|(key, tensor)| (older(key), tensor))
        .collect();
    write(&place.at("model/vae/diffusion_pytorch_model.fp16.safetensors"), &vae);

    // transformers 5 saves one file in place of these two.
    let [merges, vocabulary] = ["merges.txt", "vocab.json"]
        .map(|name| fs::read_to_string(place.at("model/tokenizer").join(name)).unwrap());
    let merges: Vec<Vec<_>> =
        merges.lines().skip(1).map(|rule| rule.split(' ').collect()).collect();
    let tokenizer = json!({ "model": { "merges": merges, "vocab": serde_json::from_str::<serde_json::Value>(&vocabulary).unwrap() } });
    fs::remove_file(place.at("model/tokenizer/merges.txt")).unwrap();
    fs::write(place.at("model/tokenizer/tokenizer.json"), tokenizer.to_string()).unwrap();
    agrees(&place, "", F32);
}
