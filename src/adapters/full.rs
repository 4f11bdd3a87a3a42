//! The weights that a full fine-tune trains, and where their numbers lie in one flat list.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use lorakiln_shaders::DType;

use crate::autograd::Weight;

/// Each weight lies as a device holds it. For a LoRA this is empty.
#[derive(Clone, Debug, Default)]
pub struct FullWeights {
    /// In the order of the list.
    pub weights: Vec<(Weight, Range<usize>)>,
    /// Whether the list of values has two bf16 numbers in each word. A gradient never has.
    pub is_bf16: bool,
    places: HashMap<Weight, usize>,
}

impl FullWeights {
    pub fn new(weights: impl IntoIterator<Item = Weight>, is_bf16: bool) -> Self {
        let mut full = Self { is_bf16, ..Self::default() };
        for weight in weights {
            let range = full.len()..full.len() + weight.form.count();
            full.places.insert(weight.clone(), full.weights.len());
            full.weights.push((weight, range));
        }
        full
    }

    pub fn len(&self) -> usize {
        self.weights.last().map_or(0, |(_, range)| range.end)
    }

    pub fn is_empty(&self) -> bool {
        self.weights.is_empty()
    }

    /// Where a weight lies, if it is trained.
    pub fn range(&self, weight: &Weight) -> Option<Range<usize>> {
        self.places.get(weight).map(|place| self.weights[*place].1.clone())
    }

    /// The numbers in the largest weight.
    pub fn largest(&self) -> usize {
        self.weights.iter().map(|(_, range)| range.len()).max().unwrap_or(0)
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        if self.is_bf16 { DType::BF16 } else { DType::F32 }
    }

    /// Where the numbers of `range` lie among the bytes of the values.
    pub fn byte_range(&self, range: Range<usize>) -> Range<usize> {
        range.start * self.dtype().size()..range.end * self.dtype().size()
    }

    pub fn bytes<'a>(&self, values: &'a [f32], range: Range<usize>) -> &'a [u8] {
        &bytemuck::cast_slice(values)[self.byte_range(range)]
    }

    /// The numbers of `range`.
    pub fn read<'a>(&self, values: &'a [f32], range: Range<usize>) -> Cow<'a, [f32]> {
        if !self.is_bf16 {
            return Cow::Borrowed(&values[range]);
        }
        let mut in_f32 = vec![0.0; range.len()];
        DType::BF16.decode(self.bytes(values, range), &mut in_f32);
        Cow::Owned(in_f32)
    }
}
