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
const CLASS: &str = "is among class pictures, which --reg-data takes";

/// Subfolders whose names tell what they hold.
const FOLDERS: [(&str, &str); 5] = [
    ("sample samples", SAMPLE),
    ("reject rejects rejected discard discarded trash $recycle.bin", "is among the rejects"),
    ("reg regularization regularisation reg_images class_images", CLASS),
    ("@eadir thumbnails", "is a thumbnail"),
    (CONTROLS, CONTROL),
];
/// What a subfolder is called, or a name ends in, for a file that has another picture's name.
const TWINS: [(&str, &str); 2] = [
    ("mask masks", MASK),
    ("control controls conditioning conditioning_images depth canny", CONTROL),
];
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
    pub fn kind(&self, picture: &Path) -> Option<&'static str> {
        let (folder, stem) = picture.parent().zip(picture.file_stem())?;
        let is_twin = self.original_stems.contains(stem);
        let kind = label(picture)
            .or_else(|| in_folder(&FOLDERS, folder))
            .or_else(|| in_folder(&TWINS, folder).filter(|_| is_twin))
            .or_else(|| self.by_ending(folder, stem))
            .or_else(|| self.of_another_run(picture))
            .or_else(|| self.in_other_split(folder));
        kind.filter(|kind| !(self.holds_class && *kind == CLASS))
    }

    /// As `a_mask.png` beside `a.jpg`.
    fn by_ending(&self, folder: &Path, stem: &OsStr) -> Option<&'static str> {
        let (original, ending) = stem.to_str()?.rsplit_once(['_', '-', '.'])?;
        look_up(&TWINS, ending.as_ref())
            .filter(|_| self.stems.contains(&(folder, OsStr::new(original))))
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

fn in_folder(kinds: &[(&str, &'static str)], folder: &Path) -> Option<&'static str> {
    folder.iter().find_map(|name| look_up(kinds, name))
}

fn look_up(kinds: &[(&str, &'static str)], name: &OsStr) -> Option<&'static str> {
    let has_name = |names: &str| names.split(' ').any(|known| name.eq_ignore_ascii_case(known));
    kinds.iter().find(|(names, _)| has_name(names)).map(|(_, kind)| *kind)
}
