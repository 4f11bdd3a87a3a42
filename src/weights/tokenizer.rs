//! CLIP's tokenizer, the checkpoint's own or else the one in the binary, and T5's.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use super::Checkpoint;
use super::configs::Config;
use super::hub::Hub;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::models::{TextConfig, Tokens};

/// Every byte has two tokens, one of them for the end of a word. Each merge adds one.
const BYTE_TOKENS: usize = 512;
/// An open repository with the vocabulary of FLUX's T5, which single files lack.
const T5_SOURCE: &str = "google/flan-t5-small";

pub struct Tokenizer {
    clip: instant_clip_tokenizer::Tokenizer,
    t5: Option<tokenizers::Tokenizer>,
}

impl Tokenizer {
    pub fn of(checkpoint: &Checkpoint, report: &dyn Fn(Event)) -> Result<Self> {
        let (config, folder) = (&checkpoint.architecture.text, checkpoint.path.join("tokenizer"));
        let clip =
            match ["merges.txt", "tokenizer.json"].iter().any(|name| folder.join(name).exists()) {
                true => from_folder(&folder)?,
                false => instant_clip_tokenizer::Tokenizer::new(),
            };
        let t5 = config.t5.as_ref().map(|_| read_t5(&find_t5(checkpoint, report)?)).transpose()?;
        let of_clips = config
            .clips
            .iter()
            .map(|own| (own.vocabulary, usize::from(clip.end_of_text().to_u16()) + 1));
        let of_t5 = config.t5.iter().zip(&t5).map(|(own, t5)| {
            (own.vocabulary, t5.get_vocab(true).into_values().max().unwrap_or(0) as usize + 1)
        });
        if let Some((embeddings, tokens)) =
            of_clips.chain(of_t5).find(|(embeddings, tokens)| tokens > embeddings)
        {
            let cause =
                format!("has embeddings for {embeddings} tokens, but its tokenizer has {tokens}");
            return Err(Error::file(
                &checkpoint.path,
                cause,
                "put the model's own files in its `tokenizer` folder",
            ));
        }
        Ok(Self { clip, t5 })
    }

    /// The tokens of `text`, cut or padded as `config` says.
    pub fn encode(&self, config: &TextConfig, text: &str) -> Tokens {
        let ends =
            [self.clip.start_of_text(), self.clip.end_of_text()].map(|token| token.to_u16().into());
        config.pad(ends, &self.words(text), &self.pieces(text).unwrap_or_default())
    }

    /// The length of `text`, for the encoder that the denoiser attends to.
    pub fn count(&self, text: &str) -> usize {
        self.pieces(text).unwrap_or_else(|| self.words(text)).len()
    }

    /// Gives one notice if any of `texts` is too long.
    pub fn report_cuts<'a>(
        &self,
        config: &TextConfig,
        texts: impl IntoIterator<Item = &'a str>,
        report: &dyn Fn(Event),
    ) {
        let kept = config.capacity();
        let cut: Vec<_> = texts.into_iter().filter(|text| self.count(text) > kept).collect();
        if let Some(first) = cut.first() {
            let (start, most): (String, _) =
                (first.chars().take(40).collect(), if self.t5.is_some() { 512 } else { 225 });
            let remedy = if kept + 1 < most {
                format!("; --max-tokens goes up to {most}")
            } else {
                String::new()
            };
            report(Event::notice(format!(
                "only the first {kept} tokens count in {} of the texts, such as \"{start}…\"{remedy}",
                cut.len()
            )));
        }
    }

    fn words(&self, text: &str) -> Vec<usize> {
        let mut tokens = Vec::new();
        self.clip.encode(&text.nfc().collect::<String>(), &mut tokens);
        tokens.into_iter().map(|token| token.to_u16().into()).collect()
    }

    /// SentencePiece drops the space at a text's ends, which its `tokenizer.json` does not say.
    fn pieces(&self, text: &str) -> Option<Vec<usize>> {
        let encoding = self
            .t5
            .as_ref()?
            .encode_fast(text.trim(), false)
            .expect("it has a token for the unknown");
        Some(encoding.get_ids().iter().map(|id| *id as usize).collect())
    }
}

