//! Decides what becomes of a run that is stored under a job's name. Nothing is written here.

use super::difference::{Difference, take_pictures};
use super::reading::{self, Reading};
use super::saves::{self, SaveInfo};
use super::singan::TRAINER;
use super::stored::{self, Stored};
use super::{aside, inputs, lock};
use crate::config::{Start, TrainConfig};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::run::{LOCK, RunFiles};
use crate::host_buffer::HostBuffer;
use crate::job::state::{Change, State};
use crate::job::{Fingerprint, Job, Shift, clock, fingerprint};

/// What the user is asked when a stored run differs.
pub struct Question {
    /// A sentence that says how.
    pub difference: String,
    pub step: usize,
    /// Why the run cannot be continued.
    pub obstacle: Option<String>,
}

/// Gives [`Start::Auto`] if nobody answers.
pub type Ask<'a> = &'a dyn Fn(&Question) -> Result<Start>;

pub enum Course {
    /// With the stored run that differs, unless there is none or it was not looked at.
    Afresh(Option<(Stored, Difference)>),
    /// The stored run may be one that was set aside.
    Resume(Stored),
    Continue(Stored, Difference),
}

/// A job, and how it starts.
pub struct Beginning {
    pub job: Job,
    pub course: Course,
    pub(super) settings: Fingerprint,
    /// What is read as an earlier release read it.
    pub(super) originals: Vec<&'static str>,
}

impl Beginning {
    /// `open` gives a config's job, with its pictures hashed.
    pub fn decide(
        config: &TrainConfig,
        open: &dyn Fn(&TrainConfig) -> Result<Job>,
        ask: Option<Ask>,
        report: &dyn Fn(Event),
    ) -> Result<Self> {
        let files = RunFiles::of(&config.out);
        let current = if config.start == Start::Restart { None } else { Stored::current(&files)? };
        if let Some(trainer) = current.as_ref().and_then(|run| run.state.settings.get(TRAINER)) {
            let cause = format!("is the state of a {trainer}'s run");
            return Err(Error::file(&files.state(), cause, "choose another --out"));
        }
        let begin = |config: &TrainConfig| Self::afresh(open(config)?, report);
        let mut reading = current.as_ref().and_then(|stored| Reading::of(stored, config, report));
        let mut beginning = begin(reading.as_ref().map_or(config, |reading| &reading.config))?;
        // A guess at the first release's reading is kept only if it comes nearer to the stored run.
        if let Some(stored) = &current
            && reading.as_ref().is_some_and(|reading| reading.is_guess)
            && let count @ 1.. = beginning.count_differences(stored)?
            && let Ok(mut present) = begin(config)
            && present.count_differences(stored)? <= count
        {
            (beginning, reading) = (present, None);
        }

        // A run that was set aside is found again only under its own reading.
        let is_current = |beginning: &mut Self| -> Result<bool> {
            current
                .as_ref()
                .map_or(Ok(false), |stored| Ok(beginning.count_differences(stored)? == 0))
        };
        if config.start == Start::Auto
            && files.asides().next().is_some()
            && !is_current(&mut beginning)?
            && let Some((stored, own)) = latest_read_otherwise(&files, config, report)
            && let Ok(mut earlier) = begin(&own.config)
            && earlier.count_differences(&stored)? == 0
        {
            (beginning, reading) = (earlier, Some(own));
        }

        beginning.choose(current, ask)?;
        match (reading, beginning.course.stored()) {
            (Some(Reading { parts, .. }), Some(_)) => {
                beginning.originals.splice(..0, parts);
                beginning.originals.dedup();
            }
            (Some(_), None) => beginning = Self { course: beginning.course, ..begin(config)? },
            (None, _) => {}
        }
        inputs::check_saves(&beginning.job, beginning.step())?;
        Ok(beginning)
    }

    fn afresh(job: Job, report: &dyn Fn(Event)) -> Result<Self> {
        let settings = fingerprint::of(&job, report)?;
        Ok(Self { job, course: Course::Afresh(None), settings, originals: Vec::new() })
    }

    fn count_differences(&mut self, stored: &Stored) -> Result<usize> {
        let Self { job, settings, .. } = self;
        let found = job.found.clone();
        let count = Difference::between(job, &found, settings, stored)?.count();
        take_pictures(job, settings, found).map(|()| count)
    }

