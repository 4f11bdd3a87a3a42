//! A vision transformer with its weights, and its pass over one picture.

use image::RgbImage;
use lorakiln_shaders::pointwise::Activation;
use lorakiln_shaders::{DType, DeviceError, Tensor};

use super::files::Network;
use crate::containers::JsonConfig;
use crate::data::picture::Filter;
use crate::error::Result;
use crate::executor::Executor;
use crate::models::vit::{POOLING, POSITIONS, VitConfig};
use crate::models::{LayerConfig, Role};

/// Above any published model's. They bound what a config can ask for before its weights are found.
pub const MAX_SIDE: usize = 2048;
const MAX_TOKENS: usize = 1 << 14;

pub struct Encoder {
    pub config: VitConfig,
    pub network: Network,
    /// [tokens, C]
    pub(super) positions: Vec<f32>,
    pub(super) colours: Colours,
}

/// How a network wants a picture's colours.
#[derive(Clone, Copy, Debug)]
pub(super) struct Colours {
    /// For red, green and blue, on a scale from 0 to 1.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    pub is_bgr: bool,
}

impl Colours {
    /// From the two `keys` of a config, for the mean and the deviation.
    pub fn read(config: &JsonConfig, keys: [&str; 2]) -> Result<Self> {
        let deviation: [f32; 3] = config.required(keys[1])?;
        if deviation.iter().any(|deviation| *deviation <= 0.0) {
            return Err(config.unsupported(keys[1]));
        }
        Ok(Self { mean: config.required(keys[0])?, deviation, is_bgr: false })
    }

    /// From transformers' `preprocessor_config.json`, with the filter that it resizes with.
    pub fn of_preprocessor(config: &JsonConfig) -> Result<(Self, Filter)> {
        config.expect(
            serde_json::json!({ "do_resize": true, "do_rescale": true, "do_normalize": true }),
        )?;
        // Pillow's numbers.
        let filter = match config.required("resample")? {
            1 => Filter::Lanczos3,
            2 => Filter::Bilinear,
            3 => Filter::CatmullRom,
            _ => return Err(config.unsupported("resample")),
        };
        Ok((Self::read(config, ["image_mean", "image_std"])?, filter))
    }
}

/// The activation that `key` names, as transformers or timm spells it.
pub(super) fn activation(config: &JsonConfig, key: &str, default: &str) -> Result<Activation> {
    match &*config.or(key, default.to_owned())? {
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_tanh" | "gelu_new" => Ok(Activation::TanhGelu),
        "quick_gelu" => Ok(Activation::QuickGelu),
        _ => Err(config.unsupported(key)),
    }
}

/// Whether a network of these sizes can be built.
pub(super) fn is_sound(config: &VitConfig) -> bool {
    let LayerConfig { width, inner_width, heads, .. } = config.layer;
    [config.patch, config.layers, width, inner_width, heads].iter().all(|size| *size > 0)
        && (config.patch..=MAX_SIDE).contains(&config.side)
        && config.tokens() <= MAX_TOKENS
        && width.is_multiple_of(heads)
}

impl Encoder {
    /// What its head makes of a square `picture` of its own size. A dry run never looks at that.
    pub fn encode(&self, executor: &Executor, picture: &RgbImage) -> Result<Vec<f32>, DeviceError> {
        let config = &self.config;
        let device = executor.device;
        let tokens = config.tokens();
        let tensor = |role: &Role| match *role {
            POSITIONS => {
                let shape = [1, tokens, config.layer.width];
                Tensor::from_values(device, &shape, DType::F32, &self.positions)
            }
            POOLING => Tensor::from_values(device, &[1, tokens], DType::F32, &config.pooling()),
            _ => {
                let shape = [1, config.grid().pow(2), config.patch_len()];
                let write = |bytes: &mut [u8]| DType::F32.encode(&self.patches(picture), bytes);
                Tensor::from_bytes(device, &shape, DType::F32, write)
            }
        };
        let inputs = executor.model.inputs.iter().map(tensor).collect();
        executor.start(None).infer(inputs)[0].read()
    }

    /// The host memory that it holds outside tensors.
    pub fn held_bytes(&self) -> u64 {
        let picture = (1 + size_of::<f32>()) * 3 * self.config.side.pow(2);
        (size_of_val(&*self.positions) + picture) as u64 + self.network.largest_read()
    }

    fn patches(&self, picture: &RgbImage) -> Vec<f32> {
        let Colours { mean, deviation, is_bgr } = self.colours;
        let (grid, side) = (self.config.grid(), self.config.patch);
        let mut values = Vec::with_capacity(grid * grid * self.config.patch_len());
        for patch in 0..grid * grid {
            let (top, left) = (patch / grid * side, patch % grid * side);
            for channel in if is_bgr { [2, 1, 0] } else { [0, 1, 2] } {
                values.extend((0..side * side).map(|at| {
                    let pixel = picture[((left + at % side) as u32, (top + at / side) as u32)];
                    (f32::from(pixel[channel]) / 255.0 - mean[channel]) / deviation[channel]
                }));
            }
        }
        values
    }
}
