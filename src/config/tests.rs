//! Each kind of config as people save it, and damaged.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::foreign::Flags;
use super::*;
use crate::event::Event;
use crate::testing::{damaged, largest_allocation, seeded};

const NAMES: [&str; 5] =
    ["kohya.toml", "datasets.toml", "gui.json", "toolkit.yaml", "version-1.toml"];

fn fixture(name: &str) -> String {
    fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/configs").join(name),
    )
    .unwrap()
}

/// The config in a file of this name, after kohya's flags and any `--ignore`, and the notices.
pub(super) fn read(
    name: &str,
    bytes: impl AsRef<[u8]>,
    flags: &str,
) -> Result<(TrainConfig, String)> {
    let folder = tempfile::tempdir().unwrap();
    let notices = RefCell::new(String::new());
    fs::write(folder.path().join(name), bytes).unwrap();
    let (flags, ignore) = flags.split_once("--ignore ").unwrap_or((flags, ""));
    let flags = Flags::extract(&mut flags.split_whitespace().map(Into::into).collect());
    let ignore: Vec<_> = ignore.split_whitespace().map(Into::into).collect();
    let report = |event| {
        if let Event::Notice { message } = event {
            *notices.borrow_mut() += &(message + "\n")
        }
    };
    let config =
        Sources { file: Some(&folder.path().join(name)), flags, ignore: &ignore }.read(&report)?;
    Ok((config, notices.into_inner()))
}

#[track_caller]
pub(super) fn has(config: &TrainConfig, expected: Value) {
    let all: Value = serde_json::from_str(&serde_json::to_string(config).unwrap()).unwrap();
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(all.pointer(&format!("/{}", key.replace('.', "/"))), Some(value), "{key}");
    }
}

#[track_caller]
fn refusal(name: &str, text: &str, flags: &str) -> String {
    let error = read(name, text, flags).unwrap_err();
    format!("{}; {}", error.to_string().split_once("`, ").unwrap().1, error.remedy())
}

#[test]
fn kohyas_toml_is_honoured_with_its_own_defaults_and_its_flags_win() {
    let text = format!("\u{feff}{}", fixture("kohya.toml").replace('\n', "\r\n"));
    let (config, notices) =
        read("a.toml", text, "--network_dim=8 --flip_aug --max_token_length 150").unwrap();
    has(
        &config,
        json!({
            "rank": 8, "alpha": 1.0, "batch": 2, "epochs": 3, "steps": null, "resolution": 768, "learning_rate": 0.001,
            "model_options.clip_skip": 2, "model_options.max_tokens": 150, "adapter.text_learning_rate": 0.0005,
            "adapter.conv_rank": 2, "adapter.conv_alpha": 1.0, "adapter.dropout": 0.1, "adapter.rank_dropout": 0.1,
            "optimizer.kind": "adamw8bit", "optimizer.beta2": 0.99, "optimizer.weight_decay": 0.1,
            "schedule.shape": "restarts", "schedule.warmup": 40.0, "schedule.cycles": 2, "schedule.power": null,
            "schedule.decay_steps": null, "schedule.final_lr_ratio": null,
            "loss.min_snr": 5.0, "loss.multires_iterations": 4, "loss.guidance": 1.0, "pictures.flip": true,
            "pictures.max_bucket_side": 1024, "pictures.keep_tags": 1, "saving.precision": "bf16",
        }),
    );
    assert_eq!(
        [config.model, config.out],
        ["models/base.safetensors", "made/here/mine.safetensors"].map(Path::new)
    );
    assert!(
        notices.ends_with(": guidance_scale, huggingface_token, mixed_precision, xformers\n"),
        "{notices}"
    );
}

#[test]
fn in_a_dataset_toml_the_innermost_value_wins() {
    let (config, _) = read("a.toml", fixture("datasets.toml"), "").unwrap();
    has(
        &config,
        json!({
            "batch": 2, "learning_rate": 0.0002,
            "folders.0.repeats": 2, "folders.0.flip": true, "folders.0.buckets": true, "folders.0.prefix": "drawn,",
            "folders.1.regularization": true, "folders.1.caption": "a circle", "folders.1.prefix": null, "folders.1.resolution": [512, 512],
            "folders.2.resolution": [384, 256], "folders.2.buckets": false, "folders.2.flip": false,
        }),
    );
    assert_eq!(config.folders[1].folder, Path::new("class/faces"));
}