    fn choose(&mut self, current: Option<Stored>, ask: Option<Ask>) -> Result {
        let Self { job, settings, .. } = self;
        let mut start = job.config.start;
        if start == Start::Restart {
            return Ok(());
        }
        let found = job.found.clone();
        let files = job.files.clone();
        let current = current
            .map(|stored| Ok((Difference::between(job, &found, settings, &stored)?, stored)))
            .transpose()?;
        let length = job.steps();
        let mut compare = |stored: &Stored| Difference::between(job, &found, settings, stored);

        let mut earlier: Option<Stored> = None;
        for stored in rivals(&files, current.as_ref(), start, length) {
            let is_furthest = earlier.as_ref().is_none_or(|best| stored.step() >= best.step());
            if is_furthest && compare(&stored)?.is_empty() {
                earlier = Some(stored);
            }
        }

        self.course = match (earlier, current) {
            (Some(stored), _) => Course::Resume(stored),
            (None, None) => Course::Afresh(None),
            (None, Some((difference, stored))) if difference.is_empty() => Course::Resume(stored),
            (None, Some((difference, stored))) => {
                if let (Start::Auto, Some(ask)) = (start, ask) {
                    start = ask(&Question {
                        difference: differs(&stored, &difference),
                        step: stored.step(),
                        obstacle: difference.obstacle.clone().map(|(cause, _)| cause),
                    })?;
                }
                match (start, &difference.obstacle) {
                    (Start::Continue, Some((cause, remedy))) => {
                        let cause = format!("holds a run that cannot be continued, as {cause}");
                        return Err(Error::file(&stored.files.state(), cause, remedy));
                    }
                    (Start::Continue, None) => Course::Continue(stored, difference),
                    _ => Course::Afresh(Some((stored, difference))),
                }
            }
        };

        // The job is still as the last comparison left it.
        if let Some(stored) = self.course.stored() {
            let is_read_as_before = compare(stored)?.is_read_as_before;
            self.originals.extend(is_read_as_before.then_some(reading::PICTURES));
            return Ok(());
        }
        job.shift = Shift::default();
        take_pictures(job, settings, found)
    }

    /// The steps that have been taken.
    pub fn step(&self) -> usize {
        self.course.stored().map_or(0, Stored::step)
    }

    /// The state that the run starts with. Of a full fine-tune's there is only the outline.
    pub fn take_state(&mut self) -> Result<State> {
        let state = self.state()?;
        // The lists of pictures may be long, and the state has the one that is still needed.
        self.job.found = Vec::new();
        if let Course::Afresh(Some((stored, _)))
        | Course::Resume(stored)
        | Course::Continue(stored, _) = &mut self.course
        {
            stored.state.pictures = Default::default();
        }
        Ok(state)
    }

    fn state(&self) -> Result<State> {
        let Self { job, course, settings, .. } = self;
        let Some(stored) = course.stored() else {
            return Ok(State {
                started: new_start_time(&job.files),
                ..State::first(job, settings.clone())?
            });
        };
        let mut state = stored.state.outline();
        if !job.config.full {
            let zeros = |len: usize| HostBuffer::from(vec![0.0; len]);
            state = stored.read_into(stored.lengths.map(zeros))?;
            state.optimizer.fit_ema(&job.config.optimizer, |len| Ok(zeros(len)))?;
        }
        if let Course::Continue(_, Difference { changes, .. }) = course {
            state.record.given.clear();
            state.record.changes.push(Change { step: stored.step(), changed: changes.clone() });
        }
        Ok(state.adopted(job, settings.clone()))
    }

    /// What is about to happen, as notices.
    pub fn notices(&self) -> Vec<String> {
        let job = &self.job;
        let place = format!("after step {} of {}", self.step(), job.steps());
        let main = match &self.course {
            Course::Afresh(None) => (job.config.start == Start::Continue).then(|| {
                format!(
                    "there is no `{}` to continue, so the run starts at its first step",
                    job.files.state().display()
                )
            }),
            Course::Afresh(Some((stored, difference))) => {
                Some(format!("starting afresh, as {}", differs(stored, difference)))
            }
            Course::Resume(stored) if stored.files == job.files => {
                Some(format!("resuming {place}"))
            }
            Course::Resume(stored) => Some(format!(
                "resuming {place}, from `{}`, which has these settings",
                stored.files.state().display()
            )),
            Course::Continue(stored, difference) => {
                Some(format!("continuing {place}, though {}", differs(stored, difference)))
            }
        };
        main.into_iter().chain(self.original_reading()).collect()
    }

