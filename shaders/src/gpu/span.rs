//! Lets one launch work on several tensors through one buffer, as they all lie in the arena.

use cubecl::prelude::*;

use crate::Tensor;

/// The memory from the first of some tensors to the last.
pub struct Span {
    handle: cubecl::server::Handle,
    len: usize,
    address: u64,
}

impl Span {
    /// `None` if they lie in different buffers of the arena, or differ in type. A tensor in Burn's
    /// pools has no address, and is a span only by itself.
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Option<Self> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        if let [only] = tensors[..] {
            let address = only.address().unwrap_or(0);
            return Some(Self { handle: only.handle().clone(), len: only.count(), address });
        }
        let first = tensors.iter().min_by_key(|tensor| tensor.address())?;
        let last = tensors.iter().max_by_key(|tensor| tensor.address())?;
        let slab = first.device().card()?.largest_buffer();
        let dtype = first.dtype();
        let is_one = first.address()? / slab == last.address()? / slab;
        (is_one && tensors.iter().all(|tensor| tensor.dtype() == dtype)).then_some(())?;
        let mut handle = first.handle().clone();
        handle.offset_end = last.handle().offset_end;
        let address = first.address()?;
        let len = last.count();
        let span = Self { handle, len, address };
        Some(Self { len: span.place(last) + len, ..span })
    }

    pub fn arg(&self) -> BufferArg {
        // SAFETY: the handle runs from the start of one tensor to the end of another of its type.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.len) }
    }

    /// The element at which one of its tensors starts.
    pub fn place(&self, tensor: &Tensor) -> usize {
        (tensor.address().unwrap_or(0) - self.address) as usize / tensor.dtype().size()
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
