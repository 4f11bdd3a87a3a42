//! Expands a TIFF's strips and tiles.

use std::io::{Cursor, Read};

use hayro_ccitt::{DecodeSettings, EncodingMode};
use image::codecs::webp::WebPDecoder;
use image::{DynamicImage, ImageDecoder};
use weezl::{BitOrder, LzwStatus};

use super::layout::Layout;
use crate::data::picture::common::jpeg_decoder;
use crate::data::picture::{Flaw, check_size, cut_short, damaged};

#[derive(PartialEq)]
pub enum Compression {
    None,
    /// The three kinds of fax.
    Huffman,
    Group3 {
        is_2d: bool,
    },
    Group4,
    Lzw,
    /// The tables are a JPEG without a picture, which all chunks share.
    Jpeg {
        tables: Vec<u8>,
    },
    Deflate,
    PackBits,
    Zstd,
    WebP,
}

impl Compression {
    /// Whether each chunk is a picture in another format.
    pub fn is_picture(&self) -> bool {
        matches!(self, Self::Jpeg { .. } | Self::WebP)
    }
}

/// The first `len` bytes of what a chunk expands to.
pub fn expand(layout: &Layout, chunk: &[u8], len: usize) -> Result<Vec<u8>, Flaw> {
    let mut bytes = match &layout.compression {
        Compression::None => read(chunk, len),
        Compression::Huffman => fax(layout, chunk, len, EncodingMode::Group3_1D),
        Compression::Group3 { is_2d: false } => fax(layout, chunk, len, EncodingMode::Group3_1D),
        Compression::Group3 { is_2d: true } => fax(layout, chunk, len, EncodingMode::Group3_2D),
        Compression::Group4 => fax(layout, chunk, len, EncodingMode::Group4),
        Compression::Lzw => lzw(chunk, len),
        Compression::Jpeg { tables } => jpeg(layout, tables, chunk),
        Compression::Deflate => read(flate2::bufread::ZlibDecoder::new(chunk), len),
        Compression::PackBits => Ok(unpack_bits(chunk, len)),
        Compression::Zstd => {
            read(ruzstd::decoding::StreamingDecoder::new(chunk).map_err(damaged)?, len)
        }
        Compression::WebP => webp(layout, chunk),
    }?;
    bytes.truncate(len);
    if bytes.len() < len { Err(cut_short()) } else { Ok(bytes) }
}

fn read(source: impl Read, len: usize) -> Result<Vec<u8>, Flaw> {
    let mut bytes = Vec::with_capacity(len);
    source.take(len as u64).read_to_end(&mut bytes).map(|_| bytes).map_err(damaged)
}

fn lzw(mut chunk: &[u8], len: usize) -> Result<Vec<u8>, Flaw> {
    let mut decoder = match chunk {
        // TIFF 5 packed its codes from the other end.
        [0, second, ..] if second & 1 == 1 => weezl::decode::Decoder::new(BitOrder::Lsb, 8),
        _ => weezl::decode::Configuration::with_tiff_size_switch(BitOrder::Msb, 8)
            .with_yield_on_full_buffer(true)
            .build(),
    };
    let mut bytes = vec![0; len];
    let mut filled = 0;
    while filled < len {
        let step = decoder.decode_bytes(chunk, &mut bytes[filled..]);
        chunk = &chunk[step.consumed_in..];
        filled += step.consumed_out;
        if filled < len && !matches!(step.status.map_err(damaged)?, LzwStatus::Ok) {
            return Err(cut_short());
        }
    }
    Ok(bytes)
}

fn unpack_bits(mut chunk: &[u8], len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 128);
    while let [count, rest @ ..] = chunk
        && bytes.len() < len
    {
        let (taken, times) = match usize::from(*count) {
            count @ ..128 => (count + 1, 1),
            128 => (0, 0),
            count => (1, 257 - count),
        };
        let (run, rest) = rest.split_at(taken.min(rest.len()));
        (0..times).for_each(|_| bytes.extend(run));
        chunk = rest;
    }
    bytes
}

fn fax(layout: &Layout, chunk: &[u8], len: usize, encoding: EncodingMode) -> Result<Vec<u8>, Flaw> {
    struct Rows {
        bytes: Vec<u8>,
        width: usize,
    }

    impl hayro_ccitt::Decoder for Rows {
        fn push_row(&mut self, changes: &[u32]) {
            let start = self.bytes.len();
            self.bytes.resize(start + self.width.div_ceil(8), 0);
            for black in changes.chunks(2) {
                let end = black.get(1).map_or(self.width, |end| self.width.min(*end as usize));
                for column in black[0] as usize..end {
                    self.bytes[start + column / 8] |= 0x80 >> (column % 8);
                }
            }
        }
    }

    let settings = DecodeSettings {
        columns: layout.chunk_width as u32,
        rows: (len / layout.row_bytes()) as u32,
        end_of_block: false,
        end_of_line: matches!(layout.compression, Compression::Group3 { .. }),
        rows_are_byte_aligned: layout.compression == Compression::Huffman,
        encoding,
        strict: false,
        cancel: None,
    };
    let mut rows = Rows { bytes: Vec::with_capacity(len), width: layout.chunk_width };
    hayro_ccitt::decode(chunk, &mut rows, &settings).map_err(damaged)?;
    Ok(rows.bytes)
}

/// The components as they are stored, since the TIFF's tags say what they mean.
fn jpeg(layout: &Layout, tables: &[u8], chunk: &[u8]) -> Result<Vec<u8>, Flaw> {
    // The tables' end marker and the chunk's start marker are dropped.
    let whole = match (tables, chunk) {
        ([tables @ .., 0xFF, 0xD9], [_, _, scans @ ..]) => [tables, scans].concat(),
        _ => chunk.to_vec(),
    };
    let mut decoder = jpeg_decoder(&whole)?;
    let ((width, height), space) =
        decoder.dimensions().zip(decoder.input_colorspace()).ok_or_else(cut_short)?;
    check_chunk(layout, width, height, space.num_components())?;
    decoder.set_options(decoder.options().jpeg_set_out_colorspace(space));
    decoder.decode().map_err(damaged)
}

fn webp(layout: &Layout, chunk: &[u8]) -> Result<Vec<u8>, Flaw> {
    let decoder = WebPDecoder::new(Cursor::new(chunk)).map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    // An opaque chunk is stored without its alpha.
    check_chunk(layout, width as usize, height as usize, layout.samples.clamp(3, 4))?;
    let picture = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    Ok(match layout.samples {
        3 => picture.into_rgb8().into_raw(),
        _ => picture.into_rgba8().into_raw(),
    })
}

fn check_chunk(layout: &Layout, width: usize, height: usize, samples: usize) -> Result<(), Flaw> {
    check_size(width as u32, height as u32)?;
    let most_rows = layout.chunk_height.min(layout.height + 4096);
    let fits =
        width == layout.chunk_width && height <= most_rows && samples == layout.chunk_samples();
    if fits { Ok(()) } else { Err(damaged("a strip or a tile has another size than its tags say")) }
}
