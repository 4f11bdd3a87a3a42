//! The files that hold one network, and how to find it in them.

use std::path::Path;

use super::json::JsonConfig;
use super::stored::{StoredTensor, View};
use super::{Library, TensorFile, USE_SUPPORTED};
use crate::autograd::{Form, Part};
use crate::error::{Error, Result};

/// What PEFT puts between a layer's name and its weight's, while the layer has an adapter.
const WRAPPED: &str = ".base_layer.";

/// A key that a weight may have, and which part of that tensor the weight is.
pub type Spelling = (String, View);

/// How files keep one of a checkpoint's networks.
#[derive(Clone, Copy)]
pub struct Component {
    pub part: Part,
    /// What messages call it.
    pub title: &'static str,
    /// Its place in a diffusers folder, which is also its name in diffusers' LoRAs.
    pub subfolder: &'static str,
    pub library: Library,
    /// What its keys may start with in a single file.
    pub prefixes: &'static [&'static str],
    /// A weight that any copy of it has, by its name in diffusers or its key.
    pub marker_key: &'static str,
    /// The other keys of a weight of this name and so many rows, as far as they do not depend on
    /// the network's sizes.
    pub other_keys: fn(&str, usize) -> Vec<Spelling>,
    /// Whether single files usually have the first of those keys.
    pub is_renamed_in_files: bool,
    /// What the names of its modules may start with in a LoRA, with underscores for dots.
    pub lora_prefixes: &'static [&'static str],
    /// The flag that gives it beside a model, if one can.
    pub flag: Option<&'static str>,
    /// What to do if a model lacks it.
    pub if_missing: &'static str,
}

pub struct NetworkFiles {
    pub component: &'static Component,
    /// Never empty.
    pub files: Vec<TensorFile>,
    /// What the network's keys start with.
    pub prefix: &'static str,
    /// Its sizes, if it is in a diffusers folder.
    pub config: Option<JsonConfig>,
}

