//! The JSON configs of a diffusers folder. A setting that would change the maths is refused.

use std::fs;
use std::path::{Path, PathBuf};

use lorakiln_shaders::pointwise::Activation;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::USE_SD1;
use crate::error::{Error, Result};
use crate::models::{Architecture, ClipConfig, Schedule, UnetConfig, VaeConfig};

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
        let value = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0);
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
            USE_SD1,
        )
    }
}

pub fn architecture(folder: &Path) -> Result<Architecture> {
    let refuse = |what: &str| {
        Err(Error::file(folder, format!("is {what}, which is not supported"), USE_SD1))
    };
    if folder.join("transformer").is_dir() && !folder.join("unet").is_dir() {
        return refuse("a transformer model, such as FLUX");
    }
    let config = |name: &str| Config::read(&folder.join(name));
    let unet_config = config("unet/config.json")?;
    if unet_config.value["addition_embed_type"] == "text_time" {
        return refuse("an SDXL model");
    } else if unet_config.value["use_linear_projection"] == true {
        return refuse("a Stable Diffusion 2 model");
    } else if unet_config.value["in_channels"] == 9 {
        return refuse("an inpainting model");
    }
    let (unet, vae) = (unet(&unet_config)?, vae(&config("vae/config.json")?)?);
    let mut architecture = Architecture {
        unet,
        vae,
        clip: clip(&config("text_encoder/config.json")?)?,
        schedule: schedule(&config(SCHEDULER)?)?,
        resolution: 0,
    };
    if let Some(flaw) = architecture.flaw() {
        return Err(Error::file(folder, format!("is not supported: {flaw}"), USE_SD1));
    }
    // Early copies of Stable Diffusion say 32 where they mean 64. diffusers corrects them too.
    let least = if architecture.unet.widths == UnetConfig::sd1().widths { 64 } else { 1 };
    architecture.resolution =
        unet_config.or("sample_size", 64usize)?.clamp(least, 512) * architecture.vae.factor();
    Ok(architecture)
}

fn unet(config: &Config) -> Result<UnetConfig> {
    let channels = config.or("in_channels", 4)?;
    config.expect(json!({
        "out_channels": channels, "act_fn": "silu", "center_input_sample": false, "flip_sin_to_cos": true, "freq_shift": 0,
        "downsample_padding": 1, "mid_block_scale_factor": 1, "mid_block_type": "UNetMidBlock2DCrossAttn",
        "transformer_layers_per_block": 1, "only_cross_attention": false, "dual_cross_attention": false,
        "class_embed_type": null, "addition_embed_type": null, "num_class_embeds": null, "encoder_hid_dim": null,
        "time_embedding_type": "positional", "time_embedding_act_fn": null, "timestep_post_act": null,
        "time_cond_proj_dim": null, "resnet_time_scale_shift": "default", "resnet_skip_time_act": false,
        "resnet_out_scale_factor": 1, "attention_type": "default", "cross_attention_norm": null,
    }))?;
    let widths: Vec<usize> = config.required("block_out_channels")?;
    let attends = |key: &str, plain: &str| {
        let kinds: Vec<String> = config.required(key)?;
        let known = kinds.len() == widths.len()
            && kinds.iter().all(|kind| kind.trim_start_matches("CrossAttn") == plain);
        if known {
            Ok(kinds.iter().map(|kind| kind != plain).collect::<Vec<_>>())
        } else {
            Err(config.unsupported(key))
        }
    };
    let (down, up) =
        (attends("down_block_types", "DownBlock2D")?, attends("up_block_types", "UpBlock2D")?);
    // Despite its name, this key counts heads.
    let heads = match config.value["attention_head_dim"].is_array() {
        true => config.required("attention_head_dim")?,
        false => vec![config.or("attention_head_dim", 8)?; widths.len()],
    };
    Ok(UnetConfig {
        channels,
        heads,
        attends: down.into_iter().zip(up.into_iter().rev()).map(Into::into).collect(),
        widths,
        resnets: config.or("layers_per_block", 2)?,
        context: config.required("cross_attention_dim")?,
        groups: config.or("norm_num_groups", 32)?,
        epsilon: config.or("norm_eps", 1e-5)?,
    })
}

fn vae(config: &Config) -> Result<VaeConfig> {
    config.expect(json!({
        "_class_name": "AutoencoderKL", "act_fn": "silu", "in_channels": 3, "out_channels": 3, "latents_mean": null,
        "latents_std": null, "mid_block_add_attention": true, "use_quant_conv": true, "use_post_quant_conv": true,
    }))?;
    Ok(VaeConfig {
        channels: config.or("latent_channels", 4)?,
        widths: config.required("block_out_channels")?,
        resnets: config.or("layers_per_block", 1)?,
        groups: config.or("norm_num_groups", 32)?,
        scale: config.or("scaling_factor", VaeConfig::sd1().scale)?,
        shift: config.or("shift_factor", 0.0)?,
    })
}

fn clip(config: &Config) -> Result<ClipConfig> {
    config.expect(json!({ "model_type": "clip_text_model" }))?;
    Ok(ClipConfig {
        vocabulary: config.or("vocab_size", ClipConfig::large().vocabulary)?,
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
    })
}

fn schedule(config: &Config) -> Result<Schedule> {
    config.expect(json!({
        "beta_schedule": "scaled_linear", "num_train_timesteps": Schedule::STEPS, "prediction_type": "epsilon",
        "rescale_betas_zero_snr": false, "trained_betas": null,
    }))?;
    Ok(Schedule::scaled_linear(config.or("beta_start", 0.00085)?, config.or("beta_end", 0.012)?))
}
