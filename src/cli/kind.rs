//! The flags of full fine-tunes and of DreamBooth.

use std::path::PathBuf;

use clap::Args;

use super::flags::over;
use crate::config::TrainConfig;
use crate::event::Event;

#[derive(Args, Clone)]
#[command(next_help_heading = "Full fine-tunes and DreamBooth")]
pub struct Kind {
    /// Train the model's own weights, in place of a LoRA
    #[arg(long, conflicts_with_all = ["rank", "alpha"])]
    full: bool,
    /// Keep those weights in bf16, rounded at random, which saves 2 bytes of memory for each
    #[arg(long)]
    bf16_weights: bool,
    /// Have the model draw this first, and train on its pictures too so that it keeps them; may be repeated
    #[arg(long, value_name = "TEXT")]
    class_prompt: Vec<String>,
    /// How many it draws [default: 100]
    #[arg(long, value_name = "N")]
    class_pictures: Option<usize>,
    /// Where they are kept [default: beside --out]
    #[arg(long, value_name = "DIR")]
    class_data: Option<PathBuf>,
    /// The weight of their loss, and of that of --reg-data [default: 1]
    #[arg(long, value_name = "X")]
    prior_weight: Option<f32>,
}

impl Kind {
    pub fn apply(self, config: &mut TrainConfig, report: &dyn Fn(Event)) {
        let had_default_rate = config.learning_rate == config.default_learning_rate();
        if self.full && !config.full {
            let has_shape = config.adapter.forget_shape();
            let groups = std::mem::take(&mut config.adapter.groups);
            if has_shape || !groups.is_empty() {
                report(Event::notice("--full leaves out the config's choice of a LoRA's layers"));
            }
        }
        if self.full {
            // Other trainers' configs have a rank and an alpha even where they name none.
            config.full = true;
            config.rank = TrainConfig::new("", "", "").rank;
            config.alpha = None;
        }
        if had_default_rate {
            config.learning_rate = config.default_learning_rate();
        }

        config.optimizer.bf16_weights |= self.bf16_weights;
        if !self.class_prompt.is_empty() {
            config.prior.class_prompts = self.class_prompt;
        }
        over(&mut config.prior.pictures, self.class_pictures);
        over(&mut config.prior.folder, self.class_data);
        over(&mut config.loss.prior_loss_weight, self.prior_weight);
    }
}
