//! A GPU that could be opened.

use std::collections::HashMap;
use std::env;
use std::sync::{LazyLock, Mutex, PoisonError};

use lorakiln_shaders::{Card, DType, FastPath, InjectedFault};

use super::free::Memory;
use super::{cuda, graphics};
use crate::error::{Error, ErrorKind, Result};
use crate::hardware::DeviceName;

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
pub struct Gpu {
    pub name: DeviceName,
    pub model: String,
    /// Its place on the PCI bus, where the backend tells.
    pub bus: Option<String>,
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

impl Gpu {
    /// The memory now, if the driver tells.
    pub fn memory(&self) -> Option<Memory> {
        self.graphics.as_ref().map_or_else(|| cuda::memory(self.name.index), super::free::of_gpu)
    }

    /// Whether the CPU does its work, whatever kind it claims to be. Software Vulkan offers matrix
    /// units, and emulates them far slower than the portable path.
    pub fn emulates(&self) -> bool {
        self.kind == Kind::Software
            || self.graphics.as_ref().is_some_and(graphics::Handle::is_lavapipe)
    }

    /// It goes by the vendor's number on the PCI bus.
    pub fn is_nvidias(&self) -> bool {
        self.graphics.as_ref().is_none_or(|handle| handle.adapter.get_info().vendor == 0x10DE)
    }

    /// Whether `path` is to be tried here.
    pub fn wants(&self, path: FastPath) -> bool {
        let is_off =
            switches(path).any(|switch| env::var(switch).is_ok_and(|value| value == "off"));
        let needs_hardware = FastPath::UNITS.contains(&path) || FastPath::EXTRAS.contains(&path);
        !is_off && (!needs_hardware || !self.emulates() || self.insists_on(path))
    }

    /// Whether `path` is to be used even where it is slower.
    pub fn insists_on(&self, path: FastPath) -> bool {
        switches(path)
            .next()
            .is_some_and(|switch| env::var(switch).is_ok_and(|value| value == "on"))
    }

    /// What to install for it to work better.
    pub fn advice(&self) -> Option<String> {
        graphics::advice(self.name.backend)
    }

    pub fn open(&self) -> Result<Card> {
        // Burn can set a device up only once in a process.
        static OPENED: LazyLock<Mutex<HashMap<DeviceName, burn::tensor::Device>>> =
            LazyLock::new(Mutex::default);
        super::program::cache_kernels();
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        let device = match (opened.get(&self.name), &self.graphics) {
            (Some(device), _) => Ok(device.clone()),
            (None, Some(handle)) => handle.open(self.name.backend),
            (None, None) => Ok(burn::tensor::Device::cuda(self.name.index)),
        };
        let device = device.map_err(|cause| {
            let error = Error::device(format!("{} cannot be opened: {cause}", self.name));
            if crate::error::is_out_of_memory_message(&cause) {
                error.of_kind(ErrorKind::OutOfMemory)
            } else {
                error
            }
        })?;
        let card = Card::new(opened.entry(self.name).or_insert(device));
        Ok(card
            .expect("a GPU is one of CubeCL's devices")
            .emulated(self.emulates())
            .with_injected_fault(wrong_kernels()))
    }
}

/// The variables that can turn a path off. The first can also insist on it.
fn switches(path: FastPath) -> impl Iterator<Item = &'static str> {
    let groups = [
        (&FastPath::UNITS[..], "LORAKILN_MATRIX_UNITS"),
        (&FastPath::EXTRAS, "LORAKILN_EXTRAS"),
        (&FastPath::TUNED, "LORAKILN_TUNED"),
    ];
    groups.into_iter().filter(move |(paths, _)| paths.contains(&path)).map(|(_, switch)| switch)
}

/// The switches with which tests, and whoever doubts the self-check, make a kernel wrong.
pub fn wrong_kernels() -> Option<InjectedFault> {
    if env::var("LORAKILN_WRONG_MATMUL").is_ok_and(|value| value == "always") {
        return Some(InjectedFault::Matmul);
    }
    match env::var("LORAKILN_WRONG_ATTENTION").ok()?.as_str() {
        "units" => Some(InjectedFault::OnUnits),
        "tuned" => Some(InjectedFault::Tuned),
        "f16" => Some(InjectedFault::In(DType::F16)),
        "always" => Some(InjectedFault::Always),
        _ => None,
    }
}
