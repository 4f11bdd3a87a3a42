//! Reads the JSON of kohya's GUI. It holds every widget, in use or not, with 0 or false for unset.

use serde_json::{Map, Value};

use super::flags::Flags;
use super::settings::{Settings, as_text, is_neutral};

const RENAMED: [(&str, &str); 3] = [
    ("optimizer", "optimizer_type"),
    ("max_resolution", "resolution"),
    ("lora_network_weights", "network_weights"),
];
/// The widgets that become `network_args`, for each kind of LoRA.
const STANDARD: &str = "rank_dropout module_dropout down_lr_weight mid_lr_weight up_lr_weight block_dims block_alphas
    conv_block_dims conv_block_alphas loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio";
const FLUX: &str = "rank_dropout module_dropout train_blocks train_double_block_indices train_single_block_indices
    split_qkv train_t5xxl img_attn_dim img_mlp_dim img_mod_dim single_dim txt_attn_dim txt_mlp_dim txt_mod_dim
    single_mod_dim in_dims loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio";
const LYCORIS: &str = "rank_dropout module_dropout conv_dim conv_alpha dora_wd use_tucker use_cp use_scalar train_norm
    rank_dropout_scale";
/// The widgets that only other kinds, other models or the GUI itself use.
const UNUSED: &str = "LyCORIS_preset bypass_mode constrain decompose_both factor rescaled unit train_on_input
    enable_all_linear train_lora_ggpo ggpo_* model_list flux1_* weighting_scheme logit_mean logit_std mode_scale
    save_clip save_t5xxl t5xxl_device *_dropout_rate_sd3 clip_l_dropout_rate t5_dropout_rate headless print_only
    stop_text_encoder_training_pct sdxl_*";

pub fn is_gui(table: &Map<String, Value>) -> bool {
    table.contains_key("LoRA_type") || table.contains_key("max_resolution")
}

/// Fills `settings` as the GUI would write kohya's own config. Returns the sample prompts' text.
pub fn translate(mut table: Map<String, Value>, settings: &mut Settings) -> Option<Value> {
    let is_zero = |key: &str| table.get(key).is_some_and(|rate| as_text(rate).parse() == Ok(0.0));
    let only_flag = match (is_zero("text_encoder_lr"), is_zero("unet_lr")) {
        (true, _) => Some("network_train_unet_only"),
        (false, true) => Some("network_train_text_encoder_only"),
        _ => None,
    };
    table.retain(|key, value| {
        !is_neutral(value) || key.ends_with("_block_indices") && value == "none"
    });
    table.extend(only_flag.map(|key| (key.into(), true.into())));

    for (gui_key, kohya_key) in RENAMED {
        if let Some(value) = table.remove(gui_key) {
            table.insert(kohya_key.into(), value);
        }
    }
    let warmup_percent =
        table.get("lr_warmup").and_then(|value| as_text(value).parse::<f64>().ok());
    if let Some(percent) = warmup_percent
        && !table.contains_key("lr_warmup_steps")
    {
        table.remove("lr_warmup");
        table.insert("lr_warmup_steps".into(), (percent / 100.0).min(0.9999).into());
    }
    if let Some(epochs) = table.get("epoch").cloned() {
        table.entry("lr_scheduler_num_cycles").or_insert(epochs.clone());
        if !table.contains_key("max_train_steps") {
            table.remove("epoch");
            table.entry("max_train_epochs").or_insert(epochs);
        }
    }

    let prompts = table.remove("sample_prompts");
    let extra_flags = table.remove("additional_parameters");
    let noise_kind = table.remove("noise_offset_type");
    let is_flux = table.remove("flux1_checkbox").is_some();
    let is_lycoris = table
        .get("LoRA_type")
        .is_some_and(|kind| as_text(kind).contains("LyCORIS") || kind == "LoCon");
    for (key, value) in table {
        settings.insert(&key, value);
    }

    settings.skip(match noise_kind.is_some_and(|kind| kind == "Multires") {
        true => "noise_offset noise_offset_random_strength adaptive_noise_scale",
        false => "multires_noise_*",
    });
    settings.refuse("sd3_checkbox hunyuan_image_checkbox anima_checkbox");
    if is_lycoris {
        settings.refuse("LyCORIS_preset=full");
    }
    if !is_flux {
        settings.skip("ae t5xxl clip_l");
    }
    network(settings);
    settings.skip(UNUSED);

    match extra_flags.map(|line| Flags::parse(&as_text(&line))) {
        Some(Some(flags)) => flags.apply(settings),
        Some(None) => settings.invalid(
            "additional_parameters",
            "not only flags",
            "flags, each with its values",
        ),
        None => {}
    }
    prompts
}

fn network(settings: &mut Settings) {
    let locon = format!("{STANDARD} conv_dim conv_alpha");
    let kinds = [
        ("Standard", ("networks.lora", STANDARD)),
        ("Flux1", ("networks.lora_flux", FLUX)),
        ("Kohya LoCon", ("networks.lora", &*locon)),
        ("LyCORIS/LoCon", ("lycoris.kohya", LYCORIS)),
        ("LoCon", ("lycoris.kohya", LYCORIS)),
    ];
    let Some((module, widgets)) = settings.choice("LoRA_type", &kinds) else { return };
    settings.insert("network_module", module.into());

    let used: Vec<_> =
        widgets.split_whitespace().filter_map(|key| Some((key, settings.take(key)?))).collect();
    settings.skip(&[STANDARD, FLUX, LYCORIS].join(" "));
    for (key, value) in used {
        settings.insert(&format!("network_args.{key}"), value);
    }
}
