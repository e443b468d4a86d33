//! The log, in two files in memory. One is in use, and is compacted into the other.
//!
//! A file begins with its generation number, and the file with the higher one is in use. Frames follow: a length of
//! 32 bits and a batch, padded to 32 bits. A length of 0 is the end. A frame's length, and a file's generation, are
//! written last, so that neither is ever seen half written.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Release};

use memmap2::{Mmap, MmapMut, MmapOptions};
use nix::fcntl::{FallocateFlags, fallocate};
use rustc_hash::FxHashMap;

use super::table::Change;

const GENERATION_BYTES: u64 = 8;
const WORD: usize = 4;
/// So much is mapped at a time. An append then takes no system call, and the log doesn't count as the server's memory.
const WINDOW_BYTES: u64 = 256 << 10;
const LEAST_BYTES_TO_COMPACT: u64 = 1 << 20;

pub struct Log {
    /// The first is in use.
    files: [File; 2],
    generation: u64,
    /// Where the next frame begins.
    end: u64,
    compacts_at: u64,
    /// With its offset.
    window: Option<(u64, MmapMut)>,
}

impl Log {
    pub fn create(files: [File; 2]) -> io::Result<Self> {
        files[0].write_all_at(&1u64.to_ne_bytes(), 0)?;
        Ok(Self::of(files, 1, GENERATION_BYTES, 0))
    }

    /// Passes each key with its value to `row`.
    pub fn open(mut files: [File; 2], mut row: impl FnMut(&[u8], &[u8])) -> io::Result<Self> {
        files.sort_by_cached_key(|file| std::cmp::Reverse(generation_of(file)));
        let bytes = map(&files[0])?;
        let (rows, end) = replay(&bytes);
        rows.values().for_each(|change| row(change.key, change.value()));
        let live_bytes = rows.values().map(|change| change.bytes.len() as u64).sum();
        let generation = generation_of(&files[0]);
        Ok(Self::of(files, generation, end, live_bytes))
    }

    fn of(files: [File; 2], generation: u64, end: u64, live_bytes: u64) -> Self {
        Self { files, generation, end, compacts_at: compacts_at(live_bytes), window: None }
    }

    /// HOT.
    pub fn append(&mut self, batch: &[u8]) -> io::Result<()> {
        let len = u32::try_from(batch.len()).map_err(io::Error::other)?;
        let frame_bytes = WORD + batch.len().next_multiple_of(WORD);
        let room = self.room(frame_bytes + WORD)?;
        room[WORD..][..batch.len()].copy_from_slice(batch);
        // A server that died may have left the beginning of a longer frame here.
        room[frame_bytes..].fill(0);
        // SAFETY: frames are aligned, and `room` is borrowed exclusively.
        unsafe { AtomicU32::from_ptr(room.as_mut_ptr().cast()) }.store(len, Release);
        self.end += frame_bytes as u64;
        if self.end > self.compacts_at { self.compact() } else { Ok(()) }
    }

    /// The next `len` bytes.
    fn room(&mut self, len: usize) -> io::Result<&mut [u8]> {
        let (start, end) = (self.end, self.end + len as u64);
        let window = match self.window.take().filter(|(offset, map)| end <= offset + map.len() as u64) {
            Some(window) => window,
            None => {
                let len = (len as u64).max(WINDOW_BYTES);
                fallocate(&self.files[0], FallocateFlags::empty(), start as i64, len as i64)?;
                let mut options = MmapOptions::new();
                // SAFETY: only one server at a time runs with these files.
                (start, unsafe {
                    options.offset(start).len(len as usize).populate().map_mut(&self.files[0])
                }?)
            }
        };
        let (offset, map) = self.window.insert(window);
        Ok(&mut map[(start - *offset) as usize..][..len])
    }

    fn compact(&mut self) -> io::Result<()> {
        let [old, new] = &self.files;
        let bytes = map(old)?;
        new.set_len(0)?;
        let mut out = BufWriter::with_capacity(64 << 10, new);
        out.seek(SeekFrom::Start(GENERATION_BYTES))?;
        for Change { bytes, .. } in replay(&bytes).0.into_values() {
            out.write_all(&(bytes.len() as u32).to_ne_bytes())?;
            out.write_all(bytes)?;
            out.write_all(&[0; WORD][..bytes.len().next_multiple_of(WORD) - bytes.len()])?;
        }
        self.end = out.stream_position()?;
        out.flush()?;
        drop((out, bytes, self.window.take()));
        self.generation += 1;
        new.write_all_at(&self.generation.to_ne_bytes(), 0)?;
        old.set_len(0)?;
        self.files.reverse();
        self.compacts_at = compacts_at(self.end);
        Ok(())
    }
}

fn compacts_at(live_bytes: u64) -> u64 {
    LEAST_BYTES_TO_COMPACT.max(2 * live_bytes)
}

fn generation_of(file: &File) -> u64 {
    let mut bytes = [0; GENERATION_BYTES as usize];
    file.read_exact_at(&mut bytes, 0).map_or(0, |()| u64::from_ne_bytes(bytes))
}

fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: only one server at a time runs with these files, and it doesn't append while it reads.
    unsafe { MmapOptions::new().populate().map(file) }
}

/// The last change to each key that has a value, and where the frames end.
fn replay(bytes: &[u8]) -> (FxHashMap<&[u8], Change<'_>>, u64) {
    let (mut rows, mut at) = (FxHashMap::default(), GENERATION_BYTES as usize);
    let frame = |at: usize| {
        let (len, rest) = bytes.get(at..)?.split_first_chunk()?;
        rest.get(..u32::from_ne_bytes(*len) as usize).filter(|batch| !batch.is_empty())
    };
    while let Some(mut batch) = frame(at) {
        at += WORD + batch.len().next_multiple_of(WORD);
        while let Some(change) = Change::next(&mut batch) {
            match change.is_removal {
                true => rows.remove(change.key),
                false => rows.insert(change.key, change),
            };
        }
    }
    (rows, at as u64)
}
