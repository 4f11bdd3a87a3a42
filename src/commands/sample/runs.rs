//! What a grid takes from a run: its model, its saves, and its prompts with their options.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::config::{SampleConfig, SamplePrompt, TrainConfig, native, walk};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families::Architecture;
use crate::files;
use crate::files::run::{CONFIG, Number, RunFiles};
use crate::job;
use crate::job::previews::Previews;
use crate::run::journal::{self, History};
use crate::run::saves::SaveInfo;

const MAX_CONFIG_BYTES: u64 = 8 << 20;

pub struct Run {
    files: RunFiles,
    pub config: TrainConfig,
}

impl Run {
    /// The run whose result is `out`.
    pub fn open(out: &Path) -> Result<Self> {
        let files = RunFiles::of(out);
        let path = files.with(CONFIG);
        if !path.exists() {
            let cause = format!("is no run's result, as no `{CONFIG}` file beside it names it");
            return Err(Error::file(
                out,
                cause,
                "give the --out of a run, or give LoRAs as --lora",
            ));
        }
        let config =
            native::parse(&files::read_text(&path, MAX_CONFIG_BYTES)?).map_err(|error| {
                Error::file(
                    &path,
                    format!("cannot be used: {error}"),
                    "give the run's saves as --lora",
                )
            })?;

        // Its paths start where it was trained, unless all has been moved since.
        let mut history = History::new(journal::path(out));
        history.catch_up();
        let starts = [history.spec.map(|spec| spec.folder), Some(files.folder().into())];
        let config = walk::with_paths(&config, |path| {
            starts
                .iter()
                .flatten()
                .map(|start| start.join(&path))
                .find(|found| found.exists())
                .unwrap_or(path)
        });
        Ok(Self { files, config })
    }

    /// Its saves by their steps, without any that an earlier run of its name has left.
    pub fn saves(&self) -> Result<BTreeMap<usize, PathBuf>> {
        // The first release left the step out of minimal metadata.
        let numbered = self.files.saves().into_iter().filter_map(|save| {
            let (Number::Step(number) | Number::Epoch(number)) = save.0;
            Some((SaveInfo::of_numbered(&save)?, number, save.1))
        });
        let last = self.config.steps.unwrap_or(0);
        let result = SaveInfo::of(&self.files.out).map(|info| (info, last, self.files.out.clone()));
        let all = Vec::from_iter(numbered.chain(result));
        let latest = all.iter().map(|(info, ..)| info.started).max().ok_or_else(|| {
            Error::file(
                &self.files.out,
                "has no saves yet",
                "`lorakiln save` has a run that is under way save now",
            )
        })?;
        let own = all.into_iter().filter(|(info, ..)| info.started == latest);
        Ok(own.map(|(info, number, path)| (info.step.unwrap_or(number), path)).collect())
    }

    /// Gives `picture` the run's model, and then the settings that the command was `given`.
    pub fn lend_model(&self, picture: &mut SampleConfig, given: &dyn Fn(&mut SampleConfig)) {
        picture.model = self.config.model.clone();
        picture.model_options = self.config.model_options.clone();
        if self.config.samples.with_base_loras {
            picture.base_loras = self.config.base_loras.clone();
        }
        given(picture);
    }

    /// Whether its saves are whole models.
    pub fn is_full(&self) -> bool {
        self.config.full
    }

    /// A picture for each of its prompts, as the run draws it. Any `prompts` take their place.
    pub fn pictures(
        &self,
        prompts: &[String],
        given: &dyn Fn(&mut SampleConfig),
        report: &dyn Fn(Event),
    ) -> Result<Vec<SampleConfig>> {
        let mut usual = SampleConfig::new("", "", "");
        self.lend_model(&mut usual, given);
        let mut config = self.config.clone();
        if !prompts.is_empty() {
            let with_references = |prompt: &String| SamplePrompt {
                prompt: prompt.clone(),
                references: usual.references.clone(),
                ..SamplePrompt::default()
            };
            config.sample_prompts.clear();
            config.samples.prompts = prompts.iter().map(with_references).collect();
        }
        // Drawing repeats the notices.
        let progress = |event| {
            if matches!(event, Event::Progress { .. }) {
                report(event)
            }
        };
        let checkpoint = Checkpoint::open(&usual.model, &usual.model_options, &progress)?;
        let pictures = pictures(&config, &checkpoint.architecture)?;
        if pictures.is_empty() {
            return Err(Error::file(
                &self.files.out,
                "was trained with no sample prompts",
                "add --prompt",
            ));
        }
        Ok(pictures)
    }
}

/// A picture for each of a run's prompts, as the run draws it. They name no model.
pub fn pictures(config: &TrainConfig, architecture: &Architecture) -> Result<Vec<SampleConfig>> {
    let resolution = job::resolution(config, architecture);
    let previews =
        Previews { config, architecture, resolution, files: &RunFiles::default(), references: &[] };
    let references = previews.read_references()?;
    let previews = Previews { references: &references, ..previews };

    let mut pictures = Vec::new();
    for ((drawing, strength), prompt) in previews.drawings().into_iter().zip(previews.prompts()) {
        let is_shrunk = !prompt.references.is_empty() && prompt.width.or(prompt.height).is_none();
        pictures.push(SampleConfig {
            negative_prompt: drawing.negative,
            references: prompt.references,
            reference_resolution: is_shrunk.then_some(resolution),
            size: Some((drawing.size[1], drawing.size[0])),
            steps: drawing.steps,
            sampler: drawing.sampler,
            guidance: drawing.guidance,
            seed: drawing.seed,
            strength: if config.full { 1.0 } else { strength },
            ..SampleConfig::new("", drawing.prompt, "")
        });
    }
    Ok(pictures)
}
