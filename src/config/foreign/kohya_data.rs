//! kohya's folders, and its dataset TOML.

use std::path::Path;

use serde_json::Value;

use super::settings::Settings;
use crate::config::document;
use crate::config::pictures::{Pictures, Subfolders};
use crate::config::train::TrainConfig;
use crate::error::{Error, Result};
use crate::event::Event;

/// Replaces the pictures of `config` by those of a dataset TOML.
pub fn read_alone(
    path: &Path,
    config: &mut TrainConfig,
    ignore: &[String],
    report: &dyn Fn(Event),
) -> Result {
    let mut settings = Settings::ignoring(ignore);
    settings.insert("", document::read(path)?);
    config.data.clear();
    let batch = datasets(&mut settings, config, true);
    config.batch = batch.unwrap_or(config.batch);
    pass_the_rest(&mut settings);
    let result = settings.finish(false, report).and_then(|()| match config.folders.is_empty() {
        true => Err(Error::input(
            "no [[datasets.subsets]] name a folder",
            "give the folder of pictures itself",
        )),
        false => Ok(()),
    });
    result
        .map_err(|error| Error::input(format!("in `{}`, {error}", path.display()), error.remedy()))
}

/// Returns the datasets' own batch size, if they have one.
pub fn read(settings: &mut Settings, config: &mut TrainConfig) -> Option<usize> {
    let kohyas = Pictures {
        subfolders: Subfolders::Numbered,
        buckets: false,
        min_bucket_side: Some(256),
        max_bucket_side: Some(1024),
        bucket_step: Some(64),
        ..Pictures::default()
    };
    let is_masked = settings.is_on("masked_loss");
    config.pictures = pictures(settings, "", kohyas, is_masked);
    if let Some([side, _]) = config.pictures.resolution.take_if(|[width, height]| width == height) {
        config.resolution = Some(side);
    }
    held_out(settings, "", config);
    if let Some(path) = settings.path("dataset_config") {
        let tree = document::read(&path).map_err(|error| settings.fail(error));
        settings.insert("", tree.unwrap_or(Value::Object(Default::default())));
    }
    let batch = datasets(settings, config, is_masked);
    if config.folders.is_empty() {
        config.data = settings.path("train_data_dir").unwrap_or_default();
        let regularization = |folder| Pictures {
            folder,
            regularization: true,
            masks: None,
            ..config.pictures.clone()
        };
        config.folders.extend(settings.path("reg_data_dir").map(regularization));
        if let Some(metadata) = settings.path("in_json") {
            config.pictures.metadata = Some(metadata);
            config.pictures.subfolders = Subfolders::Plain;
            config.pictures.repeats = settings.count("dataset_repeats").unwrap_or(1);
        }
    }
    if is_masked
        && !config
            .all_pictures()
            .iter()
            .chain([&config.pictures])
            .any(|own| own.masks.is_some() || own.alpha_mask)
    {
        settings.remark("`masked_loss` has no masks, as no `conditioning_data_dir` is named");
    }
    settings.pass("train_data_dir reg_data_dir in_json dataset_repeats");
    pass_the_rest(settings);
    batch
}

/// The innermost value wins.
fn datasets(settings: &mut Settings, config: &mut TrainConfig, is_masked: bool) -> Option<usize> {
    let general = pictures(settings, "general.", config.pictures.clone(), is_masked);
    let usual = settings.count("general.batch_size");
    let mut batches = Vec::new();
    held_out(settings, "general.", config);
    config.folders.clear();
    for prefix in settings.entries("datasets") {
        let dataset = pictures(settings, &prefix, general.clone(), is_masked);
        batches.extend(settings.count(&format!("{prefix}batch_size")).or(usual));
        held_out(settings, &prefix, config);
        let first = config.folders.len();
        for prefix in settings.entries(&format!("{prefix}subsets")) {
            let key = |name: &str| format!("{prefix}{name}");
            let mut own = pictures(settings, &prefix, dataset.clone(), is_masked);
            own.regularization = settings.is_on(&key("is_reg"));
            own.metadata = settings.path(&key("metadata_file"));
            own.subfolders =
                if own.metadata.is_some() { Subfolders::Plain } else { Subfolders::Skip };
            match settings.path(&key("image_dir")) {
                None => settings.wrong(&key("image_dir"), "", "the folder of pictures"),
                Some(folder)
                    if config.folders[first..].iter().any(|earlier| earlier.folder == folder) =>
                {
                    settings.remark(format!(
                        "`{}` is twice in one dataset, and counts once",
                        folder.display()
                    ));
                }
                Some(folder) => config.folders.push(Pictures { folder, ..own }),
            }
        }
    }
    if batches.iter().any(|batch| *batch != batches[0]) {
        settings.fail(Error::input(
            "the datasets differ in `batch_size`, and a run has one",
            "add --ignore batch_size --batch N",
        ));
    }
    batches.first().copied()
}

