//! The training loop of a LoRA or a full fine-tune, on one device or on several. It may die at any
//! moment: the supervisor has the last good state.

use std::time::{Duration, Instant};

use super::attempt::MAX_UNSENT;
use super::full_trainer::FullTrainer;
use super::health::{Losses, Movement};
use super::link::Uplink;
use super::messages::{Assignment, Ending, Report};
use super::pace::Pause;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::job::state::{self, State};
use crate::job::{Job, workload};

/// The most work that the supervisor may be behind, where each state is gigabytes that go to the disk.
const MAX_UNWRITTEN: Duration = Duration::from_secs(600);

/// Takes steps until another model is needed or the run is over, or ends the attempt early.
pub type TakeSteps<'a> = &'a mut dyn FnMut(&mut dyn Stepper, &mut State) -> Result<Option<Ending>>;

/// What does a run's work: one device, or a team of them.
pub trait Devices {
    fn held_out_loss(&mut self, state: &mut State) -> Result<f32>;

    /// Draws and writes the sample pictures.
    fn sample(&mut self, state: &mut State) -> Result;

    fn score(&mut self, state: &mut State) -> Result;

    /// Makes ready to train, for as long as `take_steps` takes.
    fn train(&mut self, state: &mut State, take_steps: TakeSteps) -> Result<Option<Ending>>;

    /// After an early end, brings `state` up to its last step and says whether that could be done.
    fn salvage(&mut self, state: &mut State) -> bool;

    fn finished(&self, steps: usize) -> Ending;
}

pub trait Stepper {
    /// Takes the step after the state's. The state's lists may lag until [`Self::settle`].
    fn step(&mut self, state: &mut State) -> Result<Stepped>;

    fn settle(&mut self, state: &mut State) -> Result;

    /// The last step that it is ready for.
    fn last_step(&self) -> usize {
        usize::MAX
    }

    /// Why the attempt should end here, if it should.
    fn ending(&mut self) -> Option<Ending> {
        None
    }
}

pub struct Stepped {
    pub loss: f32,
    /// What predicting zeros would have given.
    pub loss_of_zeros: f64,
    /// Of several devices, the mean time that they computed for.
    pub busy_seconds: Option<f64>,
    pub sent_bytes: Option<u64>,
}

/// Fails unless `state` is of this job's LoRA. A full fine-tune's is only an outline as yet.
pub fn check_layout(job: &Job, state: &State) -> Result {
    if job.config.full || state.record.layout == state::layout(&job.adapters) {
        return Ok(());
    }
    Err(Error::input(
        "the model or --from-lora changed while the run was going",
        "run the command again",
    ))
}

pub struct Worker<'a> {
    job: &'a Job,
    link: &'a Uplink,
    assignment: &'a Assignment,
    full_trainer: Option<FullTrainer<'a>>,
    losses: Losses,
    /// `None` once the first steps have been judged.
    movement: Option<Movement>,
    /// Whether pictures are wanted at this step even if it has none due, or has been sampled.
    is_sample_asked: bool,
    next_send: Instant,
}

impl<'a> Worker<'a> {
    pub fn new(
        job: &'a Job,
        link: &'a Uplink,
        assignment: &'a Assignment,
        full_trainer: Option<FullTrainer<'a>>,
        state: &State,
    ) -> Self {
        let step = state.optimizer.step;
        // After a failure they are passed over, as they may have been its cause.
        let is_due = job.calendar().samples_at(step) || job.previews().are_owed(step);
        Self {
            job,
            link,
            assignment,
            full_trainer,
            losses: Losses::new(job),
            movement: Movement::new(job, &state.optimizer.values),
            is_sample_asked: !assignment.plain && is_due && job.previews().are_missing(step),
            next_send: Instant::now(),
        }
    }

