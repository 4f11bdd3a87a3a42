//! What the user has chosen for single pictures: to leave one out, or where to crop it.
//!
//! The choices are in a hidden file beside the pictures, so they hold for every run and move with
//! the folder. `docs/formats.md` has the format.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::reader::{Entry, Reader};
use super::tally::Tally;
use crate::config::Pictures;
use crate::error::{Error, Result};
use crate::files;

pub const NAME: &str = ".lorakiln-pictures.json";
/// What is said of a picture that was chosen to be left out.
pub const LEFT_OUT: &str = "is marked as left out in `.lorakiln-pictures.json`";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Choice {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub left_out: bool,
    /// Of all that is cut away, the share that goes from the left, and from the top. That holds
    /// at any resolution. `None` is the centre.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crop: Option<[f32; 2]>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    lorakiln_pictures_version: u64,
    /// By the names of their files.
    pictures: T,
}

type Choices = BTreeMap<String, Choice>;

impl Choice {
    fn is_sound(&self) -> bool {
        self.crop.iter().flatten().all(|share| (0.0..=1.0).contains(share))
    }
}

/// Where the choices about `pictures` would be.
pub fn files<'a>(pictures: impl IntoIterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
    let folders = BTreeSet::from_iter(pictures.into_iter().filter_map(|path| path.parent()));
    folders.into_iter().map(|folder| folder.join(NAME)).collect()
}

/// Takes the pictures that are left out from `entries`, and returns the crops of the others.
pub(super) fn apply(
    reader: &Reader,
    options: &Pictures,
    entries: &mut Vec<Entry>,
) -> Result<HashMap<PathBuf, [f32; 2]>> {
    let mut chosen = HashMap::new();
    for file in files(entries.iter().map(|entry| &entry.path)) {
        let located = |(name, choice)| (file.with_file_name(name), choice);
        chosen.extend(read(&file)?.into_iter().map(located));
    }
    let is_left_out = |entry: &mut Entry| chosen.get(&entry.path).is_some_and(|own| own.left_out);
    entries.extract_if(.., is_left_out).for_each(|entry| (reader.skip)(&entry.path, LEFT_OUT));
    Tally::of(chosen.keys().map(PathBuf::as_path).filter(|path| !path.exists())).report(
        &format!("pictures that `{NAME}` leaves out or crops are not there"),
        "; one that was renamed has lost that choice",
        reader.report,
    );

    let crops = chosen.into_iter().filter_map(|(path, choice)| Some((path, choice.crop?)));
    let mut crops = HashMap::from_iter(crops);
    if options.random_crop {
        Tally::of(crops.keys().map(PathBuf::as_path)).report(
            "pictures have a crop of their own",
            "; `pictures.random_crop` takes its place",
            reader.report,
        );
        crops.clear();
    }
    Ok(crops)
}

/// Changes what is chosen for `picture`, and forgets the pictures that are gone.
pub fn change(picture: &Path, change: impl FnOnce(&mut Choice)) -> Result {
    let file = picture.with_file_name(NAME);
    let mut pictures = read(&file)?;
    let name = picture.file_name().unwrap_or_default().to_string_lossy();
    let choice = pictures.entry(name.into()).or_default();
    change(choice);
    if !choice.is_sound() {
        return Err(Error::input("that crop is outside its picture", "give shares from 0 to 1"));
    }
    pictures
        .retain(|name, choice| *choice != Choice::default() && file.with_file_name(name).exists());
    if pictures.is_empty() {
        let removed = if file.exists() { fs::remove_file(&file) } else { Ok(()) };
        return removed.map_err(|error| Error::writing(&file, error));
    }
    let stored = Stored { lorakiln_pictures_version: VERSION, pictures };
    files::write(&file, &serde_json::to_vec_pretty(&stored).expect("choices are plain data"))
}

fn read(file: &Path) -> Result<Choices> {
    if !file.exists() {
        return Ok(Choices::new());
    }
    files::check_plain(file)?;
    let text = files::read_text(file, MAX_BYTES)?;
    let damaged = |cause: &dyn std::fmt::Display| {
        let remedy = "mend it, or delete it to train on every picture with its centre crop";
        Error::file(file, format!("cannot be used: {cause}"), remedy)
    };
    let outline: Stored<serde::de::IgnoredAny> =
        serde_json::from_str(&text).map_err(|error| damaged(&error))?;
    if outline.lorakiln_pictures_version > VERSION {
        return Err(Error::file(file, "was written by a newer lorakiln", "use that version"));
    }
    let stored: Stored<Choices> = serde_json::from_str(&text).map_err(|error| damaged(&error))?;
    match stored.pictures.iter().find(|(_, choice)| !choice.is_sound()) {
        Some((name, _)) => Err(damaged(&format!("the crop of `{name}` is not from 0 to 1"))),
        None => Ok(stored.pictures),
    }
}
