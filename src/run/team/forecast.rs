//! A team's plan, from those of its replicas: as a run has it, and as `plan` foresees it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::orders::Roll;
use super::seat::{Condition, Status};
use super::shares::{Candidate, Shares};
use super::{Ranks, Team};
use crate::config::{Fallback, word};
use crate::error::{Error, Result};
use crate::event::{Event, Forecast, Replica};
use crate::job::forecast::{about, describe_time, plural};
use crate::job::{Job, duration, full, workload};
use crate::mpi::World;
use crate::session::{Placement, Request};
use crate::size::describe;

/// One replica's plan, as if for an even share.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub forecast: Forecast,
    pub times: Option<Times>,
}

/// The seconds that a device takes to train on a picture, and would take for all of the run but its steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub picture: f64,
    rest: f64,
}

impl Times {
    pub fn estimated(job: &Job, request: &Request, placement: &Placement) -> Option<Self> {
        let seconds = duration::estimate(job, &request.workload, placement)?;
        Some(Self::of(job, request.workload.batch, seconds))
    }

    /// From the seconds of a step with this `share`, and of a whole run of such steps.
    fn of(job: &Job, share: usize, [step, whole]: [f64; 2]) -> Self {
        Self { picture: step / share as f64, rest: (whole - step * job.steps() as f64).max(0.0) }
    }
}

impl Offer {
    pub fn of(job: &Job, request: &Request, placement: &Placement) -> Self {
        let mut forecast = placement.forecast(request, job.steps(), Vec::new());
        // Only the line that names the model is the team's too.
        forecast.description.truncate(1);
        Self { forecast, times: Times::estimated(job, request, placement) }
    }
}

/// Every seat of the run with its rank, in order.
pub fn seats(rolls: &[Roll]) -> impl Iterator<Item = (usize, &Status)> {
    rolls
        .iter()
        .enumerate()
        .flat_map(|(rank, roll)| roll.seats.iter().map(move |seat| (rank, seat)))
}

/// With `is_first`, those that are still starting count as able.
pub fn candidates(rolls: &[Roll], is_first: bool) -> Vec<Candidate> {
    let of = |(_, seat): (usize, &Status)| Candidate {
        is_able: seat.condition == Condition::Ready
            || is_first && seat.condition == Condition::Starting,
        plans: seat.plans,
        estimate: seat.offer.as_ref().and_then(|offer| Some(offer.times?.picture)),
    };
    seats(rolls).map(of).collect()
}

/// What a step's optimizer takes, where that counts.
pub fn optimizer_seconds(job: &Job, world: &World) -> f64 {
    if job.config.full { full::optimizer_seconds(job) / world.size as f64 } else { 0.0 }
}

/// A team's plan, and the seconds of its step. There is none while no seat has a share.
pub fn compose(
    job: &Job,
    world: &World,
    rolls: &[Roll],
    shares: &Shares,
    optimizer_seconds: f64,
) -> Option<(Forecast, Option<f64>)> {
    let batch = job.config.batch;
    let speeds = shares.speeds();
    let mut replicas = Vec::new();
    let mut idle = Vec::new();
    let mut working = Vec::new();
    for (place, (rank, seat)) in
        seats(rolls).enumerate().filter(|(_, (_, seat))| seat.condition != Condition::Spare)
    {
        let share = shares.pictures[place];
        let planned = seat.offer.as_ref().map(|offer| offer.forecast.replicas[0].clone());
        let problem = (!shares.is_able(place)).then(|| match &seat.condition {
            Condition::Out(error) => error.to_string(),
            _ => "it is starting again".into(),
        });
        let replica = Replica {
            rank,
            host: world.host(rank).cloned(),
            share,
            seconds_per_picture: speeds[place],
            problem,
            ..planned.unwrap_or(Replica::without_plan(seat.device))
        };
        idle.extend((share == 0 && replica.problem.is_none()).then(|| replica.label()));
        working.extend(seat.offer.as_ref().filter(|_| share > 0));
        replicas.push(replica);
    }

    let first = working.first()?.forecast.clone();
    let mut description = [first.description.clone(), about(job)].concat();
    description.push(describe_team(world, replicas.len()));
    description.extend(replicas.iter().map(|replica| describe_replica(replica, batch)));
    description.extend((!idle.is_empty()).then(|| {
        let verb = if idle.len() == 1 { "is" } else { "are" };
        let enough = shares.batch_for_all().max(batch + 1);
        format!(
            "With a batch of {batch}, {} {verb} idle; --batch {enough} would use every device.",
            idle.join(" and ")
        )
    }));

    let is_here = |rank: usize| world.host(rank) == world.host(0);
    let here = || rolls.iter().enumerate().filter(|(rank, _)| is_here(*rank)).map(|(_, roll)| roll);
    let of_replicas =
        replicas.iter().filter(|replica| is_here(replica.rank)).map(|replica| replica.ram_bytes);
    let ram_bytes = here().map(|roll| roll.ram_bytes).chain(of_replicas).sum();
    let ram_budget_bytes = here().map(|roll| roll.ram_budget_bytes).sum();
    let machine = world.host(0).map_or(String::new(), |host| format!(" on {host}"));
    description.push(format!(
        "Peak memory: {} of RAM in all{machine} ({} available).",
        describe(ram_bytes),
        describe(ram_budget_bytes)
    ));
    let written = here().map(|roll| roll.written_bytes).sum();
    description
        .extend(here().map(|roll| roll.spill).max().and_then(|spill| spill.describe(written)));

    let computing =
        replicas.iter().filter(|replica| replica.share > 0).try_fold(0.0, |longest, replica| {
            Some(f64::max(longest, replica.share as f64 * replica.seconds_per_picture?))
        });
    let step = computing.map(|computing| computing + optimizer_seconds);
    let rest_rate: Option<f64> = working.iter().map(|offer| Some(offer.times?.rest.recip())).sum();
    let seconds = step.map(|step| step * job.steps() as f64 + rest_rate.map_or(0.0, f64::recip));
    description.extend(step.zip(seconds).map(|(step, whole)| {
        let basis = if shares.is_measured() {
            "the run's own steps"
        } else {
            "a short test of each device"
        };
        format!("Time: {}, going by {basis}, and without the summing.", describe_time(step, whole))
    }));

    let forecast = Forecast {
        batch,
        ram_bytes,
        ram_budget_bytes: Some(ram_budget_bytes),
        disk_bytes_written_per_step: written,
        seconds,
        description,
        replicas,
        ..first
    };
    Some((forecast, step))
}

