//! Runs on `tests/smallcard`: software Vulkan disguised as a small card that misbehaves on cue.
//! Each must end with the LoRA of an undisturbed run.

use std::fs;
use std::process::{Child, Command};
use std::sync::LazyLock;

use serde_json::Value;

use crate::supervision::{children, signal};
use crate::support::*;

const MIB: f64 = 1_048_576.0;
/// With `SHRINKS`, making this file resets the card and takes memory, and removing it gives it back.
const CUE: &str = "cue";
const SHRINKS: &str = "4096 --lose-device --after-file cue --shrink-to";
/// Its roomy plan takes more than 24 MiB.
const RUN: &str = "train --model model --data subject --out lora.safetensors --resolution 96 --rank 2 --lr 1e-3 --batch 3 --precision f32";

static CALM: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let place = Place::new();
    place.run(&format!("{RUN} --steps 3")).succeeded();
    place.changes("lora.safetensors")
});

pub struct OnCard {
    pub ran: Ran,
    pub peak_mib: f64,
    pub refused: u64,
}

/// A place to run in, unless software Vulkan is missing.
pub fn place() -> Option<Place> {
    if !std::env::var("VK_DRIVER_FILES").is_ok_and(|files| files.contains("lvp_icd")) {
        not_tested("VK_DRIVER_FILES does not name lavapipe");
        return None;
    }
    // This also fills the cache, which spares the card the encoding.
    LazyLock::force(&CALM);
    Some(Place::new())
}

fn on_card(
    place: &Place,
    card: &str,
    words: &str,
    react: impl FnMut(&Value, &mut Child),
) -> OnCard {
    watch_card(card_command(place, card, words), react)
}

pub fn card_command(place: &Place, card: &str, words: &str) -> Command {
    let script = project("tests/smallcard/smallcard.py").display().to_string().replace(' ', "+");
    place.command("python3", &format!("{script} {card} -- {} {words}", BINARY.replace(' ', "+")))
}

pub fn watch_card(command: Command, react: impl FnMut(&Value, &mut Child)) -> OnCard {
    let ran = watch(command, react);
    let last: Vec<_> = ran.stderr.lines().last().unwrap().split(' ').collect();
    assert_eq!(last[..2], ["smallcard:", "peak"], "{}", ran.stderr);
    OnCard { peak_mib: last[2].parse().unwrap(), refused: last[7].parse().unwrap(), ran }
}

/// Trains on `device`, giving the cue after the first step, and checks the LoRA and the steps.
#[track_caller]
fn survives(
    place: &Place,
    card: &str,
    flags: &str,
    ends_on: &str,
    mut react: impl FnMut(&Value),
) -> OnCard {
    let run = on_card(place, card, &format!("{RUN} --steps 3 {flags}"), |event, _| {
        if is_step(event, 1) {
            fs::write(place.at(CUE), "").unwrap();
        }
        react(event);
    });
    assert_eq!((run.ran.status, run.ran.steps()), (Some(0), vec![1, 2, 3]), "{}", run.ran.stderr);
    assert_eq!(run.ran.of("done")[0]["device"], ends_on, "{}", run.ran.stderr);
    assert!(distance(&place.changes("lora.safetensors"), &CALM) < 0.02);
    run
}

#[test]
fn a_small_card_is_kept_to_and_its_peak_is_forecast_and_rehearsed() {
    let Some(place) = place() else { return };
    let run = survives(&place, "24", "", "vulkan", |_| ());
    let forecast = run.ran.of("plan")[0]["vram_bytes"].as_f64().unwrap() / MIB;
    assert!(
        run.refused == 0 && run.peak_mib <= forecast && forecast <= 1.15 * run.peak_mib + 64.0,
        "{forecast} for {}",
        run.peak_mib
    );

    let rehearsal = on_card(
        &place,
        "24 --skip-kernels",
        &format!("{RUN} --steps 3 --measure").replacen("train", "plan", 1),
        |_, _| (),
    );
    let reported = rehearsal.ran.of("measured")[0]["peak_vram_bytes"].as_f64().unwrap() / MIB;
    assert!(
        [rehearsal.peak_mib, reported].iter().all(|peak| (peak - run.peak_mib).abs() < 0.5),
        "{reported} for {}",
        run.peak_mib
    );
}

#[test]
fn a_card_that_lies_about_its_memory() {
    let Some(place) = place() else { return };
    assert!(survives(&place, "24 --hide-budget", "", "vulkan", |_| ()).refused > 0);
}

