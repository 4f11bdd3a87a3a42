//! Changing one's mind about a run that is stored.

use std::fs;

use serde_json::json;

use crate::families::with_families;
use crate::support::*;

/// With a constant rate, a short run is the start of a longer one.
const STEADY: &str = "--schedule constant --set saving.precision=f32";

fn train(place: &Place, flags: &str) -> Ran {
    place.run(&format!("{TRAIN} {STEADY} {flags}"))
}

fn plan(place: &Place, flags: &str) -> String {
    let ran = place.run(&format!("plan {} {STEADY} {flags}", &TRAIN[6..])).succeeded();
    ran.of("plan")[0]["description"].to_string()
}

fn rename(place: &Place, from: &str, to: &str) {
    for extension in ["png", "txt"] {
        let at = |name| place.at(&format!("subject/{name}.{extension}"));
        fs::rename(at(from), at(to)).unwrap();
    }
}

#[test]
fn a_run_continues_with_other_pictures_and_settings_and_records_them() {
    let place = Place::new();
    train(&place, "--steps 4").succeeded();
    let before = read(&place.at("lora.state"));
    fs::write(place.at("subject/03.txt"), "a sks, mended").unwrap();
    copy(&project("docs/demo.png"), &place.at("subject/new.png"));
    fs::remove_file(place.at("subject/05.png")).unwrap();
    let changed = "train --model model --data subject --out lora.safetensors --resolution 32 --rank 2 \
        --lr 1e-4 --batch 3 --schedule linear --ema 0.5 --steps 5 --continue";
    let ran = place.run(changed).succeeded();
    assert_eq!(ran.steps(), [5]);
    for words in ["continuing after step 4", "03.txt", "new.png` is new", "05.png` is gone"] {
        ran.said(words);
    }

    // One step of AdamW keeps at least β2 of each second moment.
    let after = read(&place.at("lora.state"));
    let moments = before["second_moment"].1.iter().zip(&after["second_moment"].1);
    assert!(moments.into_iter().all(|(before, after)| *after >= 0.998 * before));
    assert!(distance(&after["average"].1, &before["values"].1) < 0.01);
    let changes = &metadata(&place.at("lora.safetensors"))["lorakiln_changes"];
    for words in [r#""step":4"#, "--lr from 0.001 to 0.0001", "--batch from 2 to 3", "captions"] {
        assert!(changes.contains(words), "{changes}");
    }
    assert!(!place.names("").iter().any(|name| name.contains("old")));
    let longer = changed.replace("--steps 5 --continue", "--steps 6");
    assert_eq!(place.run(&longer).succeeded().steps(), [6]);
}

#[test]
fn another_batch_keeps_a_run_as_far_along_in_its_epochs() {
    let place = Place::new();
    let flags = "--save-every-epochs 1";
    train(&place, &format!("{flags} --epochs 2")).succeeded();
    let wider = TRAIN.replace("--batch 2", "--batch 6");
    let ran = place.run(&format!("{wider} {STEADY} {flags} --epochs 4 --continue")).succeeded();
    let steps = ran.of("step").into_iter().map(|step| json!([step["step"], step["epoch"]]));
    assert_eq!(json!(Vec::from_iter(steps)), json!([[13, 3], [14, 3], [15, 4], [16, 4]]));
    let step =
        |epoch| metadata(&place.at(&format!("lora-00000{epoch}.safetensors")))["ss_steps"].clone();
    assert_eq!([1, 2, 3, 4].map(step), ["6", "12", "14", "16"]);
}

#[test]
fn only_what_cannot_go_on_is_refused() {
    let place = Place::new();
    train(&place, "--steps 2").succeeded();
    let stored = place.contents("");
    for (from, to, cause) in [
        ("--rank 2", "--rank 4 --steps 3", "--rank"),
        ("--rank 2", "--rank 2 --steps 3 --text-lora", "the networks that are trained"),
        ("--rank 2", "--rank 2 --steps 3 --optimizer lion", "optimizer.kind"),
        ("--lr 1e-3", "--lr 1e-4 --steps 2", "raise --steps"),
    ] {
        let ran = place.run(&format!("{} {STEADY} --continue", TRAIN.replace(from, to)));
        ran.said("cannot be continued");
        ran.said(cause);
        assert!(ran.status == Some(2) && place.contents("") == stored, "{to}");
    }
    let ran = train(&place, "--steps 3 --seed 5 --flip --min-snr 5 --held-out 0.2 --continue");
    assert_eq!(ran.succeeded().steps(), [3]);
}

#[test]
fn a_renamed_picture_changes_nothing() {
    let (calm, place) = (Place::new(), Place::new());
    let flags = "--held-out 0.25 --flip --caption=";
    train(&calm, &format!("{flags} --steps 9")).succeeded();
    for (steps, from, to) in [(3, "00", "zz"), (6, "07", "0")] {
        train(&place, &format!("{flags} --steps {steps}")).succeeded();
        rename(&place, from, to);
    }
    let ran = train(&place, &format!("{flags} --steps 9")).succeeded();
    assert!(ran.steps() == [7, 8, 9] && !ran.stderr.contains("otherwise"), "{}", ran.stderr);
    assert_eq!(place.changes("lora.safetensors"), calm.changes("lora.safetensors"));
}

