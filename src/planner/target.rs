//! All that planning needs to know of a device, which need not exist.

use lorakiln_shaders::plain::pool_bytes;
use lorakiln_shaders::{Card, DType, Device, FastPath, check};
use serde::{Deserialize, Serialize};

use super::cost::{CostRates, Footprint};
use super::search::Budget;
use crate::device::{Gpu, Kind};
use crate::error::{Error, Result};
use crate::families::Family;
use crate::hardware::{Backend, DeviceName, Engine, Precision};
use crate::size::MIB;

/// The block that wgpu takes for itself when a card is opened.
pub const FIRST_BLOCK: u64 = 8 * MIB;
/// GPU memory outside our arena: that block, and the arguments of kernels.
const SLACK: u64 = FIRST_BLOCK + 4 * MIB;
/// Host memory for the program and the supervisor.
pub const PROGRAM: u64 = 128 * MIB;
/// What each thread of the CPU's kernels works in, outside tensors.
const THREAD: u64 = 4 * MIB;
/// Host memory for a GPU's driver, its shader compiler, and staged copies.
const DRIVER: u64 = 640 * MIB;

/// Bytes of GPU and host memory, with everything counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemorySize {
    pub vram: u64,
    pub ram: u64,
}

impl MemorySize {
    pub const ENDLESS: Self = Self { vram: 1 << 50, ram: 1 << 50 };

    pub fn max(self, other: Self) -> Self {
        Self { vram: self.vram.max(other.vram), ram: self.ram.max(other.ram) }
    }

