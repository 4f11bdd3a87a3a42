//! A run's work on one device.

use super::attempt::{Attempt, Lookout, finished};
use super::diffusion::JobBrief;
use super::full_trainer::{FullStepper, FullTrainer};
use super::link::Uplink;
use super::messages::{Ending, Report};
use super::worker::{self, Devices, Stepped, Stepper, TakeSteps, Worker};
use crate::adapters::Trainable;
use crate::data::Loader;
use crate::error::Result;
use crate::event::Event;
use crate::job::scoring::{self, Scorer};
use crate::job::state::State;
use crate::job::{Encodings, Job, examples, forecast, full, preservation, previews, workload};
use crate::pipeline::Pipeline;
use crate::planner::Task;
use crate::session::Session;
use crate::train::AdapterTrainer;

pub fn work(attempt: &Attempt, brief: JobBrief, mut state: State) -> Result<Ending> {
    let Attempt { assignment, link, report, .. } = *attempt;
    let only_class = brief.only_class;
    let job = &brief.open(assignment, report)?;
    if !only_class {
        worker::check_layout(job, &state)?;
    }

    let session = attempt.open(workload::request(job, report), |request, placement| {
        (!only_class).then(|| forecast::of(job, request, placement))
    })?;
    let encodings = Encodings::open(job, report)?;
    if only_class {
        let is_done = job.class_pictures().draw(
            &job.missing_class_pictures(),
            &session,
            &encodings.tokenizer,
            &|| link.beat(),
            &|| link.is_dismissed(),
        )?;
        return Ok(if is_done { finished(&session, 0) } else { Ending::Dismissed });
    }
    encodings.complete(&session, None, &|| link.beat())?;
    if !link.may_proceed() {
        return Ok(Ending::Dismissed);
    }

    let spill = session.placement.spill();
    let open = || -> Result<_> {
        let stepper = FullStepper::new(job, spill, link)?;
        let zeros = |list, len| full::optimizer_list(job, spill, list, len);
        Ok((FullTrainer::open(job, &zeros, &mut state, link, report)?, stepper))
    };
    let (full_trainer, full_stepper) =
        job.config.full.then(|| link.on_host(open)).transpose()?.unzip();
    let mut solo = Solo {
        job,
        link,
        session,
        encodings,
        loader: job.loader(),
        scorer: Scorer::new(job),
        full_stepper,
        lookout: attempt.lookout(),
    };
    Worker::new(job, link, assignment, full_trainer, &state).run(&mut solo, &mut state)
}

struct Solo<'a> {
    job: &'a Job,
    link: &'a Uplink,
    session: Session<'a>,
    encodings: Encodings<'a>,
    loader: Loader<'a>,
    scorer: Option<Scorer<'a>>,
    full_stepper: Option<FullStepper<'a>>,
    lookout: Lookout,
}

impl Devices for Solo<'_> {
    fn held_out_loss(&mut self, state: &mut State) -> Result<f32> {
        let Self { job, link, .. } = *self;
        let lora = Trainable { adapters: &job.adapters, values: state.optimizer.result() };
        let all = 0..job.dataset.held_out.len();
        examples::held_out_loss(job, &self.encodings, &self.session, lora, all, &|| link.beat())
    }

    fn sample(&mut self, state: &mut State) -> Result {
        let Self { job, link, .. } = *self;
        let step = state.optimizer.step;
        let lora = Trainable { adapters: &job.adapters, values: state.optimizer.result() };
        let previews = job.previews();
        let write =
            &mut |place, drawn| previews.write(step, place, &drawn, self.session.request.report);
        let all = 0..previews.prompts().len();
        let drawn = previews.draw(
            &self.session,
            &self.encodings.tokenizer,
            lora,
            all,
            &|| link.beat(),
            write,
        );
        excuse_drawing(drawn, &self.session, step)
    }

    fn score(&mut self, state: &mut State) -> Result {
        score(&mut self.scorer, &self.session, state.optimizer.step, self.link)
    }

    fn train(&mut self, state: &mut State, take_steps: TakeSteps) -> Result<Option<Ending>> {
        let Self { job, link, ref session, .. } = *self;
        let beat = || link.beat();
        let rest = state.optimizer.step + 1..=job.steps();
        let last_step =
            self.encodings.prepare(session, &mut self.loader, rest, 0..job.config.batch, &beat)?;
        let pipeline;
        let trainer = match &mut self.full_stepper {
            Some(full_stepper) => Trainer::Full(full_stepper),
            None => {
                pipeline = session.load(Task::Train, &beat);
                let trainer = AdapterTrainer::new(
                    &pipeline,
                    &job.adapters,
                    &job.config.optimizer,
                    &state.optimizer,
                );
                Trainer::Lora(trainer, &pipeline)
            }
        };
        if !session.placement.target.is_cpu() {
            link.send(Report::Event(Event::progress("compiling kernels", 0, 0)));
        }
        let (encodings, loader, lookout) = (&self.encodings, &mut self.loader, &mut self.lookout);
        take_steps(
            &mut Steps { job, session, encodings, loader, lookout, trainer, last_step },
            state,
        )
    }

    /// A device's failure leaves a full fine-tune's state intact, as that is on the host.
    fn salvage(&mut self, _: &mut State) -> bool {
        self.job.config.full
    }

    fn finished(&self, steps: usize) -> Ending {
        finished(&self.session, steps)
    }
}

