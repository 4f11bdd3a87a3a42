//! The files in a run's folders.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::byproducts::is_picture;
use super::picture::Flaw;
use super::{archive, metadata};
use crate::config::{Pictures, Subfolders, TrainConfig};
use crate::error::{Error, Result};
use crate::files::run::{ENDINGS, RunFiles};
use crate::files::{self, LinkVisits, extension};

/// Files that systems and trainers leave among pictures.
const IGNORED_EXTENSIONS: [&str; 7] = ["db", "ini", "npz", "safetensors", "state", "lock", "toml"];

/// One folder's files, in the order of their names.
#[derive(Default)]
pub struct Listing {
    /// A zip file is replaced here by the folder that it was unpacked to, and a list of pictures by
    /// the folder that it lies in.
    pub options: Pictures,
    pub files: Vec<PathBuf>,
    /// Those in the folder of masks, or of depth maps.
    pub masks: Vec<PathBuf>,
    /// Those in each folder of references.
    pub references: Vec<Vec<PathBuf>>,
    /// Whether the model takes no references, so that those which a table names go unused.
    pub ignores_references: bool,
    /// Each picture's depth map, where a list names them.
    pub pairs: HashMap<PathBuf, PathBuf>,
    /// What could not be listed, such as a link that leads back or an empty folder.
    pub flaws: Vec<(PathBuf, Flaw)>,
}

impl Listing {
    /// Lists each of the run's folders but that of its class pictures. Masks, references, samples
    /// and the like are left out where they lie inside a folder of pictures.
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
            excluded.extend(&options.references);
            excluded.extend(&options.metadata);
            excluded.extend(options.regularization.then_some(&options.folder));
        }
        let excluded: Vec<_> =
            excluded.iter().filter_map(|path| path.canonicalize().ok()).collect();

        let listings = named.iter().map(|options| Self::new(options.clone(), &excluded));
        let listings = listings.collect::<Result<Vec<_>>>()?;
        let mut learned = listings.iter().filter(|listing| !listing.options.regularization);
        match named.iter().find(|options| !options.regularization) {
            Some(first) if learned.all(|listing| listing.files.is_empty()) => {
                Err(no_pictures(&first.folder))
            }
            _ => Ok(listings),
        }
    }

    /// The files in and below `folder` that are named as pictures are, whatever they are for.
    pub fn pictures_in(folder: &Path, skip: &dyn Fn(&Path, &str)) -> Result<Vec<PathBuf>> {
        let mut flaws = Vec::new();
        let mut files = list(folder, &[], &mut flaws)?;
        files.retain(|path| is_picture(path));
        flaws.iter().for_each(|(path, flaw)| skip(path, flaw));
        Ok(files)
    }

    fn new(mut options: Pictures, excluded: &[PathBuf]) -> Result<Self> {
        let mut flaws = Vec::new();
        let folders = [Some(&mut options.folder), options.masks.as_mut(), options.depth.as_mut()];
        let folders = folders.into_iter().flatten().chain(&mut options.references);
        for folder in folders.filter(|path| archive::is_zip(path)) {
            *folder = archive::unpack(folder, &files::cache_folder(), &mut flaws)?;
        }
        if let Some(file) = options.depth.as_ref().filter(|path| path.is_file()) {
            let pairs = HashMap::from_iter(super::depth::pairs(file, &options.folder)?);
            let mut files = Vec::from_iter(pairs.keys().cloned());
            files.sort_unstable();
            return Ok(Self { options, files, pairs, flaws, ..Self::default() });
        }

        let mut masks = Vec::new();
        if let Some(folder) = options.depth.as_ref().or(options.masks.as_ref()) {
            masks = list(folder, &[], &mut flaws)?;
            if masks.is_empty() {
                return Err(no_pictures(folder));
            }
        }
        let references = list_references(&options, excluded, &mut flaws)?;
        let files = match is_list(&options.folder) {
            true => take_list(&mut options)?,
            false => list(&options.folder, excluded, &mut flaws)?,
        };
        flaws.sort_unstable();
        Ok(Self { options, files, masks, references, flaws, ..Self::default() })
    }
}

/// Whether `path` is a file that lists pictures, and stands for a folder of them.
pub fn is_list(path: &Path) -> bool {
    extension(path) == "jsonl" && path.is_file()
}

/// The pictures in the list that is given as a folder. It becomes that folder's metadata.
fn take_list(options: &mut Pictures) -> Result<Vec<PathBuf>> {
    let list = options.folder.clone();
    if options.metadata.is_some() {
        return Err(Error::file(&list, "lists the pictures itself", "leave `metadata` out"));
    }
    options.folder = files::folder(&list).into();
    options.subfolders = Subfolders::Plain;
    let pictures = metadata::pictures(&list, options)?;
    options.metadata = Some(list);
    Ok(pictures)
}

