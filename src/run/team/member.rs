//! What every rank does, rank 0 too: it has the seats of its devices and a shard of the optimizer,
//! and carries out the leader's orders.

use std::cell::OnceCell;
use std::ops::Range;

use super::Team;
use super::orders::{Order, Reply, Roll};
use super::replica::{self, Answer, ReplicaBrief, Share, Task};
use super::seat::{Seat, Status};
use super::sum::{self, Sum, Term};
use super::transfer::{self, transfer};
use crate::config::Fallback;
use crate::error::Result;
use crate::hardware::{Choice, DeviceName, Hardware, MAX_DEVICES};
use crate::host_buffer::{HostBuffer, SharedBuffer, copy};
use crate::job::{Job, full};
use crate::mpi::{Backoff, World};
use crate::planner::Spill;
use crate::run::diffusion::JobBrief;
use crate::run::messages::Assignment;
use crate::train::gradient::not_finite;
use crate::train::optimizer::{LearningRates, Optimizer, Shard, tensor_shapes};
use crate::{files, subprocess};

/// Is called over and over while a member waits, to pass on what its seats have to say and to
/// dismiss them if the run is to stop. It says whether anything has happened.
pub type Attend<'a> = &'a mut dyn FnMut(&mut [Seat]) -> Result<bool>;

pub struct Member<'a> {
    job: &'a Job,
    world: &'a World,
    /// The seats are dropped first, so that no replica outlasts the lists.
    pub seats: Vec<Seat>,
    shards: Vec<Shard>,
    /// What the replicas read. Rank 0's state has these very values.
    pub values: SharedBuffer,
    /// Each seat's.
    gradients: Vec<HostBuffer>,
    /// Where the replicas find any average of the values, while nothing is being trained.
    average: HostBuffer,
    /// The rank's shard of the gradients' sum over all ranks.
    total: HostBuffer,
    /// The values, and the rank's shard of the other lists. A rank that is alone steps the state's own.
    shard: Optimizer,
}

impl Team {
    /// `hardware` for the replica of the `card` at this place, or for the spare that follows them.
    pub(super) fn hardware_of(&self, hardware: &Hardware, place: usize) -> Hardware {
        let device = self.cards.get(place).map_or(DeviceName::CPU, |card| card[0]);
        let all = &self.budget.replicas;
        let ram = Some(all.get(place).copied().unwrap_or(all.iter().sum()));
        let vram = hardware.vram.filter(|_| device != DeviceName::CPU);
        Hardware { ram, vram, ..hardware.clone().on(Some(Choice::One(device))) }
    }

    pub(super) fn roll(&self, seats: Vec<Status>) -> Roll {
        let budget = &self.budget;
        Roll {
            seats,
            ram_bytes: budget.own,
            ram_budget_bytes: budget.whole,
            spill: budget.spill,
            written_bytes: budget.written,
        }
    }
}

impl<'a> Member<'a> {
    /// Starts its replicas. They read no value before they have a task.
    pub fn new(
        job: &'a Job,
        team: &'a Team,
        brief: &JobBrief,
        hardware: &Hardware,
    ) -> Result<Self> {
        let world = &*team.world;
        let options = &job.config.optimizer;
        let shapes = tensor_shapes(&job.adapters);
        let shards = Shard::all(&shapes, world.size);
        // Only rank 0 is sure to have the folder of the result.
        let cache = files::cache_folder();
        let folder = match world.rank {
            0 => full::beside_result(job),
            _ => (&*cache, "set LORAKILN_CACHE to a folder on another disk"),
        };
        let spill = team.budget.spill;
        let shared = |len, from| full::zeros_in(folder, len, spill >= from, SharedBuffer::zeros);
        let private = |len, from| full::zeros_in(folder, len, spill >= from, HostBuffer::zeros);

        let values = shared(Optimizer::lengths(options, &shapes)[0], Spill::Values)?;
        let mut lists = <[HostBuffer; 5]>::default();
        lists[0] = replica::map(&values)?;
        if world.size > 1 {
            for (list, parts) in
                lists[1..].iter_mut().zip(&Shard::parts(&shards, options)[world.rank])
            {
                *list = private(parts.iter().map(Range::len).sum(), Spill::Moments)?;
            }
        }
        let gradients = team.cards.iter().map(|_| shared(job.adapters.len(), Spill::Gradient));
        let mut gradients = gradients.collect::<Result<Vec<_>>>()?;

        // The spare and the average need a list only while no card does, so they borrow the first
        // card's. A thread that has hung cannot be killed, and might write to it again.
        let borrowed = match subprocess::is_enabled() {
            true => gradients[0].clone(),
            false => shared(job.adapters.len(), Spill::Gradient)?,
        };
        let mut cards = team.cards.clone();
        if world.rank == 0
            && job.config.fallback == Fallback::Cpu
            && !cards.contains(&vec![DeviceName::CPU])
        {
            cards.push(vec![DeviceName::CPU]);
            gradients.push(borrowed.clone());
        }
        let owner = if world.size > 1 { format!("rank {}'s ", world.rank) } else { String::new() };
        let seat = |(place, card): (usize, &Vec<DeviceName>)| {
            let brief = ReplicaBrief {
                job: brief.clone(),
                number: world.rank * MAX_DEVICES + place,
                replicas: team.replicas(),
                threads: rayon::current_num_threads(),
                values: values.clone(),
                result: if options.keeps_average() { &borrowed } else { &values }.clone(),
                gradient: gradients[place].clone(),
            };
            let assignment = Assignment {
                may_score: world.rank == 0,
                ..Assignment::new(&job.files, &team.hardware_of(hardware, place), Fallback::Stop)
            };
            Seat::new(owner.clone(), card, brief, assignment)
        };
        let mut seats = Vec::from_iter(cards.iter().enumerate().map(seat));
        seats[..team.cards.len()].iter_mut().for_each(Seat::wake);
        Ok(Self {
            job,
            world,
            seats,
            gradients: gradients.iter().map(replica::map).collect::<Result<_>>()?,
            average: replica::map(&borrowed)?,
            total: private(shards[world.rank].range.len(), Spill::Gradient)?,
            shard: Optimizer::of(0, lists),
            shards,
            values,
        })
    }

