//! The marks that a setting can carry in its field's `#[serde]` attribute.
//!
//! | Attribute | Meaning |
//! |---|---|
//! | `with = "marks::path"`, `"marks::optional_path"` | It names a file or a folder |
//! | `serialize_with = "marks::not_learned"` | It cannot change what a run learns, so a resumed run need not share it |
//! | `with = "marks::output_path"` | Both |
//!
//! A mark is a newtype around the value, which JSON and TOML do not show. [`super::walk`] sees it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::files::any_path;

pub const PATH: &str = "path";
pub const NOT_LEARNED: &str = "not learned";

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct AnyPath(#[serde(with = "any_path")] pub PathBuf);

pub fn not_learned<S: Serializer>(
    value: &impl Serialize,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_newtype_struct(NOT_LEARNED, value)
}

pub mod path {
    use super::*;
    pub use crate::files::any_path::deserialize;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(PATH, &AnyPath(path.into()))
    }
}

pub mod optional_path {
    use super::*;

    pub fn serialize<S: Serializer>(
        path: &Option<PathBuf>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(PATH, &path.clone().map(AnyPath))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<PathBuf>, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(|AnyPath(path)| path))
    }
}

pub mod output_path {
    use super::*;
    pub use crate::files::any_path::deserialize;

    #[derive(Serialize)]
    #[serde(transparent)]
    struct Marked<'a>(#[serde(with = "path")] &'a Path);

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        not_learned(&Marked(path), serializer)
    }
}
