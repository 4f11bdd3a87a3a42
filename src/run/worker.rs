//! The training loop of a LoRA or a full fine-tune. It may die at any moment: the supervisor has the last good state.

use std::time::{Duration, Instant};

use super::attempt::{Attempt, Lookout, MAX_UNSENT, finished};
use super::diffusion::JobBrief;
use super::full_trainer::FullTrainer;
use super::health::{Losses, Movement};
use super::link::{Ending, Report, Uplink};
use super::pace::Pause;
use crate::adapters::Trainable;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::hub::Hub;
use crate::data::Loader;
use crate::diffusion::Example;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::job::scoring::{self, Scorer};
use crate::job::state::State;
use crate::job::{Encodings, Job, examples, forecast, preservation, state, workload};
use crate::planner::Task;
use crate::session::Session;
use crate::train::AdapterTrainer;
use crate::train::optimizer::LearningRates;
use crate::vision::Dinov2;

/// The most work that the supervisor may be behind, where each state is gigabytes that go to the disk.
const MAX_UNWRITTEN: Duration = Duration::from_secs(600);

pub fn work(attempt: &Attempt, brief: JobBrief, mut state: State) -> Result<Ending> {
    let Attempt { assignment, link, report, .. } = *attempt;
    let checkpoint = Checkpoint::open(&brief.model, &brief.config.model_options, report)?;
    brief.model_files.check()?;
    let mut job = Job::new(brief.config, checkpoint, brief.dataset)?;
    job.checkpoint.prepare_to_train(&job.config, &|_| ())?;
    // Class pictures are the model's own, and other runs share them.
    job.checkpoint.base.are_drawn &= !brief.only_class;
    job.model_files = brief.model_files;
    job.files = assignment.files.clone();
    job.shift = brief.shift;
    job.scorer = brief.scorer.filter(|_| assignment.may_score).and_then(|folder| {
        let opened = Dinov2::open(Some(&folder), &Hub::offline(), report);
        opened.inspect_err(|error| report(scoring::not_scoring(error))).ok()
    });
    let is_outline = job.config.full || brief.only_class;
    if !is_outline && state.record.layout != state::layout(&job.adapters) {
        return Err(Error::input(
            "the model or --from-lora changed while the run was going",
            "run the command again",
        ));
    }

    let session = attempt.open(workload::request(&job, report), |request, placement| {
        (!brief.only_class).then(|| forecast::of(&job, request, placement))
    })?;
    let encodings = Encodings::open(&job, report)?;
    if brief.only_class {
        let is_done = job.class_pictures().draw(
            &job.missing_class_pictures(),
            &session,
            &encodings.tokenizer,
            &|| link.beat(),
            &|| link.is_dismissed(),
        )?;
        return Ok(if is_done { finished(&session, 0) } else { Ending::Dismissed });
    }
    encodings.complete(&session, &|| link.beat())?;
    if !link.may_proceed() {
        return Ok(Ending::Dismissed);
    }

    let open = || {
        link.on_host(|| {
            FullTrainer::open(&job, session.placement.spill(), &mut state, link, report)
        })
    };
    let full_trainer = job.config.full.then(open).transpose()?;
    let step = state.optimizer.step;
    // After a failure they are passed over, as they may have been its cause.
    let is_due = job.calendar().samples_at(step) || job.previews().are_owed(step);
    let is_sample_asked = !assignment.plain && is_due && job.previews().are_missing(step);
    let mut worker = Worker {
        job: &job,
        session,
        encodings,
        loader: job.loader(),
        link,
        losses: Losses::new(&job),
        movement: Movement::new(&job, &state.optimizer.values),
        state,
        full_trainer,
        scorer: Scorer::new(&job),
        is_sample_asked,
        next_send: Instant::now(),
        lookout: attempt.lookout(),
    };
    let ending = worker.run(assignment.sampled);
    match (&ending, &mut worker.full_trainer) {
        (Ok(Ending::Dismissed), Some(full_trainer)) => {
            full_trainer.stop(&worker.state, assignment.is_attended)
        }
        // A device's failure leaves the host's state intact, so the steps since the last save are kept.
        (Err(error), Some(full_trainer)) if error.kind() != ErrorKind::Unsound => {
            full_trainer.write_state(&worker.state)
        }
        _ => {}
    }
    ending
}

