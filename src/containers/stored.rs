//! One tensor in a mapped file.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use lorakiln_shaders::DType;
use memmap2::Mmap;

use super::{Kind, Place};
use crate::system;

/// Which part of a file's tensor a weight is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Whole,
    /// Some of the `total` rows of a fused layer.
    Rows {
        start: usize,
        len: usize,
        total: usize,
    },
    Transposed,
    /// The second half of its rows, and then the first.
    Swapped,
}

impl View {
    /// One of three fused layers of `rows` rows each, such as queries, keys and values.
    pub fn third(index: usize, rows: usize) -> Self {
        Self::Rows { start: index * rows, len: rows, total: 3 * rows }
    }
}

/// A tensor of numbers.
#[derive(Clone)]
pub struct StoredTensor {
    pub kind: Kind,
    pub shape: Vec<usize>,
    /// What the written values are to be multiplied by.
    pub scale: f32,
    map: Arc<Mmap>,
    range: Range<usize>,
    strides: Option<Vec<usize>>,
    swapped: bool,
}

impl StoredTensor {
    pub(super) fn new(
        map: Arc<Mmap>,
        Place { kind, shape, range, strides }: Place,
        scale: f32,
    ) -> Self {
        Self { kind, shape, scale, map, range, strides, swapped: false }
    }

    /// `None` if the tensor has another shape than the view needs, or blocks that it would cut.
    pub fn viewed(mut self, view: View) -> Option<Self> {
        match view {
            View::Whole => {}
            View::Rows { start, len, total } => {
                self.shape.first().filter(|rows| **rows == total)?;
                let row = self.kind.bytes(self.all_strides()[0])?;
                self.range.start += start * row;
                if self.strides.is_none() {
                    self.range.end = self.range.start + len * row;
                }
                self.shape[0] = len;
            }
            View::Transposed => {
                (self.shape.len() == 2 && self.kind.block().0 == 1).then_some(())?;
                self.strides = Some(self.all_strides().into_iter().rev().collect());
                self.shape.reverse();
            }
            View::Swapped => {
                self.shape.first().filter(|rows| rows.is_multiple_of(2))?;
                self.swapped = self.kind.bytes(self.count() / 2).is_some().then_some(true)?;
            }
        }
        Some(self)
    }

    /// Of a video's kernel, [O, I, frames, height, width], the slice that meets a lone frame. Any
    /// other tensor stays as it is.
    pub fn last_frame(mut self) -> Option<Self> {
        let [_, _, frames @ (1..), _, _] = self.shape[..] else { return Some(self) };
        (self.kind.block().0 == 1).then_some(())?;
        let mut strides = self.all_strides();
        self.range.start += self.kind.bytes((frames - 1) * strides.remove(2))?;
        self.shape.remove(2);
        Some(Self { strides: Some(strides), ..self })
    }

    /// A kernel of twice the inputs, with each half at half the strength.
    pub fn doubled(mut self) -> Self {
        let mut strides = self.all_strides();
        strides.insert(1, 0);
        self.shape.insert(1, 2);
        Self { strides: Some(strides), scale: 0.5 * self.scale, ..self }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many of the file's bytes it spans.
    pub fn span(&self) -> usize {
        self.range.len()
    }

    /// Its bytes, dense and row-major.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        let all = &self.map[self.range.clone()];
        let size = self.kind.block().1;
        let mut bytes = match &self.strides {
            None => Cow::Borrowed(all),
            Some(strides) => {
                // The last axes are often dense, and are then copied together.
                let mut run = 1;
                let mut axes = Vec::from_iter(self.shape.iter().zip(strides));
                while let Some((side, _)) =
                    axes.pop_if(|(side, stride)| **stride == run && **side > 0)
                {
                    run *= side;
                }
                let mut dense = Vec::with_capacity(self.count() * size);
                for index in 0..self.count() / run {
                    let (_, at) =
                        axes.iter().rev().fold((index, 0), |(rest, at), (side, stride)| {
                            (rest / *side, at + rest % *side * *stride)
                        });
                    dense.extend_from_slice(&all[at * size..][..run * size]);
                }
                Cow::Owned(dense)
            }
        };
        if self.swapped {
            let half = bytes.len() / 2;
            bytes.to_mut().rotate_left(half);
        }
        bytes
    }

    pub fn values(&self) -> Vec<f32> {
        self.decode(&self.bytes())
    }

    /// The values in whole blocks of its [`Self::bytes`].
    pub fn decode(&self, bytes: &[u8]) -> Vec<f32> {
        let scaled =
            |values: Vec<f32>| values.into_iter().map(|value| value * self.scale).collect();
        match self.kind {
            Kind::Float(dtype) if self.scale == 1.0 => decode_unaligned(dtype, bytes),
            Kind::Float(dtype) => scaled(decode_unaligned(dtype, bytes)),
            Kind::Converted(converted) => scaled(converted.decode(bytes)),
            Kind::Packed(format) => {
                let (count, size) = format.block();
                let mut values = vec![0.0; bytes.len() / size * count];
                format.decode(bytes, self.scale, &mut values);
                values
            }
            Kind::Other(_) => unreachable!("only tensors of numbers are handed out"),
        }
    }

    /// Some rows of a matrix, one after another.
    pub fn rows(&self, rows: impl IntoIterator<Item = usize>) -> Vec<f32> {
        let bytes = self.bytes();
        let width = self.shape[1];
        let (count, size) = self.kind.block();
        let row = |row: usize| {
            let blocks = row * width / count..((row + 1) * width).div_ceil(count);
            let values = self.decode(&bytes[blocks.start * size..blocks.end * size]);
            values.into_iter().skip(row * width % count).take(width)
        };
        let values = rows.into_iter().flat_map(row).collect();
        self.release();
        values
    }

    /// Stops the pages that were read from counting as this process's memory.
    pub fn release(&self) {
        // The system maps a page's neighbours with it, and those of other tensors must go too.
        let start = self.range.start.saturating_sub(MAX_FAULT_BYTES);
        let end = self.range.end + MAX_FAULT_BYTES;
        system::release_pages(&self.map, start..end.min(self.map.len()));
    }

    fn all_strides(&self) -> Vec<usize> {
        let dense =
            || (1..=self.shape.len()).map(|axis| self.shape[axis..].iter().product()).collect();
        self.strides.clone().unwrap_or_else(dense)
    }
}

/// The most that one page fault maps.
const MAX_FAULT_BYTES: usize = 2 << 20;

/// Has the system read tensors into its own cache, which is no part of this process's memory.
pub fn read_ahead(tensors: Vec<StoredTensor>) {
    let advise = move || {
        tensors.into_iter().for_each(|tensor| system::read_pages_ahead(&tensor.map, tensor.range))
    };
    // Without the thread, the pages are simply read when they are needed.
    std::thread::Builder::new().spawn(advise).ok();
}

/// Decodes bytes that need not be aligned, as those in a file need not be.
pub fn decode_unaligned(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut words = vec![0u32; bytes.len().div_ceil(4)];
    let aligned = &mut cast_slice_mut(&mut words)[..bytes.len()];
    aligned.copy_from_slice(bytes);
    let mut values = vec![0.0; bytes.len() / dtype.size()];
    dtype.decode(aligned, &mut values);
    values
}