    /// `state` is rank 0's. A failure here is that of a rank: a device's shows in the reply.
    pub fn obey(
        &mut self,
        order: &Order,
        state: Option<&mut Optimizer>,
        attend: Attend,
    ) -> Result<Reply> {
        let rank = self.world.rank;
        match order {
            Order::Scatter(step) => self.scatter(*step, state.as_deref())?,
            Order::Gather => self.gather(state)?,
            Order::Differentiate { step, factor, places } => {
                return self.differentiate(*step, *factor, places, attend);
            }
            Order::Update { norm, rates } => return self.update(*norm, rates, state),
            Order::Assign(tasks) => return self.assign(&tasks[rank], state.as_deref(), attend),
            Order::Begin(_) | Order::Halt => {}
        }
        Ok(Reply::default())
    }

    /// Looks after the seats once, and says whether anything has happened.
    pub fn poll(&mut self, attend: Attend) -> Result<bool> {
        poll(&mut self.seats, attend)
    }

    /// Each rank's bytes of a list whose numbers have this `size`.
    fn byte_ranges(&self, size: usize) -> Vec<Range<usize>> {
        self.shards.iter().map(|shard| size * shard.range.start..size * shard.range.end).collect()
    }

    fn value_bytes(&self) -> Vec<Range<usize>> {
        self.byte_ranges(if self.job.config.optimizer.bf16_weights { 2 } else { 4 })
    }

    fn scatter(&mut self, step: usize, state: Option<&Optimizer>) -> Result {
        let world = self.world;
        if world.size == 1 {
            return Ok(());
        }
        self.shard.step = step;
        let value_bytes = self.value_bytes();
        let parts = Shard::parts(&self.shards, &self.job.config.optimizer);
        let [values, own @ ..] = self.shard.lists_mut();
        let own = cut(own, &parts[world.rank]);
        if let Some(state) = state {
            let [values, whole @ ..] = state.lists();
            let of = |rank: usize| {
                let lists = whole.into_iter().zip(&parts[rank]);
                lists.flat_map(|(list, parts)| parts.iter().map(|part| &list[part.clone()]))
            };
            own.zip(of(0)).for_each(|(own, whole)| copy(own, whole));
            let outgoing = world.others().flat_map(|to| {
                let values = &bytemuck::cast_slice(values)[value_bytes[to].clone()];
                of(to).map(bytemuck::cast_slice).chain([values]).map(move |bytes| (to, bytes))
            });
            transfer(world, outgoing, [])?;
        } else {
            let values = &mut bytemuck::cast_slice_mut(values)[value_bytes[world.rank].clone()];
            transfer(
                world,
                [],
                own.map(bytemuck::cast_slice_mut).chain([values]).map(|bytes| (0, bytes)),
            )?;
        }
        transfer::all_gather(world, &mut self.shard.values, &value_bytes)
    }

    fn gather(&mut self, state: Option<&mut Optimizer>) -> Result {
        let world = self.world;
        if world.size == 1 {
            return Ok(());
        }
        let parts = Shard::parts(&self.shards, &self.job.config.optimizer);
        let [_, own @ ..] = self.shard.lists_mut();
        let mut own = cut(own, &parts[world.rank]);
        let Some(state) = state else {
            return transfer(world, own.map(|part| (0, bytemuck::cast_slice(part))), []);
        };
        let [_, whole @ ..] = state.lists_mut();
        for (from, of_rank) in parts.iter().enumerate() {
            for (list, part) in of_rank
                .iter()
                .enumerate()
                .flat_map(|(list, parts)| parts.iter().map(move |part| (list, part)))
            {
                let part = &mut whole[list][part.clone()];
                match own.next() {
                    Some(own) => copy(part, own),
                    None => transfer(world, [], [(from, bytemuck::cast_slice_mut(part))])?,
                }
            }
        }
        Ok(())
    }

