//! Shows what a run would train on.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Component, MAIN_SEPARATOR, Path, PathBuf};

use serde::Serialize;

use super::likeness::{self, Flaw};
use crate::checkpoint::{Checkpoint, hub};
use crate::config::{CaptionLines, TrainConfig, check_side};
use crate::data::caption::Captioner;
use crate::data::{
    DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, Dataset, Item, Listing, Reader, picture,
};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::job::{Job, framing};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Row {
    Used {
        file: String,
        caption: String,
        /// 0 for a picture that is held out.
        repeats: usize,
        /// Widths come first.
        bucket: [usize; 2],
        size: [usize; 2],
        regularization: bool,
        masked: bool,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        references: Vec<ReferenceRow>,
        /// What `--vet` found, if that was asked for.
        #[serde(skip_serializing_if = "Option::is_none")]
        findings: Option<Vec<Flaw>>,
    },
    Skipped {
        file: String,
        skipped: String,
    },
}

/// One of a picture's references. Widths come first.
#[derive(Serialize)]
pub struct ReferenceRow {
    pub file: String,
    pub bucket: [usize; 2],
    pub size: [usize; 2],
}

pub struct Showing {
    /// Without this, a model that cannot be opened is only reported.
    pub needs_model: bool,
    /// Where to write each picture as the trainer sees it.
    pub export: Option<PathBuf>,
    pub vets: bool,
}

/// Shows each file, reports what looks wrong, and returns a summary.
pub fn run(
    config: &TrainConfig,
    showing: &Showing,
    show: &dyn Fn(Row),
    report: &dyn Fn(Event),
) -> Result<[String; 2]> {
    let export = showing.export.as_deref();
    config.check_settings()?;
    let mut listings = Listing::all(config)?;
    let folders = config.all_pictures();
    let ModelFacts { resolution, side_multiple, lines, takes_references } =
        model_facts(config, showing.needs_model, report)?;
    listings.iter_mut().for_each(|listing| listing.ignores_references = !takes_references);
    config.resolution.map(|side| check_side("--resolution", side, side_multiple)).transpose()?;
    if let Some(export) = export {
        for folder in
            folders.iter().flat_map(|options| options.references.iter().chain([&options.folder]))
        {
            check_outside(export, folder)?;
        }
    }

    let root = root(config, &listings);
    let name = |path: &Path| relative_name(path, &root);
    let reader = Reader {
        config,
        report,
        skip: &|path, flaw| show(Row::Skipped { file: name(path), skipped: flaw.into() }),
    };
    let items = reader.scan(listings, resolution, side_multiple, lines)?;
    let items = reader.verify(items, |_| false, || Ok(()))?;
    let dataset = Dataset::new(items, &reader)?;
    let flaws = showing.vets.then(|| likeness::vet(config, &dataset, &name, report)).transpose()?;

    let mut exported = HashSet::new();
    for (index, item) in dataset.all().enumerate() {
        let options = &folders[item.folder];
        let width_first = |[height, width]: [usize; 2]| [width, height];
        let bucket = width_first(item.bucket);
        let row_of = |reference: &Item| ReferenceRow {
            file: name(&reference.path),
            bucket: width_first(reference.bucket),
            size: width_first(reference.size),
        };
        show(Row::Used {
            file: name(&item.path),
            caption: Captioner::new(options, None).shown(&item.caption),
            repeats: if index < dataset.items.len() { item.repeats } else { 0 },
            bucket,
            size: width_first(item.size),
            regularization: options.regularization,
            masked: item.mask.is_some(),
            references: item.references.iter().map(row_of).collect(),
            findings: flaws.as_ref().map(|flaws| flaws[&item.path].clone()),
        });
        if let Some(export) = export {
            // A folder that is listed at several resolutions has each picture several times.
            let suffix = if exported.insert(&item.path) {
                String::new()
            } else {
                format!(".{}x{}", bucket[0], bucket[1])
            };
            write(item, &export.join(output_name(&item.path, &root)), &suffix)?;
        }
    }
    warn_of_duplicates(&dataset, report);
    framing::warn(&dataset, &folders, report);
    Ok(summary(&dataset))
}

/// The folder that files are named from. That of a zip file is where it was unpacked.
pub fn root(config: &TrainConfig, listings: &[Listing]) -> PathBuf {
    let first = listings.first().filter(|_| config.data != PathBuf::new());
    first.map(|listing| listing.options.folder.clone()).unwrap_or_default()
}

/// What a model decides of its pictures.
struct ModelFacts {
    resolution: usize,
    /// What the sides of buckets are multiples of.
    side_multiple: usize,
    lines: CaptionLines,
    takes_references: bool,
}

