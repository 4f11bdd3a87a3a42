//! The files of the families that read text with Qwen3, and of what resembles them.

use std::collections::BTreeMap;
use std::fs;

use lorakiln_shaders::DType;

use super::*;
use crate::autograd::Form;
use crate::containers::{LazyTensor, Safetensors, View};
use crate::diffusion::Shift;
use crate::families::anima::ANIMA;
use crate::families::chroma::CHROMA;
use crate::families::klein::KLEIN_4B;
use crate::families::krea2::KREA2;
use crate::families::z_image::Z_IMAGE;
use crate::families::{Preset, Scale};
use crate::models::VaeDesign;

type Listing = BTreeMap<String, Vec<usize>>;

const DENOISER: &str = "model.diffusion_model.";
const QWEN: &str = "text_encoders.qwen3_4b.transformer.model.";

/// The keys and shapes of a tiny model, with all its networks in one file as ComfyUI saves it.
fn listing(preset: &'static Preset) -> Listing {
    let architecture = preset.architecture(Scale::Tiny);
    let entry = |weight: &Weight| {
        let (prefix, spelling) = match (weight.part, architecture.text_encoder(weight.part)) {
            (Part::Denoiser, _) => (DENOISER, 1),
            (Part::Vae, _) => ("vae.", 1),
            (_, Some(encoder)) if encoder.name() == "Qwen3" => (QWEN, 0),
            (Part::Text(0), _) => ("text_encoders.t5xxl.transformer.", 0),
            _ => ("model.diffusion_model.llm_adapter.", 0),
        };
        let (key, view) = architecture.spellings(weight).swap_remove(spelling);
        let mut shape = weight.form.file_shape();
        match (view, weight.form) {
            (View::Rows { total, .. }, _) => shape[0] = total,
            (_, Form::Kernel { .. }) if architecture.vae.design == VaeDesign::Wan => {
                shape.insert(2, 3)
            }
            _ => {}
        }
        (format!("{prefix}{key}"), shape)
    };
    let mut listing: Listing = Models::new(&architecture).weights().map(entry).collect();
    if architecture.vae.design == VaeDesign::BatchNormed {
        listing.extend(["mean", "var"].map(|name| (format!("vae.bn.running_{name}"), vec![128])));
    }
    listing
}

fn open(name: &str, listing: &Listing, options: &ModelOptions) -> Result<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(format!("{name}.safetensors"));
    let tensor = |(key, shape): (&String, &Vec<usize>)| {
        let count = shape.iter().product();
        LazyTensor::floats(key, DType::BF16, shape, move || vec![0.5; count])
    };
    let file = Safetensors::new(listing.iter().map(tensor).collect(), &BTreeMap::new());
    fs::write(&path, file.to_bytes()).unwrap();
    Checkpoint::open(&path, options, &|_| ())
}

/// The message and the remedy for a tiny model, less the keys that contain `without`, and `with` more.
fn refusal(preset: &'static Preset, without: &str, with: &str) -> String {
    let mut listing = listing(preset);
    listing.retain(|key, _| without.is_empty() || !key.contains(without));
    listing.extend((!with.is_empty()).then(|| (with.into(), vec![4, 4])));
    let error = open("model", &listing, &ModelOptions::default()).err().expect("it is refused");
    format!("{error}; {}", error.remedy())
}

#[test]
fn each_is_known_by_its_keys_and_sized_from_its_shapes() {
    for preset in [&Z_IMAGE, &KLEIN_4B, &KREA2, &ANIMA, &CHROMA] {
        let mut listing = listing(preset);
        listing.extend(
            preset
                .family
                .unused_keys
                .iter()
                .map(|start| (format!("{DENOISER}{start}weight"), vec![2])),
        );
        let found = open("model", &listing, &ModelOptions::default()).unwrap();
        let made = Models::new(&preset.architecture(Scale::Tiny));
        assert_eq!(found.architecture.preset.name, preset.name);
        assert!(found.models.weights().eq(made.weights()), "{preset:?}");
    }
}

