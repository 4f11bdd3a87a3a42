//! OneTrainer's presets, its whole configs, and the files beside them.

use std::fs;

use serde_json::{Value, json};

use crate::config::TrainConfig;
use crate::config::tests::{has, read};
use crate::error::Result;

/// A LoRA's config with `more` settings.
fn try_lora(more: Value) -> Result<(TrainConfig, String)> {
    let mut table = json!({ "training_method": "LORA" });
    table.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    read("a.json", table.to_string(), "")
}

fn lora(more: Value) -> TrainConfig {
    try_lora(more).unwrap().0
}

#[test]
fn what_a_preset_leaves_out_has_onetrainers_default() {
    let (config, notices) = try_lora(json!({ "layer_filter_preset": "attn-mlp" })).unwrap();
    has(
        &config,
        json!({
            "full": false, "rank": 16, "alpha": 1.0, "epochs": 100, "resolution": 512,
            "learning_rate": 3e-6, "adapter.text_learning_rate": 3e-6, "adapter.layers": ["attentions"],
            "schedule.shape": "constant", "schedule.warmup": 200.0, "saving.precision": "f32",
            "pictures.conventions": "onetrainer", "pictures.mask_labels": false,
        }),
    );
    assert!(notices.contains("OneTrainer would stop it after 30"), "{notices}");
    assert!(notices.contains("the file of concepts, is missing"), "{notices}");
    assert!(read("a.json", r#"{"base_model_name": "m"}"#, "").unwrap().0.full);
}

#[test]
fn fluxs_settings_are_honoured_under_earlier_keys_too() {
    let config = lora(json!({
        "__version": 6, "model_type": "FLUX_DEV_1", "lora_layers": "attn, ff.net",
        "prior": { "__version": 0, "weight_dtype": "NFLOAT_4", "guidance_scale": 2.0, "learning_rate": 0.25 },
        "text_encoder": { "train": false }, "text_encoder_2": { "train": false },
        "timestep_distribution": "LOGIT_NORMAL", "noising_weight": 0.5, "noising_bias": -1,
        "dynamic_timestep_shifting": true, "max_noising_strength": 0.8, "clip_grad_norm": null,
        "batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate_scaler": "BOTH",
        "save_after": 5, "save_after_unit": "EPOCH",
    }));
    has(
        &config,
        json!({
            "adapter.layers": ["attn", "ff.net"], "adapter.separate_qkv": true, "batch": 4,
            "model_options.quantize": "nf4", "model_options.max_tokens": 77, "loss.guidance": 2.0,
            "learning_rate": 0.5, "adapter.text_learning_rate": null, "schedule.warmup": 100.0,
            "flow.timesteps": "sigmoid", "flow.scale": 1.5, "flow.mean": -1.0, "flow.shift": null,
            "loss.timesteps": [0, 800], "optimizer.max_grad_norm": 0.0, "saving.every_epochs": 5,
        }),
    );
}

#[test]
fn an_optimizer_takes_only_its_own_arguments() {
    let with = |name: &str| {
        lora(json!({ "optimizer": {
            "optimizer": name, "beta1": 0.5, "beta2": null, "eps": 0.25, "eps2": 0.125, "d_coef": 2.0,
            "growth_rate": "inf", "decouple": false, "momentum": 0.9, "relative_step": false,
        }}))
    };
    has(
        &with("PRODIGY"),
        json!({
            "optimizer.beta1": 0.5, "optimizer.epsilon": 0.25, "optimizer.prodigy.d_coef": 2.0,
            "optimizer.prodigy.decouple": false, "optimizer.prodigy.growth_rate": null,
        }),
    );
    let adafactor =
        json!({ "optimizer.epsilon": 0.25, "optimizer.adafactor.min_parameter_scale": 0.125 });
    has(&with("ADAFACTOR"), adafactor);
    has(
        &with("CAME"),
        json!({ "optimizer.epsilon": 0.25, "optimizer.came.instability_epsilon": 0.125 }),
    );
    has(&with("LION"), json!({ "optimizer.epsilon": null, "optimizer.prodigy.d_coef": 1.0 }));
}

#[test]
fn concepts_and_samples_are_the_same_inline_and_in_files() {
    let concepts = json!([
        { "path": "off", "enabled": false, "loss_weight": 3 },
        {
            "__version": 2, "path": "faces", "balancing": 3.0, "include_subdirectories": true,
            "image": { "enable_random_flip": true }, "text": { "enable_tag_shuffling": true },
            "concept_stats": { "image_count": 4 },
        },
    ]);
    let samples = json!([{ "prompt": "a face", "width": 64, "noise_scheduler": "EULER_A" }]);
    let mut table = json!({
        "training_method": "LORA", "resolution": "512,768", "epochs": 10, "masked_training": true,
        "sample_after": 50, "sample_after_unit": "STEP", "sample_definition_file_name": "C:\\far\\mine.json",
    });
    let root = tempfile::tempdir().unwrap();
    let write = |folder: &str, name: &str, tree: &Value| {
        let folder = root.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(name), tree.to_string()).unwrap();
        folder.join(name)
    };
    write("training_concepts", "concepts.json", &concepts);
    write("training_configs", "mine.json", &samples);
    let in_files = TrainConfig::open(write("training_configs", "a.json", &table), |_| ()).unwrap();
    (table["concepts"], table["samples"]) = (concepts, samples);

    for config in [in_files, lora(table)] {
        assert_eq!(config.folders.len(), 2);
        has(
            &config,
            json!({
                "epochs": 5, "folders.1.resolution": [768, 768], "folders.1.folder": "faces",
                "folders.1.repeats": 3, "folders.1.subfolders": "plain", "folders.1.flip": true,
                "folders.1.keep_tags": 1, "folders.1.caption_lines": "random", "folders.1.mask_labels": true,
                "loss.mask_floor": 0.1, "sample_every": 50, "samples.prompts.0.seed": 42,
                "samples.prompts.0.sampler": "euler-a",
            }),
        );
    }
}

#[test]
fn what_lorakiln_lacks_is_refused_at_once_and_a_typo_gets_a_guess() {
    let error = try_lora(json!({
        "peft_type": "OFT_2", "ema": "GPU", "additional_embeddings": [{ "token_count": 1 }],
        "concepts": [{ "path": "a", "balancing": 0.5, "image": { "enable_random_hue": true } }],
    }));
    assert_eq!(
        error.unwrap_err().remedy(),
        "add --ignore additional_embeddings,balancing,ema,enable_random_hue,peft_type to go on without"
    );
    for (typo, guess) in [("epohcs", "`epochs`"), ("lora_rnak", "`lora_rank`")] {
        let error = try_lora(json!({ typo: 3 })).unwrap_err();
        assert!(error.remedy().contains(guess), "{error}");
    }
}

#[test]
fn a_transformers_own_file_takes_the_other_parts_from_the_base_model() {
    let address = "https://huggingface.co/o/de-turbo/blob/main/z.safetensors";
    has(
        &lora(json!({
            "model_type": "Z_IMAGE", "base_model_name": "o/turbo", "transformer": { "model_name": address },
            "layer_filter_preset": "attn-mlp", "layer_filter_regex": true,
        })),
        json!({
            "model": "o/de-turbo/z.safetensors", "model_options.vae": "o/turbo",
            "model_options.text_encoder": "o/turbo", "adapter.text_learning_rate": null,
            "adapter.layers": ["attention", "feed_forward"], "adapter.groups.1.layers": ["_refiner."],
        }),
    );
}
