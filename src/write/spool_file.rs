//! One data file in the spool. It holds no descriptor: each use opens it.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::journal::Replayed;
use super::spool::Spool;
use crate::private_dir::private_dir;

/// ext4 reserves a write's new blocks one by one. From this length on, allocating them with one call first is quicker.
const LONG_WRITE_BYTES: u64 = 256 << 10;

/// What a file looked like when it was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub len: u64,
    pub mtime_ns: i64,
}

impl Stamp {
    pub fn of(metadata: &fs::Metadata) -> Self {
        let mtime_ns = metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec());
        Self { len: metadata.len(), mtime_ns }
    }
}

/// What a file counts against the spool. A hole takes no room.
pub fn taken_bytes(file: &fs::Metadata) -> u64 {
    file.len().min(file.blocks().saturating_mul(512))
}

/// Dropping the last reference deletes the file, once the journal no longer names it.
pub struct SpoolFile {
    pub id: u64,
    spool: Arc<Spool>,
    counted_bytes: AtomicU64,
    /// Rises when the name passes to another inode, so that an upload of the old one is given up.
    generation: AtomicU64,
    /// Set while the file moves to the cache, so that reads need no name.
    leaving: Mutex<Option<Arc<File>>>,
}

impl SpoolFile {
    pub(super) fn at(spool: &Arc<Spool>, id: u64) -> Arc<Self> {
        let spool = spool.clone();
        Arc::new(Self { id, spool, counted_bytes: 0.into(), generation: 0.into(), leaving: Mutex::new(None) })
    }

    /// Blocking. Those that an earlier server left, by id. No new file gets an id that it or its journal has used.
    pub(super) fn all(spool: &Arc<Spool>, journal: &Replayed) -> io::Result<BTreeMap<u64, Arc<Self>>> {
        private_dir(&spool.data_dir())?;
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(spool.data_dir())? {
            if let Some(id) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
                files.insert(id, Self::at(spool, id));
            }
        }
        let highest = files.keys().chain(&journal.named_files).max().copied().unwrap_or(0);
        spool.skip_file_ids(highest.max(journal.head.next_file));
        Ok(files)
    }

    pub(super) fn create(spool: &Arc<Spool>) -> io::Result<Arc<Self>> {
        let id = spool.next_file_id();
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(spool.data_path(id))?;
        Ok(Self::at(spool, id))
    }

    pub(super) fn path(&self) -> PathBuf {
        self.spool.data_path(self.id)
    }

    pub fn open_to_read(&self) -> io::Result<Arc<File>> {
        let leaving = self.leaving.lock();
        leaving.clone().map_or_else(|| File::open(self.path()).map(Arc::new), Ok)
    }

    pub fn open_to_write(&self) -> io::Result<File> {
        OpenOptions::new().write(true).open(self.path())
    }

    /// Also counts the file's size against the spool: the kernel may have written behind our back.
    pub fn look(&self) -> io::Result<(Stamp, SystemTime)> {
        let metadata = fs::metadata(self.path())?;
        self.count(taken_bytes(&metadata));
        Ok((Stamp::of(&metadata), metadata.modified()?))
    }

    /// Blocking.
    pub fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        let (file, len) = (self.open_to_write()?, data.len() as u64);
        if self.spool.is_on_ext4() && self.growth(offset.saturating_add(len), len) >= LONG_WRITE_BYTES {
            // The write reports a full drive.
            _ = fallocate(&file, FallocateFlags::KEEP_SIZE, offset, len);
        }
        file.write_all_at(data, offset)?;
        file.metadata().map(|metadata| self.count(taken_bytes(&metadata)))
    }

    /// At most how much more room a write of `len` bytes that ends at `end` takes.
    pub fn growth(&self, end: u64, len: u64) -> u64 {
        end.saturating_sub(self.counted_bytes()).min(len)
    }

    fn count(&self, len: u64) {
        self.spool.recount(self.counted_bytes.swap(len, SeqCst), len);
    }

    fn counted_bytes(&self) -> u64 {
        self.counted_bytes.load(SeqCst)
    }

    /// Whether any descriptor or mapping can still write the file. The kernel refuses a read lease in exactly that
    /// case.
    pub fn has_writer(&self) -> bool {
        self.open_to_read()
            .is_ok_and(|file| lease(&file).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock))
    }

    /// Blocking. Copies the first `len` bytes of `from` here. Holes stay holes.
    pub fn fill_from(&self, from: &File, len: u64) -> io::Result<()> {
        // The descriptor may be shared, so its position is not ours to move.
        let (from, mut to) =
            (File::open(format!("/proc/self/fd/{}", from.as_raw_fd()))?, self.open_to_write()?);
        let mut done = 0;
        while done < len {
            let start = match seek(&from, SeekFrom::Data(done)) {
                Err(Errno::NXIO) => break,
                start => start?.min(len),
            };
            done = if start < len { seek(&from, SeekFrom::Hole(start))?.min(len) } else { len };
            [&from, &to].into_iter().try_for_each(|file| seek(file, SeekFrom::Start(start)).map(drop))?;
            io::copy(&mut (&from).take(done - start), &mut to)?;
        }
        if from.metadata()?.len() < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        to.set_len(len)?;
        self.look().map(drop)
    }

    /// Blocking. Lets a program go on writing this inode, to which the kernel is bound, without changing the closed
    /// versions that share it. The inode gets a new id, and the old id gets a copy of the first `keep` bytes.
    /// `announce` is given the new id before that takes effect.
    pub fn hand_over(&self, keep: u64, announce: impl FnOnce(u64)) -> io::Result<Arc<Self>> {
        let copy = Self::create(&self.spool)?;
        let original = File::open(self.path())?;
        copy.fill_from(&original, keep)?;
        let written = copy.open_to_write()?;
        written.set_modified(original.metadata()?.modified()?)?;
        written.sync_all()?;
        let same_inode = Self::at(&self.spool, self.spool.next_file_id());
        fs::hard_link(self.path(), same_inode.path())?;
        announce(same_inode.id);
        fs::rename(copy.path(), self.path())?;
        self.generation.fetch_add(1, SeqCst);
        self.look()?;
        Ok(same_inode)
    }

    /// Whether a [`Self::hand_over`] that announced `successor` took effect.
    pub fn was_handed_to(&self, successor: &Self) -> bool {
        let inode = |file: &Self| fs::metadata(file.path()).ok().map(|metadata| metadata.ino());
        inode(successor).is_some_and(|theirs| Some(theirs) != inode(self))
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub(super) fn is_home(&self) -> bool {
        self.leaving.lock().is_none()
    }

    pub(super) fn leave(&self) -> io::Result<Arc<File>> {
        let file = self.open_to_read()?;
        *self.leaving.lock() = Some(file.clone());
        Ok(file)
    }
}

