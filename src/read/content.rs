//! One version of a file as the read path sees it: its object, how it is cut into units, and what its bytes are checked against.
//!
//! A unit is what is fetched, checked and published as one. It is whole cache blocks and whole chunks.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tokio::sync::OnceCell;

use super::parked::Parked;
use super::{ReadError, figures};
use crate::cache::Item;
use crate::index::NodeId;
use crate::manifest::Digest;
use crate::origin::ObjectRef;

/// A file without chunk hashes up to this size is one unit, so it is checked before any of it is served.
const WHOLE_UNIT_MAX: u64 = 8 << 20;

pub enum Proof {
    /// No manifest, or `verify=off`.
    None,
    /// One SHA-256 for each `chunk_bytes`.
    Chunks { chunk_bytes: u64, sha256: Vec<[u8; 32]> },
    /// Only the whole file can be checked, and it is too large for a unit.
    Deferred([u8; 32]),
}

impl Proof {
    pub fn new(size: u64, sha256: [u8; 32], chunks: Option<(u64, Vec<[u8; 32]>)>) -> Self {
        match chunks {
            Some((chunk_bytes, sha256)) => Self::Chunks { chunk_bytes, sha256 },
            None if size > WHOLE_UNIT_MAX => Self::Deferred(sha256),
            None => Self::Chunks { chunk_bytes: size.next_power_of_two(), sha256: vec![sha256] },
        }
    }
}

pub struct Content {
    pub object: ObjectRef,
    /// The index's id for it, if it has one.
    pub node: Option<NodeId>,
    /// The cache's entry, checked or not.
    pub entry: Item,
    /// The view of it that units are read from and stored in.
    pub view: Item,
    pub proof: Proof,
    /// A power of two.
    pub unit_bytes: u64,
    /// The ETag first seen, where the manifest gives none.
    pub seen_etag: OnceCell<Option<String>>,
    /// Whether any of it came from outside this node, and whether the cache turned any of that down.
    pub was_cold: AtomicBool,
    pub was_refused: AtomicBool,
    /// An offset that the cache was last seen to lack. While it does, the file is not whole.
    pub known_gap: AtomicU64,
    pub parked: Parked,
}

impl Content {
    pub fn new(object: ObjectRef, node: Option<NodeId>, entry: Item, proof: Proof, block_bytes: u64) -> Self {
        let block_bytes = if entry.is_small() { entry.size().next_power_of_two() } else { block_bytes };
        let (view, unit_bytes) = match proof {
            Proof::Chunks { chunk_bytes, .. } => (entry.strict(), chunk_bytes.max(block_bytes)),
            Proof::None | Proof::Deferred(_) => (entry, block_bytes),
        };
        let (seen_etag, was_cold, was_refused, known_gap, parked) = Default::default();
        Self {
            object,
            node,
            entry,
            view,
            proof,
            unit_bytes,
            seen_etag,
            was_cold,
            was_refused,
            known_gap,
            parked,
        }
    }

    pub fn size(&self) -> u64 {
        self.entry.size()
    }

    pub fn checks_units(&self) -> bool {
        matches!(self.proof, Proof::Chunks { .. })
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self.proof, Proof::Deferred(_))
    }

    pub fn may_end_unchecked(&self, read: &Range<u64>) -> bool {
        self.is_deferred() && read.end == self.size()
    }

    /// `range`, widened to whole units.
    pub fn widen(&self, range: Range<u64>) -> Range<u64> {
        range.start - range.start % self.unit_bytes
            ..range.end.next_multiple_of(self.unit_bytes).min(self.size())
    }

    pub fn units(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        cut(self.widen(range), self.unit_bytes)
    }

    /// Checks the unit at `offset`, if units can be checked.
    pub fn check(&self, offset: u64, unit: &[u8]) -> Result<(), ReadError> {
        let Proof::Chunks { chunk_bytes, sha256 } = &self.proof else { return Ok(()) };
        let mut expected = sha256.iter().skip((offset / chunk_bytes) as usize);
        let is_right =
            unit.chunks(*chunk_bytes as usize).all(|chunk| expected.next() == Some(&Digest::of(chunk).0));
        if is_right { Ok(()) } else { Err(self.mismatch()) }
    }

    /// Checks a whole file from a pack, also under `verify=off`: no ETag vouches for those bytes.
    pub fn check_packed(&self, file: &[u8]) -> Result<(), ReadError> {
        if self.object.sha256 == Some(Digest::of(file).0) { Ok(()) } else { Err(self.mismatch()) }
    }

    /// Counts a failed check.
    pub fn mismatch(&self) -> ReadError {
        figures::HASH_FAILURES.add(1);
        ReadError::Corrupt { key: self.object.key.clone() }
    }
}

/// Cuts `range` at each multiple of `step`.
pub fn cut(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let steps = if range.is_empty() { 0..0 } else { range.start / step..range.end.div_ceil(step) };
    steps.map(move |at| (at * step).max(range.start)..(at + 1).saturating_mul(step).min(range.end))
}

pub fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}
