//! Keeps launches and submissions short, by the speed that the self-check measured.
//!
//! Windows resets a driver after two seconds, and amdgpu gives a whole submission no longer. A cut
//! that is safe on the slowest card would leave most of the fastest idle.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::MAX_CUBES;

const LAUNCH_SECONDS: f64 = 0.1;
const SUBMISSION_SECONDS: f64 = 0.3;
/// No launch is cut finer than this. Even a software driver takes about a second over it.
const MIN_FLOPS: f64 = 4e9;
/// CubeCL has wgpu submit after this many launches.
const SUBMITTED_TOGETHER: usize = 32;

/// What a device achieves in one precision.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speeds {
    /// FLOP/s in matmul without matrix units.
    pub portable: f64,
    /// FLOP/s on the fastest paths that passed.
    #[serde(rename = "products")]
    pub matmul: f64,
    pub attention: f64,
    /// Bytes a second that a kernel reads and writes.
    pub memory: f64,
    /// Bytes a second from the host.
    pub link: f64,
    /// The seconds that a kernel takes however little it does.
    pub launch: f64,
}

/// The estimated seconds of the latest launches.
pub struct Pace {
    pub speeds: Speeds,
    /// The self-check sets this, so that its small cases are cut into launches too.
    pub max_cubes: usize,
    unsubmitted: VecDeque<f64>,
}

impl Default for Pace {
    /// Until it is measured, a card is taken for an integrated one.
    fn default() -> Self {
        let speeds = Speeds {
            portable: 3.5e11,
            matmul: 3.5e11,
            attention: 3.5e11,
            memory: 3e10,
            link: 5e9,
            launch: 2e-5,
        };
        Self { speeds, max_cubes: MAX_CUBES, unsubmitted: VecDeque::new() }
    }
}

impl Pace {
    /// Cuts `cubes` cubes of `flops` each into launches of equal size, with the seconds of each.
    pub fn cut(
        &self,
        cubes: usize,
        flops: usize,
        speed: f64,
    ) -> impl Iterator<Item = (Range<usize>, f64)> + use<> {
        let most = (speed * LAUNCH_SECONDS).max(MIN_FLOPS) / flops.max(1) as f64;
        let launches = cubes.div_ceil((most as usize).clamp(1, self.max_cubes));
        (0..launches).map(move |index| {
            let range = cubes * index / launches..cubes * (index + 1) / launches;
            let seconds = (range.len() * flops) as f64 / speed;
            (range, seconds)
        })
    }

    /// Counts a launch. Returns whether those before it must be submitted first.
    pub fn admit(&mut self, seconds: f64) -> bool {
        if self.unsubmitted.len() == SUBMITTED_TOGETHER {
            self.unsubmitted.pop_front();
        }
        let waiting: f64 = self.unsubmitted.iter().sum();
        let is_full = waiting > 0.0 && waiting + seconds > SUBMISSION_SECONDS;
        if is_full {
            self.unsubmitted.clear();
        }
        self.unsubmitted.push_back(seconds);
        is_full
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The attention of the largest model at 1024 px, and its deepest matmul.
    const JOBS: [(usize, usize); 2] = [(864, 4 * 128 * 4608 * 128), (864, 2 * 128 * 128 * 15360)];

    #[test]
    fn launches_cover_every_cube_once_within_both_limits() {
        for (cubes, flops) in [(1, 1), (200_000, 1), (2048, 1 << 28), (3, 1 << 40)] {
            let cut: Vec<_> = Pace::default().cut(cubes, flops, 1e11).collect();
            assert!(cut.iter().flat_map(|(range, _)| range.clone()).eq(0..cubes));
            for (range, seconds) in cut {
                assert!((1..=MAX_CUBES).contains(&range.len()));
                assert!(range.len() == 1 || seconds <= LAUNCH_SECONDS);
            }
        }
    }

    #[test]
    fn a_large_card_takes_the_largest_jobs_whole_and_never_submits_early() {
        let mut pace = Pace::default();
        for (cubes, flops) in JOBS.into_iter().cycle().take(200) {
            let [(range, seconds)] = &Vec::from_iter(pace.cut(cubes, flops, 1e14))[..] else {
                panic!("it was cut")
            };
            assert!(range.len() == cubes && !pace.admit(*seconds));
        }
    }

    #[test]
    fn no_submission_keeps_a_small_card_busy_for_long() {
        let mut pace = Pace::default();
        let mut submission = Vec::new();
        for (_, seconds) in JOBS.into_iter().flat_map(|job| Pace::default().cut(job.0, job.1, 1e11))
        {
            if pace.admit(seconds) || submission.len() == SUBMITTED_TOGETHER {
                submission.clear();
            }
            submission.push(seconds);
            assert!(submission.iter().sum::<f64>() <= SUBMISSION_SECONDS);
        }
    }
}
