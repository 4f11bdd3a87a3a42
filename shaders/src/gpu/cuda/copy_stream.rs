//! A second stream for copies, with a ring of pinned memory that the card reaches by itself.
//!
//! CubeCL's own second streams wait for events on a thread of theirs, which CUDA forbids while a
//! graph is being recorded. Here every call is made between two graphs.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUevent_wait_flags, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};

use crate::gpu::card::locked;
use crate::gpu::transfer::copy;

/// The host fills one slot while the card empties those before it.
const SLOTS: usize = 8;
const SLOT_BYTES: usize = 8 << 20;

pub struct CopyStream {
    stream: Arc<CudaStream>,
    /// The ends of the kernels and of the copies, at the latest join.
    ends: [CudaEvent; 2],
    /// The slot that has been out of use for longest is the first.
    ring: Mutex<Vec<Slot>>,
}

struct Slot {
    memory: *mut u8,
    /// The end of the latest copy through it.
    done: CudaEvent,
}

// SAFETY: a slot owns its memory, which any thread may use.
unsafe impl Send for Slot {}

impl CopyStream {
    pub(super) fn open(context: Arc<CudaContext>) -> Result<Self, DriverError> {
        let slot = |_| {
            let done = context.new_event(None)?;
            let mut memory = std::ptr::null_mut();
            // SAFETY: making the event has made the context this thread's.
            unsafe { sys::cuMemAllocHost_v2(&raw mut memory, SLOT_BYTES) }.result()?;
            Ok(Slot { memory: memory.cast(), done })
        };
        Ok(Self {
            ring: Mutex::new((0..SLOTS).map(slot).collect::<Result<_, DriverError>>()?),
            ends: [context.new_event(None)?, context.new_event(None)?],
            stream: context.new_stream()?,
        })
    }

    /// Returns as soon as `bytes` are in the ring.
    pub(super) fn upload(&self, address: u64, bytes: &[u8]) -> Result<(), DriverError> {
        let ring = &mut *locked(&self.ring);
        for (piece, to) in bytes.chunks(SLOT_BYTES).zip((address..).step_by(SLOT_BYTES)) {
            let pinned = ring[0].free(piece.len())?;
            copy(piece, pinned);
            // SAFETY: the caller has this much memory at the address, and the slot is not touched
            // again before its event.
            unsafe { result::memcpy_htod_async(to, pinned, self.stream.cu_stream()) }?;
            ring[0].done.record(&self.stream)?;
            ring.rotate_left(1);
        }
        Ok(())
    }

    pub(super) fn download(&self, address: u64, bytes: &mut [u8]) -> Result<(), DriverError> {
        let ring = &mut *locked(&self.ring);
        let mut sources = (address..).step_by(SLOT_BYTES);
        for round in bytes.chunks_mut(SLOTS * SLOT_BYTES) {
            for ((slot, piece), from) in
                ring.iter_mut().zip(round.chunks(SLOT_BYTES)).zip(&mut sources)
            {
                let pinned = slot.free(piece.len())?;
                // SAFETY: as in `upload`.
                unsafe { result::memcpy_dtoh_async(pinned, from, self.stream.cu_stream()) }?;
                slot.done.record(&self.stream)?;
            }
            for (slot, piece) in ring.iter_mut().zip(round.chunks_mut(SLOT_BYTES)) {
                copy(slot.free(piece.len())?, piece);
            }
        }
        Ok(())
    }

    /// Has this stream and that of the kernels each wait for what the other has been given.
    pub(super) fn join(&self, kernels: CUstream) -> Result<(), DriverError> {
        let [of_kernels, of_copies] = &self.ends;
        of_copies.record(&self.stream)?;
        // SAFETY: the stream and the events are of one context, and live.
        unsafe {
            result::event::record(of_kernels.cu_event(), kernels)?;
            let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            result::stream::wait_event(kernels, of_copies.cu_event(), flags)?;
        }
        self.stream.wait(of_kernels)
    }

    pub(super) fn wait(&self) -> Result<(), DriverError> {
        self.stream.synchronize()
    }
}

impl Slot {
    /// Its first `len` bytes, once the card has finished with them.
    fn free(&mut self, len: usize) -> Result<&mut [u8], DriverError> {
        self.done.synchronize()?;
        // SAFETY: no piece is longer than a slot.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory, len) })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.done.synchronize().is_ok() {
            // SAFETY: the memory is ours, and no copy is using it.
            unsafe { result::free_host(self.memory.cast()) }.ok();
        }
    }
}
