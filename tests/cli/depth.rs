//! Learning and predicting depth.

use std::fs;

use image::{ImageBuffer, Luma};
use serde_json::Value;

use crate::support::*;

const LEARN: &str =
    "train --model model --data subject --depth maps --resolution 32 --lr 1e-3 --batch 2 --steps 2";

/// Each of the subject's pictures gets a slope, with `hole` in its top rows.
pub fn write_maps(place: &Place, hole: u16) {
    fs::create_dir_all(place.at("maps")).unwrap();
    for number in 0..12 {
        let depth =
            |x, y| Luma([if y < 10 * number { hole } else { (1000 + 20 * x + number * y) as u16 }]);
        ImageBuffer::from_fn(128, 128, depth)
            .save(place.at(&format!("maps/{number:02}.png")))
            .unwrap();
    }
}

fn map(place: &Place, name: &str) -> Vec<f32> {
    image::open(place.at(name))
        .unwrap()
        .as_luma16()
        .unwrap()
        .iter()
        .map(|own| f32::from(*own) / 65_535.0)
        .collect()
}

fn losses(ran: Ran) -> Vec<f32> {
    ran.succeeded().of("step").iter().map(|event| event["loss"].as_f64().unwrap() as f32).collect()
}

#[test]
fn a_whole_model_and_a_lora_start_alike_and_both_predict() {
    let place = Place::new();
    write_maps(&place, 0);
    let full = losses(place.run(&format!("{LEARN} --full --out tuned")));
    let pairs: String = (0..12)
        .map(|number| format!("subject/{number:02}.png maps/{number:02}.png filled.png\r\n"))
        .collect();
    fs::write(place.at("pairs.txt"), pairs).unwrap();
    let listed = LEARN.replace("subject --depth maps", ". --depth pairs.txt");
    assert!(
        distance(&losses(place.run(&format!("{listed} --out lora.safetensors")))[..1], &full[..1])
            < 1e-5
    );
    let index: Value =
        serde_json::from_slice(&fs::read(place.at("tuned/model_index.json")).unwrap()).unwrap();
    assert!(
        index["_class_name"] == "MarigoldDepthPipeline"
            && index["default_processing_resolution"] == 32
    );

    for model in ["tuned", "model --lora lora.safetensors --resolution 32"] {
        let ran = place
            .run(&format!(
                "depth --model {model} --data subject --out out --truth maps --ensemble 2 --steps 1"
            ))
            .succeeded();
        let scores: Vec<_> =
            ran.of("depth").iter().map(|row| row["abs_rel"].as_f64().unwrap()).collect();
        assert!(
            scores.len() == 13
                && (scores[..12].iter().sum::<f64>() / 12.0 - scores[12]).abs() < 1e-9
        );
        assert_eq!(map(&place, "out/depth_bw/05.png").len(), 128 * 128);
        assert_eq!(
            image::open(place.at("out/depth_colored/05.png")).unwrap().color(),
            image::ColorType::Rgb8
        );
    }
    place
        .run(&format!("{LEARN} --full --out further").replace("model model", "model tuned"))
        .succeeded();
    place.run("sample --model tuned --prompt a --out a.png").said("is a depth model");
    place.run("depth --model model --data subject --out out").said("was not trained for depth");
}

/// `scripts/reference/depth.py` widened Doodle as this does, and ran `MarigoldDepthPipeline` on it.
#[test]
fn predictions_and_scores_are_those_of_diffusers() {
    let place = Place::new();
    write_maps(&place, 0);
    place.run(&format!("{LEARN} --full --out tuned").replace("1e-3", "1e-30")).succeeded();
    copy(&project("tests/fixtures/depth.safetensors"), &place.at("given.safetensors"));
    let given = read(&place.at("given.safetensors"));
    image::open(place.at("subject/00.png"))
        .unwrap()
        .crop_imm(40, 40, 52, 37)
        .save(place.at("part.png"))
        .unwrap();
    let slope = ImageBuffer::from_fn(52, 37, |x, y| Luma([(y * (50 + x)) as u16]));
    slope.save(place.at("truth.png")).unwrap();
    for (scheduler, steps) in [("DDIMScheduler", 4), ("LCMScheduler", 1)] {
        edit(&place.at("tuned/scheduler/scheduler_config.json"), "DDIMScheduler", scheduler);
        let flags = format!(
            "--steps {steps} --resolution 0 --noise given.safetensors --truth truth.png --depth-range 0.1 3"
        );
        let ran = place
            .run(&format!("depth --model tuned --data part.png --out out {flags}"))
            .succeeded();
        let scores =
            ["abs_rel", "delta1"].map(|key| ran.of("depth")[0][key].as_f64().unwrap() as f32);
        assert!(
            distance(&map(&place, "out/depth_bw/part.png"), &given[scheduler].1) < 3e-4,
            "{scheduler}"
        );
        assert!(distance(&scores, &given[&format!("{scheduler} scores")].1) < 2e-3, "{scheduler}");
    }
}

#[test]
fn invalid_depth_counts_for_nothing_and_bad_maps_are_named() {
    let place = Place::new();
    let [near, far] = [9000, 60_000].map(|hole| {
        write_maps(&place, hole);
        losses(
            place
                .run(&format!("{LEARN} --out {hole}.safetensors --set pictures.depth_range=[0,8]")),
        )
    });
    assert_eq!(near, far);

    fs::remove_file(place.at("maps/01.png")).unwrap();
    copy(&place.at("subject/02.png"), &place.at("maps/02.png"));
    ImageBuffer::from_pixel(128, 128, Luma([0u16])).save(place.at("maps/03.png")).unwrap();
    ImageBuffer::from_pixel(128, 64, Luma([9u16])).save(place.at("maps/04.png")).unwrap();
    let ran = place.run(&format!("{LEARN} --out lora.safetensors")).succeeded();
    for flaw in [
        "01.png`, which has no depth map",
        "02.png`, that is not a grey PNG of 16 bits",
        "03.png`, that has no depth between",
        "04.png`, that is 128 × 64",
    ] {
        ran.said(flaw);
    }
}
