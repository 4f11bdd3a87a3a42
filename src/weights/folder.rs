//! Diffusers folders.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path};

use super::TensorFile;
use super::configs::{self, Config};
use super::holder::Holder;
use super::layout::Core;
use crate::error::{Error, Result};
use crate::layers::Part;
use crate::models::Family;

pub fn read(folder: &Path) -> Result<Core> {
    if !folder.join("model_index.json").is_file() && !folder.join("unet").is_dir() {
        let remedy = "give a folder with `model_index.json` in it, or a checkpoint itself";
        return Err(Error::file(folder, "is not a diffusers folder", remedy));
    }
    let (family, denoiser, cells) = configs::denoiser(folder)?;
    let schedule = configs::schedule(&Config::read(&folder.join(configs::SCHEDULER))?, family)?;
    let holder = network(&folder.join(subfolder(family, Part::Denoiser)), Part::Denoiser)?;
    Ok(Core { family, denoiser, holder, schedule, cells })
}

pub fn subfolder(family: Family, part: Part) -> &'static str {
    match part {
        Part::Clip(0) => "text_encoder",
        Part::Clip(_) | Part::T5 => "text_encoder_2",
        Part::Vae => "vae",
        Part::Denoiser if family == Family::Flux => "transformer",
        Part::Denoiser => "unet",
    }
}

/// An encoder in a model's folder, if its subfolder is there.
pub fn part(model: &Path, part: Part) -> Result<Option<Holder>> {
    let folder = model.join(subfolder(Family::Flux, part));
    folder.is_dir().then(|| network(&folder, part)).transpose()
}

/// The network whose config and weights are in `folder`.
pub fn network(folder: &Path, part: Part) -> Result<Holder> {
    let (config, names) = (Config::read(&folder.join("config.json"))?, weight_names(part));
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
    Ok(Holder::new(part, files?, Some(config)))
}

/// The names under which a network's weights, or the index of their shards, may be found. The
/// last is a pickle's.
pub fn weight_names(part: Part) -> Vec<String> {
    let (stem, pickle) = match part {
        Part::Clip(_) | Part::T5 => ("model", "pytorch_model.bin"),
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
    let names: BTreeSet<_> = Config::read(index)?
        .required::<HashMap<String, String>>("weight_map")?
        .into_values()
        .collect();
    let is_plain = |name: &String| {
        matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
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
