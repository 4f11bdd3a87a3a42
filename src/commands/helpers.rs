//! Where a helper process starts.

use std::env;

use crate::subprocess::Helper;
use crate::{device, run, subprocess, system};

/// Lets lorakiln do its work in other processes of this program.
///
/// Call it first thing in `main`. In such a process it does the work and never returns.
///
/// A run then survives a lost device, a crashed driver and a hang, as the `lorakiln` command does.
/// Without it the work runs on a thread: a refused allocation is still recovered from, and other
/// failures end in an [`Error`](crate::Error) with the run's state saved.
pub fn enable_worker_process() {
    subprocess::enable();
    let first = env::args_os().nth(1).unwrap_or_default();
    let Some(role) = Helper::ALL.into_iter().find(|role| first == role.argument()) else { return };
    let input = system::become_helper();
    let subject = env::args().nth(2).unwrap_or_default();
    // Ctrl-C reaches every process, and it is for the first to act on.
    ctrlc::set_handler(|| ()).ok();
    match role {
        Helper::Worker => run::serve(input),
        Helper::Probe => subprocess::serve(input, |send| device::probe::serve(&subject, send)),
        Helper::Doctor => subprocess::serve(input, |send| super::doctor::serve(&subject, send)),
    }
}
