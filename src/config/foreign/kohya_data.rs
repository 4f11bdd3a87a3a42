//! Reads kohya's settings for pictures, from its training config and from its dataset TOML.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value};

use super::musubi;
use super::settings::Settings;
use crate::config::pictures::{CaptionLines, Conventions, Pictures, Subfolders};
use crate::config::train::TrainConfig;
use crate::config::{document, in_file};
use crate::error::{Error, Result};
use crate::event::Event;

/// Whether a config holds nothing but datasets.
pub fn lacks_recipe(table: &Map<String, Value>) -> bool {
    table.keys().all(|key| ["general", "datasets"].contains(&&**key)) && !super::is_kohya(table)
}

/// Replaces the pictures of `config` by those of a dataset TOML.
pub fn read_alone(
    path: &Path,
    config: &mut TrainConfig,
    ignore: &[String],
    report: &dyn Fn(Event),
) -> Result {
    let mut settings = Settings::ignoring(ignore);
    let tree = document::read(path, |text| settings.remark(text))?;
    settings.insert("", tree);
    config.data.clear();
    let batch = datasets(&mut settings, config, true, None);
    config.batch = batch.unwrap_or(config.batch);
    config.correct(|config| config.folders.iter_mut().for_each(follow_kohya));
    skip_the_rest(&mut settings);

    settings.finish(false, report).map_err(|error| in_file(path, error))?;
    if config.folders.is_empty() {
        let error = Error::input(
            "no [[datasets.subsets]] name a folder",
            "give the folder of pictures itself",
        );
        return Err(in_file(path, error));
    }
    Ok(())
}

/// Returns the datasets' own batch size, if they have one.
pub fn read(settings: &mut Settings, config: &mut TrainConfig) -> Option<usize> {
    let kohya_defaults = Pictures {
        subfolders: Subfolders::Numbered,
        buckets: false,
        min_bucket_side: Some(256),
        max_bucket_side: Some(1024),
        bucket_step: Some(64),
        ..Pictures::default()
    };
    let is_masked = settings.is_on("masked_loss");
    let has_stray_repeats = settings.is_set("num_repeats") && !settings.is_checked("num_repeats");
    config.pictures = pictures(settings, "", kohya_defaults, is_masked);
    if let Some([side, _]) = config.pictures.resolution.take_if(|[width, height]| width == height) {
        config.resolution = Some(side);
    }
    held_out(settings, "", config);

    insert_datasets(settings);
    let has_datasets = !settings.entries("datasets").is_empty();
    let takes_repeats = has_datasets || settings.is_set("in_json");
    let given_repeats = takes_repeats.then(|| settings.count("dataset_repeats")).flatten();
    let default_repeats = given_repeats.or(has_stray_repeats.then_some(1));
    let batch = datasets(settings, config, is_masked, default_repeats);
    if config.folders.is_empty() {
        folders(settings, config, default_repeats);
    }
    if has_stray_repeats {
        settings.remark("`num_repeats` is left out, as kohya reads it only in a dataset TOML");
    }
    config.correct(|config| {
        config.folders.iter_mut().chain([&mut config.pictures]).for_each(follow_kohya)
    });

    let has_masks =
        config.pictures.has_masks() || config.all_pictures().iter().any(Pictures::has_masks);
    if is_masked && !has_masks {
        settings.remark("`masked_loss` has no masks, as no `conditioning_data_dir` is named");
    }
    settings.skip("train_data_dir reg_data_dir in_json dataset_repeats");
    skip_the_rest(settings);
    batch
}

/// Adds the file that `dataset_config` names to the settings.
pub fn insert_datasets(settings: &mut Settings) {
    if let Some(path) = settings.path("dataset_config") {
        let tree = settings.read_file(&path);
        settings.insert("", tree.unwrap_or(Value::Object(Default::default())));
    }
}

fn follow_kohya(pictures: &mut Pictures) {
    if pictures.conventions == Conventions::Musubi {
        return;
    }
    pictures.conventions = Conventions::Kohya;
    let lines = if pictures.wildcards { CaptionLines::Random } else { CaptionLines::First };
    pictures.caption_lines = Some(lines);
}

/// Reads the folders of a config that has no datasets.
fn folders(settings: &mut Settings, config: &mut TrainConfig, repeats: Option<usize>) {
    config.data = settings.path("train_data_dir").unwrap_or_default();
    let regularization =
        |folder| Pictures { folder, regularization: true, masks: None, ..config.pictures.clone() };
    config.folders.extend(settings.path("reg_data_dir").map(regularization));

    if let Some(metadata) = settings.path("in_json") {
        config.pictures.metadata = Some(metadata);
        config.pictures.subfolders = Subfolders::Plain;
        config.pictures.repeats = repeats.unwrap_or(1);
        if !config.folders.is_empty() {
            config.correct(|config| config.folders.clear());
            settings.remark("`reg_data_dir` is left out, as kohya ignores it beside `in_json`");
        }
    } else if let Some(repeats) = repeats {
        config.correct(|config| {
            config.pictures.repeats = repeats;
            config.folders.iter_mut().for_each(|folder| folder.repeats = repeats);
        });
    }
}

