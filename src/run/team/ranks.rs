//! Finds out whether the tasks that a launcher has started are one run, or each a run of its own.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::mpi::{LIBRARY, Launch, World};
use crate::run::lock;

/// How long a task without MPI waits for another to claim its `--out`.
const CLAIM_TIME: Duration = Duration::from_secs(1);

pub enum Company {
    /// The claim is to be held until the run ends.
    Alone(Option<Claim>),
    Ranks(Ranks),
}

pub struct Ranks {
    pub world: Arc<World>,
    /// Among the ranks of its machine that ask for the same devices.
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
    devices: Option<String>,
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
    let world = match World::join(&launch, wants_stop) {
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
    let is_near = |other: &&Greeting| other.host == own.host;
    let rivals = |ranks: &[Greeting]| {
        ranks.iter().filter(is_near).filter(|other| other.devices == own.devices).count()
    };
    let neighbours = all.iter().filter(is_near).count();
    share_cores(neighbours);
    Ok(Company::Ranks(Ranks {
        local_rank: rivals(&all[..world.rank]),
        local_size: rivals(&all),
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
        devices: config.hardware.choice().map(String::from),
        version: env!("CARGO_PKG_VERSION").into(),
        system: format!("{OS} {ARCH}"),
        build: env::current_exe().and_then(hash).unwrap_or_default(),
    }
}

/// A file beside `--out`, which one task keeps locked for the others to find.
pub struct Claim {
    path: PathBuf,
    _locked: Option<File>,
}

impl Claim {
    /// `why` says why the tasks cannot use MPI.
    fn take(config: &TrainConfig, launch: &Launch, why: &str) -> Result<Self> {
        let of = |rank| files::hidden(&config.out, &format!("task{rank}"));
        let path = of(launch.rank);
        // The run itself says what is wrong with a folder that cannot be written.
        if config.saving.create_folder {
            fs::create_dir_all(files::folder(&path)).ok();
        }
        let locked = File::create(&path).inspect(|file| _ = file.try_lock()).ok();
        let claim = Self { path, _locked: locked };

        thread::sleep(CLAIM_TIME);
        let is_claimed = |path: &Path| lock::is_held(path) != Some(false);
        let Some(other) =
            (0..launch.size).find(|rank| *rank != launch.rank && is_claimed(&of(*rank)))
        else {
            return Ok(claim);
        };
        // The other may have come a little later, and must find this claim too.
        thread::sleep(CLAIM_TIME);
        Err(Error::file(
            &config.out,
            format!(
                "is the --out of both task {} and task {other}, which cannot train together, as {why}",
                launch.rank
            ),
            format!(
                "start lorakiln itself with mpirun, or with srun --mpi=pmix or --mpi=pmi2, where that MPI's library is installed or named in {LIBRARY}; to train alone, give each task its own --out"
            ),
        ))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
