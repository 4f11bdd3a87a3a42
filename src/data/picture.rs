//! Reads, fits and writes pictures.
//!
//! A file is decoded by its contents and not its extension: upright, in sRGB and over white.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Cursor, Seek};
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::error::ImageFormatHint;
use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{
    DynamicImage, EncodableLayout, GenericImageView, GrayImage, ImageBuffer, ImageDecoder,
    ImageError, ImageFormat, ImageReader, Luma, Pixel, PixelWithColorType, RgbImage,
};

use super::colour;
use super::footprint::{self, Header};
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

/// The picture's upright size. Only its header is read.
pub fn measure(path: &Path) -> Result<Size, Flaw> {
    header(path).map(|header| header.size)
}

pub fn header(path: &Path) -> Result<Header, Flaw> {
    let file_bytes = check_length(path)?;
    let file = || File::open(path).map(BufReader::new).map_err(unreadable);
    let (mut decoder, orientation, format) = open(file()?)?;
    let (width, height) = decoder.dimensions();
    let is_rotated = matches!(
        orientation,
        Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH
    );
    let size = if is_rotated { [width, height] } else { [height, width] };
    Ok(Header {
        size: size.map(|side| side as usize),
        file_bytes,
        colour: decoder.color_type(),
        is_rotated,
        has_profile: decoder.icc_profile().is_ok_and(|profile| profile.is_some()),
        scratch_bytes: footprint::scratch_bytes(format, &decoder, &mut file()?, file_bytes),
    })
}

pub fn read(path: &Path) -> Result<Vec<u8>, Flaw> {
    check_length(path).and_then(|_| fs::read(path).map_err(unreadable))
}

/// [`Header::decoding_bytes`] counts the copies that this makes.
pub fn decode(bytes: &[u8]) -> Result<Decoded, Flaw> {
    if is_truncated_jpeg(bytes) {
        return Err("is damaged: it ends before the picture does".into());
    }
    let (mut decoder, orientation, _) = open(Cursor::new(bytes))?;
    let profile = decoder.icc_profile().ok().flatten();
    let mut picture = DynamicImage::from_decoder(decoder).map_err(flaw)?;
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
    let stretch = f64::from(width) * size[0] as f64 / (f64::from(height) * size[1] as f64);
    if (stretch - 1.0).abs() > 0.02 {
        return Err(format!("is {width} × {height}, which is another shape"));
    }
    Ok(())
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

fn open<'a>(
    source: impl BufRead + Seek + 'a,
) -> Result<(impl ImageDecoder + 'a, Orientation, Option<ImageFormat>), Flaw> {
    let mut reader =
        ImageReader::new(source).with_guessed_format().map_err(|error| flaw(error.into()))?;
    reader.no_limits();
    let format = reader.format();
    let mut decoder = reader.into_decoder().map_err(flaw)?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!(
            "is {width} × {height}, and the limit is {} megapixels",
            MAX_PIXELS / 1_000_000
        ));
    }
    let orientation = decoder.orientation().map_err(flaw)?;
    Ok((decoder, orientation, format))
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

fn flaw(error: ImageError) -> Flaw {
    match error {
        ImageError::Unsupported(error) => match error.format_hint() {
            ImageFormatHint::Exact(format) if format.reading_enabled() => {
                format!("is not supported: {error}")
            }
            _ => "is not a JPEG, PNG, WebP, BMP or TIFF picture".into(),
        },
        error => format!("is damaged: {error}"),
    }
}

/// The JPEG decoder fills what is missing with grey, so the end marker is looked for here.
fn is_truncated_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(&[0xFF, 0xD8]) else { return false };
    // Segments before the first scan are stepped over, as a thumbnail has an end marker too.
    while let [0xFF, marker, high, low, ..] = *rest
        && ![0xDA, 0xFF].contains(&marker)
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == [0xFF, 0xD9])
}

pub fn jpeg(picture: &RgbImage) -> Vec<u8> {
    let mut bytes = Vec::new();
    let written = JpegEncoder::new_with_quality(&mut bytes, 90).encode_image(picture);
    written.map(|()| bytes).expect("a small picture fits a JPEG")
}

#[cfg(test)]
mod tests {
    use image::{Rgb, Rgba, RgbaImage};

    use super::*;

    fn encoded(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
        let mut bytes = Cursor::new(Vec::new());
        picture.into().write_to(&mut bytes, format).unwrap();
        bytes.into_inner()
    }

    /// Red on the left and blue on the right.
    fn halves() -> RgbImage {
        RgbImage::from_fn(64, 32, |x, _| if x < 32 { Rgb([255, 0, 0]) } else { Rgb([0, 0, 255]) })
    }

    #[test]
    fn every_format_decodes_and_none_does_when_cut_short() {
        for format in [
            ImageFormat::Jpeg,
            ImageFormat::Png,
            ImageFormat::WebP,
            ImageFormat::Bmp,
            ImageFormat::Tiff,
        ] {
            let bytes = encoded(halves(), format);
            let pixels = to_values(&fit(&decode(&bytes).unwrap().0, [16, 32], [16, 32], [0; 2]));
            assert!(
                pixels[0] > 0.9 && pixels[2] < -0.9 && pixels[pixels.len() - 1] > 0.9,
                "{format:?}"
            );
            assert!(decode(&bytes[..bytes.len() - 30]).is_err(), "{format:?}");
        }
    }

    #[test]
    fn a_photo_is_turned_as_its_exif_says() {
        let exif = b"\xFF\xE1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
        let plain = encoded(halves(), ImageFormat::Jpeg);
        let bytes = [&plain[..2], exif, &plain[2..]].concat();
        let upright = decode(&bytes).unwrap().0;
        assert!(upright.dimensions() == (32, 64) && upright.get_pixel(16, 5)[0] > 240);
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(measure(&path), Ok([64, 32]));
    }

    #[test]
    fn transparency_lies_over_white() {
        let bytes = encoded(
            RgbaImage::from_fn(2, 1, |x, _| Rgba([0, 0, 0, 255 * x as u8])),
            ImageFormat::Png,
        );
        let (colours, alpha) = decode(&bytes).unwrap();
        assert_eq!(
            (colours.into_raw(), alpha.unwrap().into_raw()),
            (vec![255, 255, 255, 0, 0, 0], vec![0, 255])
        );
    }

    /// Display P3's (234, 51, 35) is sRGB's pure red.
    #[test]
    fn a_colour_profile_is_applied() {
        let mut bytes = Vec::new();
        let mut encoder = image::codecs::png::PngEncoder::new(&mut bytes);
        image::ImageEncoder::set_icc_profile(
            &mut encoder,
            moxcms::ColorProfile::new_display_p3().encode().unwrap(),
        )
        .unwrap();
        RgbImage::from_pixel(2, 2, Rgb([234, 51, 35])).write_with_encoder(encoder).unwrap();
        let [red, green, blue] = decode(&bytes).unwrap().0[(0, 0)].0;
        assert!(red >= 254 && green <= 2 && blue <= 2, "{red} {green} {blue}");
    }

    #[test]
    fn fitting_keeps_the_middle_of_any_shape() {
        let striped =
            RgbImage::from_fn(90, 30, |x, _| Rgb([if (30..60).contains(&x) { 255 } else { 0 }; 3]));
        assert_eq!(to_values(&fit(&striped, [16, 48], [16, 16], [0, 16])), vec![1.0; 16 * 16 * 3]);
        assert_eq!(
            to_values(&fit(&RgbImage::new(5000, 1), [8, 40_000], [8, 16], [0, 19_992])),
            vec![-1.0; 8 * 16 * 3]
        );
    }
}
