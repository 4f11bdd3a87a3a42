//! The host memory that a live run holds now.

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// The bytes that a supervisor and its worker hold. `None` if no lorakiln on this computer has that
/// process id, as when the run is in a container.
pub fn ram(supervisor: u32) -> Option<u64> {
    let mut system = System::new();
    let id = Pid::from_u32(supervisor);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);
    let name = system.process(Pid::from_u32(std::process::id()))?.name();
    let parent = system.process(id).filter(|process| process.name() == name)?;
    let workers = system.processes().values().filter(|process| process.parent() == Some(id));
    Some(workers.chain([parent]).map(Process::memory).sum())
}
