//! When a failed request is tried again, and how long is waited first.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use ureq::http::HeaderMap;

use crate::cancel;
use crate::error::{Error, Result};

/// How often a request is repeated, if none of the attempts makes progress.
pub const RETRIES: u32 = 5;
/// The statuses that a later request may not get.
pub const STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
/// Twice the window of the hub's rate limits. Whoever is asked to wait longer is told instead.
pub const MAX_WAIT: Duration = Duration::from_secs(600);
/// How often a wait looks whether it has been cancelled.
pub const TICK: Duration = Duration::from_millis(50);

pub enum Failure {
    /// Another attempt may succeed. The hub may have said how long to wait for it.
    Transient {
        cause: String,
        wait: Option<Duration>,
    },
    Final(Error),
}

impl Failure {
    pub fn transient(cause: impl ToString) -> Self {
        Self::Transient { cause: cause.to_string(), wait: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// One second after the first failure, and then 2, 4, 8 and 8.
pub fn backoff(earlier_failures: u32) -> Duration {
    Duration::from_secs(1 << earlier_failures.min(3))
}

/// The wait that a refusal asks for, in the hub's own `RateLimit` or else in `Retry-After`.
pub fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    // It reads `"resolvers";r=0;t=55`, with the requests that remain and the seconds to go.
    let limit = |name: &str| {
        let mut fields =
            header("ratelimit")?.split([';', ',']).filter_map(|text| text.split_once('='));
        fields.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok()
    };
    let reset =
        limit("t").filter(|_| limit("r") == Some(0)).map(|seconds| seconds.saturating_add(1));
    reset.or_else(|| header("retry-after")?.trim().parse().ok()).map(Duration::from_secs)
}

/// Whether a connection may do better the next time. A hub that has never answered, and whose name
/// or port leads nowhere, is more likely a mistyped path on a machine without a network.
pub fn is_transient(error: &ureq::Error, has_answered: bool) -> bool {
    use io::ErrorKind::*;
    match error {
        ureq::Error::Timeout(_) | ureq::Error::Protocol(_) => true,
        ureq::Error::Io(error) => {
            let broken = [UnexpectedEof, ConnectionReset, ConnectionAborted, BrokenPipe, TimedOut];
            has_answered || broken.contains(&error.kind())
        }
        ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::ConnectProxyFailed(_) => has_answered,
        _ => false,
    }
}

/// Sleeps, unless the call is cancelled.
pub fn sleep(time: Duration) -> Result {
    let start = Instant::now();
    while start.elapsed() < time {
        cancel::check()?;
        thread::sleep(TICK);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hub_says_how_long_to_wait_in_either_header() {
        for (limit, after, expected) in [
            ("\"resolvers\";r=0;t=55", "7", Some(56)),
            ("\"api\"; r = 3; t = 55", "7", Some(7)),
            ("", "Wed, 21 Oct 2026 07:28:00 GMT", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("ratelimit", limit.parse().unwrap());
            headers.insert("retry-after", after.parse().unwrap());
            assert_eq!(asked_wait(&headers), expected.map(Duration::from_secs));
        }
    }
}
