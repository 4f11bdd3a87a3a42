//! Bad input ends with status 2, the file, the cause and the remedy.

use std::fs;

use crate::support::*;

#[track_caller]
fn refused(place: &Place, words: &str, cause: &str, remedy: &str) {
    let ran = place.run(words);
    let last: Vec<_> = ran.stderr.lines().skip_while(|line| !line.starts_with("error:")).collect();
    assert_eq!(
        (ran.status, last.join("\n")),
        (Some(2), format!("error: {cause}\n help: {remedy}"))
    );
    assert!(
        ["lora.safetensors", "lora.state", "lora.lock"].iter().all(|name| !place.at(name).exists())
    );
}

fn with(flag: &str, value: &str) -> String {
    let others: Vec<_> =
        TRAIN.split(" --").filter(|pair| !pair.starts_with(&format!("{flag} "))).collect();
    format!("{} --steps 2 --{flag} {value}", others.join(" --"))
}

#[test]
fn models_that_are_missing_truncated_or_unsupported() {
    let place = Place::new();
    let whole = fs::read(place.at("model/vae/diffusion_pytorch_model.safetensors")).unwrap();
    let again = "the download probably stopped early; fetch this file again";
    let truncated =
        format!("is truncated: it holds 500000 bytes, but its header describes {}", whole.len());
    let lora = fs::read(project("tests/fixtures/replay/lora.safetensors")).unwrap();
    for (bytes, cause, remedy) in [
        (&whole[..500_000], &truncated[..], again),
        (&whole[..100], "ends inside its header, after 100 bytes", again),
        (b"", "is empty", again),
        (
            b"PK\x03\x04 and a pickle",
            "is truncated or damaged: its zip directory cannot be read",
            again,
        ),
        (
            b"<!doctype html>",
            "is a web page, not weights",
            "download it again; the site may want a login",
        ),
        (&lora, "is a LoRA, not a model", "give the checkpoint that it was made for"),
        (
            &whole,
            "is one part of a diffusers folder",
            "give the folder that holds `model_index.json`",
        ),
    ] {
        fs::write(place.at("bad.safetensors"), bytes).unwrap();
        refused(
            &place,
            &with("model", "bad.safetensors"),
            &format!("`bad.safetensors` {cause}"),
            remedy,
        );
    }
    let kinds = "give a checkpoint, a diffusers folder or a Hugging Face id";
    refused(&place, &with("model", "none.safetensors"), "`none.safetensors` does not exist", kinds);
    let remedy = "give a folder with `model_index.json` in it, or a checkpoint itself";
    refused(&place, &with("model", "subject"), "`subject` is not a diffusers folder", remedy);
}

#[test]
#[cfg(unix)]
fn configs_that_would_change_the_maths() {
    let use_known = "choose a Stable Diffusion 1.x, Stable Diffusion 2, SDXL, FLUX.1, Chroma, Z-Image, FLUX.2 klein 4B, FLUX.2 klein 9B, Krea 2 or Anima checkpoint";
    for (file, from, to, cause) in [
        (
            "scheduler/scheduler_config.json",
            "\"epsilon\"",
            "\"sample\"",
            "`model/scheduler/scheduler_config.json` sets `prediction_type` to \"sample\", which is not supported",
        ),
        (
            "unet/config.json",
            "\"in_channels\": 4",
            "\"in_channels\": 9",
            "`model` is an inpainting model, which is not supported",
        ),
        (
            "unet/config.json",
            "\"norm_num_groups\": 8",
            "\"norm_num_groups\": 0",
            "`model` is not supported: its UNet's groups do not divide its widths",
        ),
    ] {
        let place = Place::new();
        edit(&place.at("model").join(file), from, to);
        refused(&place, &with("seed", "1"), cause, use_known);
    }
}

#[test]
fn folders_without_pictures() {
    let place = Place::new();
    let remedy = "put pictures in it, such as JPEG, PNG or WebP files";
    fs::create_dir(place.at("empty")).unwrap();
    refused(&place, &with("data", "empty"), "`empty` holds no pictures that can be used", remedy);
    fs::write(place.at("empty/not-really.png"), "words").unwrap();
    refused(&place, &with("data", "empty"), "`empty` holds no pictures that can be used", remedy);
    refused(&place, &with("data", "none"), "`none` does not exist", "check the path");
}

#[test]
fn outputs_that_cannot_be_written() {
    let place = Place::new();
    let cause = "`none/x.safetensors` cannot be written: the folder `none` does not exist";
    refused(
        &place,
        &with("out", "none/x.safetensors"),
        cause,
        "create that folder, or choose another output",
    );
    refused(&place, &with("out", "subject"), "`subject` is a folder", "name a file to write");
    let ran = place.run(&with("out", "subject/00.png/x.safetensors"));
    assert_eq!(ran.status, Some(2));
    ran.said("`subject/00.png/x.safetensors` cannot be written");

    fs::write(place.at("m.safetensors"), "precious").unwrap();
    let words = "train --model m.safetensors --data subject --out m.safetensors";
    refused(
        &place,
        words,
        "`m.safetensors` is also an input, and would be overwritten",
        "choose another output",
    );
}

