//! The devices that there are.

use serde::Serialize;

use crate::config::DeviceName;
use crate::device::{self, Kind};

#[derive(Debug, Serialize)]
pub struct Listing {
    pub device: DeviceName,
    pub name: String,
    pub kind: &'static str,
    pub free_bytes: Option<u64>,
    /// Whether `--device auto` tries it first.
    pub auto: bool,
    /// Why it cannot be used, if it cannot.
    pub problem: Option<String>,
}

/// Every GPU under every backend, and then the CPU. Nothing is opened.
pub fn list() -> Vec<Listing> {
    let found = device::discover(None);
    let best =
        device::select(found.clone(), None).ok().and_then(|(gpus, _)| Some(gpus.first()?.name));
    let gpus = found.into_iter().map(|gpu| Listing {
        device: gpu.name,
        kind: match gpu.kind {
            Kind::Discrete => "discrete",
            Kind::Integrated => "integrated",
            Kind::Software => "software",
        },
        free_bytes: gpu.memory().map(|memory| memory.free),
        auto: Some(gpu.name) == best,
        name: gpu.model,
        problem: gpu.problem,
    });
    let name = format!("{} threads", rayon::current_num_threads());
    let cpu = Listing {
        device: DeviceName::CPU,
        name,
        kind: "cpu",
        free_bytes: Some(device::free_ram()),
        auto: best.is_none(),
        problem: None,
    };
    gpus.chain([cpu]).collect()
}
