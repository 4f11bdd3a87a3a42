//! The files in a run's folders.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::config::{Pictures, TrainConfig};
use crate::error::{Error, Result};
use crate::files;
use crate::files::extension;

/// Files that systems and trainers leave among pictures.
const LITTER: [&str; 7] = ["db", "ini", "npz", "safetensors", "state", "lock", "toml"];

/// One folder's files, in the order of their names.
pub struct Listing {
    pub options: Pictures,
    pub files: Vec<PathBuf>,
    /// Those in the folder of masks, or of depth maps.
    pub masks: Vec<PathBuf>,
    /// Each picture's depth map, where a list names them.
    pub pairs: HashMap<PathBuf, PathBuf>,
}

impl Listing {
    /// Each of the run's folders but that of its class pictures. One that lies in another, as masks
    /// or samples may, is no part of it.
    pub fn all(config: &TrainConfig) -> Result<Vec<Self>> {
        let all = config.all_pictures();
        let named = &all[..all.len() - usize::from(config.class_folder().is_some())];
        if named.is_empty() {
            return Err(Error::input("no pictures are named", "add --data with their folder"));
        }
        let written =
            ["-samples", ".journal", ".report.html"].map(|own| files::beside(&config.out, own));
        let regularization = all.iter().filter(|own| own.regularization).map(|own| &own.folder);
        let apart =
            all.iter().flat_map(|own| own.masks.iter().chain(&own.depth).chain(&own.metadata));
        let apart = apart
            .chain(regularization)
            .chain(&written)
            .chain([&config.out])
            .chain(&config.saving.log);
        let apart: Vec<_> = apart.filter_map(|path| path.canonicalize().ok()).collect();
        let listing = |options: &Pictures| {
            let (options, masks) =
                (options.clone(), options.depth.as_ref().or(options.masks.as_ref()));
            if let Some(file) = options.depth.as_ref().filter(|own| own.is_file()) {
                let pairs: HashMap<_, _> =
                    super::depth::pairs(file, &options.folder)?.into_iter().collect();
                let mut files = Vec::from_iter(pairs.keys().cloned());
                files.sort_unstable();
                return Ok(Self { options, files, masks: Vec::new(), pairs });
            }
            let masks = masks.map(|masks| list(masks, &[])).transpose()?.unwrap_or_default();
            Ok(Self {
                files: list(&options.folder, &apart)?,
                options,
                masks,
                pairs: HashMap::new(),
            })
        };
        named.iter().map(listing).collect()
    }
}

/// The files in `folder` and below, but for hidden ones, litter, and what is in `except`.
fn list(folder: &Path, except: &[PathBuf]) -> Result<Vec<PathBuf>> {
    if folder.is_file() {
        return Err(Error::file(folder, "is a file", "give the folder that holds the pictures"));
    }
    let wanted = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_named = |own: &PathBuf| {
            entry.file_type().is_dir() || own.file_name() == Some(entry.file_name())
        };
        let is_excepted = |own: &PathBuf| {
            is_named(own) && entry.path().canonicalize().is_ok_and(|real| real == *own)
        };
        entry.depth() == 0
            || !(name.starts_with('.') || name == "__MACOSX" || except.iter().any(is_excepted))
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(folder).follow_links(true).into_iter().filter_entry(wanted) {
        match entry {
            Ok(entry)
                if entry.file_type().is_dir() || LITTER.contains(&&*extension(entry.path())) => {}
            // A path grows by doubling, and a copy of it has no room to spare.
            Ok(entry) => files.push(entry.path().to_owned()),
            // A link that leads nowhere is named later, as a file that cannot be read.
            Err(error)
                if error.depth() > 0
                    && error.path().is_some_and(|path| !path.exists() && path.is_symlink()) =>
            {
                files.extend(error.path().map(Into::into));
            }
            Err(error) => {
                let path = error.path().unwrap_or(folder).to_owned();
                return Err(Error::reading(&path, &error.into()));
            }
        }
    }
    files.sort_unstable();
    if files.is_empty() { Err(no_pictures(folder)) } else { Ok(files) }
}

pub fn no_pictures(folder: &Path) -> Error {
    Error::file(
        folder,
        "holds no pictures that can be used",
        "put JPEG, PNG, WebP, BMP or TIFF files in it",
    )
}

/// Files that go with a picture by their names without the extension.
pub struct Companions {
    /// By their folders, then their stems. Each has whether a picture took it.
    files: Vec<(PathBuf, bool)>,
}

impl Companions {
    pub fn new(files: Vec<PathBuf>) -> Self {
        let mut files: Vec<_> = files.into_iter().map(|file| (file, false)).collect();
        files.sort_by(|(a, _), (b, _)| stem(a).cmp(&stem(b)));
        Self { files }
    }

    /// The companion of `path` with the earliest of `extensions`, or with any if there are none.
    pub fn take(&mut self, path: &Path, extensions: &[String]) -> Option<&Path> {
        let first = self.files.partition_point(|(file, _)| stem(file) < stem(path));
        let alike = self.files[first..].iter_mut().take_while(|(file, _)| stem(file) == stem(path));
        let rank = |file: &Path| extensions.iter().position(|own| *own == extension(file));
        let fitting = alike.filter(|(file, _)| extensions.is_empty() || rank(file).is_some());
        let (file, taken) = fitting.min_by_key(|(file, _)| rank(file))?;
        *taken = true;
        Some(file)
    }

    pub fn left_over(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().filter(|(_, taken)| !taken).map(|(file, _)| &**file)
    }
}

fn stem(path: &Path) -> (Option<&std::ffi::OsStr>, Option<&std::ffi::OsStr>) {
    (path.parent().map(Path::as_os_str), path.file_stem())
}
