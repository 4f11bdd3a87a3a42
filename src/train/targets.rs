//! Which layers a new LoRA adapts, and which weights a full fine-tune trains.

use crate::adapters::{self, AdapterSpec, Adapters};
use crate::autograd::{Form, Part, Weight};
use crate::checkpoint::{Checkpoint, lora};
use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::families::depth;

pub fn whole(config: &TrainConfig, checkpoint: &Checkpoint) -> Result<Adapters> {
    let is_wanted = |part| {
        if part == Part::Denoiser {
            !config.adapter.text_only
        } else {
            config.adapter.trains_text()
        }
    };
    let adapters = checkpoint.models.full(is_wanted, config.optimizer.bf16_weights);
    checkpoint.check_trainable(&adapters.full).map(|()| adapters)
}

pub fn choose(config: &TrainConfig, checkpoint: &Checkpoint) -> Result<Adapters> {
    let options = &config.adapter;
    let architecture = &checkpoint.architecture;
    if options.conv_rank.is_some() && architecture.family().convolution_marks.is_empty() {
        return Err(Error::input(
            format!(
                "--conv-rank is not for {}, which has no convolutions",
                architecture.preset.name
            ),
            "leave it out",
        ));
    }
    let is_candidate = |weight: &Weight| {
        let is_in_resnets = weight.part == Part::Denoiser
            && architecture
                .family()
                .convolution_marks
                .iter()
                .any(|mark| weight.name.contains(mark));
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

    let kind = adapters::asked_for(options);
    let adapters = checkpoint.models.adapters(|weight| {
        let has = |patterns: &[String]| patterns.iter().any(|pattern| is_named(weight, pattern));
        let is_wanted = match weight.part {
            Part::Text(_) => {
                options.trains_text()
                    && checkpoint.models.is_trainable(weight.part)
                    && weight.name.contains(".layers.")
            }
            // Its inputs were doubled, and until trained it cannot tell picture from depth.
            _ if architecture.is_depth() && weight.name == depth::FIRST_LAYER => true,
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
        // Layers that the original files fuse share a module, if the kind allows.
        let name = || lora::paths(architecture, weight)[usize::from(kind.fuses())].0.clone();
        is_wanted.then(|| AdapterSpec { name: name(), kind, rank, alpha })
    });
    if adapters.modules.is_empty() {
        return Err(Error::input("--layers and --skip-layers leave no layer to adapt", example()));
    }
    Ok(adapters)
}
