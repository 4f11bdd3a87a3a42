//! Reads `network_module` and its arguments. Each module reads only some, and ignores the rest.

use super::{expressions, flux_blocks, layers, lycoris, rates, unet_blocks};
use crate::config::foreign::family::Family;
use crate::config::foreign::settings::Settings;
use crate::config::{AdapterKind, AdapterOptions, LayerGroup, TrainConfig};

/// The largest rank that a run may have.
const MAX_RANK: usize = 1024;
/// The arguments of all the modules. What is left of them has no effect in kohya either.
const ARGUMENTS: &str = "algo preset conv_dim conv_alpha dropout rank_dropout module_dropout rank_dropout_scale
    bypass_mode dora_wd wd_on_output rs_lora use_tucker use_cp use_conv_cp disable_conv_cp use_scalar train_norm
    factor full_matrix decompose_both unbalanced_factorization block_size constraint constrain rescaled
    train_on_input block_dims block_alphas conv_block_dims conv_block_alphas down_lr_weight mid_lr_weight
    up_lr_weight block_lr_zero_threshold train_blocks train_double_block_indices train_single_block_indices
    split_qkv img_attn_dim txt_attn_dim img_mlp_dim txt_mlp_dim img_mod_dim txt_mod_dim single_dim
    single_mod_dim in_dims ggpo_beta ggpo_sigma network_reg_dims network_reg_lrs loraplus_lr_ratio
    loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio train_llm_adapter verbose
    exclude_patterns include_patterns";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Module {
    /// The config names none, so any argument that lorakiln's LoRA has is taken.
    Unnamed,
    Lora,
    FluxLora,
    /// A LoRA whose layers are chosen by regular expressions, as all of musubi's are.
    ByExpressions,
    Lycoris,
    /// sd-scripts' own LoHa or LoKr.
    Additional(AdapterKind),
}

const MODULES: [(&str, Module); 6] = [
    ("networks.lora", Module::Lora),
    ("networks.lora_flux", Module::FluxLora),
    ("networks.lora_anima", Module::ByExpressions),
    ("networks.loha", Module::Additional(AdapterKind::Loha)),
    ("networks.lokr", Module::Additional(AdapterKind::Lokr)),
    ("lycoris.kohya", Module::Lycoris),
];

/// What is known of a run before its network is read.
#[derive(Clone, Copy)]
pub struct Run {
    pub family: Family,
    /// Whether the config has a setting that only SDXL's scripts take.
    pub is_sdxl: bool,
    /// Whether `--full` is given.
    pub is_full: bool,
}

/// The whole key of one of `network_args`.
pub fn argument(name: &str) -> String {
    format!("network_args.{name}")
}

/// The whole key of each word of `names`.
pub fn arguments(names: &str) -> String {
    Vec::from_iter(names.split_whitespace().map(argument)).join(" ")
}

pub fn read(settings: &mut Settings, config: &mut TrainConfig, module: Module, run: Run) {
    config.adapter = AdapterOptions::default();
    rank(settings, config);
    rates::read(settings, config, module, run);
    if module == Module::Lycoris {
        config.adapter.kind = lycoris::kind(settings);
    } else if let Module::Additional(kind) = module {
        config.adapter.kind = kind;
    }
    dropout(settings, &mut config.adapter, module);
    rates::lora_plus(settings, config, module);
    config.optimizer.max_weight_norm = settings.nonzero_number("scale_weight_norms");

    config.adapter.from = settings.path("network_weights");
    let is_new = config.adapter.from.is_none();
    if is_new {
        shape(settings, config, module, run);
    } else {
        settings.remark(
            "the LoRA of `network_weights` decides the layers, their ranks and their alphas",
        );
        config.adapter.kind = AdapterKind::default();
        config.rank = config.rank.min(MAX_RANK);
    }
    if matches!(module, Module::Lora | Module::Unnamed) && !run.family.is_flow() {
        unet_blocks::read(settings, config, is_new);
    }

    if run.family == Family::Anima && module != Module::Lycoris && !run.is_full {
        expressions::rates(settings, config, run.family);
    }
    if matches!(module, Module::FluxLora | Module::Unnamed | Module::Additional(_)) {
        settings.refuse(&arguments("ggpo_beta ggpo_sigma network_reg_lrs"));
    }
    settings.refuse(&argument("train_t5xxl"));
    settings.skip(&arguments(ARGUMENTS));
}

pub fn module(settings: &mut Settings, run: Run) -> Module {
    if !settings.is_set("network_module") && !run.is_full {
        settings.remark("no `network_module` is named; a LoRA is trained, unless --full is given");
    }
    let has_algorithm = settings.is_set(&argument("algo"));
    let unnamed = if has_algorithm { Module::Lycoris } else { Module::Unnamed };
    let module = settings.choice("network_module", &MODULES).unwrap_or(unnamed);

    let is_meant_for_lycoris = has_algorithm || settings.is_set(&argument("dora_wd"));
    if is_meant_for_lycoris && !matches!(module, Module::Lycoris | Module::Unnamed) {
        settings.remark(
            "`algo` and `dora_wd` count only where `network_module` is lycoris.kohya, as in kohya",
        );
    }
    module
}

