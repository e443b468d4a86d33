//! Giving fuser's request buffers their memory before the first request.
//!
//! The kernel copies a request into a buffer page by page. If a page has to be faulted in while the server is being
//! killed, the copy fails, and the caller gets `EIO` before any other server could answer. fuser shows its buffers to
//! nobody but the allocator, so that is where they are touched.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::buffer::populate;

/// The size of fuser's buffers, by which the allocator recognises them.
const BUFFER_BYTES: usize = (16 << 20) + 4096;
/// Room for any request but a write.
const SMALL_BYTES: usize = 128 << 10;

static TO_TOUCH: AtomicUsize = AtomicUsize::new(0);
static TOUCHED_BUFFERS: AtomicUsize = AtomicUsize::new(0);

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: each call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        unsafe { System.dealloc(memory, layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let memory = unsafe { System.alloc_zeroed(layout) };
        if layout.size() == BUFFER_BYTES && !memory.is_null() {
            populate(memory, TO_TOUCH.load(SeqCst).min(BUFFER_BYTES));
            TOUCHED_BUFFERS.fetch_add(1, SeqCst);
        }
        memory
    }
}

/// Blocking, and for one caller at a time. Runs `start`, which begins a session with this many `threads`, and touches
/// their buffers.
pub fn with_touched<T>(threads: usize, takes_writes: bool, start: impl FnOnce() -> T) -> T {
    TO_TOUCH.store(SMALL_BYTES + if takes_writes { longest_write() } else { 0 }, SeqCst);
    let (expected, deadline) =
        (TOUCHED_BUFFERS.load(SeqCst) + threads, Instant::now() + Duration::from_secs(1));
    let started = start();
    while TOUCHED_BUFFERS.load(SeqCst) < expected && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(50));
    }
    TO_TOUCH.store(0, SeqCst);
    started
}

fn longest_write() -> usize {
    let limit = std::fs::read_to_string("/proc/sys/fs/fuse/max_pages_limit").unwrap_or_default();
    // SAFETY: sysconf only reads system constants.
    limit.trim().parse().unwrap_or(256) * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize
}
