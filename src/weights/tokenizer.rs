//! CLIP's tokenizer: the checkpoint's own where it has one, or else the one in the binary.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use super::configs::Config;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::models::ClipConfig;

/// Every byte has two tokens, one of them for the end of a word. Each merge adds one.
const BYTE_TOKENS: usize = 512;

pub struct Tokenizer {
    inner: instant_clip_tokenizer::Tokenizer,
    positions: usize,
}

impl Tokenizer {
    pub(super) fn load(model: &Path, folder: Option<&Path>, clip: &ClipConfig) -> Result<Self> {
        let inner = match folder.filter(|folder| {
            ["merges.txt", "tokenizer.json"].iter().any(|name| folder.join(name).exists())
        }) {
            Some(folder) => from_folder(folder)?,
            None => instant_clip_tokenizer::Tokenizer::new(),
        };
        let tokens = usize::from(inner.end_of_text().to_u16()) + 1;
        if tokens > clip.vocabulary {
            let cause = format!(
                "has embeddings for {} tokens, but its tokenizer has {tokens}",
                clip.vocabulary
            );
            return Err(Error::file(
                model,
                cause,
                "put the model's own files in its `tokenizer` folder",
            ));
        }
        Ok(Self { inner, positions: clip.positions })
    }

    /// The tokens of `text` between the start and the end, padded with the end, and how many more
    /// did not fit.
    pub fn encode(&self, text: &str) -> (Vec<usize>, usize) {
        let mut tokens = vec![self.inner.start_of_text()];
        self.inner.encode(&text.nfc().collect::<String>(), &mut tokens);
        let cut = tokens.len().saturating_sub(self.positions - 1);
        tokens.truncate(self.positions - 1);
        tokens.resize(self.positions, self.inner.end_of_text());
        (tokens.into_iter().map(|token| token.to_u16().into()).collect(), cut)
    }

    /// Gives one notice if any of `texts` is too long.
    pub fn report_cuts<'a>(
        &self,
        texts: impl IntoIterator<Item = &'a str>,
        report: &dyn Fn(Event),
    ) {
        let cut: Vec<_> = texts.into_iter().filter(|text| self.encode(text).1 > 0).collect();
        if let Some(first) = cut.first() {
            let (start, kept): (String, _) = (first.chars().take(40).collect(), self.positions - 2);
            report(Event::notice(format!(
                "only the first {kept} tokens count in {} of the texts, such as \"{start}…\"",
                cut.len()
            )));
        }
    }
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

    #[test]
    fn the_built_in_tokenizer_gives_clips_ids_and_counts_what_it_cuts() {
        let tokenizer = Tokenizer::load(Path::new(""), None, &ClipConfig::large()).unwrap();
        let (tokens, cut) = tokenizer.encode("A photo of  a CAT");
        assert_eq!(
            (&tokens[..8], tokens.len(), cut),
            (&[49406, 320, 1125, 539, 320, 2368, 49407, 49407][..], 77, 0)
        );
        assert_eq!(tokenizer.encode("cafe\u{301}"), tokenizer.encode("café"));
        let (tokens, cut) = tokenizer.encode(&"cat ".repeat(80));
        assert_eq!((&tokens[75..], cut), (&[2368, 49407][..], 5));
    }
}
