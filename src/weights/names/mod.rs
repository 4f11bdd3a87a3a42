//! From diffusers' name for a weight to the keys that files have for it.

mod flux;
mod stable;
mod text;

use super::file::View;
use crate::layers::{Part, Weight};
use crate::models::{Architecture, Denoiser};

/// How a weight is cut from the tensor that holds it.
#[derive(Clone, Copy, PartialEq)]
enum Cut {
    Whole,
    /// One of fused queries, keys and values.
    Third(usize),
    /// The same, with a single block's feed-forward layer as the fourth.
    Parallel(usize),
    Transposed,
    Swapped,
}

/// The keys that a weight may have, below its network's prefix: diffusers' own, then the original.
pub fn spellings(architecture: &Architecture, weight: &Weight) -> Vec<(String, View)> {
    let (name, len) = (weight.name.as_str(), weight.form.outputs());
    let others = match (weight.part, &architecture.denoiser) {
        (Part::Clip(_), _) => text::clip(name),
        (Part::T5, _) => text::t5(name),
        (Part::Vae, _) => {
            let older =
                [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")];
            let names = [stable::vae(name, architecture.vae.widths.len()), replace(name, &older)];
            names.map(|name| (name, Cut::Whole)).into()
        }
        (Part::Denoiser, Denoiser::Unet(config)) => vec![(stable::unet(name, config), Cut::Whole)],
        (Part::Denoiser, Denoiser::Flux(_)) => vec![flux::original(name)],
    };
    let view = |cut| match (cut, architecture.flux()) {
        (Cut::Third(index), _) => View::Rows { start: index * len, len, total: 3 * len },
        (Cut::Parallel(index), Some(flux)) => View::Rows {
            start: index * flux.width(),
            len,
            total: 3 * flux.width() + flux.inner_width,
        },
        (Cut::Transposed, _) => View::Transposed,
        (Cut::Swapped, _) => View::Swapped,
        _ => View::Whole,
    };
    [(name.to_owned(), Cut::Whole)]
        .into_iter()
        .chain(others)
        .map(|(key, cut)| (key, view(cut)))
        .collect()
}

/// A weight's key in the original single files.
pub fn original(architecture: &Architecture, weight: &Weight) -> (String, View) {
    spellings(architecture, weight).swap_remove(1)
}

fn replace(name: &str, pairs: &[(&str, &str)]) -> String {
    pairs.iter().fold(name.into(), |name, (from, to)| name.replace(from, to))
}
