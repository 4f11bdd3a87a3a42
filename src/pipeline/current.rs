//! A checkpoint's weights as a full fine-tune has them now.

use lorakiln_shaders::DType;
use rayon::prelude::*;

use crate::layers::{Form, Storage, Tuned, Weight};
use crate::memory::{Source, Types, release};
use crate::weights::Checkpoint;

/// Values that one task converts.
const PIECE: usize = 1 << 15;

#[derive(Clone, Copy)]
pub struct Current<'a> {
    pub checkpoint: &'a Checkpoint,
    pub tuned: &'a Tuned,
    /// The master weights. Without any, as in a rehearsal, the checkpoint's own are read.
    pub values: &'a [f32],
}

impl Current<'_> {
    /// Some rows of a table, one after another.
    pub fn look_up(&self, table: &Weight, rows: impl IntoIterator<Item = usize>) -> Vec<f32> {
        let Some(range) = self.tuned.range(table).filter(|_| !self.values.is_empty()) else {
            return self.checkpoint.look_up(table, rows);
        };
        let (width, mut found) = (table.form.inputs(), Vec::new());
        for start in rows.into_iter().map(|row| range.start + row * width) {
            found.extend_from_slice(&self.tuned.read(self.values, start..start + width));
        }
        release(self.tuned.bytes(self.values, range));
        found
    }
}

impl Source for Current<'_> {
    fn storage(&self, weight: &Weight, types: Types) -> Storage {
        match (self.tuned.range(weight), weight.form) {
            (None, _) => self.checkpoint.storage(weight, types),
            (Some(_), Form::Vector(_)) => Storage::Plain(DType::F32),
            (Some(_), _) => Storage::Plain(types.activations),
        }
    }

    fn fill(&self, weight: &Weight, storage: Storage, bytes: &mut [u8]) {
        let range = self.tuned.range(weight).filter(|_| !self.values.is_empty());
        let (Some(range), Storage::Plain(dtype)) = (range, storage) else {
            return self.checkpoint.fill(weight, storage, bytes);
        };
        bytes.par_chunks_mut(PIECE * dtype.size()).enumerate().for_each(|(piece, bytes)| {
            let start = range.start + piece * PIECE;
            dtype.narrow(&self.tuned.read(self.values, start..range.end.min(start + PIECE)), bytes);
        });
        release(self.tuned.bytes(self.values, range));
    }

    fn lend(&self, weight: &Weight, storage: Storage, reader: &mut dyn FnMut(&[u8])) -> bool {
        self.tuned.range(weight).is_none() && self.checkpoint.lend(weight, storage, reader)
    }

    fn bytes_read(&self, weight: &Weight) -> usize {
        self.tuned.range(weight).map_or_else(|| self.checkpoint.bytes_read(weight), |_| 0)
    }

    fn read_ahead(&self, weights: &[Weight]) {
        if weights.iter().all(|weight| self.tuned.range(weight).is_none()) {
            self.checkpoint.read_ahead(weights);
        }
    }
}
