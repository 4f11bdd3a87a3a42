//! Twenty steps of each optimizer, schedule and loss option, against what
//! `scripts/reference/recipes.py` got from PyTorch.

use lorakiln_shaders::{DType, Device, Tensor as Values, pointwise};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::*;
use crate::config::{LossOptions, OptimizerKind};
use crate::diffusion::{Example, Generator, Latents, Objective, Schedule};
use crate::models::{DenoiserInput, Text};
use crate::testing::distance;
use crate::train::lr_schedule;

const STEPS: usize = 20;

fn cases(kind: &str) -> Vec<Value> {
    let all: Value =
        serde_json::from_str(include_str!("../../../tests/fixtures/recipes.json")).unwrap();
    field(&all, kind)
}

fn field<T: DeserializeOwned>(case: &Value, key: &str) -> T {
    T::deserialize(&case[key]).unwrap()
}

/// The random numbers of one step.
pub struct Wave(pub usize);

impl Generator for Wave {
    fn normal(&self, purpose: &str, count: usize) -> Vec<f32> {
        let start = purpose.bytes().map(f64::from).sum::<f64>() + 12.9898 * self.0 as f64;
        (0..count)
            .map(|place| {
                (1.4 * (start + (0.37 * place as f64 + 78.233) * place as f64).sin()) as f32
            })
            .collect()
    }

    fn uniform(&self, purpose: &str) -> f32 {
        0.5 + self.normal(purpose, 1)[0] / 2.9
    }
}

#[test]
fn each_optimizer_takes_its_librarys_steps() {
    let shapes = [&[8, 520][..], &[40, 8], &[2, 3, 3, 3], &[5, 2, 1, 1]].map(TensorShape::new);
    let count = shapes.iter().map(|shape| shape.count()).sum();
    let start: Vec<_> = Wave(0).normal("values", count).iter().map(|value| 0.1 * value).collect();
    let target = Wave(0).normal("target", count);
    for case in cases("optimizers") {
        let options: OptimizerOptions = field(&case, "options");
        let mut optimizer = Optimizer::new(start.clone(), &options, &shapes);
        for step in 1..=STEPS {
            let parts =
                optimizer.values.iter().zip(&target).zip(Wave(step).normal("gradient", count));
            let mut gradient: Vec<_> = parts
                .map(|((value, target), noise)| 0.05 * (value - target) + 0.02 * noise)
                .collect();
            let norm =
                gradient.iter().map(|slope| f64::from(*slope).powi(2)).sum::<f64>().sqrt() as f32;
            optimizer.apply(
                &options,
                &shapes,
                &mut gradient,
                norm,
                &[(0..count, field(&case, "rate"))],
            );
        }
        let kept = (0..count - 64).step_by(41).chain(count - 64..count);
        let change: Vec<_> = kept.map(|place| optimizer.result()[place] - start[place]).collect();
        let error = distance(&change, &field::<Vec<f32>>(&case, "change"));
        println!("{error:.1e} for {}", case["options"]);
        assert!(error < 1e-3, "{error} for {}", case["options"]);
    }
}

#[test]
fn each_schedule_has_transformers_rates() {
    for case in cases("schedules") {
        let shares: Vec<_> = (1..=STEPS)
            .map(|step| lr_schedule::share(&field(&case, "options"), 1e-5, step, STEPS))
            .collect();
        assert!(
            distance(&shares, &field::<Vec<f32>>(&case, "shares")) < 1e-6,
            "{}",
            case["options"]
        );
    }
}

/// Such a tensor is stepped in pieces, and these shapes in several groups.
#[test]
fn large_tensors_take_the_steps_of_small_ones_in_memory_and_on_the_disk() {
    let folder = tempfile::tempdir().unwrap();
    let len = 3 * 65_536 + 4096 + 256;
    let count = 12 * len;
    let start = Wave(0).normal("values", count);
    let gradient = Wave(1).normal("gradient", count);
    for kind in [OptimizerKind::AdamW, OptimizerKind::AdamW8bit, OptimizerKind::Lion] {
        let options =
            OptimizerOptions { kind, ema_decay: Some(0.5), ..OptimizerOptions::default() };
        let run = |lens: &[usize], place| {
            let shapes =
                Vec::from_iter(lens.repeat(12).into_iter().map(|len| TensorShape::new(&[len])));
            let mut lists = Optimizer::lengths(&options, &shapes)
                .map(|len| HostBuffer::zeros(len, place).unwrap());
            lists[0].copy_from_slice(&start);
            let mut optimizer = Optimizer::of(0, lists).begun(&options);
            for _ in 0..2 {
                assert!(optimizer.apply(
                    &options,
                    &shapes,
                    &mut gradient.clone(),
                    3.0,
                    &[(0..count, 0.1)]
                ));
            }
            optimizer.result().to_vec()
        };
        let small = run(&[[4096; 48].as_slice(), &[4096 + 256]].concat(), None);
        assert!(small != start && run(&[len], Some(folder.path())) == small, "{kind:?}");
    }
}

/// The model is a gain and a bias for each of four channels. Its gradient comes from the kernel.
#[test]
fn each_loss_option_trains_as_in_pytorch() {
    let device = Device::cpu();
    let cells = [12, 20];
    let count = 12 * 20 * 4;
    for case in cases("losses") {
        let schedule = match case["objective"].as_str() {
            Some("flow") => Schedule::flow(None),
            Some("v") => {
                Schedule { objective: Objective::Velocity, ..Schedule::latent_diffusion() }
            }
            _ => Schedule::latent_diffusion(),
        };
        let options: LossOptions = field(&case, "options");
        let mut weights = [0.0; 8];
        let mut losses: Vec<_> = Vec::new();
        for step in 1..=STEPS {
            let mask = || {
                Wave(step).normal("mask", count / 4).iter().map(|value| value.abs() / 1.4).collect()
            };
            let values =
                Wave(step).normal("latents", count).iter().map(|value| value + 0.3).collect();
            let latents = Latents {
                values,
                cells,
                mask: field::<bool>(&case, "masked").then(mask),
                is_regularization: true,
            };
            let input = DenoiserInput {
                timestep: (20 + step * 379 % 980) as f32,
                ..DenoiserInput::new([0; 2], Text::default())
            };
            let example = Example::drawn(&options, &schedule, input, &latents, &Wave(step));
            let noisy = &example.input.noisy;
            let prediction: Vec<_> = (0..count)
                .map(|place| weights[place % 4] * noisy[place] + weights[4 + place % 4])
                .collect();
            losses.push(example.loss(&prediction) as f32);
            let [prediction, targets] = [prediction, example.packed_targets(1.0, <[f32]>::to_vec)]
                .map(|list| Values::from_values(&device, &[list.len()], DType::F32, &list));
            for (place, slope) in pointwise::loss_gradient(&prediction, &targets)
                .read()
                .unwrap()
                .into_iter()
                .enumerate()
            {
                weights[place % 4] -= 0.002 * slope * noisy[place];
                weights[4 + place % 4] -= 0.002 * slope;
            }
        }
        let errors = [(&losses[..], "losses"), (&weights, "weights")]
            .map(|(ours, key)| distance(ours, &field::<Vec<f32>>(&case, key)));
        println!("{errors:?} for {}", case["options"]);
        assert!(errors.iter().all(|error| *error < 2e-5), "{errors:?} for {}", case["options"]);
    }
}
