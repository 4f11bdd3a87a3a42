//! Which of a full fine-tune's lists live in files, because memory has no room for them.

use serde::{Deserialize, Serialize};

use crate::size::describe;

/// Each level includes those before it. The moments go first, as a step visits them only once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Spill {
    #[default]
    Nothing,
    /// All that the optimizer remembers.
    Moments,
    /// The master weights.
    Values,
    Gradient,
}

impl Spill {
    /// What a plan says of it, if each step writes so many bytes.
    pub fn describe(self, written: u64) -> Option<String> {
        let lists = match self {
            Self::Nothing => return None,
            Self::Moments => "the optimizer's state",
            Self::Values => "the optimizer's state and the master weights",
            Self::Gradient => "the optimizer's state, the master weights and the gradient",
        };
        Some(format!(
            "Each step writes {} to the disk and reads it back, as memory has no room for {lists}. That is slow and wears an SSD; more RAM would end it, and a leaner optimizer or --bf16-weights would lessen it.",
            describe(written)
        ))
    }
}

/// The bytes of the lists that may be spilled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lists {
    pub moments: u64,
    pub values: u64,
    pub gradient: u64,
    /// What is in memory at a time, of those that are spilled.
    pub window: u64,
}

impl Lists {
    /// The levels worth trying, from the fastest.
    pub fn levels(self) -> &'static [Spill] {
        let all = &[Spill::Nothing, Spill::Moments, Spill::Values, Spill::Gradient];
        if self.values == 0 { &all[..1] } else { all }
    }

    pub fn on_disk(self, spill: Spill) -> u64 {
        [self.moments, self.values, self.gradient][..spill as usize].iter().sum()
    }

    pub fn in_memory(self, spill: Spill) -> u64 {
        let on_disk = self.on_disk(spill);
        self.on_disk(Spill::Gradient) - on_disk + self.window.min(on_disk)
    }
}
