//! Drawing pictures.

pub mod depth;
mod sampler;

use image::RgbImage;

use self::sampler::Route;
pub use self::sampler::blend;
use crate::config::{SampleConfig, Sampler};
use crate::data::{Size, picture};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::memory::Lora;
use crate::models::{Architecture, Family};
use crate::pipeline::{Question, Session, Task, Text};
use crate::random;
use crate::weights::Tokenizer;

/// One picture to draw. What is `None` is as suits the model.
#[derive(Clone)]
pub struct Drawing {
    pub prompt: String,
    /// What guidance pushes away from.
    pub negative: Option<String>,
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
        let steps = if architecture.is_schnell() { 4 } else { SampleConfig::STEPS };
        Self {
            prompt: prompt.into(),
            negative: None,
            size,
            steps,
            guidance: None,
            sampler: None,
            seed,
            noise: None,
        }
    }

    /// How hard to push away from a second answer, if one is needed. FLUX is told its guidance.
    pub fn push(&self, architecture: &Architecture) -> Option<f32> {
        let guidance = self.guidance.unwrap_or(architecture.guidance());
        (architecture.family != Family::Flux && guidance != 1.0).then_some(guidance)
    }
}

/// Draws each picture, loading the text encoders once for all, then the denoiser, then the decoder.
pub fn draw(
    session: &Session,
    tokenizer: &Tokenizer,
    lora: Lora,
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
    lora: Lora,
    drawings: &[Drawing],
    tick: &dyn Fn(),
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<RgbImage>> {
    let texts = read(session, tokenizer, lora, drawings, tick)?;
    let all_latents = denoise(session, lora, drawings, texts, tick, progress)?;
    let passes = session.load(Task::Decode, tick);
    let decode = |(drawing, latents): (&Drawing, Vec<f32>)| {
        let pixels = passes.decode(drawing.size, &latents).map_err(from_device)?;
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
fn read(
    session: &Session,
    tokenizer: &Tokenizer,
    lora: Lora,
    drawings: &[Drawing],
    tick: &dyn Fn(),
) -> Result<Vec<(Text, Option<Text>)>> {
    let passes = session.load_trained(Task::ReadText, lora.values, tick);
    let architecture = &passes.checkpoint.architecture;
    let read = |text: &str| {
        passes
            .read_text(Some(lora), tokenizer.encode(&architecture.text, text))
            .map_err(from_device)
    };
    let both = |drawing: &Drawing| {
        let prompt = read(&drawing.prompt)?;
        let negative = match (&drawing.negative, drawing.push(architecture)) {
            (_, None) => None,
            // SDXL learned to draw without a prompt from zeros.
            (None, _) if architecture.family == Family::Sdxl => Some(Text {
                context: vec![0.0; prompt.context.len()],
                pooled: vec![0.0; prompt.pooled.len()],
                ..Text::default()
            }),
            (negative, _) => Some(read(negative.as_deref().unwrap_or_default())?),
        };
        Ok((prompt, negative))
    };
    drawings.iter().map(both).collect()
}

fn denoise(
    session: &Session,
    lora: Lora,
    drawings: &[Drawing],
    texts: Vec<(Text, Option<Text>)>,
    tick: &dyn Fn(),
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<Vec<f32>>> {
    let passes = session.load_trained(Task::Denoise, lora.values, tick);
    let (architecture, run) = (&passes.checkpoint.architecture, passes.executor.start(Some(lora)));
    let (mut done, total) = (0, drawings.iter().map(|drawing| drawing.steps).sum());
    let one = |(drawing, (prompt, negative)): (&Drawing, (Text, Option<Text>))| {
        let normal = |purpose, place: &[usize]| {
            random::normal(
                &mut random::generator(drawing.seed, purpose, place),
                architecture.latents(drawing.size),
            )
        };
        let guidance = drawing.guidance.unwrap_or(architecture.guidance());
        let sampler = drawing.sampler.unwrap_or(if architecture.family == Family::Flux {
            Sampler::Euler
        } else {
            Sampler::Ddim
        });
        let route = Route::new(
            &architecture.schedule,
            sampler,
            drawing.steps,
            architecture.patches(drawing.size),
        );
        let start = drawing.noise.clone().unwrap_or_else(|| normal("picture", &[]));
        let ask = |noisy: Vec<f32>, timestep: f32| {
            let question = Question {
                noisy,
                timestep,
                guidance,
                ..Question::new(drawing.size, prompt.clone())
            };
            let mut answer = passes.denoise(&run, &question)?;
            if let Some(text) = negative.clone() {
                let (plain, guidance) =
                    (passes.denoise(&run, &Question { text, ..question })?, f64::from(guidance));
                answer = blend((guidance, 1.0 - guidance), &answer, &plain);
            }
            done += 1;
            progress(done, total);
            Ok(answer)
        };
        route.follow(&start, |step| normal("ancestral", &[step]), ask).map_err(from_device)
    };
    drawings.iter().zip(texts).map(one).collect()
}
