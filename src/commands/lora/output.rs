//! The LoRA that a command writes: its name, its precision and its metadata.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use lorakiln_shaders::DType;

use super::{Listener, Made, Row};
use crate::adapters::{Kept, Module};
use crate::checkpoint::lora::alphas::{self, PEFT_CONFIG};
use crate::checkpoint::lora::private::{Metadata, TITLE};
use crate::checkpoint::lora::{Draft, LoraFile, hashes};
use crate::config::{AdapterOptions, SavePrecision};
use crate::containers::{LazyTensor, Safetensors, TensorFile};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families::Architecture;
use crate::job::clock;
use crate::run::metadata::{date, kohya_network};
use crate::{cancel, files};

pub struct Output {
    pub path: PathBuf,
    /// `None` is that of the inputs.
    pub precision: Option<SavePrecision>,
}

/// A LoRA whose modules are being made.
pub(super) struct NewLora<'a> {
    output: &'a Output,
    listener: Listener<'a>,
    draft: Draft,
    modules: Vec<Module>,
    /// By a layer's name, what is left of a change that was cut down.
    kept: Vec<(String, Kept)>,
}

impl Output {
    /// Fails now if it could not be written, or if it is one of `inputs` or part of one.
    pub(super) fn check(&self, inputs: &[&Path]) -> Result {
        files::check_writable(&self.path, inputs)?;
        files::check_not_within(&self.path, inputs)?;
        if !["safetensors", "sft"].contains(&files::extension(&self.path).as_str()) {
            let cause = "is not the name of a safetensors file";
            return Err(Error::file(&self.path, cause, "end it in .safetensors"));
        }
        Ok(())
    }

    pub(super) fn dtype(&self, of_inputs: DType) -> DType {
        self.precision.map_or(of_inputs, SavePrecision::dtype)
    }

    /// Renames whatever has its name.
    pub(super) fn make_way(&self, listener: Listener) -> Result {
        if self.path.exists() {
            let kept = files::set_aside(&self.path)?;
            let [path, kept] = [&self.path, &kept].map(|path| path.display());
            listener.notice(format!("the earlier `{path}` is now `{kept}`"));
        }
        Ok(())
    }

    pub(super) fn write(&self, file: &Safetensors, listener: Listener) -> Result {
        cancel::check()?;
        self.check_room(file.len())?;
        files::write_with(&self.path, |to| {
            file.write(to)?;
            self.make_way(listener).map_err(std::io::Error::other)
        })?;
        self.announce(file.len(), listener);
        Ok(())
    }

    pub(super) fn check_room(&self, bytes: usize) -> Result {
        let folder = files::folder(&self.path);
        files::check_disk_space(folder, bytes as u64, "the result", "choose another --out")
    }

    pub(super) fn announce(&self, bytes: usize, listener: Listener) {
        (listener.report)(Event::Saved { path: self.path.clone() });
        (listener.show)(Row::Done { path: self.path.clone(), bytes });
    }

    /// What a LoRA says of itself if it is no other's copy.
    pub(super) fn fresh_metadata(&self) -> Metadata {
        let title = self.path.file_stem().unwrap_or_default().to_string_lossy().into();
        let entries = [
            ("lorakiln_lora_version", "1".into()),
            ("lorakiln_version", env!("CARGO_PKG_VERSION").into()),
            ("modelspec.sai_model_spec", "1.0.1".into()),
            ("modelspec.date", date(clock::seconds())),
            (TITLE, title),
        ];
        entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }
}

impl<'a> NewLora<'a> {
    pub fn new(output: &'a Output, listener: Listener<'a>) -> Result<Self> {
        let draft = Draft::new(&output.path)?;
        Ok(Self { output, listener, draft, modules: Vec::new(), kept: Vec::new() })
    }

    /// Adds a module as its `tensors`, and says what is left of the change of the layer `name`.
    pub fn add(&mut self, name: &str, made: &Made, tensors: Vec<LazyTensor>) -> Result {
        tensors.into_iter().try_for_each(|tensor| self.draft.add(tensor))?;
        if let Some(kept) = made.kept {
            let rank = made.module.spec.rank;
            (self.listener.show)(Row::Layer { name: name.into(), rank, kept: kept.share() });
            self.kept.push((name.into(), kept));
        }
        self.modules.push(made.module.clone());
        Ok(())
    }

    /// Adds those tensors of `lora` that are no part of its modules.
    pub fn copy_others(&mut self, lora: &LoraFile) -> Result {
        if let [first, ..] = &lora.others[..] {
            self.listener.notice(format!(
                "what is no part of any module, such as `{first}`, is copied as it is"
            ));
        }
        let mut copies = lora.others.iter().filter_map(|key| lora.file.copy(key));
        copies.try_for_each(|tensor| self.draft.add(tensor))
    }

    pub fn is_empty(&self) -> bool {
        self.modules.is_empty()
    }

    /// Writes it with `metadata`, in which what was said of its modules is made true again.
    pub fn write_described(
        mut self,
        mut metadata: Metadata,
        architecture: &Architecture,
    ) -> Result {
        metadata.retain(|key, _| key != PEFT_CONFIG && !key.starts_with("ss_network_"));
        let usual = architecture.networks.lora_metadata(architecture.schedule.objective);
        let usual = usual.into_iter().filter(|(key, _)| key.starts_with("ss_network_"));
        // Where the ranks differ, the highest stands for them.
        self.modules.sort_by_key(|module| Reverse(module.spec.rank));
        let network = usual.chain(kohya_network(&self.modules, &AdapterOptions::default()));
        metadata.extend(network.map(|(key, value)| (key.into(), value)));
        self.write(metadata)
    }

    pub fn write(self, metadata: Metadata) -> Result {
        let shares = self.kept.iter().map(|(name, kept)| (kept.share(), name));
        if let Some((least, name)) = shares.min_by(|a, b| a.0.total_cmp(&b.0)) {
            let all = Kept {
                left: self.kept.iter().map(|(_, kept)| kept.left).sum(),
                whole: self.kept.iter().map(|(_, kept)| kept.whole).sum(),
            };
            let layers = self.kept.len();
            (self.listener.show)(Row::Kept {
                layers,
                kept: all.share(),
                least,
                least_in: name.clone(),
            });
        }
        self.output.write(&self.draft.finish(metadata)?, self.listener)
    }
}

/// A file's metadata for a copy of it, without its hashes, and with any config that PEFT keeps beside it.
pub(super) fn inherited(file: &TensorFile) -> Result<Metadata> {
    let mut metadata = file.all_metadata();
    metadata.retain(|key, _| !hashes::is_hash(key));
    if let Some(mut config) = alphas::config_beside(file)? {
        // This is a path on the trainer's machine.
        config.as_object_mut().map(|config| config.remove("base_model_name_or_path"));
        metadata.entry(PEFT_CONFIG.into()).or_insert(config.to_string());
    }
    Ok(metadata)
}
