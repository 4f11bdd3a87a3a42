//! A folder's pictures as a run would see them. Only headers are read, so it is quick.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use serde::Serialize;

use super::preview::{collect_notices, with_local_model};
use crate::checkpoint::Checkpoint;
use crate::commands::data::{relative_name, root};
use crate::config::{CaptionLines, TrainConfig, check_side};
use crate::data::caption::Captioner;
use crate::data::{
    DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, Dataset, Item, Listing, Reader, picture,
};
use crate::error::Result;
use crate::models::Size;

#[derive(Serialize)]
pub struct Survey {
    resolution: usize,
    /// Whether a model decided the buckets.
    has_model: bool,
    pictures: Vec<Picture>,
    skipped: Vec<Skipped>,
    notices: Vec<String>,
}

#[derive(Serialize)]
struct Picture {
    #[serde(flatten)]
    crop: Crop,
    /// As it is written down, and as it is trained with.
    caption: String,
    trained_caption: String,
    /// Whether the caption is all of its file's lines, and not only the first.
    is_whole: bool,
    /// 0 for a picture that is held out.
    repeats: usize,
    references: Vec<Crop>,
    warnings: Vec<String>,
}

/// A picture's file, and how it is scaled and cropped.
#[derive(Serialize)]
struct Crop {
    /// Within the folder.
    file: String,
    path: String,
    /// Widths come first.
    size: [usize; 2],
    scaled: [usize; 2],
    bucket: [usize; 2],
    /// Changes when the file does.
    stamp: String,
}

impl Crop {
    fn new(item: &Item, file: String, stamp: &Stamp) -> Self {
        let width_first = |[height, width]: Size| [width, height];
        Self {
            file,
            path: item.path.display().to_string(),
            size: width_first(item.size),
            scaled: width_first(item.scaled),
            bucket: width_first(item.bucket),
            stamp: format!("{:x}-{:x}", stamp.len, stamp.modified),
        }
    }

    /// A reference has its picture's name, so its folder's name is shown too.
    fn of_reference(item: &Item) -> Self {
        let above = item.path.ancestors().nth(2).unwrap_or(Path::new(""));
        let stamp = Stamp::of(&item.path).unwrap_or_default();
        Self::new(item, relative_name(&item.path, above), &stamp)
    }
}

#[derive(Serialize)]
struct Skipped {
    file: String,
    cause: String,
}

pub fn survey(config: &TrainConfig) -> Result<Survey> {
    config.check_settings()?;
    // The forecast says what is wrong with a model.
    let model = with_local_model(config)
        .and_then(|local| Checkpoint::open(&local.model, &local.model_options, &|_| ()).ok())
        .map(|checkpoint| checkpoint.architecture)
        .map(|own| (own.resolution, own.side_multiple(), own.family().caption_lines));
    let (default_resolution, side_multiple, lines) =
        model.unwrap_or((DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, CaptionLines::First));
    let resolution = config.resolution.unwrap_or(default_resolution);
    check_side("--resolution", resolution, side_multiple)?;

    let listings = Listing::all(config)?;
    let root = root(config, &listings);
    let name = |path: &Path| relative_name(path, &root);
    let skipped = RefCell::new(Vec::new());
    let skip = |path: &Path, cause: &str| {
        skipped.borrow_mut().push(Skipped { file: name(path), cause: cause.into() })
    };
    let as_written = TrainConfig { trigger: None, caption: None, ..config.clone() };
    let (dataset, mut notices) = collect_notices(|report| {
        let reader = Reader { config: &as_written, report, skip: &skip };
        let items = reader.scan(listings, resolution, side_multiple, lines)?;
        Dataset::new(items, &reader)
    });
    // Each picture says that for itself.
    notices.retain(|notice| !notice.contains("pictures have no caption"));
    let dataset = dataset?;

    let items: Vec<_> = dataset.all().collect();
    let stamps: Vec<_> =
        items.iter().map(|item| Stamp::of(&item.path).unwrap_or_default()).collect();
    let originals = duplicates(&items, &stamps);
    let folders = config.all_pictures();
    let describe = |(index, item): (usize, &&Item)| {
        let options = &folders[item.folder];
        let of_run = config.caption.as_ref().filter(|_| !options.regularization);
        let text = Some(&item.caption).filter(|text| !text.is_empty()).or(of_run);
        let captioner = Captioner::new(options, config.trigger.as_deref());

        let warnings = [
            item.caption.is_empty().then(|| "No caption of its own".into()),
            item.is_upscaled().then(|| format!("Upscaled {:.1} times", item.scale())),
            item.is_heavily_cropped()
                .then(|| format!("{:.0}% is cropped away", 100.0 * item.cropped_share())),
            originals
                .get(&index)
                .map(|first| format!("Duplicate of {}", name(&items[*first].path))),
        ];
        Picture {
            crop: Crop::new(item, name(&item.path), &stamps[index]),
            caption: item.caption.clone(),
            trained_caption: captioner.with_trigger(text.map_or("", String::as_str)),
            is_whole: options.lines(lines) != CaptionLines::First,
            repeats: if index < dataset.items.len() { item.repeats } else { 0 },
            references: item.references.iter().map(Crop::of_reference).collect(),
            warnings: warnings.into_iter().flatten().collect(),
        }
    };
    let mut pictures: Vec<_> = items.iter().enumerate().map(describe).collect();
    pictures.sort_by(|a, b| a.crop.file.cmp(&b.crop.file));
    Ok(Survey {
        resolution,
        has_model: model.is_some(),
        pictures,
        skipped: skipped.take(),
        notices,
    })
}

/// What changes when a file does.
#[derive(Default)]
struct Stamp {
    len: u64,
    /// In milliseconds since 1970.
    modified: u128,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some(Self { len: metadata.len(), modified: modified.as_millis() })
    }
}

/// For the index of each duplicate, that of the first file like it. Only files that share a length
/// are read.
fn duplicates(items: &[&Item], stamps: &[Stamp]) -> HashMap<usize, usize> {
    let mut counts = HashMap::<_, usize>::new();
    for stamp in stamps {
        *counts.entry(stamp.len).or_default() += 1;
    }
    let suspects = (0..items.len()).into_par_iter().filter(|index| counts[&stamps[*index].len] > 1);
    let digests: Vec<_> = suspects
        .filter_map(|index| Some((index, blake3::hash(&picture::read(&items[index].path).ok()?))))
        .collect();

    let mut firsts = HashMap::new();
    let mut originals = HashMap::new();
    for (index, digest) in digests {
        let first = *firsts.entry(digest).or_insert(index);
        if first != index {
            originals.insert(index, first);
        }
    }
    originals
}
