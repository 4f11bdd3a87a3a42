//! A result that exists is never dropped or changed.

use std::fs;

use crate::support::*;

#[test]
fn a_finished_run_is_left_as_it_is() {
    let place = Place::new();
    let words = format!("{TRAIN} --steps 3 --save-every 2");
    place.run(&format!("{words} --set saving.bare=true")).succeeded();
    let results = || {
        let mut files = place.contents("");
        files.remove("lora.journal").map(|_| files).unwrap()
    };
    let finished = results();
    assert!(finished["lora.safetensors"] == finished["lora-step00000003.safetensors"]);
    for flags in ["", "--set saving.precision=f16"] {
        let ran = place.run(&format!("{words} {flags}")).succeeded();
        ran.said("Already finished");
        assert!(results() == finished && ran.of("saved").is_empty() && ran.of("done").len() == 1);
    }

    place.run(&format!("{words} --naming diffusers")).succeeded();
    let converted = results();
    assert!(read(&place.at("lora.safetensors")).keys().all(|key| key.starts_with("unet.")));
    assert!(converted["lora-step00000003.safetensors"] == finished["lora.safetensors"]);
    place.run(&words).succeeded();
    assert!(results() == converted);

    // The user may prefer an earlier save.
    copy(&place.at("lora-step00000002.safetensors"), &place.at("lora.safetensors"));
    place.run(&words).succeeded().said("Already finished");
    assert!(results()["lora.safetensors"] == finished["lora-step00000002.safetensors"]);
    fs::remove_file(place.at("lora.safetensors")).unwrap();
    place.run(&words).succeeded();
    assert_eq!(place.changes("lora.safetensors"), place.changes("lora-step00000003.safetensors"));
}

#[test]
fn extending_a_run_keeps_its_last_step_as_a_numbered_save() {
    let place = Place::new();
    let train = |steps| {
        place.run(&format!("{TRAIN} --save-every 1 --keep-saves 1 --steps {steps}")).succeeded()
    };
    train(2);
    let second = fs::read(place.at("lora.safetensors")).unwrap();
    // The first release wrote no such save.
    fs::remove_file(place.at("lora-step00000002.safetensors")).unwrap();
    train(4);
    train(7);
    let saves =
        place.names("").into_iter().filter(|name| name.contains("step") || name.contains("old"));
    assert!(
        saves.eq([2, 4, 6, 7].map(|step| format!("lora-step0000000{step}.safetensors"))),
        "{:?}",
        place.names("")
    );
    assert!(fs::read(place.at("lora-step00000002.safetensors")).unwrap() == second);
}

#[test]
fn a_result_that_does_not_say_its_step_is_numbered_when_its_run_is_extended() {
    let place = Place::new();
    place.run(&format!("{TRAIN} --steps 2")).succeeded();
    // The first release's minimal metadata had no step, and its last step no numbered save.
    fs::remove_file(place.at("lora-step00000002.safetensors")).unwrap();
    let mut bare = fs::read(place.at("lora.safetensors")).unwrap();
    let at = bare.windows(9).position(|key| key == b"\"ss_steps").unwrap();
    bare[at + 1] = b'x';
    fs::write(place.at("lora.safetensors"), &bare).unwrap();
    place.run(&format!("{TRAIN} --steps 2")).succeeded().said("Already finished");
    place.run(&format!("{TRAIN} --steps 3")).succeeded();
    assert!(place.contents("")["lora-step00000002.safetensors"] == bare);
    assert!(!place.at("lora.old-1.safetensors").exists());
}

#[test]
fn a_run_that_was_half_set_aside_is_joined_and_missing_samples_are_drawn() {
    let place = Place::new();
    let words = format!("{TRAIN} --steps 2 --sample-prompt a");
    place.run(&words).succeeded();
    let sample = "lora-samples/step00000002-1.png";
    let first = place.contents("");
    fs::remove_file(place.at(sample)).unwrap();
    place.run(&words).succeeded().said("Already finished");
    assert!(place.contents("")[sample] == first[sample]);

    fs::rename(place.at("lora.state"), place.at("lora.old-1.state")).unwrap();
    place.run(&format!("{words} --seed 1")).succeeded();
    assert!(place.contents("")["lora.old-1.safetensors"] == first["lora.safetensors"]);
}

