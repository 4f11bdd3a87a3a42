//! Depth in colours, from red for near to blue for far.

use image::{Rgb, RgbImage};

use super::DepthImage;

/// Cynthia Brewer's Spectral scheme.
const SPECTRAL: [u32; 11] = [
    0x9E0142, 0xD53E4F, 0xF46D43, 0xFDAE61, 0xFEE08B, 0xFFFFBF, 0xE6F598, 0xABDDA4, 0x66C2A5,
    0x3288BD, 0x5E4FA2,
];

pub fn coloured(depth: &DepthImage) -> RgbImage {
    RgbImage::from_fn(depth.width(), depth.height(), |x, y| {
        let at = 10.0 * depth[(x, y)][0].clamp(0.0, 1.0);
        let [below, above] =
            [at.floor(), at.ceil()].map(|at| SPECTRAL[at as usize].to_be_bytes().map(f32::from));
        Rgb([1, 2, 3].map(|channel| {
            (below[channel] + at.fract() * (above[channel] - below[channel])).round() as u8
        }))
    })
}
