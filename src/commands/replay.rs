//! One step on given inputs, through the trainer's own code, for comparing with other trainers.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use lorakiln_shaders::DType;

use crate::config::{Hardware, ModelOptions};
use crate::data::Size;
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::files;
use crate::models::Architecture;
use crate::pipeline::{Placement, Question, Request, Session, Task, Workload};
use crate::train::gradient::{Gradient, LossScale, example};
use crate::weights::lora::{self, transpose};
use crate::weights::{Checkpoint, Entry, TensorFile, Tokenizer, serialize};

pub struct Replay {
    pub model: PathBuf,
    pub model_options: ModelOptions,
    pub lora: PathBuf,
    pub batch: PathBuf,
    pub out: PathBuf,
    pub hardware: Hardware,
}

/// A batch file's contents, with channels last.
struct Batch {
    size: Size,
    pixels: Vec<Vec<f32>>,
    noise: Vec<Vec<f32>>,
    timesteps: Vec<f32>,
    captions: Vec<String>,
}

pub fn run(replay: &Replay, report: &dyn Fn(Event)) -> Result {
    let inputs: Vec<_> = replay
        .model_options
        .files()
        .chain([&replay.model, &replay.lora, &replay.batch].map(PathBuf::as_path))
        .collect();
    files::check_writable(&replay.out, &inputs)?;
    let checkpoint = Checkpoint::open(&replay.model, &replay.model_options, report)?;
    let (architecture, tokenizer) = (&checkpoint.architecture, Tokenizer::of(&checkpoint, report)?);
    let Batch { size, pixels, noise, timesteps, captions } =
        Batch::read(&replay.batch, architecture)?;
    let loaded = lora::read(&replay.lora, &checkpoint)?;
    loaded.check_trainable(&replay.lora)?;
    tokenizer.report_cuts(&architecture.text, captions.iter().map(String::as_str), report);

    let (count, channels) = (captions.len(), architecture.vae.channels);
    let workload = Workload {
        batch: count,
        held: (16 * loaded.adapters.len() + 16 * count * size[0] * size[1]) as u64,
        ..Workload::new(
            &checkpoint,
            &loaded.adapters,
            &[Task::ReadText, Task::Encode, Task::Train],
            &[size],
        )
    };
    let announce = |request: &Request, placement: &Placement| {
        report(Event::Plan(placement.forecast(request, 1, Vec::new())))
    };
    let session = Session::open(Request::new(workload, &replay.hardware, report), announce)?;

    let passes = session.load(Task::ReadText, &|| ());
    let texts = captions.iter().map(|caption| {
        passes.read_text(Some(loaded.lora()), tokenizer.encode(&architecture.text, caption))
    });
    let texts = texts.collect::<Result<Vec<_>, _>>().map_err(from_device)?;
    drop(passes);
    let passes = session.load(Task::Encode, &|| ());
    let means = |moments: Vec<f32>| {
        moments.chunks(2 * channels).flat_map(|cell| &cell[..channels]).copied().collect()
    };
    let latents = pixels.iter().map(|pixels| passes.encode(size, pixels).map(means));
    let latents = latents.collect::<Result<Vec<Vec<f32>>, _>>().map_err(from_device)?;
    drop(passes);
    let parts = latents.iter().zip(noise).zip(timesteps).zip(texts);
    let examples: Vec<_> = parts
        .map(|(((latents, noise), timestep), text)| {
            example(
                &architecture.schedule,
                Question { timestep, ..Question::new(size, text) },
                latents,
                &noise,
            )
        })
        .collect();
    let gradient = Gradient::of(
        &session.load(Task::Train, &|| ()),
        loaded.lora(),
        &examples,
        &mut LossScale::default(),
    )?;

    let [height, width] = architecture.cells(size);
    let pictures = |key: &str, all: &[Vec<f32>]| {
        let values: Vec<f32> =
            all.iter().flat_map(|picture| transpose(picture, channels)).collect();
        Entry::new(key, DType::F32, &[count, channels, height, width], &values)
    };
    let mut entries = vec![
        pictures("latents", &latents),
        pictures("prediction", &gradient.answers),
        Entry::new("loss", DType::F32, &[], &[gradient.loss]),
    ];
    if architecture.text.t5.is_some() {
        let states: Vec<f32> =
            examples.iter().flat_map(|example| &example.question.text.context).copied().collect();
        let [tokens, width] = architecture.text.context();
        entries.push(Entry::new("text", DType::F32, &[count, tokens, width], &states));
    }
    let gradients = loaded.as_in_file(&gradient.values);
    entries.extend(gradients.map(|(key, shape, values)| {
        Entry::new(format!("{key}.grad"), DType::F32, &shape, &values)
    }));
    files::write(&replay.out, &serialize(&entries, HashMap::new()))?;
    report(Event::Saved { path: replay.out.clone() });
    Ok(())
}

impl Batch {
    fn read(path: &Path, architecture: &Architecture) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let wrong =
            |cause: &str| Error::file(path, cause, "see the batch's format in docs/formats.md");
        let (pixels, noise, timesteps) =
            (file.get("pixels")?, file.get("noise")?, file.get("timesteps")?.values());
        let (factor, channels) = (architecture.vae.factor(), architecture.vae.channels);
        let &[count @ (1..), 3, height @ (1..), width @ (1..)] = &pixels.shape[..] else {
            return Err(wrong("does not hold `pixels` as [N, 3, H, W]"));
        };
        let granule = architecture.granule();
        if !(height.is_multiple_of(granule) && width.is_multiple_of(granule)) {
            return Err(wrong(&format!(
                "holds `pixels` whose sides are not multiples of {granule}"
            )));
        }
        if noise.shape != [count, channels, height / factor, width / factor] {
            return Err(wrong(&format!(
                "does not hold `noise` as [N, {channels}, H ÷ {factor}, W ÷ {factor}]"
            )));
        }
        if timesteps.len() != count
            || !timesteps.iter().all(|timestep| (0.0..=1000.0).contains(timestep))
        {
            return Err(wrong(
                "does not hold one of `timesteps`, from 0 to 1000, for each picture",
            ));
        }
        let captions = file
            .metadata("captions")
            .and_then(|text| serde_json::from_str::<Vec<String>>(text).ok());
        let captions = captions.filter(|captions| captions.len() == count).ok_or_else(|| {
            wrong("lacks the metadata `captions`, a JSON list with one for each picture")
        })?;
        let pictures = |all: Vec<f32>, channels: usize| {
            all.chunks(all.len() / count)
                .map(|picture| transpose(picture, picture.len() / channels))
                .collect()
        };
        Ok(Self {
            size: [height, width],
            pixels: pictures(pixels.values(), 3),
            noise: pictures(noise.values(), channels),
            timesteps,
            captions,
        })
    }
}
