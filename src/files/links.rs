//! Bounds a walk that follows links. Thirty folders that each link twice to the next hold no loop,
//! and a billion paths.

use std::collections::HashMap;
use std::path::PathBuf;

use walkdir::DirEntry;

use crate::error::{Error, Result};

const MAX_VISITS: usize = 1000;

/// How often one walk has come to each folder through a link.
#[derive(Default)]
pub struct LinkVisits(HashMap<PathBuf, usize>);

impl LinkVisits {
    /// Is to be given every folder that the walk enters.
    pub fn count(&mut self, entry: &DirEntry) -> Result {
        if !(entry.path_is_symlink() && entry.file_type().is_dir()) {
            return Ok(());
        }
        // Some of Windows' drives have no canonical paths, but a link's own target serves there.
        let target = entry.path().canonicalize().or_else(|_| entry.path().read_link());
        let target = target.map_err(|error| Error::reading(entry.path(), &error))?;
        let visits = self.0.entry(target.clone()).or_default();
        *visits += 1;
        if *visits <= MAX_VISITS {
            return Ok(());
        }
        Err(Error::file(
            entry.path().ancestors().nth(entry.depth()).unwrap_or(entry.path()),
            format!("has links that lead to `{}` in more than {MAX_VISITS} ways", target.display()),
            "remove the links that repeat a folder",
        ))
    }
}
