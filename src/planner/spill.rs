//! Which of a full fine-tune's lists live in files, because memory has no room for them.

/// Each level includes those before it. The moments go first, as a step visits them only once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spill {
    #[default]
    Nothing,
    /// All that the optimizer remembers.
    Moments,
    /// The master weights.
    Values,
    Gradient,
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
