//! A job as the planner sees it: its tasks, and the host memory that it holds outside tensors.

use std::collections::BTreeSet;

use lorakiln_shaders::DType;

use super::{Job, examples, full};
use crate::data::{Dataset, Item};
use crate::event::Event;
use crate::planner::{Lists, Task, Workload};
use crate::session::Request;
use crate::train::optimizer;

/// A larger state is kept in a nameless file beside the LoRA. The system's folder for such files
/// may itself be in memory.
pub const MAX_IN_MEMORY: usize = 1 << 30;

/// About what a state takes to list a picture, beside its path and its caption.
const ITEM_JSON_BYTES: usize = 280;

pub fn request<'a>(job: &'a Job, report: &'a dyn Fn(Event)) -> Request<'a> {
    let mut drawn: BTreeSet<_> =
        job.previews().drawings().iter().map(|(drawing, _)| drawing.size).collect();
    drawn.extend(job.missing_class_pictures().iter().map(|(_, drawing)| drawing.size));
    let drawn = Vec::from_iter(drawn);
    let measured = Dataset::buckets(&*job.dataset.held_out);
    let reads_text = job.caches_text() || !drawn.is_empty() || !measured.is_empty();
    let tasks = [
        (Task::EncodeText, Vec::from_iter(reads_text.then_some([job.resolution(); 2]))),
        (Task::EncodeImage, Dataset::buckets(job.dataset.all())),
        (Task::Train, Dataset::buckets(&*job.dataset.items)),
        (Task::Denoise, [&drawn[..], &measured].concat()),
        (Task::Decode, drawn),
    ];
    let workload = Workload {
        tasks: tasks.into_iter().filter(|(_, sizes)| !sizes.is_empty()).collect(),
        batch: job.config.batch,
        preserves: job.config.loss.preserves(),
        bypasses_guidance: job.config.loss.bypass_guidance,
        held: held(job),
        lists: if job.config.full { full::memory(job).0 } else { Lists::default() },
        device_optimizer: (job.config.optimizer.runs_on_gpus() && !job.config.full)
            .then(|| optimizer::spec(&job.config.optimizer, &job.adapters)),
        ..Workload::new(&job.checkpoint, &job.adapters, &[], &[])
    };
    Request {
        fallback: job.config.fallback,
        ..Request::new(workload, &job.config.hardware, report)
    }
}

/// Whether a state of so many bytes is kept on the disk.
pub fn is_state_on_disk(bytes: usize) -> bool {
    bytes > MAX_IN_MEMORY
}

/// About what a state takes to list the job's pictures.
pub fn listing_bytes(job: &Job) -> usize {
    job.dataset.all().map(|item| ITEM_JSON_BYTES + text_bytes(item)).sum()
}

fn text_bytes(item: &Item) -> usize {
    item.path.as_os_str().len() + item.caption.len()
}

/// Host memory outside tensors.
fn held(job: &Job) -> u64 {
    let architecture = &job.checkpoint.architecture;
    let all = || job.dataset.all();
    let stored = job.config.saving.lora_precision().dtype();
    let states = match job.config.full {
        true => full::memory(job).1,
        false => state_memory(job.state_bytes(), job.adapters.len(), stored),
    };
    let picture = all().map(Item::loading_bytes).max().unwrap_or(0) as usize;
    // Both processes have the list, and the worker an order and what is still to encode. Each
    // state has it too.
    let each = |item: &Item| size_of::<Item>() + text_bytes(item);
    let list = 3 * (all().map(each).sum::<usize>() + listing_bytes(job));
    let samples: usize = job
        .previews()
        .drawings()
        .iter()
        .map(|(drawing, _)| 3 * drawing.size[0] * drawing.size[1])
        .sum();
    let measured = job.dataset.held_out.iter().take(examples::HELD_OUT_GROUP);
    let text = architecture.context_len();
    let measured: usize = measured.map(|item| 5 * (text + architecture.latents(item.bucket))).sum();
    // A second example has its own input, text, target and weights.
    let latents = all().map(|item| architecture.latents(item.bucket)).max().unwrap_or(0);
    let preserved = usize::from(job.config.loss.preserves()) * job.config.batch;
    (states
        + 4 * preserved * (text + 3 * latents)
        + picture
        + list
        + 32 * job.epoch_len
        + samples
        + job.class_pictures().memory_bytes(job.missing_class_pictures().len())
        + measured) as u64
}

/// The host memory that states of `bytes` take, for a LoRA of `count` numbers, in the worker and
/// the supervisor together, at their most.
pub fn state_memory(bytes: usize, count: usize, stored: DType) -> usize {
    // A step adds a gradient, and saving the LoRA takes its values and then twice its file. In
    // memory there is also the last snapshot, and at times the next.
    let step = 4 * count;
    let saving = (4 + stored.size()) * count;
    bytes
        + if is_state_on_disk(bytes) {
            step + saving
        } else {
            (2 * bytes).max(bytes + step + saving)
        }
}
