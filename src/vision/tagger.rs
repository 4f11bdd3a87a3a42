//! SmilingWolf's WD tagger, which is a vision transformer in timm's layout with a list of Danbooru's tags.

use std::path::Path;

use image::{Rgb, RgbImage, imageops};
use lorakiln_shaders::DeviceError;
use serde_json::{Value, json};

use super::encoder::{self, Colours, Encoder};
use super::files::{Source, TAGS, whole};
use crate::autograd::Weight;
use crate::containers::{Spelling, View, respell};
use crate::data::picture::{self, Filter};
use crate::data::table;
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::files;
use crate::models::LayerConfig;
use crate::models::vit::{Head, VitConfig};

/// Danbooru's numbers for the categories. Ratings are the others, and are never written.
const GENERAL: i32 = 0;
const CHARACTER: i32 = 4;
const MAX_TAGS_BYTES: u64 = 16 << 20;
/// A larger picture is shrunk to this before it is padded, so that a panorama takes little memory.
const MAX_PADDED_SIDE: usize = 2048;
/// That of timm's sizes from tiny to large.
const HEAD_SIZE: usize = 64;
const PATCHES: &str = "patch_embed.proj.weight";

pub struct Tagger {
    pub encoder: Encoder,
    filter: Filter,
    /// Each class's name and category.
    tags: Vec<(String, i32)>,
}

/// The probabilities above which a tag is written.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub general: f32,
    pub character: f32,
}

impl Tagger {
    /// The host memory that a picture takes once it is padded and scaled.
    pub const PICTURE_BYTES: u64 = 3 * 3 * MAX_PADDED_SIDE.pow(2) as u64;

    pub fn open(source: &Source) -> Result<Self> {
        source.read(|| {
            let preprocessing = source.config().section("pretrained_cfg");
            preprocessing.expect(json!({ "crop_pct": 1 }))?;
            let filter = match &*preprocessing.or("interpolation", "bicubic".to_owned())? {
                "bicubic" => Filter::CatmullRom,
                "bilinear" => Filter::Bilinear,
                _ => return Err(preprocessing.unsupported("interpolation")),
            };
            // It was trained on pictures as OpenCV reads them.
            let colours =
                Colours { is_bgr: true, ..Colours::read(&preprocessing, ["mean", "std"])? };

            let config = read_config(source)?;
            let network = source.network(config.model(), |weight| keys(weight, &config))?;
            let positions = source.table("pos_embed", config.tokens(), config.layer.width)?;
            let classes = source.files().side("head.weight", 0).unwrap_or(0);
            let tags = read_tags(&source.folder.join(TAGS), classes)?;
            Ok(Self { encoder: Encoder { config, network, positions, colours }, filter, tags })
        })
    }

    /// Each class's probability, for the picture in the middle of a white square.
    pub fn probabilities(
        &self,
        executor: &Executor,
        picture: RgbImage,
    ) -> Result<Vec<f32>, DeviceError> {
        let picture = picture::at_most(picture, MAX_PADDED_SIDE);
        let side = picture.width().max(picture.height());
        let mut square = RgbImage::from_pixel(side, side, Rgb([255; 3]));
        let [left, top] = [picture.width(), picture.height()].map(|own| i64::from(side - own) / 2);
        imageops::replace(&mut square, &picture, left, top);

        let square = picture::resample(&square, [self.encoder.config.side; 2], self.filter);
        let logits = self.encoder.encode(executor, &square)?;
        Ok(logits.into_iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect())
    }

    /// The tags that pass, with their probabilities: characters first, and then the likeliest.
    pub fn tags(&self, probabilities: &[f32], thresholds: Thresholds) -> Vec<(String, f32)> {
        let of = |(wanted, threshold): (i32, f32)| {
            let all = self.tags.iter().zip(probabilities.iter().copied());
            let passing = all.filter(|((_, category), p)| *category == wanted && *p > threshold);
            let mut tags = Vec::from_iter(passing.map(|((name, _), p)| (spaced(name), p)));
            tags.sort_by(|(_, a), (_, b)| b.total_cmp(a));
            tags
        };
        [(CHARACTER, thresholds.character), (GENERAL, thresholds.general)]
            .into_iter()
            .flat_map(of)
            .collect()
    }
}

/// Prompts have spaces for underscores, but for those in faces such as `^_^` and `<o>_<o>`.
fn spaced(tag: &str) -> String {
    let has_word =
        tag.split('_').any(|part| part.chars().filter(|c| c.is_alphanumeric()).count() > 1);
    if has_word { tag.replace('_', " ") } else { tag.into() }
}

