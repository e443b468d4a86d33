//! Giving fuser's request buffers their memory before the first request.
//!
//! The kernel copies a request into a buffer page by page. If a page has to be faulted in while the server is being
//! killed, the copy fails, and the caller gets `EIO` before any other server could answer. fuser shows its buffers to
//! nobody but the allocator, so that is where they are touched.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::buffer::populate;

/// The size of fuser's buffers, by which the allocator recognises them.
const BUFFER_BYTES: usize = (16 << 20) + 4096;
/// Room for any request but a write.
const SMALL_BYTES: usize = 128 << 10;

static TO_TOUCH: AtomicUsize = AtomicUsize::new(0);
static AWAITED_BUFFERS: AtomicIsize = AtomicIsize::new(0);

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
        if layout.size() == BUFFER_BYTES && !memory.is_null() && AWAITED_BUFFERS.load(SeqCst) > 0 {
            populate(memory, TO_TOUCH.load(SeqCst).min(BUFFER_BYTES));
            AWAITED_BUFFERS.fetch_sub(1, SeqCst);
        }
        memory
    }
}

/// Blocking. Waits until the last session's threads have their buffers, so that the next one's aren't taken for theirs.
pub fn settle() {
    let deadline = Instant::now() + Duration::from_secs(1);
    while AWAITED_BUFFERS.load(SeqCst) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// For one session at a time, just before its `threads` start. Each then touches its buffer before it reads.
pub fn expect(threads: usize, takes_writes: bool) {
    TO_TOUCH.store(SMALL_BYTES + if takes_writes { longest_write() } else { 0 }, SeqCst);
    AWAITED_BUFFERS.store(threads as isize, SeqCst);
}

fn longest_write() -> usize {
    let limit = std::fs::read_to_string("/proc/sys/fs/fuse/max_pages_limit").unwrap_or_default();
    // SAFETY: sysconf only reads system constants.
    limit.trim().parse().unwrap_or(256) * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize
}
