//! The learning rate's schedule, under the names that transformers and PyTorch have.

use crate::config::LrSchedule::{self, *};
use crate::config::foreign::settings::Settings;
use crate::config::{OptimizerKind, ScheduleOptions, TrainConfig};

/// Each of kohya's `lr_scheduler`, its shape, and whether it warms up.
const TRANSFORMERS: [(&str, (LrSchedule, bool)); 10] = [
    ("constant", (Constant, false)),
    ("adafactor", (Constant, false)),
    ("constant_with_warmup", (Constant, true)),
    ("linear", (Linear, true)),
    ("cosine", (Cosine, true)),
    ("cosine_with_restarts", (Restarts, true)),
    ("polynomial", (Polynomial, true)),
    ("cosine_with_min_lr", (CosineFloor, true)),
    ("inverse_sqrt", (InverseSqrt, true)),
    ("warmup_stable_decay", (StableDecay, true)),
];
const PYTORCH: [(&str, LrSchedule); 2] =
    [("CosineAnnealingLR", Annealing), ("CosineAnnealingWarmRestarts", WarmRestarts)];
/// All that kohya's schedules are made of, whichever is chosen.
const KOHYA_KEYS: &str = "lr_scheduler lr_scheduler_type lr_warmup_steps lr_decay_steps
    lr_scheduler_num_cycles lr_scheduler_power lr_scheduler_timescale lr_scheduler_min_lr_ratio";

pub fn kohya(settings: &mut Settings, config: &mut TrainConfig) {
    let schedule = if config.optimizer.kind.is_schedule_free() {
        kohya_schedule_free(settings, config.optimizer.kind)
    } else if settings.is_set("lr_scheduler_type") {
        kohya_pytorch(settings)
    } else {
        kohya_transformers(settings)
    };
    config.schedule = ScheduleOptions { stop_text: config.schedule.stop_text, ..schedule };
    settings.skip(KOHYA_KEYS);
    settings.skip("lr_scheduler_args.verbose");
    settings.refuse("lr_scheduler_args.last_epoch=-1 lr_scheduler_args.*");
}

/// kohya gives these optimizers no schedule, whatever the config says.
fn kohya_schedule_free(settings: &mut Settings, kind: OptimizerKind) -> ScheduleOptions {
    settings.skip("lr_scheduler_args.*");
    let warms_up = kind == OptimizerKind::AdamWScheduleFree;
    let warmup = warms_up.then(|| settings.count("optimizer_args.warmup_steps")).flatten();
    ScheduleOptions { warmup: Some(warmup.unwrap_or(0) as f32), ..ScheduleOptions::default() }
}

fn kohya_pytorch(settings: &mut Settings) -> ScheduleOptions {
    let path = settings.peek("lr_scheduler_type");
    if let Some(class) = path.trim().strip_prefix("torch.optim.lr_scheduler.") {
        settings.insert("lr_scheduler_type", class.into());
    }
    let Some(shape) = settings.choice("lr_scheduler_type", &PYTORCH) else {
        settings.skip("lr_scheduler_args.*");
        return ScheduleOptions::default();
    };
    let name = if shape == Annealing { "T_max" } else { "T_0" };
    let key = format!("lr_scheduler_args.{name}");
    if !settings.is_set(&key) {
        settings.invalid("lr_scheduler_args", &format!("without {name}"), &format!("{name}=STEPS"));
    }
    ScheduleOptions { period: settings.count(&key), ..cosine(settings, "lr_scheduler_args", shape) }
}

/// One of PyTorch's cosines, but for its period.
fn cosine(settings: &mut Settings, list: &str, shape: LrSchedule) -> ScheduleOptions {
    let restarts = shape == WarmRestarts;
    ScheduleOptions {
        shape: Some(shape),
        min_lr: settings.nonzero_number(&format!("{list}.eta_min")),
        period_factor: restarts.then(|| settings.count(&format!("{list}.T_mult"))).flatten(),
        ..ScheduleOptions::default()
    }
}

fn kohya_transformers(settings: &mut Settings) -> ScheduleOptions {
    // What follows the colon is only the rate that is logged before the first step.
    if settings.peek("lr_scheduler").starts_with("adafactor:") {
        settings.insert("lr_scheduler", "adafactor".into());
    }
    let (shape, warms_up) =
        settings.choice("lr_scheduler", &TRANSFORMERS).unwrap_or((Constant, false));
    let mut schedule = ScheduleOptions { shape: Some(shape), ..ScheduleOptions::default() };
    if warms_up {
        schedule.warmup = settings.nonzero_number("lr_warmup_steps");
    }
    if matches!(shape, Restarts | CosineFloor | StableDecay) {
        schedule.cycles = settings.count("lr_scheduler_num_cycles");
    }
    if matches!(shape, CosineFloor | StableDecay) {
        schedule.final_lr_ratio = settings.nonzero_number("lr_scheduler_min_lr_ratio");
    }
    match shape {
        Polynomial => schedule.power = settings.nonzero_number("lr_scheduler_power"),
        InverseSqrt => schedule.period = settings.count("lr_scheduler_timescale"),
        StableDecay => schedule.cooldown = settings.number("lr_decay_steps").or(Some(0.0)),
        _ => {}
    }
    schedule
}

/// ai-toolkit gives each of PyTorch's schedules the whole run as its period, so none restarts.
pub fn toolkit(settings: &mut Settings, config: &mut TrainConfig) {
    const LIST: &str = "train.lr_scheduler_params";
    let shapes = [
        ("constant", (Constant, false)),
        ("constant_with_warmup", (Constant, true)),
        ("cosine", (Annealing, false)),
        ("cosine_with_restarts", (WarmRestarts, false)),
        ("linear", (Ramp, false)),
    ];
    let (shape, warms_up) = settings.choice("train.lr_scheduler", &shapes).unwrap_or(shapes[0].1);
    let key = |name: &str| format!("{LIST}.{name}");
    let mut schedule = ScheduleOptions { shape: Some(shape), ..ScheduleOptions::default() };
    match shape {
        Annealing | WarmRestarts => {
            schedule = cosine(settings, LIST, shape);
            settings.skip(&key(if shape == Annealing { "T_max" } else { "T_0" }));
        }
        Ramp => {
            schedule.first_lr_ratio = settings.number(&key("start_factor"));
            schedule.final_lr_ratio = settings.number(&key("end_factor"));
        }
        _ if warms_up => {
            schedule.warmup = settings.number(&key("num_warmup_steps")).or(Some(1000.0))
        }
        _ => settings.refuse(&key("factor=1")),
    }
    // Without a floor the two are one curve, which stored runs know by this name.
    if shape == Annealing && schedule.min_lr.is_none() {
        schedule.shape = Some(Cosine);
    }
    config.schedule = ScheduleOptions { stop_text: config.schedule.stop_text, ..schedule };
    settings.skip(&key("total_iters"));
    settings.refuse(&key("*"));
}
