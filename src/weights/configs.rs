//! The JSON configs of a diffusers folder. A setting that would change the maths is refused.

use std::fs;
use std::path::{Path, PathBuf};

use lorakiln_shaders::pointwise::Activation;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{CONDITIONED, INPAINTING, REFINER, USE_KNOWN, depth};
use crate::error::{Error, Result};
use crate::models::{
    ClipConfig, Denoiser, Family, FluxConfig, Objective, Schedule, UnetConfig, VaeConfig,
};

pub const SCHEDULER: &str = "scheduler/scheduler_config.json";

/// A JSON object in a file.
pub struct Config {
    path: PathBuf,
    pub value: Value,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(|error| {
            Error::file(
                path,
                format!("cannot be read: {}", error.kind()),
                "fetch the model again, whole",
            )
        })?;
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        // Python writes these words, which JSON does not have.
        let words = [": -Infinity", ": Infinity", ": NaN"];
        let value = serde_json::from_str(
            &words.iter().fold(text.into_owned(), |text, word| text.replace(word, ": null")),
        );
        let value = value.map_err(|error| {
            Error::file(path, format!("is not valid JSON: {error}"), "fetch this file again")
        })?;
        Ok(Self { path: path.into(), value })
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| {
            Error::file(&self.path, format!("lacks `{key}`"), "fetch this file again")
        })
    }

    fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.value[key].clone()).map_err(|_| self.unsupported(key))
    }

    fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// Demands that each key of `usual` be absent, null, or as it is there.
    fn expect(&self, usual: Value) -> Result {
        let same = |own: &Value, usual: &Value| {
            own.is_null()
                || own == usual
                || own.as_f64().is_some_and(|own| Some(own) == usual.as_f64())
        };
        let mut pairs = usual.as_object().into_iter().flatten();
        pairs
            .find(|(key, usual)| !same(&self.value[key], usual))
            .map_or(Ok(()), |(key, _)| Err(self.unsupported(key)))
    }

    fn unsupported(&self, key: &str) -> Error {
        Error::file(
            &self.path,
            format!("sets `{key}` to {}, which is not supported", self.value[key]),
            USE_KNOWN,
        )
    }
}

/// A model's family and denoiser, and the side of the latents that it was trained on.
pub fn denoiser(folder: &Path) -> Result<(Family, Denoiser, Option<usize>)> {
    let refuse = |cause: &str| Err(Error::file(folder, cause, USE_KNOWN));
    if folder.join("transformer").is_dir() && !folder.join("unet").is_dir() {
        let config = Config::read(&folder.join("transformer/config.json"))?;
        config.expect(json!({ "_class_name": "FluxTransformer2DModel", "patch_size": 1 }))?;
        let flux = flux(&config)?;
        return match flux.channels {
            384 => refuse(INPAINTING),
            channels if channels != config.or("out_channels", channels)? => refuse(CONDITIONED),
            _ => Ok((Family::Flux, Denoiser::Flux(flux), None)),
        };
    }
    let config = Config::read(&folder.join("unet/config.json"))?;
    let channels = config.or("in_channels", 4usize)?;
    let is_depth = channels == 8 && depth::is_folder_of_one(folder);
    if channels != config.or("out_channels", 4usize)?.saturating_mul(1 + usize::from(is_depth)) {
        return refuse(if channels == 9 { INPAINTING } else { CONDITIONED });
    } else if config.value["projection_class_embeddings_input_dim"] == 2560 {
        return refuse(REFINER);
    }
    let unet = UnetConfig { is_depth, ..unet(&config)? };
    let family = match unet {
        UnetConfig { size_features: 1.., .. } => Family::Sdxl,
        UnetConfig { linear_projections: true, .. } => Family::Sd2,
        _ => Family::Sd1,
    };
    // Early copies of Stable Diffusion say 32 where they mean 64. diffusers corrects them too.
    let least = if unet.widths == UnetConfig::sd1().widths { 64 } else { 1 };
    Ok((family, Denoiser::Unet(unet), Some(config.or("sample_size", 64usize)?.clamp(least, 512))))
}

