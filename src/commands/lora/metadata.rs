//! Edits a LoRA's header. Its tensors stay byte for byte.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use image::DynamicImage;

use super::output::inherited;
use super::{Listener, Output};
use crate::checkpoint::lora::private::{self, Metadata, THUMBNAIL, TRIGGER};
use crate::checkpoint::lora::{self, hashes};
use crate::containers::{Safetensors, TensorFile};
use crate::data::picture;
use crate::error::{Error, Result};
use crate::families::detect;

/// The longest side of a thumbnail, as Stability's model spec advises.
const THUMBNAIL_SIDE: u32 = 256;

/// These are made in their order.
pub struct Edits {
    pub strips: bool,
    /// An empty value removes its entry.
    pub entries: Vec<(String, String)>,
    pub thumbnail: Option<PathBuf>,
}

pub fn read_metadata(name: &Path, listener: Listener) -> Result<Metadata> {
    Ok(open(&lora::locate(name, listener.report)?)?.all_metadata())
}

pub fn edit_metadata(name: &Path, edits: &Edits, output: &Output, listener: Listener) -> Result {
    let path = lora::locate(name, listener.report)?;
    output.check(&Vec::from_iter(
        [&path].into_iter().chain(&edits.thumbnail).map(PathBuf::as_path),
    ))?;
    let file = open(&path)?;
    if file.metadata(hashes::TENSOR_HASH).is_some_and(|hash| hash != hashes::tensor_hash(&file)) {
        listener.notice(format!(
            "the tensors of `{}` do not match the hash that it was saved with; the result has their true hash",
            path.display()
        ));
    }

    let mut metadata = inherited(&file)?;
    if edits.strips {
        strip(&mut metadata, edits, listener);
    }
    for (key, value) in &edits.entries {
        set(&mut metadata, key, value, listener)?;
    }
    if let Some(path) = &edits.thumbnail {
        metadata.insert(THUMBNAIL.into(), thumbnail(path)?);
    }
    if metadata.keys().any(|key| key.starts_with("modelspec.")) {
        metadata.entry("modelspec.sai_model_spec".into()).or_insert("1.0.1".into());
    }

    let tensors = file.copies();
    if let Some(key) = file.keys().find(|key| file.copy(key).is_none()) {
        let cause = format!("holds `{key}` in a type that safetensors lacks");
        return Err(Error::file(&path, cause, "use its .safetensors version"));
    }
    let unhashed = match file.container() {
        "safetensors" => Safetensors::in_order(tensors, &Metadata::new()),
        _ => Safetensors::new(tensors, &Metadata::new()),
    };
    let (edited, _) =
        hashes::with_hashes(unhashed, metadata).map_err(|error| Error::reading(&path, &error))?;
    output.write(&edited, listener)
}

fn open(path: &Path) -> Result<TensorFile> {
    let file = lora::open(path)?;
    match detect::is_adapter(&file) {
        true => Ok(file),
        false => Err(Error::file(path, "is not a LoRA", "`lorakiln inspect` says what it is")),
    }
}

fn strip(metadata: &mut Metadata, edits: &Edits, listener: Listener) {
    let is_set_again = |key: &str| edits.entries.iter().any(|(set, _)| set == key);
    for (key, repeated) in private::strip(metadata) {
        if !is_set_again(&key) {
            listener.notice(format!(
                "`{key}` is removed too, as it repeats \"{repeated}\" from the captions or the folders; --set {key}=TEXT writes another"
            ));
        }
    }
    if let Some(trigger) = metadata.get(TRIGGER).filter(|_| !is_set_again(TRIGGER)) {
        listener.notice(format!(
            "the trigger \"{trigger}\" stays, as those who download the LoRA need it; --set {TRIGGER}= removes it"
        ));
    }
}

fn set(metadata: &mut Metadata, key: &str, value: &str, listener: Listener) -> Result {
    if hashes::is_hash(key) {
        return Err(Error::input(
            format!("`{key}` cannot be set, as it is computed from the file"),
            "leave it out",
        ));
    }
    if private::is_public(&format!("modelspec.{key}")) {
        listener.notice(format!("other tools read `modelspec.{key}`, and not `{key}`"));
    }
    if !value.is_empty() {
        metadata.insert(key.into(), value.into());
    } else if metadata.remove(key).is_none() {
        listener.notice(format!("there is no `{key}` to remove"));
    }
    Ok(())
}

/// As a data URI. It is encoded afresh, so it has nothing of the picture's own metadata.
fn thumbnail(path: &Path) -> Result<String> {
    let picture = picture::open(path)
        .map_err(|flaw| Error::file(path, flaw, "give another picture as --thumbnail"))?;
    let side = THUMBNAIL_SIDE.min(picture.width().max(picture.height()));
    let small = DynamicImage::from(picture).thumbnail(side, side).into_rgb8();
    Ok(format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(picture::jpeg(&small))))
}
