//! The files in a run's folders.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::config::{Pictures, TrainConfig};
use crate::error::{Error, Result};
use crate::files::run::{ENDINGS, RunFiles};
use crate::files::{LinkVisits, extension};

/// Files that systems and trainers leave among pictures.
const IGNORED_EXTENSIONS: [&str; 7] = ["db", "ini", "npz", "safetensors", "state", "lock", "toml"];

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
    /// Lists each of the run's folders but that of its class pictures. Masks, samples and the like
    /// are left out where they lie inside a folder of pictures.
    pub fn all(config: &TrainConfig) -> Result<Vec<Self>> {
        let all = config.all_pictures();
        let named = &all[..all.len() - usize::from(config.class_folder().is_some())];
        if named.is_empty() {
            return Err(Error::input("no pictures are named", "add --data with their folder"));
        }

        let run = RunFiles::of(&config.out);
        let runs = run.asides().chain([run.clone()]);
        let outputs = Vec::from_iter(runs.flat_map(|run| ENDINGS.map(|ending| run.with(ending))));
        let mut excluded = vec![&config.out];
        excluded.extend(&outputs);
        excluded.extend(&config.saving.log);
        for options in &all {
            excluded.extend(&options.masks);
            excluded.extend(&options.depth);
            excluded.extend(&options.metadata);
            excluded.extend(options.regularization.then_some(&options.folder));
        }
        let excluded: Vec<_> =
            excluded.iter().filter_map(|path| path.canonicalize().ok()).collect();

        named.iter().map(|options| Self::new(options.clone(), &excluded)).collect()
    }

    fn new(options: Pictures, excluded: &[PathBuf]) -> Result<Self> {
        if let Some(file) = options.depth.as_ref().filter(|path| path.is_file()) {
            let pairs = HashMap::from_iter(super::depth::pairs(file, &options.folder)?);
            let mut files = Vec::from_iter(pairs.keys().cloned());
            files.sort_unstable();
            return Ok(Self { options, files, masks: Vec::new(), pairs });
        }

        let masks = match options.depth.as_ref().or(options.masks.as_ref()) {
            Some(folder) => list(folder, &[])?,
            None => Vec::new(),
        };
        let files = list(&options.folder, excluded)?;
        Ok(Self { options, files, masks, pairs: HashMap::new() })
    }
}

/// The files in `folder` and below, but for hidden, ignored and `excluded` ones.
fn list(folder: &Path, excluded: &[PathBuf]) -> Result<Vec<PathBuf>> {
    if folder.is_file() {
        return Err(Error::file(folder, "is a file", "give the folder that holds the pictures"));
    }
    let wanted = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let may_match = |path: &PathBuf| {
            entry.file_type().is_dir() || path.file_name() == Some(entry.file_name())
        };
        let is_excluded = |path: &PathBuf| {
            may_match(path) && entry.path().canonicalize().is_ok_and(|real| real == *path)
        };
        entry.depth() == 0
            || !(name.starts_with('.') || name == "__MACOSX" || excluded.iter().any(is_excluded))
    };

    let mut files = Vec::new();
    let mut links = LinkVisits::default();
    for entry in WalkDir::new(folder).follow_links(true).into_iter().filter_entry(wanted) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => links.count(&entry)?,
            Ok(entry) if IGNORED_EXTENSIONS.contains(&&*extension(entry.path())) => {}
            // Copied, as the entry's own path has spare capacity that would stay allocated.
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

/// Files such as captions and masks, which belong to the picture that has the same stem.
pub struct Sidecars {
    /// By their folders, then their stems. Each has whether a picture took it.
    files: Vec<(PathBuf, bool)>,
}

impl Sidecars {
    pub fn new(files: Vec<PathBuf>) -> Self {
        let mut files: Vec<_> = files.into_iter().map(|file| (file, false)).collect();
        files.sort_by(|(a, _), (b, _)| stem(a).cmp(&stem(b)));
        Self { files }
    }

    /// The sidecar of `path` with the earliest of `extensions`, or with any if there are none.
    pub fn take(&mut self, path: &Path, extensions: &[String]) -> Option<&Path> {
        let first = self.files.partition_point(|(file, _)| stem(file) < stem(path));
        let alike = self.files[first..].iter_mut().take_while(|(file, _)| stem(file) == stem(path));
        let rank = |file: &Path| extensions.iter().position(|known| *known == extension(file));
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
