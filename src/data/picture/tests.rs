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
    let exif =
        b"\xFF\xE1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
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
    let bytes =
        encoded(RgbaImage::from_fn(2, 1, |x, _| Rgba([0, 0, 0, 255 * x as u8])), ImageFormat::Png);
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
