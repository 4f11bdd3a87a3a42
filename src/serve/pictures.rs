//! A folder's pictures as a run would see them. Only headers are read, so it is quick.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{MAIN_SEPARATOR, Path};
use std::time::UNIX_EPOCH;

use image::imageops;
use rayon::prelude::*;
use serde::Serialize;

use super::preview::{at_hand, noting};
use crate::checkpoint::Checkpoint;
use crate::config::{TrainConfig, check_side};
use crate::data::{Dataset, Item, Listing, Reader, caption, picture};
use crate::error::{Error, Result};
use crate::models::Size;

/// Without a model, pictures are cut as for one of 512 px.
const RESOLUTION: usize = 512;
const GRANULE: usize = 8;
const THUMBNAIL_SIDE: usize = 320;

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
    /// Within the folder.
    file: String,
    path: String,
    /// As it is written down, and as it is trained with.
    caption: String,
    trained_caption: String,
    /// 0 for a picture that is held out.
    repeats: usize,
    /// Widths come first.
    size: [usize; 2],
    scaled: [usize; 2],
    bucket: [usize; 2],
    /// Changes when the file does.
    stamp: String,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Skipped {
    file: String,
    cause: String,
}

pub fn survey(config: &TrainConfig) -> Result<Survey> {
    config.check_settings()?;
    // The forecast says what is wrong with a model.
    let model = at_hand(config)
        .and_then(|own| Checkpoint::open(&own.model, &own.model_options, &|_| ()).ok())
        .map(|own| (own.architecture.resolution, own.architecture.side_multiple()));
    let (usual, side_multiple) = model.unwrap_or((RESOLUTION, GRANULE));
    let resolution = config.resolution.unwrap_or(usual);
    check_side("--resolution", resolution, side_multiple)?;

    let name = |path: &Path| {
        let inner = path.strip_prefix(&config.data).unwrap_or(path);
        inner.to_string_lossy().replace(MAIN_SEPARATOR, "/")
    };
    let skipped = RefCell::new(Vec::new());
    let skip = |path: &Path, cause: &str| {
        skipped.borrow_mut().push(Skipped { file: name(path), cause: cause.into() })
    };
    let as_written = TrainConfig { trigger: None, caption: None, ..config.clone() };
    let (dataset, mut notices) = noting(|report| {
        let reader = Reader { config: &as_written, report, skip: &skip };
        Dataset::new(reader.scan(Listing::all(config)?, resolution, side_multiple)?, &reader)
    });
    // Each picture says that for itself.
    notices.retain(|notice| !notice.contains("pictures have no caption"));
    let dataset = dataset?;

    let items: Vec<_> = dataset.all().collect();
    let (stamps, originals) = compare(&items);
    let trigger = config.trigger.as_deref().unwrap_or_default().trim();
    let describe = |(place, item): (usize, &&Item)| {
        let text = Some(&item.caption).filter(|own| !own.is_empty()).or(config.caption.as_ref());
        let scale = item.scaled[1] as f64 / item.size[1] as f64;
        let kept =
            (item.bucket[0] * item.bucket[1]) as f64 / (item.scaled[0] * item.scaled[1]) as f64;
        let warnings = [
            item.caption.is_empty().then(|| "No caption of its own".into()),
            (scale > 1.05).then(|| format!("Upscaled {scale:.1} times")),
            (kept < 0.75).then(|| format!("{:.0}% is cropped away", 100.0 * (1.0 - kept))),
            originals.get(&place).map(|own| format!("Duplicate of {}", name(&items[*own].path))),
        ];
        let [size, scaled, bucket] = [item.size, item.scaled, item.bucket].map(|[h, w]| [w, h]);
        Picture {
            file: name(&item.path),
            path: item.path.display().to_string(),
            caption: item.caption.clone(),
            trained_caption: caption::triggered(text.map_or("", |own| own), trigger),
            repeats: if place < dataset.items.len() { item.repeats } else { 0 },
            size,
            scaled,
            bucket,
            stamp: format!("{:x}-{:x}", stamps[place].0, stamps[place].1),
            warnings: warnings.into_iter().flatten().collect(),
        }
    };
    let mut pictures: Vec<_> = items.iter().enumerate().map(describe).collect();
    pictures.sort_by(|a, b| a.file.cmp(&b.file));
    Ok(Survey {
        resolution,
        has_model: model.is_some(),
        pictures,
        skipped: skipped.take(),
        notices,
    })
}

/// Each file's length and time, and for each duplicate the first file like it. Only files that
/// share a length are read.
fn compare(items: &[&Item]) -> (Vec<(u64, u128)>, HashMap<usize, usize>) {
    let stamp = |item: &&Item| {
        let file = item.path.metadata().ok()?;
        Some((file.len(), file.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_millis()))
    };
    let stamps: Vec<_> = items.iter().map(|item| stamp(item).unwrap_or_default()).collect();
    let mut counts = HashMap::<_, usize>::new();
    stamps.iter().for_each(|(len, _)| *counts.entry(*len).or_default() += 1);
    let suspects = (0..items.len()).into_par_iter().filter(|place| counts[&stamps[*place].0] > 1);
    let digests: Vec<_> = suspects
        .filter_map(|place| Some((place, blake3::hash(&picture::read(&items[place].path).ok()?))))
        .collect();
    let mut firsts = HashMap::new();
    let originals =
        digests.into_iter().map(|(place, digest)| (place, *firsts.entry(digest).or_insert(place)));
    (stamps, originals.filter(|(place, first)| place != first).collect())
}

/// A small JPEG of the `bucket` in the middle of the picture, once that is `scaled`.
pub fn thumbnail(path: &Path, scaled: Size, bucket: Size) -> Result<Vec<u8>> {
    let decoded = picture::read(path).and_then(|bytes| picture::decode(&bytes));
    let (colours, _) = decoded
        .map_err(|flaw| Error::file(path, flaw, "replace it, or the run will leave it out"))?;
    let longest = bucket[0].max(bucket[1]);
    let shrunk =
        |size: Size| size.map(|side| (side * THUMBNAIL_SIDE.min(longest) / longest).max(1));
    let item = Item { scaled: shrunk(scaled), bucket: shrunk(bucket), ..Item::default() };
    // The trainer's filter is slow on a whole photo, so a plain one shrinks it first.
    let [height, width] = item.scaled.map(|side| side as u32);
    let is_large = colours.width() > width && colours.height() > height;
    let colours = if is_large { imageops::thumbnail(&colours, width, height) } else { colours };
    Ok(picture::jpeg(&picture::fit(&colours, item.scaled, item.bucket, item.middle().crop)))
}
