//! Qwen's byte-level BPE, from `tokenizer.json`, or from `vocab.json` and `merges.txt`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::qwen3::Template;
use super::{MAX_TEXT_BYTES, MAX_TOKENIZER_BYTES, Tokenize, TokenizerSource, start_of};
use crate::containers::JsonConfig;
use crate::error::{Error, Result};
use crate::files;

/// An open repository with the vocabulary, which single files lack.
const SOURCE: &str = "Qwen/Qwen3-0.6B";
const WHOLE: &str = "tokenizer.json";
const VOCABULARY: &str = "vocab.json";
const MERGES: &str = "merges.txt";

const PADDING: &str = "<|endoftext|>";
/// The size of Qwen's vocabulary. The [`ADDED`] tokens are numbered from there.
const LEARNED_TOKENS: usize = 151_643;
const ADDED: &str = "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|>
    <|box_start|> <|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|>
    <|vision_pad|> <|image_pad|> <|video_pad|> <tool_call> </tool_call> <|fim_prefix|>
    <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|> <tool_response>
    </tool_response> <think> </think>";
/// What is split off before merging: contractions, words, single digits, punctuation and spaces.
const PIECES: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct QwenTokenizer {
    tokenizer: Tokenizer,
    template: Template,
    padding: usize,
}

impl QwenTokenizer {
    pub fn open(source: &TokenizerSource, template: Template) -> Result<Self> {
        let path = find(source)?;
        let mut tokenizer = read(&path)?;
        // Files from before Qwen3 lack the last of them, and `vocab.json` has none.
        let is_qwens = tokenizer.get_vocab_size(false) == LEARNED_TOKENS;
        let added = ADDED
            .split_whitespace()
            .filter(|token| is_qwens || tokenizer.token_to_id(token).is_some());
        let added = Vec::from_iter(added.map(|token| AddedToken::from(token, true)));
        tokenizer.add_special_tokens(&added);

        let padding = tokenizer.token_to_id(PADDING).ok_or_else(|| wrong(&path))?;
        let has_turns = tokenizer.token_to_id("<|im_start|>").is_some();
        if !has_turns || tokenizer.encode_fast("\u{10FFFD}", false).is_err() {
            return Err(wrong(&path));
        }
        Ok(Self { tokenizer, template, padding: padding as usize })
    }

    /// A hash of its vocabulary, which is the same in either form of its files.
    pub fn hash(source: &TokenizerSource) -> Result<String> {
        let tokenizer = Self::open(source, Template::PLAIN)?.tokenizer;
        let mut tokens = Vec::from_iter(tokenizer.get_vocab(true));
        tokens.sort();
        Ok(blake3::hash(json!(tokens).to_string().as_bytes()).to_string())
    }
}

impl Tokenize for QwenTokenizer {
    fn ids(&self, text: &str) -> Vec<usize> {
        let Template { before, after, .. } = self.template;
        let text = format!("{before}{}{after}", start_of(text, MAX_TEXT_BYTES));
        let encoding =
            self.tokenizer.encode_fast(text, false).expect("it has a token for each byte");
        encoding.get_ids().iter().map(|id| *id as usize).collect()
    }

    fn start_and_end(&self) -> [usize; 2] {
        [self.padding; 2]
    }

    fn vocabulary(&self) -> usize {
        self.tokenizer.get_vocab(true).into_values().max().unwrap_or(0) as usize + 1
    }
}

/// The path of `tokenizer.json` or of `vocab.json`.
fn find(&TokenizerSource { model, options, fetch }: &TokenizerSource) -> Result<PathBuf> {
    let within = |folder: &Path| {
        let folders = [folder.to_owned(), folder.join("tokenizer")];
        let mut paths =
            folders.iter().flat_map(|folder| [WHOLE, VOCABULARY].map(|name| folder.join(name)));
        paths.find(|path| path.is_file())
    };
    let remedy = || {
        format!("fetch `{WHOLE}` from {SOURCE} on Hugging Face, and give its folder as --tokenizer")
    };
    match &options.tokenizer {
        Some(given) if given.is_dir() => within(given).ok_or_else(|| {
            Error::file(given, format!("holds neither `{WHOLE}` nor `{VOCABULARY}`"), remedy())
        }),
        Some(given) => Ok(given.clone()),
        None => match within(model).or_else(|| within(options.text_encoder.as_ref()?)) {
            Some(path) => Ok(path),
            None => fetch(SOURCE, WHOLE).map_err(|error| {
                Error::input(
                    format!("Qwen's tokenizer is not among the model's files, and {error}"),
                    remedy(),
                )
            }),
        },
    }
}

