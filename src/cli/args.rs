//! The commands and their flags.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::{DeviceName, Fallback, Hardware, Precision, SampleConfig, TrainConfig};

/// Trains LoRAs for Stable Diffusion on any vendor's GPU, or on the CPU.
#[derive(Parser)]
#[command(name = "lorakiln", version, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// auto, cpu, cuda[:N], vulkan[:N], metal, dx12[:N] or webgpu[:N]
    #[arg(long, global = true, help_heading = "Hardware", default_value = "auto", value_parser = device)]
    device: DeviceChoice,
    /// The denoiser's precision; auto is f16 on a GPU and f32 on the CPU
    #[arg(long, global = true, help_heading = "Hardware", default_value = "auto", value_parser = word::<Precision>(&["auto", "f32", "f16", "bf16"]))]
    precision: Precision,
    /// The most GPU memory to take, such as 4GiB [default: what is free]
    #[arg(long, global = true, help_heading = "Hardware", value_name = "SIZE", value_parser = bytes)]
    vram: Option<u64>,
    /// The most host memory to take, such as 8GiB [default: what is free]
    #[arg(long, global = true, help_heading = "Hardware", value_name = "SIZE", value_parser = bytes)]
    ram: Option<u64>,
    /// Print one JSON object a line
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

/// `None` is auto. Under its own name, clap does not take this for an optional flag.
type DeviceChoice = Option<DeviceName>;

#[derive(Subcommand)]
pub enum Command {
    /// Teach a small built-in model a face; needs no download and no GPU
    Demo {
        /// The folder for the LoRA and the before-and-after picture
        #[arg(long, value_name = "DIR", default_value = "lorakiln-demo")]
        out: PathBuf,
    },
    /// Train a LoRA; the same command again resumes it
    Train {
        #[command(flatten)]
        run: Run,
        /// The LoRA to write
        #[arg(long, value_name = "FILE.safetensors", display_order = 2)]
        out: PathBuf,
    },
    /// Say where a run would go and what memory it would take
    Plan {
        #[command(flatten)]
        run: Run,
        /// As for train; nothing is written
        #[arg(long, value_name = "FILE.safetensors", display_order = 2)]
        out: Option<PathBuf>,
        /// Rehearse the run on the device, for its true peak and its length
        #[arg(long)]
        measure: bool,
    },
    /// Draw a picture
    Sample(Picture),
    /// Compute one step's loss and gradients on given inputs, to compare with another trainer
    Replay {
        /// A .safetensors checkpoint, a diffusers folder or a Hugging Face id
        #[arg(long)]
        model: PathBuf,
        /// The LoRA to differentiate by
        #[arg(long, value_name = "FILE")]
        lora: PathBuf,
        /// Pixels, noise, timesteps and captions, as safetensors
        #[arg(long, value_name = "FILE")]
        batch: PathBuf,
        /// Where to write latents, prediction, loss and gradients
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Time a training step, or attention alone, on made-up weights
    Bench {
        family: Family,
        /// The picture's side in pixels, or for attention the number of tokens
        size: usize,
        /// Pictures in each step
        #[arg(long, value_name = "N", default_value_t = 1)]
        batch: usize,
    },
    /// List the devices, with their free memory
    Devices,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Family {
    Sd15,
    Attention,
}

#[derive(Args)]
pub struct Run {
    /// A .safetensors checkpoint, a diffusers folder or a Hugging Face id
    #[arg(long)]
    model: PathBuf,
    /// The folder of pictures, each with its caption in a .txt file of the same name
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Optimizer steps [default: enough to see each picture 100 times, and 1000 to 3000 in all]
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the pictures, in place of --steps
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Pictures in each optimizer step; memory never limits it
    #[arg(long, value_name = "N", default_value_t = usual().batch)]
    batch: usize,
    /// The side of a square picture; other shapes get the same area [default: the model's own]
    #[arg(long, value_name = "N")]
    resolution: Option<usize>,
    /// The LoRA's rank
    #[arg(long, value_name = "N", default_value_t = usual().rank)]
    rank: usize,
    /// Scales the LoRA by alpha / rank [default: the rank]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    alpha: Option<f32>,
    /// The peak learning rate
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value_t = usual().learning_rate)]
    lr: f32,
    /// Decides the order of the pictures and all noise
    #[arg(long, value_name = "N", default_value_t = usual().seed)]
    seed: u64,
    /// The caption of pictures that have none
    #[arg(long, value_name = "TEXT")]
    caption: Option<String>,
    /// A word to put at the start of each caption that lacks it
    #[arg(long, value_name = "WORD")]
    trigger: Option<String>,
    /// Also save the LoRA after every N steps
    #[arg(long, value_name = "N")]
    save_every: Option<usize>,
    /// Draw this before the first step and after the last; may be repeated
    #[arg(long, value_name = "TEXT")]
    sample_prompt: Vec<String>,
    /// Also draw the prompts after every N steps
    #[arg(long, value_name = "N")]
    sample_every: Option<usize>,
    /// What to do while no plan fits the GPU
    #[arg(long, default_value = "cpu", value_parser = word::<Fallback>(&["cpu", "wait", "stop"]))]
    fallback: Fallback,
}

