//! What the first release read otherwise in another trainer's config, so that its runs can resume.
//!
//! A run state of version 2 does not hold its config. The readers therefore make each correction
//! through [`TrainConfig::correct`], which remembers how to take it back.

use serde_json::Value;

use super::{TrainConfig, native};

/// One setting that a correction changed.
#[derive(Clone, Debug)]
pub struct Correction {
    /// A JSON pointer into the config.
    place: String,
    released: Value,
    corrected: Value,
}

impl TrainConfig {
    /// Makes a `change` that the first release did not make, in a config that it accepted.
    pub(crate) fn correct(&mut self, change: impl FnOnce(&mut Self)) {
        let before = self.as_value();
        change(self);
        let after = self.as_value();
        list_changes(String::new(), before, after, &mut self.corrections);
    }

    /// Records what the first release made of the whole command: its flags over the file's config
    /// as it was read then. That is surer than telling a flag from a correction by its value.
    pub(crate) fn set_released(&mut self, released: Self) {
        self.released = Some(Box::new(released.as_released().unwrap_or(released)));
    }

    /// The config without its corrections, if it has any. A setting that was changed again since,
    /// as by a flag, stays.
    pub(crate) fn as_released(&self) -> Option<Self> {
        if let Some(released) = &self.released {
            return native::with_learned(self, released);
        }
        self.corrections.first()?;
        let mut config = self.as_value();
        for Correction { place, released, corrected } in self.corrections.iter().rev() {
            if let Some(value) = config.pointer_mut(place).filter(|value| *value == corrected) {
                *value = released.clone();
            }
        }
        Some(Self { given: self.given.clone(), ..serde_json::from_value(config).ok()? })
    }

    fn as_value(&self) -> Value {
        serde_json::to_value(self).unwrap_or_default()
    }
}

fn list_changes(place: String, before: Value, after: Value, changes: &mut Vec<Correction>) {
    match (before, after) {
        (before, after) if before == after => {}
        (Value::Object(mut before), Value::Object(after)) => {
            for (key, after) in after {
                let before = before.remove(&key).unwrap_or_default();
                list_changes(format!("{place}/{key}"), before, after, changes);
            }
        }
        (Value::Array(before), Value::Array(after))
            if before.len() == after.len() && after.iter().all(Value::is_object) =>
        {
            for (index, (before, after)) in before.into_iter().zip(after).enumerate() {
                list_changes(format!("{place}/{index}"), before, after, changes);
            }
        }
        (released, corrected) => changes.push(Correction { place, released, corrected }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Pictures;

    #[test]
    fn corrections_are_taken_back_unless_a_flag_has_replaced_them() {
        let mut config = TrainConfig::new("model", "pictures", "out");
        assert!(config.as_released().is_none());
        config.alpha = Some(1.0);
        config.folders.push(Pictures::default());
        config.correct(|config| {
            config.alpha = None;
            config.loss.timesteps = [700, 1000];
            config.folders[0].flip = true;
        });
        config.loss.timesteps = [0, 500];
        config.folders[0].repeats = 3;

        let released = config.as_released().unwrap();
        assert_eq!((released.alpha, released.loss.timesteps), (Some(1.0), [0, 500]));
        assert_eq!((released.folders[0].flip, released.folders[0].repeats), (false, 3));

        // A flag may also give the very value of a correction.
        config.set_released(TrainConfig { alpha: None, ..released });
        assert_eq!(config.as_released().unwrap().alpha, None);
    }
}
