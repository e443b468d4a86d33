//! What the index says about one name.

use std::time::SystemTime;

/// A file's id names one object version, and stays valid after the object is replaced. A directory's
/// id names its path. Ids are far below 2^62 and are never reused within a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u64);

impl NodeId {
    pub const ROOT: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Dir,
    Symlink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: NodeId,
    pub kind: Kind,
    /// 0 for a directory; the length of the target for a symlink.
    pub size: u64,
    /// For a directory: its marker's time, else its newest child's. One that is shown before it has
    /// been listed gets the time of the mount, and keeps it under `snapshot`.
    pub mtime: SystemTime,
}
