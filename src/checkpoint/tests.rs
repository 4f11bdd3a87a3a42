//! Single files, on tiny models in the published layouts.

use super::*;
use crate::autograd::{Form, Part, Weight};
use crate::config::{ModelOptions, Prediction};
use crate::containers::View;
use crate::diffusion::Objective;
use crate::families::flux::FLUX1;
use crate::families::stable_diffusion::presets::{SD2, SDXL};
use crate::families::{Architecture, Preset, Scale};
use crate::testing::{tiny, write_single};

type Listing = Vec<(String, Vec<usize>)>;

fn open(change: impl FnOnce(&mut Listing)) -> crate::Result<Checkpoint> {
    open_as(&tiny(), &ModelOptions::default(), change)
}

fn open_as(
    architecture: &Architecture,
    options: &ModelOptions,
    change: impl FnOnce(&mut Listing),
) -> crate::Result<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    write_single(&folder.path().join("tiny.safetensors"), architecture, change);
    Checkpoint::open(&folder.path().join("tiny.safetensors"), options, &|_| ())
}

#[test]
fn sdxl_and_flux_are_known_and_sized_from_their_shapes() {
    for architecture in [&SDXL, &FLUX1].map(|preset| preset.architecture(Scale::Tiny)) {
        let found = open_as(&architecture, &ModelOptions::default(), |_| ()).unwrap().architecture;
        assert_eq!(format!("{found:?}"), format!("{architecture:?}"));
    }
    let schnell = |listing: &mut Listing| listing.retain(|(key, _)| !key.contains("guidance_in"));
    let found = open_as(&FLUX1.architecture(Scale::Tiny), &ModelOptions::default(), schnell)
        .unwrap()
        .architecture;
    assert_eq!(
        (found.name(), found.networks.context()[0], found.schedule.shift),
        ("FLUX.1 schnell".into(), 256, crate::diffusion::Shift::Fixed(1.0))
    );
}

#[test]
fn the_objective_is_read_or_guessed_and_the_user_has_the_last_word() {
    let objective = |preset: &'static Preset, marks: &[&str], prediction| {
        let options = ModelOptions { prediction, ..ModelOptions::default() };
        let mark = |listing: &mut Listing| {
            listing.extend(marks.iter().map(|key| (key.to_string(), vec![0])))
        };
        let Architecture { schedule, resolution, .. } =
            open_as(&preset.architecture(Scale::Tiny), &options, mark).ok()?.architecture;
        Some((schedule.objective, schedule.zero_snr, schedule.guessed, resolution))
    };
    assert_eq!(
        objective(&SDXL, &["v_pred", "ztsnr"], None),
        Some((Objective::Velocity, true, false, 1024))
    );
    assert_eq!(objective(&SDXL, &["ztsnr"], None), None);
    assert_eq!(objective(&SD2, &[], None), Some((Objective::Epsilon, false, true, 512)));
    assert_eq!(
        objective(&SD2, &[], Some(Prediction::V)),
        Some((Objective::Velocity, false, false, 768))
    );
}

#[test]
fn fused_transposed_and_swapped_weights_are_cut_from_their_published_keys() {
    let rows = |start, len, total| View::Rows { start, len, total };
    for (part, name, outputs, key, view) in [
        (
            Part::Text(1),
            "text_model.encoder.layers.3.self_attn.v_proj.bias",
            1280,
            "transformer.resblocks.3.attn.in_proj_bias",
            rows(2560, 1280, 3840),
        ),
        (Part::Text(1), "text_projection.weight", 1280, "text_projection", View::Transposed),
        (
            Part::Text(1),
            "encoder.block.2.layer.1.DenseReluDense.wi_0.weight",
            1,
            "enc.blk.2.ffn_gate.weight",
            View::Whole,
        ),
        (
            Part::Denoiser,
            "transformer_blocks.4.attn.add_k_proj.weight",
            3072,
            "double_blocks.4.txt_attn.qkv.weight",
            rows(3072, 3072, 9216),
        ),
        (
            Part::Denoiser,
            "single_transformer_blocks.0.proj_mlp.bias",
            12_288,
            "single_blocks.0.linear1.bias",
            rows(9216, 12_288, 21_504),
        ),
        (
            Part::Denoiser,
            "norm_out.linear.weight",
            6144,
            "final_layer.adaLN_modulation.1.weight",
            View::Swapped,
        ),
    ] {
        let weight = Weight { part, name: name.into(), form: Form::Vector(outputs) };
        let preset = if name.starts_with("text_") { &SDXL } else { &FLUX1 };
        assert_eq!(
            preset.architecture(Scale::Published).spellings(&weight).swap_remove(1),
            (key.into(), view)
        );
    }
}

#[test]
fn a_single_file_is_sized_from_its_shapes_whatever_else_it_carries() {
    let old_with_extras = |listing: &mut Vec<(String, Vec<usize>)>| {
        listing.iter_mut().for_each(|(key, _)| *key = key.replace("text_model.", ""));
        listing.extend(
            ["betas", "model_ema.decay", "cond_stage_model.transformer.embeddings.position_ids"]
                .map(|key| (key.into(), vec![1])),
        );
    };
    for checkpoint in [open(|_| ()), open(old_with_extras)] {
        assert_eq!(format!("{:?}", checkpoint.unwrap().architecture), format!("{:?}", tiny()));
    }
}

#[test]
fn lookalikes_and_partial_files_are_refused_by_name() {
    const UNET: &str = "model.diffusion_model.";
    let refusal = |drop: &str, add: &[(&str, &[usize])]| {
        let result = open(|listing| {
            listing.retain(|(key, _)| !key.contains(drop));
            listing
                .extend(add.iter().map(|(key, shape)| (key.replace("U.", UNET), shape.to_vec())));
        });
        result.err().expect("a refusal").to_string()
    };
    for (message, expected) in [
        (refusal("cond_stage", &[("U.label_emb.0.0.weight", &[1, 2560])]), "is an SDXL refiner"),
        (refusal("nothing", &[("U.label_emb.0.0.weight", &[1, 2048])]), "is an unCLIP model"),
        (refusal("nothing", &[("edm_mean", &[1])]), "has the EDM objective"),
        (refusal("", &[("img_in.weight", &[8, 384])]), "is an inpainting model"),
        (refusal("", &[("lora_unet_x.alpha", &[1])]), "is a LoRA, not a model"),
        (
            refusal("input_blocks.0.0.weight", &[("U.input_blocks.0.0.weight", &[64, 9, 3, 3])]),
            "is an inpainting model",
        ),
        (refusal("first_stage_model", &[]), "has no VAE"),
        (refusal("out.2.bias", &[]), "lacks the tensor `model.diffusion_model.out.2.bias`"),
        (
            refusal("out.2.bias", &[("U.out.2.bias", &[5])]),
            "with the shape [5], where [4] is needed",
        ),
        (
            refusal("nothing", &[("U.middle_block.1.extra.bias", &[64])]),
            "which no Stable Diffusion 1.x denoiser has",
        ),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}
