//! All that is owed, as a row of batches. Each takes the store from one past state of the mount to a later one.
//!
//! The first batch is being delivered, the last is open for new changes, and those between wait. Waiting
//! batches are merged, which is how checkpoints are skipped when saves outrun the link.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::batch::{Batch, Cut};
use crate::write::journal::Record;
use crate::write::op::{Base, Class, Key, Op, Seq, dirs_above};

/// Cuts that follow each other closely are delivered after this at the latest.
pub const LONGEST_BURST: Duration = Duration::from_secs(5);
/// Some trainers overwrite a few fixed directories in turn. With up to this many, a backlog skips whole cycles.
const MOST_SLOTS: usize = 3;

pub struct Running {
    pub seq: Seq,
    /// The step only stages or fetches. It is cancelled when a newer change replaces this one.
    pub is_invisible: bool,
    pub cancel: Arc<AtomicBool>,
}

pub struct Backlog {
    batches: VecDeque<Batch>,
    /// One step at a time works on a key.
    pub running: HashMap<Key, Running>,
    /// For the journal.
    pub records: Vec<Record>,
    /// Changes that newer ones have replaced. Their blobs must live until `records` are in the journal.
    pub replaced: Vec<Op>,
    /// The keys of files that were removed before they were stored.
    pub cancelled: Vec<Key>,
}

impl Default for Backlog {
    fn default() -> Self {
        let (running, records, replaced, cancelled) = Default::default();
        Self { batches: [Batch::default(), Batch::default()].into(), running, records, replaced, cancelled }
    }
}

impl Backlog {
    pub fn batches(&self) -> &VecDeque<Batch> {
        &self.batches
    }

    pub fn current(&self) -> &Batch {
        &self.batches[0]
    }

    pub fn open(&self) -> &Batch {
        &self.batches[self.batches.len() - 1]
    }

    /// The cut of the oldest waiting batch.
    pub fn next_cut(&self) -> Option<Cut> {
        self.batches[1].cut
    }

    pub fn cuts(&self) -> Vec<Seq> {
        self.batches.iter().filter(|batch| !batch.is_empty()).filter_map(|it| Some(it.cut?.through)).collect()
    }

    pub fn len(&self) -> usize {
        self.batches.iter().map(Batch::len).sum()
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.batches.iter().flat_map(Batch::ops)
    }

    pub fn later_ops(&self) -> impl Iterator<Item = &Op> {
        self.batches.iter().skip(1).flat_map(Batch::ops)
    }

    pub fn ops_mut(&mut self) -> impl Iterator<Item = &mut Op> {
        self.batches.iter_mut().flat_map(Batch::ops_mut)
    }

    pub fn open_ops_mut(&mut self) -> impl Iterator<Item = &mut Op> {
        self.batches.back_mut().into_iter().flat_map(Batch::ops_mut)
    }

    pub fn newest(&self, key: &str) -> Option<&Op> {
        self.batches.iter().rev().find_map(|batch| batch.get(key))
    }

    pub fn oldest(&self, key: &str) -> Option<&Op> {
        self.batches.iter().find_map(|batch| batch.get(key))
    }

    pub fn oldest_mut(&mut self, key: &str) -> Option<&mut Op> {
        self.batches.iter_mut().find_map(|batch| batch.get_mut(key))
    }

    pub fn below(&self, path: &str) -> impl Iterator<Item = &Op> {
        self.batches.iter().flat_map(move |batch| batch.below(path))
    }

    /// Whether a directory above the key, or a marker in one, was removed and is still in the store.
    pub fn is_being_replaced(&self, key: &str) -> bool {
        dirs_above(key).any(|dir| self.batches.iter().any(|batch| batch.has_removal_in(dir)))
    }

    /// Adds a change to the batch that covers its sequence number. Returns it, unless it cancelled an earlier change
    /// and nothing is left. `has_peers`: any file may be part of a checkpoint that another node commits.
    pub fn push(&mut self, mut op: Op, has_peers: bool) -> Option<&Op> {
        let at = (1..self.batches.len()).find(|&at| !self.batches[at].ends_before(op.seq))?;
        if let Some(earlier) = (0..at).rev().find(|&earlier| self.batches[earlier].get(&op.key).is_some()) {
            op.base = Base::Unknown;
            // No commit depends on a snapshot, so the newer change can replace it even in an earlier batch.
            if self.batches[earlier].get(&op.key).is_some_and(|older| older.class == Class::Snapshot) {
                let older = self.batches[earlier].remove(&op.key)?;
                self.replace(&mut op, older);
            }
        }
        let key = op.key.clone();
        if let Some(older) = self.batches[at].remove(&key) {
            self.replace(&mut op, older);
        }
        let replaces = (op.is_vouched || has_peers) && op.overwrites();
        op.is_guarded = op.is_put() && op.class == Class::Data && (replaces || self.is_being_replaced(&key));
        self.keep(at, op);
        self.batches[at].get(&key)
    }

    pub fn precede(&mut self, file: &Op) {
        let later = self.batches.iter_mut().flat_map(|batch| batch.ops_after_mut(file.seq));
        for op in later.filter(|op| op.is_barrier()) {
            op.follows = Some(file.dir().into());
            self.records.extend(Record::op(op));
        }
    }

    /// Adds a change that the journal already has.
    pub fn restore(&mut self, mut op: Op) {
        let at = (1..self.batches.len()).find(|&at| !self.batches[at].ends_before(op.seq)).unwrap_or(1);
        match self.batches[at].remove(&op.key) {
            Some(older) => {
                self.replace(&mut op, older);
                self.keep(at, op);
            }
            None => self.batches[at].insert(op),
        }
    }

