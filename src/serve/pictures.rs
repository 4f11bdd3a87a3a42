//! A folder's pictures as a run would see them. Only headers are read, so it is quick.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use serde::Serialize;

use super::preview::{collect_notices, cuts, local_model};
use crate::commands::data::{relative_name, root};
use crate::config::{CaptionLines, Conventions, Pictures, TrainConfig, check_side};
use crate::data::caption::{self, Captioner};
use crate::data::{
    DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, Dataset, Item, Listing, Reader, archive,
    caption_places, choices, is_list, picture,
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
    /// Those that the user has left out, each shown whole.
    left_out: Vec<Crop>,
    /// What [`stamp`] and [`subject`] gave.
    stamp: String,
    subject: String,
    /// What lies between the tags of the first folder's captions.
    separator: String,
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
    /// Whether each of those lines is a caption of its own.
    draws_lines: bool,
    /// 0 for a picture that is held out.
    repeats: usize,
    references: Vec<Crop>,
    warnings: Vec<String>,
    /// Why its caption cannot be edited.
    locked: Option<&'static str>,
    /// Whether it is cropped at a new place each time.
    is_random: bool,
    /// Such a picture cannot be left out or cropped, as there is no folder to keep that in.
    is_in_zip: bool,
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
    /// As [`Item::crop`].
    crop: Option<[f32; 2]>,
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
            crop: item.crop,
            stamp: format!("{:x}-{:x}", stamp.len, stamp.modified),
        }
    }

    /// A reference has its picture's name, so its folder's name is shown too.
    fn of_reference(reference: &Item, item: &Item) -> Self {
        let above = reference.path.ancestors().nth(2).unwrap_or(Path::new(""));
        let stamp = Stamp::of(&reference.path).unwrap_or_default();
        let crop = item.crop.filter(|_| picture::has_shape(reference.size, item.size));
        Self { crop, ..Self::new(reference, relative_name(&reference.path, above), &stamp) }
    }

    fn whole(path: &Path, file: String) -> Option<Self> {
        let item = Item::alone(path.into()).ok()?;
        let item = Item { scaled: item.size, bucket: item.size, ..item };
        Some(Self::new(&item, file, &Stamp::of(path)?))
    }
}

#[derive(Serialize)]
struct Skipped {
    file: String,
    cause: String,
}

/// The folders that a run names, each once.
pub fn folders(config: &TrainConfig) -> Vec<PathBuf> {
    let all = config.all_pictures().into_iter().map(|options| options.folder);
    let class = config.class_folder().map(|options| options.folder);
    let mut folders = Vec::from_iter(all.filter(|folder| Some(folder) != class.as_ref()));
    folders.sort();
    folders.dedup();
    folders
}

/// Tells the tasks of these folders from those of others.
pub fn subject(config: &TrainConfig) -> String {
    Vec::from_iter(folders(config).iter().map(|folder| folder.display().to_string())).join("\n")
}

/// It changes when any file in the run's folders does.
pub fn stamp(listings: &[Listing]) -> String {
    let mut hasher = blake3::Hasher::new();
    for Listing { files, masks, references, .. } in listings {
        let choices = choices::files(files);
        for path in files.iter().chain(masks).chain(references.iter().flatten()).chain(&choices) {
            let Stamp { len, modified } = Stamp::of(path).unwrap_or_default();
            hasher.update(path.as_os_str().as_encoded_bytes());
            hasher.update(&len.to_le_bytes()).update(&modified.to_le_bytes());
        }
    }
    hasher.finalize().to_string()
}

pub fn survey(config: &TrainConfig) -> Result<Survey> {
    config.check_settings()?;
    let model = local_model(config);
    let facts = model.as_ref().map(|checkpoint| &checkpoint.architecture);
    let facts = facts.map(|own| (own.resolution, own.side_multiple(), own.family().caption_lines));
    let (default_resolution, side_multiple, lines) =
        facts.unwrap_or((DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, CaptionLines::First));
    let resolution = config.resolution.unwrap_or(default_resolution);
    check_side("--resolution", resolution, side_multiple)?;

    let listings = Listing::all(config)?;
    let stamp = stamp(&listings);
    let root = root(config, &listings);
    let name = |path: &Path| relative_name(path, &root);
    let skipped = RefCell::new(Vec::new());
    let left_out = RefCell::new(Vec::new());
    let skip = |path: &Path, cause: &str| match cause {
        choices::LEFT_OUT => left_out.borrow_mut().extend(Crop::whole(path, name(path))),
        _ => skipped.borrow_mut().push(Skipped { file: name(path), cause: cause.into() }),
    };
    let (dataset, mut notices) = collect_notices(|report| {
        let as_written = TrainConfig { trigger: None, caption: None, ..config.clone() };
        let reader = Reader { config: &as_written, report, skip: &skip };
        let items = reader.scan(listings, resolution, side_multiple, lines)?;
        // The forecast says why they make no run, such as that there is only one.
        let dataset = Dataset::new(items.clone(), &reader);
        Ok(dataset.unwrap_or_else(|_| Dataset { items: items.into(), ..Dataset::default() }))
    });
    // Each picture says that for itself.
    notices.retain(|notice| !notice.contains("pictures have no caption"));
    let dataset = match dataset {
        Err(_) if !left_out.borrow().is_empty() => Dataset::default(),
        dataset => dataset?,
    };

    let (mut pictures, trained) = describe(config, &dataset, lines, &name)?;
    for (picture, cut) in pictures.iter_mut().zip(model.iter().flat_map(|at| cuts(at, &trained))) {
        let warn = |[tokens, kept]: [usize; 2]| format!("Cut after {kept} of its {tokens} tokens");
        picture.warnings.extend(cut.map(warn));
    }
    pictures.sort_by(|a, b| a.crop.file.cmp(&b.crop.file));
    Ok(Survey {
        resolution,
        has_model: model.is_some(),
        pictures,
        skipped: skipped.take(),
        notices,
        left_out: left_out.take(),
        stamp,
        subject: subject(config),
        separator: config.pictures.separator.clone(),
    })
}

