//! The commands, and the flags that all of them take.

use std::path::PathBuf;
use std::sync::LazyLock;

use clap::builder::{PathBufValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

use super::caption::Caption;
use super::depth::Depth;
use super::flags::{Model, over};
use super::folder::Folder;
use super::lora::Lora;
use super::run::Run;
use super::sample::Sample;
use super::score::Score;
use super::serve::Serve;
use super::singan::SinGan;
use crate::config::{BaseLora, Fallback, Quantize, TrainConfig};
use crate::error;
use crate::event::Event;
use crate::families::{self, Preset};
use crate::hardware::{Choice, Engine, Hardware, Precision};
use crate::run::team::Team;

/// Trains LoRAs for Stable Diffusion, FLUX, Z-Image, Krea 2, Anima and Chroma on any vendor's GPU, or on the CPU.
#[derive(Parser)]
#[command(name = "lorakiln", version, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub hardware: HardwareFlags,
    /// Print one JSON object a line
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Args, Clone)]
pub struct HardwareFlags {
    /// auto, cpu, cuda[:N], vulkan[:N], metal, dx12[:N] or webgpu[:N]; to train on several, all or a list such as cuda:0,vulkan:1 [default: auto]
    #[arg(long, global = true, help_heading = "Hardware", value_parser = device)]
    device: Option<DeviceChoice>,
    /// lorakiln's own kernels or Burn's; auto takes Burn's on a card that fails the self-check
    #[arg(long, global = true, help_heading = "Hardware", env = "LORAKILN_ENGINE", hide_env_values = true, value_parser = word::<Engine>(&["auto", "native", "burn"]))]
    engine: Option<Engine>,
    /// The denoiser's precision; auto is bf16 on a GPU, or f16 for SD and SDXL, and f32 on the CPU
    #[arg(long, global = true, help_heading = "Hardware", value_parser = word::<Precision>(&["auto", "f32", "f16", "bf16"]))]
    precision: Option<Precision>,
    /// The most GPU memory to take on each card, such as 4GiB [default: what is free]
    #[arg(long, global = true, help_heading = "Hardware", value_name = "SIZE", value_parser = bytes)]
    vram: Option<u64>,
    /// The most host memory to take, such as 8GiB [default: what is free]
    #[arg(long, global = true, help_heading = "Hardware", value_name = "SIZE", value_parser = bytes)]
    ram: Option<u64>,
}

/// `None` is auto.
#[derive(Clone)]
struct DeviceChoice(Option<Choice>);

