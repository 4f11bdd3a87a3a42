//! Pictures with references.

mod pairs;

use std::fs;

use image::{Rgb, RgbImage};

use crate::support::*;

/// A picture that no crop or flip leaves as it was.
fn put(place: &Place, name: &str, [width, height]: [u32; 2], shade: u8) {
    fs::create_dir_all(place.at(name).parent().unwrap()).unwrap();
    let colour = |x, y| Rgb([shade, (255 * x / width) as u8, (255 * y / height) as u8]);
    RgbImage::from_fn(width, height, colour).save(place.at(name)).unwrap();
}
