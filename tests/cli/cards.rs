//! Runs on several devices of one machine. Each must learn what the CPU learns alone.

use std::fs;

use serde_json::Value;

use crate::card::{card_command, place};
use crate::supervision::{children, signal};
use crate::support::*;

const RUN: &str = "train --model model --data subject --resolution 32 --batch 3 --schedule constant --set saving.precision=f32";
const LORA: &str = "--rank 2 --lr 1e-3";
/// The first is too small for its fastest plan.
const TWO_CARDS: &str = "22 --and 4096";

fn on_cards(place: &Place, cards: &str, words: &str) -> Ran {
    watch(card_command(place, cards, words), |_, _| ())
}

/// Each card's peak in MiB, and how many allocations it refused.
fn peaks(ran: &Ran) -> Vec<(f64, u64)> {
    let lines = ran.stderr.lines().filter_map(|line| line.strip_prefix("smallcard: peak "));
    let words = lines.map(|line| Vec::from_iter(line.split(' ')));
    words.map(|words| (words[0].parse().unwrap(), words[5].parse().unwrap())).collect()
}

#[test]
fn two_cards_of_different_sizes_each_keep_to_a_plan_of_their_own() {
    let Some(place) = place() else { return };
    let words = format!("{RUN} {LORA} --steps 3 --precision f32");
    place.run(&format!("{words} --out one.safetensors")).succeeded();
    let ran = on_cards(
        &place,
        TWO_CARDS,
        &format!("{words} --out two.safetensors --device all --ram 4GiB"),
    )
    .succeeded();
    assert!(gap(&place, "two.safetensors", "one.safetensors") < 1e-3);

    let [first, last] = [ran.of("plan")[0], ran.of("plan").last().unwrap()];
    assert!(shares(first).iter().all(|share| *share > 0) && shares(last).iter().sum::<u64>() == 3);
    assert!(last["ram_bytes"].as_u64().unwrap() <= 4 << 30);
    let replicas = last["replicas"].as_array().unwrap();
    assert_ne!(replicas[0]["techniques"], replicas[1]["techniques"]);
    for (replica, (peak, refused)) in replicas.iter().zip(peaks(&ran)) {
        assert!(
            refused == 0
                && peak > 8.0
                && peak * 1048576.0 <= replica["vram_bytes"].as_f64().unwrap()
        );
        assert!(replica["seconds_per_picture"].as_f64().unwrap() > 0.0);
    }
}

/// The card computes in f16 with a scaled loss, and the CPU in f32.
#[test]
fn a_card_and_the_cpu_learn_what_the_cpu_learns() {
    let Some(place) = place() else { return };
    let words = format!("{RUN} {LORA} --steps 2");
    place.run(&format!("{words} --out one.safetensors")).succeeded();
    let ran =
        on_cards(&place, "4096", &format!("{words} --out two.safetensors --device webgpu,cpu"))
            .succeeded();
    let plan = ran.of("plan")[0];
    assert_eq!([0, 1].map(|place| plan["replicas"][place]["precision"].clone()), ["f16", "f32"]);
    assert!(shares(plan).iter().all(|share| *share > 0));
    assert!(gap(&place, "two.safetensors", "one.safetensors") < 0.1);
}

#[test]
fn a_whole_model_is_trained_on_two_cards_and_the_cpu() {
    let Some(place) = place() else { return };
    let words = format!("{RUN} --full --lr 1e-4 --steps 2 --precision f32");
    place.run(&format!("{words} --out one")).succeeded();
    let ran =
        on_cards(&place, TWO_CARDS, &format!("{words} --out three --device vulkan,vulkan:1,cpu"))
            .succeeded();
    assert_eq!(shares(ran.of("plan")[0]), [1, 1, 1]);
    assert!(gap(&place, "three", "one") < 5e-3);
}

