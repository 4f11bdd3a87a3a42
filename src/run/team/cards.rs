//! Which of its machine's devices a rank takes.

use std::sync::Arc;

use super::{Budget, Ranks, Team};
use crate::config::Fallback;
use crate::device::{self, Gpu};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::hardware::{Choice, DeviceName, Devices, Hardware};
use crate::mpi::World;

type Cards = Vec<Vec<DeviceName>>;

impl Team {
    /// Fails if a device that is named is absent.
    pub fn of(
        hardware: &Hardware,
        fallback: Fallback,
        ranks: Option<&Ranks>,
        report: &dyn Fn(Event),
    ) -> Result<Self> {
        let cards = match (ranks, hardware.choice()) {
            (Some(ranks), choice) => of_rank(choice, fallback, ranks, report)?,
            (None, Some(Choice::Several(devices))) => {
                let cards = chosen(&devices, report)?;
                // The only card there is may fall back on another backend, as auto's does.
                if devices == Devices::All && cards.len() == 1 { Vec::new() } else { cards }
            }
            (None, _) => Vec::new(),
        };
        let world = ranks.map_or_else(|| Arc::new(World::alone()), |ranks| ranks.world.clone());
        let neighbours = ranks.map_or(1, |ranks| ranks.neighbours);
        Ok(Self { world, cards, neighbours, budget: Budget::default() })
    }
}

/// What a rank asks for, and the cards that it sees. A scheduler may show each rank only its own,
/// so cards are dealt only among ranks for which this is the same.
pub fn view(hardware: &Hardware) -> String {
    let gpus = (hardware.device != Some(DeviceName::CPU))
        .then(|| device::usable_cards(device::discover(None)));
    let cards = gpus.into_iter().flatten().map(|card| (card[0].name, card[0].bus.clone()));
    format!("{:?} {:?}", hardware.choice(), Vec::from_iter(cards))
}

fn of_rank(
    choice: Option<Choice>,
    fallback: Fallback,
    ranks: &Ranks,
    report: &dyn Fn(Event),
) -> Result<Cards> {
    let Ranks { local_rank, local_size, .. } = *ranks;
    let all = match &choice {
        Some(Choice::Several(devices)) => chosen(devices, report)?,
        // `cuda` is also how one asks for that backend, whichever card.
        Some(Choice::One(name))
            if name.index == 0 && *name != DeviceName::CPU && local_size > 1 =>
        {
            let kind = device::candidates(Some(*name))?.0[0].kind;
            let is_alike = |gpu: &&Gpu| gpu.kind == kind && gpu.problem.is_none();
            let found = device::discover(Some(name.backend));
            found.gpus.iter().filter(is_alike).map(|gpu| vec![gpu.name]).collect()
        }
        Some(Choice::One(name)) => chosen(&Devices::Named(vec![*name]), report)?,
        None => chosen(&Devices::All, report)?,
    };
    if all.is_empty() && fallback != Fallback::Cpu {
        return Err(device::no_gpu());
    } else if all.is_empty() {
        let rank = ranks.world.describe(ranks.world.rank);
        report(Event::notice(format!("no usable GPU was found for {rank}; it runs on the CPU")));
        return Ok(vec![vec![DeviceName::CPU]]);
    }
    if choice.is_none() && all.len() > local_size && local_rank == 0 {
        report(Event::notice(format!(
            "the machine of rank {} has {} usable cards, and `auto` keeps to one for each rank; --device all trains on them all",
            ranks.world.rank,
            all.len()
        )));
    }
    let most = if matches!(choice, Some(Choice::Several(_))) { usize::MAX } else { 1 };
    Ok(dealt(all, local_rank, local_size).take(most).collect())
}

/// The cards go round a machine's ranks. If those are more, several take one card.
fn dealt<Card>(
    cards: Vec<Card>,
    local_rank: usize,
    local_size: usize,
) -> impl Iterator<Item = Card> {
    let first = local_rank % cards.len();
    cards.into_iter().skip(first).step_by(local_size)
}

fn chosen(devices: &Devices, report: &dyn Fn(Event)) -> Result<Cards> {
    let usable = || -> Result<Vec<Vec<Gpu>>> {
        let found = device::discover(None);
        let (_, notices) = device::select(found.clone(), None)?;
        notices.into_iter().for_each(|notice| report(Event::notice(notice)));
        Ok(device::usable_cards(found))
    };
    let names = |card: &Vec<Gpu>| card.iter().map(|gpu| gpu.name).collect();
    match devices {
        Devices::All => Ok(usable()?.iter().map(names).collect()),
        Devices::Named(names) if names.is_empty() => Err(Error::input(
            "the list of devices is empty",
            "name a device, or leave the list out",
        )),
        Devices::Named(names) => {
            names.iter().map(|name| device::candidates(Some(*name)).map(|_| vec![*name])).collect()
        }
        Devices::Cards(numbers) => {
            // As in CUDA's count, the processor's own graphics are not among the cards.
            let mut all = usable()?;
            let best = all.first().map(|card| card[0].kind);
            all.retain(|card| Some(card[0].kind) == best);
            let absent = numbers.iter().filter(|number| **number >= all.len());
            let absent =
                Vec::from_iter(absent.map(|number| format!("card:{number}"))).join(" and ");
            if !absent.is_empty() {
                report(Event::notice(format!(
                    "this computer has no usable {absent}, so the run goes on without; it learns the same, only more slowly"
                )));
            }
            Ok(numbers.iter().filter_map(|number| all.get(*number).map(names)).collect())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machines_cards_go_round_its_ranks() {
        let deal = |cards: usize, ranks: usize| {
            Vec::from_iter(
                (0..ranks).map(|rank| Vec::from_iter(dealt((0..cards).collect(), rank, ranks))),
            )
        };
        assert_eq!(deal(5, 2), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(deal(2, 1), [[0, 1]]);
        assert_eq!(deal(2, 3), [[0], [1], [0]]);
    }
}
