//! kohya's `--resume`, which lorakiln does not need, as the same command again resumes a run.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use serde_json::Value;

use super::flags::Flags;
use super::settings::{Settings, as_text, is_neutral};
use crate::config::{TrainConfig, spelling};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;

pub(super) const FLAG: &str = "resume";
const AUTOMATIC: &str =
    "resuming is automatic: the same command again resumes a run, with or without --resume";
/// Values that ask for the run's own last state, and name no other.
const LATEST: [&str; 6] = ["true", "yes", "1", "latest", "last", "auto"];

/// The values of `--resume` on a command line.
pub struct Resume(Vec<Value>);

impl Resume {
    /// Takes the flag out of kohya's, so that it does not bring kohya's defaults. With `--ignore
    /// resume` it stays among them, as stored runs were started so and must keep their settings.
    pub fn take(flags: &mut Flags, ignore: &[String]) -> Self {
        if flags.has(FLAG) && ignore.iter().any(|key| key.trim_start_matches('-') == FLAG) {
            return Self(vec![true.into()]);
        }
        let taken = flags.given.extract_if(.., |(name, _)| name == FLAG);
        let values: Vec<_> = taken.map(|(_, value)| value).collect();
        flags.unsets_resume = values.last().is_some_and(is_neutral);
        Self(values)
    }

    /// Says that the flag is needless, or refuses a state that is not this run's.
    pub fn explain(self, config: &TrainConfig, report: &dyn Fn(Event)) -> Result {
        let absolute = |path: &Path| std::path::absolute(path).ok();
        let known = [config.out.clone(), files::run::RunFiles::of(&config.out).state()];
        for value in self.0.iter().filter(|value| names_state(value)) {
            let path = spelling::path(&as_text(value));
            if known.iter().all(|known| absolute(known) != absolute(&path)) {
                return Err(Error::input(
                    format!(
                        "--resume cannot go on from `{}`: lorakiln resumes only its own state, beside --out",
                        path.display()
                    ),
                    "leave --resume out, as the same command again resumes automatically; to go on from another run, give its LoRA as --from-lora",
                ));
            }
        }
        if !self.0.is_empty() {
            report(Event::notice(AUTOMATIC));
        }
        Ok(())
    }
}

/// Reads `resume` in a config.
pub(super) fn read(settings: &mut Settings) {
    match settings.take(FLAG) {
        Some(value) if names_state(&value) => settings.fail(Error::input(
            format!(
                "`resume` names `{}`, and lorakiln cannot read another trainer's state",
                as_text(&value)
            ),
            "add --ignore resume, and --from-lora with that run's LoRA to go on from it; lorakiln resumes its own runs automatically",
        )),
        Some(value) if !is_neutral(&value) => settings.remark(AUTOMATIC),
        _ => {}
    }
}

/// Whether the word after `--resume` may be its value, and is not a short flag, the command, or a
/// config. `earlier` are lorakiln's own words before it.
pub(super) fn may_be_value(word: &OsStr, earlier: &[OsString]) -> bool {
    let is_command = |word: &OsStr| ["train", "plan", "data"].iter().any(|name| word == *name);
    let path = Path::new(word);
    let is_saved =
        ["state", "safetensors", "ckpt", "pt", "bin"].contains(&&*files::extension(path));
    let is_ours = word.as_encoded_bytes().starts_with(b"-")
        || is_command(word) && !earlier.iter().any(|word| is_command(word))
        || path.exists() && !path.is_dir() && !is_saved;
    !is_ours
}

fn names_state(value: &Value) -> bool {
    !is_neutral(value) && !LATEST.contains(&&*as_text(value).to_lowercase())
}