#[test]
fn a_card_that_resets_and_fills_gives_up_its_share_and_takes_it_back() {
    let Some(place) = place() else { return };
    let words = format!("{RUN} {LORA} --precision f32");
    let cards = format!("{TWO_CARDS} --lose-device --after-file cue --shrink-to 1");
    let command = card_command(
        &place,
        &cards,
        &format!("{words} --steps 9999 --out two.safetensors --device all"),
    );
    let says = |event: &Value, text| {
        event["message"].as_str().is_some_and(|message| message.contains(text))
    };
    // Whether the second card has a share, at each step at which that changes.
    let mut course = Vec::new();
    let mut has_share = false;
    let ran = watch(command, |event, launcher| match event["event"].as_str().unwrap() {
        "plan" => has_share = shares(event)[1] > 0,
        "notice" if says(event, "it has no share until it is back") => {
            fs::remove_file(place.at("cue")).unwrap()
        }
        "step" if course.last() != Some(&has_share) && course.len() < 3 => {
            course.push(has_share);
            match course.len() {
                1 => fs::write(place.at("cue"), "").unwrap(),
                3 => signal("INT", children(launcher.id())[0]),
                _ => {}
            }
        }
        _ => {}
    });
    assert_eq!((ran.status, course), (Some(130), vec![true, false, true]), "{}", ran.stderr);
    ran.said("vulkan:1: it is ready to take its share");
    let steps = ran.steps().len();
    assert!(ran.steps().into_iter().eq(1..=steps as u64));
    place.run(&format!("{words} --steps {steps} --out one.safetensors")).succeeded();
    assert!(gap(&place, &format!("two-step{steps:08}.safetensors"), "one.safetensors") < 1e-3);
}

#[test]
fn when_no_card_has_room_the_run_falls_back_as_it_is_told() {
    let Some(place) = place() else { return };
    let words = format!("{RUN} {LORA} --steps 2 --out lora.safetensors --device all");
    let stopped = on_cards(&place, "1 --and 1", &format!("{words} --fallback stop"));
    assert_eq!(stopped.status, Some(1));
    stopped.said("error: this work needs at least 16 MiB on vulkan");
    let ran = on_cards(&place, "1 --and 1", &words).succeeded();
    ran.said("running on the CPU");
    assert_eq!(ran.of("done")[0]["device"], "cpu");
    let plan = ran.of("plan")[0];
    assert_eq!(shares(plan), [0, 0, 3]);
    assert!(plan["replicas"][1]["problem"].as_str().unwrap().contains("may have 1 MiB"));
}

/// Without `enable_worker_process`, which the tests cannot call, each replica is a thread.
#[test]
fn a_program_trains_on_several_devices_through_the_library() {
    let Some(place) = place() else { return };
    let train = |name: &str, devices: &[&str]| {
        let mut config =
            lorakiln::TrainConfig::new(place.at("model"), place.at("subject"), place.at(name));
        (config.resolution, config.steps, config.batch, config.rank) = (Some(32), Some(2), 3, 2);
        config.optimizer.ema_decay = Some(0.5);
        config.held_out.fraction = 0.1;
        config.hardware.precision = lorakiln::Precision::F32;
        let names = devices.iter().map(|name| name.parse().unwrap()).collect();
        config.hardware.devices = Some(lorakiln::Devices::Named(names));
        let mut replicas = 0;
        let count = |event: &lorakiln::Event| {
            if let lorakiln::Event::Plan(forecast) = event {
                replicas = forecast.replicas.len();
            }
            std::ops::ControlFlow::Continue(())
        };
        lorakiln::train(&config, count).map(|_| replicas)
    };
    assert_eq!(train("one.safetensors", &["cpu"]), Ok(1));
    assert_eq!(train("two.safetensors", &["cpu", "cpu"]), Ok(2));
    assert!(gap(&place, "two.safetensors", "one.safetensors") < 0.01);
}

#[test]
fn a_plan_tells_of_cards_that_are_unused_idle_absent_or_too_many_for_the_host() {
    let Some(place) = place() else { return };
    let plan = |flags: &str| {
        let words = format!("plan --model model --data subject --resolution 32 {flags}");
        on_cards(&place, "64 --and 64 --and 64", &words).succeeded()
    };
    let lines = |ran: &Ran| ran.of("plan")[0]["description"].to_string();
    let auto = plan("--batch 4");
    assert!(shares(auto.of("plan")[0]) == [4] && lines(&auto).contains("has 3 usable cards"));

    let idle = plan("--batch 2 --device webgpu,webgpu:1,webgpu:2 --engine burn");
    assert_eq!(shares(idle.of("plan")[0]), [1, 1, 0]);
    assert!(
        lines(&idle)
            .contains("With a batch of 2, webgpu:2 is idle; --batch 3 would use every device")
    );

    let absent = plan("--device card:1,card:7");
    absent.said("this computer has no usable card:7");
    assert_eq!(absent.of("plan")[0]["device"], "vulkan:1");

    let crowded = plan("--batch 4 --device all --ram 2GiB");
    crowded.said("vulkan:2 is left out, as 2.00 GiB of host memory is too little");
    assert!(
        shares(crowded.of("plan")[0]).len() == 2
            && crowded.of("plan")[0]["ram_bytes"].as_u64() <= Some(2 << 30)
    );
}
