//! ai-toolkit's `network`: the kind of adapter, its ranks and its layers.

use crate::config::TrainConfig;
use crate::config::adapter::{AdapterKind, DoraAxis, LayerGroup, LayerPreset};
use crate::config::foreign::family::Family;
use crate::config::foreign::settings::Settings;

/// ai-toolkit gives a LoKr a rank of 9999999999 to make its matrices whole.
const MAX_RANK: usize = 1024;
/// What ai-toolkit puts before the name of each of the denoiser's layers.
const PREFIXES: [&str; 6] =
    ["transformer.transformer.", "transformer.", "unet.", "lora_unet.", "lora_unet_", "unet_"];
/// Krea 2's layers outside its blocks.
const KREA_ENDS: [&str; 6] = ["^first.", "^tmlp.", "^tproj.", "^txtmlp.", ".projector.", "^last."];
/// The ends of the names of a CLIP layer's linear layers.
const CLIP_LAYERS: &str =
    "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj mlp.fc1 mlp.fc2";

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Lora,
    /// LyCORIS's network, which has other layers and no filter.
    Locon,
    Dora,
    Lokr,
}

const TYPES: [(&str, Type); 5] = [
    ("lora", Type::Lora),
    ("locon", Type::Locon),
    ("lycoris", Type::Locon),
    ("dora", Type::Dora),
    ("lokr", Type::Lokr),
];

/// Without one, ai-toolkit trains the model itself.
pub fn is_present(settings: &Settings) -> bool {
    ["network.type", "network.linear", "network.rank"].iter().any(|key| settings.is_set(key))
}

pub fn read(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let is_flow = family.is_flow();
    if config.full {
        let mut names = |key| settings.texts(key).iter().map(|name| anchored(name)).collect();
        config.adapter.layers = names("model.only_if_contains");
        config.adapter.skip_layers = names("model.ignore_if_contains");
        return;
    }

    let kind = settings.choice("network.type", &TYPES).unwrap_or(Type::Lora);
    let has_old_format = !(family.is_klein() || matches!(family, Family::Krea2 | Family::Anima));
    let has_alpha = !is_flow
        || kind == Type::Lokr && has_old_format && settings.is_on("network.old_lokr_format");
    rank_and_alpha(settings, config, has_alpha);

    let adapter = &mut config.adapter;
    if kind == Type::Lokr {
        settings.skip("network.dropout");
    }
    adapter.dropout = settings.number("network.dropout").unwrap_or(0.0);
    adapter.rank_dropout = settings.number("network.network_kwargs.rank_dropout").unwrap_or(0.0);
    adapter.module_dropout =
        settings.number("network.network_kwargs.module_dropout").unwrap_or(0.0);
    // It leaves out only what lies outside a transformer's blocks.
    let has_all_layers = settings.boolean("network.transformer_only") == Some(false) && is_flow;

    adapter.from = settings.path("network.pretrained_lora_path");
    if adapter.from.is_some() {
        config.rank = config.rank.min(MAX_RANK);
        settings.remark(
            "the LoRA of `pretrained_lora_path` decides the layers, their ranks and their alphas",
        );
        return settings.skip("*_if_contains");
    }

    adapter.dora = kind == Type::Dora;
    adapter.conv_rank = (!is_flow).then(|| settings.count("network.conv")).flatten();
    adapter.conv_alpha =
        adapter.conv_rank.and_then(|_| settings.nonzero_number("network.conv_alpha"));
    adapter.groups.extend(has_all_layers.then(|| adding(&["^"])));
    if kind == Type::Lokr {
        lokr(settings, config, is_flow);
    }
    layers(settings, config, kind == Type::Locon && !is_flow, family);
    config.correct(|config| {
        // The other models keep the names of their original files, which fuse these layers.
        config.adapter.separate_qkv = family.embeds_guidance() || family == Family::ZImage;
        if !has_all_layers {
            config.adapter.groups.splice(..0, blocks(family));
        }
        if kind == Type::Dora {
            config.adapter.dora_axis = DoraAxis::Output;
        }
    });
}

/// The groups that make lorakiln's layers those that ai-toolkit counts as the family's blocks.
fn blocks(family: Family) -> Vec<LayerGroup> {
    let optional = |layers| LayerGroup { optional: true, ..adding(layers) };
    let without = |layers| LayerGroup { rank: Some(0), adds: false, ..optional(layers) };
    match family {
        Family::ZImage => vec![optional(&["^layers."]), without(&["_refiner."])],
        Family::Krea2 => vec![without(&KREA_ENDS)],
        Family::Anima => vec![optional(&["blocks."])],
        _ => Vec::new(),
    }
}