/// kohya's VAE drops what is left over of a side that is no `multiple`.
pub fn round_sides(settings: &mut Settings, config: &mut TrainConfig, multiple: usize) {
    let pairs = config.folders.iter().chain([&config.pictures]).flat_map(|each| each.resolution);
    if pairs.flatten().chain(config.resolution).all(|side| side.is_multiple_of(multiple)) {
        return;
    }

    let mut rounded = BTreeSet::new();
    config.correct(|config| {
        let folders = config.folders.iter_mut().chain([&mut config.pictures]);
        let unbucketed = folders.filter(|pictures| !pictures.buckets);
        let sides = unbucketed.flat_map(|pictures| pictures.resolution.iter_mut().flatten());
        for side in sides.chain(&mut config.resolution).filter(|side| **side > multiple) {
            let given = std::mem::replace(side, *side / multiple * multiple);
            rounded.extend((given != *side).then(|| format!("{given} to {side}")));
        }
    });
    if !rounded.is_empty() {
        let sides = Vec::from_iter(rounded).join(", ");
        settings.remark(format!("`resolution` is rounded to a multiple of {multiple}: {sides}"));
    }
}

/// Reads `general`, each dataset and each of its subsets, of which the innermost value wins.
/// `repeats` is for a subset that has none at any of these levels. Returns the batch size.
fn datasets(
    settings: &mut Settings,
    config: &mut TrainConfig,
    is_masked: bool,
    repeats: Option<usize>,
) -> Option<usize> {
    if musubi::datasets::recognizes(settings) {
        return musubi::datasets::read(settings, config);
    }
    let inherits =
        |settings: &Settings, prefix: &str| !settings.is_set(&format!("{prefix}num_repeats"));
    let general_repeats = repeats.filter(|_| inherits(settings, "general."));
    let general = pictures(settings, "general.", config.pictures.clone(), is_masked);
    let default_batch = settings.count("general.batch_size");
    let mut batches = Vec::new();
    held_out(settings, "general.", config);
    config.folders.clear();

    let mut inherited_repeats = Vec::new();
    let mut unnamed = Vec::new();

    for prefix in settings.entries("datasets") {
        let dataset_repeats = general_repeats.filter(|_| inherits(settings, &prefix));
        let dataset = pictures(settings, &prefix, general.clone(), is_masked);
        batches.extend(settings.count(&format!("{prefix}batch_size")).or(default_batch));
        held_out(settings, &prefix, config);

        let mut seen = BTreeSet::new();
        for prefix in settings.entries(&format!("{prefix}subsets")) {
            let subset_repeats = dataset_repeats.filter(|_| inherits(settings, &prefix));
            let subset = subset(settings, &prefix, dataset.clone(), is_masked);
            let folder = subset.folder.display().to_string();
            if folder.is_empty() {
                unnamed.push((prefix, subset));
            } else if subset.repeats == 0 {
                settings.remark(format!("`{folder}` is left out, as its `num_repeats` is 0"));
            } else if !seen.insert(subset.folder.clone()) {
                settings.remark(format!("`{folder}` is twice in one dataset, and counts once"));
            } else {
                config.folders.push(subset);
                inherited_repeats.push(subset_repeats);
            }
        }
    }

    if repeats.is_some() {
        config.correct(|config| {
            for (folder, repeats) in config.folders.iter_mut().zip(inherited_repeats) {
                folder.repeats = repeats.unwrap_or(folder.repeats);
            }
        });
    }
    match &unnamed[..] {
        // It is a template, whose one folder `--data` can name.
        [(_, subset)] if config.folders.is_empty() && !subset.regularization => {
            config.pictures = subset.clone()
        }
        _ => {
            for (prefix, _) in unnamed {
                settings.invalid(&format!("{prefix}image_dir"), "", "the folder of pictures");
            }
        }
    }
    one_batch(settings, &batches)
}

/// The batch size that the datasets agree on.
pub fn one_batch(settings: &mut Settings, batches: &[usize]) -> Option<usize> {
    if batches.iter().any(|batch| *batch != batches[0]) {
        settings.fail(Error::input(
            "the datasets differ in `batch_size`, and a run has one",
            "add --ignore batch_size --batch N",
        ));
    }
    batches.first().copied()
}

