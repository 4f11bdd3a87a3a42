//! Compares the forecast of a picture's memory with what loading it allocates.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use image::codecs::png::PngEncoder;
use image::{ColorType, DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage};

use super::depth::DepthFile;
use super::{Item, Mask, picture};
use crate::config::Pictures;
use crate::testing::peak_memory;

/// The forecast over the true peak, for the picture at `path` once it is `shrunk` so many times.
fn forecast_over_peak(path: &Path, mask: Option<Mask>, shrunk: usize) -> f64 {
    let header = picture::header(path).unwrap();
    let scaled = header.size.map(|side| side / shrunk);
    let mut item = Item {
        path: path.into(),
        size: header.size,
        scaled,
        bucket: scaled,
        digest: blake3::hash(&fs::read(path).unwrap()).into(),
        mask: mask.map(Box::new),
        ..Item::default()
    };
    item.forecast_decoding(&header);

    let peak = peak_memory(|| {
        let _loaded = item.load(item.centre_crop()).unwrap();
        item.load_depth(item.centre_crop()).unwrap();
    });
    item.loading_bytes() as f64 / peak as f64
}

fn photograph(colour: ColorType, format: ImageFormat) -> Vec<u8> {
    let ramp = RgbImage::from_fn(1200, 900, |x, y| Rgb([(x / 5) as u8, (y / 4) as u8, 99]));
    let ramp = DynamicImage::from(ramp);
    let picture: DynamicImage = match colour {
        ColorType::L8 => ramp.to_luma8().into(),
        ColorType::L16 => ramp.to_luma16().into(),
        ColorType::Rgba8 => ramp.to_rgba8().into(),
        ColorType::Rgba16 => ramp.to_rgba16().into(),
        _ => ramp,
    };
    let mut bytes = Cursor::new(Vec::new());
    picture.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[test]
fn the_forecast_is_never_below_the_peak_and_close_above_it() {
    use ColorType::*;
    use ImageFormat::*;

    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, bytes: &[u8]| {
        let path = folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    };
    let check = |name: &str, bytes: &[u8], mask: Option<Mask>, shrunk: usize, most: f64| {
        let ratio = forecast_over_peak(&file(name, bytes), mask, shrunk);
        assert!((1.0..most).contains(&ratio), "{name}: {ratio}");
    };

    let jpeg = photograph(Rgb8, Jpeg);
    check("plain", &jpeg, None, 30, 1.3);
    check("halved", &jpeg, None, 2, 1.3);
    let exif =
        b"\xFF\xE1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    check("rotated", &[&jpeg[..2], exif, &jpeg[2..]].concat(), None, 30, 1.3);
    check("grey", &photograph(L8, Jpeg), None, 30, 1.3);
    check("alpha", &photograph(Rgba8, Png), Some(Mask::Alpha), 30, 1.3);
    check("deep", &photograph(Rgba16, Png), None, 30, 1.3);
    check("bmp", &photograph(Rgb8, Bmp), None, 30, 1.3);
    // These formats' headers leave more open.
    check("webp", &photograph(Rgb8, WebP), None, 30, 1.8);
    check("tiff", &photograph(Rgb8, Tiff), None, 30, 1.8);
    let mut gif = Cursor::new(Vec::new());
    RgbImage::new(1200, 900).write_to(&mut gif, Gif).unwrap();
    check("gif", gif.get_ref(), None, 30, 1.8);
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/pictures");
    check("jxl", &fs::read(fixtures.join("colour-large.jxl")).unwrap(), None, 24, 2.5);

    let mut profiled = Vec::new();
    let mut encoder = PngEncoder::new(&mut profiled);
    encoder.set_icc_profile(moxcms::ColorProfile::new_display_p3().encode().unwrap()).unwrap();
    RgbImage::new(1200, 900).write_with_encoder(encoder).unwrap();
    check("profiled", &profiled, None, 30, 1.5);

    let mask = photograph(Rgba8, Png);
    let mask = Mask::File(file("mask", &mask), blake3::hash(&mask).into());
    check("masked", &jpeg, Some(mask), 30, 1.3);
    let map = photograph(L16, Png);
    let mut depth = DepthFile::new(file("map", &map), &Pictures::default());
    depth.range = [0.0, f32::MAX];
    depth.digest = depth.hash(&map);
    check("with depth", &jpeg, Some(Mask::Depth(depth)), 30, 1.3);
}
