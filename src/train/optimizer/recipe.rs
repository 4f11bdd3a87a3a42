//! The optimizer's settings, in the form that its kernels and their twins take.

use lorakiln_shaders::optimizer::{Adafactor, AdamW, Lion, Prodigy, Recipe, Rule};

use super::tensor_shapes;
use crate::config::{OptimizerKind, OptimizerOptions};
use crate::layers::Adapters;

pub fn recipe(options: &OptimizerOptions, adapters: &Adapters) -> Recipe {
    Recipe { rule: rule(options), average: options.average, shapes: tensor_shapes(adapters) }
}

pub fn rule(options: &OptimizerOptions) -> Rule {
    let OptimizerOptions { adafactor, prodigy, .. } = options;
    let (betas, epsilon, decay) = (options.betas(), options.epsilon(), options.weight_decay());
    match options.kind {
        OptimizerKind::AdamW => Rule::AdamW(AdamW { betas, epsilon, decay }),
        OptimizerKind::AdamW8bit => Rule::AdamW8bit(AdamW { betas, epsilon, decay }),
        OptimizerKind::Lion => Rule::Lion(Lion { betas, decay }),
        OptimizerKind::Adafactor => Rule::Adafactor(Adafactor {
            beta1: options.beta1,
            epsilon,
            decay,
            relative_step: adafactor.relative_step,
            scale_parameter: adafactor.scale_parameter,
            warmup_init: adafactor.warmup_init,
            clip_threshold: adafactor.clip_threshold,
            decay_rate: adafactor.decay_rate,
            least_scale: adafactor.least_scale,
        }),
        OptimizerKind::Prodigy => Rule::Prodigy(Prodigy {
            betas,
            beta3: prodigy.beta3,
            epsilon,
            decay,
            decouple: prodigy.decouple,
            use_bias_correction: prodigy.use_bias_correction,
            safeguard_warmup: prodigy.safeguard_warmup,
            d0: prodigy.d0,
            d_coef: prodigy.d_coef,
            growth_rate: prodigy.growth_rate,
        }),
    }
}
