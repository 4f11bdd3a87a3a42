//! Jobs of several ranks, under both families of MPI. Each must learn what one process learns.

use std::io::Write;
use std::process::{Child, Command};
use std::{env, fs};

use crate::supervision::{children, signal};
use crate::support::*;

const FAMILIES: [&str; 2] = ["openmpi", "mpich"];
const RUN: &str = "train --model model --data subject --resolution 32 --batch 5 --device cpu --set saving.precision=f32";
const LORA: &str = "--rank 2 --lr 1e-3";
const FULL: &str = "--full --lr 1e-4";
/// Of what was learned. AdamW magnifies the rounding of gradients that are near zero.
const ROUNDING: f32 = 5e-3;

/// A place to run in, unless MPI is missing.
fn place() -> Option<Place> {
    if env::var_os("LORAKILN_REQUIRE_MPI").is_none() {
        std::io::stderr().write_all(b"\n*** MPI WAS NOT TESTED. Run scripts/test. ***\n").unwrap();
        return None;
    }
    Some(Place::new())
}

fn binary() -> String {
    BINARY.replace(' ', "+")
}

fn launcher(place: &Place, family: &str, words: &str) -> Command {
    let flags =
        if family == "openmpi" { "--allow-run-as-root --oversubscribe --bind-to none" } else { "" };
    place.command(format!("mpirun.{family}"), &format!("{flags} {words}"))
}

fn job(place: &Place, family: &str, ranks: usize, words: &str) -> Command {
    launcher(place, family, &format!("-n {ranks} {} {words}", binary()))
}

fn run(command: Command) -> Ran {
    watch(command, |_, _| ())
}

/// The process of one of a launcher's ranks.
fn process_of(launcher: &Child, rank: usize) -> u32 {
    let is_it = |id: &u32| {
        let variables = fs::read_to_string(format!("/proc/{id}/environ")).unwrap_or_default();
        variables.split('\0').any(|pair| {
            ["PMI_RANK", "OMPI_COMM_WORLD_RANK"].iter().any(|name| pair == format!("{name}={rank}"))
        })
    };
    let direct = children(launcher.id());
    direct
        .iter()
        .copied()
        .find(is_it)
        .or_else(|| direct.into_iter().flat_map(children).find(is_it))
        .unwrap()
}

#[test]
fn two_and_three_ranks_learn_what_one_learns_of_a_batch_that_does_not_divide() {
    let Some(place) = place() else { return };
    for (recipe, ending) in [(LORA, ".safetensors"), (FULL, "")] {
        let words = |name: &str| format!("{RUN} {recipe} --steps 4 --out {name}{ending}");
        let one = place.run(&words("one")).succeeded();
        for (family, ranks) in FAMILIES.into_iter().flat_map(|family| [(family, 2), (family, 3)]) {
            let name = format!("{family}{ranks}");
            let ran = run(job(&place, family, ranks, &words(&name))).succeeded();
            assert_eq!((ran.steps(), ran.of("done").len()), (one.steps(), 1));
            let shares = shares(ran.of("plan")[0]);
            assert!(
                shares.len() == ranks && !shares.contains(&0) && shares.iter().sum::<u64>() == 5
            );
            let last_loss = |ran: &Ran| ran.of("step")[3]["loss"].as_f64().unwrap();
            assert!((last_loss(&ran) - last_loss(&one)).abs() < 1e-4);
            let gap = gap(&place, &format!("{name}{ending}"), &format!("one{ending}"));
            assert!(gap < ROUNDING, "{recipe} under {name}: {gap}");
        }
    }
}

#[test]
fn every_kind_of_work_is_shared_and_a_run_goes_on_with_any_number_of_ranks() {
    let Some(place) = place() else { return };
    let looks = "--held-out 0.2 --sample-prompt a+sks --sample-prompt a+cat --sample-prompt a --set samples.skip_first=true";
    crate::depth::write_maps(&place, 0);
    let recipes = [
        (format!("{LORA} --depth maps"), ".safetensors"),
        (
            format!(
                "--rank 2 --optimizer prodigy --ema 0.5 --max-weight-norm 1e-5 --text-lora {looks}"
            ),
            ".safetensors",
        ),
        (
            format!(
                "{LORA} --set pictures.random_crop=true --shuffle-tags --trigger sks --set loss.preservation=1"
            ),
            ".safetensors",
        ),
        (format!("{FULL} --optimizer adamw-schedule-free"), ""),
    ];
    for (number, (recipe, ending)) in recipes.iter().enumerate() {
        let [one, many] = ["one", "many"].map(|name| format!("{name}{number}{ending}"));
        let words = |name: &str, steps| {
            format!("{RUN} {recipe} --warm-up 0 --schedule constant --steps {steps} --out {name}")
        };
        let alone = place.run(&words(&one, 6)).succeeded();
        run(job(&place, "mpich", 3, &words(&many, 2))).succeeded();
        place.run(&words(&many, 3)).succeeded();
        let ran = run(job(&place, "openmpi", 2, &words(&many, 6))).succeeded();
        assert_eq!(ran.steps(), [4, 5, 6]);
        let gap = gap(&place, &many, &one);
        assert!(gap < ROUNDING, "{recipe}: {gap}");

        let held_out = |ran: &Ran| {
            ran.of("held_out").last().map_or(0.0, |event| event["loss"].as_f64().unwrap())
        };
        assert!((held_out(&ran) - held_out(&alone)).abs() < 1e-5);
    }
    for prompt in 1..=3 {
        let [one, many] = ["one", "many"]
            .map(|name| place.pixels(&format!("{name}1-samples/step00000006-{prompt}.png")));
        assert!(one.iter().zip(many).all(|(a, b)| a.abs_diff(b) <= 1));
    }
}

