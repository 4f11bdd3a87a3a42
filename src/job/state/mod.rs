//! All that a run needs to go on.

mod file;
mod record;
pub mod trained;

use std::sync::Arc;

pub use self::file::{Outline, Unreadable, is_state};
pub use self::record::{Change, Record, layout};
use super::{Fingerprint, Job, clock};
use crate::data::Item;
use crate::error::Result;
use crate::train::LossScale;
use crate::train::optimizer::{Optimizer, tensor_shapes};

#[derive(Debug, Default, PartialEq)]
pub struct State {
    /// What a resumed run must share, by the name that the user knows.
    pub settings: Fingerprint,
    /// In Unix seconds. No two runs of one name share it, so it also tells whose a save is.
    pub started: u64,
    pub scale: LossScale,
    pub optimizer: Optimizer,
    pub record: Record,
    /// The pictures as they were read, in the run's order, as JSON. States before version 3 have none.
    pub pictures: Arc<[u8]>,
}

impl State {
    /// The state before a job's first step, or for a full fine-tune its outline.
    pub fn first(job: &Job, settings: Fingerprint) -> Result<Self> {
        let Job { config, checkpoint, adapters, .. } = job;
        let outline = Self { started: clock::seconds(), ..Self::default() }.adopted(job, settings);
        let values = match &config.adapter.from {
            _ if config.full => return Ok(outline),
            Some(path) => trained::read_lora(path, checkpoint)?.values,
            None => {
                adapters.first_values(config.seed, &|weight, axis| checkpoint.norms(weight, axis))
            }
        };
        let optimizer = Optimizer::new(values, &config.optimizer, &tensor_shapes(adapters));
        Ok(Self { optimizer, ..outline })
    }

    /// The same run, as `job` goes on with it.
    pub fn adopted(self, job: &Job, settings: Fingerprint) -> Self {
        let pictures = serde_json::to_vec(&job.found).expect("pictures are plain data");
        let record = self.record.followed_by(job);
        Self { settings, record, pictures: pictures.into(), ..self }
    }

    /// The state without its lists.
    pub fn outline(&self) -> Self {
        Self {
            settings: self.settings.clone(),
            started: self.started,
            scale: self.scale,
            optimizer: Optimizer { step: self.optimizer.step, ..Optimizer::default() },
            record: self.record.clone(),
            pictures: self.pictures.clone(),
        }
    }

    /// The pictures that it was trained on, if it knows them.
    pub fn items(&self) -> Option<Vec<Item>> {
        serde_json::from_slice(&self.pictures).ok()
    }
}
