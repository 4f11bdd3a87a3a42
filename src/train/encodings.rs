//! A run's encoded captions and pictures, kept in the cache and read back at each step.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::mpsc;
use std::thread;

use super::gradient::example;
use super::{Job, timesteps};
use crate::data::{Cache, Item, Key};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::layers::{Part, Weight};
use crate::models::Tokens;
use crate::pipeline::passes::Example;
use crate::pipeline::{Question, Session, Task, Text};
use crate::weights::Tokenizer;
use crate::{files, random};

/// T5 is too large to hash whole at each start, so only this much of each of its weights is.
const T5_SAMPLE: usize = 1 << 20;

pub struct Encodings<'a> {
    job: &'a Job,
    cache: Cache,
    pub tokenizer: Tokenizer,
    /// Hashes of the encoders' weights and settings.
    text_encoders: OnceCell<String>,
    vae: String,
}

impl<'a> Encodings<'a> {
    pub fn open(job: &'a Job, report: &dyn Fn(Event)) -> Result<Self> {
        let checkpoint = &job.checkpoint;
        let vae = checkpoint.digest(checkpoint.models.encoder.weights(), |_| usize::MAX);
        Ok(Self {
            job,
            cache: Cache::open(&files::cache_folder())?,
            tokenizer: Tokenizer::of(checkpoint, report)?,
            text_encoders: OnceCell::new(),
            vae: format!("{vae} {:?}", checkpoint.architecture.vae),
        })
    }

    pub fn has_picture(&self, item: &Item) -> bool {
        self.cache.get(self.picture_key(item)).is_some()
    }

    /// Encodes whatever the job needs and the cache lacks.
    pub fn complete(&self, session: &Session, tick: &dyn Fn()) -> Result {
        let (job, report) = (self.job, session.request.report);
        let captions: BTreeSet<_> =
            job.dataset.items.iter().map(|item| item.caption.as_str()).collect();
        let texts =
            captions.iter().copied().chain(job.config.sample_prompts.iter().map(String::as_str));
        self.tokenizer.report_cuts(&job.checkpoint.architecture.text, texts, report);
        let missing: Vec<_> = captions
            .into_iter()
            .filter(|text| self.text(text).is_err())
            .inspect(|_| tick())
            .collect();
        if !missing.is_empty() {
            let passes = session.load(Task::ReadText, tick);
            for (index, caption) in missing.iter().enumerate() {
                let Text { tokens, context, pooled } =
                    passes.read_text(None, self.tokens(caption)).map_err(from_device)?;
                self.keep(self.text_key(&tokens), &[context, pooled].concat(), "text encoder")?;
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
            // The next picture is decoded while this one is encoded.
            let (sender, fitted) = mpsc::sync_channel(0);
            thread::scope(|scope| {
                let missing = &missing;
                scope.spawn(move || {
                    missing.iter().try_for_each(|item| sender.send(item.pixels())).ok()
                });
                for (index, (item, pixels)) in missing.iter().zip(fitted).enumerate() {
                    let moments = passes.encode(item.bucket, &pixels?).map_err(from_device)?;
                    self.keep(self.picture_key(item), &moments, "VAE")?;
                    report(Event::progress("encoding pictures", index + 1, missing.len()));
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// What the picture at `place` in the batch of `step` is trained on.
    pub fn example(&self, item: &Item, step: usize, place: usize) -> Result<Example> {
        let (config, architecture) = (&self.job.config, &self.job.checkpoint.architecture);
        let generator = |purpose| random::generator(config.seed, purpose, &[step, place]);
        let (moments, channels) = (self.cached(self.picture_key(item))?, architecture.vae.channels);
        let cells = moments
            .chunks(2 * channels)
            .flat_map(|cell| cell[..channels].iter().zip(&cell[channels..]));
        let draws = random::normal(&mut generator("posterior"), moments.len() / 2);
        let latents: Vec<f32> =
            cells.zip(draws).map(|((mean, deviation), draw)| mean + deviation * draw).collect();
        let noise = random::normal(&mut generator("noise"), latents.len());
        let (schedule, patches) = (&architecture.schedule, architecture.patches(item.bucket));
        let question = Question {
            timestep: timesteps::draw(schedule, &config.flow, patches, &mut generator("timestep")),
            original: item.size,
            crop: item.crop(),
            ..Question::new(item.bucket, self.text(&item.caption)?)
        };
        Ok(example(schedule, question, &latents, &noise))
    }

    fn text(&self, caption: &str) -> Result<Text> {
        let tokens = self.tokens(caption);
        if !self.job.caches_text() {
            return Ok(Text { tokens, ..Text::default() });
        }
        let mut context = self.cached(self.text_key(&tokens))?;
        let pooled =
            context.split_off(context.len() - self.job.checkpoint.architecture.text.pooled());
        Ok(Text { tokens, context, pooled })
    }

    fn tokens(&self, caption: &str) -> Tokens {
        self.tokenizer.encode(&self.job.checkpoint.architecture.text, caption)
    }

    fn text_key(&self, tokens: &Tokens) -> Key {
        let encoders = self.text_encoders.get_or_init(|| {
            let (checkpoint, config) =
                (&self.job.checkpoint, &self.job.checkpoint.architecture.text);
            let sample =
                |weight: &Weight| if weight.part == Part::T5 { T5_SAMPLE } else { usize::MAX };
            format!(
                "{} {config:?}",
                checkpoint.digest(checkpoint.models.text.weights().chain(&config.tables()), sample)
            )
        });
        Key::new(&[encoders.as_bytes(), format!("{tokens:?}").as_bytes()])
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
                self.job.checkpoint.path.display()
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
