//! The kinds of adapter, each in a file of its own, and the layout of all that a run trains.

mod dora;
mod full;
pub mod keys;
mod layout;
mod lora;
mod parameter;

pub use self::full::FullWeights;
pub use self::keys::{Index, ModuleKeys};
pub use self::layout::{AdapterSpec, Adapters, Dropout, Module, Trainable};
pub use self::parameter::{Parameter, Side, transpose};
use crate::autograd::{AdapterMaths, Slot, Weight};
use crate::config::AdapterOptions;
use crate::error::Result;

/// Every kind. One that extends another comes after it.
pub static KINDS: &[&dyn Adapter] = &[&lora::Lora, &dora::Dora];

/// The kinds that are recognized in a file, so that the refusal can name them.
pub const UNSUPPORTED: &[Unsupported] = &[
    Unsupported { mark: "hada_", name: "LoHa", description: "a LoHa" },
    Unsupported { mark: "lokr_", name: "LoKr", description: "a LoKr" },
    Unsupported { mark: "oft_", name: "OFT", description: "an OFT" },
    Unsupported { mark: "lora_mid", name: "Tucker LoCon", description: "a Tucker decomposition" },
];

pub struct Unsupported {
    /// What its keys contain.
    pub mark: &'static str,
    pub name: &'static str,
    pub description: &'static str,
}

/// A kind of adapter: its maths, its parameters, and what files say of it.
pub trait Adapter: AdapterMaths {
    /// A module's tensors, in the order of the flat list. The first one's first axis is the rank.
    fn parameters(&self) -> &'static [&'static Parameter];

    /// Whether the settings ask for this kind. Of several that are asked for, the last is taken.
    fn is_asked_for(&self, options: &AdapterOptions) -> bool;

    /// Whether layers that the original files fuse may share one module.
    fn fuses(&self) -> bool;

    /// Gives a module, in a flat list of zeros, the values with which it changes nothing.
    fn initialize(&self, module: &Module, values: &mut [f32], seed: u64, base: ColumnNorms);

    /// Multiplies its change to the weight, for drawing.
    fn scale_change(&self, slot: &mut Slot, strength: f32);

    /// Refuses the settings that this kind cannot honour.
    fn check(&self, _options: &AdapterOptions) -> Result {
        Ok(())
    }

    /// Why a file's tensor of this `shape` is a variant that is not supported, and the remedy.
    fn refusal(
        &self,
        _module: &Module,
        _parameter: &Parameter,
        _shape: &[usize],
    ) -> Option<(String, &'static str)> {
        None
    }

    /// The network module and its arguments with which kohya's trainer would make this kind, unless
    /// that is its usual module for the family.
    fn kohya_network(&self) -> Option<(&'static str, serde_json::Value)> {
        None
    }
}

/// For each input of a frozen layer, the norm of its weights.
pub type ColumnNorms<'a> = &'a dyn Fn(&Weight) -> Vec<f32>;

/// The kind that a new adapter is to be.
pub fn asked_for(options: &AdapterOptions) -> &'static dyn Adapter {
    *KINDS.iter().rfind(|kind| kind.is_asked_for(options)).expect("a plain LoRA always is")
}

/// The name for an adapter whose modules are of these kinds: that of the one that extends the rest.
pub fn overall(kinds: impl Iterator<Item = &'static dyn Adapter>) -> &'static dyn Adapter {
    let place = |kind: &&dyn Adapter| KINDS.iter().position(|known| known.name() == kind.name());
    kinds.max_by_key(place).unwrap_or(KINDS[0])
}
