//! Reads a LoRA for a model. Anything in the file that would not be applied is an error.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde_json::Value;

use super::names;
use crate::adapters::{AdapterSpec, Adapters, Index, Module, Parameter, Trainable, keys};
use crate::autograd::Weight;
use crate::checkpoint::Checkpoint;
use crate::containers::{JsonConfig, TensorFile, View, is_same_shape};
use crate::error::{Error, Result};
use crate::families::{Architecture, Preset};

const ITS_MODEL: &str = "give the model that the LoRA was made for";

#[derive(Default)]
pub struct Loaded {
    pub adapters: Adapters,
    pub values: Vec<f32>,
    /// For each module, the file's view of its layer, and the key of each of its parameters.
    keys: Vec<(View, Vec<String>)>,
}

impl Loaded {
    /// One that comes from no LoRA file, and so has no keys.
    pub fn new(adapters: Adapters, values: Vec<f32>) -> Self {
        Self { adapters, values, keys: Vec::new() }
    }

    pub fn lora(&self) -> Trainable<'_> {
        Trainable { adapters: &self.adapters, values: &self.values }
    }

    /// The keys, shapes and numbers that the file would have for another flat list.
    pub fn as_in_file(&self, flat: &[f32]) -> impl Iterator<Item = (&str, Vec<usize>, Vec<f32>)> {
        self.adapters.modules.iter().zip(&self.keys).flat_map(move |(module, (view, keys))| {
            module.parameters().zip(keys).map(move |((parameter, range), key)| {
                let mut values = parameter.to_file_order(module.form(), &flat[range]);
                names::reorder(&mut values, parameter, *view);
                (key.as_str(), module.shape(parameter), values)
            })
        })
    }

    /// A large text encoder runs once for each caption, before training.
    pub fn check_trainable(&self, path: &Path, architecture: &Architecture) -> Result {
        let mut adapted = self
            .adapters
            .modules
            .iter()
            .filter_map(|module| architecture.text_encoder(module.part()));
        let Some(frozen) = adapted.find(|encoder| !encoder.is_trainable()) else { return Ok(()) };
        let trainable = architecture
            .networks
            .text_encoders()
            .into_iter()
            .filter(|encoder| encoder.is_trainable());
        let others: String = trainable.map(|encoder| format!(" and {}", encoder.name())).collect();
        Err(Error::file(
            path,
            format!("adapts {}, which cannot be trained", frozen.name()),
            format!("give a LoRA of the denoiser{others}"),
        ))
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
    let architecture = &checkpoint.architecture;
    let file = open(path)?;
    let index = index(&file, path)?;
    let alphas = Alphas::of(&file, architecture.preset)?;

    let mut views = HashMap::new();
    let adapters = checkpoint.models.adapters(|weight| {
        let mut names = names::modules(architecture, weight).into_iter();
        let (keys, name, view) =
            names.find_map(|(name, view)| Some((index.modules.get(&name)?, name, view)))?;
        let kind = keys.kind();
        let rank = file
            .shape(keys.get(kind.parameters()[0])?)?
            .first()
            .copied()
            .filter(|rank| *rank > 0)?;
        let alpha = keys.alpha.map_or_else(
            || alphas.of_layer(weight, rank),
            |key| file.scalar(key).unwrap_or(f32::NAN),
        );
        views.insert(name.clone(), view);
        Some(AdapterSpec { name, kind, rank, alpha })
    });
    check_all_used(&file, &index, &adapters, architecture.preset)?;

    let mut values = Vec::with_capacity(adapters.len());
    let mut keys = Vec::new();
    for module in &adapters.modules {
        let name = &module.spec.name;
        let (view, module_keys) = keys.push_mut((views[name], Vec::new()));
        for (parameter, _) in module.parameters() {
            let key = index.modules[name].get(parameter).ok_or_else(|| {
                Error::file(
                    &file.path,
                    format!("lacks the {} of `{name}`", parameter.name),
                    "fetch this file again",
                )
            })?;
            let mut tensor = tensor(&file, key, module, parameter)?;
            names::reorder(&mut tensor, parameter, *view);
            values.extend(tensor);
            module_keys.push(key.to_owned());
        }
    }
    if !values
        .iter()
        .chain(adapters.modules.iter().map(|module| &module.spec.alpha))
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
    if !file.keys().any(keys::is_of_an_adapter) {
        return Err(Error::file(
            path,
            "is not a LoRA",
            "give a LoRA, and the checkpoint as --model",
        ));
    }
    let index = Index::of(file.keys());
    if let Some(key) = index.unknown {
        let cause = match keys::unsupported(file.keys()) {
            Some(kind) => format!("is {}, which is not supported", kind.description),
            None => format!("holds `{key}`, which is no part of a LoRA"),
        };
        return Err(Error::file(path, cause, "give a LoRA, a LoCon or a DoRA"));
    }
    match index.twins {
        Some([first, second]) => Err(Error::file(
            path,
            format!("holds both `{first}` and `{second}`"),
            "keep only one of them",
        )),
        None => Ok(index),
    }
}

