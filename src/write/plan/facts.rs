//! What the planner is told of the lease, the other mounts and the other nodes.

use std::time::Instant;

use super::{Gaps, Hidden};
use crate::write::draft::Drafts;
use crate::write::op::Seq;

/// What a round waits for from the other nodes of a `writers=many` job. It concerns the files that they had closed
/// when the wait began.
#[derive(Clone, Debug, PartialEq)]
pub enum Gate {
    /// Their files are stored or staged. We are about to swap these directories.
    Staged(Vec<String>),
    /// Their markers in these directories are withdrawn. The flag says that a commit of ours has ended the save
    /// there.
    Withdrawn(Vec<(String, bool)>),
    /// Their files are stored or staged, and those in the first list of directories are stored. Those in the second
    /// list may stay staged, because they wait for us to withdraw a marker.
    Stored(Vec<String>, Vec<String>),
    /// Their files and markers are stored, except in these directories.
    Committed(Vec<String>),
}

/// Which visible steps the lease allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permit {
    Nothing,
    Logs,
    All,
    /// This writer was replaced. Its remaining changes only create new keys, which needs no lease.
    Creates,
}

/// What the other mounts of the daemon owe. A delete may be the second half of a move to one of them.
#[derive(Clone, Default)]
pub struct Elsewhere {
    /// They have stored all that was closed before this time, except the puts in `stuck`.
    pub stored_before: Option<Instant>,
    /// When the stuck puts were made, in order.
    pub stuck: Vec<Instant>,
}

/// What the other nodes of a `writers=many` job are doing, by directory.
#[derive(Default)]
pub struct Others {
    pub broken: Gaps,
    /// Directories in which they have staged files, and wait for markers to be withdrawn.
    pub staged: Vec<String>,
    /// Where they have a marker to withdraw.
    pub marked: Vec<String>,
    /// One of them has closed a marker, which shows that its save is over.
    pub are_committing: bool,
}

/// What the planner must know of the world.
pub struct Facts<'a> {
    pub now: Instant,
    pub prefix: &'a str,
    pub drafts: &'a Drafts,
    pub last_seq: Seq,
    pub permit: Permit,
    /// A change whose conditional write fails is given up, and not sent again without the condition.
    pub is_strict: bool,
    /// The directories that the stored lease lists for certain. `maybe_listed` adds those of writes with no answer
    /// yet.
    pub listed: &'a Hidden,
    pub maybe_listed: &'a Hidden,
    pub has_peers: bool,
    pub others: &'a Others,
    pub elsewhere: &'a Elsewhere,
}

impl Facts<'_> {
    pub(super) fn lists(&self, dir: &str, unless: Option<&String>) -> bool {
        self.listed.get(dir).is_some_and(|listed| listed.is_none() || listed.as_ref() == unless)
    }
}
