//! How many pictures of each batch each device takes. These rules touch no device.

use std::ops::Range;
use std::time::{Duration, Instant};

/// The weight of the newest step in a device's speed.
const SMOOTHING: f64 = 0.1;
/// A device's first step also compiles its kernels, so it takes this many to know its speed.
const TRIAL_STEPS: usize = 2;
/// The shares follow the speeds this often, and before that each time that the steps have doubled.
/// They change only to shorten a step by a tenth.
const MIN_INTERVAL: Duration = Duration::from_secs(30);
const MIN_GAIN: f64 = 0.9;
/// A device that is too slow for a share gets a picture again after this many times what one took.
const RETRIAL: f64 = 50.0;

/// A device as the leader knows it now.
#[derive(Clone, Copy, PartialEq)]
pub struct Candidate {
    pub is_able: bool,
    /// How many plans it has had.
    pub plans: usize,
    /// The seconds of a picture, by the self-check.
    pub estimate: Option<f64>,
}

#[derive(Clone, Copy)]
struct Record {
    candidate: Candidate,
    /// Under its present plan.
    steps: usize,
    measured: Option<(f64, Instant)>,
}

pub struct Shares {
    batch: usize,
    records: Vec<Record>,
    /// Each device's pictures, and when that was decided. It is `None` when it must be again.
    pub pictures: Vec<usize>,
    decided: Option<Instant>,
    has_doubled: bool,
}

impl Shares {
    pub fn new(batch: usize) -> Self {
        Self { batch, records: Vec::new(), pictures: Vec::new(), decided: None, has_doubled: false }
    }

    /// Decides the shares again if there is a reason to, and says whether there was.
    pub fn review(&mut self, candidates: &[Candidate]) -> bool {
        for (place, &candidate) in candidates.iter().enumerate() {
            if place == self.records.len() {
                self.records.push(Record { candidate, steps: 0, measured: None });
                self.decided = None;
            }
            let record = &mut self.records[place];
            if record.candidate.plans != candidate.plans && candidate.is_able {
                record.steps = 0;
            } else if record.candidate.is_able == candidate.is_able {
                record.candidate.estimate = candidate.estimate;
                continue;
            }
            record.candidate = candidate;
            self.decided = None;
        }
        if !std::mem::take(&mut self.has_doubled)
            && self.decided.is_some_and(|then| then.elapsed() < MIN_INTERVAL)
        {
            return false;
        }
        let best = self.split(self.batch, |record| record.steps < TRIAL_STEPS);
        let is_due =
            self.decided.is_none() || self.longest(&best) < MIN_GAIN * self.longest(&self.pictures);
        if is_due {
            self.pictures = best;
        }
        self.decided = Some(Instant::now());
        is_due
    }

    /// The shares of the next step, in which a device that has been idle for long may be tried again.
    pub fn of_step(&self) -> Vec<usize> {
        let is_overdue = |record: &Record| {
            record.measured.is_some_and(|(seconds, then)| {
                then.elapsed().as_secs_f64() > (RETRIAL * seconds).max(MIN_INTERVAL.as_secs_f64())
            })
        };
        let mut idle = self.records.iter().zip(&self.pictures).filter(|(_, share)| **share == 0);
        match self.able().count() <= self.batch
            && idle.any(|(record, _)| record.candidate.is_able && is_overdue(record))
        {
            true => {
                self.split(self.batch, |record| record.steps < TRIAL_STEPS || is_overdue(record))
            }
            false => self.pictures.clone(),
        }
    }

    /// The shares of any other `count` things.
    pub fn of_chores(&self, count: usize) -> Vec<usize> {
        self.split(count, |_| false)
    }

    /// Takes in that the device at `place` has had a share of a step, and took so long a picture.
    pub fn measure(&mut self, place: usize, seconds: f64) {
        let record = &mut self.records[place];
        record.steps += 1;
        self.has_doubled |= record.steps.is_power_of_two();
        let weight = SMOOTHING.max(1.0 / (record.steps.max(2) - 1) as f64);
        let earlier =
            record.measured.filter(|_| record.steps > TRIAL_STEPS && self.pictures[place] > 0);
        let smoothed =
            earlier.map_or(seconds, |(earlier, _)| earlier + weight * (seconds - earlier));
        if record.steps >= TRIAL_STEPS {
            record.measured = Some((smoothed, Instant::now()));
        }
        if record.steps == TRIAL_STEPS {
            self.decided = None;
        }
    }

    /// The seconds of a picture on each device, where that is known.
    pub fn speeds(&self) -> Vec<Option<f64>> {
        let of = |record: &Record| {
            record.measured.map(|(seconds, _)| seconds).or(record.candidate.estimate)
        };
        self.records.iter().map(of).collect()
    }

