//! Predicting depth as Marigold does.

mod colours;
mod ensemble;
mod score;

use image::imageops::{self, FilterType};
use image::{ImageBuffer, Luma, RgbImage};

pub use self::colours::coloured;
pub use self::score::Score;
use crate::adapters::Trainable;
use crate::checkpoint::DepthDefaults;
use crate::config::Sampler;
use crate::data::picture;
use crate::diffusion::{Trajectory, consistency};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::models::{DenoiserInput, Size, Text};
use crate::planner::Task;
use crate::random;
use crate::session::Session;

/// From 0, which is nearest, to 1.
pub type DepthImage = ImageBuffer<Luma<f32>, Vec<f32>>;

pub struct Predictor<'a> {
    pub session: &'a Session<'a>,
    pub lora: Trainable<'a>,
    /// The empty prompt.
    pub text: Text,
    pub defaults: DepthDefaults,
    /// How many predictions of each picture are merged.
    pub ensemble: usize,
    pub seed: u64,
    /// Each member's starting noise, in place of the seed's.
    pub noise: Option<Vec<f32>>,
}

/// The size at which a picture is seen, with its longer side at `side` unless that is 0.
pub fn scaled(size: Size, side: usize) -> Size {
    if side == 0 { size } else { size.map(|length| (length * side / size[0].max(size[1])).max(1)) }
}

pub fn padded(size: Size, side_multiple: usize) -> Size {
    size.map(|side| side.next_multiple_of(side_multiple).max(2 * side_multiple))
}

pub fn resized<P: image::Pixel + 'static>(
    picture: &ImageBuffer<P, Vec<P::Subpixel>>,
    [height, width]: Size,
) -> ImageBuffer<P, Vec<P::Subpixel>> {
    imageops::resize(picture, width as u32, height as u32, FilterType::Triangle)
}

impl Predictor<'_> {
    /// Each picture's depth at the picture's size. Each model is loaded once for all of them.
    pub fn predict(&self, pictures: &[RgbImage], tick: &dyn Fn()) -> Result<Vec<DepthImage>> {
        let session = self.session;
        let architecture = &self.session.request.workload.checkpoint.architecture;
        let size = |image: &RgbImage| {
            padded(
                [image.height(), image.width()].map(|side| side as usize),
                architecture.side_multiple(),
            )
        };
        let pipeline = session.load(Task::EncodeImage, &|| ());
        let channels = architecture.vae.channels;
        let encode = |image: &RgbImage| {
            let [height, width] = size(image).map(|side| side as u32);
            let whole = RgbImage::from_fn(width, height, |x, y| {
                image[(x.min(image.width() - 1), y.min(image.height() - 1))]
            });
            let moments =
                pipeline.encode(size(image), &picture::to_values(&whole)).map_err(from_device)?;
            let picture =
                moments.chunks(2 * channels).flat_map(|cell| &cell[..channels]).copied().collect();
            Ok(DenoiserInput { picture, ..DenoiserInput::new(size(image), self.text.clone()) })
        };
        let inputs = pictures.iter().map(encode).collect::<Result<Vec<_>>>()?;
        drop(pipeline);

        let pipeline = session.load(Task::Denoise, &|| ());
        let run = pipeline.executor.start(Some(self.lora));
        let member = |input: &DenoiserInput, member: usize| {
            let count = input.picture.len();
            let normal = |step: usize| {
                random::normal(&mut random::generator(self.seed, "depth", &[member, step]), count)
            };
            let start = self
                .noise
                .as_ref()
                .map_or_else(|| normal(0), |all| all[member * count..][..count].into());
            let denoise = |noisy, timestep| {
                tick();
                pipeline
                    .denoise(&run, &DenoiserInput { noisy, timestep, ..input.clone() })
                    .map_err(from_device)
            };
            let schedule = &architecture.schedule;
            let steps = self.defaults.steps;
            match self.defaults.is_distilled {
                true => consistency::sample(schedule, steps, start, normal, denoise),
                false => Trajectory::new(schedule, Sampler::Ddim, steps, 0)
                    .follow(&start, normal, denoise),
            }
        };
        let members = |input| (0..self.ensemble).map(|number| member(input, number)).collect();
        let all_latents = inputs.iter().map(members).collect::<Result<Vec<Vec<_>>>>()?;
        drop(run);
        drop(pipeline);

        let pipeline = session.load(Task::Decode, &|| ());
        let merge = |(image, members): (&RgbImage, Vec<Vec<f32>>)| {
            let decode = |latents: &Vec<f32>| {
                let pixels = pipeline.decode(size(image), latents).map_err(from_device)?;
                if !pixels.iter().all(|value| value.is_finite()) {
                    return Err(Error::new(
                        ErrorKind::Unsound,
                        "the depth is not finite",
                        "try --precision f32, or check the model",
                    ));
                }
                let rows = pixels.chunks(3 * size(image)[1]).take(image.height() as usize);
                let pixels = rows.flat_map(|row| row.chunks(3).take(image.width() as usize));
                Ok(pixels
                    .map(|pixel| 0.5 + 0.5 * (pixel.iter().sum::<f32>() / 3.0).clamp(-1.0, 1.0))
                    .collect())
            };
            let merged = ensemble::merge(members.iter().map(decode).collect::<Result<_>>()?);
            Ok(DepthImage::from_raw(image.width(), image.height(), merged)
                .expect("each pixel has a depth"))
        };
        pictures.iter().zip(all_latents).map(merge).collect()
    }
}
