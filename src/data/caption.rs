//! Caption files, and what is done to a caption before it is encoded.

use std::path::Path;
use std::sync::LazyLock;

use rand::seq::IndexedRandom;
use regex::{Captures, Regex};

use super::loader::SampleGenerator;
use super::{released, tags};
use crate::config::{Conventions, Pictures};
use crate::error::Result;
use crate::files;

/// The extensions of caption files, in order of precedence.
pub const EXTENSIONS: [&str; 2] = ["txt", "caption"];
pub const MAX_BYTES: u64 = 1 << 20;

/// A caption file's text without space around its lines, and its encoding if that is not Unicode.
pub fn read(path: &Path) -> Result<(String, Option<&'static str>)> {
    files::check_plain(path)?;
    let (text, encoding) = files::read_text_naming_encoding(path, MAX_BYTES)?;
    let text = text.replace("\r\n", "\n");
    let lines = Vec::from_iter(text.trim().split(['\r', '\n']).map(str::trim));
    Ok((lines.join("\n"), encoding))
}

/// How one folder's captions are made ready.
#[derive(Clone, Copy)]
pub struct Captioner<'a> {
    options: &'a Pictures,
    trigger: &'a str,
}

impl<'a> Captioner<'a> {
    pub fn new(options: &'a Pictures, trigger: Option<&'a str>) -> Self {
        Self { options, trigger: trigger.unwrap_or_default().trim() }
    }

    /// `caption` with the trigger in each of its alternatives.
    pub fn with_trigger(self, caption: &str) -> String {
        let lines = self.lines(caption).into_iter();
        Vec::from_iter(lines.map(|line| self.triggered(line))).join("\n")
    }

    /// What a picture is trained on when its caption is dropped.
    pub fn dropped(self) -> String {
        match self.options.conventions {
            Conventions::AiToolkit => self.triggered(""),
            _ => String::new(),
        }
    }

    /// What one use of a picture makes of its `caption`.
    pub fn drawn(self, caption: &str, generator: SampleGenerator) -> String {
        let lines = self.lines(caption);
        let line = lines.choose(&mut generator.generator("line")).unwrap_or(&"");
        let mut text = self.framed(line);
        if self.options.wildcards {
            let mut generator = generator.generator("wildcards");
            text = with_choices(&text, |choices| choices.choose(&mut generator).copied());
        }
        let text = self.mixed(&text, Some(generator));
        // The trigger may have been dropped with its tag, or be in another choice of a wildcard.
        let may_be_lost = self.options.tag_dropout > 0.0 || self.options.wildcards;
        match self.options.conventions {
            Conventions::FirstRelease => text,
            _ if may_be_lost => self.triggered(&text),
            _ => text,
        }
    }

    /// Each alternative of `caption`, with its tags in order and each wildcard's first choice.
    pub fn plain(self, caption: &str) -> impl Iterator<Item = String> {
        self.lines(caption).into_iter().map(move |line| {
            let mut text = self.framed(line);
            if self.options.wildcards {
                text = with_choices(&text, |choices| choices.first().copied());
            }
            self.mixed(&text, None)
        })
    }

    /// `caption` as the user is shown it, with all its alternatives.
    pub fn shown(self, caption: &str) -> String {
        let lines = self.lines(caption).into_iter();
        Vec::from_iter(lines.map(|line| self.mixed(&self.framed(line), None))).join("\n")
    }

    fn lines(self, caption: &str) -> Vec<&str> {
        if self.options.draws_lines() { caption.split('\n').collect() } else { vec![caption] }
    }

    /// Class pictures show no subject, so the trigger is not added to their captions.
    fn triggered(self, line: &str) -> String {
        let Self { options, trigger } = self;
        if options.conventions != Conventions::AiToolkit {
            return with_trigger(line, if options.regularization { "" } else { trigger });
        }
        let line = line.replace("[trigger]", trigger).replace("[name]", trigger);
        match options.regularization || line.contains(trigger) {
            true => line,
            false => format!("{trigger} {line}").trim_end().into(),
        }
    }

