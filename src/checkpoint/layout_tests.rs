//! One model, in the other ways that tools save it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;

use lorakiln_shaders::DType;

use super::*;
use crate::containers::{LazyTensor, Safetensors, folder};
use crate::families::flux::FLUX1;
use crate::families::stable_diffusion::presets::{SD1, SD2};
use crate::families::{Preset, Scale, vae};
use crate::testing::write_single;

const PREFIX: &str = "model.diffusion_model.";

/// Copies a file with other keys and some more tensors, and with the tensor `double` in f64.
fn copy(from: &Path, to: &Path, rename: impl Fn(&str) -> String, more: &[&str], double: &str) {
    let file = TensorFile::open(from).unwrap();
    let tensor = |key: &str| {
        let mut tensor = LazyTensor { key: rename(key), ..file.copy(key).unwrap() };
        if key.ends_with(double) {
            let values = file.get(key).unwrap().values().into_iter().map(f64::from);
            let bytes = Vec::from_iter(values.flat_map(f64::to_le_bytes));
            tensor.dtype = "F64".into();
            tensor.len = bytes.len();
            tensor.write = Box::new(move |to| to.write_all(&bytes));
        }
        tensor
    };
    let more = more.iter().map(|key| LazyTensor::floats(key, DType::F32, &[1], || vec![1.0]));
    let tensors = file.keys().map(tensor).chain(more).collect();
    fs::write(to, Safetensors::new(tensors, &BTreeMap::new()).to_bytes()).unwrap();
}

/// The notices on opening a changed copy of a tiny model, which must be the same model.
fn notices(preset: &'static Preset, rename: impl Fn(&str) -> String, more: &[&str]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let [clean, other] = ["clean", "other"].map(|name| folder.path().join(name));
    write_single(&clean, &preset.architecture(Scale::Tiny), |_| ());
    copy(&clean, &other, rename, more, "proj_out.bias");
    let events = RefCell::new(Vec::new());
    let report = |event| events.borrow_mut().push(format!("{event:?}"));
    let clean = Checkpoint::open(&clean, &ModelOptions::default(), &|_| ()).unwrap();
    let other = Checkpoint::open(&other, &ModelOptions::default(), &report).unwrap();
    assert_eq!(format!("{:?}", other.architecture), format!("{:?}", clean.architecture));
    for weight in clean.models.weights() {
        let [clean, other] = [&clean, &other].map(|model| model.stored(weight).unwrap().values());
        assert!(clean == other, "{}", weight.name);
    }
    events.into_inner()
}

#[test]
fn a_denoiser_is_found_under_each_prefix() {
    for prefix in detect::DENOISER_PREFIXES {
        let more = ["model_sampling.sigmas", "model_ema.decay"];
        assert_eq!(notices(&SD1, |key| key.replace(PREFIX, prefix), &more), [""; 0]);
    }
}

#[test]
fn flux_opens_as_comfyui_now_saves_it() {
    for prefix in [PREFIX, "model.", "diffusion_model."] {
        let rename = |key: &str| key.replace(PREFIX, prefix).replace("_norm.scale", "_norm.weight");
        assert_eq!(notices(&FLUX1, rename, &[]), [""; 0]);
    }
}

#[test]
fn a_models_leftover_lora_is_counted_and_not_used() {
    let more = [
        "lora_unet_x.lora_down.weight",
        "lora_unet_x.alpha",
        "model.diffusion_model.out.2.lora_A.default.weight",
        "model.diffusion_model.out.2.alpha",
    ];
    let wrapped = |key: &str| {
        key.replace(".to_k.", ".to_k.base_layer.").replace(".proj_in.", ".proj_in.base_layer.")
    };
    for preset in [&SD2, &FLUX1] {
        let mut notices = notices(preset, wrapped, &more);
        notices.retain(|notice| notice.contains("holds 4 tensors of a LoRA"));
        assert!(notices.len() == 1 && notices[0].contains("are not used"), "{notices:?}");
    }
}

#[test]
fn a_lora_with_one_whole_layer_is_still_a_lora() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lora");
    write_single(&path, &FLUX1.architecture(Scale::Tiny), |listing| {
        listing.retain(|(key, _)| key.ends_with("img_in.weight"));
        listing.extend(["x.lora_A.weight", "x.lora_B.weight"].map(|key| (key.into(), vec![1, 1])));
    });
    let error = Checkpoint::open(&path, &ModelOptions::default(), &|_| ()).err().unwrap();
    assert!(error.to_string().contains("is a LoRA, not a model"), "{error}");
}

#[test]
fn a_folders_weights_are_its_first_whole_variant() {
    let doodle = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/doodle/model/vae");
    // Each of `endings` follows the stem. An index names the one shard that has its variant.
    let chosen = |endings: &[&str]| {
        let place = tempfile::tempdir().unwrap();
        fs::copy(doodle.join("config.json"), place.path().join("config.json")).unwrap();
        for ending in endings {
            let path = place.path().join(format!("diffusion_pytorch_model{ending}"));
            let variant = [".bf16", ".ema"].into_iter().find(|variant| ending.contains(variant));
            let shard = format!("diffusion_pytorch_model{}-1-of-1.bin", variant.unwrap_or(""));
            let bytes = match ending.ends_with(".json") {
                true => serde_json::json!({ "weight_map": { "any": shard } }).to_string().into(),
                false => fs::read(doodle.join("diffusion_pytorch_model.safetensors")).unwrap(),
            };
            fs::write(path, bytes).unwrap();
        }
        match folder::network(place.path(), &vae::COMPONENT) {
            Ok(network) => network.path().display().to_string(),
            Err(error) => error.to_string(),
        }
    };
    for (endings, expected) in [
        (&[".fp16.bin"][..], "model.fp16.bin"),
        (&[".bf16.safetensors", ".bin"], "model.bf16.safetensors"),
        (&[".fp16.safetensors", ".safetensors", ".ema.safetensors"], "model.safetensors"),
        (&[".safetensors.index.json", ".fp16.safetensors"], "model.fp16.safetensors"),
        (&[".bin.index.json", "-1-of-1.bin"], "model-1-of-1.bin"),
        (&[".bin.index.bf16.json", ".bf16-1-of-1.bin"], "model.bf16-1-of-1.bin"),
        (&[".ema.bin.index.json", ".ema-1-of-1.bin"], "model.ema-1-of-1.bin"),
        (&[".non_ema.bin"], "model.non_ema.bin"),
        (&[".bin.index.json"], "model-1-of-1.bin` does not exist"),
        (&[".ema.bin", ".non_ema.bin"], "holds several variants"),
        (&[".ema-1-of-1.bin"], "holds no weights"),
    ] {
        let found = chosen(endings);
        assert!(found.contains(expected), "{endings:?}: {found}");
    }
}
