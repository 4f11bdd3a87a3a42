//! A checkpoint in any layout, seen under diffusers' names.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::file::{Stored, TensorFile};
use super::holder::Holder;
use super::layout::{self, Layout};
use super::{USE_KNOWN, hub, options};
use crate::config::ModelOptions;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::layers::{Part, Weight};
use crate::models::{Architecture, Models};
use crate::random;

/// Mapped weights, each checked against the shape that its model needs.
pub struct Checkpoint {
    /// The file or folder, also for a model that was named by its Hugging Face id.
    pub path: PathBuf,
    pub architecture: Architecture,
    pub models: Models,
    pub options: ModelOptions,
    /// `None` for a model with made-up weights.
    pub(super) tensors: Option<HashMap<Weight, Stored>>,
    pub(super) holders: Vec<Holder>,
}

impl Checkpoint {
    /// Opens a single file, a diffusers folder or a Hugging Face id. Only headers are read.
    pub fn open(name: &Path, options: &ModelOptions, report: &dyn Fn(Event)) -> Result<Self> {
        let named =
            [(Part::Vae, &options.vae), (Part::Clip(0), &options.clip_l), (Part::T5, &options.t5)];
        let mut given = Vec::new();
        for (part, name) in
            named.into_iter().filter_map(|(part, name)| Some((part, name.as_ref()?)))
        {
            let fetch = |id| hub::Hub::from_environment().fetch_network(id, part, report);
            given.push((part, hub::id(name).map_or_else(|| Ok(name.clone()), fetch)?));
        }
        let path = match hub::id(name) {
            Some(id) => hub::Hub::from_environment().fetch_model(id, &given, report)?,
            None if name.exists() => name.to_owned(),
            None => {
                let remedy = "give a checkpoint, a diffusers folder or a Hugging Face id";
                return Err(Error::file(name, "does not exist", remedy));
            }
        };
        let mut layout = layout::read(&path, &given)?;
        options::apply(options, &mut layout.architecture, report)?;
        let models = Models::new(&layout.architecture);
        let tensors = Some(find_weights(&layout, &models)?);
        Ok(Self {
            path,
            architecture: layout.architecture,
            models,
            options: options.clone(),
            tensors,
            holders: layout.holders,
        })
    }

    /// A model in f16 whose weights are made up, for when only time and memory matter.
    pub fn made_up(architecture: Architecture) -> Self {
        let (models, options) = (Models::new(&architecture), ModelOptions::default());
        Self {
            path: PathBuf::new(),
            models,
            architecture,
            options,
            tensors: None,
            holders: Vec::new(),
        }
    }

    /// Has CLIP read so many runs of 75 tokens.
    pub fn set_runs(&mut self, runs: usize) {
        self.architecture.text.runs = runs;
        self.models = Models::new(&self.architecture);
    }

    /// The most bytes of the file that are in memory at once.
    pub fn largest_read(&self) -> u64 {
        let staged = self.models.all().into_iter().flat_map(|model| model.weights());
        staged.filter_map(|weight| Some(self.stored(weight)?.span())).max().unwrap_or(0) as u64
    }

    /// Some rows of a table, one after another.
    pub fn look_up(&self, table: &Weight, rows: impl IntoIterator<Item = usize>) -> Vec<f32> {
        let made_up = |row| {
            random::uniform(
                &mut random::generator(0, &table.name, &[row]),
                table.form.inputs(),
                1.0,
            )
        };
        match self.stored(table) {
            Some(stored) => stored.rows(rows),
            None => rows.into_iter().flat_map(made_up).collect(),
        }
    }

    /// A hash of the first bytes of each weight, as many as `sample` says.
    pub fn digest<'a>(
        &self,
        weights: impl IntoIterator<Item = &'a Weight>,
        sample: impl Fn(&Weight) -> usize,
    ) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for (weight, stored) in
            weights.into_iter().filter_map(|weight| Some((weight, self.stored(weight)?)))
        {
            let bytes = stored.bytes();
            for piece in bytes[..bytes.len().min(sample(weight))].chunks(1 << 24) {
                hasher.update(piece);
                stored.release();
            }
            if stored.scale != 1.0 {
                hasher.update(&stored.scale.to_le_bytes());
            }
        }
        hasher.finalize()
    }

    pub(super) fn holder(&self, part: Part) -> &Holder {
        self.holders.iter().find(|holder| holder.part == part).expect("every network has its files")
    }

    pub(super) fn stored(&self, weight: &Weight) -> Option<&Stored> {
        self.tensors.as_ref().map(|tensors| &tensors[weight])
    }
}

fn find_weights(
    Layout { architecture, holders }: &Layout,
    models: &Models,
) -> Result<HashMap<Weight, Stored>> {
    let holder = |part| {
        holders.iter().find(|holder| holder.part == part).expect("every network has its files")
    };
    let (mut found, mut used) = (HashMap::new(), HashSet::new());
    for weight in models.weights() {
        let (stored, key) = holder(weight.part).find(architecture, weight)?;
        used.insert(key);
        found.insert(weight.clone(), stored);
    }
    // A weight left over is a layer that the denoiser would silently run without.
    let denoiser = holder(Part::Denoiser);
    let is_left_over = |key: &&str| {
        let of_another = ["text_encoders.", "vae."].iter().any(|prefix| key.starts_with(prefix));
        key.starts_with(denoiser.prefix)
            && !(used.contains(*key) || of_another || TensorFile::is_annotation(key))
    };
    for file in &denoiser.files {
        if let Some(key) = file.keys().find(is_left_over) {
            let cause = format!(
                "has the weight `{key}`, which no {} denoiser has",
                architecture.family.name()
            );
            return Err(Error::file(&file.path, cause, USE_KNOWN));
        }
    }
    Ok(found)
}
