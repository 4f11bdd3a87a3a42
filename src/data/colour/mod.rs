//! Turns a picture's colours into sRGB, which the models were trained on.

pub mod cicp;
pub mod cmyk;

use std::borrow::Cow;

use image::{DynamicImage, RgbImage};
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};

/// As viewers do, it takes a picture as sRGB already if its profile is damaged.
pub fn in_srgb(picture: DynamicImage, profile: Option<&[u8]>) -> RgbImage {
    let converted = profile.and_then(|bytes| {
        let profile = ColorProfile::new_from_slice(bytes).ok()?;
        let (layout, values) = match profile.color_space {
            DataColorSpace::Rgb => match picture.as_rgb8() {
                Some(colours) => (Layout::Rgb, Cow::Borrowed(&**colours)),
                None => (Layout::Rgb, picture.to_rgb8().into_raw().into()),
            },
            DataColorSpace::Gray if !picture.color().has_color() => {
                (Layout::Gray, picture.to_luma8().into_raw().into())
            }
            _ => return None,
        };
        let to_srgb = profile.create_transform_8bit(
            layout,
            &ColorProfile::new_srgb(),
            Layout::Rgb,
            TransformOptions::default(),
        );
        let mut out = RgbImage::new(picture.width(), picture.height());
        to_srgb.ok()?.transform(&values, &mut out).ok().map(|()| out)
    });
    converted.unwrap_or_else(|| picture.into_rgb8())
}

/// Undoes the multiplication of each pixel's colours by its alpha, which is its last channel.
pub fn divide_by_alpha(samples: &mut [u8], channels: usize) {
    for pixel in samples.chunks_exact_mut(channels) {
        let alpha = u32::from(pixel[channels - 1]).max(1);
        for value in &mut pixel[..channels - 1] {
            *value = ((u32::from(*value) * 255 + alpha / 2) / alpha).min(255) as u8;
        }
    }
}

/// The sRGB of CIE's L*, a* and b* under D50, stored from 0 to 255 with no a* or b* at 128.
pub fn from_lab([lightness, a, b]: [u8; 3]) -> [u8; 3] {
    const WHITE: [f32; 3] = [0.9642, 1.0, 0.8249];
    const FROM_XYZ: [[f32; 3]; 3] =
        [[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.2290, 1.4052]];
    let y = (f32::from(lightness) / 2.55 + 16.0) / 116.0;
    let roots = [y + (f32::from(a) - 128.0) / 500.0, y, y - (f32::from(b) - 128.0) / 200.0];
    let cube = |root: f32| match root > 6.0 / 29.0 {
        true => root.powi(3),
        false => 108.0 / 841.0 * (root - 4.0 / 29.0),
    };
    let xyz = [0, 1, 2].map(|axis| WHITE[axis] * cube(roots[axis]));
    FROM_XYZ.map(|row| level(srgb_signal(dot(row, xyz))))
}

/// The nearest of 256 levels to a value from 0 to 1.
pub fn level(value: f32) -> u8 {
    (value * 255.0 + 0.5) as u8
}

fn dot(a: [f32; 3], b: [f32; 3]) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn srgb_light(signal: f32) -> f32 {
    if signal <= 0.04045 { signal / 12.92 } else { ((signal + 0.055) / 1.055).powf(2.4) }
}

fn srgb_signal(light: f32) -> f32 {
    if light <= 0.003_130_8 { light * 12.92 } else { 1.055 * light.powf(1.0 / 2.4) - 0.055 }
}
