//! Single-file checkpoints. They have no configs, so keys and shapes tell the family.

use super::file::{TensorFile, is_plain_fp8};
use super::holder::Holder;
use super::layout::Core;
use super::{USE_KNOWN, depth, lora, sizes};
use crate::error::{Error, Result};
use crate::layers::Part;
use crate::models::{Architecture, Denoiser, Family, Objective, Schedule, Spacing, UnetConfig};

const USE_BASE: &str = "use the model that it was made from";

pub fn read(file: &TensorFile) -> Result<Core> {
    let (family, holder) =
        recognize(file).map_err(|(cause, remedy)| Error::file(&file.path, cause, remedy))?;
    let is_depth = depth::is_file_of_one(file);
    let denoiser = match family {
        Family::Flux => sizes::flux(&holder).map(Denoiser::Flux),
        _ => sizes::unet(&holder, family)
            .map(|unet| Denoiser::Unet(UnetConfig { is_depth, channels: 4, ..unet })),
    };
    let denoiser = denoiser.ok_or_else(|| {
        Error::file(
            &file.path,
            format!("lacks layers that every {} checkpoint has", family.name()),
            USE_KNOWN,
        )
    })?;
    let schedule = match &denoiser {
        Denoiser::Flux(flux) => Schedule::flow((!flux.guided).then_some(1.0)),
        Denoiser::Unet(_) => schedule(family, &holder),
    };
    Ok(Core { family, denoiser, holder, schedule, cells: None })
}

/// The file's family and its denoiser, or what it is instead.
fn recognize(file: &TensorFile) -> Result<(Family, Holder), (&'static str, &'static str)> {
    let has = |text: &str| file.keys().any(|key| key.contains(text));
    let holder = Holder::within(Part::Denoiser, file);
    let objection = match () {
        () if lora::is_adapter(file) => {
            ("is a LoRA, not a model", "give the checkpoint that it was made for")
        }
        () if has("bitsandbytes__") || !quantizes_plainly(file) => (
            "is packed in a format that is not supported, such as bitsandbytes' NF4",
            "use a copy in bf16, fp8 or GGUF; --quantize nf4 packs it while loading",
        ),
        () if has("joint_blocks.") => {
            ("is a Stable Diffusion 3 model, which is not supported", USE_KNOWN)
        }
        () if has("distilled_guidance_layer.") => {
            ("is a Chroma model, which is not supported", USE_KNOWN)
        }
        () if has("edm_mean") || has("edm_vpred.") => {
            ("has the EDM objective of Playground 2.5 or CosXL, which is not supported", USE_KNOWN)
        }
        () if has("input_hint_block.") || has("controlnet_") => {
            ("is a ControlNet, not a model", "give the checkpoint that it was made for")
        }
        () if holder.is_none() && has("down_blocks.") => {
            ("is one part of a diffusers folder", "give the folder that holds `model_index.json`")
        }
        () => {
            let holder = holder.ok_or((
                "is not a Stable Diffusion or FLUX checkpoint: it has no denoiser",
                USE_KNOWN,
            ))?;
            return family(file, &holder).map(|family| (family, holder));
        }
    };
    Err(objection)
}

fn family(file: &TensorFile, holder: &Holder) -> Result<Family, (&'static str, &'static str)> {
    if let Some(channels) = holder.side("x_embedder.weight", 1) {
        return match channels {
            384 => Err((super::INPAINTING, USE_BASE)),
            _ if Some(channels) != holder.side("proj_out.weight", 0) => {
                Err((super::CONDITIONED, USE_BASE))
            }
            _ => Ok(Family::Flux),
        };
    }
    let inputs = |key: &str| holder.plain_shape(key).and_then(|shape| shape.get(1).copied());
    let is_linear = |key: &str| {
        key.starts_with(holder.prefix)
            && key.ends_with(".proj_in.weight")
            && file.shape(key).is_some_and(|shape| shape.len() == 2)
    };
    let has = |start: &str| file.keys().any(|key| key.starts_with(start));
    match (inputs("input_blocks.0.0.weight"), inputs("label_emb.0.0.weight")) {
        (Some(9), _) => Err((super::INPAINTING, USE_BASE)),
        (Some(channels), _) if channels != 4 + 4 * usize::from(depth::is_file_of_one(file)) => {
            Err((super::CONDITIONED, USE_BASE))
        }
        (_, Some(2560)) => Err((super::REFINER, "use the SDXL base model")),
        (_, Some(_)) if has("cond_stage_model.") => {
            Err(("is an unCLIP model, which is not supported", USE_BASE))
        }
        (_, Some(_)) => Ok(Family::Sdxl),
        _ if file.keys().any(is_linear) => Ok(Family::Sd2),
        _ => Ok(Family::Sd1),
    }
}

/// Whether every layer that ComfyUI's metadata lists is fp8 with one scale.
fn quantizes_plainly(file: &TensorFile) -> bool {
    let listed =
        file.metadata("_quantization_metadata").and_then(|text| serde_json::from_str(text).ok());
    let listed: serde_json::Value = listed.unwrap_or_default();
    let mut layers = listed["layers"].as_object().into_iter().flat_map(|layers| layers.values());
    layers.all(|layer| layer["format"].as_str().or(layer.as_str()).is_none_or(is_plain_fp8))
}

fn schedule(family: Family, holder: &Holder) -> Schedule {
    let (file, usual) = (&holder.files[0], Architecture::published(family).schedule);
    let told = match file.metadata("modelspec.prediction_type") {
        _ if file.shape("v_pred").is_some() => Some(true),
        Some("v" | "v_prediction") => Some(true),
        Some("epsilon") => Some(false),
        _ => None,
    };
    let guessed = told.is_none() && family == Family::Sd2;
    let is_velocity = told.unwrap_or_else(|| guessed && looks_like_velocity(holder));
    Schedule {
        objective: if is_velocity { Objective::Velocity } else { Objective::Noise },
        guessed,
        zero_snr: file.shape("ztsnr").is_some(),
        spacing: depth::is_file_of_one(file).then_some(Spacing::Trailing).or(usual.spacing),
        ..usual
    }
}

/// SD2's two kinds have the same keys and shapes. As ComfyUI has found, one bias is spread wider
/// in the kind that predicts v.
fn looks_like_velocity(holder: &Holder) -> bool {
    let key = format!("{}output_blocks.11.1.transformer_blocks.0.norm1.bias", holder.prefix);
    let values = holder.files[0].get(&key).map(|bias| bias.values()).unwrap_or_default();
    let mean =
        |power| values.iter().map(|value| value.powi(power)).sum::<f32>() / values.len() as f32;
    (mean(2) - mean(1).powi(2)).sqrt() > 0.09
}