fn read(path: &Path) -> Result<Tokenizer> {
    let tokenizer = match path.ends_with(VOCABULARY) || path.ends_with(MERGES) {
        true => parse(describe(files::folder(path))?.to_string()),
        false => read_tokenizer(path)?,
    };
    tokenizer.ok_or_else(|| wrong(path))
}

/// Any `tokenizer.json`, which then neither pads nor cuts. `None` means that it is not one.
pub fn read_tokenizer(path: &Path) -> Result<Option<Tokenizer>> {
    text(path).map(parse)
}

fn parse(description: String) -> Option<Tokenizer> {
    let mut tokenizer = Tokenizer::from_bytes(description).ok()?;
    tokenizer.with_padding(None).with_truncation(None).ok()?;
    Some(tokenizer)
}

/// What `tokenizer.json` would hold, for the two older files in `folder`.
fn describe(folder: &Path) -> Result<Value> {
    let vocabulary = JsonConfig::read(&folder.join(VOCABULARY))?.value;
    let merges = text(&folder.join(MERGES))?;
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    Ok(json!({
        "added_tokens": added_tokens(folder)?,
        "normalizer": { "type": "NFC" },
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
            { "type": "Split", "pattern": { "Regex": PIECES }, "behavior": "Isolated", "invert": false },
            { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false },
        ] },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": Vec::from_iter(merges) },
    }))
}

/// Those that `tokenizer_config.json` lists by their numbers, if there is one, in their order.
fn added_tokens(folder: &Path) -> Result<Vec<Value>> {
    let path = folder.join("tokenizer_config.json");
    if !path.exists() {
        return Ok(Vec::new());
    }
    let listed =
        JsonConfig::read(&path)?.or("added_tokens_decoder", BTreeMap::<u32, Value>::new())?;
    let token = |(id, token): (u32, Value)| {
        json!({
            "id": id, "content": token["content"], "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    Ok(listed.into_iter().map(token).collect())
}

fn text(path: &Path) -> Result<String> {
    let bytes = files::read_file_or_pipe(path, MAX_TOKENIZER_BYTES)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn wrong(path: &Path) -> Error {
    Error::file(
        path,
        "is not Qwen's tokenizer",
        format!("fetch `{WHOLE}` from {SOURCE} on Hugging Face"),
    )
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::ModelOptions;

    fn open(folder: &Path) -> Result<QwenTokenizer> {
        let options = ModelOptions { tokenizer: Some(folder.into()), ..ModelOptions::default() };
        let fetch = |_: &str, _: &str| unreachable!("the tokenizer is given");
        let source = TokenizerSource { model: Path::new(""), options: &options, fetch: &fetch };
        QwenTokenizer::open(&source, Template { before: "<|im_start|>", ..Template::PLAIN })
    }

    /// `scripts/reference/flow_tokenizer.py` wrote the cases, and the tokenizer in both its forms.
    #[test]
    fn accents_digits_spaces_and_whole_tokens_are_split_as_transformers_splits_them() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/families");
        let cases = fs::read(fixtures.join("z-image/tokens.json")).unwrap();
        let cases: Vec<(String, Vec<usize>)> = serde_json::from_slice(&cases).unwrap();
        for folder in ["z-image", "klein"] {
            let tokenizer = open(&fixtures.join(folder)).unwrap();
            for (text, ids) in &cases {
                assert_eq!(tokenizer.ids(text)[1..], *ids, "{text:?} in {folder}");
            }
        }
    }

    #[test]
    fn the_two_older_files_are_read_as_an_editor_saves_them() {
        let folder = tempfile::tempdir().unwrap();
        assert!(open(folder.path()).err().unwrap().to_string().contains("holds neither"));

        let vocabulary = json!({
            "<|endoftext|>": 0, "<|im_start|>": 1, "a": 2, "b": 3, "Ġ": 4, "1": 5, "ab": 6, "Ġab": 7, "11": 8,
            "Ã": 9, "©": 10,
        });
        fs::write(folder.path().join(VOCABULARY), format!("\u{FEFF}{vocabulary}")).unwrap();
        fs::write(
            folder.path().join(MERGES),
            "\u{FEFF}#version: 0.2\r\na b\r\nĠ ab\r\n1 1\r\n\r\n",
        )
        .unwrap();
        // Digits stay apart, and an accent joins its letter.
        assert_eq!(open(folder.path()).unwrap().ids("ab ab11e\u{301}"), [1, 6, 7, 5, 5, 9, 10]);

        fs::write(folder.path().join(MERGES), "a c\n").unwrap();
        assert!(open(folder.path()).err().unwrap().to_string().contains("is not Qwen's tokenizer"));
    }
}
