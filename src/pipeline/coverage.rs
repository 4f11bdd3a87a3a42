//! Training launches no kernel that the self-check has not run.
//!
//! CubeCL lists the kernels that a whole process launches, so the test has a process of its own.
//! There kernels are compiled and not run, which makes a real model at its real size affordable.

use std::env;
use std::process::Command;

use cubecl::dry_run::DryRun;
use cubecl::launched::LaunchedKernels;
use lorakiln_shaders::{Device, Path};

use super::{Room, Target, Task, Workload, phases};
use crate::commands::bench::made_up_example;
use crate::config::size::MIB;
use crate::config::{OptimizerKind, Precision, Quantize, TrainConfig};
use crate::data::Size;
use crate::device::{self, Adapter, Checker, Demands, Records};
use crate::layers::Dropout;
use crate::memory::Lora;
use crate::models::{Architecture, Family};
use crate::train::{optimizer, targets};
use crate::weights::Checkpoint;

const ALONE: &str = "LORAKILN_TEST_IS_ALONE";
const TASKS: [Task; 5] = [Task::ReadText, Task::Encode, Task::Train, Task::Denoise, Task::Decode];

#[test]
fn training_launches_no_kernel_that_the_self_check_has_not_run() {
    if crate::testing::gpu().is_none() {
        return;
    }
    if env::var_os(ALONE).is_none() {
        let cache = tempfile::tempdir().unwrap();
        let mut alone = Command::new(env::current_exe().unwrap());
        alone.arg("pipeline::coverage").env(ALONE, "").env("LORAKILN_CACHE", cache.path());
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
    let (tiny, ragged) = (Architecture::tiny, [[48, 80], [112, 16]]);
    let counts = [
        unchecked(Architecture::published(Family::Sd1), &[Task::Train], &[[512; 2]], 4096, |_| ()),
        unchecked(tiny(Family::Sdxl), &TASKS, &ragged, 20, |config| {
            (config.rank, config.optimizer.kind) = (3, OptimizerKind::Adafactor);
            let adapter = &mut config.adapter;
            (adapter.conv_rank, adapter.dora, adapter.text) = (Some(2), true, true);
        }),
        unchecked(tiny(Family::Sd1), &[Task::Train], &ragged, 64, |config| config.full = true),
        unchecked(tiny(Family::Flux), &TASKS, &ragged, 64, |config| {
            config.model_options.quantize = Some(Quantize::Int8)
        }),
    ];
    assert_eq!(counts, [0; 4]);
}

/// How many of the kernels that a run launches its self-check did not, on a card of `vram` MiB.
fn unchecked(
    gpu: &Adapter,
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
        device_optimizer: (!config.full).then(|| optimizer::recipe(&config.optimizer, &adapters)),
        ..Workload::new(checkpoint, &adapters, tasks, sizes)
    };
    let device = Device::gpu(gpu.open().unwrap().hollow());
    let target = Target::gpu(gpu, device.card(), Precision::Auto).unwrap();
    let phases = workload.plan(&target, Room { vram: vram * MIB, ..Room::ENDLESS }).unwrap();
    device.reserve(target.arena(phases::footprint(&phases))).unwrap();

    let (paths, launched) = ([&[Path::Narrow], &Path::UNITS[..]].concat(), LaunchedKernels::new());
    let (needs, variants) = (workload.needs(&phases, &paths), workload.variants(&target, &phases));
    let demands = Demands { dtype: target.dtype, needs, steps: Vec::new(), variants };
    let checker = Checker::new(Some(gpu), &device, Records::Ignored, &|| ());
    assert_eq!(checker.check(demands, &|rejected| panic!("{rejected}")), Ok(()));
    let (checked, launched) = (launched.finish(), LaunchedKernels::new());

    let (values, mut gradient) = (vec![0.0; adapters.len()], vec![0.0; adapters.len()]);
    for phase in &phases {
        let passes = workload.load(phase.task, phase.types, &phase.plan, &device, &|| ());
        for (size, pictures) in sizes.iter().zip([phase.plan.micro_batch, 1]) {
            workload.rehearse(phase.task, &passes, *size, pictures, &mut gradient).unwrap();
        }
        if phase.task == Task::Train && sizes.len() > 1 {
            // A rehearsal drops nothing.
            let mut example = made_up_example(&checkpoint.architecture, sizes[0], 0);
            example.dropout = Dropout { rates: [0.1; 3], seed: 1 };
            let lora = Lora { adapters: &adapters, values: &values };
            passes.differentiate(lora, &[example], 1.0, &mut gradient).unwrap();
        }
    }
    let launched = launched.finish();
    assert!(launched.len() > 20);
    launched.difference(&checked).count()
}
