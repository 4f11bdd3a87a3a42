//! What kohya's settings and its GUI's widgets become, by their source.

use std::fs;

use serde_json::{Value, json};

use crate::config::TrainConfig;
use crate::config::tests::{has, read};

const LORA: &str = "network_module = 'networks.lora'\nlearning_rate = 1e-4\n";
const FLUX: &str = "network_module = 'networks.lora_flux'\nmodel_prediction_type = 'raw'\n";
const LYCORIS: &str = "network_module = 'lycoris.kohya'\nnetwork_dim = 16\nnetwork_alpha = 8\n";

#[track_caller]
fn toml(start: &str, rest: &str) -> (TrainConfig, String) {
    read("a.toml", format!("{start}{rest}"), "").unwrap()
}

#[track_caller]
fn refusal(name: &str, text: &str, flags: &str) -> String {
    let error = read(name, text, flags).unwrap_err();
    format!("{}; {}", error.to_string().split_once("`, ").unwrap().1, error.remedy())
}

#[track_caller]
fn with_arguments(start: &str, arguments: &str) -> TrainConfig {
    toml(start, &format!("network_args = {:?}", Vec::from_iter(arguments.split(' ')))).0
}

#[track_caller]
fn gui(mut widgets: Value) -> (TrainConfig, String) {
    widgets["max_resolution"] = widgets.get("max_resolution").cloned().unwrap_or("64,64".into());
    read("a.json", widgets.to_string(), "").unwrap()
}

