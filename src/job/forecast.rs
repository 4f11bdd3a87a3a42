//! A run's plan in plain words, with its pictures, its recipe and its time.

use std::collections::BTreeSet;

use super::{Job, duration};
use crate::autograd::Part;
use crate::config::{Pictures, word};
use crate::data::Dataset;
use crate::event::Forecast;
use crate::session::{Placement, Request};

pub fn of(job: &Job, request: &Request, placement: &Placement) -> Forecast {
    let config = &job.config;
    let Dataset { items, held_out } = &job.dataset;
    let plural =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let aside = |count: usize, what: &str| {
        if count == 0 { String::new() } else { format!("; {count} {what}") }
    };
    let prior = items.iter().filter(|item| job.folders[item.folder].regularization).count();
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
            "Data: {} in {}, at {} px{}{}.",
            plural(items.len(), "picture"),
            plural(Dataset::buckets(&**items).len(), "bucket"),
            Vec::from_iter(resolutions).join(" and "),
            aside(prior, "of them for regularization"),
            aside(held_out.len(), "more held out"),
        ),
        format!(
            "Run: {} of batch {}{}, with {} at a rate of {}, for {}.",
            plural(job.steps(), "step"),
            config.batch,
            accumulated.unwrap_or_default(),
            word(config.optimizer.kind),
            config.learning_rate,
            if config.full { describe_whole(job) } else { describe_lora(job) }
        ),
    ];
    let missing = job.missing_class_pictures().len();
    about.extend(
        (missing > 0)
            .then(|| format!("First the model draws {}.", plural(missing, "class picture"))),
    );

    let mut forecast = placement.forecast(request, job.steps(), about);
    if let Some([step, whole]) = duration::estimate(job, &request.workload, placement) {
        forecast.seconds = Some(whole);
        forecast.description.push(format!(
            "At the speeds that the self-check measured, a step takes about {step:.2} s and the run about {:.2} hours ({}).",
            whole / 3600.0,
            indicatif::HumanDuration(std::time::Duration::from_secs_f64(whole))
        ));
    }
    forecast
}

fn describe_whole(job: &Job) -> String {
    let all = job.adapters.len();
    let millions = |count: usize| count as f64 / 1e6;
    let text = job.adapters.text_start().zip(job.peak_rates().text()).map(|(start, rate)| {
        format!(
            ", {:.1} million of them in the text encoder at a rate of {rate}",
            millions(all - start)
        )
    });
    let precision = if job.config.optimizer.bf16_weights { " in bf16" } else { "" };
    format!("{:.1} million weights{precision}{}", millions(all), text.unwrap_or_default())
}

fn describe_lora(job: &Job) -> String {
    let modules = &job.adapters.modules;
    let ranks: BTreeSet<_> = modules.iter().map(|module| module.spec.rank).collect();
    let ranks: Vec<_> = ranks.iter().map(usize::to_string).collect();
    let kind = job.adapters.kind().name();
    let in_text = modules.iter().filter(|module| module.part() != Part::Denoiser).count();
    let text = job
        .peak_rates()
        .text()
        .map(|rate| format!(", {in_text} of them in the text encoder at a rate of {rate}"));
    let from = job
        .config
        .adapter
        .from
        .as_ref()
        .map(|path| format!(", going on from `{}`", path.display()));
    format!(
        "a {kind} of rank {} on {} layers{}{}",
        ranks.join(" or "),
        modules.len(),
        text.unwrap_or_default(),
        from.unwrap_or_default()
    )
}
