//! What is known of a prefix beside its arena. Each change to it is recorded for the next server.

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::NodeId;
use super::error::Result;
use super::listing::{Listing, SavedListing, Summary};
use super::record::{Nodes, Record};
use super::tree::{Answer, Stamp};
use crate::handover::{Batch, Handover, Moment, Table, Tag};

// Each key begins with the number of the arena.
const HEADS: Table<u32, Head> = Table::new(Tag::Heads);
const LOOSE: Table<(u32, u32), ()> = Table::new(Tag::Loose);
const RELISTED: Table<(u32, NodeId), SavedListing> = Table::new(Tag::Relisted);
const ANSWERS: Table<(u32, Name), Answer> = Table::new(Tag::Answers);
const CHANGES: Table<(u32, Name), ()> = Table::new(Tag::Changes);

/// A name in a directory.
type Name = (NodeId, String);
pub type Answers = FxHashMap<Box<str>, Answer>;

pub struct State {
    pub loose: Loose,
    relisted: FxHashMap<NodeId, Listing>,
    answers: FxHashMap<NodeId, Answers>,
    pub checked: FxHashSet<(u64, u64)>,
    pub totals: Summary,
    /// Directories that are shown but have no listing.
    pub unlisted: u64,
    /// Replies to requests begun before this are dropped.
    pub floor: Stamp,
    /// Collected for `refresh`.
    changes: Option<BTreeSet<Name>>,
    /// Whether a listing differs from what was last saved or loaded.
    pub is_unsaved: bool,
    /// The last directory to get its first listing, and where that is. Its cell is set after this is recorded.
    pub last_listed: Option<(NodeId, u64)>,
    arena: u32,
    unrecorded: Batch,
}

#[derive(Serialize, Deserialize)]
struct Head {
    opened: (Moment, Stamp),
    mounted: u64,
    totals: Summary,
    unlisted: u64,
    is_unsaved: bool,
    last_listed: Option<(NodeId, u64)>,
}

impl State {
    pub fn new(nodes: &Nodes) -> Self {
        Self {
            loose: Loose::default(),
            relisted: FxHashMap::default(),
            answers: FxHashMap::default(),
            checked: FxHashSet::default(),
            totals: Summary::default(),
            unlisted: 1,
            floor: Stamp::ANY,
            changes: None,
            is_unsaved: false,
            last_listed: None,
            arena: nodes.arena.id,
            unrecorded: Batch::default(),
        }
    }

    pub fn relisted(&self) -> &FxHashMap<NodeId, Listing> {
        &self.relisted
    }

    pub fn relist(&mut self, dir: NodeId, listing: Listing, handover: &Handover) {
        if handover.is_on() {
            self.unrecorded.put(RELISTED, &(self.arena, dir), &listing.saved());
        }
        self.relisted.insert(dir, listing);
    }

    pub fn answers(&self, dir: NodeId) -> Option<&Answers> {
        self.answers.get(&dir)
    }

    pub fn answer(&mut self, dir: NodeId, name: &str, answer: Answer) {
        self.unrecorded.put(ANSWERS, &(self.arena, (dir, name.into())), &answer);
        self.answers.entry(dir).or_default().insert(name.into(), answer);
    }

    /// Drops the answers about `dir` that aren't among `kept`.
    pub fn keep_answers(&mut self, dir: NodeId, kept: Answers) {
        let old = if kept.is_empty() { self.answers.remove(&dir) } else { self.answers.insert(dir, kept) };
        for name in old.into_iter().flat_map(Answers::into_keys) {
            if self.answers(dir).is_none_or(|kept| !kept.contains_key(&name)) {
                self.unrecorded.remove(ANSWERS, &(self.arena, (dir, name.into())));
            }
        }
    }

    pub fn collect_changes(&mut self) -> &BTreeSet<Name> {
        self.changes.get_or_insert_default()
    }

    pub fn note_change(&mut self, dir: NodeId, name: &str) {
        if let Some(changes) = &mut self.changes {
            self.unrecorded.put(CHANGES, &(self.arena, (dir, name.into())), &());
            changes.insert((dir, name.into()));
        }
    }

    /// Stops collecting. They stay on record until [`Self::forget_changes`].
    pub fn take_changes(&mut self) -> Vec<Name> {
        self.changes.take().into_iter().flatten().collect()
    }

    pub fn forget_changes(&mut self, changes: Vec<Name>) {
        changes.into_iter().for_each(|name| self.unrecorded.remove(CHANGES, &(self.arena, name)));
    }

