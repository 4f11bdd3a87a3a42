//! Anima's conditioner, a small transformer that carries Qwen3's states over to T5's tokens. It is
//! a second text encoder: it runs once for each caption, and is never trained.

use lorakiln_shaders::pointwise::Activation::Gelu;
use lorakiln_shaders::scaling::Pairing;
use serde_json::json;

use crate::autograd::{Form, Part, Pass, Scope, Var, Weight};
use crate::containers::{Component, Library, NetworkFiles};
use crate::error::Result;
use crate::models::{Embedder, Heads, InputTensor, Model, Projections, Role, Rope, Tokens, Value};
use crate::nn::{Linear, Norm};
use crate::text_encoders::{LookUp, QwenTokenizer, TextEncoder, Tokenize, TokenizerSource, t5};

const PART: Part = Part::Text(1);
const EPSILON: f32 = 1e-6;
const TABLE: &str = "embed.weight";
const TOKENIZER_FOLDER: &str = "t5_tokenizer";

/// A single file has it among the denoiser's weights.
pub const COMPONENT: Component = Component {
    part: PART,
    title: "text conditioner",
    subfolder: "text_conditioner",
    library: Library::Diffusers,
    prefixes: &[
        "net.llm_adapter.",
        "model.diffusion_model.llm_adapter.",
        "diffusion_model.llm_adapter.",
        "model.llm_adapter.",
        "llm_adapter.",
    ],
    marker_key: "blocks.0.cross_attn.q_proj.weight",
    other_keys: |_, _| Vec::new(),
    is_renamed_in_files: false,
    lora_prefixes: &["lora_unet_llm_adapter_", "diffusion_model_llm_adapter_", "text_conditioner_"],
    flag: None,
    if_missing: "fetch the model again, whole",
};

#[derive(Clone, Debug)]
pub struct Conditioner {
    pub vocabulary: usize,
    pub heads: Heads,
    pub inner_width: usize,
    pub blocks: usize,
    /// Channels of Qwen3's states.
    pub source: usize,
    /// The most tokens that count, with T5's end token.
    pub counted: usize,
}

impl Conditioner {
    /// What every text is padded to. The denoiser attends to the padding too.
    pub const TOKENS: usize = 512;
    /// [B, tokens, C]
    pub const EMBEDDINGS: Role = Role::Embeddings(PART);
    pub const ROPE: Role = Role::Named(PART, "rope");
    /// What hides the padding from attention, [B, 1, 1, tokens].
    pub const MASK: Role = Role::Named(PART, "mask");
    /// Ones for the tokens that are not padding, [B, tokens, C].
    pub const KEPT: Role = Role::Named(PART, "kept");

    pub fn published() -> Self {
        Self {
            vocabulary: 32_128,
            heads: Heads::new(16, 64),
            inner_width: 4096,
            blocks: 6,
            source: 1024,
            counted: Self::TOKENS,
        }
    }

    pub fn rope(&self) -> Rope {
        Rope::new(&[self.heads.size], 10_000.0)
    }

    /// Appends the network. `source` is Qwen3's states and their mask.
    pub fn append(
        &self,
        model: &mut Model,
        [mut x, rope, mask, kept]: [Value; 4],
        source: [Value; 2],
    ) -> Value {
        let width = self.heads.width();
        model.part = PART;
        for i in 0..self.blocks {
            let path = format!("blocks.{i}");
            let build = |w: &Scope| Attention::new(w, "self_attn", self.heads, width);
            x = model.stage(&path, [x, rope, mask], build, |attention, pass, [x, rope, mask]| {
                attention.forward(pass, x, None, rope, mask)
            });

            let build = |w: &Scope| Attention::new(w, "cross_attn", self.heads, self.source);
            x = model.stage(
                &path,
                [x, rope, source[0], source[1]],
                build,
                |attention, pass, [x, rope, source, mask]| {
                    attention.forward(pass, x, Some(source), rope, mask)
                },
            );

            let build = |w: &Scope| {
                let norm = Norm::rms(w.at("norm_mlp"), width, EPSILON);
                let first = Linear::new(w.at("mlp.0"), width, self.inner_width);
                let second = Linear::new(w.at("mlp.2"), self.inner_width, width);
                (norm, Embedder { layers: [first, second], activation: Gelu })
            };
            x = model.stage(&path, [x], build, |(norm, mlp), pass, [x]| {
                let h = mlp.forward(pass, norm.forward(pass, x.clone()));
                pass.add(h, x)
            });
        }

        let build = |w: &Scope| {
            (Linear::new(w.at("out_proj"), width, width), Norm::rms(w.at("norm"), width, EPSILON))
        };
        model.stage("", [x, kept], build, |(out_proj, norm), pass, [x, kept]| {
            let h = out_proj.forward(pass, x);
            let h = norm.forward(pass, h);
            pass.multiply(h, kept)
        })
    }

