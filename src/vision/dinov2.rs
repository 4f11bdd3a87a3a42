//! DINOv2 (Oquab et al., 2023), whose features are near each other where pictures show the same thing.

use std::borrow::Borrow;
use std::cell::OnceCell;
use std::path::Path;

use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use burn::tensor::{Device as BurnDevice, Tensor, TensorData};
use image::{RgbImage, imageops};
use lorakiln_shaders::dot;
use serde_json::json;

use super::encoder::{self, Colours, Encoder, MAX_SIDE};
use super::files::{Kind, PREPROCESSOR, Source, whole};
use crate::autograd::Weight;
use crate::checkpoint::hub::Hub;
use crate::containers::{JsonConfig, respell};
use crate::data::picture::{self, Filter};
use crate::data::{Cache, Key};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::executor::Executor;
use crate::files;
use crate::models::LayerConfig;
use crate::models::vit::{Head, VitConfig};

/// Only a picture's middle is seen, so a longer one is cut to this aspect ratio before it is scaled.
const MAX_ASPECT: u32 = 4;
const KEYS: [(&str, &str); 8] = [
    ("patch_embedding", "patch_embeddings.projection"),
    ("encoder.layers", "encoder.layer"),
    ("post_layernorm", "layernorm"),
    ("layer_norm", "norm"),
    ("self_attn.q_proj", "attention.attention.query"),
    ("self_attn.k_proj", "attention.attention.key"),
    ("self_attn.v_proj", "attention.attention.value"),
    ("self_attn.out_proj", "attention.output.dense"),
];

pub struct Dinov2 {
    pub source: Source,
    pub encoder: Encoder,
    filter: Filter,
    /// What a picture's shorter side is scaled to, before its middle is cut out.
    shorter_side: usize,
}

/// The class token's last state, which transformers calls the pooled output.
#[derive(Clone)]
pub struct Features {
    pub values: Vec<f32>,
    length: f32,
}

/// Gives pictures' features, and keeps them in the cache.
pub struct Embedder<'a> {
    dinov2: &'a Dinov2,
    cache: Cache,
    /// A hash of all that decides the features, but for the picture.
    digest: Vec<u8>,
    /// The network is loaded only for a picture that the cache lacks.
    load: &'a dyn Fn() -> Executor<'a>,
    executor: OnceCell<Executor<'a>>,
}

impl Dinov2 {
    /// A folder or a Hugging Face id, or else the usual model.
    pub fn open(name: Option<&Path>, hub: &Hub, report: &dyn Fn(Event)) -> Result<Self> {
        let name = name.unwrap_or(Kind::Dinov2.default_id().as_ref());
        let source = Source::open(name, &[Kind::Dinov2], hub, report)?;
        let (encoder, filter, shorter_side) = source.read(|| read(&source))?;
        Ok(Self { source, encoder, filter, shorter_side })
    }

    /// The host memory that the features of so many pictures take.
    pub fn features_bytes(&self, pictures: usize) -> u64 {
        (pictures * (size_of::<Features>() + size_of::<f32>() * self.encoder.config.layer.width))
            as u64
    }

    fn middle(&self, picture: &RgbImage) -> RgbImage {
        let middle = |picture: &RgbImage, [height, width]: [u32; 2]| {
            let (left, top) = ((picture.width() - width) / 2, (picture.height() - height) / 2);
            imageops::crop_imm(picture, left, top, width, height).to_image()
        };
        let sides = [picture.height(), picture.width()];
        let shorter = sides[0].min(sides[1]);
        let kept = sides.map(|side| side.min(shorter.saturating_mul(MAX_ASPECT)));
        let cut = (kept != sides).then(|| middle(picture, kept));
        let size = kept.map(|side| self.shorter_side * side as usize / shorter as usize);
        let scaled = picture::resample(cut.as_ref().unwrap_or(picture), size, self.filter);
        middle(&scaled, [self.encoder.config.side as u32; 2])
    }
}

impl Features {
    pub fn new(values: Vec<f32>) -> Self {
        Self { length: dot(&values, &values).sqrt(), values }
    }

    pub fn cosine(&self, other: &Self) -> f32 {
        let lengths = (self.length * other.length).max(f32::MIN_POSITIVE);
        (dot(&self.values, &other.values) / lengths).clamp(-1.0, 1.0)
    }
}

