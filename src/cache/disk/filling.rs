//! The state that is shared by the threads which write one large object.

use std::collections::VecDeque;
use std::ops::Range;

/// More requests than this are never under way for one object.
const MOST_RESERVED: usize = 4096;

#[derive(Default)]
pub struct Filling {
    writers: usize,
    /// Whether the seal was unbroken when the first of the current writers began.
    was_sealed: bool,
    /// The ranges that have been allocated ahead of their blocks, newest last.
    reserved: VecDeque<Range<u64>>,
}

impl Filling {
    /// Counts a writer. Only the first checks the seal, since the writes under way have changed the file's
    /// fingerprint.
    pub fn enter<E>(&mut self, is_sealed: impl FnOnce() -> Result<bool, E>) -> Result<(), E> {
        if self.writers == 0 {
            self.was_sealed = is_sealed()?;
        }
        self.writers += 1;
        Ok(())
    }

    /// Returns whether the file is to be sealed again.
    pub fn leave(&mut self) -> bool {
        self.writers -= 1;
        self.was_sealed
    }

    pub fn has_room_for(&self, block: &Range<u64>) -> bool {
        self.reserved.iter().rev().any(|range| range.start <= block.start && block.end <= range.end)
    }

    pub fn reserve(&mut self, range: Range<u64>) {
        if self.reserved.len() == MOST_RESERVED {
            self.reserved.pop_front();
        }
        self.reserved.push_back(range);
    }
}
