//! An optimizer whose lists are cut among ranks takes the steps of one that has them whole.

use std::sync::{Barrier, Mutex};
use std::thread;

use super::shape::Group;
use super::*;
use crate::config::{TrainConfig, native};
use crate::random;
use crate::testing::distance;

const STEPS: usize = 6;

fn shapes() -> Vec<TensorShape> {
    let all = [&[40, 33][..], &[7], &[9, 5, 3, 3], &[64, 70], &[3], &[35, 41]];
    let shape = |(place, lengths)| {
        let mut shape = TensorShape::new(lengths);
        shape.group = Group { is_text: place > 3, ..Group::default() };
        shape
    };
    all.into_iter().enumerate().map(shape).collect()
}

fn gradient(step: usize, count: usize) -> Vec<f32> {
    let drawn = |step| random::normal(&mut random::generator(1, "gradient", &[step]), count);
    crate::diffusion::blend((1.0, 0.5), &drawn(0), &drawn(step + 1))
}

/// Each shard is stepped on a thread of its own, and then put back into the `whole`.
fn step_in_shards(
    whole: &mut Optimizer,
    options: &OptimizerOptions,
    count: usize,
    rates: &LearningRates,
) {
    let shards = Shard::all(&shapes(), count);
    let parts = Shard::parts(&shards, options);
    let gradient = gradient(whole.step, shards[0].of);
    let table = Mutex::new(vec![Vec::new(); count]);
    let barrier = Barrier::new(count);
    let step = |rank: usize| {
        let gather = |own: &[f64]| {
            table.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            let all = table.lock().unwrap().concat();
            barrier.wait();
            all
        };
        let lists = std::array::from_fn(|list| match (list, whole.lists()[list]) {
            (0, values) => values.to_vec().into(),
            (_, all) => Vec::from_iter(
                parts[rank][list - 1].iter().flat_map(|part| all[part.clone()].to_vec()),
            )
            .into(),
        });
        let mut own = Optimizer::of(whole.step, lists);
        let mut gradient = gradient[shards[rank].range.clone()].to_vec();
        assert!(own.apply_to(&shards[rank], options, &mut gradient, 50.0, rates, &gather));
        own
    };
    let stepped: Vec<_> = thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|rank| scope.spawn(move || step(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });

    whole.step += 1;
    let size = if options.bf16_weights { 2 } else { 4 };
    for ((own, shard), parts) in stepped.iter().zip(&shards).zip(&parts) {
        let [values, lists @ ..] = whole.lists_mut();
        let bytes = size * shard.range.start..size * shard.range.end;
        bytemuck::cast_slice_mut::<_, u8>(values)[bytes.clone()]
            .copy_from_slice(&bytemuck::cast_slice(&own.values)[bytes]);
        for ((list, parts), mut own) in
            lists.into_iter().zip(parts).zip(own.lists().into_iter().skip(1))
        {
            parts.iter().for_each(|part| {
                list[part.clone()].copy_from_slice(own.split_off(..part.len()).unwrap())
            });
            assert!(own.is_empty());
        }
    }
}

#[test]
fn every_optimizer_takes_the_same_steps_in_any_number_of_shards() {
    let recipes = [
        "kind=adamw ema_decay=0.9",
        "kind=adamw bf16_weights=true",
        "kind=adamw8bit",
        "kind=lion",
        "kind=adafactor",
        "kind=came",
        "kind=prodigy",
        "kind=dadapt-adam",
        "kind=adamw-schedule-free",
        "kind=prodigy-schedule-free",
        "kind=prodigy-schedule-free prodigy_plus.split_groups_mean=true",
    ];
    let shapes = shapes();
    let count = Shard::whole(&shapes).of;
    for recipe in recipes {
        let set = |config, setting| native::set(config, &format!("optimizer.{setting}"));
        let config = recipe.split(' ').try_fold(TrainConfig::new("", "", ""), set).unwrap();
        let options = &config.optimizer;
        // In the second, the last tensor is no longer trained.
        for (shards, trained) in [(2, count), (3, count - 35 * 41), (9, count)] {
            let rates = [(0..trained, config.learning_rate)];
            let first = vec![0.0; Optimizer::lengths(options, &shapes)[0]];
            let [mut whole, mut cut] =
                [(); 2].map(|()| Optimizer::new(first.clone(), options, &shapes));
            for step in 0..STEPS {
                whole.apply(options, &shapes, &mut gradient(step, count), 50.0, &rates);
                step_in_shards(&mut cut, options, shards, &rates);
            }
            let error = distance(cut.result(), whole.result());
            assert!(error < 1e-5, "{recipe} in {shards}: {error}");
        }
    }
}
