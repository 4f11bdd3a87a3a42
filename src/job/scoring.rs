//! Scores a run's sample pictures against its training pictures.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::Job;
use crate::checkpoint::hub::Hub;
use crate::config::{Pictures, TrainConfig};
use crate::data::{Item, picture};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::planner::Task;
use crate::session::Session;
use crate::vision::{Dinov2, Embedder, Features, Gallery, Score};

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

/// A worker's scoring. It begins with the steps that were drawn before it started, so a run that was
/// resumed, or that is scored only afterwards, has them all.
pub struct Scorer<'a> {
    job: &'a Job,
    dinov2: &'a Dinov2,
    gallery: Option<Gallery>,
    scored: BTreeSet<usize>,
}

impl<'a> Scorer<'a> {
    pub fn new(job: &'a Job) -> Option<Self> {
        Some(Self { job, dinov2: job.scorer.as_ref()?, gallery: None, scored: BTreeSet::new() })
    }

    /// Reports the score of each step up to `last` whose pictures are there and have none yet.
    pub fn catch_up(&mut self, session: &Session, last: usize, tick: &dyn Fn()) -> Result {
        let mut due: BTreeMap<usize, Vec<PathBuf>> = self.job.previews().drawn();
        due.retain(|step, _| *step <= last && self.scored.insert(*step));
        if due.is_empty() {
            return Ok(());
        }
        let report = session.request.report;
        let load = || session.placement.load(Task::See, &self.dinov2.encoder.network, tick);
        let embedder = Embedder::new(self.dinov2, &load)?;
        let gallery = match &mut self.gallery {
            Some(gallery) => gallery,
            unknown => {
                let subjects = subjects(&self.job.dataset.items, &self.job.folders);
                unknown.insert(gallery(&embedder, &subjects, report)?)
            }
        };
        for (step, paths) in due {
            let scores = paths.iter().map(|path| Ok(gallery.score(&features(&embedder, path)?)));
            match scores.collect::<Result<Vec<_>>>().map(|scores| Score::of_all(&scores)) {
                Ok(Some(Score { likeness, copying, .. })) => {
                    let copying_limit = gallery.copying_limit;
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
