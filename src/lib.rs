//! Trains LoRAs for Stable Diffusion and FLUX on any vendor's GPU, or on the CPU. Memory changes how
//! fast a run is, never whether it finishes or what it learns.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! lorakiln::enable_worker_process();
//! let mut config = lorakiln::TrainConfig::new("sd15.safetensors", "photos", "me.safetensors");
//! config.trigger = Some("sks".into());
//! lorakiln::train(&config, |event| {
//!     if let lorakiln::Event::Step { step, loss, .. } = event {
//!         println!("step {step}: loss {loss:.4}");
//!     }
//!     ControlFlow::Continue(())
//! })?;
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
mod layers;
mod memory;
mod models;
mod pipeline;
mod random;
mod sample;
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
pub use train::enable_worker_process;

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