#[test]
fn a_key_that_kohya_ignores_is_a_notice_unless_it_is_near_a_real_one() {
    let (_, notices) = toml(LORA, "lr_restart_cycles = 1\nnetwork_args = ['colour=red']");
    assert!(notices.contains("passed over: lr_restart_cycles, network_args.colour\n"), "{notices}");

    for (text, flags, expected) in [
        ("netwrok_dim = 8", "", "did you mean `network_dim`?"),
        ("conv_dim = 8", "", "did you mean `network_args.conv_dim`?"),
        // kohya checks these three kinds of key.
        ("", "--lr_restart_cycles 1", "`lr_restart_cycles` is not a setting"),
        ("optimizer_args = ['colour=1']", "", "`optimizer_args.colour` is not a setting"),
        ("[[datasets]]\ncolour = 1", "", "`datasets.0.colour` is not a setting"),
    ] {
        let error = refusal("a.toml", &format!("{LORA}{text}"), flags);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn all_faults_are_given_at_once_with_one_way_past_them() {
    let text = format!("{LORA}seed = 'x'\nnetwork_dim = 'y'\ncolor_aug = true\nflip_agu = true");
    assert_eq!(
        refusal("a.toml", &text, ""),
        "`seed` is `x`; `network_dim` is `y`; lorakiln cannot do `color_aug`, and the result would differ; \
         `flip_agu` is not a setting that lorakiln knows; give it a whole number; \
         did you mean `flip_aug`? Or add --ignore color_aug,flip_agu to go on without"
    );
}

#[test]
fn the_names_of_sections_mean_nothing() {
    for name in ["saving", "optimizer", "general", "datasets", "config", "job", "loss"] {
        let text = format!("[{name}]\nnetwork_dim = 8\nlog_prefix = 'kite'\nmax_grad_norm = 2");
        has(&toml(&text, "").0, json!({ "rank": 8, "alpha": 1.0, "optimizer.max_grad_norm": 2.0 }));
    }
    assert!(refusal("a.toml", "rank = 8\nnetwork_alpha = 4", "").contains("`network_alpha`"));
}

#[test]
fn of_a_key_in_several_sections_the_last_value_counts() {
    let text = "seed = 1\n[z]\nnetwork_dim = 8\nseed = 2\n[a]\nnetwork_dim = 16";
    let (config, _) = toml(text, "");
    has(&config, json!({ "rank": 16, "seed": 2 }));
    assert_eq!(config.as_released().unwrap().rank, 8);
}

#[test]
fn pictures_are_read_by_kohyas_rules() {
    let (config, notices) =
        toml(LORA, "resolution = '512,650'\nreg_data_dir = 'reg'\nenable_wildcard = true");
    has(
        &config,
        json!({
            "pictures.resolution": [512, 648], "pictures.conventions": "kohya", "pictures.wildcards": true,
            "pictures.caption_lines": "random", "folders.0.conventions": "kohya",
        }),
    );
    assert!(notices.contains("650 to 648"), "{notices}");

    let subsets =
        "[[datasets]]\nsubsets = [{ image_dir = 'a' }, { image_dir = 'b', num_repeats = 0 },
        { image_dir = 'c', num_repeats = 2 }]"
            .replace(",\n", ",");
    let (config, _) = toml(LORA, &format!("dataset_repeats = 5\n{subsets}"));
    has(
        &config,
        json!({ "folders.0.repeats": 5, "folders.0.caption_lines": "first", "folders.1.repeats": 2 }),
    );
    assert_eq!(config.as_released().unwrap().folders[0].repeats, 1);
}

#[test]
fn a_raw_prediction_is_not_weighted() {
    let (config, _) = toml(FLUX, "weighting_scheme = 'sigma_sqrt'");
    assert!(config.loss.weighting.is_none());
    assert!(config.as_released().unwrap().loss.weighting.is_some());
}

#[test]
fn lycoris_has_its_own_defaults() {
    let config = with_arguments(LYCORIS, "algo=locon dora_wd=True dropout=0.1");
    has(
        &config,
        json!({
            "adapter.preset": "full", "adapter.conv_rank": 16, "adapter.conv_alpha": 8.0,
            "adapter.dora_axis": "output", "adapter.dropout": 0.0,
        }),
    );
    has(
        &config.as_released().unwrap(),
        json!({ "adapter.preset": null, "adapter.conv_rank": 16, "adapter.dora_axis": "input", "adapter.dropout": 0.1 }),
    );

    for (arguments, expected) in [
        (
            "preset=attn-mlp conv_dim=4 use_tucker=True",
            json!({ "adapter.conv_rank": null, "adapter.tucker": false }),
        ),
        ("preset=unet-only", json!({ "adapter.text_learning_rate": null })),
        ("conv_dim=0", json!({ "adapter.preset": "full-lin", "adapter.conv_rank": null })),
        (
            "algo=loha use_cp=True train_norm=True",
            json!({ "adapter.kind": "loha", "adapter.tucker": true, "adapter.norms": true }),
        ),
        ("use_cp=False use_tucker=True", json!({ "adapter.tucker": false })),
        ("dora_wd=True wd_on_output=False", json!({ "adapter.dora_axis": "input" })),
        ("rs_lora=True conv_dim=4", json!({ "alpha": 32.0, "adapter.conv_alpha": 16.0 })),
        (
            "algo=lokr factor=-1 decompose_both=True",
            json!({ "adapter.lokr.factor": null, "adapter.lokr.decompose_both": true }),
        ),
        ("algo=lokr loraplus_lr_ratio=4", json!({ "optimizer.lora_plus": null })),
    ] {
        has(&with_arguments(LYCORIS, arguments), expected);
    }
    let config = with_arguments(&LYCORIS.replace("16", "100000"), "algo=lokr factor=6");
    has(
        &config,
        json!({ "adapter.lokr.full_matrix": true, "adapter.lokr.factor": 6, "alpha": null }),
    );
    for algorithm in ["ia3", "full", "glora", "boft"] {
        let error = refusal("a.toml", LYCORIS, &format!("--network_args algo={algorithm}"));
        assert!(error.contains(&format!("`network_args.algo` = {algorithm} ")), "{error}");
    }
}

#[test]
fn a_preset_file_is_read_if_a_named_preset_has_its_layers() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my preset.toml");
    let text = format!("{LYCORIS}network_args = ['preset={}']", path.display());
    let lists =
        "unet_target_module = ['Transformer2DModel', 'WanAttentionBlock']\nunet_target_name = []";
    fs::write(&path, format!("{lists}\ntext_encoder_target_module = []")).unwrap();
    has(
        &toml(&text, "").0,
        json!({ "adapter.preset": "attn-mlp", "adapter.text_learning_rate": null }),
    );

    fs::write(&path, format!("{lists}\n[module_algo_map.FeedForward]\nalgo = 'loha'")).unwrap();
    assert!(refusal("a.toml", &text, "").contains("the `module_algo_map` of"));
}

