//! Reads a LoRA without its model. The layers' names are those of its family's published models,
//! and their sizes are the file's own.

use std::collections::HashMap;
use std::path::Path;

use super::names::{self, Style};
use super::read::{self, ITS_MODEL, Layers, LoraFile};
use crate::adapters::keys::is_difference;
use crate::adapters::{Index, LORA, ModuleKeys};
use crate::autograd::{Form, Part, Weight};
use crate::containers::{Spelling, TensorFile, View};
use crate::error::{Error, Result};
use crate::families::{self, Architecture, Models, Preset, Scale, detect};

/// What is known of the model that a LoRA is for.
pub struct Published {
    pub architecture: Architecture,
    /// Whether the file tells this model from the others whose layers have the same names.
    pub is_certain: bool,
    /// A module that no published model of the family has a layer for, by one of its keys.
    pub unknown: Option<String>,
}

/// By a module's name, the layers that it adapts, each with its part of the module.
type Catalogue = HashMap<String, Vec<(Weight, View)>>;

impl LoraFile {
    pub fn open_alone(path: &Path) -> Result<(Self, Published)> {
        Self::open_as(path, None)
    }

    /// The same for a LoRA that is taken to be for `preset`.
    pub fn open_as(path: &Path, preset: Option<&'static Preset>) -> Result<(Self, Published)> {
        let file = read::open(path)?;
        let index = read::index(&file, path)?;
        let told = preset.or_else(|| detect::adapted_preset(&file, &index));
        let architecture = told.unwrap_or_else(|| likeliest(&index)).architecture(Scale::Published);
        let catalogue = catalogue(&architecture);

        let mut unknown = None;
        let mut stages = Vec::new();
        let mut names = HashMap::<Weight, Spelling>::new();
        for (name, keys) in &index.modules {
            let known = catalogue.get(name).map_or(&[][..], Vec::as_slice);
            let Some(form) = form(&file, keys, known.first().map(|(layer, _)| layer.form)) else {
                let Some(key) = keys.tensors().find(|key| !is_difference(key)) else { continue };
                let cause = format!("has a matrix missing or empty in the module of `{key}`");
                return Err(Error::file(path, cause, "fetch this file again"));
            };
            let layers = shares(known, form).unwrap_or_else(|| {
                unknown = unknown.take().or(keys.any().map(String::from));
                let name = format!("{name}.weight");
                vec![(Weight { part: Part::Denoiser, name, form }, View::Whole)]
            });
            names.extend(layers.iter().map(|(layer, view)| (layer.clone(), (name.clone(), *view))));
            stages.push(Vec::from_iter(layers.into_iter().map(|(layer, _)| layer)));
        }
        let layers = Layers {
            preset: architecture.preset,
            stages: stages.iter().map(Vec::as_slice).collect(),
            names: &|layer| vec![names[layer].clone()],
            has_bias: &|_| true,
        };
        let lora = Self::fit(&file, &index, layers).map_err(|error| match error.remedy() {
            ITS_MODEL => Error::input(error, "its tensors disagree; fetch this file again"),
            _ => error,
        })?;
        Ok((lora, Published { architecture, is_certain: told.is_some(), unknown }))
    }
}

/// The first preset that has the most of a file's modules, and of those the most by their usual names.
fn likeliest(index: &Index) -> &'static Preset {
    let fit = |preset: &&'static Preset| {
        let architecture = preset.architecture(Scale::Published);
        let catalogue = catalogue(&architecture);
        let known =
            index.modules.keys().filter_map(|name| Some((name, &catalogue.get(name)?[0].0)));
        let is_usual = |(name, layer): &(&String, &Weight)| {
            Style::Kohya.name(&architecture, layer, preset.kohya_has_original_keys).0 == **name
        };
        (known.clone().count(), known.filter(is_usual).count())
    };
    Vec::from_iter(families::presets())
        .into_iter()
        .rev()
        .max_by_key(fit)
        .expect("there are presets")
}

/// A model that was pruned or grown may have the layers of another of its family.
fn catalogue(architecture: &Architecture) -> Catalogue {
    let others = architecture.family().presets.iter();
    let others = others.filter(|other| other.name != architecture.preset.name);
    let others = others.map(|other| Models::new(&other.architecture(Scale::Published)).denoiser);
    let others = Vec::from_iter(others);
    let own = Models::new(architecture);
    let layers = own.adaptable().flatten().chain(others.iter().flat_map(|model| model.weights()));

    let mut catalogue = Catalogue::new();
    for layer in layers.filter(|layer| layer.is_adaptable()) {
        for (name, view) in names::modules(architecture, layer) {
            let known = catalogue.entry(name).or_default();
            let is_fused = matches!(view, View::Rows { .. });
            if known.is_empty() || is_fused && known.iter().all(|(own, _)| own.name != layer.name) {
                known.push((layer.clone(), view));
            }
        }
    }
    catalogue
}

/// The form of all that a module adapts. Only the `published` layer tells whether a LoHa's or a
/// LoKr's is a convolution.
fn form(file: &TensorFile, keys: &ModuleKeys, published: Option<Form>) -> Option<Form> {
    let shapes = || keys.tensors().filter_map(|key| file.shape(key));
    let hidden = published.filter(|_| keys.kind().name() != LORA.name());
    let is_kernel = shapes().any(|shape| matches!(shape, [_, _, 3, 3]))
        || matches!(hidden, Some(Form::Kernel { .. }));
    let as_convolution = shapes().any(|shape| shape.len() == 4)
        || matches!(hidden, Some(Form::Matrix { as_convolution: true, .. }));
    let [outputs, inputs] = keys.sides(|key| file.shape(key), if is_kernel { 9 } else { 1 })?;
    match keys.kind().update() {
        None => shapes().all(|shape| shape.len() == 1).then_some(Form::Vector(outputs)),
        Some(_) if is_kernel => Some(Form::Kernel { outputs, inputs }),
        Some(_) => Some(Form::Matrix { outputs, inputs, as_convolution }),
    }
}

/// The `published` layers of a module of this form, which share its rows as they do theirs.
fn shares(published: &[(Weight, View)], form: Form) -> Option<Vec<(Weight, View)>> {
    let all: usize = published.iter().map(|(layer, _)| layer.form.outputs()).sum();
    let share = |(layer, view): &(Weight, View)| {
        let rows = form.outputs().checked_mul(layer.form.outputs())?;
        let form = match form {
            Form::Matrix { inputs, as_convolution, .. } if rows.is_multiple_of(all) => {
                Form::Matrix { outputs: rows / all, inputs, as_convolution }
            }
            _ => (published.len() == 1).then_some(form)?,
        };
        Some((Weight { form, ..layer.clone() }, *view))
    };
    published.iter().map(share).collect::<Option<Vec<_>>>().filter(|layers| !layers.is_empty())
}
