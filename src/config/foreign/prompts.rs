//! Sample prompts with options: kohya's three kinds of file, and lines such as `a kite --w 640`.

use std::path::Path;

use serde_json::{Map, Value};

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
    /// `--l`, or else `--g`.
    Either,
    /// Only `--g`. For FLUX, kohya's `--l` is classifier-free guidance, which lorakiln does not
    /// use.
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
    default: &SamplePrompt,
    scale: Scale,
) -> Vec<SamplePrompt> {
    let read = match files::extension(path).as_str() {
        "toml" | "json" => document::read(path, |text| settings.remark(text)),
        _ => document::read_text(path, 1 << 20, |text| settings.remark(text)).map(Value::from),
    };

    let mut default = default.clone();
    let mut tree = read.map_err(|error| settings.fail(error)).unwrap_or_default();
    if let Some(table) = tree.get_mut("prompt").and_then(Value::as_object_mut) {
        let list = table.remove("subset").unwrap_or_default();
        let shared = std::mem::take(table);
        settings.insert("prompt", shared.into());
        default = one(settings, "prompt.", &default, scale);
        tree = list;
    }

    let prompts = list(settings, "prompts", tree, &default, scale);
    if prompts.is_empty() {
        settings.remark(format!("`{}` holds no prompts", path.display()));
    }
    prompts
}

/// From a text with a prompt in each line, or a list of such lines and of tables.
pub fn list(
    settings: &mut Settings,
    name: &str,
    source: Value,
    default: &SamplePrompt,
    scale: Scale,
) -> Vec<SamplePrompt> {
    let entries: Vec<Value> = match source {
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

    let mut prompts = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let table = entry.as_str().map(parse_line).unwrap_or(entry);
        settings.insert(&format!("{name}.{index}"), table);
        prompts.push(one(settings, &format!("{name}.{index}."), default, scale));
    }
    prompts
}

/// Turns a line such as `a kite --w 640` into a table, with the options under their long names.
fn parse_line(line: &str) -> Value {
    // A line that was copied from a web page may have no-break spaces.
    let line = line.replace(char::is_whitespace, " ").replace(['\u{200b}', '\u{feff}'], "");
    let mut parts = line.split(" --");
    let prompt = parts.next().unwrap_or_default().trim();

    let mut table = Map::new();
    for part in parts {
        let (flag, value) = part.split_once(' ').unwrap_or((part, ""));
        let option = OPTIONS.iter().find(|(short, _)| short.eq_ignore_ascii_case(flag));
        let key = option.map_or(flag, |(_, long)| long);
        table.insert(key.into(), value.trim().into());
    }
    table.insert("prompt".into(), prompt.into());
    table.into()
}

/// The options under `prefix`. A sample never changes what is learned, so none is refused.
pub fn one(
    settings: &mut Settings,
    prefix: &str,
    default: &SamplePrompt,
    scale: Scale,
) -> SamplePrompt {
    let key = |name: &str| format!("{prefix}{name}");
    let default = default.clone();
    let cfg_scale = (scale == Scale::Either).then(|| settings.number(&key("scale"))).flatten();
    // A seed of −1 asks for a random one.
    let seed = settings.text(&key("seed")).and_then(|seed| seed.parse().ok());
    let prompt = SamplePrompt {
        prompt: settings.text(&key("prompt")).unwrap_or(default.prompt),
        negative: settings
            .text(&key("negative_prompt"))
            .or_else(|| settings.text(&key("neg")))
            .or(default.negative),
        width: settings.count(&key("width")).or(default.width),
        height: settings.count(&key("height")).or(default.height),
        seed: seed.or(default.seed),
        steps: settings.count(&key("sample_steps")).or(default.steps),
        guidance: cfg_scale.or(settings.number(&key("guidance_scale"))).or(default.guidance),
        sampler: sampler(settings, &key("sample_sampler")).or(default.sampler),
        strength: settings.number(&key("network_multiplier")).or(default.strength),
        references: default.references,
    };
    settings.skip(&key("*"));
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
