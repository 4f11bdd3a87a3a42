//! Runs from configs, and what their settings do.

use std::fs;

use image::{GrayImage, Luma, imageops};

use crate::families::with_families;
use crate::support::*;

#[test]
fn each_kind_of_config_trains_given_only_paths_resolution_and_length() {
    let place = with_families();
    copy(&project("tests/fixtures/configs"), &place.at(""));
    fs::create_dir_all(place.at("class/faces"))
        .and_then(|()| fs::copy(place.at("subject/00.png"), place.at("class/faces/0.png")))
        .unwrap();
    let train =
        |words: &str| place.run(&format!("train {words} --resolution 32 --steps 3")).succeeded();

    let ran = train("kohya.toml --model sd2 --data subject");
    ran.said("3 steps of batch 2 (the config's 1 times 2 accumulated), which is");
    ran.said(", with adamw8bit. It ");
    assert_eq!(
        metadata(&place.at("made/here/mine.safetensors"))["ss_training_comment"],
        "a comment"
    );
    assert!(
        !ran.stderr.contains("a-secret")
            && !fs::read_to_string(place.at("made/here/mine.lorakiln.toml"))
                .unwrap()
                .contains("secret")
    );
    // The printed config is the same run.
    place.run("train made/here/mine.lorakiln.toml").succeeded().said("Already finished");

    train("datasets.toml --model model --out sets.safetensors")
        .said("25 pictures in 1 bucket, at 32 px; 1 of them for regularization");
    train("gui.json --model flux --data subject --out gui.safetensors").said("quantized to int8");
    assert_eq!(
        image::image_dimensions(place.at("gui-samples/step00000003-1.png")).unwrap(),
        (32, 48)
    );
    assert!(
        read(&place.at("gui.safetensors"))
            .keys()
            .all(|key| key.starts_with("lora_unet_single_blocks"))
    );

    train("toolkit.yaml --model sdxl --data subject");
    let saves = ["", "-step00000001", "-step00000002"]
        .map(|end| place.at(&format!("results/face/face{end}.safetensors")).exists());
    assert_eq!(saves, [true, false, true]);
    assert_eq!(
        image::image_dimensions(place.at("results/face/face-samples/step00000000-2.png")).unwrap(),
        (48, 32)
    );

    let flags = "--pretrained_model_name_or_path=model --train_data_dir subject --output_name flags --network_module networks.lora";
    train(&format!("{flags} --learning_rate 1e-3 --network_train_text_encoder_only --xformers"))
        .said("needless here");
    assert!(read(&place.at("flags.safetensors")).keys().all(|key| key.starts_with("lora_te_")));
}

#[test]
fn masks_and_the_priors_weight_scale_the_loss_and_an_edited_mask_is_read_again() {
    let place = Place::new();
    let loss = |flags: &str| {
        fs::remove_file(place.at("lora.state")).ok();
        let ran = place
            .run(&format!("{} --steps 1 {flags}", TRAIN.replace("--batch 2", "--batch 24")))
            .succeeded();
        ran.of("step")[0]["loss"].as_f64().unwrap()
    };
    let plain = loss("");
    fs::create_dir(place.at("masks")).unwrap();
    for shade in [51, 102] {
        (0..12).for_each(|own| {
            GrayImage::from_pixel(8, 8, Luma([shade]))
                .save(place.at(&format!("masks/{own:02}.png")))
                .unwrap()
        });
        assert!((loss("--masks masks") / plain - f64::from(shade) / 255.0).abs() < 1e-4);
    }
    copy(&place.at("subject"), &place.at("class"));
    let [none, once, twice] =
        [0, 1, 2].map(|weight| loss(&format!("--reg-data class --set loss.prior_weight={weight}")));
    assert!(once > 1.2 * none && ((twice - once) / (once - none) - 1.0).abs() < 1e-4);
}

#[test]
fn flips_and_dropped_captions_train_on_just_those_pictures_and_captions() {
    let place = Place::new();
    let losses = |data: &str, flags: &str| -> Vec<_> {
        fs::remove_file(place.at("lora.state")).ok();
        // At this rate the LoRA stays too small to change a loss.
        let words = "train --model model --out lora.safetensors --resolution 32 --steps 12 --lr 1e-30 --set saving.precision=f32";
        let ran = place.run(&format!("{words} --data {data} {flags}")).succeeded();
        ran.of("step").iter().map(|step| step["loss"].as_f64().unwrap()).collect()
    };
    let picture =
        image::open(place.at("subject/00.png")).unwrap().crop_imm(20, 30, 32, 32).into_rgb8();
    for (folder, picture) in
        [("one", picture.clone()), ("mirrored", imageops::flip_horizontal(&picture))]
    {
        fs::create_dir(place.at(folder)).unwrap();
        picture.save(place.at(folder).join("0.png")).unwrap();
    }
    let plain = losses("one", "--caption a+star,+red");
    for (flags, other) in [
        ("--flip", losses("mirrored", "--caption a+star,+red")),
        ("--caption-dropout 0.5", losses("one", "")),
        ("--shuffle-tags", losses("one", "--caption red,+a+star")),
    ] {
        let mixed = losses("one", &format!("--caption a+star,+red {flags}"));
        let count = |of: &[f64]| mixed.iter().zip(of).filter(|(a, b)| a == b).count();
        assert!(
            count(&plain) > 0 && count(&other) > 0 && count(&plain) + count(&other) == 12,
            "{flags}"
        );
    }
}

