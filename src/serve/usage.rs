//! The host memory that a live run holds now.

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// That of a supervisor and its worker. `None` if the number is no lorakiln's on this computer, as
/// when the run is in a container.
pub fn ram(supervisor: u32) -> Option<u64> {
    let mut system = System::new();
    let id = Pid::from_u32(supervisor);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);
    let name = system.process(Pid::from_u32(std::process::id()))?.name();
    let parent = system.process(id).filter(|own| own.name() == name)?;
    let workers = system.processes().values().filter(|own| own.parent() == Some(id));
    Some(workers.chain([parent]).map(Process::memory).sum())
}
