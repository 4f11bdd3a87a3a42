//! A checkpoint's weights as a run has them now: with its base LoRAs, and a full fine-tune's changes.

use lorakiln_shaders::DType;
use rayon::prelude::*;

use crate::adapters::FullWeights;
use crate::autograd::{Base, Storage, Types, Weight, WeightSource};
use crate::checkpoint::Checkpoint;
use crate::host_buffer::release;

/// Values that one task converts.
const PIECE: usize = 1 << 15;
/// The last layer of the embedding of the guidance, by its name in diffusers.
pub const GUIDANCE_OUTPUT: &str = "guidance_embedder.linear_2.";

#[derive(Clone, Copy)]
pub struct LiveWeights<'a> {
    pub checkpoint: &'a Checkpoint,
    pub full: &'a FullWeights,
    /// The master weights. Without any, as in a rehearsal, the checkpoint's own are read.
    pub values: &'a [f32],
    /// Whether the embedding of the guidance adds nothing, as its last layer is read as zeros.
    pub bypasses_guidance: bool,
    /// Whether the base LoRAs add nothing. They still take their memory and their kernels, so that
    /// one plan holds with them and without.
    pub mutes_base: bool,
}

impl LiveWeights<'_> {
    /// Some rows of a table, one after another.
    pub fn look_up(&self, table: &Weight, rows: impl IntoIterator<Item = usize>) -> Vec<f32> {
        let Some(range) = self.full.range(table).filter(|_| !self.values.is_empty()) else {
            return self.checkpoint.look_up(table, rows);
        };
        let width = table.form.inputs();
        let mut found = Vec::new();
        for start in rows.into_iter().map(|row| range.start + row * width) {
            found.extend_from_slice(&self.full.read(self.values, start..start + width));
        }
        release(self.full.bytes(self.values, range));
        found
    }

    fn is_bypassed(&self, weight: &Weight) -> bool {
        self.bypasses_guidance && weight.name.contains(GUIDANCE_OUTPUT)
    }

    fn change_of_norm(&self, weight: &Weight) -> Option<Vec<f32>> {
        self.checkpoint.base.change_of_norm(weight).filter(|_| !self.mutes_base)
    }

    fn fill_own(&self, weight: &Weight, storage: Storage, bytes: &mut [u8]) {
        if self.is_bypassed(weight) {
            return bytes.fill(0);
        }
        let range = self.full.range(weight).filter(|_| !self.values.is_empty());
        let (Some(range), Storage::Plain(dtype)) = (range, storage) else {
            return self.checkpoint.fill(weight, storage, bytes);
        };
        bytes.par_chunks_mut(PIECE * dtype.size()).enumerate().for_each(|(piece, bytes)| {
            let start = range.start + piece * PIECE;
            dtype.encode(&self.full.read(self.values, start..range.end.min(start + PIECE)), bytes);
        });
        release(self.full.bytes(self.values, range));
    }
}

impl WeightSource for LiveWeights<'_> {
    fn storage(&self, weight: &Weight, types: Types) -> Storage {
        match (self.full.range(weight), weight.form) {
            (None, _) => self.checkpoint.storage(weight, types),
            (Some(_), form) if form.is_flat() => Storage::Plain(DType::F32),
            (Some(_), _) => Storage::Plain(types.activations),
        }
    }

    fn fill(&self, weight: &Weight, storage: Storage, bytes: &mut [u8]) {
        self.fill_own(weight, storage, bytes);
        if let Some(change) = self.change_of_norm(weight) {
            let values: &mut [f32] = bytemuck::cast_slice_mut(bytes);
            values.iter_mut().zip(change).for_each(|(value, change)| *value += change);
        }
    }

    fn lend(&self, weight: &Weight, storage: Storage, reader: &mut dyn FnMut(&[u8])) -> bool {
        let is_as_stored = self.full.range(weight).is_none()
            && !self.is_bypassed(weight)
            && self.change_of_norm(weight).is_none();
        is_as_stored && self.checkpoint.lend(weight, storage, reader)
    }

    fn bytes_read(&self, weight: &Weight) -> usize {
        self.full.range(weight).map_or_else(|| self.checkpoint.bytes_read(weight), |_| 0)
    }

    fn read_ahead(&self, weights: &[Weight]) {
        if weights.iter().all(|weight| self.full.range(weight).is_none()) {
            self.checkpoint.read_ahead(weights);
        }
    }

    fn base(&self, weights: &[Weight]) -> Option<Base> {
        let is_muted = |weight: &Weight| self.mutes_base || self.is_bypassed(weight);
        self.checkpoint.base.share(weights, |weight| if is_muted(weight) { 0.0 } else { 1.0 })
    }

    fn fill_base(&self, weights: &[Weight], bytes: &mut [u8]) {
        self.checkpoint.fill_base(weights, bytes)
    }
}
