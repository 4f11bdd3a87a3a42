//! The optimizer's settings, in the form that its kernels and their twins take.

use lorakiln_shaders::optimizer::{Adafactor, AdamW, Algorithm, Lion, OptimizerSpec, Prodigy};

use super::shape::{TensorShape, tensor_shapes};
use crate::adapters::Adapters;
use crate::config::{OptimizerKind, OptimizerOptions};

/// # Panics
/// Unless the optimizer has GPU kernels.
pub fn spec(options: &OptimizerOptions, adapters: &Adapters) -> OptimizerSpec {
    OptimizerSpec {
        algorithm: algorithm(options).expect("only an optimizer with kernels is put on a device"),
        ema_decay: options.ema_decay,
        shapes: tensor_shapes(adapters).into_iter().map(TensorShape::matrices).collect(),
    }
}

/// `None` for those that have no kernels.
pub fn algorithm(options: &OptimizerOptions) -> Option<Algorithm> {
    let OptimizerOptions { adafactor, prodigy, .. } = options;
    let betas = options.betas();
    let epsilon = options.epsilon();
    let weight_decay = options.weight_decay();
    Some(match options.kind {
        OptimizerKind::AdamW => Algorithm::AdamW(AdamW { betas, epsilon, weight_decay }),
        OptimizerKind::AdamW8bit => Algorithm::AdamW8bit(AdamW { betas, epsilon, weight_decay }),
        OptimizerKind::Lion => Algorithm::Lion(Lion { betas, weight_decay }),
        OptimizerKind::Adafactor => Algorithm::Adafactor(Adafactor {
            beta1: options.beta1,
            epsilon,
            weight_decay,
            relative_step: adafactor.relative_step,
            scale_parameter: adafactor.scale_parameter,
            warmup_init: adafactor.warmup_init,
            clip_threshold: adafactor.clip_threshold,
            decay_rate: adafactor.decay_rate,
            min_scale: adafactor.min_parameter_scale,
        }),
        OptimizerKind::Prodigy => Algorithm::Prodigy(Prodigy {
            betas,
            beta3: prodigy.beta3,
            epsilon,
            weight_decay,
            decouple: prodigy.decouple,
            use_bias_correction: prodigy.use_bias_correction,
            safeguard_warmup: prodigy.safeguard_warmup,
            d0: prodigy.d0,
            d_coef: prodigy.d_coef,
            growth_rate: prodigy.growth_rate,
        }),
        OptimizerKind::AdamWScheduleFree
        | OptimizerKind::ProdigyScheduleFree
        | OptimizerKind::Came
        | OptimizerKind::DAdaptAdam => return None,
    })
}
