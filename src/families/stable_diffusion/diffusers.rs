//! The configs of a diffusers folder. A setting that would change the maths is refused.

use crate::error::Result;
use std::path::Path;

use serde_json::json;

use super::presets::Version;
use crate::containers::{JsonConfig, SCHEDULER, USE_SUPPORTED};
use crate::diffusion::{Objective, Schedule};
use crate::error::Error;
use crate::families::architecture::Architecture;
use crate::families::{depth, detect};
use crate::models::UnetConfig;

pub fn read(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    let refuse = |cause: &str| Err(Error::file(folder, cause, USE_SUPPORTED));
    let config = JsonConfig::read(&folder.join("unet/config.json"))?;
    let channels = config.or("in_channels", 4usize)?;
    let is_depth = channels == 8 && depth::is_folder_of_one(folder);
    if channels != config.or("out_channels", 4usize)?.saturating_mul(1 + usize::from(is_depth)) {
        return refuse(if channels == 9 { detect::INPAINTING } else { detect::CONDITIONED });
    } else if config.value["projection_class_embeddings_input_dim"] == 2560 {
        return refuse(super::REFINER);
    }
    let unet = UnetConfig { is_depth, ..unet(&config)? };
    let version = match unet {
        UnetConfig { size_features: 1.., .. } => Version::Sdxl,
        UnetConfig { linear_projections: true, .. } => Version::Sd2,
        _ => Version::Sd1,
    };
    // Early copies of Stable Diffusion say 32 where they mean 64. diffusers corrects them too.
    let min_cells = if unet.widths == Version::Sd1.unet().widths { 64 } else { 1 };
    let cells = config.or("sample_size", 64usize)?.clamp(min_cells, 512);
    let schedule = schedule(&JsonConfig::read(&folder.join(SCHEDULER))?)?;
    Ok((version.architecture(unet, schedule), Some(cells)))
}

/// A setting that is given once, or for each place.
#[derive(Clone, serde::Deserialize)]
#[serde(untagged)]
enum Each<T> {
    All(usize),
    Listed(Vec<T>),
}

impl Each<Each<usize>> {
    fn at(&self, level: usize, place: usize) -> Option<usize> {
        match self {
            Self::All(all) => Some(*all),
            Self::Listed(levels) => match levels.get(level)? {
                Each::All(all) => Some(*all),
                Each::Listed(places) => places.get(place).copied(),
            },
        }
    }
}

fn unet(config: &JsonConfig) -> Result<UnetConfig> {
    config.expect(json!({
        "act_fn": "silu", "center_input_sample": false, "flip_sin_to_cos": true, "freq_shift": 0,
        "downsample_padding": 1, "mid_block_scale_factor": 1, "only_cross_attention": false, "dual_cross_attention": false,
        "class_embed_type": null, "addition_embed_type": "text_time", "num_class_embeds": null, "encoder_hid_dim": null,
        "time_embedding_type": "positional", "time_embedding_act_fn": null, "timestep_post_act": null,
        "time_cond_proj_dim": null, "resnet_time_scale_shift": "default", "resnet_skip_time_act": false,
        "resnet_out_scale_factor": 1, "attention_type": "default", "cross_attention_norm": null,
    }))?;
    let widths: Vec<usize> = config.required("block_out_channels")?;
    let resnets: usize = config.or("layers_per_block", 2)?;
    let last = widths.len().saturating_sub(1);

    const DEPTHS: &str = "transformer_layers_per_block";
    let forward: Each<Each<usize>> = config.or(DEPTHS, Each::All(1))?;
    let backward: Option<Each<Each<usize>>> =
        config.optional("reverse_transformer_layers_per_block")?;
    let depths_of =
        |key: &str, plain: &str, places: usize, depth: &dyn Fn(usize, usize) -> Option<usize>| {
            let kinds: Vec<String> = config.required(key)?;
            if kinds.len() != widths.len()
                || kinds.iter().any(|kind| kind.trim_start_matches("CrossAttn") != plain)
            {
                return Err(config.unsupported(key));
            }
            let level = |(level, kind): (usize, &String)| {
                (0..places.min(64))
                    .map(|place| if kind == plain { Some(0) } else { depth(level, place) })
                    .collect()
            };
            kinds
                .iter()
                .enumerate()
                .map(level)
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| config.unsupported(DEPTHS))
        };
    let up_depth = |block, place| {
        backward
            .as_ref()
            .map_or_else(|| forward.at(last - block, place), |reverse| reverse.at(block, place))
    };

    let size_features: usize = if config.value["addition_embed_type"].is_null() {
        0
    } else {
        config.required("addition_time_embed_dim")?
    };
    let added = if size_features > 0 {
        config.required("projection_class_embeddings_input_dim")?
    } else {
        0usize
    };

    Ok(UnetConfig {
        channels: config.or("out_channels", 4)?,
        is_depth: false,
        // Despite its name, this key counts heads.
        heads: match config.or("attention_head_dim", Each::All(8))? {
            Each::All(heads) => vec![heads; widths.len()],
            Each::Listed(heads) => heads,
        },
        down: depths_of("down_block_types", "DownBlock2D", resnets, &|level, place| {
            forward.at(level, place)
        })?,
        middle: match config.value["mid_block_type"].as_str() {
            None | Some("UNetMidBlock2DCrossAttn") => {
                forward.at(last, 0).ok_or_else(|| config.unsupported(DEPTHS))?
            }
            Some("UNetMidBlock2D") => 0,
            Some(_) => return Err(config.unsupported("mid_block_type")),
        },
        up: depths_of("up_block_types", "UpBlock2D", resnets.saturating_add(1), &up_depth)?,
        linear_projections: config.or("use_linear_projection", false)?,
        context: config.required("cross_attention_dim")?,
        pooled: added.saturating_sub(size_features.saturating_mul(6)),
        size_features,
        groups: config.or("norm_num_groups", 32)?,
        epsilon: config.or("norm_eps", 1e-5)?,
        widths,
    })
}

fn schedule(config: &JsonConfig) -> Result<Schedule> {
    config.expect(json!({ "num_train_timesteps": Schedule::STEPS }))?;
    // An EDM scheduler has another objective, and no betas.
    config.expect(
        json!({ "beta_schedule": "scaled_linear", "trained_betas": null, "sigma_data": null }),
    )?;
    let mut schedule =
        Schedule::scaled_linear(config.or("beta_start", 0.00085)?, config.or("beta_end", 0.012)?);
    schedule.objective = match config.value["prediction_type"].as_str() {
        None | Some("epsilon") => Objective::Epsilon,
        Some("v_prediction") => Objective::Velocity,
        Some(_) => return Err(config.unsupported("prediction_type")),
    };
    schedule.zero_snr = config.or("rescale_betas_zero_snr", false)?;
    schedule.spacing = config.optional("timestep_spacing")?;
    schedule.offset = config.or("steps_offset", 1usize)?.min(1);
    schedule.ends_clean = config.or("set_alpha_to_one", false)?;
    Ok(schedule)
}
