//! What the denoiser and the text encoders are given, and how that becomes their input tensors.

use std::ops::Range;

use super::Size;
use super::embedding::sinusoids;

/// Added to an attention score, this hides its key.
pub const MASKED: f32 = -2e30;

/// One text's tokens for one encoder.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tokens {
    /// Padded to the encoder's length.
    pub ids: Vec<usize>,
    /// How many come before the first padding. The last of those is the end token.
    pub len: usize,
}

/// A caption or a prompt. A model that has the text encoders in it needs only the tokens.
#[derive(Clone, Default)]
pub struct Text {
    /// For each text encoder.
    pub tokens: Vec<Tokens>,
    pub context: Vec<f32>,
    pub pooled: Vec<f32>,
}

/// A picture that the denoiser is shown without noise, such as one that it is to edit.
#[derive(Clone)]
pub struct Reference {
    /// In pixels.
    pub size: Size,
    /// [h, w, C]: the means of the VAE's posterior.
    pub latents: Vec<f32>,
}

/// All that decides the shapes of the denoiser's inputs. A micro-batch's examples share it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    /// The picture's size in latent cells.
    pub cells: Size,
    /// The length of the context.
    pub tokens: usize,
    /// Each reference's size in latent cells.
    pub references: Vec<Size>,
}

/// What the denoiser is given for one picture. Each family takes what it has a use for.
#[derive(Clone)]
pub struct DenoiserInput {
    /// In pixels.
    pub size: Size,
    /// [h, w, C]
    pub noisy: Vec<f32>,
    /// For a depth model, the picture's latents.
    pub picture: Vec<f32>,
    pub references: Vec<Reference>,
    pub timestep: f32,
    pub text: Text,
    /// The size of the picture's file.
    pub original: Size,
    /// The pixels that were cut from its top and its left.
    pub crop: Size,
    /// For a model that is told its guidance.
    pub guidance: f32,
}

impl DenoiserInput {
    /// For a picture that was neither scaled nor cropped, and has no latents yet.
    pub fn new(size: Size, text: Text) -> Self {
        Self {
            size,
            noisy: Vec::new(),
            picture: Vec::new(),
            references: Vec::new(),
            timestep: 0.0,
            text,
            original: size,
            crop: [0; 2],
            guidance: 1.0,
        }
    }
}

/// Makes the part of a tensor for one picture, which has the given place in its batch.
type Fill<'a> = Box<dyn Fn(&DenoiserInput, usize) -> Vec<f32> + 'a>;

/// One of a model's inputs, for a batch. A dry run asks only for its shape.
pub struct InputTensor<'a> {
    pub shape: Vec<usize>,
    pub fill: Fill<'a>,
    /// Whether it is in f32, whatever the type of the activations.
    pub is_f32: bool,
    /// Whether one picture's part serves the whole batch.
    pub is_shared: bool,
}

impl<'a> InputTensor<'a> {
    pub fn new(shape: &[usize], fill: impl Fn(&DenoiserInput, usize) -> Vec<f32> + 'a) -> Self {
        Self { shape: shape.into(), fill: Box::new(fill), is_f32: false, is_shared: false }
    }

    /// `features` sinusoids of one number for each of `count` pictures.
    pub fn sinusoids(count: usize, features: usize, value: fn(&DenoiserInput) -> f32) -> Self {
        Self::new(&[count, features], move |input, _| sinusoids(value(input), features))
    }

    /// [`count`, 1, 1, `keys`]: what is added to attention's scores, to keep it from the `hidden` keys.
    pub fn mask(
        count: usize,
        keys: usize,
        hidden: impl Fn(&DenoiserInput) -> Range<usize> + 'a,
    ) -> Self {
        let fill = move |input: &DenoiserInput, _| {
            let hidden = hidden(input);
            (0..keys).map(|key| if hidden.contains(&key) { MASKED } else { 0.0 }).collect()
        };
        Self::new(&[count, 1, 1, keys], fill).in_f32()
    }

    /// [`count`, `tokens`, `width`]: ones for the `marked` tokens, and zeros for the others.
    pub fn marks(
        [count, tokens, width]: [usize; 3],
        marked: impl Fn(&DenoiserInput) -> Range<usize> + 'a,
    ) -> Self {
        Self::new(&[count, tokens, width], move |input, _| {
            let marked = marked(input);
            let mut marks = vec![0.0; tokens * width];
            marks[marked.start * width..marked.end * width].fill(1.0);
            marks
        })
    }

    /// [`rows`, 1], for a stage that reads only its shape.
    pub fn counting(rows: usize) -> Self {
        Self::new(&[rows, 1], move |_, _| vec![0.0; rows]).shared()
    }

    pub fn in_f32(self) -> Self {
        Self { is_f32: true, ..self }
    }

    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }
}
