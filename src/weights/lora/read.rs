//! Reads a LoRA for a model. Anything in the file that would not be applied is an error.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde_json::Value;

use super::keys::{self, Piece};
use super::transpose;
use crate::error::{Error, Result};
use crate::layers::{Adapters, Choice, Form, Module, Part, Weight};
use crate::memory::Lora;
use crate::models::Family;
use crate::weights::Checkpoint;
use crate::weights::configs::Config;
use crate::weights::file::{TensorFile, View};

const ITS_MODEL: &str = "give the model that the LoRA was made for";

/// Each tensor's key, by its module and its piece.
type Index<'a> = HashMap<String, BTreeMap<Piece, &'a str>>;

#[derive(Default)]
pub struct Loaded {
    pub adapters: Adapters,
    pub values: Vec<f32>,
    /// The file's key for each tensor of `values`, its module's number, and whether the file has
    /// its halves swapped.
    keys: Vec<(String, usize, Piece, bool)>,
}

impl Loaded {
    pub fn lora(&self) -> Lora<'_> {
        Lora { adapters: &self.adapters, values: &self.values }
    }

    /// The keys, shapes and numbers that the file would have for another flat list.
    pub fn as_in_file(&self, flat: &[f32]) -> impl Iterator<Item = (&str, Vec<usize>, Vec<f32>)> {
        self.keys.iter().map(|(key, number, piece, is_swapped)| {
            let module = &self.adapters.modules[*number];
            let mut values = piece.values(module, flat);
            values.rotate_left(if *is_swapped { module.up.len() / 2 } else { 0 });
            (key.as_str(), piece.of(module).1, values)
        })
    }

    /// T5 runs once for each caption, before training.
    pub fn check_trainable(&self, path: &Path) -> Result {
        match self.adapters.modules.iter().any(|module| module.part() == Part::T5) {
            true => Err(Error::file(
                path,
                "adapts T5, which cannot be trained",
                "give a LoRA of the denoiser and CLIP",
            )),
            false => Ok(()),
        }
    }
}

/// A LoRA's file, or that in a folder which PEFT or diffusers saved.
pub fn open(path: &Path) -> Result<TensorFile> {
    let names = [
        "adapter_model.safetensors",
        "pytorch_lora_weights.safetensors",
        "adapter_model.bin",
        "pytorch_lora_weights.bin",
    ];
    let inside = names.into_iter().map(|name| path.join(name)).find(|file| file.is_file());
    TensorFile::open(inside.as_deref().unwrap_or(path))
}

pub fn read(path: &Path, checkpoint: &Checkpoint) -> Result<Loaded> {
    let (file, architecture) = (open(path)?, &checkpoint.architecture);
    let (index, alphas) = (index(&file, path)?, Alphas::of(&file, architecture.family)?);
    let mut swapped = Vec::new();
    let adapters = checkpoint.models.adapters(|weight| {
        let mut names = keys::modules(architecture, weight).into_iter();
        let (pieces, name, view) =
            names.find_map(|(name, view)| Some((index.get(&name)?, name, view)))?;
        let rank =
            file.shape(pieces.get(&Piece::Down)?)?.first().copied().filter(|rank| *rank > 0)?;
        let alpha = pieces.get(&Piece::Alpha).map_or_else(
            || alphas.of_layer(weight, rank),
            |key| file.scalar(key).unwrap_or(f32::NAN),
        );
        swapped.extend((view == View::Swapped).then(|| name.clone()));
        Some(Choice { name, rank, alpha, dora: pieces.contains_key(&Piece::Magnitudes) })
    });
    check_all_used(&file, &index, &adapters, architecture.family)?;

    let (mut values, mut keys) = (Vec::with_capacity(adapters.len()), Vec::new());
    for (number, module) in adapters.modules.iter().enumerate() {
        let name = &module.choice.name;
        for piece in [Piece::Down, Piece::Up]
            .into_iter()
            .chain(module.choice.dora.then_some(Piece::Magnitudes))
        {
            let key = index[name].get(&piece).ok_or_else(|| {
                Error::file(
                    &file.path,
                    format!("lacks the up matrix of `{name}`"),
                    "fetch this file again",
                )
            })?;
            let mut own = tensor(&file, key, module, piece)?;
            let is_swapped = piece == Piece::Up && swapped.contains(name);
            own.rotate_left(if is_swapped { module.up.len() / 2 } else { 0 });
            values.extend(own);
            keys.push(((*key).to_owned(), number, piece, is_swapped));
        }
    }
    if !values
        .iter()
        .chain(adapters.modules.iter().map(|module| &module.choice.alpha))
        .all(|value| value.is_finite())
    {
        return Err(Error::file(
            &file.path,
            "holds numbers that are not finite",
            "its training diverged; use an earlier save",
        ));
    }
    Ok(Loaded { adapters, values, keys })
}

