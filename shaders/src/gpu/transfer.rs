//! Copies between the host and a card. Bytes on their way to the card are copied once on the host,
//! into the memory that the card reads them from.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Sender, channel};

use cubecl::bytes::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use cubecl::server::Handle;
use rayon::prelude::*;

use super::card::{driver_error, keep_failure};
use super::cuda::{CopyStream, Cuda};
use super::{Card, FastPath};
use crate::DeviceError;

/// Copies are cut into pieces of this size, which bounds the driver's staging memory.
const PIECE: usize = 16 << 20;
/// Below this size, a second copy costs less than waiting for CubeCL's thread to take the first.
const SMALL: usize = 256 << 10;
/// After queueing this much, uploads wait for the device, so that staging memory cannot pile up.
const BACKLOG: usize = 128 << 20;

/// Which of a card's two streams a copy goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// In order with the kernels.
    Main,
    /// Beside them, where the card has a second stream.
    Async,
}

impl Card {
    pub(crate) fn write(&self, stream: Stream, handle: &Handle, bytes: &[u8]) {
        self.pause();
        if let Some((cuda, copy_stream)) = self.copy_stream(stream) {
            return keep_failure(&self.failure, cuda.upload(copy_stream, handle, bytes));
        }
        for (index, piece) in bytes.chunks(PIECE).enumerate() {
            if self.backlog.fetch_add(piece.len(), Ordering::Relaxed) > BACKLOG {
                keep_failure(&self.failure, self.wait());
            }
            // Copies move whole 32-bit words.
            let size = piece.len().next_multiple_of(4);
            let target = part(handle, index * PIECE, size);
            if size == piece.len() && size >= SMALL {
                self.lend(&target, piece);
            } else {
                let words = [piece, &[0; 3][..size - piece.len()]].concat();
                self.client.write(&target, Bytes::from_bytes_vec(words));
            }
        }
    }

    pub(crate) fn read(
        &self,
        stream: Stream,
        handle: &Handle,
        bytes: &mut [u8],
    ) -> Result<(), DeviceError> {
        self.pause();
        if let Some((cuda, copy_stream)) = self.copy_stream(stream) {
            cuda.download(copy_stream, handle, bytes)?;
            return self.take_failure();
        }
        for (index, piece) in bytes.chunks_mut(PIECE).enumerate() {
            let source = part(handle, index * PIECE, piece.len().next_multiple_of(4));
            let words = self.client.read_one(source).map_err(driver_error)?;
            piece.copy_from_slice(&words[..piece.len()]);
        }
        self.backlog.store(0, Ordering::Relaxed);
        self.take_failure()
    }

    /// Has each stream wait for what the other has been given so far. The host does not wait.
    pub(crate) fn join(&self) {
        self.pause();
        if let Some((cuda, copy_stream)) = self.copy_stream(Stream::Async) {
            keep_failure(&self.failure, cuda.join(copy_stream));
        }
    }

    fn copy_stream(&self, stream: Stream) -> Option<(&Cuda, &CopyStream)> {
        let cuda = self.cuda.as_ref()?;
        (stream == Stream::Async && self.uses(FastPath::Overlap)).then_some(())?;
        Some((cuda, cuda.copy_stream()?))
    }

    /// Has CubeCL's thread read `bytes` where they lie, and returns once it has let go of them.
    fn lend(&self, target: &Handle, bytes: &[u8]) {
        let (_loan, returned) = channel();
        // SAFETY: this function does not return before the loan has been dropped, and a loan that
        // cannot be duplicated or written to holds exactly these bytes.
        let lent = unsafe {
            let loan = BorrowedBytes { bytes: &*(std::ptr::from_ref(bytes) as *const _), _loan };
            Bytes::from_controller(Box::new(loan), bytes.len())
        };
        self.client.write(target, lent);
        // CUDA's server copies at once, and flushing it would also wait for the card.
        let handed = if self.cuda.is_some() { self.client.check([]) } else { self.client.flush() };
        keep_failure(&self.failure, handed.map_err(driver_error));
        returned.recv().ok();
    }
}

/// Borrowed bytes, in the form that CubeCL takes.
struct BorrowedBytes {
    bytes: &'static [MaybeUninit<u8>],
    /// Dropping this tells the lender.
    _loan: Sender<()>,
}

impl AllocationController for BorrowedBytes {
    fn alloc_align(&self) -> usize {
        1
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        Ok(self.bytes)
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        unreachable!("an upload only reads its bytes")
    }

    unsafe fn copy_into(&self, pinned: &mut [u8]) {
        // SAFETY: they were lent as initialized bytes.
        copy(unsafe { self.bytes[..pinned.len()].assume_init_ref() }, pinned);
    }
}

/// On several threads, as one copies at less than half the speed of PCIe 4.
pub(crate) fn copy(from: &[u8], to: &mut [u8]) {
    let parts = to.par_chunks_mut(1 << 20).zip(from.par_chunks(1 << 20));
    parts.for_each(|(to, from)| to.copy_from_slice(from));
}

/// `bytes` bytes of a buffer, from `start` on. A backend may have padded the buffer, and then its
/// handle already ends before its size.
pub(crate) fn part(handle: &Handle, start: usize, bytes: usize) -> Handle {
    let beyond = handle.size_in_used() - (start + bytes) as u64;
    handle.clone().offset_start(start as u64).offset_end(beyond)
}
