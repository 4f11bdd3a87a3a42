//! Finds the GPUs, and the order in which to try them.

use super::gpu::{Gpu, Kind};
use super::probe::probe;
use super::{cuda, graphics};
use crate::error::{Error, Result};
use crate::hardware::{Backend, DeviceName};

#[derive(Clone, Default)]
pub struct Found {
    /// Whether they can be used or not.
    pub gpus: Vec<Gpu>,
    /// How drivers failed as they were loaded. Their backends have no GPUs.
    pub failures: Vec<String>,
}

/// Every GPU of one backend, or of all.
pub fn discover(only: Option<Backend>) -> Found {
    let backends = [Backend::Cuda, Backend::Metal, Backend::Vulkan, Backend::Dx12, Backend::WebGpu];
    let is_wanted = |backend: &Backend| only.is_none_or(|only| only == *backend);
    let mut found = Found::default();
    for backend in
        backends.into_iter().filter(is_wanted).filter(|backend| backend.is_on_this_system())
    {
        match probe(backend, only.is_some()) {
            Err(failure) if found.failures.contains(&failure) => {}
            Err(failure) => found.failures.push(failure),
            Ok(driver) if backend == Backend::Cuda => {
                found.gpus.extend(driver.into_iter().flat_map(cuda::gpus))
            }
            Ok(_) => found.gpus.extend(graphics::gpus(backend)),
        }
    }
    found
}

/// Each physical card's GPUs, one for each backend,
/// the best kind first. Where a backend does not tell a card's
/// place on the bus, cards of one model are taken to be in the same order under each.
pub fn cards(gpus: Vec<Gpu>) -> Vec<Vec<Gpu>> {
    let mut cards: Vec<Vec<Gpu>> = Vec::new();
    for gpu in gpus {
        let is_alike = |other: &Gpu| match (&gpu.bus, &other.bus) {
            (Some(bus), Some(other)) => bus == other,
            _ => gpu.model == other.model,
        };
        let is_same = |card: &&mut Vec<Gpu>| {
            card.iter().any(is_alike)
                && card.iter().all(|other| other.name.backend != gpu.name.backend)
        };
        match cards.iter_mut().find(is_same) {
            Some(card) => card.push(gpu),
            None => cards.push(vec![gpu]),
        }
    }
    cards.sort_by_key(|card| card[0].kind);
    cards
}

/// The cards that a run may take, each with its usable backends, best first. None is software.
pub fn usable_cards(found: Found) -> Vec<Vec<Gpu>> {
    let mut cards = cards(found.gpus);
    // Vulkan also lists the cards that a scheduler has hidden from CUDA, which are others' to use.
    let has_cuda = |card: &Vec<Gpu>| card.iter().any(|gpu| gpu.name.backend == Backend::Cuda);
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() && cards.iter().any(has_cuda) {
        cards.retain(|card| has_cuda(card) || !card.iter().any(Gpu::is_nvidias));
    }
    for card in &mut cards {
        card.retain(|gpu| gpu.problem.is_none() && gpu.kind != Kind::Software);
    }
    cards.retain(|card| !card.is_empty());
    cards
}

/// The error for a run that may not use the CPU, and has nothing else.
pub fn no_gpu() -> Error {
    Error::input(
        "no usable GPU was found, and --fallback rules out the CPU",
        "see `lorakiln devices`, or use --fallback cpu",
    )
}

/// The GPUs to try for `choice`, best first, and a notice for each that had to be passed over.
pub fn candidates(choice: Option<DeviceName>) -> Result<(Vec<Gpu>, Vec<String>)> {
    select(discover(choice.map(|name| name.backend)), choice)
}

