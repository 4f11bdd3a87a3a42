//! The flags of a run's pictures, which `data` takes too.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::Args;

use super::args::word;
use super::flags::{Model, over};
use crate::config::foreign::{Flags, Resume};
use crate::config::{CaptionLines, Pictures, Sources, TrainConfig, check_range, foreign, native};
use crate::data::archive::is_zip;
use crate::data::is_list;
use crate::error::{Error, Result};
use crate::event::Event;

#[derive(Args, Clone)]
pub struct Folder {
    /// The side of a square picture, or W,H; other shapes get the same area [default: the model's own]
    #[arg(long, value_name = "N", value_parser = super::flags::sides)]
    resolution: Option<(usize, usize)>,
    /// The caption of pictures that have none, but for class pictures
    #[arg(long, visible_alias = "instance-prompt", value_name = "TEXT")]
    caption: Option<String>,
    /// A word to put at the start of each caption that lacks it
    #[arg(long, value_name = "WORD")]
    trigger: Option<String>,
    /// Any setting of docs/settings.md, such as loss.kind=huber; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Go on without these settings of another trainer's config
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    pub ignore: Vec<String>,
    /// Show each picture N times in an epoch, times any number in its subfolder's name [default: 1]
    #[arg(long, help_heading = "Pictures", value_name = "N")]
    repeats: Option<usize>,
    /// Regularization pictures, which show the subject's class
    #[arg(long, help_heading = "Pictures", value_name = "DIR")]
    reg_data: Option<PathBuf>,
    /// Pictures of the same names, white where the loss counts
    #[arg(long, help_heading = "Pictures", value_name = "DIR")]
    masks: Option<PathBuf>,
    /// What the model edits into each picture, as NAME.png or NAME_0.png, NAME_1.png; may be repeated
    #[arg(long, help_heading = "Pictures", value_name = "DIR")]
    references: Vec<PathBuf>,
    /// Learn depth from 16-bit PNGs of the same names, or from a list of `picture depth` pairs
    #[arg(long, help_heading = "Pictures", value_name = "DIR|FILE")]
    depth: Option<PathBuf>,
    /// Read a caption's first line, all its lines, or a random one each time [default: first]
    #[arg(long, help_heading = "Pictures", value_parser = word::<CaptionLines>(&["first", "all", "random"]))]
    caption_lines: Option<CaptionLines>,
    /// Mirror each picture half of the time
    #[arg(long, help_heading = "Pictures")]
    flip: bool,
    /// Shuffle each caption's tags, which commas part
    #[arg(long, help_heading = "Pictures")]
    shuffle_tags: bool,
    /// Leave the first N tags in place
    #[arg(long, help_heading = "Pictures", value_name = "N")]
    keep_tags: Option<usize>,
    /// The chance that a picture is trained without its caption
    #[arg(long, help_heading = "Pictures", value_name = "X")]
    caption_dropout: Option<f32>,
    /// The share of the pictures whose loss is measured, and that are not trained on
    #[arg(long, help_heading = "Pictures", value_name = "X")]
    held_out: Option<f32>,
}

impl Folder {
    /// The run of a folder of pictures, or of any config.
    pub fn config(
        self,
        source: PathBuf,
        model: Model,
        mut flags: Flags,
        report: &dyn Fn(Event),
    ) -> Result<TrainConfig> {
        let resume = Resume::take(&mut flags, &self.ignore);
        let file = (source.is_file() && !is_zip(&source) && !is_list(&source)).then_some(&*source);
        let (config, swap) =
            Sources { file, flags, ignore: &self.ignore }.read_with_swap(report)?;
        let apply = |mut config: TrainConfig, report: &dyn Fn(Event)| {
            if file.is_none() {
                move_pictures(&mut config, source.clone(), false)?;
            }
            model.clone().apply(&mut config.model, &mut config.model_options, report);
            self.clone().apply(config, report)
        };

        let config = apply(config, report)?;
        if config.model == PathBuf::new() && model != Model::default() {
            return Err(Error::input("a model's flags are given, but no model", "add --model"));
        }
        resume.explain(&config, report)?;
        if let Some(swap) = swap {
            swap.warn(&config, |ours| apply(ours, &|_| ()), report);
        }
        Ok(config)
    }

