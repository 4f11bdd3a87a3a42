//! What a state says of its run, so that the run can be explained, continued and drawn with.

use serde::{Deserialize, Serialize};

use crate::adapters::{self, AdapterSpec, Adapters, KINDS, LORA, LayerSize};
use crate::autograd::{Part, Structure, Weight};
use crate::config::{DoraAxis, TrainConfig, native};
use crate::job::Job;
use crate::job::calendar::{Lengths, Shift};

const MAX_COMMANDS: usize = 32;

/// A state from before version 3 has the default, which knows nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The name of the model's kind, and the steps in the whole run.
    pub family: Option<String>,
    pub steps: Option<usize>,
    /// Every setting, in lorakiln's TOML.
    pub config: Option<String>,
    /// A hash of each of the latest commands that went on with these settings, with its configs.
    pub given: Vec<String>,
    /// A hash of what the pictures were read from.
    pub sources: Option<String>,
    pub lengths: Option<Lengths>,
    pub shift: Shift,
    /// A LoRA's modules, in the order of the flat list.
    pub layout: Vec<Module>,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    pub name: String,
    pub kind: String,
    #[serde(default, skip_serializing_if = "is_plain")]
    structure: Structure,
    pub rank: usize,
    pub alpha: f32,
    pub layers: Vec<String>,
}

/// The kind of a LoRA's module with magnitudes along the input axis, and nothing else.
const DORA: &str = "DoRA";

fn dora() -> Structure {
    Structure { dora: Some(DoraAxis::Input), ..Structure::default() }
}

fn is_plain(structure: &Structure) -> bool {
    *structure == Structure::default()
}

impl Module {
    fn of(module: &adapters::Module) -> Self {
        let AdapterSpec { name, kind, structure, rank, alpha } = module.spec.clone();
        let (kind, structure) = match kind.name() == LORA.name() && structure == dora() {
            true => (DORA, Structure::default()),
            false => (kind.name(), structure),
        };
        let layers = module.layers.iter().map(layer).collect();
        Self { name, kind: kind.into(), structure, rank, alpha, layers }
    }

    /// The adapter of one of its layers, unless the state is damaged.
    pub fn spec(&self, weight: &Weight) -> Option<AdapterSpec> {
        let (kind, structure) = match self.kind.as_str() {
            DORA => (LORA, dora()),
            name => (*KINDS.iter().find(|kind| kind.name() == name)?, self.structure),
        };
        let Self { rank, alpha, .. } = *self;
        let inputs = weight.form.inputs();
        let is_sound = (1..=1 << 16).contains(&rank)
            && kind.update().is_none() == weight.is_norm()
            && kind.fits(LayerSize { inputs, outputs: 0, rank, structure });
        is_sound.then(|| AdapterSpec { name: self.name.clone(), kind, structure, rank, alpha })
    }
}

/// What was changed when the run was continued after `step` steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub step: usize,
    pub changed: Vec<String>,
}

impl Record {
    /// What is to be said of `job`, which goes on from a run with this record.
    pub fn followed_by(self, job: &Job) -> Self {
        let Self { mut given, changes, .. } = self;
        given.retain(|earlier| Some(earlier) != job.config.given.as_ref());
        given.splice(..0, job.config.given.clone());
        given.truncate(MAX_COMMANDS);
        Self {
            family: Some(job.checkpoint.architecture.name()),
            steps: Some(job.steps()),
            config: Some(native::print(&job.config)),
            given,
            sources: job.sources.clone(),
            lengths: Some(job.calendar().lengths()),
            shift: job.shift,
            layout: layout(&job.adapters),
            changes,
        }
    }

    pub fn config(&self) -> Option<TrainConfig> {
        native::parse(self.config.as_ref()?).ok()
    }

    /// Whether its config learns as `config` does. Both are compared as they are read back, since
    /// that tidies paths and empty texts.
    pub fn has_settings_of(&self, config: &TrainConfig) -> bool {
        let both = self.config().zip(native::parse(&native::print(config)).ok());
        both.is_some_and(|(ours, theirs)| native::learn_alike(&ours, &theirs))
    }
}

pub fn layout(adapters: &Adapters) -> Vec<Module> {
    adapters.modules.iter().map(Module::of).collect()
}

/// A layer's path in diffusers, after the number of its text encoder if it is in one.
pub fn layer(weight: &Weight) -> String {
    match weight.part {
        Part::Text(index) => format!("{TEXT}{index}.{}", weight.layer()),
        _ => weight.layer().into(),
    }
}

/// What the layers of text encoders start with.
pub const TEXT: &str = "text:";
