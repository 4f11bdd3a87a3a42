//! Diffusers folders.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use super::json::JsonConfig;
use super::network::{Component, NetworkFiles};
use super::{Library, TensorFile, variants};
use crate::error::{Error, Result};

pub const INDEX: &str = "model_index.json";
/// What a modular pipeline has in its place.
pub const MODULAR_INDEX: &str = "modular_model_index.json";
pub const SCHEDULER: &str = "scheduler/scheduler_config.json";

/// The index of a diffusers folder, if `model` is one.
pub fn index(model: &Path) -> Option<PathBuf> {
    [INDEX, MODULAR_INDEX].into_iter().map(|name| model.join(name)).find(|index| index.is_file())
}

/// A network in a model's folder, if its subfolder is there.
pub fn component(model: &Path, component: &'static Component) -> Result<Option<NetworkFiles>> {
    let folder = model.join(component.subfolder);
    folder.is_dir().then(|| network(&folder, component)).transpose()
}

/// The network whose config and weights are in `folder`.
pub fn network(folder: &Path, component: &'static Component) -> Result<NetworkFiles> {
    let config = JsonConfig::read(&folder.join("config.json"))?;
    let name = weights_name(folder, component.library)?;
    let files = match variants::is_index(&name) {
        true => shards(&folder.join(name))?,
        false => [name].into(),
    };
    let files = files.iter().map(|name| TensorFile::open(&folder.join(name)));
    Ok(NetworkFiles {
        component,
        files: files.collect::<Result<_>>()?,
        prefix: "",
        config: Some(config),
    })
}

/// The name of the weights in `folder`, or of the index of their shards.
fn weights_name(folder: &Path, library: Library) -> Result<String> {
    let present = |variants: &[&str]| {
        let mut names = variants::names(library, variants);
        names.retain(|name| folder.join(name).exists());
        names
    };
    // One variant is often downloaded with every JSON file, and so with the others' indexes.
    let lacks_shards = |name: &String| {
        let is_absent = |shard: &String| !folder.join(shard).exists();
        variants::is_index(name)
            && shards(&folder.join(name)).is_ok_and(|shards| shards.iter().any(is_absent))
    };
    let is_whole = |name: &String| !lacks_shards(name);
    let usual = present(&variants::USUAL);
    if let Some(name) = usual.iter().find(|name| is_whole(name)) {
        return Ok(name.clone());
    }

    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    let unusual = variants::unusual(library, &files);
    let whole = unusual.iter().filter_map(|variant| present(&[variant]).into_iter().find(is_whole));
    match &whole.collect::<Vec<_>>()[..] {
        // Opening an incomplete one names the shard that it lacks.
        [] => usual.into_iter().chain(present(&unusual)).next().ok_or_else(|| {
            let remedy = format!("fetch `{}` into it", variants::plain_name(library));
            Error::file(folder, "holds no weights", remedy)
        }),
        [name] => Ok(name.clone()),
        [first, second, ..] => Err(Error::file(
            folder,
            format!("holds several variants of its weights, such as `{first}` and `{second}`"),
            "keep only the one that you want there",
        )),
    }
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
