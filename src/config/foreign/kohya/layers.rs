//! The linear layers that musubi's and kohya's regular expressions choose among, by their names there.

use crate::config::foreign::family::Family;

/// Blocks that are alike: their name, their number in the largest model, and the layers of each.
type Stack = (&'static str, usize, &'static str);

const Z_IMAGE: &str = "attention.to_q attention.to_k attention.to_v attention.to_out.0
    feed_forward.w1 feed_forward.w2 feed_forward.w3 adaLN_modulation.0";
const KLEIN_DOUBLE: &str =
    "img_attn.qkv img_attn.proj img_mlp.0 img_mlp.2 txt_attn.qkv txt_attn.proj txt_mlp.0 txt_mlp.2";
const KREA: &str = "attn.wq attn.wk attn.wv attn.wo attn.gate mlp.gate mlp.up mlp.down";
const KREA_ENDS: &str =
    "first tmlp.0 tmlp.2 tproj.1 txtmlp.1 txtmlp.3 txtfusion.projector last.linear";
const ANIMA: &str = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.output_proj
    cross_attn.q_proj cross_attn.k_proj cross_attn.v_proj cross_attn.output_proj mlp.layer1 mlp.layer2
    adaln_modulation_self_attn.1 adaln_modulation_self_attn.2 adaln_modulation_cross_attn.1
    adaln_modulation_cross_attn.2 adaln_modulation_mlp.1 adaln_modulation_mlp.2";
const ANIMA_ENDS: &str = "x_embedder.proj.1 t_embedder.1.linear_1 t_embedder.1.linear_2
    final_layer.linear final_layer.adaln_modulation.1 final_layer.adaln_modulation.2";

pub struct Layer {
    pub name: String,
    /// Patterns for a group of layers that hold it, from the widest to its own.
    patterns: Vec<String>,
}

/// It is empty for a family whose layers are not chosen in this way.
pub fn of(family: Family) -> Vec<Layer> {
    let (stacks, ends): (&[Stack], _) = match family {
        Family::ZImage => (
            &[
                ("layers", 30, Z_IMAGE),
                ("noise_refiner", 2, Z_IMAGE),
                ("context_refiner", 2, Z_IMAGE),
            ],
            "",
        ),
        Family::Klein4b | Family::Klein9b => {
            (&[("double_blocks", 8, KLEIN_DOUBLE), ("single_blocks", 24, "linear1 linear2")], "")
        }
        Family::Kontext => (
            &[
                ("double_blocks", 19, KLEIN_DOUBLE),
                ("double_blocks", 19, "img_mod.lin txt_mod.lin"),
                ("single_blocks", 38, "linear1 linear2 modulation.lin"),
            ],
            "",
        ),
        Family::Krea2 => (
            &[
                ("blocks", 28, KREA),
                ("txtfusion.layerwise_blocks", 2, KREA),
                ("txtfusion.refiner_blocks", 2, KREA),
            ],
            KREA_ENDS,
        ),
        Family::Anima => (&[("blocks", 28, ANIMA)], ANIMA_ENDS),
        Family::StableDiffusion | Family::Flux | Family::Chroma => (&[], ""),
    };

    let end = |name: &str| Layer { name: name.into(), patterns: vec![format!("^{name}.")] };
    let mut layers = Vec::from_iter(ends.split_whitespace().map(end));
    for (stack, blocks, names) in stacks {
        for (block, name) in
            (0..*blocks).flat_map(|block| names.split_whitespace().map(move |name| (block, name)))
        {
            let whole = format!("{stack}.{block}.{name}");
            let patterns = vec![
                format!("^{stack}."),
                format!(".{name}."),
                format!("^{stack}.{block}."),
                format!("^{whole}."),
            ];
            layers.push(Layer { name: whole, patterns });
        }
    }
    layers
}

/// A few patterns that hold the chosen layers and no other.
pub fn patterns(layers: &[Layer], is_chosen: impl Fn(&str) -> bool) -> Vec<String> {
    let (chosen, others): (Vec<_>, Vec<_>) =
        layers.iter().partition(|layer| is_chosen(&layer.name));
    let too_wide =
        std::collections::BTreeSet::from_iter(others.iter().flat_map(|layer| &layer.patterns));
    let mut patterns = Vec::new();
    for layer in chosen {
        if !layer.patterns.iter().any(|pattern| patterns.contains(pattern)) {
            patterns
                .extend(layer.patterns.iter().find(|pattern| !too_wide.contains(pattern)).cloned());
        }
    }
    patterns
}