    fn replace(&mut self, op: &mut Op, mut older: Op) {
        let running = self.running.get(&op.key).filter(|running| running.seq == older.seq);
        if let Some(running) = running.filter(|running| running.is_invisible || !op.is_put()) {
            running.cancel.store(true, SeqCst);
        }
        if older.is_checkpoint_part() && !op.is_put() {
            self.cancelled.push(op.key.clone());
        }
        op.absorb(&mut older, running.is_some_and(|running| !running.is_invisible));
        self.records.push(Record::OpEnded(older.seq));
        self.replaced.push(older);
    }

    /// Inserts `op`, unless it deletes something that never reached the store.
    fn keep(&mut self, at: usize, mut op: Op) {
        op.was_removed &= op.may_be_stored();
        if op.is_put() || op.may_be_stored() {
            self.records.extend(Record::op(&op));
            self.batches[at].insert(op);
        } else {
            self.records.push(Record::OpEnded(op.seq));
        }
    }

    /// Removes the change to `key` with sequence number `seq`, if it is still owed.
    pub fn take(&mut self, key: &str, seq: Seq) -> Option<Op> {
        self.batches.iter_mut().find(|batch| batch.get(key).is_some_and(|op| op.seq == seq))?.remove(key)
    }

    /// Ends the open batch.
    pub fn cut(&mut self, through: Seq, now: Instant, ready_at: Instant) {
        if let Some(open) = self.batches.back_mut() {
            open.cut = Some(Cut { through, first_made: now, ready_at });
        }
        self.batches.push_back(Batch::default());
    }

    pub fn uncut(&mut self, place: Seq) -> bool {
        let before = self.batches.len();
        while self.batches.len() > 2 && !self.batches[self.batches.len() - 2].ends_before(place) {
            self.merge(self.batches.len() - 2);
        }
        self.batches.len() < before
    }

    /// Merges the batch after `at` into the one at `at`.
    pub fn merge(&mut self, at: usize) {
        let Some(newer) = self.batches.remove(at + 1) else { return };
        if self.batches[at].is_empty() {
            return self.batches[at] = newer;
        }
        let first_made = self.batches[at].cut.map(|cut| cut.first_made);
        self.batches[at].cut = newer.cut.map(|cut| {
            let first_made = first_made.unwrap_or(cut.first_made);
            Cut { first_made, ready_at: cut.ready_at.min(first_made + LONGEST_BURST), ..cut }
        });
        for mut op in newer.into_ops() {
            match self.batches[at].remove(&op.key) {
                Some(older) => {
                    self.replace(&mut op, older);
                    self.keep(at, op);
                }
                None => self.batches[at].insert(op),
            }
        }
    }

    /// Merges the waiting batches that end before `hold`, as far as that is safe.
    pub fn compact(&mut self, hold: Seq) {
        let end = |backlog: &Self| (1..).find(|&at| !backlog.batches[at].ends_before(hold)).unwrap_or(1);
        let mut at = 1;
        while at + 1 < end(self) {
            match self.needs_its_pointer(at) || self.needs_its_spare(at) {
                true => at += 1,
                false => self.merge(at),
            }
        }
        let last = end(self);
        let repeats =
            |slots: &usize| (last - 2 * slots..last - slots).all(|at| self.is_redone(at, at + slots));
        if let Some(slots) = (1..=MOST_SLOTS).filter(|slots| last > 2 * slots).find(repeats) {
            (0..slots).for_each(|_| self.skip(last - 2 * slots, slots));
        } else if last - 1 > 2 * MOST_SLOTS {
            self.merge(last - 2);
        }
    }

    /// Whether this batch must be delivered before the next, and not merged with it: this one moves a pointer, and
    /// the next may overwrite the checkpoint that the stored pointer still names.
    fn needs_its_pointer(&self, at: usize) -> bool {
        let next = &self.batches[at + 1];
        let beside: HashSet<_> = next.ops().filter(|op| op.class.is_pointer()).map(Op::dir).collect();
        self.batches[at].has_pointers() && next.ops().any(|op| op.is_guarded && !beside.contains(op.dir()))
    }

    /// The same for another reason: this batch writes a checkpoint and swaps a second, and the next deletes the
    /// first. Merged, they would leave no whole checkpoint in the store during the swap.
    fn needs_its_spare(&self, at: usize) -> bool {
        let (batch, next) = (&self.batches[at], &self.batches[at + 1]);
        let cancels = |op: &Op| !op.is_put() && batch.get(&op.key).is_some_and(Op::is_commit);
        next.ops().any(cancels) && !next.ops().any(Op::is_commit) && batch.ops().any(|op| op.is_guarded)
    }

    fn is_redone(&self, at: usize, by: usize) -> bool {
        let (one, other) = (&self.batches[at], &self.batches[by]);
        let covers = |one: &Batch, other: &Batch| {
            one.ops().filter(|op| op.is_guarded).all(|op| other.get(&op.key).is_some_and(|it| it.is_guarded))
        };
        covers(one, other) && covers(other, one)
    }

    /// Removes the batch at `at`, and merges each of its changes into one of the `slots` batches after it.
    fn skip(&mut self, at: usize, slots: usize) {
        for older in self.batches.remove(at).into_iter().flat_map(Batch::into_ops) {
            let newer = (at..at + slots).find_map(|at| Some((at, self.batches[at].remove(&older.key)?)));
            match newer {
                Some((at, mut op)) => {
                    self.replace(&mut op, older);
                    self.keep(at, op);
                }
                None => self.batches[at + slots - 1].insert(older),
            }
        }
    }
}
