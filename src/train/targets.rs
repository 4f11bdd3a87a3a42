//! Which layers a new LoRA adapts, and which weights a full fine-tune trains.

use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::layers::{Adapters, Choice, Form, Part, Weight};
use crate::models::Family;
use crate::weights::{Checkpoint, lora};

pub fn whole(config: &TrainConfig, checkpoint: &Checkpoint) -> Result<Adapters> {
    let is_wanted = |part| {
        if part == Part::Denoiser {
            !config.adapter.text_only
        } else {
            config.adapter.trains_text()
        }
    };
    let adapters = checkpoint.models.tuned(is_wanted, config.optimizer.bf16_weights);
    checkpoint.check_tunable(&adapters.tuned).map(|()| adapters)
}

pub fn choose(config: &TrainConfig, checkpoint: &Checkpoint) -> Result<Adapters> {
    let (options, architecture) = (&config.adapter, &checkpoint.architecture);
    if options.conv_rank.is_some() && architecture.family == Family::Flux {
        return Err(Error::input(
            "--conv-rank is not for FLUX.1, which has no convolutions",
            "leave it out",
        ));
    }
    let is_candidate = |weight: &Weight| {
        let is_in_resnets = weight.part == Part::Denoiser
            && [".resnets.", "samplers."].iter().any(|mark| weight.name.contains(mark));
        !matches!(weight.form, Form::Vector(_))
            && (architecture.is_in_blocks(weight) || is_in_resnets && options.conv_rank.is_some())
    };
    // Under either naming, and with underscores or dots.
    let is_named = |weight: &Weight, pattern: &String| {
        let paths = lora::paths(architecture, weight)
            .map(|(path, _)| format!("_{path}_").replace('.', "_"));
        paths.iter().any(|path| path.contains(&pattern.replace('.', "_")))
    };
    let candidates: Vec<_> =
        checkpoint.models.denoiser.weights().filter(|weight| is_candidate(weight)).collect();
    let example = || {
        format!(
            "give part of a name such as `{}`",
            candidates.last().map_or("attn1.to_q", |weight| weight.layer())
        )
    };
    let mut patterns = options.layers.iter().chain(&options.skip_layers);
    if let Some(pattern) =
        patterns.find(|pattern| !candidates.iter().any(|weight| is_named(weight, pattern)))
    {
        return Err(Error::input(
            format!("no layer that would be adapted has `{pattern}` in its name"),
            example(),
        ));
    }

    let adapters = checkpoint.models.adapters(|weight| {
        let has = |patterns: &[String]| patterns.iter().any(|pattern| is_named(weight, pattern));
        let is_wanted = match weight.part {
            Part::Clip(_) => options.trains_text() && weight.name.contains(".layers."),
            // As it was widened, it cannot tell the picture from the noisy depth.
            _ if architecture.is_depth() && &*weight.name == "conv_in.weight" => true,
            _ => {
                is_candidate(weight)
                    && !options.text_only
                    && (options.layers.is_empty() || has(&options.layers))
                    && !has(&options.skip_layers)
            }
        };
        let (rank, alpha) = match (weight.form, options.conv_rank) {
            (Form::Kernel { .. }, Some(rank)) => (rank, options.conv_alpha.unwrap_or(rank as f32)),
            _ => (config.rank, config.alpha()),
        };
        // Layers that the original files fuse share a module, unless each needs its own norms.
        let name = || lora::paths(architecture, weight)[usize::from(!options.dora)].0.clone();
        is_wanted.then(|| Choice { name: name(), rank, alpha, dora: options.dora })
    });
    if adapters.modules.is_empty() {
        return Err(Error::input("--layers and --skip-layers leave no layer to adapt", example()));
    }
    Ok(adapters)
}
