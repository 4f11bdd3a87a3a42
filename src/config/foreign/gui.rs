//! Reads the JSON of kohya's GUI. It holds every widget, in use or not, with 0 or false for unset.

use serde_json::{Map, Value};

use super::flags::Flags;
use super::kohya::{STOP_TEXT_SHARE, argument};
use super::settings::{Settings, as_text, is_neutral};

const RENAMED: [(&str, &str); 3] = [
    ("optimizer", "optimizer_type"),
    ("max_resolution", "resolution"),
    ("lora_network_weights", "network_weights"),
];
/// Anima's widgets, which are these settings with `anima_` before them.
const ANIMA: &str =
    "qwen3 vae llm_adapter_path t5_tokenizer_path discrete_flow_shift timestep_sampling
    sigmoid_scale qwen3_max_token_length t5_max_token_length cache_text_encoder_outputs";
/// The widgets that become `network_args`, in sets.
const SHARED: &str = "rank_dropout module_dropout loraplus_lr_ratio loraplus_unet_lr_ratio
    loraplus_text_encoder_lr_ratio";
const BLOCKS: &str =
    "down_lr_weight mid_lr_weight up_lr_weight block_lr_zero_threshold block_dims block_alphas
    conv_block_dims conv_block_alphas";
const KERNELS: &str = "conv_dim conv_alpha";
const FLUX: &str = "train_blocks train_double_block_indices train_single_block_indices split_qkv train_t5xxl
    img_attn_dim img_mlp_dim img_mod_dim single_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_mod_dim in_dims";
const LYCORIS: &str = "LyCORIS_preset bypass_mode dora_wd use_scalar train_norm";
const LOKR: &str = "factor decompose_both use_cp";
/// The widgets that only other kinds, other models or the GUI itself use.
const UNUSED: &str = "constrain rescaled unit train_on_input rank_dropout_scale enable_all_linear ggpo_*
    model_list flux1_* weighting_scheme logit_mean logit_std mode_scale save_clip save_t5xxl t5xxl_device
    *_dropout_rate_sd3 clip_l_dropout_rate t5_dropout_rate headless print_only sdxl_* anima_* hunyuan_* lumina_*
    train_lora_ggpo";

/// A `LoRA_type`: its `network_module`, its `algo`, and the widgets that it passes on.
#[derive(Clone, Copy)]
struct Kind(&'static str, Option<&'static str>, &'static [&'static str]);

const LOCON: Kind = Kind("lycoris.kohya", Some("locon"), &[LYCORIS, KERNELS, "use_tucker"]);
const KINDS: [(&str, Kind); 10] = [
    ("Standard", Kind("networks.lora", None, &[BLOCKS])),
    ("Flux1", Kind("networks.lora_flux", None, &[FLUX])),
    ("Anima", Kind("networks.lora_anima", None, &[])),
    ("Kohya LoCon", Kind("networks.lora", None, &[BLOCKS, KERNELS])),
    ("Kohya LoHa", Kind("networks.loha", None, &[KERNELS, "use_tucker"])),
    ("Kohya LoKr", Kind("networks.lokr", None, &[KERNELS, "use_tucker factor"])),
    ("LyCORIS/LoCon", LOCON),
    ("LoCon", LOCON),
    ("LyCORIS/LoHa", Kind("lycoris.kohya", Some("loha"), LOCON.2)),
    ("LyCORIS/LoKr", Kind("lycoris.kohya", Some("lokr"), &[LYCORIS, KERNELS, LOKR])),
];

/// What a preset holds beyond kohya's settings.
#[derive(Default)]
pub struct Extras {
    /// The sample prompts' text.
    pub prompts: Option<Value>,
    /// Its `additional_parameters`, which override the widgets.
    pub flags: Flags,
    /// The settings that the first release made otherwise of the widgets.
    pub corrections: Vec<(String, Value)>,
    pub is_flux: bool,
}

