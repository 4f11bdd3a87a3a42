//! The account of the memory that Burn takes for itself, outside the arena.

use crate::{Device, DeviceError};

const MIB: u64 = 1 << 20;
/// CubeCL keeps tensors of up to 64 KiB in a page of this size, apart from all others.
const SMALL_PAGE: u64 = 8 * MIB;
/// What CubeCL adds to the allocation that it sizes a page for.
const PAGE_SLACK: u64 = MIB;
/// The least that holds the pieces of the self-check.
const MIN_PAGES: u64 = 4 * MIB;

#[derive(Default)]
pub struct Pools {
    allowed: u64,
    pub peak: u64,
    /// On a GPU, the bytes of the pages that were reserved.
    pub pages: u64,
    /// Any limit on the allowance of one piece of work.
    pub piece_bytes: Option<usize>,
}

/// An allowance, which counts until it is dropped.
pub struct Claim(Device, u64);

/// What a GPU gives Burn's pools for allowances that peak at `peak`. A quarter more is for the gaps
/// in its pages.
pub fn pool_bytes(peak: u64) -> u64 {
    if peak == 0 { 0 } else { SMALL_PAGE + (peak + peak / 4).max(MIN_PAGES).next_multiple_of(MIB) }
}

impl Device {
    /// The most that Burn has been allowed at once.
    pub fn allowance_peak(&self) -> u64 {
        self.pools(|pools| pools.peak)
    }

    /// Has Burn's pools take `bytes` of a GPU's memory now, as [`pool_bytes`] gives them.
    ///
    /// CubeCL sizes its pages for the largest allocation so far, and keeps them. Left to grow by
    /// themselves, they would change size several times, with the old and the new held together.
    pub fn reserve_pools(&self, bytes: u64) -> Result<(), DeviceError> {
        let Some(card) = self.card().filter(|_| bytes > 0) else { return Ok(()) };
        let pages = bytes - SMALL_PAGE;
        let count = pages.div_ceil(card.largest_buffer());
        let each = pages / count / MIB * MIB - PAGE_SLACK;
        let held = (0..count).map(|_| card.allocate_pooled(each));
        held.collect::<Result<Vec<_>, _>>().map_err(|_| DeviceError::Refused { bytes })?;
        self.pools(|pools| pools.pages = pages);
        self.pooled().pools(|pools| pools.pages = pages);
        Ok(())
    }

    /// What Burn's pools hold of a GPU's memory now, by CubeCL's own account.
    pub fn pools_held(&self) -> u64 {
        let all = self.card().map_or(0, |card| card.bytes_reserved());
        all.saturating_sub(self.reserved())
    }

    /// Makes plain work go in pieces that are allowed `bytes` each.
    pub fn limit_pieces(&self, bytes: usize) {
        self.pools(|pools| pools.piece_bytes = Some(bytes));
        self.pooled().pools(|pools| pools.piece_bytes = Some(bytes));
    }

    pub(crate) fn claim(&self, bytes: usize) -> Claim {
        self.pools(|pools| {
            pools.allowed += bytes as u64;
            pools.peak = pools.peak.max(pools.allowed);
        });
        Claim(self.clone(), bytes as u64)
    }

    /// The allowances that count now.
    pub fn allowed(&self) -> u64 {
        self.pools(|pools| pools.allowed)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.pools(|pools| pools.allowed -= self.1);
    }
}
