//! OneTrainer's optimizer and schedule.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::config::OptimizerKind::{self, *};
use crate::config::foreign::optimizer;
use crate::config::foreign::settings::Settings;
use crate::config::{LrSchedule, OptimizerOptions, TrainConfig};

/// Each optimizer's kind, and the arguments that it reads beside the betas and `weight_decay`.
/// OneTrainer's table holds those of all its optimizers.
const OPTIMIZERS: [(&str, (OptimizerKind, &str)); 9] = [
    ("ADAMW", (AdamW, "eps amsgrad maximize")),
    ("ADAMW_8BIT", (AdamW8bit, "eps percentile_clipping")),
    ("LION", (Lion, "")),
    (
        "ADAFACTOR",
        (Adafactor, "clip_threshold decay_rate scale_parameter relative_step warmup_init"),
    ),
    (
        "PRODIGY",
        (Prodigy, "eps beta3 decouple use_bias_correction safeguard_warmup d0 d_coef growth_rate"),
    ),
    ("SCHEDULE_FREE_ADAMW", (AdamWScheduleFree, "eps r weight_lr_power")),
    (
        "PRODIGY_PLUS_SCHEDULE_FREE",
        (
            ProdigyScheduleFree,
            "eps beta3 weight_decay_by_lr use_bias_correction d0 d_coef prodigy_steps use_speed
            split_groups split_groups_mean factored use_stableadamw use_cautious use_grams use_adopt
            d_limiter use_schedulefree schedulefree_c use_orthograd",
        ),
    ),
    ("CAME", (Came, "eps2 use_cautious")),
    ("DADAPT_ADAM", (DAdaptAdam, "eps decouple use_bias_correction d0 growth_rate")),
];

pub fn read(settings: &mut Settings, config: &mut TrainConfig) {
    arguments(settings, &mut config.optimizer);
    let is_unclipped = settings.peek("clip_grad_norm") == "null";
    let default = if is_unclipped { 0.0 } else { 1.0 };
    config.optimizer.max_grad_norm = settings.number("clip_grad_norm").unwrap_or(default);
    schedule(settings, config);
}

fn arguments(settings: &mut Settings, options: &mut OptimizerOptions) {
    let (kind, names) =
        settings.choice("optimizer.optimizer", &OPTIMIZERS).unwrap_or(OPTIMIZERS[0].1);
    options.kind = kind;
    let mut number = |name: &str| settings.number(&format!("optimizer.{name}"));
    let [beta1, beta2, weight_decay] = ["beta1", "beta2", "weight_decay"].map(&mut number);
    let own_epsilon = matches!(kind, Adafactor | Came).then(|| number("eps")).flatten();
    if kind == Adafactor {
        let scale = &mut options.adafactor.min_parameter_scale;
        *scale = number("eps2").unwrap_or(*scale);
    } else if kind == Came {
        options.came.beta3 = number("beta3").unwrap_or(options.came.beta3);
    }

    let mut table = BTreeMap::from_iter(settings.take_under("optimizer."));
    if kind == ProdigyScheduleFree && table.get("eps") == Some(&Value::Null) {
        table.insert("eps".into(), json!("None"));
    }
    let read = names.split_whitespace().filter_map(|name| table.remove_entry(name));
    settings.insert("optimizer", read.filter(|(_, value)| !value.is_null()).collect());
    optimizer::read(settings, "optimizer", options);
    settings.refuse("optimizer.use_cautious");

    options.beta1 = beta1;
    options.beta2 = beta2.filter(|_| kind != Adafactor);
    options.epsilon = own_epsilon.or(options.epsilon);
    options.weight_decay = weight_decay.or((kind == AdamWScheduleFree).then_some(0.01));
}

fn schedule(settings: &mut Settings, config: &mut TrainConfig) {
    let kind = config.optimizer.kind;
    let accumulated = config.accumulated.unwrap_or(1) as f32;
    let warmup = settings.number("learning_rate_warmup_steps").unwrap_or(200.0).max(0.0);
    let schedule = &mut config.schedule;
    schedule.warmup = Some(match kind {
        AdamWScheduleFree => warmup.floor(),
        ProdigyScheduleFree => 0.0,
        _ if warmup > 1.0 => (warmup / accumulated).floor(),
        // Up to 1 it is a share of the run, and here 1 would be one step.
        _ => warmup.min(1.0_f32.next_down()),
    });
    if kind.is_schedule_free() {
        return;
    }

    // With the shape come the half waves of its cosine in each cycle.
    let shapes = [
        ("CONSTANT", (LrSchedule::Constant, 0.0)),
        ("ADAFACTOR", (LrSchedule::Constant, 0.0)),
        ("LINEAR", (LrSchedule::Linear, 0.0)),
        ("COSINE", (LrSchedule::CosineFloor, 0.0)),
        ("COSINE_WITH_RESTARTS", (LrSchedule::CosineFloor, 2.0)),
        ("COSINE_WITH_HARD_RESTARTS", (LrSchedule::Restarts, 1.0)),
    ];
    let (shape, waves) = settings.choice("learning_rate_scheduler", &shapes).unwrap_or(shapes[0].1);
    schedule.shape = Some(shape);
    if waves > 0.0 {
        let cycles = waves * settings.number("learning_rate_cycles").unwrap_or(1.0);
        if cycles.fract() != 0.0 {
            settings.refuse_as("learning_rate_cycles", "a fraction of `learning_rate_cycles`");
        }
        schedule.cycles = Some(cycles as usize);
    }
    match shape {
        LrSchedule::Constant => {}
        LrSchedule::CosineFloor => {
            schedule.final_lr_ratio = settings.nonzero_number("learning_rate_min_factor")
        }
        _ => settings.refuse("learning_rate_min_factor"),
    }
}
