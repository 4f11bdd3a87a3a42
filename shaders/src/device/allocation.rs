//! Where a tensor's memory comes from: the arena, the CPU's spare buffers, or Burn.

use std::sync::Arc;

use cubecl::bytes::Bytes;
use cubecl::server::Handle;

use super::{Device, DeviceError, Kind};
use crate::arena::ALIGNMENT;
use crate::cpu::pool;
use crate::gpu::part;

/// A tensor's share of a device's memory, returned when dropped.
pub(crate) struct Allocation {
    pub device: Device,
    pub handle: Option<Handle>,
    /// The elements, on a real CPU. Words keep them aligned for every type.
    pub words: Vec<u32>,
    /// Burn's memory that holds them in place of `words`.
    pub borrowed: Option<Arc<Bytes>>,
    pub address: Option<u64>,
    bytes: u64,
}

impl Device {
    /// Memory that is Burn's, on a card or on the CPU. It counts for nothing here.
    pub(crate) fn borrow(
        &self,
        handle: Option<Handle>,
        borrowed: Option<Arc<Bytes>>,
    ) -> Allocation {
        let words = Vec::new();
        Allocation { device: self.clone(), handle, words, borrowed, address: None, bytes: 0 }
    }

    pub(crate) fn allocate(&self, exact: usize) -> Allocation {
        let bytes = (exact as u64).max(1).next_multiple_of(ALIGNMENT);
        // Copies move whole 32-bit words.
        let in_words = exact.max(1).next_multiple_of(4);
        if let Some(card) = self.card().filter(|_| self.0.is_pooled) {
            return self.borrow(Some(part(&card.client.empty(bytes as usize), 0, in_words)), None);
        }
        let mut allocation = self.borrow(None, None);
        allocation.bytes = bytes;
        let mut guard = self.ledger();
        let ledger = &mut *guard;
        if ledger.refuse_at == Some(ledger.allocations) {
            ledger.failure.get_or_insert(DeviceError::Refused { bytes });
        }
        ledger.allocations += 1;
        ledger.in_use += bytes;
        let (Kind::Gpu { card, slab, .. }, Some(arena)) = (&self.0.kind, &mut ledger.arena) else {
            ledger.peak = ledger.peak.max(ledger.in_use);
            if !self.is_dry() {
                // What is spare and what is in use never come to more than the peak.
                let len = exact.div_ceil(4);
                let kept = ledger.pool.take(len, ledger.peak - ledger.in_use);
                drop(guard);
                allocation.words = kept.unwrap_or_else(|| pool::fresh(len));
            }
            return allocation;
        };
        allocation.address = arena.take(bytes);
        let Some(address) = allocation.address else {
            ledger.failure.get_or_insert(DeviceError::Oversized { bytes, limit: *slab });
            return allocation;
        };
        ledger.peak = ledger.peak.max(address + bytes);
        if address + bytes <= ledger.reserved {
            let whole = &ledger.slabs[(address / slab) as usize];
            let start = address % slab;
            allocation.handle = Some(part(whole, start as usize, in_words));
        } else if card.is_some() {
            ledger.failure.get_or_insert(DeviceError::Refused { bytes });
        }
        allocation
    }
}

impl Allocation {
    /// The first [`ALIGNMENT`] bytes, which the allocation has however small its tensor is,
    /// unless Burn made it.
    pub fn first_bytes(&self) -> Handle {
        let mut handle = self.handle.clone().expect("every tensor on a sound GPU has memory");
        handle.offset_end =
            Some((handle.size() - handle.offset_start.unwrap_or(0)).saturating_sub(ALIGNMENT));
        handle
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let ledger = &mut *self.device.ledger();
        ledger.in_use -= self.bytes;
        ledger.pool.keep(std::mem::take(&mut self.words));
        if let (Some(arena), Some(address)) = (&mut ledger.arena, self.address) {
            arena.give_back(address, self.bytes);
        }
    }
}
