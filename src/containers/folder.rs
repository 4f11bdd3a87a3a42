//! Diffusers folders.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use super::TensorFile;
use super::json::JsonConfig;
use super::network::{Component, NetworkFiles};
use crate::autograd::Part;
use crate::error::{Error, Result};

pub const INDEX: &str = "model_index.json";
pub const SCHEDULER: &str = "scheduler/scheduler_config.json";

/// A network in a model's folder, if its subfolder is there.
pub fn component(model: &Path, component: &'static Component) -> Result<Option<NetworkFiles>> {
    let folder = model.join(component.subfolder);
    folder.is_dir().then(|| network(&folder, component)).transpose()
}

/// The network whose config and weights are in `folder`.
pub fn network(folder: &Path, component: &'static Component) -> Result<NetworkFiles> {
    let config = JsonConfig::read(&folder.join("config.json"))?;
    let names = weight_names(component.part);
    let Some(path) = names.iter().map(|name| folder.join(name)).find(|path| path.exists()) else {
        return Err(Error::file(
            folder,
            "holds no weights",
            format!("fetch `{}` into it", names[0]),
        ));
    };
    let files = match path.extension().is_some_and(|extension| extension == "json") {
        true => shards(&path)?.iter().map(|shard| TensorFile::open(&folder.join(shard))).collect(),
        false => TensorFile::open(&path).map(|file| vec![file]),
    };
    Ok(NetworkFiles { component, files: files?, prefix: "", config: Some(config) })
}

/// The names under which a network's weights, or the index of their shards, may be found. The
/// last is a pickle's.
pub fn weight_names(part: Part) -> Vec<String> {
    let (stem, pickle) = match part {
        Part::Text(_) => ("model", "pytorch_model.bin"),
        Part::Vae | Part::Denoiser => ("diffusion_pytorch_model", "diffusion_pytorch_model.bin"),
    };
    let endings = [
        "safetensors",
        "safetensors.index.json",
        "fp16.safetensors.index.json",
        "safetensors.index.fp16.json",
        "fp16.safetensors",
    ];
    endings.iter().map(|ending| format!("{stem}.{ending}")).chain([pickle.into()]).collect()
}

/// The files that an index of shards names.
pub fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let names: BTreeSet<_> = JsonConfig::read(index)?
        .required::<HashMap<String, String>>("weight_map")?
        .into_values()
        .collect();
    let is_plain = |name: &String| {
        matches!(
            Path::new(name).components().collect::<Vec<_>>()[..],
            [std::path::Component::Normal(_)]
        )
    };
    if names.is_empty() || !names.iter().all(is_plain) {
        return Err(Error::file(
            index,
            "does not name shards in its own folder",
            "fetch this file again",
        ));
    }
    Ok(names)
}
