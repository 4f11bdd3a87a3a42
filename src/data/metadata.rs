//! Captions that are listed in one file: Hugging Face's `metadata.jsonl`, and kohya's two kinds.

use std::collections::HashMap;
use std::path::{self, Path, PathBuf};

use serde::Deserialize;

use crate::config::spelling;
use crate::error::{Error, Result};
use crate::files;

const MAX_BYTES: u64 = 1 << 30;

#[derive(Default, Deserialize)]
struct Entry {
    #[serde(alias = "image_path")]
    file_name: Option<String>,
    text: Option<String>,
    caption: Option<String>,
    prompt: Option<String>,
    tags: Option<String>,
}

/// Captions by each picture's absolute path, which in kohya's files may lack its extension.
#[derive(Default)]
pub struct Metadata(HashMap<PathBuf, String>);

impl Metadata {
    /// Adds a file whose names are relative to `folder`.
    pub fn read(&mut self, file: &Path, folder: &Path, separator: &str) -> Result {
        let text = files::read_text(file, MAX_BYTES)?;
        let wrong = |cause: String| {
            Error::file(
                file,
                cause,
                "give each picture a `file_name`, and its caption as `text` or `caption`",
            )
        };
        let mut add = |name: &str, entry: Entry| {
            let parts = entry.text.or(entry.caption).or(entry.prompt).into_iter().chain(entry.tags);
            let parts: Vec<_> = parts.filter(|part| !part.trim().is_empty()).collect();
            let name = spelling::path(name);
            let caption = parts.join(&format!("{separator} "));
            // kohya's may also be relative to the working folder.
            let path = if folder.join(&name).exists() || !name.exists() {
                folder.join(name)
            } else {
                name
            };
            self.0
                .insert(absolute(&path), caption.split_whitespace().collect::<Vec<_>>().join(" "));
        };

        if files::extension(file) != "jsonl" {
            let all: HashMap<String, Entry> = serde_json::from_str(&text)
                .map_err(|error| wrong(format!("is not a table of pictures: {error}")))?;
            for (name, entry) in all {
                add(&name, entry);
            }
            return Ok(());
        }
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let mut entry: Entry = serde_json::from_str(line)
                .map_err(|error| wrong(format!("is damaged in line {number}: {error}")))?;
            let name = entry.file_name.take();
            let name = name.ok_or_else(|| wrong(format!("names no picture in line {number}")))?;
            add(&name, entry);
        }
        Ok(())
    }

    pub fn take(&mut self, picture: &Path) -> Option<String> {
        let path = (!self.0.is_empty()).then(|| absolute(picture))?;
        self.0.remove(&path).or_else(|| self.0.remove(&path.with_extension("")))
    }

    pub fn left_over(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }
}

fn absolute(path: &Path) -> PathBuf {
    path::absolute(path).unwrap_or_else(|_| path.into())
}
