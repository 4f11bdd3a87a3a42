//! The settings of one folder of pictures.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{MAX_REFERENCES, MAX_SIDE, check_range, marks, refuse_for};
use crate::error::Result;

/// A folder of pictures, and how they are cropped and captioned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Pictures {
    /// The folder, or a JSONL file that lists the pictures. For
    /// [`TrainConfig::pictures`](super::TrainConfig::pictures) it stays empty, as `data` names it.
    #[serde(with = "marks::path")]
    #[schemars(with = "PathBuf")]
    pub folder: PathBuf,
    /// What the names of its subfolders mean.
    pub subfolders: Subfolders,
    /// Whose rules say which files count, where captions and masks are, and where the trigger goes.
    pub conventions: Conventions,
    /// How often each picture is seen in an epoch, on top of what a subfolder's name says.
    pub repeats: usize,
    /// Whether these are regularization pictures, which show the subject's class.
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
    /// Whether a picture is mirrored half of the times that it is seen.
    pub flip: bool,
    /// Whether a picture is cropped at a random place, and not at its centre.
    pub random_crop: bool,
    /// A folder of pictures with the same names, whose red channel weights the loss.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub masks: Option<PathBuf>,
    /// Whether OneTrainer's `NAME-masklabel.png` beside a picture is its mask.
    pub mask_labels: bool,
    /// Whether a picture's alpha channel weights the loss.
    pub alpha_mask: bool,
    /// A folder of 16-bit depth maps with the same names, or a list of pairs. The run learns depth.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub depth: Option<PathBuf>,
    /// The pixel value of one metre in the depth maps.
    pub depth_unit: f32,
    /// The least and the greatest valid depth, in metres.
    pub depth_range: [f32; 2],

    /// Folders of what the model is shown beside each picture, such as that picture before an edit.
    /// A reference is named like its picture, with `_0`, `_1` and so on if it has several.
    #[serde(with = "marks::each_path")]
    #[schemars(with = "Vec<PathBuf>")]
    pub references: Vec<PathBuf>,
    /// How references are sized.
    pub reference_fit: ReferenceFit,
    /// A width and a height, of which only the area counts. `reference_fit` says what it means.
    pub reference_resolution: Option<[usize; 2]>,
    /// Whether a picture that has no reference is trained on without one, and not left out.
    pub keep_unpaired: bool,

    /// The caption of pictures that have none. It takes precedence over the run's `caption`.
    pub caption: Option<String>,
    /// The extension of caption files. `None` takes the usual ones.
    pub caption_extension: Option<String>,
    /// Which lines of a caption file count. `None` is as the model's family has it.
    pub caption_lines: Option<CaptionLines>,
    /// Whether `{a|b}` in a caption stands for one of its choices, which is drawn each time.
    pub wildcards: bool,
    /// A file of kohya's that lists the pictures and their captions.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub metadata: Option<PathBuf>,
    /// The column of captions in a table. `None` takes the usual ones.
    pub caption_column: Option<String>,
    /// What is put before each caption.
    pub prefix: Option<String>,
    /// What is put after each caption.
    pub suffix: Option<String>,
    /// The chance that a caption is empty.
    pub caption_dropout: f32,
    /// Every caption is empty in each epoch whose number this divides.
    pub caption_dropout_epochs: Option<usize>,
    /// Whether a caption's tags are shuffled each time that its picture is seen.
    pub shuffle_tags: bool,
    /// The chance that each tag is left out.
    pub tag_dropout: f32,
    /// So many tags at the start are neither shuffled nor dropped.
    pub keep_tags: usize,
    /// Tags before the first of these separators, or after the second, are kept in place too.
    #[serde(alias = "keep_mark")]
    pub keep_tags_separator: Option<String>,
    /// What lies between tags.
    pub separator: String,
    /// Joins tags that are shuffled and dropped as one. It is then replaced by `separator`.
    #[serde(alias = "inner_separator")]
    pub secondary_separator: Option<String>,
}

/// What a folder's subfolders mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Subfolders {
    /// A name such as `10_sks dog` gives repeats and a caption, unless the number may be a year.
    Auto,
    /// The same with any number, and 0 leaves the subfolder out.
    Numbered,
    /// Their names mean nothing, not even `samples` or `rejects`.
    Plain,
    /// They are left out.
    Skip,
}

/// The trainer that a folder was laid out for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Conventions {
    /// Any picture counts, but for what trainers are known to keep beside their pictures.
    Lorakiln,
    /// As in kohya's sd-scripts.
    Kohya,
    /// As in ai-toolkit.
    #[serde(rename = "ai-toolkit")]
    AiToolkit,
    /// As in OneTrainer.
    OneTrainer,
    /// As in musubi-tuner.
    Musubi,
    /// As in lorakiln's first release, which a run that it began keeps to.
    #[serde(rename = "first-release")]
    FirstRelease,
}

/// How a reference is sized. One that has its picture's shape is always cropped along with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ReferenceFit {
    /// It takes its picture's bucket if it has that picture's shape, and otherwise the folder's
    /// bucket for its own shape. With a `reference_resolution` this is `Area`.
    Auto,
    /// It takes its picture's bucket, whatever its shape.
    Bucket,
    /// It keeps its shape, at the area of `reference_resolution` or else of its picture's bucket.
    Area,
    /// It keeps its size, but is shrunk to the area of `reference_resolution`, or else of 1024 × 1024.
    Own,
}

