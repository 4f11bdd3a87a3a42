//! One step on given inputs, through the trainer's own code, for comparing with other trainers.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::path::{Path, PathBuf};

use lorakiln_shaders::DType;

use crate::adapters::transpose;
use crate::autograd::Part;
use crate::checkpoint::{Checkpoint, Tokenizer, lora, save};
use crate::config::{BaseLora, MAX_REFERENCES, ModelOptions, check_range};
use crate::containers::{LazyTensor, Safetensors, TensorFile};
use crate::diffusion::Example;
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::families::Architecture;
use crate::files;
use crate::hardware::Hardware;
use crate::models::{DenoiserInput, Size};
use crate::planner::{Shape, Task, Workload};
use crate::sample::references::{check_taken, of_moments};
use crate::session::{Placement, Request, Session};
use crate::train::{Gradient, LossScale};

pub struct Replay {
    pub model: PathBuf,
    pub model_options: ModelOptions,
    /// Without one, the gradient is that of the denoiser's own weights.
    pub lora: Option<PathBuf>,
    pub base_loras: Vec<BaseLora>,
    pub batch: PathBuf,
    pub out: PathBuf,
    pub hardware: Hardware,
}

/// A batch file's contents, with channels last.
struct Batch {
    size: Size,
    pixels: Vec<Vec<f32>>,
    /// The size of each reference, and its pixels for each picture.
    references: Vec<(Size, Vec<Vec<f32>>)>,
    noise: Vec<Vec<f32>>,
    timesteps: Vec<f32>,
    captions: Vec<String>,
}

pub fn run(replay: &Replay, report: &dyn Fn(Event)) -> Result {
    let model_files = replay.model_options.files();
    let inputs: Vec<_> = model_files
        .iter()
        .map(PathBuf::as_path)
        .chain([&replay.model, &replay.batch].map(PathBuf::as_path))
        .chain(replay.lora.as_deref())
        .chain(replay.base_loras.iter().map(|lora| lora.file.as_path()))
        .collect();
    files::check_writable(&replay.out, &inputs)?;
    files::check_not_within(&replay.out, &inputs)?;

    let mut checkpoint = Checkpoint::open(&replay.model, &replay.model_options, report)?;
    checkpoint.add_base_loras(&replay.base_loras, replay.lora.is_none(), report)?;
    let architecture = &checkpoint.architecture;
    let tokenizer = Tokenizer::of(&checkpoint, report)?;
    let Batch { size, pixels, references, noise, timesteps, captions } =
        Batch::read(&replay.batch, architecture)?;
    checkpoint.refuse_depth()?;
    let mut loaded = lora::Loaded::default();
    match &replay.lora {
        Some(path) => {
            loaded = lora::read(path, &checkpoint)?;
            loaded.check_trainable(path, &checkpoint.architecture)?;
            loaded.notices.iter().for_each(|notice| report(Event::notice(notice)));
        }
        None => loaded.adapters = checkpoint.models.full(|part| part == Part::Denoiser, false),
    }
    tokenizer.report_cuts(architecture, captions.iter().map(String::as_str), report);

    let count = captions.len();
    let channels = architecture.vae.channels;
    let shape = Shape::new(size, references.iter().map(|(size, _)| *size).collect());
    let workload = Workload {
        tasks: vec![
            (Task::EncodeText, vec![size.into()]),
            (Task::EncodeImage, Shape::for_encoder(&[size], shape.references.iter().copied())),
            (Task::Train, vec![shape.clone()]),
        ],
        batch: count,
        held: (4 * loaded.adapters.len()
            + 12 * (loaded.values.len() + loaded.adapters.full.largest())
            + 16 * count * shape.area()) as u64,
        ..Workload::new(&checkpoint, &loaded.adapters, &[], &[])
    };
    let announce = |request: &Request, placement: &Placement| {
        report(Event::Plan(placement.forecast(request, 1, Vec::new())))
    };
    let session = Session::open(Request::new(workload, &replay.hardware, report), announce)?;

    let pipeline = session.load(Task::EncodeText, &|| ());
    let texts = captions.iter().map(|caption| {
        pipeline.encode_text(Some(loaded.lora()), tokenizer.encode(architecture, caption))
    });
    let texts = texts.collect::<Result<Vec<_>, _>>().map_err(from_device)?;
    drop(pipeline);

    let pipeline = session.load(Task::EncodeImage, &|| ());
    let encode = |size: Size, pixels: &[f32]| {
        let moments = pipeline.encode(size, pixels).map_err(from_device)?;
        Ok(of_moments(architecture, size, &moments))
    };
    let latents = pixels.iter().map(|pixels| Ok(encode(size, pixels)?.latents));
    let latents = latents.collect::<Result<Vec<_>>>()?;
    let shown =
        |place: usize| references.iter().map(|(size, all)| encode(*size, &all[place])).collect();
    let references = (0..count).map(shown).collect::<Result<Vec<_>>>()?;
    drop(pipeline);

    let parts = latents.iter().zip(noise).zip(timesteps).zip(texts).zip(references);
    let examples: Vec<_> = parts
        .map(|((((latents, noise), timestep), text), references)| {
            Example::noised(
                &architecture.schedule,
                DenoiserInput { timestep, references, ..DenoiserInput::new(size, text) },
                latents,
                &noise,
            )
        })
        .collect();
    let mut gradient_values = vec![0.0; loaded.adapters.len()];
    let gradient = Gradient::of(
        &session.load(Task::Train, &|| ()),
        loaded.lora(),
        &examples,
        &mut LossScale::default(),
        &mut gradient_values,
    )?;

    let [height, width] = architecture.cells(size);
    let pictures = |key: &str, all: &[Vec<f32>]| {
        let values: Vec<f32> =
            all.iter().flat_map(|picture| transpose(picture, channels)).collect();
        entry(key, &[count, channels, height, width], values)
    };
    let mut entries = vec![
        pictures("latents", &latents),
        pictures("prediction", &gradient.predictions),
        entry("loss", &[], vec![gradient.loss]),
    ];
    // The states of an encoder that no step runs are written too, so that they can be compared.
    if !architecture.networks.context_encoder().is_trainable() {
        let texts = || examples.iter().map(|example| &example.input.text);
        let networks = &architecture.networks;
        let tokens = texts().map(|text| networks.context_tokens(text)).max().unwrap_or(0);
        let [_, width] = networks.context();
        let padded = texts().map(|text| text.context.iter().copied().chain(repeat(0.0)));
        let states = padded.flat_map(|states| states.take(tokens * width)).collect();
        entries.push(entry("text", &[count, tokens, width], states));
    }
    let gradients = loaded.as_in_file(&gradient_values);
    entries.extend(
        gradients.map(|(key, shape, values)| entry(&format!("{key}.grad"), &shape, values)),
    );
    for (weight, range) in &loaded.adapters.full.weights {
        let values = || save::in_file_order(weight.form, &gradient_values[range.clone()]);
        entries.push(LazyTensor::floats(
            &format!("{}.grad", weight.name),
            DType::F32,
            &weight.form.file_shape(),
            values,
        ));
    }
    files::write_with(&replay.out, |file| Safetensors::new(entries, &BTreeMap::new()).write(file))?;
    report(Event::Saved { path: replay.out.clone() });
    Ok(())
}

