//! Which of a model's networks OneTrainer trains, at which rates, and with what adapter.

use super::Model;
use crate::config::adapter::{AdapterKind, DoraAxis, LayerGroup, LayerPreset};
use crate::config::foreign::family::Family;
use crate::config::foreign::settings::Settings;
use crate::config::{Naming, TrainConfig};
use crate::error::Error;

/// The epochs after which OneTrainer stops training a text encoder, unless it is told otherwise.
const TEXT_EPOCHS: usize = 30;
/// The regular expressions of Z-Image's presets, and the names that they take outside the refiners.
const Z_IMAGE_FILTERS: [(&str, &str); 2] = [
    (
        "^(?=.*attention)(?!.*refiner).*,^(?=.*feed_forward)(?!.*refiner).*",
        "attention,feed_forward",
    ),
    ("^(?=.*attention)(?!.*refiner).*", "attention"),
];

pub fn read(settings: &mut Settings, config: &mut TrainConfig, model: Model) {
    rates(settings, config, model);
    // It has a filter of its own, which says only what is quantized.
    settings.skip("quantization.*");
    if config.full {
        if model.is_flow() && settings.is_set("layer_filter") {
            filter(settings, config, model);
        }
        return settings.refuse("layer_filter");
    }

    let kinds =
        [("LORA", AdapterKind::Lora), ("LOHA", AdapterKind::Loha), ("LOKR", AdapterKind::Lokr)];
    let kind = settings.choice("peft_type", &kinds).unwrap_or_default();
    let rank_key = if kind == AdapterKind::Lokr { "lokr_dim" } else { "lora_rank" };
    config.rank = settings.count(rank_key).unwrap_or(16);
    config.alpha = settings.number("lora_alpha").or(Some(1.0));
    if kind == AdapterKind::Lora {
        config.adapter.dropout = settings.number("dropout_probability").unwrap_or(0.0);
    } else if settings.number("dropout_probability").is_some_and(|chance| chance > 0.0) {
        settings.refuse_as("dropout_probability", "`dropout_probability` for a LoHa or a LoKr");
    }

    config.adapter.from = settings.path("lora_model_name");
    if config.adapter.from.is_some() {
        return settings.remark(
            "the LoRA of `lora_model_name` decides the layers, their ranks and their alphas",
        );
    }
    config.adapter.kind = kind;
    layers(settings, config, model);
    shape(settings, config, model);
}

fn rates(settings: &mut Settings, config: &mut TrainConfig, model: Model) {
    let accumulated = config.accumulated.unwrap_or(1);
    let scalers = [
        ("NONE", 1),
        ("BATCH", config.batch / accumulated),
        ("GLOBAL_BATCH", config.batch / accumulated),
        ("GRADIENT_ACCUMULATION", accumulated),
        ("BOTH", config.batch),
        ("GLOBAL_BOTH", config.batch),
    ];
    let factor = (settings.choice("learning_rate_scaler", &scalers).unwrap_or(1) as f32).sqrt();
    let default = settings.number("learning_rate").unwrap_or(3e-6);
    if !model.family().has_clip() {
        settings.refuse("text_encoder.train");
        settings.insert("text_encoder.train", false.into());
    }
    let mut rate = |part: &str| {
        let is_trained = settings.boolean(&format!("{part}.train")).unwrap_or(true);
        is_trained.then(|| {
            stop(settings, config, part);
            factor * settings.number(&format!("{part}.learning_rate")).unwrap_or(default)
        })
    };

    let has_second = matches!(model, Model::Sdxl | Model::FLUX);
    let denoiser = rate(model.denoiser());
    let first = rate("text_encoder");
    let second = has_second.then(|| rate("text_encoder_2")).flatten();
    settings.refuse("text_encoder.dropout_probability");
    if has_second {
        settings.refuse("text_encoder_2.dropout_probability");
    }
    if denoiser.or(first).or(second).is_none() {
        settings.fail(Error::input("no part of the model is trained", "set `train` for one"));
    }

    let adapter = &mut config.adapter;
    config.learning_rate = denoiser.or(first).unwrap_or(default);
    adapter.text_only = denoiser.is_none();
    adapter.text_learning_rate = first;
    match (model, first, second) {
        (Model::Sdxl, Some(_), _) if second != first => {
            adapter.second_text_learning_rate = second.or(Some(0.0))
        }
        (Model::Sdxl, None, Some(_)) => settings.fail(Error::input(
            "lorakiln cannot train the second text encoder without the first",
            "give `text_encoder.train` and `text_encoder_2.train` the same value",
        )),
        (Model::FLUX, _, Some(_)) => settings
            .fail(Error::input("lorakiln cannot train T5", "set `text_encoder_2.train` to false")),
        _ => {}
    }
}