/// The sizes are the tensors'. The config has only the arguments that timm's model was made with.
fn read_config(source: &Source) -> Result<VitConfig> {
    let files = source.files();
    let side = |key, axis| files.side(key, axis).ok_or_else(|| files.incomplete());
    let has = |key| files.shape(key).is_some();
    let arguments = source.config().section("model_args");
    arguments.expect(json!({
        "no_embed_class": false, "pre_norm": false, "qk_norm": false, "reg_tokens": 0, "norm_layer": null, "mlp_layer": null,
    }))?;
    // Other architectures have other norms, activations or heads, which their weights do not show.
    let architecture: String = source.config().required("architecture")?;
    let is_plain = matches!(
        Vec::from_iter(architecture.split('_'))[..],
        ["vit", "tiny" | "small" | "base" | "large", _, _]
    );
    if !is_plain {
        return Err(source.config().unsupported("architecture"));
    }

    let has_class_token = has("cls_token");
    let averages = match &*arguments.or("global_pool", "token".to_owned())? {
        "avg" => true,
        "token" if has_class_token => false,
        _ => return Err(arguments.unsupported("global_pool")),
    };
    let (width, patch) = (side(PATCHES, 0)?, side(PATCHES, 2)?);
    let patches = side("pos_embed", 1)?.saturating_sub(has_class_token.into());
    let config = VitConfig {
        side: patches.isqrt().saturating_mul(patch),
        patch,
        layers: files.count(|index| format!("blocks.{index}.norm1.weight")),
        layer: LayerConfig {
            width,
            inner_width: side("blocks.0.mlp.fc1.weight", 0)?,
            heads: arguments.count("num_heads", width / HEAD_SIZE)?,
            activation: encoder::activation(&arguments, "act_layer", "gelu")?,
            epsilon: 1e-6,
            is_causal: false,
            has_layer_scale: has("blocks.0.ls1.gamma"),
        },
        has_class_token,
        head: Head::Classifier {
            classes: side("head.weight", 0)?,
            averages,
            pools_before_norm: has("fc_norm.weight"),
        },
    };
    encoder::is_sound(&config).then_some(config).ok_or_else(|| arguments.impossible())
}

fn keys(weight: &Weight, config: &VitConfig) -> Vec<Spelling> {
    let last_norm = match config.head {
        Head::Classifier { pools_before_norm: true, .. } => "fc_norm",
        _ => "norm",
    };
    let pairs = [
        ("embeddings.patch_embedding", "patch_embed.proj"),
        ("embeddings.", ""),
        ("encoder.layers", "blocks"),
        ("post_layernorm", last_norm),
        ("layer_norm", "norm"),
        ("self_attn.out_proj", "attn.proj"),
        ("layer_scale", "ls"),
        ("lambda1", "gamma"),
    ];
    let key = respell(&weight.name, &pairs);
    let fused = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
    match fused.iter().position(|part| key.contains(part)) {
        Some(part) => {
            vec![(key.replace(fused[part], "attn.qkv"), View::third(part, config.layer.width))]
        }
        None => whole(key),
    }
}

fn read_tags(path: &Path, classes: usize) -> Result<Vec<(String, i32)>> {
    const REMEDY: &str = "fetch this file again, from the model's own repository";
    let text = files::read_text(path, MAX_TAGS_BYTES)?;
    let is_header = |names: &[String]| {
        ["name", "category"].iter().all(|name| names.iter().any(|own| own == name))
    };
    let rows = table::rows(&text, is_header)
        .ok_or_else(|| Error::file(path, "lacks the columns `name` and `category`", REMEDY))?;
    let read = |(line, row): (u64, Result<table::Row, String>)| {
        let flawed =
            |flaw: String| Error::file(path, format!("is wrong in line {line}: {flaw}"), REMEDY);
        let row = row.map_err(flawed)?;
        let cell = |column| {
            let text = row.get(column).and_then(Value::as_str);
            text.ok_or_else(|| flawed(format!("it has no {column}")))
        };
        let category = cell("category")?.parse::<f32>().ok().filter(|number| number.fract() == 0.0);
        let category =
            category.ok_or_else(|| flawed("its category is not a whole number".into()))?;
        Ok((cell("name")?.to_owned(), category as i32))
    };
    let tags = rows.map(read).collect::<Result<Vec<_>>>()?;
    if tags.len() != classes {
        let cause = format!("lists {} tags, but the model has {classes}", tags.len());
        return Err(Error::file(path, cause, REMEDY));
    }
    Ok(tags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faces_keep_their_underscores() {
        let tags = ["long_hair", "t-shirt", "miku_(cosplay)", "^_^", "o_o", "<o>_<o>", "(o)_(o)"];
        let expected =
            ["long hair", "t-shirt", "miku (cosplay)", "^_^", "o_o", "<o>_<o>", "(o)_(o)"];
        assert_eq!(tags.map(spaced), expected);
    }
}
