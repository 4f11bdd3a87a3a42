//! The tokenizers of all of a checkpoint's text encoders.

use crate::error::Result;
use std::collections::HashMap;

use super::Checkpoint;
use super::hub::Hub;
use crate::error::Error;
use crate::event::Event;
use crate::families::Architecture;
use crate::models::Tokens;
use crate::text_encoders::{TextEncoder, Tokenize, TokenizerSource};

pub struct Tokenizer {
    /// By the name of each kind of encoder.
    kinds: HashMap<&'static str, Box<dyn Tokenize>>,
}

impl Tokenizer {
    pub fn of(checkpoint: &Checkpoint, report: &dyn Fn(Event)) -> Result<Self> {
        Self::read(checkpoint, &Hub::from_environment(), report)
    }

    /// The same, but nothing is downloaded.
    pub fn offline(checkpoint: &Checkpoint) -> Result<Self> {
        Self::read(checkpoint, &Hub::offline(), &|_| ())
    }

    fn read(checkpoint: &Checkpoint, hub: &Hub, report: &dyn Fn(Event)) -> Result<Self> {
        let architecture = &checkpoint.architecture;
        let mut kinds = HashMap::new();
        for encoder in architecture.networks.text_encoders() {
            if !kinds.contains_key(encoder.name()) {
                kinds.insert(
                    encoder.name(),
                    checkpoint
                        .with_tokenizer_source(hub, report, |source| encoder.tokenizer(source))?,
                );
            }
            let embeddings = encoder.vocabulary();
            let tokens = kinds[encoder.name()].vocabulary();
            if tokens > embeddings {
                let cause = format!(
                    "has embeddings for {embeddings} tokens, but its tokenizer has {tokens}"
                );
                return Err(Error::file(
                    &checkpoint.path,
                    cause,
                    "put the model's own files in its `tokenizer` folder",
                ));
            }
        }
        Ok(Self { kinds })
    }

    /// The tokens of `text` for each encoder, cut or padded to its length.
    pub fn encode(&self, architecture: &Architecture, text: &str) -> Vec<Tokens> {
        let encode = |encoder: &dyn TextEncoder| {
            let tokenizer = &self.kinds[encoder.name()];
            encoder.pad(&tokenizer.ids(text), tokenizer.start_and_end())
        };
        architecture.networks.text_encoders().into_iter().map(encode).collect()
    }

    /// The same for a text in weighted parts, with the weight of each of the context's first rows.
    pub fn encode_weighted(
        &self,
        architecture: &Architecture,
        parts: &[(String, f32)],
    ) -> (Vec<Tokens>, Vec<f32>) {
        let whole: String = parts.iter().map(|(text, _)| text.as_str()).collect();
        let mut tokens = self.encode(architecture, &whole);
        let context = architecture.networks.context_encoder();
        let first_row =
            context.first_weighted_row().filter(|_| parts.iter().any(|(_, weight)| *weight != 1.0));
        let Some(first_row) = first_row else { return (tokens, Vec::new()) };

        let tokenizer = &self.kinds[context.name()];
        let of_part = |(text, weight): &(String, f32)| {
            Vec::from_iter(tokenizer.ids(text).into_iter().map(|id| (id, *weight)))
        };
        let (ids, weights): (Vec<_>, Vec<_>) =
            parts.iter().flat_map(of_part).take(context.capacity()).unzip();
        for (tokens, encoder) in tokens.iter_mut().zip(architecture.networks.text_encoders()) {
            if encoder.name() == context.name() {
                *tokens = encoder.pad(&ids, tokenizer.start_and_end());
            }
        }
        (tokens, [vec![1.0; first_row], weights].concat())
    }

    /// The length of `text`, for the encoder that the denoiser attends to.
    pub fn count(&self, architecture: &Architecture, text: &str) -> usize {
        self.kinds[architecture.networks.context_encoder().name()].ids(text).len()
    }

    /// Gives one notice if any of `texts` is too long.
    pub fn report_cuts<'b>(
        &self,
        architecture: &Architecture,
        texts: impl IntoIterator<Item = &'b str>,
        report: &dyn Fn(Event),
    ) {
        let encoder = architecture.networks.context_encoder();
        let kept = encoder.capacity();
        let cut: Vec<_> =
            texts.into_iter().filter(|text| self.count(architecture, text) > kept).collect();
        let Some(first) = cut.first() else { return };
        let start: String = first.chars().take(40).collect();
        let max = encoder.max_tokens();
        let remedy =
            if kept + 1 < max { format!("; --max-tokens goes up to {max}") } else { String::new() };
        report(Event::notice(format!(
            "only the first {kept} tokens count in {} of the texts, such as \"{start}…\"{remedy}",
            cut.len()
        )));
    }
}

impl Checkpoint {
    /// What a resumed run must share of how texts are read.
    pub fn text_fingerprint(&self, report: &dyn Fn(Event)) -> Result<Vec<(&'static str, String)>> {
        self.with_tokenizer_source(&Hub::from_environment(), report, |source| {
            self.architecture.networks.context_encoder().fingerprint(source)
        })
    }

    fn with_tokenizer_source<R>(
        &self,
        hub: &Hub,
        report: &dyn Fn(Event),
        read: impl FnOnce(&TokenizerSource) -> R,
    ) -> R {
        let fetch = |id: &str, name: &str| hub.fetch_file(id, name, report);
        read(&TokenizerSource { model: &self.path, options: &self.options, fetch: &fetch })
    }
}