/// A transformer's LoRAs have no alpha in ai-toolkit, whatever the config says.
fn rank_and_alpha(settings: &mut Settings, config: &mut TrainConfig, has_alpha: bool) {
    let [linear, rank] = ["network.linear", "network.rank"].map(|key| settings.count(key));
    let alphas = ["network.linear_alpha", "network.alpha"].map(|key| settings.number(key));
    let mut given = alphas.into_iter().flatten();
    config.rank = linear.or(rank).unwrap_or(4);
    config.alpha = given.clone().find(|alpha| *alpha != 0.0).or(Some(1.0));

    let rank = rank.unwrap_or(config.rank);
    let given = given.next();
    if !has_alpha && given.is_some_and(|alpha| alpha != rank as f32) {
        settings.remark(format!("alpha is the rank, {rank}, as ai-toolkit has it for this model"));
    }
    let alpha = given.or(Some(1.0)).filter(|alpha| has_alpha && *alpha != 0.0);
    config.correct(|config| {
        config.rank = rank;
        config.alpha = alpha;
    });
}

fn lokr(settings: &mut Settings, config: &mut TrainConfig, is_flow: bool) {
    let adapter = &mut config.adapter;
    adapter.kind = AdapterKind::Lokr;
    let factor = settings.number("network.lokr_factor").filter(|factor| *factor >= 1.0);
    adapter.lokr.factor = factor.map(|factor| factor as usize);

    let is_full = settings.boolean("network.lokr_full_rank").unwrap_or(true);
    adapter.lokr.full_matrix = is_full || config.rank > MAX_RANK;
    if adapter.lokr.full_matrix {
        config.rank = config.rank.min(MAX_RANK);
        config.alpha = None;
        let has_kernels = !is_flow && (is_full || adapter.conv_rank.is_some());
        adapter.conv_rank = has_kernels.then_some(config.rank);
        adapter.conv_alpha = None;
    }
}

fn layers(settings: &mut Settings, config: &mut TrainConfig, is_locon: bool, family: Family) {
    let only = settings.texts("network.network_kwargs.only_if_contains");
    let ignored = settings.texts("network.network_kwargs.ignore_if_contains");
    config.adapter.layers = only.iter().map(|name| without_prefix(name).into()).collect();
    config.adapter.skip_layers = ignored.iter().map(|name| without_prefix(name).into()).collect();

    if is_locon {
        if !only.is_empty() || !ignored.is_empty() {
            settings.remark("a `locon` has no filter of layers, as in ai-toolkit");
        }
        return config.correct(|TrainConfig { adapter, .. }| {
            let has_kernels = adapter.conv_rank.is_some();
            adapter.preset =
                Some(if has_kernels { LayerPreset::Full } else { LayerPreset::FullLin });
            // The presets have these only in models that kohya names as diffusers does.
            adapter.groups.push(adding(&["^time_embedding."]));
            adapter.groups.extend(has_kernels.then(|| adding(&["^conv_in", "^conv_out"])));
            (adapter.layers, adapter.skip_layers) = Default::default();
        });
    }

    let trains_both = config.adapter.trains_text() && !config.adapter.text_only;
    let loses_text = trains_both && !only.is_empty() && !only.iter().any(|name| is_in_clip(name));
    if loses_text {
        settings.remark("`only_if_contains` leaves out the text encoders, as in ai-toolkit");
    }
    config.correct(|TrainConfig { adapter, .. }| {
        adapter.layers = only.iter().map(|name| anchored(name)).collect();
        // An anchored name may match nothing, which ai-toolkit lets pass. In the newer families
        // any name may be of a layer that only ai-toolkit would adapt.
        let is_newer = !matches!(family, Family::StableDiffusion | Family::Flux);
        let ignored = ignored.iter().map(|name| anchored(name));
        let (layers, plain): (Vec<_>, _) =
            ignored.partition(|name| is_newer || name.starts_with('^'));
        adapter.skip_layers = plain;
        adapter.groups.extend((!layers.is_empty()).then(|| LayerGroup {
            layers,
            rank: Some(0),
            conv_rank: Some(0),
            optional: true,
            ..LayerGroup::default()
        }));
        adapter.text_learning_rate.take_if(|_| loses_text);
    });
}

/// The group that has these layers adapted too.
fn adding(layers: &[&str]) -> LayerGroup {
    let layers = layers.iter().map(|name| name.to_string()).collect();
    LayerGroup { layers, adds: true, ..LayerGroup::default() }
}

fn without_prefix(name: &str) -> &str {
    PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}

/// A name with the denoiser's prefix can only match at the start.
fn anchored(name: &str) -> String {
    match without_prefix(name) {
        rest if rest == name || rest.is_empty() => rest.into(),
        rest => format!("^{rest}"),
    }
}

/// Whether `name` is part of the name of one of CLIP's layers, whatever their numbers.
fn is_in_clip(name: &str) -> bool {
    let plain = |name: &str| name.replace('.', "_").replace(char::is_numeric, "");
    let whole = |end: &str| plain(&format!("lora_te.text_model.encoder.layers.0.{end}"));
    CLIP_LAYERS.split(' ').any(|end| whole(end).contains(&plain(name)))
}
