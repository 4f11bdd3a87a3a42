//! The faster ways that a card may have, each of which is used only once it has been checked.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

/// Where two do the same work, the later one is the faster, and the earlier its fallback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FastPath {
    /// On the Burn engine, this crate's attention kernels in place of chunks of plain operations.
    TiledAttention,
    /// A kernel of their own for adapters' matmuls.
    Narrow,
    /// Matmul and convolution on matrix units, at any size.
    #[serde(rename = "ProductUnits")]
    MatmulUnits,
    AttentionUnits,
    /// The same in kernels that are written for rows of whole 16-byte lines.
    #[serde(rename = "TunedProducts")]
    TunedMatmul,
    TunedAttention,
    Cublas,
    /// Copies on a second stream, through pinned memory.
    Overlap,
    /// Recorded launches, such as CUDA graphs.
    Replay,
}

impl FastPath {
    pub const ALL: [Self; 9] = [
        Self::TiledAttention,
        Self::Narrow,
        Self::MatmulUnits,
        Self::AttentionUnits,
        Self::TunedMatmul,
        Self::TunedAttention,
        Self::Cublas,
        Self::Overlap,
        Self::Replay,
    ];
    pub const UNITS: [Self; 4] =
        [Self::MatmulUnits, Self::AttentionUnits, Self::TunedMatmul, Self::TunedAttention];
    pub const TUNED: [Self; 4] =
        [Self::Narrow, Self::TunedMatmul, Self::TunedAttention, Self::Overlap];
    /// These take memory from the driver, outside the arena.
    pub const EXTRAS: [Self; 2] = [Self::Cublas, Self::Replay];
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::TiledAttention => "tiled attention",
            Self::Narrow => "the adapters' kernel",
            Self::MatmulUnits => "matmul and convolution on matrix units",
            Self::AttentionUnits => "attention on matrix units",
            Self::TunedMatmul => "tuned matmul and convolution",
            Self::TunedAttention => "tuned attention",
            Self::Cublas => "cuBLASLt",
            Self::Overlap => "copies beside the kernels",
            Self::Replay => "recorded launches",
        })
    }
}

/// Every path starts off. One that has been barred stays off.
#[derive(Default)]
pub struct Switches {
    /// The width of plane that each path's kernels are laid out for, or 0 while it is off.
    widths: [AtomicUsize; FastPath::ALL.len()],
    barred: [AtomicBool; FastPath::ALL.len()],
}

impl Switches {
    pub fn width(&self, path: FastPath) -> Option<usize> {
        let width = self.widths[path as usize].load(Ordering::Relaxed);
        (width > 0 && !self.is_barred(path)).then_some(width)
    }

    pub fn set(&self, path: FastPath, width: Option<usize>) {
        self.widths[path as usize].store(width.unwrap_or(0), Ordering::Relaxed);
    }

    pub fn is_barred(&self, path: FastPath) -> bool {
        self.barred[path as usize].load(Ordering::Relaxed)
    }

    pub fn bar(&self, path: FastPath) {
        self.barred[path as usize].store(true, Ordering::Relaxed);
    }
}