#[test]
fn a_distilled_model_is_told_by_its_name_unless_the_user_says() {
    for (preset, name, distilled, expected) in [
        (&Z_IMAGE, "z_image_bf16", None, ("Z-Image", 30, 4.0, Shift::Fixed(6.0))),
        (&Z_IMAGE, "z_image_turbo_bf16", None, ("Z-Image Turbo", 8, 1.0, Shift::Fixed(3.0))),
        (&Z_IMAGE, "a_fine_tune", Some(true), ("Z-Image Turbo", 8, 1.0, Shift::Fixed(3.0))),
        (
            &KLEIN_4B,
            "flux-2-klein-4b",
            None,
            ("FLUX.2 klein 4B distilled", 4, 1.0, Shift::BySizeAndSteps),
        ),
        (
            &KLEIN_4B,
            "flux-2-klein-base-4b",
            None,
            ("FLUX.2 klein 4B base", 50, 4.0, Shift::BySizeAndSteps),
        ),
        (&KREA2, "krea2_turbo", Some(false), ("Krea 2 Raw", 28, 5.5, Shift::BySize(6400))),
    ] {
        let options = ModelOptions { distilled, ..ModelOptions::default() };
        let found = open(name, &listing(preset), &options).unwrap().architecture;
        let steps = found.networks.sampling_steps();
        assert_eq!((&*found.name(), steps, found.guidance(), found.schedule.shift), expected);
    }
}

#[test]
fn a_lookalike_is_refused_by_its_name() {
    let more = |key: &str| format!("{DENOISER}{key}");
    for (preset, without, with, name) in [
        (&Z_IMAGE, "pad_token", String::new(), "is a Lumina 2 model"),
        (&Z_IMAGE, "", more("dec_net.weight"), "is a pixel-space Z-Image model"),
        (&Z_IMAGE, "", more("control_layers.0.weight"), "is a Z-Image ControlNet model"),
        (&KLEIN_4B, "", more("guidance_in.in_layer.weight"), "is a FLUX.2 dev model"),
        (&ANIMA, "llm_adapter", String::new(), "is a Cosmos model"),
        (&CHROMA, "", more("nerf_blocks.0.weight"), "is a Chroma Radiance model"),
        (&ANIMA, DENOISER, more("transformer_blocks.0.img_mod.1.weight"), "is a Qwen-Image model"),
        (&ANIMA, "", more("blocks.0.extra.weight"), "which no Anima denoiser has"),
        (
            &Z_IMAGE,
            "",
            format!("{QWEN}visual.pos_embed.weight"),
            "is Qwen3-VL, and the model reads plain Qwen3",
        ),
        (&KREA2, "", format!("{QWEN}layers.0.self_attn.q_proj.bias"), "is Qwen2 or Qwen2.5"),
        (&KLEIN_4B, "self_attn.q_norm", String::new(), "is another language model than Qwen3"),
        (&KLEIN_4B, "vae.bn.", String::new(), "is not FLUX.2's VAE"),
        (&Z_IMAGE, "model.layers.34.", String::new(), "its text encoder has too few layers"),
    ] {
        let said = refusal(preset, without, &with);
        assert!(said.contains(name), "{said}");
    }
}

#[test]
fn a_missing_part_is_named_with_where_to_get_it() {
    for (preset, without, words) in [
        (&Z_IMAGE, QWEN, ["has no Qwen3 text encoder", "Qwen/Qwen3-4B", "--text-encoder"]),
        (&KREA2, QWEN, ["has no Qwen3-VL text encoder", "Qwen/Qwen3-VL-4B", "--text-encoder"]),
        (&KLEIN_4B, "vae.", ["has no VAE", "flux2-vae", "--vae"]),
        (&ANIMA, "vae.", ["has no Qwen-Image VAE", "qwen_image_vae", "--vae"]),
    ] {
        let said = refusal(preset, without, "");
        assert!(words.iter().all(|word| said.contains(word)), "{said}");
    }
}
