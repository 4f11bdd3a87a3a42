//! Each step's pictures, with their random crops, flips and captions.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::caption::Captioner;
use super::dataset::Dataset;
use super::item::{Augmentation, Item};
use super::order::BatchOrder;
use crate::config::{Pictures, TrainConfig};
use crate::diffusion::Generator;
use crate::random;

/// The random numbers of one sample, decided by the seed, the step and its place in the batch.
#[derive(Clone, Copy)]
pub struct SampleGenerator {
    pub seed: u64,
    pub step: usize,
    pub place: usize,
}

impl SampleGenerator {
    pub fn generator(self, purpose: &str) -> ChaCha8Rng {
        random::generator(self.seed, purpose, &[self.step, self.place])
    }
}

impl Generator for SampleGenerator {
    fn normal(&self, purpose: &str, count: usize) -> Vec<f32> {
        random::normal(&mut self.generator(purpose), count)
    }

    fn uniform(&self, purpose: &str) -> f32 {
        self.generator(purpose).random()
    }
}

/// A picture as one step sees it.
pub struct BatchItem<'a> {
    pub item: &'a Item,
    pub generator: SampleGenerator,
    pub augmentation: Augmentation,
    pub caption: String,
}

/// Gives each step its pictures. It carries no random state, so steps may be loaded in any order.
pub struct Loader<'a> {
    config: &'a TrainConfig,
    dataset: &'a Dataset,
    /// What an item's `folder` is an index into.
    folders: &'a [Pictures],
    order: BatchOrder<'a>,
    epoch_steps: usize,
    /// What is added to a step to give its place among the epochs.
    shift: isize,
}

impl<'a> Loader<'a> {
    pub fn new(
        config: &'a TrainConfig,
        dataset: &'a Dataset,
        folders: &'a [Pictures],
        shift: isize,
    ) -> Self {
        let order = BatchOrder::new(dataset, config.batch, config.seed);
        Self {
            config,
            dataset,
            folders,
            order,
            epoch_steps: dataset.epoch_len().div_ceil(config.batch),
            shift,
        }
    }

    /// The batch of `step`, counted from 1.
    pub fn batch(&mut self, step: usize) -> Vec<BatchItem<'a>> {
        let indices = self.order.batch(step.saturating_add_signed(self.shift)).to_vec();
        let generator = |place| SampleGenerator { seed: self.config.seed, step, place };
        indices
            .into_iter()
            .enumerate()
            .map(|(place, index)| self.augment(&self.dataset.items[index], generator(place)))
            .collect()
    }

    fn augment(&self, item: &'a Item, generator: SampleGenerator) -> BatchItem<'a> {
        let options = &self.folders[item.folder];
        let mut crop_generator = generator.generator("crop");
        let random_crop =
            item.excess().map(|excess| crop_generator.random_range(0..=excess as u64) as usize);
        let augmentation = Augmentation {
            crop: if options.random_crop { random_crop } else { item.fixed_crop().crop },
            flipped: options.flip && generator.uniform("flip") < 0.5,
        };

        let epoch = generator.step.saturating_add_signed(self.shift).div_ceil(self.epoch_steps);
        let is_dropped = generator.uniform("caption") < options.caption_dropout
            || options.caption_dropout_epochs.is_some_and(|every| epoch.is_multiple_of(every));
        let captioner = Captioner::new(options, self.config.trigger.as_deref());
        let caption = match is_dropped {
            true => captioner.dropped(),
            false => captioner.drawn(&item.caption, generator),
        };
        BatchItem { item, generator, augmentation, caption }
    }
}

impl Item {
    /// Its caption with nothing drawn at random.
    pub fn plain_caption(&self, folders: &[Pictures]) -> String {
        self.plain_captions(folders).next().unwrap_or_default()
    }

    /// The same for each line that may be drawn.
    pub fn plain_captions(&self, folders: &[Pictures]) -> impl Iterator<Item = String> {
        Captioner::new(&folders[self.folder], None).plain(&self.caption)
    }
}