/// The second host has neither the first's cache nor its folder for the result and the class pictures.
#[test]
fn ranks_on_two_hosts_without_a_shared_disk_learn_the_same_over_tcp() {
    let Some(place) = place() else { return };
    fs::create_dir(place.at("own")).unwrap();
    let prior = format!("{LORA} --class-prompt a+face --class-pictures 2");
    let script = project("tests/mpi/two-hosts");
    for (recipe, ending) in [(&prior[..], ".safetensors"), (FULL, "")] {
        let words = |name: &str| format!("{RUN} {recipe} --steps 3 --out own/{name}{ending}");
        place.run(&words("one")).succeeded();
        for family in FAMILIES {
            let mut command =
                place.command(&script, &format!("{family} own {} {}", binary(), words(family)));
            command.env("LORAKILN_CACHE", place.at("own/cache"));
            let ran = run(command).succeeded();
            let replicas = &ran.of("plan")[0]["replicas"];
            assert_eq!([&replicas[0]["host"], &replicas[1]["host"]], ["first", "second"]);
            let sent: u64 =
                ran.of("step").iter().map(|step| step["sent_bytes"].as_u64().unwrap()).sum();
            let received: u64 = ran.stderr.trim_end().rsplit(' ').next().unwrap().parse().unwrap();
            assert!(received > sent && sent > 100_000, "{received} for {sent}");
            assert!(
                gap(&place, &format!("own/{family}{ending}"), &format!("own/one{ending}"))
                    < ROUNDING
            );
        }
    }
}

#[test]
fn a_job_whose_rank_is_killed_stopped_or_silent_resumes_on_fewer() {
    let Some(place) = place() else { return };
    let words =
        |name: &str| format!("{RUN} {LORA} --steps 60 --save-every 5 --out {name}.safetensors");
    place.run(&words("one")).succeeded();
    let cases = [
        ("openmpi", "KILL", "rank 2 "),
        ("mpich", "KILL", "BAD TERMINATION"),
        ("mpich", "TERM", "interrupted after step"),
        ("openmpi", "STOP", "has been silent for 10 s"),
    ];
    for (family, name, cause) in cases {
        let out = format!("{family}-{name}");
        let mut command = job(&place, family, 3, &words(&out));
        command.env("LORAKILN_RANK_TIMEOUT", "10");
        let ended = watch(command, |event, launcher| {
            if is_step(event, 7) {
                signal(name, process_of(launcher, 2));
            }
        });
        assert!(ended.status != Some(0) && ended.of("done").is_empty(), "{}", ended.stderr);
        ended.said(cause);

        let resumed = run(job(&place, family, 2, &words(&out))).succeeded();
        let least = if name == "TERM" { *ended.steps().last().unwrap() } else { 5 };
        assert!(resumed.steps()[0] > least, "{out}");
        assert!(gap(&place, &format!("{out}.safetensors"), "one.safetensors") < ROUNDING, "{out}");
    }
}

#[test]
fn a_scheduler_that_ends_the_launcher_leaves_every_shard_of_a_whole_model_saved() {
    let Some(place) = place() else { return };
    let words = |name: &str, steps| {
        format!("{RUN} {FULL} --schedule constant --steps {steps} --out {name}")
    };
    let ended = watch(job(&place, "mpich", 3, &words("many", 9999)), |event, launcher| {
        if is_step(event, 3) {
            signal("TERM", launcher.id());
        }
    });
    let last = *ended.steps().last().unwrap();
    ended.said(&format!("interrupted after step {last}"));
    let resumed = run(job(&place, "mpich", 2, &words("many", last + 2))).succeeded();
    assert_eq!(resumed.steps(), [last + 1, last + 2]);
    place.run(&words("one", last + 2)).succeeded();
    assert!(gap(&place, "many", "one") < ROUNDING);
}

