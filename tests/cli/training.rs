//! What a run learns, reads and writes.

use std::fs;

use image::{Rgb, RgbImage};

use crate::support::*;

#[test]
fn the_demo_learns_a_face_that_the_base_model_cannot_draw() {
    let place = Place::new();
    place.run("demo --out shown").succeeded();
    let sheet = image::open(place.at("shown/before-after.png")).unwrap().into_rgb8();
    let is_face = |column: u32, row: u32| {
        let share = |colour: [i32; 3]| {
            let near = |pixel: &Rgb<u8>| {
                pixel
                    .0
                    .iter()
                    .zip(colour)
                    .all(|(own, wanted)| (i32::from(*own) - wanted).abs() < 70)
            };
            (0..128 * 128)
                .filter(|i| near(sheet.get_pixel(128 * column + i % 128, 128 * row + i / 128)))
                .count() as f32
                / 16384.0
        };
        // Yellow skin, a red mouth and black eyes.
        share([250, 220, 50]) > 0.12 && share([220, 40, 40]) > 0.015 && share([20, 20, 20]) > 0.005
    };
    assert_eq!([0, 1].map(|row| (0..4).filter(|column| is_face(*column, row)).count()), [0, 4]);

    let words = "sample --model model --lora shown/sks.safetensors --prompt a+sks+on+a+green+background --out one.png";
    place.run(words).succeeded();
    assert_eq!(
        image::open(place.at("one.png")).unwrap().into_rgb8(),
        image::imageops::crop_imm(&sheet, 0, 128, 128, 128).to_image()
    );
}

