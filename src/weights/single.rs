//! Single-file checkpoints. They have no configs, so the family and the sizes come from shapes.

use std::path::Path;

use super::checkpoint::Layout;
use super::{TensorFile, USE_SD1, names};
use crate::error::{Error, Result};
use crate::models::{Architecture, ClipConfig, Part, UnetConfig, VaeConfig};

pub const UNET: &str = "model.diffusion_model.";
pub const VAE: &str = "first_stage_model.";
pub const TEXT: &str = "cond_stage_model.transformer.";

pub fn read(path: &Path) -> Result<Layout> {
    let file = TensorFile::open(path)?;
    if let Some((cause, remedy)) = objection(&file) {
        return Err(Error::file(path, cause, remedy));
    }
    let sized = || {
        Some(Architecture {
            unet: unet(&file)?,
            vae: vae(&file)?,
            clip: clip(&file)?,
            ..Architecture::sd1()
        })
    };
    let architecture = sized().ok_or_else(|| {
        Error::file(path, "lacks layers that every Stable Diffusion 1.x checkpoint has", USE_SD1)
    })?;
    if let Some(flaw) = architecture.flaw() {
        return Err(Error::file(path, format!("is not supported: {flaw}"), USE_SD1));
    }
    let files = [Part::Text, Part::Vae, Part::Unet]
        .into_iter()
        .map(|part| (part, vec![file.clone()]))
        .collect();
    Ok(Layout { architecture, tokenizer: None, files, keys: names::original, unet_prefix: UNET })
}

/// What the file is instead, if it is not a whole Stable Diffusion 1.x checkpoint.
fn objection(file: &TensorFile) -> Option<(&'static str, &'static str)> {
    const WHOLE: &str =
        "use a checkpoint that holds the UNet, the VAE and the text encoder, or a diffusers folder";
    let keys = file.keys();
    let has = |text: &str| keys.iter().any(|key| key.contains(text));
    let first_inputs =
        file.shape(&format!("{UNET}input_blocks.0.0.weight")).and_then(|shape| shape.get(1));
    let predicts_v =
        file.shape("v_pred").is_some() || file.metadata("modelspec.prediction_type") == Some("v");
    Some(match () {
        () if ["lora_", "hada_", "lokr_"].into_iter().any(has) => {
            ("is a LoRA, not a model", "give the checkpoint that it was made for")
        }
        () if has("double_blocks.") => ("is a FLUX model, which is not supported", USE_SD1),
        () if has("joint_blocks.") => {
            ("is a Stable Diffusion 3 model, which is not supported", USE_SD1)
        }
        () if has("conditioner.embedders.") && has("label_emb.") => {
            ("is an SDXL model, which is not supported", USE_SD1)
        }
        () if has("cond_stage_model.model.") || has("conditioner.embedders.") => {
            ("is a Stable Diffusion 2 model, which is not supported", USE_SD1)
        }
        () if has("down_blocks.") => {
            ("is one part of a diffusers folder", "give the folder that holds `model_index.json`")
        }
        () if first_inputs.is_none() => {
            ("is not a Stable Diffusion checkpoint: it has no UNet", USE_SD1)
        }
        () if first_inputs == Some(&9) => (
            "is an inpainting model, which is not supported",
            "use the model that it was made from",
        ),
        () if first_inputs != Some(&4) => {
            ("is conditioned on pictures, which is not supported", USE_SD1)
        }
        () if predicts_v => (
            "uses v-prediction, which is not supported",
            "choose a checkpoint that predicts the noise",
        ),
        () if !has(VAE) => ("has no VAE", WHOLE),
        () if !has(TEXT) => ("has no text encoder", WHOLE),
        () => return None,
    })
}

fn unet(file: &TensorFile) -> Option<UnetConfig> {
    let side = |key: String, axis: usize| file.shape(&format!("{UNET}{key}"))?.get(axis).copied();
    let halves = |block: usize| side(format!("input_blocks.{block}.0.op.weight"), 0).is_some();
    let width = |block: usize| side(format!("input_blocks.{block}.0.in_layers.2.weight"), 0);
    let attends = |block: usize| side(format!("input_blocks.{block}.1.norm.weight"), 0).is_some();
    let resnets = (1..).take_while(|block| !halves(*block) && width(*block).is_some()).count();
    let firsts =
        (1..).step_by(resnets + 1).map_while(|block| Some((width(block)?, [attends(block); 2])));
    let (widths, attends): (Vec<_>, Vec<_>) = firsts.unzip();
    let context = side("middle_block.1.transformer_blocks.0.attn2.to_k.weight".into(), 1)?;
    Some(UnetConfig {
        heads: vec![8; widths.len()],
        widths,
        attends,
        resnets,
        context,
        ..UnetConfig::sd1()
    })
}

fn vae(file: &TensorFile) -> Option<VaeConfig> {
    let width = |level: usize, block: usize| {
        file.shape(&format!("{VAE}encoder.down.{level}.block.{block}.conv1.weight"))?
            .first()
            .copied()
    };
    let (widths, resnets) = (
        (0..).map_while(|level| width(level, 0)).collect(),
        (0..).map_while(|block| width(0, block)).count(),
    );
    let channels = *file.shape(&format!("{VAE}post_quant_conv.weight"))?.first()?;
    Some(VaeConfig { channels, widths, resnets, ..VaeConfig::sd1() })
}

fn clip(file: &TensorFile) -> Option<ClipConfig> {
    let shape = |key: &str| {
        file.shape(&format!("{TEXT}text_model.{key}"))
            .or_else(|| file.shape(&format!("{TEXT}{key}")))
    };
    let &[vocabulary, width] = shape("embeddings.token_embedding.weight")? else { return None };
    let layers =
        (0..).map_while(|layer| shape(&format!("encoder.layers.{layer}.mlp.fc1.weight"))).count();
    let inner_width = *shape("encoder.layers.0.mlp.fc1.weight")?.first()?;
    Some(ClipConfig {
        vocabulary,
        width,
        inner_width,
        heads: width.div_ceil(64),
        layers,
        ..ClipConfig::large()
    })
}
