//! Before any step, each rank shows that it has rank 0's model, pictures and settings. It reads
//! them by its own command, so their paths may differ from machine to machine.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::of_rank;
use super::orders::News;
use crate::config::{TrainConfig, native};
use crate::data::{Dataset, Item};
use crate::error::{Error, Result};
use crate::files;
use crate::job::{Fingerprint, Job, Shift, fingerprint};
use crate::mpi::{Message, Tag, World};
use crate::run::Beginning;
use crate::run::supervisor::{Caller, interrupted};

const LENGTH: &str = "the number of steps";
const REMEDY: &str = "give every rank the same command, and copies of the same files";

/// The run as rank 0 will take it.
#[derive(Serialize, Deserialize)]
struct Terms {
    settings: Fingerprint,
    shift: Shift,
    /// Those that are trained on and those that are held out, each by its hash and with its repeats.
    /// A resumed run keeps the order that it began with.
    pictures: [Vec<(String, usize)>; 2],
    /// For a run that keeps an earlier release's reading of its files, which only its state knows.
    reading: Option<(TrainConfig, Dataset)>,
}

/// Rank 0 waits for every other's proof, and passes on what they have to say meanwhile.
pub fn demand_proof(world: &World, beginning: &Beginning, caller: Caller) -> Result {
    if world.size == 1 {
        return Ok(());
    }
    let Beginning { job, settings, originals, .. } = beginning;
    let list = |items: &[Item]| items.iter().map(|item| (hash(item), item.repeats)).collect();
    let terms = Terms {
        settings: completed(settings.clone(), job),
        shift: job.shift,
        pictures: [list(&job.dataset.items), list(&job.dataset.held_out)],
        reading: (!originals.is_empty()).then(|| (job.config.clone(), job.dataset.clone())),
    };
    world.others().try_for_each(|to| world.tell(to, &terms))?;
    for rank in world.others() {
        world.wait(|| match world.hear(rank)? {
            _ if (caller.wants_stop)() => Err(interrupted()),
            Some(News::Failed(error)) => Err(of_rank(world, rank, error)),
            Some(News::Reply(_)) => Ok(Some(())),
            Some(News::Event(event)) => {
                (caller.report)(event);
                Ok(None)
            }
            Some(News::Lacks(name)) => send_class_picture(job, &name, world, rank).map(|()| None),
            Some(News::Roll(_) | News::Remark(_)) | None => Ok(None),
        })?;
    }
    Ok(())
}

/// Another rank's job, if it is rank 0's.
pub fn prove(config: &TrainConfig, world: &World) -> Result<Job> {
    let check_stop = || if world.is_over() { Err(interrupted()) } else { world.check() };
    // Rank 0 says all that there is to say of the same files.
    let open = |config: &TrainConfig| Job::open_verified(config, &|_| (), &check_stop);
    let mut config = config.clone();
    config.samples.score = false;
    let mut job = open(&config)?;
    let terms: Terms = world.wait(|| check_stop().and_then(|()| world.hear(0)))?;

    let dataset = match terms.reading {
        Some((mut read, dataset)) => {
            (read.hardware, read.samples.score) = (config.hardware, false);
            job = open(&read)?;
            Ok(dataset)
        }
        None => {
            fetch_class_pictures(&mut job, world, &check_stop)?;
            job.read_class_pictures(&|_| ())?;
            in_order(&job.dataset, &terms.pictures)
        }
    };
    job.shift = terms.shift;
    dataset.iter().for_each(|dataset| job.take_dataset(dataset.clone()));

    // Another setting may be why the pictures differ, so it is named first.
    let own = completed(fingerprint::of(&job, &|_| ())?, &job);
    let mut names = fingerprint::differences(&terms.settings, &own);
    names.retain(|name| {
        dataset.is_ok() || ![fingerprint::PICTURES, LENGTH].contains(&name.as_str())
    });
    if !names.is_empty() {
        return Err(Error::input(
            format!("its run differs from rank 0's in {}", names.join(" and ")),
            REMEDY,
        ));
    }
    dataset.map(|_| job)
}

/// A name that rank 0 does not know gets no bytes.
fn send_class_picture(job: &Job, name: &str, world: &World, to: usize) -> Result {
    let item = job
        .dataset
        .items
        .iter()
        .find(|item| job.class_pictures().is_class(item) && item.path.ends_with(name));
    let read =
        |Item { path, .. }: &Item| fs::read(path).map_err(|error| Error::reading(path, &error));
    world.send(to, Tag::Data, Message::of(&item.map(read).transpose()?.unwrap_or_default()))
}

/// Copies the class pictures that this machine lacks into its cache.
fn fetch_class_pictures(job: &mut Job, world: &World, check_stop: &dyn Fn() -> Result) -> Result {
    let missing =
        HashSet::<_>::from_iter(job.missing_class_pictures().into_iter().map(|(path, _)| path));
    let folder = files::cache_folder().join("class");
    for item in
        Arc::make_mut(&mut job.dataset.items).iter_mut().filter(|item| missing.contains(&item.path))
    {
        let name = item.path.file_name().unwrap_or_default().to_string_lossy();
        world.tell(0, &News::Lacks(name.into()))?;
        let file = world.wait(|| check_stop().and_then(|()| world.receive(0, Tag::Data)))?;
        if file.values::<u8>().is_empty() {
            return Err(Error::input(
                "its model or its class prompts differ from rank 0's",
                REMEDY,
            ));
        }
        item.path = folder.join(format!("{}.png", blake3::hash(file.values())));
        fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
        files::write(&item.path, file.values())?;
    }
    Ok(())
}

/// With what a resumed run may change, and one rank may not.
fn completed(mut settings: Fingerprint, job: &Job) -> Fingerprint {
    let mut prompts = job.previews().prompts();
    let references = Vec::from_iter(
        prompts.iter_mut().map(|prompt| std::mem::take(&mut prompt.references).len()),
    );
    settings.insert("the sample prompts".into(), native::tree(&(prompts, references)).to_string());
    settings.insert(LENGTH.into(), job.steps().to_string());
    settings
}

/// Of all that a picture teaches.
fn hash(item: &Item) -> String {
    let files =
        Vec::from_iter(item.with_references().map(|one| (one.digest, one.scaled, one.bucket)));
    let lesson = (files, item.mask_digest(), &item.caption, item.folder, item.crop);
    blake3::hash(format!("{lesson:?}").as_bytes()).to_hex()[..24].into()
}

/// A rank's `own` pictures as rank 0 lists them.
fn in_order(own: &Dataset, listed: &[Vec<(String, usize)>; 2]) -> Result<Dataset> {
    let mut unlisted = HashMap::<_, Vec<_>>::new();
    own.all().for_each(|item| unlisted.entry(hash(item)).or_default().push(item));
    let mut take = |(hash, repeats): &(String, usize)| {
        Some(Item { repeats: *repeats, ..unlisted.get_mut(hash)?.pop()?.clone() })
    };
    let [items, held_out] =
        listed.each_ref().map(|list| Vec::from_iter(list.iter().filter_map(&mut take)));
    if let Some(item) = unlisted.into_values().flatten().min_by_key(|item| &item.path) {
        let cause = "is not among rank 0's pictures, or has another caption or mask there";
        return Err(Error::file(&item.path, cause, REMEDY));
    }
    match listed.iter().map(Vec::len).sum::<usize>() - items.len() - held_out.len() {
        0 => Ok(Dataset { items: items.into(), held_out: held_out.into() }),
        lacking => Err(Error::input(format!("it lacks {lacking} of rank 0's pictures"), REMEDY)),
    }
}
