//! OneTrainer's loss, its masks, and how it draws timesteps.

use super::Model;
use crate::config::foreign::family::{FLUX_SHIFT, Family, KREA_SHIFT};
use crate::config::foreign::settings::Settings;
use crate::config::{LossKind, TimestepRange, Timesteps, TrainConfig, Weighting};

pub fn read(settings: &mut Settings, config: &mut TrainConfig, model: Model) {
    let loss = &mut config.loss;
    if settings.peek("mse_strength").parse() == Ok(0.0) && settings.is_set("mae_strength") {
        loss.kind = LossKind::L1;
        settings.refuse("mse_strength mae_strength=1");
    }
    settings.refuse("mse_strength=1 mae_strength log_cosh_strength huber_strength");

    loss.noise_offset = settings.number("offset_noise_weight").unwrap_or(0.0);
    if loss.noise_offset > 0.0 && !model.is_flow() {
        settings.refuse("generalized_offset_noise");
    }

    config.pictures.mask_labels = settings.is_on("masked_training");
    if config.pictures.mask_labels {
        loss.mask_floor = settings.number("unmasked_weight").unwrap_or(0.1);
        loss.normalize_masks = settings.is_on("normalize_masked_area_loss");
        settings.refuse("masked_prior_preservation_weight");
    }

    let mut timestep = |key: &str, default: f32| {
        (1000.0 * settings.number(key).unwrap_or(default)).round() as usize
    };
    loss.timesteps = [timestep("min_noising_strength", 0.0), timestep("max_noising_strength", 1.0)];
    if model.is_flow() {
        flow(settings, config, model.family())
    } else {
        diffusion(settings, config)
    }
}

fn diffusion(settings: &mut Settings, config: &mut TrainConfig) {
    settings.choice("timestep_distribution", &[("UNIFORM", ())]);
    settings.refuse("timestep_shift=1");

    let weights = [
        ("CONSTANT", (false, false)),
        ("MIN_SNR_GAMMA", (true, false)),
        ("DEBIASED_ESTIMATION", (false, true)),
    ];
    let (has_min_snr, debiased) = settings.choice("loss_weight_fn", &weights).unwrap_or_default();
    config.loss.min_snr =
        has_min_snr.then(|| settings.number("loss_weight_strength").unwrap_or(5.0));
    config.loss.debiased = debiased;
}

fn flow(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let weights = [("CONSTANT", None), ("SIGMA", Some(Weighting::Sigma))];
    config.loss.weighting = settings.choice("loss_weight_fn", &weights).flatten();
    if family.embeds_guidance() {
        config.loss.guidance = settings.number("transformer.guidance_scale").unwrap_or(1.0);
    }

    let flow = &mut config.flow;
    let shift = settings.number("timestep_shift").unwrap_or(1.0);
    let is_dynamic = family != Family::Chroma && settings.is_on("dynamic_timestep_shifting");
    match family {
        _ if !is_dynamic => flow.shift = Some(shift),
        Family::Flux => {}
        Family::Krea2 => flow.shift_line = Some(KREA_SHIFT),
        _ => flow.shift_line = Some(FLUX_SHIFT),
    }

    let draws = [
        ("UNIFORM", Timesteps::Uniform),
        ("LOGIT_NORMAL", Timesteps::Sigmoid),
        ("HEAVY_TAIL", Timesteps::Mode),
        ("INVERTED_PARABOLA", Timesteps::InvertedParabola),
    ];
    flow.timesteps = settings.choice("timestep_distribution", &draws).unwrap_or(Timesteps::Uniform);
    match flow.timesteps {
        Timesteps::Sigmoid => {
            flow.mean = settings.number("noising_bias").unwrap_or(0.0);
            flow.scale = settings.nonzero_number("noising_weight").map(|weight| weight + 1.0);
        }
        Timesteps::Mode | Timesteps::InvertedParabola => {
            if flow.timesteps == Timesteps::InvertedParabola {
                flow.mean = settings.number("noising_bias").unwrap_or(0.0);
                flow.range = TimestepRange::AfterShift;
            }
            flow.scale = settings.nonzero_number("noising_weight");
            // Without a weight, either draw is even.
            if flow.scale.is_none() {
                flow.timesteps = Timesteps::Uniform;
            }
        }
        _ => {}
    }
}
