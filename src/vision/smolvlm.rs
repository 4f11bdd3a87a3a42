//! SmolVLM (Marafioti et al., 2025), which is Idefics3's design: SigLIP sees a picture in tiles, and a
//! language model answers a question about them. Pictures and prompts are prepared as in transformers.

use std::collections::BTreeSet;
use std::path::Path;

use image::{RgbImage, imageops};
use lorakiln_shaders::DeviceError;
use serde_json::json;
use tokenizers::Tokenizer;

use super::decoder::Decoder;
use super::encoder::{self, Colours, Encoder};
use super::files::{PREPROCESSOR, Source, TOKENIZER, whole};
use crate::autograd::{Form, Weight};
use crate::containers::{JsonConfig, USE_SUPPORTED};
use crate::data::picture::{self, Filter};
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::models::vit::{Head, VitConfig};
use crate::models::{Heads, LayerConfig, Qwen3Config, Size};
use crate::text_encoders;

const START: &str = "<|im_start|>";
const END: &str = "<end_of_utterance>";
/// It holds the place of one of a tile's tokens.
const IMAGE: &str = "<image>";
const AROUND: &str = "<fake_token_around_image>";

pub struct SmolVlm {
    pub encoder: Encoder,
    pub decoder: Decoder,
    tokenizer: Tokenizer,
    filter: Filter,
    /// The tokens that a tile becomes.
    tile_tokens: usize,
    image_token: u32,
    end_token: u32,
}

/// How a picture is cut. Unless it is a single tile, one more shows it whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tiling {
    pub rows: usize,
    pub columns: usize,
}

impl Tiling {
    pub fn tiles(self) -> usize {
        let parts = self.rows * self.columns;
        parts + usize::from(parts > 1)
    }
}

/// The answer for one picture.
#[derive(Clone, Default)]
pub struct Written {
    /// Without the token that ended it.
    pub tokens: Vec<u32>,
    /// Whether the model ended it, and not the limit.
    pub is_finished: bool,
}

impl SmolVlm {
    pub fn open(source: &Source) -> Result<Self> {
        source.read(|| {
            let decoder = read_decoder(source)?;
            let preprocessor = JsonConfig::read(&source.folder.join(PREPROCESSOR))?;
            let (colours, filter) = Colours::of_preprocessor(&preprocessor)?;
            let shuffle = source.config().count("scale_factor", 2)?;
            let encoder = read_encoder(source, colours, shuffle, decoder.config.width)?;
            let path = source.folder.join(TOKENIZER);
            let tokenizer = read_tokenizer(&path, decoder.config.vocabulary)?;
            let [Some(_), Some(_), Some(image_token), Some(end_token)] =
                [START, AROUND, IMAGE, END].map(|token| tokenizer.token_to_id(token))
            else {
                return Err(Error::file(&path, "lacks SmolVLM's special tokens", USE_SUPPORTED));
            };
            let tile_tokens = (encoder.config.grid() / shuffle).pow(2);
            Ok(Self { encoder, decoder, tokenizer, filter, tile_tokens, image_token, end_token })
        })
    }

    /// Fails if `question` has words that the model takes for the chat's own marks.
    pub fn check_question(&self, question: &str) -> Result {
        let added = self.tokenizer.get_added_tokens_decoder().into_values();
        let marks = BTreeSet::from_iter(added.map(|token| token.content));
        marks.iter().find(|mark| question.contains(*mark)).map_or(Ok(()), |mark| {
            Err(Error::input(
                format!("--prompt has `{mark}`, which is one of the model's special tokens"),
                "leave it out: the picture is put before the prompt",
            ))
        })
    }

    /// For a picture of `size`, with so many tiles `along` its longer side.
    pub fn tiling(&self, size: Size, along: usize) -> Tiling {
        let side = self.encoder.config.side;
        let scaled = scaled(size, along * side);
        // The quotient is rounded as in Python, where it may fall just short of a whole number.
        let [rows, columns] = with_longer_side(scaled, along * side).map(|len| len.div_ceil(side));
        Tiling { rows: rows.max(1), columns: columns.max(1) }
    }

