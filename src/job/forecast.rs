//! A run's plan in plain words, with its pictures, its recipe and its time.

use std::collections::BTreeSet;

use super::{Job, duration, full};
use crate::adapters::Module;
use crate::autograd::Part;
use crate::checkpoint::lora;
use crate::config::{DoraAxis, LrSchedule, OptimizerKind, Pictures, ScheduleOptions, word};
use crate::data::Dataset;
use crate::device;
use crate::event::Forecast;
use crate::session::{Placement, Request};
use crate::train::warmup;

/// About what a LoRA's metadata takes, apart from its captions' tags.
const METADATA_BYTES: usize = 1500;

/// The forecast of a run on one device.
pub fn of(job: &Job, request: &Request, placement: &Placement) -> Forecast {
    let mut forecast = placement.forecast(request, job.steps(), about(job));
    if let Some([step, whole]) = duration::estimate(job, &request.workload, placement) {
        forecast.seconds = Some(whole);
        forecast.replicas[0].seconds_per_picture = Some(step / job.config.batch as f64);
        let time = describe_time(step, whole);
        forecast.description.push(format!("Time: {time}, going by a short test of this device."));
    }
    let is_auto = placement.gpu.is_some() && job.config.hardware.choice().is_none();
    forecast.description.extend(is_auto.then(other_cards).flatten());
    forecast
}

/// Says that there are more cards than `auto` takes, if there are.
fn other_cards() -> Option<String> {
    let count = device::usable_cards(device::discover(None)).len();
    (count > 1).then(|| {
        format!("This computer has {count} usable cards, and `auto` keeps to one; --device all trains on them all.")
    })
}

/// The lines of a plan that are the same on any device.
pub fn about(job: &Job) -> Vec<String> {
    let config = &job.config;
    let Dataset { items, held_out } = &job.dataset;
    let aside = |count: usize, what: &str| {
        if count == 0 { String::new() } else { format!("; {count} {what}") }
    };
    let prior = items.iter().filter(|item| job.folders[item.folder].regularization).count();
    let paired = items.iter().filter(|item| !item.references.is_empty()).count();
    let resolution = |folder: &Pictures| match folder.resolution.unwrap_or([job.resolution(); 2]) {
        [width, height] if width == height => width.to_string(),
        [width, height] => format!("{width}x{height}"),
    };
    let resolutions: BTreeSet<_> = job.folders.iter().map(resolution).collect();
    let accumulated = config
        .accumulated
        .filter(|times| *times > 1)
        .map(|times| format!(" (the config's {} times {times} accumulated)", config.batch / times));

    let mut about = vec![
        format!(
            "Data: {} in {}, at {} px{}{}{}.",
            plural(items.len(), "picture"),
            plural(Dataset::buckets(&**items).len(), "bucket"),
            Vec::from_iter(resolutions).join(" and "),
            aside(paired, "of them with references"),
            aside(prior, "of them for regularization"),
            aside(held_out.len(), "more held out"),
        ),
        format!(
            "Run: {} of batch {}{}, which is {}.",
            plural(job.steps(), "step"),
            config.batch,
            accumulated.unwrap_or_default(),
            describe_epochs(job),
        ),
        format!("Learning rate: {}.", describe_rate(job)),
        format!(
            "Result: {}, in {} of about {}.",
            if config.full { describe_whole(job) } else { describe_lora(job) },
            if job.saves_folders() { "a folder" } else { "a file" },
            describe_size(result_bytes(job)),
        ),
    ];
    let missing = job.missing_class_pictures().len();
    about.extend(
        (missing > 0)
            .then(|| format!("First the model draws {}.", plural(missing, "class picture"))),
    );
    about
}

/// How long a run and each of its steps take, from their seconds.
pub fn describe_time(step: f64, whole: f64) -> String {
    let whole = match whole {
        ..90.0 => plural(whole.round().max(1.0) as usize, "second"),
        ..5400.0 => plural((whole / 60.0).round() as usize, "minute"),
        _ => format!("{:.1} hours", whole / 3600.0),
    };
    let step = if step < 0.01 { "under 0.01".into() } else { format!("{step:.2}") };
    format!("about {whole} in all, at {step} s a step")
}

