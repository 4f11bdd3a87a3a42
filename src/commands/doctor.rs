//! Checks every kernel and a whole step on each device, for a report that holds nothing personal.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::env;
use std::time::{Duration, Instant};

use lorakiln_shaders::check::{self, Needs};
use lorakiln_shaders::plain::pool_bytes;
use lorakiln_shaders::quant::Format;
use lorakiln_shaders::{DType, Device, FastPath, Variant};
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, System};

use super::devices::{self, Listing};
use crate::autograd::Types;
use crate::checkpoint::Checkpoint;
use crate::config::TrainConfig;
use crate::device::{self, Checker, Demands, Gpu, Records};
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::families::{self, FAMILIES, Family, Scale};
use crate::hardware::{Choice, DeviceName, Devices, Engine, Hardware, Precision};
use crate::planner::{MemorySize, Plannable, Target, Task, Workload};
use crate::session::whole_step;
use crate::subprocess::Helper;
use crate::train::targets;

/// How long an examiner may be silent. The longest silence is while it compiles one kernel.
const TIMEOUT: Duration = Duration::from_secs(300);
/// Enough for the sizes that fill a large card. It is an odd multiple of the arena's alignment, as
/// half of all runs' arenas are.
const ARENA: u64 = (256 << 20) + 256;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub system: String,
    pub processor: String,
    pub ram_bytes: u64,
    pub cuda_toolkit: Option<String>,
    /// Backends whose drivers could not be loaded.
    pub failures: Vec<String>,
    pub devices: Vec<Listing>,
    pub checks: Vec<Check>,
}

/// One device on one engine, in one precision.
#[derive(Serialize, Deserialize)]
pub struct Check {
    pub device: DeviceName,
    pub engine: Engine,
    /// `None` if the device failed before any.
    pub precision: Option<String>,
    /// Why it cannot train so, if it cannot.
    pub failure: Option<String>,
    /// The faster paths that passed and proved faster, and what was wrong with each that failed.
    pub paths: Vec<String>,
    pub rejected: Vec<String>,
    pub seconds: f64,
}

/// What the process that examines a device sends back.
#[derive(Serialize, Deserialize)]
pub enum Finding {
    /// A kernel has been checked in this precision.
    Tick(String),
    Checked(Check),
}

/// Examines the device that `hardware` names, or else each that `auto` could take, and the CPU.
pub fn run(hardware: &Hardware, report: &dyn Fn(Event)) -> Result<Report> {
    let failures = RefCell::new(Vec::new());
    let mut devices = devices::list(&|event| {
        if let Event::Notice { message } = event {
            failures.borrow_mut().push(anonymize(&message));
        }
    });
    for listing in &mut devices {
        listing.driver = anonymize(&listing.driver);
    }

    let mut checks = Vec::new();
    for device in to_check(hardware)? {
        let own = examine_apart(device, hardware.engine.first(), hardware.precision, report);
        // As a run would, it goes on to Burn where the native engine fails.
        let has_failed = own.iter().any(|check| check.failure.is_some());
        checks.extend(own);
        if has_failed && hardware.engine == Engine::Auto {
            checks.extend(examine_apart(device, Engine::Burn, hardware.precision, report));
        }
    }
    for check in &mut checks {
        for text in check.failure.iter_mut().chain(&mut check.rejected) {
            *text = anonymize(text);
        }
    }

    let mut system = System::new();
    system.refresh_memory();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let brand = system.cpus().first().map_or("", |cpu| cpu.brand().trim());
    Ok(Report {
        version: env!("CARGO_PKG_VERSION"),
        system: System::long_os_version().unwrap_or(env::consts::OS.into()),
        processor: format!(
            "{brand} ({}, {})",
            env::consts::ARCH,
            lorakiln_shaders::describe_simd()
        ),
        ram_bytes: system.total_memory(),
        cuda_toolkit: device::given_toolkit(),
        failures: failures.into_inner(),
        devices,
        checks,
    })
}

