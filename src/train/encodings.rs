//! A run's encoded captions and pictures, kept in the cache and read back at each step.

use std::collections::BTreeSet;
use std::fs;

use rand::RngExt;

use super::Job;
use super::gradient::example;
use crate::data::{Cache, Item, Key, picture};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::models::Schedule;
use crate::pipeline::passes::Example;
use crate::pipeline::{Session, Task};
use crate::weights::{Checkpoint, Tokenizer};
use crate::{files, random};

pub struct Encodings<'a> {
    checkpoint: &'a Checkpoint,
    cache: Cache,
    tokenizer: Tokenizer,
    /// Hashes of each encoder's weights and settings.
    text_encoder: String,
    vae: String,
}

impl<'a> Encodings<'a> {
    pub fn open(checkpoint: &'a Checkpoint) -> Result<Self> {
        let (architecture, models) = (&checkpoint.architecture, &checkpoint.models);
        Ok(Self {
            checkpoint,
            cache: Cache::open(&files::cache_folder())?,
            tokenizer: checkpoint.tokenizer()?,
            text_encoder: format!(
                "{} {:?}",
                checkpoint.digest(&models.text, usize::MAX),
                architecture.clip
            ),
            vae: format!(
                "{} {:?}",
                checkpoint.digest(&models.encoder, usize::MAX),
                architecture.vae
            ),
        })
    }

    pub fn has_picture(&self, item: &Item) -> bool {
        self.cache.get(self.picture_key(item)).is_some()
    }

    /// Encodes whatever the job needs and the cache lacks.
    pub fn complete(&self, job: &Job, session: &Session, tick: &dyn Fn()) -> Result {
        let report = session.request.report;
        let prompts = job.config.sample_prompts.iter().flat_map(|prompt| [prompt.as_str(), ""]);
        let texts: BTreeSet<_> =
            job.dataset.items.iter().map(|item| item.caption.as_str()).chain(prompts).collect();
        self.tokenizer.report_cuts(texts.iter().copied(), report);
        let missing: Vec<_> =
            texts.into_iter().filter(|text| self.text(text).is_err()).inspect(|_| tick()).collect();
        if !missing.is_empty() {
            let passes = session.load(Task::ReadText, tick);
            for (index, text) in missing.iter().enumerate() {
                let (key, embeddings) = self.text_key(text);
                self.keep(
                    key,
                    &passes.read_text(None, &embeddings).map_err(from_device)?,
                    "text encoder",
                )?;
                report(Event::progress("encoding captions", index + 1, missing.len()));
            }
        }

        let missing: Vec<_> = job
            .dataset
            .items
            .iter()
            .inspect(|_| tick())
            .filter(|item| !self.has_picture(item))
            .collect();
        if !missing.is_empty() {
            let passes = session.load(Task::Encode, tick);
            for (index, item) in missing.iter().enumerate() {
                let bytes =
                    fs::read(&item.path).map_err(|error| Error::reading(&item.path, &error))?;
                let decoded = Some(&bytes)
                    .filter(|bytes| blake3::hash(bytes) == item.digest)
                    .and_then(|bytes| picture::decode(bytes).ok());
                let decoded = decoded.ok_or_else(|| {
                    Error::file(
                        &item.path,
                        "changed while the run was starting",
                        "run the command again",
                    )
                })?;
                let moments = passes
                    .encode(item.bucket, &picture::fit(&decoded, item.bucket))
                    .map_err(from_device)?;
                self.keep(self.picture_key(item), &moments, "VAE")?;
                report(Event::progress("encoding pictures", index + 1, missing.len()));
            }
        }
        Ok(())
    }

    /// The text encoder's states for a caption or a prompt.
    pub fn text(&self, text: &str) -> Result<Vec<f32>> {
        self.cached(self.text_key(text).0)
    }

    /// What the picture at `place` in the batch of `step` is trained on.
    pub fn example(&self, item: &Item, seed: u64, step: usize, place: usize) -> Result<Example> {
        let architecture = &self.checkpoint.architecture;
        let generator = |purpose| random::generator(seed, purpose, &[step, place]);
        let (moments, channels) = (self.cached(self.picture_key(item))?, architecture.vae.channels);
        let cells = moments
            .chunks(2 * channels)
            .flat_map(|cell| cell[..channels].iter().zip(&cell[channels..]));
        let draws = random::normal(&mut generator("posterior"), moments.len() / 2);
        let latents: Vec<f32> =
            cells.zip(draws).map(|((mean, deviation), draw)| mean + deviation * draw).collect();
        let noise = random::normal(&mut generator("noise"), latents.len());
        let timestep = generator("timestep").random_range(0..Schedule::STEPS as u32) as f32;
        Ok(example(architecture, item.bucket, &latents, noise, timestep, self.text(&item.caption)?))
    }

    fn text_key(&self, text: &str) -> (Key, Vec<f32>) {
        let embeddings = self.checkpoint.embed(&self.tokenizer.encode(text).0);
        (Key::new(&[self.text_encoder.as_bytes(), bytemuck::cast_slice(&embeddings)]), embeddings)
    }

    fn picture_key(&self, item: &Item) -> Key {
        Key::new(&[self.vae.as_bytes(), &item.digest, format!("{:?}", item.bucket).as_bytes()])
    }

    /// Another attempt encodes a missing entry again, so its loss counts as a passing failure.
    fn cached(&self, key: Key) -> Result<Vec<f32>> {
        self.cache.get(key).ok_or_else(|| {
            Error::new(
                ErrorKind::Device,
                "an encoding vanished from the cache",
                "leave the cache alone while a run is going",
            )
        })
    }

    fn keep(&self, key: Key, values: &[f32], encoder: &str) -> Result {
        if !values.iter().all(|value| value.is_finite()) {
            let message = format!(
                "the {encoder} of `{}` gave numbers that are not finite",
                self.checkpoint.path.display()
            );
            return Err(Error::new(
                ErrorKind::Unsound,
                message,
                "its weights are damaged; fetch the model again, or use another",
            ));
        }
        self.cache.put(key, values)
    }
}
