//! The decoder of [`super::qwen3`] in Llama's design, as a language model with a key-value cache.
//!
//! A pass reads either a whole prompt or one more token. Each cache is an input and an output, of a
//! fixed capacity, so every pass after the first has the same shapes and takes the same memory.

use lorakiln_shaders::scaling::Pairing;

use super::qwen3::Qwen3Config;
use super::stage::{Model, Role, Value};
use crate::autograd::{Part, Pass, Scope, Var};
use crate::nn::Linear;

/// [B, tokens, C]
const EMBEDDINGS: Role = Role::Embeddings(Part::Vision);
/// [tokens, D]
const ROPE: Role = Role::Named(Part::Vision, "rope");
/// [1, 1, 1, capacity]: it hides the places of the cache that are still empty.
const MASK: Role = Role::Named(Part::Vision, "mask");
/// [B, capacity, the channels of the keys]
const CACHE: Role = Role::Named(Part::Vision, "cache");
/// [B, 1, vocabulary]
const LOGITS: Role = Role::Named(Part::Vision, "logits");

impl Qwen3Config {
    /// It takes embeddings, RoPE's angles, a mask, and then each layer's keys and values. It gives
    /// those caches again, and last the logits of the next token.
    pub fn causal_lm(&self) -> Model {
        assert!(!self.has_head_norms);
        let (mut model, [mut x, rope, mask]) = Model::new(Part::Vision, [EMBEDDINGS, ROPE, MASK]);
        let first_cache = model.inputs.len();
        model.inputs.extend(vec![CACHE; 2 * self.layers]);
        for index in 0..self.layers {
            let path = format!("layers.{index}");
            let caches = [0, 1].map(|half| first_cache + 2 * index + half);
            x = self.cached_attention(&mut model, &path, [x, rope, mask], caches);
            x = self.feed_forward(&mut model, &path, x);
        }

        let last_token = |(): &(), pass: &Pass, [x]: [Var; 1]| {
            let tokens = x.shape()[1];
            pass.narrow(x, 1, tokens - 1..tokens)
        };
        let x = model.stage("", [x], |_| (), last_token);
        let x = self.last_norm(&mut model, x);
        let logits =
            model.linear("lm_head", x, |w| Linear::unbiased(w, self.width, self.vocabulary));
        model.outputs.push((LOGITS, logits));
        model
    }

    /// A stage has one result, so each cache has a stage of its own.
    fn cached_attention(
        &self,
        model: &mut Model,
        path: &str,
        [x, rope, mask]: [Value; 3],
        [keys, values]: [Value; 2],
    ) -> Value {
        let Self { width, heads, .. } = *self;
        let norm = |w: &Scope| self.norm(w.at("input_layernorm"));
        let h = model.stage(path, [x], norm, |norm, pass, [x]| norm.forward(pass, x));

        let path = &format!("{path}.self_attn");
        let shared =
            |name| move |w: &Scope| Linear::unbiased(w.at(name), width, heads.keys * heads.size);
        let keys = model.stage(path, [h, rope, keys], shared("k_proj"), |to_k, pass, inputs| {
            let [h, rope, cache] = inputs;
            let k = pass.rotate(to_k.forward(pass, h), rope, Pairing::Halves);
            pass.append(cache, k)
        });
        let values = model.stage(path, [h, values], shared("v_proj"), |to_v, pass, [h, cache]| {
            pass.append(cache, to_v.forward(pass, h))
        });
        model.outputs.extend([(CACHE, keys), (CACHE, values)]);

        let build = |w: &Scope| {
            let to_q = Linear::unbiased(w.at("q_proj"), width, heads.width());
            (to_q, Linear::unbiased(w.at("o_proj"), heads.width(), width))
        };
        let inputs = [x, h, rope, mask, keys, values];
        model.stage(path, inputs, build, move |(to_q, out), pass, [x, h, rope, mask, k, v]| {
            let q = pass.rotate(to_q.forward(pass, h), rope, Pairing::Halves);
            let h = match pass.bound.cached_tokens {
                0 => {
                    let [k, v] = [k, v].map(|cache| pass.narrow(cache, 1, 0..q.shape()[1]));
                    pass.attend([q, k, v], heads.queries, true, None)
                }
                _ => pass.attend([q, k, v], heads.queries, false, Some(mask)),
            };
            out.onto(pass, h, x)
        })
    }
}
