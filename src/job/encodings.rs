//! A run's encoded captions and pictures, made before they are needed and read back at each step.
//!
//! What a run sees again and again is kept in the cache. Shuffled tags, wildcards and random crops
//! are seen once, but the seed says what they will be, so they are encoded a stretch of steps ahead.
//! The encoders then stay in f32, and never share the device with the denoiser.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashSet};
use std::ops::{Range, RangeInclusive};
use std::sync::mpsc;
use std::thread;

use rand::seq::SliceRandom;

use super::picture_cache::PictureCache;
use super::{Job, preservation};
use crate::autograd::Weight;
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::config::Conventions;
use crate::data::caption::{self, Captioner};
use crate::data::{Augmentation, Item, Key, Loader, TemporaryCache, picture};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::models::{Reference, Text, Tokens};
use crate::planner::Task;
use crate::sample::references;
use crate::session::Session;
use crate::{files, random};

/// An encoder that is too large to train is too large to hash whole at each start, so only this
/// much of each of its weights is.
const FROZEN_SAMPLE: usize = 1 << 20;
/// The most pictures, and bytes of their encodings, in a stretch.
const STRETCH: (usize, usize) = (1000, 2 << 30);

pub struct Encodings<'a> {
    job: &'a Job,
    pictures: PictureCache,
    pub tokenizer: Tokenizer,
    /// A hash of their weights and settings.
    text_encoders: OnceCell<String>,
    stretch: Option<Stretch>,
}

/// The encodings that some places of the batch need, up to a step.
struct Stretch {
    last: usize,
    places: Range<usize>,
    cache: TemporaryCache,
}

impl<'a> Encodings<'a> {
    pub fn open(job: &'a Job, report: &dyn Fn(Event)) -> Result<Self> {
        let pictures = PictureCache::open(&job.checkpoint)?;
        let tokenizer = Tokenizer::of(&job.checkpoint, report)?;
        Ok(Self { job, pictures, tokenizer, text_encoders: OnceCell::new(), stretch: None })
    }

    /// Encodes whatever the job will see again and again, and the cache lacks.
    ///
    /// Replicas that have one cache share this work without a word. Each goes in an order of its
    /// own, by its `replica` number, and passes over what another has done meanwhile.
    pub fn complete(&self, session: &Session, replica: Option<usize>, tick: &dyn Fn()) -> Result {
        let job = self.job;
        let cache = &self.pictures.cache;
        let mut captions: BTreeSet<_> =
            job.dataset.all().flat_map(|item| item.plain_captions(&job.folders)).collect();
        let drawings = job.previews().drawings();
        let prompts = drawings.iter().map(|(drawing, _)| &drawing.prompt);
        let texts = captions.iter().chain(prompts).map(String::as_str);
        self.tokenizer.report_cuts(&job.checkpoint.architecture, texts, session.request.report);
        let late = captions.iter().filter(|caption| self.with_trigger_first(caption).is_some());
        if let count @ 1.. = late.count() {
            (session.request.report)(Event::notice(format!(
                "the trigger would be cut off {count} of the captions, so it is put first in them"
            )));
        }
        if job.folders.iter().any(|folder| folder.varies_captions()) {
            let steady =
                job.dataset.items.iter().filter(|item| !job.folders[item.folder].varies_captions());
            captions = steady
                .chain(&*job.dataset.held_out)
                .flat_map(|item| item.plain_captions(&job.folders))
                .collect();
        }
        let dropping = job.folders.iter().filter(|folder| folder.drops_captions());
        let trigger = job.config.trigger.as_deref();
        captions.extend(dropping.map(|folder| Captioner::new(folder, trigger).dropped()));
        let mut captions = self.missing_texts(captions, tick);

        let steady = job.dataset.items.iter().filter(|item| !job.folders[item.folder].random_crop);
        let flipped = steady.clone().filter(|item| job.folders[item.folder].flip);
        let pictures = steady.chain(&*job.dataset.held_out).map(|item| (item, item.fixed_crop()));
        let mut pictures = self.missing_pictures(
            pictures.chain(
                flipped.map(|item| (item, Augmentation { flipped: true, ..item.fixed_crop() })),
            ),
            tick,
        );

        if let Some(number) = replica {
            let mut generator = random::generator(0, "encoding", &[number]);
            captions.shuffle(&mut generator);
            pictures.shuffle(&mut generator);
        }

        let (text_bytes, _) = self.bytes_each();
        let needed = captions.len() * text_bytes
            + pictures.iter().map(|(item, _)| self.picture_bytes(item)).sum::<usize>()
            + self
                .stretch_steps()
                .map_or(0, |steps| steps * job.config.batch * self.passing_bytes());
        files::check_disk_space(
            &files::cache_folder(),
            needed as u64,
            "the encodings",
            "set LORAKILN_CACHE to a folder on another disk",
        )?;
        self.encode(session, &captions, &pictures, tick, &mut |key, values| cache.put(key, values))
    }

