//! Lists this computer's devices.

use serde::Serialize;

use crate::device;
use crate::device::{Gpu, Kind};
use crate::event::Event;
use crate::hardware::DeviceName;

/// One way to reach a card, or the CPU.
#[derive(Debug, Serialize)]
pub struct Listing {
    pub device: DeviceName,
    /// The backends of one card share this number.
    pub card: usize,
    pub name: String,
    pub kind: &'static str,
    pub driver: String,
    pub free_bytes: Option<u64>,
    /// Whether `--device auto` tries it first.
    pub auto: bool,
    /// Why it cannot be used, if it cannot.
    pub problem: Option<String>,
    /// What would make it better.
    pub advice: Option<String>,
}

/// Each card's backends, the best card first, and then the CPU. Nothing is opened.
pub fn list(report: &dyn Fn(Event)) -> Vec<Listing> {
    let found = device::discover(None);
    found.failures.iter().for_each(|failure| report(Event::notice(failure)));
    let best =
        device::select(found.clone(), None).ok().and_then(|(gpus, _)| Some(gpus.first()?.name));
    let cards = device::cards(found.gpus);
    let cpu = Listing {
        device: DeviceName::CPU,
        card: cards.len(),
        name: format!("{} threads", rayon::current_num_threads()),
        kind: "cpu",
        driver: String::new(),
        free_bytes: Some(device::free_ram()),
        auto: best.is_none(),
        problem: None,
        advice: None,
    };
    let listing = |card, gpu: Gpu| Listing {
        device: gpu.name,
        card,
        kind: match gpu.kind {
            Kind::Discrete => "discrete",
            Kind::Integrated => "integrated",
            Kind::Software => "software",
        },
        free_bytes: gpu.memory().map(|memory| memory.free),
        auto: Some(gpu.name) == best,
        advice: gpu.advice(),
        name: gpu.model,
        driver: gpu.driver,
        problem: gpu.problem,
    };
    let gpus = cards.into_iter().enumerate();
    let gpus =
        gpus.flat_map(|(card, backends)| backends.into_iter().map(move |gpu| listing(card, gpu)));
    gpus.chain([cpu]).collect()
}
