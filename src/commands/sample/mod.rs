//! One picture from a prompt, or a sheet of them.

mod batch;
pub mod grid;
mod parameters;
pub mod runs;
mod settings;
mod sheet;

use std::path::{Path, PathBuf};

use image::RgbImage;

pub use self::batch::draw;
use self::parameters::Parameters;
pub use self::settings::read_noise;
use crate::config::SampleConfig;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::{cancel, files};

pub fn run(config: &SampleConfig, report: &dyn Fn(Event)) -> Result {
    check_out(&config.out, config)?;
    let mut parameters = Parameters::new(report);
    draw(std::slice::from_ref(config), report, &mut |drawn| {
        let text = parameters.of(&drawn)?;
        cancel::check()?;
        write(&config.out, &drawn.picture, &text, report)
    })
}

/// Fails now if a PNG could not be written at `out`, or if that is one of the files of `config`.
fn check_out(out: &Path, config: &SampleConfig) -> Result {
    let mut inputs = config.model_options.files();
    inputs.extend(settings::loras(config).map(|lora| lora.file));
    inputs.extend(
        [&config.model].into_iter().chain(&config.noise).chain(&config.references).cloned(),
    );
    files::check_writable(out, &Vec::from_iter(inputs.iter().map(PathBuf::as_path)))?;
    if files::extension(out) != "png" {
        return Err(Error::file(out, "is not the name of a PNG file", "end it in .png"));
    }
    Ok(())
}

/// Writes the command's result, and says if it replaces a picture.
fn write(out: &Path, picture: &RgbImage, parameters: &str, report: &dyn Fn(Event)) -> Result {
    let replaces = out.exists();
    parameters::write_png(out, picture, parameters)?;
    if replaces {
        report(Event::notice(format!("the earlier `{}` was replaced", out.display())));
    }
    report(Event::Saved { path: out.into() });
    Ok(())
}
