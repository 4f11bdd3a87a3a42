//! Writing files so that no failure leaves half of one.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use tempfile::NamedTempFile;

use crate::error::{Error, Result};

/// Replaces the file at `path` all at once.
pub fn write(path: &Path, bytes: &[u8]) -> Result {
    write_with(path, |file| file.write_all(bytes))
}

pub fn write_with(path: &Path, write: impl FnOnce(&mut fs::File) -> io::Result<()>) -> Result {
    let mut draft = draft(path)?;
    write(draft.as_file_mut())
        .and_then(|()| draft.as_file().sync_all())
        .map_err(|error| Error::writing(path, error))?;
    draft.persist(path).map_err(|error| Error::writing(path, error.error))?;
    Ok(())
}

/// Fails now if [`write`] could not write `path` later, or if it is one of `inputs`.
pub fn check_writable(path: &Path, inputs: &[&Path]) -> Result {
    if path.is_dir() || path.file_name().is_none() {
        return Err(Error::file(path, "is a folder", "name a file to write"));
    }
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

/// Moves the file at `path` to the first free name of the form `name.old-1.extension`.
pub fn set_aside(path: &Path) -> Result<PathBuf> {
    let extension =
        path.extension().map(|extension| format!(".{}", extension.display())).unwrap_or_default();
    let mut names = (1..).map(|n| beside(path, &format!(".old-{n}{extension}")));
    let free = names.find(|name| !name.exists()).expect("numbers do not run out");
    fs::rename(path, &free).map_err(|error| Error::writing(&free, error))?;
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
    let usual = || dirs::cache_dir().unwrap_or_else(env::temp_dir).join("lorakiln");
    env::var_os("LORAKILN_CACHE")
        .filter(|folder| !folder.is_empty())
        .map_or_else(usual, PathBuf::from)
}

pub fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn draft(path: &Path) -> Result<NamedTempFile> {
    // Unlike tempfile's own files, this one gets the usual permissions.
    let create = |draft: &Path| fs::File::create_new(draft);
    tempfile::Builder::new()
        .prefix(".lorakiln-")
        .make_in(folder(path), create)
        .map_err(|error| Error::writing(path, error.kind()))
}
