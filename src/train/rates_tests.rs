//! The rates of each part of a run, with the schedules that `scripts/reference/optimizers.py` got
//! from PyTorch and transformers.

use serde::Deserialize;

use super::{PeakRates, targets};
use crate::adapters::Adapters;
use crate::checkpoint::Checkpoint;
use crate::config::{ScheduleOptions, TrainConfig};
use crate::testing::{distance, tiny};

fn configured(settings: &str) -> (TrainConfig, Adapters) {
    let mut config = TrainConfig::new("", "", "");
    config.learning_rate = 1e-4;
    config.adapter.text = true;
    settings.split_whitespace().for_each(|setting| config.set(setting).unwrap());
    let choose = if config.full { targets::whole } else { targets::choose };
    let adapters = choose(&config, &Checkpoint::made_up(tiny())).unwrap();
    (config, adapters)
}

#[test]
fn each_schedule_has_its_librarys_rates_for_both_networks() {
    #[derive(Deserialize)]
    struct Case {
        options: ScheduleOptions,
        rates: Vec<f32>,
    }
    let all: serde_json::Value =
        serde_json::from_str(include_str!("../../tests/fixtures/optimizers.json")).unwrap();
    let (mut config, adapters) = configured("");
    for case in Vec::<Case>::deserialize(&all["schedules"]).unwrap() {
        config.schedule = case.options;
        let peaks = PeakRates { config: &config, adapters: &adapters };
        let rates = (1..=30).flat_map(|step| peaks.at(step, 30)).map(|(_, rate)| rate);
        let error = distance(&Vec::from_iter(rates), &case.rates);
        println!("{error:.1e} for {:?}", config.schedule.shape);
        assert!(error < 1e-6, "{error} for {:?}", config.schedule);
    }
}

#[test]
fn a_schedule_free_rate_warms_up_as_in_its_library_and_then_stays() {
    let (config, adapters) = configured("optimizer.kind=adamw-schedule-free schedule.warmup=4");
    let peaks = PeakRates { config: &config, adapters: &adapters };
    assert_eq!([1, 2, 4, 5, 30].map(|step| peaks.share(step, 30)), [0.25, 0.5, 1.0, 1.0, 1.0]);
}

#[test]
fn lora_plus_speeds_up_each_networks_up_matrices_by_its_own_ratio() {
    let (config, adapters) =
        configured("optimizer.lora_plus=16 optimizer.text_lora_plus=4 schedule.shape=constant");
    let peaks = PeakRates { config: &config, adapters: &adapters };
    let rates = peaks.at(1, 9);
    let of_module = |place: usize| {
        let rate = |start| rates.iter().find(|(range, _)| range.contains(&start)).unwrap().1;
        Vec::from_iter(adapters.modules[place].parameters().map(|(_, range)| rate(range.start)))
    };
    assert_eq!(of_module(0), [1e-4, 16e-4]);
    assert_eq!(of_module(adapters.modules.len() - 1), [5e-5, 2e-4]);
    assert_eq!(peaks.shown(1, 9), 1e-4);
}

#[test]
fn a_modules_factor_multiplies_its_rates_and_no_others() {
    let (config, mut adapters) = configured("optimizer.lora_plus=4 schedule.shape=constant");
    adapters.modules[1].rate = 0.5;
    let rates = PeakRates { config: &config, adapters: &adapters }.at(1, 9);
    let first = Vec::from_iter(rates[..6].iter().map(|(_, rate)| *rate));
    assert_eq!(first, [1e-4, 4e-4, 5e-5, 2e-4, 1e-4, 4e-4]);
}

#[test]
fn lora_plus_is_doubted_where_there_is_no_up_matrix() {
    for (kind, doubts) in [("lora", 0), ("loha", 1)] {
        let (config, adapters) = configured(&format!("optimizer.lora_plus=4 adapter.kind={kind}"));
        assert_eq!(PeakRates { config: &config, adapters: &adapters }.doubts().len(), doubts);
    }
}

#[test]
fn the_text_encoder_of_a_full_fine_tune_has_no_rate_after_its_last_step() {
    let (config, adapters) = configured("full=true schedule.stop_text=3");
    let peaks = PeakRates { config: &config, adapters: &adapters };
    let ends = [3, 4].map(|step| peaks.at(step, 9).last().unwrap().0.end);
    assert_eq!(ends, [adapters.len(), adapters.text_start().unwrap()]);
}

#[test]
fn rates_that_cannot_be_honoured_are_refused() {
    let cases = [
        ("optimizer.kind=prodigy optimizer.lora_plus=2", Some("Prodigy has one step size")),
        ("optimizer.kind=dadapt-adam adapter.text_learning_rate=0.5", Some("D-Adaptation has")),
        ("optimizer.kind=dadapt-adam", None),
        ("optimizer.kind=prodigy-schedule-free optimizer.lora_plus=2", None),
        ("schedule.stop_text=3", Some("is for a full fine-tune")),
        ("full=true optimizer.lora_plus=2", Some("LoRA+ is not for")),
        ("full=true optimizer.max_weight_norm=1", Some("max_weight_norm` is not for")),
    ];
    for (settings, expected) in cases {
        let (config, adapters) = configured(settings);
        match (PeakRates { config: &config, adapters: &adapters }.check(), expected) {
            (Ok(()), None) => {}
            (Err(error), Some(words)) if error.to_string().contains(words) => {}
            (result, _) => panic!("{result:?} for {settings}"),
        }
    }
}
