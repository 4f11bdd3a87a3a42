//! Memory that requests share, each waiting in turn for its part.

use std::sync::{Condvar, Mutex, PoisonError};

pub struct Budget {
    max_bytes: u64,
    /// Held by the request that is next, so that small ones cannot keep a large one waiting.
    turn: Mutex<()>,
    in_use: Mutex<u64>,
    freed: Condvar,
}

/// Is given back when it is dropped.
pub struct Share<'a> {
    budget: &'a Budget,
    bytes: u64,
}

impl Budget {
    pub const fn new(max_bytes: u64) -> Self {
        Self { max_bytes, turn: Mutex::new(()), in_use: Mutex::new(0), freed: Condvar::new() }
    }

    /// Waits until `bytes` fit. More than the whole budget fit once nothing else is in use.
    pub fn take(&self, bytes: u64) -> Share<'_> {
        let _turn = self.turn.lock();
        let in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        let is_full = |in_use: &mut u64| !self.fits(*in_use, bytes);
        *self.freed.wait_while(in_use, is_full).unwrap_or_else(PoisonError::into_inner) += bytes;
        Share { budget: self, bytes }
    }

    /// The same, unless that would have to wait.
    pub fn try_take(&self, bytes: u64) -> Option<Share<'_>> {
        let _turn = self.turn.try_lock().ok()?;
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        self.fits(*in_use, bytes).then(|| {
            *in_use += bytes;
            Share { budget: self, bytes }
        })
    }

    fn fits(&self, in_use: u64, bytes: u64) -> bool {
        in_use == 0 || in_use + bytes <= self.max_bytes
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        *self.budget.in_use.lock().unwrap_or_else(PoisonError::into_inner) -= self.bytes;
        self.budget.freed.notify_one();
    }
}
