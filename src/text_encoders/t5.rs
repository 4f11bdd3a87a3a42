//! T5 as a checkpoint's text encoder. It runs once for each caption, and is never trained.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{
    LookUp, MAX_TEXT_BYTES, MAX_TOKENIZER_BYTES, TextEncoder, Tokenize, TokenizerSource, start_of,
};
use crate::autograd::{Part, Weight};
use crate::containers::{Component, JsonConfig, Library, NetworkFiles, Spelling, View, respell};
use crate::error::{Error, Result};
use crate::files;
use crate::models::{DenoiserInput, InputTensor, MASKED, Role, T5Config, Text, Tokens};

/// A checkpoint's second text encoder.
pub const COMPONENT: Component = Component {
    part: Part::Text(1),
    title: "T5 text encoder",
    subfolder: "text_encoder_2",
    library: Library::Transformers,
    prefixes: &["text_encoders.t5xxl.transformer.", ""],
    marker_key: "encoder.final_layer_norm.weight",
    other_keys,
    is_renamed_in_files: false,
    lora_prefixes: &["lora_te3_", "lora_te2_", "text_encoder_2_"],
    flag: Some("--t5"),
    if_missing: "give one as --t5",
};

/// An open repository with T5's vocabulary, which single files lack.
const TOKENIZER_SOURCE: &str = "google/flan-t5-small";

#[derive(Clone, Debug)]
pub struct T5 {
    /// Its place among the checkpoint's text encoders.
    pub index: usize,
    pub config: T5Config,
}

impl T5 {
    /// [B, tokens, C]
    pub fn embeddings(&self) -> Role {
        Role::Embeddings(Part::Text(self.index))
    }

    /// The bias for each head, query and key.
    pub fn position_bias(&self) -> Role {
        Role::Named(Part::Text(self.index), "position bias")
    }

    /// Where a diffusers folder has its tokenizer.
    fn tokenizer_folder(&self) -> &'static str {
        if self.index == 0 { "tokenizer" } else { "tokenizer_2" }
    }

    /// The keys that attention is kept from: the padding, if that is masked.
    pub fn hidden(&self, text: &Text) -> Range<usize> {
        let Tokens { ids, len } = &text.tokens[self.index];
        if self.config.masked { *len..ids.len() } else { 0..0 }
    }
}

impl TextEncoder for T5 {
    fn name(&self) -> &'static str {
        "T5"
    }

    fn is_trainable(&self) -> bool {
        false
    }

    fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    fn capacity(&self) -> usize {
        self.config.tokens - 1
    }

    fn max_tokens(&self) -> usize {
        512
    }

    fn read_sizes(&mut self, files: &NetworkFiles) -> Result {
        files.config.as_ref().map_or(Ok(()), check_config)?;
        self.config = sizes_from_shapes(files, &self.config).ok_or_else(|| files.incomplete())?;
        Ok(())
    }

    fn tokenizer(&self, source: &TokenizerSource) -> Result<Box<dyn Tokenize>> {
        tokenizer(source, self.tokenizer_folder())
    }

    fn pad(&self, ids: &[usize], _: [usize; 2]) -> Tokens {
        pad(ids, self.config.tokens)
    }

    fn first_weighted_row(&self) -> Option<usize> {
        Some(0)
    }

    fn tables(&self) -> Vec<Weight> {
        self.config.tables(self.index).into()
    }

    fn input<'a>(
        &'a self,
        role: Role,
        [count, _]: [usize; 2],
        look_up: LookUp<'a>,
    ) -> InputTensor<'a> {
        let T5Config { tokens, width, heads, buckets, .. } = self.config;
        let [token_table, bias_table] = self.config.tables(self.index);
        if role == self.embeddings() {
            return InputTensor::new(&[count, tokens, width], move |input, _| {
                look_up(&token_table, &input.text.tokens[self.index].ids)
            });
        }
        let bias = move |input: &DenoiserInput, _| {
            let table = &look_up(&bias_table, &Vec::from_iter(0..buckets));
            let hidden = self.hidden(&input.text);
            let mask = |key: usize| if hidden.contains(&key) { MASKED } else { 0.0 };
            let pair =
                |at: usize| (self.config.bucket(at / tokens, at % tokens), mask(at % tokens));
            let pairs: Vec<_> = (0..tokens * tokens).map(pair).collect();
            let of_head = |head: usize| {
                pairs.iter().map(move |(bucket, mask)| table[bucket * heads + head] + mask)
            };
            (0..heads).flat_map(of_head).collect()
        };
        InputTensor::new(&[count, heads, tokens, tokens], bias).in_f32()
    }

    fn input_bytes(&self) -> usize {
        8 * self.config.heads * self.config.tokens.pow(2)
    }

    fn fingerprint(&self, source: &TokenizerSource) -> Result<Vec<(&'static str, String)>> {
        Ok(vec![
            ("--max-tokens", self.capacity().to_string()),
            ("--t5-tokenizer", tokenizer_hash(source, self.tokenizer_folder())?),
        ])
    }
}

/// T5's tokenizer, which a diffusers folder has in this `subfolder`.
pub fn tokenizer(source: &TokenizerSource, subfolder: &str) -> Result<Box<dyn Tokenize>> {
    Ok(Box::new(T5Tokenizer(read_tokenizer(&find_tokenizer(source, subfolder)?)?)))
}