    /// Records all changes since the last call, as one.
    pub fn record(&mut self, nodes: &Nodes, opened: (Instant, Stamp)) {
        let Self { totals, unlisted, is_unsaved, last_listed, arena, .. } = *self;
        for (slot, is_loose) in std::mem::take(&mut self.loose.changed) {
            self.unrecorded.set(LOOSE, &(arena, slot), is_loose.then_some(&()));
        }
        let (opened, mounted) = ((opened.0.into(), opened.1), nodes.mounted);
        self.unrecorded.put(
            HEADS,
            &arena,
            &Head { opened, mounted, totals, unlisted, is_unsaved, last_listed },
        );
        nodes.arena.handover().commit(&mut self.unrecorded);
    }

    /// Also returns when the tree was opened.
    pub fn resume(nodes: &Arc<Nodes>, rows: Rows) -> Result<(Self, (Instant, Stamp))> {
        let Head { opened, totals, unlisted, is_unsaved, last_listed, .. } = rows.head;
        let mut state = Self { totals, unlisted, is_unsaved, ..Self::new(nodes) };
        if let Some((dir, offset)) = last_listed {
            _ = nodes.dir(dir)?.listing.compare_exchange(0, offset, Relaxed, Relaxed);
        }
        for slot in rows.loose {
            state.loose.nodes.insert(Loose::key(&nodes.at(slot)?));
        }
        state.relisted.extend(rows.relisted.into_iter().map(|(dir, it)| (dir, Listing::resume(nodes, it))));
        for ((dir, name), answer) in rows.answers {
            state.answers.entry(dir).or_default().insert(name.into(), answer);
        }
        state.changes = Some(rows.changes).filter(|changes| !changes.is_empty());
        Ok((state, (opened.0.into(), opened.1)))
    }
}

/// What the last server recorded of one prefix.
pub struct Rows {
    head: Head,
    loose: Vec<u32>,
    relisted: Vec<(NodeId, SavedListing)>,
    answers: Vec<(Name, Answer)>,
    changes: BTreeSet<Name>,
}

impl Rows {
    pub fn mounted(&self) -> u64 {
        self.head.mounted
    }

    /// By arena.
    pub fn take(handover: &Handover, is_kept: impl Fn(u32) -> bool) -> io::Result<HashMap<u32, Self>> {
        let begin = |(arena, head)| {
            let (loose, relisted, answers, changes) = Default::default();
            (arena, Self { head, loose, relisted, answers, changes })
        };
        let mut all: HashMap<_, _> = handover.take(HEADS)?.into_iter().map(begin).collect();
        all.retain(|arena, _| is_kept(*arena));
        for ((arena, slot), ()) in handover.take(LOOSE)? {
            all.get_mut(&arena).into_iter().for_each(|rows| rows.loose.push(slot));
        }
        for ((arena, dir), listing) in handover.take(RELISTED)? {
            all.entry(arena).and_modify(|rows| rows.relisted.push((dir, listing)));
        }
        for ((arena, name), answer) in handover.take(ANSWERS)? {
            all.entry(arena).and_modify(|rows| rows.answers.push((name, answer)));
        }
        for ((arena, name), ()) in handover.take(CHANGES)? {
            all.entry(arena).and_modify(|rows| _ = rows.changes.insert(name));
        }
        Ok(all)
    }
}

/// Nodes that are not in their parent's listing.
#[derive(Default)]
pub struct Loose {
    /// As (parent, hash of the name, id).
    nodes: BTreeSet<(u32, u32, u32)>,
    /// The ids that have come or gone since the state was last recorded.
    changed: Vec<(u32, bool)>,
}

impl Loose {
    fn hash(name: &str) -> u32 {
        FxBuildHasher.hash_one(name) as u32
    }

    fn key(record: &Record) -> (u32, u32, u32) {
        (record.parent.slot(), Self::hash(record.name), record.id.slot())
    }

    pub fn insert(&mut self, record: &Record) {
        self.changed.extend(self.nodes.insert(Self::key(record)).then_some((record.id.slot(), true)));
    }

    pub fn remove(&mut self, record: &Record) -> bool {
        let was_loose = self.nodes.remove(&Self::key(record));
        self.changed.extend(was_loose.then_some((record.id.slot(), false)));
        was_loose
    }

    pub fn contains(&self, record: &Record) -> bool {
        self.nodes.contains(&Self::key(record))
    }

    pub fn slots(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|node| node.2)
    }

    pub fn children(&self, dir: NodeId) -> impl Iterator<Item = u32> {
        self.nodes.range((dir.slot(), 0, 0)..=(dir.slot(), u32::MAX, u32::MAX)).map(|node| node.2)
    }

    pub fn namesakes(&self, dir: NodeId, name: &str) -> impl Iterator<Item = u32> {
        let hash = Self::hash(name);
        self.nodes.range((dir.slot(), hash, 0)..=(dir.slot(), hash, u32::MAX)).map(|node| node.2)
    }
}