/// The pictures, and for each the longest text that it is trained on.
fn describe(
    config: &TrainConfig,
    dataset: &Dataset,
    lines: CaptionLines,
    name: &dyn Fn(&Path) -> String,
) -> Result<(Vec<Picture>, Vec<String>)> {
    let items: Vec<_> = dataset.all().collect();
    let stamps: Vec<_> =
        items.iter().map(|item| Stamp::of(&item.path).unwrap_or_default()).collect();
    let originals = duplicates(&items, &stamps);
    let folders = config.all_pictures();
    let with_placeholders = placeholders(config)?;
    let describe = |(index, item): (usize, &&Item)| {
        let options = &folders[item.folder];
        let is_whole = options.lines(lines) != CaptionLines::First;
        let written = with_placeholders.get(&item.path).and_then(|text| match is_whole {
            true => Some(&**text),
            false => text.lines().next(),
        });
        let caption = written.unwrap_or(&item.caption);
        let of_run = config.caption.as_deref().filter(|_| !options.regularization);
        let text = Some(caption).filter(|text| !text.is_empty()).or(of_run);
        let captioner = Captioner::new(options, config.trigger.as_deref());
        let trained_caption = captioner.with_trigger(text.unwrap_or_default());
        let longest = captioner.plain(&trained_caption).max_by_key(String::len);

        let original = originals.get(&index).map(|first| &items[*first].path);
        let warnings = [
            (caption.is_empty() && options.depth.is_none()).then(|| "No caption of its own".into()),
            item.is_upscaled().then(|| format!("Upscaled {:.1} times", item.scale())),
            item.is_heavily_cropped()
                .then(|| format!("{:.0}% is cropped away", 100.0 * item.cropped_share())),
            original
                .filter(|path| **path != item.path)
                .map(|path| format!("Duplicate of {}", name(path))),
        ];
        let picture = Picture {
            crop: Crop::new(item, name(&item.path), &stamps[index]),
            caption: caption.into(),
            trained_caption,
            is_whole,
            draws_lines: options.draws_lines(),
            repeats: if index < dataset.items.len() { item.repeats } else { 0 },
            references: item.references.iter().map(|own| Crop::of_reference(own, item)).collect(),
            warnings: warnings.into_iter().flatten().collect(),
            locked: lock(options),
            is_random: options.random_crop,
            is_in_zip: archive::is_zip(&options.folder),
        };
        (picture, longest.unwrap_or_default())
    };
    Ok(items.iter().enumerate().map(describe).unzip())
}

/// The captions with `[trigger]` or `[name]` in them, which ai-toolkit's conventions read as nothing
/// in a run that has no trigger.
fn placeholders(config: &TrainConfig) -> Result<HashMap<PathBuf, String>> {
    let is_toolkits = |options: &Pictures| options.conventions == Conventions::AiToolkit;
    if !config.all_pictures().iter().any(is_toolkits) {
        return Ok(HashMap::new());
    }
    let listings = Listing::all(config)?.into_iter().filter(|own| is_toolkits(&own.options));
    let places = listings.flat_map(caption_places);
    let texts = places.filter_map(|(path, place)| Some((path, caption::read(&place.file).ok()?.0)));
    Ok(texts.filter(|(_, text)| text.contains('[')).collect())
}

fn lock(options: &Pictures) -> Option<&'static str> {
    match options {
        _ if options.depth.is_some() => Some("A run that learns depth reads no captions."),
        _ if options.metadata.is_some() || is_list(&options.folder) => {
            Some("Its caption is in the file that lists the pictures.")
        }
        _ if archive::is_zip(&options.folder) => {
            Some("It is in a zip file. To edit it, add that file to a folder.")
        }
        _ => None,
    }
}

/// What changes when a file does.
#[derive(Default)]
struct Stamp {
    len: u64,
    /// In microseconds since 1970.
    modified: u128,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some(Self { len: metadata.len(), modified: modified.as_micros() })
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
