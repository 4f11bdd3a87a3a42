//! Knows the pictures that trainers keep beside those to be learned: masks, control maps, samples,
//! class pictures and rejects.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use crate::files::run::{CONFIG, JOURNAL, SAMPLES, STATE};

/// What OneTrainer adds to a picture's name for its mask, and for its control map.
pub const MASK_LABEL: &str = "-masklabel";
const CONTROL_LABEL: &str = "-condlabel";
/// Where ai-toolkit puts the control maps that it makes.
pub const CONTROLS: &str = "_controls";

const MASK: &str = "is a mask";
const CONTROL: &str = "is a control map";
const SAMPLE: &str = "is among a trainer's samples";
const THUMBNAIL: &str = "is a thumbnail";
const CLASS: &str = "is among class pictures, which --reg-data takes";

/// Subfolders whose names tell what they hold, even if it is captioned.
const FOLDERS: [(&str, &str); 3] = [
    ("reject rejects rejected discard discarded trash $recycle.bin", "is among the rejects"),
    ("reg regularization regularisation class", CLASS),
    ("@eadir", THUMBNAIL),
];
/// Those that could also be a subject, which a caption would show.
const UNCAPTIONED: [(&str, &str); 2] = [("sample samples", SAMPLE), ("thumbnails", THUMBNAIL)];
/// What a subfolder is called, or a name has at one end, for a file with another picture's name.
const TWINS: [(&str, &str); 2] =
    [("mask masks", MASK), ("control controls conditioning depth canny pose openpose", CONTROL)];
/// Words that add nothing to a folder's name, as in `reg_images`.
const FILLERS: &str = "image images img imgs pictures pics data dir map maps";
const JOINS: [char; 3] = ['_', '-', ' '];
/// The splits of a Hugging Face dataset that lie beside `train`.
const OTHER_SPLITS: &str = "test validation valid val dev eval";

/// The names that lorakiln gives to its samples and class pictures.
static OUR_NAMES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(step\d{8}-\d+|[0-9a-f]{8}-\d{4,})\.png$").expect("the pattern is sound")
});

/// All the pictures in one folder, against which each is judged.
pub struct Byproducts<'a> {
    root: &'a Path,
    holds_class: bool,
    has_train_split: bool,
    /// Each picture's folder and stem.
    stems: HashSet<(&'a Path, &'a OsStr)>,
    /// The stems of those that are in no folder of [`TWINS`].
    original_stems: HashSet<&'a OsStr>,
}

