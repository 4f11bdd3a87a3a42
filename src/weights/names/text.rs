//! The text encoders' names in OpenCLIP's files, in llama.cpp's, and in transformers' of any age.

use super::{Cut, replace};

pub fn clip(name: &str) -> Vec<(String, Cut)> {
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
    let open = replace(bare, &renames);
    let fused = ["q_proj.", "k_proj.", "v_proj."]
        .into_iter()
        .enumerate()
        .find(|(_, part)| open.contains(part));
    let open = match fused {
        Some((index, part)) => (open.replace(part, "in_proj_"), Cut::Third(index)),
        None if open == "text_projection.weight" => ("text_projection".into(), Cut::Transposed),
        None => (open, Cut::Whole),
    };
    vec![open, (bare.into(), Cut::Whole)]
}

pub fn t5(name: &str) -> Vec<(String, Cut)> {
    let renames = [
        ("shared", "token_embd"),
        ("encoder.final_layer_norm", "enc.output_norm"),
        ("encoder.block", "enc.blk"),
        ("layer.0.SelfAttention.relative_attention_bias", "attn_rel_b"),
        ("layer.0.SelfAttention.", "attn_"),
        ("layer.0.layer_norm", "attn_norm"),
        ("layer.1.DenseReluDense.wi_0", "ffn_gate"),
        ("layer.1.DenseReluDense.wi_1", "ffn_up"),
        ("layer.1.DenseReluDense.wo", "ffn_down"),
        ("layer.1.layer_norm", "ffn_norm"),
    ];
    [replace(name, &renames), name.replace("shared", "encoder.embed_tokens")]
        .map(|name| (name, Cut::Whole))
        .into()
}
