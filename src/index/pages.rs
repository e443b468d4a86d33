//! The files behind one mount's arenas. They have no name, so nothing else can truncate them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::handover::{Handover, memory_file};

/// The largest page size.
const ALIGNMENT: u64 = 64 << 10;
const MEMORY: &str = "index-memory";
const DRIVE: &str = "index-drive";

pub struct Pages {
    pub handover: Handover,
    dir: Option<PathBuf>,
    /// Only so that the next server can map it too. Without one, memory is anonymous.
    memory: Mutex<Option<File>>,
    drive: Mutex<Option<File>>,
    next_arena: AtomicU32,
}

/// A range of one of the files.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    is_on_drive: bool,
    pub offset: u64,
    pub len: u64,
}

impl Pages {
    /// The file on a drive goes in `dir`.
    pub fn new(dir: Option<&Path>, handover: &Handover) -> Arc<Self> {
        let [memory, drive] = [MEMORY, DRIVE].map(|name| Mutex::new(handover.file(name).ok()));
        let (handover, dir) = (handover.clone(), dir.map(Path::to_owned));
        Arc::new(Self { handover, dir, memory, drive, next_arena: 0.into() })
    }

    pub fn new_arena(&self) -> u32 {
        self.next_arena.fetch_add(1, Relaxed)
    }

    pub fn skip_arenas(&self, through: u32) {
        self.next_arena.fetch_max(through + 1, Relaxed);
    }

    /// `None` if the memory is to be anonymous.
    pub fn in_memory(&self, len: u64) -> Option<Span> {
        let create = || memory_file("index").inspect(|file| self.handover.hold(MEMORY, file));
        let allocate = || grow(&self.memory, create, len, |file, offset, len| file.set_len(offset + len));
        let span = self.handover.is_on().then(allocate)?;
        span.inspect_err(|error| self.handover.forfeit(format!("its index can't be kept: {error}"))).ok()
    }

    /// The space is allocated, so no access raises SIGBUS. `None` where that can't be promised.
    pub fn on_drive(&self, len: u64) -> Option<Span> {
        let dir = self.dir.as_ref()?;
        let create = || {
            let file = tempfile::tempfile_in(dir)?;
            overwrites_in_place(&file).then_some(()).ok_or(io::ErrorKind::Unsupported)?;
            self.handover.hold(DRIVE, &file);
            Ok(file)
        };
        let allocate = |file: &File, offset, len| {
            Ok(fallocate(file, FallocateFlags::empty(), offset as i64, len as i64)?)
        };
        Some(Span { is_on_drive: true, ..grow(&self.drive, create, len, allocate).ok()? })
    }

    fn file(&self, span: Span) -> &Mutex<Option<File>> {
        if span.is_on_drive { &self.drive } else { &self.memory }
    }

    /// It stays open for as long as `self`.
    pub fn descriptor(&self, span: Span) -> Option<RawFd> {
        self.file(span).lock().as_ref().map(File::as_raw_fd)
    }

    pub fn write(&self, span: Span, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let file = self.file(span).lock();
        file.as_ref().ok_or(io::ErrorKind::NotFound)?.write_all_at(bytes, span.offset + offset)
    }

    pub fn free(&self, span: Span) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let Some(file) = &*self.file(span).lock() {
            _ = fallocate(file, punch, span.offset as i64, span.len as i64);
        }
    }
}

/// Adds a span at the end of a file, which is made if need be.
fn grow(
    file: &Mutex<Option<File>>,
    create: impl FnOnce() -> io::Result<File>,
    len: u64,
    extend: impl FnOnce(&File, u64, u64) -> io::Result<()>,
) -> io::Result<Span> {
    let slot = &mut *file.lock();
    let file = slot.take().map_or_else(create, Ok)?;
    let file = slot.insert(file);
    let [offset, len] = [file.metadata()?.len(), len].map(|bytes| bytes.next_multiple_of(ALIGNMENT));
    extend(file, offset, len).map(|()| Span { is_on_drive: false, offset, len })
}

/// A copy-on-write or network file system can run out of space for a page that it has allocated.
fn overwrites_in_place(file: &File) -> bool {
    use nix::sys::statfs::{self, EXT4_SUPER_MAGIC, FsType, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC};
    const XFS: FsType = FsType(0x5846_5342);
    statfs::fstatfs(file).is_ok_and(|found| {
        [EXT4_SUPER_MAGIC, XFS, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC].contains(&found.filesystem_type())
    })
}
