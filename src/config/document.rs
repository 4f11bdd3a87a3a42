//! A TOML, JSON or YAML file as one tree of values.

use std::path::Path;

use serde_json::Value;

use super::extent;
use crate::error::{Error, Result};
use crate::files;

/// Thousands of times the size of a real config.
const MAX_BYTES: u64 = 8 << 20;

pub fn read(path: &Path) -> Result<Value> {
    parse(path, &files::read_text(path, MAX_BYTES)?)
}

/// The extension of `path` decides the format. With any other extension, the text does.
pub fn parse(path: &Path, text: &str) -> Result<Value> {
    super::given::add(text);
    let format = match files::extension(path).as_str() {
        "json" => "JSON",
        "yaml" | "yml" => "YAML",
        "toml" => "TOML",
        _ if text.trim_start().starts_with('{') => "JSON",
        _ if text.lines().any(|line| line.starts_with("job:")) => "YAML",
        _ => "TOML",
    };

    let too_large = |excess| Error::file(path, excess, "check that it is the right file");
    // The outer error is a limit that the text passes, and the inner a fault of syntax.
    let read = |text: &str| -> Result<Result<Value, String>> {
        let tree = match format {
            "JSON" => serde_json::from_str(text).map_err(|error| error.to_string()),
            "YAML" => {
                extent::check_yaml(text).map_err(too_large)?;
                serde_norway::from_str(text).map_err(|error| error.to_string())
            }
            _ => toml::from_str(text).map_err(|error| describe_toml_error(text, &error)),
        };
        tree.iter().try_for_each(extent::check).map_err(too_large)?;
        Ok(tree)
    };

    let cause = match read(text)? {
        Ok(tree) => return Ok(tree),
        Err(cause) => cause,
    };
    read(&with_escaped_backslashes(text))?.map_err(|_| {
        Error::file(
            path,
            format!("is not valid {format}: {cause}"),
            "mend it there, or save it again from its own tool",
        )
    })
}

/// TOML's own message would quote the line, which may hold a password. This gives only its number.
fn describe_toml_error(text: &str, error: &toml::de::Error) -> String {
    let before = error.span().and_then(|span| text.as_bytes().get(..span.start));
    let line = 1 + before.unwrap_or_default().iter().filter(|byte| **byte == b'\n').count();
    format!("{} at line {line}", error.message())
}

/// Doubles the backslashes of Windows paths that were typed into double quotes.
fn with_escaped_backslashes(text: &str) -> String {
    let parts = text.split(r"\\").map(|part| part.replace('\\', r"\\").replace(r#"\\""#, r#"\""#));
    parts.collect::<Vec<_>>().join(r"\\")
}
