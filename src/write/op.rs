//! One change that the store is owed.

use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::blob::{Blob, Need};
use super::draft::{Failure, Progress};
use crate::index::Kind;
use crate::origin::{HIDDEN_DIR, SYMLINK_SUFFIX};
use crate::path::split;

/// After more failures than this without an answer, a change no longer counts as about to succeed.
const FRESH_FAILURES: u32 = 3;

/// A position in the order of closes, renames and deletes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seq(pub u64);

/// A key below the mount's prefix.
pub type Key = Arc<str>;

pub fn key_of(path: &str, kind: Kind) -> Key {
    match kind {
        Kind::File => path.into(),
        Kind::Dir => [path, "/"].concat().into(),
        Kind::Symlink => [path, SYMLINK_SUFFIX].concat().into(),
    }
}

pub fn path_of(key: &str) -> (&str, Kind) {
    let dir = key.strip_suffix('/').map(|path| (path, Kind::Dir));
    dir.or(key.strip_suffix(SYMLINK_SUFFIX).map(|path| (path, Kind::Symlink))).unwrap_or((key, Kind::File))
}

/// The directories that hold a key, from the root down. A directory's own key counts as inside it.
pub fn dirs_above(key: &str) -> impl DoubleEndedIterator<Item = &str> {
    std::iter::once("").chain(key.match_indices('/').map(|(end, _)| &key[..end]))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Data,
    /// A closed file that matches `live_files`.
    Live,
    /// Nothing waits for it: a copy of an open file that is no marker, or bookkeeping.
    Snapshot,
    /// A commit for its own directory and all below it.
    Marker,
    /// A commit that names a checkpoint elsewhere. It covers the files that were saved since the previous pointer.
    Pointer,
    /// A symlink, which counts as a pointer.
    Link,
    Directory,
    /// A directory that was renamed into place, which commits all below it.
    Placed,
    /// A directory marker that only keeps a directory from vanishing with its last file.
    Kept,
}

impl Class {
    pub fn is_pointer(self) -> bool {
        matches!(self, Self::Pointer | Self::Link)
    }

    pub fn is_commit(self) -> bool {
        self.is_pointer() || matches!(self, Self::Marker | Self::Placed)
    }

    pub fn is_log(self) -> bool {
        matches!(self, Self::Live | Self::Snapshot)
    }
}

/// What the store has under a key, as far as this mount knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Base {
    Absent,
    /// By its ETag.
    Version(String),
    /// Something, or perhaps nothing.
    Unknown,
}