pub fn is_gui(table: &Map<String, Value>) -> bool {
    table.contains_key("LoRA_type") || table.contains_key("max_resolution")
}

/// Fills `settings` as the GUI would write kohya's own config.
pub fn translate(widgets: Map<String, Value>, settings: &mut Settings) -> Extras {
    let mut table = widgets.clone();
    table.retain(|key, value| {
        !is_neutral(value) || key.ends_with("_block_indices") && value == "none"
    });
    for (gui_key, kohya_key) in RENAMED {
        if let Some(value) = table.remove(gui_key) {
            table.insert(kohya_key.into(), value);
        }
    }

    if table.remove("anima_checkbox").is_some() {
        for key in ANIMA.split_whitespace() {
            let value = table.remove(&format!("anima_{key}"));
            table.insert(key.into(), value.unwrap_or_default());
        }
    }

    let mut extras = Extras {
        prompts: table.remove("sample_prompts"),
        is_flux: table.remove("flux1_checkbox").is_some(),
        ..Extras::default()
    };
    if let Some(line) = table.remove("additional_parameters") {
        extras.flags = Flags::parse(&as_text(&line)).unwrap_or_else(|| {
            let wanted = "flags, each with its values";
            settings.invalid("additional_parameters", "not only flags", wanted);
            Flags::default()
        });
    }
    trained_networks(&widgets, &mut table, &mut extras);
    stop_text(&mut table);
    length(&widgets, &mut table, &mut extras, settings);

    let noise_kind = table.remove("noise_offset_type");
    for (key, value) in table {
        settings.insert(&key, value);
    }
    settings.skip(match noise_kind.is_some_and(|kind| kind == "Multires") {
        true => "noise_offset noise_offset_random_strength adaptive_noise_scale",
        false => "multires_noise_*",
    });
    settings.refuse("sd3_checkbox hunyuan_image_checkbox lumina_checkbox");
    settings.skip(if extras.is_flux { "train_inpainting" } else { "ae t5xxl clip_l model_type" });
    if !settings.is_set("sdxl") {
        settings.skip("learning_rate_te1 learning_rate_te2");
    }
    network(&widgets, settings, &mut extras);
    settings.skip(UNUSED);
    extras
}

fn number(table: &Map<String, Value>, key: &str) -> Option<f64> {
    as_text(table.get(key)?).trim().parse().ok()
}

/// A rate of 0 leaves its network out. If both are 0, both train at `learning_rate`.
fn trained_networks(
    widgets: &Map<String, Value>,
    table: &mut Map<String, Value>,
    extras: &mut Extras,
) {
    let flags = ["network_train_unet_only", "network_train_text_encoder_only"];
    let rates = ["text_encoder_lr", "unet_lr"];
    let released = rates.iter().position(|key| number(widgets, key) == Some(0.0));
    table.extend(released.map(|index| (flags[index].into(), true.into())));

    let is_zero =
        |key: &str| widgets.get(key).is_some_and(|rate| !rate.is_null() && is_neutral(rate));
    let [no_text, no_denoiser] = rates.map(is_zero);
    if no_text || no_denoiser {
        extras.corrections.push((flags[0].into(), (!no_denoiser).into()));
        extras.corrections.push((flags[1].into(), (!no_text).into()));
    }

    let has_text_rate =
        ["learning_rate_te1", "learning_rate_te2"].map(|key| table.contains_key(key));
    if table.contains_key("sdxl") && has_text_rate.contains(&true) {
        // The fine-tuning tab has a box for it, and DreamBooth's does not.
        let is_ticked = widgets.get("train_text_encoder").cloned().unwrap_or(true.into());
        table.insert("train_text_encoder".into(), is_ticked);
    }
}

