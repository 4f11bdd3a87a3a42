//! Drawing pictures.

pub mod depth;
pub mod references;

use std::cell::LazyCell;

use image::RgbImage;

use self::references::Fitted;
use crate::adapters::Trainable;
use crate::checkpoint::Tokenizer;
use crate::config::Sampler;
use crate::data::picture;
use crate::diffusion::{Trajectory, blend};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::families::Architecture;
use crate::models::{DenoiserInput, Reference, Size, Text};
use crate::planner::{Shape, Task};
use crate::random;
use crate::session::Session;

/// One picture to draw. What is `None` is as suits the model.
#[derive(Clone)]
pub struct Drawing {
    pub prompt: String,
    /// What guidance pushes away from.
    pub negative: Option<String>,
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

    /// The scale of classifier-free guidance, if a second prediction is needed for it.
    pub fn cfg_scale(&self, architecture: &Architecture) -> Option<f32> {
        let guidance = self.guidance.unwrap_or(architecture.guidance());
        (architecture.is_classifier_free() && guidance != 1.0).then_some(guidance)
    }
}

/// What one picture is drawn from.
struct Condition {
    prompt: Text,
    negative: Option<Text>,
    references: Vec<Reference>,
}

/// Draws each picture, loading the text encoders once for all, then the VAE's encoder if there are
/// references, then the denoiser, then the decoder.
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
    let texts = encode_prompts(session, tokenizer, lora, drawings, tick)?;
    let references = encode_references(session, drawings, tick)?;
    let conditions = texts
        .into_iter()
        .zip(references)
        .map(|((prompt, negative), references)| Condition { prompt, negative, references });
    let all_latents = denoise(session, lora, drawings, conditions.collect(), tick, progress)?;
    let pipeline = session.load(Task::Decode, tick);
    let decode = |(drawing, latents): (&Drawing, Vec<f32>)| {
        let pixels = pipeline.decode(drawing.size, &latents).map_err(from_device)?;
        if !pixels.iter().all(|value| value.is_finite()) {
            let remedy = "try --precision f32, or check the model and the LoRA";
            return Err(Error::new(
                ErrorKind::Unsound,
                "the picture's values are not finite",
                remedy,
            ));
        }
        Ok(picture::from_values(drawing.size, &pixels))
    };
    drawings.iter().zip(all_latents).map(decode).collect()
}

/// Each picture's prompt, and its negative where it needs one.
fn encode_prompts(
    session: &Session,
    tokenizer: &Tokenizer,
    lora: Trainable,
    drawings: &[Drawing],
    tick: &dyn Fn(),
) -> Result<Vec<(Text, Option<Text>)>> {
    let pipeline = session.load_to_draw(Task::EncodeText, lora.values, tick);
    let architecture = &pipeline.checkpoint.architecture;
    let encode = |text: &str| {
        pipeline.encode_text(Some(lora), tokenizer.encode(architecture, text)).map_err(from_device)
    };
    let both = |drawing: &Drawing| {
        let prompt = encode(&drawing.prompt)?;
        let negative = match (&drawing.negative, drawing.cfg_scale(architecture)) {
            (_, None) => None,

            (None, _) if architecture.preset.has_zero_negative => Some(Text {
                context: vec![0.0; prompt.context.len()],
                pooled: vec![0.0; prompt.pooled.len()],
                ..Text::default()
            }),
            (negative, _) => Some(encode(negative.as_deref().unwrap_or_default())?),
        };
        Ok((prompt, negative))
    };
    drawings.iter().map(both).collect()
}

fn encode_references(
    session: &Session,
    drawings: &[Drawing],
    tick: &dyn Fn(),
) -> Result<Vec<Vec<Reference>>> {
    // The encoder has a plan only where there are references.
    let pipeline = LazyCell::new(|| session.load(Task::EncodeImage, tick));
    let encode = |fitted: &Fitted| {
        let pixels = picture::to_values(&fitted.pixels);
        let moments = pipeline.encode(fitted.size(), &pixels).map_err(from_device)?;
        Ok(references::of_moments(&pipeline.checkpoint.architecture, fitted.size(), &moments))
    };
    drawings.iter().map(|drawing| drawing.references.iter().map(encode).collect()).collect()
}

fn denoise(
    session: &Session,
    lora: Trainable,
    drawings: &[Drawing],
    conditions: Vec<Condition>,
    tick: &dyn Fn(),
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<Vec<f32>>> {
    let pipeline = session.load_to_draw(Task::Denoise, lora.values, tick);
    let architecture = &pipeline.checkpoint.architecture;
    let run = pipeline.executor.start(Some(lora));
    let mut done = 0;
    let total = drawings.iter().map(|drawing| drawing.steps).sum();

    let latents_of = |(drawing, condition): (&Drawing, Condition)| {
        let Condition { prompt, negative, references } = condition;
        let normal = |purpose, place: &[usize]| {
            random::normal(
                &mut random::generator(drawing.seed, purpose, place),
                architecture.latents(drawing.size),
            )
        };
        let guidance = drawing.guidance.unwrap_or(architecture.guidance());
        let sampler = drawing.sampler.unwrap_or(architecture.family().samplers[0]);
        let trajectory = Trajectory::new(
            &architecture.schedule,
            sampler,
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
                ..DenoiserInput::new(drawing.size, prompt.clone())
            };
            let mut prediction = pipeline.denoise(&run, &input)?;
            if let Some(text) = negative.clone() {
                let unconditional = pipeline.denoise(&run, &DenoiserInput { text, ..input })?;
                let guidance = f64::from(guidance);
                prediction = blend((guidance, 1.0 - guidance), &prediction, &unconditional);
            }
            done += 1;
            progress(done, total);
            Ok(prediction)
        };
        trajectory.follow(&start, |step| normal("ancestral", &[step]), denoise).map_err(from_device)
    };
    drawings.iter().zip(conditions).map(latents_of).collect()
}
