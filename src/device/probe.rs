//! Loads each backend's drivers in another process first, as a broken one takes its process with it.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::cuda::Driver;
use super::{cuda, graphics};
use crate::hardware::{Backend, DeviceName};
use crate::subprocess;
use crate::subprocess::Helper;

/// Less than a supervisor gives a silent worker.
const TIMEOUT: Duration = Duration::from_secs(18);
/// For a backend that the user named.
const LONG_TIMEOUT: Duration = Duration::from_secs(120);

/// For CUDA, what its driver says, if there is one. An error says how the drivers failed.
type Finding = Result<Option<Driver>, String>;

/// A crash is not remembered, as a driver that is being reset comes back. A hang would cost too
/// much to meet again.
pub fn probe(backend: Backend, is_named: bool) -> Finding {
    static KNOWN: Mutex<Vec<(Backend, Finding)>> = Mutex::new(Vec::new());
    let backend = graphics::native(backend);
    if !subprocess::is_enabled() {
        return Ok((backend == Backend::Cuda).then(cuda::driver).flatten());
    }
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, finding)) = known.iter().find(|(probed, _)| *probed == backend) {
        return finding.clone();
    }

    let name = DeviceName { backend, index: 0 }.to_string();
    let mut driver = None;
    let timeout = if is_named { LONG_TIMEOUT } else { TIMEOUT };
    let start = std::time::Instant::now();
    let finding = Helper::Probe.run(&name, timeout, |found| driver = Some(found)).map(|()| driver);
    let finding = finding.map_err(|how| format!("a driver for {name} {how}"));
    if finding.is_ok() || start.elapsed() >= timeout {
        known.push((backend, finding.clone()));
    }
    finding
}

/// Runs in the helper process, and makes every call to the drivers that discovery will make.
pub fn serve(backend: &str, report: &dyn Fn(Driver)) {
    let Ok(DeviceName { backend, .. }) = backend.parse() else { return };
    for gpu in super::discover(Some(backend)).gpus {
        // CUDA's query may need a context, which takes a second to make.
        if backend != Backend::Cuda {
            gpu.memory();
        }
    }
    if backend == Backend::Cuda
        && let Some(driver) = cuda::driver()
    {
        report(driver);
    }
}
