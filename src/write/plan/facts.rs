//! What the planner is told of the lease, the other mounts and the other nodes.

use std::time::Instant;

use super::{Gaps, Hidden};
use crate::write::draft::Drafts;
use crate::write::op::Seq;

/// What the other nodes of a `writers=many` job must have done with the files that they had closed.
#[derive(Clone, Debug, PartialEq)]
pub enum Gate {
    /// Stored or staged them. These directories are to be swapped.
    Staged(Vec<String>),
    /// Withdrawn their markers from these directories. Each comes with whether our own commit has ended its save.
    Withdrawn(Vec<(String, bool)>),
    /// As `Staged`, but stored those in the first directories. In the second they wait for a marker of ours.
    Stored(Vec<String>, Vec<String>),
    /// Stored them, and their markers, but for those in these directories.
    Committed(Vec<String>),
}

/// Which visible steps the lease allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permit {
    Nothing,
    Logs,
    All,
    /// The writer was replaced. What it has left can only add names, and needs no lease.
    Creates,
}

/// What the other mounts of the daemon owe. A delete may be the second half of a move to one of them.
#[derive(Clone, Default)]
pub struct Elsewhere {
    /// They have all that was closed before this, but for what is stuck.
    pub stored_before: Option<Instant>,
    /// When the stuck puts were made, in order.
    pub stuck: Vec<Instant>,
}

/// What the other nodes of a `writers=many` job are doing, by directory.
#[derive(Default)]
pub struct Others {
    pub broken: Gaps,
    /// Where they wait for markers to be withdrawn.
    pub staged: Vec<String>,
    /// Where they have a marker to withdraw.
    pub marked: Vec<String>,
    /// One of them has closed a marker, so the save that it is for is over.
    pub are_committing: bool,
}

/// What the planner must know of the world.
pub struct Facts<'a> {
    pub now: Instant,
    pub prefix: &'a str,
    pub drafts: &'a Drafts,
    pub last_seq: Seq,
    pub permit: Permit,
    /// Every condition must hold.
    pub is_strict: bool,
    /// What the stored lease certainly lists, and what it may list.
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