fn find_t5(
    Checkpoint { path, options, .. }: &Checkpoint,
    report: &dyn Fn(Event),
) -> Result<PathBuf> {
    if let Some(given) = &options.t5_tokenizer {
        return Ok(if given.is_dir() { given.join("tokenizer.json") } else { given.clone() });
    }
    let mut own = [Some(path.join("tokenizer_2")), options.t5.clone()]
        .into_iter()
        .flatten()
        .map(|folder| folder.join("tokenizer.json"));
    let fetch = || {
        Hub::from_environment().fetch_file(T5_SOURCE, "tokenizer.json", report).map_err(|error| {
            let remedy = format!("fetch `tokenizer.json` from {T5_SOURCE} on Hugging Face, and give it as --t5-tokenizer");
            Error::input(format!("T5's tokenizer is not among the model's files, and {error}"), remedy)
        })
    };
    own.find(|file| file.is_file()).map_or_else(fetch, Ok)
}

fn read_t5(path: &Path) -> Result<tokenizers::Tokenizer> {
    let bytes = fs::read(path).map_err(|error| Error::reading(path, &error))?;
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
            format!("fetch that of {T5_SOURCE} from Hugging Face"),
        )
    })
}

fn from_folder(folder: &Path) -> Result<instant_clip_tokenizer::Tokenizer> {
    let path = folder.join("merges.txt");
    let (merges, vocabulary): (Vec<String>, Value) = if path.exists() {
        let text = fs::read_to_string(&path).map_err(|error| Error::reading(&path, &error))?;
        let rules = text.lines().filter(|line| !line.is_empty() && !line.contains("#version"));
        (rules.map(Into::into).collect(), Config::read(&folder.join("vocab.json"))?.value)
    } else {
        let mut model = Config::read(&folder.join("tokenizer.json"))?.value["model"].take();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let rule = |rule: &Value| {
            if rule.is_array() {
                format!("{} {}", text(&rule[0]), text(&rule[1]))
            } else {
                text(rule)
            }
        };
        (
            model["merges"].as_array().into_iter().flatten().map(rule).collect(),
            model.get_mut("vocab").map(Value::take).unwrap_or_default(),
        )
    };

    // Ids are worked out from the order of the merges, as in CLIP, so the vocabulary must agree.
    let foreign = || {
        Error::file(
            folder,
            "does not hold a CLIP tokenizer: its vocabulary and its merges disagree",
            "fetch the model's tokenizer again",
        )
    };
    let vocabulary: HashMap<String, usize> =
        serde_json::from_value(vocabulary).map_err(|_| foreign())?;
    let tokens = merges
        .iter()
        .map(|rule| rule.replace(' ', ""))
        .chain(["<|startoftext|>", "<|endoftext|>"].map(Into::into));
    if !tokens.zip(BYTE_TOKENS..).all(|(token, id)| vocabulary.get(&token) == Some(&id)) {
        return Err(foreign());
    }
    let size = u16::try_from(BYTE_TOKENS + merges.len() + 2).map_err(|_| foreign())?;
    instant_clip_tokenizer::Tokenizer::with_vocabulary(
        format!("\n{}", merges.join("\n")).as_bytes(),
        size,
    )
    .map_err(|_| foreign())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::ClipConfig;

    #[test]
    fn t5_has_no_token_for_the_space_at_a_texts_ends() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures/families/flux/tokenizer_2/tokenizer.json");
        let tokenizer =
            Tokenizer { clip: instant_clip_tokenizer::Tokenizer::new(), t5: read_t5(&path).ok() };
        assert_eq!(tokenizer.pieces(" a red star "), Some(vec![4, 5, 6]));
    }

    #[test]
    fn the_built_in_tokenizer_gives_clips_ids_and_counts_what_it_cuts() {
        let tokenizer = Tokenizer { clip: instant_clip_tokenizer::Tokenizer::new(), t5: None };
        let encode = |text: &str| {
            tokenizer.encode(&TextConfig::new([ClipConfig::large()], None), text).clips.remove(0)
        };
        let tokens = encode("A photo of  a CAT");
        assert_eq!(
            (&tokens[..8], tokens.len()),
            (&[49406, 320, 1125, 539, 320, 2368, 49407, 49407][..], 77)
        );
        assert_eq!(encode("cafe\u{301}"), encode("café"));
        let long = "cat ".repeat(80);
        assert_eq!((&encode(&long)[75..], tokenizer.count(&long)), (&[2368, 49407][..], 80));
    }
}
