//! What a job needs in order to train a whole model.

use std::io;
use std::path::Path;
use std::time::Instant;

use super::Job;
use crate::checkpoint::save::{Changed, Save};
use crate::config::{OptimizerKind, SavePrecision};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::host_buffer::HostBuffer;
use crate::planner::{Lists, Spill};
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
    zeros_in(beside_result(job), len, is_on_disk, HostBuffer::zeros)
}

/// The optimizer's list of this `number`, where `spill` has it. The values are the first.
pub fn optimizer_list(job: &Job, spill: Spill, number: usize, len: usize) -> Result<HostBuffer> {
    list(job, len, spill >= if number == 0 { Spill::Values } else { Spill::Moments })
}

/// The result's folder, and what to do if it is full.
pub fn beside_result(job: &Job) -> (&Path, &'static str) {
    (files::folder(&job.config.out), "choose another --out")
}

/// Zeros of any kind of list, in any such folder.
pub fn zeros_in<List>(
    (folder, remedy): (&Path, &str),
    len: usize,
    is_on_disk: bool,
    zeros: fn(usize, Option<&Path>) -> io::Result<List>,
) -> Result<List> {
    if is_on_disk {
        files::check_disk_space(
            folder,
            4 * len as u64,
            "a list that memory has no room for",
            remedy,
        )?;
    }
    zeros(len, is_on_disk.then_some(folder)).map_err(|error| Error::writing(folder, error))
}

/// A full fine-tune's lists that may go to the disk, and the memory that it holds besides.
pub fn memory(job: &Job) -> (Lists, usize) {
    let lists = lists(job);
    match can_spill(job) {
        true => (lists, temporary_bytes(job)),
        false => {
            (Lists::default(), temporary_bytes(job) + lists.in_memory(Spill::Nothing) as usize)
        }
    }
}

/// Prodigy goes through all its lists at once.
pub fn can_spill(job: &Job) -> bool {
    job.config.full && job.config.optimizer.kind != OptimizerKind::Prodigy
}

/// The bytes of any job's lists.
pub fn lists(job: &Job) -> Lists {
    let shapes = tensor_shapes(&job.adapters);
    let [values, others @ ..] =
        Optimizer::lengths(&job.config.optimizer, &shapes).map(|len| 4 * len as u64);
    Lists {
        moments: others.iter().sum(),
        values,
        gradient: 4 * job.adapters.len() as u64,
        window: 20 * window(&shapes) as u64,
    }
}

/// Saving holds a weight in f32, then in its file's order, and then in the file's type.
pub fn temporary_bytes(job: &Job) -> usize {
    let in_f32 =
        job.config.optimizer.bf16_weights.then(|| 4 * window(&tensor_shapes(&job.adapters)));
    (12 * job.adapters.full.largest()).max(in_f32.unwrap_or(0))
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