    /// Gives the config the pictures of each `--data`.
    pub fn name_data(
        &self,
        config: &mut TrainConfig,
        data: &[PathBuf],
        ignore: &[String],
        report: &dyn Fn(Event),
    ) -> Result {
        let (datasets, folders): (Vec<_>, Vec<_>) = data.iter().partition(|path| is_dataset(path));
        check_distinct(&folders, report)?;
        if data.len() > 1 && self.masks.as_ref().or(self.depth.as_ref()).is_some() {
            report(Event::notice(
                "--masks and --depth hold for every --data, so pictures of one name share a file; \
                 [[folders]] in a config can give each folder its own",
            ));
        }
        if data.len() > 1 && !self.references.is_empty() {
            report(Event::notice(
                "each --references holds for every --data, so pictures of one name share a \
                 reference; [[folders]] in a config can give each folder its own",
            ));
        }

        match (&datasets[..], &folders[..]) {
            ([], []) => Ok(()),
            ([], [folder]) => move_pictures(config, folder.into(), false),
            ([], _) => name_several(config, &folders),
            ([file], _) => {
                foreign::kohya_datasets(file, config, ignore, report)?;
                if let Some(twice) = folders.iter().find(|folder| is_listed(config, folder)) {
                    let cause =
                        format!("is given as --data, and `{}` names it too", file.display());
                    return Err(Error::file(twice, cause, "name it once"));
                }
                let like = [config.pictures.clone()];
                add_folders(config, &folders, &like);
                Ok(())
            }
            _ => Err(Error::input(
                "--data names more than one dataset TOML",
                "put their [[datasets]] in one file",
            )),
        }
    }

    pub fn apply(self, mut config: TrainConfig, report: &dyn Fn(Event)) -> Result<TrainConfig> {
        check_range("--repeats", self.repeats.unwrap_or(1), 1..=100_000)?;
        if let Some(folder) = self.reg_data {
            move_pictures(&mut config, folder, true)?;
        }
        over(&mut config.caption, self.caption);
        over(&mut config.trigger, self.trigger);
        over(&mut config.held_out.fraction, self.held_out);

        let mut dropped_bucket_limits = false;
        for pictures in config.folders.iter_mut().chain([&mut config.pictures]) {
            pictures.flip |= self.flip;
            pictures.shuffle_tags |= self.shuffle_tags;
            // Regularization pictures are repeated to match the others.
            over(&mut pictures.repeats, self.repeats.filter(|_| !pictures.regularization));
            over(&mut pictures.caption_lines, self.caption_lines);
            over(&mut pictures.keep_tags, self.keep_tags);
            over(&mut pictures.caption_dropout, self.caption_dropout);
            over(&mut pictures.masks, self.masks.clone().filter(|_| !pictures.regularization));
            over(&mut pictures.depth, self.depth.clone());
            if !self.references.is_empty() && !pictures.regularization {
                pictures.references = self.references.clone();
            }

            let Some((width, height)) = self.resolution else { continue };
            config.resolution = (width == height).then_some(width);
            pictures.resolution = (width != height).then_some([width, height]);
            if pictures.min_bucket_side.is_some_and(|min| min > width.min(height))
                || pictures.max_bucket_side.is_some_and(|max| max < width.max(height))
            {
                pictures.min_bucket_side = None;
                pictures.max_bucket_side = None;
                pictures.bucket_step = None;
                dropped_bucket_limits |= pictures.buckets;
            }
        }
        if dropped_bucket_limits {
            report(Event::notice(
                "the config's limits on buckets are left out, as --resolution lies beyond them",
            ));
        }

        if self.resolution.is_some() {
            // A folder that was listed at several resolutions now has one.
            config.folders.dedup();
        }
        self.set.iter().try_fold(config, |config, setting| native::set(config, setting))
    }
}

