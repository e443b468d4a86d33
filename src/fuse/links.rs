//! Lets a program check a link that it has just made.
//!
//! A link is a copy, with an inode of its own. `git clone` compares the inode numbers after each `link`, and stops
//! if they differ. So the caller's first `stat` of the copy shows the original's number.

use parking_lot::Mutex;

use crate::index::NodeId;

/// A link is forgotten once about this many newer nodes exist.
const SLOTS: usize = 256;

struct Link {
    thread: u32,
    copy: NodeId,
    original: NodeId,
}

pub struct NewLinks([Mutex<Option<Link>>; SLOTS]);

impl NewLinks {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::new(None)))
    }

    pub fn add(&self, thread: u32, copy: NodeId, original: NodeId) {
        *self.slot(copy).lock() = Some(Link { thread, copy, original });
    }

    /// The original, if `thread` has made `copy` and has not asked before.
    pub fn take(&self, thread: u32, copy: NodeId) -> Option<NodeId> {
        self.slot(copy).lock().take_if(|it| it.thread == thread && it.copy == copy).map(|it| it.original)
    }

    fn slot(&self, copy: NodeId) -> &Mutex<Option<Link>> {
        &self.0[copy.0 as usize % SLOTS]
    }
}
