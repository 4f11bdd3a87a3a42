//! Edits the captions beside pictures, and the choices about them.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Deserialize;

use super::folders::Folders;
use super::http::{HttpResult, Refusal};
use crate::config::TrainConfig;
use crate::data::{CaptionPlace, Listing, caption, caption_places, choices, picture};
use crate::error::{Error, Result};
use crate::files;

#[derive(Deserialize)]
pub struct Edit {
    pub picture: String,
    caption: String,
    /// Whether the caption is all of its file's lines.
    #[serde(default)]
    is_whole: bool,
    /// The caption that this one was made from. A file that has another by now is left alone.
    was: Option<String>,
    /// Whether `was` is known to have been in the picture's own file, so that an empty file differs
    /// from it too. Otherwise it may have come from a folder's name or a table.
    #[serde(default)]
    was_own: bool,
}

/// What is not given stays as it is.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    picture: String,
    left_out: Option<bool>,
    crop: Option<[f32; 2]>,
}

/// The caption files of a run's pictures. Nobody else edits any while this lasts.
pub struct Captions<'a> {
    folders: &'a Folders,
    places: HashMap<PathBuf, CaptionPlace>,
    _writing: MutexGuard<'static, ()>,
}

fn writing() -> MutexGuard<'static, ()> {
    static WRITING: Mutex<()> = Mutex::new(());
    WRITING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn confine_picture(folders: &Folders, picture: &str) -> HttpResult<PathBuf> {
    let picture = folders.confine(picture)?;
    picture::measure(&picture).map_err(|cause| Error::file(&picture, cause, "name a picture"))?;
    Ok(picture)
}

pub fn choose(folders: &Folders, Choice { picture, left_out, crop }: Choice) -> HttpResult<()> {
    let picture = confine_picture(folders, &picture)?;
    folders.confine(picture.with_file_name(choices::NAME))?;
    let _writing = writing();
    Ok(choices::change(&picture, |choice| {
        choice.left_out = left_out.unwrap_or(choice.left_out);
        choice.crop = crop.or(choice.crop).filter(|crop| *crop != [0.5; 2]);
    })?)
}

impl<'a> Captions<'a> {
    pub fn open(folders: &'a Folders, config: &TrainConfig) -> Result<Self> {
        let _writing = writing();
        let places = Listing::all(config)?.into_iter().flat_map(caption_places).collect();
        Ok(Self { folders, places, _writing })
    }

    /// Those of the folder that holds `picture`, which has a place even if no run would take it.
    pub fn around(folders: &'a Folders, picture: &str) -> HttpResult<Self> {
        let picture = confine_picture(folders, picture)?;
        let file = files::beside(&picture, ".txt");
        if file == picture {
            let remedy = "give it a picture's extension";
            return Err(Error::file(&picture, "has the name of a caption", remedy).into());
        }
        let config = TrainConfig::new("", files::folder(&picture), "");
        let _writing = writing();
        let listings = Listing::all(&config).unwrap_or_default();
        let mut places = HashMap::from_iter(listings.into_iter().flat_map(caption_places));
        places.entry(picture).or_insert(CaptionPlace { file, own: None });
        Ok(Self { folders, places, _writing })
    }

    /// Replaces the line that is the caption, and keeps any others, or replaces them all.
    pub fn write(&mut self, edit: &Edit) -> HttpResult<PathBuf> {
        let Edit { picture, caption, is_whole, was, was_own } = edit;
        let picture = confine_picture(self.folders, picture)?;
        if caption.contains(|c: char| c.is_control() && c != '\t' && !(*is_whole && c == '\n')) {
            let remedy = "take out its line breaks";
            return Err(Error::input("a caption is one line of text", remedy).into());
        }
        let place = self.places.get(&picture).ok_or_else(|| {
            Error::file(&picture, "is not among the run's pictures", "choose its folder")
        })?;

        let file = self.folders.confine(&place.file)?;
        let present = if file.exists() { caption::read(&file)?.0 } else { String::new() };
        let present = present.lines().take(if *is_whole { usize::MAX } else { 1 });
        let present = words(present);
        let is_known = |text: &String| words(text.lines()) == present;
        if (*was_own || !present.is_empty())
            && !was.as_ref().is_none_or(is_known)
            && !is_known(caption)
        {
            let message = format!("`{}` has been changed meanwhile", file.display());
            return Err(Refusal::conflict(message, "choose which caption to keep"));
        }
        let file = self.own_file(&picture)?;
        replace(&file, caption, *is_whole)?;
        Ok(file)
    }

    /// Pictures that share a file, as `a.jpg` and `a.png` do, each get a copy of it in its place.
    fn own_file(&mut self, picture: &Path) -> HttpResult<PathBuf> {
        let shared = self.folders.confine(&self.places[picture].file)?;
        let file = self.places[picture].file.clone();
        let mut sharers = Vec::from_iter(self.places.iter_mut().filter(|(_, at)| at.file == file));
        let Some((other, _)) = sharers.iter().find(|(other, _)| *other != picture) else {
            return Ok(shared);
        };
        let cause = format!("is the caption of `{}` too", other.display());
        for (_, place) in &mut sharers {
            let own = place
                .own
                .as_ref()
                .ok_or_else(|| Error::file(&shared, &cause, "rename one of the two pictures"))?;
            let own = self.folders.confine(own)?;
            if own.exists() {
                files::set_aside(&own)?;
            }
            files::copy(&shared, &own)?;
            place.file = own;
        }
        fs::remove_file(&shared).map_err(|error| Error::writing(&shared, error))?;
        Ok(self.places[picture].file.clone())
    }
}

/// Lines as a run reads them.
fn words<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    lines.map(str::trim).filter(|line| !line.is_empty()).collect()
}

/// It is one write.
fn replace(file: &Path, caption: &str, is_whole: bool) -> Result {
    // A link stays a link.
    let real = file.canonicalize().unwrap_or(file.into());
    files::check_plain(&real)?;
    let earlier =
        if real.exists() { files::read_text(&real, caption::MAX_BYTES)? } else { String::new() };
    let rest = earlier.trim_start();
    let rest = rest.find(['\r', '\n']).filter(|_| !is_whole).map_or("\n", |end| &rest[end..]);
    if caption.trim().is_empty() && !rest.trim().is_empty() {
        let cause = "has more lines, and the next would become the caption";
        return Err(Error::file(file, cause, "give a caption, or edit that file"));
    }

    let permissions = real.metadata().map(|metadata| metadata.permissions()).ok();
    if permissions.as_ref().is_some_and(fs::Permissions::readonly) {
        return Err(Error::file(file, "is read-only", "allow writing to it"));
    }
    files::write_with(&real, |draft| {
        if let Some(permissions) = permissions {
            draft.set_permissions(permissions)?;
        }
        std::io::Write::write_all(draft, format!("{}{rest}", caption.trim()).as_bytes())
    })
}
