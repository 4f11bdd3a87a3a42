//! Qwen3 as a checkpoint's text encoder. It runs once for each caption, and is never trained.

use serde_json::json;

use super::qwen_tokenizer::QwenTokenizer;
use super::{LookUp, TextEncoder, Tokenize, TokenizerSource};
use crate::autograd::{Form, Part, Weight};
use crate::config::{ModelOptions, check_range};
use crate::containers::{Component, JsonConfig, Library, NetworkFiles, Spelling, View, respell};
use crate::error::{Error, Result};
use crate::models::{Heads, InputTensor, Model, Qwen3Config, Role, Rope, Text, Tokens, Value};

/// It is always a checkpoint's first text encoder.
const PART: Part = Part::Text(0);
const TABLE: &str = "embed_tokens.weight";
const MAX_TOKENS: usize = 512;
/// Texts of few lengths need few plans, and few kernels to be checked.
const LENGTH_STEP: usize = 32;

pub const COMPONENT: Component = Component {
    part: PART,
    title: "Qwen3 text encoder",
    subfolder: "text_encoder",
    library: Library::Transformers,
    prefixes: &[
        "text_encoders.qwen3_06b.transformer.",
        "text_encoders.qwen3_4b.transformer.",
        "text_encoders.qwen3_8b.transformer.",
        "text_encoders.qwen3vl_4b.transformer.",
        "",
    ],
    marker_key: "layers.0.post_attention_layernorm.weight",
    other_keys,
    is_renamed_in_files: false,
    lora_prefixes: &[
        "lora_te_",
        "lora_te1_",
        "lora_te_model_",
        "text_encoder_",
        "text_encoder_model_",
    ],
    flag: Some("--text-encoder"),
    if_missing: "give one as --text-encoder",
};

/// Qwen3-4B
pub const MEDIUM: Component = Component {
    if_missing: "give `qwen_3_4b.safetensors`, or Qwen/Qwen3-4B from Hugging Face, as --text-encoder",
    ..COMPONENT
};

/// What a caption is set in before it is tokenized.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    pub before: &'static str,
    pub after: &'static str,
    /// How many tokens at the start the denoiser is not shown.
    pub dropped: usize,
    /// How many at the end are kept when the text is cut.
    pub kept: usize,
}

impl Template {
    pub const PLAIN: Self = Self { before: "", after: "", dropped: 0, kept: 0 };
    /// A user's turn, and the start of the answer.
    pub const CHAT: Self = Self {
        before: "<|im_start|>user\n",
        after: "<|im_end|>\n<|im_start|>assistant\n",
        ..Self::PLAIN
    };
}

/// Which of the decoder's states a model reads.
#[derive(Clone, Copy, Debug)]
pub enum States {
    /// Those after so many layers, joined along their channels.
    After(&'static [usize]),
    /// Those after all the layers and the last norm.
    Last,
}

#[derive(Clone, Debug)]
pub struct Qwen3 {
    pub config: Qwen3Config,
    pub template: Template,
    pub states: States,
    /// The most tokens that count, without those that are dropped.
    pub tokens: usize,
    /// Whether every text is padded to those, and not just to a multiple of 32.
    pub pads_to_most: bool,
    /// Whether it is the language model of Qwen3-VL, whose weights have the same shapes.
    pub is_of_vl: bool,
}

impl Qwen3 {
    /// [B, tokens, C]
    pub const EMBEDDINGS: Role = Role::Embeddings(PART);
    pub const ROPE: Role = Role::Named(PART, "rope");
    /// What hides the padding from attention, [B, 1, 1, tokens].
    pub const MASK: Role = Role::Named(PART, "mask");

    pub fn new(config: Qwen3Config, template: Template, states: States) -> Self {
        Self { config, template, states, tokens: MAX_TOKENS, pads_to_most: false, is_of_vl: false }
    }

    /// The most tokens, and the channels, of its states.
    pub fn context(&self) -> [usize; 2] {
        let count = if let States::After(layers) = self.states { layers.len() } else { 1 };
        [self.padded(self.tokens), count * self.config.width]
    }

    /// How many of a text's states are real, and how many there are with the padding.
    pub fn shown(&self, text: &Text) -> [usize; 2] {
        let Tokens { ids, len } = &text.tokens[0];
        [*len, ids.len()].map(|count| count.saturating_sub(self.template.dropped))
    }

    /// From embeddings to its states, as the context.
    pub fn model(&self) -> Model {
        let (mut model, inputs) = Model::new(PART, [Self::EMBEDDINGS, Self::ROPE, Self::MASK]);
        let states = self.append(&mut model, inputs);
        Model { outputs: vec![(Role::Context, states)], ..model }
    }

