//! Rank 0's work: it cuts each batch and each chore among the devices that are ready, and has
//! whatever one of them loses done again.

use std::ops::Range;

use super::desk::Desk;
use super::member::Member;
use super::orders::{Order, Reply};
use super::replica::{self, Answer, Task};
use super::seat::Condition;
use super::shares::{self, Shares};
use super::{Team, forecast, of_rank};
use crate::config::Fallback;
use crate::error::{ErrorKind, Result};
use crate::event::{Event, Outcome};
use crate::hardware::{DeviceName, Precision};
use crate::host_buffer::copy;
use crate::job::state::State;
use crate::job::{Job, full, previews};
use crate::mpi::Backoff;
use crate::planner::{MemorySize, Spill};
use crate::run::diffusion::JobBrief;
use crate::run::full_trainer::FullTrainer;
use crate::run::link::Uplink;
use crate::run::messages::{Assignment, Ending, Report};
use crate::run::supervisor::interrupted;
use crate::run::worker::{self, Devices, Stepped, Stepper, TakeSteps, Worker};
use crate::train::diverged;
use crate::train::gradient::not_finite;

/// How often sample pictures and their scores are tried. They may be what makes a device fail.
const TRIES: usize = 2;

pub fn lead(
    team: &Team,
    brief: JobBrief,
    assignment: &Assignment,
    mut state: State,
    link: &Uplink,
) -> Result<Ending> {
    let report = &|event| link.send(Report::Event(event));
    let job = &brief.clone().open(assignment, report)?;
    worker::check_layout(job, &state)?;
    let mut leader = Leader {
        job,
        team,
        link,
        member: Member::new(job, team, &brief, &assignment.hardware)?,
        desk: Desk::new(team, link),
        shares: Shares::new(job.config.batch),
        optimizer_seconds: forecast::optimizer_seconds(job, &team.world),
        has_plan: false,
        settled: 0,
    };
    let precision = Some(assignment.hardware.precision)
        .filter(|forced| *forced != job.config.hardware.precision);
    let mut work = || {
        leader.give(&Order::Begin(precision), &mut state)?;
        leader.await_devices(true)?;
        link.may_proceed().then_some(()).ok_or_else(interrupted)?;

        let mut values = replica::map(&leader.member.values)?;
        let mut full_trainer = None;
        if job.config.full {
            // With several ranks, these lists are only where the shards are put together.
            let spill = if team.world.size > 1 { Spill::Moments } else { team.budget.spill };
            let zeros = |list, len| match list {
                0 => replica::map(&leader.member.values),
                _ => full::optimizer_list(job, spill, list, len),
            };
            full_trainer = Some(FullTrainer::open(job, &zeros, &mut state, link, report)?);
        } else {
            copy(&mut values, &state.optimizer.values);
            state.optimizer.values = values;
        }
        leader.settled = state.optimizer.step;
        leader.give(&Order::Scatter(leader.settled), &mut state)?;
        Worker::new(job, link, assignment, full_trainer, &state).run(&mut leader, &mut state)
    };
    let ending = work();
    // A rank that is lost by now has cost the run nothing more.
    leader.desk.halt(&mut leader.member.seats).ok();
    match ending {
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(Ending::Dismissed),
        ending => ending,
    }
}

struct Leader<'a> {
    job: &'a Job,
    team: &'a Team,
    link: &'a Uplink,
    member: Member<'a>,
    desk: Desk<'a>,
    shares: Shares,
    optimizer_seconds: f64,
    has_plan: bool,
    /// The step that the state's lists are of.
    settled: usize,
}

