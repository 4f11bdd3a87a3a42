//! Trains LoRAs for Stable Diffusion and FLUX on any vendor's GPU, or on the CPU. Memory changes how
//! fast a run is, never whether it finishes or what it learns.
//!
//! [`plan()`] says where a run would go, [`train()`] runs it, and [`sample()`] draws with its LoRA.
//! A program should call [`enable_worker_process`] first, so that its runs survive a lost device.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use lorakiln::{DeviceName, Event, SampleConfig, TrainConfig};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let (lora, png) = (folder.path().join("me.safetensors"), folder.path().join("me.png"));
//! let mut run = TrainConfig::new("examples/doodle/model", "examples/doodle/subject", &lora);
//! run.steps = Some(4);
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
//! (picture.lora, picture.hardware) = (Some(lora), run.hardware);
//! lorakiln::sample(&picture, |_| ())?;
//! assert!(png.exists());
//! # Ok::<(), lorakiln::Error>(())
//! ```

#![warn(missing_docs)]

mod cli;
mod commands;
mod config;
mod data;
mod device;
mod error;
mod event;
mod files;
mod helper;
mod layers;
mod memory;
mod models;
mod pipeline;
mod random;
mod sample;
mod serve;
mod system;
#[cfg(test)]
mod testing;
mod train;
mod weights;

use std::cell::RefCell;
use std::ops::ControlFlow;

#[doc(hidden)]
pub use cli::run_command_line;
pub use config::{
    AdapterOptions, DeviceName, Fallback, FlowOptions, Hardware, ModelOptions, Naming, Precision,
    Prediction, Quantize, SampleConfig, Sampler, Timesteps, TrainConfig,
};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Forecast, Outcome, Unit};
pub use helper::enable_worker_process;

/// Trains a LoRA, or resumes the run that `config` describes.
///
/// `observe` gets each event. If it breaks, the run is saved and ends with
/// [`ErrorKind::Interrupted`]. See [`enable_worker_process`] for which failures a run survives.
pub fn train(
    config: &TrainConfig,
    mut observe: impl FnMut(&Event) -> ControlFlow<()>,
) -> Result<Outcome> {
    train::supervise(
        config,
        &mut |event| event.map_or(ControlFlow::Continue(()), &mut observe),
        None,
    )
}

/// Says where [`train()`] would run and in how much memory, reading only headers.
///
/// [`Hardware::vram`] and [`Hardware::ram`] may be more than there is, to plan for another machine.
pub fn plan(config: &TrainConfig, observe: impl FnMut(&Event)) -> Result<Forecast> {
    let observe = RefCell::new(observe);
    commands::plan::forecast(config, &|event| observe.borrow_mut()(&event))
}

/// Draws one picture and writes it as a PNG file.
pub fn sample(config: &SampleConfig, observe: impl FnMut(&Event)) -> Result {
    let observe = RefCell::new(observe);
    commands::sample::run(config, &|event| observe.borrow_mut()(&event))
}
