//! An optimizer and its arguments, under the names that its Python library has.

use super::settings::Settings;
use crate::config::optimizer::{OptimizerKind, OptimizerOptions};

pub const KINDS: [(&str, OptimizerKind); 7] = [
    ("AdamW", OptimizerKind::AdamW),
    ("AdamW8bit", OptimizerKind::AdamW8bit),
    // Paging only moves the same state to the host.
    ("PagedAdamW", OptimizerKind::AdamW),
    ("PagedAdamW8bit", OptimizerKind::AdamW8bit),
    ("Adafactor", OptimizerKind::Adafactor),
    ("Lion", OptimizerKind::Lion),
    ("Prodigy", OptimizerKind::Prodigy),
];

/// Changes `options`, whose kind is set, by the arguments under `list`.
pub fn read(settings: &mut Settings, list: &str, options: &mut OptimizerOptions) {
    let key = |name: &str| format!("{list}.{name}");
    options.weight_decay = settings.number(&key("weight_decay"));
    let mut pair = |name: &str| match settings.numbers(&key(name))[..] {
        [] => None,
        [first, second] => Some((first, second)),
        _ => {
            settings.invalid(&key(name), "not a pair", "two numbers");
            None
        }
    };

    if options.kind == OptimizerKind::Adafactor {
        let adafactor = &mut options.adafactor;
        if let Some((epsilon, min_parameter_scale)) = pair("eps") {
            options.epsilon = Some(epsilon);
            adafactor.min_parameter_scale = min_parameter_scale;
        }
        options.beta1 = settings.number(&key("beta1"));
        adafactor.warmup_init = settings.is_on(&key("warmup_init"));
        adafactor.relative_step =
            settings.boolean(&key("relative_step")).unwrap_or(adafactor.relative_step)
                || adafactor.warmup_init;
        adafactor.scale_parameter =
            settings.boolean(&key("scale_parameter")).unwrap_or(adafactor.scale_parameter);
        adafactor.clip_threshold =
            settings.number(&key("clip_threshold")).unwrap_or(adafactor.clip_threshold);
        adafactor.decay_rate = settings.number(&key("decay_rate")).unwrap_or(adafactor.decay_rate);
        return;
    }

    (options.beta1, options.beta2) = pair("betas").unzip();
    if options.kind != OptimizerKind::Lion {
        options.epsilon = settings.number(&key("eps")).or(options.epsilon);
    }
    if options.kind == OptimizerKind::Prodigy {
        let prodigy = &mut options.prodigy;
        prodigy.beta3 = settings.number(&key("beta3"));
        prodigy.decouple = settings.boolean(&key("decouple")).unwrap_or(true);
        prodigy.use_bias_correction = settings.is_on(&key("use_bias_correction"));
        prodigy.safeguard_warmup = settings.is_on(&key("safeguard_warmup"));
        prodigy.d0 = settings.number(&key("d0")).unwrap_or(prodigy.d0);
        prodigy.d_coef = settings.number(&key("d_coef")).unwrap_or(prodigy.d_coef);
        prodigy.growth_rate = settings.number(&key("growth_rate")).filter(|rate| rate.is_finite());
    }

    // Prodigy's slices only save memory, by estimating its step from a part of the weights.
    settings.skip(&["fused", "foreach", "use_triton", "is_paged", "slice_p"].map(key).join(" "));
    let refused = ["amsgrad", "maximize", "decoupled_weight_decay", "percentile_clipping=100"];
    settings.refuse(&refused.map(key).join(" "));
}
