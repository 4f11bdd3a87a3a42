//! The alphas of modules that have no tensor for theirs.

use serde_json::Value;

use crate::autograd::Weight;
use crate::containers::{JsonConfig, TensorFile};
use crate::error::{Error, Result};
use crate::families::Preset;

pub const PEFT_CONFIG: &str = "lora_adapter_metadata";

/// PEFT keeps alpha in a config: in the file's metadata, or beside it.
pub struct Alphas {
    config: Value,
    preset: &'static Preset,
}

impl Alphas {
    pub fn of(file: &TensorFile, preset: &'static Preset) -> Result<Self> {
        let config = match file.metadata(PEFT_CONFIG) {
            Some(text) => serde_json::from_str(text).map_err(|error| {
                Error::file(
                    &file.path,
                    format!("has damaged `{PEFT_CONFIG}`: {error}"),
                    "fetch this file again",
                )
            })?,
            None => config_beside(file)?.unwrap_or_default(),
        };
        Ok(Self { config, preset })
    }

    pub fn of_layer(&self, weight: &Weight, rank: usize) -> f32 {
        let setting = |name: &str| {
            let of_network =
                self.config.get(format!("{}.{name}", self.preset.component(weight.part).subfolder));
            of_network.unwrap_or(&self.config[name])
        };
        let is_ending = |ending: &str| {
            format!(".{}", weight.layer())
                .ends_with(&format!(".{}", ending.trim_start_matches('^')))
        };
        let pattern = setting("alpha_pattern")
            .as_object()
            .into_iter()
            .flatten()
            .find(|(ending, _)| is_ending(ending));
        let alpha = pattern
            .map_or(setting("lora_alpha"), |(_, alpha)| alpha)
            .as_f64()
            .map_or(rank as f32, |alpha| alpha as f32);
        // Rank-stabilized LoRA divides by the rank's root.
        if *setting("use_rslora") == true { alpha * (rank as f32).sqrt() } else { alpha }
    }
}

/// The config beside a file that PEFT saved.
pub fn config_beside(file: &TensorFile) -> Result<Option<Value>> {
    let beside = file.path.with_file_name("adapter_config.json");
    let applies = beside.is_file() && is_of_peft_folder(file);
    applies.then(|| Ok(JsonConfig::read(&beside)?.value)).transpose()
}

/// Whether its keys are those of PEFT's folders, which mean little without their config.
pub fn is_of_peft_folder(file: &TensorFile) -> bool {
    file.keys().any(|key| key.starts_with("base_model."))
}

/// The rank and the alpha of the run that wrote a file, if it folded their ratio into the up
/// matrices. A run that goes on from the file takes it out again, so that its rate means the same.
pub fn folded(file: &TensorFile, preset: &Preset) -> Option<(usize, f32)> {
    file.metadata("lorakiln_lora_version").filter(|_| preset.family.has_peft_loras)?;
    let rank = file.metadata("ss_network_dim")?.parse().ok()?;
    let alpha = file.metadata("ss_network_alpha")?.parse().ok()?;
    (1e-6..=1e6).contains(&alpha).then_some((rank, alpha))
}