    /// The tokens of its tiles, one after another: [tokens, the decoder's channels].
    pub fn see(
        &self,
        executor: &Executor,
        picture: RgbImage,
        along: usize,
    ) -> Result<Vec<f32>, DeviceError> {
        let side = self.encoder.config.side;
        let size = picture::size(&picture);
        let tiling @ Tiling { rows, columns } = self.tiling(size, along);
        let sizes = [scaled(size, along * side), [rows * side, columns * side]];
        let resize = |picture: RgbImage, size| picture::resample(&picture, size, self.filter);
        let stretched = sizes.into_iter().fold(picture, resize);

        let part = |index: usize| {
            let [left, top, side] =
                [index % columns, index / columns, 1].map(|n| (n * side) as u32);
            imageops::crop_imm(&stretched, left, top, side, side).to_image()
        };
        let all =
            (tiling.tiles() > 1).then(|| picture::resample(&stretched, [side; 2], self.filter));
        let mut tokens = Vec::new();
        for tile in (0..rows * columns).map(part).chain(all) {
            tokens.extend(self.encoder.encode(executor, &tile)?);
        }
        Ok(tokens)
    }

    /// The chat in which a picture is shown and `question` is asked.
    pub fn prompt(&self, tiling: Tiling, question: &str) -> Vec<u32> {
        let tile = IMAGE.repeat(self.tile_tokens);
        let mut text = format!("{START}User:");
        if tiling.tiles() > 1 {
            for row in 1..=tiling.rows {
                for column in 1..=tiling.columns {
                    text += &format!("{AROUND}<row_{row}_col_{column}>{tile}");
                }
                text += "\n";
            }
            text += "\n";
        }
        text += &format!("{AROUND}<global-img>{tile}{AROUND}{question}{END}\nAssistant:");
        let encoding = self.tokenizer.encode_fast(text, false);
        encoding.expect("it has a token for each byte").get_ids().into()
    }

    /// The greedy answers to `prompt`, for pictures of its tiling that have been `seen`.
    pub fn answer(
        &self,
        executor: &Executor,
        prompt: &[u32],
        seen: &[Vec<f32>],
        max_tokens: usize,
    ) -> Result<Vec<Written>, DeviceError> {
        let Qwen3Config { width, vocabulary, .. } = self.decoder.config;
        let embed = |ids: &[u32]| self.decoder.embeddings.rows(ids.iter().map(|id| *id as usize));
        let mut embeddings = embed(prompt).repeat(seen.len());
        let places = embeddings.chunks_mut(width).zip(prompt.iter().cycle());
        let places = places.filter(|(_, id)| **id == self.image_token);
        for ((place, _), token) in places.zip(seen.iter().flat_map(|seen| seen.chunks(width))) {
            place.copy_from_slice(token);
        }

        let mut generation = self.decoder.begin(executor, seen.len(), prompt.len() + max_tokens);
        let mut answers = vec![Written::default(); seen.len()];
        for step in 0..max_tokens {
            let logits = generation.feed(if step == 0 { prompt.len() } else { 1 }, &embeddings)?;
            if !logits.iter().all(|logit| logit.is_finite()) {
                return Err(DeviceError::Driver("the model's numbers are not finite".into()));
            }
            let next = Vec::from_iter(logits.chunks(vocabulary).map(likeliest));
            for (answer, token) in answers.iter_mut().zip(&next) {
                answer.is_finished |= *token == self.end_token;
                answer.tokens.extend((!answer.is_finished).then_some(token));
            }
            if answers.iter().all(|answer| answer.is_finished) {
                break;
            }
            embeddings = embed(&next);
        }
        Ok(answers)
    }

    pub fn text(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(tokens, true).expect("bytes are decoded lossily")
    }

    /// The host memory that a picture takes once it is scaled, and then as tokens.
    pub fn picture_bytes(&self, along: usize) -> [u64; 2] {
        let tiles = Tiling { rows: along, columns: along }.tiles();
        let pixels = 3 * 3 * tiles * self.encoder.config.side.pow(2);
        let tokens = size_of::<f32>() * tiles * self.tile_tokens * self.decoder.config.width;
        [pixels as u64, tokens as u64]
    }
}

/// The first of the greatest.
fn likeliest(logits: &[f32]) -> u32 {
    let best = logits.iter().enumerate().min_by(|(_, a), (_, b)| b.total_cmp(a));
    best.map_or(0, |(token, _)| token as u32)
}

/// `size` with its longer side at `longer`, and its shorter side even.
fn scaled(size: Size, longer: usize) -> Size {
    with_longer_side(size, longer).map(|side| side.next_multiple_of(2).max(1))
}

