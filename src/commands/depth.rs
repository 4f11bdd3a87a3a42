//! Depth maps of a folder of pictures, and their scores against the truth.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use image::{ImageBuffer, Luma};
use serde::Serialize;

use super::data::output_name;
use super::sample::read_noise;
use crate::checkpoint::{Checkpoint, Tokenizer, lora};
use crate::config::{CaptionLines, MAX_SIDE, Subfolders, TrainConfig, check_range};
use crate::data::{
    DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, Item, LeftOut, Listing, Mask, Reader, picture,
};
use crate::diffusion::{Schedule, consistency};
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::families::FIRST_LAYER;
use crate::files;
use crate::job::state::trained;
use crate::planner::{Task, Workload};
use crate::sample::depth::{self, DepthImage, Predictor, Score};
use crate::session::{Request, Session};

/// How many pictures are predicted each time that the models are loaded.
const GROUP: usize = 16;

pub struct Depth {
    /// Its model, hardware, seed and pictures. Their depth maps are the truth, and `out` is a folder.
    pub config: TrainConfig,
    pub lora: Option<PathBuf>,
    pub steps: Option<usize>,
    pub ensemble: usize,
    /// What a picture's longer side is scaled to. 0 leaves it.
    pub side: Option<usize>,
    pub noise: Option<PathBuf>,
}

/// One picture's result, or with no file the mean of all.
#[derive(Serialize)]
#[serde(tag = "event", rename = "depth")]
pub struct DepthRow {
    pub file: Option<String>,
    #[serde(flatten)]
    pub score: Option<Score>,
}

pub fn run(depth: &Depth, show: &dyn Fn(DepthRow), report: &dyn Fn(Event)) -> Result {
    let Depth { config, ensemble, .. } = depth;
    check_range("--ensemble", *ensemble, 1..=100)?;
    let items = list(config, report)?;
    let names = names(&items, &config.data)?;
    let (checkpoint, loaded) = open(depth, report)?;
    let architecture = &checkpoint.architecture;

    let mut defaults = checkpoint.depth_defaults();
    defaults.steps = depth.steps.unwrap_or(defaults.steps);
    defaults.side = depth.side.unwrap_or(defaults.side);
    let max_steps =
        if defaults.is_distilled { consistency::DISTILLED_STEPS } else { Schedule::STEPS };
    check_range("--steps", defaults.steps, 1..=max_steps)?;
    check_range("--resolution", defaults.side, 0..=MAX_SIDE)?;
    let side = defaults.side;
    let steps = defaults.steps;
    let is_too_long = |item: &&Item| item.size.iter().any(|length| *length > MAX_SIDE);
    if side == 0
        && let Some(item) = items.iter().find(is_too_long)
    {
        return Err(Error::file(
            &item.path,
            format!("is longer than {MAX_SIDE} pixels"),
            "leave --resolution 0 out",
        ));
    }

    let padded =
        |item: &Item| depth::padded(depth::scaled(item.size, side), architecture.side_multiple());
    let sizes = Vec::from_iter(items.iter().map(padded).collect::<BTreeSet<_>>());
    let mut noise = None;
    if let Some(path) = &depth.noise {
        for size in &sizes {
            noise = Some(read_noise(path, architecture, *size, *ensemble)?);
        }
    }
    fs::create_dir_all(&config.out).map_err(|error| Error::writing(&config.out, error))?;

    let max_pixels = |size_of: &dyn Fn(&Item) -> [usize; 2]| {
        items.iter().map(|item| size_of(item).iter().product()).max().unwrap_or(0usize)
    };
    let picture_bytes =
        max_pixels(&padded) * (8 * GROUP + 8 * ensemble) + 24 * max_pixels(&|item| item.size);
    let tasks = [Task::EncodeText, Task::EncodeImage, Task::Denoise, Task::Decode];
    let workload = Workload {
        held: (4 * loaded.values.len() + picture_bytes) as u64,
        ..Workload::new(&checkpoint, &loaded.adapters, &tasks, &sizes)
    };
    let session = Session::open(Request::new(workload, &config.hardware, report), |_, _| ())?;
    let tokens = Tokenizer::of(&checkpoint, report)?.encode(architecture, "");
    let text = session
        .load(Task::EncodeText, &|| ())
        .encode_text(Some(loaded.lora()), tokens)
        .map_err(from_device)?;
    let predictor = Predictor {
        session: &session,
        lora: loaded.lora(),
        text,
        defaults,
        ensemble: *ensemble,
        seed: config.seed,
        noise,
    };

    let done = Cell::new(0);
    let mut scores = Vec::new();
    let tick = || {
        report(Event::progress(
            "predicting depth",
            done.replace(done.get() + 1),
            items.len() * ensemble * steps,
        ))
    };
    for (items, names) in items.chunks(GROUP).zip(names.chunks(GROUP)) {
        let resize = |item: &Item| {
            Ok(depth::resized(&item.load_original()?, depth::scaled(item.size, side)))
        };
        let predictions =
            predictor.predict(&items.iter().map(resize).collect::<Result<Vec<_>>>()?, &tick)?;
        for ((item, name), prediction) in items.iter().zip(names).zip(predictions) {
            write(&depth::resized(&prediction, item.size), &config.out, name)?;
            let score = match (item.depth()?, item.mask.as_deref()) {
                (Some(truth), Some(Mask::Depth(file))) => {
                    Some(Score::of(&depth::resized(&prediction, truth.size), &truth, file.range))
                }
                _ => None,
            };
            scores.extend(score);
            show(DepthRow { file: Some(item.path.display().to_string()), score });
        }
    }
    report(Event::Saved { path: config.out.clone() });
    if !scores.is_empty() {
        show(DepthRow { file: None, score: Some(Score::mean(&scores)) });
    }
    Ok(())
}

