//! The faster ways that a card may have, each of which is used only once it has been checked.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Matmul and convolution on matrix units.
    ProductUnits,
    AttentionUnits,
    Cublas,
    /// Recorded launches.
    Replay,
}

impl Path {
    pub const ALL: [Self; 4] =
        [Self::ProductUnits, Self::AttentionUnits, Self::Cublas, Self::Replay];
    pub const UNITS: [Self; 2] = [Self::ProductUnits, Self::AttentionUnits];
    /// These take memory from the driver, outside the arena.
    pub const EXTRAS: [Self; 2] = [Self::Cublas, Self::Replay];
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::ProductUnits => "matmul and convolution on matrix units",
            Self::AttentionUnits => "attention on matrix units",
            Self::Cublas => "cuBLASLt",
            Self::Replay => "recorded launches",
        })
    }
}

/// Every path starts off. One that has been barred stays off.
#[derive(Default)]
pub struct Switches {
    on: [AtomicBool; 4],
    barred: [AtomicBool; 4],
}

impl Switches {
    pub fn is_on(&self, path: Path) -> bool {
        self.on[path as usize].load(Ordering::Relaxed) && !self.is_barred(path)
    }

    pub fn is_barred(&self, path: Path) -> bool {
        self.barred[path as usize].load(Ordering::Relaxed)
    }

    pub fn turn_on(&self, path: Path) {
        self.on[path as usize].store(true, Ordering::Relaxed);
    }

    pub fn bar(&self, path: Path) {
        self.barred[path as usize].store(true, Ordering::Relaxed);
    }
}
