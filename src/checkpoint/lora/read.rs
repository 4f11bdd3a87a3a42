//! Reads a LoRA for a model. What the file has beside one is named, and anything else that
//! would not be applied is an error.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use lorakiln_shaders::DType;

use super::alphas::{self, Alphas};
use super::names;
use crate::adapters::{AdapterSpec, Adapters, Index, LORA, Module, Parameter, Trainable, keys};
use crate::autograd::{Structure, Weight};
use crate::checkpoint::Checkpoint;
use crate::config::DoraAxis;
use crate::containers::{Kind, Spelling, TensorFile, View, is_same_shape};
use crate::error::{Error, Result};
use crate::families::{Architecture, Preset, detect};

const SUPPORTED: &str = "give a LoRA, a LoCon, a DoRA, a LoKr or a LoHa";
pub(super) const ITS_MODEL: &str = "give the model that the LoRA was made for";

#[derive(Default)]
pub struct Loaded {
    pub adapters: Adapters,
    pub values: Vec<f32>,
    /// For each module.
    keys: Vec<InFile>,
    /// What the user should know of how the file was read.
    pub notices: Vec<String>,
}

/// The layers that a file's modules are looked for among.
pub(super) struct Layers<'a> {
    pub preset: &'static Preset,
    pub stages: Vec<&'a [Weight]>,
    /// The names under which a file may adapt a layer.
    pub names: &'a dyn Fn(&Weight) -> Vec<Spelling>,
    pub has_bias: &'a dyn Fn(&Weight) -> bool,
}

/// How a file holds a module.
pub(super) struct InFile {
    /// Its view of the module's layer.
    pub view: View,
    /// The key of each parameter.
    pub keys: Vec<String>,
    pub alpha: Option<String>,
    /// What its up matrix was multiplied by.
    folded_scale: f32,
}

impl InFile {
    /// Takes a parameter from the file to us, or its gradient from us to the file.
    fn convert(&self, values: &mut [f32], parameter: &Parameter) {
        names::reorder(values, parameter, self.view);
        if parameter.is_up() {
            values.iter_mut().for_each(|value| *value /= self.folded_scale);
        }
    }
}

impl Loaded {
    /// One that comes from no LoRA file, and so has no keys.
    pub fn new(adapters: Adapters, values: Vec<f32>) -> Self {
        Self { adapters, values, ..Self::default() }
    }

