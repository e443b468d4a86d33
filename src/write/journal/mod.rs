//! The journal file: frames of `length, CRC-32C, JSON array of records`, integers little-endian.
//!
//! - A frame is queued under its change's locks and written after them, before its system call returns.
//! - It applies whole or not at all.
//! - Reading stops at the first bad frame, so what survives a power loss is a prefix.
//! - Room is allocated ahead. A call is refused before it changes anything unless its records will fit, so
//!   a drive that someone else fills loses nothing, and recovery can go on in the same file.
//! - After a failed append nothing more is appended until a rewrite succeeds.

mod mirror;
mod record;
pub(super) mod salvage;

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crc_fast::crc32_iscsi;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::{Condvar, Mutex, MutexGuard};

pub(super) use self::mirror::catch_up;
pub use self::record::*;
use crate::handover::{Batch, Handover};

/// Room is allocated in steps of this.
const STEP_BYTES: u64 = 256 << 10;
const REWRITE_BYTES: u64 = 4 << 20;

pub fn encode(records: &[Record]) -> Vec<u8> {
    let mut frame = vec![0; 8];
    // Writing plain data to memory cannot fail.
    let _ = serde_json::to_writer(&mut frame, records);
    let (head, body) = frame.split_at_mut(8);
    head[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    head[4..].copy_from_slice(&crc32_iscsi(body).to_le_bytes());
    frame
}

pub fn decode(mut bytes: &[u8]) -> Replayed {
    let mut state = Replayed::default();
    while let Some((records, rest)) = frame(bytes) {
        records.into_iter().for_each(|record| state.apply(record));
        state.len += (bytes.len() - rest.len()) as u64;
        bytes = rest;
    }
    state.torn = !bytes.is_empty();
    state
}

fn frame(bytes: &[u8]) -> Option<(Vec<Record>, &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    (crc32_iscsi(body) == u32::from_le_bytes(*sum)).then_some(())?;
    Some((serde_json::from_slice(body).ok()?, rest))
}

pub fn read(dir: &Path) -> io::Result<Replayed> {
    match fs::read(dir.join("journal")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Replayed::default()),
        bytes => Ok(decode(&bytes?)),
    }
}

struct Log {
    file: Arc<File>,
    len: u64,
    allocated: u64,
}

impl Log {
    /// Makes sure that `bytes` more will fit.
    fn reserve(&mut self, bytes: u64) -> io::Result<()> {
        let needed = self.len + bytes;
        if needed <= self.allocated {
            return Ok(());
        }
        let start = self.allocated.max(self.len);
        let allocate = |end: u64| {
            fallocate(&self.file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start as i64, (end - start) as i64)
                .map(|()| end)
        };
        self.allocated = match allocate(needed + STEP_BYTES).or_else(|_| allocate(needed)) {
            Ok(end) => end,
            Err(error @ (Errno::ENOSPC | Errno::EDQUOT)) => return Err(error.into()),
            // Where room can't be set aside, only a failed append shows that there is none.
            Err(_) => needed + STEP_BYTES,
        };
        Ok(())
    }

    fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        let end = self.len + frame.len() as u64;
        self.file.write_all_at(frame, self.len)?;
        self.len = end;
        Ok(())
    }
}

/// The part of the journal's state that can be read without waiting for the drive.
#[derive(Default)]
struct Queue {
    /// Those that aren't in the file.
    frames: Vec<u8>,
    /// How many bytes were ever queued, and how many of those have been written or have failed.
    queued: u64,
    written: u64,
    /// The frames from here on wait for [`Journal::commit`].
    held_from: Option<u64>,
    /// During a rewrite: the frames since its snapshot.
    tail: Option<Vec<u8>>,
    /// The file's length and its allocated room. Absent after a failure.
    extent: Option<(u64, u64)>,
    errno: Option<i32>,
    unsynced: bool,
    rewritten_len: u64,
}

impl Queue {
    /// Where the file will end once all is written, and where its room does.
    fn extent(&self) -> io::Result<(u64, u64)> {
        let extent = self.extent.map(|(len, allocated)| (len + self.queued - self.written, allocated));
        extent.ok_or_else(|| io::Error::from_raw_os_error(self.errno.unwrap_or(libc::EIO)))
    }

    /// How many bytes were queued before the first of `frames`.
    fn first(&self) -> u64 {
        self.queued - self.frames.len() as u64
    }

    fn follow(&mut self, log: &Option<Log>) {
        self.extent = log.as_ref().map(|log| (log.len, log.allocated));
    }
}

/// Lock order: `syncing`, `log`, `queue`. The first two may be held during disk I/O, and `queue` never is.
pub struct Journal {
    dir: PathBuf,
    /// Held during `fsync`. A `close` never takes it.
    syncing: Mutex<()>,
    /// Absent after a failure.
    log: Mutex<Option<Log>>,
    queue: Mutex<Queue>,
    committed: Condvar,
    handover: OnceLock<Handover>,
}