#[test]
fn devices_that_are_absent() {
    let place = Place::new();
    for device in ["cuda:99", "vulkan:99", "metal:99", "dx12:99", "webgpu:99", "cpu:1"] {
        let ran = place.run(&with("device", device));
        assert_eq!(ran.status, Some(2));
        ran.said(&format!("error: there is no device `{device}`: "));
        ran.said("help: run `lorakiln devices`");
    }
}

#[test]
fn settings_out_of_range() {
    let place = Place::new();
    refused(&place, &with("rank", "0"), "--rank cannot be 0", "give a number from 1 to 1024");
    refused(&place, &with("lr", "0"), "--lr cannot be 0", "give a number above 0");
    refused(&place, &with("lr", "NaN"), "--lr cannot be NaN", "give a number above 0");
    refused(
        &place,
        &with("resolution", "100"),
        "--resolution must be a multiple of 8, and 100 is not",
        "try 96",
    );
    refused(
        &place,
        &with("sample-every", "5"),
        "--sample-every has no prompt to draw",
        "add --sample-prompt",
    );
}

#[test]
fn a_host_that_is_too_small_is_told_what_would_fit() {
    let place = Place::new();
    let ram = 200 + 4 * std::thread::available_parallelism().unwrap().get();
    let ran = place.run(&format!("{} --ram {ram}MiB", with("resolution", "2048")));
    assert_eq!(ran.status, Some(2));
    ran.said(&format!("of host memory, and may have {ram} MiB"));
    let needed = ran
        .stderr
        .split("it would fit in ")
        .nth(1)
        .unwrap()
        .split(':')
        .next()
        .unwrap()
        .replace(' ', "");
    let side = ran.stderr.split("pictures of ").nth(1).unwrap().split(' ').next().unwrap();
    place
        .run(&format!("{} --ram {needed}", with("resolution", "2048")).replacen("train", "plan", 1))
        .succeeded();
    place
        .run(&format!("{} --ram {ram}MiB", with("resolution", side)).replacen("train", "plan", 1))
        .succeeded();
}

#[test]
fn a_lora_that_is_not_finite_or_never_moved_is_a_failure() {
    for (rate, cause) in [("1e30", "not finite"), ("1e-30", "the LoRA never moved")] {
        let place = Place::new();
        let ran = place.run(&with("lr", rate));
        ran.said(cause);
        assert!(
            ran.status == Some(1)
                && ran.of("done").is_empty()
                && !place.at("lora.safetensors").exists()
        );
    }
    let place = Place::new();
    let ran = place.run("train --model model --data subject --out lora.safetensors --resolution 32 --steps 1 --lr 1e6");
    ran.said("the LoRA has grown beyond finite numbers");
    assert!(ran.status == Some(1) && !place.at("lora.safetensors").exists());
}

#[test]
fn a_lora_with_parts_that_would_be_ignored() {
    let place = Place::new();
    for (ending, shape, cause) in [
        ("proj_in.dora_scale", vec![95, 1], "where this model needs [96, 1, 1, 1]"),
        ("proj_in.hada_w1_a", vec![1], "hada_w1_a`, which fits no layer"),
        ("proj_in.oft_blocks", vec![1], "is an OFT"),
        (
            "nowhere.lora_down.weight",
            vec![1, 1],
            "fits no layer of this Stable Diffusion 1.x model",
        ),
    ] {
        let mut lora = read(&project("tests/fixtures/replay/lora.safetensors"));
        lora.insert(
            format!("lora_unet_mid_block_attentions_0_{ending}"),
            (shape.clone(), vec![1.0; shape[0]]),
        );
        write(&place.at("other.safetensors"), &lora);
        let ran = place.run("sample --model model --lora other.safetensors --prompt x --out x.png");
        assert_eq!(ran.status, Some(2));
        ran.said(cause);
    }
}

#[test]
fn settings_that_do_not_suit_the_model() {
    let place = Place::new();
    refused(
        &place,
        &with("max-tokens", "100"),
        "--max-tokens cannot be 100",
        "give 75, 150 or 225",
    );
    refused(
        &place,
        &with("t5-mask", ""),
        "--t5-mask is not for Stable Diffusion 1.x",
        "leave it out",
    );
    for (flag, value, cause) in [
        ("layers", "attn9", "no layer that would be adapted has `attn9`"),
        ("zero-snr", "", "zero terminal SNR needs v-prediction"),
        ("flow-shift", "3", "are not for Stable Diffusion 1.x"),
        ("vae", "model/text_encoder/model.safetensors", "holds no VAE"),
    ] {
        let ran = place.run(&with(flag, value));
        assert_eq!(ran.status, Some(2));
        ran.said(cause);
    }
}