    pub fn min(self, other: Self) -> Self {
        Self { vram: self.vram.min(other.vram), ram: self.ram.min(other.ram) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub name: DeviceName,
    /// Never `Auto`.
    pub engine: Engine,
    /// The denoiser's type.
    pub dtype: DType,
    pub dtypes: Vec<DType>,
    /// Those that its matrix units take.
    pub on_units: Vec<DType>,
    pub largest_buffer: u64,
    pub rates: CostRates,
    /// Whether its memory is the host's.
    pub shared: bool,
    /// Whether it can copy while it computes.
    pub overlaps: bool,
}

impl Target {
    pub fn cpu(precision: Precision) -> Self {
        let dtype = precision.dtype().unwrap_or(DType::F32);
        Self {
            name: DeviceName::CPU,
            engine: Engine::Native,
            dtype,
            dtypes: DType::ALL.into(),
            on_units: Vec::new(),
            largest_buffer: u64::MAX,
            rates: CostRates::CPU,
            shared: true,
            overlaps: false,
        }
    }

    /// A typical discrete card.
    pub fn imagined(precision: Precision) -> Self {
        let name = DeviceName { backend: Backend::Vulkan, index: 0 };
        let dtype = precision.dtype().unwrap_or(DType::F16);
        Self {
            name,
            dtype,
            largest_buffer: 1 << 31,
            rates: CostRates::GPU,
            shared: false,
            ..Self::cpu(precision)
        }
    }

    /// A GPU. Its figures are exact if it is open as `card`, and otherwise expected ones.
    pub fn gpu(gpu: &Gpu, card: Option<&Card>, precision: Precision) -> Result<Self> {
        let dtypes = card.map_or(&gpu.dtypes[..], Card::dtypes).to_vec();
        let best = if dtypes.contains(&DType::F16) { DType::F16 } else { DType::F32 };
        let dtype = precision.dtype().unwrap_or(best);
        if card.is_some() && !dtypes.contains(&dtype) {
            return Err(Error::input(
                format!("{} ({}) has no {dtype}", gpu.name, gpu.model),
                format!("use --precision {best}"),
            ));
        }
        let units = card.filter(|_| gpu.wants(FastPath::MatmulUnits));
        let is_on_units =
            |dtype: &DType| units.is_some_and(|card| card.offers(FastPath::MatmulUnits, *dtype));
        Ok(Self {
            name: gpu.name,
            engine: Engine::Native,
            dtype,
            on_units: dtypes.iter().copied().filter(is_on_units).collect(),
            dtypes,
            rates: CostRates::GPU,
            largest_buffer: card.map_or(gpu.largest_buffer, Card::largest_buffer),
            shared: gpu.kind != Kind::Discrete,
            overlaps: gpu.name.backend == Backend::Cuda && gpu.kind == Kind::Discrete,
        })
    }

    /// With bf16 as the automatic choice for a family that was made in it, unless that would leave
    /// matrix units idle that take f16.
    pub fn suiting(self, family: &Family, precision: Precision) -> Self {
        let wants_range = family.prefers_bf16 && precision == Precision::Auto;
        let usable = if self.on_units.is_empty() { &self.dtypes } else { &self.on_units };
        if wants_range && usable.contains(&DType::BF16) {
            Self { dtype: DType::BF16, ..self }
        } else {
            self
        }
    }

    pub fn is_cpu(&self) -> bool {
        self.name == DeviceName::CPU
    }

    pub fn dry(&self) -> Device {
        self.on_engine(if self.is_cpu() {
            Device::dry_cpu()
        } else {
            Device::dry_gpu(self.largest_buffer)
        })
    }

    /// An unused `device`, on this target's engine.
    pub fn on_engine(&self, device: Device) -> Device {
        device.on_burn(self.engine == Engine::Burn)
    }

    /// The memory that a dry run on `device` has taken.
    pub fn footprint(&self, device: &Device) -> Footprint {
        let allowed = device.allowance_peak();
        let [arena, pools] =
            if self.is_cpu() { [0, allowed] } else { [device.peak(), pool_bytes(allowed)] };
        Footprint { device: arena, pools, host: device.host().peak(), ..Footprint::default() }
    }

    pub fn precision(&self) -> Precision {
        match self.dtype {
            DType::F32 => Precision::F32,
            DType::F16 => Precision::F16,
            DType::BF16 => Precision::Bf16,
        }
    }

    /// The arena that a footprint needs, which also has to hold the self-check.
    pub fn arena(&self, footprint: Footprint) -> u64 {
        if self.is_cpu() { 0 } else { footprint.device.max(check::MEMORY) }
    }

    /// All that tensors of `footprint` and `fixed` other bytes on the host come to. The host's
    /// allocator is allowed an eighth more than its tensors.
    pub fn memory_for(&self, footprint: Footprint, fixed: u64) -> MemorySize {
        let lasting = self.arena(footprint) + footprint.pools;
        let tensors = footprint.host + if self.shared { lasting } else { 0 };
        let vram = if self.is_cpu() { 0 } else { lasting + SLACK };
        MemorySize { vram, ram: self.overhead(fixed) + tensors + tensors.div_ceil(8) }
    }

    /// The inverse of [`Self::memory_for`], or `None` if `allowed` leaves nothing for tensors.
    pub fn budget(&self, allowed: MemorySize, fixed: u64) -> Option<Budget> {
        let host = allowed.ram.checked_sub(self.overhead(fixed))? * 8 / 9;
        let device = if self.is_cpu() {
            host
        } else {
            allowed.vram.checked_sub(SLACK).filter(|arena| *arena >= check::MEMORY)?
        };
        Some(Budget { device, host, shared: self.shared.then_some(host), pools: None })
    }

    fn overhead(&self, fixed: u64) -> u64 {
        let threads = THREAD * rayon::current_num_threads() as u64;
        PROGRAM + fixed + if self.is_cpu() { threads } else { DRIVER }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families::flux;
    use crate::families::stable_diffusion;

    #[test]
    fn flux_takes_bf16_unless_only_f16_has_matrix_units() {
        use DType::{BF16, F16};
        for (on_units, expected) in [(vec![F16, BF16], BF16), (vec![F16], F16), (vec![], BF16)] {
            let target = Target { on_units, ..Target::imagined(Precision::Auto) };
            assert_eq!(
                target.clone().suiting(&stable_diffusion::FAMILY, Precision::Auto).dtype,
                F16
            );
            assert_eq!(target.suiting(&flux::FAMILY, Precision::Auto).dtype, expected);
        }
    }
}
