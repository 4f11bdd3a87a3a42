//! Passes tensors, and parts of them, between this crate and Burn.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Flex, TensorMetadata};
use burn::tensor::{DType as PlainType, TensorData};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::bytes::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use cubecl::server::Handle;

use super::Plain;
use crate::arena::ALIGNMENT;
use crate::gpu::part;
use crate::layout::{self, Block};
use crate::{Card, DType, Device, Tensor};

/// `rows` runs of `len` elements in a tensor, `pitch` apart.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub start: usize,
    pub rows: usize,
    pub len: usize,
    pub pitch: usize,
}

impl Region {
    /// A box within a tensor of `dims`. It spans one place of the first axis, or all of the second.
    pub fn within([_, b, c]: [usize; 3], [first, second, third]: &[Range<usize>; 3]) -> Self {
        assert!(first.len() == 1 || second.len() == b);
        let start = (first.start * b + second.start) * c + third.start;
        Self { start, rows: first.len() * second.len(), len: third.len(), pitch: c }
    }

    pub fn all(x: &Tensor) -> Self {
        Self { start: 0, rows: 1, len: x.count(), pitch: x.count() }
    }

    fn count(self) -> usize {
        self.rows * self.len
    }

    /// The same elements in as few runs as they can be.
    fn merged(self) -> Self {
        let len = self.count();
        if self.rows == 1 || self.len == self.pitch {
            Self { rows: 1, len, pitch: len, ..self }
        } else {
            self
        }
    }

    fn runs(self, dtype: DType) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.rows).map(move |row| self.start + row * self.pitch);
        starts.map(move |start| start * dtype.size()..(start + self.len) * dtype.size())
    }
}

/// A backend whose tensors can share their memory with this crate's.
pub trait Bridge: Backend {
    /// `device` is the [pooled](Device::pooled) one.
    fn import(x: FloatTensor<Self>, device: &Device) -> Tensor;

    /// A tensor of the arena must outlive the result, and all that Burn makes of it without a copy.
    fn export(x: Tensor) -> FloatTensor<Self>;
}

impl Bridge for Flex {
    fn import(x: FlexTensor, device: &Device) -> Tensor {
        let x = x.to_contiguous();
        Tensor::over(device.borrow(None, Some(x.data_arc())), &x.shape(), stored_type(x.dtype()))
    }

    fn export(x: Tensor) -> FlexTensor {
        let shape = x.shape().to_vec();
        let dtype = plain_type(x.dtype());
        let len = x.byte_size();
        // SAFETY: the controller has exactly these bytes, and they are initialized.
        let bytes = unsafe { Bytes::from_controller(Box::new(SharedTensor(x)), len) };
        FlexTensor::from_data(TensorData::from_bytes(bytes, shape, dtype))
    }
}

impl Bridge for CubeBackend {
    fn import(x: CubeTensor, device: &Device) -> Tensor {
        let x = into_contiguous(x);
        let dtype = stored_type(x.dtype);
        let bytes = (x.shape().num_elements() * dtype.size()).next_multiple_of(4);
        let handle = part(&x.handle, 0, bytes.min(x.handle.size_in_used() as usize));
        Tensor::over(device.borrow(Some(handle), None), &x.shape(), dtype)
    }

    fn export(x: Tensor) -> CubeTensor {
        let card = x.device().card().expect("only a GPU's tensors are CubeCL's");
        on_card(card, x.handle().clone(), x.shape(), x.dtype())
    }
}

/// All of `x` as Burn's, in its own type and without a copy. See [`Bridge::export`].
pub fn view<const D: usize>(x: &Tensor, shape: [usize; D]) -> Plain<D> {
    let x = x.clone().reshape(&shape);
    match x.device().is_cpu() {
        true => Plain::from_primitive::<Flex>(Flex::export(x)),
        false => Plain::from_primitive::<CubeBackend>(CubeBackend::export(x)),
    }
}

pub fn zeros<const D: usize>(device: &Device, shape: [usize; D], dtype: DType) -> Plain<D> {
    Plain::zeros(shape, (&device.for_burn(), plain_type(dtype)))
}

/// The reverse of [`view`], for a tensor without a gradient on `device`'s card or on the CPU.
pub fn adopt<const D: usize>(x: Plain<D>, device: &Device) -> Tensor {
    let misplaced = "the tensor is on this device";
    match device.is_cpu() {
        true => Flex::import(x.try_into_primitive::<Flex>().expect(misplaced), device.pooled()),
        false => {
            let x = x.try_into_primitive::<CubeBackend>().expect(misplaced);
            CubeBackend::import(x, device.pooled())
        }
    }
}

/// Part of `x` in f32, as [rows, len].
pub fn read(x: &Tensor, region: Region) -> Plain<2> {
    if !x.device().is_cpu() {
        return read_as_stored(x, region).cast(PlainType::F32);
    }
    let mut values = vec![0.0; region.count()];
    let merged = region.merged();
    for (run, values) in merged.runs(x.dtype()).zip(values.chunks_mut(merged.len)) {
        x.dtype().decode(&x.bytes()[run], values);
    }
    let data = TensorData::new(values, [region.rows, region.len]);
    Plain::from_primitive::<Flex>(FlexTensor::from_data(data))
}

