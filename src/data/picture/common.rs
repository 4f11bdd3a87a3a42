//! JPEG, PNG, WebP, BMP and GIF, which the `image` crate reads.

use std::io::{BufRead, Cursor, Read, Seek};

use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Flaw, Stored, check_size, cut_short, damaged, from_samples, unreadable};
use crate::data::colour::cmyk;
use crate::data::footprint::Header;

pub fn header(
    mut file: impl BufRead + Seek,
    format: ImageFormat,
    file_bytes: u64,
) -> Result<Header, Flaw> {
    let mut decoder = open(&mut file, format)?;
    let (width, height) = decoder.dimensions();
    let orientation = decoder.orientation().map_err(flaw)?;
    let mut header = Header::new(width, height, decoder.color_type(), orientation);
    let profile = decoder.icc_profile().ok().flatten();
    drop(decoder);

    file.rewind().map_err(unreadable)?;
    header.has_profile = profile.is_some();
    header.scratch_bytes = scratch_bytes(&mut file, format, &header, file_bytes);
    header.is_new = format == ImageFormat::Gif;
    if format == ImageFormat::Jpeg && profile.is_some_and(|profile| cmyk::is_profile(&profile)) {
        header.scratch_bytes += header.pixels() + cmyk::TABLE_BYTES;
        header.is_recoloured = true;
    }
    Ok(header)
}

pub fn decode(bytes: &[u8], format: ImageFormat) -> Result<Stored, Flaw> {
    if is_truncated_jpeg(bytes) {
        return Err(cut_short());
    }
    let mut decoder = open(Cursor::new(bytes), format)?;
    let orientation = decoder.orientation().map_err(flaw)?;
    let profile = decoder.icc_profile().ok().flatten();
    if format == ImageFormat::Jpeg
        && let Some(inks) = profile.as_deref().and_then(cmyk::Inks::new)
        && let Some(mut samples) = cmyk_jpeg(bytes)?
    {
        inks.convert(&mut samples, false);
        let (width, height) = decoder.dimensions();
        let picture = from_samples(width, height, samples);
        return Ok(Stored { picture, orientation, profile: None });
    }
    let picture = DynamicImage::from_decoder(decoder).map_err(flaw)?;
    Ok(Stored { picture, orientation, profile })
}

/// A decoder that takes any size that a JPEG can have, and bears with small faults.
pub fn jpeg_decoder(bytes: &[u8]) -> Result<JpegDecoder<ZCursor<&[u8]>>, Flaw> {
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(damaged)?;
    Ok(decoder)
}

/// The amounts of the four inks, if the JPEG is of inks.
fn cmyk_jpeg(bytes: &[u8]) -> Result<Option<Vec<u8>>, Flaw> {
    let mut decoder = jpeg_decoder(bytes)?;
    if !matches!(decoder.input_colorspace(), Some(ColorSpace::CMYK | ColorSpace::YCCK)) {
        return Ok(None);
    }
    decoder.set_options(decoder.options().jpeg_set_out_colorspace(ColorSpace::CMYK));
    let mut samples = decoder.decode().map_err(damaged)?;
    // Photoshop stores no ink as 255, and every other program follows it.
    samples.iter_mut().for_each(|sample| *sample = 255 - *sample);
    Ok(Some(samples))
}

fn open<'a>(
    source: impl BufRead + Seek + 'a,
    format: ImageFormat,
) -> Result<impl ImageDecoder + 'a, Flaw> {
    let mut reader = ImageReader::with_format(source, format);
    reader.no_limits();
    let mut decoder = reader.into_decoder().map_err(flaw)?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    if format == ImageFormat::Gif {
        // A frame has a size of its own, which only damage makes larger than the picture's.
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some(decoder.total_bytes());
        decoder.set_limits(limits).map_err(flaw)?;
    }
    Ok(decoder)
}

