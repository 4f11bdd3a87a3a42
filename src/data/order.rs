//! Which pictures each step trains on.

use rand::seq::SliceRandom;

use super::dataset::Dataset;
use crate::random;

/// Every epoch shows each picture as often as it repeats. Batches keep to one bucket, and to
/// references of the same sizes, where they can. They are always full: a bucket's last few join
/// other buckets', and the epoch's last batch is topped up with pictures drawn again.
pub struct BatchOrder<'a> {
    dataset: &'a Dataset,
    batch: usize,
    seed: u64,
    /// The latest epoch's number and batches.
    epoch: Option<(usize, Vec<Vec<usize>>)>,
}

impl<'a> BatchOrder<'a> {
    pub fn new(dataset: &'a Dataset, batch: usize, seed: u64) -> Self {
        Self { dataset, batch, seed, epoch: None }
    }

    /// The indices of the pictures for `step`, counted from 1.
    pub fn batch(&mut self, step: usize) -> &[usize] {
        let steps = self.dataset.epoch_len().div_ceil(self.batch);
        let number = (step - 1) / steps;
        let epoch = self
            .epoch
            .take()
            .filter(|(known, _)| *known == number)
            .unwrap_or_else(|| (number, self.batches(number, steps)));
        &self.epoch.insert(epoch).1[(step - 1) % steps]
    }

    fn batches(&self, epoch: usize, steps: usize) -> Vec<Vec<usize>> {
        let items = &self.dataset.items;
        let mut generator = random::generator(self.seed, "order", &[epoch]);
        let mut once: Vec<usize> = items
            .iter()
            .enumerate()
            .flat_map(|(index, item)| std::iter::repeat_n(index, item.repeats))
            .collect();
        once.shuffle(&mut generator);
        let mut all: Vec<usize> = once.into_iter().cycle().take(steps * self.batch).collect();
        all.shuffle(&mut generator);
        let sizes = |index: &usize| items[*index].with_references().map(|item| item.bucket);
        all.sort_by(|a, b| sizes(a).cmp(sizes(b)));

        let mut batches = Vec::new();
        let mut left_over = Vec::new();
        for bucket in all.chunk_by(|a, b| sizes(a).eq(sizes(b))) {
            batches.extend(bucket.chunks_exact(self.batch).map(<[usize]>::to_vec));
            left_over.extend(bucket.chunks_exact(self.batch).remainder());
        }
        batches.extend(left_over.chunks(self.batch).map(<[usize]>::to_vec));
        batches.shuffle(&mut generator);
        batches
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::data::item::Item;

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn epochs_show_every_picture_in_full_batches_wherever_a_run_resumes(
            pictures in prop::collection::vec((1..4usize, 1..4usize), 1..20),
            batch in 1..9usize,
        ) {
            let item = |&(repeats, side)| Item { repeats, bucket: [side; 2], ..Item::default() };
            let items = Vec::from_iter(pictures.iter().map(item));
            let dataset = Dataset { items: items.into(), ..Dataset::default() };
            let mut order = BatchOrder::new(&dataset, batch, 5);
            let steps = dataset.epoch_len().div_ceil(batch);
            let batches: Vec<_> = (1..=2 * steps).map(|step| order.batch(step).to_vec()).collect();

            for epoch in batches.chunks(steps) {
                prop_assert!(epoch.iter().all(|pictures| pictures.len() == batch));
                for (index, (repeats, _)) in pictures.iter().enumerate() {
                    let count = epoch.concat().iter().filter(|seen| **seen == index).count();
                    prop_assert!(count >= *repeats);
                }
            }
            let resumed = BatchOrder::new(&dataset, batch, 5).batch(2 * steps).to_vec();
            prop_assert_eq!(resumed, &batches[2 * steps - 1][..]);
        }
    }
}
