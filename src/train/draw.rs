//! What chance decides for each picture of each step.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::Job;
use super::objective::Dice;
use crate::data::{Item, View, caption};
use crate::random;

/// A place in a run, which decides all random numbers there.
#[derive(Clone, Copy)]
pub struct Turn {
    pub seed: u64,
    pub step: usize,
    pub place: usize,
}

impl Turn {
    pub fn generator(self, purpose: &str) -> ChaCha8Rng {
        random::generator(self.seed, purpose, &[self.step, self.place])
    }
}

impl Dice for Turn {
    fn normal(&self, purpose: &str, count: usize) -> Vec<f32> {
        random::normal(&mut self.generator(purpose), count)
    }

    fn uniform(&self, purpose: &str) -> f32 {
        self.generator(purpose).random()
    }
}

/// A picture as one turn sees it.
pub struct Draw<'a> {
    pub item: &'a Item,
    pub turn: Turn,
    pub view: View,
    pub caption: String,
}

impl Job {
    /// The draws of `step`, whose pictures have these numbers.
    pub fn draws(&self, step: usize, pictures: &[usize]) -> Vec<Draw<'_>> {
        let epoch = step.div_ceil(self.epoch_steps());
        let draw = |(place, index): (usize, &usize)| {
            let (item, turn) =
                (&self.dataset.items[*index], Turn { seed: self.config.seed, step, place });
            let (options, generator) = (&self.folders[item.folder], &mut turn.generator("crop"));
            let anywhere =
                item.excess().map(|excess| generator.random_range(0..=excess as u64) as usize);
            let view = View {
                crop: if options.random_crop { anywhere } else { item.middle().crop },
                flipped: options.flip && turn.uniform("flip") < 0.5,
            };
            let is_dropped = turn.uniform("caption") < options.caption_dropout
                || options.caption_dropout_epochs.is_some_and(|every| epoch.is_multiple_of(every));
            let trigger = self.config.trigger.as_deref().unwrap_or_default().trim();
            let caption = caption::dressed(
                &item.caption,
                options,
                trigger,
                Some(&mut turn.generator("tags")),
            );
            Draw { item, turn, view, caption: if is_dropped { String::new() } else { caption } }
        };
        pictures.iter().enumerate().map(draw).collect()
    }

    /// A picture's caption where chance has no say.
    pub fn plain_caption(&self, item: &Item) -> String {
        caption::dressed(&item.caption, &self.folders[item.folder], "", None)
    }
}
