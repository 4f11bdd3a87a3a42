//! A plan for running one model.

use lorakiln_shaders::plain::PIECE_BYTES;
use serde::{Deserialize, Serialize};

use crate::autograd::Limit;

/// What a stage keeps between its forward pass and its backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activations {
    /// All that the backward pass needs.
    #[default]
    Keep,
    /// Only its inputs, from which it runs again.
    Recompute,
    /// Only its inputs, and those on the host.
    Offload,
}

/// Where a stage's frozen weights wait between uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Home {
    #[default]
    Device,
    Host,
    /// They are read from the mapped checkpoint each time.
    File,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StagePlan {
    pub activations: Activations,
    pub weights: Home,
    /// Whether its adapters come and go with it, and their gradient is summed on the host.
    pub stream_adapters: bool,
}

/// No plan changes a result by more than rounding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub stages: Vec<StagePlan>,
    /// Pictures that go through the model together.
    pub micro_batch: usize,
    pub limit: Limit,
    /// What each piece of the work in plain Burn operations is allowed.
    pub piece_bytes: usize,
    /// Whether weights and offloaded inputs are copied while a stage computes.
    pub overlap: bool,
    /// Whether the LoRA and its optimizer's state stay on the device between steps.
    pub device_optimizer: bool,
    /// Whether the gradient goes to the host part by part as the last backward pass goes, so that
    /// it can be summed with other devices' meanwhile.
    pub streams_gradient: bool,
}

impl Plan {
    /// Keeps everything on the device.
    pub fn all_on_device(stages: usize, micro_batch: usize) -> Self {
        Self {
            stages: vec![StagePlan::default(); stages],
            micro_batch,
            limit: Limit::None,
            piece_bytes: PIECE_BYTES,
            overlap: false,
            device_optimizer: false,
            streams_gradient: false,
        }
    }

    pub fn count(&self, matches: impl Fn(&StagePlan) -> bool) -> usize {
        self.stages.iter().filter(|stage| matches(stage)).count()
    }
}
