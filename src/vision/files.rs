//! Finds one of these networks, in a folder or on the hub, and maps its weights.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::autograd::{Form, Part, Weight};
use crate::checkpoint::Mapped;
use crate::checkpoint::hub::{self, Hub};
use crate::containers::{
    Component, JsonConfig, Library, NetworkFiles, Spelling, StoredTensor, USE_SUPPORTED, View,
    folder,
};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::models::Model;

pub const PREPROCESSOR: &str = "preprocessor_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TAGS: &str = "selected_tags.csv";
/// The most bytes of each weight that tell one network from another.
const DIGESTED_BYTES: usize = 4096;

static COMPONENT: Component = Component {
    part: Part::Vision,
    title: "vision transformer",
    subfolder: "",
    library: Library::Transformers,
    prefixes: &[""],
    marker_key: "",
    other_keys: |_, _| Vec::new(),
    is_renamed_in_files: false,
    lora_prefixes: &[],
    flag: None,
    if_missing: "",
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    SmolVlm,
    Tagger,
    Dinov2,
}

impl Kind {
    /// The repository that is used where none is named.
    pub fn default_id(self) -> &'static str {
        match self {
            Self::SmolVlm => "HuggingFaceTB/SmolVLM-500M-Instruct",
            Self::Tagger => "SmilingWolf/wd-vit-tagger-v3",
            Self::Dinov2 => "facebook/dinov2-small",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::SmolVlm => "SmolVLM",
            Self::Tagger => "a WD tagger's ViT",
            Self::Dinov2 => "DINOv2",
        }
    }

    /// What it needs beside its config and its weights.
    fn other_files(self) -> &'static [&'static str] {
        match self {
            Self::SmolVlm => &[PREPROCESSOR, TOKENIZER],
            Self::Tagger => &[TAGS],
            Self::Dinov2 => &[PREPROCESSOR],
        }
    }

    /// Which of the `wanted` kinds is in `folder`, by its config alone.
    fn within(folder: &Path, wanted: &[Self]) -> Result<Self> {
        let path = folder.join("config.json");
        let config = JsonConfig::read(&path)?;
        let mut names = ["model_type", "architecture"].iter().map(|key| config.value[key].as_str());
        let name = names.find_map(|name| name).unwrap_or("an unknown kind");
        let kind = match name {
            "idefics3" | "smolvlm" => Some(Self::SmolVlm),
            "dinov2" => Some(Self::Dinov2),
            _ => name.starts_with("vit_").then_some(Self::Tagger),
        };
        kind.filter(|kind| wanted.contains(kind)).ok_or_else(|| {
            let titles = Vec::from_iter(wanted.iter().map(|kind| kind.title())).join(" or ");
            Error::file(&path, format!("is of {name}, where {titles} is needed"), remedy(wanted))
        })
    }
}

fn remedy(kinds: &[Kind]) -> String {
    let ids = Vec::from_iter(kinds.iter().map(|kind| kind.default_id()));
    format!("use a model such as {}", ids.join(" or "))
}

/// A model's folder.
pub struct Source {
    pub kind: Kind,
    pub folder: PathBuf,
    files: NetworkFiles,
}

impl Source {
    /// Opens a folder or a Hugging Face id, which must be one of the `wanted` kinds.
    pub fn open(name: &Path, wanted: &[Kind], hub: &Hub, report: &dyn Fn(Event)) -> Result<Self> {
        let needs = |folder: &Path| Kind::within(folder, wanted).map(Kind::other_files);
        let folder = match hub::id(name) {
            Some(id) => hub.fetch_standalone(id, &COMPONENT, &needs, report)?,
            None if name.is_dir() => name.into(),
            None => {
                let cause = if name.exists() { "is not a folder" } else { "does not exist" };
                return Err(Error::file(
                    name,
                    cause,
                    "give a model's folder or its Hugging Face id",
                ));
            }
        };
        let kind = Kind::within(&folder, wanted)?;
        if let Some(name) = kind.other_files().iter().find(|name| !folder.join(name).exists()) {
            return Err(Error::file(
                &folder,
                format!("lacks `{name}`"),
                "fetch the model again, whole",
            ));
        }
        Ok(Self { kind, files: folder::network(&folder, &COMPONENT)?, folder })
    }

    /// What `read` makes of it. A refusal names a model that would do.
    pub(super) fn read<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read().map_err(|error| match error.remedy() {
            USE_SUPPORTED => Error::input(error, remedy(&[self.kind])),
            _ => error,
        })
    }

    pub(super) fn config(&self) -> &JsonConfig {
        self.files.config.as_ref().expect("a folder has its config")
    }

    pub(super) fn files(&self) -> &NetworkFiles {
        &self.files
    }

    /// The values of a table that no stage holds.
    pub(super) fn table(&self, key: &str, rows: usize, width: usize) -> Result<Vec<f32>> {
        let (stored, _) = self.files.find(whole(key), Form::Table { rows, width })?;
        Ok(stored.values())
    }

    /// `model` with its weights, each under one of its `keys`.
    pub(super) fn network(
        &self,
        model: Model,
        keys: impl Fn(&Weight) -> Vec<Spelling>,
    ) -> Result<Network> {
        let find = |weight: &Weight| {
            let form = match weight.form {
                // Files hold this linear layer as a convolution, with its values in the same order.
                Form::Matrix { outputs, inputs, .. } if weight.name.contains("patch_embedding") => {
                    Form::Table { rows: outputs, width: inputs }
                }
                form => form,
            };
            Ok((weight.clone(), self.files.find(keys(weight), form)?.0))
        };
        let tensors = model.weights().map(find).collect::<Result<_>>()?;
        Ok(Network { model, tensors })
    }
}

pub(super) fn whole(key: impl Into<String>) -> Vec<Spelling> {
    vec![(key.into(), View::Whole)]
}

/// Stages, and their mapped weights.
pub struct Network {
    pub model: Model,
    tensors: HashMap<Weight, StoredTensor>,
}

impl Network {
    /// The most bytes of the file that are in memory at once.
    pub fn largest_read(&self) -> u64 {
        self.tensors.values().map(StoredTensor::span).max().unwrap_or(0) as u64
    }

    pub(super) fn digest(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for stored in self.model.weights().map(|weight| &self.tensors[weight]) {
            let bytes = stored.bytes();
            hasher.update(&bytes[..bytes.len().min(DIGESTED_BYTES)]);
            stored.release();
        }
        hasher.finalize()
    }
}

impl Mapped for &Network {
    fn stored(&self, weight: &Weight) -> Option<&StoredTensor> {
        self.tensors.get(weight)
    }

    fn may_quantize(&self, _: &Weight) -> bool {
        false
    }
}
