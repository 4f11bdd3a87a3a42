//! CLIP as a checkpoint's text encoder. It reads a long text in several runs of 75 tokens.

use lorakiln_shaders::pointwise::Activation;
use serde_json::json;

use super::clip_tokenizer::ClipTokenizer;
use super::{LookUp, TextEncoder, Tokenize, TokenizerSource};
use crate::autograd::{Part, Pass, Var, Weight};
use crate::containers::{Component, JsonConfig, Library, NetworkFiles, Spelling, View, respell};
use crate::error::Result;
use crate::models::{ClipConfig, InputTensor, Role, Tokens};

/// A checkpoint's first text encoder.
pub const COMPONENT: Component = Component {
    part: Part::Text(0),
    title: "CLIP text encoder",
    subfolder: "text_encoder",
    library: Library::Transformers,
    prefixes: &[
        "cond_stage_model.transformer.",
        "cond_stage_model.model.",
        "conditioner.embedders.0.transformer.",
        "conditioner.embedders.0.model.",
        "text_encoders.clip_l.transformer.",
        "",
    ],
    marker_key: TOKEN_TABLE,
    other_keys,
    is_renamed_in_files: true,
    lora_prefixes: &["lora_te_", "lora_te1_", "text_encoder_"],
    flag: None,
    if_missing: "use a checkpoint that holds its text encoders, or a whole diffusers folder",
};

const TOKEN_TABLE: &str = "text_model.embeddings.token_embedding.weight";

#[derive(Clone, Debug)]
pub struct Clip {
    /// Its place among the checkpoint's text encoders.
    pub index: usize,
    pub config: ClipConfig,
    /// How many runs of 75 tokens it reads.
    pub runs: usize,
    /// The layer whose states are taken, counted from the end, where the user may choose it.
    pub skip: usize,
    /// Whether every text is only a start and an end token, as for a depth model.
    pub is_bare: bool,
    /// How many layers OpenCLIP's files have beyond those that are used.
    pub spare_layers: usize,
}

impl Clip {
    pub fn new(index: usize, config: ClipConfig) -> Self {
        Self { index, config, runs: 1, skip: 1, is_bare: false, spare_layers: 0 }
    }

    /// [B × runs, tokens, C]
    pub fn embeddings(&self) -> Role {
        Role::Embeddings(Part::Text(self.index))
    }

    /// [B, B × runs × tokens], with a 1 at each text's first end token.
    pub fn end_tokens(&self) -> Role {
        Role::Named(Part::Text(self.index), "end tokens")
    }

    /// Why it cannot be built with these sizes, if it cannot.
    pub fn flaw(&self) -> Option<&'static str> {
        let ClipConfig { layers, heads, width, positions, .. } = self.config;
        let rules = [
            ((1..=128).contains(&layers), "it has too few or too many layers"),
            (
                width > 0 && width.is_multiple_of(heads),
                "its text encoder's heads do not divide its width",
            ),
            (positions > 2, "its text encoder has too few positions"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, flaw)| flaw)
    }

    /// The tokens in one run.
    fn run_len(&self) -> usize {
        if self.is_bare { 2 } else { self.config.positions }
    }

    /// What shapes cannot tell, such as the size of a head, is as in the published models.
    fn sizes_from_shapes(&self, files: &NetworkFiles) -> Option<ClipConfig> {
        let inner = |layer: usize| format!("text_model.encoder.layers.{layer}.mlp.fc1.weight");
        let [vocabulary, width] = files.shape(TOKEN_TABLE)?[..] else { return None };
        let is_open_clip = files.plain_shape("positional_embedding").is_some();
        Some(ClipConfig {
            vocabulary,
            width,
            inner_width: files.side(&inner(0), 0)?,
            heads: width.div_ceil(64),
            layers: files.count(inner) - if is_open_clip { self.spare_layers } else { 0 },
            projection: if self.config.projection > 0 {
                files.side("text_projection.weight", 0)?
            } else {
                0
            },
            ..self.config
        })
    }
}

