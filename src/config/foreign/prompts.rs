//! Sample prompts with options: kohya's and musubi's files, and lines such as `a kite --w 640`.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::family::Family;
use super::settings::Settings;
use crate::config::reports::SamplePrompt;
use crate::config::sample::Sampler;
use crate::config::{document, spelling};
use crate::error::Result;
use crate::event::Event;
use crate::files;

const OPTIONS: [(&str, &str); 10] = [
    ("w", "width"),
    ("h", "height"),
    ("d", "seed"),
    ("s", "sample_steps"),
    ("l", "scale"),
    ("g", "guidance_scale"),
    ("n", "negative_prompt"),
    ("ss", "sample_sampler"),
    ("m", "network_multiplier"),
    ("fs", "flow_shift"),
];
/// musubi's key for a prompt's references. Its option `--ci` may be repeated.
const REFERENCES: &str = "control_image_path";

/// Which of a prompt's two scales is our guidance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scale {
    /// `--l`, or else `--g`.
    Either,
    /// Only `--g`. For FLUX, kohya's `--l` is classifier-free guidance, which lorakiln does not
    /// use.
    Embedded,
    /// Only `--l`.
    ClassifierFree,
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
        if flag.eq_ignore_ascii_case("ci") {
            let list = table.entry(REFERENCES).or_insert(Value::Array(Vec::new()));
            list.as_array_mut().into_iter().for_each(|list| list.push(value.trim().into()));
            continue;
        }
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
    let mut number =
        |name, unread| (scale != unread).then(|| settings.number(&key(name))).flatten();
    let cfg_scale = number("scale", Scale::Embedded).or(number("cfg_scale", Scale::Embedded));
    let embedded = number("guidance_scale", Scale::ClassifierFree);
    let references = Some(references(settings, prefix)).filter(|paths| !paths.is_empty());
    for name in ["flow_shift", "discrete_flow_shift"] {
        if settings.take(&key(name)).is_some() {
            settings.remark("samples are drawn with the model's own shift, and not that of `--fs`");
        }
    }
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
        guidance: cfg_scale.or(embedded).or(default.guidance),
        sampler: sampler(settings, &key("sample_sampler")).or(default.sampler),
        strength: settings.number(&key("network_multiplier")).or(default.strength),
        references: references.unwrap_or(default.references),
    };
    settings.skip(&key("*"));
    prompt
}

/// In musubi's or in ai-toolkit's spelling.
fn references(settings: &mut Settings, prefix: &str) -> Vec<PathBuf> {
    let listed = settings.texts(&format!("{prefix}{REFERENCES}"));
    let [plain, first, second, third] =
        ["", "_1", "_2", "_3"].map(|end| settings.path(&format!("{prefix}ctrl_img{end}")));
    let numbered = [plain.or(first), second, third].into_iter().flatten();
    listed.iter().map(|path| spelling::path(path)).chain(numbered).collect()
}

/// Leaves each prompt with what its trainer would use of it for this family.
pub fn suit(settings: &mut Settings, prompts: &mut [SamplePrompt], family: Family) {
    let most = match family {
        Family::Kontext => 1,
        _ if family.takes_references() => usize::MAX,
        _ => 0,
    };
    for prompt in prompts {
        if prompt.references.len() > most {
            prompt.references.truncate(most);
            let limit = if most == 0 { "no" } else { "only the first" };
            settings.remark(format!("samples take {limit} control picture with this model"));
        }
        if matches!(family, Family::StableDiffusion | Family::Flux) {
            continue;
        }
        for side in prompt.width.iter_mut().chain(&mut prompt.height) {
            *side = (*side / 16 * 16).max(16);
        }
        if !family.embeds_guidance() {
            // A scale below 1 is a way to ask for none.
            prompt.guidance = prompt.guidance.map(|scale| scale.max(1.0));
        }
    }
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
