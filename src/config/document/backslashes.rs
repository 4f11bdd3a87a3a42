//! Finds the Windows paths that were typed into double quotes, and escapes their backslashes.
//!
//! It works on the text, as a parser either refuses `"C:\Users"` or, worse, reads `"data\emma"`
//! with a control character in it.

use super::Format;

/// The names of settings that hold a path, beyond those that have one of [`PATH_WORDS`].
const PATH_KEYS: &str = "model data out vae ae clip_l clip_g t5 t5xxl t5_tokenizer from masks depth
    metadata log resume in_json dataset_config log_tracker_config network_weights lora_network_weights
    base_weights base_model_name model_name output_model_destination LyCORIS_preset
    text_encoder tokenizer dit turbo_dit qwen3 text_encoder1 text_encoder2 ctrl_img ctrl_img_1
    ctrl_img_2 ctrl_img_3 base_loras";
const PATH_WORDS: [&str; 6] = ["dir", "directory", "path", "paths", "folder", "file"];
const FILE_ENDINGS: [&str; 9] =
    [".txt", ".toml", ".json", ".yaml", ".csv", ".zip", ".safetensors", ".ckpt", ".gguf"];

/// Which strings are mended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strings {
    Paths,
    /// Also any other text with a backslash that escapes nothing, as in `"a \(b\)"`.
    All,
}

