//! Trains LoRAs for diffusion models on any vendor's GPU, or on the CPU. Memory changes how
//! fast a run is, never whether it finishes or what it learns.
//!
//! [`plan()`] says where a run would go, [`train()`] runs it, and [`sample()`] draws with its LoRA.
//! A program should call [`enable_worker_process`] first, so that its runs survive a lost device.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use lorakiln::{DeviceName, Event, LossKind, SampleConfig, TrainConfig};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let (lora, png) = (folder.path().join("me.safetensors"), folder.path().join("me.png"));
//! let mut run = TrainConfig::new("examples/doodle/model", "examples/doodle/subject", &lora);
//! run.steps = Some(4);
//! run.loss.kind = LossKind::Huber;
//! run.hardware.device = Some(DeviceName::CPU);
//! println!("{} bytes of memory", lorakiln::plan(&run, |_| ())?.ram_bytes);
//!
//! let outcome = lorakiln::train(&run, |event| {
//!     if let Event::Step { step, loss, .. } = event {
//!         println!("step {step}: loss {loss:.4}");
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! assert_eq!(outcome.steps, 4);
//!
//! let mut picture = SampleConfig::new(&run.model, "a sks", &png);
//! picture.lora = Some(lora);
//! picture.hardware = run.hardware;
//! lorakiln::sample(&picture, |_| ())?;
//! assert!(png.exists());
//! # Ok::<(), lorakiln::Error>(())
//! ```

#![warn(missing_docs)]

mod adapters;
mod autograd;
mod cancel;
mod checkpoint;
mod cli;
mod commands;
mod config;
mod containers;
mod data;
mod device;
mod diffusion;
mod error;
mod event;
mod executor;
mod families;
mod files;
mod hardware;
mod host_buffer;
mod job;
mod models;
mod mpi;
mod nn;
mod pipeline;
mod planner;
mod random;
mod run;
mod sample;
mod serve;
mod session;
mod singan;
mod size;
mod subprocess;
mod system;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod text_encoders;
mod train;
mod vision;

use std::cell::RefCell;
use std::ops::ControlFlow;

pub use cancel::CancelToken;
pub use commands::helpers::enable_worker_process;
pub use config::{
    AdapterKind, AdapterOptions, BaseLora, CaptionLines, Conventions, DoraAxis, Fallback,
    FlowOptions, HeldOut, HuberSchedule, LayerGroup, LayerPreset, LokrOptions, LossKind,
    LossOptions, LrSchedule, ModelOptions, Naming, OptimizerKind, OptimizerOptions, Pictures,
    Prediction, Prior, Quantize, ReferenceFit, SampleConfig, SamplePrompt, Sampler, Samples,
    SavePrecision, Saving, ScheduleOptions, SigmoidDraw, Start, Subfolders, TimestepBias,
    TimestepRange, Timesteps, TrainConfig, Weighting,
};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Forecast, Outcome, Replica, Unit};
pub use hardware::{DeviceName, Devices, Engine, Hardware, Precision};

#[doc(hidden)]
pub use cli::run_command_line;

/// Trains a LoRA, or resumes the run that `config` describes.
///
/// `observe` gets each event. If it breaks, the run is saved and ends with
/// [`ErrorKind::Interrupted`]. See [`enable_worker_process`] for which failures a run survives.
pub fn train(
    config: &TrainConfig,
    mut observe: impl FnMut(&Event) -> ControlFlow<()>,
) -> Result<Outcome> {
    run::supervise(
        config,
        &mut |event| event.map_or(ControlFlow::Continue(()), &mut observe),
        run::Hooks::default(),
    )
}

/// Says where [`train()`] would run and in how much memory. It reads only headers, unless a run is
/// stored under the same name: the pictures are then hashed, to say whether that would be resumed.
///
/// [`Hardware::vram`] and [`Hardware::ram`] may be more than there is, to plan for another machine.
pub fn plan(config: &TrainConfig, observe: impl FnMut(&Event)) -> Result<Forecast> {
    let observe = RefCell::new(observe);
    commands::plan::forecast(config, &|event| observe.borrow_mut()(&event))
}

/// The same as [`plan()`], until `cancel` is cancelled. It then ends with
/// [`ErrorKind::Interrupted`]. A download that it had begun goes on next time.
pub fn plan_cancellable(
    config: &TrainConfig,
    cancel: &CancelToken,
    observe: impl FnMut(&Event),
) -> Result<Forecast> {
    cancel.watch(|| plan(config, observe))
}

/// Draws one picture and writes it as a PNG file, with its settings in the text `parameters`.
pub fn sample(config: &SampleConfig, observe: impl FnMut(&Event)) -> Result {
    let observe = RefCell::new(observe);
    commands::sample::run(config, &|event| observe.borrow_mut()(&event))
}

/// The same as [`sample()`], until `cancel` is cancelled. It then ends with
/// [`ErrorKind::Interrupted`], within one stage of the model, and writes no file. A device's
/// self-check that is under way is finished first.
pub fn sample_cancellable(
    config: &SampleConfig,
    cancel: &CancelToken,
    observe: impl FnMut(&Event),
) -> Result {
    cancel.watch(|| sample(config, observe))
}