    /// The last step for which these `places` of the batch are ready, if they are for `step`.
    pub fn prepared(&self, step: usize, places: &Range<usize>) -> Option<usize> {
        let covers = |own: &Range<usize>| own.start <= places.start && places.end <= own.end;
        match &self.stretch {
            Some(stretch) => {
                (step <= stretch.last && covers(&stretch.places)).then_some(stretch.last)
            }
            None => self.stretch_steps().map_or(Some(usize::MAX), |_| None),
        }
    }

    /// Encodes what these `places` will see only once, in the first of the `steps` and some of the
    /// rest. Returns the last that is ready.
    pub fn prepare(
        &mut self,
        session: &Session,
        loader: &mut Loader,
        steps: RangeInclusive<usize>,
        places: Range<usize>,
        tick: &dyn Fn(),
    ) -> Result<usize> {
        let (step, last) = steps.into_inner();
        if let Some(last) = self.prepared(step, &places) {
            return Ok(last);
        }
        self.stretch = None;
        let last = last.min(self.job.steps()).min(step + self.stretch_steps().unwrap_or(1) - 1);
        let of_step = |step| loader.batch(step).into_iter().take(places.end).skip(places.start);
        let batch: Vec<_> = (step..=last).flat_map(of_step).collect();
        let captions =
            self.missing_texts(batch.iter().map(|picture| picture.caption.clone()).collect(), tick);
        let pictures = self.missing_pictures(
            batch.iter().map(|picture| (picture.item, picture.augmentation)),
            tick,
        );
        let mut passing = TemporaryCache::new(&files::cache_folder())?;
        self.encode(session, &captions, &pictures, tick, &mut |key, values| {
            passing.put(key, values)
        })?;
        Ok(self.stretch.insert(Stretch { last, places, cache: passing }).last)
    }

    pub fn text(&self, caption: &str) -> Result<Text> {
        let tokens = self.tokens(caption);
        if !self.job.caches_text() {
            return Ok(Text { tokens, ..Text::default() });
        }
        let mut context = self.get(self.text_key(&tokens))?;
        let pooled =
            context.split_off(context.len() - self.job.checkpoint.architecture.networks.pooled());
        Ok(Text { tokens, context, pooled })
    }

    /// For each cell its means and then its deviations, and any mask, with a weight for each cell.
    /// With depth, a cell has the depth's means and then the picture's.
    pub fn picture(
        &self,
        item: &Item,
        augmentation: Augmentation,
    ) -> Result<(Vec<f32>, Option<Vec<f32>>)> {
        let mut moments = self.get(self.pictures.key(item, augmentation))?;
        let mask = moments.split_off(2 * self.job.checkpoint.architecture.latents(item.bucket));
        Ok((moments, Some(mask).filter(|mask| !mask.is_empty())))
    }

    /// What the denoiser is shown beside this use of a picture.
    pub fn references(&self, item: &Item, augmentation: Augmentation) -> Result<Vec<Reference>> {
        let architecture = &self.job.checkpoint.architecture;
        let of = |(reference, view)| {
            let (moments, _) = self.picture(reference, view)?;
            Ok(references::of_moments(architecture, reference.bucket, &moments))
        };
        item.reference_views(augmentation).map(of).collect()
    }