pub fn escape(text: &str, format: Format, strings: Strings) -> String {
    let mut escaped = String::with_capacity(text.len());
    let mut rest = text;
    let mut key = "";
    let mut last_word = "";
    // In YAML, a quote in the middle of a value opens no string.
    let mut is_at_value = true;

    while let Some(first) = rest.chars().next() {
        let may_open = is_at_value || format != Format::Yaml;
        let length = match first {
            '"' | '\'' if format == Format::Toml && has_three_quotes(rest) => {
                rest[3..].find(&rest[..3]).map_or(rest.len(), |end| end + 6)
            }
            '"' if may_open => {
                let (content, mended) = string(&rest[1..], key, format, strings);
                let length = rest.len().min(content.len() + 2);
                last_word = content;
                if let Some(mended) = mended {
                    escaped.extend(["\"", &mended, &rest[content.len() + 1..length]]);
                    rest = &rest[length..];
                    is_at_value = false;
                    continue;
                }
                length
            }
            '\'' if may_open => rest[1..].find('\'').map_or(rest.len(), |end| end + 2),
            '#' if format == Format::Toml
                || escaped.ends_with([' ', '\n'])
                || escaped.is_empty() =>
            {
                rest.find('\n').unwrap_or(rest.len())
            }
            // A config that was copied from a web page may have no-break spaces between its parts.
            _ if format != Format::Yaml && first.is_whitespace() && !first.is_ascii() => {
                escaped.push(' ');
                rest = &rest[first.len_utf8()..];
                continue;
            }
            _ if is_in_word(first) => {
                last_word = rest.split(|next| !is_in_word(next)).next().unwrap_or_default();
                last_word.len()
            }
            ':' | '=' => {
                key = last_word;
                1
            }
            _ => first.len_utf8(),
        };
        // Two single quotes in a row are a quote within a string.
        let stays = first == ' ' || first == '\t' || first == '\'' && may_open;
        is_at_value = ":-[{,\n".contains(first) || stays && is_at_value;
        escaped.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    escaped
}

fn has_three_quotes(text: &str) -> bool {
    text.starts_with("\"\"\"") || text.starts_with("'''")
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The content of the string that `text` starts in, and what replaces it if it needs mending.
fn string<'a>(
    text: &'a str,
    key: &str,
    format: Format,
    strings: Strings,
) -> (&'a str, Option<String>) {
    // No path has a quote in it, so the first one ends it even after a backslash.
    let until_quote = text.split('"').next().unwrap_or_default();
    let after_quote = text.get(until_quote.len() + 1..).unwrap_or_default();
    let ends_there = after_quote.trim_start_matches([' ', '\t']).chars().next();
    let ends_there = ends_there.is_none_or(|next| "\r\n,]}#".contains(next));
    if ends_there && !until_quote.contains('\n') && is_typed_path(until_quote, key, format) {
        return (until_quote, Some(escape_path(until_quote)));
    }

    let mut is_escaped = false;
    let is_end = |character| {
        let is_end = character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_end
    };
    let content = text.split(is_end).next().unwrap_or_default();
    let is_wanted = strings == Strings::All && !content.contains('\n');
    (content, is_wanted.then(|| escape_strays(content, format)))
}

/// Whether `content` is a path whose backslashes stand for themselves.
fn is_typed_path(content: &str, key: &str, format: Format) -> bool {
    if !content.contains('\\') {
        return false;
    }
    // It may be a list's entry such as `preset=C:\mine.toml`.
    let value = content.split_once('=').map_or(content, |(_, value)| value);
    let has_drive = [content, value].iter().any(|path| match path.as_bytes() {
        [letter, b':', b'\\', rest @ ..] => {
            letter.is_ascii_alphabetic() && !rest.starts_with(b"\\")
        }
        _ => false,
    });
    let names_file = FILE_ENDINGS.iter().any(|ending| content.ends_with(ending));
    if !names_file && !is_path_key(key) {
        return has_drive && !key.contains("prompt") && !key.contains("caption");
    }

    // A program that saves a pasted path writes the line's end that came with it.
    let content = content.strip_suffix(r"\n").unwrap_or(content);
    let content = content.strip_suffix(r"\r").unwrap_or(content);
    let mut lone = content
        .split(r"\\")
        .flat_map(|part| part.match_indices('\\').map(move |(at, _)| &part[at + 1..]));
    has_drive || lone.any(|after| !spells_character(after, format))
}

fn is_path_key(key: &str) -> bool {
    let name = key.get(..key.len().min(100)).unwrap_or_default();
    PATH_KEYS.split_whitespace().any(|known| known == name)
        || name.split(['_', '.']).any(|word| PATH_WORDS.contains(&word))
}

/// Whether what follows a backslash is how a program writes a slash, or a letter outside ASCII.
fn spells_character(after: &str, format: Format) -> bool {
    let digits = |count: usize| after.get(1..=count).filter(|digits| is_hexadecimal(digits));
    match after.bytes().next() {
        Some(b'/') => format != Format::Toml,
        Some(b'u') => digits(4).is_some(),
        Some(b'U') => {
            format != Format::Json && digits(8).is_some_and(|code| code.starts_with("00"))
        }
        // PyYAML writes capitals, which tells `caf\xE9` from `data\xbeach`.
        Some(b'x') => {
            let is_letter = |code: &str| code >= "A0" && code == code.to_uppercase();
            format == Format::Yaml && digits(2).is_some_and(is_letter)
        }
        _ => false,
    }
}

fn is_hexadecimal(digits: &str) -> bool {
    digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Two backslashes stay one, unless they start the name of a server.
fn escape_path(path: &str) -> String {
    let is_on_server = path.starts_with(r"\\") && !path.starts_with(r"\\\");
    let parts: Vec<_> = path.split(r"\\").map(|part| part.replace('\\', r"\\")).collect();
    format!("{}{}", if is_on_server { r"\\" } else { "" }, parts.join(r"\\"))
}

/// Doubles each backslash that does not start one of the usual escapes.
fn escape_strays(content: &str, format: Format) -> String {
    let escape_part = |part: &str| {
        let mut pieces = part.split('\\');
        let mut escaped = pieces.next().unwrap_or_default().to_owned();
        for after in pieces {
            let is_usual =
                after.starts_with(['n', 'r', 't', '"']) || spells_character(after, format);
            escaped.extend([if is_usual { r"\" } else { r"\\" }, after]);
        }
        escaped
    };
    content.split(r"\\").map(escape_part).collect::<Vec<_>>().join(r"\\")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::{Value, json};

    use crate::config::document::parse;

    /// Two settings in double quotes, as each format reads them.
    fn in_each_format(path: &str, prompt: &str) -> [Value; 3] {
        [
            (
                "a.toml",
                format!("# it's \"mine\nimage_dir = \"{path}\" # here\nprompt = \"{prompt}\""),
            ),
            ("a.json", format!("{{\"image_dir\": \"{path}\", \"prompt\": \"{prompt}\"}}")),
            ("a.yaml", format!("# it's\r\nimage_dir: \"{path}\"\r\nprompt: \"{prompt}\"\r\n")),
        ]
        .map(|(name, text)| parse(Path::new(name), &text).unwrap())
    }

    #[test]
    fn a_path_keeps_its_backslashes_whatever_follows_and_a_prompt_keeps_its_line_end() {
        let after_each = ('!'..='~').filter(|next| !"\"\\/".contains(*next));
        let relative = after_each.map(|next| format!(r"data\{next}mma"));
        let others = [r"C:\train\", r"new\", r"\\nas\art\new", r"D:\u2020", r"pics\xbeach", r"a\é"];
        for path in relative.chain(others.map(Into::into)) {
            for tree in in_each_format(&path, r#"one\ntwo, \"three\""#) {
                assert_eq!(tree, json!({ "image_dir": path, "prompt": "one\ntwo, \"three\"" }));
            }
        }
    }

    #[test]
    fn what_a_program_has_escaped_is_read_as_it_meant() {
        for (written, path) in [
            (r"C:\\train\\new\\", r"C:\train\new\"),
            (r"C:\\\u5199\u771f", r"C:\写真"),
            (r"\\\\nas\\art", r"\\nas\art"),
            (r#"\"C:\\new\""#, r#""C:\new""#),
            (r"pictures/cat\n", "pictures/cat\n"),
        ] {
            for tree in in_each_format(written, r"a \(b\)\nc") {
                assert_eq!(tree, json!({ "image_dir": path, "prompt": "a \\(b\\)\nc" }));
            }
        }
    }

    #[test]
    fn a_no_break_space_is_a_space_except_in_a_string() {
        let tree = parse(Path::new("a.toml"), "a\u{a0}=\u{a0}\"b\u{a0}c\"").unwrap();
        assert_eq!(tree, json!({ "a": "b\u{a0}c" }));
    }

    #[test]
    fn only_double_quotes_are_mended() {
        let yaml =
            "a: 'it''s \"C:\\x\"'\nb: say \"C:\\x\"\npath: \"caf\\xE9\"\ndirs_path:\n- \"a\\b\"\n";
        assert_eq!(
            parse(Path::new("a.yaml"), yaml).unwrap(),
            json!({ "a": r#"it's "C:\x""#, "b": r#"say "C:\x""#, "path": "café", "dirs_path": [r"a\b"] })
        );
        let toml = r#"dir = '"a\e"'
            network_args = ["preset=my\attention.toml", "x=E:\e"]"#;
        assert_eq!(
            parse(Path::new("a.toml"), toml).unwrap(),
            json!({ "dir": r#""a\e""#, "network_args": [r"preset=my\attention.toml", r"x=E:\e"] })
        );
    }
}
