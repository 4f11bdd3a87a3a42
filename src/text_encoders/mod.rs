//! Text encoders behind one trait: their tokenizers, their inputs, and how files keep them.

pub mod clip;
mod clip_tokenizer;
pub mod qwen3;
mod qwen_tokenizer;
pub mod t5;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

pub use self::clip::Clip;
pub use self::qwen_tokenizer::QwenTokenizer;
pub use self::qwen_tokenizer::read_tokenizer;
pub use self::qwen3::Qwen3;
pub use self::t5::T5;
use crate::autograd::Weight;
use crate::config::ModelOptions;
use crate::containers::NetworkFiles;
use crate::error::Result;
use crate::models::{InputTensor, Role, Tokens};

const MAX_TOKENIZER_BYTES: u64 = 64 << 20;
/// This is 128 bytes for each token of the longest context.
const MAX_TEXT_BYTES: usize = 64 << 10;

/// Gives some rows of a table of weights, one after another.
pub type LookUp<'a> = &'a dyn Fn(&Weight, &[usize]) -> Vec<f32>;

/// One of a checkpoint's text encoders, with its sizes and its settings. Its `Debug` text names its
/// encodings in the cache, so that text must show all that changes them.
pub trait TextEncoder: Debug + Send + Sync {
    /// What people call this kind. Encoders of one kind share a tokenizer.
    fn name(&self) -> &'static str;

    /// Whether it is small enough to run within each training step.
    fn is_trainable(&self) -> bool;

    /// How many tokens it has embeddings for.
    fn vocabulary(&self) -> usize;

    /// The most tokens of a text that count.
    fn capacity(&self) -> usize;

    /// The most that `--max-tokens` can be.
    fn max_tokens(&self) -> usize;

    /// Takes its sizes from its files.
    fn read_sizes(&mut self, files: &NetworkFiles) -> Result;

    fn tokenizer(&self, source: &TokenizerSource) -> Result<Box<dyn Tokenize>>;

    /// Cuts or pads a text's `ids`, and adds what it needs of the start and the end token.
    fn pad(&self, ids: &[usize], start_and_end: [usize; 2]) -> Tokens;

    /// The row of its states that a text's first token has, if weighting a token's row stresses it.
    fn first_weighted_row(&self) -> Option<usize> {
        None
    }

    /// The lengths to which it pads, from the shortest, if there are several.
    fn lengths(&self) -> Vec<usize> {
        Vec::new()
    }

    /// The weights in which the host looks rows up. No stage holds them.
    fn tables(&self) -> Vec<Weight>;

    /// Its input of `role` for so many texts of one length.
    fn input<'a>(&'a self, role: Role, texts: [usize; 2], look_up: LookUp<'a>) -> InputTensor<'a>;

    /// For one that is trainable: each table that is summed into the embeddings of `ids`, and the
    /// row of it that each of them takes.
    fn summed_rows(&self, _ids: &[usize]) -> Vec<(Weight, Vec<usize>)> {
        Vec::new()
    }

    /// The host memory in which it builds one text's inputs, if that is worth counting.
    fn input_bytes(&self) -> usize {
        0
    }

    /// What a resumed run must share of it beyond its weights, by the names that the user knows,
    /// if the denoiser attends to it. Stored runs hold these texts, so they may not change.
    fn fingerprint(&self, source: &TokenizerSource) -> Result<Vec<(&'static str, String)>>;
}

/// The start of `text` that is tokenized, if `max_bytes` are enough to fill an encoder.
fn start_of(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

pub trait Tokenize {
    /// A text's tokens, without a start, an end or padding. Those far past the most that the
    /// encoder can read may be left out.
    fn ids(&self, text: &str) -> Vec<usize>;

    fn start_and_end(&self) -> [usize; 2];

    /// One more than its highest token.
    fn vocabulary(&self) -> usize;
}

/// Where a tokenizer may be found.
pub struct TokenizerSource<'a> {
    /// The model's file or folder.
    pub model: &'a Path,
    pub options: &'a ModelOptions,
    /// Gives the path of a file of a Hugging Face repository, by the id and the file's name.
    pub fetch: &'a dyn Fn(&str, &str) -> Result<PathBuf>,
}
