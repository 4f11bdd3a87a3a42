//! Reads, fits and writes pictures.
//!
//! A file is decoded by its contents and not its extension: upright, in sRGB and over white.

mod common;
#[cfg(test)]
mod format_tests;
mod heif;
mod jxl;
mod resample;
#[cfg(test)]
mod tests;
mod tiff;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{
    ColorType, DynamicImage, EncodableLayout, GenericImageView, GrayImage, ImageBuffer,
    ImageFormat, Luma, Pixel, PixelWithColorType, RgbImage,
};

pub use self::resample::{Filter, at_most, resample};
use super::colour;
use super::footprint::Header;
use crate::error::{Error, Result};
use crate::files;
use crate::models::Size;

/// What pictures' names end in, in lower case. A file that ends otherwise is decoded all the same.
pub const EXTENSIONS: [&str; 15] = [
    "jpg", "jpeg", "jfif", "jpe", "png", "webp", "bmp", "tif", "tiff", "gif", "avif", "heic",
    "heif", "hif", "jxl",
];

/// Above the largest cameras, and low enough that a damaged header cannot exhaust memory.
const MAX_PIXELS: u64 = 250_000_000;
const MAX_BYTES: u64 = 2 << 30;

/// A picture's colours, and its opacity if it has any.
pub type Decoded = (RgbImage, Option<GrayImage>);

/// Why a file cannot be used, as the rest of a sentence about it.
pub type Flaw = String;

/// A picture as its decoder gives it.
struct Stored {
    picture: DynamicImage,
    orientation: Orientation,
    /// Its ICC profile, unless the decoder has applied that.
    profile: Option<Vec<u8>>,
}

enum Format {
    /// One that the `image` crate reads.
    Common(ImageFormat),
    Tiff,
    /// HEIC or AVIF.
    Heif,
    JpegXl,
}

impl Format {
    /// So much of a file tells its format.
    const BYTES: u64 = 64;

    fn of(bytes: &[u8]) -> Result<Self, Flaw> {
        let start = &bytes[..bytes.len().min(Self::BYTES as usize)];
        match image::guess_format(start) {
            _ if tiff::is_start(start) => Ok(Self::Tiff),
            _ if heif::is_start(start) => Ok(Self::Heif),
            _ if jxl::is_start(start) => Ok(Self::JpegXl),
            Ok(format) if format.reading_enabled() => Ok(Self::Common(format)),
            _ => {
                Err("is not a JPEG, PNG, WebP, HEIC, AVIF, JPEG XL, TIFF, GIF or BMP picture"
                    .into())
            }
        }
    }
}

/// The picture's upright size. Only its header is read.
pub fn measure(path: &Path) -> Result<Size, Flaw> {
    header(path).map(|header| header.size)
}

pub fn header(path: &Path) -> Result<Header, Flaw> {
    let file_bytes = check_length(path)?;
    header_from(File::open(path).map(BufReader::new).map_err(unreadable)?, file_bytes)
}

fn header_from(mut file: impl BufRead + Seek, file_bytes: u64) -> Result<Header, Flaw> {
    let mut start = Vec::new();
    file.by_ref().take(Format::BYTES).read_to_end(&mut start).map_err(unreadable)?;
    file.rewind().map_err(unreadable)?;
    let header = match Format::of(&start)? {
        Format::Common(format) => common::header(file, format, file_bytes),
        Format::Tiff => tiff::header(file),
        Format::Heif => heif::header(file, file_bytes),
        Format::JpegXl => jxl::header(file, file_bytes),
    };
    Ok(Header { file_bytes, ..header? })
}

pub fn read(path: &Path) -> Result<Vec<u8>, Flaw> {
    check_length(path).and_then(|_| fs::read(path).map_err(unreadable))
}

/// The colours of the picture in a file.
pub fn open(path: &Path) -> Result<RgbImage, Flaw> {
    Ok(decode(&read(path)?)?.0)
}

pub fn size(picture: &RgbImage) -> Size {
    [picture.height(), picture.width()].map(|side| side as usize)
}

