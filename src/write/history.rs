//! The facts about earlier changes that a new change is classified by.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use super::op::{Class, Key, Op, Seq, dirs_above};

/// Past this many directories with pointers the table is cleared. The next pointer in each then waits for all earlier
/// files.
const MOST_POINTER_DIRS: usize = 1024;

/// Which files a commit or a delete follows.
#[derive(Default)]
pub struct Saves {
    last_file: Option<(Seq, Key)>,
    /// By directory: the sequence number of its last pointer, and of the start of the save that this pointer commits.
    pointers: HashMap<String, (Seq, Seq)>,
}

impl Saves {
    /// Whether `op` is the last file to have been closed. It may have been released, and so queued, after later
    /// changes.
    pub fn is_last(&self, op: &Op) -> bool {
        op.is_put()
            && op.class == Class::Data
            && self.last_file.as_ref().is_none_or(|(seq, _)| *seq <= op.seq)
    }

    /// Tracks a change that the last server queued.
    pub fn resume(&mut self, op: &Op) {
        if self.is_last(op) {
            self.last_file = Some((op.seq, op.dir().into()));
        }
    }

    /// Records which files a commit or a delete follows. `is_new`: nothing had the name until now.
    pub fn place(&mut self, op: &mut Op, is_new: bool) {
        if op.is_barrier() {
            op.follows = self.last_file.as_ref().map(|(_, dir)| dir.clone());
        } else if self.is_last(op) {
            self.last_file = Some((op.seq, op.dir().into()));
        }
        if op.is_put() && op.class.is_pointer() {
            if self.pointers.len() >= MOST_POINTER_DIRS {
                self.pointers.clear();
            }
            let (last, began) = self.pointers.entry(op.dir().to_owned()).or_default();
            if self.last_file.as_ref().is_some_and(|(file, _)| file > last) {
                *began = *last;
            }
            *last = op.seq;
            // A pointer under a new name is an entry of a table's log, which depends on all earlier files.
            op.after = if is_new && op.class == Class::Pointer { Seq(0) } else { *began };
        }
    }
}

/// When keys, and anything below directories, last changed in the store. By hash, since this has an entry
/// for every file of the last minutes; a collision only makes a name seem busy.
#[derive(Default)]
pub struct Recent {
    times: HashMap<u64, Instant>,
    hasher: RandomState,
    /// What changed before this is not known.
    began: Option<Instant>,
}

impl Recent {
    pub fn begin_at(&mut self, now: Instant) {
        self.began = Some(now);
    }

    pub fn knows(&self, time: Instant) -> bool {
        self.began < Some(time)
    }

    pub fn add(&mut self, key: &str, now: Instant) {
        self.times.insert(self.hasher.hash_one((key, false)), now);
        for dir in dirs_above(key) {
            self.times.insert(self.hasher.hash_one((dir, true)), now);
        }
    }

    pub fn of(&self, key: &str) -> Option<Instant> {
        self.times.get(&self.hasher.hash_one((key, false))).copied()
    }

    pub fn below(&self, dir: &str) -> Option<Instant> {
        self.times.get(&self.hasher.hash_one((dir, true))).copied()
    }

    pub fn forget_before(&mut self, time: Instant) {
        self.times.retain(|_, at| *at >= time);
        self.times.shrink_to(2 * self.times.len());
    }
}
