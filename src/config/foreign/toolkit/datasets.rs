//! ai-toolkit's datasets, each of which is a folder for each of its resolutions.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::model::kwarg;
use crate::config::foreign::family::Family;
use crate::config::foreign::settings::Settings;
use crate::config::{
    CaptionLines, Conventions, Pictures, ReferenceFit, Subfolders, TrainConfig, spelling,
};

/// A dataset as the first release read it, and what that left out.
struct Dataset {
    pictures: Pictures,
    /// Its `dataset_path`, which wins over its `folder_path`.
    path: Option<PathBuf>,
    sides: Vec<f32>,
    trigger: Option<String>,
    mask_floor: f32,
    caches_text: bool,
}

pub fn read(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let prefixes = settings.entries("datasets");
    let mut datasets = Vec::from_iter(prefixes.iter().map(|prefix| dataset(settings, prefix)));
    if family.takes_references() {
        let fit = reference_fit(settings, family);
        for (dataset, prefix) in datasets.iter_mut().zip(&prefixes) {
            references(settings, prefix, &mut dataset.pictures, fit);
        }
    }
    config.folders = Vec::from_iter(datasets.iter().flat_map(|it| it.folders(it.pictures.clone())));
    trigger(settings, config, &datasets);
    masks(settings, config, &datasets);

    let caches_text = settings.is_on("train.cache_text_embeddings")
        || datasets.iter().any(|dataset| dataset.caches_text);
    let reads_no_captions = settings.is_on("train.unload_text_encoder") && !caches_text;
    if reads_no_captions {
        settings.remark(
            "with `unload_text_encoder`, each caption is the trigger alone, as in ai-toolkit",
        );
    }
    let all_flip = datasets.iter().all(|dataset| dataset.pictures.flip);

    let corrected = |dataset: &Dataset| {
        let mut pictures = dataset.pictures.clone();
        follow_conventions(&mut pictures, family);
        pictures.folder = dataset.path.clone().unwrap_or(pictures.folder);
        // Mirrored pictures are added to their dataset, which then outweighs the others.
        if pictures.flip && !all_flip {
            pictures.repeats *= 2;
        }
        if caches_text {
            pictures.tag_dropout = 0.0;
        }
        // `keep_tokens` keeps tags from being dropped, but not from being shuffled.
        if pictures.tag_dropout == 0.0 {
            pictures.keep_tags = 0;
        }
        if reads_no_captions {
            pictures.caption_dropout = 1.0;
        }
        dataset.folders(pictures)
    };
    config.correct(|config| {
        config.folders = datasets.iter().flat_map(corrected).collect();
        follow_conventions(&mut config.pictures, family);
    });
}

impl Dataset {
    fn folders(&self, pictures: Pictures) -> Vec<Pictures> {
        let at =
            |side: &f32| Pictures { resolution: Some([*side as usize; 2]), ..pictures.clone() };
        self.sides.iter().map(at).collect()
    }
}

fn follow_conventions(pictures: &mut Pictures, family: Family) {
    pictures.conventions = Conventions::AiToolkit;
    pictures.caption_lines = Some(CaptionLines::All);
    pictures.caption_extension.get_or_insert("txt".into());
    let is_coarse = matches!(family, Family::Flux | Family::Chroma | Family::Anima);
    pictures.bucket_step = Some(if is_coarse { 32 } else { 16 });
}

fn reference_fit(settings: &mut Settings, family: Family) -> ReferenceFit {
    match family {
        Family::Kontext => ReferenceFit::Bucket,
        _ if settings.is_on(&kwarg("match_target_res")) => ReferenceFit::Area,
        _ => ReferenceFit::Own,
    }
}

