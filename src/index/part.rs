//! A prefix's index at its place in the mount: how its ids and paths show there.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::listing::Summary;
use super::prefix::Prefix;
use super::{Entry, NodeId};

/// A prefix's own ids fit in these. The bits above number the part.
const ID_BITS: u32 = 32;
/// So that ids stay below 2^62.
const PART_NUMBERS: u64 = 1 << 30;

/// The prefix's directory `inner` shows as the mount's directory `outer`. Each is empty or ends in `/`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seat {
    pub inner: String,
    pub outer: String,
}

impl Seat {
    /// `None` for a path that the mount doesn't show.
    pub fn shown(&self, mut path: String) -> Option<String> {
        path.starts_with(&self.inner).then(|| path.replace_range(..self.inner.len(), &self.outer))?;
        Some(path)
    }
}

pub struct Part {
    pub prefix: Prefix,
    pub seat: Seat,
    /// Added to the prefix's ids.
    pub base: u64,
    /// The prefix's id of `seat.inner`, and the mount's of `seat.outer`.
    pub top: NodeId,
    at: NodeId,
    /// Those of a `top` that is not the prefix's root, which take a walk.
    top_totals: OnceLock<(Summary, bool)>,
}

impl Part {
    /// Shows the prefix's directory `top` in the mount's directory `at`.
    pub fn new(prefix: Prefix, seat: Seat, base: u64, top: NodeId, at: NodeId) -> Self {
        Self { prefix, seat, base, top, at, top_totals: OnceLock::new() }
    }

    /// Shows the prefix's directory `top` as the root.
    pub fn at_root(prefix: Prefix, seat: Seat, top: NodeId) -> Self {
        Self::new(prefix, seat, 0, top, NodeId::ROOT)
    }

    /// A revision's part is numbered by its manifest's id, so its ids last as long as that.
    pub fn base_for(manifest: NodeId) -> Option<u64> {
        (manifest.0 < PART_NUMBERS).then_some(manifest.0 << ID_BITS)
    }

    /// 0 for the part at the root.
    pub fn number_of(id: NodeId) -> u64 {
        id.0 >> ID_BITS
    }

    pub fn inner(&self, id: NodeId) -> NodeId {
        if id == self.at { self.top } else { NodeId(id.0 - self.base) }
    }

    pub fn outer(&self, id: NodeId) -> NodeId {
        if id == self.top { self.at } else { NodeId(id.0 + self.base) }
    }

    pub fn shown(&self, entry: Entry) -> Entry {
        Entry { id: self.outer(entry.id), ..entry }
    }

    /// The sum of the listings at and below the prefix's `dir`, and whether none is missing.
    pub fn totals(&self, dir: NodeId) -> (Summary, bool) {
        let sum = || self.prefix.tree.totals_under(dir).unwrap_or_default();
        if dir == self.top && dir != NodeId::ROOT { *self.top_totals.get_or_init(sum) } else { sum() }
    }
}