impl Drop for SpoolFile {
    fn drop(&mut self) {
        self.spool.discard(self.id, self.counted_bytes());
    }
}

/// Whether [`SpoolFile::has_writer`] sees a mapping on this drive. On overlayfs, for one, it doesn't.
pub(super) fn shows_mappings(spool: &Arc<Spool>) -> io::Result<bool> {
    let file = SpoolFile::create(spool)?;
    let opened = OpenOptions::new().read(true).write(true).open(file.path())?;
    let _mapping = memmap2::MmapOptions::new().len(1).map_raw(&opened)?;
    drop(opened);
    Ok(file.has_writer())
}

/// Takes a read lease and gives it back.
fn lease(file: &File) -> io::Result<()> {
    // SAFETY: fcntl on a descriptor that `file` keeps open.
    let set = |kind: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) };
    if set(libc::F_RDLCK) < 0 {
        return Err(io::Error::last_os_error());
    }
    set(libc::F_UNLCK);
    Ok(())
}

/// Blocking. The CRC-32C of the first `len` bytes. Gives up once it is no longer `wanted`.
pub(super) fn checksum(path: &Path, len: u64, wanted: impl Fn() -> bool) -> io::Result<u32> {
    const STEP: u64 = 256 << 10;
    let file = File::open(path)?;
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    let mut buffer = vec![0; len.min(STEP) as usize];
    for offset in (0..len).step_by(STEP as usize) {
        if !wanted() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let piece = &mut buffer[..(len - offset).min(STEP) as usize];
        file.read_exact_at(piece, offset)?;
        digest.update(piece);
    }
    Ok(digest.finalize() as u32)
}