pub fn rank(settings: &mut Settings, config: &mut TrainConfig) {
    config.rank = settings.count("network_dim").unwrap_or(4);
    config.alpha = alpha(settings.number("network_alpha").unwrap_or(1.0));
}

/// An alpha of 0 stands for the rank.
pub fn alpha(given: f32) -> Option<f32> {
    (given != 0.0).then_some(given)
}

fn dropout(settings: &mut Settings, adapter: &mut AdapterOptions, module: Module) {
    adapter.rank_dropout = settings.number(&argument("rank_dropout")).unwrap_or(0.0);
    adapter.module_dropout = settings.number(&argument("module_dropout")).unwrap_or(0.0);
    let chance = settings.number("network_dropout");
    adapter.dropout = match module {
        Module::Lora | Module::FluxLora | Module::ByExpressions => chance,
        Module::Unnamed => settings.number(&argument("dropout")).or(chance),
        Module::Lycoris => lycoris::dropout(settings, adapter, chance),
        Module::Additional(_) => {
            if chance.is_some_and(|chance| chance > 0.0) {
                settings
                    .remark("`network_dropout` is left out, as kohya's LoHa and LoKr ignore it");
            }
            None
        }
    }
    .unwrap_or(0.0);
}

/// The layers of a new network, and what each is made of.
fn shape(settings: &mut Settings, config: &mut TrainConfig, module: Module, run: Run) {
    if module == Module::Lycoris {
        lycoris::shape(settings, config, run.family.is_flow());
    } else if !run.family.is_flow() {
        kernels(settings, config);
    }

    let has_expressions = !layers::of(run.family).is_empty();
    if has_expressions && module != Module::Lycoris && !run.is_full {
        expressions::choose(settings, config, module, run.family);
    }

    let adapter = &mut config.adapter;
    match module {
        Module::FluxLora => flux_blocks::read(settings, adapter),
        Module::Unnamed => {
            if !has_expressions {
                flux_blocks::read(settings, adapter);
            }
            adapter.dora = settings.is_on(&argument("dora_wd"));
        }
        Module::Additional(kind) => {
            adapter.tucker = adapter.conv_rank.is_some() && settings.is_on(&argument("use_tucker"));
            if kind == AdapterKind::Lokr {
                adapter.lokr.factor = lycoris::factor(settings);
            }
            settings.refuse(&arguments("exclude_patterns include_patterns network_reg_dims"));
        }
        Module::Lora | Module::ByExpressions | Module::Lycoris => {}
    }
    if config.adapter.kind == AdapterKind::Lokr {
        limit_lokr_ranks(settings, config);
    }
}

/// `conv_dim` adds the resnets and samplers. If it is 0, it adds all but their 3 × 3 kernels.
fn kernels(settings: &mut Settings, config: &mut TrainConfig) {
    let Some(rank) = settings.count_or_zero(&argument("conv_dim")) else { return };
    let adapter = &mut config.adapter;
    if rank > 0 {
        adapter.conv_rank = Some(rank);
        adapter.conv_alpha = alpha(settings.number(&argument("conv_alpha")).unwrap_or(1.0));
    } else {
        adapter.groups.push(LayerGroup {
            layers: vec!["resnets.".into()],
            conv_rank: Some(0),
            adds: true,
            optional: true,
            ..LayerGroup::default()
        });
        settings
            .remark("as in kohya, `conv_dim` = 0 adapts the resnets, all but their 3 × 3 kernels");
    }
}

/// People ask for a LoKr of whole matrices with a rank such as 100000, and its alpha has no effect.
fn limit_lokr_ranks(settings: &mut Settings, config: &mut TrainConfig) {
    let adapter = &mut config.adapter;
    let is_whole = config.rank > MAX_RANK;
    let are_kernels_whole = adapter.conv_rank.map_or(is_whole, |rank| rank > MAX_RANK);
    if is_whole {
        config.rank = MAX_RANK;
        config.alpha = None;
    }
    if are_kernels_whole && adapter.conv_rank.is_some() {
        adapter.conv_rank = Some(MAX_RANK);
        adapter.conv_alpha = None;
    }

    adapter.lokr.full_matrix |= is_whole && are_kernels_whole;
    if is_whole != are_kernels_whole && !adapter.lokr.full_matrix {
        settings.remark(format!(
            "a LoKr's rank is held to {MAX_RANK}, which keeps a matrix whole up to a side of {}",
            2 * MAX_RANK
        ));
    }
}
