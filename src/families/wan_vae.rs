//! How files keep the VAE of Qwen-Image, which is Wan's, and its sizes.

use serde_json::json;

use super::family::Scale;
use super::vae;
use crate::containers::{Component, JsonConfig, NetworkFiles, Spelling, View, respell};
use crate::error::Result;
use crate::models::{Scaling, VaeConfig, VaeDesign};

pub const COMPONENT: Component = Component {
    title: "Qwen-Image VAE",
    marker_key: "encoder.norm_out.gamma",
    other_keys: |name, _| other_keys(name, RESNETS),
    if_missing: "give `qwen_image_vae.safetensors`, from Comfy-Org/Qwen-Image_ComfyUI on Hugging Face, as --vae",
    ..vae::COMPONENT
};

const RESNETS: usize = 2;
/// Of each channel of the latents. They are in no file of weights.
const MEANS: [f32; 16] = [
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517,
    -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
];
const DEVIATIONS: [f32; 16] = [
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579,
    1.6382, 1.1253, 2.8251, 1.916,
];

/// The published VAE at this scale.
pub fn at(scale: Scale) -> VaeConfig {
    let widths = if scale == Scale::Published { vec![96, 192, 384, 384] } else { vec![8, 16, 32] };
    VaeConfig {
        channels: MEANS.len(),
        widths,
        resnets: RESNETS,
        groups: 1,
        design: VaeDesign::Wan,
        statistics: Scaling::of(&MEANS, &DEVIATIONS),
        ..VaeConfig::kl_f8()
    }
}

/// A weight's key in the original files, if a level of the encoder has so many `resnets`.
pub fn other_keys(name: &str, resnets: usize) -> Vec<Spelling> {
    let renames = [
        (".norm1", ".residual.0"),
        (".conv1", ".residual.2"),
        (".norm2", ".residual.3"),
        (".conv2", ".residual.6"),
        ("conv_shortcut", "shortcut"),
        ("post_quant_conv", "conv2"),
        ("quant_conv", "conv1"),
        ("conv_in", "conv1"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        ("down_blocks", "downsamples"),
        ("mid_block.resnets.0", "middle.0"),
        ("mid_block.attentions.0", "middle.1"),
        ("mid_block.resnets.1", "middle.2"),
    ];
    let mut key = respell(name, &renames);
    // The decoder's layers are counted through, with each level's upsampler after its resnets.
    if let Some(("up_blocks", level, kind, index, rest)) =
        key.strip_prefix("decoder.").and_then(vae::split_block)
    {
        let place = if kind == "resnets" { index } else { resnets + 1 };
        key = format!("decoder.upsamples.{}.{rest}", level * (resnets + 2) + place);
    }
    vec![(key, View::Whole)]
}

pub fn from_config(config: &JsonConfig, default: &VaeConfig) -> Result<VaeConfig> {
    if config.value["_class_name"] != "AutoencoderKLWan" {
        config.expect(json!({ "_class_name": "AutoencoderKLQwenImage" }))?;
    }
    config.expect(json!({ "attn_scales": [], "input_channels": 3, "is_residual": false }))?;
    let channels = config.or("z_dim", default.channels)?;
    let statistic = |key: &str, published: &[f32]| {
        let values = config.or(key, published.to_vec())?;
        if values.len() == channels { Ok(values) } else { Err(config.unsupported(key)) }
    };
    let base = config.size("base_dim", 96)?;
    let multiples: Vec<u8> = config.or("dim_mult", vec![1, 2, 4, 4])?;
    Ok(VaeConfig {
        channels,
        widths: multiples.into_iter().map(|multiple| base * usize::from(multiple)).collect(),
        resnets: config.or("num_res_blocks", RESNETS)?,
        statistics: Scaling::of(
            &statistic("latents_mean", &MEANS)?,
            &statistic("latents_std", &DEVIATIONS)?,
        ),
        ..default.clone()
    })
}

pub fn from_shapes(files: &NetworkFiles, default: &VaeConfig) -> Option<VaeConfig> {
    let resnet = |block: usize| format!("encoder.down_blocks.{block}.conv1.weight");
    let resnets = files.count(resnet);
    Some(VaeConfig {
        channels: files.side("decoder.conv_in.weight", 1)?,
        widths: (0..).map_while(|level| files.side(&resnet(level * (resnets + 1)), 0)).collect(),
        resnets,
        ..default.clone()
    })
}
