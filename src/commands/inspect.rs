//! Says what a checkpoint or a LoRA is, and whether it is damaged.

mod held;
mod public;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use walkdir::WalkDir;

use self::held::Held;
pub use self::public::Public;
use crate::adapters::{self, Index, ModuleKeys, Side, keys};
use crate::autograd::Part;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::lora::{self, hashes};
use crate::config::ModelOptions;
use crate::containers::{Component, Kind, TensorFile, folder};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families::{Preset, detect};
use crate::job::state::{self, Unreadable, trained};
use crate::run::{TRAINER, metadata};
use crate::singan;

/// The metadata that tells how a LoRA was trained.
const SETTINGS: [&str; 27] = [
    "ss_sd_model_name",
    "ss_base_model_version",
    "ss_network_module",
    "ss_network_dim",
    "ss_network_alpha",
    "ss_network_args",
    "ss_resolution",
    "ss_num_train_images",
    "ss_total_batch_size",
    "ss_steps",
    "ss_max_train_steps",
    "ss_epoch",
    "ss_optimizer",
    "ss_learning_rate",
    "ss_unet_lr",
    "ss_text_encoder_lr",
    "ss_lr_scheduler",
    "ss_clip_skip",
    "ss_max_token_length",
    "ss_seed",
    "ss_training_started_at",
    "lorakiln_base_loras",
    "lorakiln_changes",
    "ss_training_comment",
    "modelspec.prediction_type",
    "modelspec.trigger_phrase",
    "lorakiln_version",
];

#[derive(Debug, Default, Serialize)]
pub struct Inspection {
    /// `checkpoint`, `LoRA`, `LoCon`, `DoRA` and so on, or `unknown`.
    pub kind: &'static str,
    pub container: &'static str,
    pub family: Option<String>,
    /// For a text encoder or a VAE by itself, the published models that it has the shapes for.
    pub fits: Vec<&'static str>,
    pub objective: Option<String>,
    /// How many numbers there are of each type.
    pub precision: BTreeMap<String, usize>,
    /// The networks that it holds or adapts.
    pub networks: BTreeSet<&'static str>,
    /// How many of a LoRA's modules have each rank, and each alpha.
    pub ranks: BTreeMap<usize, usize>,
    pub alphas: BTreeMap<String, usize>,
    pub settings: BTreeMap<&'static str, String>,
    /// For a LoRA, what someone who downloads it will see.
    #[serde(flatten)]
    pub public: Option<Public>,
    /// Why lorakiln cannot use it as it is, though it is whole.
    pub objection: Option<String>,
    pub damage: Vec<String>,
}

/// Reads all of a file, or of a folder's files. One that cannot be opened is an error.
pub fn inspect(path: &Path, report: &dyn Fn(Event)) -> Result<Inspection> {
    let is_pipeline = folder::index(path).is_some();
    let files = match lora::open(path) {
        _ if is_pipeline => files_under(path, 2)?,
        Err(_) if path.join("config.json").is_file() => files_under(path, 1)?,
        file => vec![file?],
    };
    let mut found = Inspection {
        container: if path.is_dir() { "folder" } else { files[0].container() },
        ..Inspection::default()
    };
    if state::is_state(&files[0]) {
        found.describe_state(&files[0]);
    } else if singan::is_singan(&files[0]) {
        found.describe_singan(&files[0]);
    } else if !is_pipeline && detect::is_adapter(&files[0]) {
        found.describe_adapter(&files[0]);
    } else {
        found.describe_model(path, &files[0], is_pipeline);
        files.iter().filter_map(detect::unused_adapter).for_each(report);
    }
    files.iter().for_each(|file| found.scan(file, report));
    Ok(found)
}

fn files_under(folder: &Path, depth: usize) -> Result<Vec<TensorFile>> {
    let entries = WalkDir::new(folder)
        .min_depth(depth)
        .max_depth(depth)
        .sort_by_file_name()
        .into_iter()
        .flatten();
    let is_weights = |path: &Path| {
        path.extension().is_some_and(|extension| extension == "safetensors" || extension == "bin")
    };
    let files = entries
        .filter(|entry| is_weights(entry.path()))
        .map(|entry| TensorFile::open(entry.path()));
    let files = files.collect::<Result<Vec<_>>>()?;
    if files.is_empty() {
        return Err(Error::file(folder, "holds no weights", "fetch the model again, whole"));
    }
    Ok(files)
}

