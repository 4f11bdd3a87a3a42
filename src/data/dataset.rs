//! The pictures of a run, split into those that it trains on and those that are held out.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::item::Item;
use super::listing::no_pictures;
use super::reader::Reader;
use crate::config::Pictures;
use crate::error::{Error, Result};
use crate::models::Size;
use crate::random;

/// Each epoch's order is held in memory.
const MAX_EPOCH_LEN: usize = 20_000_000;

/// Clones share their items.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dataset {
    /// In the order of their folders and names. A run has at least one.
    pub items: Arc<Vec<Item>>,
    pub held_out: Arc<Vec<Item>>,
}

impl Dataset {
    /// Holds pictures out, and repeats the regularization pictures to match the number of the others.
    pub fn new(mut items: Vec<Item>, reader: &Reader) -> Result<Self> {
        let config = reader.config;
        let folders = reader.config.all_pictures();
        if items.iter().all(|item| folders[item.folder].regularization) {
            return Err(match folders.iter().find(|options| !options.regularization) {
                Some(options) => no_pictures(&options.folder),
                None => Error::input(
                    "there are only regularization pictures",
                    "add --data with the pictures to learn",
                ),
            });
        }

        let seed = config.held_out.seed.unwrap_or(config.seed);
        let held_out = hold_out(&mut items, &folders, config.held_out.fraction, seed)?;
        balance(&mut items, &folders);
        for item in items.extract_if(.., |item| item.repeats == 0) {
            (reader.skip)(
                &item.path,
                "is beyond as many regularization pictures as there are others",
            );
        }

        let dataset = Self { items: items.into(), held_out: held_out.into() };
        if dataset.epoch_len() > MAX_EPOCH_LEN {
            let message = format!(
                "an epoch has {} pictures with their repeats, and the limit is {MAX_EPOCH_LEN}",
                dataset.epoch_len()
            );
            return Err(Error::input(message, "lower the repeats, and raise --epochs"));
        }
        Ok(dataset)
    }

    /// Pictures in an epoch, with their repeats.
    pub fn epoch_len(&self) -> usize {
        self.items.iter().map(|item| item.repeats).sum()
    }

    pub fn all(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().chain(&*self.held_out)
    }

    /// The sizes among `items`.
    pub fn buckets<'a>(items: impl IntoIterator<Item = &'a Item>) -> Vec<Size> {
        items.into_iter().map(|item| item.bucket).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// A picture that is listed at several resolutions is held out at all of them.
fn hold_out(
    items: &mut Vec<Item>,
    folders: &[Pictures],
    fraction: f32,
    seed: u64,
) -> Result<Vec<Item>> {
    if fraction == 0.0 {
        return Ok(Vec::new());
    }
    let mut seen = HashSet::new();
    let candidates = items.iter().filter(|item| !folders[item.folder].regularization);
    let mut paths: Vec<_> =
        candidates.map(|item| &item.path).filter(|path| seen.insert(*path)).collect();
    if paths.len() < 2 {
        return Err(Error::input(
            "the only picture cannot be held out",
            "leave --held-out out, or add pictures",
        ));
    }
    let count = ((paths.len() as f32 * fraction).round() as usize).clamp(1, paths.len() - 1);
    paths.shuffle(&mut random::generator(seed, "held out", &[]));
    let chosen: HashSet<_> = paths[..count].iter().copied().cloned().collect();
    Ok(items.extract_if(.., |item| chosen.contains(&item.path)).collect())
}

/// Sets the repeats of regularization pictures as kohya's trainer does: they are taken in order with
/// their repeats, and then in rounds, until there are as many as of the others. Each resolution is
/// balanced by itself, if it has pictures to learn.
fn balance(items: &mut [Item], folders: &[Pictures]) {
    let learned = folders.iter().filter(|options| !options.regularization);
    let resolutions: BTreeSet<_> = learned.map(|options| options.resolution).collect();
    let is_shared = folders.iter().any(|options| !resolutions.contains(&options.resolution));
    for resolution in resolutions.iter().take(if is_shared { 1 } else { usize::MAX }) {
        let group = items
            .iter_mut()
            .filter(|item| is_shared || folders[item.folder].resolution == *resolution);
        let (mut prior, others): (Vec<_>, Vec<_>) =
            group.partition(|item| folders[item.folder].regularization);
        let mut wanted: usize = others.iter().map(|item| item.repeats).sum();
        for item in &mut prior {
            item.repeats = if wanted == 0 { 0 } else { item.repeats };
            wanted = wanted.saturating_sub(item.repeats);
        }
        let count = prior.len();
        for (index, item) in prior.into_iter().enumerate() {
            item.repeats += wanted / count + usize::from(index < wanted % count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regularization_pictures_match_the_others_in_order_and_then_in_rounds() {
        let folders =
            [Pictures::default(), Pictures { regularization: true, ..Pictures::default() }];
        for (wanted, each, expected) in
            [(8, 1, [3, 3, 2]), (2, 1, [1, 1, 0]), (3, 2, [2, 2, 0]), (7, 2, [3, 2, 2])]
        {
            let mut items = [(0, wanted), (1, each), (1, each), (1, each)]
                .map(|(folder, repeats)| Item { folder, repeats, ..Item::default() });
            balance(&mut items, &folders);
            assert_eq!(items.map(|item| item.repeats)[1..], expected);
        }
    }
}
