//! `singan train` and `singan sample`.

use std::fs;

use image::{Rgb, RgbImage};

use crate::support::*;

/// Three scales, of three steps each.
const WORDS: &str = "singan train waves.png --out waves.safetensors --steps 3";

fn place() -> Place {
    let place = Place::new();
    let colour =
        |x: u32, y: u32| Rgb([x * 6, y * 7, (x + 2 * y) % 5 * 60].map(|value| value as u8));
    RgbImage::from_fn(40, 36, colour).save(place.at("waves.png")).unwrap();
    place
}

fn drawn(place: &Place, file: &str, flags: &str) -> RgbImage {
    place.run(&format!("singan sample {file} --out drawn.png {flags}")).succeeded();
    image::open(place.at("drawn.png")).unwrap().into_rgb8()
}

#[test]
fn a_run_trains_each_scale_and_its_file_draws_at_any_size() {
    let place = place();
    let ran = place.run(WORDS).succeeded();
    assert!(ran.steps().into_iter().eq(1..=9));
    let scales = ran.of("step").into_iter().map(|step| step["scale"].as_u64().unwrap());
    assert!(scales.eq([0, 0, 0, 1, 1, 1, 2, 2, 2]));
    assert_eq!(place.names("waves-samples").len(), 6);
    place.run(WORDS).succeeded().said("Already finished");
    assert!(
        place.run("inspect waves.safetensors").succeeded().events[0].to_string().contains("SinGAN")
    );

    let drawn = |flags: &str| drawn(&place, "waves.safetensors", flags);
    let first = drawn("");
    assert_eq!(first.dimensions(), (40, 36));
    assert_eq!(first, drawn("--seed 0"));
    assert_ne!(first, drawn("--seed 1"));
    assert_eq!(drawn("--size 90x20").dimensions(), (90, 20));

    // An input gives the layout, where the learned picture would otherwise.
    assert_eq!(drawn("--from-scale 2"), drawn("--from-scale 2 --input waves.png"));
    RgbImage::from_pixel(40, 36, Rgb([255; 3])).save(place.at("white.png")).unwrap();
    let brightness = |image: RgbImage| image.iter().map(|value| u32::from(*value)).sum::<u32>();
    assert!(
        brightness(drawn("--from-scale 2 --input white.png")) > brightness(drawn("--from-scale 2"))
    );
}

#[cfg(target_os = "linux")]
#[test]
fn an_interrupted_run_and_a_killed_worker_end_with_the_same_file() {
    use crate::supervision::{children, signal};

    let words = WORDS.replace("--steps 3", "--steps 8");
    let calm = place();
    calm.run(&words).succeeded();

    let place = place();
    let stopped = watch(place.lorakiln(&words), |event, child| {
        if is_step(event, 3) {
            signal("INT", child.id());
        }
    });
    assert_eq!(stopped.status, Some(130));
    let resumed = watch(place.lorakiln(&words), |event, child| {
        if is_step(event, 14) {
            signal("KILL", children(child.id())[0]);
        }
    });
    let resumed = resumed.succeeded();
    resumed.said("the worker ended unexpectedly");
    assert!(stopped.steps().into_iter().chain(resumed.steps()).eq(1..=24));
    assert_eq!(read(&place.at("waves.safetensors")), read(&calm.at("waves.safetensors")));
}

#[test]
fn a_card_that_is_too_small_leaves_the_run_to_the_cpu() {
    if !has("webgpu") {
        return;
    }
    let ran = place().run(&format!("{WORDS} --device webgpu --vram 17MiB")).succeeded();
    assert_eq!(ran.of("done")[0]["device"], "cpu");
}

#[test]
fn other_settings_never_replace_a_stored_run_unasked() {
    let place = place();
    place.run(WORDS).succeeded();
    let first = fs::read(place.at("waves.safetensors")).unwrap();
    let refused = place.run(&format!("{WORDS} --seed 1"));
    assert_eq!(refused.status, Some(2));
    refused.said("is of a run with --seed 0");
    assert_eq!(
        place.run(&format!("{} --steps 1", TRAIN.replace("lora.", "waves."))).status,
        Some(2)
    );
    assert_eq!(fs::read(place.at("waves.safetensors")).unwrap(), first);

    place.run(&format!("{WORDS} --seed 1 --restart")).succeeded().said("is kept as");
    assert_eq!(place.contents("").values().filter(|bytes| **bytes == first).count(), 1);
}

#[test]
fn a_run_whose_name_is_taken_halfway_leaves_the_other_runs_files_alone() {
    let place = place();
    let other = project("tests/fixtures/singan/version-1");
    let names = ["waves.state", "waves.safetensors"];
    let mut command = place.lorakiln(&WORDS.replace("--steps 3", "--steps 8"));
    command.env("LORAKILN_CACHE", place.at("cache"));
    let ran = watch(command, |event, _| {
        if is_step(event, 2) {
            names.iter().for_each(|name| _ = fs::copy(other.join(name), place.at(name)).unwrap());
        }
    });
    let ran = ran.succeeded();
    ran.said("now belongs to another run");
    for name in names {
        assert!(fs::read(place.at(name)).unwrap() == fs::read(other.join(name)).unwrap(), "{name}");
    }
    let saved = ran.of("saved").last().unwrap()["path"].as_str().unwrap().to_owned();
    assert!(saved.starts_with(place.at("cache").to_str().unwrap()), "{saved}");
    assert_eq!(drawn(&place, &saved, "").dimensions(), (40, 36));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let place = place();
    copy(
        &project("tests/fixtures/singan/version-1/waves.safetensors"),
        &place.at("stored.safetensors"),
    );
    RgbImage::new(200, 8).save(place.at("strip.png")).unwrap();
    fs::write(place.at("text.png"), "no picture").unwrap();
    for (words, cause) in [
        ("train strip.png --out a.safetensors", "no side may be under 12"),
        ("train text.png --out a.safetensors", "text.png"),
        ("train waves.png --out a.png", "end it in .safetensors"),
        ("train waves.png --out a.safetensors --steps 0", "--steps"),
        ("train waves.png --out a.safetensors --max-size 5000", "--max-size"),
        ("train waves.png --out a.safetensors --precision f16", "only in f32"),
        ("sample model/unet/diffusion_pytorch_model.safetensors --out a.png", "is not a SinGAN"),
        ("sample stored.safetensors --out a.png --from-scale 7", "--from-scale"),
        ("sample stored.safetensors --out a.png --size 9000x20", "--size"),
        ("sample stored.safetensors --out waves.png --input waves.png", "waves.png"),
    ] {
        let ran = place.run(&format!("singan {words}"));
        assert_eq!(ran.status, Some(2), "{words}");
        ran.said(cause);
    }
    assert!(!place.names("").iter().any(|name| name.starts_with("a.")));
}

/// The run was stopped within the second of its two scales.
#[test]
fn a_file_and_a_half_done_run_of_version_1_still_open() {
    let place = Place::new();
    copy(&project("tests/fixtures/singan/version-1"), &place.at(""));
    let assert_draws = |name: &str| {
        let expected = image::open(place.at(name)).unwrap().into_rgb8();
        let drawn = drawn(&place, "waves.safetensors", "");
        assert_eq!(drawn.dimensions(), expected.dimensions());
        assert!(drawn.iter().zip(expected.iter()).all(|(a, b)| a.abs_diff(*b) <= 3), "{name}");
    };
    assert_draws("half.png");
    let ran = place.run("singan train waves.png --out waves.safetensors --steps 10").succeeded();
    assert!(ran.steps()[0] > 11 && ran.steps().last() == Some(&20));
    assert_draws("whole.png");
}
