//! Checks of how work and memory reach a card, rather than of any one kernel.

use super::trial::{Fault, Trial};
use crate::arena::ALIGNMENT;
use crate::matmul::{Matmul, Matrix};
use crate::{DType, Device, DeviceError, GraphCache, Stream, Tensor, pointwise};

/// Proves that tensors at both ends of each of the arena's buffers have all their bytes and no
/// other's. The arena's size differs from run to run, so no pass of this is remembered.
///
/// The device holds no tensors yet.
pub fn verify_arena(device: &Device) -> Result<(), Fault> {
    let Some(card) = device.card().filter(|card| !card.is_compile_only()) else { return Ok(()) };
    let kernel = "the arena";
    let slab = card.largest_buffer();
    let reserved = device.reserved();
    let mut tensors = Vec::new();
    let words = ALIGNMENT as usize / 4;
    for start in (0..reserved).step_by(slab as usize) {
        let blocks = (slab.min(reserved - start) / ALIGNMENT) as usize;
        let sizes = if blocks > 3 { vec![1, blocks - 3, 1, 1] } else { vec![1; blocks] };
        tensors.extend(
            sizes.into_iter().map(|size| Tensor::empty(device, &[size * words], DType::F32)),
        );
    }
    let failed = |error| Fault::Failed { kernel, error };
    device.status().map_err(failed)?;
    let pattern =
        |index: usize| Vec::from_iter((0..words).map(|word| (index * words + word) as f32));
    // A kernel takes a buffer's length from its handle.
    let mut is_sound =
        tensors.iter().all(|tensor| tensor.handle().size_in_used() == tensor.byte_size() as u64);
    tensors.retain(|tensor| tensor.count() == words);
    for (index, tensor) in tensors.iter_mut().enumerate() {
        tensor.fill_with(bytemuck::cast_slice(&pattern(index)), Stream::Main);
    }
    for (index, tensor) in tensors.iter().enumerate() {
        is_sound &= tensor.read().map_err(failed)? == pattern(index);
    }
    let error = DeviceError::Driver("its tensors do not keep what is written to them".into());
    if is_sound { Ok(()) } else { Err(failed(error)) }
}

impl Trial<'_> {
    /// Work that is seen, recorded and then replayed twice, each time on new values. A copy in its
    /// middle cuts it into two graphs.
    pub fn replay(&self) -> Result<(), Fault> {
        let replays = GraphCache::default();
        let mut sums = [self.device, self.device.host()]
            .map(|device| pointwise::zeros(device, &[9, 9], DType::F32));
        for _ in 0..4 {
            let [x, y] = [(); 2].map(|()| self.random(&[9, 40], self.dtype));
            let work = |x: &Tensor, sum: &mut Tensor| {
                let doubled = pointwise::add(x, x);
                let y = y.to(x.device());
                Matmul::new(Matrix::of(&doubled), Matrix::of(&y).t()).add_to(sum, 0);
                pointwise::add(&doubled, &y)
            };
            let [ours, plain] = &mut sums;
            let there = x.to(self.device);
            let out = replays.run(self.device, vec![there.clone()], || work(&there, ours));
            self.compare_values("a replayed result", &out, &work(&x, plain).values())?;
        }
        self.compare_values("a replayed sum", &sums[0], &sums[1].values())
    }

    /// Streams values in and results out as a pass does, through memory that is used again and again.
    pub fn overlap(&self) -> Result<(), Fault> {
        let inputs = [(); 4].map(|()| self.random(&[300, 200], self.dtype));
        let mut slot = inputs[0].to(self.device);
        for (now, next) in inputs.iter().zip(inputs.iter().cycle().skip(1)) {
            self.device.join_streams();
            let mut ahead = slot.empty_like();
            let out = pointwise::add(&slot, &slot);
            ahead.fill_from(next, Stream::Async);
            slot = ahead;
            self.device.join_streams();
            let back = out.download_async();
            self.device.status().map_err(|error| Fault::Failed { kernel: "a copy", error })?;
            self.compare_values(
                "a copy beside the kernels",
                &back,
                &pointwise::add(now, now).values(),
            )?;
        }
        Ok(())
    }
}
