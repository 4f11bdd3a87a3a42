//! The wall-clock time, counted from 1970.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Zero if the clock is set before 1970.
pub fn since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub fn seconds() -> u64 {
    since_epoch().as_secs()
}

pub fn milliseconds() -> u64 {
    since_epoch().as_millis() as u64
}