/// What is made of a caption that has several lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CaptionLines {
    /// The first is the caption.
    First,
    /// They are all one caption.
    All,
    /// One is drawn each time that the picture is seen.
    Random,
}

impl Default for Pictures {
    fn default() -> Self {
        Self {
            folder: PathBuf::new(),
            subfolders: Subfolders::Auto,
            conventions: Conventions::Lorakiln,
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
            mask_labels: true,
            alpha_mask: false,
            depth: None,
            depth_unit: 1000.0,
            depth_range: [0.0, 1000.0],
            references: Vec::new(),
            reference_fit: ReferenceFit::Auto,
            reference_resolution: None,
            keep_unpaired: false,
            caption: None,
            caption_extension: None,
            caption_lines: None,
            wildcards: false,
            metadata: None,
            caption_column: None,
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

impl Conventions {
    /// Whose they are, for messages.
    pub(crate) fn trainer(self) -> &'static str {
        match self {
            Self::Lorakiln | Self::FirstRelease => "lorakiln",
            Self::Kohya => "kohya",
            Self::AiToolkit => "ai-toolkit",
            Self::OneTrainer => "OneTrainer",
            Self::Musubi => "musubi-tuner",
        }
    }
}

impl Pictures {
    /// Which lines of a caption count, for a model whose family has `usual`.
    pub(crate) fn lines(&self, usual: CaptionLines) -> CaptionLines {
        self.caption_lines.unwrap_or(match self.conventions {
            _ if self.wildcards => CaptionLines::Random,
            Conventions::AiToolkit | Conventions::Musubi => CaptionLines::All,
            Conventions::OneTrainer => CaptionLines::Random,
            _ => usual,
        })
    }

    /// Whether each use of a picture takes one line of its caption. No family asks for that.
    pub(crate) fn draws_lines(&self) -> bool {
        self.lines(CaptionLines::First) == CaptionLines::Random
    }

    /// Whether a file names the pictures that count.
    pub(crate) fn is_listed(&self) -> bool {
        self.metadata.is_some() || self.depth.as_ref().is_some_and(|depth| depth.is_file())
    }

    /// This folder without the texts and references that it inherits from the `subject`'s, if it
    /// holds the class.
    pub(super) fn apart_from(&self, subject: &Self) -> Self {
        let mut options = self.clone();
        if self.regularization && self.conventions == Conventions::Lorakiln {
            options.caption.take_if(|text| Some(&*text) == subject.caption.as_ref());
            options.prefix.take_if(|text| Some(&*text) == subject.prefix.as_ref());
            options.suffix.take_if(|text| Some(&*text) == subject.suffix.as_ref());
        }
        if self.regularization && self.references == subject.references {
            options.references.clear();
        }
        options
    }

    /// Whether its captions have too many forms to cache.
    pub(crate) fn varies_captions(&self) -> bool {
        self.mixes_tags() || self.wildcards
    }

    /// Whether tags are shuffled or dropped.
    pub(crate) fn mixes_tags(&self) -> bool {
        self.shuffle_tags || self.tag_dropout > 0.0
    }

    pub(super) fn has_masks(&self) -> bool {
        self.masks.is_some() || self.alpha_mask
    }

    pub(crate) fn drops_captions(&self) -> bool {
        self.caption_dropout > 0.0 || self.caption_dropout_epochs.is_some()
    }

    pub(crate) fn check(&self) -> Result {
        check_range("a folder's repeats", self.repeats, 1..=100_000)?;
        for side in self.resolution.into_iter().flatten() {
            check_range("a side of a folder's resolution", side, 16..=MAX_SIDE)?;
        }
        let max_side = self.max_bucket_side.unwrap_or(1 << 16);
        check_range("the buckets' longest side", max_side, 16..=1 << 16)?;
        check_range("the buckets' least side", self.min_bucket_side.unwrap_or(1), 1..=max_side)?;
        check_range("the buckets' step", self.bucket_step.unwrap_or(1), 1..=512)?;
        check_range("the value of a metre of depth", self.depth_unit, 1e-3..=1e6)?;
        check_range("the greatest valid depth", self.depth_range[1], 1e-6..=1e9)?;
        check_range("the least valid depth", self.depth_range[0], 0.0..=self.depth_range[1])?;
        self.check_references()?;
        check_range("caption dropout", self.caption_dropout, 0.0..=1.0)?;
        check_range(
            "the epochs of caption dropout",
            self.caption_dropout_epochs.unwrap_or(1),
            1..=1 << 30,
        )?;
        check_range("tag dropout", self.tag_dropout, 0.0..=1.0)?;
        check_range("the length of the tags' separator", self.separator.len(), 1..=100)
    }

    fn check_references(&self) -> Result {
        check_range("the number of --references", self.references.len(), 0..=MAX_REFERENCES)?;
        for side in self.reference_resolution.into_iter().flatten() {
            check_range("a side of `reference_resolution`", side, 16..=MAX_SIDE)?;
        }
        let is_unused =
            self.reference_fit == ReferenceFit::Bucket && self.reference_resolution.is_some();
        refuse_for(
            "references that take their picture's bucket",
            &[("`reference_resolution`", is_unused)],
        )
    }
}
