//! The names that one setting has in a config of lorakiln's, among its flags, and among kohya's.

/// A key, lorakiln's flag if it has one, and kohya's flags. What any other flag of kohya's sets is
/// found by leaving it out.
const COUNTERPARTS: &[(&str, &str, &str)] = &[
    ("model", "--model", "pretrained_model_name_or_path dit"),
    ("model_options.vae", "--vae", "vae ae"),
    ("model_options.clip_l", "--clip-l", "clip_l text_encoder2"),
    ("model_options.t5", "--t5", "t5xxl text_encoder1"),
    ("model_options.text_encoder", "--text-encoder", "qwen3 text_encoder"),
    ("model_options.t5_tokenizer", "--t5-tokenizer", "t5_tokenizer_path"),
    ("model_options.t5_mask", "--t5-mask", "apply_t5_attn_mask"),
    ("model_options.prediction", "--prediction", "v_parameterization"),
    ("model_options.zero_snr", "--zero-snr", "zero_terminal_snr"),
    ("model_options.clip_skip", "--clip-skip", "clip_skip"),
    ("model_options.max_tokens", "--max-tokens", "max_token_length t5xxl_max_token_length"),
    ("model_options.quantize", "--quantize", "fp8_base fp8_base_unet"),
    ("data", "--data", "train_data_dir dataset_config"),
    ("folders", "--reg-data", "reg_data_dir"),
    ("out", "--out", "output_dir output_name"),
    ("steps", "--steps", "max_train_steps"),
    ("epochs", "--epochs", "max_train_epochs"),
    ("batch", "--batch", "train_batch_size gradient_accumulation_steps"),
    ("rank", "--rank", "network_dim"),
    ("alpha", "--alpha", "network_alpha"),
    ("learning_rate", "--lr", "learning_rate unet_lr"),
    ("adapter.text_learning_rate", "--text-lr", "text_encoder_lr"),
    ("adapter.conv_rank", "--conv-rank", ""),
    ("adapter.conv_alpha", "--conv-alpha", ""),
    ("adapter.dora", "--dora", ""),
    ("adapter.layers", "--layers", ""),
    ("adapter.from", "--from-lora", "network_weights"),
    ("base_loras", "--base-lora", "base_weights base_weights_multiplier"),
    ("optimizer.kind", "--optimizer", "optimizer_type use_8bit_adam use_lion_optimizer"),
    ("optimizer.ema_decay", "--ema", ""),
    ("trigger", "--trigger", ""),
    ("optimizer.max_grad_norm", "", "max_grad_norm"),
    ("optimizer.max_weight_norm", "", "scale_weight_norms"),
    ("schedule.shape", "--schedule", "lr_scheduler"),
    ("schedule.warmup", "--warm-up", "lr_warmup_steps"),
    ("loss.min_snr", "--min-snr", "min_snr_gamma"),
    ("loss.noise_offset", "--noise-offset", "noise_offset"),
    ("loss.prior_loss_weight", "--prior-weight", "prior_loss_weight"),
    ("loss.guidance", "", "guidance_scale"),
    ("flow.timesteps", "--timesteps", "timestep_sampling"),
    ("flow.shift", "--flow-shift", "discrete_flow_shift"),
    ("flow.scale", "--timestep-scale", "sigmoid_scale logit_std mode_scale"),
    ("flow.mean", "--timestep-mean", "logit_mean"),
    ("pictures.repeats", "--repeats", "num_repeats dataset_repeats"),
    ("pictures.min_bucket_side", "", "min_bucket_reso"),
    ("pictures.max_bucket_side", "", "max_bucket_reso"),
    ("pictures.bucket_step", "", "bucket_reso_steps"),
    ("pictures.flip", "--flip", "flip_aug"),
    ("pictures.masks", "--masks", "masked_loss conditioning_data_dir"),
    ("pictures.caption", "--caption", "class_tokens"),
    ("pictures.shuffle_tags", "--shuffle-tags", "shuffle_caption"),
    ("pictures.keep_tags", "--keep-tags", "keep_tokens"),
    ("pictures.caption_dropout", "--caption-dropout", "caption_dropout_rate"),
    ("held_out.fraction", "--held-out", "validation_split"),
    ("save_every", "--save-every", "save_every_n_steps"),
    ("saving.every_epochs", "--save-every-epochs", "save_every_n_epochs"),
    ("saving.keep", "--keep-saves", "save_last_n_steps"),
    ("saving.keep_epochs", "--keep-saves", "save_last_n_epochs"),
    ("saving.precision", "", "save_precision"),
    ("saving.log", "--log", "logging_dir"),
    ("samples.prompts", "--sample-prompts", "sample_prompts sample_at_first sample_sampler"),
    ("sample_every", "--sample-every", "sample_every_n_steps"),
    ("samples.every_epochs", "--sample-every-epochs", "sample_every_n_epochs"),
];

/// The key that one of kohya's flags sets.
pub fn key(kohya: &str) -> Option<&'static str> {
    let has_flag = |flags: &str| flags.split_whitespace().any(|flag| flag == kohya);
    COUNTERPARTS.iter().find(|(_, _, flags)| has_flag(flags)).map(|(key, ..)| *key)
}

/// lorakiln's flag for a key.
pub fn flag(key: &str) -> Option<&'static str> {
    let row = COUNTERPARTS.iter().find(|(known, flag, _)| *known == key && !flag.is_empty());
    row.map(|(_, flag, _)| *flag)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{TrainConfig, native};

    #[test]
    fn every_key_is_a_setting() {
        let settings = native::tree(&TrainConfig::new("", "", ""));
        for (key, ..) in COUNTERPARTS {
            assert!(settings.pointer(&native::pointer(key)).is_some(), "{key}");
        }
    }
}
