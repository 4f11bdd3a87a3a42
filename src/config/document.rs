//! A TOML, JSON or YAML file as one tree of values.

use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::files;

/// Thousands of times a real config.
const MOST_BYTES: u64 = 8 << 20;

pub fn read(path: &Path) -> Result<Value> {
    parse(path, &files::read_text(path, MOST_BYTES)?)
}

/// The extension of `path` says which it is, or else the text's start.
pub fn parse(path: &Path, text: &str) -> Result<Value> {
    let kind = match files::extension(path).as_str() {
        "json" => "JSON",
        "yaml" | "yml" => "YAML",
        "toml" => "TOML",
        _ if text.trim_start().starts_with('{') => "JSON",
        _ if text.lines().any(|line| line.starts_with("job:")) => "YAML",
        _ => "TOML",
    };
    // TOML's own message would quote the line, which may hold a password.
    let read = |text: &str| match kind {
        "JSON" => serde_json::from_str(text).map_err(|error| error.to_string()),
        "YAML" => serde_norway::from_str(text).map_err(|error| error.to_string()),
        _ => toml::from_str(text).map_err(|error: toml::de::Error| {
            let before =
                error.span().and_then(|span| text.as_bytes().get(..span.start)).unwrap_or_default();
            format!(
                "{} at line {}",
                error.message(),
                1 + before.iter().filter(|byte| **byte == b'\n').count()
            )
        }),
    };
    read(text).or_else(|cause| read(&with_plain_backslashes(text)).map_err(|_| cause)).map_err(
        |cause| {
            Error::file(
                path,
                format!("is not valid {kind}: {cause}"),
                "mend it there, or save it again from its own tool",
            )
        },
    )
}

/// Doubles the backslashes of Windows paths that were typed into double quotes.
fn with_plain_backslashes(text: &str) -> String {
    let parts = text.split(r"\\").map(|part| part.replace('\\', r"\\").replace(r#"\\""#, r#"\""#));
    parts.collect::<Vec<_>>().join(r"\\")
}
