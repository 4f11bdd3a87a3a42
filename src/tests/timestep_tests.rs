//! The draws of σ, against those of other trainers' own code (`scripts/reference/timesteps.py`).

use std::fs;

use serde::Deserialize;

use crate::config::TrainConfig;
use crate::diffusion::{Schedule, Shift, timesteps};
use crate::families::{self, Scale};
use crate::random;

const DRAWS: usize = 10_000;

#[derive(Deserialize)]
struct Reference {
    patches: usize,
    quantiles: Vec<f32>,
    cases: Vec<Case>,
}

/// A preset's default, or another trainer's config in a file of some name.
#[derive(Deserialize)]
struct Case {
    preset: Option<String>,
    file: Option<String>,
    text: Option<String>,
    sigmas: Vec<f32>,
}

impl Reference {
    fn read() -> Self {
        serde_json::from_str(include_str!("../../tests/fixtures/timesteps.json")).unwrap()
    }

    /// Each of the trainer's quantiles must have its share of our draws below it, to within four
    /// standard errors. The trainers round σ to a thousandth here and there.
    fn check(&self, case: &Case, schedule: &Schedule, config: &TrainConfig) {
        let generator = &mut random::generator(0, "", &[]);
        let mut draw = || timesteps::draw(schedule, config, self.patches, generator) / 1000.0;
        let draws = Vec::from_iter((0..DRAWS).map(|_| draw()));
        let share_below =
            |limit: f32| draws.iter().filter(|sigma| **sigma < limit).count() as f32 / DRAWS as f32;
        for (quantile, sigma) in self.quantiles.iter().zip(&case.sigmas) {
            let error = 4.0 * (quantile * (1.0 - quantile) / DRAWS as f32).sqrt();
            let [least, most] = [share_below(sigma - 1e-3), share_below(sigma + 1e-3)];
            let name = case.preset.as_ref().or(case.text.as_ref()).unwrap();
            assert!((least - error..most + error).contains(quantile), "{name}: {quantile} {least}");
        }
    }
}

#[test]
fn a_presets_default_is_what_its_usual_trainer_advises() {
    let reference = Reference::read();
    let cases = Vec::from_iter(reference.cases.iter().filter(|case| case.preset.is_some()));
    assert_eq!(cases.len(), 6);
    for case in cases {
        let preset =
            families::presets().find(|preset| Some(preset.ids[0]) == case.preset.as_deref());
        let schedule = preset.unwrap().architecture(Scale::Tiny).schedule;
        reference.check(case, &schedule, &TrainConfig::new("", "", ""));
    }
}

#[test]
fn another_trainers_config_draws_as_that_trainer_does_whatever_the_models_own_shift() {
    let reference = Reference::read();
    let folder = tempfile::tempdir().unwrap();
    let schedule = Schedule { training_shift: Shift::Fixed(50.0), ..Schedule::flow(None) };
    let cases = Vec::from_iter(reference.cases.iter().filter(|case| case.file.is_some()));
    assert!(cases.len() > 40);
    for case in cases {
        let path = folder.path().join(case.file.as_ref().unwrap());
        fs::write(&path, case.text.as_ref().unwrap()).unwrap();
        reference.check(case, &schedule, &TrainConfig::open(&path, |_| ()).unwrap());
    }
}
