//! Finds the pictures in a folder, with their captions and buckets.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::buckets::{Buckets, covering};
use super::{Size, caption, picture};
use crate::config::{TrainConfig, any_path};
use crate::error::{Error, Result};
use crate::event::Event;

/// Files that systems and other trainers leave among pictures.
const LITTER: [&str; 7] = ["db", "ini", "npz", "safetensors", "state", "lock", "toml"];
/// In order of precedence.
const CAPTIONS: [&str; 2] = ["txt", "caption"];

/// One picture.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub caption: String,
    /// How often it is seen in an epoch.
    pub repeats: usize,
    pub size: Size,
    pub bucket: Size,
    /// A hash of the file, once [`Dataset::verify`] has read it.
    pub digest: [u8; 32],
}

impl Item {
    /// The picture as the trainer sees it: [H, W, 3] in −1…1.
    pub fn pixels(&self) -> Result<Vec<f32>> {
        let bytes = fs::read(&self.path).map_err(|error| Error::reading(&self.path, &error))?;
        let decoded = (blake3::hash(&bytes) == self.digest).then(|| picture::decode(&bytes).ok());
        let decoded = decoded.flatten().ok_or_else(|| {
            Error::file(&self.path, "changed while the run was starting", "run the command again")
        })?;
        Ok(picture::fit(&decoded, self.bucket))
    }

    /// The pixels cut from its top and from its left, once it is scaled to cover its bucket.
    pub fn crop(&self) -> Size {
        let scaled = covering(self.size, self.bucket);
        [0, 1].map(|axis| scaled[axis].saturating_sub(self.bucket[axis]) / 2)
    }
}

/// The pictures of a run, in the order of their names. It is never empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dataset {
    pub items: Vec<Item>,
}

impl Dataset {
    /// Reads captions and the pictures' headers. Each file that is left out is reported.
    pub fn scan(
        files: Vec<PathBuf>,
        config: &TrainConfig,
        buckets: &Buckets,
        report: &dyn Fn(Event),
    ) -> Result<Self> {
        let (captions, others): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|path| CAPTIONS.contains(&&*extension(path)));
        let captions: HashMap<_, _> = captions
            .into_iter()
            .map(|path| ((path.with_extension(""), extension(&path)), path))
            .collect();

        let mut items = Vec::new();
        let mut bare = Vec::new();
        for (path, size) in
            others.par_iter().map(|path| (path, picture::measure(path))).collect::<Vec<_>>()
        {
            let Ok(size) = size.map_err(|flaw| report(left_out(path, &flaw))) else { continue };
            let file = CAPTIONS
                .iter()
                .find_map(|kind| captions.get(&(path.with_extension(""), (*kind).to_owned())));
            let lines = file.map(|file| caption::lines(file)).transpose()?.unwrap_or_default();
            if let (Some(file), 2..) = (file, lines.len()) {
                report(Event::notice(format!(
                    "only the first of the {} lines in `{}` is the caption",
                    lines.len(),
                    file.display()
                )));
            }
            let (repeats, folder_text) = numbered_folder(path, &config.data).unzip();
            let text = lines
                .first()
                .map(String::as_str)
                .or(folder_text.filter(|text| !text.is_empty()))
                .or(config.caption.as_deref());
            bare.extend(text.is_none().then_some(path));
            let caption = caption::triggered(
                text.unwrap_or_default(),
                config.trigger.as_deref().unwrap_or_default().trim(),
            );
            items.push(Item {
                path: path.clone(),
                caption,
                repeats: repeats.unwrap_or(1),
                size,
                bucket: buckets.nearest(size),
                digest: [0; 32],
            });
        }
        if let Some(first) = bare.first() {
            let (count, all, first) = (bare.len(), items.len(), first.display());
            report(Event::notice(format!(
                "{count} of {all} pictures have no caption, such as `{first}`; add .txt files, or use --caption"
            )));
        }
        Self::unless_empty(items, &config.data)
    }

    /// Hashes every picture, and decodes those that are not `known`. Damaged ones are left out.
    /// An error from `go_on` ends the work.
    pub fn verify(
        &self,
        folder: &Path,
        known: impl Fn(&Item) -> bool,
        report: &dyn Fn(Event),
        go_on: impl Fn() -> Result,
    ) -> Result<Self> {
        let (mut sound, total) = (Vec::new(), self.items.len());
        for (index, mut item) in self.items.iter().cloned().enumerate() {
            go_on()?;
            let bytes = fs::read(&item.path).map_err(|error| Error::reading(&item.path, &error))?;
            item.digest = blake3::hash(&bytes).into();
            match if known(&item) { Ok(()) } else { picture::decode(&bytes).map(drop) } {
                Ok(()) => sound.push(item),
                Err(flaw) => report(left_out(&item.path, &flaw)),
            }
            report(Event::progress("reading pictures", index + 1, total));
        }
        Self::unless_empty(sound, folder)
    }

    /// Pictures in an epoch, with their repeats.
    pub fn epoch_len(&self) -> usize {
        self.items.iter().map(|item| item.repeats).sum()
    }

    pub fn buckets(&self) -> Vec<Size> {
        let mut sizes: Vec<_> = self.items.iter().map(|item| item.bucket).collect();
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    fn unless_empty(items: Vec<Item>, folder: &Path) -> Result<Self> {
        if items.is_empty() { Err(no_pictures(folder)) } else { Ok(Self { items }) }
    }
}

/// The files in `folder` and below, but for hidden ones, litter, and the folder `except`.
pub fn list(folder: &Path, except: &Path) -> Result<Vec<PathBuf>> {
    let except = except.canonicalize().ok();
    if folder.is_file() {
        return Err(Error::file(folder, "is a file", "give the folder that holds the pictures"));
    }
    let wanted = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let excepted = entry.file_type().is_dir()
            && except.is_some()
            && entry.path().canonicalize().ok() == except;
        entry.depth() == 0 || !(name.starts_with('.') || name == "__MACOSX" || excepted)
    };
    let mut files = Vec::new();
    for entry in
        WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(wanted)
    {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(folder).to_owned();
            Error::reading(&path, &error.into())
        })?;
        if entry.file_type().is_file() && !LITTER.contains(&&*extension(entry.path())) {
            files.push(entry.into_path());
        }
    }
    if files.is_empty() { Err(no_pictures(folder)) } else { Ok(files) }
}

/// The repeats and the text of a subfolder named in kohya's way, such as `10_sks dog`. Years and
/// dates, as in `2024_holiday`, are not repeats.
fn numbered_folder<'a>(picture: &'a Path, root: &Path) -> Option<(usize, &'a str)> {
    let first = picture.strip_prefix(root).ok()?.parent()?.iter().next()?;
    let (repeats, text) = first.to_str()?.split_once('_')?;
    Some((repeats.parse().ok().filter(|repeats| (1..=1000).contains(repeats))?, text.trim()))
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn no_pictures(folder: &Path) -> Error {
    Error::file(
        folder,
        "holds no pictures that can be used",
        "put JPEG, PNG, WebP or BMP files in it",
    )
}

fn left_out(path: &Path, flaw: &str) -> Event {
    Event::notice(format!("leaving out `{}`, which {flaw}", path.display()))
}
