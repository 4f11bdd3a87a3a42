//! How files keep the VAE that the families share, and its sizes.

use crate::error::{Error, Result};
use std::path::Path;

use serde_json::json;

use super::family::Scale;
use super::wan_vae;
use crate::autograd::Part;
use crate::containers::{Component, JsonConfig, Library, NetworkFiles, Spelling, View, respell};
use crate::models::{Scaling, VaeConfig, VaeDesign};

pub const COMPONENT: Component = Component {
    part: Part::Vae,
    title: "VAE",
    subfolder: "vae",
    library: Library::Diffusers,
    prefixes: &["first_stage_model.", "vae.", ""],
    marker_key: "encoder.conv_in.weight",
    // Only the decoder's blocks are numbered by the levels, and sizing reads none of those.
    other_keys: |name, _| other_keys(name, 4),
    is_renamed_in_files: true,
    lora_prefixes: &[],
    flag: Some("--vae"),
    if_missing: "give one as --vae",
};

/// FLUX.1's, which other families have too.
pub const SIXTEEN_CHANNELS: Component = Component {
    if_missing: "give `ae.safetensors`, from black-forest-labs/FLUX.1-schnell on Hugging Face, as --vae",
    ..COMPONENT
};

const BATCH_NORM_EPSILON: f32 = 1e-4;

/// The sizes of the VAE in `files`, for the model at `model`. The denoiser was trained on latents
/// of one scale, whichever VAE makes them now.
pub fn read(model: &Path, files: &NetworkFiles, default: &VaeConfig) -> Result<VaeConfig> {
    let is_wan = default.design == VaeDesign::Wan;
    let from_config = if is_wan { wan_vae::from_config } else { from_config };
    let from_shapes = if is_wan { wan_vae::from_shapes } else { from_shapes };
    let config = model.join("vae/config.json");
    let original = if config.is_file() {
        from_config(&JsonConfig::read(&config)?, default)?
    } else {
        default.clone()
    };
    let vae = match &files.config {
        Some(config) => from_config(config, &original)?,
        None => from_shapes(files, &original).ok_or_else(|| files.incomplete())?,
    };
    let statistics = match default.design {
        VaeDesign::BatchNormed => batch_norm(files)?,
        _ => original.statistics,
    };
    Ok(VaeConfig { scale: original.scale, shift: original.shift, statistics, ..vae })
}

/// The statistics of the patches of latents, which FLUX.2's VAE holds.
fn batch_norm(files: &NetworkFiles) -> Result<Vec<Scaling>> {
    let values = |key: &str| {
        let absent =
            || Error::file(files.path(), "is not FLUX.2's VAE", files.component.if_missing);
        let (file, key) = files.holder(key).ok_or_else(absent)?;
        Ok::<_, Error>(file.get(&key)?.values())
    };
    let means = values("bn.running_mean")?;
    let variances = values("bn.running_var")?.into_iter();
    let deviations =
        Vec::from_iter(variances.map(|variance| (variance + BATCH_NORM_EPSILON).sqrt()));
    Ok(Scaling::of(&means, &deviations))
}

/// FLUX.1's VAE at this scale.
pub fn sixteen_channels(scale: Scale) -> VaeConfig {
    let vae = VaeConfig {
        channels: 16,
        scale: 0.3611,
        shift: 0.1159,
        projected: false,
        ..VaeConfig::kl_f8()
    };
    scaled(vae, scale)
}

/// `vae` at this scale.
pub fn scaled(vae: VaeConfig, scale: Scale) -> VaeConfig {
    if scale == Scale::Published {
        vae
    } else {
        VaeConfig { widths: vec![32, 32, 64], resnets: 1, ..vae }
    }
}

/// The other keys of one of the weights of `vae`.
pub fn keys(name: &str, vae: &VaeConfig) -> Vec<Spelling> {
    match vae.design {
        VaeDesign::Wan => wan_vae::other_keys(name, vae.resnets),
        _ => other_keys(name, vae.widths.len()),
    }
}

/// A weight's keys in the original files, in those of early diffusers, and in FLUX.2's, which has
/// the convolutions beside the latents within its two halves.
pub fn other_keys(name: &str, levels: usize) -> Vec<Spelling> {
    let early = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")];
    let half = if name.starts_with("post_") { "decoder" } else { "encoder" };
    let within = name.contains("quant_conv").then(|| format!("{half}.{name}"));
    let keys = [original_key(name, levels), respell(name, &early)].into_iter().chain(within);
    keys.map(|key| (key, View::Whole)).collect()
}

fn original_key(name: &str, levels: usize) -> String {
    let renames = [
        ("mid_block.resnets.0", "mid.block_1"),
        ("mid_block.resnets.1", "mid.block_2"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        (".to_", "."),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ];
    let name = respell(name, &renames);
    let Some((half, (way, block, kind, index, rest))) =
        name.split_once('.').and_then(|(half, rest)| Some((half, split_block(rest)?)))
    else {
        return name;
    };
    let level = if way == "down_blocks" {
        format!("down.{block}")
    } else {
        format!("up.{}", levels - 1 - block)
    };
    match kind {
        "resnets" => format!("{half}.{level}.block.{index}.{rest}"),
        _ => format!("{half}.{level}.{}.{rest}", kind.trim_end_matches("rs")),
    }
}

/// The parts of a name such as `down_blocks.1.resnets.0.conv1.weight`.
pub fn split_block(name: &str) -> Option<(&str, usize, &str, usize, &str)> {
    let [way, block, kind, index, rest] = name.splitn(5, '.').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some((way, block.parse().ok()?, kind, index.parse().ok()?, rest))
}

fn from_config(config: &JsonConfig, default: &VaeConfig) -> Result<VaeConfig> {
    let projected = config.or("use_quant_conv", true)?;
    if default.design == VaeDesign::BatchNormed {
        config.expect(json!({ "batch_norm_eps": 1e-4, "patch_size": [2, 2], "decoder_block_out_channels": config.value["block_out_channels"] }))?;
    }
    let class =
        if default.design == VaeDesign::Kl { "AutoencoderKL" } else { "AutoencoderKLFlux2" };
    config.expect(json!({
        "_class_name": class, "act_fn": "silu", "in_channels": 3, "out_channels": 3, "latents_mean": null,
        "latents_std": null, "mid_block_add_attention": true, "use_post_quant_conv": projected,
    }))?;
    Ok(VaeConfig {
        channels: config.or("latent_channels", 4)?,
        widths: config.required("block_out_channels")?,
        resnets: config.or("layers_per_block", 1)?,
        groups: config.or("norm_num_groups", 32)?,
        scale: config.or("scaling_factor", default.scale)?,
        shift: config.or("shift_factor", 0.0)?,
        projected,
        ..default.clone()
    })
}

fn from_shapes(files: &NetworkFiles, default: &VaeConfig) -> Option<VaeConfig> {
    let first = |level: usize, resnet: usize| {
        format!("encoder.down_blocks.{level}.resnets.{resnet}.conv1.weight")
    };
    Some(VaeConfig {
        channels: files.side("decoder.conv_in.weight", 1)?,
        widths: (0..).map_while(|level| files.side(&first(level, 0), 0)).collect(),
        resnets: files.count(|resnet| first(0, resnet)),
        projected: files.shape("quant_conv.weight").is_some(),
        ..default.clone()
    })
}
