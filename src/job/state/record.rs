//! What a state says of its run, so that the run can be explained, continued and drawn with.

use serde::{Deserialize, Serialize};

use crate::adapters::Adapters;
use crate::autograd::{Part, Weight};
use crate::config::{TrainConfig, native};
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
    pub rank: usize,
    pub alpha: f32,
    pub layers: Vec<String>,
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
    let module = |module: &crate::adapters::Module| Module {
        name: module.spec.name.clone(),
        kind: module.spec.kind.name().into(),
        rank: module.spec.rank,
        alpha: module.spec.alpha,
        layers: module.layers.iter().map(layer).collect(),
    };
    adapters.modules.iter().map(module).collect()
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
