//! How musubi draws timesteps, and weights the loss by them.

use crate::config::foreign::family::{FLUX_SHIFT, Family, KREA_SHIFT, counting};
use crate::config::foreign::kohya;
use crate::config::foreign::settings::Settings;
use crate::config::{FlowOptions, SigmoidDraw, TimestepRange, Timesteps, TrainConfig};

const SAMPLINGS: [&str; 12] = [
    "sigma",
    "uniform",
    "sigmoid",
    "shift",
    "flux_shift",
    "flux2_shift",
    "qwen_shift",
    "krea2_shift",
    "ideogram4_shift",
    "logsnr",
    "qinglong_flux",
    "qinglong_qwen",
];
const QWEN_SHIFT: [[f32; 2]; 2] = [[256.0, 0.5], [8192.0, 0.9]];
/// The mean and the deviation of the log SNR in the part of Qinglong's mixtures that has little noise.
const CLEAN: [f32; 2] = [5.36, 1.0];
/// What only some of the draws read.
const UNUSED: &str =
    "discrete_flow_shift sigmoid_scale logit_mean logit_std mode_scale preserve_distribution_shape";

pub fn read(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let scheme = kohya::weighting_scheme(settings, config);
    let first = settings.count_or_zero("min_timestep").unwrap_or(0);
    let end = settings.count_or_zero("max_timestep").unwrap_or(1000);
    if first >= end || end > 1000 {
        let range = format!("{end}, with a `min_timestep` of {first}");
        settings.invalid("max_timestep", &range, "a number above that, up to 1000");
        return settings.skip(&format!("timestep_sampling {UNUSED}"));
    }

    let samplings = SAMPLINGS.map(|word| (word, word));
    let sampling = settings.choice("timestep_sampling", &samplings).unwrap_or("sigma");
    if sampling == "sigma" {
        // Its levels are not shifted, and its range counts them from pure noise.
        config.loss.timesteps = [1000 - end, 1000 - first];
        let levels = Some(end - first).filter(|levels| *levels < 1000);
        config.flow = FlowOptions { shift: Some(1.0), levels, ..kohya::levels(settings, scheme) };
    } else {
        let redraws = settings.is_on("preserve_distribution_shape");
        let range = if redraws { TimestepRange::Redraw } else { TimestepRange::AfterShift };
        config.loss.timesteps = [first, end];
        config.flow = FlowOptions { range, ..continuous(settings, sampling, family) };
    }
    settings.skip(UNUSED);
}

fn continuous(settings: &mut Settings, sampling: &str, family: Family) -> FlowOptions {
    let mut flow = FlowOptions::default();
    if !["uniform", "logsnr", "ideogram4_shift"].contains(&sampling) {
        flow.scale = settings.nonzero_number("sigmoid_scale");
    }
    // Its rules take the size of the latents, which for klein alone are already packed.
    let cells = if family.is_klein() { 1.0 } else { 4.0 };
    let packed = |line| Some(counting(cells / 4.0, line));
    match sampling {
        "uniform" => (flow.timesteps, flow.shift) = (Timesteps::Uniform, Some(1.0)),
        "shift" => flow.shift = settings.nonzero_number("discrete_flow_shift").or(Some(1.0)),
        "flux_shift" => flow.shift_line = packed(FLUX_SHIFT),
        "flux2_shift" => flow.shift_line = Some(counting(cells, FLUX_SHIFT)),
        "qwen_shift" => flow.shift_line = packed(QWEN_SHIFT),
        "krea2_shift" => flow.shift_line = packed(KREA_SHIFT),
        "ideogram4_shift" => {
            (flow.scale, flow.shift_root) = (Some(1.5), Some(1024 / cells as usize))
        }
        "logsnr" => {
            let draw = by_log_snr(1.0, log_snr(settings));
            (flow.mean, flow.scale, flow.shift) = (draw.mean, Some(draw.scale), Some(1.0));
        }
        "qinglong_flux" => {
            flow.shift_line = packed(FLUX_SHIFT);
            flow.mixture = vec![by_log_snr(0.11, log_snr(settings)), by_log_snr(0.1, CLEAN)];
        }
        "qinglong_qwen" => {
            flow.shift_line = packed(QWEN_SHIFT);
            flow.mixture = vec![by_log_snr(0.05, CLEAN)];
        }
        _ => flow.shift = Some(1.0),
    }
    flow
}

fn log_snr(settings: &mut Settings) -> [f32; 2] {
    [settings.number("logit_mean").unwrap_or(0.0), settings.number("logit_std").unwrap_or(1.0)]
}

/// The share of noise is the sigmoid of −½ times the log SNR.
fn by_log_snr(chance: f32, [mean, deviation]: [f32; 2]) -> SigmoidDraw {
    SigmoidDraw { chance, mean: 0.0 - mean / 2.0, scale: deviation / 2.0 }
}