#[test]
fn of_the_guis_widgets_only_those_in_use_count() {
    let (config, notices) = read("a.json", fixture("gui.json"), "").unwrap();
    has(
        &config,
        json!({
            "epochs": 4, "resolution": 512, "learning_rate": 0.001, "adapter.text_learning_rate": null,
            "adapter.conv_rank": null, "adapter.layers": ["single_blocks."], "model_options.quantize": "int8",
            "model_options.max_tokens": 24, "optimizer.kind": "adafactor", "optimizer.adafactor.relative_step": false,
            "schedule.warmup": 0.1, "flow.shift": 3.0, "flow.timesteps": "sigmoid", "loss.min_snr": null,
            "loss.multires_iterations": 0, "loss.input_perturbation": 0.1, "samples.skip_first": true, "samples.every_epochs": 1,
            "samples.prompts.0.prompt": "a red star", "samples.prompts.0.height": 48, "samples.prompts.0.guidance": 3.5,
        }),
    );
    assert!(notices.contains("not known, and passed over: widget_of_next_year\n"), "{notices}");
}

#[test]
fn ai_toolkits_yaml_is_honoured_with_its_own_defaults() {
    let (config, notices) = read("a.yaml", fixture("toolkit.yaml"), "").unwrap();
    has(
        &config,
        json!({
            "batch": 2, "steps": 50, "save_every": 1, "saving.keep": 1, "learning_rate": 1.0, "trigger": "zwx",
            "adapter.text_learning_rate": 1.0, "optimizer.epsilon": 1e-6, "optimizer.ema_decay": 0.5, "optimizer.prodigy.d0": 0.001,
            "schedule.shape": "constant", "folders.1.resolution": [768, 768], "folders.1.upscale": false,
            "saving.metadata": { "name": "face" }, "samples.prompts.0.seed": 7, "samples.prompts.1.seed": 8,
            "samples.prompts.1.strength": 0.5, "samples.prompts.1.width": 48, "samples.prompts.1.steps": 2,
        }),
    );
    assert_eq!(config.out, Path::new("results/face/face.safetensors"));
    assert!(notices.contains("lorakiln has no `ddpm`"), "{notices}");
}

#[test]
fn what_would_change_the_result_is_refused_by_name_and_a_typo_gets_a_guess() {
    let kohya = fixture("kohya.toml");
    let t5 = "--network_args train_t5xxl=True --color_aug";
    for (name, text, flags, expected) in [
        (
            "a.toml",
            &*kohya,
            t5,
            "lorakiln cannot do `color_aug`, or `network_args.train_t5xxl`, and the result would differ; add --ignore color_aug,train_t5xxl to go on without",
        ),
        (
            "a.toml",
            &kohya,
            "--netwrok_alpha 2",
            "`netwrok_alpha` is not a setting that lorakiln knows; did you mean `network_alpha`? Or add --ignore netwrok_alpha to go on without it",
        ),
        ("a.toml", &kohya, "--network_dim many", "`network_dim` is `many`; give it a whole number"),
        (
            "a.toml",
            &kohya,
            "--ignore nothing",
            "there is no `nothing` to ignore; leave that --ignore out",
        ),
        (
            "a.toml",
            "rank = 4\n[loss]\nmin_srn = 5",
            "",
            "`loss.min_srn` is not a setting; did you mean `loss.min_snr`?",
        ),
        (
            "a.toml",
            "lorakiln_config_version = 2",
            "",
            "it was written by a newer lorakiln; use that version",
        ),
    ] {
        assert_eq!(refusal(name, text, flags), expected);
    }
    assert!(
        refusal("a.toml", &kohya, "--optimizer_type DAdaptation")
            .contains("`optimizer_type` = DAdaptation (it has AdamW,")
    );
    assert!(
        refusal("a.yaml", &fixture("toolkit.yaml").replace("type: lora", "type: lorm"), "")
            .contains("`network.type` = lorm")
    );
    assert!(
        read("a.toml", &kohya, &format!("{t5} --ignore color_aug train_t5xxl"))
            .unwrap()
            .1
            .contains("as --ignore says")
    );
    let broken =
        read("a.toml", kohya.replace("\"a-secret\"", "\"a-secret"), "").unwrap_err().to_string();
    assert!(broken.contains("at line 36") && !broken.contains("secret"), "{broken}");
}

