//! The sample pictures of a run.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::OsString;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use image::RgbImage;

use crate::adapters::Trainable;
use crate::checkpoint::Tokenizer;
use crate::config::{SamplePrompt, Sampler, TrainConfig, word};
use crate::data::{picture, reference};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families::{Architecture, Preset};
use crate::files;
use crate::files::run::{RunFiles, SAMPLES};
use crate::models::Size;
use crate::sample::references::{self, Fitted};
use crate::sample::{self, Drawing};
use crate::session::Session;

pub struct Previews<'a> {
    pub config: &'a TrainConfig,
    pub architecture: &'a Architecture,
    /// The side of a picture whose size is not set.
    pub resolution: usize,
    pub files: &'a RunFiles,
    /// What [`Self::read_references`] gave.
    pub references: &'a [Vec<Fitted>],
}

impl Previews<'_> {
    pub fn prompts(&self) -> Vec<SamplePrompt> {
        let plain = self
            .config
            .sample_prompts
            .iter()
            .map(|text| SamplePrompt { prompt: text.clone(), ..SamplePrompt::default() });
        plain.chain(self.config.samples.prompts.iter().cloned()).collect()
    }

    /// Each prompt's references. Those of a prompt that sets no size are shrunk to the run's
    /// resolution, as the first of them gives the picture its size.
    pub fn read_references(&self) -> Result<Vec<Vec<Fitted>>> {
        let mut known = HashMap::<_, Fitted>::new();
        let mut all = Vec::new();
        for SamplePrompt { references: paths, width, height, .. } in self.prompts() {
            let max_area =
                width.or(height).map_or(self.resolution.pow(2), |_| reference::USUAL_AREA);
            let own = all.push_mut(Vec::new());
            for path in paths {
                references::check_taken(self.architecture, "a sample prompt's reference")?;
                let fitted = match known.entry((path.clone(), max_area)) {
                    Entry::Occupied(read) => read.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(Fitted::read(&path, max_area, self.architecture)?)
                    }
                };
                own.push(fitted.clone());
            }
        }
        Ok(all)
    }

    /// Each prompt's picture, and the LoRA's strength in it.
    pub fn drawings(&self) -> Vec<(Drawing, f32)> {
        let architecture = self.architecture;
        let drawing = |(index, prompt): (u64, SamplePrompt)| {
            let text = self.config.as_drawn(&prompt.prompt);
            let seed = prompt.seed.unwrap_or(self.config.seed.wrapping_add(index));
            let references = self.references[index as usize].clone();
            let size = self.size_of(&prompt, references.first());
            let default = Drawing::new(architecture, &text, size, seed);
            let steps = prompt.steps.unwrap_or(default.steps);
            let sampler = prompt.sampler.filter(|sampler| self.has_sampler(*sampler));
            let strength = prompt.strength.unwrap_or(1.0);
            let SamplePrompt { negative, guidance, .. } = prompt;
            (Drawing { negative, references, steps, guidance, sampler, ..default }, strength)
        };
        (0..).zip(self.prompts()).map(drawing).collect()
    }

    /// Says what the model cannot draw as it is asked to.
    pub fn report_limits(&self, report: &dyn Fn(Event)) {
        let prompts = self.prompts();
        let Preset { name, family, .. } = self.architecture.preset;
        if let Some(sampler) = prompts
            .iter()
            .filter_map(|prompt| prompt.sampler)
            .find(|sampler| !self.has_sampler(*sampler))
        {
            report(Event::notice(format!(
                "samples use {}, as {name} has no {}",
                word(family.samplers[0]),
                word(sampler)
            )));
        }
        if !self.architecture.is_classifier_free()
            && prompts.iter().any(|prompt| prompt.negative.is_some())
        {
            report(Event::notice(format!("a negative prompt has no effect on {name}")));
        }
    }

    /// Draws the pictures of the prompts at these `places`, and gives `take` each with its place.
    pub fn draw(
        &self,
        session: &Session,
        tokenizer: &Tokenizer,
        lora: Trainable,
        mut places: Range<usize>,
        tick: &dyn Fn(),
        take: &mut dyn FnMut(usize, RgbImage) -> Result,
    ) -> Result {
        for alike in self.drawings()[places.clone()].chunk_by(|(_, a), (_, b)| a == b) {
            let adapters = lora.adapters.clone().at_strength(alike[0].1);
            let drawings: Vec<_> = alike.iter().map(|(drawing, _)| drawing.clone()).collect();
            let lora = Trainable { adapters: &adapters, ..lora };
            for (drawn, place) in sample::draw(session, tokenizer, lora, &drawings, tick)?
                .into_iter()
                .zip(&mut places)
            {
                take(place, drawn)?;
            }
        }
        Ok(())
    }

    /// Writes the picture that `step` drew of the prompt at `place`.
    pub fn write(
        &self,
        step: usize,
        place: usize,
        drawn: &RgbImage,
        report: &dyn Fn(Event),
    ) -> Result {
        let folder = self.files.with(SAMPLES);
        fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
        let path = self.path(step, place + 1);
        // A step that is taken again after a kill may draw something else.
        if picture::open(&path).is_ok_and(|earlier| earlier != *drawn) {
            files::set_aside(&path)?;
        }
        picture::write_png(&path, drawn).map(|()| report(Event::Saved { path }))
    }

    /// Whether the pictures of `step` are not all there, as when a run was stopped while it drew them.
    pub fn are_missing(&self, step: usize) -> bool {
        !self.path(step, self.prompts().len()).exists()
    }

    /// Notes that the user has asked for the pictures of `step`, or with `None` that they are drawn.
    /// The calendar does not know of those, and a run that is stopped meanwhile still owes them.
    pub fn owe(&self, step: Option<usize>) {
        // Without the note, they are only not drawn again.
        match step {
            Some(step) => _ = files::write(&self.debt(), step.to_string().as_bytes()),
            None => _ = fs::remove_file(self.debt()),
        }
    }

    pub fn are_owed(&self, step: usize) -> bool {
        files::read_plain(&self.debt(), 32).is_ok_and(|noted| noted == step.to_string().as_bytes())
    }

    fn debt(&self) -> PathBuf {
        files::hidden(&self.files.with(SAMPLES), "owed")
    }

    /// By step, the pictures of those steps that have them all.
    pub fn drawn(&self) -> BTreeMap<usize, Vec<PathBuf>> {
        let files = fs::read_dir(self.files.with(SAMPLES)).into_iter().flatten().flatten();
        let step = |name: OsString| {
            name.to_str()?.strip_prefix("step")?.strip_suffix("-1.png")?.parse().ok()
        };
        let steps = files.filter_map(|file| step(file.file_name()));
        let count = self.prompts().len();
        let paths =
            |step| (step, Vec::from_iter((1..=count).map(|number| self.path(step, number))));
        steps.map(paths).filter(|(_, paths)| paths.iter().all(|path| path.exists())).collect()
    }

    fn path(&self, step: usize, number: usize) -> PathBuf {
        self.files.with(SAMPLES).join(format!("step{step:08}-{number}.png"))
    }

    fn size_of(&self, prompt: &SamplePrompt, first_reference: Option<&Fitted>) -> Size {
        let side_multiple = self.architecture.side_multiple();
        let [height, width] = first_reference.map_or([self.resolution; 2], Fitted::size);
        [prompt.height.unwrap_or(height), prompt.width.unwrap_or(width)]
            .map(|side| (side / side_multiple).max(2) * side_multiple)
    }

    fn has_sampler(&self, sampler: Sampler) -> bool {
        self.architecture.family().samplers.contains(&sampler)
    }
}

pub fn not_drawn(step: usize, cause: impl std::fmt::Display) -> Event {
    Event::notice(format!("no sample pictures for step {step}: {cause}"))
}
