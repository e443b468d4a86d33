//! Open files: their handles, how the kernel reaches their bytes, and their drafts.

pub mod drafts;
pub mod fast_path;
pub mod following;
pub mod handles;
pub mod live;
pub mod reads;
pub mod writes;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::CallId;

/// A release that is going to follow a close does so within this.
pub const RELEASE_LAG: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HandleId(pub u64);

impl HandleId {
    /// For an open that leaves nothing to remember.
    pub const NONE: Self = Self(0);
    const COUNTED: u64 = 1 << 63;

    /// A file's handle is named after the call that opened it, so a call that is sent again finds it.
    pub fn of(call: CallId) -> Self {
        Self(call.0)
    }

    /// For a reader that the tree only counts.
    pub fn counted(call: CallId) -> Self {
        Self(call.0 | Self::COUNTED)
    }

    pub fn is_counted(self) -> bool {
        self.0 & Self::COUNTED != 0
    }

    /// Where the directories' handles begin. Random, so that no handle of an earlier process is given out again.
    pub fn first() -> u64 {
        fastrand::u64(2..1 << 62)
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct OpenMode {
    pub read: bool,
    pub write: bool,
    pub append: bool,
    pub truncate: bool,
    pub exclusive: bool,
    /// `O_SYNC` or `O_DSYNC`.
    pub sync: bool,
    /// `O_DIRECT`. It matters only until the open is answered.
    #[serde(skip)]
    pub direct: bool,
}

impl OpenMode {
    /// Only `execve` opens a file neither to read nor to write. Its handle lasts until the program ends.
    pub fn runs(self) -> bool {
        !self.read && !self.write
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Io {
    /// Through the page cache.
    Cached { keep_pages: bool },
    /// Each read and write comes straight to us. Mappings still use the page cache.
    Direct,
    /// With the id of the backing file.
    Passthrough(u32),
}

pub struct Opened {
    pub handle: HandleId,
    pub io: Io,
    pub wants_flush: bool,
    /// Its reads and writes come to us though it has a backing file.
    pub is_direct: bool,
}
