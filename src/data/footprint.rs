//! The memory that loading a picture takes, worked out from its header.

use std::io::{BufReader, Read, Seek};

use image::{ColorType, ImageDecoder, ImageFormat};

use crate::models::Size;

/// Rows that decoders work on, and tables for a colour profile: for each pixel of a side, and once.
const ROW_BYTES: u64 = 512;
const TABLE_BYTES: u64 = 2 << 20;

/// What a picture's header tells.
pub struct Header {
    /// Once it is upright.
    pub size: Size,
    pub file_bytes: u64,
    pub colour: ColorType,
    pub is_rotated: bool,
    pub has_profile: bool,
    /// What the decoder holds beside the file and the pixels that it gives.
    pub scratch_bytes: u64,
}

impl Header {
    fn pixels(&self) -> u64 {
        self.size[0] as u64 * self.size[1] as u64
    }

    /// What stays of a decoded picture beside its colours.
    pub fn alpha_bytes(&self) -> u64 {
        u64::from(self.colour.has_alpha()) * self.pixels()
    }

    /// The most that `picture::read` and `picture::decode` hold.
    pub fn decoding_bytes(&self) -> u64 {
        let decoded = u64::from(self.colour.bytes_per_pixel()) * self.pixels();
        let rotated = if self.is_rotated { decoded } else { 0 };
        let copies = u64::from(self.colour != ColorType::Rgb8) + u64::from(self.has_profile);
        let converted = self.alpha_bytes() + copies * 3 * self.pixels();
        let rows = ROW_BYTES * self.size[0].max(self.size[1]) as u64;
        let tables = u64::from(self.has_profile) * TABLE_BYTES;
        self.file_bytes + decoded + self.scratch_bytes.max(rotated).max(converted) + rows + tables
    }

    /// The most that is held until `picture::fit` has cut a `bucket` from it, once it is `scaled`.
    pub fn fitting_bytes(&self, scaled: Size, bucket: Size) -> u64 {
        // The filter scales the columns first, into four floats for each pixel.
        let columns = (bucket[1] as u64 * self.size[1] as u64).div_ceil(scaled[1].max(1) as u64);
        let filtered = if scaled == self.size { 0 } else { 16 * columns * bucket[0] as u64 };
        self.decoding_bytes().max(3 * self.pixels() + self.alpha_bytes() + filtered)
    }

    /// The same for a mask, whose red channel is copied out first.
    pub fn mask_bytes(&self, scaled: Size, bucket: Size) -> u64 {
        self.fitting_bytes(scaled, bucket).max(4 * self.pixels())
    }

    /// The most that a depth map takes, which is as 16 bits and as metres.
    pub fn depth_bytes(&self) -> u64 {
        self.decoding_bytes().max(self.file_bytes + 6 * self.pixels())
    }
}

/// What the `decoder` of `file` will hold beside the file and the pixels that it gives.
pub fn scratch_bytes(
    format: Option<ImageFormat>,
    decoder: &impl ImageDecoder,
    file: &mut BufReader<impl Read + Seek>,
    file_bytes: u64,
) -> u64 {
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    match format {
        Some(ImageFormat::Png | ImageFormat::Bmp) => 0,
        // It copies the file. A coefficient takes two bytes and a bit.
        Some(ImageFormat::Jpeg) => {
            let per_pixel = jpeg_coefficients(file).unwrap_or(4.0);
            file_bytes + (2.125 * per_pixel * pixels as f64) as u64
        }
        Some(ImageFormat::WebP) => {
            let mut start = [0; 21];
            let is_read = file.read_exact(&mut start).is_ok();
            let is_animated = !is_read || &start[12..16] == b"VP8X" && start[20] & 2 != 0;
            // Planes of luma and chroma or a copy in RGBA, then a compressed alpha, then a canvas.
            let per_pixel = match (is_animated, decoder.color_type().has_alpha()) {
                (false, false) if &start[12..16] == b"VP8 " => 2,
                (false, false) => 5,
                (false, true) => 8,
                (true, _) => 12,
            };
            file_bytes + per_pixel * pixels
        }
        // A TIFF is decoded whole as it is stored, and then copied. One strip may be all of it.
        _ => {
            let stored = u64::from(decoder.original_color_type().bits_per_pixel()).div_ceil(8);
            file_bytes + 2 * stored * pixels
        }
    }
}

/// The coefficients that are kept for each pixel until a JPEG's last scan. There are none if its
/// first scan is the whole picture.
fn jpeg_coefficients(file: &mut BufReader<impl Read + Seek>) -> Option<f64> {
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
    use std::io::Cursor;

    use super::*;

    #[test]
    fn only_a_jpeg_of_several_scans_keeps_its_coefficients() {
        let kept = |frame: u8, luma: u8, scanned: u8| {
            let comment = [0xFF, 0xD8, 0xFF, 0xFE, 0, 4, 0xFF, 0xDA];
            let frame = [0xFF, frame, 0, 17, 8, 0, 8, 0, 8, 3, 1, luma, 0, 2, 0x11, 1, 3, 0x11, 1];
            let bytes = [&comment[..], &frame, &[0xFF, 0xDA, 0, 3, scanned]].concat();
            jpeg_coefficients(&mut BufReader::new(Cursor::new(bytes)))
        };
        assert_eq!(kept(0xC0, 0x22, 3), Some(0.0));
        assert_eq!(kept(0xC0, 0x22, 1), Some(1.5));
        assert_eq!(kept(0xC2, 0x22, 3), Some(1.5));
        assert_eq!(kept(0xC2, 0x11, 3), Some(3.0));
        assert_eq!(kept(0xFF, 0x11, 3), None);
    }
}
