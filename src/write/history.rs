//! What the next change must know of the earlier ones.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use super::op::{Class, Key, Op, Seq, dirs_above};

/// With more directories that have pointers, the next pointer in each vouches for all before it.
const MOST_POINTER_DIRS: usize = 1024;

/// Which files a commit or a delete follows.
#[derive(Default)]
pub struct Saves {
    last_file: Option<(Seq, Key)>,
    /// By directory: the last pointer there, and where the save that it vouched for began.
    pointers: HashMap<String, (Seq, Seq)>,
}

impl Saves {
    /// Whether no file was closed after this one. Its release may have come after other changes.
    pub fn is_last(&self, op: &Op) -> bool {
        op.is_put()
            && op.class == Class::Data
            && self.last_file.as_ref().is_none_or(|(seq, _)| *seq <= op.seq)
    }

    /// `is_new`: nothing had the name until now.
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
            // Each entry of a table's log builds on all before it.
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
}

impl Recent {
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
