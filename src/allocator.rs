//! The command's allocator.
//!
//! The system's own returns large blocks to the kernel at once, and faulting them back in can double
//! the time of a step on the CPU. mimalloc keeps them for a second, in which a plan that streams its
//! weights frees hundreds of megabytes more than `--ram` allows. So it is told when to let go.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering};

use mimalloc::MiMalloc;

/// Smaller blocks are used again too quickly to count.
const LARGE: usize = 512 << 10;
/// So much may lie idle, and a sixteenth of what is in use. A plan allows for twice that share.
const IDLE: usize = 8 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

pub struct Allocator;

fn taken(bytes: usize) {
    if bytes >= LARGE {
        IN_USE.fetch_add(bytes, Ordering::Relaxed);
    }
}

fn freed(bytes: usize) {
    if bytes < LARGE {
        return;
    }
    let in_use = IN_USE.fetch_sub(bytes, Ordering::Relaxed);
    if FREED.fetch_add(bytes, Ordering::Relaxed) + bytes > IDLE + in_use / 16 {
        FREED.store(0, Ordering::Relaxed);
        mi_collect(true);
    }
}

// SAFETY: every call goes to mimalloc unchanged, under the caller's promises.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        taken(layout.size());
        // SAFETY: see above.
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        taken(layout.size());
        // SAFETY: see above.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        taken(size);
        // SAFETY: see above.
        let moved = unsafe { MiMalloc.realloc(memory, layout, size) };
        freed(layout.size());
        moved
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe { MiMalloc.dealloc(memory, layout) };
        freed(layout.size());
    }
}
