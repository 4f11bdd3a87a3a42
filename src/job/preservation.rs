//! Differential output preservation: a second example of each picture, whose caption has the class
//! in place of the trigger, and whose target is what the model predicts without the LoRA.

use rand::RngExt;

use super::encodings::Encodings;
use crate::adapters::Dropout;
use crate::config::TrainConfig;
use crate::data::BatchItem;
use crate::diffusion::Example;
use crate::error::{Result, from_device};
use crate::models::DenoiserInput;
use crate::pipeline::Pipeline;

/// The caption of the second example, if the run has any.
pub fn caption(config: &TrainConfig, caption: &str) -> Option<String> {
    let trigger = config.trigger.as_deref().unwrap_or_default().trim();
    config.loss.preserves().then(|| match &config.loss.preservation_class {
        Some(class) => replace_words(caption, trigger, class.trim()),
        None => String::new(),
    })
}

/// Adds the second examples to those of `batch`. `pipeline` is the one that trains.
pub fn add_examples(
    config: &TrainConfig,
    encodings: &Encodings,
    pipeline: &Pipeline,
    batch: &[BatchItem],
    examples: &mut Vec<Example>,
) -> Result {
    for (place, picture) in batch.iter().enumerate() {
        let Some(caption) = caption(config, &picture.caption) else { return Ok(()) };
        let first = &mut examples[place];
        let input = DenoiserInput { text: encodings.text(&caption)?, ..first.input.clone() };
        let target =
            pipeline.denoise(&pipeline.executor.start(None), &input).map_err(from_device)?;

        let seed = picture.generator.generator("preservation dropout").random_range(0..1 << 24);
        let dropout = Dropout { seed, ..first.dropout };
        let mut second = Example { dropout, ..Example::new(input, target) };
        // A step's loss is the mean of all its examples, and should be the sum of the two means.
        first.scale(2.0);
        second.scale(2.0 * config.loss.preservation);
        examples.push(second);
    }
    Ok(())
}

/// Replaces `words` in either case, but not within a longer word.
fn replace_words(text: &str, words: &str, replacement: &str) -> String {
    let is_letter = |at: Option<usize>| {
        at.and_then(|at| text.as_bytes().get(at)).is_some_and(u8::is_ascii_alphanumeric)
    };
    let is_within_word = |at: usize| is_letter(at.checked_sub(1)) && is_letter(Some(at));

    let mut replaced = String::new();
    let mut copied = 0;
    for (start, _) in text.to_ascii_lowercase().match_indices(&words.to_ascii_lowercase()) {
        let end = start + words.len();
        if !is_within_word(start) && !is_within_word(end) {
            replaced += &text[copied..start];
            replaced += replacement;
            copied = end;
        }
    }
    replaced + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_class_takes_the_triggers_place_and_without_one_the_caption_is_empty() {
        let mut config = TrainConfig::new("", "", "");
        config.trigger = Some("sks".into());
        assert_eq!(caption(&config, "sks"), None);

        config.loss.preservation = 1.0;
        assert_eq!(caption(&config, "sks, a café").unwrap(), "");
        config.loss.preservation_class = Some("dog".into());
        assert_eq!(caption(&config, "SKS in masks, éésks’s").unwrap(), "dog in masks, éédog’s");
    }
}
