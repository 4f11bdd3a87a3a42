//! Scores a run's sample pictures against its training pictures.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::Job;
use super::picture_cache::PictureCache;
use crate::checkpoint::hub::Hub;
use crate::config::{Pictures, TrainConfig};
use crate::data::{Item, picture};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::planner::Task;
use crate::sample::references;
use crate::session::Session;
use crate::vision::{Dinov2, Embedder, Features, Gallery, Score};

/// A larger set takes long to redraw, and its pictures are seen too seldom to be learned by heart.
const MAX_REDRAWN: usize = 200;

/// The model that scores a run, if that is asked for. Scores are only advice, so a model that cannot
/// be had is reported and the run goes on.
pub fn open_model(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Option<Dinov2>> {
    if !config.samples.score {
        return Ok(None);
    }
    match Dinov2::open(config.samples.score_model.as_deref(), &Hub::from_environment(), report) {
        Err(error) if error.kind() != ErrorKind::Interrupted => {
            report(not_scoring(&error));
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

/// Says so if there will be nothing to choose between.
pub fn report_limits(job: &Job, report: &dyn Fn(Event)) {
    let calendar = job.calendar();
    let is_candidate = |step| calendar.samples_at(step) && calendar.saves_at(step);
    if job.scorer.is_some() && !(1..job.steps()).any(is_candidate) {
        report(Event::notice(
            "--score can recommend only the last save, as no other step is both saved and sampled; add --save-every",
        ));
    }
}

pub fn not_scoring(error: &Error) -> Event {
    Event::notice(format!("the run is not scoring its samples, as {error}; {}", error.remedy()))
}

/// The pictures that show the subject, each once.
pub fn subjects<'a>(items: &'a [Item], folders: &[Pictures]) -> Vec<&'a Item> {
    let mut seen = HashSet::new();
    let learned = items.iter().filter(|item| !folders[item.folder].regularization);
    learned.filter(|item| seen.insert(&item.path)).collect()
}

pub fn gallery(embedder: &Embedder, subjects: &[&Item], report: &dyn Fn(Event)) -> Result<Gallery> {
    let features = |(index, item): (usize, &&Item)| {
        let features = embedder.features(&item.digest, || item.load_original())?;
        report(Event::progress("looking at pictures", index + 1, subjects.len()));
        Ok(features)
    };
    subjects.iter().enumerate().map(features).collect::<Result<_>>().map(Gallery::new)
}

/// The features of any picture's file.
pub fn features(embedder: &Embedder, path: &Path) -> Result<Features> {
    let unusable = |flaw| Error::file(path, flaw, "name a picture, such as a JPEG or a PNG");
    let bytes = picture::read(path).map_err(unusable)?;
    let decode = || picture::decode(&bytes).map(|(colours, _)| colours).map_err(unusable);
    embedder.features(blake3::hash(&bytes).as_bytes(), decode)
}

/// The pictures that go through the VAE and back, for copying to be measured against: all, or none.
///
/// A model that has learned a picture by heart draws it cropped to its bucket and as its VAE gives it
/// back, which may be further from the file than a new picture of the subject is.
pub fn redrawn(job: &Job) -> Vec<&Item> {
    let subjects = job.scorer.as_ref().map(|_| subjects(&job.dataset.items, &job.folders));
    subjects.filter(|subjects| subjects.len() <= MAX_REDRAWN).unwrap_or_default()
}

/// A worker's scoring. It begins with the steps that were drawn before it started, so a run that was
/// resumed, or that is scored only afterwards, has them all.
pub struct Scorer<'a> {
    job: &'a Job,
    dinov2: &'a Dinov2,
    /// The training pictures, and any [`redrawn`] ones.
    galleries: Option<(Gallery, Option<Gallery>)>,
    scored: BTreeSet<usize>,
}

impl<'a> Scorer<'a> {
    pub fn new(job: &'a Job) -> Option<Self> {
        Some(Self { job, dinov2: job.scorer.as_ref()?, galleries: None, scored: BTreeSet::new() })
    }

    /// Reports the score of each step up to `last` whose pictures are there and have none yet.
    pub fn catch_up(&mut self, session: &Session, last: usize, tick: &dyn Fn()) -> Result {
        let Self { job, dinov2, .. } = *self;
        let mut due = job.previews().drawn();
        due.retain(|step, _| *step <= last && self.scored.insert(*step));
        if due.is_empty() {
            return Ok(());
        }
        let report = session.request.report;
        let load = || session.placement.load(Task::See, &dinov2.encoder.network, tick);
        let embedder = || Embedder::new(dinov2, &load);
        let (originals, redrawn) = match &mut self.galleries {
            Some(galleries) => galleries,
            unknown => {
                let subjects = subjects(&job.dataset.items, &job.folders);
                let originals = gallery(&embedder()?, &subjects, report)?;
                unknown.insert((originals, redrawn_gallery(job, session, &embedder, tick)?))
            }
        };

        let copied = redrawn.as_ref().unwrap_or(originals);
        let embedder = embedder()?;
        let score = |path: &PathBuf| {
            let features = features(&embedder, path)?;
            Ok(Score { likeness: originals.score(&features).likeness, ..copied.score(&features) })
        };
        for (step, paths) in due {
            match paths.iter().map(score).collect::<Result<Vec<_>>>().map(|all| Score::of_all(&all))
            {
                Ok(Some(Score { likeness, copying, .. })) => {
                    let copying_limit = copied.copying_limit;
                    report(Event::Score { step, likeness, copying, copying_limit })
                }
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::BadInput => {
                    report(Event::notice(format!("step {step} is not scored, as {error}")))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Only one model is loaded at a time, so each picture has an `embedder` of its own.
fn redrawn_gallery<'a>(
    job: &Job,
    session: &Session,
    embedder: &dyn Fn() -> Result<Embedder<'a>>,
    tick: &dyn Fn(),
) -> Result<Option<Gallery>> {
    let items = redrawn(job);
    let checkpoint = &job.checkpoint;
    let encodings = PictureCache::open(checkpoint)?;
    let decoder = checkpoint.digest(checkpoint.models.decoder.weights(), |_| usize::MAX);
    let redraw = |item: &Item| {
        let pixels = picture::to_values(&item.load(item.fixed_crop())?.0);
        let moments = session.load(Task::EncodeImage, tick).encode(item.bucket, &pixels);
        let means = references::of_moments(
            &checkpoint.architecture,
            item.bucket,
            &moments.map_err(from_device)?,
        );
        let pixels = session.load(Task::Decode, tick).decode(item.bucket, &means.latents);
        Ok(picture::from_values(item.bucket, &pixels.map_err(from_device)?))
    };
    let mut features = Vec::new();
    for item in &items {
        let digest = [*decoder.as_bytes(), encodings.key(item, item.fixed_crop()).to_bytes()];
        features.push(embedder()?.features(digest.as_flattened(), || redraw(item))?);
        (session.request.report)(Event::progress(
            "redrawing pictures",
            features.len(),
            items.len(),
        ));
    }
    Ok((!features.is_empty()).then(|| Gallery::new(features)))
}
