//! What the denoiser and the text encoders are asked, and the tensors that say it to them.

use lorakiln_shaders::{DType, Tensor};

use super::passes::Passes;
use crate::data::Size;
use crate::layers::Part;
use crate::models::{Denoiser, FluxConfig, Role, Tokens, sinusoids};

/// A caption or a prompt. A model that has the text encoders in it needs only the tokens.
#[derive(Clone, Default)]
pub struct Text {
    pub tokens: Tokens,
    pub context: Vec<f32>,
    pub pooled: Vec<f32>,
}

/// What the denoiser is given for one picture.
#[derive(Clone)]
pub struct Question {
    /// In pixels.
    pub size: Size,
    /// [h, w, C]
    pub noisy: Vec<f32>,
    /// For a depth model, the picture's latents.
    pub picture: Vec<f32>,
    pub timestep: f32,
    pub text: Text,
    /// For SDXL: the size of the picture's file, and the pixels cut from its top and its left.
    pub original: Size,
    pub crop: Size,
    /// For FLUX dev.
    pub guidance: f32,
}

impl Question {
    /// About a picture that was neither scaled nor cropped, and has no latents yet.
    pub fn new(size: Size, text: Text) -> Self {
        Self {
            size,
            noisy: Vec::new(),
            picture: Vec::new(),
            timestep: 0.0,
            text,
            original: size,
            crop: [0; 2],
            guidance: 1.0,
        }
    }
}

/// Makes one picture's part of an input.
type Fill<'a> = Box<dyn Fn(&Question, usize) -> Vec<f32> + 'a>;

