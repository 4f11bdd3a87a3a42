//! What a LoRA's metadata gives away of its training pictures, and what is safe to publish.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::alphas::PEFT_CONFIG;

pub type Metadata = BTreeMap<String, String>;

pub const TITLE: &str = "modelspec.title";
pub const TRIGGER: &str = "modelspec.trigger_phrase";
pub const THUMBNAIL: &str = "modelspec.thumbnail";

/// What tools need in order to load a LoRA, and to tell which model it is for.
const TECHNICAL: [&str; 19] = [
    "format",
    PEFT_CONFIG,
    "lorakiln_lora_version",
    "lorakiln_version",
    "ss_base_model_version",
    "ss_clip_skip",
    "ss_network_alpha",
    "ss_network_args",
    "ss_network_dim",
    "ss_network_module",
    "ss_resolution",
    "ss_v2",
    "ss_zero_terminal_snr",
    "modelspec.architecture",
    "modelspec.encoder_layer",
    "modelspec.implementation",
    "modelspec.prediction_type",
    "modelspec.resolution",
    "modelspec.sai_model_spec",
];

/// What an author writes for those who download it.
const PUBLIC: [&str; 6] = [
    TITLE,
    TRIGGER,
    "modelspec.author",
    "modelspec.description",
    "modelspec.license",
    "modelspec.usage_hint",
];

/// The captions and the folders that some entries name.
#[derive(Default)]
pub struct Private {
    /// Captions, or their parts between commas.
    pub captions: BTreeSet<String>,
    pub folders: BTreeSet<String>,
}

impl Private {
    /// Those in the entries of kohya's trainer, ai-toolkit and OneTrainer.
    pub fn of(metadata: &Metadata) -> Self {
        let mut private = Self::default();
        for (key, text) in metadata {
            private
                .gather(key, &serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into()));
        }
        private.captions.remove("");
        private.folders.remove("");
        private
    }

    fn gather(&mut self, key: &str, value: &Value) {
        let names = |table: &Value| {
            Vec::from_iter(table.as_object().into_iter().flat_map(|table| table.keys().cloned()))
        };
        match (key.trim_start_matches("ss_"), value) {
            ("tag_frequency", Value::Object(folders)) => {
                self.folders.extend(folders.keys().cloned());
                let tags = folders.values().flat_map(names);
                self.captions.extend(tags.map(|tag| tag.trim().to_owned()));
            }
            ("dataset_dirs" | "reg_dataset_dirs", _) => self.folders.extend(names(value)),
            ("image_dir" | "folder_path" | "path", Value::String(path)) => self
                .folders
                .extend(path.rsplit(['/', '\\']).find(|name| !name.is_empty()).map(Into::into)),
            ("class_tokens" | "prompt", Value::String(text)) => {
                _ = self.captions.insert(text.clone())
            }
            (_, Value::Object(table)) => {
                table.iter().for_each(|(key, value)| self.gather(key, value))
            }
            (_, Value::Array(list)) => list.iter().for_each(|value| self.gather("", value)),
            _ => {}
        }
    }
}

/// Whether an entry is one that tools need.
pub fn is_technical(key: &str) -> bool {
    TECHNICAL.contains(&key)
}

/// Whether it is one that an author writes.
pub fn is_public(key: &str) -> bool {
    PUBLIC.contains(&key)
}

/// Leaves only what is known to be harmless. What the author wrote goes too if it repeats a caption
/// or a folder's name that is not the trigger, and those entries are returned with what they repeat.
pub fn strip(metadata: &mut Metadata) -> Vec<(String, String)> {
    let Private { captions, folders } = Private::of(metadata);
    let trigger = metadata.get(TRIGGER).map_or(String::new(), |trigger| words(trigger));
    // kohya's folders have their repeats before their names.
    let folders = folders.into_iter().map(|name| match name.split_once('_') {
        Some((repeats, rest)) if repeats.parse::<usize>().is_ok() => rest.to_owned(),
        _ => name,
    });
    let private = captions.into_iter().chain(folders).map(|text| (words(&text), text));
    let private = Vec::from_iter(private.filter(|(words, _)| !trigger.contains(words)));

    let mut repeating = Vec::new();
    metadata.retain(|key, value| {
        if !is_public(key) {
            return is_technical(key) || [THUMBNAIL, "modelspec.date"].contains(&key.as_str());
        }
        let written = words(value);
        // A short text would be found within too many other words.
        let is_repeated = |(words, _): &&(String, String)| {
            words.len() > 1 && written.contains(if words.len() > 5 { words.trim() } else { words })
        };
        let repeated = private.iter().find(is_repeated);
        repeating.extend(repeated.map(|(_, text)| (key.clone(), text.clone())));
        repeated.is_none()
    });
    for key in ["ss_network_args", PEFT_CONFIG] {
        metadata.entry(key.into()).and_modify(remove_paths);
    }
    repeating
}

/// Takes out of a JSON object the paths on its trainer's machine: PEFT's model, and LyCORIS's preset.
fn remove_paths(text: &mut String) {
    let Ok(Value::Object(mut settings)) = serde_json::from_str(text) else { return };
    let count = settings.len();
    settings.retain(|key, value| {
        let is_file = key == "preset" && value.as_str().is_some_and(|name| name.contains('.'));
        !is_file && !key.ends_with("base_model_name_or_path")
    });
    if settings.len() < count {
        *text = Value::from(settings).to_string();
    }
}

/// A text's words in lower case, with a space before and after each.
fn words(text: &str) -> String {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.fold(" ".to_owned(), |all, word| all + &word.to_lowercase() + " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_trainers_captions_and_folders_are_found_and_stripped() {
        let entries = [
            ("ss_tag_frequency", r#"{"10_jane doe": {"sks": 3, " red hat": 1}}"#),
            (
                "ss_datasets",
                r#"[{"subsets": [{"image_dir": "C:\\me\\summer", "class_tokens": "woman"}]}]"#,
            ),
            ("ot_config", r#"{"concepts": [{"path": "/home/me/winter/"}]}"#),
            ("ss_training_comment", "anything"),
            ("ss_network_dim", "4"),
            (TRIGGER, "sks"),
            ("ss_network_args", r#"{"algo": "lokr", "preset": "/home/me/mine.toml"}"#),
            (TITLE, "SKS, a snowman"),
            ("modelspec.author", "SummerTime"),
            ("modelspec.description", "She wears a Red Hat."),
        ];
        let mut metadata = entries.map(|(key, value)| (key.into(), value.into())).into();
        let Private { captions, folders } = Private::of(&metadata);
        assert_eq!(Vec::from_iter(captions), ["red hat", "sks", "woman"]);
        assert_eq!(Vec::from_iter(folders), ["10_jane doe", "summer", "winter"]);
        let repeated = Vec::from_iter(strip(&mut metadata).into_iter().map(|(_, text)| text));
        assert_eq!(repeated, ["summer", "red hat"]);
        assert_eq!(
            Vec::from_iter(metadata.keys()),
            [TITLE, TRIGGER, "ss_network_args", "ss_network_dim"]
        );
        assert_eq!(metadata["ss_network_args"], r#"{"algo":"lokr"}"#);
    }
}
