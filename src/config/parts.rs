//! The parts that another trainer would take from elsewhere, for a model that is a denoiser alone.

use std::path::{Path, PathBuf};

use super::TrainConfig;
use crate::event::Event;

/// Files, folders or Hugging Face ids. They wait until the flags have said what the model is.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    pub(super) vae: Option<PathBuf>,
    pub(super) clip_l: Option<PathBuf>,
    pub(super) t5: Option<PathBuf>,
    pub(super) text_encoder: Option<PathBuf>,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) t5_tokenizer: Option<PathBuf>,
    /// Whether they also go with a model that is a whole repository, which may lack its own.
    pub(super) are_for_repositories: bool,
}

impl Parts {
    /// Gives the model those that it lacks and that no setting names.
    pub fn complete(self, config: &mut TrainConfig, report: &dyn Fn(Event)) {
        let model = &config.model;
        let is_lacking = match remote_depth(model) {
            Some(2) => self.are_for_repositories,
            Some(_) => true,
            None => model.exists() && !model.join("text_encoder").is_dir(),
        };
        if !is_lacking {
            return;
        }

        let options = &mut config.model_options;
        let parts = [
            ("--vae", &mut options.vae, self.vae),
            ("--clip-l", &mut options.clip_l, self.clip_l),
            ("--t5", &mut options.t5, self.t5),
            ("--text-encoder", &mut options.text_encoder, self.text_encoder),
            ("--tokenizer", &mut options.tokenizer, self.tokenizer),
            ("--t5-tokenizer", &mut options.t5_tokenizer, self.t5_tokenizer),
        ];
        let mut taken = Vec::new();
        for (flag, named, usual) in parts.into_iter().filter(|(_, named, _)| named.is_none()) {
            taken.extend(usual.as_ref().map(|path| format!("{flag} `{}`", path.display())));
            *named = usual;
        }
        if !taken.is_empty() {
            let taken = taken.join(", ");
            report(Event::notice(format!("the model's other parts are taken to be {taken}")));
        }
    }
}

/// The parts of a name that is no path here, and may be on Hugging Face: two for a repository, and
/// more for a file in one.
pub fn remote_depth(name: &Path) -> Option<usize> {
    let owner = Path::new(name.iter().next()?);
    let depth = name.iter().count();
    (name.is_relative() && !owner.exists() && depth >= 2).then_some(depth)
}