/// Only a failure that has spoiled the device ends the attempt.
pub fn excuse_drawing(drawn: Result, session: &Session, step: usize) -> Result {
    match drawn {
        Err(error) if session.placement.device.status().is_ok() => {
            (session.request.report)(previews::not_drawn(step, error));
            Ok(())
        }
        result => result,
    }
}

/// Any failure but the device's ends only the scoring.
pub fn score(scorer: &mut Option<Scorer>, session: &Session, step: usize, link: &Uplink) -> Result {
    let Some(scoring) = scorer else { return Ok(()) };
    link.send(Report::Scoring(true));
    match scoring.catch_up(session, step, &|| link.beat()) {
        Err(error) if session.placement.device.status().is_ok() => {
            (session.request.report)(scoring::not_scoring(&error));
            *scorer = None;
        }
        result => result?,
    }
    link.send(Report::Scoring(false));
    Ok(())
}

enum Trainer<'a, 'b> {
    Lora(AdapterTrainer<'b>, &'b Pipeline<'b>),
    Full(&'b mut FullStepper<'a>),
}

/// The device while it has the denoiser.
struct Steps<'a, 'b> {
    job: &'a Job,
    session: &'b Session<'a>,
    encodings: &'b Encodings<'a>,
    loader: &'b mut Loader<'a>,
    lookout: &'b mut Lookout,
    trainer: Trainer<'a, 'b>,
    last_step: usize,
}

impl Stepper for Steps<'_, '_> {
    fn step(&mut self, state: &mut State) -> Result<Stepped> {
        let Self { job, encodings, .. } = *self;
        let step = state.optimizer.step + 1;
        let batch = self.loader.batch(step);
        let mut examples = examples::of_step(job, encodings, &batch)?;
        let rates = job.peak_rates().at(step, job.steps());
        let loss = match &mut self.trainer {
            Trainer::Lora(trainer, pipeline) => {
                preservation::add_examples(
                    &job.config,
                    encodings,
                    pipeline,
                    &batch,
                    &mut examples,
                )?;
                let confirm = || job.model_files.check();
                trainer.step(&mut state.optimizer, &mut state.scale, &examples, &rates, &confirm)?
            }
            Trainer::Full(stepper) => stepper.step(self.session, state, &examples, &rates)?,
        };
        let loss_of_zeros = examples::loss_of_zeros(&examples);
        Ok(Stepped { loss, loss_of_zeros, busy_seconds: None, sent_bytes: None })
    }

    fn settle(&mut self, state: &mut State) -> Result {
        match &self.trainer {
            Trainer::Lora(trainer, _) => trainer.settle(&mut state.optimizer),
            Trainer::Full(_) => Ok(()),
        }
    }

    fn last_step(&self) -> usize {
        self.last_step
    }

    fn ending(&mut self) -> Option<Ending> {
        self.lookout.ending(self.session)
    }
}