/// The widget is a percentage of the run, and -1 for none of it.
fn stop_text(table: &mut Map<String, Value>) {
    const KEY: &str = "stop_text_encoder_training";
    let Some(percent) = number(table, KEY).or(number(table, STOP_TEXT_SHARE)) else { return };
    table.insert(KEY.into(), Value::Null);
    table.remove(STOP_TEXT_SHARE);
    match number(table, "max_train_steps") {
        _ if percent < 0.0 => table.insert(KEY.into(), percent.into()),
        Some(steps) => table.insert(KEY.into(), (steps * percent / 100.0).ceil().into()),
        None => table.insert(STOP_TEXT_SHARE.into(), percent.into()),
    };
}

fn length(
    widgets: &Map<String, Value>,
    table: &mut Map<String, Value>,
    extras: &mut Extras,
    settings: &mut Settings,
) {
    if let Some(percent) = number(table, "lr_warmup")
        && !table.contains_key("lr_warmup_steps")
    {
        table.remove("lr_warmup");
        table.insert("lr_warmup_steps".into(), (percent / 100.0).min(0.9999).into());
    }

    let Some(epochs) = table.get("epoch").cloned() else { return };
    // An empty box stands for one cycle in each epoch.
    const CYCLES: &str = "lr_scheduler_num_cycles";
    if !table.contains_key(CYCLES) && widgets.get(CYCLES).is_none_or(|cycles| cycles != "") {
        extras.corrections.push((CYCLES.into(), 1.into()));
    }
    table.entry(CYCLES).or_insert(epochs.clone());
    if table.contains_key("max_train_steps") {
        return;
    }

    table.remove("epoch");
    let has_length = table.contains_key("max_train_epochs")
        || ["max_train_steps", "max_train_epochs"].iter().any(|name| extras.flags.has(name));
    if extras.flags.has("max_train_steps") && !table.contains_key("max_train_epochs") {
        extras.corrections.push(("max_train_epochs".into(), Value::Null));
    } else if table.contains_key("dataset_config") && !has_length {
        extras.corrections.push(("max_train_epochs".into(), Value::Null));
        settings.remark("with a `dataset_config` the GUI ignores `epoch`, and takes 1600 steps");
    }
    table.entry("max_train_epochs").or_insert(epochs);
}

fn network(widgets: &Map<String, Value>, settings: &mut Settings, extras: &mut Extras) {
    let kind = settings.choice("LoRA_type", &KINDS);
    let used = kind.map(|kind| arguments(kind, widgets, settings, extras)).unwrap_or_default();
    settings.skip(&[SHARED, BLOCKS, KERNELS, FLUX, LYCORIS, LOKR, "use_tucker"].join(" "));
    for (name, value) in used {
        settings.insert(&argument(name.trim_start_matches("LyCORIS_")), value);
    }
}

/// Names the kind's module, and takes out the widgets that become its arguments.
fn arguments(
    Kind(module, algorithm, sets): Kind,
    widgets: &Map<String, Value>,
    settings: &mut Settings,
    extras: &mut Extras,
) -> Vec<(&'static str, Value)> {
    settings.insert("network_module", module.into());
    if module == "networks.lora_flux" {
        settings.refuse("train_lora_ggpo");
        if settings.is_set("split_mode") {
            extras.corrections.push((argument("train_blocks"), "single".into()));
        }
    }

    let mut used = Vec::from_iter(algorithm.map(|algorithm| ("algo", algorithm.into())));
    for name in sets.iter().chain([&SHARED]).flat_map(|set| set.split_whitespace()) {
        match (settings.take(name), widgets.get(name)) {
            (Some(value), _) => used.push((name, value)),
            (None, Some(zero)) if passes_zero(module, name, zero) => {
                extras.corrections.push((argument(name), zero.clone()))
            }
            _ => {}
        }
    }
    used
}

/// Whether the GUI passes on a widget that is 0, as it does with what is typed into a text box.
fn passes_zero(module: &str, name: &str, value: &Value) -> bool {
    let is_zero = as_text(value).trim().parse() == Ok(0.0);
    match name {
        "conv_dim" => is_zero && !["networks.loha", "networks.lokr"].contains(&module),
        "conv_alpha" => is_zero,
        _ => is_zero && value.is_string(),
    }
}