#[test]
fn a_card_that_resets_and_shrinks() {
    let Some(place) = place() else { return };
    assert!(
        survives(&place, &format!("{SHRINKS} 24"), "", "vulkan", |_| ()).ran.of("plan").len() > 1
    );
}

#[test]
fn a_card_too_small_for_anything() {
    let Some(place) = place() else { return };
    let stopped = on_card(&place, "1", &format!("{RUN} --steps 3 --fallback stop"), |_, _| ());
    assert_eq!(stopped.ran.status, Some(1));
    stopped.ran.said("this work needs at least 16 MiB on vulkan");
    survives(&place, "1", "", "cpu", |_| ()).ran.said("running on the CPU, which is much slower");
}

#[test]
fn a_card_that_is_waited_for() {
    let Some(place) = place() else { return };
    survives(&place, &format!("{SHRINKS} 1"), "--fallback wait", "vulkan", |event| {
        if event["message"].as_str().is_some_and(|message| message.ends_with("waiting for memory"))
        {
            fs::remove_file(place.at(CUE)).unwrap();
        }
    })
    .ran
    .said("waiting for memory");
}

#[test]
fn a_run_on_the_cpu_returns_to_the_card_when_its_memory_does() {
    let Some(place) = place() else { return };
    fs::write(place.at(CUE), "").unwrap();
    let mut devices = Vec::new();
    let run = on_card(
        &place,
        "4096 --after-file cue --shrink-to 1",
        &format!("{RUN} --steps 100000"),
        |event, card| {
            if event["event"] == "plan" {
                devices.push(event["device"].as_str().unwrap().to_owned());
                fs::remove_file(place.at(CUE)).ok();
            } else if event["event"] == "step" && devices.len() == 2 {
                devices.push("stopped".into());
                signal("INT", children(card.id())[0]);
            }
        },
    );
    assert_eq!(
        (run.ran.status, devices),
        (Some(130), ["cpu", "vulkan", "stopped"].map(String::from).into())
    );
    assert!(run.ran.steps().into_iter().zip(1..).all(|(step, expected)| step == expected));
}

/// Whether the run made an `nth` allocation, after checking that it ended well.
fn outlasts_refusal(device: &str, nth: u32) -> bool {
    let Some(place) = place() else { return false };
    let run = on_card(
        &place,
        &format!("4096 --refuse-nth {nth}"),
        &format!("{RUN} --steps 3 --device {device}"),
        |_, _| (),
    );
    assert_eq!((run.ran.status, run.ran.steps()), (Some(0), vec![1, 2, 3]), "{}", run.ran.stderr);
    assert!(distance(&place.changes("lora.safetensors"), &CALM) < 0.02);
    assert!(run.refused > 0 || device == "webgpu" && nth > 2, "no allocation number {nth}");
    run.refused > 0
}

/// Through WGSL, where wgpu gathers small buffers into blocks, so that there are few to try.
#[test]
fn each_device_allocation_may_be_refused() {
    (1..).take_while(|nth| outlasts_refusal("webgpu", *nth)).for_each(drop);
}

/// Through SPIR-V each set of arguments is an allocation of its own, in the middle of a step.
#[test]
fn a_kernels_arguments_may_be_refused() {
    outlasts_refusal("vulkan", 150);
}

#[test]
fn a_card_whose_matmul_is_wrong_finishes_the_run_through_burn_within_its_forecast() {
    let Some(place) = place() else { return };
    let words = format!("{TRAIN} --steps 2 --precision f32");
    let mut command = card_command(&place, "40", &words);
    command.env("LORAKILN_WRONG_MATMUL", "always");
    let OnCard { ran, peak_mib, refused } = watch_card(command, |_, _| ());
    let ran = ran.succeeded();
    ran.said("going on with the Burn engine on the same device");
    let plan = *ran.of("plan").last().unwrap();
    assert_eq!([&plan["engine"], &ran.of("done")[0]["device"]], ["burn", "vulkan"]);
    assert!(refused == 0 && peak_mib <= plan["vram_bytes"].as_f64().unwrap() / MIB, "{peak_mib}");

    place.run(&words.replace("lora.", "calm.")).succeeded();
    let [on_burn, calm] = ["lora.safetensors", "calm.safetensors"].map(|name| place.changes(name));
    assert!(distance(&on_burn, &calm) < 0.01);
}
