//! NVIDIA cards through CUDA. Its libraries are loaded at run time, and Burn panics on first use
//! if one is missing, so everything is checked here first.

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{CudaContext, result};
use lorakiln_shaders::DType;

use super::adapter::{Adapter, Kind};
use super::free::Memory;
use crate::config::{Backend, DeviceName};

pub fn adapters() -> Vec<Adapter> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Vec::new();
    }
    let count = CudaContext::device_count().unwrap_or(0);
    (0..count as usize).filter_map(adapter).collect()
}

fn adapter(index: usize) -> Option<Adapter> {
    let device = result::device::get(index as i32).ok()?;
    // SAFETY: `device` came from the driver.
    let (total, integrated) = unsafe {
        (
            result::device::total_mem(device).ok()?,
            result::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)
                .ok()?,
        )
    };
    let version = nvml_wrapper::Nvml::init().and_then(|nvml| nvml.sys_driver_version());
    Some(Adapter {
        name: DeviceName { backend: Backend::Cuda, index },
        model: result::device::get_name(device).ok()?,
        kind: if integrated == 0 { Kind::Discrete } else { Kind::Integrated },
        driver: format!("NVIDIA {}", version.unwrap_or_default()),
        problem: compiler_problem(),
        largest_buffer: total as u64 / 4,
        dtypes: DType::ALL.into(),
        graphics: None,
    })
}

fn compiler_problem() -> Option<String> {
    // SAFETY: this only tries to load the compiler's library.
    let missing = if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        "NVRTC, CUDA's run-time compiler, is not on the library path"
    } else if !cubecl::cuda::install::cuda_path()
        .is_some_and(|root| root.join("include/crt/mma.h").exists())
    {
        "CUDA's headers are not under CUDA_PATH"
    } else {
        return None;
    };
    Some(format!("{missing}; Vulkan serves the same card, or install the CUDA 12 toolkit"))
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