pub struct Op {
    pub seq: Seq,
    /// The sequence number of the oldest change that this one has replaced, or its own.
    pub first: Seq,
    /// The same, leaving out the changes that a running upload already carries.
    pub unsent: Seq,
    pub key: Key,
    pub class: Class,
    /// What the key is to hold; nothing for a delete.
    pub blob: Option<Need>,
    pub mtime: SystemTime,
    pub progress: Progress,
    pub failures: u32,
    pub base: Base,
    /// A put may have reached the key although we got no answer.
    pub was_tried: bool,
    /// A lost writer that came back may have put the key since the mount saw it.
    pub is_contested: bool,
    /// The content is an edit of `base`, and must not overwrite any other version.
    pub is_edit: bool,
    /// The key's old content may be part of a committed checkpoint.
    pub is_vouched: bool,
    /// Putting it alone would damage a checkpoint in the store, so it waits for the end of its save.
    pub is_guarded: bool,
    /// It no longer waits for the end of that save.
    pub is_forced: bool,
    /// The program removed this marker or directory, even if it has made it again since.
    pub was_removed: bool,
    /// The store would not let this marker be withdrawn.
    pub stays: bool,
    /// The length of the path of its checkpoint directory.
    pub checkpoint: Option<usize>,
    /// It adds a file to that directory, which is not whole without it.
    pub fills: bool,
    /// What the key held before. Renamed or open files may still be reading it from there.
    pub displaced: Vec<Weak<Blob>>,
    /// For a commit or a delete: the directory of the last file closed before it.
    pub follows: Option<Key>,
    /// For a pointer: it commits the changes after this one.
    pub after: Seq,
    /// When the oldest change that it has replaced was made.
    pub since: Instant,
    pub made: Instant,
    /// The end of the pause between uploads of a file that keeps changing.
    pub quiet_until: Instant,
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
            progress: Progress::Queued,
            failures: 0,
            base: Base::Absent,
            was_tried: false,
            is_contested: false,
            is_edit: false,
            is_vouched: false,
            is_guarded: false,
            is_forced: false,
            was_removed: blob.is_none() && matches!(class, Class::Marker | Class::Directory),
            stays: false,
            checkpoint: None,
            fills: false,
            displaced: Vec::new(),
            follows: None,
            after: Seq(0),
            since: now,
            made: now,
            quiet_until: now,
        }
    }

    pub fn is_put(&self) -> bool {
        self.blob.is_some()
    }

    pub fn is_commit(&self) -> bool {
        self.is_put() && self.class.is_commit()
    }

    /// Whether it is a directory that takes the place of whatever had its name.
    pub fn replaces_dir(&self) -> bool {
        self.is_put() && (self.class == Class::Placed || self.class == Class::Directory && self.was_removed)
    }

    /// Whether it waits for the files closed before it.
    pub fn is_barrier(&self) -> bool {
        !self.is_put() || self.class.is_commit() || self.replaces_dir()
    }

    /// Whether a checkpoint is incomplete without it.
    pub fn is_checkpoint_part(&self) -> bool {
        self.is_put() && !self.class.is_log() && self.class != Class::Kept
    }

    pub fn is_bookkeeping(&self) -> bool {
        self.dir() == HIDDEN_DIR
    }

    /// Logs need no lease. They are written for a whole job, and the lease would have to be renewed all that time.
    pub fn needs_lease(&self) -> bool {
        !(self.is_put() && self.class.is_log())
    }

    pub fn overwrites(&self) -> bool {
        self.base != Base::Absent
    }

    pub fn may_be_stored(&self) -> bool {
        self.overwrites() || self.was_tried || self.is_contested
    }

    /// Whether an old version of this marker may be in the store, and can be withdrawn.
    pub fn is_standing(&self) -> bool {
        self.class == Class::Marker && self.may_be_stored() && !self.stays
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.progress.failure()
    }

    /// Whether it has failed in a way that the next try will probably overcome.
    pub fn is_retrying(&self) -> bool {
        self.failure().is_some_and(|failure| !failure.is_lasting) && self.failures <= FRESH_FAILURES
    }

    pub fn is_staged(&self) -> bool {
        matches!(self.progress, Progress::Staged)
    }

    pub fn bytes(&self) -> u64 {
        self.blob.as_ref().map_or(0, |blob| blob.len())
    }

    pub fn path(&self) -> &str {
        path_of(&self.key).0
    }

    /// The directory that it is in, or that it is.
    pub fn dir(&self) -> &str {
        split(&self.key).0
    }

    pub fn checkpoint_dir(&self) -> Option<&str> {
        self.key.get(..self.checkpoint?)
    }

    /// Takes the place of an older change to the same key.
    pub fn absorb(&mut self, older: &mut Self, older_is_sending: bool) {
        self.first = self.first.min(older.first);
        if !older_is_sending {
            self.unsent = self.unsent.min(older.unsent);
        }
        (self.base, self.was_tried) = (older.base.clone(), older.was_tried);
        self.is_edit &= older.is_edit && !older.was_tried;
        self.is_contested |= older.is_contested;
        self.is_vouched |= older.is_vouched;

        self.was_removed |= older.was_removed;
        self.since = self.since.min(older.since);
        self.class = match (self.class, older.class) {
            _ if !older.is_put() || !self.is_put() => self.class,
            (Class::Snapshot | Class::Kept, older) if older != Class::Kept => older,
            (class, _) => class,
        };
        self.displaced.append(&mut older.displaced);
        self.displaced.retain(|blob| blob.strong_count() > 0);
    }
}
