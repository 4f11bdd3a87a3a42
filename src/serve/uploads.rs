//! Takes files from the browser. Each goes straight to the disk, and none replaces another.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use oxhttp::model::{Body, StatusCode};
use serde::Serialize;
use walkdir::WalkDir;

use super::browse::{CONFIGS, WEIGHTS};
use super::folders::Folders;
use super::http::{HttpResult, Refusal};
use crate::commands::data::relative_name;
use crate::data::{archive, caption, choices, is_picture, picture};
use crate::error::{Error, Result};
use crate::size::describe;
use crate::{files, system};

const MAX_TEXT_BYTES: u64 = 64 << 20;
const MAX_PICTURE_BYTES: u64 = 1 << 30;
const MAX_ZIP_BYTES: u64 = 32 << 30;
const MAX_WEIGHTS_BYTES: u64 = 128 << 30;
const MAX_DEPTH: usize = 16;
const TABLES: [&str; 2] = ["csv", "jsonl"];

/// What became of one file.
#[derive(Serialize)]
pub struct Arrival {
    /// Within the folder, as it was sent.
    name: String,
    /// Its name there now. `None` if it was not taken.
    stored: Option<String>,
    /// False if the folder had the same file already.
    is_new: bool,
    cause: Option<String>,
}

/// Stores `body` as `name` in `folder`, which may be new. A zip file is unpacked there.
pub fn receive(
    folders: &Folders,
    folder: &str,
    name: &str,
    body: &mut Body,
) -> HttpResult<Vec<Arrival>> {
    let folder = folders.confine(folder)?;
    let relative = archive::enclosed(&name.replace('\\', "/"));
    let relative = relative.filter(|path| path.file_name().is_some()).ok_or_else(|| {
        Error::input(format!("`{name}` is not a name within a folder"), "rename the file")
    })?;
    let limit = limit(&relative).map_err(|cause| Error::file(&relative, cause, "leave it out"))?;
    let Some(len) = body.len() else {
        let message = "the upload does not say how long it is";
        return Err(Refusal::new(StatusCode::LENGTH_REQUIRED, message, "send a Content-Length"));
    };
    if len > limit {
        let message = format!("`{name}` is larger than such a file may be, {}", describe(limit));
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message, "send a smaller file"));
    }

    if folder.is_file() {
        let remedy = "name a folder in its place, or leave the field empty to get a new one";
        return Err(Error::file(&folder, "is a file, so nothing can be added to it", remedy).into());
    }
    folders.confine(folder.join(&relative))?;
    fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
    files::check_disk_space(&folder, len, "the upload", "choose a folder on another disk")?;
    // It is hidden, so that nothing reads half a file, and it goes if the upload breaks off.
    let scratch = tempfile::Builder::new().prefix(".lorakiln-upload-").tempdir_in(&folder);
    let scratch = scratch.map_err(|error| Error::writing(&folder, error))?;
    let draft = scratch.path().join(relative.file_name().unwrap_or_default());
    let write = |mut file: File| io::copy(body, &mut file).and_then(|_| file.sync_all());
    File::create(&draft).and_then(write).map_err(|error| match error.raw_os_error() {
        Some(_) => Error::writing(&relative, error),
        None => Error::file(&relative, "broke off on its way here", "add it again"),
    })?;

    let mut target = Target { folders, folder: &folder, renamed: HashMap::new() };
    if !archive::is_zip(&draft) {
        return Ok(vec![target.take(&draft, &relative)]);
    }
    let unpacked = target.unpack(&draft, relative.parent().unwrap_or(Path::new("")));
    // The user knows nothing of where it waited.
    let hidden = scratch.path().join("").display().to_string();
    let reword =
        |error: Error| Error::input(error.to_string().replace(&hidden, ""), error.remedy());
    Ok(unpacked.map_err(reword)?)
}

/// By extension, the most bytes that a file may have. No other kind is taken.
pub fn limits() -> BTreeMap<&'static str, u64> {
    let kinds: [(&[&str], u64); 6] = [
        (&picture::EXTENSIONS, MAX_PICTURE_BYTES),
        (&caption::EXTENSIONS, MAX_TEXT_BYTES),
        (&TABLES, MAX_TEXT_BYTES),
        (&CONFIGS, MAX_TEXT_BYTES),
        (&WEIGHTS, MAX_WEIGHTS_BYTES),
        (&["zip"], MAX_ZIP_BYTES),
    ];
    kinds.iter().flat_map(|(all, limit)| all.iter().map(|extension| (*extension, *limit))).collect()
}

/// The limit for a file of this name, or why it is not taken.
fn limit(name: &Path) -> Result<u64, String> {
    if archive::is_in_hiding(name) {
        return Err("is hidden".into());
    }
    if name.iter().count() > MAX_DEPTH {
        return Err(format!("is more than {MAX_DEPTH} folders deep"));
    }
    let limit = limits().get(&*files::extension(name)).copied();
    limit.ok_or_else(|| "is no picture, caption, config, zip file or file of weights".into())
}

