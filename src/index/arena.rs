//! Append-only memory whose addresses never move.
//!
//! - Bytes below `len` never change, except through [`Arena::cell`]. Reading takes no lock.
//! - The memory comes from [`Pages`], so the next server can map the same. Anything here may be its last write.
//! - A saved image is copied in block by block, when first read and after its checksum has matched.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{io, ptr, slice};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error::{IndexError, Result};
use super::image::{BLOCK_BYTES, Image};
use super::pages::{Pages, Span};
use super::resume::lost;
use crate::handover::{Handover, Table, Tag};

/// Appends begin at multiples of this, so 32 bits address the whole arena.
pub const WORD_BYTES: u64 = 8;
pub const MAX_BYTES: u64 = WORD_BYTES << 32;
const EXTENT_BYTES: u64 = 4 << 20;

const ARENAS: Table<u32, Layout> = Table::new(Tag::Arenas);

pub struct Arena {
    pub id: u32,
    start: *mut u8,
    capacity: u64,
    /// The length, and then a flag for each block of `image` that says whether it has been loaded.
    head: MmapRaw,
    pages: Arc<Pages>,
    layout: Mutex<Layout>,
    image: Option<Image>,
    /// Its pages outlive it, for the next server.
    is_kept: AtomicBool,
}

// SAFETY: the mapping lives as long as the arena. Bytes are written once, under `layout`, before
// the length or a flag publishes them; later changes are atomic.
unsafe impl Send for Arena {}
unsafe impl Sync for Arena {}

/// Where its memory is. No span stands for anonymous memory.
#[derive(Serialize, Deserialize)]
struct Layout {
    capacity: u64,
    head: Option<Span>,
    head_bytes: u64,
    /// Those that are mapped, by number.
    extents: HashMap<u64, Option<Span>>,
    /// Set if the keeper holds the image, with the place that it came from.
    image: Option<Option<std::ffi::OsString>>,
}

impl Layout {
    fn free(&self, pages: &Pages) {
        self.extents.values().chain([&self.head]).flatten().for_each(|span| pages.free(*span));
    }
}

fn full(error: io::Error) -> IndexError {
    IndexError::Full(error.to_string())
}

fn image_name(arena: u32) -> String {
    format!("index-image-{arena}")
}

impl Arena {
    /// Begins with the bytes of `image`. `room` is a power of two.
    pub fn new(pages: &Arc<Pages>, image: Option<Image>, room: u64) -> Result<Self> {
        let len = image.as_ref().map_or(0, Image::arena_bytes);
        let (capacity, head_bytes) =
            (if len > room / 2 { MAX_BYTES } else { room }, WORD_BYTES + len.div_ceil(BLOCK_BYTES));
        let head = pages.in_memory(head_bytes);
        let layout = Layout { capacity, head, head_bytes, extents: HashMap::new(), image: None };
        let arena = Self::reserve(pages.new_arena(), pages, layout, image, len)?;
        arena.length().store(len, Ordering::Release);
        Ok(arena)
    }

    /// The last server's arenas that are `wanted`, by id. The others are freed.
    pub fn resume_all(pages: &Arc<Pages>, wanted: &HashSet<u32>) -> Result<HashMap<u32, Self>> {
        let (handover, mut arenas) = (&pages.handover, HashMap::new());
        for (id, mut layout) in handover.take(ARENAS).map_err(lost)? {
            pages.skip_arenas(id);
            if !wanted.contains(&id) {
                layout.free(pages);
                // The row stays, so that the id is not used again.
                (layout.head, layout.extents) = Default::default();
                handover.put(ARENAS, &id, &layout);
                continue;
            }
            let open = |path: Option<std::ffi::OsString>| {
                Image::open(handover.file(&image_name(id))?, path.map(Into::into)).map_err(io::Error::other)
            };
            let image = layout.image.clone().map(open).transpose().map_err(lost)?;
            let end = layout.extents.keys().max().map_or(0, |last| (last + 1) * EXTENT_BYTES);
            let least_bytes = end.max(image.as_ref().map_or(0, Image::arena_bytes));
            let arena = Self::reserve(id, pages, layout, image, least_bytes)?;
            arena.is_kept.store(true, Ordering::Relaxed);
            arena.layout.lock().extents.iter().try_for_each(|(extent, span)| arena.map_at(*extent, *span))?;
            arenas.insert(id, arena);
        }
        Ok(arenas)
    }

