//! The sample pictures of a run.

use std::fs;

use super::Job;
use crate::config::{Prompt, Sampler, word};
use crate::data::{Size, picture};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::memory::Lora;
use crate::models::Family;
use crate::pipeline::Session;
use crate::sample::{self, Drawing};
use crate::weights::Tokenizer;

impl Job {
    pub fn prompts(&self) -> Vec<Prompt> {
        let plain = self
            .config
            .sample_prompts
            .iter()
            .map(|text| Prompt { prompt: text.clone(), ..Prompt::default() });
        plain.chain(self.config.samples.prompts.iter().cloned()).collect()
    }

    /// Each prompt's picture, and the LoRA's strength in it.
    pub fn drawings(&self) -> Vec<(Drawing, f32)> {
        let (architecture, trigger) =
            (&self.checkpoint.architecture, self.config.trigger.as_deref());
        let drawing = |(index, own): (u64, Prompt)| {
            let text = trigger
                .map_or(own.prompt.clone(), |trigger| own.prompt.replace("[trigger]", trigger));
            let seed = own.seed.unwrap_or(self.config.seed.wrapping_add(index));
            let usual = Drawing::new(architecture, &text, self.size_of(&own), seed);
            let (steps, sampler) = (
                own.steps.unwrap_or(usual.steps),
                own.sampler.filter(|own| self.has_sampler(*own)),
            );
            (
                Drawing { negative: own.negative, steps, guidance: own.guidance, sampler, ..usual },
                own.strength.unwrap_or(1.0),
            )
        };
        (0..).zip(self.prompts()).map(drawing).collect()
    }

    /// Says what the model cannot draw as it is asked to.
    pub(super) fn report_prompts(&self, report: &dyn Fn(Event)) {
        let (prompts, family) = (self.prompts(), self.checkpoint.architecture.family);
        if let Some(sampler) =
            prompts.iter().filter_map(|own| own.sampler).find(|own| !self.has_sampler(*own))
        {
            report(Event::notice(format!(
                "samples use euler, as {} has no {}",
                family.name(),
                word(sampler)
            )));
        }
        if family == Family::Flux && prompts.iter().any(|own| own.negative.is_some()) {
            report(Event::notice(format!("a negative prompt has no effect on {}", family.name())));
        }
    }

    /// Draws and writes the pictures of `step`.
    pub(super) fn preview(
        &self,
        session: &Session,
        tokenizer: &Tokenizer,
        values: &[f32],
        step: usize,
        tick: &dyn Fn(),
    ) -> Result {
        let folder = files::beside(&self.config.out, "-samples");
        fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
        let mut number = 0;
        for alike in self.drawings().chunk_by(|(_, a), (_, b)| a == b) {
            let adapters = self.adapters.clone().at_strength(alike[0].1);
            let drawings: Vec<_> = alike.iter().map(|(drawing, _)| drawing.clone()).collect();
            for drawn in sample::draw(
                session,
                tokenizer,
                Lora { adapters: &adapters, values },
                &drawings,
                tick,
            )? {
                number += 1;
                let path = folder.join(format!("step{step:08}-{number}.png"));
                picture::write_png(&path, &drawn)?;
                (session.request.report)(Event::Saved { path });
            }
        }
        Ok(())
    }

    fn size_of(&self, prompt: &Prompt) -> Size {
        let granule = self.checkpoint.architecture.granule();
        [prompt.height, prompt.width]
            .map(|side| (side.unwrap_or(self.resolution()) / granule).max(2) * granule)
    }

    fn has_sampler(&self, sampler: Sampler) -> bool {
        self.checkpoint.architecture.family != Family::Flux || sampler == Sampler::Euler
    }
}