/// To about three digits. [`crate::size::describe`] rounds up to whole MiB, which is too coarse here.
fn describe_size(bytes: usize) -> String {
    let kib = bytes as f64 / 1024.0;
    let (amount, unit) = match kib {
        ..1024.0 => (kib, "KiB"),
        ..1_048_576.0 => (kib / 1024.0, "MiB"),
        _ => (kib / 1_048_576.0, "GiB"),
    };
    let decimals = usize::from(amount < 100.0) + usize::from(amount < 10.0);
    format!("{amount:.decimals$} {unit}")
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn describe_epochs(job: &Job) -> String {
    let steps = job.steps().saturating_add_signed(job.shift.in_epochs);
    let epoch_steps = job.calendar().epoch_steps();
    let epochs = match steps.is_multiple_of(epoch_steps) {
        true => plural(steps / epoch_steps, "epoch"),
        false if steps < epoch_steps => "less than one epoch".into(),
        false => format!("about {:.1} epochs", steps as f64 / epoch_steps as f64),
    };
    let shown = job.dataset.epoch_len();
    let repeats =
        (shown > job.dataset.items.len()).then(|| format!(" ({shown} pictures, counting repeats)"));
    format!("{epochs} of {}{}", plural(epoch_steps, "step"), repeats.unwrap_or_default())
}

fn describe_rate(job: &Job) -> String {
    let config = &job.config;
    let optimizer = word(config.optimizer.kind);
    if config.optimizer.kind == OptimizerKind::Adafactor && config.optimizer.adafactor.relative_step
    {
        return format!("chosen by {optimizer} at each step, as `relative_step` is on");
    }

    let rate = config.learning_rate;
    let second = config.adapter.second_text_learning_rate;
    let peaks = match (job.peak_rates().text(), second) {
        (None, _) => rate.to_string(),
        (Some(text), None) if config.adapter.text_only => text.to_string(),
        (Some(text), None) => format!("{rate} ({text} for the text encoder)"),
        (Some(text), Some(second)) => format!("{rate} ({text} and {second} for the text encoders)"),
    };
    let course = describe_course(&config.schedule, job.peak_rates().shape());
    let schedule = match warmup(&config.schedule, job.steps()) {
        0 => format!("{course}, with no warm-up"),
        rise if rise >= job.steps() => {
            format!(
                "is still rising when the run ends, as its warm-up has {}",
                plural(rise, "step")
            )
        }
        rise => format!("warms up for {}, and then {course}", plural(rise, "step")),
    };
    let options = &config.optimizer;
    let mut parameters = job.adapters.modules.iter().flat_map(Module::parameters);
    let has_up_matrices = parameters.any(|(parameter, _)| parameter.is_boosted());
    let extras = [
        options
            .lora_plus
            .filter(|_| has_up_matrices)
            .map(|ratio| format!(". LoRA+ multiplies it by {ratio}")),
        options
            .text_lora_plus
            .filter(|_| has_up_matrices && job.peak_rates().text().is_some())
            .map(|ratio| format!(". LoRA+ multiplies the text encoder's by {ratio}")),
        config.schedule.stop_text.map(|last| format!(". The text encoder stops after step {last}")),
        options.max_weight_norm.map(|norm| format!(". Each module's norm is held to {norm}")),
    ];
    let extras = String::from_iter(extras.into_iter().flatten());
    format!("{peaks}, with {optimizer}. It {schedule}{extras}")
}

/// What the rate does after its warm-up.
fn describe_course(schedule: &ScheduleOptions, shape: LrSchedule) -> String {
    let ScheduleOptions { cycles, power, period, min_lr, final_lr_ratio, .. } = *schedule;
    let fall = format!(
        "falls along a cosine to {} over {}",
        min_lr.unwrap_or(0.0),
        period.map_or("the run".into(), |period| plural(period, "step"))
    );
    match shape {
        LrSchedule::Constant => "stays constant".into(),
        LrSchedule::Linear => "falls in a straight line".into(),
        LrSchedule::Cosine => "falls along a cosine".into(),
        LrSchedule::Restarts => {
            format!("falls along a cosine in {}", plural(cycles.unwrap_or(1), "cycle"))
        }
        LrSchedule::Polynomial => {
            format!("falls along a polynomial of power {}", power.unwrap_or(1.0))
        }
        LrSchedule::Exponential => "falls exponentially".into(),
        LrSchedule::Annealing | LrSchedule::WarmRestarts if period.is_none() => fall,
        LrSchedule::Annealing => format!("{fall} and rises again, by turns"),
        LrSchedule::WarmRestarts => format!("{fall} and then restarts"),
        LrSchedule::CosineFloor => {
            format!("falls along a cosine to {} of its peak", final_lr_ratio.unwrap_or(0.0))
        }
        LrSchedule::InverseSqrt => "falls as the inverse of the step's square root".into(),
        LrSchedule::StableDecay => "stays constant until it falls at the end".into(),
        LrSchedule::Ramp => format!(
            "goes in a straight line from {:.2} of its peak to {:.2}",
            schedule.first_lr_ratio.unwrap_or(1.0 / 3.0),
            final_lr_ratio.unwrap_or(1.0)
        ),
    }
}

/// What the run's result will take on the disk.
fn result_bytes(job: &Job) -> usize {
    let config = &job.config;
    if config.full {
        return full::save(job, &[]).bytes();
    }
    let dtype = config.saving.lora_precision().dtype();
    let tensors =
        lora::file_len(&job.adapters, &job.checkpoint.architecture, config.adapter.naming, dtype);
    if config.saving.minimal_metadata {
        return tensors;
    }
    // The metadata counts each folder's tags, in JSON that is quoted once more.
    let tags = job
        .dataset
        .items
        .iter()
        .flat_map(|item| item.caption.split(',').map(|tag| (item.path.parent(), tag.trim())));
    let tag_bytes: usize = BTreeSet::from_iter(tags).iter().map(|(_, tag)| tag.len() + 7).sum();
    tensors + METADATA_BYTES + tag_bytes
}

fn describe_whole(job: &Job) -> String {
    let all = job.adapters.len();
    let millions = |count: usize| count as f64 / 1e6;
    let text = job
        .adapters
        .text_start()
        .map(|start| format!(", {:.1} million of them in the text encoder", millions(all - start)));
    let precision = if job.config.optimizer.bf16_weights { " in bf16" } else { "" };
    format!(
        "the whole model, with {:.1} million weights trained{precision}{}",
        millions(all),
        text.unwrap_or_default()
    )
}

fn describe_lora(job: &Job) -> String {
    let modules = &job.adapters.modules;
    let ranked = modules.iter().filter(|module| module.has_rank());
    let mut shapes: Vec<_> = ranked.map(|module| (module.spec.rank, module.spec.alpha)).collect();
    shapes.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    shapes.dedup();
    let shape = |(rank, alpha): &(usize, f32)| format!("rank {rank} and alpha {alpha}");
    let shapes = match &shapes[..] {
        [] => "whole matrices".into(),
        [first, _, .., last] => format!("{} up to {}", shape(first), shape(last)),
        few => few.iter().map(shape).collect::<Vec<_>>().join(", or "),
    };
    let kind = job.adapters.name();
    let has_magnitudes = modules.iter().find_map(|module| module.spec.structure.dora);
    let magnitudes = has_magnitudes
        .filter(|axis| kind != "DoRA" || *axis == DoraAxis::Output)
        .map(|axis| format!(", with a magnitude for each {},", word(axis)));
    let norms = modules.iter().filter(|module| module.layers[0].is_norm()).count();
    if norms == modules.len() {
        return format!("changes to {}", plural(norms, "norm"));
    }
    let layers = plural(modules.len() - norms, "layer");
    let norms = (norms > 0).then(|| format!(", and changes to {}", plural(norms, "norm")));
    let in_text = modules.iter().filter(|module| module.part() != Part::Denoiser).count();
    let text = (in_text > 0).then(|| format!(", {in_text} of them in the text encoder"));
    let from = job
        .config
        .adapter
        .from
        .as_ref()
        .map(|path| format!(", going on from `{}`", path.display()));
    format!(
        "a {kind} of {shapes}{} on {layers}{}{}{}",
        magnitudes.unwrap_or_default(),
        text.unwrap_or_default(),
        norms.unwrap_or_default(),
        from.unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_told_in_the_unit_that_suits_it() {
        let told = [(0.001, 0.2), (0.5, 89.0), (1.0, 600.0), (3.0, 9000.0)]
            .map(|(step, whole)| describe_time(step, whole));
        let expected = [
            "about 1 second in all, at under 0.01 s a step",
            "about 89 seconds in all, at 0.50 s a step",
            "about 10 minutes in all, at 1.00 s a step",
            "about 2.5 hours in all, at 3.00 s a step",
        ];
        assert_eq!(told, expected);
    }
}
