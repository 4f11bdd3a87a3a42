//! What musubi's settings, datasets and prompts become, by its source.

use std::fs;

use serde_json::{Value, json};

use crate::config::TrainConfig;
use crate::config::tests::{has, read};

const Z_IMAGE: &str = "dit = 'z.safetensors'\nnetwork_module = 'networks.lora_zimage'\n";
const KLEIN: &str = "dit = 'k.safetensors'\nnetwork_module = 'musubi_tuner.networks.lora_flux_2'
    model_version = 'klein-base-9b'\n";
const KREA: &str = "dit = 'raw.safetensors'\nnetwork_module = 'networks.lora_krea2'\n";
const KONTEXT: &str = "dit = 'k.safetensors'\nnetwork_module = 'networks.lora_flux'\n";

#[track_caller]
fn toml(start: &str, rest: &str) -> (TrainConfig, String) {
    read("a.toml", format!("{start}{rest}"), "").unwrap()
}

#[track_caller]
fn refusal(text: &str) -> String {
    let error = read("a.toml", text, "").unwrap_err();
    format!("{error}; {}", error.remedy())
}

/// The config with `key` naming a file of this `text`.
#[track_caller]
fn with_file(start: &str, key: &str, name: &str, text: &str) -> (TrainConfig, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, text).unwrap();
    toml(start, &format!("{key} = '{}'", path.display()))
}

#[test]
fn a_config_has_musubis_defaults_and_its_flags_win() {
    let rest = "[model]\ntext_encoder = 'qwen.safetensors'\nfp8_base = true\nfp8_scaled = true
        [more]\nblocks_to_swap = 8\nunet_lr = 0.5\nsave_precision = 'fp32'\nmin_snr_gamma = 5
        base_weights = ['a.safetensors', 'b.safetensors']\nbase_weights_multiplier = [0.5]";
    let flags = "--dit other.safetensors --network_dim 32 --flash3";
    let (config, notices) = read("a.toml", format!("{Z_IMAGE}{rest}"), flags).unwrap();
    has(
        &config,
        json!({
            "model": "other.safetensors", "model_options.text_encoder": "qwen.safetensors",
            "model_options.quantize": "int8", "rank": 32, "alpha": 1.0, "steps": 1600, "full": false,
            "learning_rate": 2e-6, "adapter.text_learning_rate": null, "adapter.separate_qkv": true,
            "base_loras": [{ "file": "a.safetensors", "strength": 0.5 }, { "file": "b.safetensors", "strength": 1.0 }],
            "samples.with_base_loras": true, "saving.precision": "f32", "loss.min_snr": null,
        }),
    );
    assert!(notices.contains("blocks_to_swap, flash3, fp8_scaled, unet_lr\n"), "{notices}");
    assert!(notices.contains("passed over: min_snr_gamma\n"), "{notices}");

    let (config, _) =
        toml(KONTEXT, "text_encoder1 = 't5'\ntext_encoder2 = 'clip'\nguidance_scale = 3");
    has(
        &config,
        json!({ "model_options.t5": "t5", "model_options.clip_l": "clip", "loss.guidance": 1.0 }),
    );
}

#[test]
fn a_whole_config_without_a_network_is_a_fine_tune() {
    let start = "dit = 'z.safetensors'\nlearning_rate = 1e-6\nfull_bf16 = true\n";
    let (config, _) =
        with_file(start, "dataset_config", "d.toml", "[[datasets]]\nimage_directory = 'a'");
    has(&config, json!({ "full": true, "learning_rate": 1e-6, "saving.precision": "bf16" }));
    has(&toml(start, "").0, json!({ "full": false }));
}

#[test]
fn other_models_are_refused_by_name() {
    for (text, name) in [
        ("network_module = 'networks.lora_wan'\ntask = 't2v-14B'", "Wan"),
        ("dit = 'a'\nnetwork_module = 'networks.lora'", "HunyuanVideo"),
        ("dit = 'a'\nnetwork_module = 'networks.lora_flux_2'\nmodel_version = 'dev'", "FLUX.2 dev"),
        ("dit = 'a'\nnetwork_module = 'networks.lokr'\nmodel_version = 'edit'", "Qwen-Image Edit"),
    ] {
        let error = refusal(text);
        assert!(error.contains(&format!("is for {name}, which lorakiln cannot train;")), "{error}");
    }
    let error =
        refusal(&format!("{Z_IMAGE}[[datasets]]\nvideo_directory = 'a'\ntarget_frames = [1]"));
    assert!(error.contains("`datasets.0.video_directory` names videos"), "{error}");
}

