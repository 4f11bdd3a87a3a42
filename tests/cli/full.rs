//! Full fine-tunes and DreamBooth, on Doodle's folder.

use std::fs;

use crate::support::*;

const FULL: &str =
    "train --full --model model --data subject --out tuned --resolution 32 --lr 1e-3 --batch 2";
const UNET: &str = "unet/diffusion_pytorch_model.safetensors";

fn weights(place: &Place, model: &str) -> Vec<f32> {
    read(&place.at(model).join(UNET)).into_values().flat_map(|(_, values)| values).collect()
}

#[test]
fn the_result_is_a_whole_model_that_draws_what_the_run_drew() {
    let place = Place::new();
    let flags = "--train-text --set saving.precision=f32 --sample-prompt a+sks --save-every 1 --keep-saves 1 --held-out 0.2";
    let ran = place.run(&format!("{FULL} --steps 3 {flags}")).succeeded();
    let measured: Vec<_> =
        ran.of("held_out").iter().map(|event| event["loss"].as_f64().unwrap()).collect();
    assert!(measured.len() == 4 && measured[0] != measured[3], "{measured:?}");
    let left = [
        "model",
        "subject",
        "tuned",
        "tuned-samples",
        "tuned-step00000002",
        "tuned-step00000003",
        "tuned.journal",
        "tuned.lorakiln.toml",
        "tuned.report.html",
        "tuned.state",
    ];
    assert_eq!(
        (place.names(""), place.names("tuned")),
        (left.map(String::from).into(), place.names("model"))
    );
    for (part, is_trained) in [
        (UNET, true),
        ("text_encoder/model.safetensors", true),
        ("vae/diffusion_pytorch_model.safetensors", false),
    ] {
        let [before, after] = ["model", "tuned"].map(|model| read(&place.at(model).join(part)));
        assert!(before.keys().eq(after.keys()));
        assert!(
            before
                .iter()
                .all(|(key, own)| own.0 == after[key].0 && (own.1 != after[key].1) == is_trained),
            "{part}"
        );
    }
    place.run("sample --model tuned --prompt a+sks --size 32 --out drawn.png").succeeded();
    assert!(place.pixels("drawn.png") == place.pixels("tuned-samples/step00000003-1.png"));

    assert!(place.run(&format!("{FULL} --steps 3 {flags}")).succeeded().steps().is_empty());
    assert!(!place.at("tuned.old-1").exists());
    assert_eq!(place.run(&format!("{FULL} --steps 4 {flags}")).succeeded().steps(), [4]);
    assert!(
        weights(&place, "tuned") != weights(&place, "tuned-step00000003")
            && !place.at("tuned.old-1").exists()
    );
}

#[test]
fn a_vae_that_is_given_beside_the_model_stays_out_of_the_result() {
    let (place, vae) = (Place::new(), "vae/diffusion_pytorch_model.safetensors");
    copy(&place.at("model/vae"), &place.at("model/other"));
    place
        .run(&format!("{FULL} --steps 1 --vae model/other"))
        .succeeded()
        .said("will not hold the VAE");
    assert!(
        fs::read(place.at("tuned").join(vae)).unwrap()
            == fs::read(place.at("model").join(vae)).unwrap()
    );
}

#[test]
fn a_small_card_learns_what_the_cpu_does() {
    let (place, flags) =
        (Place::new(), "--steps 2 --set saving.precision=f32 --set optimizer.epsilon=1e-4");
    if has("vulkan") {
        place.run(&format!("{FULL} {flags}")).succeeded();
        let ran = place.run(
            &format!("{FULL} {flags} --device vulkan --precision f32 --vram 18MiB")
                .replace("tuned", "card"),
        );
        ran.succeeded().said("stream their weights");
        let base = weights(&place, "model");
        let [cpu, card] = ["tuned", "card"].map(|model| {
            Vec::from_iter(weights(&place, model).iter().zip(&base).map(|(own, base)| own - base))
        });
        assert!(distance(&card, &cpu) < 2e-3, "{}", distance(&card, &cpu));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_resumes_after_sigterm_and_after_being_killed() {
    let (place, words) =
        (Place::new(), format!("{FULL} --steps 30 --save-every 10 --optimizer adafactor"));
    place.run(&words.replace("tuned", "unbroken")).succeeded();
    for (signal, step, status) in [("-TERM", 3, Some(130)), ("-KILL", 15, None)] {
        let ran = watch(place.lorakiln(&words), |event, child| {
            if is_step(event, step) {
                std::process::Command::new("kill")
                    .args([signal, &child.id().to_string()])
                    .status()
                    .unwrap();
            }
        });
        assert!(
            status.is_none()
                || place.at(&format!("tuned-step{:08}", ran.steps().last().unwrap())).exists()
        );
        assert!(ran.status == status && (ran.steps()[0] > 3) == status.is_none(), "{}", ran.stderr);
    }
    assert!(place.run(&words).succeeded().steps()[0] > 10);
    assert!(weights(&place, "tuned") == weights(&place, "unbroken"));
}

#[test]
fn class_pictures_are_drawn_once_and_trained_on() {
    let place = Place::new();
    let class = "--class-prompt a+red+star --class-prompt a+blue+ring --class-pictures 15 --class-data class --epochs 1";
    place.run(&format!("plan {} {class}", &TRAIN[6..])).succeeded();
    assert!(!place.at("class").exists());
    let first = place.run(&format!("{TRAIN} {class}")).succeeded();
    first.said("drawing 15 class pictures");
    // The 12 pictures are seen twice, and the class's as often in all.
    assert_eq!((first.steps().len(), place.names("class").len()), (24, 15));

    let lost = place.at("class").join(&place.names("class")[3]);
    let bytes = fs::read(&lost).and_then(|bytes| fs::remove_file(&lost).map(|()| bytes)).unwrap();
    copy(&place.at("subject/00.png"), &place.at("class/mine.png"));
    let second = place.run(&format!("{FULL} {class} --prior-weight 0")).succeeded();
    second.said("drawing 1 class pictures");
    second.said("1 pictures in `class` are not this run's class pictures");
    assert_eq!(fs::read(&lost).unwrap(), bytes);
    let loss = |ran: &Ran| ran.of("step")[0]["loss"].as_f64().unwrap();
    assert!(loss(&second) < loss(&first));

    fs::write(&lost, &bytes[..50]).unwrap();
    place.run(&format!("{TRAIN} {class}")).said("delete it, and it will be drawn again");
}

#[test]
fn what_cannot_work_is_refused_before_any_step() {
    let place = Place::new();
    for (from, to, cause) in [
        ("tuned", "tuned.safetensors", "the model is a folder"),
        ("tuned", "model", "is also an input"),
        ("tuned", "subject", "holds files that are not a model"),
        ("--full", "--full --dora", "--dora is not for a full fine-tune"),
        ("--full", "--full --quantize nf4", "--quantize is not for a full fine-tune"),
        ("--full", "--full --bf16-weights --ema 0.9", "--ema is not for bf16 weights"),
        ("--full", "--bf16-weights", "--bf16-weights is not for a LoRA"),
        ("--full", "--class-pictures 5", "without --class-prompt"),
        ("--full", "--class-prompt a --reg-data subject", "--reg-data is not for"),
    ] {
        let ran = place.run(&FULL.replace(from, to));
        ran.said(cause);
        assert_eq!((ran.status, place.names("").len()), (Some(2), 2), "{to}");
    }
}