#[derive(Subcommand)]
pub enum Command {
    /// Teach a small built-in model a face; needs no download and no GPU
    Demo {
        /// The folder for the LoRA and the before-and-after picture
        #[arg(long, value_name = "DIR", default_value = "lorakiln-demo")]
        out: PathBuf,
    },
    /// Train a LoRA, or with --full a whole model; the same command again resumes it
    Train(Run),
    /// Say where a run would go and what memory it would take
    Plan {
        #[command(flatten)]
        run: Run,
        /// Rehearse the run on the device, for its true peak and its length
        #[arg(long)]
        measure: bool,
    },
    /// Show what a run would train on, and warn of what looks wrong
    Data {
        /// The folder of pictures, or a config; its model, or --model, decides the buckets
        #[arg(value_name = "DIR")]
        source: PathBuf,
        /// Write each picture here, as the trainer sees it
        #[arg(long, value_name = "DIR")]
        export: Option<PathBuf>,
        /// Name near-duplicates, pictures unlike the rest, and blurred ones; downloads DINOv2 once
        #[arg(long)]
        vet: bool,
        /// Another DINOv2 for that, as a folder or a Hugging Face id [default: facebook/dinov2-small]
        #[arg(long, value_name = "M", requires = "vet")]
        score_model: Option<PathBuf>,
        #[command(flatten)]
        model: Model,
        #[command(flatten)]
        folder: Folder,
    },
    /// Write a caption beside each picture that has none; the same command again goes on
    Caption(Caption),
    /// Fetch a model and its parts from Hugging Face now, so that no run has to wait for them
    Download {
        #[command(flatten)]
        model: Model,
        /// A training adapter or another LoRA to fetch too; may be repeated
        #[arg(long, value_name = "FILE[:STRENGTH]", value_parser = base_lora())]
        base_lora: Vec<BaseLora>,
    },
    /// Say how like the training pictures some pictures are, and whether they copy one
    Score(Score),
    /// Set up, watch and judge runs in the browser
    Serve(Serve),
    /// Tell a run that is under way to save now, and to draw its sample pictures
    Save {
        /// The run's --out
        out: PathBuf,
    },
    /// Draw a picture, or with --grid a sheet that compares saves, runs, strengths, prompts and seeds
    Sample(Sample),
    /// Resize, merge, extract or convert LoRAs, or edit their metadata; needs no GPU
    #[command(subcommand)]
    Lora(Lora),
    /// Predict depth with a Marigold model, and score it
    Depth(Depth),
    /// Learn the textures of a single picture, with no base model, and draw with them
    #[command(subcommand)]
    Singan(SinGan),
    /// Compute one step's loss and gradients on given inputs, to compare with another trainer
    Replay {
        #[command(flatten)]
        model: Model,
        /// The LoRA to differentiate by
        #[arg(long, value_name = "FILE", required_unless_present = "full")]
        lora: Option<PathBuf>,
        /// Differentiate by each of the denoiser's own weights
        #[arg(long, conflicts_with_all = ["lora", "quantize"])]
        full: bool,
        /// Add this LoRA to the frozen model; may be repeated
        #[arg(long, value_name = "FILE[:STRENGTH]", value_parser = base_lora())]
        base_lora: Vec<BaseLora>,
        /// Pixels, noise, timesteps and captions, as safetensors
        #[arg(long, value_name = "FILE")]
        batch: PathBuf,
        /// Where to write latents, prediction, loss and gradients
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Time a training step, attention alone, or each kernel, on made-up weights
    Bench {
        #[arg(required_unless_present = "kernels")]
        family: Option<Benchmark>,
        /// The picture's side in pixels, or for attention the number of tokens
        #[arg(required_unless_present = "kernels")]
        size: Option<usize>,
        /// Time each heavy kernel at the models' shapes, and the link to the card
        #[arg(long, conflicts_with_all = ["family", "size", "batch", "blocks", "quantize"])]
        kernels: bool,
        /// With --kernels, shrink every size, for a slow device
        #[arg(long, conflicts_with_all = ["family", "size"])]
        small: bool,
        /// Pictures in each step
        #[arg(long, value_name = "N", default_value_t = 1)]
        batch: usize,
        /// Keep only this many of each kind of a transformer's blocks, at their full width
        #[arg(long, value_name = "N")]
        blocks: Option<usize>,
        /// Pack the frozen transformers
        #[arg(long, value_parser = word::<Quantize>(&["int8", "nf4"]))]
        quantize: Option<Quantize>,
    },
    /// Say what a checkpoint, a LoRA or a run's state is, and look for damage
    Inspect {
        /// A file of weights, or a diffusers folder
        file: PathBuf,
    },
    /// List each card, with its backends and its free memory
    Devices,
    /// Check every kernel and a whole step on each device, for a report that is safe to share
    Doctor,
    /// Print the script that completes lorakiln's flags in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy)]
pub enum Benchmark {
    /// A training step of a published model.
    Step(&'static Preset),
    Attention,
    /// A step at its finest scale.
    SinGan,
}

impl ValueEnum for Benchmark {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Benchmark>> = LazyLock::new(|| {
            families::presets()
                .map(Benchmark::Step)
                .chain([Benchmark::Attention, Benchmark::SinGan])
                .collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Step(Preset { ids, .. }) => PossibleValue::new(ids[0]).aliases(&ids[1..]),
            Self::Attention => PossibleValue::new("attention"),
            Self::SinGan => PossibleValue::new("singan"),
        })
    }
}

impl Command {
    pub fn may_use_a_gpu(&self) -> bool {
        !matches!(
            self,
            Self::Data { vet: false, .. }
                | Self::Save { .. }
                | Self::Download { .. }
                | Self::Lora(_)
                | Self::Inspect { .. }
                | Self::Completions { .. }
        )
    }

    /// `serve` passes its devices on to the runs, and `doctor` checks them all.
    pub fn takes_one_device(&self) -> bool {
        let takes_several = matches!(
            self,
            Self::Train(_)
                | Self::Plan { .. }
                | Self::Demo { .. }
                | Self::Serve(_)
                | Self::Devices
                | Self::Doctor
        );
        self.may_use_a_gpu() && !takes_several
    }

    /// Whether its objects are events. Programs read those of the others as rows, or as one report.
    pub fn prints_events(&self) -> bool {
        !matches!(
            self,
            Self::Data { .. }
                | Self::Score(_)
                | Self::Lora(Lora::Metadata { out: None, .. })
                | Self::Bench { .. }
                | Self::Inspect { .. }
                | Self::Devices
                | Self::Doctor
                | Self::Completions { .. }
        )
    }
}

impl HardwareFlags {
    /// `config` with these flags in place of its own hardware settings.
    pub fn apply(&self, config: TrainConfig) -> TrainConfig {
        TrainConfig { hardware: self.over(config.hardware), ..config }
    }

    /// Puts the first of several devices in their place, and says so.
    pub fn keep_to_one(&mut self, report: &dyn Fn(Event)) -> error::Result {
        let hardware = self.over(Hardware::default());
        let team = Team::of(&hardware, Fallback::Cpu, None, report)?;
        let first = team.alone(&hardware).choice();
        if let Some(name) = first.clone().filter(|_| team.is_shared()) {
            let name = String::from(name);
            report(Event::notice(format!(
                "only `train` shares its work among devices, so this runs on {name}"
            )));
        }
        self.device.iter_mut().for_each(|device| device.0.clone_from(&first));
        Ok(())
    }

    /// `hardware` with each setting replaced whose flag was given.
    pub fn over(&self, mut hardware: Hardware) -> Hardware {
        if let Some(DeviceChoice(choice)) = self.device.clone() {
            hardware = hardware.on(choice);
        }
        over(&mut hardware.engine, self.engine);
        over(&mut hardware.precision, self.precision);
        over(&mut hardware.vram, self.vram);
        over(&mut hardware.ram, self.ram);
        hardware
    }
}

/// Parses one of `words` as the enum that serde spells so.
pub fn word<T: serde::de::DeserializeOwned + Clone + Send + Sync + 'static>(
    words: &'static [&'static str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(words.iter().copied())
        .try_map(|word| serde_json::from_value(word.into()))
}

pub fn base_lora() -> impl TypedValueParser<Value = BaseLora> {
    let parse = |given| BaseLora::parse(given).map_err(|error| error.remedy().to_owned());
    PathBufValueParser::new().try_map(parse)
}

fn device(text: &str) -> Result<DeviceChoice, String> {
    if text == "auto" {
        return Ok(DeviceChoice(None));
    }
    match text.parse::<Choice>() {
        Ok(choice) => Ok(DeviceChoice(Some(choice))),
        Err(error) => Err(error.remedy().into()),
    }
}

/// Cards are sold in GB that are really GiB, so both mean the same here.
fn bytes(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let letter = unit.to_lowercase().trim_end_matches('b').trim_end_matches('i').to_owned();
    let unit_index = ["k", "m", "g", "t"].iter().position(|known| *known == letter);
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let (Some(number), Some(unit_index)) = (number, unit_index) else {
        return Err("give a size with its unit, such as 4GiB or 512MiB");
    };

    let scale = 1024f64.powi(unit_index as i32 + 1);
    Ok((number * scale).min(1e14) as u64)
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
