//! The flags of `singan train` and `singan sample`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::args::word;
use super::flags::sides;
use super::terminal::Terminal;
use super::training::stoppable;
use crate::commands::singan::{Sample, sample};
use crate::config::Fallback;
use crate::error::Result;
use crate::hardware::Hardware;
use crate::run::{SinGanConfig, supervise_singan};
use crate::singan::Recipe;

#[derive(Subcommand)]
pub enum SinGan {
    /// Learn one picture's textures; the same command again resumes it
    Train(TrainFlags),
    /// Draw a new picture like the one that was learned, or blend an edit into it
    Sample(SampleFlags),
}

#[derive(Args)]
pub struct TrainFlags {
    /// The picture to learn from
    picture: PathBuf,
    /// Where to write the model
    #[arg(long, value_name = "FILE.safetensors")]
    out: PathBuf,
    /// Shrink the picture until its longer side is at most this
    #[arg(long, value_name = "N", default_value_t = 250)]
    max_size: usize,
    /// Steps at each scale
    #[arg(long, value_name = "N", default_value_t = 2000)]
    steps: usize,
    /// Decides the first weights and all noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// What to do when no plan fits the GPU
    #[arg(long, default_value = "cpu", value_parser = word::<Fallback>(&["cpu", "wait", "stop"]))]
    fallback: Fallback,
    /// Set the run that is stored under this name aside, and start afresh
    #[arg(long)]
    restart: bool,
}

#[derive(Args)]
pub struct SampleFlags {
    /// The model that `singan train` wrote
    file: PathBuf,
    /// Where to write the picture
    #[arg(long, value_name = "FILE.png")]
    out: PathBuf,
    /// Any width and height [default: the input's, or those that it was trained at]
    #[arg(long, value_name = "WxH", value_parser = sides)]
    size: Option<(usize, usize)>,
    /// Decides the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Draw from this scale on, and keep the coarser layout; 0 is the coarsest [default: 0, or with
    /// --input the middle one]
    #[arg(long, value_name = "N")]
    from_scale: Option<usize>,
    /// Take that layout from this picture, such as an edited copy, and not from the one that was learned
    #[arg(long, value_name = "PICTURE")]
    input: Option<PathBuf>,
}

impl SinGan {
    pub fn run(self, hardware: Hardware, terminal: &Terminal) -> Result {
        match self {
            Self::Train(TrainFlags { picture, out, max_size, steps, seed, fallback, restart }) => {
                let recipe = Recipe { steps, seed };
                let config =
                    SinGanConfig { picture, out, max_size, recipe, restart, hardware, fallback };
                stoppable(
                    terminal,
                    |_| false,
                    |observe, hooks| supervise_singan(&config, observe, hooks),
                )
                .map(drop)
            }
            Self::Sample(SampleFlags { file, out, size, seed, from_scale, input }) => {
                let size = size.map(|(width, height)| [height, width]);
                sample(&Sample { file, out, size, seed, from_scale, input, hardware }, &|event| {
                    terminal.show(&event)
                })
            }
        }
    }
}
