//! Keeps the memory of dropped tensors for the next ones. Memory that goes back to the system has
//! to be faulted in and cleared again, which took a twelfth of a step.

use std::collections::VecDeque;

use rayon::prelude::*;

/// The allocator serves anything smaller well enough.
const MIN_WORDS: usize = 1 << 14;
/// The least that is worth a thread of its own to clear, and one of the system's huge pages.
const CLEARED_TOGETHER: usize = 1 << 16;
const HUGE_PAGE: usize = 1 << 19;

/// `len` new words. All threads fault them in, as one alone keeps the others waiting.
pub fn fresh(len: usize) -> Vec<u32> {
    if len < 2 * CLEARED_TOGETHER {
        return vec![0; len];
    }
    rayon::iter::repeat_n(0, len).with_min_len((len / 2).min(HUGE_PAGE)).collect()
}

/// Oldest first.
#[derive(Default)]
pub struct BufferPool {
    buffers: VecDeque<Vec<u32>>,
    bytes: u64,
}

impl BufferPool {
    pub fn keep(&mut self, words: Vec<u32>) {
        if words.len() >= MIN_WORDS {
            self.bytes += 4 * words.len() as u64;
            self.buffers.push_back(words);
        }
    }

    /// `len` words with any contents, if it has them. At most `room` bytes stay spare.
    pub fn take(&mut self, len: usize, room: u64) -> Option<Vec<u32>> {
        let fitting = (len >= MIN_WORDS)
            .then(|| self.buffers.iter().rposition(|words| words.len() == len))
            .flatten();
        let found = fitting.map(|place| self.remove(place));
        while self.bytes > room {
            self.remove(0);
        }
        found
    }

    fn remove(&mut self, place: usize) -> Vec<u32> {
        let words = self.buffers.remove(place).expect("only kept buffers are counted");
        self.bytes -= 4 * words.len() as u64;
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_used_again_and_never_outgrows_its_room() {
        let mut pool = BufferPool::default();
        (1..=3).for_each(|size| pool.keep(vec![size as u32; size * MIN_WORDS]));
        assert_eq!(pool.take(2 * MIN_WORDS, u64::MAX).unwrap()[0], 2);
        assert_eq!(pool.take(5, 12 * MIN_WORDS as u64), None);
        assert_eq!(pool.take(MIN_WORDS, u64::MAX), None);
        assert_eq!((pool.take(3 * MIN_WORDS, 0).unwrap()[0], pool.bytes), (3, 0));
    }

    #[test]
    fn fresh_memory_has_no_room_to_spare() {
        for len in [5, 3 * CLEARED_TOGETHER + 1] {
            let words = fresh(len);
            assert!(words == vec![0; len] && words.capacity() == len);
        }
    }
}
