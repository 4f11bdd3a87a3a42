//! The run of a LoRA or of a full fine-tune, as its supervisor sees it.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::aside;
use super::messages::{Assignment, Brief};
use super::outputs::Outputs;
use super::pace::Pace;
use super::saves::SaveInfo;
use super::start::Course;
use super::subject::{Due, Subject};
use super::supervisor::{Caller, Supervisor};
use super::team::Team;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::hub::Hub;
use crate::config::{Start, TrainConfig, marks};
use crate::data::Dataset;
use crate::error::Result;
use crate::event::Event;
use crate::files::any_path;
use crate::files::run::RunFiles;
use crate::job::state::State;
use crate::job::{Job, ModelFiles, Shift, scoring};
use crate::vision::Dinov2;

/// What a worker makes its job of.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobBrief {
    pub config: TrainConfig,
    /// The model's file or folder.
    #[serde(with = "any_path")]
    pub model: PathBuf,
    pub model_files: ModelFiles,
    pub dataset: Dataset,
    pub shift: Shift,
    /// The folder of the model that scores the samples.
    #[serde(with = "marks::optional_path")]
    pub scorer: Option<PathBuf>,
    /// Whether only to draw the class pictures that are missing.
    pub only_class: bool,
}

impl JobBrief {
    pub fn of(job: &Job) -> Self {
        Self {
            config: job.config.clone(),
            model: job.checkpoint.path.clone(),
            model_files: job.model_files.clone(),
            dataset: job.dataset.clone(),
            shift: job.shift,
            scorer: job.scorer.as_ref().map(|dinov2| dinov2.source.folder.clone()),
            only_class: false,
        }
    }

    pub fn open(self, assignment: &Assignment, report: &dyn Fn(Event)) -> Result<Job> {
        let checkpoint = Checkpoint::open(&self.model, &self.config.model_options, report)?;
        self.model_files.check()?;
        let mut job = Job::new(self.config, checkpoint, self.dataset)?;
        job.checkpoint.prepare_to_train(&job.config, &|_| ())?;
        // Class pictures are the model's own, and other runs share them.
        job.checkpoint.base.are_drawn &= !self.only_class;
        job.model_files = self.model_files;
        job.files = assignment.files.clone();
        job.shift = self.shift;
        job.scorer = self.scorer.filter(|_| assignment.may_score).and_then(|folder| {
            let opened = Dinov2::open(Some(&folder), &Hub::offline(), report);
            opened.inspect_err(|error| report(scoring::not_scoring(error))).ok()
        });
        Ok(job)
    }
}

struct DiffusionRun<'a> {
    job: &'a Job,
    outputs: Outputs<'a>,
    /// How the run starts, until its files have been made ready for that.
    course: Option<&'a Course>,
    report: &'a dyn Fn(Event),
}

/// Without a `course` it only draws the class pictures that are missing.
pub fn supervisor<'a>(
    job: &'a Job,
    course: Option<&'a Course>,
    team: &Team,
    state: State,
    caller: Caller<'a>,
) -> Result<Supervisor<'a>> {
    let step = state.optimizer.step;
    let mut brief = JobBrief { only_class: course.is_none(), ..JobBrief::of(job) };
    brief.scorer.take_if(|_| course.is_none());
    let brief = Brief::Job(Box::new(brief));
    // Class pictures are drawn on the first device.
    let is_shared = course.is_some() && team.is_shared();
    let hardware =
        if is_shared { job.config.hardware.clone() } else { team.alone(&job.config.hardware) };
    let assignment = Assignment {
        sampled: (step > 0).then_some(step),
        is_attended: caller.hooks.is_attended(),
        refuse_allocation: course.and(caller.hooks.refuse_allocation),
        ..Assignment::new(&job.files, &hardware, job.config.fallback)
    };
    let outputs = Outputs::new(job, step, caller.report);
    let run = DiffusionRun { job, outputs, course, report: caller.report };
    let mut supervisor = Supervisor::new(Box::new(run), brief, assignment, &state, caller)?;
    supervisor.pace = Some(Pace::new(job, step));
    supervisor.team = is_shared.then(|| team.clone());
    Ok(supervisor)
}

impl Subject for DiffusionRun<'_> {
    fn files(&self) -> &RunFiles {
        &self.job.files
    }

    fn steps(&self) -> usize {
        self.job.steps()
    }

    fn is_restart(&self) -> bool {
        self.job.config.start == Start::Restart
    }

    fn is_written_by_worker(&self) -> bool {
        self.job.config.full
    }

    fn check_present(&self) -> Result {
        self.job.model_files.check_present()
    }

    fn check_unchanged(&self) -> Result {
        self.job.model_files.check()
    }

    fn has_name(&self) -> bool {
        self.course.is_none()
    }

    fn take_name(&mut self, step: usize) -> Result<Due> {
        let Self { job, course: Some(course), .. } = *self else { return Ok(Due::default()) };
        aside::make_way(job, course, self.report)?;
        self.course = None;

        let state = match course {
            // Its config tells others where its files are, if their names are not the usual ones.
            Course::Afresh(_) if RunFiles::of(&job.config.out) != job.files => {
                return self.outputs.write_config(&job.files).map(|()| Due::default());
            }
            Course::Afresh(_) => false,
            // A change is recorded at once, and a rescued state comes home.
            Course::Continue(..) => true,
            Course::Resume(stored) => stored.files == job.files.rescued(),
        };
        // The first release's minimal metadata has no step, so now is the time to number that result.
        let is_unnumbered = SaveInfo::of(&job.files.out).is_some_and(|save| save.step.is_none());
        Ok(Due { state, result: is_unnumbered && step < job.steps() })
    }

    fn due(&self, step: usize) -> Due {
        let calendar = self.job.calendar();
        Due { state: calendar.samples_at(step), result: calendar.saves_at(step) }
    }

    fn write_state(
        &self,
        started: u64,
        write: &mut dyn FnMut(&mut File) -> io::Result<()>,
    ) -> Result {
        self.outputs.write_state(started, write)
    }

    fn lacks_result(&self, step: usize) -> bool {
        self.outputs.lacks_save(step)
    }

    fn write_result(&mut self, state: State) -> Result {
        self.outputs.write_lora(state)
    }
}
