//! NVIDIA cards through CUDA. Its libraries are loaded at run time, and Burn panics on first use
//! if one is missing, so everything is checked here first.

mod toolkit;
mod view;

use std::env;
use std::ffi::OsString;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, result};
use lorakiln_shaders::DType;
use serde::{Deserialize, Serialize};

use self::toolkit::{Toolkit, Version};
use super::free::Memory;
use super::gpu::{Gpu, Kind};
use super::probe::probe;
use crate::hardware::{Backend, DeviceName};

/// What decides which toolkits can be used.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Driver {
    /// The newest CUDA whose code it loads.
    version: Version,
    /// The first card's.
    capability: Version,
}

impl Driver {
    /// CUDA 13 no longer compiles for cards before Turing, and Blackwell needs 12.8.
    fn suits(self, toolkit: Version) -> bool {
        let min = if self.capability >= [10, 0] { [12, 8] } else { [12, 0] };
        let beyond = if self.capability >= [7, 5] { [14, 0] } else { [13, 0] };
        (min..beyond).contains(&toolkit) && toolkit <= self.version
    }

    fn what_to_install(self) -> String {
        let versions = [self.version, [12, 9]];
        let Some([major, minor]) = versions.into_iter().find(|version| self.suits(*version)) else {
            return "update NVIDIA's driver, and install the CUDA toolkit".into();
        };
        let extras = if major == 12 {
            "nvrtc,cudart,nvcc,cccl,cublas"
        } else {
            "nvrtc,cudart,crt,cccl,cublas"
        };
        format!(
            "install the CUDA {major}.{minor} toolkit, or run `pip install \"cuda-toolkit[{extras}]=={major}.{minor}.*\"`"
        )
    }
}

/// NVIDIA's driver, if it is there and has a card.
pub fn driver() -> Option<Driver> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { sys::is_culib_present() } || CudaContext::device_count().ok()? == 0 {
        return None;
    }
    let mut number = 0;
    // SAFETY: the library is loaded.
    unsafe { sys::cuDriverGetVersion(&raw mut number) }.result().ok()?;
    let capability = [
        attribute(0, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        attribute(0, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    ];
    Some(Driver { version: [number as u32 / 1000, number as u32 % 1000 / 10], capability })
}

/// The variables that a process needs to use CUDA for `choice`, beyond those of this one.
pub fn toolkit_environment(choice: Option<DeviceName>) -> Vec<(&'static str, OsString)> {
    let is_wanted = choice.is_none_or(|name| name.backend == Backend::Cuda)
        && Backend::Cuda.is_on_this_system()
        && given_toolkit().is_none();
    let found = || {
        let driver = probe(Backend::Cuda, choice.is_some()).ok()??;
        let toolkit = Toolkit::find(&toolkit::roots(|name| env::var_os(name)), driver)?;
        // Discovery then says that there is no compiler.
        view::environment(&toolkit).ok()
    };
    is_wanted.then(found).flatten().unwrap_or_default()
}

/// The version of the toolkit that this process has been given.
pub fn given_toolkit() -> Option<String> {
    env::var(view::GIVEN).ok()
}

pub fn gpus(driver: Driver) -> Vec<Gpu> {
    let count = CudaContext::device_count().unwrap_or(0);
    (0..count as usize).filter_map(|index| gpu(index, driver)).collect()
}

fn gpu(index: usize, driver: Driver) -> Option<Gpu> {
    let device = result::device::get(index as i32).ok()?;
    // SAFETY: `device` came from the driver.
    let total = unsafe { result::device::total_mem(device) }.ok()?;
    let [domain, bus, slot, integrated] = [
        Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
        Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
        Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED,
    ]
    .map(|which| attribute(index, which));
    let version = nvml_wrapper::Nvml::init().and_then(|nvml| nvml.sys_driver_version());
    let [major, minor] = driver.version;
    Some(Gpu {
        name: DeviceName { backend: Backend::Cuda, index },
        model: result::device::get_name(device).ok()?,
        bus: (|| Some(format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, slot?)))(),
        kind: if integrated? == 0 { Kind::Discrete } else { Kind::Integrated },
        driver: format!("NVIDIA {} for CUDA {major}.{minor}", version.unwrap_or("driver".into())),
        problem: compiler_problem(driver),
        largest_buffer: total as u64 / 4,
        dtypes: DType::ALL.into(),
        graphics: None,
    })
}

fn attribute(index: usize, which: Attribute) -> Option<u32> {
    let device = result::device::get(index as i32).ok()?;
    // SAFETY: `device` came from the driver.
    unsafe { result::device::get_attribute(device, which) }.ok().map(|value| value as u32)
}

fn compiler_problem(driver: Driver) -> Option<String> {
    let mut version = [0; 2];
    let [major, minor] = &mut version;
    // SAFETY: this only tries to load the compiler's library, and asks it.
    let has_compiler = unsafe {
        cudarc::nvrtc::sys::is_culib_present()
            && cudarc::nvrtc::sys::nvrtcVersion(major, minor).result().is_ok()
    };
    let has_headers = cubecl::cuda::install::cuda_path()
        .is_some_and(|root| root.join("include/crt/mma.h").exists());
    (!(has_compiler && has_headers && driver.suits(version.map(|part| part as u32)))).then(|| {
        format!(
            "no CUDA compiler and headers that suit this driver were found. Vulkan serves the same card; for more speed, {}",
            driver.what_to_install()
        )
    })
}

/// The driver's management library is asked first, as it needs no context, which itself takes
/// hundreds of megabytes. The difference after opening the card is then that overhead.
pub fn memory(index: usize) -> Option<Memory> {
    let managed = || {
        let bytes = result::device::get_uuid(result::device::get(index as i32).ok()?).ok()?.bytes;
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(bytes)));
        let uuid = format!(
            "GPU-{}-{}-{}-{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        );
        let info =
            nvml_wrapper::Nvml::init().ok()?.device_by_uuid(uuid).ok()?.memory_info().ok()?;
        Some((info.free, info.total))
    };
    let in_context = || {
        let context = CudaContext::new(index).ok()?;
        context.bind_to_thread().ok()?;
        result::mem_get_info().ok().map(|(free, total)| (free as u64, total as u64))
    };
    managed().or_else(in_context).map(|(free, total)| Memory { free, total, ours: None })
}
