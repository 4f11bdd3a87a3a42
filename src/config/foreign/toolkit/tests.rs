//! Settings that ai-toolkit reads otherwise than their names suggest.

use serde_json::{Value, json};

use crate::config::TrainConfig;
use crate::config::tests::{has, read};
use crate::error::Result;

const SD: &str = "model: {name_or_path: model}";
const FLUX: &str = "model: {name_or_path: model, is_flux: true}";

/// A job with these lines in its process, and a plain network and dataset unless they give one.
fn try_job(lines: &[&str]) -> Result<(TrainConfig, String)> {
    let defaults = ["network: {linear: 16}", "datasets: [{folder_path: pictures}]"];
    let is_given = |default: &&str| lines.iter().any(|line| line.starts_with(&default[..8]));
    let all = lines.iter().copied().chain(defaults.into_iter().filter(|line| !is_given(line)));
    let process = Vec::from_iter(all).join(", ");
    read(
        "job.yaml",
        format!("job: extension\nconfig: {{name: kite, process: [{{{process}}}]}}"),
        "",
    )
}

fn job(lines: &[&str]) -> TrainConfig {
    try_job(lines).unwrap().0
}

#[track_caller]
fn trains(model: &str, settings: &str, expected: Value) {
    has(&job(&[model, &format!("train: {{{settings}}}")]), expected);
}

#[test]
fn fluxs_alpha_is_its_rank_and_its_queries_keys_and_values_are_apart() {
    for network in ["network: {linear: 16}", "network: {linear: 16, linear_alpha: 2}"] {
        has(
            &job(&[FLUX, network]),
            json!({ "rank": 16, "alpha": null, "adapter.separate_qkv": true }),
        );
    }
    has(&job(&[SD]), json!({ "alpha": 1.0, "adapter.separate_qkv": false }));
    has(
        &job(&[SD, "network: {linear: 8, rank: 2, linear_alpha: 0}"]),
        json!({ "rank": 2, "alpha": null }),
    );
}

#[test]
fn denoising_steps_are_places_in_a_falling_list() {
    let first = "min_denoising_steps: 0, max_denoising_steps: 300";
    trains(SD, first, json!({ "loss.timesteps": [700, 1000] }));
    trains(SD, "min_denoising_steps: 600", json!({ "loss.timesteps": [0, 400] }));
    let single = "min_denoising_steps: 9, max_denoising_steps: 9";
    trains(SD, single, json!({ "loss.timesteps": [990, 991] }));

    let all = json!({ "loss.timesteps": [0, 1000], "flow.quantiles": null });
    trains(FLUX, "max_denoising_steps: 999", all);
    trains(FLUX, first, json!({ "loss.timesteps": [0, 1000], "flow.quantiles": [0.7, 1.0] }));
    trains(
        FLUX,
        &format!("{first}, timestep_type: shift"),
        json!({ "loss.timesteps": [700, 1000] }),
    );
}

#[test]
fn each_weighting_comes_with_an_even_draw() {
    for (settings, weighting) in [
        ("timestep_type: weighted", "empirical"),
        ("timestep_type: weighted, linear_timesteps: true", "empirical"),
        ("linear_timesteps: true", "bell"),
        ("linear_timesteps: true, linear_timesteps2: true, timestep_type: shift", "half-bell"),
    ] {
        let even =
            json!({ "loss.weighting": weighting, "flow.timesteps": "uniform", "flow.shift": 1.0 });
        trains(FLUX, settings, even);
    }
    trains(
        SD,
        "timestep_type: weighted, linear_timesteps: true",
        json!({ "loss.weighting": null }),
    );
    trains(
        FLUX,
        "timestep_type: four_step",
        json!({ "flow.timesteps": "discrete", "flow.levels": 4 }),
    );
    trains(SD, "content_or_style: content", json!({ "loss.timestep_bias": "high-noise" }));
}

