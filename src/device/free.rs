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

pub fn of_gpu(handle: &Handle) -> Option<Memory> {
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

/// The budget of the heap that the arena comes from. A driver without `VK_EXT_memory_budget` tells only
/// the heap's size, of which a fifth is left to others; recovery corrects that if it is too little.
#[cfg(not(target_os = "macos"))]
fn vulkan(instance: &wgpu::Instance, adapter: &wgpu::Adapter) -> Option<Memory> {
    use ash::vk;
    use wgpu::hal::api::Vulkan;

    // SAFETY: the handles are only queried, and the extension's structure is asked for only where
    // the driver has the extension and Vulkan 1.1.
    unsafe {
        let instance = instance.as_hal::<Vulkan>()?.shared_instance();
        let adapter = adapter.as_hal::<Vulkan>()?;
        let raw = instance.raw_instance();
        let card = adapter.raw_physical_device();
        let properties = raw.get_physical_device_memory_properties(card);
        let is_integrated = raw.get_physical_device_properties(card).device_type
            == vk::PhysicalDeviceType::INTEGRATED_GPU;
        let index = arena_heap(properties.memory_types_as_slice(), is_integrated)?;
        let heap = properties.memory_heaps[index];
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

/// CubeCL takes the first device-local type, and on an integrated GPU prefers one that the host can
/// write to. Some of AMD's drivers have that in a smaller heap than their largest.
#[cfg(not(target_os = "macos"))]
fn arena_heap(types: &[ash::vk::MemoryType], is_integrated: bool) -> Option<usize> {
    use ash::vk::MemoryPropertyFlags as Flags;

    let first = |flags| types.iter().find(|memory_type| memory_type.property_flags.contains(flags));
    let unified = first(Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
    let chosen = unified.filter(|_| is_integrated).or_else(|| first(Flags::DEVICE_LOCAL));
    chosen.map(|memory_type| memory_type.heap_index as usize)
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
    let budget = adapter.raw_device().recommendedMaxWorkingSetSize();
    let ours = adapter.raw_device().currentAllocatedSize();
    Some(Memory::from_budget(budget, ours as u64, budget))
}

#[cfg(all(test, not(target_os = "macos")))]
mod tests {
    use ash::vk::{MemoryPropertyFlags as Flags, MemoryType};

    #[test]
    fn the_budget_is_that_of_the_heap_which_cubecl_allocates_from() {
        let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let types = [(visible, 1), (Flags::DEVICE_LOCAL, 0), (Flags::DEVICE_LOCAL | visible, 2)]
            .map(|(property_flags, heap_index)| MemoryType { property_flags, heap_index });
        assert_eq!(super::arena_heap(&types, true), Some(2));
        assert_eq!(super::arena_heap(&types, false), Some(0));
        assert_eq!(super::arena_heap(&types[..2], true), Some(0));
    }
}
