//! Drawing pictures.

mod ddim;

use image::RgbImage;

use crate::data::{Size, picture};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::memory::Lora;
use crate::pipeline::passes::Question;
use crate::pipeline::{Session, Task};
use crate::random;

/// One picture to draw, from the text encoder's states.
pub struct Drawing {
    pub prompt: Vec<f32>,
    /// Those of the empty prompt, which guidance pushes away from.
    pub empty: Vec<f32>,
    pub size: Size,
    pub steps: usize,
    pub guidance: Option<f32>,
    pub seed: u64,
}

/// Draws each picture, loading the denoiser once for all and then the decoder.
pub fn draw(
    session: &Session,
    lora: Lora,
    drawings: &[Drawing],
    tick: &dyn Fn(),
) -> Result<Vec<RgbImage>> {
    let architecture = &session.request.workload.checkpoint.architecture;
    let cells = |drawing: &Drawing| drawing.size.map(|side| side / architecture.vae.factor());
    let (mut done, total) = (0, drawings.iter().map(|drawing| drawing.steps).sum());

    let passes = session.load(Task::Denoise, tick);
    let run = passes.executor.start(Some(lora));
    let mut all_latents = Vec::new();
    for drawing in drawings {
        let (size, guidance) =
            (cells(drawing), drawing.guidance.unwrap_or(architecture.guidance()));
        let start = random::normal(
            &mut random::generator(drawing.seed, "picture", &[]),
            size[0] * size[1] * architecture.vae.channels,
        );
        let latents =
            ddim::sample(&architecture.schedule, drawing.steps, start, |noisy, timestep| {
                let ask = |text: &[f32]| {
                    passes.denoise(
                        &run,
                        &Question {
                            size,
                            noisy: noisy.into(),
                            timestep: timestep as f32,
                            text: text.into(),
                        },
                    )
                };
                let (prompted, unprompted) = (ask(&drawing.prompt)?, ask(&drawing.empty)?);
                done += 1;
                (session.request.report)(Event::progress("drawing", done, total));
                Ok(prompted
                    .iter()
                    .zip(unprompted)
                    .map(|(prompted, plain)| plain + guidance * (prompted - plain))
                    .collect())
            });
        all_latents.push(latents.map_err(from_device)?);
    }
    drop(run);
    drop(passes);

    let passes = session.load(Task::Decode, tick);
    let decode = |(drawing, latents): (&Drawing, Vec<f32>)| {
        let pixels = passes.decode(cells(drawing), &latents).map_err(from_device)?;
        if !pixels.iter().all(|value| value.is_finite()) {
            return Err(Error::new(
                ErrorKind::Unsound,
                "the picture's values are not finite",
                "try --precision f32, or check the model and the LoRA",
            ));
        }
        Ok(picture::from_values(drawing.size, &pixels))
    };
    drawings.iter().zip(all_latents).map(decode).collect()
}
