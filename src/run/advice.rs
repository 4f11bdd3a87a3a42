//! Recommends one of a run's saves: the likest before copying sets in or the held-out loss turns.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::journal::{History, Scored};
use super::saves::SaveInfo;
use crate::event::Event;
use crate::files::run::JOURNAL;
use crate::job::Job;

/// The held-out loss has turned once it stays this many times above its least. It is measured with
/// the same noise each time, so less than this is the run's own wandering.
const TURNED_ABOVE: f32 = 1.02;

/// What was measured of a run, by step.
#[derive(Default)]
pub struct Measurements {
    scores: BTreeMap<usize, Scored>,
    held_out: BTreeMap<usize, f32>,
}

impl Measurements {
    /// For a run that has taken so many steps. Its worker scores those again, but only the journal
    /// has their held-out losses.
    pub fn after(job: &Job, step: usize) -> Self {
        let mut history = History::new(job.files.with(JOURNAL));
        if step > 0 && job.scorer.is_some() {
            history.catch_up();
        }
        let held_out = history.held_out.range(..=step).map(|(step, (loss, _))| (*step, *loss));
        Self { scores: BTreeMap::new(), held_out: held_out.collect() }
    }

    pub fn add(&mut self, event: &Event) {
        match *event {
            Event::Score { step, likeness, copying, copying_limit } => {
                self.scores.insert(step, Scored { likeness, copying, copying_limit });
            }
            Event::HeldOut { step, loss } => _ = self.held_out.insert(step, loss),
            _ => {}
        }
    }

    /// The advice for the finished run that `started` then, if any of its steps was scored.
    pub fn advice(&self, job: &Job, started: u64) -> Option<Event> {
        if *self.scores.last_key_value()?.0 < job.steps() {
            return Some(Event::notice(
                "no save is recommended, as the last steps are not scored; the same command again scores them",
            ));
        }
        let numbered = job.files.saves().into_iter().map(|(_, path)| path);
        let step_of = |path: PathBuf| {
            let save = SaveInfo::of(&path).filter(|save| save.started == started)?;
            Some((save.step?, path))
        };
        let saves =
            BTreeMap::from_iter(numbered.chain([job.files.out.clone()]).filter_map(step_of));
        Some(match self.choose(&Vec::from_iter(saves.keys().copied())) {
            Some((step, reason)) => Event::Recommended { step, path: saves[&step].clone(), reason },
            None => Event::notice("no save can be recommended, as none has scored pictures"),
        })
    }

    /// One of the `saved` steps, which are in order, and why.
    fn choose(&self, saved: &[usize]) -> Option<(usize, String)> {
        let scored = saved.iter().filter_map(|step| Some((*step, self.scores.get(step)?.likeness)));
        let scored = Vec::from_iter(scored);
        let &(first, _) = scored.first()?;
        let sign = self.copying().into_iter().chain(self.turn()).min_by_key(|(last, _)| *last);
        let sound =
            scored.iter().filter(|(step, _)| sign.as_ref().is_none_or(|(last, _)| step <= last));
        let likest = sound.copied().min_by(|(_, a), (_, b)| b.total_cmp(a));
        Some(match (likest, sign) {
            (Some((step, likeness)), Some((_, sign))) => {
                (step, format!("its likeness of {likeness:.3} is the highest before {sign}"))
            }
            (_, Some((_, sign))) => (
                first,
                format!(
                    "it is the earliest scored save, and even before it {sign}; save and sample more often, or lower --lr"
                ),
            ),
            (likest, None) => {
                let (step, likeness) = likest?;
                let held_out = if self.held_out.is_empty() {
                    ""
                } else {
                    " and the held-out loss has not turned"
                };
                let compared = if scored.len() == 1 {
                    "it is the only scored save"
                } else {
                    "it is the likest save"
                };
                (
                    step,
                    format!(
                        "{compared}, at {likeness:.3}; no sample copies a training picture{held_out}"
                    ),
                )
            }
        })
    }

    /// The last step before a sample first copies, and that in words. The model that the run began
    /// with may itself draw something as near, which is then no sign of overfitting.
    fn copying(&self) -> Option<(usize, String)> {
        let at_start = self.scores.get(&0).map_or(f32::MIN, |score| score.copying);
        let copies = |score: &Scored| score.copying > score.copying_limit.max(at_start);
        let (step, score) = self.scores.iter().find(|(_, score)| copies(score))?;
        let Scored { copying, copying_limit: limit, .. } = score;
        Some((
            step - 1,
            format!("copying sets in at step {step} ({copying:.3}, where the limit is {limit:.3})"),
        ))
    }

    /// The last step before the held-out loss rises for good, and that in words.
    fn turn(&self) -> Option<(usize, String)> {
        let least = self.held_out.values().min_by(|a, b| a.total_cmp(b))?;
        let is_low = |(_, loss): &(&usize, &f32)| **loss <= TURNED_ABOVE * least;
        let (last_low, _) = self.held_out.iter().rfind(is_low)?;
        let (step, _) = self.held_out.range(last_low + 1..).next()?;
        Some((step - 1, format!("the held-out loss turns at step {step}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The step that is chosen among saves at 10, 20, 30 and 40, and why. Each list starts at step 0.
    fn choice(likeness: [f32; 5], copying: [f32; 5], held_out: &[f32]) -> (usize, String) {
        let mut measured = Measurements::default();
        for (step, (likeness, copying)) in (0..).step_by(10).zip(likeness.into_iter().zip(copying))
        {
            measured.add(&Event::Score { step, likeness, copying, copying_limit: 0.9 });
        }
        for (step, &loss) in (0..).step_by(10).zip(held_out) {
            measured.add(&Event::HeldOut { step, loss });
        }
        measured.choose(&[10, 20, 30, 35, 40]).unwrap()
    }

    #[test]
    fn the_likest_save_before_the_first_sign_of_overfitting_is_chosen() {
        const RISING: [f32; 5] = [0.1, 0.5, 0.6, 0.7, 0.8];
        let cases: [(_, _, &[f32], _, _); 8] = [
            (RISING, RISING, &[], 40, "it is the likest save, at 0.800; no sample copies"),
            ([0.9, 0.5, 0.7, 0.7, 0.6], RISING, &[], 20, "the likest save, at 0.700"),
            (RISING, [0.1, 0.5, 0.8, 0.95, 0.8], &[], 20, "copying sets in at step 30 (0.950"),
            (RISING, [0.1, 0.95, 0.96, 0.97, 0.98], &[], 10, "the earliest scored save"),
            (RISING, [0.93, 0.92, 0.93, 0.92, 0.96], &[], 30, "copying sets in at step 40"),
            (RISING, RISING, &[1.0, 0.5, 0.505, 0.6, 0.7], 20, "loss turns at step 30"),
            (RISING, RISING, &[1.0, 0.5, 0.6, 0.4, 0.401], 40, "loss has not turned"),
            (
                RISING,
                [0.1, 0.5, 0.95, 0.95, 0.95],
                &[1.0, 0.5, 0.4, 0.3, 0.7],
                10,
                "copying sets in",
            ),
        ];
        for (likeness, copying, held_out, expected, words) in cases {
            let (step, reason) = choice(likeness, copying, held_out);
            assert!(step == expected && reason.contains(words), "{step}: {reason}");
        }
        assert!(Measurements::default().choose(&[10]).is_none());
    }
}
