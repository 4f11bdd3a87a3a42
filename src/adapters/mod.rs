//! The kinds of adapter, each in a file of its own, and the layout of all that a run trains.

mod adapted;
mod algebra;
pub mod base;
mod change;
mod dora;
mod full;
pub mod keys;
mod layout;
mod loha;
mod lokr;
mod lora;
mod module;
mod norms;
mod parameter;
mod svd;
#[cfg(test)]
mod tests;
mod update;

pub use self::change::{Change, Kept, Truncation};
pub use self::full::FullWeights;
pub use self::keys::{Index, ModuleKeys};
pub use self::layout::{Adapters, Dropout, Trainable};
pub use self::module::{AdapterSpec, Module};
pub use self::parameter::{LayerSize, Parameter, Side, transpose};
pub use self::svd::{Dense, Product};
use self::update::Update;
use crate::autograd::{AdapterMaths, Structure, Weight};
use crate::config::{AdapterKind, AdapterOptions, DoraAxis};

/// Every kind. A mix is known by the last of its kinds.
pub static KINDS: &[&dyn Adapter] = &[NORMS, LORA, &loha::Loha, &lokr::Lokr];

pub static LORA: &dyn Adapter = &lora::Lora;
pub static NORMS: &dyn Adapter = &norms::Norms;

/// The kinds that are recognized in a file, so that the refusal can name them.
pub const UNSUPPORTED: &[Unsupported] = &[
    Unsupported { mark: "oft_", name: "OFT", description: "an OFT" },
    Unsupported { mark: ".on_input", name: "iA3", description: "an iA3" },
    Unsupported { mark: ".a1.weight", name: "GLoRA", description: "a GLoRA" },
];

pub struct Unsupported {
    /// What its keys contain.
    pub mark: &'static str,
    pub name: &'static str,
    pub description: &'static str,
}

/// The shape that a file gives a parameter, if it has it.
pub type Shapes<'a> = &'a dyn Fn(&Parameter) -> Option<&'a [usize]>;

/// A kind of adapter: its maths, its parameters, and what files say of it.
pub trait Adapter: AdapterMaths {
    /// Every tensor that a module of this kind may have, but for a DoRA's magnitudes.
    fn all_parameters(&self) -> Vec<&'static Parameter>;

    /// Those of one module, in the order of the flat list.
    fn parameters(&self, structure: Structure) -> Vec<&'static Parameter>;

    /// The structure of a new module. That in `size` is what the settings ask of every kind.
    fn structure(&self, size: LayerSize, _: &AdapterOptions) -> Structure {
        size.structure
    }

    /// The rank and the structure of a file's module, but for its magnitudes, if its shapes tell.
    fn recognize(&self, shapes: Shapes) -> Option<(usize, Structure)>;

    /// Whether a layer of this size can have that structure.
    fn fits(&self, _: LayerSize) -> bool {
        true
    }

    /// Whether the rank, and with it alpha, counts.
    fn has_rank(&self, _: Structure) -> bool {
        true
    }

    /// Whether a module of fused layers can be written as a module for each.
    fn splits(&self) -> bool {
        true
    }

    /// Its `algo` in LyCORIS.
    fn lycoris_name(&self) -> &'static str;

    /// How it changes a matrix or a kernel, if it does.
    fn update(&self) -> Option<&'static dyn Update>;
}

/// For each input, or each output, of a frozen layer, the norm of its weights.
pub type FrozenNorms<'a> = &'a dyn Fn(&Weight, DoraAxis) -> Vec<f32>;

/// The kind that a new adapter is to be.
pub fn asked_for(options: &AdapterOptions) -> &'static dyn Adapter {
    match options.kind {
        AdapterKind::Lora => LORA,
        AdapterKind::Lokr => &lokr::Lokr,
        AdapterKind::Loha => &loha::Loha,
    }
}

/// A module's tensors, in the order of the flat list.
pub fn parameters(kind: &dyn Adapter, structure: Structure) -> Vec<&'static Parameter> {
    kind.parameters(structure).into_iter().chain(structure.dora.map(dora::magnitudes)).collect()
}

/// What people call an adapter with such modules.
pub fn name(modules: impl Iterator<Item = (&'static dyn Adapter, Structure)>) -> &'static str {
    let place = |kind: &dyn Adapter| KINDS.iter().position(|known| known.name() == kind.name());
    let last = modules.max_by_key(|(kind, structure)| (place(*kind), structure.dora.is_some()));
    match last {
        Some((kind, Structure { dora: Some(_), .. })) if kind.name() == LORA.name() => "DoRA",
        Some((kind, _)) => kind.name(),
        None => LORA.name(),
    }
}