    /// Does the rest of the run. If that ends early, the steps that were sound are kept.
    pub fn run(mut self, devices: &mut dyn Devices, state: &mut State) -> Result<Ending> {
        let ending = match self.follow_calendar(devices, state) {
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(Ending::Dismissed),
            ending => ending,
        };
        let is_stopped = matches!(ending, Ok(Ending::Dismissed));
        let has_failed = ending.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unsound);
        if (is_stopped || has_failed) && devices.salvage(state) {
            match &mut self.full_trainer {
                Some(full_trainer) if is_stopped => {
                    full_trainer.stop(state, self.assignment.is_attended)
                }
                Some(full_trainer) => full_trainer.write_state(state),
                None => self.link.send_state(state),
            }
        }
        ending
    }

    fn follow_calendar(&mut self, devices: &mut dyn Devices, state: &mut State) -> Result<Ending> {
        let Self { job, link, .. } = *self;
        loop {
            let step = state.optimizer.step;
            let is_new = self.assignment.sampled.is_none_or(|sampled| sampled < step);
            job.model_files.check()?;
            if is_new && job.calendar().measures_at(step) {
                let start = Instant::now();
                let loss = devices.held_out_loss(state)?;
                link.send(Report::Event(Event::HeldOut { step, loss }));
                link.send(Report::Paused(Pause::HeldOut, start.elapsed().as_secs_f64()));
                warn(link, self.losses.after_held_out(step, loss));
            }
            if std::mem::take(&mut self.is_sample_asked)
                || is_new && job.calendar().samples_at(step)
            {
                let start = Instant::now();
                link.send(Report::Sampling(Some(step)));
                devices.sample(state)?;
                job.previews().owe(None);
                link.send(Report::Sampling(None));
                link.send(Report::Paused(Pause::Samples, start.elapsed().as_secs_f64()));
            }
            devices.score(state)?;
            if step == job.steps() {
                if let Some(full_trainer) = &mut self.full_trainer {
                    match full_trainer.finish(state) {
                        Err(_) if link.is_dismissed() => return Ok(Ending::Dismissed),
                        written => written?,
                    }
                }
                return Ok(devices.finished(step));
            }
            if link.is_dismissed() {
                return Ok(Ending::Dismissed);
            }
            if let Some(ending) =
                devices.train(state, &mut |stepper, state| self.take_steps(stepper, state))?
            {
                return Ok(ending);
            }
        }
    }

    fn take_steps(
        &mut self,
        stepper: &mut dyn Stepper,
        state: &mut State,
    ) -> Result<Option<Ending>> {
        let Self { job, link, .. } = *self;
        let max_send_interval =
            if workload::is_state_on_disk(job.state_bytes()) { MAX_UNWRITTEN } else { MAX_UNSENT };

        loop {
            let start = Instant::now();
            let Stepped { loss, loss_of_zeros, busy_seconds, sent_bytes } =
                match stepper.step(state) {
                    // The model has changed, and the steps before this one are sound.
                    Err(error) if error.kind() == ErrorKind::BadInput && !job.config.full => {
                        stepper.settle(state)?;
                        link.send_state(state);
                        return Err(error);
                    }
                    result => result?,
                };
            let step = state.optimizer.step;
            let seconds = start.elapsed().as_secs_f64();
            let event = Event::Step {
                step,
                loss,
                learning_rate: job.peak_rates().shown(step, job.steps()),
                seconds,
                epoch: job.calendar().epoch(step),
                scale: None,
                seconds_left: None,
                waiting_seconds: busy_seconds.map(|busy| (seconds - busy).max(0.0)),
                sent_bytes,
            };
            if let Some(movement) =
                self.movement.take_if(|movement| movement.is_due(job, step, loss_of_zeros))
            {
                // A full fine-tune's values never lag, and its other lists are long.
                if !job.config.full {
                    stepper.settle(state)?;
                }
                match movement.check(job, step, &state.optimizer.values) {
                    Ok(warning) => warn(link, warning),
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
                || step == stepper.last_step()
                || job.calendar().samples_at(step)
                || job.calendar().measures_at(step);
            let mut ending = link.is_dismissed().then_some(Ending::Dismissed);
            if !pauses && ending.is_none() {
                ending = stepper.ending();
            }
            let is_due = pauses
                || asked
                || ending.is_some()
                || job.calendar().saves_at(step)
                || Instant::now() >= self.next_send;

            // The step is reported first, so that no saved state is ahead of the log.
            match &mut self.full_trainer {
                None if is_due => {
                    let start = Instant::now();
                    stepper.settle(state)?;
                    link.send(Report::Event(event));
                    link.send_state(state);
                    // Sending takes about a fiftieth of the run's time, unless the interval would be too long.
                    self.next_send = Instant::now() + (50 * start.elapsed()).min(max_send_interval);
                }
                Some(full_trainer)
                    if full_trainer.is_due(
                        step,
                        ending.is_some() || step == job.steps(),
                        asked,
                    ) =>
                {
                    link.send(Report::Event(event));
                    stepper.settle(state)?;
                    full_trainer.write_due(state, asked);
                }
                _ => link.send(Report::Event(event)),
            }
            if asked {
                link.send(Report::Answered);
            }
            warn(link, self.losses.after_step(step, loss, loss_of_zeros));
            if pauses || ending.is_some() {
                return Ok(ending);
            }
        }
    }
}

fn warn(link: &Uplink, warning: Option<String>) {
    warning.into_iter().for_each(|warning| link.send(Report::Event(Event::notice(warning))))
}
