//! How much of the host's memory is free.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The bytes that this process may still take, within its container's limit if it has one.
pub fn free_ram() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let pid = sysinfo::get_current_pid().ok();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(pid.as_slice()),
        false,
        ProcessRefreshKind::nothing(),
    );
    let limits = [system.cgroup_limits(), pid.and_then(|pid| system.process(pid)?.cgroup_limits())];
    // A container's own figure for free memory counts cached files as used, though they give way.
    let left =
        limits.into_iter().flatten().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    left.fold(system.available_memory(), u64::min)
}
