//! Single-file checkpoints. They have no configs, so keys and shapes tell the version and its sizes.

use super::presets::Version;
use crate::containers::NetworkFiles;
use crate::diffusion::{Objective, Schedule, Spacing};
use crate::error::Error;
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::{depth, detect};
use crate::models::UnetConfig;

pub fn read(files: &NetworkFiles) -> Result<Architecture> {
    let file = &files.files[0];
    let version =
        version(files).map_err(|(cause, remedy)| Error::file(&file.path, cause, remedy))?;
    let unet = unet(files, version).ok_or_else(|| detect::incomplete(files, version.preset()))?;
    Ok(version.architecture(
        UnetConfig { is_depth: depth::is_file_of_one(file), ..unet },
        schedule(version, files),
    ))
}

/// Which it is, or what it is instead and the remedy.
fn version(files: &NetworkFiles) -> Result<Version, (&'static str, &'static str)> {
    let file = &files.files[0];
    let inputs = |key: &str| files.plain_shape(key).and_then(|shape| shape.get(1).copied());
    let is_linear = || files.shapes_ending(".proj_in.weight").any(|shape| shape.len() == 2);
    let has = |start: &str| file.keys().any(|key| key.starts_with(start));
    match (inputs("input_blocks.0.0.weight"), inputs("label_emb.0.0.weight")) {
        (Some(9), _) => Err((detect::INPAINTING, detect::USE_BASE)),
        (Some(channels), _) if channels != 4 + 4 * usize::from(depth::is_file_of_one(file)) => {
            Err((detect::CONDITIONED, detect::USE_BASE))
        }
        (_, Some(2560)) => Err((super::REFINER, "use the SDXL base model")),
        (_, Some(_)) if has("cond_stage_model.") => {
            Err(("is an unCLIP model, which is not supported", detect::USE_BASE))
        }
        (_, Some(_)) => Ok(Version::Sdxl),
        _ if is_linear() => Ok(Version::Sd2),
        _ => Ok(Version::Sd1),
    }
}

/// What shapes cannot tell, such as the number of heads, is as in the published models.
fn unet(files: &NetworkFiles, version: Version) -> Option<UnetConfig> {
    let side = |key: String, axis: usize| files.plain_shape(&key)?.get(axis).copied();
    let width = |block: usize| side(format!("input_blocks.{block}.0.in_layers.2.weight"), 0);
    let depth = |block: String| {
        (0..)
            .map_while(|i| side(format!("{block}.1.transformer_blocks.{i}.norm1.weight"), 0))
            .count()
    };
    let resnets = (1..).map_while(width).count();
    let widths: Vec<_> = (1..).step_by(resnets + 1).map_while(width).collect();
    let depths = |way: &str, first: usize, count: usize| {
        let level = |level: usize| {
            (0..count)
                .map(|i| depth(format!("{way}.{}", first + level * (resnets + 1) + i)))
                .collect()
        };
        (0..widths.len()).map(level).collect()
    };
    let text_keys = files.shapes_ending(".attn2.to_k.weight").next()?;
    let size_features = version.unet().size_features;
    Some(UnetConfig {
        heads: widths
            .iter()
            .map(|width| if version == Version::Sd1 { 8 } else { width.div_ceil(64) })
            .collect(),
        down: depths("input_blocks", 1, resnets),
        middle: depth("middle_block".into()),
        up: depths("output_blocks", 0, resnets + 1),
        widths,
        linear_projections: version != Version::Sd1,
        context: *text_keys.get(1)?,
        pooled: side("label_emb.0.0.weight".into(), 1)
            .unwrap_or(0)
            .checked_sub(6 * size_features)?,
        size_features,
        ..Version::Sd1.unet()
    })
}

fn schedule(version: Version, files: &NetworkFiles) -> Schedule {
    let file = &files.files[0];
    let default = version.schedule();
    let declared = match file.metadata("modelspec.prediction_type") {
        _ if file.shape("v_pred").is_some() => Some(true),
        Some("v" | "v_prediction") => Some(true),
        Some("epsilon") => Some(false),
        _ => None,
    };
    let guessed = declared.is_none() && version == Version::Sd2;
    let is_velocity = declared.unwrap_or_else(|| guessed && looks_like_velocity(files));
    Schedule {
        objective: if is_velocity { Objective::Velocity } else { Objective::Epsilon },
        guessed,
        zero_snr: file.shape("ztsnr").is_some(),
        spacing: depth::is_file_of_one(file).then_some(Spacing::Trailing).or(default.spacing),
        ..default
    }
}

/// SD2's two kinds have the same keys and shapes. As ComfyUI has found, one bias is spread wider
/// in the kind that predicts v.
fn looks_like_velocity(files: &NetworkFiles) -> bool {
    let key = format!("{}output_blocks.11.1.transformer_blocks.0.norm1.bias", files.prefix);
    let values = files.files[0].get(&key).map(|bias| bias.values()).unwrap_or_default();
    let mean =
        |power| values.iter().map(|value| value.powi(power)).sum::<f32>() / values.len() as f32;
    (mean(2) - mean(1).powi(2)).sqrt() > 0.09
}
