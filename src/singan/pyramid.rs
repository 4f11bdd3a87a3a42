//! The sizes of the scales, and pictures as SinGAN computes with them.

use image::imageops::{self, FilterType};
use image::{Rgb32FImage, RgbImage};
use rand::rngs::ChaCha8Rng;

use super::networks::MARGIN;
use crate::data::picture;
use crate::models::Size;
use crate::random;

/// The shorter side at the coarsest scale, and the most by which a scale is larger than the last.
const COARSEST: f64 = 25.0;
const GROWTH: f64 = 4.0 / 3.0;
/// The least side that leaves the critic more than one patch, and the most of any picture.
pub const MIN_SIDE: usize = 2 * MARGIN + 2;
pub const MAX_SIDE: usize = 4096;

/// The size of each scale, from the coarsest to `finest`.
pub fn sizes(finest: Size) -> Vec<Size> {
    let growth = (finest[0].min(finest[1]) as f64 / COARSEST).max(1.0);
    let steps = (growth.log(GROWTH) - 1e-9).ceil().max(0.0) as usize;
    let at = |scale: usize| {
        let factor = growth.powf((scale as f64 - steps as f64) / steps.max(1) as f64);
        finest.map(|side| (side as f64 * factor).round() as usize)
    };
    (0..=steps).map(at).collect()
}

/// The channels within a scale's networks. They double every four scales, up to 128.
pub fn width(scale: usize) -> usize {
    32 << (scale / 4).min(2)
}

/// `size`, shrunk if need be so that neither side is longer than `most`.
pub fn fitted(size: Size, most: usize) -> Size {
    let longer = size[0].max(size[1]);
    size.map(|side| ((side * longer.min(most) + longer / 2) / longer).max(1))
}

/// [H, W, 3], about in −1…1. A dry run's has no values.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub size: Size,
    pub values: Vec<f32>,
}

impl Picture {
    pub fn of(image: &RgbImage) -> Self {
        let size = [image.height(), image.width()].map(|side| side as usize);
        Self { size, values: picture::to_values(image) }
    }

    pub fn to_image(&self) -> RgbImage {
        picture::from_values(self.size, &self.values)
    }

    pub fn grey(size: Size) -> Self {
        Self { size, values: vec![0.0; 3 * size[0] * size[1]] }
    }

    /// A scale's noise. At the coarsest, a pixel's three colours have the same.
    pub fn noise(generator: &mut ChaCha8Rng, scale: usize, size: Size) -> Self {
        let repeats = if scale == 0 { 3 } else { 1 };
        let drawn = random::normal(generator, 3 * size[0] * size[1] / repeats);
        Self {
            size,
            values: drawn.into_iter().flat_map(|x| std::iter::repeat_n(x, repeats)).collect(),
        }
    }

    /// By bicubic filtering, and cut to −1…1.
    pub fn resized(&self, size: Size) -> Self {
        let unit = self.values.iter().map(|value| value.midpoint(1.0).clamp(0.0, 1.0)).collect();
        let image = Rgb32FImage::from_raw(self.size[1] as u32, self.size[0] as u32, unit);
        let image = image.expect("there are three values for each pixel");
        let resized =
            imageops::resize(&image, size[1] as u32, size[0] as u32, FilterType::CatmullRom);
        Self { size, values: resized.iter().map(|value| 2.0 * value - 1.0).collect() }
    }

    /// `a` times this picture plus `b` times `other`.
    pub fn mixed(&self, a: f32, other: &Self, b: f32) -> Self {
        let values = self.values.iter().zip(&other.values).map(|(x, y)| a * x + b * y).collect();
        Self { size: self.size, values }
    }

    /// With the zeros all round that a generator takes off again.
    pub fn padded(&self) -> Self {
        let size = self.size.map(|side| side + 2 * MARGIN);
        if self.values.is_empty() {
            return Self { size, values: Vec::new() };
        }
        let mut padded = Self::grey(size);
        let lines = padded.values.chunks_mut(3 * size[1]).skip(MARGIN);
        for (line, values) in lines.zip(self.values.chunks(3 * self.size[1])) {
            line[3 * MARGIN..][..values.len()].copy_from_slice(values);
        }
        padded
    }

    pub fn root_mean_square(&self) -> f32 {
        let squares: f64 = self.values.iter().map(|value| f64::from(*value).powi(2)).sum();
        (squares / self.values.len() as f64).sqrt() as f32
    }
}
