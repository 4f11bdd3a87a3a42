//! Hands out addresses in a GPU's reserved memory.
//!
//! The address space has no end, and each request takes the lowest gap that holds it. Where a
//! tensor lands therefore never depends on how much was reserved, so the highest address of a dry
//! run is exactly what the real run needs, fragmentation included.

use std::collections::BTreeMap;

/// The strictest alignment that any graphics API asks of a buffer binding.
pub const ALIGNMENT: u64 = 256;

#[derive(Hash)]
pub struct Arena {
    /// The size of each buffer behind the addresses. No tensor may span two.
    slab: u64,
    /// The start and end of each gap. The last has no end.
    gaps: BTreeMap<u64, u64>,
}

impl Arena {
    pub fn new(slab: u64) -> Self {
        Self { slab, gaps: BTreeMap::from([(0, u64::MAX)]) }
    }

    /// The address of `bytes`, a multiple of [`ALIGNMENT`], or `None` if no slab could hold them.
    pub fn take(&mut self, bytes: u64) -> Option<u64> {
        if bytes > self.slab {
            return None;
        }
        let (start, end, address) = self.gaps.iter().find_map(|(&start, &end)| {
            let spans_two = start % self.slab + bytes > self.slab;
            let address = if spans_two { start.next_multiple_of(self.slab) } else { start };
            (address + bytes <= end).then_some((start, end, address))
        })?;
        self.gaps.remove(&start);
        let rest = [(start, address), (address + bytes, end)];
        self.gaps.extend(rest.into_iter().filter(|(start, end)| start < end));
        Some(address)
    }

    pub fn give_back(&mut self, address: u64, bytes: u64) {
        let end = self.gaps.remove(&(address + bytes)).unwrap_or(address + bytes);
        let before = self.gaps.range(..address).next_back().filter(|(_, end)| **end == address);
        let start = before.map_or(address, |(start, _)| *start);
        self.gaps.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn tensors_never_overlap_or_span_slabs_and_all_memory_returns(
            moves in prop::collection::vec((1..=16u64, any::<prop::sample::Index>(), any::<bool>()), 1..80),
        ) {
            let slab = 16 * ALIGNMENT;
            let mut arena = Arena::new(slab);
            let mut held: Vec<(u64, u64)> = Vec::new();
            for (size, which, free) in moves {
                let bytes = size * ALIGNMENT;
                let at = arena.take(bytes).unwrap();
                prop_assert_eq!(at / slab, (at + bytes - 1) / slab);
                prop_assert!(held.iter().all(|&(other, len)| other + len <= at || at + bytes <= other));
                held.push((at, bytes));
                if free {
                    let (at, bytes) = held.swap_remove(which.index(held.len()));
                    arena.give_back(at, bytes);
                }
            }
            for (at, bytes) in held {
                arena.give_back(at, bytes);
            }
            prop_assert_eq!(arena.gaps, Arena::new(slab).gaps);
        }
    }

    #[test]
    fn a_tensor_larger_than_a_slab_has_no_address() {
        assert_eq!(Arena::new(ALIGNMENT).take(2 * ALIGNMENT), None);
    }
}