fn entry<'a>(key: &str, shape: &[usize], values: Vec<f32>) -> LazyTensor<'a> {
    LazyTensor::floats(key, DType::F32, shape, move || values.clone())
}

impl Batch {
    fn read(path: &Path, architecture: &Architecture) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let wrong =
            |cause: &str| Error::file(path, cause, "see the batch's format in docs/formats.md");
        let pixels = file.get("pixels")?;
        let noise = file.get("noise")?;
        let timesteps = file.get("timesteps")?.values();
        let factor = architecture.vae.factor();
        let channels = architecture.vae.channels;

        let &[count @ (1..), 3, height @ (1..), width @ (1..)] = &pixels.shape[..] else {
            return Err(wrong("does not hold `pixels` as [N, 3, H, W]"));
        };
        let side_multiple = architecture.side_multiple();
        if !(height.is_multiple_of(side_multiple) && width.is_multiple_of(side_multiple)) {
            return Err(wrong(&format!(
                "holds `pixels` whose sides are not multiples of {side_multiple}"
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
        let mut references = Vec::new();
        for key in reference_keys(&file, architecture)? {
            let reference = file.get(&key)?;
            let fits = |side: usize| side > 0 && side.is_multiple_of(side_multiple);
            match reference.shape[..] {
                [own, 3, height, width] if own == count && fits(height) && fits(width) => {
                    references.push(([height, width], pictures(reference.values(), 3)))
                }
                _ => {
                    return Err(wrong(&format!(
                        "does not hold `{key}` as [N, 3, h, w], with sides that are multiples of {side_multiple}"
                    )));
                }
            }
        }
        Ok(Self {
            references,
            size: [height, width],
            pixels: pictures(pixels.values(), 3),
            noise: pictures(noise.values(), channels),
            timesteps,
            captions,
        })
    }
}

/// `reference.0`, `reference.1` and so on, as many as the file has.
fn reference_keys(file: &TensorFile, architecture: &Architecture) -> Result<Vec<String>> {
    let count = file.keys().filter(|key| key.starts_with("reference.")).count();
    check_range("the number of a batch's references", count, 0..=MAX_REFERENCES)?;
    if count > 0 {
        check_taken(architecture, "a batch's `reference.0`")?;
    }
    Ok((0..count).map(|number| format!("reference.{number}")).collect())
}
