use serde_json::{Value, json};

use super::*;
use crate::config::{LrSchedule, ScheduleOptions};
use crate::error::Result;

fn read_by(reader: fn(&mut Settings, &mut TrainConfig), table: Value) -> Result<TrainConfig> {
    let mut settings = Settings::default();
    settings.insert("", table);
    let mut config = TrainConfig::new("", "", "");
    reader(&mut settings, &mut config);
    settings.finish(false, &|_| ())?;
    config.check_settings().map(|()| config)
}

/// The optimizer and the schedule that these assignments give.
fn assert_same(config: &TrainConfig, assignments: &str) {
    let mut expected = TrainConfig::new("", "", "");
    assignments.split_whitespace().for_each(|setting| expected.set(setting).unwrap());
    assert_eq!((&config.optimizer, &config.schedule), (&expected.optimizer, &expected.schedule));
}

#[test]
fn kohyas_optimizers_are_read_with_their_libraries_arguments() {
    let cases = [
        (
            "DAdaptAdam",
            r#""decouple=True" "weight_decay=0.2" "betas=0.9,0.99" "growth_rate=1.02""#,
            "optimizer.kind=dadapt-adam optimizer.dadapt.decouple=true optimizer.weight_decay=0.2
            optimizer.beta1=0.9 optimizer.beta2=0.99 optimizer.dadapt.growth_rate=1.02
            schedule.shape=linear",
        ),
        (
            "came_pytorch.CAME",
            "betas=(0.8, 0.9, 0.99) eps=(1e-20,1e-10)",
            "optimizer.kind=came optimizer.beta1=0.8 optimizer.beta2=0.9 optimizer.came.beta3=0.99
            optimizer.epsilon=1e-20 optimizer.came.instability_epsilon=1e-10 schedule.shape=linear",
        ),
        (
            "AdamWScheduleFree",
            "warmup_steps=50",
            "optimizer.kind=adamw-schedule-free schedule.warmup=50",
        ),
        (
            "prodigyplus.prodigy_plus_schedulefree.ProdigyPlusScheduleFree",
            "eps=None factored=False use_schedulefree=True use_focus=False",
            "optimizer.kind=prodigy-schedule-free optimizer.prodigy_plus.use_atan2=true
            optimizer.prodigy_plus.factored=false schedule.warmup=0",
        ),
        ("Adam", "", "optimizer.weight_decay=0 schedule.shape=linear"),
    ];
    for (name, arguments, expected) in cases {
        let table =
            json!({"optimizer_type": name, "optimizer_args": arguments, "lr_scheduler": "linear"});
        assert_same(&read_by(kohya, table).unwrap(), expected);
    }
}

#[test]
fn what_would_step_otherwise_is_refused_by_name() {
    let cases = [
        ("DAdaptation", "", "DAdaptation"),
        ("some_package.CAME", "", "some_package.CAME"),
        ("Adam", "weight_decay=0.1", "weight_decay"),
        ("prodigyplus.ProdigyPlusScheduleFree", "use_schedulefree=False", "use_schedulefree"),
        ("pytorch_optimizer.CAME", "weight_decouple=False", "weight_decouple"),
        ("came_pytorch.CAME", "betas=0.9,0.99", "betas"),
    ];
    for (name, arguments, named) in cases {
        let table = json!({"optimizer_type": name, "optimizer_args": arguments});
        let error = read_by(kohya, table).unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn a_schedule_of_pytorchs_takes_the_place_of_kohyas_own() {
    let read = |name: &str, arguments: &[&str]| {
        let table = json!({"lr_scheduler": "cosine", "lr_scheduler_type": name, "lr_scheduler_args": arguments});
        read_by(kohya, table)
    };
    assert_same(
        &read("CosineAnnealingLR", &["T_max=1000", "eta_min=0e-0"]).unwrap(),
        "schedule.shape=annealing schedule.period=1000",
    );
    let path = "torch.optim.lr_scheduler.CosineAnnealingWarmRestarts";
    assert_same(
        &read(path, &["T_0=50", "T_mult=2", "eta_min=1e-6"]).unwrap(),
        "schedule.shape=warm-restarts schedule.period=50 schedule.period_factor=2
        schedule.min_lr=1e-6",
    );
    assert!(read("CosineAnnealingLR", &[]).unwrap_err().to_string().contains("T_max"));
    assert!(read("StepLR", &["step_size=3"]).unwrap_err().to_string().contains("StepLR"));
}

#[test]
fn ai_toolkits_adafactor_is_not_clipped_and_its_linear_schedule_rises() {
    let table = json!({"train": {"optimizer": "adafactor", "lr_scheduler": "linear"}});
    let config = read_by(toolkit, table).unwrap();
    assert_same(&config, "optimizer.kind=adafactor optimizer.max_grad_norm=0 schedule.shape=ramp");
    assert_eq!(config.as_released().unwrap().optimizer.max_grad_norm, 1.0);

    let config = read_by(toolkit, json!({"train": {"lr_scheduler": "cosine"}})).unwrap();
    let cosine = ScheduleOptions { shape: Some(LrSchedule::Cosine), ..Default::default() };
    assert_eq!((config.schedule, config.optimizer.epsilon), (cosine, Some(1e-6)));
}
