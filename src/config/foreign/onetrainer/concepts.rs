//! OneTrainer's concepts, each of which is a folder of pictures.

use crate::config::foreign::settings::Settings;
use crate::config::{CaptionLines, Conventions, Pictures, Subfolders, TrainConfig};

/// These matter only with a switch that is honoured or refused.
const NEEDLESS: &str = "name seed *_variations image.random_* image.resolution_override
    text.prompt_path text.tag_dropout_* text.caps_randomize_*";
const REFUSED: &str = "loss_weight=1 balancing_strategy=REPEATS text.prompt_source=sample
    text.caps_randomize_enable text.caps_randomize_lowercase image.enable_*";

/// Each makes a folder of every concept.
const MAX_RESOLUTIONS: usize = 16;

/// A resolution, and whether its pictures keep their shapes.
type Resolution = ([usize; 2], bool);

pub fn read(settings: &mut Settings, config: &mut TrainConfig, prefixes: &[String]) {
    let buckets = settings.boolean("aspect_ratio_bucketing").unwrap_or(true);
    let caches = settings.boolean("latent_caching").unwrap_or(true);
    let resolutions = resolutions(settings, "resolution", buckets);
    let ([width, height], has_buckets) = resolutions[0];
    config.resolution = (width == height).then_some(width);
    config.pictures = Pictures {
        conventions: Conventions::OneTrainer,
        caption_lines: Some(CaptionLines::Random),
        subfolders: Subfolders::Skip,
        resolution: (width != height).then_some([width, height]),
        buckets: has_buckets,
        ..config.pictures.clone()
    };

    let mut counts = Vec::new();
    for prefix in prefixes {
        let Some(pictures) = concept(settings, prefix, &config.pictures, caches) else { continue };
        let own = settings.is_on(&format!("{prefix}image.enable_resolution_override")).then(|| {
            self::resolutions(settings, &format!("{prefix}image.resolution_override"), buckets)
        });
        let resolutions = own.as_ref().unwrap_or(&resolutions);
        let at = |&(size, buckets): &Resolution| Pictures {
            resolution: Some(size),
            buckets,
            ..pictures.clone()
        };
        config.folders.extend(resolutions.iter().map(at));
        counts.push(resolutions.len());

        let keys = |names: &str| {
            Vec::from_iter(names.split_whitespace().map(|name| format!("{prefix}{name}"))).join(" ")
        };
        settings.refuse(&keys(REFUSED));
        settings.skip(&keys(NEEDLESS));
    }
    if prefixes.is_empty() && resolutions.len() > 1 {
        settings.remark("without concepts, only the first of `resolution` is used");
    }
    shorten(settings, config, &counts);
}

/// OneTrainer draws one of a picture's resolutions in each epoch, and an epoch here has them all.
fn shorten(settings: &mut Settings, config: &mut TrainConfig, counts: &[usize]) {
    let count = counts.first().copied().unwrap_or(1);
    if counts.iter().any(|other| *other != count) {
        let name = "concepts with different numbers of resolutions";
        settings.refuse_as("enable_resolution_override", name);
    }
    if count > 1 {
        settings.remark(format!(
            "an epoch has each picture at all {count} resolutions, so it counts as {count} of OneTrainer's"
        ));
        let epochs =
            [&mut config.epochs, &mut config.saving.every_epochs, &mut config.samples.every_epochs];
        for epochs in epochs.into_iter().flatten() {
            *epochs = epochs.div_ceil(count);
        }
    }
}

/// `None` if it is not trained on.
fn concept(
    settings: &mut Settings,
    prefix: &str,
    default: &Pictures,
    caches: bool,
) -> Option<Pictures> {
    let key = |name: &str| format!("{prefix}{name}");
    let types = [("STANDARD", false), ("VALIDATION", true)];
    let is_validation = settings.choice(&key("type"), &types).unwrap_or(false)
        | settings.is_on(&key("validation_concept"));
    let repeats = ["balancing", "repeats"].map(|name| settings.number(&key(name)));
    let repeats = repeats.into_iter().flatten().next().unwrap_or(1.0);
    if is_validation || repeats == 0.0 {
        let why = if is_validation { "is for validation" } else { "has no repeats" };
        settings.remark(format!("`{}` {why}, and is left out", prefix.trim_end_matches('.')));
        settings.skip(&key("*"));
        return None;
    }
    if repeats.fract() != 0.0 {
        let key = key("balancing");
        settings.refuse_as(&key, format!("`{key}` = {repeats} (it repeats whole folders)"));
    }

    // With one cached variation, a picture has the same crop in every epoch.
    let varies = !caches || settings.count(&key("image_variations")).unwrap_or(1) > 1;
    let jitters = settings.boolean(&key("image.enable_crop_jitter")).unwrap_or(true);
    let drops_tags = settings.is_on(&key("text.tag_dropout_enable"));
    let mut pictures = Pictures {
        folder: settings.path(&key("path")).unwrap_or_default(),
        repeats: repeats as usize,
        flip: settings.is_on(&key("image.enable_random_flip")),
        random_crop: jitters && varies,
        shuffle_tags: settings.is_on(&key("text.enable_tag_shuffling")),
        keep_tags: settings.count_or_zero(&key("text.keep_tags_count")).unwrap_or(1),
        separator: settings.text(&key("text.tag_delimiter")).unwrap_or(",".into()),
        ..default.clone()
    };
    if settings.is_on(&key("include_subdirectories")) {
        pictures.subfolders = Subfolders::Plain;
    }
    if drops_tags {
        pictures.tag_dropout = settings.number(&key("text.tag_dropout_probability")).unwrap_or(0.0);
    }
    if pictures.tag_dropout > 0.0 {
        settings.choice(&key("text.tag_dropout_mode"), &[("RANDOM", ())]);
        settings.refuse(&key("text.tag_dropout_special_tags_mode=NONE"));
    }
    Some(pictures)
}

/// A side, several between commas, or a width and a height as `768x512`. There is at least one.
fn resolutions(settings: &mut Settings, key: &str, buckets: bool) -> Vec<Resolution> {
    let is_fixed = settings.peek(key).contains('x');
    let sides = Vec::from_iter(settings.numbers(key).into_iter().map(|side| side as usize));
    match sides[..] {
        [] => vec![([512; 2], buckets)],
        [width, height] if is_fixed => vec![([width, height], false)],
        _ if sides.len() > MAX_RESOLUTIONS => {
            let wanted = format!("at most {MAX_RESOLUTIONS} sides");
            settings.invalid(key, &format!("{} sides", sides.len()), &wanted);
            vec![([sides[0]; 2], buckets)]
        }
        _ => sides.iter().map(|side| ([*side; 2], buckets)).collect(),
    }
}
