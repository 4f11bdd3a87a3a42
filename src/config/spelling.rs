//! Paths and names as people write them.

use std::path::{Path, PathBuf};

/// A path from a config, which may have been written on Windows, or pasted with its quotes.
pub fn path(text: &str) -> PathBuf {
    // In double quotes, `C:\train\new` has been read as a tab and a new line.
    let escapes = [('\t', r"\t"), ('\n', r"\n"), ('\r', r"\r"), ('\x08', r"\b"), ('\x0c', r"\f")];
    let text = text.trim().trim_matches('"').to_owned();
    let text = escapes.iter().fold(text, |text, (read, written)| text.replace(*read, written));
    if cfg!(windows) || Path::new(&text).exists() {
        text.into()
    } else {
        text.replace('\\', "/").into()
    }
}

/// The known name that `name` is most likely a slip for. Of dotted names, the last part may do.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let last = |name: &str| name.rsplit('.').next().unwrap_or_default().to_lowercase();
    let likeness = |own: &str| {
        let [whole, end] = [(name.into(), own.into()), (last(name), last(own))]
            .map(|(a, b): (String, String)| strsim::normalized_damerau_levenshtein(&a, &b));
        (end, whole)
    };
    let scored = known.into_iter().filter(|_| name.len() < 200).map(|own| (likeness(own), own));
    let best = scored.max_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    best.filter(|((end, _), _)| *end >= 0.65).map(|(_, own)| own)
}
