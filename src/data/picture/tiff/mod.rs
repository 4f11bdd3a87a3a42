//! TIFF. The `tiff` crate reads the tags. Its own reading of pixels is not used, as that has no
//! palettes, Lab, grey with alpha, subsampled chroma, Group 3 faxes or odd numbers of bits.

mod compression;
mod layout;
mod rows;

use std::io::{Cursor, Read, Seek};

use half::f16;

use self::compression::Compression;
use self::layout::{Alpha, Colours, Layout, Number};
use super::{Flaw, Stored, colour_type, from_samples};
use crate::data::colour::{self, cmyk};
use crate::data::footprint::Header;

/// Whether it is a TIFF or a BigTIFF, in either order of bytes.
pub fn is_start(bytes: &[u8]) -> bool {
    matches!(bytes, [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..])
}

pub fn header(file: impl Read + Seek) -> Result<Header, Flaw> {
    let layout = open(file)?;
    let is_grey = matches!(layout.colours, Colours::Grey { .. });
    let colour = colour_type(if is_grey { 1 } else { 3 } + usize::from(layout.alpha.is_some()));
    let (width, height) = (layout.width as u32, layout.height as u32);
    let mut header = Header::new(width, height, colour, layout.orientation);
    header.has_profile = layout.profile.is_some();
    header.scratch_bytes = scratch_bytes(&layout);
    header.is_new = is_new(&layout);
    // The first release passed over the profile of a small picture too.
    header.is_recoloured = !header.is_new
        && (header.has_profile
            || layout.colours == Colours::Cmyk && layout.bits > 8
            || layout.number == Number::Unsigned && layout.bits == 32
            || layout.alpha == Some(Alpha::Associated)
            || layout.is_reversed);
    Ok(header)
}

pub fn decode(bytes: &[u8]) -> Result<Stored, Flaw> {
    let mut layout = open(Cursor::new(bytes))?;
    let mut samples = levels(&layout, bytes)?;
    let channels = samples.len() / (layout.width * layout.height);
    if layout.alpha == Some(Alpha::Associated) {
        colour::divide_by_alpha(&mut samples, channels);
    }
    let mut convert = |to_rgb: &dyn Fn([u8; 3]) -> [u8; 3]| {
        let pixels = samples.chunks_exact_mut(channels).filter_map(|pixel| pixel.first_chunk_mut());
        pixels.for_each(|colours| *colours = to_rgb(*colours));
    };
    match layout.colours {
        Colours::Grey { .. } | Colours::Rgb | Colours::Palette(_) => {}
        Colours::YCbCr { shares, levels } => convert(&|pixel| from_ycbcr(pixel, shares, levels)),
        Colours::Lab { .. } => {
            convert(&colour::from_lab);
            layout.profile = None;
        }
        Colours::Cmyk => {
            cmyk::convert(&mut samples, layout.alpha.is_some(), layout.profile.take().as_deref());
            samples.shrink_to_fit();
        }
    }
    let picture = from_samples(layout.width as u32, layout.height as u32, samples);
    Ok(Stored { picture, orientation: layout.orientation, profile: layout.profile })
}

fn open(file: impl Read + Seek) -> Result<Layout, Flaw> {
    let layout = Layout::read(file)?;
    if layout.is_preview && is_new(&layout) {
        return Err("starts with a preview, as a camera's raw file does; export it as JPEG".into());
    }
    Ok(layout)
}

/// Each pixel's colours and alpha in eight bits, with a palette's colours for its indices.
fn levels(layout: &Layout, file: &[u8]) -> Result<Vec<u8>, Flaw> {
    let level = scale(layout, white(layout, file)?);
    let palette = match &layout.colours {
        Colours::Palette(palette) => Some(palette),
        _ => None,
    };
    let added = if palette.is_some() { 2 } else { 0 };
    let channels = layout.channels() + added;
    let mut samples = vec![0; layout.width * layout.height * channels];
    rows::for_each(layout, file, |row| {
        let planes = row.plane..layout.channels().min(row.plane + layout.chunk_samples());
        for plane in planes {
            let numbers = row.numbers[plane - row.plane..].iter().step_by(layout.chunk_samples());
            let pixels = samples[row.start * channels..].chunks_exact_mut(channels).zip(numbers);
            match (palette, plane) {
                (Some(palette), 0) => pixels.for_each(|(pixel, index)| {
                    pixel[..3].copy_from_slice(&palette[*index as usize]);
                }),
                _ => {
                    let flipped = flipped_bits(layout, plane);
                    pixels.for_each(|(pixel, bits)| pixel[plane + added] = level(*bits ^ flipped));
                }
            }
        }
    })?;
    if layout.colours == (Colours::Grey { is_inverted: true }) {
        samples.iter_mut().step_by(channels).for_each(|grey| *grey = 255 - *grey);
    }
    Ok(samples)
}