    /// Appends the layers that lead to its states, and no others.
    pub fn append(&self, model: &mut Model, [mut x, rope, mask]: [Value; 3]) -> Value {
        let mut joined = None;
        for index in 0..self.layers_read() {
            // Under a causal mask only the padding could see the padding.
            x = self.config.layer(model, index, [x, rope, mask], self.pads_to_most);
            if matches!(self.states, States::After(layers) if layers.contains(&(index + 1))) {
                joined = Some(match joined {
                    Some(earlier) => {
                        model.stage("", [earlier, x], |_| (), |(), pass, [x, y]| pass.join(x, y))
                    }
                    None => x,
                });
            }
        }
        let states = joined.unwrap_or_else(|| self.config.last_norm(model, x));
        match self.template.dropped {
            0 => states,
            dropped => model.stage(
                "",
                [states],
                |_| (),
                move |(), pass, [x]| {
                    let shown = dropped..x.shape()[1];
                    pass.narrow(x, 1, shown)
                },
            ),
        }
    }

    /// Takes `--max-tokens`.
    pub fn apply(&mut self, options: &ModelOptions) -> Result {
        self.tokens = options.max_tokens.unwrap_or(self.tokens);
        check_range("--max-tokens", self.tokens, 8..=MAX_TOKENS)
    }

    /// Why no model can be built that gives a context of so many `channels`, if none can.
    pub fn flaw(&self, channels: usize) -> Option<&'static str> {
        let heads = self.config.heads;
        match () {
            () if self.context()[1] != channels => {
                Some("its text encoder is not of the size that its transformer needs")
            }
            () if self.config.layers < self.layers_read() => {
                Some("its text encoder has too few layers")
            }
            () if !heads.are_sound() || !self.rope().fits(heads.size) => {
                Some("its text encoder's heads cannot take rotary positions")
            }
            () => None,
        }
    }

    fn layers_read(&self) -> usize {
        match self.states {
            States::After(layers) => layers[layers.len() - 1],
            States::Last => self.config.layers,
        }
    }

    fn padded(&self, tokens: usize) -> usize {
        if self.pads_to_most { self.tokens } else { tokens.max(1).next_multiple_of(LENGTH_STEP) }
    }

    fn rope(&self) -> Rope {
        self.config.rope()
    }

    fn table(&self) -> Weight {
        let form = Form::matrix(self.config.vocabulary, self.config.width);
        Weight { part: PART, name: TABLE.into(), form }
    }

    /// Refuses another language model, which would fit and give other states.
    fn check_kind(&self, files: &NetworkFiles) -> Result {
        let has = |mark: &str| {
            let mut keys = files.files.iter().flat_map(|file| file.keys());
            keys.any(|key| key.starts_with(files.prefix) && key.contains(mark))
        };
        let kind = files.config.as_ref().and_then(|config| config.value["model_type"].as_str());
        let is_vl = kind.map_or(has("visual."), |kind| kind.starts_with("qwen3_vl"));
        let has_head_norms = files.shape("layers.0.self_attn.q_norm.weight").is_some();
        let cause = match () {
            () if has("pre_feedforward_layernorm") || has("post_ffw_norm") => "is Gemma, not Qwen3",
            () if files.shape("layers.0.self_attn.q_proj.bias").is_some() => {
                "is Qwen2 or Qwen2.5, not Qwen3"
            }
            () if !has_head_norms && kind.is_none() => "is another language model than Qwen3",
            () if is_vl && !self.is_of_vl => "is Qwen3-VL, and the model reads plain Qwen3",
            () if kind.is_some() && !is_vl && self.is_of_vl => {
                "is not Qwen3-VL, which the model reads"
            }
            () => return Ok(()),
        };
        Err(Error::file(files.path(), cause, files.component.if_missing))
    }
}