    /// What `train` would do, as lines of a plan.
    pub fn forecast(&self) -> Vec<String> {
        let job = &self.job;
        let place = format!("after step {} of {}", self.step(), job.steps());
        let aside =
            || format!("set aside under the name `{}`", job.files.next_aside().with("").display());
        let main = match &self.course {
            Course::Afresh(None) if !aside::has_run(job) => None,
            Course::Afresh(None) => {
                Some(format!("starts afresh, and the earlier run of this name is {}", aside()))
            }
            Course::Afresh(Some((stored, difference))) => Some(format!(
                "starts afresh, as {}. That run, at step {}, is {}. {}",
                differs(stored, difference),
                stored.step(),
                aside(),
                match &difference.obstacle {
                    Some((cause, _)) => format!("It cannot be continued, as {cause}"),
                    None =>
                        "To go on with it instead, add --continue; a terminal asks first".into(),
                }
            )),
            Course::Resume(stored)
                if stored.files == job.files
                    && saves::is_finished(job, &job.files, &stored.state) =>
            {
                Some(format!(
                    "is already finished, and `{}` is left as it is",
                    stored.files.out.display()
                ))
            }
            Course::Resume(stored) => {
                let present =
                    stored::peek(&job.files).filter(|now| now.started != stored.state.started);
                let swap = present.map(|_| {
                    format!(". That run takes its name back, and the present one is {}", aside())
                });
                Some(format!(
                    "resumes {place}, from `{}`{}",
                    stored.files.state().display(),
                    swap.unwrap_or_default()
                ))
            }
            Course::Continue(stored, difference) => {
                Some(format!("continues {place}, though {}", differs(stored, difference)))
            }
        };
        let reading = self.original_reading().map(|reading| format!("Reading: {reading}."));
        let is_unsure = matches!(self.course, Course::Afresh(Some(_)))
            && !job.missing_class_pictures().is_empty();
        let doubt = is_unsure.then(|| "The missing class pictures are drawn first, and are no change if they come out as before.".into());
        main.map(|main| format!("Start: this run {main}."))
            .into_iter()
            .chain(doubt)
            .chain(reading)
            .collect()
    }

    fn original_reading(&self) -> Option<String> {
        (!self.originals.is_empty()).then(|| {
            format!(
                "this lorakiln would read {} otherwise, and the run keeps the reading that it began with; --restart takes the new one",
                self.originals.join(", and ")
            )
        })
    }
}

impl Course {
    /// The run that goes on.
    pub fn stored(&self) -> Option<&Stored> {
        match self {
            Self::Afresh(_) => None,
            Self::Resume(stored) | Self::Continue(stored, _) => Some(stored),
        }
    }
}

/// The runs that were set aside, and that would be taken up in place of the `current` one if they
/// had the job's settings. The job is `length` steps long.
fn rivals(
    files: &RunFiles,
    current: Option<&(Difference, Stored)>,
    start: Start,
    length: usize,
) -> impl Iterator<Item = Stored> {
    let is_this_long =
        move |stored: &Stored| stored.state.record.steps.is_none_or(|steps| steps == length);
    let is_same = current.is_some_and(|(difference, _)| difference.is_empty());
    let could_go_on = current.filter(|(difference, _)| {
        is_same || start == Start::Continue && difference.obstacle.is_none()
    });
    let least_step = could_go_on.map_or(0, |(_, stored)| stored.step() + 1);
    // Between two runs of the same settings, the length tells which is meant.
    let is_settled = is_same && current.is_some_and(|(_, stored)| is_this_long(stored));
    let is_rival = move |stored: &Stored| {
        let is_at_work = lock::is_held(&stored.files.with(LOCK)) == Some(true);
        stored.step() >= least_step && (!is_same || is_this_long(stored)) && !is_at_work
    };
    (!is_settled).then(|| Stored::earlier(files)).into_iter().flatten().filter(is_rival)
}

/// The last run to be set aside that this lorakiln would read otherwise.
fn latest_read_otherwise(
    files: &RunFiles,
    config: &TrainConfig,
    report: &dyn Fn(Event),
) -> Option<(Stored, Reading)> {
    let idle = files.asides().filter(|aside| lock::is_held(&aside.with(LOCK)) != Some(true));
    Vec::from_iter(idle).iter().rev().find_map(|aside| {
        let stored = Stored::at(aside).ok()??;
        Reading::of(&stored, config, report).map(|reading| (stored, reading))
    })
}

fn differs(stored: &Stored, difference: &Difference) -> String {
    format!("the run in `{}` differs in {difference}", stored.files.state().display())
}

/// Now, unless another run of this name started as late, which its saves could not be told from.
fn new_start_time(files: &RunFiles) -> u64 {
    let times = files.asides().chain([files.clone(), files.rescued()]).flat_map(|files| {
        let saves =
            files.saves().pop().map(|(_, path)| path).into_iter().chain([files.out.clone()]);
        let saves = saves.filter_map(|path| Some(SaveInfo::of(&path)?.started));
        saves.chain(stored::peek(&files).map(|state| state.started))
    });
    times.map(|started| started.saturating_add(1)).fold(clock::seconds(), u64::max)
}