/// Lab's a* and b* may have a sign, whose bit is flipped to put zero in the middle of the range.
fn flipped_bits(layout: &Layout, plane: usize) -> u64 {
    let has_sign = layout.colours == Colours::Lab { is_signed: true } && matches!(plane, 1 | 2);
    u64::from(has_sign) << (layout.bits - 1)
}

/// Gives the level of a sample's bits.
fn scale(layout: &Layout, white: f64) -> impl Fn(u64) -> u8 {
    let level = move |bits| colour::level((value(layout, bits) / white) as f32);
    let count = if layout.bits <= 16 { 1 << layout.bits } else { 0 };
    let table = Vec::from_iter((0..count).map(level));
    move |bits| table.get(bits as usize).copied().unwrap_or_else(|| level(bits))
}

fn value(layout: &Layout, bits: u64) -> f64 {
    let unused = 64 - layout.bits;
    match (layout.number, layout.bits) {
        (Number::Unsigned, _) => bits as f64,
        (Number::Signed, _) => ((bits << unused) as i64 >> unused) as f64,
        (Number::Float, 16) => f16::from_bits(bits as u16).into(),
        (Number::Float, 32) => f32::from_bits(bits as u32).into(),
        (Number::Float, _) => f64::from_bits(bits),
    }
}

/// The value that stands for white. No tag gives it, and Pillow keeps the range of 8 or 16 bits when
/// it widens a grey picture, so for such a one it is judged from the brightest pixel.
fn white(layout: &Layout, file: &[u8]) -> Result<f64, Flaw> {
    let usual = match layout.number {
        Number::Unsigned => 2f64.powi(layout.bits as i32) - 1.0,
        Number::Signed => 2f64.powi(layout.bits as i32 - 1) - 1.0,
        Number::Float => 1.0,
    };
    if layout.bits < 32 || !matches!(layout.colours, Colours::Grey { .. }) {
        return Ok(usual);
    }
    let mut brightest = 0f64;
    rows::for_each(layout, file, |row| {
        let values = row.numbers.iter().map(|bits| value(layout, *bits));
        brightest = values.filter(|value| value.is_finite()).fold(brightest, f64::max);
    })?;
    // Scaling a picture overshoots its white a little.
    Ok(match brightest {
        ..=4.0 if layout.number == Number::Float => 1.0,
        ..=320.0 => 255.0,
        ..=80_000.0 => 65_535.0,
        _ => usual.max(brightest),
    })
}

fn from_ycbcr(pixel: [u8; 3], [red, green, blue]: [f32; 3], levels: [f32; 6]) -> [u8; 3] {
    let [luma, cb, cr] = [(0, 255.0), (1, 127.0), (2, 127.0)].map(|(plane, range)| {
        let (low, high) = (levels[2 * plane], levels[2 * plane + 1]);
        (f32::from(pixel[plane]) - low) / (high - low) * range / 255.0
    });
    let r = luma + cr * (2.0 - 2.0 * red);
    let b = luma + cb * (2.0 - 2.0 * blue);
    [r, (luma - red * r - blue * b) / green, b].map(colour::level)
}

fn scratch_bytes(layout: &Layout) -> u64 {
    let rows = match layout.compression.is_picture() {
        true => layout.chunk_height.min(layout.height + 4096),
        false => layout.chunk_height.min(layout.height),
    };
    let chunk = (rows * layout.row_bytes()) as u64;
    let copies = match layout.compression {
        Compression::Jpeg { .. } | Compression::WebP | Compression::Zstd => 4,
        _ => 1 + u64::from(layout.subsampling != [1, 1] || layout.is_reversed),
    };
    let inks = (layout.width * layout.height) as u64 + cmyk::TABLE_BYTES;
    let numbers = 8 * layout.chunk_width * layout.chunk_samples();
    let tags = 64 * layout.chunks.len() + layout.profile.as_ref().map_or(0, Vec::len);
    copies * chunk + u64::from(layout.colours == Colours::Cmyk) * inks + (numbers + tags) as u64
}

/// Whether it is of a kind that the first release refused.
fn is_new(layout: &Layout) -> bool {
    let had_samples = match (&layout.colours, layout.number, layout.bits) {
        (Colours::Grey { .. }, Number::Unsigned, 1 | 8 | 16) => layout.samples == 1,
        (Colours::Rgb, Number::Unsigned, 8 | 16 | 32) | (Colours::Rgb, Number::Float, 32) => true,
        (Colours::Cmyk, Number::Unsigned, 8 | 16) => layout.alpha.is_none() && !layout.is_planar,
        _ => false,
    };
    let lacked_method = matches!(
        layout.compression,
        Compression::Huffman | Compression::Group3 { .. } | Compression::Zstd | Compression::WebP
    );
    let was_garbled = layout.is_reversed && layout.compression != Compression::None;
    !had_samples || lacked_method || was_garbled || layout.is_big_tiff
}
