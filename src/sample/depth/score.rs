//! How near a prediction is to the truth, once its scale and shift are fitted.

use serde::Serialize;

use crate::data::DepthMap;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Score {
    /// The mean of |predicted − true| ÷ true.
    pub abs_rel: f64,
    /// The share of pixels that are within a factor of 1.25.
    pub delta1: f64,
}

impl Score {
    /// Over the valid pixels of `truth`, whose valid `range` the prediction is clipped to.
    pub fn of(prediction: &[f32], truth: &DepthMap, [min, max]: [f32; 2]) -> Self {
        let pairs = prediction
            .iter()
            .copied()
            .zip(truth.metres.iter().copied())
            .filter(|(_, depth)| truth.is_valid(*depth));
        let (scale, shift) = fit(pairs.clone());
        let count = pairs.clone().count() as f64;
        let mut score = Self::default();
        for (predicted, truth) in pairs {
            let predicted = (scale * predicted + shift).clamp(min, max).max(1e-6);
            score.abs_rel += f64::from((predicted - truth).abs() / truth) / count;
            score.delta1 += f64::from((predicted / truth).max(truth / predicted) < 1.25) / count;
        }
        score
    }

    pub fn mean(all: &[Self]) -> Self {
        let mean = |part: fn(&Self) -> f64| all.iter().map(part).sum::<f64>() / all.len() as f64;
        Self { abs_rel: mean(|score| score.abs_rel), delta1: mean(|score| score.delta1) }
    }
}

/// The scale and the shift that take each first number nearest to its second, by least squares.
pub fn fit(pairs: impl Iterator<Item = (f32, f32)>) -> (f32, f32) {
    let [count, x, y, xx, xy] = pairs.fold([0.0; 5], |sums, (x, y)| {
        let x = f64::from(x);
        let y = f64::from(y);
        let terms = [1.0, x, y, x * x, x * y];
        std::array::from_fn(|place| sums[place] + terms[place])
    });
    let spread = xx - x * x / count;
    let scale = if spread > 1e-12 * count { (xy - x * y / count) / spread } else { 0.0 };
    (scale as f32, ((y - scale * x) / count) as f32)
}
