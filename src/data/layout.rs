//! Which of a folder's pictures count under each trainer's conventions, and what the names of
//! folders say of them.

use std::ffi::OsStr;
use std::path::{self, Path, PathBuf};

use super::byproducts::{self, Byproducts};
use super::picture::Flaw;
use super::tally::Tally;
use crate::config::{Conventions, Pictures, Subfolders};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::extension;

/// kohya's GUI keeps the numbered folders in the first, and those of class pictures in the second.
const GUI_FOLDERS: [&str; 2] = ["img", "reg"];

/// The repeats and the caption in a name such as `10_sks dog`.
pub type Numbered<'a> = (usize, &'a str);

pub struct Layout<'a> {
    options: &'a Pictures,
    /// The folder's own name.
    name: PathBuf,
    /// Whether only the pictures directly in its numbered subfolders count, as in kohya's trainer.
    is_kohyas: bool,
    /// For each picture, what it is if it is not one to be learned.
    kinds: Vec<Option<&'static str>>,
    pictures: Vec<&'a Path>,
}

impl<'a> Layout<'a> {
    pub fn new(
        options: &'a Pictures,
        pictures: impl Iterator<Item = &'a Path>,
        is_captioned: impl Fn(&Path) -> bool,
    ) -> Result<Self> {
        let root = &options.folder;
        let pictures = Vec::from_iter(pictures.map(|path| path.strip_prefix(root).unwrap_or(path)));
        let is_kohyas = has_kohyas_numbers(options);
        let byproducts = Byproducts::new(root, options.regularization, &pictures);
        let kind = |path: &&Path| byproducts.kind(path, is_captioned(&root.join(path)));
        let mut kinds = Vec::from_iter(pictures.iter().map(kind));
        // A folder that holds nothing else was surely meant.
        if takes_all(options) || kinds.iter().all(Option::is_some) {
            kinds = pictures.iter().map(|path| byproducts::label(path)).collect();
        }
        let absolute = path::absolute(root).unwrap_or_default();
        let name = absolute.file_name().unwrap_or_default().into();
        let layout = Self { options, name, is_kohyas, kinds, pictures };
        layout.refuse_gui_project().map(|()| layout)
    }

    /// What the picture at `index` has from its subfolder, or why it does not count.
    pub fn place(&self, index: usize) -> Result<Option<Numbered<'a>>, Flaw> {
        let picture = self.pictures[index];
        self.check(picture, self.kinds[index])?;
        if self.is_kohyas {
            return kohya_subfolder(picture).map(Some);
        }
        let meaning = self.options.subfolders;
        let in_gui_folder = picture.strip_prefix(GUI_FOLDERS[0]).unwrap_or(picture);
        Ok(subfolder(picture, meaning)?.or(subfolder(in_gui_folder, meaning)?))
    }

    /// Says what the user may not expect.
    pub fn report(&self, report: &dyn Fn(Event)) {
        let root = &self.options.folder;
        let mut doubtful = Tally::default();
        let mut is_own_number_used = false;
        for (index, picture) in self.pictures.iter().enumerate() {
            let Ok(place) = self.place(index) else { continue };
            doubtful.count_if(self.kinds[index].is_some(), &root.join(picture));
            is_own_number_used |= place.is_none();
        }
        let trainer = self.options.conventions.trainer();
        doubtful.report(
            "pictures look like masks, control maps, samples or rejects",
            &format!("; they are trained on, as in {trainer}, so move them out if they are"),
            report,
        );
        if let Some((repeats, text)) = self.own_number().filter(|_| is_own_number_used) {
            let repeats = (repeats > 1).then(|| format!("its pictures {repeats} repeats, and "));
            report(Event::notice(format!(
                "the name of `{}` gives {}the caption \"{text}\" where there is no other; --set pictures.subfolders=plain ignores it",
                root.display(),
                repeats.unwrap_or_default()
            )));
        }
    }

    /// What the folder's own name says. Repeats that are set otherwise stand for its number.
    pub fn own_number(&self) -> Option<Numbered<'_>> {
        let (repeats, text) = numbered(self.name.as_os_str(), self.options.subfolders)?;
        let repeats = if self.options.repeats == 1 { repeats } else { 1 };
        (repeats > 0 && !self.is_kohyas).then_some((repeats, text))
    }

    fn check(&self, picture: &Path, kind: Option<&'static str>) -> Result<(), Flaw> {
        let conventions = self.options.conventions;
        let is_control = picture.parent().is_some_and(|at| at.ends_with(byproducts::CONTROLS));
        let (extensions, kind) = match conventions {
            Conventions::Kohya | Conventions::Musubi => {
                (Some("png jpg jpeg webp bmp avif jxl"), None)
            }
            Conventions::AiToolkit => (Some("png jpg jpeg webp"), kind.filter(|_| is_control)),
            Conventions::OneTrainer => {
                (Some("png jpg jpeg webp bmp tif tiff avif"), byproducts::label(picture))
            }
            Conventions::Lorakiln | Conventions::FirstRelease => (None, kind),
        };
        let is_among = |known: &str| known.split(' ').any(|known| known == extension(picture));
        if !(self.options.metadata.is_some() || extensions.is_none_or(is_among)) {
            return Err(format!("has an extension that {} does not read", conventions.trainer()));
        }
        kind.map_or(Ok(()), |kind| Err(kind.into()))
    }

    /// Its class pictures would be left out, though the run was surely meant to have them.
    fn refuse_gui_project(&self) -> Result {
        let root = &self.options.folder;
        let has = |name: &&str| self.pictures.iter().any(|path| top(path) == Some(name.as_ref()));
        let is_ours = self.options.conventions == Conventions::Lorakiln;
        if !is_ours || takes_all(self.options) || !GUI_FOLDERS.iter().all(has) {
            return Ok(());
        }
        let [subject, class] = GUI_FOLDERS.map(|name| root.join(name));
        Err(Error::file(
            root,
            "holds the pictures to learn in `img` and their class in `reg`, as kohya's GUI lays them out",
            format!(
                "give `{}` as the pictures, and `{}` as --reg-data",
                subject.display(),
                class.display()
            ),
        ))
    }
}