#[test]
fn folders_that_are_read_alike_may_change_places() {
    let place = Place::new();
    fs::create_dir(place.at("more")).unwrap();
    fs::rename(place.at("subject/00.png"), place.at("more/00.png")).unwrap();
    train(&place, "--data more --steps 1").succeeded();
    let swapped = format!("{} {STEADY} --data subject --steps 2", TRAIN.replace("subject", "more"));
    assert_eq!(place.run(&swapped).succeeded().steps(), [2]);
}

#[test]
fn starting_afresh_sets_the_whole_run_aside_and_its_settings_bring_it_back() {
    let place = Place::new();
    let flags = "--save-every 2 --sample-prompt a+sks --sample-every 2";
    train(&place, &format!("{flags} --steps 3")).succeeded();
    let first = place.contents("");
    assert!(plan(&place, "--steps 3").contains("is already finished"));
    assert!(plan(&place, "--steps 4").contains("resumes after step 3 of 4"));
    assert!(plan(&place, "--steps 4 --restart").contains("set aside under the name `lora.old-1`"));

    let caption = fs::read(place.at("subject/03.txt")).unwrap();
    fs::write(place.at("subject/03.txt"), "a sks, mended").unwrap();
    let forecast = plan(&place, "--steps 4");
    assert!(forecast.contains("starts afresh") && forecast.contains("03.txt"), "{forecast}");
    assert!(plan(&place, "--steps 4 --continue").contains("continues after step 3"));
    let ran = train(&place, &format!("{flags} --steps 2")).succeeded();
    ran.said("starting afresh");
    ran.said("to get back to it");
    let now = place.contents("");
    for (name, bytes) in first.iter().filter(|(name, _)| name.starts_with("lora")) {
        assert!(now[&name.replacen("lora", "lora.old-1", 1)] == *bytes, "{name}");
    }
    assert!(!place.at("lora-step00000003.safetensors").exists());

    fs::write(place.at("subject/03.txt"), caption).unwrap();
    assert!(plan(&place, "--steps 4").contains("from `lora.old-1.state`"));
    assert_eq!(train(&place, &format!("{flags} --steps 4")).succeeded().steps(), [4]);
    let now = place.contents("");
    for name in ["lora-step00000003.safetensors", "lora-samples/step00000002-1.png"] {
        assert!(now[name] == first[name], "{name}");
    }
    assert!(now.contains_key("lora.old-2.state") && !now.keys().any(|name| name.contains("old-1")));

    assert_eq!(train(&place, "--steps 2 --restart").succeeded().steps(), [1, 2]);
    let aside =
        format!("{} {STEADY} --seed 1 --steps 5 --continue", TRAIN.replace("lora.", "lora.old-3."));
    assert_eq!(place.run(&aside).succeeded().steps(), [5]);
}

#[test]
fn a_mistyped_length_is_undone_by_the_right_one() {
    let place = Place::new();
    train(&place, "--steps 10").succeeded();
    let first = place.contents("");
    train(&place, "--steps 1").succeeded().said("run its own command again");
    assert!(plan(&place, "--steps 10").contains("takes its name back"));
    train(&place, "--steps 10")
        .succeeded()
        .said("is now the result that was `lora.old-1.safetensors`");
    assert!(place.contents("")["lora.safetensors"] == first["lora.safetensors"]);
    train(&place, "--steps 10 --restart").succeeded().said("with `--out lora.old-3.safetensors`");
}

#[test]
fn a_run_that_cannot_start_moves_nothing() {
    let place = Place::new();
    train(&place, "--steps 2").succeeded();
    let stored = place.contents("");
    assert_eq!(train(&place, "--steps 2 --restart --ram 1MiB").status, Some(2));
    assert!(place.contents("") == stored);

    fs::write(place.at("lora.state"), "damaged").unwrap();
    train(&place, "--steps 2").said("add --restart");
    train(&place, "--steps 2 --restart").succeeded();
    assert_eq!(fs::read(place.at("lora.old-1.state")).unwrap(), b"damaged");
}

