//! One directory's entries.
//!
//! A directory's first listing lies in the arena: a [`Summary`], then 32-bit ids in name order. Those
//! that replace it are on the heap, so that a directory which keeps changing doesn't fill the arena.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arena::MAX_BYTES;
use super::error::Result;
use super::record::{Nodes, Record};
use super::{Entry, Kind, NodeId};

const SMALL_FILE_BYTES: u64 = 1 << 20;
const SUMMARY_BYTES: usize = 32;
const SLOT_BYTES: usize = 4;

/// Counts of one listing, or of many. Sums wrap, so that taking a listing out undoes putting it in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Symlinks included.
    pub files: u64,
    pub dirs: u64,
    pub hidden: u64,
    pub small_files: u64,
    pub bytes: u64,
    pub small_bytes: u64,
}

impl Summary {
    pub fn count(&mut self, kind: Kind, size: u64) {
        let (files, small) = (u64::from(kind != Kind::Dir), u64::from(size <= SMALL_FILE_BYTES));
        let (small_files, small_bytes) = (files * small, size * small);
        self.add(&Self { files, dirs: 1 - files, hidden: 0, small_files, bytes: size, small_bytes });
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::wrapping_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::wrapping_sub);
    }

    fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        self.files = with(self.files, other.files);
        self.dirs = with(self.dirs, other.dirs);
        self.hidden = with(self.hidden, other.hidden);
        self.small_files = with(self.small_files, other.small_files);
        self.bytes = with(self.bytes, other.bytes);
        self.small_bytes = with(self.small_bytes, other.small_bytes);
    }

    fn encode(&self) -> Vec<u8> {
        let counts = [self.files, self.dirs, self.hidden, self.small_files].map(|n| (n as u32).to_le_bytes());
        [counts.as_flattened(), &self.bytes.to_le_bytes(), &self.small_bytes.to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Self {
        let (counts, sums) = (bytes.as_chunks::<4>().0, bytes.as_chunks::<8>().0);
        let count = |at: usize| u32::from_le_bytes(counts[at]).into();
        let sum = |at: usize| u64::from_le_bytes(sums[at]);
        let (files, dirs, hidden, small_files) = (count(0), count(1), count(2), count(3));
        Self { files, dirs, hidden, small_files, bytes: sum(2), small_bytes: sum(3) }
    }
}

/// One directory's entries, sorted by the bytes of their names. Immutable and cheap to clone.
#[derive(Clone)]
pub struct Listing {
    nodes: Arc<Nodes>,
    dir: NodeId,
    pub(super) summary: Summary,
    /// Its offset in the arena, or for one on the heap a number beyond all offsets.
    id: u64,
    heap: Option<Arc<Vec<u32>>>,
    /// What the mount adds to its entries' ids.
    base: u64,
}

/// A listing, as the next server can find it again.
#[derive(Serialize, Deserialize)]
pub struct SavedListing {
    dir: NodeId,
    summary: Summary,
    id: u64,
    heap: Option<Vec<u32>>,
    pub(super) base: u64,
}

impl Listing {
    pub fn saved(&self) -> SavedListing {
        let Self { dir, summary, id, base, .. } = *self;
        SavedListing { dir, summary, id, heap: self.heap.as_deref().cloned(), base }
    }

    pub(super) fn resume(
        nodes: &Arc<Nodes>,
        SavedListing { dir, summary, id, heap, base }: SavedListing,
    ) -> Self {
        Self { nodes: nodes.clone(), dir, summary, id, heap: heap.map(Arc::new), base }
    }

    pub fn len(&self) -> usize {
        (self.summary.files + self.summary.dirs) as usize
    }

    /// `None` only past the end.
    pub fn get(&self, position: usize) -> Option<(&str, Entry)> {
        let record = (position < self.len()).then(|| self.record(position))?.ok()?;
        Some((record.name, self.shown(self.nodes.entry(&record).ok()?)))
    }

    pub fn find(&self, name: &str) -> Option<Entry> {
        Some(self.shown(self.nodes.entry(&self.search(name).ok()??).ok()?))
    }

    /// With an archive as a file.
    pub(super) fn plain_entry(&self, position: usize) -> Result<Entry> {
        Ok(self.shown(self.nodes.plain_entry(&self.record(position)?)?))
    }

    fn shown(&self, entry: Entry) -> Entry {
        Entry { id: NodeId(self.base + entry.id.0), ..entry }
    }

    pub(super) fn in_part(self, base: u64) -> Self {
        Self { base, ..self }
    }

    pub(super) fn empty(nodes: &Arc<Nodes>, dir: NodeId) -> Self {
        let (summary, heap) = (Summary::default(), Some(Arc::default()));
        Self { nodes: nodes.clone(), dir, summary, id: u64::MAX, heap, base: 0 }
    }

    /// Listings of one directory with equal ids have the same entries.
    pub fn id(&self) -> (u64, u64) {
        (self.base, self.id)
    }

    pub(super) fn read(nodes: &Arc<Nodes>, dir: NodeId, offset: u64) -> Result<Self> {
        let summary = Summary::decode(nodes.arena.bytes(offset, SUMMARY_BYTES as u64)?);
        Ok(Self { nodes: nodes.clone(), dir, summary, id: offset, heap: None, base: 0 })
    }

    /// Appends a listing to the arena, and returns its offset.
    pub(super) fn write(nodes: &Nodes, summary: &Summary, slots: &[u32]) -> Result<u64> {
        let mut bytes = summary.encode();
        bytes.reserve_exact(slots.len() * SLOT_BYTES);
        bytes.extend(slots.iter().flat_map(|slot| slot.to_le_bytes()));
        nodes.arena.append(&bytes)
    }

    /// A listing on the heap that takes this one's place.
    pub(super) fn successor(&self, summary: Summary, slots: Vec<u32>) -> Self {
        let id = self.id.max(MAX_BYTES) + 1;
        Self { nodes: self.nodes.clone(), dir: self.dir, summary, id, heap: Some(Arc::new(slots)), base: 0 }
    }

    /// Its offset in the arena, to which it is copied if need be.
    pub(super) fn persist(&self) -> Result<u64> {
        self.heap.as_ref().map_or(Ok(self.id), |slots| Self::write(&self.nodes, &self.summary, slots))
    }

    pub(super) fn record(&self, position: usize) -> Result<Record<'_>> {
        let arena = &self.nodes.arena;
        let slot = match &self.heap {
            Some(slots) => slots.get(position).copied(),
            None => {
                let offset = self.id + (SUMMARY_BYTES + position * SLOT_BYTES) as u64;
                arena.bytes(offset, SLOT_BYTES as u64)?.first_chunk().copied().map(u32::from_le_bytes)
            }
        };
        let record = self.nodes.at(slot.ok_or_else(|| arena.damaged())?)?;
        if record.parent == self.dir { Ok(record) } else { Err(arena.damaged()) }
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Result<Record<'_>>> {
        (0..self.len()).map(|position| self.record(position))
    }

    pub(super) fn subdirs(&self) -> impl Iterator<Item = Result<NodeId>> {
        let dirs = self.records().filter(|found| !matches!(found, Ok(record) if record.kind != Kind::Dir));
        dirs.map(|found| Ok(found?.id)).take(self.summary.dirs as usize)
    }

    pub(super) fn search(&self, name: &str) -> Result<Option<Record<'_>>> {
        let position = position_of(name, self.len(), |position| self.record(position))?;
        position.ok().map(|position| self.record(position)).transpose()
    }

    /// The last name that sorts before `name`.
    pub(super) fn before(&self, name: &str) -> Result<Option<&str>> {
        let position =
            position_of(name, self.len(), |position| self.record(position))?.unwrap_or_else(|at| at);
        position.checked_sub(1).map(|position| Ok(self.record(position)?.name)).transpose()
    }

    /// Whether [`Listing::check`] could fail.
    pub(super) fn is_saved(&self) -> bool {
        self.nodes.arena.is_saved(self.id)
    }

    /// Reads every entry, so that damage is an error now and not a short directory later.
    pub(super) fn check(&self) -> Result<()> {
        let mut last = "";
        for record in self.records() {
            let record = record?;
            if record.name <= last {
                return Err(self.nodes.arena.damaged());
            }
            if record.kind == Kind::Dir {
                self.nodes.dir(record.id)?;
            }
            last = record.name;
        }
        Ok(())
    }
}

/// Like `binary_search`, over records that may fail to load.
pub(super) fn position_of<'a>(
    name: &str,
    len: usize,
    record: impl Fn(usize) -> Result<Record<'a>>,
) -> Result<std::result::Result<usize, usize>> {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low + (high - low) / 2;
        match record(middle)?.name.cmp(name) {
            Ordering::Less => low = middle + 1,
            Ordering::Greater => high = middle,
            Ordering::Equal => return Ok(Ok(middle)),
        }
    }
    Ok(Err(low))
}
