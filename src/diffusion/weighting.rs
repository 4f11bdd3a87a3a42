//! The weights that a flow's share of noise and a picture's mask give to the loss.

use std::f64::consts::PI;

use crate::config::{LossOptions, Weighting};

/// The mean of the bell before it is scaled.
const BELL_MEAN: f64 = 0.249_093_5;

/// Shares of noise and their weights. The lines between them were fitted to ai-toolkit's table of
/// 1,000 weights, from which they differ by 0.33% (root mean square) and at most by 1.9%.
const EMPIRICAL: [(f64, f64); 15] = [
    (0.0, 0.439),
    (0.02, 0.472),
    (0.055, 0.603),
    (0.09, 0.709),
    (0.13, 0.734),
    (0.23, 0.709),
    (0.33, 0.743),
    (0.45, 0.853),
    (0.6, 1.078),
    (0.78, 1.412),
    (0.86, 1.526),
    (0.92, 1.491),
    (0.96, 1.337),
    (0.985, 1.131),
    (1.0, 0.891),
];

pub fn of_share(weighting: Weighting, share: f64) -> f64 {
    match weighting {
        // Drawn freely, the share of noise may be far below the schedule's first level.
        Weighting::SigmaSqrt => share.max(1e-3).powi(-2),
        Weighting::Cosmap => 2.0 / (PI * (1.0 - 2.0 * share + 2.0 * share * share)),
        Weighting::Sigma => share,
        Weighting::Bell => bell(share),
        Weighting::HalfBell => bell(share.max(0.5)),
        Weighting::Empirical => {
            let end = EMPIRICAL.partition_point(|(at, _)| *at < share);
            let end = end.clamp(1, EMPIRICAL.len() - 1);
            let [(from, first), (to, last)] = [EMPIRICAL[end - 1], EMPIRICAL[end]];
            first + (last - first) * (share - from) / (to - from)
        }
    }
}

fn bell(share: f64) -> f64 {
    let height = |share: f64| (-2.0 * (share - 0.5).powi(2)).exp();
    (height(share) - height(1.0)) / BELL_MEAN
}

/// Each cell's weight. A mask that is black all over cannot be normalized, and stays so.
pub fn of_mask(options: &LossOptions, mask: &[f32]) -> Vec<f32> {
    let floor = options.mask_floor;
    let raised = mask.iter().map(|cell| floor + (1.0 - floor) * cell);
    let mean = (raised.clone().map(f64::from).sum::<f64>() / mask.len() as f64) as f32;
    let divisor = if options.normalize_masks && mean > 0.0 { mean } else { 1.0 };
    raised.map(|weight| weight / divisor).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected weights are ai-toolkit's, at places 900, 500 and 100 of its falling timesteps.
    #[test]
    fn ai_toolkits_weights_are_met() {
        for (weighting, expected, tolerance) in [
            (Weighting::Bell, [0.480_215, 1.579_605, 0.480_215], 1e-5),
            (Weighting::HalfBell, [1.579_605, 1.579_605, 0.480_215], 1e-5),
            (Weighting::Empirical, [0.716_217, 0.925_404, 1.506_8], 5e-3),
        ] {
            for (share, expected) in [0.1, 0.5, 0.9].into_iter().zip(expected) {
                let ours = of_share(weighting, share);
                assert!((ours / expected - 1.0).abs() < tolerance, "{weighting:?} {share}: {ours}");
            }
        }
    }

    #[test]
    fn a_mask_is_raised_to_its_floor_and_then_normalized() {
        let floor = LossOptions { mask_floor: 0.25, ..LossOptions::default() };
        assert_eq!(of_mask(&floor, &[0.0, 1.0]), [0.25, 1.0]);
        let both = LossOptions { normalize_masks: true, ..floor };
        assert_eq!(of_mask(&both, &[0.0, 1.0]), [0.4, 1.6]);
        assert_eq!(of_mask(&LossOptions { mask_floor: 0.0, ..both }, &[0.0; 2]), [0.0; 2]);
    }
}
