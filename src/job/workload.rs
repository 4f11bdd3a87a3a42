//! A job as the planner sees it: its tasks, and the host memory that it holds outside tensors.

use std::collections::BTreeSet;

use lorakiln_shaders::DType;

use super::{Job, examples, full, scoring};
use crate::config::Fallback;
use crate::data::{Dataset, Item};
use crate::event::Event;
use crate::planner::{Lists, Plannable, Shape, Spill, Task, Workload};
use crate::sample::{Drawing, references};
use crate::session::Request;
use crate::train::optimizer;

/// A larger state is kept in a nameless file beside the LoRA. The system's folder for such files
/// may itself be in memory.
pub const MAX_IN_MEMORY: usize = 1 << 30;

/// About what a state takes to list a picture, beside its path and its caption.
const ITEM_JSON_BYTES: usize = 280;

pub fn request<'a>(job: &'a Job, report: &'a dyn Fn(Event)) -> Request<'a> {
    let previews = job.previews().drawings().into_iter().map(|(drawing, _)| drawing.shape());
    let class = job.missing_class_pictures().into_iter().map(|(_, drawing)| drawing.shape());
    let drawn = BTreeSet::from_iter(previews.chain(class));
    let redrawn = scoring::redrawn(job).into_iter().map(|item| item.bucket);
    let decoded =
        BTreeSet::from_iter(drawn.iter().map(|shape| shape.size).chain(redrawn).map(Shape::from));
    let Dataset { items, held_out } = &job.dataset;
    let shape = |item: &Item| Shape::new(item.bucket, item.reference_buckets());
    let references = job.dataset.all().flat_map(Item::reference_buckets);
    let references = references.chain(drawn.iter().flat_map(|shape| shape.references.clone()));
    let reads_text = job.caches_text() || !drawn.is_empty() || !held_out.is_empty();
    let tasks = [
        (Task::EncodeText, Vec::from_iter(reads_text.then(|| [job.resolution(); 2].into()))),
        (Task::EncodeImage, Shape::for_encoder(&Dataset::buckets(job.dataset.all()), references)),
        (Task::Train, Shape::for_denoiser(items.iter().map(shape))),
        (Task::Denoise, Shape::for_denoiser(drawn.into_iter().chain(held_out.iter().map(shape)))),
        (Task::Decode, Vec::from_iter(decoded)),
    ];
    let workload = Workload {
        tasks: tasks.into_iter().filter(|(_, shapes)| !shapes.is_empty()).collect(),
        batch: job.config.batch,
        preserves: job.config.loss.preserves(),
        bypasses_guidance: job.config.loss.bypass_guidance,
        held: held(job) + held_for_states(job),
        lists: if job.config.full { full::memory(job).0 } else { Lists::default() },
        device_optimizer: (job.config.optimizer.runs_on_gpus() && !job.config.full)
            .then(|| optimizer::spec(&job.config.optimizer, &job.adapters)),
        scorer: job.scorer.as_ref().map(|dinov2| &dinov2.encoder),
        ..Workload::new(&job.checkpoint, &job.adapters, &[], &[])
    };
    Request {
        fallback: job.config.fallback,
        ..Request::new(workload, &job.config.hardware, report)
    }
}

/// The same for one of so many devices that share each batch. It holds no state, and is planned for
/// an even share, though it can take any. Whether to use the CPU instead is not its to decide.
pub fn of_replica<'a>(job: &'a Job, replicas: usize, report: &'a dyn Fn(Event)) -> Request<'a> {
    let alone = request(job, report);
    let batch = job.config.batch.div_ceil(replicas);
    let whole = Workload {
        held: held(job),
        lists: Lists::default(),
        device_optimizer: None,
        is_replica: true,
        ..alone.workload
    };
    let even = Workload { batch, ..whole.clone() };
    let other_examples = whole.fixed_bytes(Spill::Nothing) - even.fixed_bytes(Spill::Nothing);
    let workload = Workload { held: even.held + other_examples, ..even };
    Request { workload, fallback: Fallback::Stop, ..alone }
}

/// Host memory for the run's states, apart from a full fine-tune's lists.
pub fn held_for_states(job: &Job) -> u64 {
    let stored = job.config.saving.lora_precision().dtype();
    match job.config.full {
        true => full::memory(job).1 as u64,
        false => state_memory(job.state_bytes(), job.adapters.len(), stored) as u64,
    }
}

/// Whether a state of so many bytes is kept on the disk.
pub fn is_state_on_disk(bytes: usize) -> bool {
    bytes > MAX_IN_MEMORY
}

/// About what a state takes to list the job's pictures.
pub fn listing_bytes(job: &Job) -> usize {
    let all = job.dataset.all().flat_map(Item::with_references);
    all.map(|item| ITEM_JSON_BYTES + text_bytes(item)).sum()
}

fn text_bytes(item: &Item) -> usize {
    item.path.as_os_str().len() + item.caption.len()
}

/// Host memory outside tensors and states.
fn held(job: &Job) -> u64 {
    let architecture = &job.checkpoint.architecture;
    let all = || job.dataset.all().flat_map(Item::with_references);
    let picture = all().map(Item::loading_bytes).max().unwrap_or(0) as usize;
    // Both processes have the list, and the worker an order and what is still to encode. Each
    // state has it too.
    let each = |item: &Item| size_of::<Item>() + text_bytes(item);
    let list = 3 * (all().map(each).sum::<usize>() + listing_bytes(job));
    let text = architecture.context_len();
    let drawings = job.previews().drawings();
    // Each has its pixels, and until then its prompt and its negative.
    let each = |(drawing, _): &(Drawing, _)| 3 * drawing.size[0] * drawing.size[1] + 8 * text;
    let samples: usize = drawings.iter().map(each).sum();
    // Both processes have read these.
    let shown = drawings.iter().flat_map(|(drawing, _)| &drawing.references);
    let shown = 2 * references::memory_bytes(shown, architecture) as usize;
    let with_references = |item: &Item| -> usize {
        item.with_references().map(|one| architecture.latents(one.bucket)).sum()
    };
    let groups = job.dataset.held_out.chunks(examples::HELD_OUT_GROUP);
    let of_group =
        |group: &[Item]| group.iter().map(|item| 5 * (text + with_references(item))).sum();
    let measured: usize = groups.map(of_group).max().unwrap_or(0);
    // A second example has its own input, text, target and weights.
    let latents: usize = job.dataset.all().map(with_references).max().unwrap_or(0);
    let preserved = usize::from(job.config.loss.preserves()) * job.config.batch;
    let features =
        job.scorer.as_ref().map_or(0, |dinov2| dinov2.features_bytes(2 * job.dataset.items.len()));
    (features as usize
        + 4 * preserved * (text + 3 * latents)
        + picture
        + list
        + 32 * job.epoch_len
        + samples
        + shown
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
