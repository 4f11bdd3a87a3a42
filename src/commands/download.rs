//! Fetches all that a run would fetch of its model.

use std::path::{Path, PathBuf};

use crate::checkpoint::hub::{self, Hub};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::config::{BaseLora, ModelOptions};
use crate::error::{Error, Result};
use crate::event::Event;

/// Returns the model's file or folder.
pub fn run(
    model: &Path,
    options: &ModelOptions,
    loras: &[BaseLora],
    report: &dyn Fn(Event),
) -> Result<PathBuf> {
    let checkpoint = Checkpoint::open_weights(model, options, report)?;
    // Its other parts may be fetched by a command of their own.
    match Checkpoint::open_offline(model, options, &|_| ()) {
        Ok(whole) => _ = Tokenizer::of(&whole, report)?,
        Err(error) => report(Event::notice(format!("{error}; to train it, {}", error.remedy()))),
    }
    for BaseLora { file, .. } in loras.iter().filter(|lora| !lora.file.exists()) {
        let (id, name) = hub::lora_id(file).ok_or_else(|| {
            Error::file(file, "is neither a file nor a Hugging Face id", "give OWNER/NAME/FILE")
        })?;
        Hub::from_environment().fetch_lora(id, name, report)?;
    }
    Ok(checkpoint.path)
}