    fn reserve(
        id: u32,
        pages: &Arc<Pages>,
        layout: Layout,
        image: Option<Image>,
        least_bytes: u64,
    ) -> Result<Self> {
        let mut options = MmapOptions::new();
        let options = options.len(layout.head_bytes as usize);
        let head = match layout.head.and_then(|span| Some((span, pages.descriptor(span)?))) {
            Some((span, file)) => options.offset(span.offset).map_raw(file),
            None => options.map_anon().map(MmapRaw::from),
        };
        let head = head.map_err(full)?;
        // Only addresses are reserved here; `ulimit -v` may allow fewer than we ask for.
        let mut capacity = layout.capacity;
        let start = loop {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: a new mapping, at an address that the kernel picks.
            match unsafe { libc::mmap(ptr::null_mut(), capacity as usize, libc::PROT_NONE, flags, -1, 0) } {
                libc::MAP_FAILED if capacity / 4 >= least_bytes.max(EXTENT_BYTES) => capacity /= 4,
                libc::MAP_FAILED => return Err(full(io::Error::last_os_error())),
                start => break start.cast(),
            }
        };
        let (pages, layout) = (pages.clone(), Mutex::new(layout));
        Ok(Self { id, start, capacity, head, pages, layout, image, is_kept: false.into() })
    }

    pub fn handover(&self) -> &Handover {
        &self.pages.handover
    }

    /// Leaves it to the next server.
    pub fn keep(&self) {
        let layout = &mut *self.layout.lock();
        let is_loaded = |block| self.loaded(block).load(Ordering::Acquire);
        let is_whole = (0..self.saved_bytes().div_ceil(BLOCK_BYTES)).all(is_loaded);
        if let Some(image) = self.image.as_ref().filter(|_| !is_whole && self.handover().is_on()) {
            self.handover().hold(&image_name(self.id), &image.file);
            layout.image = Some(image.path.clone().map(Into::into));
        }
        self.handover().put(ARENAS, &self.id, layout);
        self.is_kept.store(true, Ordering::Relaxed);
    }

    fn length(&self) -> &AtomicU64 {
        // SAFETY: `head` begins on a page with this word, which is only used atomically.
        unsafe { AtomicU64::from_ptr(self.head.as_mut_ptr().cast()) }
    }

    fn loaded(&self, block: u64) -> &AtomicBool {
        let at = (WORD_BYTES + block) as usize;
        assert!(at < self.head.len());
        // SAFETY: within `head`, and only used atomically.
        unsafe { AtomicBool::from_ptr(self.head.as_mut_ptr().add(at).cast()) }
    }

    pub fn len(&self) -> u64 {
        self.length().load(Ordering::Acquire)
    }

    /// Whether the bytes at `offset` came from a saved image, and so may fail to load.
    pub fn is_saved(&self, offset: u64) -> bool {
        offset < self.saved_bytes()
    }

    fn saved_bytes(&self) -> u64 {
        self.image.as_ref().map_or(0, Image::arena_bytes)
    }

    /// Returns where `bytes` now begin.
    pub fn append(&self, bytes: &[u8]) -> Result<u64> {
        let mut layout = self.layout.lock();
        let offset = self.len();
        let end = offset + (bytes.len() as u64).next_multiple_of(WORD_BYTES);
        if end > self.capacity {
            return Err(IndexError::Full(format!("it has reached {} MiB", self.capacity >> 20)));
        }
        for extent in offset / EXTENT_BYTES..end.div_ceil(EXTENT_BYTES) {
            self.map(&mut layout, extent)?;
        }
        // SAFETY: the range is mapped, and nobody reads it until `len` covers it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start.add(offset as usize), bytes.len()) };
        self.length().store(end, Ordering::Release);
        Ok(offset)
    }

    pub fn bytes(&self, offset: u64, len: u64) -> Result<&[u8]> {
        let first = self.readable(offset, len)?;
        // SAFETY: `readable` checked the range. Callers ask only for bytes that aren't cells.
        Ok(unsafe { slice::from_raw_parts(first, len as usize) })
    }

