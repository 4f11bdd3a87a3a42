//! Turns a picture's colours into sRGB, which the models were trained on.

use std::borrow::Cow;

use image::{DynamicImage, RgbImage};
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};

/// As viewers do, it takes a picture as sRGB already if its profile is damaged. CMYK has been made
/// RGB by its decoder, without its profile.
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
