//! The command's allocator.
//!
//! The system's own returns large blocks to the kernel at once, and faulting them back in can double
//! the time of a step on the CPU. mimalloc keeps them for a second, in which a plan that streams its
//! weights frees hundreds of megabytes more than `--ram` allows. So it is told when to let go.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering};

use mimalloc::MiMalloc;

/// Smaller blocks are used again too quickly to count.
const MIN_COUNTED_BYTES: usize = 512 << 10;
/// Freed memory is returned once it exceeds this plus a sixteenth of what is in use. A plan allows
/// for twice that share.
const MAX_IDLE_BYTES: usize = 8 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

pub struct Allocator;

fn count_allocation(bytes: usize) {
    if bytes >= MIN_COUNTED_BYTES {
        IN_USE.fetch_add(bytes, Ordering::Relaxed);
    }
}

fn count_free(bytes: usize) {
    if bytes < MIN_COUNTED_BYTES {
        return;
    }
    let in_use = IN_USE.fetch_sub(bytes, Ordering::Relaxed);
    if FREED.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_IDLE_BYTES + in_use / 16 {
        FREED.store(0, Ordering::Relaxed);
        mi_collect(true);
    }
}

// SAFETY: every call goes to mimalloc unchanged, under the caller's promises.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count_allocation(layout.size());
        // SAFETY: see above.
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count_allocation(layout.size());
        // SAFETY: see above.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count_allocation(size);
        // SAFETY: see above.
        let moved = unsafe { MiMalloc.realloc(memory, layout, size) };
        count_free(layout.size());
        moved
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe { MiMalloc.dealloc(memory, layout) };
        count_free(layout.size());
    }
}
