//! How blurred a picture is, by how little a second blur flattens its steepest edges (Zhuo and Sim, 2011).
//!
//! Only the steepest count, so a sharp subject before a blurred background is sharp.

use image::{GrayImage, ImageBuffer, Luma, imageops};

/// The deviation of the second blur, in pixels.
const SECOND_BLUR: f32 = 2.0;
/// One pixel in so many is taken for an edge.
const EDGE_SHARE: usize = 500;
/// Rounding to eight bits makes steps of one level in the smoothest slope.
const LEVEL: f32 = 1.0 / 255.0;
/// A wider blur cannot be told from this.
const WIDEST: f32 = 20.0;

type Shades = ImageBuffer<Luma<f32>, Vec<f32>>;

/// The deviation in pixels of the Gaussian blur that the picture seems to have, along the axis where
/// that is greater, as it is for a camera that moved. An axis with no edges has none. Past 2 px the
/// figure is too high, as [`LEVEL`] is then a large share of each slope.
pub fn width(grey: &GrayImage) -> f32 {
    let shade = |x, y| Luma([f32::from(grey[(x, y)][0]) * LEVEL]);
    let sharp = Shades::from_fn(grey.width(), grey.height(), shade);
    let soft = imageops::blur(&sharp, SECOND_BLUR);
    let along = |step: (u32, u32)| {
        let [before, after] = [&sharp, &soft].map(|shades| steepest(shades, step));
        if after < LEVEL / 4.0 {
            return 0.0;
        }
        // An edge of deviation σ has the slope 1 ÷ σ, and then 1 ÷ √(σ² + SECOND_BLUR²).
        let ratio = (before - LEVEL).max(0.0) / after;
        (SECOND_BLUR / (ratio.powi(2) - 1.0).max(0.0).sqrt()).min(WIDEST)
    };
    along((1, 0)).max(along((0, 1)))
}

fn steepest(shades: &Shades, (right, down): (u32, u32)) -> f32 {
    let slope = |(x, y, own): (u32, u32, &Luma<f32>)| {
        Some((shades.get_pixel_checked(x + right, y + down)?[0] - own[0]).abs())
    };
    let mut slopes = Vec::from_iter(shades.enumerate_pixels().filter_map(slope));
    let count = slopes.len().div_ceil(EDGE_SHARE);
    if count < slopes.len() {
        slopes.select_nth_unstable_by(count, |a, b| b.total_cmp(a));
    }
    slopes[..count].iter().sum::<f32>() / count.max(1) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_blur_is_found_at_any_contrast_and_a_plain_picture_has_none() {
        for light in [255, 120] {
            let squares =
                GrayImage::from_fn(128, 128, |x, y| Luma([light * ((x / 32 + y / 32) % 2) as u8]));
            assert!(width(&squares) < 0.5);
            for deviation in [1.0, 1.4, 2.0] {
                let found = width(&imageops::blur(&squares, deviation));
                assert!((found / deviation - 1.0).abs() < 0.2, "{found} for {deviation}");
            }
            for deviation in [3.0, 6.0] {
                assert!(width(&imageops::blur(&squares, deviation)) >= deviation);
            }
        }
        assert_eq!([1, 64].map(|side| width(&GrayImage::new(side, side))), [0.0; 2]);
    }
}