/// Deals with a `part` whose training ends before the run does.
fn stop(settings: &mut Settings, config: &mut TrainConfig, part: &str) {
    let is_text = part.starts_with("text_encoder");
    let key = format!("{part}.stop_training_after");
    let unit_key = format!("{key}_unit");
    let after = settings.count_or_zero(&key).unwrap_or(if is_text { TEXT_EPOCHS } else { 0 });
    let unit = settings.text(&unit_key).unwrap_or(if is_text { "EPOCH" } else { "NEVER" }.into());
    match unit.as_str() {
        "NEVER" => {}
        "EPOCH" if Some(after) >= config.epochs => {}
        "EPOCH" if is_text && after == TEXT_EPOCHS => settings.remark(format!(
            "`{part}` is trained in every epoch, though OneTrainer would stop it after {after}"
        )),
        "STEP"
            if is_text && config.full && config.schedule.stop_text.is_none_or(|it| it == after) =>
        {
            config.schedule.stop_text = Some(after)
        }
        _ => settings.refuse_as(&unit_key, format!("`{key}`")),
    }
}

/// OneTrainer adapts every linear layer and convolution that passes its filter.
fn layers(settings: &mut Settings, config: &mut TrainConfig, model: Model) {
    let adapter = &mut config.adapter;
    adapter.preset = (!model.is_flow()).then_some(LayerPreset::Full);
    adapter.groups.push(LayerGroup {
        layers: vec!["^".into()],
        adds: true,
        ..LayerGroup::default()
    });
    filter(settings, config, model);
}

fn filter(settings: &mut Settings, config: &mut TrainConfig, model: Model) {
    let [with_mlp, attention, blocks] = match model.family() {
        Family::StableDiffusion => ["attentions", "attn", "transformer_block"],
        Family::Anima => ["attn1,attn2,ff", "attn1,attn2", "transformer_block"],
        Family::Krea2 => ["attn,ff", "attn", "transformer_blocks"],
        Family::ZImage => [Z_IMAGE_FILTERS[0].0, Z_IMAGE_FILTERS[1].0, "layers"],
        _ => ["attn,ff.net,proj_mlp", "attn", "transformer_block"],
    };
    let presets = [
        ("full", ""),
        ("custom", ""),
        ("attn-mlp", with_mlp),
        ("attn-only", attention),
        ("blocks", blocks),
    ];
    let given = match settings.text("layer_filter") {
        Some(filter) => filter,
        None => settings.choice("layer_filter_preset", &presets).unwrap_or_default().into(),
    };

    let adapter = &mut config.adapter;
    let plain = Z_IMAGE_FILTERS.iter().find(|(expressions, _)| *expressions == given);
    let filter = plain.map_or(&*given, |(_, names)| names);
    let names = filter.split(',').map(str::trim).filter(|name| !name.is_empty());
    adapter.layers = names.map(Into::into).collect();
    if plain.is_some() {
        let layers = vec!["_refiner.".into()];
        let refiners =
            LayerGroup { layers, rank: Some(0), optional: true, ..LayerGroup::default() };
        adapter.groups.push(refiners);
    } else if !adapter.layers.is_empty() {
        settings.refuse("layer_filter_regex");
    }
}

fn shape(settings: &mut Settings, config: &mut TrainConfig, model: Model) {
    let adapter = &mut config.adapter;
    let on_output = match adapter.kind {
        AdapterKind::Lora => {
            adapter.dora = settings.is_on("lora_decompose");
            settings.is_on("lora_decompose_output_axis")
        }
        AdapterKind::Lokr => {
            let factor = settings.number("lokr_decompose_factor").filter(|factor| *factor >= 1.0);
            adapter.lokr.factor = factor.map(|factor| factor as usize);
            adapter.lokr.full_matrix = settings.is_on("lokr_full_matrix");
            adapter.lokr.decompose_both = settings.is_on("lokr_decompose_both");
            adapter.tucker = settings.is_on("lokr_use_tucker") && !model.is_flow();
            adapter.dora = settings.is_on("lokr_weight_decompose");
            settings.boolean("lokr_dora_on_output").unwrap_or(true)
        }
        AdapterKind::Loha => false,
    };
    if adapter.dora && on_output {
        adapter.dora_axis = DoraAxis::Output;
    }

    // The format decides whether queries, keys and values share a module.
    let format = settings.text("output_model_format").unwrap_or_default();
    let is_fused = ["KOHYA_LORA", "ORIGINAL_LORA", "COMFY_LORA"].contains(&format.as_str());
    adapter.separate_qkv = model.is_flow() && !is_fused;
    // The newer families have one naming that every tool loads.
    let has_namings = model.family().has_clip();
    if has_namings
        && format == "DIFFUSERS_LORA"
        && adapter.kind == AdapterKind::Lora
        && !adapter.dora
    {
        adapter.naming = Naming::Diffusers;
    }
}
