//! Caption files, and what is done to a caption before it is encoded.

use std::path::Path;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use crate::config::Pictures;
use crate::error::Result;
use crate::files;

/// The extensions of caption files, in order of precedence.
pub const EXTENSIONS: [&str; 2] = ["txt", "caption"];
pub const MAX_BYTES: u64 = 1 << 20;

/// The lines of a caption file that are not blank.
pub fn lines(path: &Path) -> Result<Vec<String>> {
    files::check_plain(path)?;
    Ok(files::read_text(path, MAX_BYTES)?
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .map(Into::into)
        .collect())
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

/// `caption` with its prefix and suffix. Given a `generator`, its tags are also shuffled and dropped.
/// A trigger that is the first tag stays there.
pub fn augmented(
    caption: &str,
    options: &Pictures,
    trigger: &str,
    generator: Option<&mut ChaCha8Rng>,
) -> String {
    let parts = [options.prefix.as_deref(), Some(caption), options.suffix.as_deref()];
    let mut text =
        Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.is_empty())).join(" ");
    let tags = |text: &'_ str| -> Vec<String> {
        text.split(&options.separator)
            .map(str::trim)
            .filter(|tag| !tag.is_empty())
            .map(Into::into)
            .collect()
    };

    if options.mixes_tags() {
        let marked = options.keep_tags_separator.as_ref().and_then(|mark| {
            let (first, rest) = text.split_once(mark)?;
            let (free, last) = rest.split_once(mark).unwrap_or((rest, ""));
            Some([first, free, last].map(tags))
        });
        let [first, mut free, last] = marked.unwrap_or_else(|| {
            let mut first = tags(&text);
            let starts_with_trigger = first.first().is_some_and(|tag| tag == trigger);
            let kept = options.keep_tags.max(starts_with_trigger.into());
            let free = first.split_off(kept.min(first.len()));
            [first, free, Vec::new()]
        });
        if let Some(generator) = generator {
            if options.shuffle_tags {
                free.shuffle(generator);
            }
            free.retain(|_| generator.random::<f32>() >= options.tag_dropout);
        }
        text = [first, free, last].concat().join(", ");
    }

    match &options.secondary_separator {
        Some(secondary) => text.replace(secondary, &options.separator),
        None => text,
    }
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
            assert_eq!(lines(&path).unwrap(), ["Zoë’s café"]);
        }
        fs::write(&path, &utf16[2..]).unwrap();
        assert!(lines(&path).unwrap_err().to_string().ends_with("is not plain text"));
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
            ("a,b , c", Pictures { keep_tags: 1, ..shuffled.clone() }, &["a, b, c", "a, c, b"][..]),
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
            let form = |seed| {
                augmented(
                    caption,
                    &options,
                    "sks",
                    Some(&mut crate::random::generator(seed, "", &[])),
                )
            };
            assert_eq!(Vec::from_iter((0..40).map(form).collect::<BTreeSet<_>>()), expected);
        }
    }
}
