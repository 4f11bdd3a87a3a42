//! Fills in the job's name and the environment's variables, as ai-toolkit does.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;

use serde_json::Value;

use crate::config::{extent, given};
use crate::error::{Error, Result};

/// What `[name]` and `${VARIABLE}` stand for.
pub struct Placeholders<'a> {
    name: &'a str,
    variables: HashMap<OsString, OsString>,
    /// The bytes that have been filled in.
    added: usize,
}

impl<'a> Placeholders<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, variables: env::vars_os().collect(), added: 0 }
    }

    pub fn fill(&mut self, tree: &mut Value) -> Result {
        match tree {
            Value::Array(list) => list.iter_mut().try_for_each(|item| self.fill(item)),
            Value::Object(table) => table.values_mut().try_for_each(|value| self.fill(value)),
            Value::String(text) => self.filled(text).map(|filled| *text = filled),
            _ => Ok(()),
        }
    }

    fn filled(&mut self, text: &str) -> Result<String> {
        let mut parts = text.split("${");
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (variable, rest) = part.split_once('}').unwrap_or((part, ""));
            let value = self.variables.get(&OsString::from(variable)).ok_or_else(|| {
                Error::input(
                    format!("the variable `{variable}` is not set"),
                    "set it, or write its value in the config",
                )
            })?;
            expanded += &(value.to_string_lossy() + rest);
            given::add(value.as_encoded_bytes());
            self.count(value.len())?;
        }
        self.count(expanded.matches("[name]").count().saturating_mul(self.name.len()))?;
        Ok(expanded.replace("[name]", self.name))
    }

    fn count(&mut self, bytes: usize) -> Result {
        self.added = self.added.saturating_add(bytes);
        if self.added > extent::MAX_UNFOLDED_BYTES {
            return Err(too_large(extent::too_much_text()));
        }
        Ok(())
    }
}

pub fn too_large(excess: extent::Excess) -> Error {
    Error::input(
        format!("with its `[name]` and variables filled in, it {excess}"),
        "shorten the name, or use it less often",
    )
}