/// What takes the steps.
enum Stepper<'a, 'b> {
    Lora(AdapterTrainer<'b>),
    Full(&'b mut FullTrainer<'a>),
}

impl Stepper<'_, '_> {
    fn step(
        &mut self,
        job: &Job,
        session: &Session,
        state: &mut State,
        examples: &[Example],
        rates: &LearningRates,
    ) -> Result<f32> {
        match self {
            Self::Lora(trainer) => {
                let confirm = || job.model_files.check();
                trainer.step(&mut state.optimizer, &mut state.scale, examples, rates, &confirm)
            }
            Self::Full(full_trainer) => full_trainer.step(session, state, examples, rates),
        }
    }

    /// Brings `state` up to date with the steps that were taken.
    fn settle(&self, state: &mut State) -> Result {
        match self {
            Self::Lora(trainer) => trainer.settle(&mut state.optimizer),
            Self::Full(_) => Ok(()),
        }
    }
}

struct Worker<'a> {
    job: &'a Job,
    session: Session<'a>,
    encodings: Encodings<'a>,
    loader: Loader<'a>,
    link: &'a Uplink,
    state: State,
    full_trainer: Option<FullTrainer<'a>>,
    scorer: Option<Scorer<'a>>,
    losses: Losses,
    /// `None` once the first steps have been judged.
    movement: Option<Movement>,
    /// Whether pictures are wanted at this step even if it has none due, or has been sampled.
    is_sample_asked: bool,
    next_send: Instant,
    lookout: Lookout,
}

