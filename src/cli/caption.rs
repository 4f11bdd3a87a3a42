//! The flags of `caption`, and its results in words.

use std::path::PathBuf;

use clap::Args;

use super::terminal::Terminal;
use super::training::cancellable;
use crate::commands::caption::{self, Captioning, Row};
use crate::error::Result;
use crate::hardware::Hardware;

#[derive(Args)]
pub struct Caption {
    /// The folder of pictures
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// A SmolVLM or a WD tagger's ViT, as a folder or a Hugging Face id [default: HuggingFaceTB/SmolVLM-500M-Instruct]
    #[arg(long, value_name = "M")]
    model: Option<PathBuf>,
    /// A word to put at the start of each caption
    #[arg(long, value_name = "WORD")]
    trigger: Option<String>,
    /// Replace the captions that are there, and keep the old ones in a folder .old-captions
    #[arg(long)]
    overwrite: bool,
    /// What to ask about each picture; or person, style or object, to describe all but that
    #[arg(long, help_heading = "Sentences", value_name = "TEXT")]
    prompt: Option<String>,
    /// Cut each picture's longer side into N tiles, from 1 to 4; more see finer detail, and take longer [default: 1]
    #[arg(long, help_heading = "Sentences", value_name = "N")]
    tiles: Option<usize>,
    /// The most tokens in a caption [default: 100]
    #[arg(long, help_heading = "Sentences", value_name = "N")]
    max_tokens: Option<usize>,
    /// Write Danbooru's tags, as anime models want, by default with SmilingWolf/wd-vit-tagger-v3
    #[arg(long, help_heading = "Tags")]
    tags: bool,
    /// Write the tags whose probability is above this; implies --tags [default: 0.35]
    #[arg(long, help_heading = "Tags", value_name = "X", allow_negative_numbers = true)]
    threshold: Option<f32>,
    /// The same for the names of characters; 1 leaves them out [default: 0.75]
    #[arg(long, help_heading = "Tags", value_name = "X", allow_negative_numbers = true)]
    character_threshold: Option<f32>,
}

impl Caption {
    pub fn run(self, hardware: Hardware, terminal: &Terminal) -> Result {
        let config = Captioning {
            folder: self.folder,
            model: self.model,
            wants_tags: self.tags,
            trigger: self.trigger,
            overwrites: self.overwrite,
            prompt: self.prompt,
            tiles: self.tiles,
            max_tokens: self.max_tokens,
            threshold: self.threshold,
            character_threshold: self.character_threshold,
            hardware,
        };
        let show = |row| terminal.event(&row, &describe(&row, config.overwrites));
        cancellable(|| caption::run(&config, &show, &|event| terminal.show(&event)))
    }
}

fn describe(row: &Row, overwrites: bool) -> String {
    match row {
        Row::Caption { file, caption, .. } => format!("{file}: {caption}"),
        Row::Done { written, kept: 0 } => format!("Captions written: {written}."),
        Row::Done { written, kept } if overwrites => {
            format!("Captions written: {written}, and {kept} before the command was stopped.")
        }
        Row::Done { written, kept } => format!(
            "Captions written: {written}. Pictures that had one already: {kept}; --overwrite replaces those."
        ),
    }
}
