//! What the index says about one name, and which names it can show.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::origin::{FOLDER_SUFFIX, HIDDEN_DIR, SYMLINK_SUFFIX};

/// A file's id names one object version, and stays valid after the object is replaced. A directory's
/// id names its path. Ids are below 2^62 and are never reused within a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    pub const ROOT: Self = Self(1);

    /// The form in which ids are stored.
    pub(super) fn slot(self) -> u32 {
        self.0 as u32
    }

    pub(super) fn of_slot(slot: u32) -> Self {
        Self(slot.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// been listed gets the time of the mount, or that at which it appeared. It never changes.
    pub mtime: SystemTime,
}

const MAX_NAME_BYTES: usize = 255;

/// Whether the kernel can show `name`, and it isn't the one that warmfs reserves.
pub(super) fn is_showable(name: &str) -> bool {
    !matches!(name, "" | "." | ".." | HIDDEN_DIR)
        && name.len() <= MAX_NAME_BYTES
        && !name.contains(['\0', '/'])
}

/// What the last part of a key shows as, if it can be shown.
pub(super) fn shown_as(leaf: &str, size: u64) -> Option<(&str, Kind)> {
    if let Some(name) =
        leaf.strip_suffix(FOLDER_SUFFIX).filter(|name| size == 0 && is_showable(name) && is_showable(leaf))
    {
        return Some((name, Kind::Dir));
    }
    match leaf.strip_suffix(SYMLINK_SUFFIX) {
        Some(name) if is_showable(name) => Some((name, Kind::Symlink)),
        _ => is_showable(leaf).then_some((leaf, Kind::File)),
    }
}
