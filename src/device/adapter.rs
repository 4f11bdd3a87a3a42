//! A device that could be opened, and the order in which to try them.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use lorakiln_shaders::{Card, DType};

use super::free::Memory;
use super::{cuda, graphics};
use crate::config::{Backend, DeviceName};
use crate::error::{Error, ErrorKind, Result};

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Discrete,
    /// Its memory is the host's.
    Integrated,
    /// The CPU posing as a GPU.
    Software,
}

/// A GPU as one backend sees it.
#[derive(Clone)]
pub struct Adapter {
    pub name: DeviceName,
    pub model: String,
    pub kind: Kind,
    pub driver: String,
    /// Why it cannot be used, if it cannot.
    pub problem: Option<String>,
    /// What opening it will probably show.
    pub largest_buffer: u64,
    pub dtypes: Vec<DType>,
    /// CUDA devices have none.
    pub(super) graphics: Option<graphics::Handle>,
}

impl Adapter {
    /// The memory now, if the driver tells.
    pub fn memory(&self) -> Option<Memory> {
        self.graphics
            .as_ref()
            .map_or_else(|| cuda::memory(self.name.index), super::free::of_adapter)
    }

    /// Whether the CPU does its work, whatever kind it claims to be. Software Vulkan offers matrix
    /// units, and emulates them far slower than the portable path.
    pub fn emulates(&self) -> bool {
        self.kind == Kind::Software
            || self.graphics.as_ref().is_some_and(graphics::Handle::is_lavapipe)
    }

    pub fn open(&self) -> Result<Card> {
        // Burn can set a device up only once in a process.
        static OPENED: LazyLock<Mutex<HashMap<DeviceName, burn::tensor::Device>>> =
            LazyLock::new(Mutex::default);
        super::program::keep_kernels();
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        let device = match (opened.get(&self.name), &self.graphics) {
            (Some(device), _) => Ok(device.clone()),
            (None, Some(handle)) => handle.open(self.name.backend),
            (None, None) => Ok(burn::tensor::Device::cuda(self.name.index)),
        };
        let device = device.map_err(|cause| {
            let error = Error::device(format!("{} cannot be opened: {cause}", self.name));
            if crate::error::speaks_of_memory(&cause) {
                error.of_kind(ErrorKind::OutOfMemory)
            } else {
                error
            }
        })?;
        Ok(Card::new(opened.entry(self.name).or_insert(device))
            .expect("a GPU is one of CubeCL's devices"))
    }
}

/// Every GPU of one backend, or of all, whether it can be used or not.
pub fn discover(only: Option<Backend>) -> Vec<Adapter> {
    let backends = [Backend::Cuda, Backend::Metal, Backend::Vulkan, Backend::Dx12, Backend::WebGpu];
    let find = |backend| {
        if backend == Backend::Cuda { cuda::adapters() } else { graphics::adapters(backend) }
    };
    backends
        .into_iter()
        .filter(|backend| only.is_none_or(|only| only == *backend))
        .flat_map(find)
        .collect()
}

/// The GPUs to try for `choice`, best first, and a notice for each that had to be passed over.
pub fn candidates(choice: Option<DeviceName>) -> Result<(Vec<Adapter>, Vec<String>)> {
    select(discover(choice.map(|name| name.backend)), choice)
}

/// [`candidates`], among the adapters in `found`.
pub fn select(
    mut found: Vec<Adapter>,
    choice: Option<DeviceName>,
) -> Result<(Vec<Adapter>, Vec<String>)> {
    const REMEDY: &str = "run `lorakiln devices` to see what there is, or leave out --device";
    let unusable = |adapter: &Adapter| {
        Some(format!("{} cannot be used: {}", adapter.name, adapter.problem.as_ref()?))
    };
    let Some(name) = choice else {
        let notices = found.iter().filter_map(unusable).collect();
        found.retain(|adapter| adapter.problem.is_none() && adapter.kind != Kind::Software);
        found.sort_by_key(|adapter| adapter.kind);
        return Ok((found, notices));
    };
    if name == DeviceName::CPU {
        return Ok(Default::default());
    }
    let count = if name.backend == Backend::Cpu { 1 } else { found.len() };
    let Some(adapter) = found.into_iter().find(|adapter| adapter.name == name) else {
        let cause = if count == 0 {
            "no driver for it, or no such card, was found".into()
        } else {
            format!("that backend has {count}, counted from 0")
        };
        return Err(Error::input(format!("there is no device `{name}`: {cause}"), REMEDY));
    };
    match unusable(&adapter) {
        Some(message) => Err(Error::input(message, REMEDY)),
        None => Ok((vec![adapter], Vec::new())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapter(name: &str, kind: Kind, problem: Option<&str>) -> Adapter {
        let (name, problem) = (name.parse().unwrap(), problem.map(Into::into));
        Adapter {
            name,
            model: String::new(),
            kind,
            driver: String::new(),
            problem,
            largest_buffer: 0,
            dtypes: vec![],
            graphics: None,
        }
    }

    fn chosen(found: &[Adapter], choice: Option<&str>) -> Result<Vec<String>> {
        let (adapters, _) = select(found.to_vec(), choice.map(|name| name.parse().unwrap()))?;
        Ok(adapters.iter().map(|adapter| adapter.name.to_string()).collect())
    }

    #[test]
    fn without_cudas_compiler_an_nvidia_card_runs_through_vulkan() {
        let found = [
            adapter("cuda", Kind::Discrete, Some("no NVRTC")),
            adapter("vulkan", Kind::Discrete, None),
        ];
        assert_eq!(chosen(&found, None).unwrap(), ["vulkan"]);
        assert_eq!(select(found.to_vec(), None).unwrap().1, ["cuda cannot be used: no NVRTC"]);
        assert_eq!(chosen(&found, Some("cuda")).unwrap_err().kind(), ErrorKind::BadInput);
    }

    #[test]
    fn auto_prefers_discrete_cards_and_takes_software_only_by_name() {
        let found =
            [("vulkan", Kind::Integrated), ("vulkan:1", Kind::Software), ("dx12", Kind::Discrete)]
                .map(|(name, kind)| adapter(name, kind, None));
        assert_eq!(chosen(&found, None).unwrap(), ["dx12", "vulkan"]);
        assert_eq!(chosen(&found, Some("vulkan:1")).unwrap(), ["vulkan:1"]);
    }
}
