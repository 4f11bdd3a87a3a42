//! Detects which trainer a config file is for, and reads it.

use std::path::Path;

use serde_json::Map;

use super::foreign::{Flags, Swap};
use super::train::TrainConfig;
use super::{document, foreign, in_file, native};
use crate::error::{Error, Result};
use crate::event::Event;

/// Where a run's settings come from, before lorakiln's flags override them.
#[derive(Default)]
pub struct Sources<'a> {
    pub file: Option<&'a Path>,
    /// kohya's flags, which override the file.
    pub flags: Flags,
    /// The settings of another trainer that `--ignore` leaves out.
    pub ignore: &'a [String],
}

impl Sources<'_> {
    pub fn read(self, report: &dyn Fn(Event)) -> Result<TrainConfig> {
        let (mut config, _) = self.read_with_swap(report)?;
        std::mem::take(&mut config.parts).complete(&mut config, report);
        Ok(config)
    }

    /// Also says whether kohya's flags have brought kohya's defaults to a command of lorakiln's.
    pub fn read_with_swap(self, report: &dyn Fn(Event)) -> Result<(TrainConfig, Option<Swap>)> {
        let Self { file, mut flags, ignore } = self;
        let named = flags.take_path("config_file").map(|path| {
            // kohya's flag may leave the extension out.
            let whole = path.with_added_extension("toml");
            if !path.exists() && whole.exists() { whole } else { path }
        });
        let path = match (file, &named) {
            (Some(_), Some(_)) => {
                return Err(Error::input("two configs are named", "leave out --config_file"));
            }
            _ => file.or(named.as_deref()),
        };

        let read = |path| document::read_with_sections(path, |text| report(Event::notice(text)));
        let (tree, sections) = path.map(read).transpose()?.unzip();
        let table = match tree.map(serde_json::from_value::<Map<_, _>>) {
            Some(Ok(table)) if !table.is_empty() => table,
            Some(_) => {
                return Err(Error::file(
                    path.unwrap_or(Path::new("")),
                    "holds no settings",
                    "give a training config",
                ));
            }
            None => Map::new(),
        };

        let is_kohya = foreign::is_gui(&table) || foreign::is_kohya(&table);
        let is_job = table.contains_key("job") || table.contains_key("config") && table.len() <= 3;
        let has_process = table.get("config").is_some_and(|job| job.get("process").is_some());
        let is_toolkit = is_job && (has_process || !is_kohya);
        let is_onetrainer = foreign::is_onetrainer(&table);
        let is_native = !is_toolkit && !is_kohya && !is_onetrainer && native::recognizes(&table)
            || path.is_none() && flags.is_empty();
        let swap = Swap::find(&table, &flags, ignore);
        let config = if (is_native || is_toolkit || is_onetrainer) && !flags.is_empty() {
            Err(Error::input(
                "kohya's flags go only with kohya's configs",
                "use lorakiln's flags, or --set",
            ))
        } else if is_native && !ignore.is_empty() {
            Err(Error::input("--ignore is for another trainer's settings", "leave it out"))
        } else if is_native {
            native::read(table)
        } else if is_toolkit {
            foreign::toolkit(table, ignore, report)
        } else if let (true, Some(path)) = (is_onetrainer, path) {
            foreign::onetrainer(table, path, ignore, report)
        } else {
            foreign::kohya(table, &sections.unwrap_or_default(), flags, ignore, report)
        };

        let checked = config.and_then(|config| config.check_settings().map(|()| (config, swap)));
        checked.map_err(|error| match path {
            Some(path) => in_file(path, error),
            None => error,
        })
    }
}

impl TrainConfig {
    /// Applies one `KEY=VALUE`, as `--set` does. A key under `pictures` holds for every folder.
    ///
    /// ```
    /// let mut run = lorakiln::TrainConfig::new("model", "pictures", "me.safetensors");
    /// run.set("loss.min_snr=5")?;
    /// assert_eq!(run.loss.min_snr, Some(5.0));
    /// # Ok::<(), lorakiln::Error>(())
    /// ```
    pub fn set(&mut self, setting: &str) -> Result {
        *self = native::set(self.clone(), setting)?;
        Ok(())
    }

    /// Every setting that has a value, as a config file that [`Self::open`] reads.
    pub fn to_toml(&self) -> String {
        native::print(self)
    }

    /// Reads a config of lorakiln's, of kohya's trainer or its GUI, of ai-toolkit or of OneTrainer.
    ///
    /// `observe` is told of each foreign setting that is needless here. One that would change the
    /// result and cannot be honoured is an error.
    pub fn open(path: impl AsRef<Path>, observe: impl FnMut(&Event)) -> Result<Self> {
        let observe = std::cell::RefCell::new(observe);
        Sources { file: Some(path.as_ref()), ..Sources::default() }
            .read(&|event| observe.borrow_mut()(&event))
    }
}
