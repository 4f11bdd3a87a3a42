//! What kohya's settings for Anima and Chroma become, by their source.

use serde_json::json;

use crate::config::tests::{has, read};

const ANIMA: &str = "network_module = 'networks.lora_anima'\nlearning_rate = 1e-4\n";

#[test]
fn anima_has_its_own_parts_and_defaults() {
    let flags = "--qwen3 q.safetensors --t5_tokenizer_path t5 --weighting_scheme cosmap --fp8_base \
                 --network_args network_reg_dims=.*layer.=8,.*self_attn.*=2 network_reg_lrs=.*cross.*=5e-5";
    let (config, notices) = read("a.toml", format!("{ANIMA}vae = 'v.safetensors'"), flags).unwrap();
    has(
        &config,
        json!({
            "model_options.text_encoder": "q.safetensors", "model_options.t5_tokenizer": "t5",
            "model_options.vae": "v.safetensors", "model_options.quantize": null, "loss.guidance": 1.0,
            "loss.weighting": "cosmap", "adapter.text_learning_rate": null,
            "adapter.groups.2.layers": [".mlp.layer1.", ".mlp.layer2."], "adapter.groups.2.rank": 8,
            "adapter.groups.1.rank": 2, "adapter.groups.3.rank": 0, "adapter.groups.4.rate": 0.5,
        }),
    );
    assert!(notices.contains("Qwen3 stays frozen"), "{notices}");
}

#[test]
fn what_would_train_animas_text_networks_is_refused() {
    for (flags, key) in [
        ("--network_args train_llm_adapter=True", "train_llm_adapter"),
        ("--text_encoder_lr 1e-5", "text_encoder_lr"),
        ("--llm_adapter_lr 1e-5 --full", "llm_adapter_lr"),
        ("--mlp_lr 1e-5 --self_attn_lr 0.0001 --llm_adapter_lr 0 --full", "mlp_lr"),
    ] {
        let error = read("a.toml", ANIMA, flags).unwrap_err();
        assert_eq!(error.remedy(), format!("add --ignore {key} to go on without"));
    }
    assert!(read("a.toml", ANIMA, "--text_encoder_lr 1e-5 --network_train_unet_only").is_ok());
}

#[test]
fn the_guis_widgets_for_anima_take_the_place_of_the_others() {
    let widgets = json!({
        "LoRA_type": "Anima", "anima_checkbox": true, "anima_qwen3": "q", "anima_vae": "v", "vae": "sd",
        "anima_timestep_sampling": "shift", "anima_discrete_flow_shift": 2, "discrete_flow_shift": 3,
        "timestep_sampling": "uniform", "text_encoder_lr": 0, "unet_lr": 1e-4, "guidance_scale": 3.5,
    });
    has(
        &read("a.json", widgets.to_string(), "").unwrap().0,
        json!({
            "model_options.text_encoder": "q", "model_options.vae": "v", "flow.shift": 2.0,
            "flow.timesteps": "sigmoid", "loss.guidance": 1.0,
        }),
    );
}

#[test]
fn chroma_has_neither_clip_nor_embedded_guidance() {
    let text = "network_module = 'networks.lora_flux'\nmodel_type = 'chroma'\nguidance_scale = 0.0
        apply_t5_attn_mask = true\nclip_l = 'c'\nt5xxl = 't'\nae = 'a'\nbase_weights = 'b'";
    has(
        &read("a.toml", text, "").unwrap().0,
        json!({
            "model_options.clip_l": null, "model_options.t5": "t", "model_options.vae": "a",
            "model_options.t5_mask": false, "loss.guidance": 1.0, "adapter.text_learning_rate": null,
            "base_loras": [{ "file": "b", "strength": 1.0 }],
        }),
    );
}