impl Journal {
    /// Unusable until the first [`Self::rewrite`] or [`Self::resume`].
    pub fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            syncing: Mutex::default(),
            log: Mutex::default(),
            queue: Mutex::default(),
            committed: Condvar::new(),
            handover: OnceLock::new(),
        }
    }

    /// Goes on after the first `len` bytes of the present file, in the room that was allocated for it.
    pub fn resume(&self, len: u64) -> io::Result<()> {
        let file = OpenOptions::new().write(true).open(self.dir.join("journal"))?;
        let metadata = file.metadata()?;
        // Overwrite a torn tail with zeroes, which no reader takes for a frame. Truncating would free the allocated
        // room.
        file.write_all_at(&vec![0; metadata.len().saturating_sub(len) as usize], len)?;
        let allocated = (metadata.blocks() * 512).saturating_sub(metadata.blksize());
        let (log, queue) = (&mut *self.log.lock(), &mut *self.queue.lock());
        (*log, queue.rewritten_len) = (Some(Log { file: Arc::new(file), len, allocated }), len);
        queue.follow(log);
        Ok(())
    }

    /// Fails unless `bytes` more will fit and no earlier append has failed. Blocks if room must be allocated.
    pub fn reserve(&self, bytes: u64) -> io::Result<()> {
        let (end, allocated) = self.queue.lock().extent()?;
        if end + bytes <= allocated {
            return Ok(());
        }
        let log = &mut *self.log.lock();
        let (end, _) = self.queue.lock().extent()?;
        let reserved = log.as_mut().map_or(Ok(()), |log| log.reserve(end - log.len + bytes));
        self.queue.lock().follow(log);
        reserved
    }

    /// Waits for nothing. The records are in the file after the next [`Self::flush`].
    pub fn append(&self, records: &[Record]) {
        let (frame, queue) = (encode(records), &mut *self.queue.lock());
        queue.frames.extend_from_slice(&frame);
        queue.tail.iter_mut().for_each(|tail| tail.extend_from_slice(&frame));
        (queue.queued, queue.unsynced) = (queue.queued + frame.len() as u64, true);
    }

    /// Blocking. From now on, records in the handover what the next server needs for [`catch_up`].
    pub fn keep(&self, handover: &Handover) -> io::Result<()> {
        self.flush();
        self.check()?;
        let (log, queue, mut batch) = (self.log.lock(), self.queue.lock(), Batch::default());
        if let Some(log) = &*log {
            mirror::add_file(&mut batch, &log.file, queue.first(), log.len)?;
        }
        mirror::set_unwritten(&mut batch, queue.first(), &queue.frames);
        self.handover.get_or_init(|| handover.clone()).commit(&mut batch);
        Ok(())
    }

    /// What is appended from now on is not written before [`Self::commit`], which must follow at once.
    pub fn hold(&self) {
        let queue = &mut *self.queue.lock();
        queue.held_from.get_or_insert(queue.queued);
    }

    /// Records `batch` for the next server, together with the frames that go with it.
    pub fn commit(&self, batch: &mut Batch) {
        if let Some(handover) = self.handover.get().filter(|handover| handover.is_on()) {
            let queue = self.queue.lock();
            mirror::set_unwritten(batch, queue.first(), &queue.frames);
            drop(queue);
            handover.commit(batch);
        }
        self.queue.lock().held_from = None;
        self.committed.notify_all();
    }

    /// Returns once the frames before the position `end` may be written.
    fn await_commit(&self, queue: &mut MutexGuard<Queue>, end: u64) {
        self.committed.wait_while(queue, |queue| queue.held_from.is_some_and(|from| from < end));
    }

    pub fn is_flushed(&self) -> bool {
        let queue = self.queue.lock();
        queue.written == queue.queued
    }

    /// Blocking. Writes all that is queued. A failure shows in [`Self::check`].
    pub fn flush(&self) {
        if self.is_flushed() {
            return;
        }
        let log = &mut *self.log.lock();
        let mut queue = self.queue.lock();
        let (frames, end) = (log.as_ref().map(|_| queue.frames.clone()).unwrap_or_default(), queue.queued);
        self.await_commit(&mut queue, end);
        drop(queue);
        if let Some(Err(error)) = log.as_mut().map(|log| log.append(&frames)) {
            tracing::error!("cannot write the journal in {}: {error}", self.dir.display());
            (*log, self.queue.lock().errno) = (None, error.raw_os_error());
        }
        let queue = &mut *self.queue.lock();
        if log.is_some() {
            queue.frames = queue.frames.split_off(frames.len());
        }
        queue.written = end;
        queue.follow(log);
    }

    /// Fails if records that were flushed are missing from it.
    pub fn check(&self) -> io::Result<()> {
        self.queue.lock().extent().map(drop)
    }

    /// Blocking.
    pub fn sync(&self) -> io::Result<()> {
        let _syncing = self.syncing.lock();
        let is_due = std::mem::take(&mut self.queue.lock().unsynced);
        self.flush();
        let file = self.log.lock().as_ref().map(|log| log.file.clone());
        let Some(file) = file.filter(|_| is_due) else { return self.check() };
        // After a failed sync the kernel may call the lost pages clean; only a new file can be trusted.
        file.sync_data().inspect_err(|error| {
            let (log, queue) = (&mut *self.log.lock(), &mut *self.queue.lock());
            (*log, queue.extent, queue.errno) = (None, None, error.raw_os_error());
        })
    }

    pub fn is_unsynced(&self) -> bool {
        self.queue.lock().unsynced
    }

    pub fn wants_rewrite(&self) -> bool {
        let queue = self.queue.lock();
        queue.extent.is_none_or(|(len, _)| len > REWRITE_BYTES.max(4 * queue.rewritten_len))
    }

    /// Blocking. Replaces the file with a short one. `snapshot` returns the whole state and the room to reserve,
    /// and calls the function that it is given before it lets appends go on.
    pub fn rewrite(&self, snapshot: impl FnOnce(&dyn Fn()) -> (Vec<Record>, u64)) -> io::Result<()> {
        let _syncing = self.syncing.lock();
        let path = self.dir.join("journal.new");
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        let mut new = Log { file: Arc::new(file), len: 0, allocated: 0 };
        let (records, room) = snapshot(&|| self.queue.lock().tail = Some(Vec::new()));
        let replace = || {
            records.chunks(1000).try_for_each(|records| new.append(&encode(records)))?;
            new.reserve(room)?;
            new.file.sync_data()?;
            // No flush returns between here and the rename, so a kill finds either file whole.
            let log = &mut *self.log.lock();
            let mut queue = self.queue.lock();
            let (tail, covered, end) =
                (queue.tail.take().unwrap_or_default(), queue.frames.len(), queue.queued);
            self.await_commit(&mut queue, end);
            drop(queue);
            new.append(&tail)?;
            let (handover, mut batch) = (self.handover.get().cloned().unwrap_or_default(), Batch::default());
            let old = fs::metadata(self.dir.join("journal")).map(|metadata| metadata.ino());
            mirror::add_file(&mut batch, &new.file, end, new.len)?;
            handover.commit(&mut batch);
            fs::rename(&path, self.dir.join("journal"))?;
            old.into_iter().for_each(|inode| mirror::remove_file(&handover, inode));
            let (len, _closed_outside_the_lock) = (new.len, log.replace(new));
            let mut queue = self.queue.lock();
            queue.frames.drain(..covered);
            (queue.written, queue.rewritten_len) = (end, len);
            queue.follow(log);
            Ok(())
        };
        replace().inspect_err(|_: &io::Error| {
            self.queue.lock().tail = None;
            let _ = fs::remove_file(&path);
        })?;
        File::open(&self.dir)?.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(file: u64) -> Record {
        Record::Draft(file, DraftRecord { path: format!("file-{file}"), flushed: None, synced: None })
    }

    #[test]
    fn a_cut_anywhere_leaves_whole_frames() {
        let first = encode(&[draft(1)]);
        let bytes = [first.clone(), encode(&[Record::DraftEnded(1), draft(2)])].concat();
        for cut in 0..=bytes.len() {
            let state = decode(&bytes[..cut]);
            let expected: &[u64] = match cut {
                _ if cut == bytes.len() => &[2],
                _ if cut >= first.len() => &[1],
                _ => &[],
            };
            assert_eq!(state.drafts.keys().copied().collect::<Vec<_>>(), expected, "cut at {cut}");
            assert_eq!(state.torn, ![0, first.len(), bytes.len()].contains(&cut));
        }
    }

    #[test]
    fn a_rewrite_keeps_what_is_queued_before_and_during_it_once_and_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let journal = Journal::new(dir.path());
        journal.rewrite(|taken| (taken(), (Vec::new(), 0)).1).unwrap();
        journal.append(&[draft(1)]);
        let snapshot = |taken: &dyn Fn()| {
            taken();
            journal.append(&[draft(2)]);
            journal.flush();
            journal.append(&[Record::DraftEnded(1)]);
            (vec![draft(1)], 0)
        };
        journal.rewrite(snapshot).unwrap();
        journal.append(&[draft(3)]);
        assert!(!journal.is_flushed());
        journal.sync().unwrap();
        let frames = [draft(1), draft(2), Record::DraftEnded(1), draft(3)].map(|record| encode(&[record]));
        assert_eq!(fs::read(dir.path().join("journal")).unwrap(), frames.concat());
    }

    #[test]
    fn a_flipped_bit_ends_the_journal() {
        let good = encode(&[draft(1)]);
        for bit in 0..good.len() * 8 {
            let mut bytes = good.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(&bytes).drafts.is_empty(), "bit {bit}");
        }
    }
}
