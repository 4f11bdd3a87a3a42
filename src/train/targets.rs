//! Which layers a new LoRA adapts, and which weights a full fine-tune trains.

use std::collections::{HashMap, HashSet};

use crate::adapters::{self, AdapterSpec, Adapters, FullWeights, LayerSize};
use crate::autograd::{Form, Part, Structure, Weight};
use crate::checkpoint::{Checkpoint, lora};
use crate::config::{AdapterOptions, DoraAxis, LayerGroup, LayerPreset, TrainConfig};
use crate::containers::View;
use crate::error::{Error, Result};
use crate::families::{self, Architecture, depth};
use crate::pipeline::GUIDANCE_OUTPUT;

/// The layers outside the blocks that LyCORIS's presets name. kohya's trainer has these names only
/// where it follows diffusers'.
const END_KERNELS: [&str; 2] = ["conv_in", "conv_out"];
const TIME_EMBEDDING: [&str; 2] = ["time_embedding.linear_1", "time_embedding.linear_2"];

pub fn whole(config: &TrainConfig, checkpoint: &Checkpoint) -> Result<Adapters> {
    check_text(config, checkpoint)?;
    let is_wanted = |part| {
        if part == Part::Denoiser {
            !config.adapter.text_only
        } else {
            config.adapter.trains_text()
        }
    };
    let mut adapters = checkpoint.models.full(is_wanted, config.optimizer.bf16_weights);
    if !(config.adapter.layers.is_empty() && config.adapter.skip_layers.is_empty()) {
        let frozen = frozen_weights(config, checkpoint)?;
        let weights = adapters.full.weights.into_iter().map(|(weight, _)| weight);
        let trained = weights.filter(|weight| !frozen.contains(weight));
        adapters = FullWeights::new(trained, config.optimizer.bf16_weights).into();
    }
    let mut weights = adapters.full.weights.iter();
    if config.loss.bypass_guidance && weights.any(|(own, _)| own.name.contains(GUIDANCE_OUTPUT)) {
        return Err(Error::input(
            "`loss.bypass_guidance` is not for a full fine-tune that trains the guidance's embedding",
            "add --layers transformer_blocks., which trains only the blocks",
        ));
    }
    checkpoint.check_trainable(&adapters.full).map(|()| adapters)
}

fn check_text(config: &TrainConfig, Checkpoint { architecture, .. }: &Checkpoint) -> Result {
    let encoders = architecture.networks.text_encoders();
    if !config.adapter.trains_text() || encoders.iter().any(|encoder| encoder.is_trainable()) {
        return Ok(());
    }
    Err(Error::input(
        format!("{} has no text encoder that can be trained", architecture.preset.name),
        "leave out --text-lora and --text-lr, or with kohya's config add --network_train_unet_only",
    ))
}

/// The denoiser's weights that `--layers` and `--skip-layers` keep out of a full fine-tune. The
/// executor trains all of a stage's weights or none.
fn frozen_weights<'a>(
    config: &TrainConfig,
    Checkpoint { models, architecture, .. }: &'a Checkpoint,
) -> Result<HashSet<&'a Weight>> {
    let options = &config.adapter;
    let all = Vec::from_iter(models.denoiser.weights().map(|own| Names::of(own, architecture)));
    let remedy = check_patterns(options.layers.iter().chain(&options.skip_layers), &all)?;
    let mut frozen = HashSet::new();
    for stage in &models.denoiser.stages {
        let is_chosen = |weight: &&Weight| Names::of(weight, architecture).are_chosen(options);
        let (trained, others): (Vec<_>, Vec<_>) = stage.weights.iter().partition(is_chosen);
        if let (Some(trained), Some(other)) = (trained.first(), others.first()) {
            return Err(Error::input(
                format!(
                    "a full fine-tune trains whole blocks, so it cannot train `{}` without `{}`",
                    trained.name, other.name
                ),
                "give --layers and --skip-layers the names of blocks",
            ));
        }
        frozen.extend(others);
    }
    if frozen.len() == all.len() {
        return Err(Error::input("--layers and --skip-layers leave no layer to train", remedy));
    }
    Ok(frozen)
}