impl Worker<'_> {
    /// `sampled` is the latest step at which sampling has been tried.
    fn run(&mut self, sampled: Option<usize>) -> Result<Ending> {
        loop {
            let step = self.state.optimizer.step;
            let is_new = sampled.is_none_or(|sampled| sampled < step);
            self.job.model_files.check()?;
            if is_new && self.job.calendar().measures_at(step) {
                let start = Instant::now();
                let lora = Trainable {
                    adapters: &self.job.adapters,
                    values: self.state.optimizer.result(),
                };
                let loss = examples::held_out_loss(
                    self.job,
                    &self.encodings,
                    &self.session,
                    lora,
                    &|| self.link.beat(),
                )?;
                // JSON cannot hold a loss that is not finite, and the next step halts on it.
                self.link.send(Report::Event(Event::HeldOut { step, loss: loss.min(f32::MAX) }));
                self.link.send(Report::Paused(Pause::HeldOut, start.elapsed().as_secs_f64()));
                if let Some(warning) = self.losses.after_held_out(step, loss) {
                    self.link.send(Report::Event(Event::notice(warning)));
                }
            }
            if std::mem::take(&mut self.is_sample_asked)
                || is_new && self.job.calendar().samples_at(step)
            {
                let start = Instant::now();
                self.link.send(Report::Sampling(Some(step)));
                self.sample(step)?;
                self.job.previews().owe(None);
                self.link.send(Report::Sampling(None));
                self.link.send(Report::Paused(Pause::Samples, start.elapsed().as_secs_f64()));
            }
            self.score(step)?;
            if step == self.job.steps() {
                if let Some(full_trainer) = &mut self.full_trainer {
                    match full_trainer.finish(&self.state) {
                        Err(_) if self.link.is_dismissed() => return Ok(Ending::Dismissed),
                        written => written?,
                    }
                }
                return Ok(finished(&self.session, step));
            }
            if self.link.is_dismissed() {
                return Ok(Ending::Dismissed);
            }
            if let Some(ending) = self.train()? {
                return Ok(ending);
            }
        }
    }

    /// Takes steps until another model is needed or the run is over, or ends the attempt early.
    fn train(&mut self) -> Result<Option<Ending>> {
        let job = self.job;
        let link = self.link;
        let State { optimizer, .. } = &self.state;
        let beat = || link.beat();
        let warn = |warning: Option<String>| {
            warning.into_iter().for_each(|warning| link.send(Report::Event(Event::notice(warning))))
        };
        let last_prepared =
            self.encodings.prepare(&self.session, &mut self.loader, optimizer.step + 1, &beat)?;
        let load = || self.session.load(Task::Train, &beat);
        let pipeline = self.full_trainer.is_none().then(load);
        let mut stepper = match (&pipeline, &mut self.full_trainer) {
            (Some(pipeline), _) => Stepper::Lora(AdapterTrainer::new(
                pipeline,
                &job.adapters,
                &job.config.optimizer,
                optimizer,
            )),
            (None, full_trainer) => {
                Stepper::Full(full_trainer.as_mut().expect("only a full fine-tune has no pipeline"))
            }
        };
        if !self.session.placement.target.is_cpu() {
            link.send(Report::Event(Event::progress("compiling kernels", 0, 0)));
        }
        let max_send_interval =
            if workload::is_state_on_disk(job.state_bytes()) { MAX_UNWRITTEN } else { MAX_UNSENT };

        loop {
            let start = Instant::now();
            let step = self.state.optimizer.step + 1;
            let batch = self.loader.batch(step);
            let mut examples = examples::of_step(job, &self.encodings, &batch)?;
            if let Some(pipeline) = &pipeline {
                let config = &job.config;
                preservation::add_examples(
                    config,
                    &self.encodings,
                    pipeline,
                    &batch,
                    &mut examples,
                )?;
            }
            let rates = job.peak_rates().at(step, job.steps());
            let loss = match stepper.step(job, &self.session, &mut self.state, &examples, &rates) {
                // The model has changed, and the steps before this one are sound.
                Err(error) if error.kind() == ErrorKind::BadInput && !job.config.full => {
                    stepper.settle(&mut self.state)?;
                    link.send_state(&self.state);
                    return Err(error);
                }
                result => result?,
            };
            let seconds = start.elapsed().as_secs_f64();
            let epoch = job.calendar().epoch(step);
            let event = Event::Step {
                step,
                loss,
                learning_rate: job.peak_rates().shown(step, job.steps()),
                seconds,
                epoch,
                scale: None,
                seconds_left: None,
            };
            if let Some(movement) =
                self.movement.take_if(|movement| movement.is_due(job, step, &examples))
            {
                stepper.settle(&mut self.state)?;
                match movement.check(job, step, &self.state.optimizer.values) {
                    Ok(warning) => warn(warning),
                    Err(error) => return Ok(Some(Ending::Stalled(error))),
                }
            }

            let asked = link.is_asked_to_save();
            self.is_sample_asked = asked && job.calendar().has_prompts();
            if self.is_sample_asked {
                job.previews().owe(Some(step));
            }

            let pauses = self.is_sample_asked
                || step == job.steps()
                || step == last_prepared
                || job.calendar().samples_at(step)
                || job.calendar().measures_at(step);
            let mut ending = link.is_dismissed().then_some(Ending::Dismissed);
            if !pauses && ending.is_none() {
                ending = self.lookout.ending(&self.session);
            }
            let is_due = pauses
                || asked
                || ending.is_some()
                || job.calendar().saves_at(step)
                || Instant::now() >= self.next_send;

            // The step is reported first, so that no saved state is ahead of the log.
            match &mut stepper {
                Stepper::Lora(trainer) if is_due => {
                    let start = Instant::now();
                    trainer.settle(&mut self.state.optimizer)?;
                    link.send(Report::Event(event));
                    link.send_state(&self.state);
                    // Sending takes about a fiftieth of the run's time, unless the interval would be too long.
                    self.next_send = Instant::now() + (50 * start.elapsed()).min(max_send_interval);
                }
                Stepper::Lora(_) => link.send(Report::Event(event)),
                Stepper::Full(full_trainer) => {
                    link.send(Report::Event(event));
                    full_trainer.write_due(
                        &self.state,
                        ending.is_some() || step == job.steps(),
                        asked,
                    );
                }
            }
            if asked {
                link.send(Report::Answered);
            }
            warn(self.losses.after_step(step, loss, &examples));
            if pauses || ending.is_some() {
                return Ok(ending);
            }
        }
    }

    /// Any failure but the device's ends only the scoring.
    fn score(&mut self, step: usize) -> Result {
        let Some(scorer) = &mut self.scorer else { return Ok(()) };
        self.link.send(Report::Scoring(true));
        match scorer.catch_up(&self.session, step, &|| self.link.beat()) {
            Err(error) if self.session.placement.device.status().is_ok() => {
                (self.session.request.report)(scoring::not_scoring(&error));
                self.scorer = None;
            }
            result => result?,
        }
        self.link.send(Report::Scoring(false));
        Ok(())
    }

    /// Only a failure that has spoiled the device ends the attempt.
    fn sample(&self, step: usize) -> Result {
        let lora =
            Trainable { adapters: &self.job.adapters, values: self.state.optimizer.result() };
        match self.job.previews().draw(
            &self.session,
            &self.encodings.tokenizer,
            lora,
            step,
            &|| self.link.beat(),
        ) {
            Err(error) if self.session.placement.device.status().is_ok() => {
                (self.session.request.report)(Event::notice(format!(
                    "no sample pictures for step {step}: {error}"
                )));
                Ok(())
            }
            result => result,
        }
    }
}
