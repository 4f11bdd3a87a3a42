//! The flags of `sample`.

use std::path::PathBuf;

use clap::Args;

use super::args::{base_lora, word};
use super::flags::{Model, over, sides};
use crate::commands::sample::{self, grid};
use crate::config::{BaseLora, SampleConfig, Sampler};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::hardware::Hardware;

#[derive(Args)]
pub struct Sample {
    #[command(flatten)]
    model: Model,
    /// A LoRA of any kind, or a run's state; repeat it to draw with several, or in a grid to compare them
    #[arg(long = "lora", value_name = "FILE[:STRENGTH]", value_parser = base_lora())]
    loras: Vec<BaseLora>,
    /// What each --lora's effect is multiplied by [default: 1]
    #[arg(long = "strength", value_name = "X", allow_hyphen_values = true, value_delimiter = ',')]
    strengths: Vec<f32>,
    /// What to draw
    #[arg(long = "prompt", value_name = "TEXT", required_unless_present = "grid")]
    prompts: Vec<String>,
    /// Honour (word:1.4), (word), [word] and <lora:name:0.8> in a prompt, as A1111 does
    #[arg(long)]
    prompt_syntax: bool,
    /// The folder of the LoRAs that a prompt names [default: the working folder]
    #[arg(long, value_name = "DIR", requires = "prompt_syntax")]
    lora_dir: Option<PathBuf>,
    /// What to steer away from
    #[arg(long, value_name = "TEXT", alias = "negative-prompt")]
    negative: Option<String>,
    /// A picture to edit or to draw from, for a model that takes references; may be repeated
    #[arg(long = "reference", value_name = "FILE")]
    references: Vec<PathBuf>,
    /// Shrink each reference to the area of a square with this side [default: 1024]
    #[arg(long, value_name = "N")]
    reference_resolution: Option<usize>,
    /// The picture to write
    #[arg(long, value_name = "FILE.png")]
    out: PathBuf,
    /// Width and height [default: the first reference's, or the model's own square]
    #[arg(long, value_name = "WxH", value_parser = sides)]
    size: Option<(usize, usize)>,
    /// [default: ddim for SD and SDXL; the others have only euler]
    #[arg(long, value_parser = word::<Sampler>(&["ddim", "euler", "euler-a", "dpmpp-2m", "euler-karras", "euler-a-karras", "dpmpp-2m-karras"]))]
    sampler: Option<Sampler>,
    /// Denoising steps [default: the model's own, such as 20 for Stable Diffusion]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// How hard to push the picture towards the prompt [default: the model's own, such as 7.5 for SD 1.5]
    #[arg(long, value_name = "X")]
    guidance: Option<f32>,
    /// Decides the starting noise [default: 0]
    #[arg(long = "seed", value_name = "N", value_delimiter = ',')]
    seeds: Vec<u64>,
    /// Start from the tensor `noise` in this safetensors file, to compare with another tool
    #[arg(long, value_name = "FILE")]
    noise: Option<PathBuf>,
    /// Draw a labelled sheet over each --lora, --strength, --prompt and --seed that is repeated; a run's --out brings its model, saves and prompts
    #[arg(long, help_heading = "Grid", value_name = "RUN", num_args = 0..)]
    grid: Option<Vec<PathBuf>>,
    /// A LoRA for every cell, which --strength leaves alone; may be repeated
    #[arg(long, help_heading = "Grid", value_name = "FILE[:STRENGTH]", value_parser = base_lora())]
    base_lora: Vec<BaseLora>,
}

impl Sample {
    pub fn run(self, hardware: Hardware, report: &dyn Fn(Event)) -> Result {
        let has_run = self.grid.as_ref().is_some_and(|runs| !runs.is_empty());
        if !has_run && !self.model.is_named() {
            return Err(Error::input("no model is named", "add --model"));
        }
        if !has_run && self.prompts.is_empty() {
            return Err(Error::input(
                "there is nothing to draw",
                "add --prompt, or name a run after --grid",
            ));
        }
        let given = &|config: &mut SampleConfig| self.apply(config, &hardware);
        let Some(runs) = self.grid.clone() else {
            return sample::run(&self.picture(given)?, report);
        };
        let Self { loras, strengths, prompts, seeds, out, .. } = &self;
        let grid = grid::Grid {
            runs,
            loras: loras.clone(),
            strengths: strengths.clone(),
            prompts: prompts.clone(),
            seeds: seeds.clone(),
            out: out.clone(),
            given,
        };
        grid::run(&grid, report)
    }

    fn picture(&self, given: &dyn Fn(&mut SampleConfig)) -> Result<SampleConfig> {
        let counts = [
            ("--strength", self.strengths.len()),
            ("--prompt", self.prompts.len()),
            ("--seed", self.seeds.len()),
        ];
        if let Some((flag, count)) = counts.into_iter().find(|(_, count)| *count > 1) {
            let cause = format!("{flag} has {count} values, and a picture takes one");
            return Err(Error::input(cause, "give one, or add --grid to compare them"));
        }
        let mut config = SampleConfig { out: self.out.clone(), ..grid::plain(&self.prompts[0]) };
        given(&mut config);
        over(&mut config.seed, self.seeds.first().copied());
        over(&mut config.strength, self.strengths.first().copied());
        if let Some((last, others)) = self.loras.split_last() {
            // A name that is mistyped is not to be looked for on the hub.
            if let Some(missing) = others.iter().find(|lora| !lora.file.exists()) {
                return Err(Error::file(&missing.file, "does not exist", "check the path"));
            }
            let scaled =
                |lora: &BaseLora| BaseLora::new(&lora.file, lora.strength * config.strength);
            let others = Vec::from_iter(others.iter().map(scaled));
            config.base_loras.extend(others);
            config.lora = Some(last.file.clone());
            config.strength *= last.strength;
        }
        Ok(config)
    }

    /// Changes each setting that all of a grid's cells share, if its flag was given.
    fn apply(&self, config: &mut SampleConfig, hardware: &Hardware) {
        self.model.clone().apply(&mut config.model, &mut config.model_options, &|_| ());
        config.base_loras.extend(self.base_lora.iter().cloned());
        config.prompt_syntax = self.prompt_syntax;
        config.lora_folder = self.lora_dir.clone();
        over(&mut config.negative_prompt, self.negative.clone());
        over(&mut config.references, Some(self.references.clone()).filter(|all| !all.is_empty()));
        over(&mut config.reference_resolution, self.reference_resolution);
        over(&mut config.size, self.size);
        over(&mut config.sampler, self.sampler);
        over(&mut config.steps, self.steps);
        config.prefers_model_steps &= self.steps.is_none();
        over(&mut config.guidance, self.guidance);
        config.noise = self.noise.clone();
        config.hardware = hardware.clone();
    }
}