#[test]
fn no_output_can_be_an_input_or_another_output() {
    let place = Place::new();
    place.run(&format!("{TRAIN} --steps 4 --sample-prompt a+sks")).succeeded();
    fs::write(place.at("run.json"), r#"{"rank": 2}"#).unwrap();
    let before = place.contents("");
    let usual = "train --model model --resolution 32 --steps 6";
    for (flags, cause) in [
        (
            "--out lora.safetensors --from-lora lora-step00000004.safetensors --save-every 4",
            "is an input",
        ),
        ("--out lora.safetensors --from-lora ./lora.state", "is an input"),
        ("--out lora.safetensors --from-lora subject/../lora.safetensors", "is also an input"),
        ("--out lora.safetensors --reg-data lora-samples --sample-prompt a", "is an input"),
        ("--out lora.safetensors --log lora-samples", "one of the run's own files"),
        ("--out model/unet/diffusion_pytorch_model.safetensors", "inside the model's folder"),
        ("--out model/tuned --full", "inside the model's folder"),
        ("--out subject/00.png", "something other than weights"),
        ("--out run.json run.json", "something other than weights"),
        ("--out new/", "is the name of a folder"),
        ("--out x.safetensors --class-prompt a --class-data subject", "another --class-data"),
        ("--out lora.journal", "that the run keeps beside its result"),
        ("--out other.report.html", "that the run keeps beside its result"),
        ("--out lora-step00000004.safetensors", "a save of the run in `lora.state`"),
    ] {
        let ran = place.run(&format!("{usual} --data subject {flags}"));
        ran.said(cause);
        assert!(ran.status == Some(2) && place.contents("") == before, "{flags}");
    }
    let replay = "replay --model model --full --batch lora.state --out model/vae/config.json";
    place.run(replay).said("is also an input");

    // With no save due at its step, an input stays where it is while its run is set aside.
    let input = "lora-step00000004.safetensors";
    place
        .run(&format!("{usual} --data subject --out lora.safetensors --from-lora {input}"))
        .succeeded();
    assert!(place.contents("")[input] == before[input] && place.at("lora.old-1.state").exists());
}

#[test]
fn a_copy_with_a_date_in_its_name_is_no_save() {
    let place = Place::new();
    let words = format!("{TRAIN} --save-every-epochs 1 --keep-saves 1");
    place.run(&format!("{words} --epochs 2")).succeeded();
    let copies = ["lora-20250101.safetensors", "lora-250101.safetensors"];
    copies.iter().for_each(|name| copy(&place.at("lora-000001.safetensors"), &place.at(name)));
    place.run(&format!("{words} --epochs 4")).succeeded();
    assert!(place.at("lora-000003.safetensors").exists());
    place.run(&format!("{words} --epochs 1 --restart")).succeeded();
    assert!(copies.iter().all(|name| place.at(name).exists()));
    place
        .run(&format!("{} --steps 1", TRAIN.replace("lora.safetensors", "lora-250102.safetensors")))
        .succeeded();
}

#[test]
fn results_whose_names_differ_only_at_the_end_share_no_file() {
    let place = Place::new();
    let outs = ["m-v1.5", "m-v1.6", "m-v1.safetensors", "m-v1"];
    for steps in [1, 2] {
        for (seed, out) in outs.iter().enumerate() {
            let words =
                format!("{} --seed {seed} --steps {steps}", TRAIN.replace("lora.safetensors", out));
            assert_eq!(place.run(&words).succeeded().steps(), [steps], "{out}");
        }
    }
    let names = place.names("");
    for ending in [".state", ".journal", "-step00000001.safetensors"] {
        assert_eq!(names.iter().filter(|name| name.ends_with(ending)).count(), outs.len());
    }
}

#[test]
fn a_run_that_is_set_aside_among_its_pictures_is_not_trained_on() {
    let place = Place::new();
    let words = format!("{} --steps 1 --sample-prompt a", TRAIN.replace("lora.", "subject/lora."));
    for flags in ["", "--restart", "--seed 1"] {
        let ran = place.run(&format!("{words} {flags}")).succeeded();
        ran.said("Data: 12 pictures");
        assert!(!ran.stderr.contains("leaving out"), "{}", ran.stderr);
    }
}

#[cfg(target_os = "linux")]
mod under_way {
    use std::os::unix::fs::PermissionsExt;
    use std::path::{Path, PathBuf};
    use std::process::Child;

    use super::*;
    use crate::supervision::{children, signal};

    const STEPS: u64 = 150;
    const UNET: &str = "model/unet/diffusion_pytorch_model.safetensors";

    /// Holds the run still at step 6 while `act` changes things. The cache is the place's own.
    fn at_step_6(place: &Place, flags: &str, mut act: impl FnMut(&Child)) -> Ran {
        fs::create_dir_all(place.at("out")).unwrap();
        let words = format!("{} --steps {STEPS} {flags}", TRAIN.replace("lora.", "out/lora."));
        let mut command = place.lorakiln(&words);
        command.env("LORAKILN_CACHE", place.at("cache"));
        watch(command, |event, child| {
            if is_step(event, 6) {
                let all = [children(child.id()), vec![child.id()]].concat();
                all.iter().for_each(|process| signal("STOP", *process));
                act(child);
                all.iter().for_each(|process| signal("CONT", *process));
            }
        })
    }

    /// Even its owner cannot write into a folder that a file has taken the place of.
    fn block(folder: &Path) {
        fs::remove_dir_all(folder).ok();
        fs::write(folder, "").unwrap();
    }

    fn last_saved(place: &Place, ran: &Ran) -> PathBuf {
        place.at(ran.of("saved").last().unwrap()["path"].as_str().unwrap())
    }

    #[test]
    fn stopping_gives_that_steps_lora_and_saving_can_be_asked_for() {
        let place = Place::new();
        let mut saver = None;
        let words =
            format!("{TRAIN} --steps 100000 --sample-prompt a+sks --set samples.skip_first=true");
        let ran = watch(place.lorakiln(&words), |event, child| {
            if is_step(event, 2) {
                saver = Some(
                    place
                        .lorakiln("save lora.safetensors")
                        .stdout(std::process::Stdio::piped())
                        .spawn()
                        .unwrap(),
                );
            } else if event["path"].as_str().is_some_and(|path| path.ends_with(".png")) {
                let answer = saver.take().unwrap().wait_with_output().unwrap();
                let step = &event["path"].as_str().unwrap()["lora-samples/".len()..][..12];
                assert!(
                    String::from_utf8_lossy(&answer.stdout)
                        .contains(&format!("lora-{step}.safetensors"))
                );
                signal("INT", child.id());
            }
        });
        let last = *ran.steps().last().unwrap();
        let ending = ran.events.last().unwrap();
        assert!(
            ran.status == Some(130) && ending["event"] == "interrupted" && ending["step"] == last
        );
        let save = place.at(&format!("lora-step{last:08}.safetensors"));
        assert_eq!(metadata(&save)["ss_steps"], last.to_string());
        place.run("save lora.safetensors").said("is not being trained now");
    }

    #[test]
    fn a_run_that_is_stopped_as_its_folder_goes_writes_that_step_again() {
        let place = Place::new();
        fs::create_dir(place.at("out")).unwrap();
        let flags = "--steps 9 --save-every 2 --sample-every 2 --set samples.skip_first=true";
        fs::write(place.at("slow.toml"), "[[samples.prompts]]\nprompt = 'a'\nsteps = 1000")
            .unwrap();
        let words = format!("{} slow.toml {flags}", TRAIN.replace("lora.", "out/lora."));
        let ran = watch(place.lorakiln(&words), |event, child| {
            // The picture of step 2 takes long, so no later step writes anything.
            if is_step(event, 2) {
                while !place.at("out/lora.state").exists() {
                    std::thread::yield_now();
                }
                fs::rename(place.at("out"), place.at("moved")).unwrap();
                signal("INT", child.id());
            }
        });
        ran.said("interrupted after step 2");
        assert!(
            place.at("out/lora.state").exists()
                && place.at("out/lora-step00000002.safetensors").exists()
        );
    }

    #[test]
    fn a_folder_that_is_deleted_or_renamed_is_made_again() {
        for renames in [false, true] {
            let place = Place::new();
            let ran = at_step_6(&place, "--save-every 20", |_| match renames {
                true => fs::rename(place.at("out"), place.at("moved")).unwrap(),
                false => fs::remove_dir_all(place.at("out")).unwrap(),
            });
            ran.succeeded().said("has been made again");
            assert_eq!(metadata(&place.at("out/lora.safetensors"))["ss_steps"], STEPS.to_string());
            let journal = fs::read_to_string(place.at("out/lora.journal")).unwrap();
            assert_eq!(journal.matches(r#""event":"step""#).count() as u64, STEPS);
            assert!(
                place.at("out/lora.state").exists() && place.at("out/lora.report.html").exists()
            );
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_gives_way_to_the_cache_and_the_run_resumes_from_there() {
        let results = [false, true].map(|stops| {
            let place = Place::new();
            let ran = at_step_6(&place, "", |child| {
                block(&place.at("out"));
                stops.then(|| signal("INT", child.id()));
            });
            assert_eq!(ran.status, Some(if stops { 130 } else { 0 }), "{}", ran.stderr);
            let save = last_saved(&place, &ran);
            let folder = save.parent().unwrap();
            ran.said(folder.to_str().unwrap());
            assert!(folder.starts_with(place.at("cache")));
            for path in [folder, &save, &folder.join("lora.state")] {
                assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
            }

            fs::remove_file(place.at("out")).unwrap();
            let again = at_step_6(&place, "", |_| panic!("the run started afresh")).succeeded();
            assert_eq!((ran.steps().len() + again.steps().len()) as u64, STEPS);
            assert!(save.exists() && place.at("out/lora.state").exists());
            place.changes("out/lora.safetensors")
        });
        assert_eq!(results[0], results[1]);
    }

    #[test]
    fn with_no_place_at_all_a_run_waits_and_one_that_is_stopped_tells_the_truth() {
        let place = Place::new();
        let block_both =
            || ["out", "cache/rescued"].into_iter().for_each(|name| block(&place.at(name)));
        let ran = at_step_6(&place, "", |child| {
            block_both();
            signal("INT", child.id());
        });
        ran.said("could not be saved");
        assert!(ran.status == Some(130) && ran.events.last().unwrap()["step"] == 0);
        assert!(!ran.stderr.contains("to resume"), "{}", ran.stderr);

        fs::remove_file(place.at("out")).and_then(|()| fs::create_dir(place.at("out"))).unwrap();
        let mut command =
            place.lorakiln(&format!("{} --steps {STEPS}", TRAIN.replace("lora.", "out/lora.")));
        command.env("LORAKILN_CACHE", place.at("cache"));
        let ran = watch(command, |event, _| {
            if is_step(event, 1) {
                block_both();
            } else if event["message"].as_str().is_some_and(|text| text.contains("waiting")) {
                fs::remove_file(place.at("out")).ok();
            }
        });
        ran.succeeded().said("waiting to try again");
        assert!(place.at("out/lora.safetensors").exists() && place.at("out/lora.state").exists());
    }

    #[test]
    fn a_model_that_is_replaced_stops_the_run_and_one_that_is_only_touched_does_not() {
        let original = fs::read(project("examples/doodle").join(UNET)).unwrap();
        let mut other = original.clone();
        let end = other.len();
        other[end - 64..].fill(0);
        let replace = |place: &Place, bytes: &[u8]| {
            fs::write(place.at("next"), bytes)
                .and_then(|()| fs::rename(place.at("next"), place.at(UNET)))
                .unwrap()
        };
        let calm = Place::new();
        at_step_6(&calm, "", |_| replace(&calm, &original)).succeeded();

        for kills in [false, true] {
            let place = Place::new();
            let ran = at_step_6(&place, "", |child| match kills {
                true => {
                    replace(&place, &other);
                    signal("KILL", children(child.id())[0]);
                }
                false => fs::write(place.at(UNET), &other).unwrap(),
            });
            ran.said("the model changed");
            assert!(ran.status == Some(2) && !place.at("out/lora.safetensors").exists());
            replace(&place, &original);
            let saved = ran.events.last().unwrap()["step"].as_u64().unwrap();
            assert!(kills || saved >= 6);
            assert_eq!(at_step_6(&place, "", |_| ()).succeeded().steps()[0], saved + 1);
            assert_eq!(place.changes("out/lora.safetensors"), calm.changes("out/lora.safetensors"));
        }
    }
}
