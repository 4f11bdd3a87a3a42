//! What a folder holds, for choosing a model or pictures.

use std::fs;
use std::path::Path;

use serde::Serialize;

use super::folders::Folders;
use super::http::HttpResult;
use crate::containers::folder;
use crate::data::picture;
use crate::error::Error;
use crate::files::extension;

const WEIGHTS: [&str; 6] = ["safetensors", "sft", "ckpt", "gguf", "pt", "bin"];

#[derive(Default, Serialize)]
pub struct Contents {
    /// `None` for the list of the named folders.
    path: Option<String>,
    parent: Option<String>,
    /// A count by the files' names, without the subfolders.
    pictures: usize,
    entries: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    path: String,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Folder,
    /// A folder that is a model.
    Diffusers,
    Weights,
    Picture,
}

/// Pictures are always counted, and are listed too if `with_pictures`.
pub fn list(folders: &Folders, path: Option<String>, with_pictures: bool) -> HttpResult<Contents> {
    let text = |path: &Path| path.display().to_string();
    let entry = |name, path: &Path| {
        let kind = match path.is_dir() {
            true if folders.holds(path) && folder::index(path).is_some() => Kind::Diffusers,
            true => Kind::Folder,
            false => WEIGHTS.contains(&&*extension(path)).then_some(Kind::Weights)?,
        };
        Some(Entry { name, path: text(path), kind })
    };
    let Some(path) = path.filter(|path| !path.is_empty()) else {
        let entries = folders.all().filter_map(|path| entry(text(path), path)).collect();
        return Ok(Contents { entries, ..Contents::default() });
    };
    let folder = folders.confine(path)?;
    let mut contents = Contents {
        path: Some(text(&folder)),
        parent: folder.parent().filter(|parent| folders.holds(parent)).map(text),
        ..Contents::default()
    };
    for file in fs::read_dir(&folder).map_err(|error| Error::reading(&folder, &error))?.flatten() {
        let name = file.file_name().to_string_lossy().into_owned();
        let path = file.path();
        if picture::EXTENSIONS.contains(&&*extension(&path)) && !path.is_dir() {
            contents.pictures += 1;
            if with_pictures && !name.starts_with('.') {
                contents.entries.push(Entry { name, path: text(&path), kind: Kind::Picture });
            }
        } else if !name.starts_with('.') {
            contents.entries.extend(entry(name, &path));
        }
    }
    contents.entries.sort_by_cached_key(|entry| (entry.kind, entry.name.to_lowercase()));
    Ok(contents)
}
