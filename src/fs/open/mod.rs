//! Open files: their handles, how the kernel reaches their bytes, and their drafts.

pub mod drafts;
pub mod fast_path;
pub mod handles;
pub mod live;
pub mod reads;
pub mod writes;

use std::sync::Arc;
use std::time::Duration;

use super::Backing;

/// A release that is going to follow a close does so within this.
pub const RELEASE_LAG: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

impl HandleId {
    /// For an open that leaves nothing to remember.
    pub const NONE: Self = Self(0);
    /// For a reader that the tree only counts, by its inode.
    pub const COUNTED: Self = Self(1);

    /// Where a table of handles begins to count. Random, so that no handle of an earlier process is given out again.
    pub fn first() -> u64 {
        fastrand::u64(2..1 << 62)
    }
}

#[derive(Clone, Copy, Default)]
pub struct OpenMode {
    pub read: bool,
    pub write: bool,
    pub append: bool,
    pub truncate: bool,
    pub exclusive: bool,
    /// `O_SYNC` or `O_DSYNC`.
    pub sync: bool,
}

pub enum Io {
    /// Through the page cache.
    Cached {
        keep_pages: bool,
    },
    /// Each read and write comes straight to us. Mappings still use the page cache.
    Direct,
    Passthrough(Arc<dyn Backing>),
}

pub struct Opened {
    pub handle: HandleId,
    pub io: Io,
    pub wants_flush: bool,
}
