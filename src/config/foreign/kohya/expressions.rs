//! Reads the regular expressions that choose a network's layers, and their ranks and rates.

use regex::Regex;

use super::layers::{self, Layer};
use super::network::{Module, argument};
use crate::config::foreign::family::Family;
use crate::config::foreign::settings::Settings;
use crate::config::{LayerGroup, TrainConfig};

/// Far more than a model has kinds of layers.
const MAX_EXPRESSIONS: usize = 500;
/// The bytes that one may take, once it is compiled.
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// A layer is adapted unless it is excluded, and always if it is included.
pub fn choose(settings: &mut Settings, config: &mut TrainConfig, module: Module, family: Family) {
    let has_own = settings.is_set(&argument("exclude_patterns"));
    let usual = match family {
        Family::ZImage => ".*(_modulation|_refiner).*",
        Family::Anima => ".*(_modulation|_norm|_embedder|final_layer).*",
        Family::Kontext if !has_own || module != Module::ByExpressions => {
            r".*(img_mod\.lin|txt_mod\.lin|modulation\.lin).*"
        }
        _ => "",
    };
    let mut excluded = list(settings, "exclude_patterns");
    excluded.extend(compile(settings, "exclude_patterns", usual));
    let included = list(settings, "include_patterns");
    let matches = |list: &[Regex], name: &str| list.iter().any(|pattern| pattern.is_match(name));
    let is_adapted = |name: &str| !matches(&excluded, name) || matches(&included, name);

    let all = layers::of(family);
    let groups = &mut config.adapter.groups;
    groups.extend(group(&all, is_adapted).map(|group| LayerGroup { adds: true, ..group }));
    if family == Family::Anima {
        for (rank, group) in by_value(settings, "network_reg_dims", &all) {
            groups.push(LayerGroup { rank: Some(rank as usize), ..group });
        }
    }
    let left_out = group(&all, |name| !is_adapted(name));
    groups.extend(left_out.map(|group| LayerGroup { rank: Some(0), ..group }));
    config.adapter.separate_qkv = family == Family::ZImage;
}

pub fn rates(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    for (rate, group) in by_value(settings, "network_reg_lrs", &layers::of(family)) {
        let rate = Some(rate / config.learning_rate);
        config.adapter.groups.push(LayerGroup { rate, ..group });
    }
}

fn group(all: &[Layer], is_chosen: impl Fn(&str) -> bool) -> Option<LayerGroup> {
    let layers = layers::patterns(all, is_chosen);
    (!layers.is_empty()).then(|| LayerGroup { layers, optional: true, ..LayerGroup::default() })
}

/// Reads `EXPRESSION=NUMBER,…`. The first that matches decides, so they are returned last first.
fn by_value(settings: &mut Settings, name: &str, all: &[Layer]) -> Vec<(f32, LayerGroup)> {
    let key = argument(name);
    let text = settings.text(&key).unwrap_or_default();
    let pairs = Vec::from_iter(text.rsplit(',').map(str::trim).filter(|pair| !pair.is_empty()));
    let mut groups = Vec::new();
    for pair in within_limit(settings, name, pairs) {
        let (expression, value) = pair.split_once('=').unwrap_or_default();
        let Some(value) = value.trim().parse().ok().filter(|value: &f32| *value >= 0.0) else {
            settings.invalid(&key, pair, "pairs such as .*mlp.*=8");
            continue;
        };
        let Some(expression) = compile(settings, name, expression.trim()) else { continue };
        match group(all, |layer| expression.is_match(layer)) {
            Some(group) => groups.push((value, group)),
            None => settings.remark(format!("`{pair}` in `{name}` matches no layer")),
        }
    }
    groups
}

/// Reads a list of Python's strings.
fn list(settings: &mut Settings, name: &str) -> Vec<Regex> {
    let key = argument(name);
    let Some(text) = settings.text(&key) else { return Vec::new() };
    let string = Regex::new(r#"(r?)(?:'([^']*)'|"([^"]*)")"#).expect("it is valid");
    let strings = Vec::from_iter(string.captures_iter(&text).map(|found| {
        let (_, [prefix, content]) = found.extract();
        if prefix.is_empty() { content.replace(r"\\", r"\") } else { content.into() }
    }));
    if !string.replace_all(&text, "").chars().all(|character| "[], ".contains(character)) {
        settings.invalid(&key, &text, "a list such as ['.*mlp.*']");
    }
    let strings = within_limit(settings, name, strings);
    strings.iter().filter_map(|expression| compile(settings, name, expression)).collect()
}

fn within_limit<T>(settings: &mut Settings, name: &str, items: Vec<T>) -> Vec<T> {
    if items.len() <= MAX_EXPRESSIONS {
        return items;
    }
    let count = format!("{} expressions", items.len());
    settings.invalid(&argument(name), &count, &format!("at most {MAX_EXPRESSIONS}"));
    Vec::new()
}

/// An expression must match the whole of a layer's name.
fn compile(settings: &mut Settings, name: &str, expression: &str) -> Option<Regex> {
    let mut builder = regex::RegexBuilder::new(&format!("^(?:{expression})$"));
    let compiled = builder.size_limit(MAX_COMPILED_BYTES).build().ok();
    if compiled.is_none() {
        let wanted = "regular expressions that neither look ahead nor behind";
        settings.invalid(&argument(name), expression, wanted);
    }
    compiled
}
