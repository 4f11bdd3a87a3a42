//! CLIP's tokenizer: the checkpoint's own, or else the one in the binary.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use super::{Tokenize, start_of};
use crate::containers::JsonConfig;
use crate::error::{Error, Result};
use crate::files;

/// Every byte has two tokens, one of them for the end of a word. Each merge adds one.
const BYTE_TOKENS: usize = 512;
const MAX_MERGES_BYTES: u64 = 64 << 20;
/// More than CLIP's longest context, which is 225.
const ENOUGH_TOKENS: usize = 256;
/// Merging takes a time that grows with the square of a word's length. CLIP's longest token has 32
/// bytes, so this much of a word has enough tokens.
const MAX_WORD_BYTES: usize = 32 * ENOUGH_TOKENS;

pub struct ClipTokenizer(instant_clip_tokenizer::Tokenizer);

impl ClipTokenizer {
    pub fn of(model: &Path) -> Result<Self> {
        let folder = model.join("tokenizer");
        let has_one =
            ["merges.txt", "tokenizer.json"].iter().any(|name| folder.join(name).exists());
        Ok(Self(if has_one {
            from_folder(&folder)?
        } else {
            instant_clip_tokenizer::Tokenizer::new()
        }))
    }
}

impl Tokenize for ClipTokenizer {
    fn ids(&self, text: &str) -> Vec<usize> {
        let mut tokens = Vec::new();
        // No token spans a space.
        for word in text.nfc().collect::<String>().split_whitespace() {
            self.0.encode(start_of(word, MAX_WORD_BYTES), &mut tokens);
            if tokens.len() >= ENOUGH_TOKENS {
                break;
            }
        }
        tokens.into_iter().map(|token| token.to_u16().into()).collect()
    }

    fn start_and_end(&self) -> [usize; 2] {
        [self.0.start_of_text(), self.0.end_of_text()].map(|token| token.to_u16().into())
    }

    fn vocabulary(&self) -> usize {
        self.start_and_end()[1] + 1
    }
}

fn from_folder(folder: &Path) -> Result<instant_clip_tokenizer::Tokenizer> {
    let path = folder.join("merges.txt");
    let (merges, vocabulary): (Vec<String>, Value) = if path.exists() {
        let bytes = files::read_plain(&path, MAX_MERGES_BYTES)?;
        let text = String::from_utf8_lossy(&bytes);
        let rules = text.lines().filter(|line| !line.is_empty() && !line.contains("#version"));
        (rules.map(Into::into).collect(), JsonConfig::read(&folder.join("vocab.json"))?.value)
    } else {
        let mut model = JsonConfig::read(&folder.join("tokenizer.json"))?.value["model"].take();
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
    use crate::text_encoders::TextEncoder;
    use crate::text_encoders::clip::Clip;

    #[test]
    fn a_long_text_starts_with_the_tokens_that_all_of_it_would() {
        let tokenizer = ClipTokenizer::of(Path::new("no model")).unwrap();
        let kept = Clip::new(0, ClipConfig::large()).max_tokens() + 1;
        for part in ["a", "-", "ãâ", "猫が座る。", "It's ΟΔΟΣ\u{3000}12,\tdogs'  's <end_of_text> "]
        {
            let text = part.repeat(2 * MAX_WORD_BYTES / part.len());
            let mut whole = Vec::new();
            tokenizer.0.encode(&text, &mut whole);
            let whole: Vec<usize> = whole.iter().map(|token| token.to_u16().into()).collect();
            let ids = tokenizer.ids(&text);
            assert!(ids.len() < whole.len() && ids[..kept] == whole[..kept], "{part}");
        }
    }

    #[test]
    fn the_built_in_tokenizer_gives_clips_ids_and_counts_what_it_cuts() {
        let tokenizer = ClipTokenizer::of(Path::new("no model")).unwrap();
        let clip = Clip::new(0, ClipConfig::large());
        let encode = |text: &str| clip.pad(&tokenizer.ids(text), tokenizer.start_and_end()).ids;
        let tokens = encode("A photo of a CAT");
        assert_eq!(
            (&tokens[..8], tokens.len()),
            (&[49406, 320, 1125, 539, 320, 2368, 49407, 49407][..], 77)
        );
        assert_eq!(encode("cafe\u{301}"), encode("café"));
        let long = "cat ".repeat(80);
        assert_eq!((&encode(&long)[75..], tokenizer.ids(&long).len()), (&[2368, 49407][..], 80));
    }
}