/// [`Header::decoding_bytes`] counts the copies that this makes.
pub fn decode(bytes: &[u8]) -> Result<Decoded, Flaw> {
    let Stored { mut picture, orientation, profile } = match Format::of(bytes)? {
        Format::Common(format) => common::decode(bytes, format),
        Format::Tiff => tiff::decode(bytes),
        Format::Heif => heif::decode(bytes),
        Format::JpegXl => jxl::decode(bytes),
    }?;
    picture.apply_orientation(orientation);

    let opacity = |x, y| Luma([picture.get_pixel(x, y)[3]]);
    let alpha = picture
        .color()
        .has_alpha()
        .then(|| GrayImage::from_fn(picture.width(), picture.height(), opacity));
    let mut colours = colour::in_srgb(picture, profile.as_deref());
    for (pixel, alpha) in colours.pixels_mut().zip(alpha.iter().flat_map(|alpha| alpha.iter())) {
        let alpha = u32::from(*alpha);
        pixel.apply(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    Ok((colours, alpha))
}

/// The `bucket` that lies at `crop` in the picture, once that is `scaled`.
pub fn fit<P: Pixel<Subpixel = u8> + 'static>(
    picture: &ImageBuffer<P, Vec<u8>>,
    scaled: Size,
    bucket: Size,
    crop: Size,
) -> ImageBuffer<P, Vec<u8>> {
    // Cropping comes first, so that a sliver of a picture is not enlarged along its whole length.
    let span = |axis: usize, side: u32| {
        let unscaled =
            |length: usize| (length as f64 * f64::from(side) / scaled[axis] as f64).round() as u32;
        let length = unscaled(bucket[axis]).clamp(1, side);
        let start = unscaled(crop[axis]).min(side - length);
        (start, length)
    };
    let (top, height) = span(0, picture.height());
    let (left, width) = span(1, picture.width());
    let part = imageops::crop_imm(picture, left, top, width, height);
    imageops::resize(&*part, bucket[1] as u32, bucket[0] as u32, FilterType::Lanczos3)
}

/// Checks that a file of this width and height has the aspect ratio of a picture of `size`.
pub fn check_shape((width, height): (u32, u32), size: Size) -> Result<(), Flaw> {
    if !has_shape([height, width].map(|side| side as usize), size) {
        return Err(format!("is {width} × {height}, which is another shape"));
    }
    Ok(())
}

/// Whether two sizes have the same aspect ratio, but for rounding.
pub fn has_shape([height, width]: Size, other: Size) -> bool {
    let stretch = (width * other[0]) as f64 / (height * other[1]) as f64;
    (stretch - 1.0).abs() <= 0.02
}

/// [H, W, 3] in −1…1.
pub fn to_values(picture: &RgbImage) -> Vec<f32> {
    picture.iter().map(|value| f32::from(*value) / 127.5 - 1.0).collect()
}

/// The mean of each square of `side` pixels, from 0 to 1.
pub fn cell_means(mask: &GrayImage, side: usize) -> Vec<f32> {
    let across = mask.width() as usize / side;
    let mut sums = vec![0u32; across * mask.height() as usize / side];
    for (x, y, pixel) in mask.enumerate_pixels() {
        sums[y as usize / side * across + x as usize / side] += u32::from(pixel[0]);
    }
    sums.into_iter().map(|sum| sum as f32 / (255 * side * side) as f32).collect()
}

/// The picture of [H, W, 3] values in −1…1.
pub fn from_values([height, width]: Size, values: &[f32]) -> RgbImage {
    let bytes = values.iter().map(|value| ((value + 1.0) * 127.5).round() as u8).collect();
    RgbImage::from_raw(width as u32, height as u32, bytes)
        .expect("there are three values for each pixel")
}

pub fn write_png<P>(path: &Path, picture: &ImageBuffer<P, Vec<P::Subpixel>>) -> Result
where
    P: PixelWithColorType,
    [P::Subpixel]: EncodableLayout,
{
    let mut bytes = Cursor::new(Vec::new());
    picture.write_to(&mut bytes, ImageFormat::Png).map_err(|error| Error::writing(path, error))?;
    files::write(path, bytes.get_ref())
}

fn check_size(width: u32, height: u32) -> Result<(), Flaw> {
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!(
            "is {width} × {height}, and the limit is {} megapixels",
            MAX_PIXELS / 1_000_000
        ));
    }
    Ok(())
}

/// The colour type of so many channels of eight bits, alpha included.
fn colour_type(channels: usize) -> ColorType {
    [ColorType::L8, ColorType::La8, ColorType::Rgb8, ColorType::Rgba8][channels - 1]
}

/// A picture of as many channels as `samples` has for each pixel.
fn from_samples(width: u32, height: u32, samples: Vec<u8>) -> DynamicImage {
    let picture = match samples.len() / (width as usize * height as usize) {
        1 => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageLuma8),
        2 => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageLumaA8),
        3 => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageRgb8),
        _ => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageRgba8),
    };
    picture.expect("every pixel has its samples")
}

fn check_length(path: &Path) -> Result<u64, Flaw> {
    match fs::metadata(path).map_err(unreadable)? {
        file if !file.is_file() => Err("is not a plain file".into()),
        file if file.len() == 0 => Err("is empty".into()),
        file if file.len() > MAX_BYTES => {
            Err(format!("is larger than the limit, {} GiB", MAX_BYTES >> 30))
        }
        file => Ok(file.len()),
    }
}

fn unreadable(error: std::io::Error) -> Flaw {
    format!("cannot be read: {error}")
}

fn damaged(cause: impl Display) -> Flaw {
    format!("is damaged: {cause}")
}

fn cut_short() -> Flaw {
    damaged("it ends before the picture does")
}

pub fn jpeg(picture: &RgbImage) -> Vec<u8> {
    let mut bytes = Vec::new();
    let written = JpegEncoder::new_with_quality(&mut bytes, 90).encode_image(picture);
    written.map(|()| bytes).expect("a small picture fits a JPEG")
}
