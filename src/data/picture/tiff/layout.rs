//! How a TIFF's first picture is stored, as its tags say.

use std::io::{Read, Seek};

use image::metadata::Orientation;
use tiff::decoder::Decoder;
use tiff::decoder::ifd::Value;
use tiff::tags::{ByteOrder, Tag};
use tiff::{TiffError, TiffResult};

use super::compression::Compression;
use crate::data::picture::{Flaw, MAX_PIXELS, check_size, cut_short, damaged, unreadable};

const T4_OPTIONS: Tag = Tag::Unknown(292);
const INK_SET: Tag = Tag::Unknown(332);
const YCBCR_COEFFICIENTS: Tag = Tag::Unknown(529);
const REFERENCE_BLACK_WHITE: Tag = Tag::Unknown(532);
const MAX_PROFILE_BYTES: u64 = 64 << 20;

/// What a pixel's first samples mean.
#[derive(PartialEq)]
pub enum Colours {
    Grey {
        is_inverted: bool,
    },
    Rgb,
    Palette(Vec<[u8; 3]>),
    Cmyk,
    /// The shares of red, green and blue in luma, and the low and high level of each sample.
    YCbCr {
        shares: [f32; 3],
        levels: [f32; 6],
    },
    Lab {
        is_signed: bool,
    },
}