/// The same in its own type, on a GPU.
pub fn read_as_stored(x: &Tensor, region: Region) -> Plain<2> {
    let card = x.device().card().expect("only a GPU computes in narrow types");
    let shape = [region.rows, region.len];
    let Region { start, rows, len, pitch } = region.merged();
    let first_byte = start * x.dtype().size();
    // A binding can start only at an aligned address.
    if rows == 1 && first_byte.is_multiple_of(ALIGNMENT as usize) {
        let handle = part(x.handle(), first_byte, (len * x.dtype().size()).next_multiple_of(4));
        return Plain::from_primitive::<CubeBackend>(on_card(card, handle, &shape, x.dtype()));
    }
    let copy = Tensor::empty(x.device().pooled(), &shape, x.dtype());
    let block = Block { rows, len, source: (start, pitch), target: (0, len) };
    layout::copy_singly(card, x, &copy, block);
    view(&copy, shape)
}

/// A tensor that pieces of work write to, on any thread.
pub struct Target<'a>(Mutex<&'a mut Tensor>);

impl<'a> Target<'a> {
    pub fn of(tensor: &'a mut Tensor) -> Self {
        Self(Mutex::new(tensor))
    }

    pub fn read(&self, region: Region) -> Plain<2> {
        read(&self.0.lock().unwrap_or_else(PoisonError::into_inner), region)
    }

    /// `values` has the region's elements in their order, in any shape and type.
    pub fn write<const D: usize>(&self, region: Region, values: Plain<D>) {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let device = lock().device().clone();
        let dtype = lock().dtype();
        let region = region.merged();
        let Some(card) = device.card() else {
            let values = adopt(values, &device);
            assert_eq!(values.count(), region.count());
            let values = values.values();
            let mut tensor = lock();
            let bytes = tensor.bytes_mut();
            for (run, values) in region.runs(dtype).zip(values.chunks(region.len)) {
                dtype.encode(values, &mut bytes[run]);
            }
            return;
        };
        let values = adopt(values.cast(plain_type(dtype)), &device);
        assert_eq!(values.count(), region.count());
        let Region { start, rows, len, pitch } = region;
        let block = Block { rows, len, source: (0, len), target: (start, pitch) };
        layout::copy_singly(card, &values, &lock(), block);
    }
}

/// Fills `out` from `values`, on all of the CPU's threads where their types agree.
pub fn fill<const D: usize>(out: &mut Tensor, values: Plain<D>) {
    if out.device().is_cpu() && values.dtype() == plain_type(out.dtype()) {
        let values = adopt(values, out.device());
        return crate::gpu::copy_bytes(values.bytes(), out.bytes_mut());
    }
    let region = Region::all(out);
    Target::of(out).write(region, values);
}

impl Device {
    /// The same card, or the CPU, as Burn knows it.
    pub fn for_burn(&self) -> burn::tensor::Device {
        let of_card = |card: &Card| burn::tensor::Device::new(card.cube_device());
        self.card().map_or_else(burn::tensor::Device::flex, of_card)
    }
}

fn on_card(card: &Card, handle: Handle, shape: &[usize], dtype: DType) -> CubeTensor {
    let client = card.client.clone();
    CubeTensor::new_contiguous(
        client,
        card.cube_device(),
        shape.to_vec().into(),
        handle,
        plain_type(dtype),
    )
}

fn plain_type(dtype: DType) -> PlainType {
    match dtype {
        DType::F32 => PlainType::F32,
        DType::F16 => PlainType::F16,
        DType::BF16 => PlainType::BF16,
    }
}

fn stored_type(dtype: PlainType) -> DType {
    let found = DType::ALL.into_iter().find(|stored| plain_type(*stored) == dtype);
    found.expect("plain work is in f32, f16 or bf16")
}

/// A tensor on the CPU, as memory that Burn's CPU backend can hold.
struct SharedTensor(Tensor);

impl AllocationController for SharedTensor {
    fn alloc_align(&self) -> usize {
        align_of::<u32>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: initialized bytes may be read as bytes that may not be.
        Ok(unsafe { &*(std::ptr::from_ref(self.0.bytes()) as *const _) })
    }

    /// Burn works in place where it has the only tensor over this memory, and knows nothing of ours.
    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        if self.0.is_shared() {
            let mut own = Tensor::empty(self.0.device().pooled(), self.0.shape(), self.0.dtype());
            own.bytes_mut().copy_from_slice(self.0.bytes());
            self.0 = own;
        }
        // SAFETY: the caller promises to leave initialized bytes initialized.
        Ok(unsafe { &mut *(std::ptr::from_mut(self.0.bytes_mut()) as *mut _) })
    }
}
