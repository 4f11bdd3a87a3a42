//! Where a stage's frozen weights come from, and in which types.

use lorakiln_shaders::DType;
use lorakiln_shaders::quant::Format;

use super::base::Base;
use super::storage::Storage;
use super::weight::Weight;

/// Where weights come from.
pub trait WeightSource {
    /// How a model that runs in `types` holds the weight.
    fn storage(&self, weight: &Weight, types: Types) -> Storage;
    /// Writes the weight as the bytes of its [`Storage::tensor`].
    fn fill(&self, weight: &Weight, storage: Storage, bytes: &mut [u8]);
    /// Shows `reader` those bytes where they lie, if they need no converting. Returns whether it did.
    fn lend(&self, weight: &Weight, storage: Storage, reader: &mut dyn FnMut(&[u8])) -> bool;
    /// The bytes of the file that filling reads.
    fn bytes_read(&self, weight: &Weight) -> usize;
    /// Starts bringing weights from the disk, without waiting for them.
    fn read_ahead(&self, weights: &[Weight]);

    /// The share that a stage with these weights has of any base LoRAs.
    fn base(&self, _weights: &[Weight]) -> Option<Base> {
        None
    }

    /// Writes the numbers of that share.
    fn fill_base(&self, _weights: &[Weight], _bytes: &mut [u8]) {}
}

/// The types that a model runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Types {
    pub activations: DType,
    /// For each of [`DType::ALL`], whether the device has it.
    pub native: [bool; 3],
    /// What the user wants the denoiser's transformers packed to.
    pub quantize: Option<Format>,
}