/// [`candidates`], among the GPUs in `found`.
pub fn select(
    Found { gpus: mut found, failures }: Found,
    choice: Option<DeviceName>,
) -> Result<(Vec<Gpu>, Vec<String>)> {
    const REMEDY: &str = "run `lorakiln devices` to see what there is, or leave out --device";
    let unusable =
        |gpu: &Gpu| Some(format!("{} cannot be used: {}", gpu.name, gpu.problem.as_ref()?));
    let Some(name) = choice else {
        let notices = failures.into_iter().chain(found.iter().filter_map(unusable)).collect();
        found.retain(|gpu| gpu.problem.is_none() && gpu.kind != Kind::Software);
        found.sort_by_key(|gpu| gpu.kind);
        return Ok((found, notices));
    };
    if name == DeviceName::CPU {
        return Ok(Default::default());
    }
    if let Some(failure) = failures.first() {
        return Err(Error::device(failure));
    }
    let count = if name.backend == Backend::Cpu { 1 } else { found.len() };
    let Some(gpu) = found.into_iter().find(|gpu| gpu.name == name) else {
        let cause = if count == 0 {
            "no driver for it, or no such card, was found".into()
        } else {
            format!("that backend has {count}, counted from 0")
        };
        return Err(Error::input(format!("there is no device `{name}`: {cause}"), REMEDY));
    };
    match unusable(&gpu) {
        Some(message) => Err(Error::input(message, REMEDY)),
        None => Ok((vec![gpu], Vec::new())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn all(gpus: &[Gpu]) -> Found {
        Found { gpus: gpus.into(), failures: vec![] }
    }

    fn gpu(name: &str, kind: Kind, problem: Option<&str>) -> Gpu {
        let name = name.parse().unwrap();
        let problem = problem.map(Into::into);
        Gpu {
            name,
            model: String::new(),
            bus: None,
            kind,
            driver: String::new(),
            problem,
            largest_buffer: 0,
            dtypes: vec![],
            graphics: None,
        }
    }

    fn chosen(found: &[Gpu], choice: Option<&str>) -> Result<Vec<String>> {
        let (gpus, _) = select(all(found), choice.map(|name| name.parse().unwrap()))?;
        Ok(gpus.iter().map(|gpu| gpu.name.to_string()).collect())
    }

    #[test]
    fn without_cudas_compiler_an_nvidia_card_runs_through_vulkan() {
        let found =
            [gpu("cuda", Kind::Discrete, Some("no NVRTC")), gpu("vulkan", Kind::Discrete, None)];
        assert_eq!(chosen(&found, None).unwrap(), ["vulkan"]);
        assert_eq!(select(all(&found), None).unwrap().1, ["cuda cannot be used: no NVRTC"]);
        assert_eq!(chosen(&found, Some("cuda")).unwrap_err().kind(), ErrorKind::BadInput);
    }

    #[test]
    fn auto_prefers_discrete_cards_and_takes_software_only_by_name() {
        let found =
            [("vulkan", Kind::Integrated), ("vulkan:1", Kind::Software), ("dx12", Kind::Discrete)]
                .map(|(name, kind)| gpu(name, kind, None));
        assert_eq!(chosen(&found, None).unwrap(), ["dx12", "vulkan"]);
        assert_eq!(chosen(&found, Some("vulkan:1")).unwrap(), ["vulkan:1"]);
    }

    #[test]
    fn each_card_is_listed_once_even_beside_its_twin() {
        let found = [
            ("cuda", "A", "2"),
            ("cuda:1", "A", "1"),
            ("vulkan", "A", "1"),
            ("vulkan:1", "A", "2"),
            ("vulkan:2", "B", "0"),
            ("dx12", "B", ""),
            ("dx12:1", "A", ""),
            ("dx12:2", "A", ""),
        ];
        let found = found.map(|(name, model, bus)| Gpu {
            model: model.into(),
            bus: (!bus.is_empty()).then(|| bus.into()),
            ..gpu(name, if model == "A" { Kind::Discrete } else { Kind::Integrated }, None)
        });
        let names =
            |card: Vec<Gpu>| Vec::from_iter(card.iter().map(|gpu| gpu.name.to_string())).join(" ");
        assert_eq!(
            Vec::from_iter(cards(found.into()).into_iter().map(names)),
            ["cuda vulkan:1 dx12:1", "cuda:1 vulkan dx12:2", "vulkan:2 dx12"]
        );
    }
}
