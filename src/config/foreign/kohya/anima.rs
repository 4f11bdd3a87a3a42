//! Reads what only `anima_train_network.py` and `anima_train.py` take.

use super::network::argument;
use crate::config::TrainConfig;
use crate::config::foreign::settings::Settings;

const NEEDLESS: &str = "attn_mode split_attn vae_chunk_size vae_disable_cache qwen_image_vae_2d
    unsloth_offload_checkpointing compile compile_* fp8_base fp8_base_unet";
/// The rates that only a full fine-tune reads.
const RATES: [&str; 4] = ["self_attn_lr", "cross_attn_lr", "mlp_lr", "mod_lr"];
const MAX_TOKENS: usize = 512;

pub fn recognizes(settings: &Settings) -> bool {
    settings.peek("network_module") == "networks.lora_anima" || settings.is_set("qwen3")
}

pub fn model(settings: &mut Settings, config: &mut TrainConfig) {
    let options = &mut config.model_options;
    options.text_encoder = settings.path("qwen3");
    options.t5_tokenizer = settings.path("t5_tokenizer_path");

    let [qwen, t5] = ["qwen3_max_token_length", "t5_max_token_length"]
        .map(|key| settings.count(key).unwrap_or(MAX_TOKENS));
    options.max_tokens = Some(t5).filter(|tokens| *tokens != MAX_TOKENS);
    if qwen != t5 {
        let name = "a `qwen3_max_token_length` that differs from `t5_max_token_length`";
        settings.refuse_as(
            if qwen == MAX_TOKENS { "t5_max_token_length" } else { "qwen3_max_token_length" },
            name,
        );
    }
    settings.refuse("llm_adapter_path");
    settings.skip(NEEDLESS);
}

/// lorakiln trains neither Qwen3 nor the conditioner, which kohya calls the LLM adapter.
pub fn frozen_parts(settings: &mut Settings, is_full: bool) {
    settings.refuse(&argument("train_llm_adapter"));
    if is_full {
        if settings.peek("llm_adapter_lr").is_empty() {
            settings.remark("the LLM adapter stays frozen, as with `llm_adapter_lr` = 0");
        }
        let rate = settings.peek("learning_rate");
        let rate = if rate.is_empty() { "2e-6" } else { &rate };
        RATES.iter().for_each(|key| settings.refuse(&format!("{key}={rate}")));
        return settings.refuse("llm_adapter_lr");
    }

    settings.skip(&RATES.join(" "));
    settings.skip("llm_adapter_lr");
    settings.refuse("network_train_text_encoder_only");
    // kohya cannot train a text encoder whose outputs it caches.
    let leaving_out = [
        "network_train_unet_only",
        "cache_text_encoder_outputs",
        "cache_text_encoder_outputs_to_disk",
    ];
    if leaving_out.iter().any(|key| settings.is_set(key)) {
        return;
    }
    if settings.peek("text_encoder_lr").is_empty() {
        settings.remark("Qwen3 stays frozen, as with `network_train_unet_only`");
    } else if settings.numbers("text_encoder_lr").iter().any(|rate| *rate != 0.0) {
        settings.refuse_as("text_encoder_lr", "a LoRA of Qwen3 (`text_encoder_lr`)");
    }
}