fn pictures(settings: &mut Settings, prefix: &str, usual: Pictures, is_masked: bool) -> Pictures {
    let key = |name: &str| format!("{prefix}{name}");
    let resolution = match settings.numbers(&key("resolution"))[..] {
        [] => usual.resolution,
        [side] => Some([side as usize; 2]),
        [width, height] => Some([width as usize, height as usize]),
        _ => {
            settings.wrong(
                &key("resolution"),
                "more than two numbers",
                "a side, or a width and a height",
            );
            None
        }
    };
    let extensions =
        ["caption_extension", "caption_extention"].map(|name| settings.text(&key(name)));
    let count = |settings: &mut Settings, name: &str| {
        settings.whole(&key(name)).map(|own| own.min(1 << 31) as usize)
    };
    Pictures {
        resolution,
        repeats: count(settings, "num_repeats").unwrap_or(usual.repeats),
        buckets: settings.truth(&key("enable_bucket")).unwrap_or(usual.buckets),
        min_bucket_side: settings.count(&key("min_bucket_reso")).or(usual.min_bucket_side),
        max_bucket_side: settings.count(&key("max_bucket_reso")).or(usual.max_bucket_side),
        bucket_step: settings.count(&key("bucket_reso_steps")).or(usual.bucket_step),
        upscale: settings.truth(&key("bucket_no_upscale")).map_or(usual.upscale, |no| !no),
        flip: settings.truth(&key("flip_aug")).unwrap_or(usual.flip),
        random_crop: settings.truth(&key("random_crop")).unwrap_or(usual.random_crop),
        masks: is_masked
            .then(|| settings.path(&key("conditioning_data_dir")))
            .flatten()
            .or(usual.masks),
        alpha_mask: settings.truth(&key("alpha_mask")).unwrap_or(usual.alpha_mask),
        caption: settings.text_over(&key("class_tokens"), usual.caption),
        caption_extension: extensions.into_iter().flatten().next().or(usual.caption_extension),
        prefix: settings.text_over(&key("caption_prefix"), usual.prefix),
        suffix: settings.text_over(&key("caption_suffix"), usual.suffix),
        caption_dropout: settings
            .number(&key("caption_dropout_rate"))
            .unwrap_or(usual.caption_dropout),
        caption_dropout_epochs: count(settings, "caption_dropout_every_n_epochs")
            .or(usual.caption_dropout_epochs)
            .filter(|own| *own > 0),
        shuffle_tags: settings.truth(&key("shuffle_caption")).unwrap_or(usual.shuffle_tags),
        tag_dropout: settings.number(&key("caption_tag_dropout_rate")).unwrap_or(usual.tag_dropout),
        keep_tags: count(settings, "keep_tokens").unwrap_or(usual.keep_tags),
        keep_tags_separator: settings
            .text_over(&key("keep_tokens_separator"), usual.keep_tags_separator),
        separator: settings.text(&key("caption_separator")).unwrap_or(usual.separator),
        secondary_separator: settings
            .text_over(&key("secondary_separator"), usual.secondary_separator),
        ..usual
    }
}

fn held_out(settings: &mut Settings, prefix: &str, config: &mut TrainConfig) {
    let own = &mut config.held_out;
    own.fraction = settings.amount(&format!("{prefix}validation_split")).unwrap_or(own.fraction);
    own.seed = settings.whole(&format!("{prefix}validation_seed")).or(own.seed);
}

fn pass_the_rest(settings: &mut Settings) {
    settings.pass("cache_info custom_attributes.* conditioning_data_dir token_warmup_min resize_interpolation debug_dataset");
    settings.refuse(
        "weighted_captions enable_wildcard token_warmup_step color_aug face_crop_aug_range network_multiplier=1
        dataset_class controlnet_model_name_or_path",
    );
}
