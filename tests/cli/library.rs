//! The library's public functions, without a worker process.

use std::ops::ControlFlow;

use lorakiln::{DeviceName, ErrorKind, Event, SampleConfig, TrainConfig};

use crate::support::*;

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
    place.run(&format!("{TRAIN} --steps 6")).succeeded();
    assert_eq!(place.changes("ours.safetensors"), place.changes("lora.safetensors"));

    let mut picture = SampleConfig::new(&config.model, "a sks", place.at("x.png"));
    (picture.lora, picture.size, picture.hardware) =
        (Some(config.out), Some((32, 40)), config.hardware);
    lorakiln::sample(&picture, |_| ()).unwrap();
    assert_eq!(image::image_dimensions(picture.out).unwrap(), (32, 40));
}
