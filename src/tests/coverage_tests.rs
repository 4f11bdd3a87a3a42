//! Training launches no kernel that the self-check has not run.
//!
//! CubeCL lists the kernels that a whole process launches, so the test has a process of its own.
//! There kernels are compiled and not run, which makes a real model at its real size affordable.

use std::env;
use std::process::Command;

use cubecl::dry_run::DryRun;
use cubecl::launched::LaunchedKernels;
use lorakiln_shaders::{Device, FastPath};

use crate::adapters::{Dropout, Trainable};
use crate::checkpoint::Checkpoint;
use crate::commands::bench::made_up_example;
use crate::config::{AdapterKind, DoraAxis, OptimizerKind, Quantize, TrainConfig};
use crate::device::{self, Checker, Demands, Gpu, Records};
use crate::families::flux::FLUX1;
use crate::families::krea2::KREA2;
use crate::families::stable_diffusion::presets::{SD1, SDXL};
use crate::families::{Preset, Scale};
use crate::hardware::Precision;
use crate::models::Size;
use crate::planner::{MemorySize, Plannable, Target, Task, Workload, phases};
use crate::size::MIB;
use crate::train::{optimizer, targets};

const ALONE: &str = "LORAKILN_TEST_IS_ALONE";
const TASKS: [Task; 5] =
    [Task::EncodeText, Task::EncodeImage, Task::Train, Task::Denoise, Task::Decode];

#[test]
fn training_launches_no_kernel_that_the_self_check_has_not_run() {
    if crate::testing::gpu().is_none() {
        return;
    }
    if env::var_os(ALONE).is_none() {
        let cache = tempfile::tempdir().unwrap();
        let mut alone = Command::new(env::current_exe().unwrap());
        alone.arg("tests::coverage_tests").env(ALONE, "").env("LORAKILN_CACHE", cache.path());
        let ran = alone.env("LORAKILN_MATRIX_UNITS", "on").output().unwrap();
        let said = String::from_utf8_lossy(&ran.stdout);
        return assert!(ran.status.success() && said.contains("1 passed"), "{said}");
    }
    let native = if cfg!(target_os = "macos") { "metal" } else { "vulkan" };
    let gpu = device::candidates(Some(native.parse().unwrap())).unwrap().0.remove(0);
    let _compiling_only = DryRun::new();
    let unchecked =
        |architecture, tasks: &[Task], sizes: &[Size], vram, change: fn(&mut TrainConfig)| {
            let mut config = TrainConfig::new("", "", "");
            change(&mut config);
            unchecked(&gpu, &Checkpoint::made_up(architecture), &config, tasks, sizes, vram)
        };
    let tiny = |preset: &'static Preset| preset.architecture(Scale::Tiny);
    let ragged = [[48, 80], [112, 16]];
    let counts = [
        unchecked(SD1.architecture(Scale::Published), &[Task::Train], &[[512; 2]], 4096, |_| ()),
        unchecked(tiny(&SDXL), &TASKS, &ragged, 20, |config| {
            config.rank = 3;
            config.optimizer.kind = OptimizerKind::Adafactor;
            let adapter = &mut config.adapter;
            adapter.conv_rank = Some(2);
            adapter.dora = true;
            adapter.text = true;
        }),
        unchecked(tiny(&SD1), &[Task::Train], &ragged, 64, |config| config.full = true),
        unchecked(tiny(&SD1), &[Task::Train], &ragged, 64, |config| {
            config.rank = 2;
            let adapter = &mut config.adapter;
            adapter.kind = AdapterKind::Lokr;
            adapter.conv_rank = Some(2);
            adapter.layers = vec!["mid_block".into()];
            adapter.norms = true;
            adapter.module_dropout = 0.1;
            adapter.dora = true;
            adapter.dora_axis = DoraAxis::Output;
        }),
        unchecked(tiny(&FLUX1), &TASKS, &ragged, 64, |config| {
            config.model_options.quantize = Some(Quantize::Int8)
        }),
        unchecked(KREA2.architecture(Scale::SelfCheck), &TASKS, &ragged, 64, |_| ()),
    ];
    assert_eq!(counts, [0; 6]);
}

/// How many of the kernels that a run launches its self-check did not, on a card of `vram` MiB.
fn unchecked(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    config: &TrainConfig,
    tasks: &[Task],
    sizes: &[Size],
    vram: u64,
) -> usize {
    let adapters = targets::choose(config, checkpoint).unwrap();
    let workload = Workload {
        batch: if sizes.len() > 1 { 2 } else { 1 },
        quantize: config.model_options.quantize,
        device_optimizer: (!config.full).then(|| optimizer::spec(&config.optimizer, &adapters)),
        ..Workload::new(checkpoint, &adapters, tasks, sizes)
    };
    let device = Device::gpu(gpu.open().unwrap().compile_only());
    let target = Target::gpu(gpu, device.card(), Precision::Auto).unwrap();
    let phases =
        workload.plan(&target, MemorySize { vram: vram * MIB, ..MemorySize::ENDLESS }).unwrap();
    device.reserve(target.arena(phases::footprint(&phases))).unwrap();

    let paths = [&[FastPath::Narrow], &FastPath::UNITS[..]].concat();
    let launched = LaunchedKernels::new();
    let needs = workload.needs(&phases, &paths);
    let variants = workload.variants(&target, &phases);
    let demands = Demands { dtype: target.dtype, needs, steps: Vec::new(), variants };
    let checker = Checker::new(Some(gpu), &device, Records::Ignored, &|| ());
    assert_eq!(checker.check(demands, &|rejected| panic!("{rejected}")), Ok(()));
    let checked = launched.finish();
    let launched = LaunchedKernels::new();

    let values = vec![0.0; adapters.len()];
    let mut gradient = vec![0.0; adapters.len()];
    for phase in &phases {
        let pipeline = workload.load(phase.task, phase.types, &phase.plan, &device, &|| ());
        for (size, pictures) in sizes.iter().zip([phase.plan.micro_batch, 1]) {
            workload
                .rehearse(phase.task, &pipeline, &(*size).into(), pictures, &mut gradient)
                .unwrap();
        }
        if phase.task == Task::Train && sizes.len() > 1 {
            // A rehearsal drops nothing.
            let mut example = made_up_example(&checkpoint.architecture, sizes[0], 0);
            example.dropout = Dropout { rates: [0.1; 3], seed: 1 };
            let lora = Trainable { adapters: &adapters, values: &values };
            pipeline.differentiate(lora, &[example], 1.0, &mut gradient).unwrap();
        }
    }
    let launched = launched.finish();
    assert!(launched.len() > 20);
    launched.difference(&checked).count()
}
