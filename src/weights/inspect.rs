//! What a checkpoint or a LoRA is, and whether it is sound.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use walkdir::WalkDir;

use super::file::{Kind, TensorFile};
use super::holder::Holder;
use super::lora::{self, Piece};
use super::{Checkpoint, layout};
use crate::config::ModelOptions;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::layers::Part;
use crate::models::Family;

/// The metadata that tells how a LoRA was trained.
const SETTINGS: [&str; 24] = [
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
    pub objective: Option<String>,
    /// How many numbers there are of each type.
    pub precision: BTreeMap<String, usize>,
    /// The networks that it holds or adapts.
    pub networks: BTreeSet<&'static str>,
    /// How many of a LoRA's modules have each rank, and each alpha.
    pub ranks: BTreeMap<usize, usize>,
    pub alphas: BTreeMap<String, usize>,
    pub settings: BTreeMap<&'static str, String>,
    /// Why lorakiln cannot use it as it is, though it is whole.
    pub objection: Option<String>,
    pub damage: Vec<String>,
}

/// Reads all of a file, or of a folder's files. One that cannot be opened is an error.
pub fn inspect(path: &Path, report: &dyn Fn(Event)) -> Result<Inspection> {
    let files = match path.join("model_index.json").is_file() {
        true => files_under(path)?,
        false => vec![lora::open(path)?],
    };
    let mut found = Inspection {
        container: if path.is_dir() { "folder" } else { files[0].container() },
        ..Inspection::default()
    };
    if lora::is_adapter(&files[0]) {
        found.describe_adapter(&files[0]);
    } else {
        found.describe_model(path, &files[0]);
    }
    files.iter().for_each(|file| found.scan(file, report));
    Ok(found)
}

fn files_under(folder: &Path) -> Result<Vec<TensorFile>> {
    let entries =
        WalkDir::new(folder).min_depth(2).max_depth(2).sort_by_file_name().into_iter().flatten();
    let is_weights = |path: &Path| {
        path.extension().is_some_and(|extension| extension == "safetensors" || extension == "bin")
    };
    let files = entries
        .filter(|entry| is_weights(entry.path()))
        .map(|entry| TensorFile::open(entry.path()));
    Some(files.collect::<Result<Vec<_>>>()?)
        .filter(|files| !files.is_empty())
        .ok_or_else(|| Error::file(folder, "holds no weights", "fetch the model again, whole"))
}

impl Inspection {
    fn describe_model(&mut self, path: &Path, file: &TensorFile) {
        let core = layout::core(path);
        let within = |part: &Part| match path.is_dir() {
            true => core.as_ref().is_ok_and(|core| {
                *part == Part::Denoiser || layout::other_parts(core.family).contains(part)
            }),
            false => Holder::within(*part, file).is_some(),
        };
        let parts: Vec<_> = [Part::Denoiser, Part::Vae, Part::Clip(0), Part::Clip(1), Part::T5]
            .into_iter()
            .filter(within)
            .collect();
        self.networks = parts.iter().map(|part| layout::title(*part)).collect();
        self.kind = match parts[..] {
            [] if !path.is_dir() => "unknown",
            [only] if only != Part::Denoiser => layout::title(only),
            _ => "checkpoint",
        };
        if let Ok(core) = &core {
            let usual = crate::models::Architecture::published(core.family);
            self.family = Some(
                crate::models::Architecture { denoiser: core.denoiser.clone(), ..usual }.name(),
            );
            self.objective = Some(core.schedule.describe());
        }
        if ["checkpoint", "unknown"].contains(&self.kind) {
            let opened = Checkpoint::open(
                &path.canonicalize().unwrap_or(path.into()),
                &ModelOptions::default(),
                &|_| (),
            );
            self.objection = opened.err().map(|error| format!("{error}; {}", error.remedy()));
        }
    }

