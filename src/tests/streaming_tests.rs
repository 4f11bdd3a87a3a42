//! A replica's gradient reaches the host while its backward pass still goes on.

use std::cell::{Cell, RefCell};

use lorakiln_shaders::Device;

use super::plan_tests::{F32, Fixture};
use crate::adapters::Trainable;
use crate::executor::Plan;
use crate::planner::Task;
use crate::testing::tiny;

#[test]
fn each_part_is_final_once_in_the_last_pass_and_half_are_before_it_ends() {
    for is_full in [false, true] {
        let fixture = Fixture::new(tiny(), |config| config.full = is_full);
        let workload = fixture.workload(&[], &[], 1);
        let stages = fixture.stages();
        let plan = Plan { streams_gradient: true, ..Plan::all_on_device(stages, 1) };
        let device = Device::cpu();
        let ticks = Cell::new(0);
        let tick = || ticks.update(|ticks| ticks + 1);
        let pipeline = workload.load(Task::Train, F32, &plan, &device, &tick);

        let len = workload.adapters.len();
        let (values, mut gradient) = (vec![0.1; len], vec![0.0; len]);
        let finals = RefCell::new(Vec::new());
        let note = |parts: Vec<_>| {
            finals.borrow_mut().extend(parts.into_iter().map(|part| (ticks.get(), part)))
        };
        let lora = Trainable { adapters: workload.adapters, values: &values };
        let mut run = pipeline.executor.start_training(lora, &mut gradient);
        run.on_final = &note;
        pipeline.accumulate(&mut run, &fixture.examples(&[[24, 16]; 2]), 1.0).unwrap();
        drop(run);

        let mut finals = finals.into_inner();
        let end = ticks.get();
        assert!(finals.iter().all(|(tick, _)| *tick >= end - stages));
        let early = finals.iter().filter(|(tick, _)| *tick < end - stages / 4);
        assert!(early.map(|(_, part)| part.len()).sum::<usize>() > len / 2);
        finals.sort_by_key(|(_, part)| part.start);
        assert!(finals.iter().flat_map(|(_, part)| part.clone()).eq(0..len));
        // The run was not finished, so only what was handed over is there.
        assert!(
            finals
                .into_iter()
                .filter(|(_, part)| part.len() > 99)
                .all(|(_, part)| gradient[part].iter().any(|value| *value != 0.0))
        );
    }
}
