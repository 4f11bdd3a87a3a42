//! The settings of one folder of pictures.

use super::marks;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{LONGEST_SIDE, check_range};
use crate::error::Result;

/// A folder of pictures, and how they are cut and captioned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Pictures {
    /// The folder. For [`TrainConfig::pictures`](super::TrainConfig::pictures) it stays empty, as
    /// `data` names it.
    #[serde(with = "marks::path")]
    pub folder: PathBuf,
    /// What the names of its subfolders mean.
    pub subfolders: Subfolders,
    /// How often each picture is seen in an epoch, on top of what a subfolder's name says.
    pub repeats: usize,
    /// Whether these show the subject's class, so that the model keeps it.
    pub regularization: bool,

    /// Width and height. `None` is the run's square.
    pub resolution: Option<[usize; 2]>,
    /// Without buckets, every picture is cropped to the resolution.
    pub buckets: bool,
    /// The shortest side of a bucket.
    #[serde(alias = "least_side")]
    pub min_bucket_side: Option<usize>,
    /// The longest side of a bucket.
    #[serde(alias = "most_side")]
    pub max_bucket_side: Option<usize>,
    /// What the sides of buckets are multiples of.
    #[serde(alias = "side_step")]
    pub bucket_step: Option<usize>,
    /// Without it, a bucket is cut to suit each picture, and small pictures stay small.
    pub upscale: bool,
    /// Whether a picture is mirrored at half of its turns.
    pub flip: bool,
    /// Whether a picture is cropped anywhere, and not in its middle.
    pub random_crop: bool,
    /// A folder of pictures with the same names, whose red channel weights the loss.
    #[serde(with = "marks::optional_path")]
    pub masks: Option<PathBuf>,
    /// Whether a picture's own transparency does.
    pub alpha_mask: bool,
    /// A folder of 16-bit depth maps with the same names, or a list of pairs. The run learns depth.
    #[serde(with = "marks::optional_path")]
    pub depth: Option<PathBuf>,
    /// The value of a metre in them.
    pub depth_unit: f32,
    /// In metres. Only what lies between them is valid.
    pub depth_range: [f32; 2],

    /// For pictures that have none, before the run's own.
    pub caption: Option<String>,
    /// The extension of caption files. `None` takes the usual ones.
    pub caption_extension: Option<String>,
    /// A file of kohya's that lists the pictures and their captions.
    #[serde(with = "marks::optional_path")]
    pub metadata: Option<PathBuf>,
    /// What is put before each caption.
    pub prefix: Option<String>,
    /// What is put after each caption.
    pub suffix: Option<String>,
    /// The chance that a caption is empty.
    pub caption_dropout: f32,
    /// Every caption is empty in each epoch whose number this divides.
    pub caption_dropout_epochs: Option<usize>,
    /// Whether a caption's tags are shuffled at each turn.
    pub shuffle_tags: bool,
    /// The chance that each tag is left out.
    pub tag_dropout: f32,
    /// So many tags at the start are neither shuffled nor dropped.
    pub keep_tags: usize,
    /// Nor are those before the first of these marks, or after the second.
    #[serde(alias = "keep_mark")]
    pub keep_tags_separator: Option<String>,
    /// What lies between tags.
    pub separator: String,
    /// It holds tags together, and then becomes the separator.
    #[serde(alias = "inner_separator")]
    pub secondary_separator: Option<String>,
}

/// What a folder's subfolders mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Subfolders {
    /// A name such as `10_sks dog` gives repeats and a caption, unless the number may be a year.
    Auto,
    /// It does with any number, and 0 leaves the subfolder out.
    Numbered,
    /// Their names mean nothing.
    Plain,
    /// They are left out.
    Skip,
}

impl Default for Pictures {
    fn default() -> Self {
        Self {
            folder: PathBuf::new(),
            subfolders: Subfolders::Auto,
            repeats: 1,
            regularization: false,
            resolution: None,
            buckets: true,
            min_bucket_side: None,
            max_bucket_side: None,
            bucket_step: None,
            upscale: true,
            flip: false,
            random_crop: false,
            masks: None,
            alpha_mask: false,
            depth: None,
            depth_unit: 1000.0,
            depth_range: [0.0, 1000.0],
            caption: None,
            caption_extension: None,
            metadata: None,
            prefix: None,
            suffix: None,
            caption_dropout: 0.0,
            caption_dropout_epochs: None,
            shuffle_tags: false,
            tag_dropout: 0.0,
            keep_tags: 0,
            keep_tags_separator: None,
            separator: ",".into(),
            secondary_separator: None,
        }
    }
}

impl Pictures {
    /// Whether a caption takes more forms than are worth caching.
    pub(crate) fn mixes_tags(&self) -> bool {
        self.shuffle_tags || self.tag_dropout > 0.0
    }

    pub(crate) fn drops_captions(&self) -> bool {
        self.caption_dropout > 0.0 || self.caption_dropout_epochs.is_some()
    }

    pub(crate) fn check(&self) -> Result {
        check_range("a folder's repeats", self.repeats, 1..=100_000)?;
        for side in self.resolution.into_iter().flatten() {
            check_range("a side of a folder's resolution", side, 16..=LONGEST_SIDE)?;
        }
        let most = self.max_bucket_side.unwrap_or(1 << 16);
        check_range("the buckets' longest side", most, 16..=1 << 16)?;
        check_range("the buckets' least side", self.min_bucket_side.unwrap_or(1), 1..=most)?;
        check_range("the buckets' step", self.bucket_step.unwrap_or(1), 1..=512)?;
        check_range("the value of a metre of depth", self.depth_unit, 1e-3..=1e6)?;
        check_range("the greatest valid depth", self.depth_range[1], 1e-6..=1e9)?;
        check_range("the least valid depth", self.depth_range[0], 0.0..=self.depth_range[1])?;
        check_range("caption dropout", self.caption_dropout, 0.0..=1.0)?;
        check_range(
            "the epochs of caption dropout",
            self.caption_dropout_epochs.unwrap_or(1),
            1..=1 << 30,
        )?;
        check_range("tag dropout", self.tag_dropout, 0.0..=1.0)?;
        check_range("the length of the tags' separator", self.separator.len(), 1..=100)
    }
}