impl TextEncoder for Clip {
    fn name(&self) -> &'static str {
        "CLIP"
    }

    fn is_trainable(&self) -> bool {
        true
    }

    fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    fn capacity(&self) -> usize {
        self.runs * (self.run_len() - 2)
    }

    fn max_tokens(&self) -> usize {
        225
    }

    fn read_sizes(&mut self, files: &NetworkFiles) -> Result {
        self.config = match &files.config {
            Some(config) => from_config(config, &self.config)?,
            None => self.sizes_from_shapes(files).ok_or_else(|| files.incomplete())?,
        };
        Ok(())
    }

    fn tokenizer(&self, source: &TokenizerSource) -> Result<Box<dyn Tokenize>> {
        Ok(Box::new(ClipTokenizer::of(source.model)?))
    }

    /// As in kohya's trainer, each run has its own start and end.
    fn pad(&self, ids: &[usize], [start, end]: [usize; 2]) -> Tokens {
        let per_run = self.run_len() - 2;
        let padding = if self.config.pads_with_zero { 0 } else { end };
        let mut padded = Vec::new();
        for run in 0..self.runs {
            padded.push(start);
            padded.extend(ids.iter().skip(run * per_run).take(per_run));
            padded.push(end);
            padded.resize((run + 1) * self.run_len(), padding);
        }
        Tokens { ids: padded, len: ids.len().min(per_run) + 2 }
    }

    fn first_weighted_row(&self) -> Option<usize> {
        Some(1)
    }

    fn tables(&self) -> Vec<Weight> {
        self.config.tables(self.index).into()
    }

    fn input<'a>(
        &'a self,
        role: Role,
        [count, _]: [usize; 2],
        look_up: LookUp<'a>,
    ) -> InputTensor<'a> {
        let per_text = self.runs * self.run_len();
        if role == self.end_tokens() {
            return InputTensor::new(&[count, count * per_text], move |input, place| {
                let end = place * per_text + input.text.tokens[self.index].len - 1;
                (0..count * per_text).map(|row| f32::from(row == end)).collect()
            });
        }
        InputTensor::new(
            &[count * self.runs, self.run_len(), self.config.width],
            move |input, _| {
                let [tokens, positions] = self.config.tables(self.index);
                let tokens = look_up(&tokens, &input.text.tokens[self.index].ids);
                let positions = look_up(&positions, &Vec::from_iter(0..self.run_len()));
                tokens
                    .iter()
                    .zip(positions.iter().cycle())
                    .map(|(token, position)| token + position)
                    .collect()
            },
        )
    }

    fn summed_rows(&self, ids: &[usize]) -> Vec<(Weight, Vec<usize>)> {
        let [tokens, positions] = self.config.tables(self.index);
        vec![
            (tokens, ids.into()),
            (positions, (0..self.run_len()).cycle().take(ids.len()).collect()),
        ]
    }

    fn fingerprint(&self, _: &TokenizerSource) -> Result<Vec<(&'static str, String)>> {
        let skip = (self.skip > 1).then(|| ("--clip-skip", self.skip.to_string()));
        let tokens = (self.runs > 1).then(|| ("--max-tokens", self.capacity().to_string()));
        Ok(skip.into_iter().chain(tokens).collect())
    }
}

/// From [B × R, 77, C] to [B, 75 R + 2, C]: the first start, each run's middle, and the last end.
pub fn join_runs(pass: &Pass, x: Var, runs: usize) -> Var {
    let all = x.shape()[0];
    let each = x.shape()[1];
    let width = x.shape()[2];
    if runs == 1 {
        return x;
    }
    let x = pass.reshape(x, &[all / runs, runs * each, width]);
    let kept = |run: usize| {
        run * each + usize::from(run > 0)..(run + 1) * each - usize::from(run + 1 < runs)
    };
    pass.chain((0..runs).map(|run| pass.narrow(x.clone(), 1, kept(run))), 1)
}

fn from_config(config: &JsonConfig, default: &ClipConfig) -> Result<ClipConfig> {
    config.expect(json!({ "model_type": "clip_text_model" }))?;
    Ok(ClipConfig {
        vocabulary: config.or("vocab_size", default.vocabulary)?,
        positions: config.or("max_position_embeddings", 77)?,
        width: config.required("hidden_size")?,
        inner_width: config.required("intermediate_size")?,
        heads: config.required("num_attention_heads")?,
        layers: config.required("num_hidden_layers")?,
        activation: match config.or("hidden_act", String::from("quick_gelu"))?.as_str() {
            "quick_gelu" => Activation::QuickGelu,
            "gelu" => Activation::Gelu,
            _ => return Err(config.unsupported("hidden_act")),
        },
        epsilon: config.or("layer_norm_eps", 1e-5)?,
        projection: if default.projection > 0 { config.required("projection_dim")? } else { 0 },
        pads_with_zero: default.pads_with_zero,
    })
}

/// A weight's keys in OpenCLIP's files, and in transformers' of any age.
fn other_keys(name: &str, rows: usize) -> Vec<Spelling> {
    let bare = name.trim_start_matches("text_model.");
    let renames = [
        ("encoder.layers", "transformer.resblocks"),
        ("final_layer_norm", "ln_final"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("embeddings.position_embedding.weight", "positional_embedding"),
        ("embeddings.", ""),
    ];
    let open = respell(bare, &renames);
    let fused = ["q_proj.", "k_proj.", "v_proj."]
        .into_iter()
        .enumerate()
        .find(|(_, part)| open.contains(part));
    let open = match fused {
        Some((index, part)) => (open.replace(part, "in_proj_"), View::third(index, rows)),
        None if open == "text_projection.weight" => ("text_projection".into(), View::Transposed),
        None => (open, View::Whole),
    };
    vec![open, (bare.into(), View::Whole)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_run_has_a_start_and_an_end_and_then_its_encoders_padding() {
        let [large, big_g] = [ClipConfig::large(), ClipConfig::big_g()].map(|config| {
            Clip { runs: 3, ..Clip::new(0, ClipConfig { positions: 4, ..config }) }
                .pad(&[1, 2, 3], [8, 9])
        });
        assert_eq!(large.ids, [8, 1, 2, 9, 8, 3, 9, 9, 8, 9, 9, 9]);
        assert_eq!(big_g.ids, [8, 1, 2, 9, 8, 3, 9, 0, 8, 9, 0, 0]);
        assert_eq!([large.len, big_g.len], [4, 4]);
    }
}