    /// A word that may change.
    pub fn cell(&self, offset: u64) -> Result<&AtomicU64> {
        self.cells(offset, 1)?.first().ok_or(IndexError::Damaged)
    }

    pub fn cells(&self, offset: u64, count: u64) -> Result<&[AtomicU64]> {
        if !offset.is_multiple_of(WORD_BYTES) {
            return Err(self.damaged());
        }
        let first = self.readable(offset, count * WORD_BYTES)?;
        // SAFETY: `readable` checked the range, and it is aligned.
        Ok(unsafe { slice::from_raw_parts(first.cast(), count as usize) })
    }

    /// The error for bytes that make no sense. The image they came from is not used again.
    pub fn damaged(&self) -> IndexError {
        self.image.iter().for_each(Image::discard);
        IndexError::Damaged
    }

    fn readable(&self, offset: u64, len: u64) -> Result<*const u8> {
        let end = offset.checked_add(len).filter(|end| *end <= self.len()).ok_or_else(|| self.damaged())?;
        if let Some(image) = self.image.as_ref().filter(|image| offset < image.arena_bytes()) {
            for block in offset / BLOCK_BYTES..end.min(image.arena_bytes()).div_ceil(BLOCK_BYTES) {
                if !self.loaded(block).load(Ordering::Acquire) {
                    self.load(image, block)?;
                }
            }
        }
        // SAFETY: within the reservation.
        Ok(unsafe { self.start.add(offset as usize) })
    }

    #[cold]
    fn load(&self, image: &Image, block: u64) -> Result<()> {
        let bytes = image.block(block).map_err(|_| self.damaged())?;
        let mut layout = self.layout.lock();
        let (offset, loaded) = (block * BLOCK_BYTES, self.loaded(block));
        if !loaded.load(Ordering::Acquire) {
            match self.map(&mut layout, offset / EXTENT_BYTES)? {
                // Through the mapping, the kernel would first clear these pages and read ahead around them.
                Some(span) => self.pages.write(span, offset % EXTENT_BYTES, &bytes).map_err(full)?,
                // SAFETY: the block lies in that extent, and nobody reads it until its flag is set.
                None => unsafe { self.start.add(offset as usize).copy_from(bytes.as_ptr(), bytes.len()) },
            }
            loaded.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn map(&self, layout: &mut Layout, extent: u64) -> Result<Option<Span>> {
        if let Some(span) = layout.extents.get(&extent) {
            return Ok(*span);
        }
        // Most indexes fit in the first extent, and then never touch the drive.
        let mut span = (extent > 0).then(|| self.pages.on_drive(EXTENT_BYTES)).flatten();
        if span.is_none() || self.map_at(extent, span).is_err() {
            span = self.pages.in_memory(EXTENT_BYTES);
            self.map_at(extent, span)?;
        }
        layout.extents.insert(extent, span);
        self.handover().put(ARENAS, &self.id, layout);
        Ok(span)
    }

    fn map_at(&self, extent: u64, span: Option<Span>) -> Result<()> {
        let (flags, fd, offset) = match span {
            Some(span) => (libc::MAP_SHARED, self.pages.descriptor(span).unwrap_or(-1), span.offset as i64),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
        };
        let (access, len) = (libc::PROT_READ | libc::PROT_WRITE, EXTENT_BYTES as usize);
        // SAFETY: replaces a part of our own reservation that nobody has used.
        unsafe {
            let at = self.start.add(extent as usize * len).cast();
            if libc::mmap(at, len, access, flags | libc::MAP_FIXED, fd, offset) != at {
                return Err(full(io::Error::last_os_error()));
            }
            if extent == 0 && self.capacity < MAX_BYTES {
                // A mount may have thousands of these, most of them a few pages long.
                libc::madvise(at, len, libc::MADV_NOHUGEPAGE);
            }
        }
        Ok(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: our own reservation; every borrow of it has ended.
        unsafe { libc::munmap(self.start.cast(), self.capacity as usize) };
        if !*self.is_kept.get_mut() {
            self.layout.get_mut().free(&self.pages);
        }
    }
}
