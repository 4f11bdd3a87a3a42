//! Shuffles and drops a caption's tags. What lies between them stays as it was written.

use std::ops::Range;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use crate::config::Pictures;

/// `text` without its marks for kept tags. Given a `generator`, its other tags are shuffled and
/// dropped. A trigger that is the first tag stays there.
pub fn mix(
    text: &str,
    options: &Pictures,
    trigger: &str,
    generator: Option<&mut ChaCha8Rng>,
) -> String {
    let mark = options.keep_tags_separator.as_deref().filter(|mark| text.contains(mark));
    let parts = mark.map_or(vec![text], |mark| text.splitn(3, mark).collect());
    let spans = Vec::from_iter(parts.iter().map(|part| spans(part, &options.separator)));

    let mut tags = Vec::new();
    // What comes before each tag. A mark gives way to the usual gap.
    let mut gaps = Vec::new();
    for (part, spans) in parts.iter().zip(&spans) {
        let ends = [None].into_iter().chain(spans.iter().map(|span| Some(span.end)));
        for (span, end) in spans.iter().zip(ends) {
            tags.push(&part[span.clone()]);
            gaps.push(end.map(|end| &part[end..span.start]));
        }
    }
    let free = match &spans[..] {
        [first, free, ..] => first.len()..first.len() + free.len(),
        _ => {
            let is_trigger = |tag: &&str| tag.trim_end_matches(',') == trigger;
            let kept = options.keep_tags.max(tags.first().is_some_and(is_trigger).into());
            kept.min(tags.len())..tags.len()
        }
    };
    if let Some(generator) = generator {
        let mut drawn = tags[free.clone()].to_vec();
        if options.shuffle_tags {
            drawn.shuffle(generator);
        }
        drawn.retain(|_| generator.random::<f32>() >= options.tag_dropout);
        tags.splice(free, drawn);
    }

    let spaced = format!("{} ", options.separator.trim_end());
    let usual = gaps.iter().flatten().next().copied().unwrap_or(&spaced);
    let mut mixed = String::new();
    for (index, (tag, gap)) in tags.iter().zip(&gaps).enumerate() {
        mixed.extend([if index == 0 { "" } else { gap.unwrap_or(usual) }, tag]);
    }
    // A caption may end in its separator, as a sentence does in a full stop.
    let last = parts.last().zip(spans.last().and_then(|spans| spans.last()));
    let ending = last.filter(|_| !tags.is_empty()).map(|(part, span)| &part[span.end..]);
    mixed + ending.unwrap_or_default().trim_end()
}

/// Where the tags of `text` are, without the space around them.
fn spans(text: &str, separator: &str) -> Vec<Range<usize>> {
    let cuts = text.match_indices(separator).map(|(at, _)| at);
    let ends = cuts.filter(|at| !is_in_number(text, *at)).chain([text.len()]);
    let mut start = 0;
    let mut spans = Vec::new();
    for end in ends {
        let tag = text[start..end].trim_start();
        let span = end - tag.len()..end - tag.len() + tag.trim_end().len();
        spans.extend((!span.is_empty()).then_some(span));
        start = end + separator.len();
    }
    spans
}

/// Whether `at` is a comma between thousands, as in `1,000`.
fn is_in_number(text: &str, at: usize) -> bool {
    let Some(after) = text[at..].strip_prefix(',') else { return false };
    let group = after.bytes().take(4).take_while(u8::is_ascii_alphanumeric);
    text[..at].ends_with(|c: char| c.is_ascii_digit())
        && group.map(|byte| byte.is_ascii_digit()).eq([true; 3])
}