/// The conventions that a folder is read by. Where kohya would find no picture at all, as there is
/// no numbered subfolder, lorakiln's stand in.
pub fn conventions(options: &Pictures, files: &[PathBuf]) -> Conventions {
    let mut names = files.iter().filter_map(|path| top(path.strip_prefix(&options.folder).ok()?));
    match has_kohyas_numbers(options) && !names.any(|name| kohya_name(name).is_some()) {
        true => Conventions::Lorakiln,
        false => options.conventions,
    }
}

fn has_kohyas_numbers(options: &Pictures) -> bool {
    options.conventions == Conventions::Kohya && options.subfolders == Subfolders::Numbered
}

/// Whether a list names the pictures, or the user has said that names mean nothing.
fn takes_all(options: &Pictures) -> bool {
    options.is_listed()
        || options.conventions == Conventions::Lorakiln && options.subfolders == Subfolders::Plain
}

/// What a picture has from the subfolder that it is in.
pub fn subfolder(relative: &Path, meaning: Subfolders) -> Result<Option<Numbered<'_>>, Flaw> {
    let Some(name) = top(relative) else { return Ok(None) };
    match numbered(name, meaning) {
        _ if meaning == Subfolders::Skip => {
            Err("is in a subfolder, and the config names none".into())
        }
        Some((0, _)) => Err("is in a folder of 0 repeats".into()),
        numbered => Ok(numbered),
    }
}

pub fn numbered(name: &OsStr, meaning: Subfolders) -> Option<Numbered<'_>> {
    let (repeats, text) = name.to_str()?.split_once('_')?;
    match (meaning, repeats.parse().ok()?) {
        // Years and dates, as in `2024_holiday`, are not repeats.
        (Subfolders::Auto, repeats @ 1..=1000) | (Subfolders::Numbered, repeats @ 0..=100_000) => {
            Some((repeats, text.trim()))
        }
        _ => None,
    }
}

fn kohya_subfolder(relative: &Path) -> Result<Numbered<'_>, Flaw> {
    match top(relative).and_then(kohya_name) {
        Some((0, _)) => Err("is in a folder of 0 repeats".into()),
        Some(numbered) if relative.iter().count() == 2 => Ok(numbered),
        _ => Err("is not directly in a folder with a name like `10_dog`, as kohya asks".into()),
    }
}

/// kohya takes any number, with or without a caption after it.
fn kohya_name(name: &OsStr) -> Option<Numbered<'_>> {
    let name = name.to_str()?;
    let (repeats, text) = name.split_once('_').unwrap_or((name, ""));
    Some((repeats.trim().parse::<u32>().ok()? as usize, text.trim()))
}

fn top(relative: &Path) -> Option<&OsStr> {
    relative.parent()?.iter().next()
}