/// The numbered keys, which ai-toolkit's page writes, win over `control_path`.
fn references(settings: &mut Settings, prefix: &str, pictures: &mut Pictures, fit: ReferenceFit) {
    let key = |name: &str| format!("{prefix}{name}");
    let numbered =
        (1..=3).filter_map(|number| settings.path(&key(&format!("control_path_{number}"))));
    pictures.references = numbered.collect();
    if pictures.references.is_empty() {
        let listed = settings.texts(&key("control_path"));
        pictures.references = listed.iter().map(|path| spelling::path(path)).collect();
    }
    settings.skip(&key("control_path"));
    if pictures.references.is_empty() {
        return;
    }

    pictures.reference_fit = fit;
    pictures.keep_unpaired = true;
    let is_whole = settings.boolean(&key("full_size_control_images")).unwrap_or(true);
    if !is_whole && fit == ReferenceFit::Own {
        pictures.reference_fit = ReferenceFit::Area;
        pictures.reference_resolution = Some([512; 2]);
        settings
            .remark("references keep their shape at the area of 512 × 512, and are not stretched");
    }
    let colour = settings.numbers(&key("control_transparent_color"));
    if colour.iter().any(|channel| *channel != 255.0) {
        settings.remark(
            "a transparent reference goes over white, whatever `control_transparent_color` is",
        );
    }
}

fn dataset(settings: &mut Settings, prefix: &str) -> Dataset {
    let key = |name: &str| format!("{prefix}{name}");
    let path = settings.path(&key("dataset_path"));
    let is_square = settings.is_on(&key("square_crop"));
    let extension = settings.text(&key("caption_ext"));
    let pictures = Pictures {
        folder: settings.path(&key("folder_path")).or(path.clone()).unwrap_or_default(),
        subfolders: Subfolders::Plain,
        repeats: settings.count(&key("num_repeats")).unwrap_or(1),
        regularization: settings.is_on(&key("is_reg")),
        buckets: settings.boolean(&key("buckets")).unwrap_or(true) && !is_square,
        upscale: false,
        flip: settings.is_on(&key("flip_x")),
        random_crop: settings.is_on(&key("random_crop")),
        masks: settings.path(&key("mask_path")),
        alpha_mask: settings.is_on(&key("alpha_mask")),
        caption: settings.text(&key("default_caption")),
        caption_extension: settings.text(&key("caption_type")).or(extension),
        caption_dropout: settings.number(&key("caption_dropout_rate")).unwrap_or(0.0),
        shuffle_tags: settings.is_on(&key("shuffle_tokens")),
        tag_dropout: settings.number(&key("token_dropout_rate")).unwrap_or(0.0),
        keep_tags: settings.count(&key("keep_tokens")).unwrap_or(0),
        ..Pictures::default()
    };
    settings.choice(&key("type"), &[("image", ())]);
    if !pictures.has_masks() {
        settings.skip(&key("mask_min_value"));
    }

    let mut sides = settings.numbers(&key("resolution"));
    if sides.is_empty() {
        sides.push(512.0);
    }
    Dataset {
        pictures,
        path,
        sides,
        trigger: settings.text(&key("trigger_word")),
        mask_floor: settings.number(&key("mask_min_value")).unwrap_or(0.0),
        caches_text: settings.is_on(&key("cache_text_embeddings")),
    }
}

/// A run has one trigger, so the datasets' own must agree with each other and with the job's.
fn trigger(settings: &mut Settings, config: &mut TrainConfig, datasets: &[Dataset]) {
    let subjects = datasets.iter().filter(|dataset| !dataset.pictures.regularization);
    let mut triggers: BTreeSet<_> =
        subjects.map(|dataset| dataset.trigger.clone().or(config.trigger.clone())).collect();
    triggers.extend(config.trigger.clone().map(Some));
    if triggers.len() > 1 {
        settings.refuse_as("datasets.*.trigger_word", "a `trigger_word` for each dataset");
    }
    config.trigger = triggers.pop_last().flatten();
}

fn masks(settings: &mut Settings, config: &mut TrainConfig, datasets: &[Dataset]) {
    let masked = datasets.iter().filter(|dataset| dataset.pictures.has_masks());
    let floors = Vec::from_iter(masked.map(|dataset| dataset.mask_floor));
    let Some(&floor) = floors.first() else { return };
    if floors.iter().any(|other| *other != floor) {
        settings.refuse_as("mask_min_value", "a `mask_min_value` for each dataset");
    }
    config.loss.mask_floor = floor;
    config.correct(|config| config.loss.normalize_masks = true);
}