struct Target<'a> {
    folders: &'a Folders,
    folder: &'a Path,
    /// For each picture that had to take another name, that name. Both are there with their
    /// extensions and without, as a caption's name may start with either.
    renamed: HashMap<PathBuf, PathBuf>,
}

impl Target<'_> {
    fn unpack(&mut self, zip: &Path, within: &Path) -> Result<Vec<Arrival>> {
        let mut flaws = Vec::new();
        let root = archive::unpack(zip, files::folder(zip), &mut flaws)?;
        let entries = WalkDir::new(&root).sort_by_file_name().into_iter().flatten();
        let files = entries.filter(|entry| entry.file_type().is_file());
        let mut paths = Vec::from_iter(files.map(walkdir::DirEntry::into_path));
        // A caption follows its picture to another name.
        paths.sort_by_key(|path| !is_picture(path));

        let refused = |(path, cause): (PathBuf, String)| Arrival {
            name: relative_name(&path, files::folder(zip)),
            stored: None,
            is_new: false,
            cause: Some(cause),
        };
        let mut arrivals = Vec::from_iter(flaws.into_iter().map(refused));
        for path in paths {
            arrivals
                .push(self.take(&path, &within.join(path.strip_prefix(&root).unwrap_or(&path))));
        }
        Ok(arrivals)
    }

    fn take(&mut self, draft: &Path, name: &Path) -> Arrival {
        let shown = |path: &Path| relative_name(path, Path::new(""));
        let (stored, is_new, cause) = match self.store(draft, name) {
            Ok((stored, is_new)) => (Some(shown(&stored)), is_new, None),
            Err(cause) => (None, false, Some(cause)),
        };
        Arrival { name: shown(name), stored, is_new, cause }
    }

    /// Returns the name that it has got, and whether it is new there.
    fn store(&mut self, draft: &Path, name: &Path) -> Result<(PathBuf, bool), String> {
        let limit = limit(name)?;
        if draft.metadata().is_ok_and(|file| file.len() > limit) {
            return Err(format!("is larger than such a file may be, {}", describe(limit)));
        }
        if is_picture(name) {
            return self.store_picture(draft, name);
        }
        let is_beside = |picture: &PathBuf| picture.parent() == name.parent();
        if name.ends_with(choices::NAME) && self.renamed.keys().any(is_beside) {
            return Err("names pictures that had to take other names".into());
        }
        let stem = files::beside(name, "");
        let stem = self.renamed.get(&stem).unwrap_or(&stem);
        let stored = stem.with_added_extension(name.extension().unwrap_or_default());
        let is_new = self.place(draft, &stored, true)?;
        Ok((stored, is_new.ok_or("has the name of another file, which stays as it is")?))
    }

    /// It gets a number if another picture has its name, whatever the extension, as the two would
    /// share a caption.
    fn store_picture(&mut self, draft: &Path, name: &Path) -> Result<(PathBuf, bool), String> {
        let own = files::beside(name, "");
        let numbered = (2..).map(|number| files::beside(name, &format!("-{number}")));
        for stem in [own.clone()].into_iter().chain(numbered) {
            let has = |extension: &str| {
                let spellings = [extension.into(), extension.to_uppercase()];
                spellings
                    .iter()
                    .any(|end| self.folder.join(&stem).with_added_extension(end).exists())
            };
            // Under its own name, a caption that is there already may be meant for it.
            let is_taken = picture::EXTENSIONS.into_iter().any(has)
                || stem != own && caption::EXTENSIONS.into_iter().any(has);
            let stored = stem.with_added_extension(name.extension().unwrap_or_default());
            let Some(is_new) = self.place(draft, &stored, !is_taken)? else { continue };
            if stem != own {
                self.renamed.extend([(own, stem), (name.into(), stored.clone())]);
            }
            return Ok((stored, is_new));
        }
        unreachable!("numbers do not run out")
    }

    /// Whether the file is new under `name`, or was there already. `None` if it cannot have that name.
    fn place(&self, draft: &Path, name: &Path, may_add: bool) -> Result<Option<bool>, String> {
        let path = self.folders.confine(self.folder.join(name));
        let path = path.map_err(|_| "would lie outside the folders that the server may use")?;
        let unwritten = |error| format!("cannot be written: {error}");
        if may_add && move_new(draft, &path).map_err(unwritten)? {
            return Ok(Some(true));
        }
        Ok(are_equal(draft, &path).then_some(false))
    }
}

/// Returns false if the name is taken.
fn move_new(from: &Path, to: &Path) -> io::Result<bool> {
    fs::create_dir_all(files::folder(to))?;
    // A rename would replace what is there, so the name is claimed first.
    match File::create_new(to) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(false),
        claimed => drop(claimed?),
    }
    system::rename(from, to).inspect_err(|_| _ = fs::remove_file(to)).map(|()| true)
}

fn are_equal(a: &Path, b: &Path) -> bool {
    let len = |path: &Path| path.metadata().ok().map(|file| file.len());
    let hash = |path: &Path| {
        Some(blake3::Hasher::new().update_reader(files::open_plain(path).ok()?).ok()?.finalize())
    };
    len(a) == len(b) && hash(a).is_some_and(|own| Some(own) == hash(b))
}