fn model_facts(
    config: &TrainConfig,
    needs_model: bool,
    report: &dyn Fn(Event),
) -> Result<ModelFacts> {
    let is_assumed = config.resolution.is_none()
        && config.all_pictures().iter().any(|folder| folder.resolution.is_none());
    let assumption = match is_assumed {
        true => format!("a resolution of {DEFAULT_RESOLUTION} px is assumed"),
        false => "the run's buckets may differ a little from these".into(),
    };

    if config.model != PathBuf::new() {
        match open_model(config, report) {
            Ok(job) => {
                let architecture = &job.checkpoint.architecture;
                return Ok(ModelFacts {
                    resolution: job.resolution(),
                    side_multiple: architecture.side_multiple(),
                    lines: architecture.family().caption_lines,
                    takes_references: architecture.networks.takes_references(),
                });
            }
            Err(error) if needs_model => return Err(error),
            Err(error) => report(Event::notice(format!(
                "the model cannot be opened, so {assumption}: {error}"
            ))),
        }
    } else if is_assumed {
        report(Event::notice(format!(
            "no model is named, so {assumption}; add --model to see a run's true buckets"
        )));
    }
    Ok(ModelFacts {
        resolution: config.resolution.unwrap_or(DEFAULT_RESOLUTION),
        side_multiple: DEFAULT_SIDE_MULTIPLE,
        lines: CaptionLines::First,
        takes_references: true,
    })
}

/// A job with the config's model and folders. It has none of the recipe, whose faults are no reason
/// not to show pictures.
fn open_model(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Job> {
    let opened = Checkpoint::open_offline(&config.model, &config.model_options, report);
    let checkpoint = opened.map_err(|error| match hub::id(&config.model) {
        Some(id) if hub::cached(id).is_none() => Error::input(
            format!("`{id}` is neither a path nor downloaded, and `data` downloads nothing"),
            "let `lorakiln plan` download it, or give --resolution in place of --model",
        ),
        _ => error,
    })?;
    let pictures = TrainConfig {
        resolution: config.resolution,
        folders: config.all_pictures(),
        ..TrainConfig::new("", "", "")
    };
    Job::new(pictures, checkpoint, Dataset::default())
}

/// `path` within `root` as it is shown, with forward slashes on every system.
pub fn relative_name(path: &Path, root: &Path) -> String {
    let relative = path.strip_prefix(root).ok().filter(|_| path != root).unwrap_or(path);
    relative.to_string_lossy().replace(MAIN_SEPARATOR, "/")
}

/// `path` within `root`, without any part that could lead out of the folder that it is joined to.
pub(super) fn output_name(path: &Path, root: &Path) -> PathBuf {
    let relative = path.strip_prefix(root).unwrap_or(path);
    relative.components().filter(|part| matches!(part, Component::Normal(_))).collect()
}

fn check_outside(export: &Path, folder: &Path) -> Result {
    let absolute = std::path::absolute(export).unwrap_or_default();
    let existing = absolute.ancestors().find_map(|path| path.canonicalize().ok());
    let folder = folder.canonicalize();
    if existing.zip(folder.ok()).is_some_and(|(export, folder)| export.starts_with(folder)) {
        return Err(Error::file(
            export,
            "is among the pictures, so its copies would be trained on",
            "export to another folder",
        ));
    }
    Ok(())
}

fn write(item: &Item, base: &Path, suffix: &str) -> Result {
    let folder = crate::files::folder(base);
    fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
    let path = |ending: &str| {
        let mut path = base.as_os_str().to_owned();
        path.push(suffix);
        path.push(ending);
        PathBuf::from(path)
    };
    let (colours, mask) = item.load(item.fixed_crop())?;
    picture::write_png(&path(".png"), &colours)?;
    for (number, (reference, view)) in item.reference_views(item.fixed_crop()).enumerate() {
        picture::write_png(&path(&format!(".reference{number}.png")), &reference.load(view)?.0)?;
    }
    mask.iter().try_for_each(|mask| picture::write_png(&path(".mask.png"), mask))
}

fn warn_of_duplicates(dataset: &Dataset, report: &dyn Fn(Event)) {
    let mut items: Vec<_> = dataset.all().collect();
    // One result may be meant for several references.
    let contents = |item: &Item| (item.digest, item.reference_digests());
    items.sort_by_cached_key(|item| (contents(item), &item.path));
    items.dedup_by(|a, b| a.path == b.path);
    for same in items.chunk_by(|a, b| contents(a) == contents(b)).filter(|same| same.len() > 1) {
        let names: Vec<_> =
            same.iter().take(5).map(|item| format!("`{}`", item.path.display())).collect();
        report(Event::notice(format!(
            "{} files are duplicates of one picture: {}",
            same.len(),
            names.join(", ")
        )));
    }
}

fn summary(dataset: &Dataset) -> [String; 2] {
    let mut buckets = BTreeMap::<_, usize>::new();
    for item in dataset.items.iter() {
        let [height, width] = item.bucket;
        *buckets.entry([width, height]).or_default() += 1;
    }
    let buckets: Vec<_> = buckets
        .iter()
        .map(|([width, height], count)| format!("{width}x{height} has {count}"))
        .collect();
    let pictures = dataset.items.len();
    let held = dataset.held_out.len();
    let epoch = dataset.epoch_len();
    let paired = dataset.all().filter(|item| !item.references.is_empty()).count();
    let paired = (paired > 0).then(|| format!(" Pictures with references: {paired}."));
    let paired = paired.unwrap_or_default();
    [
        format!(
            "Pictures: {pictures}, and {held} held out. An epoch has {epoch}, with repeats.{paired}"
        ),
        format!("Buckets: {}.", buckets.join(", ")),
    ]
}
