//! Shows what a run would train on.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::config::{TrainConfig, check_side};
use crate::data::{Dataset, Item, Listing, Reader, caption, picture};
use crate::error::{Error, Result};
use crate::event::Event;

/// Without a model, pictures are cut as for one of 512 px.
const RESOLUTION: usize = 512;
const GRANULE: usize = 8;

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
    },
    Skipped {
        file: String,
        skipped: String,
    },
}

/// Shows each file, reports what looks wrong, and returns a summary. With `export`, writes each
/// picture there as the trainer sees it.
pub fn run(
    config: &TrainConfig,
    export: Option<&Path>,
    show: &dyn Fn(Row),
    report: &dyn Fn(Event),
) -> Result<String> {
    config.check_settings()?;
    let listings = Listing::all(config)?;
    let folders = config.all_pictures();
    let resolution = config.resolution.unwrap_or(RESOLUTION);
    check_side("--resolution", resolution, GRANULE)?;
    export.iter().try_for_each(|export| {
        folders.iter().try_for_each(|own| check_apart(export, &own.folder))
    })?;
    let inner = |path: &Path| path.strip_prefix(&config.data).unwrap_or(path).to_owned();
    let name = |path: &Path| inner(path).to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/");
    let reader = Reader {
        config,
        report,
        skip: &|path, flaw| show(Row::Skipped { file: name(path), skipped: flaw.into() }),
    };
    let items = reader.verify(reader.scan(listings, resolution, GRANULE)?, |_| false, || Ok(()))?;
    let dataset = Dataset::new(items, &reader)?;

    let mut exported = HashSet::new();
    for (place, item) in dataset.all().enumerate() {
        let options = &folders[item.folder];
        let [bucket, size] = [item.bucket, item.size].map(|[height, width]| [width, height]);
        show(Row::Used {
            file: name(&item.path),
            caption: caption::dressed(&item.caption, options, "", None),
            repeats: if place < dataset.items.len() { item.repeats } else { 0 },
            bucket,
            size,
            regularization: options.regularization,
            masked: item.mask.is_some(),
        });
        if let Some(export) = export {
            // A folder that is listed at several resolutions has each picture several times.
            let again = if exported.insert(&item.path) {
                String::new()
            } else {
                format!(".{}x{}", bucket[0], bucket[1])
            };
            write(item, export, &inner(&item.path), &again)?;
        }
    }
    warn(&dataset, report);
    Ok(summary(&dataset))
}

fn check_apart(export: &Path, folder: &Path) -> Result {
    let whole = std::path::absolute(export).unwrap_or_default();
    let existing = whole.ancestors().find_map(|own| own.canonicalize().ok());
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

fn write(item: &Item, export: &Path, inner: &Path, again: &str) -> Result {
    let names = inner.components().filter(|part| matches!(part, std::path::Component::Normal(_)));
    let base = export.join(names.collect::<PathBuf>());
    let folder = crate::files::folder(&base);
    fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
    let path = |ending: &str| {
        PathBuf::from_iter([[base.as_os_str(), again.as_ref(), ending.as_ref()].join("".as_ref())])
    };
    let (colours, mask) = item.see(item.middle())?;
    picture::write_png(&path(".png"), &colours)?;
    mask.iter().try_for_each(|mask| picture::write_png(&path(".mask.png"), mask))
}

fn warn(dataset: &Dataset, report: &dyn Fn(Event)) {
    let mut items: Vec<_> = dataset.all().collect();
    items.sort_by(|a, b| (a.digest, &a.path).cmp(&(b.digest, &b.path)));
    items.dedup_by(|a, b| a.path == b.path);
    for same in items.chunk_by(|a, b| a.digest == b.digest).filter(|same| same.len() > 1) {
        let names: Vec<_> =
            same.iter().take(5).map(|item| format!("`{}`", item.path.display())).collect();
        report(Event::notice(format!(
            "{} files are duplicates of one picture: {}",
            same.len(),
            names.join(", ")
        )));
    }
    let scale = |item: &&Item| item.scaled[1] as f64 / item.size[1] as f64;
    let enlarged = || dataset.all().filter(|item| scale(item) > 1.05);
    if let Some(worst) = enlarged().max_by(|a, b| scale(a).total_cmp(&scale(b))) {
        report(Event::notice(format!(
            "{} pictures are upscaled, `{}` by {:.1} times; the LoRA may learn their blur, so use larger ones or a lower --resolution",
            enlarged().count(),
            worst.path.display(),
            scale(&worst),
        )));
    }
}

fn summary(dataset: &Dataset) -> String {
    let mut buckets = BTreeMap::<_, usize>::new();
    dataset
        .items
        .iter()
        .for_each(|item| *buckets.entry([item.bucket[1], item.bucket[0]]).or_default() += 1);
    let buckets: Vec<_> = buckets
        .iter()
        .map(|([width, height], count)| format!("{width}x{height} has {count}"))
        .collect();
    let pictures = dataset.items.len();
    let held = dataset.held_out.len();
    let epoch = dataset.epoch_len();
    format!(
        "Pictures: {pictures}, and {held} held out. An epoch has {epoch}, with repeats.\nBuckets: {}.",
        buckets.join(", ")
    )
}
