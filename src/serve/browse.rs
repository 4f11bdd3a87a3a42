//! What a folder holds, for choosing a model or pictures.

use std::fs;
use std::path::Path;

use serde::Serialize;
use walkdir::{DirEntry, WalkDir};

use super::folders::Folders;
use super::http::HttpResult;
use crate::containers::folder;
use crate::data::{is_hidden, is_picture};
use crate::error::Error;
use crate::files::extension;

pub const WEIGHTS: [&str; 6] = ["safetensors", "sft", "ckpt", "gguf", "pt", "bin"];
pub const CONFIGS: [&str; 4] = ["toml", "json", "yaml", "yml"];
/// Other files that a setting may name.
const OTHERS: [&str; 4] = ["txt", "jsonl", "zip", "state"];
/// The entries of subfolders that are looked at for a count.
const MAX_COUNTED: usize = 50_000;

#[derive(Default, Serialize)]
pub struct Contents {
    /// `None` for the list of the named folders.
    path: Option<String>,
    parent: Option<String>,
    /// A count by the files' names, without the subfolders.
    pictures: usize,
    /// The same in the subfolders, and whether those hold more than were counted.
    pictures_below: usize,
    has_more_below: bool,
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
    Config,
    Other,
}

/// What is listed beside folders and weights. Pictures are always counted.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub pictures: bool,
    /// Configs, lists and the like.
    pub files: bool,
}

pub fn list(folders: &Folders, path: Option<String>, wanted: Wanted) -> HttpResult<Contents> {
    let text = |path: &Path| path.display().to_string();
    let entry = |name, path: &Path| {
        let kind = match path.is_dir() {
            true if folders.holds(path) && folder::index(path).is_some() => Kind::Diffusers,
            true => Kind::Folder,
            false if WEIGHTS.contains(&&*extension(path)) => Kind::Weights,
            false if wanted.files && CONFIGS.contains(&&*extension(path)) => Kind::Config,
            false if wanted.files && OTHERS.contains(&&*extension(path)) => Kind::Other,
            false => return None,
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
        if is_hidden(name.as_ref()) {
            continue;
        }
        if is_picture(&path) && !path.is_dir() {
            contents.pictures += 1;
            if wanted.pictures {
                contents.entries.push(Entry { name, path: text(&path), kind: Kind::Picture });
            }
        } else {
            contents.entries.extend(entry(name, &path));
        }
    }

    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(entry.file_name());
    let entries = WalkDir::new(&folder).into_iter().filter_entry(is_visible).flatten();
    let mut below = entries.filter(|entry| entry.depth() > 1);
    let counted = below.by_ref().take(MAX_COUNTED);
    contents.pictures_below = counted.filter(|entry| is_picture(entry.path())).count();
    contents.has_more_below = below.next().is_some();
    contents.entries.sort_by_cached_key(|entry| (entry.kind, entry.name.to_lowercase()));
    Ok(contents)
}