#[test]
fn a_prefix_anchors_a_layers_name_and_the_filter_holds_for_the_text_encoder() {
    let network = "network: {linear: 4, network_kwargs: {only_if_contains: \
                   [transformer.transformer_blocks., to_q]}}";
    has(
        &job(&[FLUX, network, "train: {train_text_encoder: true}"]),
        json!({ "adapter.layers": ["^transformer_blocks.", "to_q"], "adapter.text_learning_rate": null }),
    );
    has(
        &job(&[FLUX, &network.replace("to_q", "attn"), "train: {train_text_encoder: true}"]),
        json!({ "adapter.text_learning_rate": 1e-6 }),
    );
}

#[test]
fn each_type_of_network_has_its_own_shape() {
    let whole =
        "network: {type: lokr, linear: 9999999999, linear_alpha: 9999999999, lokr_factor: 8}";
    let lokr = |conv_rank: Value| {
        json!({
            "adapter.kind": "lokr", "adapter.lokr.factor": 8, "adapter.lokr.full_matrix": true,
            "adapter.conv_rank": conv_rank,
        })
    };
    has(&job(&[FLUX, whole]), lokr(json!(null)));
    has(&job(&[SD, whole]), lokr(json!(1024)));
    has(
        &job(&[SD, "network: {type: lokr, linear: 4, lokr_full_rank: false, lokr_factor: -1}"]),
        json!({ "adapter.lokr.factor": null, "adapter.lokr.full_matrix": false, "alpha": 1.0 }),
    );
    has(&job(&[FLUX, "network: {type: dora}"]), json!({ "adapter.dora_axis": "output" }));
    has(
        &job(&[SD, "network: {type: locon, linear: 4, conv: 2}"]),
        json!({ "adapter.preset": "full", "adapter.conv_rank": 2 }),
    );
}

#[test]
fn datasets_keep_ai_toolkits_rules() {
    let datasets = "datasets: [{folder_path: a, flip_x: true, trigger_word: zyx, mask_path: m, \
                    mask_min_value: 0.1}, {folder_path: b, dataset_path: c, is_reg: true}]";
    has(
        &job(&[SD, datasets, "train: {unload_text_encoder: true}"]),
        json!({
            "trigger": "zyx", "folders.0.repeats": 2, "folders.1.repeats": 1, "folders.1.folder": "c",
            "folders.0.conventions": "ai-toolkit", "folders.0.caption_lines": "all",
            "folders.0.caption_dropout": 1.0, "loss.mask_floor": 0.1, "loss.normalize_masks": true,
        }),
    );
    let error = try_job(&[SD, "trigger_word: other", datasets]).unwrap_err();
    assert!(error.to_string().contains("a `trigger_word` for each dataset"), "{error}");
}

#[test]
fn a_lora_has_one_rate_and_its_warmup_counts_the_configs_steps() {
    trains(
        SD,
        "lr: 0.5, unet_lr: 0.25, text_encoder_lr: 0.25, train_text_encoder: true, \
         lr_scheduler: constant_with_warmup, gradient_accumulation_steps: 4",
        json!({ "learning_rate": 0.5, "adapter.text_learning_rate": 0.5, "schedule.warmup": 250.0 }),
    );
}

#[test]
fn both_kinds_of_output_preservation_are_honoured() {
    trains(
        FLUX,
        "diff_output_preservation: true, diff_output_preservation_class: dog, \
         diff_output_preservation_multiplier: 0.5",
        json!({ "loss.preservation": 0.5, "loss.preservation_class": "dog" }),
    );
    let blank = json!({ "loss.preservation": 1.0, "loss.preservation_class": null });
    trains(FLUX, "blank_prompt_preservation: true, diff_output_preservation_class: dog", blank);
}

#[test]
fn the_first_releases_reading_can_be_had_back() {
    let network =
        "network: {type: dora, linear: 16, network_kwargs: {only_if_contains: [transformer.x]}}";
    has(
        &job(&[FLUX, network]).as_released().unwrap(),
        json!({
            "alpha": 1.0, "adapter.separate_qkv": false, "adapter.dora_axis": "input",
            "adapter.layers": ["x"], "folders.0.conventions": "lorakiln", "folders.0.bucket_step": null,
        }),
    );
    let released = job(&[SD, "train: {max_denoising_steps: 300}"]).as_released().unwrap();
    assert_eq!(released.loss.timesteps, [0, 300]);
}

