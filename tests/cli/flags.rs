//! kohya's flags on a command of lorakiln's, and the flags that make them needless.

use std::fs;

use crate::support::*;

const PLAN: &str = "plan --model model --data subject --out me.safetensors";
const SWAPPED: &str = "kohya's defaults";
const DATASET: &str = "[[datasets]]\nresolution = 32\nenable_bucket = false\n[[datasets.subsets]]\nimage_dir = 'more'";

fn place() -> Place {
    let place = Place::new();
    copy(&place.at("subject"), &place.at("more"));
    fs::write(place.at("sets.toml"), DATASET).unwrap();
    place
}

fn plan(place: &Place, words: &str) -> String {
    place.run(words).succeeded().events[0]["description"].to_string()
}

#[track_caller]
fn refused(place: &Place, words: &str, cause: &str) {
    let ran = place.run(words);
    ran.said(cause);
    assert_eq!(ran.status, Some(2));
}

#[test]
fn a_kohya_flag_is_warned_of_with_the_defaults_that_are_in_force() {
    let place = place();
    let warning = |words: &str| {
        let stderr = place.run(words).succeeded().stderr;
        stderr.lines().find(|line| line.contains(SWAPPED)).unwrap_or_default().to_owned()
    };
    let check = |words: &str, named: &[&str], unnamed: &[&str]| {
        let warning = warning(words);
        assert!(named.iter().all(|words| warning.contains(words)), "{warning}");
        assert!(!unnamed.iter().any(|words| warning.contains(words)), "{warning}");
    };

    check(
        &format!("{PLAN} --save_every_n_epochs 1"),
        &[
            "--lr 0.000002 (lorakiln: 0.0002), --rank 4 (lorakiln: 16), --alpha 1 (lorakiln: the rank)",
            "pictures.buckets false (lorakiln: true)",
            "--text-lr 0.000002 (lorakiln: the text encoder is not trained)",
            "use --save-every-epochs for --save_every_n_epochs",
        ],
        &["bucket_step", "--out"],
    );
    check(
        &format!("{PLAN} --network_dim 4 --lr 1e-4 --set alpha=1 --loss_type l1 --xformers"),
        &[
            "--steps 1600",
            "--rank for --network_dim, --set loss.kind=l1 for --loss_type; and leave out --xformers",
        ],
        &["--rank 4", "--lr 0", "--alpha"],
    );
    check("plan --model model --dataset_config sets.toml", &["--rank 4"], &["pictures."]);
    check("data sets.toml --flip_aug", &["--rank 4", "use --flip for"], &["pictures."]);

    fs::write(place.at("kohya.toml"), "network_dim = 8").unwrap();
    for words in [
        &format!("{PLAN} kohya.toml --learning_rate 1e-4"),
        "plan --pretrained_model_name_or_path model --train_data_dir subject",
    ] {
        assert_eq!(warning(words), "");
    }
}

#[test]
fn resume_is_needless_and_another_trainers_state_is_refused() {
    let place = place();
    fs::write(place.at("run"), "model = 'model'\ndata = 'subject'").unwrap();
    for words in [
        &format!("{PLAN} --resume"),
        &format!("--resume {PLAN}"),
        &format!("{PLAN} --resume me.state"),
        &format!("{PLAN} --resume=false"),
        "plan --resume run",
    ] {
        let ran = place.run(words).succeeded();
        ran.said("resuming is automatic");
        assert!(ran.events[0].to_string().contains("rank 16 and alpha 16"), "{words}");
    }
    assert_eq!(place.run("data --resume subject").succeeded().events.len(), 12);

    fs::create_dir(place.at("last-state")).unwrap();
    fs::write(place.at("kohya.toml"), "network_dim = 8\nresume = 'last-state'").unwrap();
    refused(&place, &format!("{PLAN} --resume last-state"), "cannot go on from `last-state`");
    refused(&place, &format!("{PLAN} kohya.toml --resume"), "`resume` names `last-state`");
    for (flags, rank) in [
        ("kohya.toml --ignore resume", "rank 8"),
        ("kohya.toml --resume=", "rank 8"),
        ("--resume last-state --ignore resume", "rank 4"),
    ] {
        assert!(plan(&place, &format!("{PLAN} {flags}")).contains(rank), "{flags}");
    }
}

#[test]
fn several_folders_are_repeated_and_saved_by_epochs() {
    let place = place();
    let flags = "--data more --repeats 2 --epochs 3 --save-every-epochs 1 --keep-saves 1";
    let train = TRAIN.replace("--batch 2", "--batch 48");
    place.run(&format!("{train} {flags}")).succeeded().said("3 epochs of 1 step (48 pictures");
    let saves = ["lora-000001", "lora-000002"];
    assert_eq!(saves.map(|save| place.at(&format!("{save}.safetensors")).exists()), [false, true]);

    copy(&place.at("subject"), &place.at("class"));
    for (words, expected) in [
        ("plan lora.lorakiln.toml --data more --data subject", "Data: 24 pictures"),
        (&format!("{PLAN} --data sets.toml"), "24 pictures in 2 buckets"),
        (&format!("{PLAN} --data more --repeats 2 --set pictures.repeats=3"), "(72 pictures"),
        // All twelve regularization pictures are used, twice each.
        (&format!("{PLAN} --reg-data class --repeats 2"), "12 of them for regularization"),
    ] {
        assert!(plan(&place, words).contains(expected), "{words}");
    }
    for (flags, cause) in [
        ("--data ./subject", "is given twice"),
        ("--data sets.toml --data more", "`sets.toml` names it too"),
        ("--data sets.toml --data sets.toml", "more than one dataset TOML"),
        ("--repeats 0", "--repeats cannot be 0"),
        ("--save-every-epochs 0", "--save-every-epochs cannot be 0"),
    ] {
        refused(&place, &format!("{PLAN} {flags}"), cause);
    }
}

#[test]
fn a_preset_lies_under_the_other_flags_and_suits_the_kind_of_run() {
    let place = Place::new();
    let train = "train --model model --data subject --resolution 32 --steps 1 --preset style";
    let config = |name: &str, flags: &str| {
        place.run(&format!("{train} --out {name} --sample-prompt a {flags}")).succeeded();
        let file = place.at(&format!("{}.lorakiln.toml", name.trim_end_matches(".safetensors")));
        lorakiln::TrainConfig::open(file, |_| ()).unwrap()
    };
    let lora = config("a.safetensors", "--preset attn-only --lr 0.01");
    assert_eq!((lora.rank, lora.learning_rate, lora.pictures.flip), (32, 0.01, true));
    assert!(lora.adapter.preset.is_some() && lora.sample_prompts == ["a"]);
    assert_eq!(config("b.safetensors", "--optimizer prodigy --rank 2").learning_rate, 1.0);
    assert_eq!(config("whole", "--full").learning_rate, 1e-5);
    let twice = place.run(&format!("{train} --preset person"));
    assert_eq!(twice.status, Some(2));
    twice.said("two recipes");
}