#[derive(Args)]
pub struct Picture {
    /// A .safetensors checkpoint, a diffusers folder or a Hugging Face id
    #[arg(long)]
    model: PathBuf,
    /// A LoRA in kohya's format
    #[arg(long, value_name = "FILE")]
    lora: Option<PathBuf>,
    /// What to draw
    #[arg(long, value_name = "TEXT")]
    prompt: String,
    /// The picture to write
    #[arg(long, value_name = "FILE.png")]
    out: PathBuf,
    /// Width and height [default: the model's own square]
    #[arg(long, value_name = "WxH", value_parser = sides)]
    size: Option<(usize, usize)>,
    /// Denoising steps
    #[arg(long, value_name = "N", default_value_t = SampleConfig::STEPS)]
    steps: usize,
    /// How hard to push the picture towards the prompt [default: 7.5; 2 for a model under 256 px]
    #[arg(long, value_name = "X")]
    guidance: Option<f32>,
    /// Decides the starting noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl Arguments {
    pub fn hardware(&self) -> Hardware {
        Hardware { device: self.device, precision: self.precision, vram: self.vram, ram: self.ram }
    }
}

impl Run {
    pub fn config(self, out: PathBuf, hardware: Hardware) -> TrainConfig {
        let Self {
            model,
            data,
            steps,
            epochs,
            batch,
            resolution,
            rank,
            alpha,
            seed,
            caption,
            trigger,
            save_every,
            sample_every,
            fallback,
            ..
        } = self;
        let (learning_rate, sample_prompts) = (self.lr, self.sample_prompt);
        TrainConfig {
            model,
            data,
            out,
            steps,
            epochs,
            batch,
            resolution,
            rank,
            alpha,
            learning_rate,
            seed,
            caption,
            trigger,
            save_every,
            sample_prompts,
            sample_every,
            fallback,
            hardware,
        }
    }
}

impl Picture {
    pub fn config(self, hardware: Hardware) -> SampleConfig {
        let Self { model, lora, prompt, out, size, steps, guidance, seed } = self;
        SampleConfig { model, lora, prompt, out, size, steps, guidance, seed, hardware }
    }
}

fn usual() -> TrainConfig {
    TrainConfig::new("", "", "")
}

/// Parses one of `words` as the enum that serde spells so.
fn word<T: serde::de::DeserializeOwned + Clone + Send + Sync + 'static>(
    words: &'static [&'static str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(words.iter().copied())
        .try_map(|word| serde_json::from_value(word.into()))
}

fn device(text: &str) -> Result<DeviceChoice, String> {
    if text == "auto" {
        Ok(None)
    } else {
        text.parse().map(Some).map_err(|error: crate::Error| error.remedy().into())
    }
}

fn sides(text: &str) -> Result<(usize, usize), &'static str> {
    let (width, height) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    width
        .parse()
        .ok()
        .zip(height.parse().ok())
        .ok_or("give width and height in pixels, such as 512x768")
}

/// Cards are sold in GB that are really GiB, so both mean the same here.
fn bytes(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let letter = unit.to_lowercase().trim_end_matches('b').trim_end_matches('i').to_owned();
    let scale = ["k", "m", "g", "t"]
        .iter()
        .position(|known| *known == letter)
        .map(|power| 1024f64.powi(power as i32 + 1));
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    number
        .zip(scale)
        .map(|(number, scale)| (number * scale).min(1e14) as u64)
        .ok_or("give a size with its unit, such as 4GiB or 512MiB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_unit_and_may_have_a_fraction() {
        assert_eq!(
            ["512MiB", "1.25GiB", "4 GB", "2g"].map(bytes),
            [512 << 20, 1280 << 20, 4 << 30, 2 << 30].map(Ok)
        );
        assert!(["4", "GiB", "-1GiB", "4 gallons", ""].map(bytes).iter().all(Result::is_err));
    }
}