/// A setting that is given once, or for each place.
#[derive(Clone, serde::Deserialize)]
#[serde(untagged)]
enum Each<T> {
    All(usize),
    Own(Vec<T>),
}

impl Each<Each<usize>> {
    fn at(&self, level: usize, place: usize) -> Option<usize> {
        match self {
            Self::All(all) => Some(*all),
            Self::Own(levels) => match levels.get(level)? {
                Each::All(all) => Some(*all),
                Each::Own(places) => places.get(place).copied(),
            },
        }
    }
}

fn unet(config: &Config) -> Result<UnetConfig> {
    config.expect(json!({
        "act_fn": "silu", "center_input_sample": false, "flip_sin_to_cos": true, "freq_shift": 0,
        "downsample_padding": 1, "mid_block_scale_factor": 1, "only_cross_attention": false, "dual_cross_attention": false,
        "class_embed_type": null, "addition_embed_type": "text_time", "num_class_embeds": null, "encoder_hid_dim": null,
        "time_embedding_type": "positional", "time_embedding_act_fn": null, "timestep_post_act": null,
        "time_cond_proj_dim": null, "resnet_time_scale_shift": "default", "resnet_skip_time_act": false,
        "resnet_out_scale_factor": 1, "attention_type": "default", "cross_attention_norm": null,
    }))?;
    let (widths, resnets): (Vec<usize>, usize) =
        (config.required("block_out_channels")?, config.or("layers_per_block", 2)?);
    let last = widths.len().saturating_sub(1);
    const DEPTHS: &str = "transformer_layers_per_block";
    let forward: Each<Each<usize>> = config.or(DEPTHS, Each::All(1))?;
    let backward: Option<Each<Each<usize>>> =
        config.optional("reverse_transformer_layers_per_block")?;
    let way =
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
    let on_the_way_up = |block, place| {
        backward
            .as_ref()
            .map_or_else(|| forward.at(last - block, place), |own| own.at(block, place))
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
            Each::Own(heads) => heads,
        },
        down: way("down_block_types", "DownBlock2D", resnets, &|level, place| {
            forward.at(level, place)
        })?,
        middle: match config.value["mid_block_type"].as_str() {
            None | Some("UNetMidBlock2DCrossAttn") => {
                forward.at(last, 0).ok_or_else(|| config.unsupported(DEPTHS))?
            }
            Some("UNetMidBlock2D") => 0,
            Some(_) => return Err(config.unsupported("mid_block_type")),
        },
        up: way("up_block_types", "UpBlock2D", resnets.saturating_add(1), &on_the_way_up)?,
        linear_projections: config.or("use_linear_projection", false)?,
        context: config.required("cross_attention_dim")?,
        pooled: added.saturating_sub(size_features.saturating_mul(6)),
        size_features,
        groups: config.or("norm_num_groups", 32)?,
        epsilon: config.or("norm_eps", 1e-5)?,
        widths,
    })
}

fn flux(config: &Config) -> Result<FluxConfig> {
    let dev = FluxConfig::dev();
    let blocks = |key: &str, usual| {
        Some(config.or(key, usual)?)
            .filter(|count| *count <= 256)
            .ok_or_else(|| config.unsupported(key))
    };
    let flux = FluxConfig {
        channels: config.or("in_channels", dev.channels)?,
        heads: blocks("num_attention_heads", dev.heads)?,
        axes: config.or("axes_dims_rope", dev.axes)?,
        double_blocks: blocks("num_layers", dev.double_blocks)?,
        single_blocks: blocks("num_single_layers", dev.single_blocks)?,
        context: config.or("joint_attention_dim", dev.context)?,
        pooled: config.or("pooled_projection_dim", dev.pooled)?,
        guided: config.or("guidance_embeds", false)?,
        ..dev
    };
    config.expect(json!({ "attention_head_dim": flux.head_size() }))?;
    Ok(FluxConfig { inner_width: 4 * flux.width(), ..flux })
}

