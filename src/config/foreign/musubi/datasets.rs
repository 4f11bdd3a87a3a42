//! Reads musubi's dataset TOML, in which each dataset is a folder or a list of pictures.

use crate::config::foreign::kohya_data;
use crate::config::foreign::settings::Settings;
use crate::config::{Conventions, MAX_SIDE, Pictures, ReferenceFit, Subfolders, TrainConfig};
use crate::error::Error;

const SOURCES: [&str; 4] =
    ["image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file"];
/// What the sides of buckets are multiples of, for every model that lorakiln has.
const BUCKET_STEP: usize = 16;

pub fn recognizes(settings: &Settings) -> bool {
    let has_source =
        |prefix: &String| SOURCES.iter().any(|name| settings.is_set(&format!("{prefix}{name}")));
    settings.entries("datasets").iter().any(has_source)
}

/// Returns the batch size.
pub fn read(settings: &mut Settings, config: &mut TrainConfig) -> Option<usize> {
    let musubi_defaults = Pictures {
        subfolders: Subfolders::Skip,
        conventions: Conventions::Musubi,
        resolution: Some([960, 544]),
        buckets: false,
        bucket_step: Some(BUCKET_STEP),
        ..Pictures::default()
    };
    let general = shared(settings, "general.", musubi_defaults);
    let default_batch = settings.count("general.batch_size");
    let mut batches = Vec::new();
    config.folders.clear();

    for prefix in settings.entries("datasets") {
        let key = |name: &str| format!("{prefix}{name}");
        if let Some(video) = SOURCES[2..].iter().find(|name| settings.is_set(&key(name))) {
            settings.take_under(&prefix);
            settings.fail(Error::input(
                format!("`{}` names videos, and lorakiln trains only on pictures", key(video)),
                "take that dataset out",
            ));
            continue;
        }

        let mut pictures = shared(settings, &prefix, general.clone());
        batches.push(settings.count(&key("batch_size")).or(default_batch).unwrap_or(1));
        match settings.path(&key("image_directory")) {
            Some(folder) => {
                pictures.folder = folder;
                pictures.references.extend(settings.path(&key("control_directory")));
            }
            None => pictures.folder = settings.path(&key("image_jsonl_file")).unwrap_or_default(),
        }
        reference_size(settings, &prefix, &mut pictures);

        if pictures.folder.as_os_str().is_empty() {
            settings.invalid(&key("image_directory"), "", "the folder of pictures");
        } else if pictures.repeats == 0 {
            let folder = pictures.folder.display();
            settings.remark(format!("`{folder}` is left out, as its `num_repeats` is 0"));
        } else {
            config.folders.push(pictures);
        }
    }
    settings.skip("cache_directory image_jsonl_file control_directory fp_*");
    settings.refuse("multiple_target");
    kohya_data::one_batch(settings, &batches)
}

/// What `general` may hold too.
fn shared(settings: &mut Settings, prefix: &str, inherited: Pictures) -> Pictures {
    let key = |name: &str| format!("{prefix}{name}");
    let mut pictures = Pictures {
        resolution: kohya_data::resolution(settings, &key("resolution")).or(inherited.resolution),
        repeats: settings.count_or_zero(&key("num_repeats")).unwrap_or(inherited.repeats),
        buckets: settings.boolean(&key("enable_bucket")).unwrap_or(inherited.buckets),
        upscale: settings.boolean(&key("bucket_no_upscale")).map_or(inherited.upscale, |no| !no),
        caption_extension: settings.text(&key("caption_extension")).or(inherited.caption_extension),
        ..inherited
    };
    // The narrowest bucket is half as wide as the square one.
    let [width, height] = pictures.resolution.unwrap_or_default().map(|side| side.min(MAX_SIDE));
    let least = ((width * height).isqrt() / 2 / BUCKET_STEP).max(1) * BUCKET_STEP;
    pictures.min_bucket_side = Some(least);
    pictures.max_bucket_side =
        Some((width * height / least).max(least) / BUCKET_STEP * BUCKET_STEP);
    pictures
}

fn reference_size(settings: &mut Settings, prefix: &str, pictures: &mut Pictures) {
    let resolution = kohya_data::resolution(settings, &format!("{prefix}control_resolution"));
    let keeps_size = settings.is_on(&format!("{prefix}no_resize_control"));
    (pictures.reference_fit, pictures.reference_resolution) = match resolution {
        _ if keeps_size => (ReferenceFit::Own, resolution.or(Some([MAX_SIDE; 2]))),
        Some(_) => (ReferenceFit::Area, resolution),
        None => (ReferenceFit::Bucket, None),
    };
}