fn subset(settings: &mut Settings, prefix: &str, dataset: Pictures, is_masked: bool) -> Pictures {
    let key = |name: &str| format!("{prefix}{name}");
    let metadata = settings.path(&key("metadata_file"));
    Pictures {
        folder: settings.path(&key("image_dir")).unwrap_or_default(),
        regularization: settings.is_on(&key("is_reg")),
        subfolders: if metadata.is_some() { Subfolders::Plain } else { Subfolders::Skip },
        metadata,
        ..pictures(settings, prefix, dataset, is_masked)
    }
}

fn pictures(
    settings: &mut Settings,
    prefix: &str,
    inherited: Pictures,
    is_masked: bool,
) -> Pictures {
    let key = |name: &str| format!("{prefix}{name}");
    let resolution = resolution(settings, &key("resolution")).or(inherited.resolution);
    let extensions =
        ["caption_extension", "caption_extention"].map(|name| settings.text(&key(name)));

    Pictures {
        resolution,
        repeats: settings.count_or_zero(&key("num_repeats")).unwrap_or(inherited.repeats),
        buckets: settings.boolean(&key("enable_bucket")).unwrap_or(inherited.buckets),
        min_bucket_side: settings.count(&key("min_bucket_reso")).or(inherited.min_bucket_side),
        max_bucket_side: settings.count(&key("max_bucket_reso")).or(inherited.max_bucket_side),
        bucket_step: settings.count(&key("bucket_reso_steps")).or(inherited.bucket_step),
        upscale: settings.boolean(&key("bucket_no_upscale")).map_or(inherited.upscale, |no| !no),
        flip: settings.boolean(&key("flip_aug")).unwrap_or(inherited.flip),
        random_crop: settings.boolean(&key("random_crop")).unwrap_or(inherited.random_crop),
        masks: is_masked
            .then(|| settings.path(&key("conditioning_data_dir")))
            .flatten()
            .or(inherited.masks),
        alpha_mask: settings.boolean(&key("alpha_mask")).unwrap_or(inherited.alpha_mask),
        caption: settings.text_over(&key("class_tokens"), inherited.caption),
        caption_extension: extensions.into_iter().flatten().next().or(inherited.caption_extension),
        wildcards: settings.boolean(&key("enable_wildcard")).unwrap_or(inherited.wildcards),
        prefix: settings.text_over(&key("caption_prefix"), inherited.prefix),
        suffix: settings.text_over(&key("caption_suffix"), inherited.suffix),
        caption_dropout: settings
            .number(&key("caption_dropout_rate"))
            .unwrap_or(inherited.caption_dropout),
        caption_dropout_epochs: settings
            .count_or_zero(&key("caption_dropout_every_n_epochs"))
            .or(inherited.caption_dropout_epochs)
            .filter(|epochs| *epochs > 0),
        shuffle_tags: settings.boolean(&key("shuffle_caption")).unwrap_or(inherited.shuffle_tags),
        tag_dropout: settings
            .number(&key("caption_tag_dropout_rate"))
            .unwrap_or(inherited.tag_dropout),
        keep_tags: settings.count_or_zero(&key("keep_tokens")).unwrap_or(inherited.keep_tags),
        keep_tags_separator: settings
            .text_over(&key("keep_tokens_separator"), inherited.keep_tags_separator),
        separator: settings.text(&key("caption_separator")).unwrap_or(inherited.separator),
        secondary_separator: settings
            .text_over(&key("secondary_separator"), inherited.secondary_separator),
        ..inherited
    }
}

/// A width and a height.
pub fn resolution(settings: &mut Settings, key: &str) -> Option<[usize; 2]> {
    match settings.numbers(key)[..] {
        [] => None,
        [side] => Some([side as usize; 2]),
        [width, height] => Some([width as usize, height as usize]),
        _ => {
            settings.invalid(key, "more than two numbers", "a side, or a width and a height");
            None
        }
    }
}

fn held_out(settings: &mut Settings, prefix: &str, config: &mut TrainConfig) {
    let options = &mut config.held_out;
    options.fraction =
        settings.nonzero_number(&format!("{prefix}validation_split")).unwrap_or(options.fraction);
    options.seed = settings.integer(&format!("{prefix}validation_seed")).or(options.seed);
}

fn skip_the_rest(settings: &mut Settings) {
    settings.skip("cache_info custom_attributes.* conditioning_data_dir token_warmup_min resize_interpolation debug_dataset");
    settings.refuse(
        "weighted_captions token_warmup_step color_aug face_crop_aug_range network_multiplier=1
        dataset_class controlnet_model_name_or_path",
    );
}