#[test]
fn a_state_is_drawn_with_trained_from_and_inspected_as_its_lora_is() {
    let place = with_families();
    let draw = |model: &str, lora: &str| {
        let flags = "--prompt a+sks --size 32 --steps 2 --out x.png";
        place.run(&format!("sample --model {model} --lora {lora} {flags}")).succeeded();
        place.pixels("x.png")
    };
    for (model, flags) in
        [("flux", "--max-tokens 24"), ("model", "--dora --conv-rank 1 --text-lora --ema 0.5")]
    {
        let usual = "--data subject --resolution 32 --steps 2 --lr 1e-2 --set saving.precision=f32";
        place
            .run(&format!(
                "train --model {model} {usual} --out {model}.safetensors --rank 2 {flags}"
            ))
            .succeeded();
        assert!(
            draw(model, &format!("{model}.state")) == draw(model, &format!("{model}.safetensors"))
        );
        let [from_state, from_lora] = ["state", "safetensors"].map(|ending| {
            let words = format!("--out next-{ending}.safetensors --from-lora {model}.{ending}");
            place.run(&format!("train --model {model} {usual} {words}")).succeeded();
            read(&place.at(&format!("next-{ending}.safetensors")))
        });
        assert!(from_state == from_lora, "{model}");
    }

    let found = &place.run("inspect model.state").succeeded().events[0];
    assert_eq!(
        json!([found["kind"], found["settings"]["ss_steps"], found["networks"]]),
        json!(["run state", "2", ["denoiser", "text encoder"]])
    );
    place
        .run("sample --model sd2 --lora flux.state --prompt a --out x.png")
        .said("was not trained on this");
    let mut bytes = fs::read(place.at("model.state")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(place.at("model.state"), bytes).unwrap();
    for words in
        ["inspect model.state", "sample --model model --lora model.state --prompt a --out x.png"]
    {
        place.run(words).said("is damaged");
    }
}

#[test]
fn a_full_fine_tune_continues_and_is_found_again() {
    let place = Place::new();
    let full = "train --model model --data subject --out tuned --resolution 32 --full --optimizer adafactor --set saving.precision=f32";
    place.run(&format!("{full} --steps 2")).succeeded();
    let ran = place.run(&format!("{full} --steps 3 --lr 2e-5 --ema 0.5 --continue")).succeeded();
    assert_eq!(ran.steps(), [3]);
    let third = place.contents("tuned");
    let [from_state, from_model] =
        ["--model model --lora tuned.state", "--model tuned"].map(|flags| {
            place
                .run(&format!("sample {flags} --prompt a+sks --size 32 --steps 2 --out x.png"))
                .succeeded();
            place.pixels("x.png")
        });
    assert!(from_state == from_model);
    assert_eq!(place.run(&format!("{full} --steps 1")).succeeded().steps(), [1]);
    assert!(place.contents("tuned.old-1") == third);
    assert_eq!(
        place.run(&format!("{full} --steps 4 --lr 2e-5 --ema 0.5")).succeeded().steps(),
        [4]
    );
    assert!(place.contents("tuned-step00000003") == third);
}

#[cfg(target_os = "linux")]
mod in_a_terminal {
    use std::io::{Read, Write};
    use std::os::fd::FromRawFd;
    use std::process::Stdio;
    use std::ptr;

    use super::*;

    /// The exit status, the steps and what the terminal showed, for a run with another seed.
    fn answering(typed: &str) -> (Option<i32>, String, String) {
        let place = Place::new();
        train(&place, "--steps 2").succeeded();
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: the call fills in two descriptors, each of which then has one owner.
        let [mut keyboard, terminal] = unsafe {
            assert_eq!(
                libc::openpty(&mut ours, &mut theirs, ptr::null_mut(), ptr::null(), ptr::null()),
                0
            );
            [ours, theirs].map(|file| {
                libc::fcntl(file, libc::F_SETFD, libc::FD_CLOEXEC);
                fs::File::from_raw_fd(file)
            })
        };
        let mut command = place.lorakiln(&format!("{TRAIN} {STEADY} --steps 3 --seed 1"));
        command.stdin(terminal.try_clone().unwrap()).stderr(terminal).stdout(Stdio::piped());
        let child = command.spawn().unwrap();
        drop(command);
        keyboard.write_all(typed.as_bytes()).unwrap();
        let mut shown = Vec::new();
        // It fails once the other end is closed.
        keyboard.read_to_end(&mut shown).ok();
        let output = child.wait_with_output().unwrap();
        let events =
            serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
        let steps = events.map(Result::unwrap).filter(|event| event["event"] == "step");
        let steps = steps.map(|event| event["step"].to_string()).collect();
        (output.status.code(), steps, String::from_utf8_lossy(&shown).into())
    }

    #[test]
    fn the_user_is_asked() {
        for (typed, status, steps) in [("what?\nc\n", 0, "3"), ("R\n", 0, "123"), ("q\n", 130, "")]
        {
            let answered = answering(typed);
            assert!(
                answered.2.contains("differs in --seed") && answered.2.contains("--continue"),
                "{}",
                answered.2
            );
            assert_eq!((answered.0, &*answered.1), (Some(status), steps));
        }
    }

    #[test]
    fn silence_starts_afresh() {
        let (status, steps, shown) = answering("");
        assert_eq!((status, &*steps), (Some(0), "123"));
        assert!(shown.contains("30 seconds") && shown.contains("to get back to it"), "{shown}");
    }
}
