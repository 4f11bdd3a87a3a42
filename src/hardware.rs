//! The settings that say where work runs.

use std::fmt;
use std::str::FromStr;

use lorakiln_shaders::DType;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// Where to run. The default is the best device, its best precision, and the memory that is free.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "Table", from = "Table")]
#[non_exhaustive]
pub struct Hardware {
    /// `None` picks the best real GPU, or else the CPU.
    pub device: Option<DeviceName>,
    /// The devices that share a training run, unless `device` is set. Other work leaves them aside.
    pub devices: Option<Devices>,
    /// What computes the model.
    pub engine: Engine,
    /// The denoiser's precision.
    pub precision: Precision,
    /// The most GPU memory to take on each card, in bytes.
    pub vram: Option<u64>,
    /// The most host memory to take, in bytes.
    pub ram: Option<u64>,
}

/// A config's `[hardware]`, whose `device` is spelled as the flag is.
#[derive(Serialize, Deserialize)]
struct Table {
    device: Option<Choice>,
    #[serde(default)]
    engine: Engine,
    precision: Precision,
    vram: Option<u64>,
    ram: Option<u64>,
}

impl From<Hardware> for Table {
    fn from(hardware: Hardware) -> Self {
        let Hardware { engine, precision, vram, ram, .. } = hardware;
        Self { device: hardware.choice(), engine, precision, vram, ram }
    }
}

impl From<Table> for Hardware {
    fn from(Table { device, engine, precision, vram, ram }: Table) -> Self {
        Self { engine, precision, vram, ram, ..Self::default() }.on(device)
    }
}

impl Hardware {
    /// What `--device` would say. `None` is auto.
    pub(crate) fn choice(&self) -> Option<Choice> {
        self.device.map(Choice::One).or(self.devices.clone().map(Choice::Several))
    }

    pub(crate) fn on(self, choice: Option<Choice>) -> Self {
        match choice {
            Some(Choice::One(name)) => Self { device: Some(name), devices: None, ..self },
            Some(Choice::Several(all)) => Self { device: None, devices: Some(all), ..self },
            None => Self { device: None, devices: None, ..self },
        }
    }
}

/// Devices that train together. Their number changes how fast a run is, never what it learns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Devices {
    /// Every usable card, each through its best backend.
    All,
    /// These, of any mix of backends.
    Named(Vec<DeviceName>),
    /// The usable cards that have these numbers, as far as the computer has them. They are counted
    /// from 0, and an integrated GPU counts only where there is no discrete one.
    Cards(Vec<usize>),
}

/// What `--device` says, unless that is auto.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Choice {
    One(DeviceName),
    Several(Devices),
}

/// More than any one machine has.
pub const MAX_DEVICES: usize = 64;

impl FromStr for Choice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::Several(Devices::All));
        }
        let words = Vec::from_iter(text.split(',').map(str::trim).take(MAX_DEVICES + 1));
        let refusal =
            |remedy: String| Error::input(format!("`{text}` is not a list of devices"), remedy);
        if words.len() > MAX_DEVICES {
            return Err(refusal(format!("name at most {MAX_DEVICES} devices")));
        }
        let number = |word: &&str| word.to_lowercase().strip_prefix("card:")?.parse().ok();
        let (devices, spelled) = match words.iter().map(number).collect::<Option<Vec<usize>>>() {
            Some(cards) => (Devices::Cards(cards.clone()), cards.into_iter().map(card).collect()),
            None => {
                let names: Vec<DeviceName> =
                    words.iter().map(|word| word.parse()).collect::<Result<_, _>>()?;
                if let [name] = names[..] {
                    return Ok(Self::One(name));
                }
                let spelled = Vec::from_iter(names.iter().map(DeviceName::to_string));
                (Devices::Named(names), spelled)
            }
        };
        match (1..spelled.len()).find(|place| spelled[..*place].contains(&spelled[*place])) {
            Some(place) => Err(refusal(format!("name {} only once", spelled[place]))),
            None => Ok(Self::Several(devices)),
        }
    }
}

fn card(number: usize) -> String {
    format!("card:{number}")
}

impl From<Choice> for String {
    fn from(choice: Choice) -> Self {
        match choice {
            Choice::One(name) => name.into(),
            Choice::Several(Devices::All) => "all".into(),
            Choice::Several(Devices::Named(names)) => {
                Vec::from_iter(names.into_iter().map(Self::from)).join(",")
            }
            Choice::Several(Devices::Cards(cards)) => {
                Vec::from_iter(cards.into_iter().map(card)).join(",")
            }
        }
    }
}

impl TryFrom<String> for Choice {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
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
                "use auto, cpu, cuda[:N], vulkan[:N], metal, dx12[:N] or webgpu[:N]; to train on several, use all or a list such as cuda:0,vulkan:1",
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_of_devices_is_read_as_people_type_it_and_kept_in_a_config() {
        let typed = [
            ("ALL", "all"),
            ("cuda:0, Vulkan:1 ,cpu", "cuda,vulkan:1,cpu"),
            ("card:2,card:0", "card:2,card:0"),
            ("cuda:1", "cuda:1"),
        ];
        for (text, spelled) in typed {
            let hardware = Hardware::default().on(Some(text.parse().unwrap()));
            let table = serde_json::to_value(&hardware).unwrap();
            assert_eq!(table["device"], spelled);
            assert_eq!(Hardware::deserialize(table).unwrap().choice(), hardware.choice());
        }
        for wrong in ["cuda,cuda:0", "cuda,", "card:1,card:1", "card:0,cuda", "all,cpu", "0,1", ""]
        {
            assert!(wrong.parse::<Choice>().is_err(), "{wrong}");
        }
    }
}