#[test]
fn the_lora_has_kohyas_keys_and_metadata_and_saves_and_samples_come_when_due() {
    let place = Place::new();
    let ran = place.run(&format!("{TRAIN} --steps 5 --alpha 1 --trigger zwx --save-every 2 --sample-prompt a+sks --sample-every 4")).succeeded();
    assert_eq!(ran.steps(), [1, 2, 3, 4, 5]);
    assert_eq!(
        *ran.events.last().unwrap(),
        serde_json::json!({"event": "done", "steps": 5, "device": "cpu", "peak_vram_bytes": 0})
    );
    let saved: Vec<_> = ran
        .of("saved")
        .iter()
        .map(|event| event["path"].as_str().unwrap().replace('\\', "/"))
        .collect();
    let samples = [0, 4, 5].map(|step| format!("lora-samples/step0000000{step}-1.png"));
    assert_eq!(
        saved,
        [
            &samples[0],
            "lora-step00000002.safetensors",
            "lora-step00000004.safetensors",
            &samples[1],
            &samples[2],
            "lora-step00000005.safetensors",
            "lora.safetensors"
        ]
    );

    let (ours, theirs) = (
        read(&place.at("lora.safetensors")),
        read(&project("tests/fixtures/replay/lora.safetensors")),
    );
    assert!(ours.keys().eq(theirs.keys()));
    let module = "lora_unet_mid_block_attentions_0_proj_in";
    assert_eq!(
        ["lora_down.weight", "lora_up.weight"].map(|key| &ours[&format!("{module}.{key}")].0[..]),
        [[2, 96, 1, 1], [96, 2, 1, 1]]
    );
    assert_eq!(ours[&format!("{module}.alpha")], (vec![], vec![1.0]));
    let said = metadata(&place.at("lora.safetensors"));
    for (key, value) in [
        ("ss_network_module", "networks.lora"),
        ("ss_network_dim", "2"),
        ("ss_network_alpha", "1.0"),
        ("ss_base_model_version", "sd_v1"),
        ("ss_resolution", "(32, 32)"),
        ("ss_dataset_dirs", r#"{"subject":{"img_count":12,"n_repeats":1}}"#),
        ("modelspec.architecture", "stable-diffusion-v1/lora"),
        ("modelspec.trigger_phrase", "zwx"),
    ] {
        assert_eq!(said[key], value);
    }
    assert!(said["ss_tag_frequency"].contains(r#""zwx":12"#));
}

#[test]
fn a_seed_repeats_exactly_and_an_earlier_lora_is_never_lost() {
    let place = Place::new();
    let train = |flags: &str| place.run(&format!("{TRAIN} {flags}")).succeeded();
    train("--steps 3");
    let first = place.changes("lora.safetensors");
    assert!(train("--steps 3").steps().is_empty());
    assert!(!place.at("lora.old-1.safetensors").exists());

    assert_eq!(train("--steps 5").steps(), [4, 5]);
    assert_eq!(place.changes("lora-step00000003.safetensors"), first);
    train("--steps 3 --seed 1")
        .said("starting afresh, as the run in `lora.state` differs in --seed and --steps");
    assert!(
        distance(&place.changes("lora.safetensors"), &first) > 0.5
            && place.at("lora.old-1.state").exists()
    );
    train("--steps 3");
    assert_eq!(place.changes("lora.safetensors"), first);
}

#[test]
fn the_cache_follows_content_model_and_settings() {
    let place = Place::new();
    let encoded = |flags: &str| {
        let mut command = place.lorakiln(&format!(
            "train --model model --data subject --out lora.safetensors --steps 1 {flags}"
        ));
        command.env("LORAKILN_CACHE", place.at("cache"));
        fs::remove_file(place.at("lora.state")).ok();
        let ran = watch(command, |_, _| ()).succeeded();
        let count = |task: &str| {
            ran.stderr
                .lines()
                .filter_map(|line| line.strip_prefix(task)?.split('/').nth(1))
                .next_back()
                .map_or(0, |all| all.parse().unwrap())
        };
        [count("encoding captions"), count("encoding pictures")]
    };
    assert_eq!(encoded("--resolution 32"), [4, 12]);
    fs::rename(place.at("subject/00.png"), place.at("subject/00.jpg")).unwrap();
    assert_eq!(encoded("--resolution 32"), [0, 0]);
    RgbImage::new(40, 40).save(place.at("subject/01.png")).unwrap();
    fs::write(place.at("subject/02.txt"), "a new caption").unwrap();
    assert_eq!(encoded("--resolution 32"), [1, 1]);
    assert_eq!(encoded("--resolution 48"), [0, 12]);

    let vae = place.at("model/vae/diffusion_pytorch_model.safetensors");
    let mut weights = read(&vae);
    weights.get_mut("encoder.conv_in.bias").unwrap().1[0] += 0.1;
    write(&vae, &weights);
    assert_eq!(encoded("--resolution 48"), [0, 12]);
    fs::read_dir(place.at("cache/encodings-1"))
        .unwrap()
        .for_each(|entry| fs::write(entry.unwrap().path(), [0; 64]).unwrap());
    assert_eq!(encoded("--resolution 48"), [5, 12]);
}

#[test]
fn an_untidy_folder_is_read_and_nothing_is_left_out_silently() {
    let place = Place::new();
    fs::create_dir_all(place.at("mixed/3_a red star")).unwrap();
    for (name, width, height) in [
        ("wide.JPG", 90, 40),
        ("tall å.webp", 40, 90),
        ("3_a red star/old.bmp", 50, 50),
        ("cut.png", 99, 99),
    ] {
        RgbImage::from_fn(width, height, |x, y| Rgb([(x * y) as u8, y as u8, 0]))
            .save(place.at("mixed").join(name))
            .unwrap();
    }
    let cut = fs::read(place.at("mixed/cut.png")).unwrap();
    for (name, bytes) in [
        ("cut.png", &cut[..cut.len() / 2]),
        ("phone.heic", b"ftypheic"),
        (".DS_Store", b""),
        ("wide.TXT", "star ".repeat(90).as_bytes()),
    ] {
        fs::write(place.at("mixed").join(name), bytes).unwrap();
    }
    let ran = place.run("train --model model --data mixed --out lora.safetensors --resolution 64 --epochs 2 --batch 2").succeeded();
    for text in [
        "cut.png`, which is damaged",
        "phone.heic`, which is not a JPEG",
        "pictures have no caption",
        "only the first 75 tokens",
        "3 pictures in 3 buckets",
    ] {
        ran.said(text);
    }
    assert!(ran.steps().len() == 6 && !ran.stderr.contains("DS_Store"));
    assert!(
        metadata(&place.at("lora.safetensors"))["ss_tag_frequency"].contains(r#"{"a red star":1}"#)
    );
}

/// The fixtures are from `train` with these flags, stopped after its third step and then finished.
#[test]
fn files_of_format_version_1_still_open() {
    let place = Place::new();
    copy(&project("tests/fixtures/version-1"), &place.at(""));
    let ran = place.run("train --model model --data subject --out run.safetensors --resolution 32 --rank 1 --lr 1e-3 --steps 6").succeeded();
    assert_eq!(ran.steps(), [4, 5, 6]);
    assert!(
        distance(&place.changes("run.safetensors"), &place.changes("finished.safetensors")) < 0.02
    );
    place.run("sample --model model --lora finished.safetensors --prompt a+sks --size 48x32 --out x.png").succeeded();
    assert_eq!(image::image_dimensions(place.at("x.png")).unwrap(), (48, 32));
}

#[test]
fn plan_answers_for_a_card_that_is_not_there_and_writes_nothing() {
    let place = Place::new();
    let plan = |vram: &str| {
        let mut command = place.lorakiln(&format!("plan --model model --data subject --resolution 512 --batch 4 --device auto --vram {vram}"));
        command.env("VK_DRIVER_FILES", "none");
        watch(command, |_, _| ()).succeeded().of("plan")[0].clone()
    };
    let (roomy, tight) = (plan("64GiB"), plan("28MiB"));
    assert!(roomy["device"] != "cpu" && roomy["micro_batch"] == 4 && roomy["steps"] == 300);
    assert!(tight["device"] != "cpu" && tight["micro_batch"] == 1 && tight["batch"] == 4);
    assert!(tight["vram_bytes"].as_u64().unwrap() <= 28 << 20);
    assert!(tight["description"].to_string().contains("times as fast"));
    assert_eq!(plan("1MiB")["device"], "cpu");
    assert_eq!(fs::read_dir(place.at("")).unwrap().count(), 2);
}

#[test]
fn bench_reports_time_and_memory() {
    let peak = |tokens: u32| {
        let timing = Place::new()
            .run(&format!("bench attention {tokens}"))
            .succeeded()
            .events
            .pop()
            .unwrap();
        assert!(timing["seconds_per_step"].is_f64() && timing["peak_vram_bytes"] == 0);
        timing["peak_tensor_bytes"].as_u64().unwrap()
    };
    assert_eq!(peak(1024), 2 * peak(512));
}