impl TextEncoder for Qwen3 {
    fn name(&self) -> &'static str {
        "Qwen3"
    }

    fn is_trainable(&self) -> bool {
        false
    }

    fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    fn capacity(&self) -> usize {
        self.template.dropped + self.tokens
    }

    fn max_tokens(&self) -> usize {
        self.template.dropped + MAX_TOKENS
    }

    fn read_sizes(&mut self, files: &NetworkFiles) -> Result {
        self.check_kind(files)?;
        let mut head_size = files.side("layers.0.self_attn.q_norm.weight", 0);
        if let Some(config) = &files.config {
            let config = config.section("text_config");
            read_settings(&config, &mut self.config)?;
            let width: usize = config.or("hidden_size", 0)?;
            let even_share = width.checked_div(config.or("num_attention_heads", 0)?);
            head_size = head_size.or(config.optional("head_dim")?).or(even_share);
        }
        let sized = head_size.and_then(|size| sizes_from_shapes(files, size, &self.config));
        self.config = sized.ok_or_else(|| files.incomplete())?;
        Ok(())
    }

    fn tokenizer(&self, source: &TokenizerSource) -> Result<Box<dyn Tokenize>> {
        Ok(Box::new(QwenTokenizer::open(source, self.template)?))
    }

    fn pad(&self, ids: &[usize], [_, padding]: [usize; 2]) -> Tokens {
        let Template { dropped, kept, .. } = self.template;
        let mut ids = ids.to_vec();
        if ids.len() > self.capacity() {
            ids.drain(self.capacity() - kept..ids.len() - kept);
        }
        let len = ids.len();
        ids.resize(dropped + self.padded(len.saturating_sub(dropped)), padding);
        Tokens { ids, len }
    }

    fn lengths(&self) -> Vec<usize> {
        let lengths = (self.padded(0)..=self.padded(self.tokens)).step_by(LENGTH_STEP);
        lengths.map(|length| self.template.dropped + length).collect()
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
        match role {
            Self::ROPE => self.rope().in_order(length),
            Self::MASK => {
                InputTensor::mask(count, length, move |input| input.text.tokens[0].len..length)
            }
            _ => InputTensor::new(&[count, length, self.config.width], move |input, _| {
                look_up(&self.table(), &input.text.tokens[0].ids)
            }),
        }
    }

    fn input_bytes(&self) -> usize {
        8 * self.capacity() * self.config.width
    }

    fn fingerprint(&self, source: &TokenizerSource) -> Result<Vec<(&'static str, String)>> {
        Ok(vec![
            ("--max-tokens", self.tokens.to_string()),
            ("--tokenizer", QwenTokenizer::hash(source)?),
        ])
    }
}

/// Takes from a folder's config what the weights do not tell.
fn read_settings(config: &JsonConfig, settings: &mut Qwen3Config) -> Result {
    if !matches!(
        config.value["model_type"].as_str(),
        None | Some("qwen3" | "qwen3_vl_text" | "llama")
    ) {
        return Err(config.unsupported("model_type"));
    }
    config
        .expect(json!({ "hidden_act": "silu", "use_sliding_window": false, "mlp_bias": false }))?;
    // transformers 5 keeps θ with the kind of RoPE, which the earlier ones call its scaling.
    let rope = config.section("rope_parameters");
    rope.expect(json!({ "rope_type": "default" }))?;
    config.section("rope_scaling").expect(json!({ "rope_type": "default", "type": "default" }))?;
    settings.theta = rope.or("rope_theta", settings.theta)?;
    settings.epsilon = config.or("rms_norm_eps", settings.epsilon)?;
    Ok(())
}

fn sizes_from_shapes(
    files: &NetworkFiles,
    head_size: usize,
    default: &Qwen3Config,
) -> Option<Qwen3Config> {
    let outputs = |layer: &str| files.side(&format!("layers.0.{layer}.weight"), 0);
    let [vocabulary, width] = files.shape(TABLE)?[..] else { return None };
    let widths = [outputs("self_attn.q_proj")?, outputs("self_attn.k_proj")?];
    Some(Qwen3Config {
        vocabulary,
        width,
        inner_width: outputs("mlp.gate_proj")?,
        heads: Heads::of_widths(widths, head_size)?,
        layers: files.count(|layer| format!("layers.{layer}.mlp.gate_proj.weight")),
        has_head_norms: outputs("self_attn.q_norm").is_some(),
        ..*default
    })
}

/// A weight's keys within transformers' larger models, and in llama.cpp's files.
fn other_keys(name: &str, _rows: usize) -> Vec<Spelling> {
    let renames = [
        ("embed_tokens", "token_embd"),
        ("layers.", "blk."),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj", ""),
    ];
    let in_gguf =
        if name == "norm.weight" { "output_norm.weight".into() } else { respell(name, &renames) };
    let within = ["model.", "model.language_model.", "language_model.", "language_model.model."];
    let keys = within.map(|prefix| format!("{prefix}{name}")).into_iter().chain([in_gguf]);
    keys.map(|key| (key, View::Whole)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_is_cut_before_the_end_of_its_template_and_a_short_one_padded_a_little() {
        let template = Template { dropped: 3, kept: 2, ..Template::CHAT };
        let qwen = Qwen3 { tokens: 40, ..Qwen3::new(Qwen3Config::small(), template, States::Last) };
        let long = qwen.pad(&Vec::from_iter(0..100), [7; 2]);
        assert_eq!((long.len, &long.ids[39..44]), (43, &[39, 40, 98, 99, 7][..]));
        let lengths = [0, 35, 36, 100].map(|count| qwen.pad(&vec![1; count], [7; 2]).ids.len());
        assert_eq!((lengths, qwen.lengths()), ([35, 35, 67, 67], vec![35, 67]));
    }

    #[test]
    fn only_the_layers_that_are_read_are_loaded() {
        let qwen = Qwen3::new(Qwen3Config::medium(), Template::CHAT, States::After(&[9, 27]));
        let model = qwen.model();
        assert_eq!(model.weights().last().unwrap().name, "layers.26.mlp.down_proj.weight");
        assert_eq!(qwen.context(), [512, 2 * 2560]);
    }
}
