//! Pictures in the formats that phones, browsers and editors write.

use std::fs;
use std::io::Write;

use crate::support::*;

const SAMPLES: [&str; 4] = ["IMG_0001.HEIC", "b.avif", "c.jxl", "d.gif"];

fn place_with_samples() -> Place {
    let place = Place::new();
    copy(&project("tests/fixtures/formats"), &place.at("d"));
    place
}

fn pixels(place: &Place, name: &str) -> Vec<u8> {
    image::open(place.at(name)).unwrap_or_else(|error| panic!("{name}: {error}")).into_bytes()
}

fn mean_difference(a: &[u8], b: &[u8]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| f64::from(a.abs_diff(*b))).sum::<f64>() / a.len() as f64
}

#[test]
fn each_format_serves_as_a_picture_and_as_a_mask_under_any_name() {
    let place = place_with_samples();
    fs::create_dir(place.at("masks")).unwrap();
    fs::copy(place.at("d/right.png"), place.at("masks/right.png")).unwrap();
    for (index, name) in SAMPLES.iter().enumerate() {
        let sample = place.at("d").join(name);
        fs::copy(&sample, place.at(&format!("d/{index}.jpg"))).unwrap();
        let mask = place.at(&format!("masks/{index}")).with_extension(sample.extension().unwrap());
        fs::copy(&sample, mask).unwrap();
    }
    let ran = place.run("data d --masks masks --resolution 64 --export seen").succeeded();
    let lacks_libheif = !place.at("seen/IMG_0001.HEIC.png").exists();
    if lacks_libheif {
        assert!(std::env::var_os("LORAKILN_REQUIRE_LIBHEIF").is_none(), "{:?}", ran.events);
        // Written past the test harness, which would swallow it.
        writeln!(std::io::stderr(), "\n*** NO LIBHEIF: HEIC WAS NOT TESTED. ***\n").unwrap();
    }
    for (index, name) in SAMPLES.iter().enumerate().skip(lacks_libheif.into()) {
        for (seen, right) in [
            (format!("seen/{name}.png"), "seen/right.png.png"),
            (format!("seen/{index}.jpg.png"), "seen/right.png.png"),
            (format!("seen/{index}.jpg.mask.png"), "seen/right.png.mask.png"),
        ] {
            let difference = mean_difference(&pixels(&place, &seen), &pixels(&place, right));
            assert!(difference < 2.5, "{seen}: {difference}");
        }
    }
}

#[test]
fn without_libheif_a_heic_is_named_with_the_remedy_and_the_rest_are_trained() {
    let place = place_with_samples();
    let words = "train --model model --data d --out lora.safetensors --resolution 32 --steps 1";
    let mut command = place.lorakiln(words);
    command.env("LORAKILN_LIBHEIF", "no-such-library");
    let ran = watch(command, |_, _| ()).succeeded();
    ran.said(
        "IMG_0001.HEIC`, which is a HEIC picture, and `no-such-library`, which LORAKILN_LIBHEIF",
    );
    ran.said("give the path of libheif's library, or save it as JPEG");
    ran.said("4 pictures in");
}
