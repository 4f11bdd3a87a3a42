//! Finds out whether the tasks that a launcher has started are one run, or each a run of its own.

use std::env::consts::{ARCH, OS};
use std::fs::File;
use std::sync::Arc;
use std::{env, path, thread};

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::cards;
use super::claim::Claim;
use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::mpi::{Launch, TIMEOUT, World};

pub enum Company {
    /// The claim is to be held until the run ends.
    Alone(Option<Claim>),
    Ranks(Ranks),
}

pub struct Ranks {
    pub world: Arc<World>,
    /// Among the ranks of its machine that ask for the same devices, and see the same cards.
    pub local_rank: usize,
    pub local_size: usize,
    /// The ranks on its machine, with itself.
    pub neighbours: usize,
    /// Why they cannot work together. Every rank finds the same.
    pub objection: Option<Error>,
}

/// Later releases may add to it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Greeting {
    host: String,
    /// The run's name: its `--out` from the root, and the same without links.
    names: [String; 2],
    version: String,
    /// The system that the program was built for, and a hash of its file.
    system: String,
    build: String,
}

/// Without a library, a task that `writes` makes sure that no other has its `--out`.
pub fn meet(
    config: &TrainConfig,
    writes: bool,
    wants_stop: fn() -> bool,
    report: &dyn Fn(Event),
) -> Result<Company> {
    let Some(launch) = Launch::find()? else { return Ok(Company::Alone(None)) };
    let alone = |why: &str| {
        report(Event::notice(format!(
            "this is task {} of {}, and it runs alone, as {why}",
            launch.rank, launch.size
        )))
    };
    let world = match World::join(&launch, wants_stop, &|notice| report(Event::notice(notice))) {
        Ok(world) => world,
        Err(why) => {
            let claim = writes.then(|| Claim::take(config, &launch, &why)).transpose()?;
            alone(&why);
            return Ok(Company::Alone(claim));
        }
    };

    // A task that has gone on alone sends nothing.
    let all: Vec<Option<Greeting>> = world.all_gather(&greeting(config))?;
    let all = Vec::from_iter(all.into_iter().map(Option::unwrap_or_default));
    let shares = |a: &Greeting, b: &Greeting| {
        (0..2).any(|form| !a.names[form].is_empty() && a.names[form] == b.names[form])
    };
    if (1..all.len()).all(|rank| !all[..rank].iter().any(|other| shares(other, &all[rank]))) {
        world.close(0);
        alone("each task has its own --out");
        return Ok(Company::Alone(None));
    }

    world.name_hosts(all.iter().map(|greeting| greeting.host.clone()).collect());
    let [first, own] = [&all[0], &all[world.rank]];
    let objection = all.iter().enumerate().skip(1).find_map(|(rank, other)| {
        let who = world.describe(rank);
        if let Some(absent) = [0, rank].into_iter().find(|rank| all[*rank].version.is_empty()) {
            let message =
                format!("task {absent} gave up waiting for the others, and has gone on alone");
            return Some(Error::input(
                message,
                format!("start the tasks together, or raise {TIMEOUT}"),
            ));
        }
        if other.version != first.version
            || other.system == first.system && other.build != first.build
        {
            let message = format!("{who} runs another release or build of lorakiln than rank 0");
            return Some(Error::input(message, "put the same lorakiln on every machine"));
        }
        (!shares(first, other)).then(|| {
            Error::input(
                format!(
                    "some tasks share an --out, but {who} has `{}` and rank 0 has `{}`",
                    other.names[0], first.names[0]
                ),
                "give all tasks one --out to train together, or each its own to train alone",
            )
        })
    });
    let is_near = |rank: &usize| all[*rank].host == own.host;
    let neighbours = (0..world.size).filter(is_near).count();
    share_cores(neighbours);
    let views: Vec<String> = match objection {
        None => world.all_gather(&cards::view(&config.hardware))?,
        Some(_) => vec![String::new(); world.size],
    };
    let rivals = |end: usize| {
        (0..end).filter(is_near).filter(|rank| views[*rank] == views[world.rank]).count()
    };
    Ok(Company::Ranks(Ranks {
        local_rank: rivals(world.rank),
        local_size: rivals(world.size),
        neighbours,
        objection,
        world,
    }))
}

/// A machine's ranks would each take all its cores, unless the launcher has bound them to their own.
fn share_cores(ranks: usize) {
    let all =
        System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()))
            .cpus()
            .len();
    let is_unbound = thread::available_parallelism().is_ok_and(|allowed| allowed.get() == all);
    if is_unbound && env::var_os("RAYON_NUM_THREADS").is_none() {
        rayon::ThreadPoolBuilder::new().num_threads((all / ranks).max(1)).build_global().ok();
    }
}

fn greeting(config: &TrainConfig) -> Greeting {
    let out = &config.out;
    let real = files::folder(out)
        .canonicalize()
        .map(|folder| folder.join(out.file_name().unwrap_or_default()));
    let names = match path::absolute(out) {
        Ok(absolute) => [absolute, real.unwrap_or_default()].map(|path| path.display().to_string()),
        // A plan needs no --out, and then goes by its command.
        Err(_) => [config.given.clone().unwrap_or_default(), String::new()],
    };
    let hash =
        |file| Ok(blake3::Hasher::new().update_reader(File::open(file)?)?.finalize().to_string());
    Greeting {
        host: System::host_name().unwrap_or_default(),
        names,
        version: env!("CARGO_PKG_VERSION").into(),
        system: format!("{OS} {ARCH}"),
        build: env::current_exe().and_then(hash).unwrap_or_default(),
    }
}