/// The title of the network beside the denoiser that a module is of, if it is of one.
fn other_network(preset: &Preset, module: &str) -> Option<&'static str> {
    let has_module = |component: &&Component| {
        component.lora_prefixes.iter().any(|prefix| module.starts_with(prefix))
    };
    preset.other_components().find(has_module).map(|component| component.title)
}

impl Inspection {
    fn describe_model(&mut self, path: &Path, file: &TensorFile, is_pipeline: bool) {
        let detected = detect::model(path).map(|detected| detected.architecture);
        let mut held = if is_pipeline { Vec::new() } else { Held::all(path, file) };
        // Several presets may read one network, each under its own title.
        held.sort_by_cached_key(|held| !held.is_accepted());
        let mut seen = BTreeSet::new();
        let is_new = |component: &&Component| {
            let marker = (component.part != Part::Vae).then_some(component.marker_key);
            seen.insert((marker, component.prefixes))
        };
        let components: Vec<_> = match &detected {
            _ if !is_pipeline => {
                held.iter().map(|held| held.files.component).filter(is_new).collect()
            }
            Ok(architecture) => architecture.preset.components().collect(),
            Err(_) => Vec::new(),
        };
        self.networks = components.iter().map(|component| component.title).collect();
        self.kind = match components.first() {
            None if !is_pipeline => "unknown",
            Some(only) if self.networks.len() == 1 && only.part != Part::Denoiser => only.title,
            _ => "checkpoint",
        };
        if let Ok(architecture) = detected {
            self.family = Some(architecture.name());
            self.objective = Some(architecture.schedule.describe());
        }
        if ["checkpoint", "unknown"].contains(&self.kind) {
            let opened = Checkpoint::open(
                &path.canonicalize().unwrap_or(path.into()),
                &ModelOptions::default(),
                &|_| (),
            );
            self.objection = opened.err().map(|error| format!("{error}; {}", error.remedy()));
        } else {
            let fitting = held.iter().filter(|held| held.is_accepted() && held.fits());
            self.fits = fitting.map(|held| held.preset.name).collect();
        }
    }

    /// Its settings have the names that its saves would give them.
    fn describe_state(&mut self, file: &TensorFile) {
        self.kind = "run state";
        let state = match trained::check(file) {
            Ok(state) => state,
            Err(Unreadable::Damaged) => {
                return self
                    .damage
                    .push("it does not match the checksum that it was saved with".into());
            }
            Err(Unreadable::Newer) => {
                return self.objection = Some("it was written by a newer lorakiln".into());
            }
        };
        let record = &state.record;
        if let Some(trainer) = state.settings.get(TRAINER) {
            self.family = Some(trainer.clone());
            let steps =
                [("ss_steps", Some(state.optimizer.step)), ("ss_max_train_steps", record.steps)];
            return self
                .settings
                .extend(steps.map(|(key, steps)| (key, steps.unwrap_or(0).to_string())));
        }
        let shape = trained::shape(&state);
        let networks = ["denoiser", "text encoder"].into_iter().zip(trained::networks(&state));
        self.networks =
            networks.filter_map(|(name, is_trained)| is_trained.then_some(name)).collect();
        self.family = record.family.clone();
        for module in &record.layout {
            *self.ranks.entry(module.rank).or_default() += 1;
            *self.alphas.entry(module.alpha.to_string()).or_default() += 1;
        }
        let setting = |name: &str| state.settings.get(name).cloned();
        let has_rank = !shape.full && shape.adapter.from.is_none();
        let settings = [
            ("ss_steps", Some(state.optimizer.step.to_string())),
            ("ss_max_train_steps", record.steps.map(|steps| steps.to_string())),
            ("ss_training_started_at", Some(state.started.to_string())),
            ("ss_network_dim", setting("--rank").filter(|_| has_rank)),
            ("ss_network_alpha", setting("--alpha").filter(|_| has_rank)),
            ("ss_resolution", setting("--resolution")),
            ("ss_total_batch_size", setting("--batch")),
            ("ss_learning_rate", setting("--lr")),
            ("ss_seed", setting("--seed")),
            (
                "lorakiln_trains",
                Some(if shape.full { "the whole model" } else { "an adapter" }.into()),
            ),
        ];
        let settings = settings.into_iter().filter_map(|(key, value)| Some((key, value?)));
        self.settings = settings.chain(metadata::changes(&state)).collect();
    }

    fn describe_singan(&mut self, file: &TensorFile) {
        self.kind = "model";
        self.family = Some(singan::NAME.into());
        match singan::Trained::of(file) {
            Ok(trained) => {
                let [height, width] = trained.picture.size;
                self.settings.insert("ss_resolution", format!("{width}x{height}"));
                self.settings
                    .insert("scales", format!("{} of {}", trained.scales(), trained.sizes.len()));
            }
            Err(error) => self.objection = Some(error.to_string()),
        }
    }

