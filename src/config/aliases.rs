//! The earlier names of settings, which go on working.

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// Each setting's earlier dotted key, and its present one.
const ALIASES: &[(&str, &str)] = &[
    ("optimizer.largest_norm", "optimizer.max_grad_norm"),
    ("optimizer.average", "optimizer.ema_decay"),
    ("optimizer.adafactor.least_scale", "optimizer.adafactor.min_parameter_scale"),
    ("schedule.warm_up", "schedule.warmup"),
    ("schedule.final_share", "schedule.final_lr_ratio"),
    ("loss.knee", "loss.huber_c"),
    ("loss.knee_scale", "loss.huber_scale"),
    ("loss.knee_schedule", "loss.huber_schedule"),
    ("loss.prior_weight", "loss.prior_loss_weight"),
    ("loss.input_noise", "loss.input_perturbation"),
    ("loss.random_input_noise", "loss.random_input_perturbation"),
    ("loss.v_like_noise", "loss.scale_v_pred_loss"),
    ("loss.random_offset", "loss.random_noise_offset"),
    ("loss.adaptive_offset", "loss.adaptive_noise_scale"),
    ("loss.multires_levels", "loss.multires_iterations"),
    ("pictures.least_side", "pictures.min_bucket_side"),
    ("pictures.most_side", "pictures.max_bucket_side"),
    ("pictures.side_step", "pictures.bucket_step"),
    ("pictures.keep_mark", "pictures.keep_tags_separator"),
    ("pictures.inner_separator", "pictures.secondary_separator"),
    ("saving.bare", "saving.minimal_metadata"),
    ("held_out.share", "held_out.fraction"),
];

/// The present form of a dotted key.
pub fn present(key: &str) -> &str {
    ALIASES.iter().find(|(earlier, _)| *earlier == key).map_or(key, |(_, present)| present)
}

/// The form that a dotted key had when it was first released.
pub fn earliest(key: &str) -> &str {
    ALIASES.iter().find(|(_, present)| *present == key).map_or(key, |(earlier, _)| earlier)
}

/// Gives each key of a config's tables its present name. `group` is the dotted key of `table`.
pub fn rename(group: &str, table: &mut Map<String, Value>) -> Result {
    let dotted =
        |name: &str| if group.is_empty() { name.into() } else { format!("{group}.{name}") };
    for name in Vec::from_iter(table.keys().cloned()) {
        let key = dotted(&name);
        match (&*key, &mut table[&name]) {
            ("folders", Value::Array(folders)) => {
                for folder in folders.iter_mut().filter_map(Value::as_object_mut) {
                    rename("pictures", folder)?;
                }
            }
            (_, Value::Object(inner)) => rename(&key, inner)?,
            _ if present(&key) != key => {
                let value = table.remove(&name).expect("it is one of the table's keys");
                let new_name = &present(&key)[key.len() - name.len()..];
                if table.insert(new_name.into(), value).is_some() {
                    return Err(Error::input(
                        format!(
                            "`{key}` and `{}` are one setting, and both are given",
                            present(&key)
                        ),
                        format!("leave `{name}` out"),
                    ));
                }
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{TrainConfig, native};

    /// A program may have stored a config through serde, which knows only the fields' own aliases.
    #[test]
    fn each_alias_is_also_that_of_its_field() {
        let config = native::tree(&TrainConfig::new("", "", ""));
        for (earlier, present) in ALIASES {
            let (group, name) = earlier.rsplit_once('.').unwrap();
            let mut both = config.clone();
            let value = config.pointer(&native::pointer(present)).unwrap().clone();
            both.pointer_mut(&native::pointer(group)).unwrap()[name] = value;
            let error = serde_json::from_value::<TrainConfig>(both).unwrap_err();
            assert!(error.to_string().starts_with("duplicate field"), "{earlier}: {error}");
        }
    }
}
