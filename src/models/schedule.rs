//! How much noise each timestep has (Ho et al., 2020).

/// The share of the signal's variance that is left at each timestep.
#[derive(Clone, Debug)]
pub struct Schedule(Vec<f64>);

impl Schedule {
    pub const STEPS: usize = 1000;

    /// The schedule in which √β rises evenly from `first` to `last`, both given as β.
    pub fn scaled_linear(first: f64, last: f64) -> Self {
        let beta = |t: usize| {
            (first.sqrt() + (last.sqrt() - first.sqrt()) * t as f64 / (Self::STEPS - 1) as f64)
                .powi(2)
        };
        let products = (0..Self::STEPS).scan(1.0, |left, t| {
            *left *= 1.0 - beta(t);
            Some(*left)
        });
        Self(products.collect())
    }

    /// The weights of the signal and of the noise in the noisy latents of timestep `t`.
    pub fn mix(&self, t: usize) -> (f32, f32) {
        let left = self.0[t.min(Self::STEPS - 1)];
        (left.sqrt() as f32, (1.0 - left).sqrt() as f32)
    }
}