    fn describe_adapter(&mut self, file: &TensorFile) {
        let index = Index::of(file.keys());
        let modules = &index.modules;
        let shape = |module: &ModuleKeys, side| module.on(side).and_then(|key| file.shape(key));
        let has_kernels = modules
            .values()
            .any(|module| shape(module, Side::Input).is_some_and(|shape| shape.ends_with(&[3, 3])));
        let unsupported = keys::unsupported(file.keys()).map(|kind| kind.name);
        self.objection = unsupported.map(|kind| format!("{kind} is not supported"));
        let recognize = |module: &ModuleKeys| module.recognize(|key| file.shape(key));
        let structure = |module| recognize(module).unwrap_or_default().1;
        let has_kernels = has_kernels || modules.values().any(|module| structure(module).tucker);
        let kinds = modules.values().map(|module| (module.kind(), structure(module)));
        let supported = match adapters::name(kinds) {
            "LoRA" if has_kernels => "LoCon",
            name => name,
        };
        self.kind = unsupported.unwrap_or(supported);
        self.settings = SETTINGS
            .into_iter()
            .filter_map(|key| Some((key, file.metadata(key)?.into())))
            .collect();
        let preset = detect::adapted_preset(file, &index);
        self.family = preset.map(|preset| preset.name.into());

        let mut unmatched = Vec::new();
        for (name, module) in modules {
            let is_text = name.starts_with("lora_te") || name.starts_with("text_encoder");
            self.networks.insert(match () {
                () if is_text => "text encoder",
                () => preset.and_then(|preset| other_network(preset, name)).unwrap_or("denoiser"),
            });
            if module.kind().update().is_none() {
                continue;
            }
            let Some(rank) = module.agreed_rank(|key| file.shape(key)) else {
                unmatched.push(name);
                continue;
            };
            if !module.kind().has_rank(structure(module)) {
                continue;
            }
            *self.ranks.entry(rank).or_default() += 1;
            if let Some(alpha) = module.alpha.and_then(|key| file.scalar(key)) {
                *self.alphas.entry(alpha.to_string()).or_default() += 1;
            }
        }

        if let Some(first) = unmatched.first() {
            self.damage.push(format!(
                "{} modules lack a matrix or have two ranks, such as `{first}`",
                unmatched.len()
            ));
        }
        let zeros = modules.values().flat_map(|module| module.zero_at_first());
        let mut ups = zeros.filter_map(|key| file.get(key).ok()).peekable();
        if ups.peek().is_some() && ups.all(|up| up.values().iter().all(|value| *value == 0.0)) {
            self.damage.push("every up matrix is zero, so it changes nothing".into());
        }
        let public = self.public.insert(Public::of(file));
        if file
            .metadata(hashes::TENSOR_HASH)
            .is_some_and(|hash| hash != public.hashes.tensors_sha256)
        {
            self.damage.push("its tensors do not match the hash that it was saved with: it was changed or damaged since".into());
        }
    }

    /// Counts the numbers, and looks for any that is not finite.
    fn scan(&mut self, file: &TensorFile, report: &dyn Fn(Event)) {
        let mut non_finite = Vec::new();
        let total = file.keys().count();
        for (index, key) in file.keys().enumerate() {
            report(Event::progress("reading tensors", index + 1, total));
            let (Some(kind), Some(shape)) = (file.kind(key), file.shape(key)) else { continue };
            let count = shape.iter().fold(1usize, |count, side| count.saturating_mul(*side));
            if shape.len() > 1 && !(matches!(kind, Kind::Other(_)) && key.ends_with("position_ids"))
            {
                *self.precision.entry(kind.to_string()).or_default() += count;
            }

            // The schedule's own tables are never read, and with zero terminal SNR hold infinities.
            let (Ok(stored), true) = (file.get(key), key.contains('.')) else { continue };
            let piece_len = kind.bytes(1 << 20).expect("whole blocks");
            let is_finite = |piece: &[u8]| {
                stored.decode(piece).iter().fold(true, |all, value| all & value.is_finite())
            };
            if !stored.bytes().chunks(piece_len).all(is_finite) {
                non_finite.push(key);
            }
            stored.release();
        }
        if let Some(first) = non_finite.first() {
            self.damage.push(format!(
                "{} of its tensors hold numbers that are not finite, such as `{first}`",
                non_finite.len()
            ));
        }
    }
}
