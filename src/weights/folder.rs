//! Diffusers folders.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path};

use super::checkpoint::Layout;
use super::configs::{self, Config};
use super::{TensorFile, names};
use crate::error::{Error, Result};
use crate::models::Part;

/// Each network's subfolder, and the stem of its weights' files.
pub const PARTS: [(Part, &str, &str); 3] = [
    (Part::Text, "text_encoder", "model"),
    (Part::Vae, "vae", "diffusion_pytorch_model"),
    (Part::Unet, "unet", "diffusion_pytorch_model"),
];

pub fn read(folder: &Path) -> Result<Layout> {
    if !folder.join("model_index.json").is_file() && !folder.join("unet").is_dir() {
        let remedy =
            "give a folder with `model_index.json` in it, or a .safetensors checkpoint itself";
        return Err(Error::file(folder, "is not a diffusers folder", remedy));
    }
    let architecture = configs::architecture(folder)?;
    let mut files = HashMap::new();
    for (part, subfolder, stem) in PARTS {
        files.insert(part, weight_files(&folder.join(subfolder), stem)?);
    }
    let tokenizer = Some(folder.join("tokenizer"));
    Ok(Layout { architecture, tokenizer, files, keys: names::diffusers, unet_prefix: "" })
}

/// The names under which a network's weights, or the index of their shards, may be found.
pub fn weight_names(stem: &str) -> [String; 5] {
    let endings = [
        "safetensors",
        "safetensors.index.json",
        "fp16.safetensors.index.json",
        "safetensors.index.fp16.json",
        "fp16.safetensors",
    ];
    endings.map(|ending| format!("{stem}.{ending}"))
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

fn weight_files(folder: &Path, stem: &str) -> Result<Vec<TensorFile>> {
    let Some(path) =
        weight_names(stem).into_iter().map(|name| folder.join(name)).find(|path| path.exists())
    else {
        let remedy = format!("fetch `{stem}.safetensors` into it; pickled .bin files are not read");
        return Err(Error::file(folder, "holds no safetensors weights", remedy));
    };
    if path.extension().is_some_and(|extension| extension == "json") {
        return shards(&path)?.iter().map(|shard| TensorFile::open(&folder.join(shard))).collect();
    }
    Ok(vec![TensorFile::open(&path)?])
}
