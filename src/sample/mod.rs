//! Drawing pictures.

pub mod depth;
pub mod references;
pub mod syntax;

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::HashMap;
use std::rc::Rc;

use image::RgbImage;

use self::references::Fitted;
use crate::adapters::{Adapters, Trainable};
use crate::checkpoint::Tokenizer;
use crate::config::Sampler;
use crate::data::picture;
use crate::diffusion::{Trajectory, blend};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::executor::Run;
use crate::families::Architecture;
use crate::models::{DenoiserInput, Reference, Size, Text};
use crate::pipeline::Pipeline;
use crate::planner::{Shape, Task};
use crate::random;
use crate::session::Session;

/// One picture to draw. What is `None` is as suits the model.
#[derive(Clone)]
pub struct Drawing {
    pub prompt: String,
    /// What guidance pushes away from.
    pub negative: Option<String>,
    /// Whether brackets in the two weight their words.
    pub has_weights: bool,
    /// What the model is shown, with the prompt and with the negative.
    pub references: Vec<Fitted>,
    pub size: Size,
    pub steps: usize,
    pub guidance: Option<f32>,
    pub sampler: Option<Sampler>,
    pub seed: u64,
    /// The starting noise, [h, w, C], in place of the seed's.
    pub noise: Option<Vec<f32>>,
}

impl Drawing {
    pub fn new(architecture: &Architecture, prompt: &str, size: Size, seed: u64) -> Self {
        let steps = architecture.networks.sampling_steps();
        Self {
            prompt: prompt.into(),
            negative: None,
            has_weights: false,
            references: Vec::new(),
            size,
            steps,
            guidance: None,
            sampler: None,
            seed,
            noise: None,
        }
    }

    pub fn shape(&self) -> Shape {
        Shape::new(self.size, self.references.iter().map(Fitted::size).collect())
    }

    pub fn sampler(&self, architecture: &Architecture) -> Sampler {
        self.sampler.unwrap_or(architecture.family().samplers[0])
    }

    /// The scale of classifier-free guidance, if a second prediction is needed for it.
    pub fn cfg_scale(&self, architecture: &Architecture) -> Option<f32> {
        let guidance = self.guidance.unwrap_or(architecture.guidance());
        (architecture.is_classifier_free() && guidance != 1.0).then_some(guidance)
    }
}

/// Pictures that are drawn with one LoRA at one strength.
pub struct Series<'a> {
    pub adapters: &'a Adapters,
    /// Reads the LoRA's numbers, so that only one series' need be in memory.
    pub values: &'a dyn Fn() -> Result<Cow<'a, [f32]>>,
    pub drawings: &'a [Drawing],
}

/// A picture's prompt, and its negative where it needs one.
type Texts = (Rc<Text>, Option<Rc<Text>>);

/// Draws each picture with one LoRA.
pub fn draw(
    session: &Session,
    tokenizer: &Tokenizer,
    lora: Trainable,
    drawings: &[Drawing],
    tick: &dyn Fn(),
) -> Result<Vec<RgbImage>> {
    let progress = |done, total| (session.request.report)(Event::progress("drawing", done, total));
    draw_with(session, tokenizer, lora, drawings, tick, &progress)
}