fn index<'a>(file: &'a TensorFile, path: &Path) -> Result<Index<'a>> {
    if !keys::is_adapter(file) {
        return Err(Error::file(
            path,
            "is not a LoRA",
            "give a LoRA, and the checkpoint as --model",
        ));
    }
    let mut index = Index::new();
    for key in file.keys() {
        let Some((module, piece)) = keys::parse(key) else {
            let kinds = [
                ("hada_", "a LoHa"),
                ("lokr_", "a LoKr"),
                ("oft_", "an OFT"),
                ("lora_mid", "a Tucker decomposition"),
            ];
            let kind = kinds.iter().find(|(mark, _)| file.keys().any(|key| key.contains(mark)));
            let cause = kind.map_or_else(
                || format!("holds `{key}`, which is no part of a LoRA"),
                |(_, kind)| format!("is {kind}, which is not supported"),
            );
            return Err(Error::file(path, cause, "give a LoRA, a LoCon or a DoRA"));
        };
        if let Some(twin) = index.entry(module).or_default().insert(piece, key) {
            return Err(Error::file(
                path,
                format!("holds both `{twin}` and `{key}`"),
                "keep only one of them",
            ));
        }
    }
    Ok(index)
}

fn check_all_used(file: &TensorFile, index: &Index, adapters: &Adapters, family: Family) -> Result {
    let mut left: BTreeMap<_, _> = index.iter().collect();
    adapters.modules.iter().for_each(|module| _ = left.remove(&module.choice.name));
    let Some(key) = left.values().flat_map(|pieces| pieces.values()).next() else { return Ok(()) };
    let cause = match adapters.modules.is_empty() {
        true => format!("holds no LoRA for this {} model", family.name()),
        false => format!("holds `{key}`, which fits no layer of this {} model", family.name()),
    };
    Err(Error::file(&file.path, cause, ITS_MODEL))
}

/// One of a module's tensors, in the order of the flat list.
fn tensor(file: &TensorFile, key: &str, module: &Module, piece: Piece) -> Result<Vec<f32>> {
    let (stored, (_, shape)) = (file.get(key)?, piece.of(module));
    if piece == Piece::Magnitudes && (stored.shape.first() != Some(&1) || module.layers.len() > 1) {
        let kind = if module.layers.len() > 1 {
            "of fused layers"
        } else {
            "along the output axis, on which tools disagree,"
        };
        let cause = format!("holds `{key}`: a DoRA {kind} is not supported");
        return Err(Error::file(
            &file.path,
            cause,
            "give a DoRA along the input axis, as lorakiln and OneTrainer write",
        ));
    }
    let [has, needs] = [&stored.shape, &shape]
        .map(|shape| shape.strip_suffix(&[1, 1]).filter(|_| shape.len() == 4).unwrap_or(shape));
    if has != needs {
        let cause = format!(
            "holds `{key}` with the shape {:?}, where this model needs {shape:?}",
            stored.shape
        );
        return Err(Error::file(&file.path, cause, ITS_MODEL));
    }
    let values = stored.values();
    stored.release();
    Ok(if matches!((piece, module.form()), (Piece::Down, Form::Kernel { .. })) {
        transpose(&values, 9)
    } else {
        values
    })
}

/// PEFT keeps alpha in a config: in the file's metadata, or beside it.
struct Alphas {
    config: Value,
    family: Family,
}

impl Alphas {
    fn of(file: &TensorFile, family: Family) -> Result<Self> {
        let beside = file.path.with_file_name("adapter_config.json");
        let config = match file.metadata("lora_adapter_metadata") {
            Some(text) => serde_json::from_str(text).map_err(|error| {
                Error::file(
                    &file.path,
                    format!("has damaged `lora_adapter_metadata`: {error}"),
                    "fetch this file again",
                )
            })?,
            None if beside.is_file() && file.keys().any(|key| key.starts_with("base_model.")) => {
                Config::read(&beside)?.value
            }
            None => Value::Null,
        };
        Ok(Self { config, family })
    }

    fn of_layer(&self, weight: &Weight, rank: usize) -> f32 {
        let setting = |name: &str| {
            let own =
                self.config.get(format!("{}.{name}", keys::component(self.family, weight.part)));
            own.unwrap_or(&self.config[name])
        };
        let is_ending = |ending: &str| {
            format!(".{}", weight.layer())
                .ends_with(&format!(".{}", ending.trim_start_matches('^')))
        };
        let own = setting("alpha_pattern")
            .as_object()
            .into_iter()
            .flatten()
            .find(|(ending, _)| is_ending(ending));
        let alpha = own
            .map_or(setting("lora_alpha"), |(_, alpha)| alpha)
            .as_f64()
            .map_or(rank as f32, |alpha| alpha as f32);
        // Rank-stabilized LoRA divides by the rank's root.
        if *setting("use_rslora") == true { alpha * (rank as f32).sqrt() } else { alpha }
    }
}
