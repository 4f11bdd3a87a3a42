//! The library's public functions, without a worker process.

use std::ops::ControlFlow;

use lorakiln::{
    CancelToken, DeviceName, ErrorKind, Event, LossKind, OptimizerKind, SampleConfig, TrainConfig,
};

use crate::support::*;

/// With this process's cache. The other tests' cache may hold the encodings of another device or
/// engine, which are rounded differently.
fn train_by_command(place: &Place, flags: &str) {
    let mut command = place.lorakiln(&format!("{TRAIN} {flags}"));
    command.env("LORAKILN_CACHE", std::env::var_os("LORAKILN_CACHE").unwrap_or_default());
    watch(command, |_, _| ()).succeeded();
}

#[test]
fn a_program_plans_stops_resumes_and_draws() {
    let place = Place::new();
    let mut config =
        TrainConfig::new(place.at("model"), place.at("subject"), place.at("ours.safetensors"));
    (config.steps, config.resolution, config.rank, config.learning_rate, config.batch) =
        (Some(6), Some(32), 2, 1e-3, 2);
    config.hardware.device = Some(DeviceName::CPU);
    let forecast = lorakiln::plan(&config, |_| ()).unwrap();
    assert_eq!((forecast.device, forecast.steps, forecast.vram_bytes), (DeviceName::CPU, 6, 0));

    let stop_at_2 = |event: &Event| {
        if matches!(event, Event::Step { step: 2, .. }) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    assert_eq!(lorakiln::train(&config, stop_at_2).unwrap_err().kind(), ErrorKind::Interrupted);
    assert!(place.at("ours.state").exists());
    assert_eq!(lorakiln::train(&config, |_| ControlFlow::Continue(())).unwrap().steps, 6);
    train_by_command(&place, "--steps 6");
    assert_eq!(place.changes("ours.safetensors"), place.changes("lora.safetensors"));

    let mut picture = SampleConfig::new(&config.model, "a sks", place.at("x.png"));
    (picture.lora, picture.size, picture.hardware) =
        (Some(config.out), Some((32, 40)), config.hardware);
    lorakiln::sample(&picture, |_| ()).unwrap();
    assert_eq!(image::image_dimensions(picture.out).unwrap(), (32, 40));
}

#[test]
fn a_program_sets_what_a_config_file_can() {
    let place = Place::new();
    let mut config =
        TrainConfig::new(place.at("model"), place.at("subject"), place.at("ours.safetensors"));
    config.steps = Some(3);
    config.resolution = Some(32);
    config.rank = 2;
    config.batch = 2;
    config.learning_rate = 1e-3;
    config.hardware.device = Some(DeviceName::CPU);
    config.optimizer.kind = OptimizerKind::Lion;
    config.optimizer.ema_decay = Some(0.5);
    config.loss.kind = LossKind::Huber;
    config.pictures.flip = true;
    config.set("loss.knee=0.3").unwrap();
    assert_eq!(config.loss.huber_c, 0.3);
    assert_eq!(config.set("loss.huber_d=1").unwrap_err().remedy(), "did you mean `loss.huber_c`?");
    lorakiln::train(&config, |_| ControlFlow::Continue(())).unwrap();

    let flags = "--optimizer lion --ema 0.5 --flip --set loss.kind=huber --set loss.huber_c=0.3";
    train_by_command(&place, &format!("--steps 3 {flags}"));
    assert_eq!(place.changes("ours.safetensors"), place.changes("lora.safetensors"));
    let printed = TrainConfig::open(place.at("ours.lorakiln.toml"), |_| ()).unwrap();
    assert_eq!(printed.to_toml(), config.to_toml());
}

#[test]
fn a_cancelled_plan_or_picture_ends_as_interrupted_and_writes_nothing() {
    let place = Place::new();
    let mut config =
        TrainConfig::new(place.at("model"), place.at("subject"), place.at("ours.safetensors"));
    config.hardware.device = Some(DeviceName::CPU);
    let mut picture = SampleConfig::new(&config.model, "a sks", place.at("x.png"));
    picture.size = Some((32, 32));
    picture.hardware = config.hardware.clone();

    let cancel = CancelToken::new();
    let mut steps_drawn = 0;
    let cancel_at_2 = |event: &Event| {
        if let Event::Progress { task, done, .. } = event
            && task == "drawing"
        {
            steps_drawn = *done;
            if *done == 2 {
                cancel.cancel();
            }
        }
    };
    let error = lorakiln::sample_cancellable(&picture, &cancel, cancel_at_2).unwrap_err();
    assert_eq!((error.kind(), steps_drawn), (ErrorKind::Interrupted, 2));
    assert!(!picture.out.exists());
    let error = lorakiln::plan_cancellable(&config, &cancel, |_| ()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);

    // The token has no hold on later calls.
    lorakiln::plan(&config, |_| ()).unwrap();
    lorakiln::sample_cancellable(&picture, &CancelToken::new(), |_| ()).unwrap();
    assert!(picture.out.exists());
}