/// The same, with `progress` told of the denoiser's steps so far and in all.
pub fn draw_with(
    session: &Session,
    tokenizer: &Tokenizer,
    lora: Trainable,
    drawings: &[Drawing],
    tick: &dyn Fn(),
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<RgbImage>> {
    let series = Series { adapters: lora.adapters, values: &|| Ok(lora.values.into()), drawings };
    let mut pictures = Vec::new();
    draw_series(session, tokenizer, &[series], tick, progress, &mut |picture| {
        pictures.push(picture);
        Ok(())
    })?;
    Ok(pictures)
}

/// Gives `take` each picture in turn. The text encoders are loaded once for all, then the VAE's
/// encoder if there are references, then the denoiser, then the decoder. A full fine-tune's weights
/// must be the only series.
pub fn draw_series(
    session: &Session,
    tokenizer: &Tokenizer,
    all: &[Series],
    tick: &dyn Fn(),
    progress: &dyn Fn(usize, usize),
    take: &mut dyn FnMut(RgbImage) -> Result,
) -> Result {
    let full = all.iter().find(|series| !series.adapters.full.is_empty());
    let full = full.map(|series| (series.values)()).transpose()?.unwrap_or_default();
    let drawings = || all.iter().flat_map(|series| series.drawings);

    let texts =
        encode_prompts(&session.load_to_draw(Task::EncodeText, &full, tick), tokenizer, all)?;
    let references = encode_references(session, drawings(), tick)?;
    let conditions = texts.into_iter().zip(references);
    let all_latents =
        denoise(&session.load_to_draw(Task::Denoise, &full, tick), all, conditions, progress)?;

    let pipeline = session.load(Task::Decode, tick);
    for (drawing, latents) in drawings().zip(all_latents) {
        let pixels = pipeline.decode(drawing.size, &latents).map_err(from_device)?;
        if !pixels.iter().all(|value| value.is_finite()) {
            let remedy = "try --precision f32, or check the model and the LoRA";
            return Err(Error::new(
                ErrorKind::Unsound,
                "the picture's values are not finite",
                remedy,
            ));
        }
        take(picture::from_values(drawing.size, &pixels))?;
    }
    Ok(())
}

/// Each text is encoded once, and once more for each LoRA that changes the text encoders.
fn encode_prompts(
    pipeline: &Pipeline,
    tokenizer: &Tokenizer,
    all: &[Series],
) -> Result<Vec<Texts>> {
    let architecture = &pipeline.checkpoint.architecture;
    let mut known = HashMap::<_, Rc<Text>>::new();
    let mut zeros = HashMap::new();
    let mut texts = Vec::new();
    for (number, Series { adapters, values, drawings }) in all.iter().enumerate() {
        let values = adapters.text_start().map(|_| values()).transpose()?;
        let lora = values.as_deref().map(|values| Trainable { adapters, values });
        for drawing in *drawings {
            let mut encode = |text: &str| {
                let key = (lora.map(|_| number), drawing.has_weights, text.to_owned());
                if !known.contains_key(&key) {
                    let parts = if drawing.has_weights {
                        syntax::weighted(text)
                    } else {
                        vec![(text.into(), 1.0)]
                    };
                    known.insert(
                        key.clone(),
                        encode_text(pipeline, tokenizer, lora, &parts)?.into(),
                    );
                }
                Ok::<_, Error>(known[&key].clone())
            };
            let prompt = encode(&drawing.prompt)?;
            let negative = match (&drawing.negative, drawing.cfg_scale(architecture)) {
                (_, None) => None,
                (None, _) if architecture.preset.has_zero_negative => {
                    let zeros = zeros.entry(prompt.context.len()).or_insert_with(|| {
                        Rc::new(Text {
                            context: vec![0.0; prompt.context.len()],
                            pooled: vec![0.0; prompt.pooled.len()],
                            ..Text::default()
                        })
                    });
                    Some(zeros.clone())
                }
                (negative, _) => Some(encode(negative.as_deref().unwrap_or_default())?),
            };
            texts.push((prompt, negative));
        }
    }
    Ok(texts)
}

/// Each token's states are multiplied by the weight of its part, which A1111 calls "No norm".
fn encode_text(
    pipeline: &Pipeline,
    tokenizer: &Tokenizer,
    lora: Option<Trainable>,
    parts: &[(String, f32)],
) -> Result<Text> {
    let architecture = &pipeline.checkpoint.architecture;
    let (tokens, weights) = tokenizer.encode_weighted(architecture, parts);
    let mut text = pipeline.encode_text(lora, tokens).map_err(from_device)?;
    let [_, width] = architecture.networks.context();
    for (row, weight) in text.context.chunks_mut(width).zip(weights) {
        row.iter_mut().for_each(|value| *value *= weight);
    }
    Ok(text)
}

fn encode_references<'a>(
    session: &Session,
    drawings: impl Iterator<Item = &'a Drawing>,
    tick: &dyn Fn(),
) -> Result<Vec<Vec<Reference>>> {
    // The encoder has a plan only where there are references.
    let pipeline = LazyCell::new(|| session.load(Task::EncodeImage, tick));
    let encode = |fitted: &Fitted| {
        let pixels = picture::to_values(&fitted.pixels);
        let moments = pipeline.encode(fitted.size(), &pixels).map_err(from_device)?;
        Ok(references::of_moments(&pipeline.checkpoint.architecture, fitted.size(), &moments))
    };
    drawings.map(|drawing| drawing.references.iter().map(encode).collect()).collect()
}

fn denoise(
    pipeline: &Pipeline,
    all: &[Series],
    mut conditions: impl Iterator<Item = (Texts, Vec<Reference>)>,
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<Vec<f32>>> {
    let total = all.iter().flat_map(|series| series.drawings).map(|drawing| drawing.steps).sum();
    let mut done = 0;
    let mut stepped = || {
        done += 1;
        progress(done, total);
    };
    let mut all_latents = Vec::new();
    for Series { adapters, values, drawings } in all {
        let values = values()?;
        let run = pipeline.executor.start(Some(Trainable { adapters, values: &values }));
        for (drawing, condition) in drawings.iter().zip(&mut conditions) {
            all_latents.push(latents(pipeline, &run, drawing, condition, &mut stepped)?);
        }
    }
    Ok(all_latents)
}

fn latents(
    pipeline: &Pipeline,
    run: &Run,
    drawing: &Drawing,
    ((prompt, negative), references): (Texts, Vec<Reference>),
    stepped: &mut dyn FnMut(),
) -> Result<Vec<f32>> {
    let architecture = &pipeline.checkpoint.architecture;
    let normal = |purpose, place: &[usize]| {
        random::normal(
            &mut random::generator(drawing.seed, purpose, place),
            architecture.latents(drawing.size),
        )
    };
    let guidance = drawing.guidance.unwrap_or(architecture.guidance());
    let trajectory = Trajectory::new(
        &architecture.schedule,
        drawing.sampler(architecture),
        drawing.steps,
        architecture.patches(drawing.size),
    );
    let start = drawing.noise.clone().unwrap_or_else(|| normal("picture", &[]));

    let denoise = |noisy: Vec<f32>, timestep: f32| {
        let input = DenoiserInput {
            noisy,
            references: references.clone(),
            timestep,
            guidance,
            ..DenoiserInput::new(drawing.size, Text::clone(&prompt))
        };
        let mut prediction = pipeline.denoise(run, &input)?;
        if let Some(text) = negative.as_deref().cloned() {
            let unconditional = pipeline.denoise(run, &DenoiserInput { text, ..input })?;
            let guidance = f64::from(guidance);
            prediction = blend((guidance, 1.0 - guidance), &prediction, &unconditional);
        }
        stepped();
        Ok(prediction)
    };
    trajectory.follow(&start, |step| normal("ancestral", &[step]), denoise).map_err(from_device)
}