#[test]
fn a_rank_with_another_model_picture_setting_or_build_is_named_before_any_step() {
    let Some(place) = place() else { return };
    for folder in ["model", "subject"] {
        copy(&place.at(folder), &place.at(&format!("copy/{folder}")));
        copy(&place.at(folder), &place.at(&format!("other/{folder}")));
    }
    let caption = place.names("subject").into_iter().find(|name| name.ends_with(".txt")).unwrap();
    fs::write(place.at("other/subject").join(caption), "another").unwrap();
    let weights = place.at("other/model/unet/diffusion_pytorch_model.safetensors");
    let mut tensors = read(&weights);
    tensors.values_mut().next().unwrap().1[0] += 1.0;
    write(&weights, &tensors);
    // `cp` closes the file before any other test's child can inherit it.
    assert!(
        place
            .program("sh")
            .args(["-c", "cp \"$0\" rebuilt && echo >>rebuilt", BINARY])
            .status()
            .unwrap()
            .success()
    );

    let first = format!("{} {RUN} {LORA} --steps 1 --out lora.safetensors", binary());
    let pair = |second: String| {
        run(launcher(&place, "mpich", &format!("-n 1 {first} --json : -n 1 {second}")))
    };
    for (from, to, cause) in [
        ("--model model", "--model other/model", "its run differs from rank 0's in the model"),
        (
            "--data subject",
            "--data other/subject",
            "is not among rank 0's pictures, or has another caption",
        ),
        ("--lr 1e-3", "--lr 2e-3", "its run differs from rank 0's in --lr"),
        (&binary(), "./rebuilt", "runs another release or build"),
    ] {
        let ran = pair(first.replace(from, to));
        assert_eq!((ran.status, ran.steps().len()), (Some(2), 0), "{}", ran.stderr);
        ran.said("error: rank 1 on ");
        ran.said(cause);
    }
    pair(first.replace(" model", " copy/model").replace(" subject", " copy/subject")).succeeded();
}

#[test]
fn ranks_that_do_not_fit_in_their_machines_memory_say_what_would() {
    let Some(place) = place() else { return };
    let words = |ram: &str| format!("{RUN} {LORA} --steps 1 --out lora.safetensors --ram {ram}");
    let refused = run(job(&place, "mpich", 2, &words("300MiB")));
    assert_eq!(refused.status, Some(2));
    let needed =
        refused.stderr.split("they would fit in ").nth(1).unwrap().split(':').next().unwrap();
    run(job(&place, "mpich", 2, &words(&needed.replace(' ', "")))).succeeded();
}

#[test]
fn tasks_with_outs_of_their_own_run_alone_even_several_times() {
    let Some(place) = place() else { return };
    let train = format!(
        "\"$LORAKILN\" {RUN} {LORA} --steps 1 --json --out \"$1-$PMI_RANK$OMPI_COMM_WORLD_RANK-$turn.safetensors\""
    );
    fs::write(place.at("sweep.sh"), format!("set -e\nfor turn in a b; do {train}; done")).unwrap();
    for family in FAMILIES {
        let mut command = launcher(&place, family, &format!("-n 2 sh sweep.sh {family}"));
        command.env("LORAKILN", BINARY).env("TMPDIR", place.at(""));
        let ran = run(command).succeeded();
        assert!(
            ran.of("done").len() == 4 && ran.of("plan").into_iter().all(|plan| shares(plan) == [5])
        );
    }
}

#[test]
fn without_a_library_tasks_that_share_an_out_stop_and_others_run_alone() {
    let place = Place::new();
    let task = |rank: usize, out: &str, steps: usize| {
        let mut command =
            place.lorakiln(&format!("{RUN} {LORA} --steps {steps} --out {out}.safetensors"));
        command.env("SLURM_PROCID", rank.to_string()).env("SLURM_STEP_NUM_TASKS", "2");
        command.env("LORAKILN_MPI", "absent.so");
        command
    };
    let mut second = None;
    let first = watch(task(0, "same", 99999), |event, _| {
        if is_step(event, 1) {
            run(task(1, "own", 1)).succeeded().said("it runs alone");
            second = Some(run(task(1, "same", 99999)));
        }
    });
    for ran in [first, second.unwrap()] {
        assert_eq!(ran.status, Some(2));
        ran.said("which cannot train together, as no MPI library can be loaded (absent.so");
    }
    assert!(
        place.at("same.state").exists()
            && place.names("").iter().all(|name| !name.starts_with('.'))
    );
}

#[test]
fn each_rank_takes_its_machines_cards_by_its_local_rank() {
    let Some(place) = place().and_then(|_| crate::card::place()) else { return };
    let devices = |device: &str| {
        let words = format!(
            "-n 2 {} plan --model model --data subject --resolution 32 --batch 4 --device {device}",
            binary()
        );
        let script =
            project("tests/smallcard/smallcard.py").display().to_string().replace(' ', "+");
        let ran = run(place
            .command("python3", &format!("{script} 64 --and 64 --and 64 -- mpirun.mpich {words}")))
        .succeeded();
        assert_eq!(ran.of("plan").len(), 1);
        let replicas = ran.of("plan")[0]["replicas"].as_array().unwrap().iter();
        Vec::from_iter(
            replicas.map(|replica| {
                format!("{} {}", replica["rank"], replica["device"].as_str().unwrap())
            }),
        )
    };
    assert_eq!(devices("auto"), ["0 vulkan", "1 vulkan:1"]);
    assert_eq!(devices("webgpu"), ["0 webgpu", "1 webgpu:1"]);
    assert_eq!(devices("all"), ["0 vulkan", "0 vulkan:2", "1 vulkan:1"]);
}
