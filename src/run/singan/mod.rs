//! A SinGAN's run, under the same supervisor and with the same state as a LoRA's.

mod start;
mod worker;

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;

use image::RgbImage;
use serde::{Deserialize, Serialize};

use self::start::Beginning;
pub use self::start::TRAINER;
pub use self::worker::work;
use super::lock::RunLock;
use super::messages::{Assignment, Brief};
use super::rescue;
use super::subject::{Due, Subject};
use super::supervisor::Supervisor;
use super::training::{Hooks, observed};
use crate::config::Fallback;
use crate::error::Result;
use crate::event::{Event, Outcome};
use crate::files;
use crate::files::run::RunFiles;
use crate::hardware::Hardware;
use crate::job::state::State;
use crate::models::Size;
use crate::singan::{Picture, Recipe, Scale, sizes};

pub struct SinGanConfig {
    pub picture: PathBuf,
    pub out: PathBuf,
    /// A picture with a longer side is shrunk to this.
    pub max_size: usize,
    pub recipe: Recipe,
    /// Whether to set aside a run that is stored under this name.
    pub restart: bool,
    pub hardware: Hardware,
    pub fallback: Fallback,
}

/// All that a worker needs, so that it reads no file.
#[derive(Clone, Serialize, Deserialize)]
pub struct SinGanBrief {
    recipe: Recipe,
    /// The picture at the finest scale.
    size: Size,
    pixels: Vec<u8>,
}

impl SinGanBrief {
    fn picture(&self) -> Picture {
        let [height, width] = self.size.map(|side| side as u32);
        let image = RgbImage::from_raw(width, height, self.pixels.clone());
        Picture::of(&image.expect("there are three bytes for each pixel"))
    }

    fn scales(&self) -> Vec<Scale> {
        Scale::all(&sizes(self.size))
    }
}

struct SinGanRun<'a> {
    config: &'a SinGanConfig,
    files: RunFiles,
    brief: SinGanBrief,
    scales: Vec<Scale>,
    /// Until the run has its name, whether it starts afresh.
    is_afresh: Option<bool>,
    /// How many scales the result on the disk has.
    written: usize,
    report: &'a dyn Fn(Event),
}

/// Trains a SinGAN, or resumes its run. `observe` gets each event, and `None` while nothing happens.
pub fn supervise_singan(
    config: &SinGanConfig,
    observe: &mut dyn FnMut(Option<&Event>) -> ControlFlow<()>,
    hooks: Hooks,
) -> Result<Outcome> {
    start::check(config)?;
    let files = RunFiles::of(&config.out);
    observed(
        observe,
        hooks,
        &config.hardware,
        |_| RunLock::take(files.clone()),
        |caller| {
            let Beginning { brief, state, written } = start::begin(config, &files, caller.report)?;
            let assignment = Assignment {
                refuse_allocation: caller.hooks.refuse_allocation,
                ..Assignment::new(&files, &config.hardware, config.fallback)
            };
            let is_afresh = Some(state.optimizer.step == 0);
            let (files, report) = (files.clone(), caller.report);
            let run = SinGanRun {
                config,
                files,
                scales: brief.scales(),
                brief: brief.clone(),
                is_afresh,
                written,
                report,
            };
            Supervisor::new(Box::new(run), Brief::SinGan(brief), assignment, &state, caller)?.run()
        },
    )
}

impl Subject for SinGanRun<'_> {
    fn files(&self) -> &RunFiles {
        &self.files
    }

    fn steps(&self) -> usize {
        self.scales.len() * self.brief.recipe.steps
    }

    fn is_restart(&self) -> bool {
        self.config.restart
    }

    fn has_name(&self) -> bool {
        self.is_afresh.is_none()
    }

    fn take_name(&mut self, _: usize) -> Result<Due> {
        match self.is_afresh {
            Some(true) => start::set_aside(&self.files, self.report)?,
            // Whatever has taken the result's place is not this run's to replace.
            Some(false) if self.written == 0 && self.files.out.exists() => {
                let moved = files::set_aside(&self.files.out)?;
                let message = format!(
                    "`{}` is not this run's, and is now `{}`",
                    self.files.out.display(),
                    moved.display()
                );
                (self.report)(Event::notice(message));
            }
            _ => {}
        }
        self.is_afresh = None;
        // A state that was rescued comes home.
        Ok(Due { state: self.files.rescued().state().exists(), result: true })
    }

    /// The result is written after each scale, so that it can be drawn with early.
    fn due(&self, step: usize) -> Due {
        Due { state: false, result: step.is_multiple_of(self.brief.recipe.steps) }
    }

    fn write_state(
        &self,
        started: u64,
        write: &mut dyn FnMut(&mut File) -> io::Result<()>,
    ) -> Result {
        rescue::write_state(&self.files, started, self.report, |files| {
            files::write_with(&files.state(), &mut *write)
        })
    }

    fn lacks_result(&self, step: usize) -> bool {
        let [finished, _] = self.brief.recipe.place(step);
        finished > self.written
    }

    fn write_result(&mut self, state: State) -> Result {
        let trained =
            self.brief.recipe.trained(&self.scales, &self.brief.picture(), &state.optimizer);
        let bytes = trained.to_bytes();
        let among = rescue::write_own(&self.files, state.started, self.report, |files| {
            files::write(&files.out, &bytes)
        })?;
        self.written = trained.scales();
        (self.report)(Event::Saved { path: among.out });
        Ok(())
    }
}
