//! The names in Krea's single files.

use crate::containers::{Spelling, View, respell};

/// Each applies to what those before it have left.
const RENAMES: [(&str, &str); 23] = [
    ("img_in", "first"),
    ("time_embed.linear_1", "tmlp.0"),
    ("time_embed.linear_2", "tmlp.2"),
    ("time_mod_proj", "tproj.1"),
    ("txt_in.norm.weight", "txtmlp.0.scale"),
    ("txt_in.linear_1", "txtmlp.1"),
    ("txt_in.linear_2", "txtmlp.3"),
    ("text_fusion", "txtfusion"),
    ("transformer_blocks", "blocks"),
    ("final_layer.scale_shift_table", "last.modulation.lin"),
    ("final_layer", "last"),
    ("scale_shift_table", "mod.lin"),
    ("to_out.0", "wo"),
    ("to_gate", "gate"),
    ("to_q", "wq"),
    ("to_k", "wk"),
    ("to_v", "wv"),
    ("norm_q", "qknorm.qnorm"),
    ("norm_k", "qknorm.knorm"),
    ("norm1", "prenorm"),
    ("norm2", "postnorm"),
    ("norm.weight", "norm.scale"),
    (".ff.", ".mlp."),
];

/// The key of the weight that diffusers calls `name`.
pub fn original(name: &str) -> Spelling {
    (respell(name, &RENAMES), View::Whole)
}