    /// `line` with its prefix and suffix.
    fn framed(self, line: &str) -> String {
        let parts = [self.options.prefix.as_deref(), Some(line), self.options.suffix.as_deref()];
        Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.is_empty())).join(" ")
    }

    fn mixed(self, text: &str, generator: Option<SampleGenerator>) -> String {
        let Self { options, trigger } = self;
        let mut generator = generator.map(|generator| generator.generator("tags"));
        let text = match options.conventions {
            _ if !options.mixes_tags() => text.into(),
            Conventions::FirstRelease => {
                released::mix_tags(text, options, trigger, generator.as_mut())
            }
            _ => tags::mix(text, options, trigger, generator.as_mut()),
        };
        match &options.secondary_separator {
            Some(secondary) => text.replace(secondary, &options.separator),
            None => text,
        }
    }
}

/// `caption`, with `trigger` at its start unless it has those words already, or says where they go.
pub fn with_trigger(caption: &str, trigger: &str) -> String {
    let words = |text: &str| {
        let lowercase = text.to_lowercase();
        let words: Vec<_> = lowercase.split(|c: char| !c.is_alphanumeric()).collect();
        format!(" {} ", words.join(" "))
    };
    match caption {
        "" => trigger.into(),
        _ if !trigger.is_empty() && caption.contains("[trigger]") => {
            caption.replace("[trigger]", trigger)
        }
        _ if trigger.is_empty() || words(caption).contains(&words(trigger)) => caption.into(),
        _ => format!("{trigger}, {caption}"),
    }
}

/// `caption` with its `trigger` put first, if only a start of it that has no trigger `fits`.
pub fn with_trigger_first(
    caption: &str,
    trigger: &str,
    fits: impl Fn(&str) -> bool,
) -> Option<String> {
    let (text, word) = (caption.to_ascii_lowercase(), trigger.to_ascii_lowercase());
    let is_whole = |start: &usize| {
        !text[..*start].ends_with(char::is_alphanumeric)
            && !text[start + word.len()..].starts_with(char::is_alphanumeric)
    };
    let mut starts = text.match_indices(&word).map(|(start, _)| start);
    let start = starts.clone().find(is_whole).or(starts.next()).filter(|start| *start > 0)?;
    (!fits(&caption[..start + trigger.len()])).then(|| format!("{trigger}, {caption}"))
}