/// The files in each folder of references. The folder of pictures may lie inside one.
fn list_references(
    options: &Pictures,
    excluded: &[PathBuf],
    flaws: &mut Vec<(PathBuf, Flaw)>,
) -> Result<Vec<Vec<PathBuf>>> {
    let excluded = Vec::from_iter(excluded.iter().cloned().chain(options.folder.canonicalize()));
    let mut all = Vec::new();
    for (place, folder) in options.references.iter().enumerate() {
        let is_same = |other: &PathBuf| same_file::is_same_file(folder, other).unwrap_or(false);
        if is_same(&options.folder) {
            let remedy = "move the references to a folder of their own, which may lie inside it";
            return Err(Error::file(
                folder,
                "is given for the pictures and for their references",
                remedy,
            ));
        }
        if options.references[..place].iter().any(is_same) {
            return Err(Error::file(folder, "is given twice as --references", "give it once"));
        }
        let files = list(folder, &excluded, flaws)?;
        if files.is_empty() {
            return Err(no_pictures(folder));
        }
        all.push(files);
    }
    Ok(all)
}

/// Whether a file or a folder of this name is the system's own.
pub fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}

/// The files in `folder` and below, but for hidden, ignored and `excluded` ones.
fn list(
    folder: &Path,
    excluded: &[PathBuf],
    flaws: &mut Vec<(PathBuf, Flaw)>,
) -> Result<Vec<PathBuf>> {
    const LOOP: &str = "is a link to a folder that it lies in";
    if folder.is_file() {
        let remedy = "give the folder or the zip file that holds the pictures";
        return Err(Error::file(folder, "is a file", remedy));
    }
    let wanted = |entry: &DirEntry| {
        let may_match = |path: &PathBuf| {
            entry.file_type().is_dir() || path.file_name() == Some(entry.file_name())
        };
        let is_excluded = |path: &PathBuf| {
            may_match(path) && entry.path().canonicalize().is_ok_and(|real| real == *path)
        };
        entry.depth() == 0 || !(is_hidden(entry.file_name()) || excluded.iter().any(is_excluded))
    };

    let mut files = Vec::new();
    let mut links = LinkVisits::default();
    let mut entries = WalkDir::new(folder).follow_links(true).into_iter().filter_entry(wanted);
    while let Some(entry) = entries.next() {
        match entry {
            Ok(entry) if entry.depth() == 0 && entry.file_type().is_dir() => {}
            // The walk itself would first go through all that lies beside the folder.
            Ok(entry) if entry.path_is_symlink() && files::is_within(folder, entry.path()) => {
                entries.skip_current_dir();
                flaws.push((entry.into_path(), LOOP.into()));
            }
            Ok(entry) if entry.file_type().is_dir() => {
                links.count(&entry)?;
                if is_empty(entry.path()) {
                    flaws.push((entry.into_path(), "is an empty folder".into()));
                }
            }
            Ok(entry) if IGNORED_EXTENSIONS.contains(&&*extension(entry.path())) => {}
            // Copied, as the entry's own path has spare capacity that would stay allocated.
            Ok(entry) => files.push(entry.path().to_owned()),
            Err(error) => {
                let path = error.path().unwrap_or(folder).to_owned();
                let flaw = match error.io_error() {
                    _ if error.depth() == 0 => return Err(Error::reading(&path, &error.into())),
                    _ if path.file_name().is_some_and(is_hidden) => continue,
                    None => LOOP.into(),
                    Some(_) if path.is_symlink() && !path.exists() => {
                        "is a link that leads nowhere".into()
                    }
                    Some(error) => format!("cannot be read: {error}"),
                };
                flaws.push((path, flaw));
            }
        }
    }
    files.sort_unstable();
    Ok(files)
}

fn is_empty(folder: &Path) -> bool {
    let entries = folder.read_dir();
    entries.is_ok_and(|entries| entries.flatten().all(|entry| is_hidden(&entry.file_name())))
}

pub fn no_pictures(folder: &Path) -> Error {
    Error::file(
        folder,
        "holds no pictures that can be used",
        "put pictures in it, such as JPEG, PNG or WebP files",
    )
}

/// Files such as captions and masks, which belong to the picture that has the same stem.
pub struct Sidecars {
    /// By their folders, then their stems.
    files: Vec<PathBuf>,
}

impl Sidecars {
    pub fn new(mut files: Vec<PathBuf>) -> Self {
        files.sort_by(|a, b| stem(a).cmp(&stem(b)));
        Self { files }
    }

    /// The sidecar of `path` with the earliest of `extensions`, or with any if there are none.
    pub fn find(&self, path: &Path, extensions: &[impl AsRef<str>]) -> Option<&Path> {
        let first = self.files.partition_point(|file| stem(file) < stem(path));
        let alike = self.files[first..].iter().take_while(|file| stem(file) == stem(path));
        let rank =
            |file: &Path| extensions.iter().position(|known| known.as_ref() == extension(file));
        let fitting = alike.filter(|file| extensions.is_empty() || rank(file).is_some());
        fitting.min_by_key(|file| rank(file)).map(PathBuf::as_path)
    }
}

fn stem(path: &Path) -> (Option<&OsStr>, Option<&OsStr>) {
    (path.parent().map(Path::as_os_str), path.file_stem())
}
