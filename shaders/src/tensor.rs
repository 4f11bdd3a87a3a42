//! A dense array on a device, and the copies between devices.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use cubecl::prelude::BufferArg;
use cubecl::server::Handle;

use crate::device::{Allocation, Runner};
use crate::gpu::Stream;
use crate::profile::Timer;
use crate::{DType, Device, DeviceError};

/// A dense, row-major array. Cloning shares its memory.
#[derive(Clone)]
pub struct Tensor {
    shape: Vec<usize>,
    dtype: DType,
    allocation: Arc<Allocation>,
}

impl Tensor {
    /// A tensor for a kernel to fill. Until then it holds whatever its memory did.
    pub fn empty(device: &Device, shape: &[usize], dtype: DType) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        Self { shape: shape.to_vec(), dtype, allocation: Arc::new(device.allocate(bytes)) }
    }

    pub(crate) fn over(allocation: Allocation, shape: &[usize], dtype: DType) -> Self {
        Self { shape: shape.to_vec(), dtype, allocation: Arc::new(allocation) }
    }

    /// A tensor whose bytes `write` supplies. A dry device never calls it.
    pub fn from_bytes(
        device: &Device,
        shape: &[usize],
        dtype: DType,
        write: impl FnOnce(&mut [u8]),
    ) -> Self {
        let mut tensor = Self::empty(device.host(), shape, dtype);
        device.host().tally(|work| work.bytes_loaded += tensor.byte_size() as f64);
        if !device.is_dry() {
            write(tensor.bytes_mut());
        }
        tensor.to(device)
    }

    pub fn from_values(device: &Device, shape: &[usize], dtype: DType, values: &[f32]) -> Self {
        Self::from_bytes(device, shape, dtype, |bytes| dtype.encode(values, bytes))
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shape, which must have `N` axes.
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        self.shape[..].try_into().expect("the tensor has another number of axes")
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// The product of all axes but the last.
    pub fn rows(&self) -> usize {
        self.shape[..self.shape.len() - 1].iter().product()
    }

    /// The shape with another last axis.
    pub fn shape_with_width(&self, width: usize) -> Vec<usize> {
        [&self.shape[..self.shape.len() - 1], &[width]].concat()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn byte_size(&self) -> usize {
        self.count() * self.dtype.size()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    pub fn reshape(mut self, shape: &[usize]) -> Self {
        assert_eq!(self.count(), shape.iter().product::<usize>(), "{:?} as {shape:?}", self.shape);
        self.shape = shape.to_vec();
        self
    }

    /// This tensor on a GPU or on its host. Reading from a GPU waits for it.
    pub fn to(&self, device: &Device) -> Self {
        if self.device().is(device) {
            return self.clone();
        }
        let mut copy = Self::empty(device, &self.shape, self.dtype);
        if self.device().is_cpu() {
            copy.fill_from_part(self, 0, Stream::Main);
        } else {
            self.download(&mut copy, 0);
        }
        copy
    }

    /// A tensor of `shape` on `device`, from this host tensor's elements at `start` and after.
    pub fn part_to(&self, device: &Device, start: usize, shape: &[usize]) -> Self {
        let mut part = Self::empty(device, shape, self.dtype);
        part.fill_from_part(self, start, Stream::Main);
        part
    }

    /// Writes this tensor into the host tensor `whole`, at element `start`.
    pub fn download(&self, whole: &mut Self, start: usize) {
        self.read_into(whole, start, Stream::Main);
    }

    /// Copies this tensor to the host beside the kernels, none of which may have written to it
    /// since [`Device::join_streams`].
    pub fn download_async(&self) -> Self {
        let mut copy = Self::empty(self.device().host(), &self.shape, self.dtype);
        self.read_into(&mut copy, 0, Stream::Async);
        copy
    }

    /// Starts copying a host tensor into this one.
    ///
    /// Beside the kernels, no queued one may use this memory, and the copy counts as complete only
    /// after [`Device::join_streams`].
    pub fn fill_from(&mut self, source: &Self, stream: Stream) {
        self.fill_from_part(source, 0, stream);
    }

    /// The same from the elements of `source` at `start` and after.
    pub fn fill_from_part(&mut self, source: &Self, start: usize, stream: Stream) {
        let range = self.byte_range(start);
        self.write(|| &source.bytes()[range], stream);
    }

    /// The same from bytes that lie elsewhere, such as in a mapped file.
    pub fn fill_with(&mut self, bytes: &[u8], stream: Stream) {
        assert_eq!(bytes.len().next_multiple_of(self.dtype.size()), self.byte_size());
        self.device().host().tally(|work| work.bytes_loaded += bytes.len() as f64);
        self.write(|| bytes, stream);
    }

    fn read_into(&self, whole: &mut Self, start: usize, stream: Stream) {
        let device = self.device();
        let range = self.byte_range(start);
        let _timer = self.count_transfer("copies to the host", stream);
        device.tally(|work| work.syncs += 1);
        match device.copier() {
            Runner::Cpu => whole.bytes_mut()[range].copy_from_slice(self.bytes()),
            Runner::Gpu(card) => {
                if let Err(error) = card.read(stream, self.handle(), &mut whole.bytes_mut()[range])
                {
                    device.fail(error);
                }
            }
            Runner::Burn | Runner::Idle => {}
        }
    }

    /// A dry device never asks for the bytes.
    fn write<'a>(&mut self, bytes: impl FnOnce() -> &'a [u8], stream: Stream) {
        let device = self.device().clone();
        let _timer = self.count_transfer("copies to the device", stream);
        match device.copier() {
            Runner::Cpu => {
                let bytes = bytes();
                self.bytes_mut()[..bytes.len()].copy_from_slice(bytes)
            }
            Runner::Gpu(card) => card.write(stream, self.handle(), bytes()),
            Runner::Burn | Runner::Idle => {}
        }
    }

    /// The elements, or the failure that makes them worthless. A dry device gives zeros.
    pub fn read(&self) -> Result<Vec<f32>, DeviceError> {
        let copy = self.to(self.device().host());
        self.device().status()?;
        Ok(if self.device().is_dry() {
            vec![0.0; self.count()]
        } else {
            copy.values().into_owned()
        })
    }

    /// The elements of a tensor on a real CPU, as f32.
    pub fn values(&self) -> Cow<'_, [f32]> {
        if self.dtype == DType::F32 {
            return Cow::Borrowed(cast_slice(self.bytes()));
        }
        let mut values = vec![0.0; self.count()];
        self.dtype.decode(self.bytes(), &mut values);
        Cow::Owned(values)
    }

    /// Lets a CPU kernel change the elements, as f32.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut [f32])) {
        if self.dtype == DType::F32 {
            return change(cast_slice_mut(self.bytes_mut()));
        }
        let mut values = self.values().into_owned();
        change(&mut values);
        self.dtype.encode(&values, self.bytes_mut());
    }

    /// Lets a CPU kernel add to elements that start as zeros.
    pub(crate) fn sum_into(&mut self, add: impl FnOnce(&mut [f32])) {
        self.bytes_mut().fill(0);
        self.update(add);
    }

    pub(crate) fn empty_like(&self) -> Self {
        Self::empty(self.device(), &self.shape, self.dtype)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        let Allocation { words, borrowed, .. } = &*self.allocation;
        &borrowed.as_ref().map_or(cast_slice(words), |bytes| &bytes[..])[..self.byte_size()]
    }

    /// Whether anything else reads its memory, so that it may not be written to.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.allocation) > 1 || self.allocation.borrowed.is_some()
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let size = self.byte_size();
        let allocation =
            Arc::get_mut(&mut self.allocation).expect("only a tensor's one owner writes to it");
        &mut cast_slice_mut(&mut allocation.words)[..size]
    }

    /// This tensor as the argument of a GPU kernel.
    pub(crate) fn arg(&self) -> BufferArg {
        // SAFETY: the handle covers `count` elements of the tensor's type.
        unsafe { BufferArg::from_raw_parts(self.handle().clone(), self.count()) }
    }

    /// An optional argument. Where it is missing this tensor fills its place, and is not read.
    pub(crate) fn arg_of(&self, optional: Option<&Self>) -> BufferArg {
        // SAFETY: a binding must hold one element of any type. The arena rounds every tensor up to
        // more than that.
        let stand_in = || unsafe { BufferArg::from_raw_parts(self.allocation.first_bytes(), 1) };
        optional.map_or_else(stand_in, Self::arg)
    }

    pub(crate) fn address(&self) -> Option<u64> {
        self.allocation.address
    }

    pub(crate) fn handle(&self) -> &Handle {
        self.allocation.handle.as_ref().expect("every tensor on a sound GPU has memory")
    }

    fn byte_range(&self, start: usize) -> Range<usize> {
        start * self.dtype.size()..start * self.dtype.size() + self.byte_size()
    }

    fn count_transfer(&self, name: &'static str, stream: Stream) -> Option<Timer> {
        self.device().tally(|work| match stream {
            Stream::Main => work.bytes_copied += self.byte_size() as f64,
            Stream::Async => work.bytes_copied_async += self.byte_size() as f64,
        });
        self.device().is_profiled().then(|| Timer::of_copy(self.device(), name, self.byte_size()))
    }
}