/// `text` with one choice in place of each `{a|b}`. As in kohya, `{{` and `}}` stand for braces.
fn with_choices(
    text: &str,
    mut choose: impl for<'t> FnMut(&[&'t str]) -> Option<&'t str>,
) -> String {
    // Unicode keeps these two from ever being characters.
    const BRACES: [&str; 2] = ["\u{fdd0}", "\u{fdd1}"];
    static WILDCARD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\{([^}]+)\}").expect("the pattern is sound"));
    let escaped = text.replace("{{", BRACES[0]).replace("}}", BRACES[1]);
    let chosen = WILDCARD.replace_all(&escaped, |found: &Captures| {
        choose(&Vec::from_iter(found[1].split('|'))).unwrap_or_default().to_owned()
    });
    chosen.replace(BRACES[0], "{").replace(BRACES[1], "}")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;

    use super::*;

    #[test]
    fn captions_read_alike_however_they_were_saved() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let utf16: Vec<u8> =
            "\u{feff}Zoë’s café\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            "Zoë’s café".as_bytes(),
            "\u{feff}\r\n Zoë’s café \r".as_bytes(),
            &utf16,
            b"Zo\xeb\x92s caf\xe9\n",
        ] {
            fs::write(&path, bytes).unwrap();
            assert_eq!(read(&path).unwrap().0, "Zoë’s café");
        }
        fs::write(&path, &utf16[2..]).unwrap();
        assert!(read(&path).unwrap_err().to_string().ends_with("is not plain text"));
    }

    #[test]
    fn a_trigger_is_added_unless_it_is_there_as_a_whole_word() {
        assert_eq!(with_trigger("wearing masks", "sks"), "sks, wearing masks");
        assert_eq!(with_trigger("a photo of SKS, outside", "sks"), "a photo of SKS, outside");
        assert_eq!(with_trigger("", "sks"), "sks");
        assert_eq!(with_trigger("a [trigger] dog", "sks"), "a sks dog");
    }

    #[test]
    fn tags_take_every_form_that_the_options_allow_and_no_other() {
        let shuffled = Pictures { shuffle_tags: true, ..Pictures::default() };
        let mark = Some("|||".into());
        let inner = Some(";".into());
        for (caption, options, expected) in [
            ("a,b , c", Pictures { keep_tags: 1, ..shuffled.clone() }, &["a,b , c", "a,c , b"][..]),
            ("1,000 cats, b", shuffled.clone(), &["1,000 cats, b", "b, 1,000 cats"]),
            (
                "猫。犬。",
                Pictures { separator: "。".into(), ..shuffled.clone() },
                &["犬。猫。", "猫。犬。"],
            ),
            (
                "sks, a b",
                Pictures { separator: " ".into(), ..shuffled.clone() },
                &["sks, a b", "sks, b a"],
            ),
            ("sks, b, c", shuffled.clone(), &["sks, b, c", "sks, c, b"]),
            (
                "a ||| b;c, d ||| e",
                Pictures { keep_tags_separator: mark, secondary_separator: inner, ..shuffled },
                &["a, b,c, d, e", "a, d, b,c, e"],
            ),
            (
                "b, c",
                Pictures {
                    tag_dropout: 0.5,
                    keep_tags: 1,
                    prefix: Some("a".into()),
                    ..Pictures::default()
                },
                &["a b", "a b, c"],
            ),
            ("b,c", Pictures { suffix: Some("d".into()), ..Pictures::default() }, &["b,c d"]),
        ] {
            let trigger = caption.starts_with("sks").then_some("sks");
            assert_eq!(forms(caption, &options, trigger), expected);
        }
    }

    /// All that `caption` is trained as, in order.
    fn forms(caption: &str, options: &Pictures, trigger: Option<&str>) -> Vec<String> {
        let captioner = Captioner::new(options, trigger);
        let caption = captioner.with_trigger(caption);
        let form = |step| captioner.drawn(&caption, SampleGenerator { seed: 0, step, place: 0 });
        Vec::from_iter((0..60).map(form).collect::<BTreeSet<_>>())
    }

    #[test]
    fn wildcards_and_lines_are_drawn_and_each_form_has_the_trigger() {
        let wild = Pictures { wildcards: true, ..Pictures::default() };
        assert_eq!(
            forms("a {red|} {{b|c}}\n{sks|the} dog", &wild, Some("sks")),
            ["sks dog", "sks, a  {b|c}", "sks, a red {b|c}", "sks, the dog"]
        );
        assert_eq!(forms("a {red|blue}", &Pictures::default(), None), ["a {red|blue}"]);
        let dropping = Pictures { tag_dropout: 1.0, ..Pictures::default() };
        assert_eq!(forms("a sks, b", &dropping, Some("sks")), ["sks"]);
    }

    #[test]
    fn the_trigger_goes_where_ai_toolkit_puts_it() {
        let subject = Pictures { conventions: Conventions::AiToolkit, ..Pictures::default() };
        let class = Pictures { regularization: true, ..subject.clone() };
        let [subject, class] = [&subject, &class].map(|folder| Captioner::new(folder, Some("sks")));
        let captions = ["a dog", "two masks", "a [name]"].map(|text| subject.with_trigger(text));
        assert_eq!(captions, ["sks a dog", "two masks", "a sks"]);
        assert_eq!([subject.dropped(), class.dropped()], ["sks", ""]);
        assert_eq!(class.with_trigger("a dog"), "a dog");
    }

    #[test]
    fn a_trigger_beyond_the_cut_is_put_first() {
        let first = |caption| with_trigger_first(caption, "sks", |start| start.len() <= 10);
        assert_eq!(first("masks and a SKS").unwrap(), "sks, masks and a SKS");
        assert_eq!([first("a sks, and more"), first("a dog, and more")], [None, None]);
    }
}