fn open(
    Depth { config, lora, .. }: &Depth,
    report: &dyn Fn(Event),
) -> Result<(Checkpoint, lora::Loaded)> {
    let mut checkpoint = Checkpoint::open(&config.model, &config.model_options, report)?;
    let is_depth = checkpoint.architecture.is_depth();
    checkpoint.turn_to_depth()?;
    let loaded = lora
        .as_ref()
        .map(|path| trained::read_lora(path, &checkpoint))
        .transpose()?
        .unwrap_or_default();
    loaded.notices.iter().for_each(|notice| report(Event::notice(notice)));
    if is_depth || loaded.adapters.modules.iter().any(|module| module.layers[0].name == FIRST_LAYER)
    {
        return Ok((checkpoint, loaded));
    }
    let remedy =
        "give a Marigold model, or what `lorakiln train --depth` wrote as --model or --lora";
    Err(Error::file(lora.as_ref().unwrap_or(&checkpoint.path), "was not trained for depth", remedy))
}

/// The pictures of a folder, or the one that `data` is.
fn list(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Vec<Item>> {
    let mut config = TrainConfig { caption: Some(String::new()), ..config.clone() };
    config.pictures.subfolders = Subfolders::Plain;
    config.pictures.check()?;
    let writes_into_data = || {
        let Ok(out) = config.out.canonicalize() else { return false };
        config.data.canonicalize().is_ok_and(|data| data == out)
    };
    let listings = if config.data.is_file() {
        let options = config.all_pictures().remove(0);
        let pairs =
            options.depth.iter().map(|truth| (config.data.clone(), truth.clone())).collect();
        vec![Listing { options, files: vec![config.data.clone()], pairs, ..Listing::default() }]
    } else if writes_into_data() {
        return Err(Error::file(
            &config.out,
            "is the folder of the pictures",
            "choose another --out",
        ));
    } else {
        Listing::all(&config)?
    };

    let left_out = LeftOut::new(report);
    let skip = |path: &Path, flaw: &str| left_out.add(path, flaw);
    let reader = Reader { config: &config, report, skip: &skip };
    // Buckets and captions play no part here.
    let items =
        reader.scan(listings, DEFAULT_RESOLUTION, DEFAULT_SIDE_MULTIPLE, CaptionLines::First)?;
    let items = reader.verify(items, |_| false, || Ok(()))?;
    if items.is_empty() {
        return Err(Error::file(
            &config.data,
            "holds no picture that can be used",
            "see why each was left out",
        ));
    }
    Ok(items)
}

/// Each picture's maps are PNGs of its name, in its subfolder.
fn names(items: &[Item], data: &Path) -> Result<Vec<PathBuf>> {
    let root = if data.is_file() { files::folder(data) } else { data };
    let mut taken = HashMap::new();
    let name = |item: &Item| {
        let name = output_name(&item.path, root).with_extension("png");
        match taken.insert(name.clone(), item.path.clone()) {
            Some(other) => Err(Error::file(
                &item.path,
                format!("would get the same maps as `{}`", other.display()),
                "rename one of them",
            )),
            None => Ok(name),
        }
    };
    items.iter().map(name).collect()
}

fn write(prediction: &DepthImage, out: &Path, name: &Path) -> Result {
    let grey = out.join("depth_bw").join(name);
    let coloured = out.join("depth_colored").join(name);
    for folder in [&grey, &coloured].map(|path| files::folder(path)) {
        fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
    }
    let level = |x, y| Luma([(65_535.0 * prediction[(x, y)][0]).round() as u16]);
    picture::write_png(
        &grey,
        &ImageBuffer::from_fn(prediction.width(), prediction.height(), level),
    )?;
    picture::write_png(&coloured, &depth::coloured(prediction))
}