#[test]
fn the_held_out_loss_has_fixed_noise_falls_and_is_logged() {
    let place = Place::new();
    let measured = |flags: &str| -> Vec<_> {
        let ran = place
            .run(&format!("{TRAIN} --held-out 0.25 --set held_out.every=20 --log logs {flags}"))
            .succeeded();
        ran.said("9 pictures in 1 bucket, at 32 px; 3 more held out");
        ran.of("held_out")
            .iter()
            .map(|own| (own["step"].as_u64().unwrap(), own["loss"].as_f64().unwrap()))
            .collect()
    };
    let all = measured("--steps 40");
    assert!(matches!(all[..], [(0, first), (20, _), (40, last)] if last < 0.9 * first), "{all:?}");
    assert_eq!(measured("--steps 1 --text-lora --noise-offset 0.5")[0], all[0]);
    let logs = fs::read_dir(place.at("logs"))
        .unwrap()
        .flat_map(|run| fs::read_dir(run.unwrap().path()).unwrap());
    let bytes: Vec<_> = logs.flat_map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    let count = |tag: &[u8]| bytes.windows(tag.len()).filter(|own| *own == tag).count();
    assert_eq!([count(b"loss/current"), count(b"loss/held_out")], [41, 5]);
}

#[test]
fn only_a_runs_own_saves_are_removed_and_an_edited_config_is_kept() {
    let place = Place::new();
    fs::write(place.at("lora-000001.safetensors"), "another's").unwrap();
    let words = format!("{TRAIN} --set saving.every_epochs=1 --keep-saves 2");
    place.run(&format!("{words} --epochs 5")).succeeded();
    let exists = ["000001", "000001.old-1", "000002", "000003", "000004"]
        .map(|name| place.at(&format!("lora-{name}.safetensors")).exists());
    assert_eq!(exists, [false, true, false, true, true]);
    edit(&place.at("lora.lorakiln.toml"), "epochs = 5", "epochs = 6 # one more");
    assert_eq!(place.run("train lora.lorakiln.toml").succeeded().steps()[0], 31);
    assert!(
        fs::read_to_string(place.at("lora.lorakiln.old-1.toml")).unwrap().contains("# one more")
    );
    place
        .run(&format!("{words} --epochs 6 --min-snr 5 --flip"))
        .succeeded()
        .said("differs in loss.min_snr and pictures.flip");
}

#[test]
fn a_run_whose_saves_no_disk_could_hold_does_not_start() {
    let ran = Place::new().run(&format!("{TRAIN} --steps 1000000000 --save-every 1"));
    assert!(
        ran.status == Some(2)
            && ran
                .events
                .iter()
                .all(|event| event["event"] == "error" || event["event"] == "notice")
    );
    ran.said("free, and the run's files will take");
}

/// The fixtures are from `train` with this config, stopped after its third step and then finished.
#[test]
fn a_state_of_format_version_2_still_opens() {
    let place = Place::new();
    copy(&project("tests/fixtures/version-2"), &place.at(""));
    copy(&project("tests/fixtures/configs/version-1.toml"), &place.at("run.toml"));
    assert_eq!(place.run("train run.toml").succeeded().steps(), [4, 5, 6]);
    assert!(
        distance(&place.changes("run.safetensors"), &place.changes("finished.safetensors")) < 0.02
    );
}

/// The fixtures are from `train` with this config, stopped after its second step, continued with
/// another batch up to its third, and then finished.
#[test]
fn a_state_of_format_version_3_still_opens() {
    let place = Place::new();
    copy(&project("tests/fixtures/version-3"), &place.at(""));
    for extension in ["png", "txt"] {
        let [from, to] = ["00", "zz"].map(|name| place.at(&format!("subject/{name}.{extension}")));
        fs::rename(from, to).unwrap();
    }
    place
        .run("sample --model model --lora run.state --prompt a --size 32 --steps 1 --out x.png")
        .succeeded();
    let ran = place.run("train run.toml").succeeded();
    assert_eq!(ran.steps(), [4, 5, 6, 7, 8, 9]);
    assert!(
        distance(&place.changes("run.safetensors"), &place.changes("finished.safetensors")) < 0.02
    );
    assert!(
        metadata(&place.at("run.safetensors"))["lorakiln_changes"].contains("--batch from 2 to 3")
    );
    assert!(!ran.stderr.contains("otherwise"), "{}", ran.stderr);
}