    /// Has the shares be those that will follow the trial steps, if the estimates hold.
    pub fn trust_estimates(&mut self) {
        self.pictures = self.of_chores(self.batch);
    }

    pub fn is_able(&self, place: usize) -> bool {
        self.records[place].candidate.is_able
    }

    pub fn is_measured(&self) -> bool {
        self.records.iter().any(|record| record.measured.is_some())
    }

    /// The least batch of which every device that is able would take a picture.
    pub fn batch_for_all(&self) -> usize {
        let seconds = self.seconds();
        let slowest = self.able().map(|place| seconds[place]).fold(0.0, f64::max);
        self.able().map(|place| (slowest / seconds[place]) as usize).sum()
    }

    fn able(&self) -> impl Iterator<Item = usize> {
        (0..self.records.len()).filter(|place| self.is_able(*place))
    }

    /// One whose speed is not known counts as the mean of the others.
    fn seconds(&self) -> Vec<f64> {
        let speeds = self.speeds();
        let known = Vec::from_iter(speeds.iter().flatten());
        let usual = if known.is_empty() {
            1.0
        } else {
            known.iter().copied().sum::<f64>() / known.len() as f64
        };
        speeds.iter().map(|seconds| seconds.unwrap_or(usual).max(1e-6)).collect()
    }

    fn longest(&self, shares: &[usize]) -> f64 {
        shares
            .iter()
            .zip(self.seconds())
            .map(|(share, seconds)| *share as f64 * seconds)
            .fold(0.0, f64::max)
    }

    /// Each thing goes to the device that would finish it first. If there are enough for all, each
    /// that `is_on_trial` gets one in any case.
    fn split(&self, count: usize, is_on_trial: impl Fn(&Record) -> bool) -> Vec<usize> {
        let seconds = self.seconds();
        let mut shares = vec![0; self.records.len()];
        if self.able().count() <= count {
            self.able()
                .for_each(|place| shares[place] = usize::from(is_on_trial(&self.records[place])));
        }
        for _ in shares.iter().sum()..count {
            let end = |place: &usize| (shares[*place] + 1) as f64 * seconds[*place];
            let Some(first) = self.able().min_by(|a, b| end(a).total_cmp(&end(b))) else { break };
            shares[first] += 1;
        }
        shares
    }
}

/// The places that `shares` stand for, one after another from `start`.
pub fn places(shares: &[usize], start: usize) -> Vec<Range<usize>> {
    let next = |end: &mut usize, share: &usize| {
        *end += share;
        Some(*end - share..*end)
    };
    shares.iter().scan(start, next).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn able(estimate: f64) -> Candidate {
        Candidate { is_able: true, plans: 1, estimate: Some(estimate) }
    }

    /// After every device has taken its trial steps at these seconds a picture.
    fn measured(batch: usize, seconds: &[f64]) -> Shares {
        let candidates = vec![able(1.0); seconds.len()];
        let mut shares = Shares::new(batch);
        shares.review(&candidates);
        for (place, seconds) in seconds.iter().enumerate() {
            [99.0, *seconds].into_iter().for_each(|seconds| shares.measure(place, seconds));
        }
        shares.review(&candidates);
        shares
    }

    #[test]
    fn shares_follow_the_measured_speeds_and_not_the_first_step() {
        assert_eq!(measured(8, &[1.0, 3.0]).pictures, [6, 2]);
        assert_eq!(measured(3, &[1.0, 1.0]).pictures, [2, 1]);
        let lopsided = measured(4, &[1.0, 10.0]);
        assert_eq!((lopsided.of_step(), lopsided.batch_for_all()), (vec![4, 0], 11));
    }

    #[test]
    fn a_device_is_tried_whatever_its_estimate_and_gives_up_its_share_only_while_it_is_away() {
        let mut shares = Shares::new(4);
        shares.review(&[able(1.0), able(100.0)]);
        assert_eq!(shares.pictures, [3, 1]);

        let mut shares = measured(4, &[1.0, 1.0]);
        assert!(!shares.review(&[able(1.0); 2]));
        assert!(shares.review(&[Candidate { is_able: false, ..able(1.0) }, able(1.0)]));
        assert_eq!(shares.pictures, [0, 4]);
        assert!(shares.review(&[Candidate { plans: 2, ..able(1.0) }, able(1.0)]));
        assert_eq!(shares.pictures, [2, 2]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn every_picture_has_one_device_and_no_move_would_shorten_the_step(
            batch in 1..40usize,
            seconds in prop::collection::vec(0.01..10.0f64, 1..9),
        ) {
            let shares = measured(batch, &seconds);
            prop_assert!(places(&shares.pictures, 0).into_iter().flatten().eq(0..batch));
            let longest = shares.longest(&shares.pictures);
            prop_assert!(shares.pictures.iter().zip(seconds).all(|(share, each)| (share + 1) as f64 * each >= longest));
        }
    }
}
