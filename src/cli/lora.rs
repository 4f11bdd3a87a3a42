//! The flags of the `lora` commands, and their results in words.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use indicatif::HumanBytes;

use super::args::{base_lora, word};
use super::flags::Model;
use super::terminal::Terminal;
use super::training::cancellable;
use crate::adapters::Truncation;
use crate::checkpoint::lora::private::THUMBNAIL;
use crate::commands::lora::{self, Edits, Extraction, Listener, Output, Row};
use crate::config::{BaseLora, Naming, SavePrecision};
use crate::error::{Error, ErrorKind, Result};

const NAMINGS: &[&str] = &["auto", "kohya", "diffusers"];

#[derive(Subcommand)]
pub enum Lora {
    /// Write the best approximation at a lower rank, and say how much of each layer's change is left
    Resize {
        /// A LoRA of any kind
        file: PathBuf,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        out: Out,
    },
    /// Write one LoRA that equals the sum of several, or with --model a checkpoint that holds them
    Merge {
        /// The LoRAs, each at a strength of 1 unless one follows its name
        #[arg(required = true, value_name = "FILE[:STRENGTH]", value_parser = base_lora())]
        files: Vec<BaseLora>,
        /// Cut the sum down to this rank [default: the sum of the ranks, which is exact]
        #[arg(long, value_name = "N", conflicts_with = "model")]
        rank: Option<usize>,
        #[command(flatten)]
        out: Out,
        #[command(flatten)]
        model: Box<Model>,
    },
    /// Write the difference between a model and its fine-tune as a LoRA
    Extract {
        /// The model that was fine-tuned
        #[arg(long, value_name = "BASE")]
        model: PathBuf,
        /// The fine-tune, in any layout
        #[arg(long, value_name = "TUNED")]
        tuned: PathBuf,
        #[command(flatten)]
        limits: Limits,
        /// How the file names its tensors; both ComfyUI and diffusers load auto
        #[arg(long, default_value = "auto", value_parser = word::<Naming>(NAMINGS))]
        naming: Naming,
        #[command(flatten)]
        out: Out,
    },
    /// Write the same LoRA under other key names, or in another precision
    Convert {
        /// A LoRA of any kind
        file: PathBuf,
        /// How the result names its tensors; both ComfyUI and diffusers load auto [default: as they are]
        #[arg(long, value_parser = word::<Naming>(NAMINGS))]
        naming: Option<Naming>,
        /// The model that it is for, if that has other layers than the published ones
        #[arg(long)]
        model: Option<PathBuf>,
        #[command(flatten)]
        out: Out,
    },
    /// Print a LoRA's metadata, or write a copy with other metadata and the same tensors
    Metadata {
        /// A LoRA of any kind
        file: PathBuf,
        /// Remove captions, tags, folder names and training settings, and keep what tools need
        #[arg(long, requires = "out")]
        strip: bool,
        /// Set an entry, such as modelspec.title=Ada, or with no value remove it; may be repeated
        #[arg(long, value_name = "KEY=VALUE", requires = "out", value_parser = entry)]
        set: Vec<(String, String)>,
        /// Put a small copy of this picture in the file
        #[arg(long, value_name = "PICTURE", requires = "out")]
        thumbnail: Option<PathBuf>,
        /// The new file
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct Limits {
    /// The highest rank that a layer may have
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// Give each layer the lowest rank that keeps this share of its change, such as 0.9 or 90%
    #[arg(long, value_name = "SHARE", value_parser = share)]
    keep: Option<f64>,
}

#[derive(Args)]
pub struct Out {
    /// The new file; one that is already there is renamed
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The type of its numbers [default: that of the input, or f16 for extract]
    #[arg(long, value_parser = word::<SavePrecision>(&["f16", "bf16", "f32"]))]
    save_precision: Option<SavePrecision>,
}

impl Lora {
    pub fn run(self, terminal: &Terminal) -> Result {
        let show = |row| terminal.event(&row, &describe_row(&row));
        let listener = Listener { show: &show, report: &|event| terminal.show(&event) };
        cancellable(|| self.dispatch(listener, terminal)).map_err(|error| match error.kind() {
            ErrorKind::Interrupted => Error::new(
                error.kind(),
                "interrupted, and nothing was written",
                "run the command again",
            ),
            _ => error,
        })
    }

    fn dispatch(self, listener: Listener, terminal: &Terminal) -> Result {
        match self {
            Self::Resize { file, limits, out } => {
                lora::resize(&file, limits.into(), &out.into(), listener)
            }
            Self::Merge { files, rank, out, model } if *model == Model::default() => {
                lora::merge(&files, rank, &out.into(), listener)
            }
            Self::Merge { files, out, model, .. } => {
                let (model, options) = model.into_parts()?;
                if options.quantize.is_some() {
                    return Err(Error::input(
                        "a merged model is not quantized",
                        "leave --quantize out",
                    ));
                }
                lora::merge_into_model(&files, (&model, &options), &out.into(), listener)
            }
            Self::Extract { model, tuned, limits, naming, out } => {
                let extraction = Extraction { model, tuned, limits: limits.into(), naming };
                lora::extract(&extraction, &out.into(), listener)
            }
            Self::Convert { file, naming, model, out } => {
                lora::convert(&file, naming, model.as_ref(), &out.into(), listener)
            }
            Self::Metadata { file, strip, set, thumbnail, out: Some(path) } => {
                let edits = Edits { strips: strip, entries: set, thumbnail };
                lora::edit_metadata(&file, &edits, &Output { path, precision: None }, listener)
            }
            Self::Metadata { file, .. } => {
                let metadata = lora::read_metadata(&file, listener)?;
                let line = |(key, value): (&String, &String)| match key == THUMBNAIL {
                    true => format!("{key} = a picture in {}", HumanBytes(value.len() as u64)),
                    false => format!("{key} = {value}"),
                };
                let mut lines = Vec::from_iter(metadata.iter().map(line));
                lines.extend(metadata.is_empty().then(|| "It has no metadata.".into()));
                terminal.long_result(&metadata, &lines);
                Ok(())
            }
        }
    }
}

impl From<Limits> for Truncation {
    fn from(Limits { rank, keep }: Limits) -> Self {
        Self { rank, keep }
    }
}

impl From<Out> for Output {
    fn from(out: Out) -> Self {
        Self { path: out.out, precision: out.save_precision }
    }
}

fn describe_row(row: &Row) -> String {
    match row {
        Row::Layer { name, rank, kept } => {
            format!("{:5.1}% at rank {rank:<4} {name}", 100.0 * kept)
        }
        Row::Kept { layers, kept, least, least_in } => format!(
            "Of the change to {layers} layers, {:.1}% is left. The least is {:.1}%, in {least_in}.",
            100.0 * kept,
            100.0 * least
        ),
        Row::Done { bytes, .. } => format!("It takes {}.", HumanBytes(*bytes as u64)),
    }
}

fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse::<f64>().map(|number| number / whole);
    share
        .ok()
        .filter(|share| (0.01..=1.0).contains(share))
        .ok_or("give a share from 0.01 to 1, such as 0.9 or 90%")
}

fn entry(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
    parts.map(|(key, value)| (key.trim().into(), value.into())).ok_or("write it as KEY=VALUE")
}