#[test]
fn windows_paths_are_read_however_they_were_quoted() {
    for written in
        [r#""C:\\train\\new""#, r"'C:\train\new'", r#""C:\train\new""#, r#"'"C:/train/new"'"#]
    {
        let (config, _) =
            read("a.toml", format!("train_data_dir = {written}\noutput_dir = \"D:/x\""), "")
                .unwrap();
        assert_eq!(config.data, Path::new("C:/train/new"), "{written}");
    }
    let (config, _) = read("a.toml", r#"data = "C:\Users\me\pictures""#, "").unwrap();
    assert_eq!(config.data, Path::new("C:/Users/me/pictures"));
}

#[test]
fn prodigy_has_its_default_rate_however_it_is_chosen() {
    let rate = |text: &str| read("a.toml", text, "").unwrap().0.learning_rate;
    assert_eq!(rate("[optimizer]\nkind = 'prodigy'"), 1.0);
    assert_eq!(rate("learning_rate = 0.5\n[optimizer]\nkind = 'prodigy'"), 0.5);
    let set = native::set(TrainConfig::new("", "", ""), "optimizer.kind=prodigy").unwrap();
    assert_eq!(set.learning_rate, 1.0);
}

#[test]
fn our_own_toml_prints_every_config_so_that_it_reads_back_the_same() {
    for name in NAMES {
        let config = TrainConfig {
            seed: u64::MAX,
            accumulated: None,
            ..read(name, fixture(name), "").unwrap().0
        };
        let (again, notices) = read("a.toml", native::print(&config), "").unwrap();
        assert_eq!((json!(again), notices), (json!(config), String::new()), "{name}");
    }
    let text = "rank = '8'\ntrigger = ''\n[pictures]\nflip = 'True'\n[[folders]]\nfolder = 'b'\nrepeats = 3";
    let config = native::set(read("a.toml", text, "").unwrap().0, "pictures.keep_tags=2").unwrap();
    has(
        &config,
        json!({ "rank": 8, "trigger": null, "folders.0.flip": true, "folders.0.repeats": 3, "folders.0.keep_tags": 2 }),
    );
}

#[test]
fn a_config_of_format_version_1_still_opens() {
    let (config, _) = read("a.toml", fixture("version-1.toml"), "").unwrap();
    has(
        &config,
        json!({ "rank": 1, "optimizer.kind": "prodigy", "optimizer.ema_decay": 0.5, "pictures.flip": true }),
    );
}

#[test]
fn a_yaml_that_would_unfold_to_billions_of_values_is_refused() {
    let levels = (1..12)
        .map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    assert!(read("a.yaml", format!("a0: &a0 x\n{}", levels.collect::<String>()), "").is_err());
}

proptest! {
    #![proptest_config(seeded(600))]

    /// Damage to a name or a number may leave another valid config. A byte that no text has cannot.
    #[test]
    fn a_damaged_config_is_an_error_or_a_valid_config(
        (name, bytes) in prop::sample::select(&NAMES[..]).prop_flat_map(|name| (Just(name), damaged(fixture(name).into(), usize::MAX))),
    ) {
        let (result, largest) = largest_allocation(|| read(name, &bytes, ""));
        prop_assert!(largest < 1 << 20);
        match result {
            Ok((config, _)) => prop_assert!(!bytes.contains(&0) && config.check_settings().is_ok()),
            Err(error) => prop_assert!(error.to_string().contains(name) && !error.remedy().is_empty()),
        }
    }
}

#[test]
fn each_example_is_a_run_once_it_has_its_paths() {
    for name in [
        "sdxl-full",
        "dreambooth",
        "marigold",
        "character",
        "style",
        "one-picture",
        "z-image",
        "klein",
        "krea2",
        "anima",
        "chroma",
    ] {
        let path = format!("{}/examples/{name}.toml", env!("CARGO_MANIFEST_DIR"));
        let mut config = TrainConfig::open(path, |event| panic!("{event:?}")).unwrap();
        config.model = "model".into();
        config.data = "pictures".into();
        config.pictures.depth = (name == "marigold").then(|| "maps".into());
        config.check().unwrap();
    }
}

#[test]
fn an_entry_of_the_metadata_is_text_and_its_key_may_have_dots() {
    let text =
        "lorakiln_config_version = '1'\n[saving.metadata]\nmodelspec.author = 'Me'\ngone = 'x'";
    let mut config = super::native::read(toml::from_str(text).unwrap()).unwrap();
    for setting in ["modelspec.title=Ada, v2", "\"a.b\"=\"c\"", "version=1.10", "gone="] {
        config.set(&format!("saving.metadata.{setting}")).unwrap();
    }
    let expected = json!({"modelspec.author": "Me", "modelspec.title": "Ada, v2", "a.b": "c", "version": "1.10"});
    assert_eq!(json!(config.saving.metadata), expected);
    assert_eq!(super::native::parse(&config.to_toml()).unwrap().saving, config.saving);
}

#[test]
fn an_earlier_key_is_its_present_one_in_files_folders_and_assignments() {
    let read = |text: &str| super::native::read(toml::from_str(text).unwrap());
    let earlier =
        "[optimizer]\nlargest_norm = 2\n[loss]\nknee = 0.5\n[[folders]]\nleast_side = 64\n";
    let present = "[optimizer]\nmax_grad_norm = 2\n[loss]\nhuber_c = 0.5\n[[folders]]\nmin_bucket_side = 64\n";
    let mut config = read(earlier).unwrap();
    assert_eq!(config.to_toml(), read(present).unwrap().to_toml());
    assert_eq!(
        (config.optimizer.max_grad_norm, config.folders[0].min_bucket_side),
        (2.0, Some(64))
    );
    assert!(super::native::recognizes(&toml::from_str("[loss]\nknee = 0.5").unwrap()));

    config.set("pictures.most_side=128").unwrap();
    config.set("optimizer={ average = 0.9 }").unwrap();
    assert_eq!(
        (config.folders[0].max_bucket_side, config.optimizer.ema_decay),
        (Some(128), Some(0.9))
    );

    let twice = read("[loss]\nknee = 0.5\nhuber_c = 0.5").unwrap_err();
    assert_eq!(
        twice.to_string(),
        "`loss.knee` and `loss.huber_c` are one setting, and both are given"
    );
}

#[test]
fn a_config_that_was_printed_with_earlier_keys_is_told_from_an_edited_one() {
    let config = super::TrainConfig::new("model", "pictures", "out");
    let earlier =
        config.to_toml().replace("max_grad_norm", "largest_norm").replace("huber_c", "knee");
    let earlier = earlier.parse::<toml::Table>().unwrap().to_string();
    assert!(super::native::is_printed(&config.to_toml(), &config));
    assert!(super::native::is_printed(&earlier, &config));
    assert!(!super::native::is_printed(&format!("# mine\n{earlier}"), &config));
    assert!(!super::native::is_printed(&earlier.replace("rank = 16\n", ""), &config));
}

/// The server holds a run to its folders by these marks.
#[test]
fn every_setting_that_names_a_file_says_so() {
    let mut config = super::TrainConfig::new("model", "data", "out");
    config.folders.push(super::Pictures { folder: "folders".into(), ..Default::default() });
    let keys = [
        "model_options.vae",
        "model_options.clip_l",
        "model_options.t5",
        "model_options.t5_tokenizer",
        "model_options.text_encoder",
        "model_options.tokenizer",
        "adapter.from",
        "prior.folder",
        "pictures.masks",
        "pictures.depth",
        "pictures.metadata",
        "saving.log",
    ];
    keys.iter().for_each(|key| config.set(&format!("{key}={key}")).unwrap());
    let paths = super::walk::paths(&config);
    let named = keys.into_iter().chain(["model", "data", "out", "folders"]);
    assert!(named.map(std::path::PathBuf::from).all(|path| paths.contains(&path)), "{paths:?}");
    assert_eq!(paths.iter().filter(|path| path.ends_with("pictures.masks")).count(), 2);

    // No field of a path's type is without a mark.
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/config");
    for file in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let text = std::fs::read_to_string(&file).unwrap_or_default();
        let lines: Vec<_> = text.lines().filter(|line| !line.contains("#[schemars(")).collect();
        for pair in lines.windows(2).filter(|_| !file.ends_with("sample.rs")) {
            let is_path_field = pair[1].starts_with("    pub ")
                && pair[1].ends_with(',')
                && pair[1].contains("PathBuf");
            assert!(
                !is_path_field || pair[0].contains("path\")]"),
                "{}: {}",
                file.display(),
                pair[1]
            );
        }
    }
}
