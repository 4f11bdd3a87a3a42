//! Reading text as people save it, and writing files so that no failure leaves half of one.

pub mod any_path;
mod links;
mod plain;
pub mod run;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use tempfile::NamedTempFile;

pub use self::links::LinkVisits;
pub use self::plain::{check_plain, guarding, open_plain, read_file_or_pipe, read_plain};
use crate::error::{Error, Result};
use crate::size::describe;
use crate::system;

/// Reads a file or a pipe of at most `max_bytes`, in whatever encoding it was saved.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    read_text_naming_encoding(path, max_bytes).map(|(text, _)| text)
}

/// The same, with the name of the encoding that was guessed if the file is not Unicode.
pub fn read_text_naming_encoding(
    path: &Path,
    max_bytes: u64,
) -> Result<(String, Option<&'static str>)> {
    let bytes = read_file_or_pipe(path, max_bytes)?;
    // A byte order mark overrules the guess.
    let (text, encoding, damaged) = guess_encoding(&bytes).decode(&bytes);
    if damaged || text.contains('\0') {
        return Err(Error::file(path, "is not plain text", "save it again as UTF-8"));
    }
    Ok((text.into(), (encoding.output_encoding() != UTF_8).then(|| encoding.name())))
}

/// What the user is told of `files` that are not Unicode.
pub fn guess_notice(files: &str, encoding: &str) -> String {
    format!("reading {files} as {encoding}, which is a guess; save in UTF-8 what comes out wrong")
}

pub fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    // The detector would say the same, but slowly.
    if str::from_utf8(bytes).is_ok() {
        return UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    detector.guess(None, Utf8Detection::Deny)
}

/// The extension of `path`, in lower case.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Fails if the disk of `folder` says that it has no room for `bytes`, which `what` will take.
pub fn check_disk_space(folder: &Path, bytes: u64, what: &str, remedy: &str) -> Result {
    // Some network drives say that they have no size at all.
    let stats = fs4::statvfs(folder).ok().filter(|stats| stats.total_space() > 0);
    let Some(free) = stats.map(|stats| stats.available_space()).filter(|free| *free < bytes) else {
        return Ok(());
    };
    let cause = format!(
        "is on a disk with {} free, and {what} will take {}",
        describe(free),
        describe(bytes)
    );
    Err(Error::file(folder, cause, format!("make room there, or {remedy}")))
}

/// Replaces the file at `path` atomically, by writing a draft beside it and renaming that.
pub fn write(path: &Path, bytes: &[u8]) -> Result {
    write_with(path, |file| file.write_all(bytes))
}

pub fn write_with(path: &Path, write: impl FnOnce(&mut fs::File) -> io::Result<()>) -> Result {
    let mut draft = draft(path)?;
    write(draft.as_file_mut())
        .and_then(|()| draft.as_file().sync_all())
        .map_err(|error| Error::writing(path, error))?;
    // tempfile's own `persist` knows neither Windows' long paths nor its files in use.
    system::rename(&draft.into_temp_path(), path).map_err(|error| Error::writing(path, error))
}

/// Fails now if [`write`] could not write `path` later, or if it is one of `inputs`.
pub fn check_writable(path: &Path, inputs: &[&Path]) -> Result {
    if path.is_dir() || path.file_name().is_none() {
        return Err(Error::file(path, "is a folder", "name a file to write"));
    }
    check_plain(path)?;
    if !folder(path).exists() {
        let cause =
            format!("cannot be written: the folder `{}` does not exist", folder(path).display());
        return Err(Error::file(path, cause, "create that folder, or choose another output"));
    }
    let real = path.canonicalize().ok();
    if real.is_some() && inputs.iter().any(|input| input.canonicalize().ok() == real) {
        return Err(Error::file(
            path,
            "is also an input, and would be overwritten",
            "choose another output",
        ));
    }
    draft(path).map(drop)
}

/// Fails if `path` is a file within one of the folders among `inputs`, such as a model's.
pub fn check_not_within(path: &Path, inputs: &[&Path]) -> Result {
    // A model in Hugging Face's cache is links to files elsewhere, so the folder is what counts.
    if path.exists() && inputs.iter().any(|input| is_within(folder(path), input)) {
        return Err(Error::file(
            path,
            "is also an input, and would be overwritten",
            "choose another output",
        ));
    }
    Ok(())
}

/// Whether `inner` is `outer` or lies in it, once links are followed.
pub fn is_within(inner: &Path, outer: &Path) -> bool {
    let both = inner.canonicalize().ok().zip(outer.canonicalize().ok());
    both.is_some_and(|(inner, outer)| inner.starts_with(outer))
}

/// Moves the file at `path` to the first free name of the form `name.old-1.extension`.
pub fn set_aside(path: &Path) -> Result<PathBuf> {
    let extension =
        path.extension().map(|extension| format!(".{}", extension.display())).unwrap_or_default();
    let mut names = (1..).map(|n| beside(path, &format!(".old-{n}{extension}")));
    let free = names.find(|name| !name.exists()).expect("numbers do not run out");
    system::rename(path, &free).map_err(|error| Error::writing(path, error))?;
    Ok(free)
}

/// `path` with `ending` in place of its extension.
pub fn beside(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(ending);
    path.with_file_name(name)
}

/// The folder for what can be computed again.
pub fn cache_folder() -> PathBuf {
    let default = || dirs::cache_dir().unwrap_or_else(env::temp_dir).join("lorakiln");
    env::var_os("LORAKILN_CACHE")
        .filter(|folder| !folder.is_empty())
        .map_or_else(default, PathBuf::from)
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Removes the drafts of `path` that killed processes left. Nobody may be writing to it now.
pub fn remove_drafts(path: &Path) {
    let files = fs::read_dir(folder(path)).into_iter().flatten().flatten();
    let prefix = draft_prefix(path);
    for file in files.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix)) {
        // A draft that cannot be removed only takes disk space.
        fs::remove_file(file.path()).ok();
    }
}

/// Writes a copy of the file `from` as [`write_with`] does.
pub fn copy(from: &Path, to: &Path) -> Result {
    write_with(to, |to| io::copy(&mut fs::File::open(from)?, to).map(drop))
}

/// Whether `path` still names the open `file`.
pub fn is_open_at(file: &fs::File, path: &Path) -> bool {
    let open = file.try_clone().and_then(same_file::Handle::from_file);
    path.is_file()
        && open.is_ok_and(|open| same_file::Handle::from_path(path).is_ok_and(|at| at == open))
}

/// A hidden file beside `path` that serves `purpose` for it. Its name is short however long that of
/// `path` is.
pub fn hidden(path: &Path, purpose: &str) -> PathBuf {
    let hash = short_hash(path.file_name().unwrap_or_default());
    path.with_file_name(format!(".lorakiln-{purpose}-{hash}"))
}

fn short_hash(name: &std::ffi::OsStr) -> String {
    blake3::hash(name.as_encoded_bytes()).to_hex()[..12].into()
}

fn draft_prefix(path: &Path) -> String {
    format!(".lorakiln-{}-", short_hash(path.file_name().unwrap_or_default()))
}

fn draft(path: &Path) -> Result<NamedTempFile> {
    // Unlike tempfile's own files, this one gets the usual permissions.
    let create = |draft: &Path| fs::File::create_new(draft);
    tempfile::Builder::new()
        .prefix(&draft_prefix(path))
        .make_in(folder(path), create)
        .map_err(|error| Error::writing(path, error.kind()))
}
