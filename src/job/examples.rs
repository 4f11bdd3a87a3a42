//! Makes a step's examples from their encodings, and measures the pictures that are held out.

use std::ops::Range;

use rand::RngExt;

use super::Job;
use super::encodings::Encodings;
use crate::adapters::{Dropout, Trainable};
use crate::config::LossOptions;
use crate::data::{BatchItem, SampleGenerator};
use crate::diffusion::{Example, Generator, Latents, timesteps};
use crate::error::{Result, from_device};
use crate::models::DenoiserInput;
use crate::planner::Task;
use crate::session::Session;

/// Each held-out picture is measured at these.
const TIMESTEPS: [f32; 4] = [200.0, 400.0, 600.0, 800.0];

pub fn of_step(job: &Job, encodings: &Encodings, batch: &[BatchItem]) -> Result<Vec<Example>> {
    let (mut examples, valid): (Vec<_>, Vec<_>) =
        batch.iter().map(|picture| of(job, encodings, picture)).collect::<Result<_>>()?;
    if job.checkpoint.architecture.is_depth() {
        // The loss is the mean over the whole batch's valid cells, however it is split.
        let each = (valid.iter().sum::<f64>() / batch.len() as f64).max(f64::MIN_POSITIVE);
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

/// The places of a batch whose encodings are needed for the examples of `share`.
pub fn needed_for(job: &Job, share: Range<usize>) -> Range<usize> {
    if job.checkpoint.architecture.is_depth() { 0..job.config.batch } else { share }
}

/// The examples of some places of a `batch`, as [`of_step`] gives them for all.
pub fn of_share(
    job: &Job,
    encodings: &Encodings,
    batch: &[BatchItem],
    share: Range<usize>,
) -> Result<Vec<Example>> {
    let needed = needed_for(job, share.clone());
    let examples = of_step(job, encodings, &batch[needed.clone()])?;
    Ok(examples.into_iter().skip(share.start - needed.start).take(share.len()).collect())
}

/// The mean loss that predicting zeros would have.
pub fn loss_of_zeros(examples: &[Example]) -> f64 {
    examples.iter().map(Example::loss_of_zeros).sum::<f64>() / examples.len() as f64
}

/// A picture's example, and how many of its elements are within its mask.
fn of(job: &Job, encodings: &Encodings, picture: &BatchItem) -> Result<(Example, f64)> {
    let config = &job.config;
    let architecture = &job.checkpoint.architecture;
    let generator = picture.generator;
    let schedule = &architecture.schedule;
    let patches = architecture.patches(picture.item.bucket);
    let timestep = timesteps::draw(schedule, config, patches, &mut generator.generator("timestep"));
    let (input, latents) = input_and_latents(job, encodings, picture)?;
    let example = Example::drawn(
        &config.loss,
        schedule,
        DenoiserInput { timestep, ..input },
        &latents,
        &generator,
    );

    let seed = generator.generator("dropout").random_range(0..1 << 24);
    let cells: f64 = latents.mask.iter().flatten().copied().map(f64::from).sum();
    let dropout = Dropout { rates: config.adapter.dropouts(), seed };
    Ok((Example { dropout, ..example }, cells * architecture.vae.channels as f64))
}

/// What the held-out pictures at these `places` add to the mean squared error of all, within their
/// masks and with the same noise each time.
pub fn held_out_loss(
    job: &Job,
    encodings: &Encodings,
    session: &Session,
    lora: Trainable,
    places: Range<usize>,
    tick: &dyn Fn(),
) -> Result<f32> {
    let schedule = &job.checkpoint.architecture.schedule;
    let items = &job.dataset.held_out;
    let plain = LossOptions { guidance: job.config.loss.guidance, ..LossOptions::default() };
    let mut sum = 0.0;
    // Only one model is loaded at a time, so some texts are read, and then their pictures measured.
    for (first, items) in
        places.clone().step_by(HELD_OUT_GROUP).zip(items[places].chunks(HELD_OUT_GROUP))
    {
        let picture = |(place, item)| {
            let generator = SampleGenerator { seed: job.config.seed, step: 0, place };
            BatchItem {
                item,
                generator,
                augmentation: item.fixed_crop(),
                caption: item.plain_caption(&job.folders),
            }
        };
        let batch: Vec<_> = (first..).zip(items).map(picture).collect();
        let mut prepared = batch
            .iter()
            .map(|picture| input_and_latents(job, encodings, picture))
            .collect::<Result<Vec<_>>>()?;
        if job.adapters.text_start().is_some() {
            let pipeline = session.load_trained(Task::EncodeText, lora.values, tick);
            for (input, _) in &mut prepared {
                input.text = pipeline
                    .encode_text(Some(lora), input.text.tokens.clone())
                    .map_err(from_device)?;
            }
        }
        let pipeline = session.load_trained(Task::Denoise, lora.values, tick);
        let run = pipeline.executor.start(Some(lora));
        for (picture, (input, latents)) in batch.iter().zip(prepared) {
            for timestep in TIMESTEPS {
                let input = DenoiserInput { timestep, ..input.clone() };
                let example = Example::drawn(&plain, schedule, input, &latents, &picture.generator);
                let prediction = pipeline.denoise(&run, &example.input).map_err(from_device)?;
                sum += example.loss(&prediction);
            }
        }
    }
    // JSON cannot hold a loss that is not finite, and the next step halts on it.
    Ok(((sum / (items.len() * TIMESTEPS.len()) as f64) as f32).min(f32::MAX))
}

/// The held-out pictures whose encodings are in memory at a time.
pub const HELD_OUT_GROUP: usize = 16;

/// An input that lacks its timestep, and latents: drawn from the VAE's posterior, or for depth
/// its means.
fn input_and_latents(
    job: &Job,
    encodings: &Encodings,
    picture: &BatchItem,
) -> Result<(DenoiserInput, Latents)> {
    let BatchItem { item, generator, augmentation, caption } = picture;
    let architecture = &job.checkpoint.architecture;
    let (moments, mask) = encodings.picture(item, *augmentation)?;
    let channels = architecture.vae.channels;
    let cells = moments
        .chunks(2 * channels)
        .flat_map(|cell| cell[..channels].iter().zip(&cell[channels..]));
    let noise = generator.normal("posterior", moments.len() / 2);
    let (values, picture) = match architecture.is_depth() {
        true => cells.map(|(depth, picture)| (*depth, *picture)).unzip(),
        false => (
            cells.zip(noise).map(|((mean, deviation), noise)| mean + deviation * noise).collect(),
            Vec::new(),
        ),
    };

    let latents = Latents {
        values,
        cells: architecture.cells(item.bucket),
        mask,
        is_regularization: job.folders[item.folder].regularization,
    };
    let input = DenoiserInput::new(item.bucket, encodings.text(caption)?);
    Ok((
        DenoiserInput {
            picture,
            references: encodings.references(item, *augmentation)?,
            original: item.size,
            crop: item.crop_offset(*augmentation),
            ..input
        },
        latents,
    ))
}
