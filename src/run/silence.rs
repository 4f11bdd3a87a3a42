//! Tells a worker that has hung from one that is busy.

use std::time::Duration;

use super::link::Downlink;

/// How long the supervisor waits for a message before it sees to other things.
pub const POLL: Duration = Duration::from_millis(100);

/// A worker that is silent and idle for this long has hung. It doubles after each such verdict.
pub const FIRST_HANG_TIMEOUT: Duration = Duration::from_secs(20);
pub const HAS_HUNG: &str = "the worker stopped answering";

/// Time without a message. It is counted in polls, so that a computer's sleep adds nothing.
#[derive(Default)]
pub struct Silence {
    polls: u32,
    /// The worker's processor time after the first second.
    busy_then: Option<u64>,
    pub slow: bool,
    pub is_on_host: bool,
}

impl Silence {
    pub fn end(&mut self) {
        self.polls = 0;
        self.busy_then = None;
    }

    /// A worker that waits for a lost device is idle. One that is busy may be compiling, or have a
    /// long stage on a slow device, and gets longer.
    pub fn is_a_hang(&mut self, link: &Downlink, hang_timeout: Duration) -> bool {
        self.polls += 1;
        if self.polls == 10 {
            self.busy_then = link.busy_milliseconds();
        }
        let length = POLL * self.polls;
        if self.is_on_host || length < hang_timeout || !self.polls.is_multiple_of(10) {
            return false;
        }
        let idle = self
            .busy_then
            .zip(link.busy_milliseconds())
            .is_some_and(|(then, now)| now.saturating_sub(then) < 250);
        idle || length >= hang_timeout * if self.slow { 100 } else { 2 }
    }
}