#[test]
fn each_module_reads_only_its_own_arguments() {
    let arguments = "dora_wd=True dropout=0.2 loraplus_lr_ratio=4 loraplus_text_encoder_lr_ratio=2";
    has(
        &with_arguments(
            &format!("{LORA}text_encoder_lr = [1e-5, 2e-5]\nscale_weight_norms = 1\n"),
            arguments,
        ),
        json!({
            "adapter.dora": false, "adapter.dropout": 0.0, "adapter.second_text_learning_rate": null,
            "optimizer.lora_plus": 4.0, "optimizer.text_lora_plus": 2.0, "optimizer.max_weight_norm": 1.0,
        }),
    );
    has(
        &with_arguments(
            "network_module = 'networks.lokr'\n",
            "factor=8 conv_dim=2 use_tucker=True",
        ),
        json!({ "adapter.kind": "lokr", "adapter.lokr.factor": 8, "adapter.conv_alpha": 1.0, "adapter.tucker": true }),
    );
    has(
        &with_arguments(
            FLUX,
            "split_qkv=True img_mod_dim=0 single_dim=8 train_double_block_indices=1-2",
        ),
        json!({
            "adapter.separate_qkv": true, "adapter.layers": ["double_blocks.1.", "double_blocks.2.", "single_blocks."],
            "adapter.groups.0.layers": ["img_mod."], "adapter.groups.0.rank": 0, "adapter.groups.1.rank": 8,
        }),
    );
}

#[test]
fn in_dims_adds_the_layers_before_fluxs_blocks() {
    has(
        &with_arguments(FLUX, "in_dims=[4,0,0,0,2]"),
        json!({ "adapter.groups.1.layers": ["^txt_in."], "adapter.groups.1.rank": 2, "adapter.groups.1.adds": true }),
    );
}

#[test]
fn blocks_are_counted_as_kohya_counts_them() {
    let ranks_of = |count: usize| {
        let ranks = Vec::from_iter((0..count).map(|rank| rank.to_string())).join(",");
        let groups = with_arguments(LORA, &format!("block_dims={ranks}")).adapter.groups;
        move |block: &str| {
            groups.iter().find(|group| group.layers == [block]).unwrap().rank.unwrap()
        }
    };
    let sd = ["input_blocks.1.", "middle_block.", "output_blocks.11."].map(ranks_of(25));
    let sdxl = ["input_blocks.1.", "middle_block.1.", "output_blocks.8."].map(ranks_of(23));
    assert_eq!((sd, sdxl), ([1, 12, 24], [2, 11, 21]));
    assert!(refusal("a.toml", LORA, "--network_args block_dims=1,2").contains("25 numbers"));

    let arguments = "down_lr_weight=linear+0.25 mid_lr_weight=0 up_lr_weight=1,0.5,,0.2 block_lr_zero_threshold=0.3";
    let groups = with_arguments(LORA, arguments).adapter.groups;
    let rate_in = |model: &str, block: &str| {
        groups.iter().find(|group| group.layers == [block] && group.models[0] == model)?.rate
    };
    assert_eq!(rate_in("sd15", "input_blocks.11."), Some(1.25));
    let rate = |block: &str| rate_in("sdxl", block);
    let down = ["input_blocks.0.", "input_blocks.4.", "input_blocks.8."].map(rate);
    assert_eq!(down, [0.0, 0.75, 1.25].map(Some));
    assert_eq!(["middle_block.0.", "middle_block.1."].map(rate), [Some(0.0), None]);
    let up = [1, 2, 3, 4].map(|index| rate(&format!("output_blocks.{index}.")));
    assert_eq!(up, [Some(0.5), Some(0.0), Some(0.0), None]);
}

#[test]
fn only_a_full_fine_tune_stops_its_text_encoder() {
    let text = format!("{LORA}stop_text_encoder_training = 100");
    let (config, notices) = toml(&text, "");
    assert!(config.schedule.stop_text.is_none() && notices.contains("is ignored for a LoRA"));

    let full = |text: &str| read("a.toml", text, "--full").unwrap().0;
    assert_eq!(full(&text).schedule.stop_text, Some(100));
    let start = "max_train_steps = 10\nlearning_rate = 0.5\n";
    for (rest, rate) in [
        ("", Some(0.5)),
        ("learning_rate_te = 0.25", Some(0.25)),
        ("stop_text_encoder_training = -1", None),
        ("learning_rate_te1 = 0.25", None),
        ("learning_rate_te1 = 0.25\ntrain_text_encoder = true", Some(0.25)),
    ] {
        assert_eq!(full(&format!("{start}{rest}")).adapter.text_learning_rate, rate, "{rest}");
    }
}

