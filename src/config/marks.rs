//! The marks that a setting can carry in its field's `#[serde]` attribute.
//!
//! | Attribute | Meaning |
//! |---|---|
//! | `with = "marks::path"`, `"marks::optional_path"` | It names a file or a folder |
//! | `with = "marks::each_path"` | It is a list of those, which may be written as its one item |
//! | `serialize_with = "marks::not_learned"` | It cannot change what a run learns, so a resumed run need not share it |
//! | `with = "marks::output_path"` | It names a file, and cannot change what a run learns |
//!
//! A mark is a newtype around the value, which JSON and TOML do not show. [`super::walk`] sees it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::files::any_path;

pub const PATH: &str = "path";
pub const PATH_LIST: &str = "list of paths";
pub const NOT_LEARNED: &str = "not learned";

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct AnyPath(#[serde(with = "any_path")] pub PathBuf);

#[derive(Serialize)]
#[serde(transparent)]
struct Marked<'a>(#[serde(with = "path")] &'a Path);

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

pub mod each_path {
    use super::*;

    #[derive(Deserialize)]
    #[serde(untagged, expecting = "it is neither a path nor a list of paths")]
    enum Written {
        List(Vec<AnyPath>),
        One(Option<AnyPath>),
    }

    pub fn serialize<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
        let marked = Vec::from_iter(paths.iter().map(|path| Marked(path)));
        serializer.serialize_newtype_struct(PATH_LIST, &marked)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<PathBuf>, D::Error> {
        let paths = match Written::deserialize(deserializer)? {
            Written::List(paths) => paths,
            Written::One(path) => Vec::from_iter(path),
        };
        Ok(paths.into_iter().map(|AnyPath(path)| path).collect())
    }
}

pub mod output_path {
    use super::*;
    pub use crate::files::any_path::deserialize;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        not_learned(&Marked(path), serializer)
    }
}
