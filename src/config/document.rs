//! A TOML, JSON or YAML file as one tree of values.

mod backslashes;

use std::path::Path;

use serde_json::Value;

use self::backslashes::Strings;
use super::extent;
use crate::error::{Error, Result};
use crate::files;

/// Thousands of times the size of a real config.
const MAX_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Json,
    Toml,
    Yaml,
}

/// `remark` is told if the file is not Unicode, as is that of each function below.
pub fn read(path: &Path, remark: impl FnOnce(String)) -> Result<Value> {
    parse(path, &read_text(path, MAX_BYTES, remark)?)
}

/// Also the names of a TOML file's sections in their order, which the tree does not keep.
pub fn read_with_sections(
    path: &Path,
    remark: impl FnOnce(String),
) -> Result<(Value, Vec<String>)> {
    let text = read_text(path, MAX_BYTES, remark)?;
    let name = |line: &str| {
        let (name, _) = line.trim_start().strip_prefix('[')?.split_once(']')?;
        Some(name.trim().trim_matches(['"', '\'']).to_owned())
    };
    Ok((parse(path, &text)?, text.lines().filter_map(name).collect()))
}

pub fn read_text(path: &Path, max_bytes: u64, remark: impl FnOnce(String)) -> Result<String> {
    let (text, encoding) = files::read_text_naming_encoding(path, max_bytes)?;
    if let Some(encoding) = encoding {
        remark(files::guess_notice(&format!("`{}`", path.display()), encoding));
    }
    Ok(text)
}

/// The extension of `path` decides the format. With any other extension, the text does.
pub fn parse(path: &Path, text: &str) -> Result<Value> {
    super::given::add(text);
    let format = match files::extension(path).as_str() {
        "json" => Format::Json,
        "yaml" | "yml" => Format::Yaml,
        "toml" => Format::Toml,
        _ if text.trim_start().starts_with('{') => Format::Json,
        _ if text.lines().any(|line| line.starts_with("job:")) => Format::Yaml,
        _ => Format::Toml,
    };

    let too_large = |excess| Error::file(path, excess, "check that it is the right file");
    // The outer error is a limit that the text passes, and the inner a fault of syntax.
    let read = |text: &str| -> Result<Result<Value, String>> {
        let tree = match format {
            Format::Json => serde_json::from_str(text).map_err(|error| error.to_string()),
            Format::Yaml => {
                extent::check_yaml(text).map_err(too_large)?;
                serde_norway::from_str(text).map_err(|error| error.to_string())
            }
            Format::Toml => toml::from_str(text).map_err(|error| describe_toml_error(text, &error)),
        };
        tree.iter().try_for_each(extent::check).map_err(too_large)?;
        Ok(tree)
    };

    let cause = match read(&backslashes::escape(text, format, Strings::Paths))? {
        Ok(tree) => return Ok(tree),
        Err(cause) => cause,
    };
    read(&backslashes::escape(text, format, Strings::All))?.map_err(|_| {
        let format = format!("{format:?}").to_uppercase();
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
