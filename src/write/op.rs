//! One change that the store is owed.

use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::blob::{Blob, Need};
use crate::index::Kind;
use crate::path::split;
use crate::store::SYMLINK_SUFFIX;

/// A position in the order of closes, renames and deletes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seq(pub u64);

/// A key below the mount's prefix.
pub type Key = Arc<str>;

pub fn key_of(path: &str, kind: Kind) -> Key {
    match kind {
        Kind::File => path.into(),
        Kind::Dir => format!("{path}/").into(),
        Kind::Symlink => format!("{path}{SYMLINK_SUFFIX}").into(),
    }
}

pub fn path_of(key: &str) -> (&str, Kind) {
    let dir = key.strip_suffix('/').map(|path| (path, Kind::Dir));
    dir.or(key.strip_suffix(SYMLINK_SUFFIX).map(|path| (path, Kind::Symlink))).unwrap_or((key, Kind::File))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Data,
    /// A closed file that matches `live_files`.
    Live,
    /// No marker or delete waits for it: a copy of an open file that is no marker, or bookkeeping.
    Snapshot,
    Marker,
    Link,
    Directory,
    /// A directory marker that only keeps a directory from vanishing with its last file.
    Kept,
}

/// The steps of a batch, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Data,
    Markers,
    MarkerDeletes,
    Deletes,
    DirectoryDeletes,
}

impl Phase {
    pub const ALL: [Self; 5] =
        [Self::Data, Self::Markers, Self::MarkerDeletes, Self::Deletes, Self::DirectoryDeletes];
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: String,
    pub at: Instant,
    pub retry_at: Instant,
    pub count: u32,
}

pub struct Op {
    pub seq: Seq,
    /// The oldest change that this one stands for.
    pub first: Seq,
    /// The oldest of them that no running upload carries.
    pub unsent: Seq,
    pub key: Key,
    pub class: Class,
    /// What the key is to hold; nothing for a delete.
    pub blob: Option<Need>,
    pub mtime: SystemTime,
    /// The key may be in the store.
    pub stored: bool,
    /// The key was in the store before this change was made.
    pub overwrites: bool,
    /// A marker that the program removed, whatever it put there afterwards.
    pub withdrawn: bool,
    /// What the key held before. Renamed or open files may still be reading it from there.
    pub displaced: Vec<Weak<Blob>>,
    /// For a marker or a delete: the directory of the last file closed before it.
    pub follows: Option<Key>,
    pub since: Instant,
    /// The end of the pause between uploads of a file that keeps changing.
    pub quiet_until: Instant,
    pub failure: Option<Failure>,
}

impl Op {
    pub fn new(seq: Seq, key: Key, class: Class, blob: Option<&Arc<Blob>>, now: Instant) -> Self {
        Self {
            seq,
            first: seq,
            unsent: seq,
            key,
            class,
            blob: blob.map(Blob::need),
            mtime: SystemTime::UNIX_EPOCH,
            stored: false,
            overwrites: false,
            withdrawn: blob.is_none() && class == Class::Marker,
            displaced: Vec::new(),
            follows: None,
            since: now,
            quiet_until: now,
            failure: None,
        }
    }

    pub fn phase(&self) -> Phase {
        match (self.blob.is_some(), self.class) {
            (true, Class::Marker | Class::Link) => Phase::Markers,
            (true, _) => Phase::Data,
            (false, Class::Marker | Class::Link) => Phase::MarkerDeletes,
            (false, Class::Directory | Class::Kept) => Phase::DirectoryDeletes,
            (false, _) => Phase::Deletes,
        }
    }

    /// Whether it is a marker or a delete, and so waits for the files closed before it.
    pub fn is_barrier(&self) -> bool {
        self.phase() != Phase::Data
    }

    pub fn bytes(&self) -> u64 {
        self.blob.as_ref().map_or(0, |blob| blob.len())
    }

    pub fn path(&self) -> &str {
        path_of(&self.key).0
    }

    pub fn dir(&self) -> &str {
        split(&self.key).0
    }

    /// Whether a checkpoint is incomplete without it.
    pub fn is_checkpoint_part(&self) -> bool {
        self.blob.is_some() && !matches!(self.class, Class::Live | Class::Snapshot | Class::Kept)
    }

    /// Takes the place of an older change to the same key.
    pub fn absorb(&mut self, older: &mut Self, older_is_running: bool) {
        self.first = self.first.min(older.first);
        if !older_is_running {
            self.unsent = self.unsent.min(older.unsent);
        }
        self.stored = older.stored;
        self.overwrites = older.overwrites;
        self.withdrawn |= older.withdrawn;
        self.since = self.since.min(older.since);
        if self.class == Class::Snapshot && older.blob.is_some() {
            self.class = older.class;
        }
        if self.class == Class::Kept && older.class == Class::Directory && older.blob.is_some() {
            self.class = Class::Directory;
        }
        self.displaced.append(&mut older.displaced);
        self.displaced.retain(|blob| blob.strong_count() > 0);
    }
}
