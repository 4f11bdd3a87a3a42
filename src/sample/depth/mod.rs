//! Predicting depth as Marigold does.

mod colours;
mod ensemble;
mod score;

use image::imageops::{self, FilterType};
use image::{ImageBuffer, Luma, RgbImage};

pub use self::colours::coloured;
pub use self::score::Score;
use super::blend;
use super::sampler::Route;
use crate::config::Sampler;
use crate::data::{Size, picture};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::memory::Lora;
use crate::models::{Objective, Schedule};
use crate::pipeline::{Question, Session, Task, Text};
use crate::random;
use crate::weights::DepthHabits;

/// From 0, which is nearest, to 1.
pub type Prediction = ImageBuffer<Luma<f32>, Vec<f32>>;

/// The levels of noise that a latent consistency model was distilled on.
pub const DISTILLED_STEPS: usize = 50;

pub struct Predictor<'a> {
    pub session: &'a Session<'a>,
    pub lora: Lora<'a>,
    /// The empty prompt.
    pub text: Text,
    pub habits: DepthHabits,
    /// How many predictions of each picture are merged.
    pub ensemble: usize,
    pub seed: u64,
    /// Each member's starting noise, in place of the seed's.
    pub noise: Option<Vec<f32>>,
}

/// The size at which a picture is seen, with its longer side at `side` unless that is 0.
pub fn scaled(size: Size, side: usize) -> Size {
    if side == 0 { size } else { size.map(|own| (own * side / size[0].max(size[1])).max(1)) }
}

pub fn padded(size: Size, granule: usize) -> Size {
    size.map(|side| side.next_multiple_of(granule).max(2 * granule))
}

pub fn resized<P: image::Pixel + 'static>(
    picture: &ImageBuffer<P, Vec<P::Subpixel>>,
    [height, width]: Size,
) -> ImageBuffer<P, Vec<P::Subpixel>> {
    imageops::resize(picture, width as u32, height as u32, FilterType::Triangle)
}

impl Predictor<'_> {
    /// Each picture's depth at the picture's size. Each model is loaded once for all of them.
    pub fn predict(&self, pictures: &[RgbImage], tick: &dyn Fn()) -> Result<Vec<Prediction>> {
        let (session, architecture) =
            (self.session, &self.session.request.workload.checkpoint.architecture);
        let size = |own: &RgbImage| {
            padded([own.height(), own.width()].map(|side| side as usize), architecture.granule())
        };
        let (passes, channels) = (session.load(Task::Encode, &|| ()), architecture.vae.channels);
        let encode = |own: &RgbImage| {
            let [height, width] = size(own).map(|side| side as u32);
            let whole = RgbImage::from_fn(width, height, |x, y| {
                own[(x.min(own.width() - 1), y.min(own.height() - 1))]
            });
            let moments =
                passes.encode(size(own), &picture::to_values(&whole)).map_err(from_device)?;
            let picture =
                moments.chunks(2 * channels).flat_map(|cell| &cell[..channels]).copied().collect();
            Ok(Question { picture, ..Question::new(size(own), self.text.clone()) })
        };
        let questions = pictures.iter().map(encode).collect::<Result<Vec<_>>>()?;
        drop(passes);

        let passes = session.load(Task::Denoise, &|| ());
        let run = passes.executor.start(Some(self.lora));
        let member = |question: &Question, member: usize| {
            let count = question.picture.len();
            let normal = |step: usize| {
                random::normal(&mut random::generator(self.seed, "depth", &[member, step]), count)
            };
            let start = self
                .noise
                .as_ref()
                .map_or_else(|| normal(0), |all| all[member * count..][..count].into());
            let ask = |noisy, timestep| {
                tick();
                passes
                    .denoise(&run, &Question { noisy, timestep, ..question.clone() })
                    .map_err(from_device)
            };
            let (schedule, steps) = (&architecture.schedule, self.habits.steps);
            match self.habits.is_distilled {
                true => leap(schedule, steps, start, normal, ask),
                false => Route::new(schedule, Sampler::Ddim, steps, 0).follow(&start, normal, ask),
            }
        };
        let members =
            |question| (0..self.ensemble).map(|number| member(question, number)).collect();
        let all_latents = questions.iter().map(members).collect::<Result<Vec<Vec<_>>>>()?;
        drop(run);
        drop(passes);

        let passes = session.load(Task::Decode, &|| ());
        let merge = |(own, members): (&RgbImage, Vec<Vec<f32>>)| {
            let decode = |latents: &Vec<f32>| {
                let pixels = passes.decode(size(own), latents).map_err(from_device)?;
                if !pixels.iter().all(|value| value.is_finite()) {
                    return Err(Error::new(
                        ErrorKind::Unsound,
                        "the depth is not finite",
                        "try --precision f32, or check the model",
                    ));
                }
                let rows = pixels.chunks(3 * size(own)[1]).take(own.height() as usize);
                let pixels = rows.flat_map(|row| row.chunks(3).take(own.width() as usize));
                Ok(pixels
                    .map(|pixel| 0.5 + 0.5 * (pixel.iter().sum::<f32>() / 3.0).clamp(-1.0, 1.0))
                    .collect())
            };
            let merged = ensemble::merge(members.iter().map(decode).collect::<Result<_>>()?);
            Ok(Prediction::from_raw(own.width(), own.height(), merged)
                .expect("each pixel has a depth"))
        };
        pictures.iter().zip(all_latents).map(merge).collect()
    }
}

/// A latent consistency model's sampler (Luo et al., 2023): each step leaps to a clean result, and
/// the next starts from that with `fresh` noise.
fn leap(
    schedule: &Schedule,
    steps: usize,
    mut x: Vec<f32>,
    fresh: impl Fn(usize) -> Vec<f32>,
    ask: impl Fn(Vec<f32>, f32) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    for step in 0..steps {
        let level = DISTILLED_STEPS - step * DISTILLED_STEPS / steps;
        let timestep = (level * Schedule::STEPS / DISTILLED_STEPS - 1) as f32;
        let (a, b) = schedule.mix(timestep);
        if step > 0 {
            x = blend((a, b), &x, &fresh(step));
        }
        let to_clean =
            if schedule.objective == Objective::Velocity { (a, -b) } else { (1.0 / a, -b / a) };
        let (clean, time) =
            (blend(to_clean, &x, &ask(x.clone(), timestep)?), 10.0 * f64::from(timestep));
        x = blend((time / time.hypot(0.5), 0.25 / (time * time + 0.25)), &clean, &x);
    }
    Ok(x)
}