fn check_all_used(
    file: &TensorFile,
    index: &Index,
    adapters: &Adapters,
    preset: &Preset,
) -> Result {
    let used: HashSet<_> = adapters.modules.iter().map(|module| &module.spec.name).collect();
    let mut unused = index.modules.iter().filter(|(name, _)| !used.contains(name));
    let Some(key) = unused.find_map(|(_, keys)| keys.any()) else { return Ok(()) };
    let cause = match adapters.modules.is_empty() {
        true => format!("holds no LoRA for this {} model", preset.name),
        false => format!("holds `{key}`, which fits no layer of this {} model", preset.name),
    };
    Err(Error::file(&file.path, cause, ITS_MODEL))
}

/// One of a module's parameters, in the order of the flat list.
fn tensor(
    file: &TensorFile,
    key: &str,
    module: &Module,
    parameter: &Parameter,
) -> Result<Vec<f32>> {
    let stored = file.get(key)?;
    if let Some((cause, remedy)) = module.spec.kind.refusal(module, parameter, &stored.shape) {
        return Err(Error::file(&file.path, format!("holds `{key}`: {cause}"), remedy));
    }
    let shape = module.shape(parameter);
    if !is_same_shape(&stored.shape, &shape) {
        let cause = format!(
            "holds `{key}` with the shape {:?}, where this model needs {shape:?}",
            stored.shape
        );
        return Err(Error::file(&file.path, cause, ITS_MODEL));
    }
    let values = stored.values();
    stored.release();
    Ok(parameter.to_flat_order(module.form(), &values))
}

/// PEFT keeps alpha in a config: in the file's metadata, or beside it.
struct Alphas {
    config: Value,
    preset: &'static Preset,
}

impl Alphas {
    fn of(file: &TensorFile, preset: &'static Preset) -> Result<Self> {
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
                JsonConfig::read(&beside)?.value
            }
            None => Value::Null,
        };
        Ok(Self { config, preset })
    }

    fn of_layer(&self, weight: &Weight, rank: usize) -> f32 {
        let setting = |name: &str| {
            let of_network =
                self.config.get(format!("{}.{name}", self.preset.component(weight.part).subfolder));
            of_network.unwrap_or(&self.config[name])
        };
        let is_ending = |ending: &str| {
            format!(".{}", weight.layer())
                .ends_with(&format!(".{}", ending.trim_start_matches('^')))
        };
        let pattern = setting("alpha_pattern")
            .as_object()
            .into_iter()
            .flatten()
            .find(|(ending, _)| is_ending(ending));
        let alpha = pattern
            .map_or(setting("lora_alpha"), |(_, alpha)| alpha)
            .as_f64()
            .map_or(rank as f32, |alpha| alpha as f32);
        // Rank-stabilized LoRA divides by the rank's root.
        if *setting("use_rslora") == true { alpha * (rank as f32).sqrt() } else { alpha }
    }
}
