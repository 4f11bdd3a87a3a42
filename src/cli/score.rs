//! The flags of `score`, and its results in words.

use std::path::PathBuf;

use clap::Args;

use super::terminal::Terminal;
use crate::commands::likeness::{self, Row, Scoring};
use crate::config::TrainConfig;
use crate::error::Result;
use crate::hardware::Hardware;

#[derive(Args)]
pub struct Score {
    /// The folder or zip file of training pictures
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// The pictures to score, or folders of them
    #[arg(required = true)]
    pictures: Vec<PathBuf>,
    /// A DINOv2, as a folder or a Hugging Face id [default: facebook/dinov2-small]
    #[arg(long, visible_alias = "model", value_name = "M")]
    score_model: Option<PathBuf>,
    /// With --json, print each picture's features too
    #[arg(long, requires = "json")]
    features: bool,
}

impl Score {
    pub fn run(self, hardware: Hardware, terminal: &Terminal) -> Result {
        let mut config = TrainConfig { hardware, ..TrainConfig::new("", self.data, "") };
        config.samples.score_model = self.score_model;
        let scoring = Scoring { config, pictures: self.pictures, shows_features: self.features };
        let show = |row| terminal.result(&row, &describe(&row));
        likeness::score(&scoring, &show, &|event| terminal.show(&event))
    }
}

fn describe(row: &Row) -> String {
    match row {
        Row::Picture { file, likeness, copying, nearest, copies, .. } => {
            let relation = if *copies { "a copy of" } else { "nearest to" };
            format!("{file}: likeness {likeness:.3}, copying {copying:.3}, {relation} {nearest}")
        }
        Row::All { likeness, copying, copying_limit, recommended } => {
            let advice = recommended.as_ref().map_or("Each is a copy.".into(), |file| {
                format!("The likest that is no copy is {file}.")
            });
            format!(
                "Together: likeness {likeness:.3}, copying {copying:.3} (limit {copying_limit:.3}). {advice}"
            )
        }
    }
}