impl<'a> Embedder<'a> {
    pub fn new(dinov2: &'a Dinov2, load: &'a dyn Fn() -> Executor<'a>) -> Result<Self> {
        let Dinov2 { encoder, filter, shorter_side, .. } = dinov2;
        let Encoder { config, network, colours, .. } = encoder;
        let digest =
            format!("{} {config:?} {colours:?} {filter:?} {shorter_side}", network.digest());
        let cache = Cache::open(&files::cache_folder())?;
        Ok(Self { dinov2, cache, digest: digest.into(), load, executor: OnceCell::new() })
    }

    /// The features of the picture that `digest` names, such as by the hash of its file, and `read` gives.
    pub fn features<P: Borrow<RgbImage>>(
        &self,
        digest: &[u8],
        read: impl FnOnce() -> Result<P>,
    ) -> Result<Features> {
        let key = Key::new(&[b"features", &self.digest, digest]);
        if let Some(values) = self.cache.get(key) {
            return Ok(Features::new(values));
        }
        let middle = self.dinov2.middle(read()?.borrow());
        let executor = self.executor.get_or_init(self.load);
        let values = self.dinov2.encoder.encode(executor, &middle).map_err(from_device)?;
        if !values.iter().all(|value| value.is_finite()) {
            let cause = "gives features that are not finite";
            let error = Error::file(&self.dinov2.source.folder, cause, "fetch the model again");
            return Err(error.of_kind(ErrorKind::Unsound));
        }
        self.cache.put(key, &values)?;
        Ok(Features::new(values))
    }
}

/// The defaults are those of transformers' `Dinov2Config`.
fn read(source: &Source) -> Result<(Encoder, Filter, usize)> {
    let preprocessor = JsonConfig::read(&source.folder.join(PREPROCESSOR))?;
    let (colours, filter) = Colours::of_preprocessor(&preprocessor)?;
    preprocessor.expect(json!({ "do_center_crop": true }))?;
    let side = preprocessor.section("crop_size").size("height", 224)?;
    preprocessor.section("crop_size").expect(json!({ "width": side }))?;
    let shorter_side = preprocessor.section("size").size("shortest_edge", 256)?;
    if !(side..=MAX_SIDE).contains(&shorter_side) {
        return Err(preprocessor.unsupported("size"));
    }

    let json = source.config();
    json.expect(json!({ "use_swiglu_ffn": false, "qkv_bias": true }))?;
    let width = json.size("hidden_size", 768)?;
    let config = VitConfig {
        side,
        patch: json.count("patch_size", 14)?,
        layers: json.count("num_hidden_layers", 12)?,
        layer: LayerConfig {
            width,
            inner_width: width * json.count("mlp_ratio", 4)?,
            heads: json.count("num_attention_heads", 12)?,
            activation: encoder::activation(json, "hidden_act", "gelu")?,
            epsilon: json.or("layer_norm_eps", 1e-6)?,
            is_causal: false,
            has_layer_scale: true,
        },
        has_class_token: true,
        head: Head::ClassToken,
    };
    let trained = VitConfig { side: json.size("image_size", 224)?, ..config.clone() };
    if !encoder::is_sound(&config) || !encoder::is_sound(&trained) {
        return Err(json.impossible());
    }

    let keys = |weight: &Weight| whole(respell(&weight.name, &KEYS));
    let network = source.network(config.model(), keys)?;
    let mut positions = source.table("embeddings.position_embeddings", trained.tokens(), width)?;
    let of_patches = positions.split_off(width);
    positions.extend(resized(of_patches, [trained.grid(), config.grid()], width));
    Ok((Encoder { config, network, positions, colours }, filter, shorter_side))
}

/// A square table of positions, with another number of patches along its side.
fn resized(table: Vec<f32>, [from, to]: [usize; 2], width: usize) -> Vec<f32> {
    let data = TensorData::new(table, [1, from, from, width]);
    let table = Tensor::<4>::from_data(data, &BurnDevice::flex()).permute([0, 3, 1, 2]);
    let options = InterpolateOptions::new(InterpolateMode::Bicubic).with_align_corners(false);
    let table = interpolate(table, InterpolateOptions { output_size: Some([to; 2]), ..options });
    table.permute([0, 2, 3, 1]).into_data().iter().collect()
}
