//! What `mpirun` or `srun` has told this process through its environment.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, io, process};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::error::{Error, Result};

/// Names the MPI library's file, or is `off`.
pub const LIBRARY: &str = "LORAKILN_MPI";
/// The seconds for which a rank may be silent, or late.
pub const TIMEOUT: &str = "LORAKILN_RANK_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// The variables for a task's rank and for the number of tasks: Open MPI's, those of the MPICH
/// family, and Slurm's. An `mpirun` within a Slurm job passes on Slurm's too, so those come last.
const PLACES: [[&str; 2]; 4] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ["SLURM_PROCID", "SLURM_NTASKS"],
];
/// A launcher that speaks PMI sets one of these, and one that speaks PMIx the other.
const PMI: [&str; 3] = ["PMI_FD", "PMI_PORT", "PMI_KVS"];
const PMIX: &str = "PMIX_RANK";

const OPEN_MPI: [&str; 2] = ["libmpi.so.40", "libmpi.40.dylib"];
const MPICH: [&str; 5] =
    ["libmpich.so.12", "libmpi.so.12", "libmpi.12.dylib", "msmpi.dll", "impi.dll"];

/// This process as one of several tasks.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub rank: usize,
    pub size: usize,
    /// The files to try, in order. There are none if the launcher offers no way to the others.
    pub libraries: Vec<PathBuf>,
    pub timeout: Duration,
    /// The variable that gave the rank.
    variable: &'static str,
}

impl Launch {
    /// `None` for a process that was started by itself, or is to behave so.
    pub fn find() -> Result<Option<Self>> {
        Self::read(&|name| env::var_os(name).filter(|value| !value.is_empty()))
    }

    /// Whether no program of this task has entered MPI yet, and notes that one does now. A task may
    /// be a script that runs several, and a library ends the process of any but the first.
    pub(super) fn take_turn(&self) -> bool {
        let mut system = System::new();
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_environ(UpdateKind::Always);
        let assignment = OsString::from(format!("{}={}", self.variable, self.rank));
        let mut task = None;
        let mut next = sysinfo::get_current_pid().ok();
        while let Some(id) = next.take() {
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
            if let Some(process) =
                system.process(id).filter(|process| process.environ().contains(&assignment))
            {
                task = Some((id, process.start_time()));
                next = process.parent();
            }
        }
        let Some((script, started)) = task.filter(|(id, _)| id.as_u32() != process::id()) else {
            return true;
        };
        let note =
            File::create_new(env::temp_dir().join(format!("lorakiln-task-{script}-{started}")));
        !note.is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
    }

    fn read(variable: &dyn Fn(&str) -> Option<OsString>) -> Result<Option<Self>> {
        let number = |name: &str| variable(name)?.to_str()?.trim().parse::<usize>().ok();
        let named = variable(LIBRARY);
        let place =
            PLACES.iter().find_map(|[rank, size]| Some((*rank, number(rank)?, number(size)?)));
        let is_off = named.as_ref().is_some_and(|named| named == "off");
        let Some((given_by, rank, size)) =
            place.filter(|(_, rank, size)| *size > 1 && rank < size && !is_off)
        else {
            return Ok(None);
        };
        let timeout = match (variable(TIMEOUT), number(TIMEOUT)) {
            (None, _) => DEFAULT_TIMEOUT,
            (_, Some(seconds @ 3..=1_000_000)) => Duration::from_secs(seconds as u64),
            (Some(text), _) => {
                return Err(Error::input(
                    format!("{TIMEOUT} is `{}`", text.display()),
                    "give it a whole number of seconds, 3 or more",
                ));
            }
        };

        // A library that cannot reach its launcher ends the whole process, so none is tried then.
        let names = match (PMI.iter().any(|name| variable(name).is_some()), variable(PMIX)) {
            (true, _) => MPICH.to_vec(),
            (false, Some(_)) if variable(PLACES[0][0]).is_some() => OPEN_MPI.to_vec(),
            (false, Some(_)) => [&OPEN_MPI[..], &MPICH].concat(),
            (false, None) => Vec::new(),
        };
        let libraries = match named {
            Some(file) => vec![file.into()],
            None => where_installed(&names, variable("PATH").unwrap_or_default()),
        };
        Ok(Some(Self { rank, size, libraries, timeout, variable: given_by }))
    }
}

/// The library that was installed with an `mpiexec` in `path` comes first, as conda's is on no
/// path of the system's.
fn where_installed(names: &[&str], path: OsString) -> Vec<PathBuf> {
    let launchers = env::split_paths(&path).filter(|folder| folder.join("mpiexec").exists());
    let beside =
        launchers.flat_map(|bin| names.iter().map(move |name| bin.join("../lib").join(name)));
    beside.filter(|file| file.exists()).chain(names.iter().map(PathBuf::from)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(assignments: &str) -> Result<Option<(usize, usize, Option<PathBuf>)>> {
        let variable = |name: &str| {
            let mut pairs = assignments.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.into())
        };
        let summary =
            |launch: Launch| (launch.rank, launch.size, launch.libraries.first().cloned());
        Ok(Launch::read(&variable)?.map(summary))
    }

    #[test]
    fn each_launcher_gives_the_rank_and_the_family_of_library() {
        const SLURM: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=8";
        let cases = [
            (
                "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_RANK=3",
                3,
                4,
                Some("libmpi.so.40"),
            ),
            ("PMI_RANK=0 PMI_SIZE=3 PMI_FD=6", 0, 3, Some("libmpich.so.12")),
            ("PMIX_RANK=1", 1, 2, Some("libmpi.so.40")),
            ("", 1, 2, None),
            ("LORAKILN_MPI=/opt/libmpi.so", 1, 2, Some("/opt/libmpi.so")),
        ];
        for (own, rank, size, library) in cases {
            let expected = Some((rank, size, library.map(PathBuf::from)));
            assert_eq!(read(&format!("{own} {SLURM}")), Ok(expected), "{own}");
        }
        for alone in ["", "PMI_RANK=0 PMI_SIZE=1", "PMI_RANK=0 PMI_SIZE=2 LORAKILN_MPI=off"] {
            assert_eq!(read(alone), Ok(None));
        }
        assert!(read("PMI_RANK=0 PMI_SIZE=2 LORAKILN_RANK_TIMEOUT=soon").is_err());
    }
}