impl<'a> Byproducts<'a> {
    /// `pictures` are relative to `root`.
    pub fn new(root: &'a Path, holds_class: bool, pictures: &[&'a Path]) -> Self {
        let stems = pictures.iter().filter_map(|path| path.parent().zip(path.file_stem()));
        let originals = stems.clone().filter(|(folder, _)| in_folder(&TWINS, folder).is_none());
        Self {
            root,
            holds_class,
            has_train_split: pictures.iter().any(|path| path.starts_with("train")),
            original_stems: originals.map(|(_, stem)| stem).collect(),
            stems: stems.collect(),
        }
    }

    /// What `picture` is, as the rest of a sentence, unless it is one to be learned.
    pub fn kind(&self, picture: &Path, is_captioned: bool) -> Option<&'static str> {
        let folder = picture.parent()?;
        let kind = label(picture)
            .or_else(|| folder.iter().any(|name| name == CONTROLS).then_some(CONTROL))
            .or_else(|| in_folder(&FOLDERS, folder))
            .or_else(|| in_folder(&UNCAPTIONED, folder).filter(|_| !is_captioned))
            .or_else(|| self.twin(picture).filter(|_| !is_captioned))
            .or_else(|| self.of_another_run(picture))
            .or_else(|| self.in_other_split(folder));
        kind.filter(|kind| !(self.holds_class && *kind == CLASS))
    }

    /// As `masks/a.png`, `a_mask.png` or `mask_a.png` is of `a.jpg`.
    fn twin(&self, picture: &Path) -> Option<&'static str> {
        let (folder, stem) = picture.parent().zip(picture.file_stem())?;
        let joins = ['_', '-', '.'];
        let text = stem.to_str().unwrap_or_default();
        let splits = [text.rsplit_once(joins), text.split_once(joins).map(|(a, b)| (b, a))];
        let mut marked = splits.into_iter().flatten().filter_map(|(original, word)| {
            Some((OsStr::new(original), look_up(&TWINS, word.as_ref())?))
        });

        if let Some(kind) = in_folder(&TWINS, folder) {
            let originals = marked.map(|(original, _)| original).chain([stem]);
            let mut stems = originals.flat_map(with_or_without_extension);
            return stems.any(|stem| self.original_stems.contains(stem)).then_some(kind);
        }
        let is_beside = |stem: &OsStr| self.stems.contains(&(folder, stem));
        let twin = marked.find(|(original, _)| with_or_without_extension(original).any(is_beside));
        twin.map(|(_, kind)| kind)
    }

    fn of_another_run(&self, picture: &Path) -> Option<&'static str> {
        let folder = picture.parent()?;
        let name = folder.file_name()?.to_str()?;
        let mut kinds = [(SAMPLES, SAMPLE), ("-class", CLASS)].into_iter();
        let (run, kind) = kinds.find_map(|(end, kind)| Some((name.strip_suffix(end)?, kind)))?;
        let beside = |ending| self.root.join(folder).with_file_name(format!("{run}{ending}"));
        let is_ours = OUR_NAMES.is_match(&picture.file_name()?.to_string_lossy())
            || [STATE, JOURNAL, CONFIG, ".safetensors"].map(beside).iter().any(|run| run.exists());
        is_ours.then_some(kind)
    }

    fn in_other_split(&self, folder: &Path) -> Option<&'static str> {
        let splits = [(OTHER_SPLITS, "is in another split than `train`")];
        look_up(&splits, folder.iter().next()?).filter(|_| self.has_train_split)
    }
}

/// What `picture` is, if its name has one of OneTrainer's endings.
pub fn label(picture: &Path) -> Option<&'static str> {
    let stem = picture.file_stem()?.as_encoded_bytes();
    let mut labels = [(MASK_LABEL, MASK), (CONTROL_LABEL, CONTROL)].into_iter();
    labels.find(|(ending, _)| stem.ends_with(ending.as_bytes())).map(|(_, kind)| kind)
}

/// Where OneTrainer keeps the mask of `picture`.
pub fn mask_label(picture: &Path) -> PathBuf {
    crate::files::beside(picture, &format!("{MASK_LABEL}.png"))
}

/// Some tools put their ending after a picture's whole name.
fn with_or_without_extension(name: &OsStr) -> impl Iterator<Item = &OsStr> {
    let path = Path::new(name);
    [name].into_iter().chain(path.file_stem().filter(|_| is_picture(path)))
}

pub fn is_picture(path: &Path) -> bool {
    super::picture::EXTENSIONS.contains(&&*crate::files::extension(path))
}

fn in_folder(kinds: &[(&str, &'static str)], folder: &Path) -> Option<&'static str> {
    let is_filler = |word: &str| FILLERS.split(' ').any(|filler| word.eq_ignore_ascii_case(filler));
    folder.iter().find_map(|name| {
        let words = name.to_str()?.split(JOINS).filter(|word| !word.is_empty() && !is_filler(word));
        let [word] = Vec::from_iter(words)[..] else { return None };
        look_up(kinds, word.as_ref())
    })
}

fn look_up(kinds: &[(&str, &'static str)], name: &OsStr) -> Option<&'static str> {
    let has_name = |names: &str| names.split(' ').any(|known| name.eq_ignore_ascii_case(known));
    kinds.iter().find(|(names, _)| has_name(names)).map(|(_, kind)| *kind)
}