    fn describe_adapter(&mut self, file: &TensorFile) {
        let has = |mark: &str| file.keys().any(|key| key.contains(mark));
        let mut modules = BTreeMap::<String, BTreeMap<Piece, &str>>::new();
        for (key, (module, piece)) in file.keys().filter_map(|key| Some((key, lora::parse(key)?))) {
            modules.entry(module).or_default().insert(piece, key);
        }
        let shape = |pieces: &BTreeMap<Piece, &str>, piece| {
            pieces.get(&piece).and_then(|key| file.shape(key))
        };
        let other =
            [("hada_", "LoHa"), ("lokr_", "LoKr"), ("oft_", "OFT"), ("lora_mid", "Tucker LoCon")]
                .into_iter()
                .find(|(mark, _)| has(mark));
        self.objection = other.map(|(_, kind)| format!("{kind} is not supported"));
        self.kind = match other {
            Some((_, kind)) => kind,
            None if modules.values().any(|pieces| pieces.contains_key(&Piece::Magnitudes)) => {
                "DoRA"
            }
            None if modules.values().any(|pieces| {
                shape(pieces, Piece::Down).is_some_and(|shape| shape.ends_with(&[3, 3]))
            }) =>
            {
                "LoCon"
            }
            None => "LoRA",
        };
        self.settings = SETTINGS
            .into_iter()
            .filter_map(|key| Some((key, file.metadata(key)?.into())))
            .collect();
        let context = modules
            .iter()
            .find(|(name, _)| name.ends_with("attn2_to_k"))
            .and_then(|(_, pieces)| shape(pieces, Piece::Down)?.get(1));
        self.family = adapted_family(file, context.copied()).map(|family| family.name().into());

        let mut unmatched = Vec::new();
        for (name, pieces) in &modules {
            let is_text = name.starts_with("lora_te") || name.starts_with("text_encoder");
            self.networks.insert(if is_text { "text encoder" } else { "denoiser" });
            let (rank, up) = (
                shape(pieces, Piece::Down).and_then(<[_]>::first),
                shape(pieces, Piece::Up).and_then(|shape| shape.get(1)),
            );
            unmatched.extend((rank != up).then_some(name));
            rank.into_iter().for_each(|rank| *self.ranks.entry(*rank).or_default() += 1);
            let alpha = pieces.get(&Piece::Alpha).and_then(|key| file.scalar(key));
            alpha
                .into_iter()
                .for_each(|alpha| *self.alphas.entry(alpha.to_string()).or_default() += 1);
        }
        if let Some(first) = unmatched.first() {
            self.damage.push(format!(
                "{} modules lack a matrix or have two ranks, such as `{first}`",
                unmatched.len()
            ));
        }
        let mut ups =
            modules.values().filter_map(|pieces| file.get(pieces.get(&Piece::Up)?).ok()).peekable();
        if ups.peek().is_some() && ups.all(|up| up.values().iter().all(|value| *value == 0.0)) {
            self.damage.push("every up matrix is zero, so it changes nothing".into());
        }
        if file.metadata("sshs_model_hash").is_some_and(|hash| hash != lora::data_hash(file.data()))
        {
            self.damage.push("its tensors do not match the hash that it was saved with: it was changed or damaged since".into());
        }
    }

    /// Counts the numbers, and looks for any that is not finite.
    fn scan(&mut self, file: &TensorFile, report: &dyn Fn(Event)) {
        let (mut unsound, total) = (Vec::new(), file.keys().count());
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
            let (bytes, piece) = (stored.bytes(), kind.bytes(1 << 20).expect("whole blocks"));
            if !bytes.chunks(piece).all(|piece| {
                stored.decode(piece).iter().fold(true, |all, value| all & value.is_finite())
            }) {
                unsound.push(key);
            }
            stored.release();
        }
        if let Some(first) = unsound.first() {
            self.damage.push(format!(
                "{} of its tensors hold numbers that are not finite, such as `{first}`",
                unsound.len()
            ));
        }
    }
}

/// By the width of the text that it attends to, else by its names, else by its metadata.
fn adapted_family(file: &TensorFile, context: Option<usize>) -> Option<Family> {
    let has = |mark: &str| file.keys().any(|key| key.contains(mark));
    let said = file.metadata("ss_base_model_version").unwrap_or_default();
    match context {
        Some(768) => Some(Family::Sd1),
        Some(1024) => Some(Family::Sd2),
        Some(2048) => Some(Family::Sdxl),
        _ if ["double_blocks", "single_blocks", "single_transformer_blocks"]
            .into_iter()
            .any(has) =>
        {
            Some(Family::Flux)
        }
        _ => {
            let versions = [
                ("sd_v1", Family::Sd1),
                ("sd_v2", Family::Sd2),
                ("sdxl", Family::Sdxl),
                ("flux", Family::Flux),
            ];
            versions
                .into_iter()
                .find(|(start, _)| said.starts_with(start))
                .map(|(_, family)| family)
        }
    }
}
