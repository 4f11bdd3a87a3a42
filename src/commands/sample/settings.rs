//! Checks a picture's settings, and makes its drawing of them.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::adapters::transpose;
use crate::config::{
    BaseLora, MAX_REFERENCES, MAX_SIDE, SampleConfig, check_range, check_side, word,
};
use crate::containers::TensorFile;
use crate::data::reference;
use crate::diffusion::Schedule;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families::{Architecture, Guidance, Preset};
use crate::files;
use crate::models::Size;
use crate::sample::references::{self, Fitted};
use crate::sample::{Drawing, syntax};

/// How deep within its folder a prompt's LoRA may lie.
const MAX_DEPTH: usize = 8;

/// The config, once it is checked, with the LoRAs of its prompt among its base LoRAs.
pub fn checked(config: &SampleConfig, report: &dyn Fn(Event)) -> Result<SampleConfig> {
    check_range("--steps", config.steps, 1..=Schedule::STEPS)?;
    check_range("--guidance", config.guidance.unwrap_or(0.0), 0.0..=100.0)?;
    check_range("--strength", config.strength, -10.0..=10.0)?;
    check_range("the number of references", config.references.len(), 0..=MAX_REFERENCES)?;
    if let Some(side) = config.reference_resolution {
        check_range("--reference-resolution", side, 16..=MAX_SIDE)?;
        if config.references.is_empty() {
            return Err(Error::input(
                "--reference-resolution has nothing to shrink",
                "add --reference",
            ));
        }
    }
    if config.lora.is_none() && config.strength != 1.0 {
        return Err(Error::input("--strength has no LoRA to scale", "add --lora"));
    }

    let mut checked = config.clone();
    if !config.prompt_syntax {
        if let Some(used) = texts(config).find_map(syntax::first_use) {
            report(Event::notice(format!(
                "`{used}` is read as plain words; --prompt-syntax honours weights and LoRAs in a prompt"
            )));
        }
        return Ok(checked);
    }
    if config.negative_prompt.as_ref().is_some_and(|text| !syntax::split_loras(text).1.is_empty()) {
        return Err(Error::input(
            "the negative prompt names a LoRA",
            "put it in the prompt, at a negative strength",
        ));
    }
    let (prompt, named) = syntax::split_loras(&config.prompt);
    checked.prompt = prompt;
    for (name, strength) in named {
        if loras(&checked).any(|lora| lora.file.file_stem().is_some_and(|stem| stem == name)) {
            report(Event::notice(format!(
                "the prompt's LoRA `{name}` is given already, and is applied only once"
            )));
            continue;
        }
        let strength = strength.map_or(Ok(1.0), str::parse).map_err(|_| {
            let cause = format!("the strength of the prompt's LoRA `{name}` is not one number");
            Error::input(cause, format!("write it as <lora:{name}:0.8>"))
        })?;
        checked
            .base_loras
            .push(BaseLora::new(find_lora(name, config.lora_folder.as_deref())?, strength));
    }
    Ok(checked)
}

/// Its prompt, and any negative.
pub fn texts(config: &SampleConfig) -> impl Iterator<Item = &str> {
    [config.prompt.as_str()].into_iter().chain(config.negative_prompt.as_deref())
}

/// All its LoRAs, in the order in which they are applied.
pub fn loras(config: &SampleConfig) -> impl Iterator<Item = BaseLora> {
    let last = config.lora.iter().map(|file| BaseLora::new(file, config.strength));
    config.base_loras.iter().cloned().chain(last)
}

/// The nearest file in `folder` that has this name.
fn find_lora(name: &str, folder: Option<&Path>) -> Result<PathBuf> {
    let (folder, depth) = folder.map_or((Path::new("."), 1), |folder| (folder, MAX_DEPTH));
    let entries = WalkDir::new(folder)
        .max_depth(depth)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .flatten();
    let is_named = |path: &Path| {
        path.file_stem().is_some_and(|stem| stem == name)
            && ["safetensors", "pt", "ckpt"].contains(&files::extension(path).as_str())
    };
    let found = entries.filter(|entry| is_named(entry.path())).min_by_key(walkdir::DirEntry::depth);
    found.map(walkdir::DirEntry::into_path).ok_or_else(|| {
        let cause = format!("has no `{name}.safetensors`, which the prompt names");
        Error::file(folder, cause, "give the folder of your LoRAs as --lora-dir")
    })
}