    pub fn lora(&self) -> Trainable<'_> {
        Trainable { adapters: &self.adapters, values: &self.values }
    }

    /// The keys, shapes and numbers of the gradient by the file's tensors, from that by the flat list.
    pub fn as_in_file(&self, flat: &[f32]) -> impl Iterator<Item = (&str, Vec<usize>, Vec<f32>)> {
        self.adapters.modules.iter().zip(&self.keys).flat_map(move |(module, in_file)| {
            module.parameters().zip(&in_file.keys).map(move |((parameter, range), key)| {
                let mut values = parameter.to_file_order(module.form(), &flat[range]);
                in_file.convert(&mut values, parameter);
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
    let file = LoraFile::open(path, checkpoint)?;
    let mut values = Vec::with_capacity(file.adapters.len());
    for module in 0..file.adapters.modules.len() {
        values.extend(file.values(module)?);
    }
    let LoraFile { adapters, keys, notices, .. } = file;
    Ok(Loaded { adapters, values, keys, notices })
}

/// A LoRA whose keys and shapes fit a model, and whose numbers are still in its file.
pub struct LoraFile {
    pub file: TensorFile,
    pub adapters: Adapters,
    pub(super) keys: Vec<InFile>,
    /// The keys of the tensors that are no part of any module.
    pub others: Vec<String>,
    pub notices: Vec<String>,
}

impl LoraFile {
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// A module's numbers, in the order of the flat list.
    pub fn values(&self, module: usize) -> Result<Vec<f32>> {
        let values = self.unchecked_values(module);
        let alpha = self.adapters.modules[module].spec.alpha;
        if values.iter().chain([&alpha]).all(|value| value.is_finite()) {
            return Ok(values);
        }
        let remedy = "its training diverged; use an earlier save";
        Err(Error::file(self.path(), "holds numbers that are not finite", remedy))
    }

    pub fn unchecked_values(&self, number: usize) -> Vec<f32> {
        let module = &self.adapters.modules[number];
        let in_file = &self.keys[number];
        let mut values = Vec::with_capacity(module.range().len());
        for ((parameter, _), key) in module.parameters().zip(&in_file.keys) {
            let stored = self.file.get(key).expect("it was found when the file was opened");
            let mut tensor = parameter.to_flat_order(module.form(), &stored.values());
            stored.release();
            in_file.convert(&mut tensor, parameter);
            values.extend(tensor);
        }
        values
    }

    pub fn open(path: &Path, checkpoint: &Checkpoint) -> Result<Self> {
        let file = open(path)?;
        let index = index(&file, path)?;
        let architecture = &checkpoint.architecture;
        let preset = architecture.preset;
        let biased = names::biased_layers(checkpoint);
        let layers = Layers {
            preset,
            stages: checkpoint.models.adaptable().collect(),
            names: &|weight| names::modules(architecture, weight),
            has_bias: &|weight| biased.contains(&(weight.part, weight.layer())),
        };
        Self::fit(&file, &index, layers).map_err(|error| {
            match detect::adapted_preset(&file, &index).filter(|other| other.name != preset.name) {
                Some(other) if error.remedy() == ITS_MODEL => Error::file(
                    path,
                    format!(
                        "does not fit this {} model: it is a LoRA for {}",
                        preset.name, other.name
                    ),
                    format!("give that model, or a LoRA for {}", preset.name),
                ),
                _ => error,
            }
        })
    }

    /// The type of its matrices. Any other than these three counts as the widest.
    pub fn dtype(&self) -> DType {
        let modules = self.adapters.modules.iter().zip(&self.keys);
        let matrices = modules.filter(|(module, _)| !module.layers[0].is_norm());
        let dtype = |key: &str| self.file.kind(key).and_then(Kind::trained).unwrap_or(DType::F32);
        common_dtype(matrices.map(|(_, in_file)| dtype(&in_file.keys[0])))
    }

    /// A module's name as the file spells it.
    pub fn name(&self, module: usize) -> &str {
        keys::stem(&self.keys[module].keys[0])
    }

    pub(super) fn fit(file: &TensorFile, index: &Index, layers: Layers) -> Result<Self> {
        let alphas = Alphas::of(file, layers.preset)?;
        let folded = alphas::folded(file, layers.preset);

        let mut views = HashMap::new();
        let adapters = Adapters::new(layers.stages, |weight| {
            let mut names = (layers.names)(weight).into_iter();
            let (keys, name, view) =
                names.find_map(|(name, view)| Some((index.modules.get(&name)?, name, view)))?;
            let kind = keys.kind();
            if kind.update().is_none() != weight.is_norm() {
                return None;
            }
            let (rank, mut structure) = keys.recognize(|key| file.shape(key))?;
            structure.has_bias &= (layers.has_bias)(weight);
            let is_peft = kind.name() == LORA.name() && keys.alpha.is_none();
            let folded = folded.filter(|(its_rank, _)| is_peft && *its_rank == rank);
            let folded_scale = folded.map_or(1.0, |(_, alpha)| alpha / rank as f32);
            let alpha = match keys.alpha {
                _ if !kind.has_rank(structure) => rank as f32,
                Some(key) => file.scalar(key).unwrap_or(f32::NAN),
                None => folded_scale * alphas.of_layer(weight, rank),
            };
            views.insert(name.clone(), (view, folded_scale));
            Some(AdapterSpec { name, kind, structure, rank, alpha })
        });
        let left_out = left_out(file, index, &adapters, layers.preset)?;
        let others = left_out.iter().chain(&index.embeddings).map(|key| key.to_string()).collect();

        let mut keys = Vec::new();
        for module in &adapters.modules {
            let name = &module.spec.name;
            let (view, folded_scale) = views[name];
            check_form(file, index, module, view)?;
            let key_of = |(parameter, _)| find_key(file, index, module, parameter);
            let found = module.parameters().map(key_of).collect::<Result<_>>()?;
            let alpha = index.modules[name].alpha.map(Into::into);
            keys.push(InFile { view, keys: found, alpha, folded_scale });
        }
        let renamed =
            keys.iter().flat_map(|module| &module.keys).filter(|key| key.contains(".diff"));
        let notices = [
            (Vec::from_iter(renamed.map(String::as_str)), "read as changes to norms"),
            (left_out, "left out, as whole weights and biases cannot be trained or applied"),
            (
                index.embeddings.clone(),
                "left out, as textual inversions cannot be trained or applied",
            ),
        ];
        let notices = notices.iter().filter_map(|(keys, fate)| notice(file, keys, fate)).collect();
        Ok(Self { file: file.clone(), adapters, keys, others, notices })
    }
}

/// The narrowest type that holds numbers of all these.
pub fn common_dtype(dtypes: impl Iterator<Item = DType>) -> DType {
    dtypes.reduce(|a, b| if a == b { a } else { DType::F32 }).unwrap_or(DType::F32)
}

fn notice(file: &TensorFile, keys: &[&str], fate: &str) -> Option<String> {
    let path = file.path.display();
    Some(match keys {
        [] => return None,
        [key] => format!("in `{path}`, `{key}` is {fate}"),
        [first, second] => format!("in `{path}`, `{first}` and `{second}` are {fate}"),
        [first, rest @ ..] => format!("in `{path}`, `{first}` and {} more are {fate}", rest.len()),
    })
}

pub(super) fn index<'a>(file: &'a TensorFile, path: &Path) -> Result<Index<'a>> {
    if !detect::is_adapter(file) {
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
        return Err(Error::file(path, cause, SUPPORTED));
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

/// The keys of whole differences that no module takes. Any other key that none takes is an error.
fn left_out<'a>(
    file: &TensorFile,
    index: &Index<'a>,
    adapters: &Adapters,
    preset: &Preset,
) -> Result<Vec<&'a str>> {
    let mut used = HashSet::new();
    for module in &adapters.modules {
        let keys = &index.modules[&module.spec.name];
        used.extend(module.parameters().filter_map(|(parameter, _)| keys.get(parameter)));
        used.extend(keys.alpha);
    }
    let all = index.modules.values().flat_map(|keys| {
        let alpha = keys.alpha.filter(|_| keys.tensors().next().is_none());
        keys.tensors().chain(alpha)
    });
    let (differences, unfit): (Vec<_>, Vec<_>) =
        all.filter(|key| !used.contains(key)).partition(|key| keys::is_difference(key));

    let has_updates = adapters.modules.iter().any(|module| !module.layers[0].is_norm());
    let (cause, remedy) = match unfit.first() {
        None if has_updates || differences.is_empty() && !adapters.modules.is_empty() => {
            return Ok(differences);
        }
        None if !differences.is_empty() => (
            "is LyCORIS's `full`, a difference of whole weights, which is not supported".into(),
            SUPPORTED,
        ),
        Some(key) if !adapters.modules.is_empty() => {
            (format!("holds `{key}`, which fits no layer of this {} model", preset.name), ITS_MODEL)
        }
        _ => (format!("holds no LoRA for this {} model", preset.name), ITS_MODEL),
    };
    Err(Error::file(&file.path, cause, remedy))
}

/// Refuses a module that its layers cannot have.
fn check_form(file: &TensorFile, index: &Index, module: &Module, view: View) -> Result {
    let AdapterSpec { name, kind, structure: Structure { dora, tucker, .. }, .. } = &module.spec;
    let (flaw, remedy) = match () {
        () if !kind.fits(module.size()) || *tucker && module.form().taps() == 1 => {
            ("its shapes do not fit that layer of this model", ITS_MODEL)
        }
        () if *dora == Some(DoraAxis::Input) && module.layers.len() > 1 => (
            "a DoRA of fused layers is not supported along the input axis",
            "give a DoRA along the output axis, or one as lorakiln and OneTrainer write",
        ),
        () if view == View::Swapped && !kind.splits() => (
            "a LoKr of this layer is not supported under its original name",
            "give one that adapts only the blocks",
        ),
        () => return Ok(()),
    };
    let key = index.modules[name].any().unwrap_or(name);
    Err(Error::file(&file.path, format!("holds `{key}`: {flaw}"), remedy))
}

/// The key of one of a module's parameters, which must have its shape.
fn find_key(
    file: &TensorFile,
    index: &Index,
    module: &Module,
    parameter: &Parameter,
) -> Result<String> {
    let name = &module.spec.name;
    let key = index.modules[name].get(parameter).ok_or_else(|| {
        let cause = format!("lacks the {} of `{name}`", parameter.name);
        Error::file(&file.path, cause, "fetch this file again")
    })?;
    let stored = file.get(key)?;
    let shape = module.shape(parameter);
    // Tools give magnitudes different axes of length 1.
    let are_magnitudes =
        parameter.is_magnitudes() && stored.shape.contains(&shape.iter().product());
    let is_as_long = stored.count() == shape.iter().product::<usize>();
    if !(is_same_shape(&stored.shape, &shape) || are_magnitudes && is_as_long) {
        let cause = format!(
            "holds `{key}` with the shape {:?}, where this model needs {shape:?}",
            stored.shape
        );
        return Err(Error::file(&file.path, cause, ITS_MODEL));
    }
    Ok(key.into())
}