#[test]
fn a_rate_of_0_in_the_gui_leaves_a_network_out_unless_both_are_0() {
    let with_rates = |denoiser: Value, text: Value| {
        let widgets = json!({ "LoRA_type": "Standard", "learning_rate": 0.5, "unet_lr": denoiser, "text_encoder_lr": text });
        gui(widgets).0
    };
    let both = with_rates(json!(0), json!(0));
    has(
        &both,
        json!({ "learning_rate": 0.5, "adapter.text_learning_rate": 0.5, "adapter.text_only": false }),
    );
    assert_eq!(both.as_released().unwrap().adapter.text_learning_rate, None);
    has(
        &with_rates(json!(0.25), json!("")),
        json!({ "learning_rate": 0.25, "adapter.text_learning_rate": null }),
    );
    has(
        &with_rates(json!(0), json!(0.25)),
        json!({ "learning_rate": 0.25, "adapter.text_only": true }),
    );
}

#[test]
fn each_kind_in_the_gui_passes_on_its_own_widgets() {
    let widgets = |kind: &str| {
        gui(json!({
            "LoRA_type": kind, "LyCORIS_preset": "full", "max_resolution": "512,650", "scale_weight_norms": 1,
            "conv_dim": 2, "conv_alpha": 0, "factor": 6, "use_cp": true, "train_norm": true, "rank_dropout_scale": true,
            "img_mod_dim": "0", "train_double_block_indices": "0",
        }))
        .0
    };
    for (kind, expected) in [
        (
            "Standard",
            json!({ "adapter.conv_rank": null, "optimizer.max_weight_norm": 1.0, "pictures.resolution": [512, 648] }),
        ),
        (
            "Kohya LoCon",
            json!({ "adapter.conv_rank": 2, "adapter.conv_alpha": null, "adapter.norms": false }),
        ),
        (
            "LyCORIS/LoHa",
            json!({ "adapter.kind": "loha", "adapter.tucker": false, "adapter.norms": true }),
        ),
        (
            "LyCORIS/LoKr",
            json!({ "adapter.lokr.factor": 6, "adapter.tucker": true, "adapter.preset": "full" }),
        ),
        ("Flux1", json!({ "adapter.groups.0.rank": 0, "adapter.layers.0": "double_blocks.0." })),
    ] {
        has(&widgets(kind), expected);
    }
    let error = refusal("a.json", r#"{"LoRA_type": "LyCORIS/iA3"}"#, "");
    assert!(error.contains("`LoRA_type` = LyCORIS/iA3"), "{error}");
}

#[test]
fn any_kind_of_space_parts_a_prompt_from_its_options() {
    for space in ["\u{a0}", "\u{202f}", "\u{3000}", "\t"] {
        let line = "a blue ring --w 32 --h 32 --s 1".replace(' ', space);
        let (config, _) = gui(json!({ "sample_every_n_steps": 1, "sample_prompts": line }));
        let prompt = &config.samples.prompts[0];
        assert_eq!(prompt.prompt, "a blue ring");
        assert_eq!([prompt.width, prompt.height, prompt.steps], [32, 32, 1].map(Some));
    }
}

#[test]
fn several_processes_multiply_the_batch_and_take_their_cards() {
    let recipe = "train_batch_size = 2\ngradient_accumulation_steps = 3\nlr_scheduler = 'cosine'\nlr_warmup_steps = 100\n";
    let cases = [
        ("num_processes = 1\ngpu_ids = '0'", 6, 100.0, None),
        ("gpu_ids = '2'", 6, 100.0, Some("card:2")),
        ("num_processes = 2", 12, 50.0, Some("card:0,card:1")),
        (
            "num_processes = 2\nmulti_gpu = true\ngpu_ids = '3, 1,0'",
            12,
            50.0,
            Some("card:3,card:1"),
        ),
        ("multi_gpu = true\ngpu_ids = 'all'", 6, 100.0, Some("all")),
        ("num_processes = 16\nnum_machines = 2", 96, 7.0, Some("all")),
        ("gpu_ids = 'first'", 6, 100.0, None),
    ];
    for (launch, batch, warmup, devices) in cases {
        let (config, _) = toml(LORA, &format!("{recipe}{launch}"));
        let choice = config.hardware.choice().map(String::from);
        assert_eq!(
            (config.batch, config.schedule.warmup, choice.as_deref()),
            (batch, Some(warmup), devices),
            "{launch}"
        );
        // A stored run that was begun with one process's batch keeps it.
        assert_eq!(config.as_released().unwrap_or(config).batch, 6);
    }
    let (config, notices) = gui(
        json!({ "num_processes": 2, "multi_gpu": true, "gpu_ids": "", "lr_scheduler": "linear", "lr_warmup": 10 }),
    );
    assert_eq!((config.batch, config.schedule.warmup), (2, Some(0.1)));
    assert!(notices.contains("so a step has 2 pictures"), "{notices}");
}
