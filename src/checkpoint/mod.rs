//! A checkpoint in any layout, seen under diffusers' names.

#[cfg(test)]
mod damage_tests;
mod depth_model;
#[cfg(test)]
mod family_tests;
pub mod gather;
pub mod hub;
#[cfg(test)]
mod layout_tests;
pub mod lora;
pub mod save;
mod source;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

pub use self::depth_model::DepthDefaults;
use self::gather::Gathered;
use self::lora::BaseLoras;
pub use self::source::Mapped;
pub use self::tokenizer::Tokenizer;
use crate::autograd::{Part, Weight};
use crate::config::ModelOptions;
use crate::containers::{NetworkFiles, StoredTensor, TensorFile, USE_SUPPORTED};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families::{self, Architecture, Models, detect, options};
use crate::random;

/// The first words of keys that may lie beside a denoiser without a prefix, and are no part of it.
const NOT_LAYERS: [&str; 4] = ["model_ema", "model_sampling", "v_pred", "ztsnr"];

/// Mapped weights, each checked against the shape that its model needs.
pub struct Checkpoint {
    /// The file or folder, also for a model that was named by its Hugging Face id.
    pub path: PathBuf,
    pub architecture: Architecture,
    pub models: Models,
    pub options: ModelOptions,
    /// `None` for a model with made-up weights.
    pub tensors: Option<HashMap<Weight, StoredTensor>>,
    pub networks: Vec<NetworkFiles>,
    pub base: BaseLoras,
}

impl Checkpoint {
    /// Opens a single file, a diffusers folder or a Hugging Face id. Only headers are read.
    pub fn open(name: &Path, options: &ModelOptions, report: &dyn Fn(Event)) -> Result<Self> {
        Self::read(name, options, hub::Hub::from_environment, true, report)
            .map_err(families::with_supported_names)
    }

    /// The same, but a Hugging Face id must be in the cache, as nothing is downloaded.
    pub fn open_offline(
        name: &Path,
        options: &ModelOptions,
        report: &dyn Fn(Event),
    ) -> Result<Self> {
        Self::read(name, options, hub::Hub::offline, true, report)
            .map_err(families::with_supported_names)
    }

    /// For work on its weights alone. It may lack the networks that are usually given beside it.
    pub fn open_weights(
        name: &Path,
        options: &ModelOptions,
        report: &dyn Fn(Event),
    ) -> Result<Self> {
        Self::read(name, options, hub::Hub::from_environment, false, report)
            .map_err(families::with_supported_names)
    }

    fn read(
        name: &Path,
        options: &ModelOptions,
        client: fn() -> hub::Hub,
        needs_all: bool,
        report: &dyn Fn(Event),
    ) -> Result<Self> {
        let file = |name: &Path| match hub::file_id(name) {
            Some((id, file)) => client().fetch_file(id, file, report),
            None => Ok(name.to_owned()),
        };
        let mut given = Vec::new();
        for (flag, name) in options.networks() {
            let component = families::components()
                .find(|component| component.flag == Some(flag))
                .expect("some family takes each flag");
            let fetch = |id| client().fetch_network(id, component, report);
            given.push((flag, hub::id(name).map_or_else(|| file(name), fetch)?));
        }
        let path = match hub::id(name) {
            Some(id) => client().fetch_model(id, &given, report)?,
            None if name.exists() || hub::file_id(name).is_some() => file(name)?,
            None => {
                let remedy = "give a checkpoint, a diffusers folder or a Hugging Face id";
                return Err(Error::file(name, "does not exist", remedy));
            }
        };
        let Gathered { mut architecture, networks } = gather::read(&path, &given, needs_all)?;
        options::apply(options, &mut architecture, report)?;
        let models = Models::new(&architecture);
        let mut checkpoint = Self {
            path,
            architecture,
            models,
            options: options.clone(),
            tensors: None,
            networks,
            base: BaseLoras::default(),
        };
        checkpoint.tensors = Some(checkpoint.find_weights()?);
        let mut seen = HashSet::new();
        let files = checkpoint.networks.iter().flat_map(|network| &network.files);
        let files = files.filter(|file| seen.insert(&file.path));
        files.filter_map(detect::unused_adapter).for_each(report);
        Ok(checkpoint)
    }

    /// A model in f16 whose weights are made up, for when only time and memory matter.
    pub fn made_up(architecture: Architecture) -> Self {
        let models = Models::new(&architecture);
        let options = ModelOptions::default();
        Self {
            path: PathBuf::new(),
            models,
            architecture,
            options,
            tensors: None,
            networks: Vec::new(),
            base: BaseLoras::default(),
        }
    }

    /// Makes room for a prompt of so many tokens, if the model can.
    pub fn fit_prompt(&mut self, tokens: usize) {
        self.architecture.networks.fit_prompt(tokens);
        self.models = Models::new(&self.architecture);
    }

    /// The most bytes of the file that are in memory at once.
    pub fn largest_read(&self) -> u64 {
        let staged = self.models.all().into_iter().flat_map(|model| model.weights());
        let largest = staged.filter_map(|weight| Some(self.stored(weight)?.span())).max();
        (largest.unwrap_or(0) + self.base.reading_bytes()) as u64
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

    pub fn has(&self, part: Part) -> bool {
        self.networks.iter().any(|network| network.part() == part)
    }

    pub fn network(&self, part: Part) -> &NetworkFiles {
        self.networks
            .iter()
            .find(|network| network.part() == part)
            .expect("every network has its files")
    }

    fn find_weights(&self) -> Result<HashMap<Weight, StoredTensor>> {
        let mut found = HashMap::new();
        let mut used = HashSet::new();
        for weight in self.models.weights().filter(|weight| self.has(weight.part)) {
            let (stored, key) =
                self.network(weight.part).find(self.architecture.spellings(weight), weight.form)?;
            used.insert(key);
            found.insert(weight.clone(), stored);
        }

        // A weight left over is a layer that the denoiser would silently run without.
        let denoiser = self.network(Part::Denoiser);
        let others = families::components().filter(|component| component.part != Part::Denoiser);
        let roots: HashSet<_> = others
            .flat_map(|component| component.prefixes)
            .filter_map(|prefix| Some(prefix.split_once('.')?.0))
            .filter(|root| !detect::DENOISER_PREFIXES.contains(&&*format!("{root}.")))
            .chain(NOT_LAYERS)
            .collect();
        let unused = self.architecture.family().unused_keys;
        for file in &denoiser.files {
            let of_an_adapter: HashSet<_> = detect::adapter_keys(file).collect();
            let is_left_over = |key: &&str| {
                let is_of_another = key.split('.').next().is_some_and(|root| roots.contains(root));
                let inner = key.strip_prefix(denoiser.prefix).unwrap_or(key);
                let is_known = used.contains(*key)
                    || unused.iter().any(|start| inner.starts_with(start))
                    || of_an_adapter.contains(key)
                    || TensorFile::is_annotation(key);
                key.starts_with(denoiser.prefix) && !is_of_another && !is_known
            };
            if let Some(key) = file.keys().find(is_left_over) {
                let cause = format!(
                    "has the weight `{key}`, which no {} denoiser has",
                    self.architecture.preset.name
                );
                return Err(Error::file(&file.path, cause, USE_SUPPORTED));
            }
        }
        Ok(found)
    }

    pub fn stored(&self, weight: &Weight) -> Option<&StoredTensor> {
        self.tensors.as_ref()?.get(weight)
    }
}
