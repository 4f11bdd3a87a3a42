//! The JSON configs of a diffusers folder. A setting that would change the maths is refused.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::USE_SUPPORTED;
use crate::error::Error;
use crate::error::Result;
use crate::files;

/// Many times the largest, which are tokenizers.
const MAX_BYTES: u64 = 64 << 20;

/// A JSON object in a file.
pub struct JsonConfig {
    path: PathBuf,
    pub value: Value,
}

impl JsonConfig {
    pub fn read(path: &Path) -> Result<Self> {
        path.metadata().map_err(|error| {
            Error::file(
                path,
                format!("cannot be read: {}", error.kind()),
                "fetch the model again, whole",
            )
        })?;
        let bytes = files::read_plain(path, MAX_BYTES)?;
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        // Python writes these words, which JSON does not have.
        let words = [": -Infinity", ": Infinity", ": NaN"];
        let value = serde_json::from_str(
            &words.iter().fold(text.into_owned(), |text, word| text.replace(word, ": null")),
        );
        let value = value.map_err(|error| {
            Error::file(path, format!("is not valid JSON: {error}"), "fetch this file again")
        })?;
        Ok(Self { path: path.into(), value })
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| {
            Error::file(&self.path, format!("lacks `{key}`"), "fetch this file again")
        })
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.value[key].clone()).map_err(|_| self.unsupported(key))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A number of layers or of heads.
    pub fn count(&self, key: &str, default: usize) -> Result<usize> {
        self.at_most(key, default, 256)
    }

    /// A number of channels.
    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        self.at_most(key, default, 1 << 20)
    }

    /// The object under `key`, or else the whole, where older configs keep its settings.
    pub fn section(&self, key: &str) -> Self {
        let value = Some(&self.value[key]).filter(|value| value.is_object()).unwrap_or(&self.value);
        Self { path: self.path.clone(), value: value.clone() }
    }

    fn at_most(&self, key: &str, default: usize, limit: usize) -> Result<usize> {
        Some(self.or(key, default)?)
            .filter(|value| *value <= limit)
            .ok_or_else(|| self.unsupported(key))
    }

    /// Demands that each key of `expected` be absent, null, or as it is there.
    pub fn expect(&self, expected: Value) -> Result {
        let same = |found: &Value, expected: &Value| {
            found.is_null()
                || found == expected
                || found.as_f64().is_some_and(|found| Some(found) == expected.as_f64())
        };
        let mut pairs = expected.as_object().into_iter().flatten();
        pairs
            .find(|(key, expected)| !same(&self.value[key], expected))
            .map_or(Ok(()), |(key, _)| Err(self.unsupported(key)))
    }

    /// The error for sizes that are each allowed, and do not go together.
    pub fn impossible(&self) -> Error {
        Error::file(&self.path, "has sizes that no such network can have", "fetch this file again")
    }

    pub fn unsupported(&self, key: &str) -> Error {
        Error::file(
            &self.path,
            format!("sets `{key}` to {}, which is not supported", self.value[key]),
            USE_SUPPORTED,
        )
    }
}
