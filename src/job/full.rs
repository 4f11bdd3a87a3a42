//! What a job needs in order to train a whole model.

use std::time::Instant;

use super::Job;
use crate::checkpoint::save::{Changed, Save};
use crate::config::{OptimizerKind, SavePrecision};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::host_buffer::HostBuffer;
use crate::planner::Lists;
use crate::train::optimizer::{Optimizer, tensor_shapes, window};

/// The values on which a rehearsal times the optimizer.
const MAX_TIMED_VALUES: usize = 1 << 24;

/// The checkpoint that has these trained `values`.
pub fn save<'a>(job: &'a Job, values: &'a [f32]) -> Save<'a> {
    Save {
        checkpoint: &job.checkpoint,
        changed: Changed::Trained { full: &job.adapters.full, values },
        precision: job.config.saving.precision.map(SavePrecision::dtype),
        longest_side: job.dataset.items.iter().flat_map(|item| item.bucket).max().unwrap_or(0),
        metadata: Default::default(),
    }
}

/// Fails now if a full fine-tune's result could not be written.
pub fn check_output(job: &Job, report: &dyn Fn(Event)) -> Result {
    if job.config.full { save(job, &[]).check(&job.config.out, report) } else { Ok(()) }
}

/// Zeros, in memory or in a nameless file beside the result.
pub fn list(job: &Job, len: usize, is_on_disk: bool) -> Result<HostBuffer> {
    let folder = files::folder(&job.config.out);
    if is_on_disk {
        files::check_disk_space(
            folder,
            4 * len as u64,
            "a list that memory has no room for",
            "choose another --out",
        )?;
    }
    HostBuffer::zeros(len, is_on_disk.then_some(folder))
        .map_err(|error| Error::writing(folder, error))
}

/// A full fine-tune's lists that may go to the disk, and the memory that it holds besides.
pub fn memory(job: &Job) -> (Lists, usize) {
    let options = &job.config.optimizer;
    let shapes = tensor_shapes(&job.adapters);
    let [values, others @ ..] = Optimizer::lengths(options, &shapes).map(|len| 4 * len as u64);
    let window = window(&shapes);
    let lists = Lists {
        moments: others.iter().sum(),
        values,
        gradient: 4 * job.adapters.len() as u64,
        window: 20 * window as u64,
    };
    // Saving holds a weight in f32, then in its file's order, and then in the file's type.
    let temporary =
        (12 * job.adapters.full.largest()).max(if options.bf16_weights { 4 * window } else { 0 });
    match options.kind {
        // It goes through all its lists at once.
        OptimizerKind::Prodigy => {
            (Lists::default(), temporary + job.state_bytes() + lists.gradient as usize)
        }
        _ => (lists, temporary),
    }
}

/// What a full fine-tune's optimizer takes for a step in memory, going by its first tensors.
pub fn optimizer_seconds(job: &Job) -> f64 {
    let options = &job.config.optimizer;
    let mut count = 0;
    let mut shapes = tensor_shapes(&job.adapters);
    shapes.retain(|shape| {
        let fits = count + shape.count() <= MAX_TIMED_VALUES;
        count += if fits { shape.count() } else { 0 };
        fits
    });
    let values = vec![0.0; Optimizer::lengths(options, &shapes)[0]];
    let mut optimizer = Optimizer::new(values, options, &shapes);
    let mut time = || {
        let mut gradient = vec![1.0; count];
        let start = Instant::now();
        optimizer.apply(options, &shapes, &mut gradient, 1.0, &[(0..count, 1e-5)]);
        start.elapsed().as_secs_f64()
    };
    // The first time also touches the memory.
    time().min(time()) * job.adapters.len() as f64 / count.max(1) as f64
}
