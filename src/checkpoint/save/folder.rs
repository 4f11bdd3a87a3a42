//! A fine-tuned model as a diffusers folder.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use walkdir::WalkDir;

use super::{Findings, Save};
use crate::autograd::Part;
use crate::checkpoint::Checkpoint;
use crate::containers::{
    INDEX, JsonConfig, MODULAR_INDEX, NetworkFiles, SCHEDULER, folder, variants,
};
use crate::diffusion::Objective;
use crate::error::{Error, Result};
use crate::families::depth;
use crate::files;

/// Fails now if a model could not be written to the folder `out` later, or if that holds anything
/// but an earlier model, which would be moved aside.
pub fn check_folder(out: &Path, inputs: &[&Path]) -> Result {
    let real = out.canonicalize().ok();
    let is_within = |input: &&Path| {
        input
            .canonicalize()
            .ok()
            .zip(real.as_ref())
            .is_some_and(|(input, out)| input.starts_with(out))
    };
    let is_other = fs::read_dir(out).is_ok_and(|mut files| files.next().is_some())
        && folder::index(out).is_none()
        && !out.join("unet").exists();
    let flaws = [
        (inputs.iter().any(is_within), "is also an input, and would be replaced"),
        (is_other || out.file_name().is_none(), "holds files that are not a model"),
    ];
    match flaws.into_iter().find(|(holds, _)| *holds) {
        Some((_, cause)) => Err(Error::file(out, cause, "name a new folder as --out")),
        None if out.is_dir() => files::check_writable(&files::beside(out, ".state"), &[]),
        None => files::check_writable(out, &[]),
    }
}