pub fn choose(config: &TrainConfig, checkpoint: &Checkpoint) -> Result<Adapters> {
    let options = &config.adapter;
    let architecture = &checkpoint.architecture;
    let choice = Choice { config, checkpoint };
    if options.conv_rank.is_some() && architecture.family().convolution_marks.is_empty() {
        return Err(Error::input(
            format!(
                "--conv-rank is not for {}, which has no convolutions",
                architecture.preset.name
            ),
            "leave it out",
        ));
    }
    check_text(config, checkpoint)?;
    let weights = checkpoint.models.denoiser.weights();
    let candidates = weights.filter(|weight| choice.is_candidate_or_added(weight));
    let candidates = Vec::from_iter(candidates.map(|weight| Names::of(weight, architecture)));
    let patterns = options.layers.iter().chain(&options.skip_layers);
    let remedy = check_patterns(patterns, &candidates)?;

    let kind = adapters::asked_for(options);
    let dora = options.dora.then_some(options.dora_axis);
    // Layers that the original files fuse share a module, unless each needs its own norms, its own
    // settings, or a module that cannot be cut, or the model's LoRAs usually have them apart.
    let may_differ = kind.splits() && options.groups.is_empty();
    let preset = architecture.preset;
    let has_separate_keys = preset.family.has_peft_loras && !preset.kohya_has_original_keys;
    let fuses = !options.separate_qkv
        && !has_separate_keys
        && dora != Some(DoraAxis::Input)
        && (may_differ || choice.treats_fused_layers_alike());
    let biased = lora::names::biased_layers(checkpoint);
    let adapters = checkpoint.models.adapters(|weight| {
        let Share { rank, alpha, .. } = choice.share(weight)?;
        let (name, view) = lora::paths(architecture, weight)[usize::from(fuses)].clone();
        if weight.is_norm() {
            let has_bias = biased.contains(&(weight.part, weight.layer()));
            let structure = Structure { has_bias, ..Structure::default() };
            return Some(AdapterSpec {
                name,
                kind: adapters::NORMS,
                structure,
                rank: 1,
                alpha: 1.0,
            });
        }
        let outputs = match view {
            View::Rows { total, .. } => total,
            _ => weight.form.outputs(),
        };
        let tucker = options.tucker && weight.form.taps() > 1;
        let structure = Structure { dora, tucker, ..Structure::default() };
        let size = LayerSize { inputs: weight.form.inputs(), outputs, rank, structure };
        Some(AdapterSpec { name, kind, structure: kind.structure(size, options), rank, alpha })
    });
    if adapters.modules.is_empty() {
        let cause = match options.preset.is_none() && options.groups.is_empty() {
            true => "--layers and --skip-layers leave no layer to adapt",
            false => "--preset, --layers, --skip-layers and the groups leave no layer to adapt",
        };
        return Err(Error::input(cause, remedy));
    }
    for_training(adapters, config, checkpoint)
}

/// A new LoRA or one from a file, with the run's dropout and the rates of its groups.
pub fn for_training(
    mut adapters: Adapters,
    config: &TrainConfig,
    checkpoint: &Checkpoint,
) -> Result<Adapters> {
    if config.adapter.dropouts() != [0.0; 3] {
        adapters.allow_dropout();
    }
    let architecture = &checkpoint.architecture;
    let groups = &config.adapter.groups;
    if groups.is_empty() {
        return Ok(adapters);
    }
    let ids = Vec::from_iter(families::presets().flat_map(|preset| preset.ids).copied());
    let mut models = groups.iter().flat_map(|group| &group.models);
    if let Some(id) = models.find(|id| !ids.contains(&id.as_str())) {
        let cause = format!("one of `adapter.groups` is for `{id}`, which is no known model");
        return Err(Error::input(cause, format!("give any of {}", ids.join(", "))));
    }
    let needed = groups.iter().filter(|group| !group.optional && is_for(group, architecture));
    let names = |layers: &mut dyn Iterator<Item = &Weight>| {
        Vec::from_iter(layers.map(|weight| Names::of(weight, architecture)))
    };
    let all =
        names(&mut checkpoint.models.denoiser.weights().filter(|weight| weight.is_adaptable()));
    let adapted = names(&mut adapters.modules.iter().flat_map(|module| &module.layers));
    for group in needed {
        // A later group may have left out some of its layers.
        let has_effect =
            group.leaves_out() || adapted.iter().any(|names| names.match_any(&group.layers));
        check_patterns(group.layers.iter(), if has_effect { &all } else { &adapted })?;
    }
    for module in &mut adapters.modules {
        let groups = groups_of(&module.layers[0], groups, architecture);
        module.rate = groups.iter().find_map(|group| group.rate).unwrap_or(1.0);
    }
    Ok(adapters)
}

