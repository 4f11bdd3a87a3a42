//! Reads the pictures that `scripts/reference/pictures.py` has had other libraries write.

use std::io::Write;
use std::path::PathBuf;

use super::*;

const COLOUR: [[u8; 3]; 4] = [[210, 60, 50], [60, 180, 70], [50, 80, 200], [230, 210, 60]];
const OPACITY: [u8; 4] = [0, 128, 255, 255];
/// What LittleCMS makes of them.
const INKS: [[u8; 3]; 4] = [[255, 255, 255], [88, 179, 231], [207, 131, 129], [67, 68, 68]];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/pictures").join(name)
}

fn has_libheif() -> bool {
    let Err(flaw) = header(&fixture("grey.heic")) else { return true };
    assert!(std::env::var_os("LORAKILN_REQUIRE_LIBHEIF").is_none(), "grey.heic {flaw}");
    // Written past the test harness, which would swallow it.
    writeln!(std::io::stderr(), "\n*** NO LIBHEIF: HEIC WAS NOT TESTED. ***\n").unwrap();
    false
}

/// Each fixture's name and contents.
fn fixtures() -> Vec<(String, Vec<u8>)> {
    let has_libheif = has_libheif();
    let files = fs::read_dir(fixture("")).unwrap().map(|file| file.unwrap().file_name());
    let names = files.map(|name| name.into_string().unwrap());
    let readable = names.filter(|name| has_libheif || !name.ends_with("heic"));
    let all = Vec::from_iter(readable.map(|name| (name.clone(), read(&fixture(&name)).unwrap())));
    assert!(all.len() > 50);
    all
}

fn quarters<P: Pixel<Subpixel = u8>>(picture: &ImageBuffer<P, Vec<u8>>) -> Vec<u8> {
    let (width, height) = picture.dimensions();
    let middles = [(1, 1), (3, 1), (1, 3), (3, 3)].map(|(x, y)| (x * width / 4, y * height / 4));
    middles.iter().flat_map(|middle| picture[*middle].channels().to_vec()).collect()
}

fn is_near(seen: &[u8], right: &[u8]) -> bool {
    seen.len() == right.len() && seen.iter().zip(right).all(|(a, b)| a.abs_diff(*b) <= 3)
}

#[test]
fn every_kind_of_picture_shows_its_four_quarters() {
    let greys = |levels: [u8; 4]| levels.map(|level| [level; 3]);
    for (name, bytes) in fixtures() {
        let (right, opacity) = match name.split(['-', '.']).next().unwrap() {
            "colour" => (COLOUR, [255; 4]),
            "alpha" => ([[255; 3], [157, 217, 162], COLOUR[2], COLOUR[3]], OPACITY),
            "grey" => (greys([0, 85, 170, 255]), [255; 4]),
            "veil" => (greys([255, 170, 170, 255]), OPACITY),
            "hdr" => (greys([0, 85, 170, 231]), [255; 4]),
            "bits" => (greys([0, 255, 255, 0]), [255; 4]),
            "inks" => (INKS, [255; 4]),
            _ => panic!("{name}"),
        };
        let (colours, alpha) = decode(&bytes).unwrap_or_else(|flaw| panic!("{name} {flaw}"));
        let seen = quarters(&colours);
        assert!(is_near(&seen, right.as_flattened()), "{name}: {seen:?}");
        assert!(is_near(&alpha.as_ref().map_or(vec![255; 4], quarters), &opacity), "{name}");

        let scale = match &name {
            name if name.contains("grid") => 6,
            name if name.contains("large") => 24,
            _ => 1,
        };
        let size = [26 * scale, 42 * scale];
        let header = header(&fixture(&name)).unwrap();
        assert_eq!([header.size, [colours.height() as usize, colours.width() as usize]], [size; 2]);
        assert_eq!(header.colour.has_alpha(), alpha.is_some(), "{name}");
    }
}