#[test]
fn each_dataset_has_its_own_references_and_their_size() {
    let datasets = "[general]\nresolution = 1024\nenable_bucket = true\nbatch_size = 2
        [[datasets]]\nimage_directory = 'a'\ncontrol_directory = 'before'\ncache_directory = 'c'
        [[datasets]]\nimage_jsonl_file = 'b.jsonl'\ncontrol_resolution = [512, 512]\nnum_repeats = 3
        [[datasets]]\nimage_directory = 'c'\nno_resize_control = true\nresolution = [960, 544]";
    let expected = json!({
        "batch": 2, "folders.0.references": ["before"], "folders.0.reference_fit": "bucket",
        "folders.0.conventions": "musubi", "folders.0.subfolders": "skip", "folders.0.bucket_step": 16,
        "folders.0.min_bucket_side": 512, "folders.0.max_bucket_side": 2048,
        "folders.1.folder": "b.jsonl", "folders.1.repeats": 3, "folders.1.reference_fit": "area",
        "folders.1.reference_resolution": [512, 512], "folders.2.reference_fit": "own",
        "folders.2.resolution": [960, 544], "folders.2.min_bucket_side": 352,
    });
    has(&with_file(KLEIN, "dataset_config", "d.toml", datasets).0, expected.clone());
    has(&toml(datasets, "").0, expected);

    let error =
        refusal(&format!("{KLEIN}[[datasets]]\nimage_directory = 'a'\ncontrol_directry = 'b'"));
    assert!(error.contains("did you mean `control_directory`?"), "{error}");
}

#[test]
fn each_model_reads_a_prompts_guidance_in_its_own_way() {
    let lines = "a --l 3 --g 2 --n blurry --ci x.png --ci y.png --w 520 --fs 3\nb\nc --l 0";
    let distilled = KLEIN.replace("-base", "");
    for (start, guidance, references) in [
        (Z_IMAGE, [4.0, 5.0, 1.0], json!([])),
        (KLEIN, [2.0, 4.0, 4.0], json!(["x.png", "y.png"])),
        (&distilled, [1.0; 3], json!(["x.png", "y.png"])),
        (KREA, [3.0, 1.0, 1.0], json!([])),
        (KONTEXT, [2.0, 2.5, 2.5], json!(["x.png"])),
    ] {
        let start = format!("{start}sample_every_n_epochs = 1\n");
        let (config, notices) = with_file(&start, "sample_prompts", "p.txt", lines);
        let ours = Vec::from_iter(config.samples.prompts.iter().flat_map(|prompt| prompt.guidance));
        assert_eq!(ours, guidance, "{start}");
        let first = json!({ "references": references, "width": 512, "height": 256, "steps": 20 });
        let in_config =
            |(key, value): (&String, &Value)| (format!("samples.prompts.0.{key}"), value.clone());
        has(&config, first.as_object().unwrap().iter().map(in_config).collect());
        assert!(notices.contains("not that of `--fs`"), "{notices}");
    }
}

#[test]
fn regular_expressions_choose_the_layers() {
    let groups = |start: &str, arguments: &str| {
        let config = toml(start, &format!("network_args = [{arguments}]")).0;
        Vec::from_iter(config.adapter.groups.iter().map(|group| group.layers.join(" ")))
    };
    assert_eq!(groups(Z_IMAGE, "")[1], ".adaLN_modulation.0. ^noise_refiner. ^context_refiner.");
    let only_two = r#""exclude_patterns=['.*']", "include_patterns=[r'blocks\\.2\\..*', 'first']""#;
    assert_eq!(groups(KREA, only_two)[0], "^first. ^blocks.2.");
    assert_eq!(
        groups(KLEIN, r#""exclude_patterns=['.*txt_attn\\.qkv', \"single.*\"]""#)[1],
        ".txt_attn.qkv. ^single_blocks."
    );

    let error = refusal(&format!("{KREA}network_args = [\"exclude_patterns=['(?!a).*']\"]"));
    assert!(error.contains("neither look ahead nor behind"), "{error}");
}
