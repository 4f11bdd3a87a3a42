//! How each family turns its text encoders' states into what its denoiser is given.

use super::stage::{Model, Role, Value};
use super::{ClipConfig, Family, T5Config};
use crate::layers::{Part, Pass, Var, Weight};

#[derive(Clone, Debug)]
pub struct TextConfig {
    pub clips: Vec<ClipConfig>,
    pub t5: Option<T5Config>,
    /// How many runs of 75 tokens CLIP reads.
    pub runs: usize,
    /// SD1 and SD2 take the states of this layer, counted from the end.
    pub skip: usize,
    /// Whether every text is only a start and an end token, as for a depth model.
    pub is_bare: bool,
}

/// One text, padded for each encoder.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tokens {
    /// Each run has its own start and end.
    pub clips: Vec<Vec<usize>>,
    /// The place of the first end token.
    pub end: usize,
    pub t5: Vec<usize>,
    /// How many of those come before the padding.
    pub t5_len: usize,
}

impl TextConfig {
    pub fn new(clips: impl Into<Vec<ClipConfig>>, t5: Option<T5Config>) -> Self {
        Self { clips: clips.into(), t5, runs: 1, skip: 1, is_bare: false }
    }

    /// The tokens in one of CLIP's runs.
    pub fn places(&self) -> usize {
        if self.is_bare { 2 } else { self.clips[0].positions }
    }

    /// The most tokens of a text that count.
    pub fn capacity(&self) -> usize {
        self.t5.as_ref().map_or(self.runs * (self.places() - 2), |t5| t5.tokens - 1)
    }

    /// The tokens and the channels of the states that the denoiser attends to.
    pub fn context(&self) -> [usize; 2] {
        match &self.t5 {
            Some(t5) => [t5.tokens, t5.width],
            None => [self.capacity() + 2, self.clips.iter().map(|clip| clip.width).sum()],
        }
    }

    /// The channels of the pooled text, or 0 if the family has none.
    pub fn pooled(&self) -> usize {
        match &self.clips[..] {
            [clip] if self.t5.is_some() => clip.width,
            [_, second] => second.projection,
            _ => 0,
        }
    }

    /// Pads CLIP's `words`, between `start` and `end`, as kohya's trainer does, and T5's `pieces`.
    pub fn pad(&self, [start, end]: [usize; 2], words: &[usize], pieces: &[usize]) -> Tokens {
        let each = self.places() - 2;
        let words = &words[..words.len().min(self.runs * each)];
        let runs = |clip: &ClipConfig| {
            let (pad, mut all) = (if clip.pads_with_zero { 0 } else { end }, Vec::new());
            for run in 0..self.runs {
                all.push(start);
                all.extend(words.iter().skip(run * each).take(each));
                all.push(end);
                all.resize((run + 1) * self.places(), pad);
            }
            all
        };
        let (mut t5, mut t5_len) = (Vec::new(), 0);
        if let Some(T5Config { tokens, .. }) = self.t5 {
            t5.extend(pieces.iter().take(tokens - 1).chain([&T5Config::END]));
            t5_len = t5.len();
            t5.resize(tokens, 0);
        }
        Tokens {
            clips: self.clips.iter().map(runs).collect(),
            end: 1 + words.len().min(each),
            t5,
            t5_len,
        }
    }

    /// The tables in which the host looks rows up. No stage holds them.
    pub fn tables(&self) -> Vec<Weight> {
        let clips = self.clips.iter().enumerate().flat_map(|(index, clip)| clip.tables(index));
        clips.chain(self.t5.iter().flat_map(T5Config::tables)).collect()
    }

    /// From embeddings to the context, and any pooled text. It has every layer, also those that
    /// lead to neither.
    pub(super) fn model(&self, family: Family) -> Model {
        let [first, second, t5] = [Part::Clip(0), Part::Clip(1), Part::T5].map(Role::Words);
        let (mut model, [first, second, ends, pieces, distances]) =
            Model::new(Part::Clip(0), [first, second, Role::Ends, t5, Role::Distances]);
        let (clip, runs) = (&self.clips[0], self.runs);
        let states = clip.layers(&mut model, first);
        let from_end = |states: &[Value], place: usize| states[states.len() - place];
        model.outputs = match (family, &self.t5) {
            (Family::Sdxl, _) => {
                model.part = Part::Clip(1);
                let others = self.clips[1].layers(&mut model, second);
                let inputs = [from_end(&states, 2), from_end(&others, 2)];
                let context = model.stage(
                    "",
                    inputs,
                    |_| (),
                    move |(), pass, [a, b]| join_runs(pass, pass.join(a, b), runs),
                );
                let pooled = self.clips[1].pool(&mut model, from_end(&others, 1), ends);
                vec![(Role::Context, context), (Role::Pooled, pooled)]
            }
            (_, Some(t5)) => {
                let pooled = clip.pool(&mut model, from_end(&states, 1), ends);
                model.part = Part::T5;
                vec![
                    (Role::Context, t5.layers(&mut model, pieces, distances)),
                    (Role::Pooled, pooled),
                ]
            }
            (_, None) => {
                let context = model.stage(
                    "",
                    [from_end(&states, self.skip)],
                    |w| clip.final_norm(w),
                    move |norm, pass, [x]| join_runs(pass, norm.forward(pass, x), runs),
                );
                vec![(Role::Context, context)]
            }
        };
        model
    }
}

/// From [B × R, 77, C] to [B, 75 R + 2, C]: the first start, each run's middle, and the last end.
fn join_runs(pass: &Pass, x: Var, runs: usize) -> Var {
    let (all, each, width) = (x.shape()[0], x.shape()[1], x.shape()[2]);
    if runs == 1 {
        return x;
    }
    let x = pass.reshape(x, &[all / runs, runs * each, width]);
    let kept = |run: usize| {
        run * each + usize::from(run > 0)..(run + 1) * each - usize::from(run + 1 < runs)
    };
    pass.chain((0..runs).map(|run| pass.narrow(x.clone(), 1, kept(run))), 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_run_has_a_start_and_an_end_and_then_its_encoders_padding() {
        let clips = [ClipConfig::large(), ClipConfig::big_g()]
            .map(|clip| ClipConfig { positions: 4, ..clip });
        let tokens =
            TextConfig { runs: 3, ..TextConfig::new(clips, None) }.pad([8, 9], &[1, 2, 3], &[]);
        assert_eq!(
            tokens.clips,
            [[8, 1, 2, 9, 8, 3, 9, 9, 8, 9, 9, 9], [8, 1, 2, 9, 8, 3, 9, 0, 8, 9, 0, 0]]
        );
        assert_eq!(tokens.end, 3);
    }
}