#[test]
fn all_refusals_come_at_once() {
    let model = "model: {name_or_path: m, is_flux: true, inference_lora_path: a}";
    let error = try_job(&[model, "train: {optimizer: automagic, do_cfg: true}"]).unwrap_err();
    assert_eq!(
        error.remedy(),
        "add --ignore do_cfg,inference_lora_path,optimizer to go on without"
    );
}

#[test]
fn a_repository_stands_for_its_file_and_the_other_parts_are_those_that_ai_toolkit_fetches() {
    for (model, file, text_encoder) in [
        (
            "arch: flux2_klein_9b, name_or_path: o/k",
            "o/k/flux-2-klein-base-9b.safetensors",
            json!("Qwen/Qwen3-8B"),
        ),
        (
            "arch: 'krea2:turbo', name_or_path: o/K-Turbo",
            "o/K-Turbo/turbo.safetensors",
            json!("Qwen/Qwen3-VL-4B-Instruct"),
        ),
        (
            "arch: krea2, name_or_path: o/k, model_kwargs: {checkpoint_filename: a.safetensors, text_encoder_path: q}",
            "o/k/a.safetensors",
            json!("q"),
        ),
        ("arch: zimage, name_or_path: o/z", "o/z", json!(null)),
        ("arch: zimage, name_or_path: o/z, extras_name_or_path: o/turbo", "o/z", json!("o/turbo")),
        (
            "arch: zimage, name_or_path: o/z/z.safetensors",
            "o/z/z.safetensors",
            json!("Tongyi-MAI/Z-Image-Turbo"),
        ),
        (
            "arch: chroma, name_or_path: lodestones/Chroma1-Base",
            "lodestones/Chroma1-Base/Chroma1-Base.safetensors",
            json!(null),
        ),
    ] {
        let expected = json!({ "model": file, "model_options.text_encoder": text_encoder });
        has(&job(&[&format!("model: {{{model}}}")]), expected);
    }
}

#[test]
fn a_training_adapter_is_a_base_lora_that_samples_leave_out() {
    for (model, file) in [
        ("is_flux: true, assistant_lora_path: o/a", "o/a/pytorch_lora_weights.safetensors"),
        ("arch: 'zimage:turbo', assistant_lora_path: o/a/v2.safetensors", "o/a/v2.safetensors"),
    ] {
        let expected = json!({ "base_loras.0.file": file, "samples.with_base_loras": false });
        has(&job(&[&format!("model: {{{model}}}")]), expected);
    }
}

#[test]
fn control_pictures_are_references_where_the_model_edits() {
    let datasets = "datasets: [{folder_path: a, control_path: old, control_path_1: x, control_path_3: z}, \
                    {folder_path: b, control_path: [v, w]}]";
    let sample = "sample: {guidance_scale: 0, samples: [{prompt: a, ctrl_img_1: p, ctrl_img_2: q}], \
                  prompts: []}";
    let klein = "model: {arch: flux2_klein_4b}";
    has(
        &job(&[klein, datasets, sample, "train: {bypass_guidance_embedding: true}"]),
        json!({
            "folders.0.references": ["x", "z"], "folders.1.references": ["v", "w"],
            "folders.0.reference_fit": "own", "folders.0.keep_unpaired": true, "folders.0.bucket_step": 16,
            "samples.prompts.0.references": ["p", "q"], "samples.prompts.0.guidance": 1.0,
            "loss.bypass_guidance": false, "adapter.separate_qkv": false,
        }),
    );
    let matched = klein.replace('}', ", model_kwargs: {match_target_res: true}}");
    has(&job(&[&matched, datasets]), json!({ "folders.0.reference_fit": "area" }));
    has(
        &job(&["model: {arch: flux_kontext}", datasets, "sample: {prompts: [a --ctrl_img p.jpg]}"]),
        json!({ "folders.0.reference_fit": "bucket", "samples.prompts.0.references": ["p.jpg"] }),
    );

    let error =
        try_job(&["model: {arch: krea2, model_kwargs: {edit: true}}", datasets]).unwrap_err();
    assert!(error.to_string().contains("Krea 2's edit training"), "{error}");
}