impl Leader<'_> {
    fn report(&self, event: Event) {
        self.link.send(Report::Event(event));
    }

    fn poll(&mut self) -> Result<bool> {
        self.member.poll(&mut |seats| self.desk.attend(seats))
    }

    /// Has every rank carry out an order, and joins their replies.
    fn give(&mut self, order: &Order, state: &mut State) -> Result<Reply> {
        self.desk.send(order)?;
        let own = self
            .member
            .obey(order, Some(&mut state.optimizer), &mut |seats| self.desk.attend(seats))?;
        self.desk.replies[0] = Some(own);
        let mut backoff = Backoff::new();
        while self.desk.replies.iter().any(Option::is_none) {
            backoff.rest(self.poll()?);
        }
        let mut all = Reply::default();
        for reply in self.desk.replies.iter_mut().filter_map(Option::take) {
            all.answers.extend(reply.answers);
            all.squares += reply.squares;
            all.has_diverged |= reply.has_diverged;
        }
        Ok(all)
    }

    /// One thing for each seat, listed rank by rank.
    fn by_rank<T>(&self, all: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
        let mut all = all.into_iter();
        self.desk.rolls.iter().map(|roll| all.by_ref().take(roll.seats.len()).collect()).collect()
    }

    /// Waits until a device is ready, and at the run's start until no other is still starting.
    fn await_devices(&mut self, is_start: bool) -> Result {
        let mut backoff = Backoff::new();
        let mut is_waiting = false;
        loop {
            let has_news = self.poll()?;
            if self.desk.is_halted {
                return Err(interrupted());
            }
            let seats = || forecast::seats(&self.desk.rolls);
            let count = |condition| seats().filter(|(_, seat)| seat.condition == condition).count();
            let [ready, starting] = [Condition::Ready, Condition::Starting].map(count);
            let is_unplanned = seats()
                .any(|(_, seat)| seat.condition == Condition::Starting && seat.offer.is_none());
            for (rank, seat) in seats() {
                match &seat.condition {
                    Condition::Fatal(error) => {
                        return Err(of_rank(&self.team.world, rank, error.clone()));
                    }
                    // The CPU would only be slower to find the same, and waiting would change nothing.
                    Condition::Out(error)
                        if ready + starting == 0
                            && seat.has_worked
                            && error.kind() == ErrorKind::Unsound =>
                    {
                        return Err(error.clone());
                    }
                    _ => {}
                }
            }

            let spare = self.member.seats.get_mut(self.team.cards.len());
            match spare.map(|spare| (spare.status.condition.clone(), spare)) {
                Some((Condition::Ready, spare)) if ready > 1 => spare.dismiss(),
                Some((Condition::Starting, spare)) if ready > 0 => spare.dismiss(),
                Some((Condition::Spare, spare)) if ready + starting == 0 => {
                    spare.wake();
                    self.link.send(Report::Remark(
                        "no card can take a share; running on the CPU, which is much slower".into(),
                    ));
                }
                _ if ready + starting == 0 => self.wait_for_room(&mut is_waiting)?,
                _ if ready > 0 && !(is_start && starting > 0) => {
                    self.announce(false);
                    return Ok(());
                }
                _ if !self.has_plan && !is_unplanned => self.announce(true),
                _ => {}
            }
            backoff.rest(has_news);
        }
    }

    /// Fails unless `--fallback` says to wait, and memory is what a device lacks.
    fn wait_for_room(&self, is_waiting: &mut bool) -> Result {
        let rolls = &self.desk.rolls;
        let is_full = |condition: &Condition| match condition {
            Condition::Out(error) => error.kind() == ErrorKind::OutOfMemory,
            _ => false,
        };
        let may_get_room = forecast::seats(rolls).any(|(_, seat)| is_full(&seat.condition));
        if self.job.config.fallback != Fallback::Wait || !may_get_room {
            return Err(forecast::first_error(rolls).unwrap_or_else(interrupted));
        }
        if !std::mem::replace(is_waiting, true) {
            self.link.send(Report::Remark("no device has room; waiting for memory".into()));
        }
        Ok(())
    }

    /// Reviews the shares, and reports the plan if they have been decided again.
    fn announce(&mut self, is_first: bool) {
        let rolls = &self.desk.rolls;
        let is_new = self.shares.review(&forecast::candidates(rolls, is_first));
        let compose = || {
            forecast::compose(
                self.job,
                &self.team.world,
                rolls,
                &self.shares,
                self.optimizer_seconds,
            )
        };
        let Some((forecast, _)) = is_new.then(compose).flatten() else { return };
        // The supervisor goes on in f32 if a run stalls in f16.
        let in_f16 = forecast
            .replicas
            .iter()
            .map(|replica| replica.precision)
            .find(|own| *own == Precision::F16);
        self.link.send(Report::Placed {
            device: forecast.device,
            precision: in_f16.unwrap_or(forecast.precision),
            usage: MemorySize { vram: forecast.vram_bytes, ram: forecast.ram_bytes },
            slow: true,
        });
        self.report(Event::Plan(forecast));
        self.has_plan = true;
    }

    /// Has `count` things done, each run of them as one `task`, and tries each so many times.
    /// A run that is given up has `None` for its answer.
    fn share_out(
        &mut self,
        state: &mut State,
        count: usize,
        tries: usize,
        task: impl Fn(Range<usize>) -> Task,
    ) -> Result<Vec<Option<Answer>>> {
        let mut answers = Vec::new();
        let mut left = vec![(0..count, 1)];
        while let Some((things, attempt)) = left.pop() {
            self.await_devices(false)?;
            let places = shares::places(&self.shares.of_chores(things.len()), things.start);
            let tasks = places.iter().map(|own| (!own.is_empty()).then(|| task(own.clone())));
            let reply = self.give(&Order::Assign(self.by_rank(tasks)), state)?;
            for (own, answer) in
                places.into_iter().zip(reply.answers).filter(|(own, _)| !own.is_empty())
            {
                match answer {
                    None if attempt < tries => left.push((own, attempt + 1)),
                    answer => answers.push(answer),
                }
            }
        }
        Ok(answers)
    }
}