fn with_longer_side([height, width]: Size, longer: usize) -> Size {
    let aspect = width as f64 / height as f64;
    match width >= height {
        true => [(longer as f64 / aspect) as usize, longer],
        false => [longer, (longer as f64 * aspect) as usize],
    }
}

/// The defaults are those of transformers' `Idefics3VisionConfig`.
fn read_encoder(
    source: &Source,
    colours: Colours,
    shuffle: usize,
    width: usize,
) -> Result<Encoder> {
    let json = source.config().section("vision_config");
    let config = VitConfig {
        side: json.size("image_size", 224)?,
        patch: json.count("patch_size", 32)?,
        layers: json.count("num_hidden_layers", 12)?,
        layer: LayerConfig {
            width: json.size("hidden_size", 1152)?,
            inner_width: json.size("intermediate_size", 3072)?,
            heads: json.count("num_attention_heads", 16)?,
            activation: encoder::activation(&json, "hidden_act", "gelu_pytorch_tanh")?,
            epsilon: json.or("layer_norm_eps", 1e-6)?,
            is_causal: false,
            has_layer_scale: false,
        },
        has_class_token: false,
        head: Head::Connector { shuffle, width },
    };
    if !encoder::is_sound(&config) || !config.grid().is_multiple_of(shuffle) {
        return Err(json.impossible());
    }
    let keys = |weight: &Weight| match &*weight.name {
        "connector.weight" => whole("model.connector.modality_projection.proj.weight"),
        name => whole(format!("model.vision_model.{name}")),
    };
    let network = source.network(config.model(), keys)?;
    let key = "model.vision_model.embeddings.position_embedding.weight";
    let positions = source.table(key, config.tokens(), config.layer.width)?;
    Ok(Encoder { config, network, positions, colours })
}

/// The defaults are those of transformers' `LlamaConfig`.
fn read_decoder(source: &Source) -> Result<Decoder> {
    const EMBEDDINGS: &str = "model.text_model.embed_tokens.weight";
    let json = source.config().section("text_config");
    json.expect(json!({
        "model_type": "llama", "hidden_act": "silu", "attention_bias": false, "mlp_bias": false, "rope_scaling": null,
    }))?;
    // Since its version 5, transformers writes these apart.
    let rope = json.section("rope_parameters");
    rope.expect(json!({ "rope_type": "default" }))?;
    let width = json.size("hidden_size", 4096)?;
    let queries = json.count("num_attention_heads", 32)?;
    let config = Qwen3Config {
        vocabulary: json.size("vocab_size", 32_000)?,
        width,
        inner_width: json.size("intermediate_size", 11_008)?,
        heads: Heads {
            queries,
            keys: json.count("num_key_value_heads", queries)?,
            size: json.count("head_dim", width / queries.max(1))?,
        },
        layers: json.count("num_hidden_layers", 32)?,
        theta: rope.or("rope_theta", 1e4)?,
        epsilon: json.or("rms_norm_eps", 1e-6)?,
        has_head_norms: false,
    };
    let has_sizes =
        [config.vocabulary, width, config.inner_width, config.layers].iter().all(|size| *size > 0);
    if !has_sizes || !config.heads.are_sound() || !config.rope().fits(config.heads.size) {
        return Err(json.impossible());
    }

    let keys = |weight: &Weight| match &*weight.name {
        // A file leaves it out where it is tied to the embeddings.
        "lm_head.weight" => [whole("lm_head.weight"), whole(EMBEDDINGS)].concat(),
        name => whole(format!("model.text_model.{name}")),
    };
    let network = source.network(config.causal_lm(), keys)?;
    let (embeddings, _) =
        source.files().find(whole(EMBEDDINGS), Form::matrix(config.vocabulary, width))?;
    Ok(Decoder { config, network, embeddings })
}

fn read_tokenizer(path: &Path, vocabulary: usize) -> Result<Tokenizer> {
    let fits = |tokenizer: &Tokenizer| {
        tokenizer.get_vocab(true).values().all(|id| (*id as usize) < vocabulary)
            && tokenizer.encode_fast("\u{10FFFD}", false).is_ok()
    };
    text_encoders::read_tokenizer(path)?
        .filter(fits)
        .ok_or_else(|| Error::file(path, "is not this model's tokenizer", "fetch this file again"))
}