    fn table(&self) -> Weight {
        Weight {
            part: PART,
            name: TABLE.into(),
            form: Form::matrix(self.vocabulary, self.heads.width()),
        }
    }

    fn with_sizes_of(&self, files: &NetworkFiles) -> Option<Self> {
        let [vocabulary, width] = files.shape(TABLE)?[..] else { return None };
        Some(Self {
            vocabulary,
            heads: Heads::of_widths(
                [width; 2],
                files.side("blocks.0.cross_attn.k_norm.weight", 0)?,
            )?,
            inner_width: files.side("blocks.0.mlp.0.weight", 0)?,
            blocks: files.count(|i| format!("blocks.{i}.mlp.0.weight")),
            source: files.side("blocks.0.cross_attn.k_proj.weight", 1)?,
            ..*self
        })
    }
}

impl TextEncoder for Conditioner {
    fn name(&self) -> &'static str {
        "T5"
    }

    fn is_trainable(&self) -> bool {
        false
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    fn capacity(&self) -> usize {
        self.counted - 1
    }

    fn max_tokens(&self) -> usize {
        Self::TOKENS
    }

    fn read_sizes(&mut self, files: &NetworkFiles) -> Result {
        *self = self.with_sizes_of(files).ok_or_else(|| files.incomplete())?;
        let plain = json!({
            "model_dim": self.heads.width(), "use_self_attention": true, "use_layer_norm": false, "min_sequence_length": Self::TOKENS,
        });
        files.config.as_ref().map_or(Ok(()), |config| config.expect(plain))
    }

    fn tokenizer(&self, source: &TokenizerSource) -> Result<Box<dyn Tokenize>> {
        t5::tokenizer(source, TOKENIZER_FOLDER)
    }

    fn pad(&self, ids: &[usize], _: [usize; 2]) -> Tokens {
        t5::pad(&ids[..ids.len().min(self.capacity())], Self::TOKENS)
    }

    fn tables(&self) -> Vec<Weight> {
        vec![self.table()]
    }

    fn input<'a>(
        &'a self,
        role: Role,
        [count, length]: [usize; 2],
        look_up: LookUp<'a>,
    ) -> InputTensor<'a> {
        let shape = [count, length, self.heads.width()];
        match role {
            Self::ROPE => self.rope().in_order(length),
            Self::MASK => {
                InputTensor::mask(count, length, move |input| input.text.tokens[1].len..length)
            }
            Self::KEPT => InputTensor::marks(shape, |input| 0..input.text.tokens[1].len),
            _ => InputTensor::new(&shape, move |input, _| {
                look_up(&self.table(), &input.text.tokens[1].ids)
            }),
        }
    }

    fn input_bytes(&self) -> usize {
        12 * Self::TOKENS * self.heads.width()
    }

    /// Its states follow from Qwen3's too.
    fn fingerprint(&self, source: &TokenizerSource) -> Result<Vec<(&'static str, String)>> {
        Ok(vec![
            ("--max-tokens", self.counted.to_string()),
            ("--t5-tokenizer", t5::tokenizer_hash(source, TOKENIZER_FOLDER)?),
            ("--tokenizer", QwenTokenizer::hash(source)?),
        ])
    }
}

/// Attention in which queries and keys are each rotated by their own token's place.
struct Attention {
    norm: Norm,
    projections: Projections,
    out: Linear,
}

impl Attention {
    fn new(w: &Scope, name: &str, heads: Heads, context: usize) -> Self {
        let width = heads.width();
        let norm = Norm::rms(w.at(format!("norm_{name}")), width, EPSILON);
        let w = w.at(name);
        let projections = Projections::new(
            &w,
            ["q_proj", "k_proj", "v_proj"],
            [width, context],
            heads,
            Linear::unbiased,
        )
        .normed(&w, ["q_norm", "k_norm"], |w, size| Norm::rms(w, size, EPSILON));
        Self { norm, projections, out: Linear::unbiased(w.at("o_proj"), width, width) }
    }

    /// `x` attends to `source`, or else to itself. An empty text hides every key, and adds nothing.
    fn forward(&self, pass: &Pass, x: Var, source: Option<Var>, rope: Var, mask: Var) -> Var {
        let h = self.norm.forward(pass, x.clone());
        let [q, k, v] = self.projections.across(pass, h.clone(), source.unwrap_or(h));
        let of_keys = pass.narrow(rope.clone(), 0, 0..k.shape()[1]);
        let q = pass.rotate(q, rope, Pairing::Halves);
        let k = pass.rotate(k, of_keys, Pairing::Halves);
        let h = pass.attend([q, k, v], self.projections.heads(), false, Some(mask));
        self.out.onto(pass, h, x)
    }
}