/// What a layer gets of a new LoRA.
#[derive(Clone, Copy, PartialEq)]
struct Share {
    rank: usize,
    alpha: f32,
    rate: f32,
}

#[derive(Clone, Copy)]
struct Choice<'a> {
    config: &'a TrainConfig,
    checkpoint: &'a Checkpoint,
}

impl Choice<'_> {
    /// Whether one of the denoiser's layers is adapted, unless a pattern or a group leaves it out.
    fn is_candidate(self, weight: &Weight) -> bool {
        let options = &self.config.adapter;
        let architecture = &self.checkpoint.architecture;
        if !weight.is_adaptable() || weight.is_norm() && !options.norms {
            return false;
        }
        let is_in_blocks = architecture.is_in_blocks(weight);
        let marks = architecture.family().convolution_marks;
        let is_in_resnets = marks.iter().any(|mark| weight.name.contains(mark));
        let is_among = |names: [&str; 2]| {
            names.contains(&weight.layer()) && !architecture.preset.kohya_has_original_keys
        };
        let is_default = architecture.is_adapted_by_default(weight);
        let is_in_body = is_default || is_in_blocks || is_in_resnets || is_among(TIME_EMBEDDING);
        match options.preset {
            None => is_default || is_in_resnets && options.conv_rank.is_some(),
            Some(LayerPreset::Full | LayerPreset::UnetOnly) => is_in_body || is_among(END_KERNELS),
            Some(LayerPreset::FullLin) => is_in_body && weight.form.taps() == 1,
            Some(LayerPreset::AttnMlp | LayerPreset::UnetTransformerOnly) => is_in_blocks,
            Some(LayerPreset::AttnOnly) => is_in_blocks && self.is_in_attention(weight),
            Some(LayerPreset::UnetConvblockOnly) => is_in_resnets || is_among(END_KERNELS),
        }
    }

    /// By its original name, as a layer that is fused with a feed-forward one does not count.
    fn is_in_attention(self, weight: &Weight) -> bool {
        let [_, (path, _)] = lora::paths(&self.checkpoint.architecture, weight);
        (path.contains("attn") || path.contains(".attention.")) && !path.contains("modulation")
    }

    /// Whether `--layers` can choose it.
    fn is_candidate_or_added(self, weight: &Weight) -> bool {
        let groups = groups_of(weight, &self.config.adapter.groups, &self.checkpoint.architecture);
        let is_added = groups.iter().any(|group| group.adds);
        self.is_candidate(weight) || is_added && weight.is_adaptable() && !weight.is_norm()
    }

    fn is_wanted(self, weight: &Weight) -> bool {
        let options = &self.config.adapter;
        let architecture = &self.checkpoint.architecture;
        match weight.part {
            Part::Text(_) => {
                options.trains_text()
                    && self.checkpoint.models.is_trainable(weight.part)
                    && weight.name.contains(".layers.")
                    && !weight.is_norm()
                    && (options.preset != Some(LayerPreset::AttnOnly)
                        || self.is_in_attention(weight))
            }
            // Its inputs were doubled, and until trained it cannot tell picture from depth.
            _ if architecture.is_depth() && weight.name == depth::FIRST_LAYER => true,
            _ => {
                self.is_candidate_or_added(weight)
                    && !options.text_only
                    && Names::of(weight, architecture).are_chosen(options)
            }
        }
    }

    fn share(self, weight: &Weight) -> Option<Share> {
        if !self.is_wanted(weight) {
            return None;
        }
        let config = self.config;
        let options = &config.adapter;
        let groups = groups_of(weight, &options.groups, &self.checkpoint.architecture);
        let is_kernel = matches!(weight.form, Form::Kernel { .. });
        let (rank, alpha) = match options.conv_rank.filter(|_| is_kernel) {
            Some(rank) => (rank, options.conv_alpha),
            None => (config.rank, options.conv_alpha.filter(|_| is_kernel).or(config.alpha)),
        };
        let ranks = groups.iter().map(|group| if is_kernel { group.conv_rank } else { group.rank });
        let alphas =
            groups.iter().map(|group| if is_kernel { group.conv_alpha } else { group.alpha });
        let rank = ranks.flatten().next().unwrap_or(rank);
        let alpha = alphas.flatten().next().or(alpha).unwrap_or(rank as f32);
        let rate = groups.iter().find_map(|group| group.rate).unwrap_or(1.0);
        (rank > 0 && rate > 0.0).then_some(Share { rank, alpha, rate })
    }

    fn treats_fused_layers_alike(self) -> bool {
        let mut shares = HashMap::new();
        self.checkpoint.models.denoiser.weights().filter(|weight| weight.is_adaptable()).all(
            |weight| {
                let [_, (name, _)] = lora::paths(&self.checkpoint.architecture, weight);
                let share = self.share(weight);
                *shares.entry(name).or_insert(share) == share
            },
        )
    }
}