    pub fn tokens(&self, caption: &str) -> Vec<Tokens> {
        let reordered = self.with_trigger_first(caption);
        let caption = reordered.as_deref().unwrap_or(caption);
        self.tokenizer.encode(&self.job.checkpoint.architecture, caption)
    }

    /// `caption` with the trigger at its start, if the tokenizer would cut that off.
    fn with_trigger_first(&self, caption: &str) -> Option<String> {
        let Job { config, checkpoint: Checkpoint { architecture, .. }, .. } = self.job;
        let is_kept = |_: &&str| config.pictures.conventions != Conventions::FirstRelease;
        let trigger = config.trigger.as_deref().filter(is_kept)?.trim();
        let capacity = architecture.networks.context_encoder().capacity();
        let fits = |start: &str| self.tokenizer.count(architecture, start) <= capacity;
        caption::with_trigger_first(caption, trigger, fits)
    }

    fn missing_texts(&self, captions: BTreeSet<String>, tick: &dyn Fn()) -> Vec<String> {
        let preserved = |caption: &String| preservation::caption(&self.job.config, caption);
        let mut all = BTreeSet::from_iter(captions.iter().filter_map(preserved));
        all.extend(captions);
        all.into_iter().inspect(|_| tick()).filter(|caption| self.text(caption).is_err()).collect()
    }

    /// Those of `pictures` and of their references that have no encoding yet.
    fn missing_pictures<'b>(
        &self,
        pictures: impl Iterator<Item = (&'b Item, Augmentation)>,
        tick: &dyn Fn(),
    ) -> Vec<(&'b Item, Augmentation)> {
        let mut seen = HashSet::new();
        let mut is_missing = |key: Key| seen.insert(key) && self.get(key).is_err();
        pictures
            .flat_map(|(item, view)| [(item, view)].into_iter().chain(item.reference_views(view)))
            .inspect(|_| tick())
            .filter(|(item, augmentation)| is_missing(self.pictures.key(item, *augmentation)))
            .collect()
    }

    fn encode(
        &self,
        session: &Session,
        captions: &[String],
        pictures: &[(&Item, Augmentation)],
        tick: &dyn Fn(),
        keep: &mut dyn FnMut(Key, &[f32]) -> Result,
    ) -> Result {
        // What a replaced model gave must not be cached under the first one's hash.
        let mut keep =
            |key, values: &[f32]| self.job.model_files.check().and_then(|()| keep(key, values));
        let report = session.request.report;
        let vae = &self.job.checkpoint.architecture.vae;
        let factor = vae.factor();
        let channels = vae.channels;
        if !captions.is_empty() {
            let pipeline = session.load(Task::EncodeText, tick);
            let is_missing = |(_, caption): &(usize, &String)| self.text(caption).is_err();
            for (index, caption) in captions.iter().enumerate().filter(is_missing) {
                let Text { tokens, context, pooled } =
                    pipeline.encode_text(None, self.tokens(caption)).map_err(from_device)?;
                keep(
                    self.text_key(&tokens),
                    self.finite(&[context, pooled].concat(), "text encoder")?,
                )?;
                report(Event::progress("encoding captions", index + 1, captions.len()));
            }
        }
        let Some(pipeline) = (!pictures.is_empty()).then(|| session.load(Task::EncodeImage, tick))
        else {
            return Ok(());
        };
        // The next picture is decoded while this one is encoded.
        let (sender, seen) = mpsc::sync_channel(0);
        let known = &self.pictures;
        let is_missing = move |(item, view): &(&Item, Augmentation)| {
            known.cache.get(known.key(item, *view)).is_none()
        };
        thread::scope(|scope| {
            scope.spawn(move || {
                let missing =
                    pictures.iter().enumerate().filter(|(_, picture)| is_missing(picture));
                let load = |(index, (item, view)): (usize, &(&Item, Augmentation))| {
                    (index, item.load(*view), item.load_depth(*view))
                };
                missing.map(load).try_for_each(|loaded| sender.send(loaded).ok())
            });
            for (index, seen, depth) in
                seen.into_iter().filter(|(index, ..)| is_missing(&pictures[*index]))
            {
                let (item, augmentation) = &pictures[index];
                let (colours, mask) = seen?;
                let encode =
                    |pixels: &[f32]| pipeline.encode(item.bucket, pixels).map_err(from_device);
                let mut values = encode(&picture::to_values(&colours))?;
                if let Some(depth) = depth? {
                    let of_depth = encode(&depth.normalized())?;
                    let cells = values.chunks(2 * channels).zip(of_depth.chunks(2 * channels));
                    values = cells
                        .flat_map(|(picture, depth)| {
                            [&depth[..channels], &picture[..channels]].concat()
                        })
                        .collect();
                    let valid = depth.valid_cells(factor);
                    if !valid.contains(&1.0) {
                        report(Event::notice(format!(
                            "`{}` teaches nothing, as no square of {factor} pixels in its depth map is wholly valid",
                            item.path.display()
                        )));
                    }
                    values.extend(valid);
                }
                values.extend(mask.iter().flat_map(|mask| picture::cell_means(mask, factor)));
                keep(self.pictures.key(item, *augmentation), self.finite(&values, "VAE")?)?;
                report(Event::progress("encoding pictures", index + 1, pictures.len()));
            }
            Ok(())
        })
    }

