//! The names in Black Forest Labs' files, which are mostly FLUX.1's.

use crate::containers::{Spelling, View, respell};
use crate::families::flux;

/// To the names that diffusers gives FLUX.1's layers.
const AS_IN_FLUX: [(&str, &str); 4] = [
    ("time_guidance_embed", "time_text_embed"),
    ("linear_in", "net.0.proj"),
    ("linear_out", "net.2"),
    ("attn.to_out.weight", "proj_out.weight"),
];

/// The key of the weight that diffusers calls `name`, which has so many `rows`.
pub fn original(name: &str, rows: usize) -> Spelling {
    let own = [
        ("single_transformer_blocks", "single_blocks"),
        ("attn.to_qkv_mlp_proj", "linear1"),
        (".linear.", ".lin."),
    ];
    if name.contains("to_qkv_mlp_proj") || name.contains("_stream_modulation") {
        return (respell(name, &own), View::Whole);
    }
    // The sizes only cut FLUX.1's single blocks, whose layers klein keeps fused.
    flux::original_key(&respell(name, &AS_IN_FLUX), rows, [0; 2])
}
