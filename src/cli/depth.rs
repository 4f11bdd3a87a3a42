//! The flags of `depth`, and its results in words.

use std::path::PathBuf;

use clap::Args;

use super::flags::{Model, over};
use super::terminal::Terminal;
use crate::commands::{DepthRow, depth};
use crate::config::TrainConfig;
use crate::error::Result;
use crate::hardware::Hardware;

#[derive(Args)]
pub struct Depth {
    #[command(flatten)]
    model: Model,
    /// A LoRA that `train --depth` wrote
    #[arg(long, value_name = "FILE")]
    lora: Option<PathBuf>,
    /// A picture, or a folder of them
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// The folder for the maps, in 16 bits and in colour
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Denoising steps [default: the model's own, or 4]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Merge this many predictions of each picture
    #[arg(long, value_name = "N", default_value_t = 1)]
    ensemble: usize,
    /// Scale each picture's longer side to this first; 0 leaves it [default: the model's own]
    #[arg(long, value_name = "N")]
    resolution: Option<usize>,
    /// Decides the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Start from the tensor `noise` in this safetensors file, to compare with another tool
    #[arg(long, value_name = "FILE")]
    noise: Option<PathBuf>,
    /// Score against 16-bit PNGs of the same names, or a list of `picture depth` pairs
    #[arg(long, value_name = "DIR|FILE")]
    truth: Option<PathBuf>,
    /// The value of a metre in them [default: 1000]
    #[arg(long, value_name = "X", requires = "truth")]
    depth_unit: Option<f32>,
    /// Only depth between these, in metres, is valid [default: 0 1000]
    #[arg(long, value_names = ["LEAST", "MOST"], num_args = 2, requires = "truth")]
    depth_range: Vec<f32>,
}

impl Depth {
    pub fn run(self, hardware: Hardware, terminal: &Terminal) -> Result {
        let Self { lora, steps, ensemble, resolution: side, seed, noise, .. } = self;
        let (model, model_options) = self.model.into_parts()?;
        let mut config = TrainConfig {
            model_options,
            hardware,
            seed,
            ..TrainConfig::new(model, self.data, self.out)
        };
        config.pictures.depth = self.truth;
        over(&mut config.pictures.depth_unit, self.depth_unit);
        over(&mut config.pictures.depth_range, self.depth_range.last_chunk::<2>().copied());

        let depth = depth::Depth { config, lora, steps, ensemble, side, noise };
        let show = |row| terminal.result(&row, &describe(&row));
        depth::run(&depth, &show, &|event| terminal.show(&event))
    }
}

fn describe(DepthRow { file, score }: &DepthRow) -> String {
    let score = score.map_or("done".into(), |score| {
        format!("AbsRel {:.4}, δ1 {:.4}", score.abs_rel, score.delta1)
    });
    format!("{}: {score}", file.as_deref().unwrap_or("Mean"))
}
