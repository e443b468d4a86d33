//! Anonymous memory that can be cut into parts which are freed one by one.

use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Mapping {}
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: usize) -> Option<Self> {
        Self::map(len, MapFlags::MAP_POPULATE)
    }

    /// Of huge pages, if the kernel has any. It then pins and addresses a block as one piece, for a FUSE reply and for a
    /// drive. `len` is a multiple of their size.
    pub fn huge(len: usize) -> Option<Self> {
        let wide = Self::map(len.checked_add(HUGE_PAGE_BYTES)?, MapFlags::empty())?;
        let start = wide.start.addr().get();
        let aligned = wide.split(start.next_multiple_of(HUGE_PAGE_BYTES) - start).1.split(len).0;
        // SAFETY: advice changes no bytes.
        unsafe { libc::madvise(aligned.start.as_ptr().cast(), len, libc::MADV_HUGEPAGE) };
        populate(aligned.start.as_ptr(), len);
        Some(aligned)
    }

    fn map(len: usize, flags: MapFlags) -> Option<Self> {
        let (access, flags) = (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, flags | MapFlags::MAP_PRIVATE);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(None, NonZeroUsize::new(len)?, access, flags) }.ok()?;
        Some(Self { start: start.cast(), len })
    }

    /// `at` is a multiple of the page size.
    pub(super) fn split(mut self, at: usize) -> (Self, Self) {
        let rest = Self { start: NonNull::from(&mut self[at..]).cast(), len: self.len - at };
        self.len = at;
        (self, rest)
    }
}

/// Gives memory its pages in one call, which costs much less than a fault for each. Does nothing before Linux 5.14.
pub fn populate(start: *mut u8, len: usize) {
    // SAFETY: the first call only reads a constant. The second changes no bytes, and refuses what isn't mapped.
    unsafe {
        let within = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::madvise(start.wrapping_sub(within).cast(), within + len, libc::MADV_POPULATE_WRITE);
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: these bytes are mapped, and no other value has them.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: as above. An empty part is refused, which is harmless.
        _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_outlives_the_rest_of_its_huge_page() {
        let mut whole = Mapping::huge(HUGE_PAGE_BYTES).unwrap();
        assert!(whole.as_ptr().addr().is_multiple_of(HUGE_PAGE_BYTES));
        whole[HUGE_PAGE_BYTES / 2..].fill(7);
        let second = whole.split(HUGE_PAGE_BYTES / 2).1;
        assert!(*second == [7; HUGE_PAGE_BYTES / 2]);
    }
}
