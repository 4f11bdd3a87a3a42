//! Sample prompts with options: kohya's three kinds of file, and lines such as `a kite --w 640`.

use std::path::Path;

use serde_json::Value;

use super::settings::Settings;
use crate::config::document;
use crate::config::reports::SamplePrompt;
use crate::config::sample::Sampler;
use crate::error::Result;
use crate::event::Event;
use crate::files;

const OPTIONS: [(&str, &str); 9] = [
    ("w", "width"),
    ("h", "height"),
    ("d", "seed"),
    ("s", "sample_steps"),
    ("l", "scale"),
    ("g", "guidance_scale"),
    ("n", "negative_prompt"),
    ("ss", "sample_sampler"),
    ("m", "network_multiplier"),
];

/// Which of a prompt's two scales is our guidance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scale {
    Either,
    /// kohya's FLUX has a second, real guidance under `--l`, which ours lacks.
    Embedded,
}

/// A file for `--sample-prompts`.
pub fn read_alone(path: &Path, report: &dyn Fn(Event)) -> Result<Vec<SamplePrompt>> {
    let mut settings = Settings::default();
    let prompts = file(&mut settings, path, &SamplePrompt::default(), Scale::Either);
    settings.finish(false, report).map(|()| prompts)
}

pub fn file(
    settings: &mut Settings,
    path: &Path,
    usual: &SamplePrompt,
    scale: Scale,
) -> Vec<SamplePrompt> {
    let read = match files::extension(path).as_str() {
        "toml" | "json" => document::read(path),
        _ => files::read_text(path, 1 << 20).map(Value::from),
    };
    let mut usual = usual.clone();
    let mut tree = read.map_err(|error| settings.fail(error)).unwrap_or_default();
    if let Some(table) = tree.get_mut("prompt").and_then(Value::as_object_mut) {
        let list = table.remove("subset").unwrap_or_default();
        let defaults = std::mem::take(table);
        settings.insert("prompt", defaults.into());
        usual = one(settings, "prompt.", &usual, scale);
        tree = list;
    }
    let prompts = list(settings, "prompts", tree, &usual, scale);
    if prompts.is_empty() {
        settings.remark(format!("`{}` holds no prompts", path.display()));
    }
    prompts
}

/// From a text with a prompt in each line, or a list of such lines and of tables.
pub fn list(
    settings: &mut Settings,
    name: &str,
    all: Value,
    usual: &SamplePrompt,
    scale: Scale,
) -> Vec<SamplePrompt> {
    let entries: Vec<Value> = match all {
        Value::Array(list) => list,
        Value::String(text) => {
            let lines = text.split(['\r', '\n']).map(str::trim);
            lines
                .filter(|line| !line.is_empty() && !line.starts_with('#'))
                .map(Into::into)
                .collect()
        }
        _ => Vec::new(),
    };
    let read = |(place, entry): (usize, Value)| {
        let table = entry.as_str().map(|line| {
            let mut parts = line.split(" --");
            let prompt = ("prompt".to_owned(), parts.next().unwrap_or_default().trim().into());
            let option = |part: &str| {
                let (flag, value) = part.split_once(' ').unwrap_or((part, ""));
                let long = OPTIONS.iter().find(|(short, _)| short.eq_ignore_ascii_case(flag));
                (long.map_or(flag, |(_, long)| long).to_owned(), value.trim().into())
            };
            Value::Object(parts.map(option).chain([prompt]).collect())
        });
        settings.insert(&format!("{name}.{place}"), table.unwrap_or(entry));
        one(settings, &format!("{name}.{place}."), usual, scale)
    };
    entries.into_iter().enumerate().map(read).collect()
}

/// The options under `prefix`. A sample never changes what is learned, so none is refused.
pub fn one(
    settings: &mut Settings,
    prefix: &str,
    usual: &SamplePrompt,
    scale: Scale,
) -> SamplePrompt {
    let key = |name: &str| format!("{prefix}{name}");
    let usual = usual.clone();
    let plain = (scale == Scale::Either).then(|| settings.number(&key("scale"))).flatten();
    // A seed of −1 asks for a random one.
    let seed = settings.text(&key("seed")).and_then(|seed| seed.parse().ok());
    let prompt = SamplePrompt {
        prompt: settings.text(&key("prompt")).unwrap_or(usual.prompt),
        negative: settings
            .text(&key("negative_prompt"))
            .or_else(|| settings.text(&key("neg")))
            .or(usual.negative),
        width: settings.count(&key("width")).or(usual.width),
        height: settings.count(&key("height")).or(usual.height),
        seed: seed.or(usual.seed),
        steps: settings.count(&key("sample_steps")).or(usual.steps),
        guidance: plain.or(settings.number(&key("guidance_scale"))).or(usual.guidance),
        sampler: sampler(settings, &key("sample_sampler")).or(usual.sampler),
        strength: settings.number(&key("network_multiplier")).or(usual.strength),
    };
    settings.pass(&key("*"));
    prompt
}

pub fn sampler(settings: &mut Settings, key: &str) -> Option<Sampler> {
    let name = settings.text(key)?;
    match name.to_lowercase().trim_start_matches("k_") {
        "ddim" => Some(Sampler::Ddim),
        "euler" | "flowmatch" => Some(Sampler::Euler),
        "euler_a" => Some(Sampler::EulerAncestral),
        "dpmsolver++" => Some(Sampler::DpmPp2M),
        _ => {
            settings.remark(format!(
                "samples use the model's usual sampler, as lorakiln has no `{name}`"
            ));
            None
        }
    }
}
