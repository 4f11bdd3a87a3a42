//! Picture files, upright and over white, whatever their extension claims.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Seek};
use std::path::Path;

use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgb, RgbImage};

use super::{Size, buckets};
use crate::error::{Error, Result};
use crate::files;

/// Above the largest cameras, and low enough that a damaged header cannot exhaust memory.
const MOST_PIXELS: u64 = 250_000_000;

/// Why a file cannot be used, as the rest of a sentence about it.
pub type Flaw = String;

/// The picture's upright size. Only its header is read.
pub fn measure(path: &Path) -> Result<Size, Flaw> {
    let file = File::open(path).map_err(|error| format!("cannot be read: {error}"))?;
    let (decoder, orientation) = open(BufReader::new(file))?;
    let (width, height) = decoder.dimensions();
    let turned = matches!(
        orientation,
        Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH
    );
    Ok(if turned { [width, height] } else { [height, width] }.map(|side| side as usize))
}

pub fn decode(bytes: &[u8]) -> Result<RgbImage, Flaw> {
    if is_cut_jpeg(bytes) {
        return Err("is damaged: it ends before the picture does".into());
    }
    let (decoder, orientation) = open(Cursor::new(bytes))?;
    let mut picture = DynamicImage::from_decoder(decoder).map_err(flaw)?;
    picture.apply_orientation(orientation);
    if !picture.color().has_alpha() {
        return Ok(picture.into_rgb8());
    }
    let picture = picture.into_rgba8();
    Ok(RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [red, green, blue, alpha] = picture.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue]
            .map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    }))
}

/// The middle of the picture, scaled to fill its bucket: [H, W, 3] in −1…1.
pub fn fit(picture: &RgbImage, bucket: Size) -> Vec<f32> {
    let size = [picture.height(), picture.width()].map(|side| side as usize);
    // Cropping comes first, so that a sliver of a picture is not enlarged along its whole length.
    let scaled = buckets::covering(size, bucket);
    let [height, width] = [0, 1].map(|axis| {
        ((bucket[axis] * size[axis]) as f64 / scaled[axis] as f64).round().max(1.0) as u32
    });
    let middle = imageops::crop_imm(
        picture,
        (picture.width() - width) / 2,
        (picture.height() - height) / 2,
        width,
        height,
    );
    let fitted =
        imageops::resize(&*middle, bucket[1] as u32, bucket[0] as u32, FilterType::Lanczos3);
    fitted.iter().map(|value| f32::from(*value) / 127.5 - 1.0).collect()
}

/// The picture of [H, W, 3] values in −1…1.
pub fn from_values([height, width]: Size, values: &[f32]) -> RgbImage {
    let bytes = values.iter().map(|value| ((value + 1.0) * 127.5).round() as u8).collect();
    RgbImage::from_raw(width as u32, height as u32, bytes)
        .expect("there are three values for each pixel")
}

pub fn write_png(path: &Path, picture: &RgbImage) -> Result {
    let mut bytes = Cursor::new(Vec::new());
    picture.write_to(&mut bytes, ImageFormat::Png).map_err(|error| Error::writing(path, error))?;
    files::write(path, bytes.get_ref())
}

fn open<'a>(
    source: impl BufRead + Seek + 'a,
) -> Result<(impl ImageDecoder + 'a, Orientation), Flaw> {
    let mut reader =
        ImageReader::new(source).with_guessed_format().map_err(|error| flaw(error.into()))?;
    reader.no_limits();
    let mut decoder = reader.into_decoder().map_err(flaw)?;
    let (width, height) = decoder.dimensions();
    if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!(
            "is {width} × {height}, and the limit is {} megapixels",
            MOST_PIXELS / 1_000_000
        ));
    }
    let orientation = decoder.orientation().map_err(flaw)?;
    Ok((decoder, orientation))
}

fn flaw(error: ImageError) -> Flaw {
    match error {
        ImageError::Unsupported(_) => "is not a JPEG, PNG, WebP or BMP picture".into(),
        error => format!("is damaged: {error}"),
    }
}

/// The JPEG decoder fills what is missing with grey, so the end marker is looked for here.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(&[0xFF, 0xD8]) else { return false };
    // Segments before the first scan are stepped over, as a thumbnail has an end marker too.
    while let [0xFF, marker, high, low, ..] = *rest
        && ![0xDA, 0xFF].contains(&marker)
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == [0xFF, 0xD9])
}

#[cfg(test)]
mod tests {
    use image::{Rgba, RgbaImage};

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
        for format in [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::WebP, ImageFormat::Bmp] {
            let bytes = encoded(halves(), format);
            let pixels = fit(&decode(&bytes).unwrap(), [16, 32]);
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
        let upright = decode(&bytes).unwrap();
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
        assert_eq!(decode(&bytes).unwrap().into_raw(), [255, 255, 255, 0, 0, 0]);
    }

    #[test]
    fn fitting_keeps_the_middle_of_any_shape() {
        let striped =
            RgbImage::from_fn(90, 30, |x, _| Rgb([if (30..60).contains(&x) { 255 } else { 0 }; 3]));
        assert_eq!(fit(&striped, [16, 16]), vec![1.0; 16 * 16 * 3]);
        assert_eq!(fit(&RgbImage::new(5000, 1), [8, 16]), vec![-1.0; 8 * 16 * 3]);
    }
}
