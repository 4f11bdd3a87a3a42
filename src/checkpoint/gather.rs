//! Gathers a model's networks, from its own files and those given beside it, and sizes them.

use crate::error::Result;
use std::path::{Path, PathBuf};

use crate::autograd::Part;
use crate::containers::{Component, NetworkFiles, TensorFile, USE_SUPPORTED, folder};
use crate::error::Error;
use crate::families::{self, Architecture, Detected, Preset, detect, vae};

/// A network that is given beside a model: the flag that names it, and its file or folder.
pub type Given = (&'static str, PathBuf);

pub struct Gathered {
    pub architecture: Architecture,
    pub networks: Vec<NetworkFiles>,
}

/// The model at `path`, with `given` files or folders in place of some of its networks.
/// Unless it `needs_all`, one that is missing stays as in the preset.
pub fn read(path: &Path, given: &[Given], needs_all: bool) -> Result<Gathered> {
    let Detected { mut architecture, denoiser, cells } = detect::model(path)?;
    let preset = architecture.preset;
    let takes =
        |preset: &Preset, flag| preset.components().any(|component| component.flag == Some(flag));
    if let Some((flag, file)) = given.iter().find(|(flag, _)| !takes(preset, *flag)) {
        let takers =
            families::names(|family| family.presets.iter().any(|preset| takes(preset, *flag)));
        let cause = format!("is given as {flag}, but the model is {}", preset.name);
        return Err(Error::file(file, cause, format!("leave that out: it is for {takers}")));
    }

    let mut networks = Vec::new();
    let mut missing = Vec::new();
    for component in preset.other_components() {
        let found = match given.iter().find(|(flag, _)| component.flag == Some(flag)) {
            Some((flag, path)) => Some(separate(component, flag, path)?),
            None if path.is_dir() => folder::component(path, component)?,
            None => NetworkFiles::within(component, &denoiser.files[0]),
        };
        missing.extend(found.is_none().then_some(component));
        networks.extend(found);
    }
    if needs_all && !missing.is_empty() {
        return Err(incomplete(path, &missing));
    }

    for files in &networks {
        match files.part() {
            Part::Text(index) => {
                architecture.networks.text_encoders_mut()[index].read_sizes(files)?
            }
            _ => architecture.vae = vae::read(path, files, &architecture.vae)?,
        }
    }
    if let Some(flaw) = architecture.flaw() {
        if !missing.is_empty() {
            return Err(incomplete(path, &missing));
        }
        let remedy = if given.is_empty() {
            USE_SUPPORTED
        } else {
            "check that the files given beside it are its own"
        };
        return Err(Error::file(path, format!("is not supported: {flaw}"), remedy));
    }
    if let Some(cells) = cells {
        architecture.resolution = cells * architecture.vae.factor();
    }
    networks.push(denoiser);
    Ok(Gathered { architecture, networks })
}

/// A network in a file or a folder of its own.
fn separate(component: &'static Component, flag: &str, path: &Path) -> Result<NetworkFiles> {
    if path.is_dir() {
        return folder::component(path, component)?
            .map_or_else(|| folder::network(path, component), Ok);
    }
    NetworkFiles::within(component, &TensorFile::open(path)?).ok_or_else(|| {
        Error::file(
            path,
            format!("holds no {}", component.title),
            format!("check what is given as {flag}"),
        )
    })
}

fn incomplete(path: &Path, missing: &[&Component]) -> Error {
    let titles: Vec<_> = missing.iter().map(|component| component.title).collect();
    let mut remedies: Vec<_> = missing.iter().map(|component| component.if_missing).collect();
    remedies.dedup();
    Error::file(path, format!("has no {}", titles.join(" and no ")), remedies.join("; "))
}