pub fn tokenizer_hash(source: &TokenizerSource, subfolder: &str) -> Result<String> {
    let bytes = files::read_file_or_pipe(&find_tokenizer(source, subfolder)?, MAX_TOKENIZER_BYTES)?;
    Ok(blake3::hash(&bytes).to_string())
}

/// `ids` and the end token, cut or padded to so many `tokens`.
pub fn pad(ids: &[usize], tokens: usize) -> Tokens {
    let mut ids: Vec<_> = ids.iter().copied().take(tokens - 1).chain([T5Config::END]).collect();
    let len = ids.len();
    ids.resize(tokens, 0);
    Tokens { ids, len }
}

struct T5Tokenizer(tokenizers::Tokenizer);

impl Tokenize for T5Tokenizer {
    /// SentencePiece drops the space at a text's ends, which its `tokenizer.json` does not say.
    fn ids(&self, text: &str) -> Vec<usize> {
        let encoding = self
            .0
            .encode_fast(start_of(text.trim(), MAX_TEXT_BYTES), false)
            .expect("it has a token for the unknown");
        encoding.get_ids().iter().map(|id| *id as usize).collect()
    }

    fn start_and_end(&self) -> [usize; 2] {
        [0, T5Config::END]
    }

    fn vocabulary(&self) -> usize {
        self.0.get_vocab(true).into_values().max().unwrap_or(0) as usize + 1
    }
}

fn find_tokenizer(
    &TokenizerSource { model, options, fetch }: &TokenizerSource,
    subfolder: &str,
) -> Result<PathBuf> {
    if let Some(given) = &options.t5_tokenizer {
        return Ok(if given.is_dir() { given.join("tokenizer.json") } else { given.clone() });
    }
    let folders = [Some(model.join(subfolder)), options.t5.clone()].into_iter().flatten();
    if let Some(file) =
        folders.map(|folder| folder.join("tokenizer.json")).find(|file| file.is_file())
    {
        return Ok(file);
    }
    fetch(TOKENIZER_SOURCE, "tokenizer.json").map_err(|error| {
        let remedy = format!("fetch `tokenizer.json` from {TOKENIZER_SOURCE} on Hugging Face, and give it as --t5-tokenizer");
        Error::input(format!("T5's tokenizer is not among the model's files, and {error}"), remedy)
    })
}

fn read_tokenizer(path: &Path) -> Result<tokenizers::Tokenizer> {
    let bytes = files::read_file_or_pipe(path, MAX_TOKENIZER_BYTES)?;
    let read = || {
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(bytes).ok()?;
        tokenizer.with_padding(None).with_truncation(None).ok()?;
        (tokenizer.token_to_id("</s>") == Some(1)
            && tokenizer.encode_fast("\u{10FFFD}", false).is_ok())
        .then_some(tokenizer)
    };
    read().ok_or_else(|| {
        Error::file(
            path,
            "is not T5's `tokenizer.json`",
            format!("fetch that of {TOKENIZER_SOURCE} from Hugging Face"),
        )
    })
}

/// Its sizes are taken from its weights.
fn check_config(config: &JsonConfig) -> Result {
    config.expect(json!({ "model_type": "t5", "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6 }))?;
    match config.value["dense_act_fn"].as_str() {
        None | Some("gelu_new" | "gelu_pytorch_tanh") => Ok(()),
        Some(_) => Err(config.unsupported("dense_act_fn")),
    }
}

fn sizes_from_shapes(files: &NetworkFiles, default: &T5Config) -> Option<T5Config> {
    let inner = |layer: usize| format!("encoder.block.{layer}.layer.1.DenseReluDense.wi_0.weight");
    let [vocabulary, width] = files.shape("shared.weight")?[..] else { return None };
    let [buckets, heads] =
        files.shape("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight")?[..]
    else {
        return None;
    };
    Some(T5Config {
        vocabulary,
        width,
        inner_width: files.side(&inner(0), 0)?,
        heads,
        head_size: files
            .side("encoder.block.0.layer.0.SelfAttention.q.weight", 0)?
            .checked_div(heads)?,
        layers: files.count(inner),
        buckets,
        ..*default
    })
}

/// A weight's keys in llama.cpp's files, and in transformers' that have no shared table.
fn other_keys(name: &str, _rows: usize) -> Vec<Spelling> {
    let renames = [
        ("shared", "token_embd"),
        ("encoder.final_layer_norm", "enc.output_norm"),
        ("encoder.block", "enc.blk"),
        ("layer.0.SelfAttention.relative_attention_bias", "attn_rel_b"),
        ("layer.0.SelfAttention.", "attn_"),
        ("layer.0.layer_norm", "attn_norm"),
        ("layer.1.DenseReluDense.wi_0", "ffn_gate"),
        ("layer.1.DenseReluDense.wi_1", "ffn_up"),
        ("layer.1.DenseReluDense.wo", "ffn_down"),
        ("layer.1.layer_norm", "ffn_norm"),
    ];
    [respell(name, &renames), name.replace("shared", "encoder.embed_tokens")]
        .map(|name| (name, View::Whole))
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn t5_has_no_token_for_the_space_at_a_texts_ends() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures/families/flux/tokenizer_2/tokenizer.json");
        assert_eq!(T5Tokenizer(read_tokenizer(&path).unwrap()).ids(" a red star "), [4, 5, 6]);
    }
}
