//! What a job needs in order to train a whole model.

use std::time::Instant;

use super::Job;
use super::optimizer::{Optimizer, tensor_shapes, window};
use crate::config::{OptimizerKind, Stored};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::memory::List;
use crate::pipeline::Lists;
use crate::weights::save::Save;

/// The values on which a rehearsal times the optimizer.
const TIMED: usize = 1 << 24;

impl Job {
    /// The checkpoint that has these trained `values`.
    pub(super) fn save<'a>(&'a self, values: &'a [f32]) -> Save<'a> {
        Save {
            checkpoint: &self.checkpoint,
            tuned: &self.adapters.tuned,
            values,
            precision: self.config.saving.precision.map(Stored::dtype),
            longest_side: self.dataset.items.iter().flat_map(|item| item.bucket).max().unwrap_or(0),
            metadata: Default::default(),
        }
    }

    /// Fails now if a full fine-tune's result could not be written.
    pub(super) fn check_output(&self, report: &dyn Fn(Event)) -> Result {
        if self.config.full { self.save(&[]).check(&self.config.out, report) } else { Ok(()) }
    }

    /// Zeros, in memory or in a nameless file beside the result.
    pub fn list(&self, len: usize, is_on_disk: bool) -> Result<List> {
        let folder = files::folder(&self.config.out);
        if is_on_disk {
            files::check_room(
                folder,
                4 * len as u64,
                "a list that memory has no room for",
                "choose another --out",
            )?;
        }
        List::zeros(len, is_on_disk.then_some(folder))
            .map_err(|error| Error::writing(folder, error))
    }

    /// A full fine-tune's lists that may go to the disk, and the memory that it holds besides.
    pub(super) fn full_memory(&self) -> (Lists, usize) {
        let (options, shapes) = (&self.config.optimizer, tensor_shapes(&self.adapters));
        let [values, others @ ..] = Optimizer::lengths(options, &shapes).map(|len| 4 * len as u64);
        let window = window(&shapes);
        let lists = Lists {
            moments: others.iter().sum(),
            values,
            gradient: 4 * self.adapters.len() as u64,
            window: 20 * window as u64,
        };
        // Saving has a weight widened, then in its file's order, and then narrowed.
        let passing = (12 * self.adapters.tuned.largest()).max(if options.bf16_weights {
            4 * window
        } else {
            0
        });
        match options.kind {
            // It goes through all its lists at once.
            OptimizerKind::Prodigy => {
                (Lists::default(), passing + self.state_bytes() + lists.gradient as usize)
            }
            _ => (lists, passing),
        }
    }

    /// What a full fine-tune's optimizer takes for a step in memory, going by its first tensors.
    pub fn optimizer_seconds(&self) -> f64 {
        let (options, mut count) = (&self.config.optimizer, 0);
        let mut shapes = tensor_shapes(&self.adapters);
        shapes.retain(|shape| {
            let fits = count + shape.count() <= TIMED;
            count += if fits { shape.count() } else { 0 };
            fits
        });
        let values = vec![0.0; Optimizer::lengths(options, &shapes)[0]];
        let mut optimizer = Optimizer::new(values, options, &shapes);
        let mut time = || {
            let (mut gradient, start) = (vec![1.0; count], Instant::now());
            optimizer.apply(options, &shapes, &mut gradient, 1.0, &[(0..count, 1e-5)]);
            start.elapsed().as_secs_f64()
        };
        // The first time also touches the memory.
        time().min(time()) * self.adapters.len() as f64 / count.max(1) as f64
    }
}