fn flaw(error: ImageError) -> Flaw {
    match error {
        ImageError::Unsupported(error) => format!("is not supported: {error}"),
        error => damaged(error),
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

/// What the decoder of `file` will hold beside the file and the pixels that it gives.
fn scratch_bytes(
    file: &mut (impl Read + Seek),
    format: ImageFormat,
    header: &Header,
    file_bytes: u64,
) -> u64 {
    let pixels = header.pixels();
    match format {
        // It copies the file. A coefficient takes two bytes and a bit.
        ImageFormat::Jpeg => {
            let per_pixel = jpeg_coefficients(file).unwrap_or(4.0);
            file_bytes + (2.125 * per_pixel * pixels as f64) as u64
        }
        ImageFormat::WebP => {
            let mut start = [0; 21];
            let is_read = file.read_exact(&mut start).is_ok();
            let is_animated = !is_read || &start[12..16] == b"VP8X" && start[20] & 2 != 0;
            // Planes of luma and chroma or a copy in RGBA, then a compressed alpha, then a canvas.
            let per_pixel = match (is_animated, header.colour == ColorType::Rgba8) {
                (false, false) if &start[12..16] == b"VP8 " => 2,
                (false, false) => 5,
                (false, true) => 8,
                (true, _) => 12,
            };
            file_bytes + per_pixel * pixels
        }
        // The palette's indices, and a frame that is smaller than the picture.
        ImageFormat::Gif => 5 * pixels,
        _ => 0,
    }
}

/// The coefficients that are kept for each pixel until a JPEG's last scan. There are none if its
/// first scan is the whole picture.
fn jpeg_coefficients(file: &mut (impl Read + Seek)) -> Option<f64> {
    const START_OF_SCAN: u8 = 0xDA;
    const PROGRESSIVE: u8 = 0xC2;
    let mut frame = None;
    file.seek_relative(2).ok()?;
    let scanned_components = loop {
        let mut head = [0; 4];
        file.read_exact(&mut head).ok()?;
        let [0xFF, marker @ ..=0xFE, high, low] = head else { return None };
        let len = u16::from_be_bytes([high, low]).checked_sub(2)?;
        if !matches!(marker, 0xC0..=PROGRESSIVE | START_OF_SCAN) {
            file.seek_relative(len.into()).ok()?;
            continue;
        }
        let mut segment = vec![0; len.into()];
        file.read_exact(&mut segment).ok()?;
        if marker == START_OF_SCAN {
            break usize::from(*segment.first()?);
        }
        frame = Some((marker, segment));
    };

    // A component is its id, its blocks across and down as two halves of a byte, and its table.
    let (marker, segment) = frame?;
    let components = segment.get(6..)?.as_chunks::<3>().0;
    if marker != PROGRESSIVE && scanned_components == components.len() {
        return Some(0.0);
    }
    let blocks =
        components.iter().map(|[_, factors, _]| u32::from((factors >> 4) * (factors & 15)));
    Some(f64::from(blocks.clone().sum::<u32>()) / f64::from(blocks.max()?.max(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_jpeg_of_several_scans_keeps_its_coefficients() {
        let kept = |frame: u8, luma: u8, scanned: u8| {
            let comment = [0xFF, 0xD8, 0xFF, 0xFE, 0, 4, 0xFF, 0xDA];
            let frame = [0xFF, frame, 0, 17, 8, 0, 8, 0, 8, 3, 1, luma, 0, 2, 0x11, 1, 3, 0x11, 1];
            let bytes = [&comment[..], &frame, &[0xFF, 0xDA, 0, 3, scanned]].concat();
            jpeg_coefficients(&mut Cursor::new(bytes))
        };
        assert_eq!(kept(0xC0, 0x22, 3), Some(0.0));
        assert_eq!(kept(0xC0, 0x22, 1), Some(1.5));
        assert_eq!(kept(0xC2, 0x22, 3), Some(1.5));
        assert_eq!(kept(0xC2, 0x11, 3), Some(3.0));
        assert_eq!(kept(0xFF, 0x11, 3), None);
    }
}
