//! Makes a step's examples from their encodings, and measures the pictures that are held out.

use rand::RngExt;

use super::draw::{Draw, Turn};
use super::encodings::Encodings;
use super::objective::{self, Dice, Latents};
use super::{Job, timesteps};
use crate::config::LossOptions;
use crate::error::{Result, from_device};
use crate::layers::Dropout;
use crate::memory::Lora;
use crate::pipeline::passes::Example;
use crate::pipeline::{Question, Session, Task};

/// Each held-out picture is measured at these.
const TIMESTEPS: [f32; 4] = [200.0, 400.0, 600.0, 800.0];

pub fn of_step(job: &Job, encodings: &Encodings, draws: &[Draw]) -> Result<Vec<Example>> {
    let (mut examples, valid): (Vec<_>, Vec<_>) =
        draws.iter().map(|draw| of(job, encodings, draw)).collect::<Result<_>>()?;
    if job.checkpoint.architecture.is_depth() {
        // The loss is the mean over the whole batch's valid cells, however it is split.
        let each = (valid.iter().sum::<f64>() / draws.len() as f64).max(f64::MIN_POSITIVE);
        for Example { weights, .. } in &mut examples {
            let factor = weights.len() as f64 / each;
            weights
                .iter_mut()
                .filter(|weight| **weight > 0.0)
                .for_each(|weight| *weight *= factor as f32);
        }
    }
    Ok(examples)
}

/// A picture's example, and how many of its elements are within its mask.
fn of(job: &Job, encodings: &Encodings, draw: &Draw) -> Result<(Example, f64)> {
    let (config, architecture, turn) = (&job.config, &job.checkpoint.architecture, draw.turn);
    let (schedule, patches) = (&architecture.schedule, architecture.patches(draw.item.bucket));
    let timestep = timesteps::draw(schedule, config, patches, &mut turn.generator("timestep"));
    let (question, latents) = ask(job, encodings, draw)?;
    let example = objective::example(
        &config.loss,
        schedule,
        Question { timestep, ..question },
        &latents,
        &turn,
    );
    let seed = turn.generator("dropout").random_range(0..1 << 24);
    let cells: f64 = latents.mask.iter().flatten().copied().map(f64::from).sum();
    let dropout = Dropout { rates: config.adapter.dropouts(), seed };
    Ok((Example { dropout, ..example }, cells * architecture.vae.channels as f64))
}

/// Their mean squared error within their masks, with the same noise each time.
pub fn held_out_loss(
    job: &Job,
    encodings: &Encodings,
    session: &Session,
    lora: Lora,
    tick: &dyn Fn(),
) -> Result<f32> {
    let (schedule, items) = (&job.checkpoint.architecture.schedule, &job.dataset.held_out);
    let (plain, mut sum) =
        (LossOptions { guidance: job.config.loss.guidance, ..LossOptions::default() }, 0.0);
    // Only one model is loaded at a time, so some texts are read, and then their pictures measured.
    for (first, items) in (0..).step_by(HELD).zip(items.chunks(HELD)) {
        let draw = |(place, item)| {
            let turn = Turn { seed: job.config.seed, step: 0, place };
            Draw { item, turn, view: item.middle(), caption: job.plain_caption(item) }
        };
        let draws: Vec<_> = (first..).zip(items).map(draw).collect();
        let mut asked =
            draws.iter().map(|draw| ask(job, encodings, draw)).collect::<Result<Vec<_>>>()?;
        if job.adapters.text_start().is_some() {
            let passes = session.load_trained(Task::ReadText, lora.values, tick);
            for (question, _) in &mut asked {
                question.text = passes
                    .read_text(Some(lora), question.text.tokens.clone())
                    .map_err(from_device)?;
            }
        }
        let passes = session.load_trained(Task::Denoise, lora.values, tick);
        let run = passes.executor.start(Some(lora));
        for (draw, (question, latents)) in draws.iter().zip(asked) {
            for timestep in TIMESTEPS {
                let question = Question { timestep, ..question.clone() };
                let example = objective::example(&plain, schedule, question, &latents, &draw.turn);
                sum += example.loss(&passes.denoise(&run, &example.question).map_err(from_device)?);
            }
        }
    }
    Ok((sum / (items.len() * TIMESTEPS.len()) as f64) as f32)
}

/// The held-out pictures whose encodings are in memory at a time.
pub const HELD: usize = 16;

/// A question that lacks its timestep, and latents: drawn from the VAE's posterior, or for depth
/// its means.
fn ask(job: &Job, encodings: &Encodings, draw: &Draw) -> Result<(Question, Latents)> {
    let (Draw { item, turn, view, caption }, architecture) = (draw, &job.checkpoint.architecture);
    let ((moments, mask), channels) = (encodings.picture(item, *view)?, architecture.vae.channels);
    let cells = moments
        .chunks(2 * channels)
        .flat_map(|cell| cell[..channels].iter().zip(&cell[channels..]));
    let draws = turn.normal("posterior", moments.len() / 2);
    let (values, picture) = match architecture.is_depth() {
        true => cells.map(|(depth, picture)| (*depth, *picture)).unzip(),
        false => (
            cells.zip(draws).map(|((mean, deviation), draw)| mean + deviation * draw).collect(),
            Vec::new(),
        ),
    };
    let latents = Latents {
        values,
        cells: architecture.cells(item.bucket),
        mask,
        is_regularization: job.folders[item.folder].regularization,
    };
    let question = Question::new(item.bucket, encodings.text(caption)?);
    Ok((Question { picture, original: item.size, crop: item.cut(*view), ..question }, latents))
}