/// Those that are named, or else every GPU and the CPU.
fn to_check(hardware: &Hardware) -> Result<Vec<DeviceName>> {
    let named = match hardware.choice() {
        Some(Choice::One(name)) => vec![name],
        Some(Choice::Several(Devices::Named(names))) => names,
        _ => {
            let gpus = device::candidates(None)?.0.into_iter().map(|gpu| gpu.name);
            return Ok(gpus.chain([DeviceName::CPU]).collect());
        }
    };
    named.into_iter().map(|name| device::candidates(Some(name)).map(|_| name)).collect()
}

/// The checks of one device, from a process of their own.
fn examine_apart(
    device: DeviceName,
    engine: Engine,
    precision: Precision,
    report: &dyn Fn(Event),
) -> Vec<Check> {
    let subject = serde_json::json!([device, engine, precision]).to_string();
    let mut checks = Vec::new();
    let mut precision = None;
    let mut count = 0;
    let ending = Helper::Doctor.run(&subject, TIMEOUT, |finding| match finding {
        Finding::Tick(dtype) => {
            count += 1;
            report(Event::progress(&format!("checking {device} in {dtype}"), count, 0));
            precision = Some(dtype);
        }
        Finding::Checked(check) => checks.push(check),
    });
    if let Err(how) = ending {
        checks.push(Check { precision, ..failed(device, engine, format!("its driver {how}")) });
    }
    checks
}

/// The work of the examiner, a process that checks the one device that `subject` names.
pub fn serve(subject: &str, send: &dyn Fn(Finding)) {
    let Ok((name, engine, precision)) =
        serde_json::from_str::<(DeviceName, Engine, Precision)>(subject)
    else {
        return;
    };
    let examine_all = || {
        let gpu = device::candidates(Some(name))?.0.pop();
        let supported = gpu.as_ref().map(Gpu::open).transpose()?;
        let supported = supported.map_or(DType::ALL.into(), |card| card.dtypes().to_vec());
        let wanted = precision.dtype().map_or(supported.clone(), |dtype| vec![dtype]);
        for dtype in wanted {
            if !supported.contains(&dtype) {
                return Err(Error::device(format!("it has no {dtype}")));
            }
            send(Finding::Checked(examine(name, engine, gpu.as_ref(), dtype, &supported, send)?));
        }
        Ok(())
    };
    examine_all()
        .unwrap_or_else(|error| send(Finding::Checked(failed(name, engine, error.to_string()))));
}

/// Each precision starts afresh, so that one's fault does not hide another's.
fn examine(
    name: DeviceName,
    engine: Engine,
    gpu: Option<&Gpu>,
    dtype: DType,
    supported: &[DType],
    send: &dyn Fn(Finding),
) -> Result<Check> {
    let start = Instant::now();
    let tick = || send(Finding::Tick(dtype.to_string()));
    tick();
    let device = gpu.map(Gpu::open).transpose()?.map_or_else(Device::cpu, Device::gpu);
    let target = match gpu {
        Some(gpu) => Target::gpu(gpu, device.card(), Precision::Auto)?,
        None => Target::cpu(Precision::Auto),
    };
    let target = Target { engine, dtype, largest_buffer: 1 << 31, ..target };
    let device = target.on_engine(device);
    let has_room = gpu.and_then(Gpu::memory).is_some_and(|memory| memory.free > 2 * ARENA);
    device.reserve(if has_room { ARENA } else { check::MEMORY + 256 }).map_err(from_device)?;
    let allowance = if has_room && engine == Engine::Burn { ARENA / 4 } else { 1 };
    device.reserve_pools(pool_bytes(allowance)).map_err(from_device)?;

    let paths = FastPath::ALL.into_iter().filter(|path| gpu.is_some_and(|gpu| gpu.wants(*path)));
    // Most files hold f16 weights, which a run in f32 keeps as they are.
    let weights =
        if dtype == DType::F32 && supported.contains(&DType::F16) { DType::F16 } else { dtype };
    let needs = vec![Needs { dtype, weights, formats: Format::ALL.into(), paths: paths.collect() }];
    let types = Types {
        activations: dtype,
        native: DType::ALL.map(|dtype| supported.contains(&dtype)),
        quantize: None,
    };
    // A LoRA's step in each family, and a full fine-tune's in one.
    let richest = |family: &&Family| family.presets[family.presets.len() - 1];
    let loras = FAMILIES.iter().map(|family| (richest(family), false));
    let steps = loras.chain([(richest(&FAMILIES[0]), true)]).map(|(preset, is_full)| {
        let device = &device;
        let step = move || {
            tick();
            whole_step(preset, is_full, device, types)
        };
        (String::new(), Box::new(step) as _)
    });
    let demands =
        Demands { dtype, needs, steps: steps.collect(), variants: published_variants(&target)? };

    let rejected = RefCell::new(Vec::new());
    let checker = Checker::new(gpu, &device, Records::Ignored, &tick);
    let result = checker.check(demands, &|path| rejected.borrow_mut().push(path.to_string()));
    let paths = device.card().map(lorakiln_shaders::Card::paths_in_use).unwrap_or_default();
    Ok(Check {
        device: name,
        engine,
        precision: Some(dtype.to_string()),
        paths: paths.iter().filter(|_| result.is_ok()).map(ToString::to_string).collect(),
        rejected: rejected.into_inner(),
        failure: result.err().map(|fault| fault.to_string()),
        seconds: start.elapsed().as_secs_f64(),
    })
}

