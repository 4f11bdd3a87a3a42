//! The files that hold one network.

use std::path::Path;

use super::configs::Config;
use super::file::{Stored, TensorFile, View};
use super::{USE_KNOWN, names};
use crate::error::{Error, Result};
use crate::layers::{Form, Part, Weight};
use crate::models::{Architecture, Family};

pub struct Holder {
    pub part: Part,
    /// Never empty.
    pub files: Vec<TensorFile>,
    /// What the network's keys start with.
    pub prefix: &'static str,
    /// Its sizes, if it is in a diffusers folder.
    pub config: Option<Config>,
    /// Any family's names will do for looking up shapes, but for a denoiser's.
    naming: Architecture,
}

impl Holder {
    pub fn new(part: Part, files: Vec<TensorFile>, config: Option<Config>) -> Self {
        Self { part, files, prefix: "", config, naming: Architecture::published(Family::Flux) }
    }

    /// The network in `file`, by itself or among others, if it is there.
    pub fn within(part: Part, file: &TensorFile) -> Option<Self> {
        let (prefixes, sign): (&[_], _) = match part {
            Part::Clip(0) => (
                &[
                    "cond_stage_model.transformer.",
                    "cond_stage_model.model.",
                    "conditioner.embedders.0.transformer.",
                    "conditioner.embedders.0.model.",
                    "text_encoders.clip_l.transformer.",
                    "",
                ],
                "text_model.embeddings.token_embedding.weight",
            ),
            Part::Clip(_) => (
                &["conditioner.embedders.1.model."],
                "text_model.embeddings.token_embedding.weight",
            ),
            Part::T5 => {
                (&["text_encoders.t5xxl.transformer.", ""], "encoder.final_layer_norm.weight")
            }
            Part::Vae => (&["first_stage_model.", "vae.", ""], "encoder.conv_in.weight"),
            Part::Denoiser => (&["model.diffusion_model.", ""], "x_embedder.weight"),
        };
        let mut holders = prefixes
            .iter()
            .map(|prefix| Self { prefix, ..Self::new(part, vec![file.clone()], None) });
        holders.find(|holder| {
            holder.shape(sign).is_some()
                || holder.plain_shape("time_embed.0.weight").is_some() && part == Part::Denoiser
        })
    }

    pub fn path(&self) -> &Path {
        &self.files[0].path
    }

    /// The shape of the tensor with this very key, below the prefix.
    pub fn plain_shape(&self, key: &str) -> Option<&[usize]> {
        self.files.iter().find_map(|file| file.shape(&format!("{}{key}", self.prefix)))
    }

    /// The shape of the weight that diffusers calls `name`, which must not be part of a fused one.
    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let weight = Weight { part: self.part, name: name.into(), form: Form::Vector(0) };
        names::spellings(&self.naming, &weight).into_iter().find_map(|(key, view)| {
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

    /// The file and the key that hold a weight, or would, and which part of that tensor it is.
    pub fn locate(
        &self,
        architecture: &Architecture,
        weight: &Weight,
    ) -> (&TensorFile, String, View) {
        let spellings = names::spellings(architecture, weight);
        let keys: Vec<_> = spellings
            .into_iter()
            .map(|(key, view)| (format!("{}{key}", self.prefix), view))
            .collect();
        let mut places = keys.iter().flat_map(|key| self.files.iter().map(move |file| (file, key)));
        let usual = || {
            let is_original = self.config.is_none() && !self.prefix.ends_with("transformer.");
            (&self.files[0], &keys[usize::from(is_original && weight.part != Part::T5)])
        };
        let (file, (key, view)) =
            places.find(|(file, (key, _))| file.shape(key).is_some()).unwrap_or_else(usual);
        (file, key.clone(), *view)
    }

    /// A weight, checked against its shape, and its key.
    pub fn find(&self, architecture: &Architecture, weight: &Weight) -> Result<(Stored, String)> {
        let (file, key, view) = self.locate(architecture, weight);
        let (whole, expected) = (file.get(&key)?, weight.form.file_shape());
        let fits = |stored: &Stored| {
            let [has, needs] = [&stored.shape, &expected]
                .map(|shape| shape.strip_suffix(&[1, 1]).unwrap_or(shape));
            has == needs
        };
        let stored = whole.clone().viewed(view).filter(fits).ok_or_else(|| {
            let mut needed = expected.clone();
            if let View::Rows { total, .. } = view {
                needed[0] = total;
            }
            let cause = format!(
                "holds `{key}` with the shape {:?}, where {needed:?} is needed",
                whole.shape
            );
            Error::file(&file.path, cause, USE_KNOWN)
        })?;
        Ok((stored, key))
    }
}
