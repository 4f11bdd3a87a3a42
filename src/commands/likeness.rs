//! The commands that compare pictures by DINOv2's features: `score`, and `data --vet`.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::data::{relative_name, root};
use crate::checkpoint::hub::Hub;
use crate::config::TrainConfig;
use crate::data::{Dataset, Item, LeftOut, Listing, Reader};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::hardware::Hardware;
use crate::job::scoring;
use crate::planner::{Task, VisionWorkload};
use crate::session::{Request, Session};
use crate::vision::{self, Dinov2, Embedder, Finding, Inspected, Score};

/// One line of `score`.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Row {
    Picture {
        file: String,
        likeness: f32,
        copying: f32,
        /// The training picture that it is nearest to, and whether that is above the limit.
        nearest: String,
        copies: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        features: Option<Vec<f32>>,
    },
    All {
        likeness: f32,
        copying: f32,
        copying_limit: f32,
        /// The likest picture that is no copy.
        recommended: Option<String>,
    },
}

/// What `--vet` says of a picture.
#[derive(Clone, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Flaw {
    NearDuplicate { of: String, cosine: f32 },
    Stranger { cosine: f32, usual: f32 },
    Blurred { width: f32 },
}

pub struct Scoring {
    /// Its folders have the training pictures.
    pub config: TrainConfig,
    /// Files, or folders of them.
    pub pictures: Vec<PathBuf>,
    pub shows_features: bool,
}

pub fn score(scoring: &Scoring, show: &dyn Fn(Row), report: &dyn Fn(Event)) -> Result {
    let config = &scoring.config;
    let left_out = LeftOut::new(report);
    let skip = |path: &Path, flaw: &str| left_out.add(path, flaw);
    let reader = Reader { config, report: &|_| (), skip: &skip };
    let listings = Listing::all(config)?;
    let root = root(config, &listings);
    let items = reader.verify(reader.scan_unfitted(listings)?, |_| false, || Ok(()))?;
    let dataset = Dataset::new(items, &reader)?;
    let subjects = scoring::subjects(&dataset.items, &config.all_pictures());
    let mut given = Vec::new();
    for path in &scoring.pictures {
        given.extend(pictures_at(path, &skip)?);
    }
    drop(left_out);

    let dinov2 = open_model(config, report)?;
    let largest = largest(subjects.iter().copied().chain(&given));
    let held = largest + dinov2.features_bytes(subjects.len());
    with_embedder(&dinov2, held, &config.hardware, report, |embedder| {
        let gallery = scoring::gallery(embedder, &subjects, report)?;
        let copying_limit = gallery.copying_limit;
        let mut scores = Vec::new();
        for Item { path, .. } in &given {
            let features = scoring::features(embedder, path)?;
            let Score { likeness, copying, nearest } = *scores.push_mut(gallery.score(&features));
            show(Row::Picture {
                file: path.display().to_string(),
                likeness,
                copying,
                nearest: relative_name(&subjects[nearest].path, &root),
                copies: copying > copying_limit,
                features: scoring.shows_features.then_some(features.values),
            });
        }
        let own = given.iter().zip(&scores).filter(|(_, score)| score.copying <= copying_limit);
        let likest = own.min_by(|(_, a), (_, b)| b.likeness.total_cmp(&a.likeness));
        let recommended = likest.map(|(item, _)| item.path.display().to_string());
        let Score { likeness, copying, .. } = Score::of_all(&scores).expect("a picture was named");
        show(Row::All { likeness, copying, copying_limit, recommended });
        Ok(())
    })
}

/// What is wrong with each picture of `dataset`. Regularization pictures are a set of their own.
pub fn vet(
    config: &TrainConfig,
    dataset: &Dataset,
    name: &dyn Fn(&Path) -> String,
    report: &dyn Fn(Event),
) -> Result<HashMap<PathBuf, Vec<Flaw>>> {
    let mut seen = HashSet::new();
    let items = Vec::from_iter(dataset.all().filter(|item| seen.insert(&item.path)));
    let folders = config.all_pictures();
    let (class, subjects): (Vec<&Item>, _) =
        items.iter().partition(|item| folders[item.folder].regularization);
    let dinov2 = open_model(config, report)?;
    let kept = dinov2.features_bytes(items.len()) + Inspected::BYTES * items.len() as u64;

    with_embedder(
        &dinov2,
        largest(items.iter().copied()) + kept,
        &config.hardware,
        report,
        |embedder| {
            let mut flaws = HashMap::new();
            for set in [subjects, class] {
                let inspect = |(index, item): (usize, &&Item)| {
                    let picture = item.load_original()?;
                    let features = embedder.features(&item.digest, || Ok(&picture))?;
                    report(Event::progress(
                        "looking at pictures",
                        flaws.len() + index + 1,
                        items.len(),
                    ));
                    let file_bytes = item.path.metadata().map_or(0, |file| file.len());
                    Ok(Inspected::new(picture, features, file_bytes))
                };
                let inspected = set.iter().enumerate().map(inspect).collect::<Result<Vec<_>>>()?;
                let flaw = |finding| match finding {
                    Finding::NearDuplicate { of, cosine } => {
                        Flaw::NearDuplicate { of: name(&set[of].path), cosine }
                    }
                    Finding::Stranger { cosine, usual } => Flaw::Stranger { cosine, usual },
                    Finding::Blurred { width } => Flaw::Blurred { width },
                };
                for (item, findings) in set.iter().zip(vision::vet(&inspected)) {
                    flaws.insert(item.path.clone(), findings.into_iter().map(flaw).collect());
                }
            }
            Ok(flaws)
        },
    )
}

fn open_model(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Dinov2> {
    Dinov2::open(config.samples.score_model.as_deref(), &Hub::from_environment(), report)
}

/// The most memory that loading any of `items` takes.
fn largest<'a>(items: impl Iterator<Item = &'a Item>) -> u64 {
    items.map(Item::loading_bytes).max().unwrap_or(0)
}

fn with_embedder<R>(
    dinov2: &Dinov2,
    held: u64,
    hardware: &Hardware,
    report: &dyn Fn(Event),
    work: impl FnOnce(&Embedder) -> Result<R>,
) -> Result<R> {
    let workload = VisionWorkload { encoder: &dinov2.encoder, writing: None, held };
    let session = Session::open(Request::new(workload, hardware, report), |_, _| ())?;
    let load = || session.placement.load(Task::See, &dinov2.encoder.network, &|| ());
    work(&Embedder::new(dinov2, &load)?)
}

/// The picture at `path`, or those in and below it. A folder of a run's samples counts here, though
/// it would not be trained on.
fn pictures_at(path: &Path, skip: &dyn Fn(&Path, &str)) -> Result<Vec<Item>> {
    const REMEDY: &str = "name pictures, such as JPEG or PNG files, or a folder of them";
    if !path.is_dir() {
        path.metadata().map_err(|error| Error::reading(path, &error))?;
        return Ok(vec![Item::alone(path.into()).map_err(|flaw| Error::file(path, flaw, REMEDY))?]);
    }
    let read = |file: PathBuf| Item::alone(file.clone()).inspect_err(|flaw| skip(&file, flaw)).ok();
    let items = Vec::from_iter(Listing::pictures_in(path, skip)?.into_iter().filter_map(read));
    if items.is_empty() {
        return Err(Error::file(path, "holds no pictures", REMEDY));
    }
    Ok(items)
}