/// The groups that hold a layer, the last first.
fn groups_of<'a>(
    weight: &Weight,
    groups: &'a [LayerGroup],
    architecture: &Architecture,
) -> Vec<&'a LayerGroup> {
    if groups.is_empty() || weight.part != Part::Denoiser {
        return Vec::new();
    }
    let names = Names::of(weight, architecture);
    let groups = groups.iter().rev().filter(|group| is_for(group, architecture));
    groups.filter(|group| names.match_any(&group.layers)).collect()
}

fn is_for(group: &LayerGroup, architecture: &Architecture) -> bool {
    let is_named = |id: &String| architecture.preset.ids.contains(&id.as_str());
    group.models.is_empty() || group.models.iter().any(is_named)
}

/// Refuses a pattern that none of `names` matches. Returns the remedy for a poor choice of layers.
fn check_patterns<'a>(
    mut patterns: impl Iterator<Item = &'a String>,
    names: &[Names],
) -> Result<String> {
    let example = names.last().map_or("attn1.to_q", |names| &names.layer);
    let remedy = format!("give part of a name such as `{example}`");
    match patterns.find(|pattern| !names.iter().any(|names| names.match_one(pattern))) {
        Some(pattern) => Err(Error::input(
            format!("no layer that would be adapted has `{pattern}` in its name"),
            remedy,
        )),
        None => Ok(remedy),
    }
}

struct Names {
    layer: String,
    /// Under either naming, as patterns see it: with underscores for dots and at its ends.
    paths: [String; 2],
}

impl Names {
    fn of(weight: &Weight, architecture: &Architecture) -> Self {
        let paths = lora::paths(architecture, weight);
        let paths = paths.map(|(path, _)| format!("_{path}_").replace('.', "_"));
        Self { layer: weight.layer().into(), paths }
    }

    /// Whether `--layers` and `--skip-layers` leave it in.
    fn are_chosen(&self, options: &AdapterOptions) -> bool {
        (options.layers.is_empty() || self.match_any(&options.layers))
            && !self.match_any(&options.skip_layers)
    }

    fn match_one(&self, pattern: &str) -> bool {
        let pattern = pattern.replace('.', "_");
        self.paths.iter().any(|name| match pattern.strip_prefix('^') {
            Some(start) => name[1..].starts_with(start),
            None => name.contains(&pattern),
        })
    }

    fn match_any(&self, patterns: &[String]) -> bool {
        patterns.iter().any(|pattern| self.match_one(pattern))
    }
}
