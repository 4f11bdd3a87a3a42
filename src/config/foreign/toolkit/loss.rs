//! ai-toolkit's loss, and how it draws timesteps.

use crate::config::foreign::family::{FLUX_SHIFT, Family, KREA_SHIFT, counting};
use crate::config::foreign::settings::Settings;
use crate::config::{
    FlowOptions, HuberSchedule, LossKind, TimestepBias, Timesteps, TrainConfig, Weighting,
};

/// The last place in ai-toolkit's list of timesteps, which falls from pure noise.
const LAST_PLACE: usize = 999;

/// A way to draw timesteps, its shift and its number of levels.
type Draw = (Timesteps, Option<f32>, Option<usize>);

/// Each `timestep_type`. One without a shift takes that of the model's scheduler.
const TYPES: [(&str, Draw); 11] = [
    ("sigmoid", (Timesteps::Sigmoid, Some(1.0), None)),
    ("linear", (Timesteps::Uniform, Some(1.0), None)),
    ("weighted", (Timesteps::Uniform, Some(1.0), None)),
    ("shift", (Timesteps::Uniform, None, None)),
    ("flux_shift", (Timesteps::Uniform, None, None)),
    ("lumina2_shift", (Timesteps::Uniform, None, None)),
    ("lognorm_blend", (Timesteps::LognormalBlend, Some(1.0), None)),
    ("one_step", (Timesteps::Discrete, Some(1.0), Some(1))),
    ("two_step", (Timesteps::Discrete, Some(1.0), Some(2))),
    ("four_step", (Timesteps::Discrete, Some(1.0), Some(4))),
    ("eight_step", (Timesteps::Discrete, Some(1.0), Some(8))),
];

pub fn read(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let loss = &mut config.loss;
    let kinds =
        [("mse", LossKind::L2), ("mae", LossKind::L1), ("pseudo_huber", LossKind::SmoothL1)];
    loss.kind = settings.choice("train.loss_type", &kinds).unwrap_or(LossKind::L2);
    if loss.kind == LossKind::SmoothL1 {
        (loss.huber_c, loss.huber_schedule) = (0.01, HuberSchedule::Constant);
        settings.remark("`pseudo_huber` becomes the smooth L1 loss, which is twice as large");
    }
    loss.prior_loss_weight = settings.number("train.reg_weight").unwrap_or(1.0);
    loss.noise_offset = settings.number("train.noise_offset").unwrap_or(0.0);

    let biases = [
        ("balanced", None),
        ("content", Some(TimestepBias::HighNoise)),
        ("style", Some(TimestepBias::LowNoise)),
    ];
    loss.timestep_bias = settings.choice("train.content_or_style", &biases).flatten();
    preservation(settings, config);
    if family.is_flow() { flow(settings, config, family) } else { diffusion(settings, config) }
}

fn preservation(settings: &mut Settings, config: &mut TrainConfig) {
    let loss = &mut config.loss;
    if settings.is_on("train.diff_output_preservation") {
        let class = settings.text("train.diff_output_preservation_class").unwrap_or_default();
        let weight = settings.number("train.diff_output_preservation_multiplier");
        loss.preservation = weight.unwrap_or(1.0);
        loss.preservation_class = loss.preserves().then_some(class);
        settings.refuse("train.blank_prompt_preservation");
    } else if settings.is_on("train.blank_prompt_preservation") {
        let weight = settings.number("train.blank_prompt_preservation_multiplier");
        loss.preservation = weight.unwrap_or(1.0);
    }
}

fn diffusion(settings: &mut Settings, config: &mut TrainConfig) {
    config.loss.min_snr = settings.nonzero_number("train.min_snr_gamma");
    if settings.peek("train.timestep_type").ends_with("_step") {
        settings.refuse("train.timestep_type");
    }
    settings.skip("train.linear_timesteps* train.cfg_scale train.bypass_guidance_embedding");

    let [min, max] = places(settings);
    config.loss.timesteps = [min.unwrap_or(0), max.filter(|max| *max > 0).unwrap_or(1000)];
    let range = range(settings, [min, max]);
    config.correct(|config| config.loss.timesteps = range);
}

fn flow(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    settings.skip("min_snr_gamma");
    if family.embeds_guidance() {
        config.loss.guidance = settings.number("train.cfg_scale").unwrap_or(1.0);
        config.loss.bypass_guidance = settings.is_on("train.bypass_guidance_embedding");
    }
    settings.skip("train.cfg_scale train.bypass_guidance_embedding");

    let weightings = [
        (settings.peek("train.timestep_type") == "weighted", Weighting::Empirical),
        (settings.is_on("train.linear_timesteps2"), Weighting::HalfBell),
        (settings.is_on("train.linear_timesteps"), Weighting::Bell),
    ];
    let weighting = weightings.into_iter().find_map(|(is_on, kind)| is_on.then_some(kind));
    let (timesteps, shift, levels) =
        match settings.choice("train.timestep_type", &TYPES).unwrap_or(TYPES[0].1) {
            // Each weighting comes with an even draw.
            (_, _, None) if weighting.is_some() => TYPES[1].1,
            named => named,
        };
    config.loss.weighting = weighting;
    config.flow = FlowOptions { timesteps, shift, levels, ..FlowOptions::default() };
    if shift.is_none() {
        config.correct(|config| schedulers_shift(settings, &mut config.flow, family));
    }

    if levels.is_some() {
        config.loss.timestep_bias = None;
        return settings.skip("train.*_denoising_steps");
    }
    let places = places(settings);
    match range(settings, places) {
        [0, 1000] => {}
        range if timesteps == Timesteps::Uniform => config.loss.timesteps = range,
        range => config.flow.quantiles = Some(range.map(|end| end as f32 / 1000.0)),
    }
}

/// The shift of the scheduler that ai-toolkit gives the family. Unless it is told that a model packs
/// its latents, it counts each of a patch's four cells as a token.
fn schedulers_shift(settings: &Settings, flow: &mut FlowOptions, family: Family) {
    match family {
        Family::StableDiffusion | Family::Flux => {}
        Family::ZImage | Family::Anima => flow.shift = Some(3.0),
        Family::Klein4b | Family::Klein9b => flow.shift_line = Some(FLUX_SHIFT),
        Family::Kontext if settings.is_set("model.is_flux") => flow.shift_line = Some(FLUX_SHIFT),
        Family::Kontext | Family::Chroma => flow.shift_line = Some(counting(4.0, FLUX_SHIFT)),
        Family::Krea2 => flow.shift_line = Some(counting(4.0, KREA_SHIFT)),
    }
}

fn places(settings: &mut Settings) -> [Option<usize>; 2] {
    ["train.min_denoising_steps", "train.max_denoising_steps"]
        .map(|key| settings.count_or_zero(key))
}

/// The thousandths, counted from the least noise, that lie between two places of the falling list.
fn range(settings: &mut Settings, [min, max]: [Option<usize>; 2]) -> [usize; 2] {
    let max = max.unwrap_or(LAST_PLACE).min(LAST_PLACE);
    let min = min.unwrap_or(0);
    if min > max {
        settings.invalid("train.min_denoising_steps", &min.to_string(), &format!("at most {max}"));
        return [0, 1000];
    }
    let end = 1000 - min;
    let first = if max == LAST_PLACE { 0 } else { 1000 - max };
    [first.min(end - 1), end]
}
