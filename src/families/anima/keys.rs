//! The names in Anima's single files, which are NVIDIA's.

use crate::containers::{Spelling, View, respell};

/// Each applies to what those before it have left.
const RENAMES: [(&str, &str); 19] = [
    ("patch_embed.proj", "x_embedder.proj.1"),
    ("time_embed.t_embedder", "t_embedder.1"),
    ("time_embed.norm", "t_embedding_norm"),
    ("norm_out.linear_", "final_layer.adaln_modulation."),
    ("proj_out", "final_layer.linear"),
    ("transformer_blocks", "blocks"),
    ("norm1.linear_", "adaln_modulation_self_attn."),
    ("norm2.linear_", "adaln_modulation_cross_attn."),
    ("norm3.linear_", "adaln_modulation_mlp."),
    (".attn1.", ".self_attn."),
    (".attn2.", ".cross_attn."),
    ("to_out.0", "output_proj"),
    ("to_q", "q_proj"),
    ("to_k", "k_proj"),
    ("to_v", "v_proj"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
    ("ff.net.0.proj", "mlp.layer1"),
    ("ff.net.2", "mlp.layer2"),
];

/// The key of the weight that diffusers calls `name`.
pub fn original(name: &str) -> Spelling {
    (respell(name, &RENAMES), View::Whole)
}
