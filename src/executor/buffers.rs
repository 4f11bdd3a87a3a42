//! A LoRA's values on the device, in a few large tensors.

use std::ops::Range;

use lorakiln_shaders::{DType, Device, Tensor, pointwise};

use super::load::Executor;
use crate::adapters::Trainable;

/// Neighbouring stages share a buffer up to this many values. A buffer is copied whole, so this
/// also bounds what a copy takes on the host.
const MAX_BUFFER_VALUES: usize = 1 << 23;
/// A gradient that is streamed is in about this many buffers, as each read waits for the device.
const STREAMED_BUFFERS: usize = 8;

pub struct ParameterBuffer {
    /// Its part of the LoRA's flat list.
    pub range: Range<usize>,
    pub values: Tensor,
    pub gradient: Option<Tensor>,
}

impl ParameterBuffer {
    pub fn place(device: &Device, values: &[f32], range: Range<usize>, trains: bool) -> Self {
        // A dry run never looks at the list.
        let write = |bytes: &mut [u8]| DType::F32.encode(&values[range.clone()], bytes);
        let values = Tensor::from_bytes(device, &[range.len()], DType::F32, write);
        let gradient = trains.then(|| pointwise::zeros(device, values.shape(), DType::F32));
        Self { range, values, gradient }
    }

    /// The buffers of the adapters that do not come and go with their stage.
    pub fn resident(executor: &Executor, lora: Trainable, trains: bool) -> Vec<Self> {
        let Executor { model, plan, device, .. } = *executor;
        let stays = |number: &usize| {
            let stage = model.stages.iter().position(|stage| stage.number == Some(*number));
            // An optimizer also decays the adapters that this model never reaches.
            stage.map_or(plan.device_optimizer, |stage| !plan.stages[stage].stream_adapters)
        };
        let (max_values, text_start) = match plan.streams_gradient {
            true => {
                let each = lora.adapters.len() / STREAMED_BUFFERS;
                (each.min(MAX_BUFFER_VALUES), lora.adapters.text_start())
            }
            false => (MAX_BUFFER_VALUES, None),
        };
        let mut ranges: Vec<Range<usize>> = Vec::new();
        let numbers = (0..lora.adapters.stages()).filter(stays);
        for (range, _) in numbers.filter_map(|number| lora.adapters.of_stage(number)) {
            match ranges.last_mut() {
                Some(last)
                    if last.end == range.start
                        && range.end - last.start <= max_values
                        && Some(range.start) != text_start =>
                {
                    last.end = range.end
                }
                _ => ranges.push(range),
            }
        }
        ranges.into_iter().map(|range| Self::place(device, lora.values, range, trains)).collect()
    }
}