    /// The most that a caption's encoding takes, and a picture's with those of its references.
    fn bytes_each(&self) -> (usize, usize) {
        let architecture = &self.job.checkpoint.architecture;
        let each = |item: &Item| item.with_references().map(|one| self.picture_bytes(one)).sum();
        let picture = self.job.dataset.all().map(each).max().unwrap_or(0);
        (4 * (architecture.context_len() + architecture.networks.pooled()), picture)
    }

    fn picture_bytes(&self, item: &Item) -> usize {
        9 * self.job.checkpoint.architecture.latents(item.bucket)
    }

    /// What each picture of a step needs that no other step does.
    fn passing_bytes(&self) -> usize {
        let folders = &self.job.folders;
        let (text, picture) = self.bytes_each();
        let mixes = self.job.caches_text() && folders.iter().any(|folder| folder.varies_captions());
        let texts = 1 + usize::from(self.job.config.loss.preserves());
        usize::from(mixes) * texts * text
            + usize::from(folders.iter().any(|folder| folder.random_crop)) * picture
    }

    fn stretch_steps(&self) -> Option<usize> {
        let pictures = STRETCH.1.checked_div(self.passing_bytes())?.min(STRETCH.0);
        Some((pictures / self.job.config.batch).clamp(1, self.job.steps()))
    }

    fn text_key(&self, tokens: &[Tokens]) -> Key {
        let encoders = self.text_encoders.get_or_init(|| {
            let Checkpoint { architecture, models, .. } = &self.job.checkpoint;
            let sample = |weight: &Weight| {
                if models.is_trainable(weight.part) { usize::MAX } else { FROZEN_SAMPLE }
            };
            let weights =
                self.job.checkpoint.digest(models.text.weights().chain(&models.tables), sample);
            format!(
                "{weights}{} {} {:?}",
                self.job.checkpoint.base.text_fingerprint(),
                architecture.preset.name,
                architecture.networks.text_encoders()
            )
        });
        Key::new(&[encoders.as_bytes(), format!("{tokens:?}").as_bytes()])
    }

    /// Another attempt encodes a missing entry again, so its loss counts as a passing failure.
    fn get(&self, key: Key) -> Result<Vec<f32>> {
        let passing = self.stretch.as_ref().and_then(|stretch| stretch.cache.get(key));
        passing.or_else(|| self.pictures.cache.get(key)).ok_or_else(|| {
            Error::new(
                ErrorKind::Device,
                "an encoding vanished from the cache",
                "leave the cache alone while a run is going",
            )
        })
    }

    fn finite<'b>(&self, values: &'b [f32], encoder: &str) -> Result<&'b [f32]> {
        if values.iter().all(|value| value.is_finite()) {
            return Ok(values);
        }
        let message = format!(
            "the {encoder} of `{}` gave numbers that are not finite",
            self.job.checkpoint.path.display()
        );
        Err(Error::new(
            ErrorKind::Unsound,
            message,
            "its weights are damaged; fetch the model again, or use another",
        ))
    }
}
