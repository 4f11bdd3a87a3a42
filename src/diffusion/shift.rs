//! How far a flow's levels are moved towards pure noise (Esser et al., 2024).

/// The rule that gives a shift s, which takes a share of noise σ to s σ ÷ (1 + (s − 1) σ).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shift {
    Fixed(f32),
    /// ln s rises in a line from 0.5 at 256 patches to 1.15 at so many.
    BySize(usize),
    /// Black Forest Labs' fit, which shifts further when a sampler takes fewer steps.
    BySizeAndSteps,
}

impl Shift {
    /// The rule that most flows follow.
    pub const BY_SIZE: Self = Self::BySize(4096);

    /// Moves a `share` of noise, for a picture of so many `patches` that is drawn in `steps`.
    pub fn apply(self, share: f64, patches: usize, steps: usize) -> f64 {
        let shift = self.value(patches as f64, steps as f64);
        shift * share / (1.0 + (shift - 1.0) * share)
    }

    fn value(self, patches: f64, steps: f64) -> f64 {
        match self {
            Self::Fixed(shift) => shift.into(),
            Self::BySize(most) => (0.5 + 0.65 * (patches - 256.0) / (most as f64 - 256.0)).exp(),
            Self::BySizeAndSteps => {
                let at_200_steps = 0.000_169_27 * patches + 0.456_666_66;
                let at_10_steps = 8.738_095_24e-5 * patches + 1.898_333_33;
                let between = at_10_steps + (at_200_steps - at_10_steps) * (steps - 10.0) / 190.0;
                if patches > 4300.0 { at_200_steps.exp() } else { between.exp() }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_has_its_published_values() {
        for (shift, patches, steps, exponent) in [
            (Shift::BY_SIZE, 256.0, 4.0, 0.5),
            (Shift::BY_SIZE, 4096.0, 4.0, 1.15),
            (Shift::BySize(6400), 6400.0, 4.0, 1.15),
            (Shift::BySizeAndSteps, 4096.0, 4.0, 2.2912),
            (Shift::BySizeAndSteps, 5000.0, 4.0, 1.3030),
        ] {
            let ours = shift.value(patches, steps).ln();
            assert!((ours - exponent).abs() < 1e-4, "{shift:?}: {ours}");
        }
    }
}
