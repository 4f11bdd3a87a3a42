//! Gathers a model's networks, from its own files and those given beside it, and sizes them.

use std::path::{Path, PathBuf};

use super::file::TensorFile;
use super::holder::Holder;
use super::{USE_KNOWN, configs, folder, single, sizes};
use crate::error::{Error, Result};
use crate::layers::Part;
use crate::models::{Architecture, Denoiser, Family, Objective, Schedule, TextConfig, VaeConfig};

/// What a model's own file or folder must tell.
pub struct Core {
    pub family: Family,
    pub denoiser: Denoiser,
    pub holder: Holder,
    pub schedule: Schedule,
    /// The side of the latents that it was trained on.
    pub cells: Option<usize>,
}

pub struct Layout {
    pub architecture: Architecture,
    pub holders: Vec<Holder>,
}

/// The networks that a family has beside its denoiser.
pub fn other_parts(family: Family) -> &'static [Part] {
    match family {
        Family::Sd1 | Family::Sd2 => &[Part::Vae, Part::Clip(0)],
        Family::Sdxl => &[Part::Vae, Part::Clip(0), Part::Clip(1)],
        Family::Flux => &[Part::Vae, Part::Clip(0), Part::T5],
    }
}

pub fn core(path: &Path) -> Result<Core> {
    if path.is_dir() { folder::read(path) } else { single::read(&TensorFile::open(path)?) }
}

/// The model at `path`, with `given` files or folders in place of some of its networks.
pub fn read(path: &Path, given: &[(Part, PathBuf)]) -> Result<Layout> {
    let Core { family, denoiser, holder, schedule, cells } = core(path)?;
    if let Some((part, file)) =
        given.iter().find(|(part, _)| *part != Part::Vae && family != Family::Flux)
    {
        let cause = format!("is given as {}, but the model is {}", flag(*part), family.name());
        return Err(Error::file(file, cause, "leave that out: it is for FLUX"));
    }
    let (mut holders, mut missing) = (Vec::new(), Vec::new());
    for &part in other_parts(family) {
        let found = match given.iter().find(|(given, _)| *given == part) {
            Some((_, path)) => Some(separate(part, path)?),
            None if path.is_dir() => folder::part(path, part)?,
            None => Holder::within(part, &holder.files[0]),
        };
        missing.extend(found.is_none().then_some(part));
        holders.extend(found);
    }
    if !missing.is_empty() {
        return Err(incomplete(path, family, &missing));
    }

    let usual = Architecture { denoiser, schedule, ..Architecture::published(family) };
    let mut architecture = Architecture {
        vae: vae(path, &holders[0], &usual.vae)?,
        text: text(&holders[1..], &usual)?,
        ..usual
    };
    if let Some(flaw) = architecture.flaw() {
        let remedy = if given.is_empty() {
            USE_KNOWN
        } else {
            "check that the files given beside it are its own"
        };
        return Err(Error::file(path, format!("is not supported: {flaw}"), remedy));
    }
    if let Some(cells) = cells {
        architecture.resolution = cells * architecture.vae.factor();
    } else if family == Family::Sd2 && architecture.schedule.objective == Objective::Noise {
        architecture.resolution = 512;
    }
    holders.push(holder);
    Ok(Layout { architecture, holders })
}

/// A network in a file or a folder of its own.
fn separate(part: Part, path: &Path) -> Result<Holder> {
    let found = match path.is_dir() {
        true => folder::part(path, part)
            .transpose()
            .unwrap_or_else(|| folder::network(path, part))
            .map(Some)?,
        false => Holder::within(part, &TensorFile::open(path)?),
    };
    found.ok_or_else(|| {
        Error::file(
            path,
            format!("holds no {}", title(part)),
            format!("check what is given as {}", flag(part)),
        )
    })
}

/// The denoiser was trained on latents of one scale, whichever VAE makes them now.
fn vae(model: &Path, holder: &Holder, usual: &VaeConfig) -> Result<VaeConfig> {
    let own = model.join("vae/config.json");
    let own = if own.is_file() {
        configs::vae(&configs::Config::read(&own)?, usual)?
    } else {
        usual.clone()
    };
    let vae = match &holder.config {
        Some(config) => configs::vae(config, &own)?,
        None => sizes::vae(holder, &own).ok_or_else(|| partial(holder))?,
    };
    Ok(VaeConfig { scale: own.scale, shift: own.shift, ..vae })
}

fn text(holders: &[Holder], usual: &Architecture) -> Result<TextConfig> {
    let mut text = TextConfig { is_bare: usual.is_depth(), ..usual.text.clone() };
    for holder in holders {
        match (holder.part, &holder.config) {
            (Part::Clip(index), Some(config)) => {
                text.clips[index] = configs::clip(config, &text.clips[index])?
            }
            (Part::Clip(index), None) => {
                text.clips[index] = sizes::clip(holder, &text.clips[index], usual.family)
                    .ok_or_else(|| partial(holder))?;
            }
            (_, config) => {
                config.as_ref().map_or(Ok(()), configs::check_t5)?;
                let t5 = text.t5.insert(sizes::t5(holder).ok_or_else(|| partial(holder))?);
                t5.tokens /= if usual.is_schnell() { 2 } else { 1 };
            }
        }
    }
    Ok(text)
}

fn partial(holder: &Holder) -> Error {
    let cause = format!("lacks layers that its {} must have", title(holder.part));
    Error::file(holder.path(), cause, "check that it is the right file, and whole")
}

fn incomplete(path: &Path, family: Family, missing: &[Part]) -> Error {
    let source = |part: &Part| match (part, family) {
        (Part::Vae, Family::Flux) => {
            "give `ae.safetensors`, from black-forest-labs/FLUX.1-schnell on Hugging Face, as --vae"
        }
        (Part::Clip(_), Family::Flux) => {
            "give `clip_l.safetensors`, from comfyanonymous/flux_text_encoders, as --clip-l"
        }
        (Part::T5, _) => {
            "give `t5xxl_fp16.safetensors`, from comfyanonymous/flux_text_encoders, as --t5"
        }
        (Part::Vae, Family::Sdxl) => "give one as --vae, such as stabilityai/sdxl-vae",
        (Part::Vae, _) => "give one as --vae, such as stabilityai/sd-vae-ft-mse",
        _ => "use a checkpoint that holds its text encoders, or a whole diffusers folder",
    };
    let mut sources: Vec<_> = missing.iter().map(source).collect();
    sources.dedup();
    let titles: Vec<_> = missing.iter().map(|part| title(*part)).collect();
    Error::file(path, format!("has no {}", titles.join(" and no ")), sources.join("; "))
}

pub fn title(part: Part) -> &'static str {
    match part {
        Part::Clip(0) => "CLIP text encoder",
        Part::Clip(_) => "second text encoder",
        Part::T5 => "T5 text encoder",
        Part::Vae => "VAE",
        Part::Denoiser => "denoiser",
    }
}

fn flag(part: Part) -> &'static str {
    match part {
        Part::Clip(_) => "--clip-l",
        Part::T5 => "--t5",
        Part::Vae => "--vae",
        Part::Denoiser => "--model",
    }
}