impl NetworkFiles {
    /// The network in `file`, by itself or among others, if it is there.
    pub fn within(component: &'static Component, file: &TensorFile) -> Option<Self> {
        let under = |prefix: &&'static str| Self {
            component,
            files: vec![file.clone()],
            prefix,
            config: None,
        };
        component
            .prefixes
            .iter()
            .map(under)
            .find(|network| network.shape(component.marker_key).is_some())
    }

    pub fn part(&self) -> Part {
        self.component.part
    }

    pub fn path(&self) -> &Path {
        &self.files[0].path
    }

    /// The shape of the tensor with this key, below the prefix.
    pub fn plain_shape(&self, key: &str) -> Option<&[usize]> {
        let (file, key) = self.holder(key)?;
        file.shape(&key)
    }

    /// The file that has `key` below the prefix, and the whole key as that file writes it.
    pub fn holder(&self, key: &str) -> Option<(&TensorFile, String)> {
        let key = format!("{}{key}", self.prefix);
        // Since February 2026, ComfyUI saves the scale of an RMS norm under PyTorch's name.
        let renamed = key.strip_suffix("_norm.scale").map(|stem| format!("{stem}_norm.weight"));
        let wrapped = key.rsplit_once('.').map(|(layer, leaf)| format!("{layer}{WRAPPED}{leaf}"));
        [Some(key), renamed, wrapped].into_iter().flatten().find_map(|key| {
            let file = self.files.iter().find(|file| file.shape(&key).is_some())?;
            Some((file, key))
        })
    }

    /// Whether any key, below the prefix, has this `start`.
    pub fn has_keys_under(&self, start: &str) -> bool {
        let start = format!("{}{start}", self.prefix);
        self.files.iter().flat_map(TensorFile::keys).any(|key| key.starts_with(&start))
    }

    /// The shapes of the tensors whose keys, below the prefix, have this ending.
    pub fn shapes_ending(&self, ending: &str) -> impl Iterator<Item = &[usize]> {
        self.files.iter().flat_map(move |file| {
            let is_wanted = move |key: &&str| {
                key.starts_with(self.prefix) && key.replace(WRAPPED, ".").ends_with(ending)
            };
            file.keys().filter(is_wanted).filter_map(|key| file.shape(key))
        })
    }

    /// The shape of the weight that diffusers calls `name`, which must not be part of a fused one.
    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let others = (self.component.other_keys)(name, 0);
        [(name.into(), View::Whole)].into_iter().chain(others).find_map(|(key, view)| {
            let shape = self.plain_shape(&key)?.iter().copied();
            Some(if view == View::Transposed { shape.rev().collect() } else { shape.collect() })
        })
    }

    /// One side of [`Self::shape`].
    pub fn side(&self, name: &str, axis: usize) -> Option<usize> {
        self.shape(name)?.get(axis).copied()
    }

    /// How many weights there are of `name(0)`, `name(1)` and so on.
    pub fn count(&self, name: impl Fn(usize) -> String) -> usize {
        (0..).take_while(|index| self.shape(&name(*index)).is_some()).count()
    }

    /// The error for files from which the network's sizes cannot be told.
    pub fn incomplete(&self) -> Error {
        let cause = format!("lacks layers that its {} must have", self.component.title);
        Error::file(self.path(), cause, "check that it is the right file, and whole")
    }

    /// The file and the key that hold a weight, or would, and which part of that tensor it is.
    /// Of its `spellings`, the first is diffusers' and the second the original.
    pub fn locate(&self, spellings: Vec<Spelling>) -> (&TensorFile, String, View) {
        let found = spellings.iter().find_map(|(key, view)| {
            let (file, key) = self.holder(key)?;
            Some((file, key, *view))
        });
        found.unwrap_or_else(|| {
            let is_single_file = self.config.is_none() && !self.prefix.ends_with("transformer.");
            let (key, view) =
                &spellings[usize::from(is_single_file && self.component.is_renamed_in_files)];
            (&self.files[0], format!("{}{key}", self.prefix), *view)
        })
    }

    /// A weight, checked against its form, and its key.
    pub fn find(&self, spellings: Vec<Spelling>, form: Form) -> Result<(StoredTensor, String)> {
        let (file, key, view) = self.locate(spellings);
        let whole = file.get(&key)?;
        let expected = form.file_shape();
        let fits = |stored: &StoredTensor| match form {
            Form::Table { .. } => stored.count() == form.count(),
            // A norm over a picture's channels may have an axis of 1 for each of the others.
            Form::Vector(len) => stored.shape.first() == Some(&len) && stored.count() == len,
            // llama.cpp's quantizer writes a matrix of one row as a vector.
            _ if stored.shape.len() == 1 => expected == [1, stored.count()],
            _ => is_same_shape(&stored.shape, &expected),
        };
        let stored = whole
            .clone()
            .last_frame()
            .and_then(|frame| frame.viewed(view))
            .filter(fits)
            .ok_or_else(|| {
            let mut needed = expected.clone();
            if let View::Rows { total, .. } = view {
                needed[0] = total;
            }
            let cause = format!(
                "holds `{key}` with the shape {:?}, where {needed:?} is needed",
                whole.shape
            );
            Error::file(&file.path, cause, USE_SUPPORTED)
        })?;
        Ok((stored, key))
    }
}

/// Files hold a matrix as it is or as a 1 × 1 kernel, and either will do.
pub fn is_same_shape(a: &[usize], b: &[usize]) -> bool {
    let [a, b] = [a, b].map(|shape| if let [_, _, 1, 1] = shape { &shape[..2] } else { shape });
    a == b
}

/// `name` with each pair's first text replaced by its second, in turn.
pub fn respell(name: &str, pairs: &[(&str, &str)]) -> String {
    pairs.iter().fold(name.into(), |name, (from, to)| name.replace(from, to))
}
