//! Single files, on a tiny model in the published layout.

use super::*;
use crate::testing::{tiny, write_tiny};

fn open(change: impl FnOnce(&mut Vec<(String, Vec<usize>)>)) -> crate::Result<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    write_tiny(&folder.path().join("tiny.safetensors"), change);
    Checkpoint::open(&folder.path().join("tiny.safetensors"), &|_| ())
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
        (
            refusal(
                "cond_stage",
                &[("conditioner.embedders.0.x", &[1]), ("U.label_emb.0.0.weight", &[1])],
            ),
            "is an SDXL model",
        ),
        (
            refusal("cond_stage", &[("cond_stage_model.model.x", &[1])]),
            "is a Stable Diffusion 2 model",
        ),
        (refusal("", &[("double_blocks.0.x", &[1])]), "is a FLUX model"),
        (refusal("", &[("lora_unet_x.alpha", &[1])]), "is a LoRA, not a model"),
        (
            refusal("input_blocks.0.0.weight", &[("U.input_blocks.0.0.weight", &[64, 9, 3, 3])]),
            "is an inpainting model",
        ),
        (refusal("nothing", &[("v_pred", &[0])]), "uses v-prediction"),
        (refusal("first_stage_model", &[]), "has no VAE"),
        (refusal("out.2.bias", &[]), "lacks the tensor `model.diffusion_model.out.2.bias`"),
        (
            refusal("out.2.bias", &[("U.out.2.bias", &[5])]),
            "with the shape [5], where [4] is needed",
        ),
        (
            refusal("nothing", &[("U.middle_block.1.transformer_blocks.1.norm1.bias", &[64])]),
            "which no Stable Diffusion 1.x UNet has",
        ),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}