impl Passes<'_> {
    /// The model's inputs on its device, for questions of one size.
    pub(super) fn ask(&self, questions: &[&Question]) -> Vec<Tensor> {
        let input = |role: &Role| {
            let (shape, fill) = self.input(*role, questions.len(), questions[0].size);
            let is_table = matches!(role, Role::Distances | Role::Turns | Role::Mask);
            let dtype = if is_table { DType::F32 } else { self.executor.types.activations };
            let parts = if *role == Role::Turns { 1 } else { questions.len() };
            self.stacked(&shape, dtype, parts, &|place| fill(questions[place], place))
        };
        self.executor.model.inputs.iter().map(input).collect()
    }

    /// A tensor on the device, of equal parts. A dry run never asks for them.
    pub(super) fn stacked(
        &self,
        shape: &[usize],
        dtype: DType,
        parts: usize,
        part: &dyn Fn(usize) -> Vec<f32>,
    ) -> Tensor {
        Tensor::from_bytes(self.executor.device, shape, dtype, |bytes| {
            let each = bytes.len() / parts;
            bytes
                .chunks_mut(each)
                .enumerate()
                .for_each(|(place, bytes)| dtype.narrow(&part(place), bytes));
        })
    }

    /// Latents in the order that the denoiser takes them.
    pub(super) fn as_given(&self, size: Size, latents: &[f32]) -> Vec<f32> {
        self.patch_order(size)
            .map_or_else(|| latents.to_vec(), |order| order.map(|at| latents[at]).collect())
    }

    /// The denoiser's answer as [h, w, C].
    pub(super) fn as_cells(&self, size: Size, answer: &[f32]) -> Vec<f32> {
        let mut cells = answer.to_vec();
        self.patch_order(size)
            .into_iter()
            .flatten()
            .zip(answer)
            .for_each(|(at, value)| cells[at] = *value);
        cells
    }

    fn patch_order(&self, size: Size) -> Option<impl Iterator<Item = usize>> {
        let architecture = &self.checkpoint.architecture;
        let flux = architecture.flux().filter(|_| !self.executor.device.is_dry());
        flux.map(|flux| flux.patch_order(architecture.cells(size)))
    }

    /// The shape of the input of `role` for `count` pictures of `size`, and how to fill it.
    fn input(&self, role: Role, count: usize, size: Size) -> (Vec<usize>, Fill<'_>) {
        let architecture = &self.checkpoint.architecture;
        let (text, cells) = (&architecture.text, architecture.cells(size));
        let ([tokens, width], patches) = (text.context(), cells.map(|side| side / 2));
        let latents: Fill = Box::new(move |question, _| self.as_given(size, &question.noisy));
        let features = |features: usize, value: fn(&Question) -> f32| -> (_, Fill) {
            (
                vec![count, features],
                Box::new(move |question, _| sinusoids(value(question), features)),
            )
        };
        match (role, &architecture.denoiser) {
            (Role::Latents, Denoiser::Unet(unet)) if unet.is_depth => {
                let fill = |Question { picture, noisy, .. }: &Question, _| {
                    let cells = picture.chunks(unet.channels).zip(noisy.chunks(unet.channels));
                    cells
                        .flat_map(|(picture, noisy)| picture.iter().chain(noisy))
                        .copied()
                        .collect()
                };
                (vec![count, cells[0], cells[1], unet.inputs()], Box::new(fill))
            }
            (Role::Latents, Denoiser::Unet(unet)) => {
                (vec![count, cells[0], cells[1], unet.channels], latents)
            }
            (Role::Latents, Denoiser::Flux(flux)) => {
                (vec![count, patches[0] * patches[1], flux.channels], latents)
            }
            (Role::Time, Denoiser::Unet(unet)) => {
                features(unet.widths[0], |question| question.timestep)
            }
            (Role::Time, Denoiser::Flux(_)) => {
                features(FluxConfig::FEATURES, |question| question.timestep)
            }
            (Role::Guidance, _) => {
                features(FluxConfig::FEATURES, |question| 1000.0 * question.guidance)
            }
            (Role::Geometry, Denoiser::Unet(unet)) => {
                let fill = |question: &Question, _| {
                    let sides =
                        [question.original, question.crop, question.size].into_iter().flatten();
                    sides.flat_map(|side| sinusoids(side as f32, unet.size_features)).collect()
                };
                (vec![count, 6 * unet.size_features], Box::new(fill))
            }
            (Role::Context, _) => {
                (vec![count, tokens, width], Box::new(|question, _| question.text.context.clone()))
            }
            (Role::Pooled, _) => {
                (vec![count, text.pooled()], Box::new(|question, _| question.text.pooled.clone()))
            }
            (Role::Turns, Denoiser::Flux(flux)) => (
                vec![tokens + patches[0] * patches[1], flux.head_size()],
                Box::new(move |_, _| flux.turns(tokens, patches)),
            ),
            (Role::Mask, _) => {
                let keys = tokens + patches[0] * patches[1];
                let fill = move |question: &Question, _| {
                    (0..keys).map(|key| self.hiding(&question.text.tokens, key)).collect()
                };
                (vec![count, 1, 1, keys], Box::new(fill))
            }
            _ => self.text_input(role, count),
        }
    }

    fn text_input(&self, role: Role, count: usize) -> (Vec<usize>, Fill<'_>) {
        let (weights, text) = (self.weights, &self.checkpoint.architecture.text);
        match (role, &text.t5) {
            (Role::Words(Part::Clip(index)), _) => {
                let (clip, [words, places]) = (&text.clips[index], text.clips[index].tables(index));
                let fill = move |question: &Question, _| {
                    let words =
                        weights.look_up(&words, question.text.tokens.clips[index].iter().copied());
                    let places = weights.look_up(&places, 0..text.places());
                    words
                        .iter()
                        .zip(places.iter().cycle())
                        .map(|(word, place)| word + place)
                        .collect()
                };
                (vec![count * text.runs, text.places(), clip.width], Box::new(fill))
            }
            (Role::Ends, _) => {
                let each = text.runs * text.places();
                let fill = move |question: &Question, place: usize| {
                    (0..count * each)
                        .map(|row| f32::from(row == place * each + question.text.tokens.end))
                        .collect()
                };
                (vec![count, count * each], Box::new(fill))
            }
            (Role::Words(Part::T5), Some(t5)) => {
                let fill = move |question: &Question, _| {
                    weights.look_up(&t5.tables()[0], question.text.tokens.t5.iter().copied())
                };
                (vec![count, t5.tokens, t5.width], Box::new(fill))
            }
            (Role::Distances, Some(t5)) => {
                let fill = move |question: &Question, _| {
                    let (table, tokens) =
                        (weights.look_up(&t5.tables()[1], 0..t5.buckets), t5.tokens);
                    let pair = |at: usize| {
                        (
                            t5.bucket(at / tokens, at % tokens),
                            self.hiding(&question.text.tokens, at % tokens),
                        )
                    };
                    let (pairs, table): (Vec<_>, _) =
                        ((0..tokens * tokens).map(pair).collect(), &table);
                    let of_head = |head: usize| {
                        pairs
                            .iter()
                            .map(move |(bucket, hiding)| table[bucket * t5.heads + head] + hiding)
                    };
                    (0..t5.heads).flat_map(of_head).collect()
                };
                (vec![count, t5.heads, t5.tokens, t5.tokens], Box::new(fill))
            }
            _ => unreachable!("this family has no input {role:?}"),
        }
    }

    /// What is added to the scores of `key`, to hide it if it is masked padding.
    fn hiding(&self, tokens: &Tokens, key: usize) -> f32 {
        let is_masked = self.checkpoint.architecture.text.t5.as_ref().is_some_and(|t5| t5.masked);
        if is_masked && (tokens.t5_len..tokens.t5.len()).contains(&key) { -2e30 } else { 0.0 }
    }
}
