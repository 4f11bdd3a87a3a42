//! One picture from a prompt.

use std::path::{Path, PathBuf};

use image::RgbImage;

use crate::adapters::{Trainable, transpose};
use crate::checkpoint::{Checkpoint, Tokenizer, lora};
use crate::config::{MAX_REFERENCES, MAX_SIDE, SampleConfig, check_range, check_side, word};
use crate::containers::TensorFile;
use crate::data::{picture, reference};
use crate::diffusion::Schedule;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families::{Architecture, Guidance, Preset};
use crate::job::state::trained;
use crate::models::Size;
use crate::planner::{Shape, Task, Workload};
use crate::sample::references::{self, Fitted};
use crate::sample::{self, Drawing};
use crate::session::{Request, Session};
use crate::{cancel, files};

pub fn run(config: &SampleConfig, report: &dyn Fn(Event)) -> Result {
    let model_files = config.model_options.files();
    let inputs = [Some(&*config.model), config.lora.as_deref(), config.noise.as_deref()]
        .into_iter()
        .flatten();
    let others = model_files.iter().chain(&config.references).map(PathBuf::as_path);
    let inputs: Vec<_> = inputs.chain(others).collect();
    files::check_writable(&config.out, &inputs)?;
    if !config.out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) {
        return Err(Error::file(&config.out, "is not the name of a PNG file", "end it in .png"));
    }
    let pictures = draw(config, &[&config.prompt], report)?;
    cancel::check()?;
    picture::write_png(&config.out, &pictures[0])?;
    report(Event::Saved { path: config.out.clone() });
    Ok(())
}

/// Draws each of `prompts` in place of the config's own, with seeds that count up from its seed.
pub fn draw(
    config: &SampleConfig,
    prompts: &[&str],
    report: &dyn Fn(Event),
) -> Result<Vec<RgbImage>> {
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

    let mut checkpoint = Checkpoint::open(&config.model, &config.model_options, report)?;
    checkpoint.refuse_depth()?;
    let texts = || prompts.iter().copied().chain(config.negative_prompt.as_deref());
    let tokenizer = Tokenizer::of(&checkpoint, report)?;
    if config.model_options.max_tokens.is_none() {
        let longest =
            texts().map(|text| tokenizer.count(&checkpoint.architecture, text)).max().unwrap_or(0);
        checkpoint.fit_prompt(longest);
    }
    let architecture = &checkpoint.architecture;
    tokenizer.report_cuts(architecture, texts(), report);
    check_sampling_options(config, architecture, report)?;

    let references = read_references(config, architecture)?;
    let usual = references.first().map_or([architecture.resolution; 2], Fitted::size);
    let size = config.size.map_or(usual, |(width, height)| [height, width]);
    for side in size {
        check_side("a side of --size", side, architecture.side_multiple())?;
    }
    let noise =
        config.noise.as_deref().map(|path| read_noise(path, architecture, size, 1)).transpose()?;
    let loaded = match &config.lora {
        Some(path) => trained::read(path, &checkpoint, config.strength == 1.0)?,
        None => lora::Loaded::default(),
    };
    loaded.notices.iter().for_each(|notice| report(Event::notice(notice)));
    let adapters = loaded.adapters.at_strength(config.strength);

    let shape = Shape::new(size, references.iter().map(Fitted::size).collect());
    let tasks = [
        (Task::EncodeText, vec![size.into()]),
        (Task::EncodeImage, Shape::for_encoder(&[], shape.references.iter().copied())),
        (Task::Denoise, vec![shape]),
        (Task::Decode, vec![size.into()]),
    ];
    let workload = Workload {
        tasks: tasks.into_iter().filter(|(_, shapes)| !shapes.is_empty()).collect(),
        held: 4 * adapters.len() as u64 + references::memory_bytes(references.iter(), architecture),
        ..Workload::new(&checkpoint, &adapters, &[], &[])
    };
    let steps = steps(config, architecture, report);
    cancel::check()?;
    let session = Session::open(Request::new(workload, &config.hardware, report), |_, _| ())?;
    let drawing = |(index, prompt): (u64, &&str)| Drawing {
        negative: config.negative_prompt.clone(),
        references: references.clone(),
        steps,
        guidance: config.guidance,
        sampler: config.sampler,
        noise: noise.clone(),
        ..Drawing::new(architecture, prompt, size, config.seed.wrapping_add(index))
    };
    let drawings: Vec<_> = (0..).zip(prompts).map(drawing).collect();
    let tick = || session.placement.heed_cancel();
    sample::draw(
        &session,
        &tokenizer,
        Trainable { adapters: &adapters, values: &loaded.values },
        &drawings,
        &tick,
    )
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
    let remarks = [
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
