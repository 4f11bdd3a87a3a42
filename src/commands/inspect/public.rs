//! What someone who downloads a LoRA will see of it.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::checkpoint::lora::hashes;
use crate::checkpoint::lora::private::{Private, THUMBNAIL, TITLE, TRIGGER};
use crate::containers::TensorFile;

#[derive(Debug, Serialize)]
pub struct Public {
    pub title: Option<String>,
    pub author: Option<String>,
    pub description: Option<String>,
    pub license: Option<String>,
    pub date: Option<String>,
    pub trigger: Option<String>,
    pub has_thumbnail: bool,
    pub hashes: Hashes,
    /// The captions, or their parts between commas, that its metadata holds.
    pub captions: BTreeSet<String>,
    pub folders: BTreeSet<String>,
}

/// Civitai's AutoV2 is the first 10 digits of the file's, and its AutoV3 the first 12 of the tensors'.
#[derive(Debug, Serialize)]
pub struct Hashes {
    pub file_sha256: String,
    pub tensors_sha256: String,
}

impl Public {
    pub fn of(file: &TensorFile) -> Self {
        let entry = |key: &str| file.metadata(key).map(String::from);
        let Private { captions, folders } = Private::of(&file.all_metadata());
        Self {
            title: entry(TITLE).or(entry("ss_output_name")),
            author: entry("modelspec.author"),
            description: entry("modelspec.description"),
            license: entry("modelspec.license"),
            date: entry("modelspec.date"),
            trigger: entry(TRIGGER),
            has_thumbnail: file.metadata(THUMBNAIL).is_some(),
            hashes: Hashes {
                file_sha256: hashes::file_hash(file, |_| ()),
                tensors_sha256: hashes::tensor_hash(file),
            },
            captions,
            folders,
        }
    }
}