    fn differentiate(
        &mut self,
        step: usize,
        factor: f32,
        places: &[Vec<Range<usize>>],
        attend: Attend,
    ) -> Result<Reply> {
        let Self { job, world, .. } = *self;
        let own = &places[world.rank];
        let working = Vec::from_iter((0..own.len()).filter(|seat| !own[*seat].is_empty()));
        let mut terms = Vec::new();
        for &number in &working {
            let seat = &mut self.seats[number];
            let factor = if seat.is_in_f16() { factor } else { 1.0 };
            seat.assign(Task::Differentiate(Share { step, places: own[number].clone(), factor }));
            terms.push(Term::new(&self.gradients[number], factor));
        }

        let senders =
            world.others().filter(|rank| places[*rank].iter().any(|share| !share.is_empty()));
        let total = (&mut *self.total, self.shards[world.rank].range.start);
        let buckets = sum::buckets(&self.shards, job.adapters.text_start());
        let mut sum = Sum::new(world, terms, total, buckets, senders);
        let mut backoff = Backoff::new();
        while !sum.is_done()? || self.seats.iter().any(|seat| seat.is_busy) {
            let has_news = poll(&mut self.seats, attend)?;
            for (term, &number) in sum.terms.iter_mut().zip(&working) {
                let seat = &mut self.seats[number];
                seat.finals.drain(..).for_each(|part| term.finish(part));
                // After a failure the sum is worthless, but the other ranks are waiting for its end.
                if !seat.is_busy {
                    term.finish(0..job.adapters.len());
                }
            }
            backoff.rest(sum.advance()? | has_news);
        }

        for (term, &number) in sum.terms.iter().zip(&working) {
            let seat = &mut self.seats[number];
            match (seat.answer.is_some(), term.is_finite) {
                (false, _) => {}
                (true, true) => seat.has_delivered(),
                (true, false) if term.factor > 1.0 => seat.answer = Some(Answer::Overflowed),
                (true, false) => seat.fail(not_finite("gradient", seat.is_in_f16())),
            }
        }
        let has_diverged = !(sum.squares.sqrt() as f32).is_finite();
        let squares = if has_diverged { 0.0 } else { sum.squares };
        Ok(Reply { answers: self.take_answers(), squares, has_diverged })
    }

    fn update(
        &mut self,
        norm: f32,
        rates: &LearningRates,
        state: Option<&mut Optimizer>,
    ) -> Result<Reply> {
        let Self { job, world, .. } = *self;
        let options = &job.config.optimizer;
        let value_bytes = self.value_bytes();
        let shard = &self.shards[world.rank];
        let optimizer = state.filter(|_| world.size == 1).unwrap_or(&mut self.shard);
        let fault = OnceCell::new();
        let gather = |own: &[f64]| {
            world.all_gather_numbers(own).unwrap_or_else(|error| {
                fault.get_or_init(|| error);
                own.into()
            })
        };
        let is_finite = optimizer.apply_to(shard, options, &mut self.total, norm, rates, &gather);
        fault.into_inner().map_or(Ok(()), Err)?;
        transfer::all_gather(world, &mut optimizer.values, &value_bytes)?;
        optimizer.limit_norms_of(shard.range.clone(), options, &job.adapters);
        Ok(Reply { has_diverged: !is_finite, ..Reply::default() })
    }

    fn assign(
        &mut self,
        tasks: &[Option<Task>],
        state: Option<&Optimizer>,
        attend: Attend,
    ) -> Result<Reply> {
        let world = self.world;
        if self.job.config.optimizer.keeps_average() {
            let average = &state.filter(|_| world.size == 1).unwrap_or(&self.shard).average;
            copy(&mut self.average[self.shards[world.rank].range.clone()], average);
            let parts = self.byte_ranges(4);
            transfer::all_gather(world, &mut self.average, &parts)?;
        }
        for (seat, task) in self.seats.iter_mut().zip(tasks) {
            task.iter().for_each(|task| seat.assign(task.clone()));
        }
        let mut backoff = Backoff::new();
        while self.seats.iter().any(|seat| seat.is_busy) {
            backoff.rest(self.poll(attend)?);
        }
        Ok(Reply { answers: self.take_answers(), ..Reply::default() })
    }

    fn take_answers(&mut self) -> Vec<Option<Answer>> {
        self.seats.iter_mut().map(|seat| seat.answer.take()).collect()
    }
}

fn poll(seats: &mut [Seat], attend: Attend) -> Result<bool> {
    let has_news = seats.iter_mut().fold(false, |any, seat| seat.poll() | any);
    Ok(attend(seats)? | has_news)
}

/// A shard's `lists`, cut as their `parts` of the whole lists are.
fn cut<'a>(
    lists: [&'a mut [f32]; 4],
    parts: &[Vec<Range<usize>>; 4],
) -> impl Iterator<Item = &'a mut [f32]> {
    lists.into_iter().zip(parts).flat_map(|(mut list, parts)| {
        parts.iter().map(move |part| {
            list.split_off_mut(..part.len()).expect("the list was made for its parts")
        })
    })
}
