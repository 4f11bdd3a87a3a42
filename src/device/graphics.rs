//! GPUs through wgpu: Vulkan, Metal and DX12, and WGSL on any of them.

use super::gpu::{Gpu, Kind};
use crate::hardware::{Backend, DeviceName};
use std::env;

use burn::tensor::DeviceKind;
use burn::tensor::wgpu::{WgpuBackend, wgpu};
use cubecl::future::block_on;
use lorakiln_shaders::{DType, open_wgsl};
use wgpu::{Backends, DeviceType};

#[derive(Clone)]
pub struct Handle {
    pub instance: wgpu::Instance,
    pub adapter: wgpu::Adapter,
    /// How Burn names the same adapter.
    kind: DeviceKind,
}

impl Handle {
    pub fn is_lavapipe(&self) -> bool {
        const MESA: u32 = 0x10005;
        let info = self.adapter.get_info();
        info.vendor == MESA && info.driver_info.contains("LLVM")
    }

    pub fn open(&self, backend: Backend) -> Result<burn::tensor::Device, String> {
        let api = match backend {
            Backend::Vulkan => WgpuBackend::Vulkan,
            Backend::Metal => WgpuBackend::Metal,
            _ => return open_wgsl(&self.instance, &self.adapter),
        };
        let options =
            burn::tensor::Device::wgpu_options().device_kind(self.kind.clone()).graphics_api(api);
        options.init().map_err(|error| error.to_string())
    }
}

/// The backend whose drivers serve `backend`.
pub fn native(backend: Backend) -> Backend {
    match backend {
        Backend::WebGpu if cfg!(target_os = "macos") => Backend::Metal,
        Backend::WebGpu => Backend::Vulkan,
        _ => backend,
    }
}

/// Without DXC, wgpu takes the older compiler that comes with Windows.
pub fn advice(backend: Backend) -> Option<String> {
    let has_dxc = || {
        let beside = env::current_exe().map(|program| program.with_file_name(""));
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path).chain(beside).any(|folder| folder.join("dxcompiler.dll").exists())
    };
    (backend == Backend::Dx12 && !has_dxc()).then(|| {
        "for f16 and quicker starts, put dxcompiler.dll from Microsoft's DirectXShaderCompiler beside lorakiln.exe".into()
    })
}

/// Why an adapter cannot serve `backend`, if it cannot.
#[cfg_attr(target_os = "macos", expect(unused_variables))]
fn problem(backend: Backend, adapter: &wgpu::Adapter) -> Option<String> {
    if adapter.limits().max_compute_invocations_per_workgroup < 256 {
        return Some("its workgroups are smaller than 256".into());
    }
    // Without this extension, CubeCL 0.11.3 declares each shared array as a pointer to one. That is
    // not valid SPIR-V, and a driver may lay the arrays over each other, or crash.
    #[cfg(not(target_os = "macos"))]
    if backend == Backend::Vulkan {
        let needed = ash::khr::workgroup_memory_explicit_layout::NAME;
        // SAFETY: the adapter is only queried.
        let raw = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
        return (!raw.physical_device_capabilities().supports_extension(needed)).then(|| {
            format!(
                "its driver lacks {}; update it, or let webgpu serve the same card",
                needed.to_string_lossy()
            )
        });
    }
    None
}

/// A backend's GPUs, numbered from the best kind to the worst.
pub fn gpus(backend: Backend) -> Vec<Gpu> {
    let backends = match native(backend) {
        Backend::Metal => Backends::METAL,
        Backend::Dx12 => Backends::DX12,
        _ => Backends::VULKAN,
    };
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let all = block_on(instance.enumerate_adapters(backends));

    let describe = |(position, adapter): (usize, &wgpu::Adapter)| {
        let info = adapter.get_info();
        let nth = all[..position]
            .iter()
            .filter(|other| other.get_info().device_type == info.device_type)
            .count();
        let (kind, in_burn) = match info.device_type {
            DeviceType::DiscreteGpu => (Kind::Discrete, DeviceKind::DiscreteGpu(nth)),
            DeviceType::VirtualGpu => (Kind::Discrete, DeviceKind::VirtualGpu(nth)),
            DeviceType::IntegratedGpu => (Kind::Integrated, DeviceKind::IntegratedGpu(nth)),
            DeviceType::Other => (Kind::Integrated, DeviceKind::DefaultDevice),
            DeviceType::Cpu => (Kind::Software, DeviceKind::Cpu),
        };
        let limits = adapter.limits();
        let has_f16 = adapter.features().contains(wgpu::Features::SHADER_F16);
        Gpu {
            name: DeviceName { backend, index: 0 },
            driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
            model: info.name,
            bus: Some(info.device_pci_bus_id).filter(|bus| !bus.is_empty()),
            kind,
            problem: problem(backend, adapter),
            largest_buffer: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size),
            dtypes: if has_f16 { vec![DType::F32, DType::F16] } else { vec![DType::F32] },
            graphics: Some(Handle {
                instance: instance.clone(),
                adapter: adapter.clone(),
                kind: in_burn,
            }),
        }
    };

    let mut found: Vec<_> = all.iter().enumerate().map(describe).collect();
    found.sort_by_key(|gpu| gpu.kind);
    for (index, gpu) in found.iter_mut().enumerate() {
        gpu.name.index = index;
    }
    found
}
