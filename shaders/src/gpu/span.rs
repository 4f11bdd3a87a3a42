//! Lets one launch work on several tensors through one buffer, as they all lie in the arena.

use cubecl::prelude::*;

use crate::Tensor;

/// The memory from the first of some tensors to the last, and where each one starts in it.
pub struct Span {
    handle: cubecl::server::Handle,
    len: usize,
    /// In elements.
    starts: Vec<usize>,
}

impl Span {
    /// `None` if they lie in different buffers of the arena, or differ in type.
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Option<Self> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        let first = tensors.iter().min_by_key(|own| own.address())?;
        let last = tensors.iter().max_by_key(|own| own.address())?;
        let (slab, dtype) = (first.device().card()?.largest_buffer(), first.dtype());
        let is_one = first.address()? / slab == last.address()? / slab;
        (is_one && tensors.iter().all(|own| own.dtype() == dtype)).then_some(())?;
        let mut handle = first.handle().clone();
        handle.offset_end = last.handle().offset_end;
        let start =
            |own: &Tensor| Some((own.address()? - first.address()?) as usize / dtype.size());
        let starts = tensors.iter().map(|own| start(own)).collect::<Option<_>>()?;
        Some(Self { handle, len: start(last)? + last.count(), starts })
    }

    pub fn arg(&self) -> BufferArg {
        // SAFETY: the handle runs from the start of one tensor to the end of another of its type.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.len) }
    }

    /// The places of elements at `offsets`, one in each tensor.
    pub fn places(&self, offsets: impl IntoIterator<Item = usize>) -> Vec<usize> {
        self.starts.iter().zip(offsets).map(|(start, offset)| start + offset).collect()
    }
}

/// A value for each part of a launch, with zeros up to `len`, so that one kernel serves any number.
pub fn table<T: LaunchArg<RuntimeArg = T> + Default>(
    values: impl IntoIterator<Item = T>,
    len: usize,
) -> SequenceArg<T> {
    let mut table = SequenceArg::new();
    let padded = values.into_iter().chain(std::iter::repeat_with(T::default)).take(len);
    padded.for_each(|value| table.push(value));
    table
}

/// One part's value from a [`table`].
#[cube]
pub fn pick<T: CubePrimitive>(table: &Sequence<T>, part: usize) -> T {
    let mut value = table[0usize];
    #[unroll]
    for other in 1..table.len() {
        value = select(part == other, table[other], value);
    }
    value
}
