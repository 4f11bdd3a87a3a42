//! Works on LoRAs' files, on the CPU and a layer at a time. No input is ever changed.

mod convert;
mod extract;
mod merge;
mod merge_into;
mod metadata;
mod output;
mod resize;
mod sums;

use std::path::PathBuf;

use rayon::prelude::*;
use serde::Serialize;

pub use self::convert::convert;
pub use self::extract::{Extraction, extract};
pub use self::merge::merge;
pub use self::merge_into::merge_into_model;
pub use self::metadata::{Edits, edit_metadata, read_metadata};
pub use self::output::Output;
pub use self::resize::resize;
use crate::adapters::{Kept, Module, Truncation};
use crate::cancel;
use crate::checkpoint::lora::LoraFile;
use crate::config::check_range;
use crate::error::{Error, Result};
use crate::event::Event;

const MAX_RANK: usize = 4096;
const MAX_FACTOR: f32 = 1e6;
/// The memory for the modules that are worked on at once, unless one alone needs more.
const BATCH_BYTES: usize = 512 << 20;

/// What a command has to say. Each `kept` is a share of a change's Frobenius norm.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Row {
    Layer {
        name: String,
        rank: usize,
        kept: f64,
    },
    /// Of all the layers together, and of the one that has the least left.
    Kept {
        layers: usize,
        kept: f64,
        least: f64,
        least_in: String,
    },
    Done {
        path: PathBuf,
        bytes: usize,
    },
}

/// Where a command's rows and events go.
#[derive(Clone, Copy)]
pub struct Listener<'a> {
    pub show: &'a dyn Fn(Row),
    pub report: &'a dyn Fn(Event),
}

/// A new module, with its numbers and with what was cut from its change.
struct Made {
    module: Module,
    values: Vec<f32>,
    kept: Option<Kept>,
}

impl Listener<'_> {
    fn notice(&self, message: impl ToString) {
        (self.report)(Event::notice(message));
    }

    /// Does the `work` of each item, several at once, and lets `take` have the results in order.
    fn in_batches<T: Sync, R: Send>(
        &self,
        task: &str,
        items: &[T],
        bytes: impl Fn(&T) -> usize,
        work: impl Fn(&T) -> Result<R> + Sync,
        mut take: impl FnMut(&T, R) -> Result,
    ) -> Result {
        let mut rest = items;
        while !rest.is_empty() {
            cancel::check()?;
            let mut all_bytes = 0;
            let fits = |item: &&T| {
                all_bytes += bytes(item);
                all_bytes <= BATCH_BYTES
            };
            let count =
                rest.iter().take(16 * rayon::current_num_threads()).take_while(fits).count();
            let batch = rest.split_off(..count.max(1)).expect("it has that many");
            let results: Vec<_> = batch.par_iter().with_max_len(1).map(&work).collect();
            batch.iter().zip(results).try_for_each(|(item, result)| take(item, result?))?;
            (self.report)(Event::progress(task, items.len() - rest.len(), items.len()));
        }
        Ok(())
    }
}

/// A module's numbers, if products of them stay finite.
fn factors(lora: &LoraFile, module: usize) -> Result<Vec<f32>> {
    let values = lora.values(module)?;
    let alpha = lora.adapters.modules[module].spec.alpha;
    if values.iter().chain([&alpha]).all(|value| value.abs() <= MAX_FACTOR) {
        return Ok(values);
    }
    let cause = format!("holds numbers above {MAX_FACTOR} in `{}`", lora.name(module));
    Err(Error::file(lora.path(), cause, "its training diverged; use an earlier save"))
}

fn check_limits(Truncation { rank, .. }: Truncation) -> Result {
    check_range("--rank", rank.unwrap_or(1), 1..=MAX_RANK)
}
