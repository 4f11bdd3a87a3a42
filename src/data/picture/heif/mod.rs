//! HEIC and AVIF, which share the HEIF container. AV1 is decoded here, and the rest by libheif.

mod av1;
mod avif;
mod boxes;
mod container;
mod libheif;
mod transform;
mod yuv;

use std::io::{Cursor, Read, Seek};

use image::metadata::Orientation;

use self::boxes::Fields;
use self::container::{Container, Item};
use self::libheif::Libheif;
use self::transform::Transform;
use self::yuv::Coding;
use super::{Flaw, Stored, check_size, colour_type, cut_short, damaged, from_samples};
use crate::data::colour;
use crate::data::colour::cicp::{Cicp, Converter};
use crate::data::footprint::Header;

const BRANDS: [&[u8; 4]; 8] =
    [b"mif1", b"mif2", b"msf1", b"heic", b"heix", b"hevc", b"avif", b"avis"];
/// Enough for tiles of 256 pixels in the largest picture.
const MAX_TILES: usize = 4096;

pub fn is_start(bytes: &[u8]) -> bool {
    let [_, [b'f', b't', b'y', b'p'], brands @ ..] = bytes.as_chunks().0 else { return false };
    brands.iter().any(|brand| BRANDS.contains(&brand))
}

pub fn header(file: impl Read + Seek, file_bytes: u64) -> Result<Header, Flaw> {
    let (meta, position) = boxes::read_meta(file, file_bytes)?;
    let container = Container::parse(Fields { rest: &meta, position }, file_bytes)?;
    let picture = Picture::new(&container, file_bytes)?;
    let stored = (picture.width, picture.height);
    let (width, height) = picture.transforms.iter().fold(stored, |size, step| step.size(size));
    let colour = colour_type(picture.channels());
    let mut header = Header::new(width, height, colour, Orientation::NoTransforms);
    header.has_profile = picture.profile.is_some();
    header.scratch_bytes = 2 * file_bytes + picture.scratch_bytes(header.pixels())?;
    header.is_new = true;
    Ok(header)
}

/// The EXIF data's orientation does not count, as it only repeats the container's.
pub fn decode(bytes: &[u8]) -> Result<Stored, Flaw> {
    let file_bytes = bytes.len() as u64;
    let (meta, position) = boxes::read_meta(Cursor::new(bytes), file_bytes)?;
    let container = Container::parse(Fields { rest: &meta, position }, file_bytes)?;
    let found = Picture::new(&container, file_bytes)?;
    let mut samples = match found.libheif {
        None => avif::decode(&container, &found, bytes)?,
        Some(libheif) => libheif.decode(&container.stripped(bytes), &found)?,
    };
    if found.alpha.is_some() && container.is_premultiplied() {
        colour::divide_by_alpha(&mut samples, 4);
    }
    let stored = from_samples(found.width, found.height, samples);
    let picture = found.transforms.iter().fold(stored, |picture, step| step.apply(picture));
    let profile = found.profile.map(Vec::from);
    Ok(Stored { picture, orientation: Orientation::NoTransforms, profile })
}

/// A file's primary picture.
struct Picture<'a> {
    item: &'a Item<'a>,
    first_tile: &'a Item<'a>,
    alpha: Option<&'a Item<'a>>,
    /// As it is stored.
    width: u32,
    height: u32,
    transforms: Vec<Transform>,
    /// What the container says of its colours, which counts before what the codec says.
    coding: Option<Coding>,
    profile: Option<&'a [u8]>,
    /// Its decoder, unless it is AV1.
    libheif: Option<&'static Libheif>,
}

impl<'a> Picture<'a> {
    fn new(container: &'a Container, file_bytes: u64) -> Result<Self, Flaw> {
        let item = container.primary()?;
        let (width, height) = item.size()?;
        let alpha = container.alpha();
        let mut is_av1 = true;
        for layer in [item].into_iter().chain(alpha) {
            let tiles = container.tiles(layer)?;
            if tiles.len() > MAX_TILES {
                return Err(format!("has {} tiles, and the limit is {MAX_TILES}", tiles.len()));
            }
            for part in tiles.iter().chain([&layer]) {
                let (part_width, part_height) = part.size()?;
                check_size(part_width, part_height)?;
                part.is_within(file_bytes).then_some(()).ok_or_else(cut_short)?;
            }
            is_av1 &= matches!(&layer.kind, b"av01" | b"grid");
            is_av1 &= tiles.iter().all(|tile| &tile.kind == b"av01");
        }

        let first_tile = container.tiles(item)?[0];
        let (mut coding, mut profile) = (None, None);
        for mut colr in item.properties(b"colr").chain(first_tile.properties(b"colr")) {
            match &colr.name()? {
                b"nclx" => coding = coding.or(Some(read_nclx(colr)?)),
                b"prof" | b"rICC" => profile = profile.or(Some(colr.rest)),
                _ => {}
            }
        }
        // A profile cannot bring HDR into sRGB's range.
        let profile = profile.filter(|_| !coding.is_some_and(|coding| coding.space.is_hdr()));
        let transforms = Transform::all(item)?;
        let libheif = (!is_av1).then(|| Libheif::for_codec(&first_tile.kind)).transpose()?;
        Ok(Self { item, first_tile, alpha, width, height, transforms, coding, profile, libheif })
    }

    fn channels(&self) -> usize {
        3 + usize::from(self.alpha.is_some())
    }

    /// It leaves the colours as they are if the profile is to convert them.
    fn converter(&self, coding: Option<Coding>) -> Converter {
        let named = coding.filter(|_| self.profile.is_none());
        Converter::new(named.map_or(Cicp::SRGB, |coding| coding.space))
    }

    /// Whether its samples have more than eight bits, by its codec's configuration.
    fn is_deep(&self) -> bool {
        let has_bits = |name, index: usize, mask: u8| {
            let mut found = self.first_tile.properties(name);
            found.any(|fields| fields.rest.get(index).is_some_and(|byte| byte & mask != 0))
        };
        has_bits(b"av1C", 2, 0x40) || has_bits(b"hvcC", 17, 7)
    }

    /// What is held beside the `shown` pixels.
    fn scratch_bytes(&self, shown: u64) -> Result<u64, Flaw> {
        let area = |(width, height): (u32, u32)| u64::from(width) * u64::from(height);
        let stored = area((self.width, self.height));
        let (tile_width, tile_height) = self.first_tile.size()?;
        let tile = area((tile_width + 128, tile_height + 128));
        let channels = self.channels() as u64;
        let sample_bytes = 1 + u64::from(self.is_deep());
        // A tile has its planes, their copy with film grain, and its coefficients.
        let decoding = match self.libheif {
            None => 14 * sample_bytes * tile + 2 * area(self.alpha.map_or(Ok((0, 0)), Item::size)?),
            Some(_) => sample_bytes * (8 * tile + 3 * channels * stored),
        };
        let turning = if self.transforms.is_empty() { 0 } else { channels * stored };
        Ok(channels * stored.saturating_sub(shown) + decoding.max(turning) + (4 << 20))
    }
}

fn read_nclx(mut fields: Fields) -> Result<Coding, Flaw> {
    let space = Cicp { primaries: fields.number(2)? as u16, transfer: fields.number(2)? as u16 };
    let matrix = fields.number(2)? as u16;
    Ok(Coding { space, matrix, is_full_range: fields.number(1)? & 0x80 != 0 })
}

fn wrong_size() -> Flaw {
    damaged("its pixels are not of the size that it gives")
}
