//! How kohya draws a flow's timesteps, and weights the loss by them.

use crate::config::foreign::family::{FLUX_SHIFT, Family};
use crate::config::foreign::settings::Settings;
use crate::config::{FlowOptions, Timesteps, TrainConfig, Weighting};

pub const KEYS: &str = "timestep_sampling sigmoid_scale discrete_flow_shift weighting_scheme
    logit_mean logit_std mode_scale";

pub fn read(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let scheme = weighting_scheme(settings, config);
    if family != Family::Anima {
        prediction(settings, config);
    }
    config.loss.guidance = match family.embeds_guidance() {
        true => settings.number("guidance_scale").unwrap_or(3.5),
        false => 1.0,
    };

    let (usual_sampling, usual_shift) =
        if family == Family::Anima { ("sigmoid", 1.0) } else { ("sigma", 3.0) };
    let samplings = ["sigma", "uniform", "sigmoid", "shift", "flux_shift"].map(|word| (word, word));
    let sampling = settings.choice("timestep_sampling", &samplings).unwrap_or(usual_sampling);
    let mut flow = match sampling {
        "sigma" => levels(settings, scheme),
        "uniform" => FlowOptions { timesteps: Timesteps::Uniform, ..FlowOptions::default() },
        _ => FlowOptions { scale: settings.nonzero_number("sigmoid_scale"), ..Default::default() },
    };
    match sampling {
        "sigma" | "shift" => {
            flow.shift = settings.nonzero_number("discrete_flow_shift").or(Some(usual_shift))
        }
        // It is FLUX's own rule, and its stored runs do not spell it out.
        "flux_shift" => flow.shift_line = (family != Family::Flux).then_some(FLUX_SHIFT),
        _ => flow.shift = Some(1.0),
    }
    config.flow = flow;
    settings.skip(KEYS);
}

/// Sets the loss's weighting. Returns the scheme, of which some decide the draw instead.
pub fn weighting_scheme(settings: &mut Settings, config: &mut TrainConfig) -> &'static str {
    let schemes = ["sigma_sqrt", "cosmap", "logit_normal", "mode", "none", "uniform"]
        .map(|word| (word, word));
    let scheme = settings.choice("weighting_scheme", &schemes).unwrap_or("none");
    config.loss.weighting = match scheme {
        "sigma_sqrt" => Some(Weighting::SigmaSqrt),
        "cosmap" => Some(Weighting::Cosmap),
        _ => None,
    };
    scheme
}

/// The draw of `timestep_sampling = "sigma"`, but for its shift.
pub fn levels(settings: &mut Settings, scheme: &str) -> FlowOptions {
    let mut flow = FlowOptions::default();
    (flow.timesteps, flow.scale) = match scheme {
        "logit_normal" => {
            flow.mean = settings.number("logit_mean").unwrap_or(0.0);
            (Timesteps::LogitNormal, settings.nonzero_number("logit_std"))
        }
        "mode" => (Timesteps::Mode, settings.nonzero_number("mode_scale")),
        _ => (Timesteps::Discrete, None),
    };
    flow
}

fn prediction(settings: &mut Settings, config: &mut TrainConfig) {
    let is_raw = settings.is_set("model_prediction_type");
    if !is_raw {
        settings.remark(
            "`model_prediction_type` is unset, and is taken as `raw`, as kohya's guide advises",
        );
    }
    settings.refuse("model_prediction_type=raw");
    if is_raw && config.loss.weighting.is_some() {
        config.correct(|config| config.loss.weighting = None);
        settings
            .remark("`weighting_scheme` does not weight a `raw` prediction's loss, as in kohya");
    }
}
