//! Memory for blocks.
//!
//! Large buffers are anonymous mappings: they are page-aligned, which some CPUs need to copy at full
//! speed, and they go back to the system when dropped, which malloc's arenas don't.

mod mapping;
mod pool;

use std::io::IoSlice;

use bytes::Bytes;

use self::mapping::Mapping;
pub use self::mapping::populate;

const MAPPED_MIN: usize = 64 << 10;

enum Memory {
    Pooled(Mapping),
    Mapped(Mapping),
    Heap(Vec<u8>),
}

/// Memory for one block. Pooled and page-aligned when large.
pub struct Buffer {
    memory: Memory,
    len: usize,
    filled: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        if len < MAPPED_MIN { Self::over(None, len) } else { Self::aligned(len) }
    }

    /// Page-aligned whatever its size. Holds stale bytes until written.
    pub fn aligned(len: usize) -> Self {
        Self::over(pool::take(len.max(MAPPED_MIN).next_power_of_two()).map(Memory::Pooled), len)
    }

    /// A copy that takes no more memory than its length, for bytes that will be kept.
    pub fn tight_copy(bytes: &[u8]) -> Bytes {
        let map = (bytes.len() >= MAPPED_MIN).then(|| Mapping::new(bytes.len())).flatten();
        let mut copy = Self::over(map.map(Memory::Mapped), bytes.len());
        copy.fill(bytes);
        copy.freeze()
    }

    fn over(memory: Option<Memory>, len: usize) -> Self {
        Self { memory: memory.unwrap_or_else(|| Memory::Heap(vec![0; len])), len, filled: 0 }
    }

    /// Appends as much of `bytes` as fits, and returns how much that was.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let (at, count) = (self.filled, bytes.len().min(self.len - self.filled));
        self.space()[at..at + count].copy_from_slice(&bytes[..count]);
        self.filled += count;
        count
    }

    /// For a buffer whose whole [`space`](Self::space) has been written.
    pub fn freeze_whole(mut self) -> Bytes {
        self.filled = self.len;
        self.freeze()
    }

    pub fn freeze(mut self) -> Bytes {
        match &mut self.memory {
            Memory::Heap(bytes) => {
                bytes.truncate(self.filled);
                std::mem::take(bytes).into()
            }
            Memory::Pooled(_) | Memory::Mapped(_) => Bytes::from_owner(self),
        }
    }

    /// The whole buffer, to read into.
    pub fn space(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Pooled(map) | Memory::Mapped(map) => &mut map[..self.len],
            Memory::Heap(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        match &self.memory {
            Memory::Pooled(map) | Memory::Mapped(map) => &map[..self.filled],
            Memory::Heap(bytes) => &bytes[..self.filled],
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Memory::Pooled(map) = std::mem::replace(&mut self.memory, Memory::Heap(Vec::new())) {
            pool::give(map);
        }
    }
}

/// The parts, one after another, in a buffer of their own.
pub fn copy(parts: &[impl AsRef<[u8]>]) -> Bytes {
    let mut buffer = Buffer::new(parts.iter().map(|part| part.as_ref().len()).sum());
    parts.iter().for_each(|part| _ = buffer.fill(part.as_ref()));
    buffer.freeze()
}

/// The same, but a lone part is not copied.
pub fn join(parts: Vec<Bytes>) -> Bytes {
    if let [only] = &parts[..] { only.clone() } else { copy(&parts) }
}

pub fn slices(parts: &[Bytes]) -> Vec<IoSlice<'_>> {
    parts.iter().map(|part| IoSlice::new(part)).collect()
}
