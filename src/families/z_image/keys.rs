//! The names in Z-Image's single files.

use crate::containers::{Spelling, View, respell};

const RENAMES: [(&str, &str); 5] = [
    ("all_x_embedder.2-1", "x_embedder"),
    ("all_final_layer.2-1", "final_layer"),
    ("to_out.0", "out"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
];

/// The key of the weight that diffusers calls `name`, which has so many `rows`.
pub fn original(name: &str, rows: usize) -> Spelling {
    let fused =
        ["to_q", "to_k", "to_v"].into_iter().enumerate().find(|(_, layer)| name.contains(layer));
    match fused {
        Some((index, layer)) => (name.replace(layer, "qkv"), View::third(index, rows)),
        None => (respell(name, &RENAMES), View::Whole),
    }
}
