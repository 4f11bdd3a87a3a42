//! How much of a GPU's memory is free, by each graphics API's own account. wgpu has no such query.

use burn::tensor::wgpu::wgpu;

use super::graphics::Handle;

/// A GPU's memory at one moment, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// What this process may still take. Other programs' share is already taken off.
    pub free: u64,
    pub total: u64,
    /// What this process holds, where the driver tells.
    pub ours: Option<u64>,
}

impl Memory {
    fn from_budget(budget: u64, ours: u64, total: u64) -> Self {
        Self { free: budget.saturating_sub(ours), total, ours: Some(ours) }
    }
}

pub fn of_adapter(handle: &Handle) -> Option<Memory> {
    match handle.adapter.get_info().backend {
        #[cfg(not(target_os = "macos"))]
        wgpu::Backend::Vulkan => vulkan(&handle.instance, &handle.adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dxgi(&handle.adapter),
        #[cfg(target_os = "macos")]
        wgpu::Backend::Metal => metal(&handle.adapter),
        _ => None,
    }
}

/// The budget of the largest device-local heap. A driver without `VK_EXT_memory_budget` tells only
/// the heap's size, of which a fifth is left to others; recovery corrects that if it is too little.
#[cfg(not(target_os = "macos"))]
fn vulkan(instance: &wgpu::Instance, adapter: &wgpu::Adapter) -> Option<Memory> {
    use ash::vk;
    use wgpu::hal::api::Vulkan;

    // SAFETY: the handles are only queried, and the extension's structure is asked for only where
    // the driver has the extension and Vulkan 1.1.
    unsafe {
        let (instance, adapter) =
            (instance.as_hal::<Vulkan>()?.shared_instance(), adapter.as_hal::<Vulkan>()?);
        let (raw, card) = (instance.raw_instance(), adapter.raw_physical_device());
        let properties = raw.get_physical_device_memory_properties(card);
        let heaps = properties.memory_heaps_as_slice().iter().enumerate();
        let (index, heap) = heaps
            .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
            .max_by_key(|(_, heap)| heap.size)?;
        let has_budget = adapter
            .physical_device_capabilities()
            .supports_extension(ash::ext::memory_budget::NAME);
        if !has_budget || instance.instance_api_version() < vk::API_VERSION_1_1 {
            return Some(Memory { free: heap.size / 5 * 4, total: heap.size, ours: None });
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        raw.get_physical_device_memory_properties2(
            card,
            &mut vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget),
        );
        Some(Memory::from_budget(budget.heap_budget[index], budget.heap_usage[index], heap.size))
    }
}

/// The budget of the card's own memory. Past it, Windows would spill into shared memory and crawl.
#[cfg(windows)]
fn dxgi(adapter: &wgpu::Adapter) -> Option<Memory> {
    use windows::Win32::Graphics::Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL;

    // SAFETY: the adapter is only queried.
    let (info, description) = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Dx12>()?;
        (
            adapter.raw_adapter().query_video_memory_info(DXGI_MEMORY_SEGMENT_GROUP_LOCAL).ok()?,
            adapter.raw_adapter().GetDesc1().ok()?,
        )
    };
    Some(Memory::from_budget(
        info.Budget,
        info.CurrentUsage,
        info.Budget.max(description.DedicatedVideoMemory as u64),
    ))
}

/// The working set that Metal recommends. Other programs' share shows in the host's free memory.
#[cfg(target_os = "macos")]
fn metal(adapter: &wgpu::Adapter) -> Option<Memory> {
    use objc2_metal::MTLDevice;

    // SAFETY: the adapter is only queried.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>()? };
    let (budget, ours) = (
        adapter.raw_device().recommendedMaxWorkingSetSize(),
        adapter.raw_device().currentAllocatedSize(),
    );
    Some(Memory::from_budget(budget, ours as u64, budget))
}