pub fn is_dataset(path: &Path) -> bool {
    path.is_file() && crate::files::extension(path) == "toml"
}

/// One spelling for all of a folder's.
fn real(folder: &Path) -> PathBuf {
    folder.canonicalize().unwrap_or_else(|_| folder.into())
}

/// Refuses a folder that is given twice, and tells of one that lies in another.
fn check_distinct(folders: &[&PathBuf], report: &dyn Fn(Event)) -> Result {
    let reals: Vec<_> = folders.iter().map(|folder| real(folder)).collect();
    for (index, (folder, path)) in folders.iter().zip(&reals).enumerate() {
        if reals[..index].contains(path) {
            let remedy = "give it once; to show its pictures more often, use --repeats, or \
                          `repeats` in a config's [[folders]]";
            return Err(Error::file(folder, "is given twice as --data", remedy));
        }
        if let Some(outer) = reals.iter().position(|outer| outer != path && path.starts_with(outer))
        {
            report(Event::notice(format!(
                "`{}` lies in `{}`, so its pictures count in both",
                folder.display(),
                folders[outer].display()
            )));
        }
    }
    Ok(())
}

/// Whether the config's `folders` train on `folder` already.
fn is_listed(config: &TrainConfig, folder: &Path) -> bool {
    let folder = real(folder);
    config.folders.iter().any(|listed| !listed.regularization && real(&listed.folder) == folder)
}

/// The first folder stands for the config's, as it would alone, and the others are read like it.
/// One that the config lists already keeps its entry.
fn name_several(config: &mut TrainConfig, folders: &[&PathBuf]) -> Result {
    let (listed, mut new): (Vec<&PathBuf>, Vec<_>) =
        folders.iter().partition(|folder| is_listed(config, folder));
    let has_data = config.data != PathBuf::new();
    let first = match listed.first() {
        Some(first) if !has_data || new.is_empty() => {
            config.data.clear();
            *first
        }
        _ => {
            let first = new.remove(0);
            move_pictures(config, first.clone(), false)?;
            first
        }
    };

    // A config may list its one folder at several resolutions.
    let is_first = |entry: &Pictures| !entry.regularization && real(&entry.folder) == real(first);
    let like: Vec<_> = config.all_pictures().into_iter().filter(is_first).collect();
    add_folders(config, &new, &like);
    Ok(())
}

/// Lists each of `folders` once with each of the settings in `like`.
fn add_folders(config: &mut TrainConfig, folders: &[&PathBuf], like: &[Pictures]) {
    for folder in folders {
        let entry = |like: &Pictures| Pictures { folder: folder.into(), ..like.clone() };
        config.folders.extend(like.iter().map(entry));
    }
}

/// Points the config's training pictures, or its regularization pictures, to `folder`.
fn move_pictures(config: &mut TrainConfig, folder: PathBuf, regularization: bool) -> Result {
    let is_moved = |pictures: &Pictures| pictures.regularization == regularization;
    let named: BTreeSet<_> = config
        .folders
        .iter()
        .filter(|pictures| is_moved(pictures))
        .map(|pictures| &pictures.folder)
        .collect();
    match named.len() {
        count if !regularization && (count == 0 || config.data != PathBuf::new()) => {
            config.data = folder
        }
        0 => config.folders.push(Pictures {
            folder,
            regularization,
            masks: None,
            references: Vec::new(),
            metadata: None,
            ..config.pictures.clone()
        }),
        1 => {
            for pictures in config.folders.iter_mut().filter(|pictures| is_moved(pictures)) {
                pictures.folder = folder.clone();
            }
        }
        count => {
            let message = format!(
                "the config names {count} folders, so `{}` cannot stand for them",
                folder.display()
            );
            return Err(Error::input(message, "change their paths in the config"));
        }
    }
    Ok(())
}
