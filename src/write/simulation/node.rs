//! One machine: its daemon's core, its journal, and what it knows of the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::mount::Mount;
use super::store::{Store, Tag};
use crate::index::Kind;
use crate::write::blob::{Blob, Places};
use crate::write::core::{Core, World};
use crate::write::janitor::Chore;
use crate::write::journal::{self, BlobRecord, Head};
use crate::write::lease::{Claims, Revoked, Roster, Wait};
use crate::write::op::{Key, Op, Seq};
use crate::write::plan::Gate;
use crate::write::rules::Rules;

pub struct Node {
    pub id: String,
    pub core: Core,
    pub mount: Mount,
    journal: Vec<u8>,
    /// Rises with each daemon. What an earlier one had under way is void.
    pub life: u32,
    pub is_running: bool,
    pub frozen_until: Option<Instant>,
    pub cut_off_until: Option<Instant>,
    pub wake_at: Option<Instant>,
    pub staged: HashMap<(Key, Seq), Tag>,
    pub roster: Roster,
    pub world: World,
    pub gate: Option<(u64, Gate, Option<Wait>)>,
    pub predecessors: Vec<String>,
    pub claims: Claims,
    /// What a successor has declared of it, whether or not it knows.
    pub declared: Option<Revoked>,
    pub has_given_up: bool,
}

/// A blob's content, unless it is nowhere to be had.
pub fn read(blob: &Blob, store: &Store) -> Option<Tag> {
    let places = blob.places();
    let stored = || {
        let wanted = places.stored.as_ref()?;
        store
            .objects
            .get(&wanted.key)
            .filter(|it| Some(&it.etag) == wanted.etag.as_ref())
            .map(|it| it.tag.clone())
    };
    places.inline.as_deref().map(Tag::decode).or_else(stored)
}

impl Node {
    pub fn new(number: usize, rules: Rules) -> Self {
        Self {
            id: format!("node{number}x"),
            core: Core::new(rules, String::new(), Head::default()),
            mount: Mount::default(),
            journal: Vec::new(),
            life: 0,
            is_running: true,
            frozen_until: None,
            cut_off_until: None,
            wake_at: None,
            staged: HashMap::new(),
            roster: Roster::default(),
            world: World::default(),
            gate: None,
            predecessors: Vec::new(),
            claims: Claims::new(),
            declared: None,
            has_given_up: false,
        }
    }

    /// The lost writers' directories that its mount hides.
    pub fn hidden(&self) -> impl Iterator<Item = &String> {
        self.claims.iter().filter(|(_, is_hidden)| **is_hidden).map(|(dir, _)| dir)
    }

    pub fn note_key(&self) -> String {
        format!("{}.json", self.core.lease().name(&self.id))
    }

    /// What the books, the janitor and the keeper of set-aside files do after each change.
    pub fn settle(&mut self, adopts: bool) {
        let given_up = self.core.given_up().len();
        self.has_given_up |= given_up > 0;
        self.core.end_given_up(given_up);
        self.core.take_records(|records| self.journal.extend(journal::encode(&records)));
        for chore in self.core.take_chores() {
            match chore {
                Chore::Adopt(blob)
                    if adopts && blob.len() > 1 && !blob.is_needed() && blob.object().is_some() =>
                {
                    blob.places().inline = None;
                }
                _ => {}
            }
        }
    }

    pub fn rewrite_journal(&mut self) {
        self.journal = journal::encode(&self.core.snapshot(0));
    }

    pub fn kill(&mut self) {
        (self.is_running, self.life, self.wake_at, self.gate) = (false, self.life + 1, None, None);
    }

    /// A new daemon on the old spool. Returns whether a closed file was lost with the old one.
    pub fn restart(&mut self, store: &Store, now: Instant) -> bool {
        let (replayed, rules) = (journal::decode(&self.journal), self.core.rules().clone());
        let mut blobs: HashMap<u64, Arc<Blob>> = HashMap::new();
        let restore = |id| {
            let BlobRecord { len, inline, stored, .. } = replayed.blobs[&id].clone();
            let (inline, stored) = (inline.map(Bytes::from), stored.map(|stored| stored.object(len)));
            Blob::restored(id, len, Places { inline, stored, ..Places::default() })
        };
        let ops = replayed.ops.iter().map(|(&seq, record)| {
            record.op(
                seq,
                record.blob.map(|id| blobs.entry(id).or_insert_with(|| restore(id)).clone()).as_ref(),
                now,
            )
        });
        let unreleased = replayed.drafts.values().filter_map(|draft| {
            let (class, empty) = (rules.class_of(&draft.path, Kind::File), Blob::inline(Bytes::new()));
            Some(Op::new(draft.flushed?, draft.path.as_str().into(), class, Some(&empty), now))
        });
        let (ops, lost): (Vec<_>, Vec<_>) = (ops.collect(), unreleased.collect());
        self.core = Core::new(rules.clone(), String::new(), Head::default());
        self.core.restore(&replayed, ops, &lost, now);
        if !self.predecessors.is_empty() {
            self.core.expect_succession(self.core.last_seq());
        }
        self.settle(false);
        self.mount = Mount::open(store, &self.core, now, |blob| read(blob, store));
        (self.is_running, self.frozen_until, self.staged) = (true, None, HashMap::new());
        !lost.is_empty()
    }

    pub fn read_notes(&mut self, store: &Store, now: Instant) {
        let others = store.notes.iter().filter(|(key, _)| !key.starts_with(&self.id));
        self.roster.observe(
            others.map(|(key, (etag, note))| (key.clone(), etag.clone(), note.clone())).collect(),
            now,
            now,
        );
        if self.core.rules().has_peers {
            self.world.others = self.roster.others();
            self.world.abandoned.extend(self.roster.take_abandoned());
        }
    }

    pub fn is_reachable(&self, now: Instant) -> bool {
        self.is_running && self.frozen_until <= Some(now) && self.cut_off_until <= Some(now)
    }

    pub fn is_idle(&self) -> bool {
        !self.is_running
            || self.core.plan().ops().all(|op| op.failure().is_some() || self.core.plan().is_stalled(op))
    }
}
