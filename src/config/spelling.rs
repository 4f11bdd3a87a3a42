//! Tolerates paths as people write them, and suggests the name that a typo was meant to be.

use std::path::{Path, PathBuf};

use strsim::normalized_damerau_levenshtein as similarity;

/// A path from a config, which may have been written on Windows, or pasted with its quotes.
pub fn path(text: &str) -> PathBuf {
    // In double quotes, `C:\train\new` has been read as a tab and a new line.
    let escapes = [('\t', r"\t"), ('\n', r"\n"), ('\r', r"\r"), ('\x08', r"\b"), ('\x0c', r"\f")];
    let mut text = text.trim().trim_matches('"').to_owned();
    for (character, escape) in escapes {
        text = text.replace(character, escape);
    }

    if cfg!(windows) || Path::new(&text).exists() {
        text.into()
    } else {
        text.replace('\\', "/").into()
    }
}

/// The known name that `name` is most likely a typo of. Dotted names are compared by their last
/// parts, and the whole names break a tie.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const MIN_SIMILARITY: f64 = 0.65;
    if name.len() >= 200 {
        return None;
    }

    let last_part = |name: &str| name.rsplit('.').next().unwrap_or_default().to_lowercase();
    let scored = known.into_iter().map(|candidate| {
        let of_last_parts = similarity(&last_part(name), &last_part(candidate));
        (of_last_parts, similarity(name, candidate), candidate)
    });
    let (score, _, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
    (score >= MIN_SIMILARITY).then_some(best)
}