pub fn drawing(
    config: &SampleConfig,
    architecture: &Architecture,
    report: &dyn Fn(Event),
) -> Result<Drawing> {
    check_sampling_options(config, architecture, report)?;
    let references = read_references(config, architecture)?;
    let usual = references.first().map_or([architecture.resolution; 2], Fitted::size);
    let size = config.size.map_or(usual, |(width, height)| [height, width]);
    for side in size {
        check_side("a side of --size", side, architecture.side_multiple())?;
    }
    let noise =
        config.noise.as_deref().map(|path| read_noise(path, architecture, size, 1)).transpose()?;
    Ok(Drawing {
        negative: config.negative_prompt.clone(),
        has_weights: config.prompt_syntax,
        references,
        steps: steps(config, architecture, report),
        guidance: config.guidance,
        sampler: config.sampler,
        noise,
        ..Drawing::new(architecture, &config.prompt, size, config.seed)
    })
}

fn read_references(config: &SampleConfig, architecture: &Architecture) -> Result<Vec<Fitted>> {
    if !config.references.is_empty() {
        references::check_taken(architecture, "--reference")?;
    }
    let max_area = config.reference_resolution.map_or(reference::USUAL_AREA, |side| side * side);
    let read = |path: &PathBuf| Fitted::read(path, max_area, architecture);
    config.references.iter().map(read).collect()
}

/// The config's steps, or the model's own where the config leaves them open.
fn steps(config: &SampleConfig, architecture: &Architecture, report: &dyn Fn(Event)) -> usize {
    let own = architecture.networks.sampling_steps();
    if !config.prefers_model_steps || own == config.steps {
        return config.steps;
    }
    report(Event::notice(format!("taking {own} steps, as is usual for {}", architecture.name())));
    own
}

/// Refuses a sampler that the model cannot use, and reports options that have no effect on it.
fn check_sampling_options(
    config: &SampleConfig,
    architecture: &Architecture,
    report: &dyn Fn(Event),
) -> Result {
    let Preset { name, family, .. } = architecture.preset;
    if let Some(sampler) = config.sampler.filter(|sampler| !family.samplers.contains(sampler)) {
        let remedy = format!("use {}", word(family.samplers[0]));
        return Err(Error::input(format!("--sampler {} is not for {name}", word(sampler)), remedy));
    }
    let is_classifier_free = architecture.is_classifier_free();
    let is_weighted = |text| syntax::weighted(text).iter().any(|(_, weight)| *weight != 1.0);
    let takes_weights = architecture.networks.context_encoder().first_weighted_row().is_some();
    let remarks = [
        (
            config.prompt_syntax && !takes_weights && texts(config).any(is_weighted),
            format!("weights have no effect on {name}, so their words are drawn as any others"),
        ),
        (
            architecture.schedule.guessed,
            format!("the objective is {}", architecture.schedule.describe()),
        ),
        (
            !is_classifier_free && config.negative_prompt.is_some(),
            format!("--negative has no effect on {name}, which is asked only once for each step"),
        ),
        (
            is_classifier_free && config.negative_prompt.is_some() && config.guidance == Some(1.0),
            "--negative has no effect at a guidance of 1".into(),
        ),
        (
            architecture.networks.guidance() == Guidance::Ignored && config.guidance.is_some(),
            format!("--guidance has no effect on {}", architecture.name()),
        ),
    ];
    for (applies, remark) in remarks {
        if applies {
            report(Event::notice(remark));
        }
    }
    Ok(())
}

/// `count` noises, one after another, each as [h, w, C].
pub fn read_noise(
    path: &Path,
    architecture: &Architecture,
    size: Size,
    count: usize,
) -> Result<Vec<f32>> {
    let noise = TensorFile::open(path)?.get("noise")?;
    let [height, width] = architecture.cells(size);
    let shape = [count, architecture.vae.channels, height, width];
    if noise.shape != shape {
        let cause =
            format!("holds `noise` with the shape {:?}, where {shape:?} is needed", noise.shape);
        return Err(Error::file(path, cause, "give the size that it was made for"));
    }
    Ok(noise
        .values()
        .chunks(architecture.latents(size))
        .flat_map(|noise| transpose(noise, height * width))
        .collect())
}
