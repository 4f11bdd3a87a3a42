//! Thirty steps of each optimizer that has no kernels, against what
//! `scripts/reference/optimizers.py` got from its library.

use serde::Deserialize;

use super::tests::Wave;
use super::*;
use crate::config::OptimizerKind;
use crate::diffusion::Generator;
use crate::testing::distance;

const SHAPES: [&[usize]; 7] =
    [&[4, 70], &[40, 4], &[3, 33, 3, 3], &[50], &[36, 5, 1, 1], &[2, 3, 3, 3], &[6, 7]];
const FIRST_OF_TEXT: usize = 4;

#[derive(Deserialize)]
struct Reference {
    optimizers: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    options: serde_json::Value,
    rates: [f32; 2],
    stop_text: usize,
    change: Vec<f32>,
}

#[test]
fn each_takes_its_librarys_steps() {
    let mut shapes = SHAPES.map(TensorShape::new);
    shapes[FIRST_OF_TEXT..].iter_mut().for_each(|shape| shape.group.is_text = true);
    let count_of = |shapes: &[TensorShape]| shapes.iter().map(|shape| shape.count()).sum();
    let (border, count) = (count_of(&shapes[..FIRST_OF_TEXT]), count_of(&shapes));
    let start = Vec::from_iter(Wave(0).normal("values", count).iter().map(|value| 0.1 * value));
    let target = Wave(0).normal("target", count);
    let reference = include_str!("../../../tests/fixtures/optimizers.json");

    let mut errors = Vec::new();
    for case in serde_json::from_str::<Reference>(reference).unwrap().optimizers {
        let options = OptimizerOptions::deserialize(&case.options).unwrap();
        let rates = [(0..border, case.rates[0]), (border..count, case.rates[1])];
        let mut optimizer = Optimizer::new(start.clone(), &options, &shapes);
        for step in 1..=30 {
            let noise = Wave(step).normal("gradient", count);
            let slope = |at: usize| 0.05 * (optimizer.values[at] - target[at]) + 0.02 * noise[at];
            let mut gradient = Vec::from_iter((0..count).map(slope));
            let norm = shape::sum(&gradient, |slope| slope * slope).sqrt() as f32;
            let rates = if step <= case.stop_text { &rates[..] } else { &rates[..1] };
            assert!(optimizer.apply(&options, &shapes, &mut gradient, norm, rates));
        }
        let kept = (0..count).step_by(23);
        let change = Vec::from_iter(kept.map(|place| optimizer.result()[place] - start[place]));
        let error = distance(&change, &case.change);
        println!("{error:.1e} for {}", case.options);
        errors.push(error);
    }
    assert!(errors.len() > 10 && errors.iter().all(|error| *error < 1e-3), "{errors:?}");
}

#[test]
fn a_continued_run_keeps_a_schedule_free_result() {
    let options =
        OptimizerOptions { kind: OptimizerKind::AdamWScheduleFree, ..OptimizerOptions::default() };
    let shapes = [TensorShape::new(&[2])];
    let mut optimizer = Optimizer::new(vec![1.0, 2.0], &options, &shapes);
    for _ in 0..2 {
        optimizer.apply(&options, &shapes, &mut [0.5, -0.5], 0.7, &[(0..2, 0.1)]);
    }
    optimizer.fit_ema(&options, |_| unreachable!("it has its average")).unwrap();
    // The iterate has taken two steps of 0.1, and the result is the mean of where each ended.
    assert!(distance(optimizer.result(), &[0.85, 2.15]) < 1e-5);
}