pub fn vae(config: &Config, usual: &VaeConfig) -> Result<VaeConfig> {
    let projected = config.or("use_quant_conv", true)?;
    config.expect(json!({
        "_class_name": "AutoencoderKL", "act_fn": "silu", "in_channels": 3, "out_channels": 3, "latents_mean": null,
        "latents_std": null, "mid_block_add_attention": true, "use_post_quant_conv": projected,
    }))?;
    Ok(VaeConfig {
        channels: config.or("latent_channels", 4)?,
        widths: config.required("block_out_channels")?,
        resnets: config.or("layers_per_block", 1)?,
        groups: config.or("norm_num_groups", 32)?,
        scale: config.or("scaling_factor", usual.scale)?,
        shift: config.or("shift_factor", 0.0)?,
        projected,
    })
}

pub fn clip(config: &Config, usual: &ClipConfig) -> Result<ClipConfig> {
    config.expect(json!({ "model_type": "clip_text_model" }))?;
    Ok(ClipConfig {
        vocabulary: config.or("vocab_size", usual.vocabulary)?,
        positions: config.or("max_position_embeddings", 77)?,
        width: config.required("hidden_size")?,
        inner_width: config.required("intermediate_size")?,
        heads: config.required("num_attention_heads")?,
        layers: config.required("num_hidden_layers")?,
        activation: match config.or("hidden_act", String::from("quick_gelu"))?.as_str() {
            "quick_gelu" => Activation::QuickGelu,
            "gelu" => Activation::Gelu,
            _ => return Err(config.unsupported("hidden_act")),
        },
        epsilon: config.or("layer_norm_eps", 1e-5)?,
        projection: if usual.projection > 0 { config.required("projection_dim")? } else { 0 },
        pads_with_zero: usual.pads_with_zero,
    })
}

/// T5's sizes are taken from its weights.
pub fn check_t5(config: &Config) -> Result {
    config.expect(json!({ "model_type": "t5", "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6 }))?;
    match config.value["dense_act_fn"].as_str() {
        None | Some("gelu_new" | "gelu_pytorch_tanh") => Ok(()),
        Some(_) => Err(config.unsupported("dense_act_fn")),
    }
}

pub fn schedule(config: &Config, family: Family) -> Result<Schedule> {
    config.expect(json!({ "num_train_timesteps": Schedule::STEPS }))?;
    if family == Family::Flux {
        let follows_size = config.or("use_dynamic_shifting", false)?;
        if follows_size {
            config.expect(json!({ "base_shift": 0.5, "max_shift": 1.15, "base_image_seq_len": 256, "max_image_seq_len": 4096 }))?;
        }
        return Ok(Schedule::flow(if follows_size {
            None
        } else {
            Some(config.or("shift", 1.0)?)
        }));
    }
    // An EDM scheduler has another objective, and no betas.
    config.expect(
        json!({ "beta_schedule": "scaled_linear", "trained_betas": null, "sigma_data": null }),
    )?;
    let mut schedule =
        Schedule::scaled_linear(config.or("beta_start", 0.00085)?, config.or("beta_end", 0.012)?);
    schedule.objective = match config.value["prediction_type"].as_str() {
        None | Some("epsilon") => Objective::Noise,
        Some("v_prediction") => Objective::Velocity,
        Some(_) => return Err(config.unsupported("prediction_type")),
    };
    schedule.zero_snr = config.or("rescale_betas_zero_snr", false)?;
    schedule.spacing = config.optional("timestep_spacing")?;
    schedule.offset = config.or("steps_offset", 1usize)?.min(1);
    schedule.ends_clean = config.or("set_alpha_to_one", false)?;
    Ok(schedule)
}
