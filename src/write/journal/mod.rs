//! The journal file: frames of `length, CRC-32C, JSON array of records`, integers little-endian.
//!
//! - A frame is appended before its system call returns, and applies whole or not at all.
//! - Reading stops at the first bad frame, so what survives a power loss is a prefix.
//! - Room is allocated ahead. A call is refused before it changes anything unless its records will fit, so
//!   a drive that someone else fills loses nothing, and recovery can go on in the same file.
//! - After a failed append nothing more is appended until a rewrite succeeds.

mod record;
pub(super) mod salvage;

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crc_fast::crc32_iscsi;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;

pub use self::record::*;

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

#[derive(Default)]
struct Logs {
    /// Absent after a failure.
    current: Option<Log>,
    /// A rewrite under way; it gets every new frame too.
    next: Option<Log>,
    errno: Option<i32>,
    unsynced: bool,
    rewritten_len: u64,
}

pub struct Journal {
    dir: PathBuf,
    /// Held across waits for the disk, so never taken on the way of a `close`.
    syncing: Mutex<()>,
    logs: Mutex<Logs>,
}

impl Journal {
    /// Unusable until the first [`Self::rewrite`] or [`Self::resume`].
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), syncing: Mutex::default(), logs: Mutex::default() }
    }

    /// Goes on after the first `len` bytes of the present file, in the room that was allocated for it.
    pub fn resume(&self, len: u64) -> io::Result<()> {
        let file = OpenOptions::new().write(true).open(self.dir.join("journal"))?;
        let metadata = file.metadata()?;
        // Cutting the file would free that room. Zeroes are no frame either.
        file.write_all_at(&vec![0; metadata.len().saturating_sub(len) as usize], len)?;
        let allocated = (metadata.blocks() * 512).saturating_sub(metadata.blksize());
        let logs = &mut *self.logs.lock();
        (logs.current, logs.rewritten_len) = (Some(Log { file: Arc::new(file), len, allocated }), len);
        Ok(())
    }

    /// Fails unless `bytes` more will fit, and nothing is missing so far.
    pub fn reserve(&self, bytes: u64) -> io::Result<()> {
        self.file()?;
        self.logs.lock().current.as_mut().map_or(Ok(()), |log| log.reserve(bytes))
    }

    pub fn append(&self, records: &[Record]) {
        let frame = encode(records);
        let logs = &mut *self.logs.lock();
        logs.unsynced = true;
        for slot in [&mut logs.current, &mut logs.next] {
            if let Some(Err(error)) = slot.as_mut().map(|log| log.append(&frame)) {
                tracing::error!("cannot write the journal in {}: {error}", self.dir.display());
                (*slot, logs.errno) = (None, error.raw_os_error());
            }
        }
    }

    /// Fails if records are missing from it.
    pub fn file(&self) -> io::Result<Arc<File>> {
        let logs = self.logs.lock();
        let file = logs.current.as_ref().map(|log| log.file.clone());
        file.ok_or_else(|| io::Error::from_raw_os_error(logs.errno.unwrap_or(libc::EIO)))
    }

    /// Blocking.
    pub fn sync(&self) -> io::Result<()> {
        let _syncing = self.syncing.lock();
        let file = self.file()?;
        if !std::mem::take(&mut self.logs.lock().unsynced) {
            return Ok(());
        }
        // After a failed sync the kernel may call the lost pages clean; only a new file can be trusted.
        file.sync_data().inspect_err(|error| {
            let logs = &mut *self.logs.lock();
            (logs.current, logs.errno) = (None, error.raw_os_error());
        })
    }

    pub fn is_unsynced(&self) -> bool {
        self.logs.lock().unsynced
    }

    pub fn wants_rewrite(&self) -> bool {
        let logs = self.logs.lock();
        logs.current.as_ref().is_none_or(|log| log.len > REWRITE_BYTES.max(4 * logs.rewritten_len))
    }

    /// Blocking. Replaces the file with a short one. `snapshot` must pass the whole state to the function
    /// that it is given, with the room to reserve, while it holds off appends.
    pub fn rewrite(
        &self,
        snapshot: impl FnOnce(&dyn Fn(Vec<Record>, u64) -> io::Result<()>) -> io::Result<()>,
    ) -> io::Result<()> {
        let _syncing = self.syncing.lock();
        let path = self.dir.join("journal.new");
        let file =
            Arc::new(OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path)?);
        let replace = || {
            snapshot(&|records, reserve| {
                let mut log = Log { file: file.clone(), len: 0, allocated: 0 };
                records.chunks(1000).try_for_each(|records| log.append(&encode(records)))?;
                log.reserve(reserve)?;
                self.logs.lock().next = Some(log);
                Ok(())
            })?;
            file.sync_data()?;
            // Appends go to both files until the rename is done, so a kill finds either one whole.
            self.logs.lock().next.as_ref().ok_or(io::ErrorKind::StorageFull)?;
            fs::rename(&path, self.dir.join("journal"))?;
            let logs = &mut *self.logs.lock();
            logs.current = logs.next.take();
            logs.rewritten_len = logs.current.as_ref().map_or(0, |log| log.len);
            Ok(())
        };
        replace().inspect_err(|_: &io::Error| {
            self.logs.lock().next = None;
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
    fn a_flipped_bit_ends_the_journal() {
        let good = encode(&[draft(1)]);
        for bit in 0..good.len() * 8 {
            let mut bytes = good.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(&bytes).drafts.is_empty(), "bit {bit}");
        }
    }
}