impl Colours {
    pub fn samples(&self) -> usize {
        match self {
            Self::Grey { .. } | Self::Palette(_) => 1,
            Self::Rgb | Self::YCbCr { .. } | Self::Lab { .. } => 3,
            Self::Cmyk => 4,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Number {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Alpha {
    /// The colours have been multiplied by it.
    Associated,
    Straight,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Predictor {
    None,
    Horizontal,
    Float,
}

pub struct Layout {
    pub width: usize,
    pub height: usize,
    pub orientation: Orientation,
    pub profile: Option<Vec<u8>>,
    pub colours: Colours,
    /// It is the sample after the colours. Any further ones are passed over.
    pub alpha: Option<Alpha>,
    pub samples: usize,
    pub bits: usize,
    pub number: Number,
    pub is_big_endian: bool,
    pub is_big_tiff: bool,
    /// Whether each chunk has only one of a pixel's samples.
    pub is_planar: bool,
    /// The pixels across and down that share their chroma.
    pub subsampling: [usize; 2],
    pub compression: Compression,
    /// Whether the bits of each compressed byte are in reverse.
    pub is_reversed: bool,
    pub predictor: Predictor,
    /// A chunk is a strip or a tile.
    pub chunk_width: usize,
    pub chunk_height: usize,
    /// Where each starts in the file, and its length.
    pub chunks: Vec<(u64, u64)>,
    /// Whether it is marked as a small copy of another picture in the file.
    pub is_preview: bool,
}

impl Layout {
    pub fn read(mut file: impl Read + Seek) -> Result<Self, Flaw> {
        let mut start = [0; 4];
        file.read_exact(&mut start).and_then(|()| file.rewind()).map_err(unreadable)?;
        let mut tags = Tags(Decoder::new(file).map_err(flaw)?);
        let (width, height) = tags.0.dimensions().map_err(flaw)?;
        check_size(width, height)?;
        let samples = tags.number(Tag::SamplesPerPixel, 1)?;
        let bits = tags.number(Tag::BitsPerSample, 1)?;
        let number = match (tags.number(Tag::SampleFormat, 1)?, bits) {
            (1 | 4, 1..=32 | 64) => Number::Unsigned,
            (2, 8 | 16 | 32 | 64) => Number::Signed,
            (3, 16 | 32 | 64) => Number::Float,
            (format, _) => {
                return Err(unsupported(format!("samples of format {format} in {bits} bits")));
            }
        };
        let colours = tags.colours(bits, number)?;
        let alpha = match tags.numbers(Tag::ExtraSamples)?.first() {
            _ if samples < colours.samples() => return Err(damaged("its pixels lack a sample")),
            _ if samples == colours.samples() => None,
            Some(1) => Some(Alpha::Associated),
            Some(2) => Some(Alpha::Straight),
            Some(_) => None,
            None => (samples == colours.samples() + 1).then_some(Alpha::Straight),
        };
        let compression = tags.compression()?;
        let is_subsampled = matches!(colours, Colours::YCbCr { .. }) && !compression.is_picture();
        let subsampling = match tags.numbers(Tag::ChromaSubsampling)?[..] {
            _ if !is_subsampled => [1, 1],
            [across @ 1..=4, down @ 1..=4] => [across as usize, down as usize],
            _ => [2, 2],
        };
        let predictor = match (tags.number(Tag::Predictor, 1)?, number) {
            (2, _) => Predictor::Horizontal,
            (3, Number::Float) => Predictor::Float,
            (3, _) => return Err(damaged("its predictor is for floats, and it has none")),
            _ => Predictor::None,
        };
        let orientation = tags.number(Tag::Orientation, 1).unwrap_or(1).min(255) as u8;
        let (chunk_width, chunk_height) = tags.0.chunk_dimensions();

        let layout = Self {
            width: width as usize,
            height: height as usize,
            orientation: Orientation::from_exif(orientation).unwrap_or(Orientation::NoTransforms),
            profile: tags.profile(),
            colours,
            alpha,
            samples,
            bits,
            number,
            is_big_endian: tags.0.byte_order() == ByteOrder::BigEndian,
            is_big_tiff: start.contains(&43),
            is_planar: samples > 1 && tags.number(Tag::PlanarConfiguration, 1)? == 2,
            subsampling,
            is_reversed: tags.number(Tag::FillOrder, 1)? == 2 && !compression.is_picture(),
            compression,
            predictor,
            chunk_width: chunk_width as usize,
            chunk_height: chunk_height as usize,
            chunks: tags.chunks()?,
            is_preview: tags.number(Tag::NewSubfileType, 0).is_ok_and(|kind| kind & 1 == 1),
        };
        layout.check().map(|()| layout)
    }

    fn check(&self) -> Result<(), Flaw> {
        if self.subsampling != [1, 1] && (self.is_planar || self.bits != 8 || self.samples != 3) {
            return Err(unsupported("subsampled chroma in planes or in deep samples"));
        }
        if self.compression.is_picture() && self.bits != 8 {
            return Err(unsupported(format!("JPEG or WebP compression of {} bits", self.bits)));
        }
        // Tiles overhang a picture, but these bounds keep the work in proportion to it.
        let stored = self.width.next_multiple_of(self.chunk_width) as u128
            * self.height as u128
            * (self.samples * self.bits) as u128;
        if self.chunk_width > self.width + 4096 || stored > 256 * u128::from(MAX_PIXELS) {
            return Err(damaged("its tiles or its samples are too many for its size"));
        }
        Ok(())
    }

    /// The samples of a pixel that are used.
    pub fn channels(&self) -> usize {
        self.colours.samples() + usize::from(self.alpha.is_some())
    }

    /// The samples of a pixel that one chunk has.
    pub fn chunk_samples(&self) -> usize {
        if self.is_planar { 1 } else { self.samples }
    }

    pub fn row_bytes(&self) -> usize {
        (self.chunk_width * self.chunk_samples() * self.bits).div_ceil(8)
    }
}

struct Tags<R: Read + Seek>(Decoder<R>);

impl<R: Read + Seek> Tags<R> {
    fn numbers(&mut self, tag: Tag) -> Result<Vec<u64>, Flaw> {
        self.0.find_tag_unsigned_vec(tag).map(Option::unwrap_or_default).map_err(flaw)
    }

    fn number(&mut self, tag: Tag, default: usize) -> Result<usize, Flaw> {
        Ok(self.numbers(tag)?.first().map_or(default, |number| *number as usize))
    }

    fn fractions<const N: usize>(&mut self, tag: Tag) -> Option<[f32; N]> {
        let Value::List(values) = self.0.find_tag(tag).ok()?? else { return None };
        let fractions = values.into_iter().map(|value| match value {
            Value::Rational(above, below @ 1..) => Some(above as f32 / below as f32),
            _ => None,
        });
        fractions.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    fn bytes(&mut self, tag: Tag) -> TiffResult<Vec<u8>> {
        let mut directory = self.0.image_ifd();
        let len = directory.find_entry(tag).map_or(0, |entry| entry.count());
        let mut bytes = vec![0; len.min(MAX_PROFILE_BYTES) as usize];
        directory.find_tag_bytes(tag, &mut bytes, 0).map(|_| bytes)
    }

    fn profile(&mut self) -> Option<Vec<u8>> {
        self.bytes(Tag::IccProfile).ok().filter(|bytes| !bytes.is_empty())
    }

    fn colours(&mut self, bits: usize, number: Number) -> Result<Colours, Flaw> {
        Ok(match self.number(Tag::PhotometricInterpretation, 1)? {
            0 => Colours::Grey { is_inverted: true },
            1 | 4 => Colours::Grey { is_inverted: false },
            2 => Colours::Rgb,
            3 if bits <= 16 && number == Number::Unsigned => Colours::Palette(self.palette(bits)?),
            5 if self.number(INK_SET, 1)? == 1 => Colours::Cmyk,
            5 => return Err(unsupported("other inks than CMYK")),
            6 => Colours::YCbCr {
                shares: self.fractions(YCBCR_COEFFICIENTS).unwrap_or([0.299, 0.587, 0.114]),
                levels: (self.fractions(REFERENCE_BLACK_WHITE).filter(|_| bits == 8))
                    .unwrap_or([0.0, 255.0, 128.0, 255.0, 128.0, 255.0]),
            },
            kind @ (8 | 9) => Colours::Lab { is_signed: kind == 8 },
            kind => return Err(unsupported(format!("photometric interpretation {kind}"))),
        })
    }

    fn palette(&mut self, bits: usize) -> Result<Vec<[u8; 3]>, Flaw> {
        let map = self.numbers(Tag::ColorMap)?;
        let count = map.len() / 3;
        if count < 1 << bits {
            return Err(damaged("its palette is too short"));
        }
        // The values should have 16 bits, but some programs write 8.
        let shift = if map.iter().all(|value| *value < 256) { 0 } else { 8 };
        let colour = |index| [0, 1, 2].map(|channel| (map[channel * count + index] >> shift) as u8);
        Ok((0..count).map(colour).collect())
    }

    fn compression(&mut self) -> Result<Compression, Flaw> {
        Ok(match self.number(Tag::Compression, 1)? {
            1 => Compression::None,
            2 => Compression::Huffman,
            3 => Compression::Group3 { is_2d: self.number(T4_OPTIONS, 0)? & 1 == 1 },
            4 => Compression::Group4,
            5 => Compression::Lzw,
            7 => Compression::Jpeg { tables: self.bytes(Tag::JPEGTables).map_err(flaw)? },
            8 | 32946 => Compression::Deflate,
            32773 => Compression::PackBits,
            50000 | 34926 => Compression::Zstd,
            50001 | 34927 => Compression::WebP,
            6 => return Err(unsupported("the JPEG compression of before 1995")),
            33003..=33005 | 34712 => return Err(unsupported("JPEG 2000 compression")),
            34925 => return Err(unsupported("LZMA compression")),
            method => return Err(unsupported(format!("compression method {method}"))),
        })
    }

    fn chunks(&mut self) -> Result<Vec<(u64, u64)>, Flaw> {
        let starts = [self.numbers(Tag::StripOffsets)?, self.numbers(Tag::TileOffsets)?];
        let lengths = [self.numbers(Tag::StripByteCounts)?, self.numbers(Tag::TileByteCounts)?];
        Ok(starts.into_iter().flatten().zip(lengths.into_iter().flatten()).collect())
    }
}

pub fn unsupported(what: impl AsRef<str>) -> Flaw {
    format!("is a TIFF with {}, which lorakiln cannot read; save it as PNG", what.as_ref())
}

fn flaw(error: TiffError) -> Flaw {
    match error {
        TiffError::UnsupportedError(error) => unsupported(format!("a rare feature ({error})")),
        TiffError::IoError(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
            cut_short()
        }
        error => damaged(error),
    }
}