impl Save<'_> {
    /// Each network gets one file of safetensors, whatever shards, variants or pickles it came in.
    /// The folder is written `to` a draft, which will be renamed to `out`.
    pub(super) fn write_folder(
        &self,
        to: &Path,
        out: &Path,
        findings: &Findings,
    ) -> io::Result<()> {
        let Checkpoint { path, architecture, .. } = self.checkpoint;
        for inner in self.copied().map_err(io::Error::other)? {
            fs::create_dir_all(files::folder(&to.join(&inner)))?;
            let mut copy = fs::File::create_new(to.join(&inner))?;
            io::copy(&mut fs::File::open(path.join(&inner))?, &mut copy)
                .and_then(|_| copy.sync_all())?;
        }
        for network in self.saved_networks() {
            let place = to.join(network.component.subfolder);
            fs::create_dir_all(&place)?;
            let tensors: Vec<_> =
                network.files.iter().flat_map(|file| self.tensors(file, findings)).collect();
            self.write_tensors(
                &place.join(variants::plain_name(network.component.library)),
                tensors,
                Default::default(),
            )?;
            let mut config = network.config.as_ref().map_or_else(Map::new, settings);
            if network.part() == Part::Denoiser && architecture.is_depth() {
                config.insert("in_channels".into(), (2 * architecture.vae.channels).into());
            }
            write_json(&place.join("config.json"), config)?;
        }
        if let Some(scheduler) = self.scheduler() {
            write_json(&to.join(SCHEDULER), scheduler)?;
        }
        if let Some(index) = self.modular_index(out) {
            write_json(&to.join(MODULAR_INDEX), index)?;
        }
        self.index(to).map_or(Ok(()), |index| write_json(&to.join(INDEX), index))
    }

    /// Files that cannot be listed are refused by [`Self::check`].
    pub(super) fn copied_bytes(&self) -> usize {
        let files = self
            .copied()
            .unwrap_or_default()
            .into_iter()
            .filter_map(|inner| fs::metadata(self.checkpoint.path.join(inner)).ok());
        files.map(|file| file.len() as usize).sum()
    }

    fn saved_networks(&self) -> impl Iterator<Item = &NetworkFiles> {
        self.checkpoint.networks.iter().filter(|network| self.checkpoint.owns(network))
    }

    /// The licences, and the files of the pipeline's other parts, by their paths within the model.
    pub(super) fn copied(&self) -> Result<Vec<PathBuf>> {
        let root = &self.checkpoint.path;
        let index = self.read(INDEX).or_else(|| self.read(MODULAR_INDEX)).unwrap_or_default();
        let is_wanted = |name: &str| {
            let is_written =
                self.saved_networks().any(|network| network.component.subfolder == name);
            let is_part = index.get(name).is_some_and(names_a_part)
                || ["scheduler", "tokenizer", "tokenizer_2"].contains(&name);
            is_part && !is_written || name.to_uppercase().starts_with("LICEN")
        };
        let walk = WalkDir::new(root).follow_links(true).into_iter();
        let entries = walk
            .filter_entry(|entry| {
                entry.depth() != 1 || is_wanted(&entry.file_name().to_string_lossy())
            })
            .flatten();
        let mut links = files::LinkVisits::default();
        let mut copied = Vec::new();
        for entry in entries {
            links.count(&entry)?;
            if entry.file_type().is_file() {
                copied.extend(entry.path().strip_prefix(root).map(PathBuf::from));
            }
        }
        Ok(copied)
    }

    /// The scheduler's settings, if the model no longer has the objective that they tell.
    fn scheduler(&self) -> Option<Map<String, Value>> {
        let Checkpoint { path, architecture, .. } = self.checkpoint;
        let mut config = self.read(SCHEDULER).filter(|_| !architecture.family().is_flow)?;
        let schedule = &architecture.schedule;
        let kind =
            if schedule.objective == Objective::Velocity { "v_prediction" } else { "epsilon" };
        let is_new_to_depth = architecture.is_depth() && !depth::is_folder_of_one(path);
        let is_same = config.get("prediction_type").and_then(Value::as_str).unwrap_or("epsilon")
            == kind
            && config.get("rescale_betas_zero_snr").is_some_and(|value| value == true)
                == schedule.zero_snr;
        merge(
            &mut config,
            json!({ "prediction_type": kind, "rescale_betas_zero_snr": schedule.zero_snr }),
        );
        if is_new_to_depth {
            merge(
                &mut config,
                json!({
                    "_class_name": "DDIMScheduler", "timestep_spacing": "trailing", "clip_sample": false,
                    "thresholding": false, "set_alpha_to_one": schedule.ends_clean,
                }),
            );
        }
        (is_new_to_depth || !is_same).then_some(config)
    }

    fn index(&self, written: &Path) -> Option<Map<String, Value>> {
        let Checkpoint { path, architecture, .. } = self.checkpoint;
        let index = self.read(INDEX);
        if !architecture.is_depth() {
            let mut index = index?;
            // A copy from Hugging Face may lack a part that training has no use for.
            let parts = index
                .iter_mut()
                .filter(|(name, value)| names_a_part(value) && !written.join(name).is_dir());
            parts.for_each(|(_, value)| *value = json!([null, null]));
            return Some(index);
        }
        let mut index = index.filter(|_| depth::is_folder_of_one(path)).unwrap_or_else(|| {
            let mut index = Map::new();
            merge(&mut index, json!({
                "_class_name": depth::PIPELINE, "prediction_type": "depth", "default_denoising_steps": 4,
                "scale_invariant": true, "shift_invariant": true,
                "scheduler": ["diffusers", "DDIMScheduler"], "unet": ["diffusers", "UNet2DConditionModel"],
                "vae": ["diffusers", "AutoencoderKL"], "text_encoder": ["transformers", "CLIPTextModel"],
                "tokenizer": ["transformers", "CLIPTokenizer"],
            }));
            index
        });
        index.insert(depth::SIDE.into(), self.longest_side.into());
        Some(index)
    }

    /// A modular pipeline's index names where each part is loaded from, and would lead diffusers
    /// to the denoiser that was not trained.
    fn modular_index(&self, out: &Path) -> Option<Map<String, Value>> {
        let mut index = self.read(MODULAR_INDEX)?;
        let subfolder = self.checkpoint.architecture.family().denoiser.subfolder;
        if let Some(source) =
            index.get_mut(subfolder).and_then(|part| part.get_mut(2)?.as_object_mut())
        {
            let out = std::path::absolute(out).unwrap_or(out.into());
            merge(
                source,
                json!({
                    "pretrained_model_name_or_path": out.to_string_lossy(), "subfolder": subfolder,
                    "revision": null, "variant": null,
                }),
            );
        }
        Some(index)
    }

    fn read(&self, name: &str) -> Option<Map<String, Value>> {
        JsonConfig::read(&self.checkpoint.path.join(name)).ok().as_ref().map(settings)
    }
}

/// A part's entry in an index starts with its library. Other lists are settings of the pipeline.
fn names_a_part(entry: &Value) -> bool {
    entry[0].is_string()
}

/// Without the path of the model that they came from. Python's infinities, which were read as
/// nulls, are a scheduler's defaults and are left to it.
fn settings(config: &JsonConfig) -> Map<String, Value> {
    let mut all = config.value.as_object().cloned().unwrap_or_default();
    all.retain(|key, value| {
        key != "_name_or_path"
            && !(value.is_null() && ["lambda_min_clipped", "sigma_max", "s_max"].contains(&&**key))
    });
    all
}

fn merge(into: &mut Map<String, Value>, more: Value) {
    into.extend(more.as_object().cloned().unwrap_or_default());
}

fn write_json(path: &Path, config: Map<String, Value>) -> io::Result<()> {
    let mut file = fs::File::create(path)?;
    writeln!(file, "{:#}", Value::Object(config)).and_then(|()| file.sync_all())
}
