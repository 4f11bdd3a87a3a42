//! Resizes pictures as Pillow and torchvision do, for networks that were trained on their pixels.

pub use fast_image_resize::FilterType as Filter;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use crate::models::Size;

/// Those two scale the rows first, and round to eight bits before they scale the columns.
pub fn resample(picture: &RgbImage, [height, width]: Size, filter: Filter) -> RgbImage {
    let rows = convolve(picture, width as u32, picture.height(), filter);
    convolve(&rows, width as u32, height as u32, filter)
}

/// `picture`, shrunk if its longer side is above `side`.
pub fn at_most(picture: RgbImage, side: usize) -> RgbImage {
    let size = super::size(&picture);
    match size[0].max(size[1]) {
        longer if longer <= side => picture,
        longer => {
            resample(&picture, size.map(|own| (own * side).div_ceil(longer)), Filter::Lanczos3)
        }
    }
}

fn convolve(picture: &RgbImage, width: u32, height: u32, filter: Filter) -> RgbImage {
    const WHOLE: &str = "there are three bytes for each pixel";
    let mut resized = RgbImage::new(width, height);
    let source = TypedImageRef::<U8x3>::from_buffer(picture.width(), picture.height(), picture);
    let mut target = TypedImage::from_buffer(width, height, &mut resized).expect(WHOLE);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    Resizer::new()
        .resize_typed(&source.expect(WHOLE), &mut target, &options)
        .expect("nothing is cropped");
    resized
}
