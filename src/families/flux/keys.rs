//! The names in Black Forest Labs' files.

use self::Cut::{Parallel, Third, Whole};
use crate::containers::{Spelling, View, respell};

/// How a block's weight is cut from the tensor that holds it.
#[derive(Clone, Copy)]
enum Cut {
    Whole,
    /// One of fused queries, keys and values.
    Third(usize),
    /// The same, with a single block's feed-forward layer as the fourth.
    Parallel(usize),
}

const DOUBLE: [(&str, &str, Cut); 18] = [
    ("norm1.linear", "img_mod.lin", Whole),
    ("attn.to_q", "img_attn.qkv", Third(0)),
    ("attn.to_k", "img_attn.qkv", Third(1)),
    ("attn.to_v", "img_attn.qkv", Third(2)),
    ("attn.norm_q", "img_attn.norm.query_norm", Whole),
    ("attn.norm_k", "img_attn.norm.key_norm", Whole),
    ("attn.to_out.0", "img_attn.proj", Whole),
    ("ff.net.0.proj", "img_mlp.0", Whole),
    ("ff.net.2", "img_mlp.2", Whole),
    ("norm1_context.linear", "txt_mod.lin", Whole),
    ("attn.add_q_proj", "txt_attn.qkv", Third(0)),
    ("attn.add_k_proj", "txt_attn.qkv", Third(1)),
    ("attn.add_v_proj", "txt_attn.qkv", Third(2)),
    ("attn.norm_added_q", "txt_attn.norm.query_norm", Whole),
    ("attn.norm_added_k", "txt_attn.norm.key_norm", Whole),
    ("attn.to_add_out", "txt_attn.proj", Whole),
    ("ff_context.net.0.proj", "txt_mlp.0", Whole),
    ("ff_context.net.2", "txt_mlp.2", Whole),
];

const SINGLE: [(&str, &str, Cut); 8] = [
    ("norm.linear", "modulation.lin", Whole),
    ("attn.to_q", "linear1", Parallel(0)),
    ("attn.to_k", "linear1", Parallel(1)),
    ("attn.to_v", "linear1", Parallel(2)),
    ("proj_mlp", "linear1", Parallel(3)),
    ("attn.norm_q", "norm.query_norm", Whole),
    ("attn.norm_k", "norm.key_norm", Whole),
    ("proj_out", "linear2", Whole),
];

const OTHERS: [(&str, &str); 9] = [
    ("x_embedder", "img_in"),
    ("context_embedder", "txt_in"),
    ("time_text_embed.timestep_embedder", "time_in"),
    ("time_text_embed.text_embedder", "vector_in"),
    ("time_text_embed.guidance_embedder", "guidance_in"),
    ("linear_1", "in_layer"),
    ("linear_2", "out_layer"),
    ("norm_out.linear", "final_layer.adaLN_modulation.1"),
    ("proj_out", "final_layer.linear"),
];

/// The key of the weight that diffusers calls `name`, which has so many `rows`, in a model of this
/// width and inner width.
pub fn original(name: &str, rows: usize, [width, inner_width]: [usize; 2]) -> Spelling {
    let in_block = || {
        let (path, leaf) = name.rsplit_once('.')?;
        let [kind, index, layer] = path.splitn(3, '.').collect::<Vec<_>>()[..] else { return None };
        let (kind, layers) = match kind {
            "transformer_blocks" => ("double_blocks", &DOUBLE[..]),
            "single_transformer_blocks" => ("single_blocks", &SINGLE[..]),
            _ => return None,
        };
        let &(_, layer, cut) = layers.iter().find(|(known, ..)| *known == layer)?;
        let leaf = if layer.ends_with("_norm") { "scale" } else { leaf };
        let view = match cut {
            Whole => View::Whole,
            Third(index) => View::third(index, rows),
            Parallel(index) => {
                View::Rows { start: index * width, len: rows, total: 3 * width + inner_width }
            }
        };
        Some((format!("{kind}.{index}.{layer}.{leaf}"), view))
    };
    // The last modulation has its shift first there, and its scale first in diffusers.
    in_block().unwrap_or_else(|| {
        let view = if name.starts_with("norm_out") { View::Swapped } else { View::Whole };
        (respell(name, &OTHERS), view)
    })
}
