//! The cost model. Memory is counted by dry runs. Time is estimated from the work counted.

use lorakiln_shaders::{Speeds, Work};

/// What one stage costs, at the size and micro-batch being planned.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageCost {
    pub weight_bytes: u64,
    pub adapter_bytes: u64,
    /// What its forward pass leaves on the device when everything is kept.
    pub kept_bytes: u64,
    pub forward_seconds: f64,
}

/// What a whole plan costs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Footprint {
    /// On the CPU this is 0, and everything counts as `host`.
    pub device: u64,
    /// What Burn's pools are allowed beside that, on a GPU or on the CPU.
    pub pools: u64,
    pub host: u64,
    pub seconds: f64,
    /// Bytes of weights read from the file in that time.
    pub read: u64,
}

impl Footprint {
    /// That of a plan with a tensor too large for any of the device's buffers.
    pub const IMPOSSIBLE: Self =
        Self { device: 1 << 55, pools: 0, host: 0, seconds: f64::INFINITY, read: 0 };

    pub fn max(self, other: Self) -> Self {
        Self {
            device: self.device.max(other.device),
            pools: self.pools.max(other.pools),
            host: self.host.max(other.host),
            seconds: self.seconds.max(other.seconds),
            read: self.read.max(other.read),
        }
    }
}

/// What work costs in time. Plans are ranked by round figures for a kind of device, of which only
/// the ratios matter, so that no plan depends on a measurement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostRates {
    flops: f64,
    attention: f64,
    memory: f64,
    /// Bytes a second between host and device.
    pub link: f64,
    kernel_seconds: f64,
    pub wait_seconds: f64,
}

impl CostRates {
    /// A mid-range card on PCIe.
    pub const GPU: Self = Self {
        flops: 1e13,
        attention: 1e13,
        memory: 3e11,
        link: 5e9,
        kernel_seconds: 2e-5,
        wait_seconds: 3e-4,
    };
    /// A four-core desktop.
    pub const CPU: Self = Self {
        flops: 2e11,
        attention: 2e11,
        memory: 1e10,
        link: 1e10,
        kernel_seconds: 1e-5,
        wait_seconds: 0.0,
    };
    /// Bytes a second from the mapped file, with converting.
    pub const FILE: f64 = 1.5e9;

    /// These with what the self-check measured. Work in f32 on a card that trains in a narrower
    /// type `is_portable`, and its attention is taken to reach half of matmul's speed.
    pub fn measured(self, speeds: Speeds, is_portable: bool) -> Self {
        let Speeds { portable, matmul, attention, memory, link, launch } = speeds;
        let (flops, attention) =
            if is_portable { (portable, portable / 2.0) } else { (matmul, attention) };
        Self { flops, attention, memory, link, kernel_seconds: launch, ..self }
    }

    pub fn seconds(&self, work: Work) -> f64 {
        let computing = (work.flops - work.attention_flops) / self.flops
            + work.attention_flops / self.attention
            + work.bytes_accessed / self.memory
            + work.kernels as f64 * self.kernel_seconds;
        let waiting = work.bytes_copied / self.link
            + work.bytes_loaded / Self::FILE
            + work.syncs as f64 * self.wait_seconds;
        computing.max(work.bytes_copied_async / self.link) + waiting
    }
}