#[test]
fn none_decodes_when_cut_short_and_a_wrong_byte_is_at_worst_a_flaw() {
    for (name, bytes) in fixtures() {
        // Half a file may have all the pixels, if the rest is a second frame or a profile.
        let has_more = name.contains("animated") || header(&fixture(&name)).unwrap().has_profile;
        let cut = if has_more { 60 } else { bytes.len() / 2 };
        assert!(decode(&bytes[..cut]).is_err(), "{name}");
        for at in (0..bytes.len()).step_by(bytes.len() / 12) {
            let mut changed = bytes.clone();
            changed[at] ^= 0x21;
            let header = header_from(Cursor::new(&changed), changed.len() as u64);
            if let Some(header) = header.ok().filter(|header| header.pixels() < 100_000)
                && let Ok((colours, _)) = decode(&changed)
            {
                assert_eq!(colours.len() as u64, 3 * header.pixels(), "{name} at {at}");
            }
        }
    }
}

/// The fixture, with `new` written `offset` bytes after each `mark`.
fn patched(name: &str, mark: &[u8], offset: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = read(&fixture(name)).unwrap();
    let starts = Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at..].starts_with(mark)));
    assert!(!starts.is_empty(), "{name}");
    for start in starts {
        bytes[start + mark.len() + offset..][..new.len()].copy_from_slice(new);
    }
    bytes
}

#[test]
fn the_limit_on_pixels_holds_in_every_format() {
    let sides = [20_000u32.to_be_bytes(); 2].concat();
    let tiff_sides = b"\x20\x4E\0\0\x01\x01\x03\0\x01\0\0\0\x20\x4E";
    // A bare header, in which the height takes 18 bits and the width is the same.
    let jxl = [&b"\xFF\x0A"[..], &u32::to_le_bytes(2 << 1 | 19_999 << 3 | 1 << 21 | 3 << 24)];
    for bytes in [
        patched("grey.avif", b"ispe", 4, &sides),
        patched("grey.heic", b"ispe", 4, &sides),
        patched("colour-animated.gif", b"GIF8", 2, b"\x20\x4E\x20\x4E"),
        patched("colour-subsampled.tif", b"\0\x01\x03\0\x01\0\0\0", 0, tiff_sides),
        jxl.concat(),
    ] {
        let flaws =
            [header_from(Cursor::new(&bytes), bytes.len() as u64).err(), decode(&bytes).err()];
        let right = "is 20000 × 20000, and the limit is 250 megapixels";
        assert_eq!(flaws, [right; 2].map(|flaw| Some(flaw.into())));
    }
}

/// Old versions of libheif refuse a file for metadata that describes anything but a plain picture,
/// as newer iPhones' does.
#[test]
fn a_heic_opens_whatever_its_metadata_describes() {
    if has_libheif() {
        let bytes = patched("alpha-orientation-6.heic", b"cdsc", 4, &[0, 99]);
        assert!(is_near(&quarters(&decode(&bytes).unwrap().0)[6..9], &COLOUR[2]));
    }
}

#[test]
fn a_tiff_of_an_unknown_compression_is_named_with_the_remedy() {
    let compression = b"\x03\x01\x03\0\x01\0\0\0";
    let bytes = patched("colour-subsampled.tif", compression, 0, &34925u16.to_le_bytes());
    let right = "is a TIFF with LZMA compression, which lorakiln cannot read; save it as PNG";
    assert_eq!(decode(&bytes).err().unwrap(), right);
}

#[test]
fn a_header_tells_what_the_first_release_made_of_the_picture() {
    for (name, right) in [
        ("colour-cmyk.tif", (false, false)),
        ("bits-group4.tif", (false, false)),
        ("inks.jpg", (false, true)),
        ("inks.tif", (false, true)),
        ("alpha-associated.tif", (false, true)),
        ("colour-palette.tif", (true, false)),
        ("alpha-big-planar-tiled.tif", (true, false)),
        ("colour-animated.gif", (true, false)),
        ("grey.avif", (true, false)),
        ("grey.jxl", (true, false)),
    ] {
        let header = header(&fixture(name)).unwrap();
        assert_eq!((header.is_new, header.is_recoloured), right, "{name}");
    }
}
