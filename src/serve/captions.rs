//! Edits the caption beside a picture.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::Deserialize;

use super::folders::Folders;
use super::http::HttpResult;
use crate::data::{caption, picture};
use crate::error::{Error, Result};
use crate::files;
use crate::files::extension;

#[derive(Deserialize)]
pub struct Edit {
    picture: String,
    caption: String,
    /// Whether the caption is all of its file's lines.
    #[serde(default)]
    is_whole: bool,
}

/// Replaces the line that is the caption, and keeps any others, or replaces them all. It is one write.
pub fn write(folders: &Folders, Edit { picture, caption, is_whole }: Edit) -> HttpResult<PathBuf> {
    static WRITING: Mutex<()> = Mutex::new(());
    let picture = folders.confine(picture)?;
    picture::measure(&picture).map_err(|cause| Error::file(&picture, cause, "name a picture"))?;
    if caption.contains(|c: char| c.is_control() && c != '\t' && !(is_whole && c == '\n')) {
        return Err(
            Error::input("a caption is one line of text", "take out its line breaks").into()
        );
    }

    let _guard = WRITING.lock();
    let file = folders.confine(caption_path(&picture)?)?;
    // A link stays a link.
    let real = file.canonicalize().unwrap_or(file.clone());
    files::check_plain(&real)?;
    let earlier =
        if real.exists() { files::read_text(&real, caption::MAX_BYTES)? } else { String::new() };
    let rest = earlier.trim_start();
    let rest = rest.find(['\r', '\n']).filter(|_| !is_whole).map_or("\n", |end| &rest[end..]);
    if caption.trim().is_empty() && !rest.trim().is_empty() {
        let cause = "has more lines, and the next would become the caption";
        return Err(Error::file(&file, cause, "give a caption, or edit that file").into());
    }

    let permissions = real.metadata().map(|metadata| metadata.permissions()).ok();
    if permissions.as_ref().is_some_and(fs::Permissions::readonly) {
        return Err(Error::file(&file, "is read-only", "allow writing to it").into());
    }
    files::write_with(&real, |draft| {
        if let Some(permissions) = permissions {
            draft.set_permissions(permissions)?;
        }
        std::io::Write::write_all(draft, format!("{}{rest}", caption.trim()).as_bytes())
    })?;
    Ok(file)
}

/// The file that the trainer reads for `picture`, or would.
fn caption_path(picture: &Path) -> Result<PathBuf> {
    let folder = files::folder(picture);
    let entries = fs::read_dir(folder).map_err(|error| Error::reading(folder, &error))?;
    let paths = entries.flatten().map(|entry| entry.path());
    let same_stem = paths.filter(|path| path.file_stem() == picture.file_stem() && path != picture);
    let ranked = same_stem.filter_map(|path| {
        let rank = caption::EXTENSIONS.iter().position(|known| *known == extension(&path))?;
        Some((rank, path))
    });
    let file = ranked.min().map_or_else(|| files::beside(picture, ".txt"), |(_, file)| file);
    if file == picture {
        return Err(Error::file(
            picture,
            "has the name of a caption",
            "give it a picture's extension",
        ));
    }
    Ok(file)
}