fn describe_team(world: &World, devices: usize) -> String {
    let machines = BTreeSet::from_iter((0..world.size).map(|rank| world.host(rank))).len();
    match world.size {
        1 => format!(
            "Each batch is shared among {devices} devices, whose gradients are summed on the host."
        ),
        ranks => format!(
            "Each batch is shared among {devices} devices, in {ranks} MPI ranks on {}.",
            plural(machines, "machine")
        ),
    }
}

fn describe_replica(replica: &Replica, batch: usize) -> String {
    if let Some(problem) = &replica.problem {
        return format!("Device: {} has no share, as {problem}.", replica.label());
    }
    let Replica { name, share, vram_bytes, ram_bytes, techniques, .. } = replica;
    let host = replica.host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
    let speed = replica
        .seconds_per_picture
        .map_or(String::new(), |seconds| format!(", at {seconds:.3} s each"));
    let vram = if *vram_bytes > 0 {
        format!("{} of GPU memory and ", describe(*vram_bytes))
    } else {
        String::new()
    };
    format!(
        "Device: {} ({name}{host}) takes {share} of {}{speed}, in {} with {vram}{} of RAM; {techniques}.",
        replica.label(),
        plural(batch, "picture"),
        word(replica.precision),
        describe(*ram_bytes)
    )
}

/// Rehearses a replica's plan, and gives its peak and the seconds of a step and of a whole run.
pub type Rehearse<'a> = &'a dyn Fn(Request, Placement) -> Result<(u64, [f64; 2])>;

/// What `plan` finds for a team.
pub struct Survey {
    pub forecast: Forecast,
    pub seconds_per_step: Option<f64>,
    /// The greatest that a rehearsal measured.
    pub peak_vram_bytes: u64,
}

/// What a rank that cannot take part in a [`survey`] does in its place.
pub fn decline(ranks: &Ranks, error: &Error) {
    ranks.world.all_gather::<Result<Roll>>(&Err::<Roll, _>(error)).ok();
}

/// Plans for each device in turn, and may `rehearse` on it. Every rank calls this. It is `None` if
/// no device has room, and the CPU would train alone.
pub fn survey(
    team: &Team,
    job: &Job,
    rehearse: Option<Rehearse>,
    report: &dyn Fn(Event),
) -> Result<Option<Survey>> {
    let world = &*team.world;
    let own = (0..team.cards.len()).map(|place| status(team, job, place, rehearse, report));
    let own: Result<_> = Ok(team.roll(own.collect()));
    let name = |(rank, roll): (usize, Result<Roll>)| {
        roll.map_err(|error| super::of_rank(world, rank, error))
    };
    let rolls =
        world.all_gather(&own)?.into_iter().enumerate().map(name).collect::<Result<Vec<_>>>()?;

    let mut shares = Shares::new(job.config.batch);
    shares.review(&candidates(&rolls, false));
    shares.trust_estimates();
    let Some((forecast, seconds_per_step)) =
        compose(job, world, &rolls, &shares, optimizer_seconds(job, world))
    else {
        let error = first_error(&rolls).expect("a seat without a share says why");
        return if job.config.fallback == Fallback::Cpu { Ok(None) } else { Err(error) };
    };
    let peak_vram_bytes = seats(&rolls).map(|(_, seat)| seat.peak_vram_bytes).max().unwrap_or(0);
    Ok(Some(Survey { forecast, seconds_per_step, peak_vram_bytes }))
}

fn status(
    team: &Team,
    job: &Job,
    place: usize,
    rehearse: Option<Rehearse>,
    report: &dyn Fn(Event),
) -> Status {
    let hardware = &team.hardware_of(&job.config.hardware, place);
    let mut status = Status::new(team.cards[place][0], Condition::Ready);
    let mut plan = || -> Result {
        let request = workload::of_replica(job, team.replicas(), report);
        let request = Request { hardware, imagine: rehearse.is_none(), ..request };
        let placement = request.place()?;
        let offer = status.offer.insert(Offer::of(job, &request, &placement));
        if let Some(rehearse) = rehearse {
            let share = request.workload.batch;
            let (peak, seconds) = rehearse(request, placement)?;
            offer.times = Some(Times::of(job, share, seconds));
            status.peak_vram_bytes = peak;
        }
        Ok(())
    };
    if let Err(error) = plan() {
        status.condition = Condition::Out(error);
    }
    status
}

/// Why the first seat that is out is so.
pub fn first_error(rolls: &[Roll]) -> Option<Error> {
    seats(rolls).find_map(|(_, seat)| match &seat.condition {
        Condition::Out(error) => Some(error.clone()),
        _ => None,
    })
}