impl Devices for Leader<'_> {
    fn held_out_loss(&mut self, state: &mut State) -> Result<f32> {
        let answers =
            self.share_out(state, self.job.dataset.held_out.len(), usize::MAX, Task::Measure)?;
        let loss = |answer| if let Some(Answer::Loss(part)) = answer { part } else { 0.0 };
        Ok(answers.into_iter().map(loss).sum::<f32>().min(f32::MAX))
    }

    fn sample(&mut self, state: &mut State) -> Result {
        let step = state.optimizer.step;
        let previews = self.job.previews();
        for answer in self
            .share_out(state, previews.prompts().len(), TRIES, |places| Task::Draw(step, places))?
        {
            let Some(Answer::Pictures(all)) = answer else {
                self.report(previews::not_drawn(step, "the devices that drew them failed"));
                continue;
            };
            for (place, picture) in
                all.iter().filter_map(|drawn| Some((drawn.place, drawn.picture()?)))
            {
                let written = previews.write(step, place, &picture, &|event| self.report(event));
                written.unwrap_or_else(|error| self.report(previews::not_drawn(step, error)));
            }
        }
        Ok(())
    }

    /// The pictures are on rank 0's disk, so one of its own devices does this.
    fn score(&mut self, state: &mut State) -> Result {
        let step = state.optimizer.step;
        if self.job.scorer.is_none() {
            return Ok(());
        }
        for _ in 0..TRIES {
            self.await_devices(false)?;
            let own =
                self.desk.rolls[0].seats.iter().position(|seat| seat.condition == Condition::Ready);
            let tasks = (0..self.shares.pictures.len())
                .map(|seat| (own == Some(seat)).then_some(Task::Score(step)));
            if self
                .give(&Order::Assign(self.by_rank(tasks)), state)?
                .answers
                .iter()
                .any(Option::is_some)
            {
                return Ok(());
            }
        }
        self.report(Event::notice(format!(
            "step {step} is not scored yet, as no device of rank 0 could do it"
        )));
        Ok(())
    }

    fn train(&mut self, state: &mut State, take_steps: TakeSteps) -> Result<Option<Ending>> {
        let has_gpu =
            forecast::seats(&self.desk.rolls).any(|(_, seat)| seat.device != DeviceName::CPU);
        if has_gpu && !self.shares.is_measured() {
            self.report(Event::progress("compiling kernels", 0, 0));
        }
        take_steps(self, state)
    }

    fn salvage(&mut self, state: &mut State) -> bool {
        self.team.world.check().and_then(|()| self.settle(state)).is_ok()
    }

    fn finished(&self, steps: usize) -> Ending {
        let seats = forecast::seats(&self.desk.rolls).zip(&self.shares.pictures);
        let first = seats.filter(|(_, share)| **share > 0).map(|((_, seat), _)| seat).next();
        let (device, peak_vram_bytes) =
            first.map_or((DeviceName::CPU, 0), |seat| (seat.device, seat.peak_vram_bytes));
        Ending::Finished(Outcome { steps, device, peak_vram_bytes })
    }
}

impl Stepper for Leader<'_> {
    fn step(&mut self, state: &mut State) -> Result<Stepped> {
        let Self { job, team, .. } = *self;
        let step = state.optimizer.step + 1;
        let sent_before = team.world.sent_bytes();
        // A step counts only once every share of it has come back sound.
        let (shares, reply) = loop {
            self.await_devices(false)?;
            let shares = self.shares.of_step();
            let places = self.by_rank(shares::places(&shares, 0));
            let reply = self
                .give(&Order::Differentiate { step, factor: state.scale.factor, places }, state)?;
            let is_whole = shares
                .iter()
                .zip(&reply.answers)
                .all(|(share, answer)| *share == 0 || answer.is_some());
            if reply.answers.iter().any(|answer| matches!(answer, Some(Answer::Overflowed))) {
                state.scale.halve();
            } else if is_whole {
                break (shares, reply);
            }
        };
        if reply.has_diverged {
            return Err(not_finite("gradient", false));
        }

        let [mut loss, mut loss_of_zeros, mut busy, mut working] = [0.0; 4];
        for (place, answer) in reply.answers.iter().enumerate() {
            if let Some(Answer::Gradient { loss: own, loss_of_zeros: of_zeros, seconds }) = answer {
                self.shares.measure(place, seconds / shares[place] as f64);
                loss += own;
                loss_of_zeros += of_zeros;
                busy += seconds;
                working += 1.0;
            }
        }
        let offers = forecast::seats(&self.desk.rolls).filter_map(|(_, seat)| seat.offer.as_ref());
        if offers.into_iter().any(|offer| offer.forecast.precision == Precision::F16) {
            state.scale.after_finite_step();
        }

        let rates = job.peak_rates().at(step, job.steps());
        if self
            .give(&Order::Update { norm: reply.squares.sqrt() as f32, rates }, state)?
            .has_diverged
        {
            return Err(diverged(&job.adapters));
        }
        state.optimizer.step = step;
        let sent_bytes = (team.world.size > 1).then(|| team.world.sent_bytes() - sent_before);
        Ok(Stepped {
            loss: loss as f32,
            loss_of_zeros,
            busy_seconds: Some(busy / working),
            sent_bytes,
        })
    }

    fn settle(&mut self, state: &mut State) -> Result {
        if self.settled != state.optimizer.step {
            self.give(&Order::Gather, state)?;
            self.settled = state.optimizer.step;
        }
        Ok(())
    }
}
