//! The settings that say where work runs.

use std::fmt;
use std::str::FromStr;

use lorakiln_shaders::DType;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// Where to run. The default is the best device, its best precision, and the memory that is free.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hardware {
    /// `None` picks the best real GPU, or else the CPU.
    pub device: Option<DeviceName>,
    /// What computes the model.
    #[serde(default)]
    pub engine: Engine,
    /// The denoiser's precision.
    pub precision: Precision,
    /// The most GPU memory to take, in bytes.
    pub vram: Option<u64>,
    /// The most host memory to take, in bytes.
    pub ram: Option<u64>,
}

/// What computes a model's stages. Either gives the same result but for rounding, and a run that
/// began on one can go on with the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    /// The native engine, and Burn on a card where that fails its self-check.
    #[default]
    Auto,
    /// lorakiln's own kernels, which are the faster and whose memory is forecast exactly.
    Native,
    /// Burn's operations and autodiff.
    Burn,
}

impl Engine {
    /// The engine that is tried first.
    pub(crate) fn first(self) -> Self {
        if self == Self::Auto { Self::Native } else { self }
    }
}

/// The type in which the denoiser's activations are stored. Sums are always in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// f16 on a GPU that has it, and otherwise f32.
    #[default]
    Auto,
    /// Single precision, with no TF32.
    F32,
    /// Half precision, with loss scaling.
    F16,
    /// Brain floating point.
    Bf16,
}

impl Precision {
    pub(crate) fn dtype(self) -> Option<DType> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::Bf16 => Some(DType::BF16),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    Cpu,
    Cuda,
    Vulkan,
    Metal,
    Dx12,
    /// WGSL, on the system's own graphics API.
    WebGpu,
}

impl Backend {
    const ALL: [Self; 6] =
        [Self::Cpu, Self::Cuda, Self::Vulkan, Self::Metal, Self::Dx12, Self::WebGpu];

    pub fn is_on_this_system(self) -> bool {
        match self {
            Self::Cuda | Self::Vulkan => !cfg!(target_os = "macos"),
            Self::Metal => cfg!(target_os = "macos"),
            Self::Dx12 => cfg!(windows),
            Self::Cpu | Self::WebGpu => true,
        }
    }

    fn word(self) -> &'static str {
        ["cpu", "cuda", "vulkan", "metal", "dx12", "webgpu"][self as usize]
    }
}

/// A device as `--device` spells it: `cpu`, `cuda`, `vulkan`, `metal`, `dx12` or `webgpu`, with
/// `:N` for any but a backend's first. Make one with [`str::parse`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct DeviceName {
    pub(crate) backend: Backend,
    pub(crate) index: usize,
}

impl DeviceName {
    /// The CPU.
    pub const CPU: Self = Self { backend: Backend::Cpu, index: 0 };
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.index {
            0 => f.pad(self.backend.word()),
            index => f.pad(&format!("{}:{index}", self.backend.word())),
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (word, index) = text.split_once(':').unwrap_or((text, "0"));
        let backend =
            Backend::ALL.into_iter().find(|backend| backend.word().eq_ignore_ascii_case(word));
        match (backend, index.parse()) {
            (Some(backend), Ok(index)) => Ok(Self { backend, index }),
            _ => Err(Error::input(
                format!("`{text}` is not a device"),
                "use auto, cpu, cuda[:N], vulkan[:N], metal, dx12[:N] or webgpu[:N]",
            )),
        }
    }
}

impl From<DeviceName> for String {
    fn from(name: DeviceName) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for DeviceName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