/// What the published models launch in the target's type, for a LoRA at their default resolutions.
fn published_variants(target: &Target) -> Result<BTreeSet<Variant>> {
    let tasks: &[Task] = match target.dtype {
        _ if target.is_cpu() => return Ok(BTreeSet::new()),
        DType::F32 => &[Task::EncodeText, Task::EncodeImage, Task::Train, Task::Decode],
        _ => &[Task::Train],
    };
    let mut variants = BTreeSet::new();
    for preset in families::presets().filter(|preset| preset.is_examined) {
        let checkpoint = Checkpoint::made_up(preset.architecture(Scale::Published));
        let side = checkpoint.architecture.resolution;
        let adapters = targets::choose(&TrainConfig::new("", "", ""), &checkpoint)?;
        let workload = Workload::new(&checkpoint, &adapters, tasks, &[[side; 2]]);
        let phases =
            workload.plan(target, MemorySize::ENDLESS).expect("endless memory holds any model");
        variants.extend(workload.variants(target, &phases));
    }
    Ok(variants)
}

fn failed(device: DeviceName, engine: Engine, why: String) -> Check {
    Check {
        device,
        engine,
        precision: None,
        failure: Some(why),
        paths: Vec::new(),
        rejected: Vec::new(),
        seconds: 0.0,
    }
}

/// A driver's words, without the paths and the names of the user and the machine that may be in them.
fn anonymize(text: &str) -> String {
    let names = ["USER", "USERNAME"].into_iter().filter_map(|name| env::var(name).ok());
    let home = dirs::home_dir().map(|home| home.to_string_lossy().into_owned());
    redact(text, &Vec::from_iter(home.into_iter().chain(names).chain(System::host_name())))
}

fn redact(text: &str, secrets: &[String]) -> String {
    let mut text = text.to_owned();
    for secret in secrets.iter().filter(|secret| secret.len() > 1) {
        // A name that is only part of a word, as `ram` is of `program`, tells nothing.
        let is_whole_word = |at: &usize| {
            let before = text[..*at].chars().next_back();
            let after = text[at + secret.len()..].chars().next();
            !before.into_iter().chain(after).any(char::is_alphanumeric)
        };
        let starts: Vec<_> =
            text.match_indices(secret.as_str()).map(|(at, _)| at).filter(is_whole_word).collect();
        for at in starts.into_iter().rev() {
            text.replace_range(at..at + secret.len(), "…");
        }
    }

    let is_path =
        |word: &str| word.contains('\\') || word.contains("…/") || word.matches('/').count() > 1;
    Vec::from_iter(text.split(' ').map(|word| if is_path(word) { "(path)" } else { word }))
        .join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_words_lose_paths_and_names() {
        let secrets = [r"C:\Users\some one", "ram", "den-pc"].map(String::from);
        assert_eq!(
            redact(
                r"no C:\Users\some one\a.h or /srv/x/b.h for ram@den-pc: program PCIe/SSE2",
                &secrets
            ),
            "no (path) or (path) for …@…: program PCIe/SSE2"
        );
    }
}
