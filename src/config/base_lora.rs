//! LoRAs that are added to the frozen model while a run trains, such as training adapters.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::{check_range, marks, spelling};
use crate::error::{Error, Result};

const MAX_COUNT: usize = 16;
const MAX_STRENGTH: f32 = 100.0;

/// A LoRA that is part of the frozen model while a run trains, and no part of its result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BaseLora {
    /// A file, a folder that PEFT saved, or on Hugging Face `OWNER/NAME/FILE` or `OWNER/NAME`.
    #[serde(with = "marks::path")]
    #[schemars(with = "PathBuf")]
    pub file: PathBuf,
    /// What its change to each weight is multiplied by.
    #[serde(default = "whole")]
    pub strength: f32,
}

fn whole() -> f32 {
    1.0
}

impl BaseLora {
    /// The LoRA in `file`, at this strength.
    pub fn new(file: impl Into<PathBuf>, strength: f32) -> Self {
        Self { file: file.into(), strength }
    }

    /// Reads `FILE[:STRENGTH]`. A colon that no number follows, as after a drive's letter, is part
    /// of the file's name, and so is any colon of a file that exists.
    pub(crate) fn parse(given: PathBuf) -> Result<Self> {
        let parts =
            given.to_str().filter(|_| !given.exists()).and_then(|text| text.rsplit_once(':'));
        let Some((file, strength)) = parts else { return Ok(Self::new(given, whole())) };
        match f32::from_str(strength.trim()) {
            Ok(strength) => Ok(Self::new(file, strength)),
            Err(_) if Path::new(file).is_file() || file.ends_with(".safetensors") => {
                Err(Error::input(
                    format!("the strength of `{file}` cannot be `{strength}`"),
                    "give a number such as 0.8 after the colon",
                ))
            }
            Err(_) => Ok(Self::new(given, whole())),
        }
    }

    pub(crate) fn check_all(all: &[Self]) -> Result {
        check_range("the number of LoRAs to add", all.len(), 0..=MAX_COUNT)?;
        for Self { file, strength } in all {
            if file.as_os_str().is_empty() {
                return Err(Error::input("a LoRA to add names no file", "give FILE[:STRENGTH]"));
            }
            check_range(
                &format!("the strength of `{}`", file.display()),
                *strength,
                -MAX_STRENGTH..=MAX_STRENGTH,
            )?;
        }
        Ok(())
    }
}

/// Reads one entry or a list of them. Each is a table, or text as the flag takes it.
pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<BaseLora>, D::Error> {
    let entries = match Value::deserialize(deserializer)? {
        Value::Null => Vec::new(),
        Value::Array(entries) => entries,
        entry => vec![entry],
    };
    let read = |entry: Value| match entry {
        Value::String(text) => BaseLora::parse(spelling::path(&text)).map_err(D::Error::custom),
        table => {
            let lora = BaseLora::deserialize(table).map_err(D::Error::custom)?;
            let file = lora.file.to_str().map_or(lora.file.clone(), spelling::path);
            Ok(BaseLora { file, ..lora })
        }
    };
    entries.into_iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{TrainConfig, native, walk};

    #[test]
    fn a_strength_follows_the_last_colon() {
        for (given, file, strength) in [
            ("a.safetensors", "a.safetensors", 1.0),
            ("a.safetensors:-0.5", "a.safetensors", -0.5),
            (r"C:\x.safetensors", r"C:\x.safetensors", 1.0),
            (r"C:\x.safetensors:0.8", r"C:\x.safetensors", 0.8),
            ("owner/name:2", "owner/name", 2.0),
        ] {
            assert_eq!(BaseLora::parse(given.into()).unwrap(), BaseLora::new(file, strength));
        }
        assert!(BaseLora::parse("a.safetensors:0,8".into()).is_err());
        for given in ["a:nan", "a:1e9", ":1"] {
            assert!(BaseLora::check_all(&[BaseLora::parse(given.into()).unwrap()]).is_err());
        }
    }

    #[test]
    fn a_config_lists_them_as_texts_or_as_tables() {
        let mut config = TrainConfig::new("model", "data", "out");
        config.set("base_loras=['a:0.5', { file = 'b' }]").unwrap();
        assert_eq!(config.base_loras, [BaseLora::new("a", 0.5), BaseLora::new("b", 1.0)]);
        assert!(walk::paths(&config).contains(&"b".into()));
        assert_eq!(native::parse(&native::print(&config)).unwrap().base_loras, config.base_loras);

        config.set("base_loras=c.safetensors").unwrap();
        assert_eq!(config.base_loras, [BaseLora::new("c.safetensors", 1.0)]);
        config.set("base_loras=").unwrap();
        assert!(config.base_loras.is_empty());
        assert!(config.set("base_loras=[{ file = 'a', strenght = 2 }]").is_err());
    }
}
