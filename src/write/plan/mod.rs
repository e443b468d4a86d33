//! The planner: it turns what is owed into steps. It does no I/O and reads no clock.
//!
//! A commit *cuts* the changes made so far into a batch, and so does a pause after deletes or overwrites.
//! One batch at a time is delivered, in [rounds](round). Files that can harm nothing start early. A change
//! that fails is left in its batch with [all that it holds back](held), and the next batch is merged in.

mod backlog;
mod batch;
mod decide;
mod facts;
mod held;
mod launch;
mod pace;
mod round;
mod step;
mod swap;
mod unfinished;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use self::backlog::Backlog;
pub use self::decide::Decision;
pub use self::facts::{Elsewhere, Facts, Gate, Others, Permit};
pub use self::held::Gaps;
use self::launch::Load;
use self::round::Round;
pub use self::step::{Outcome, Step, Task};
use self::unfinished::{Pending, Unfinished};
use super::draft::{Drafts, Progress};
use super::journal::Record;
use super::op::{Class, Key, Op, Seq};
use crate::path::is_within;

/// Temporary names are gone, and a prune is complete, within this.
pub const GRACE: Duration = Duration::from_millis(400);
/// A save that is longer than this is uploaded alongside.
pub const SHORT_SAVE: Duration = Duration::from_secs(3);
/// Directories that are not whole, each with the marker that shows when it is, if one alone does. The
/// directory's own path with a `/` stands for any marker in it.
pub type Hidden = BTreeMap<String, Option<String>>;

/// The round that is under way.
struct Underway {
    round: Round,
    waiting: VecDeque<(Key, Seq, Task)>,
    running: HashSet<Key>,
}

struct Clearance {
    gate: Gate,
    asked: Instant,
    is_given: bool,
}

#[derive(Default)]
pub struct Plan {
    backlog: Backlog,
    pace: pace::Pace,
    unfinished: Unfinished,
    delivered: held::Delivered,
    load: Load,
    underway: Option<Underway>,
    clearance: Option<Clearance>,
    clearances: u64,
    /// Another node does not withdraw its marker, and a failure here may be what holds that back.
    is_in_standoff: bool,
    /// The changes of the current batch that failed, or that a failure holds back.
    held: HashSet<Seq>,
    /// Those of them for which another node alone is to blame.
    held_by_peers: HashSet<Seq>,
    /// Until then, unless something happens, the current batch has nothing that can go on.
    idle_until: Option<Instant>,
    reviewed: Option<Instant>,
    /// When the next decision is due at the latest.
    ticks_at: Option<Instant>,
    /// The last cut, and the oldest hold, when the waiting batches were last merged.
    compacted: (usize, Option<Seq>),
    cuts_made: usize,
    urgent: Seq,
    /// With either, the store may have markers that the mount has not seen.
    has_rivals: bool,
    met_conflict: bool,
}

impl Plan {
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.backlog.ops()
    }

    pub fn len(&self) -> usize {
        self.backlog.len()
    }

    /// The newest change to `key`.
    pub fn get(&self, key: &str) -> Option<&Op> {
        self.backlog.newest(key)
    }

    pub fn has_below(&self, path: &str) -> bool {
        self.backlog.below(path).next().is_some()
    }

    pub fn cuts(&self) -> Vec<Seq> {
        self.backlog.cuts()
    }

    pub fn has(&self, key: &str, seq: Seq) -> bool {
        self.backlog.batches().iter().any(|batch| batch.get(key).is_some_and(|op| op.seq == seq))
    }

    pub fn is_held(&self, op: &Op) -> bool {
        self.held.contains(&op.seq)
    }

    /// Whether there is no use in waiting for it while the failures last.
    pub fn is_stalled(&self, op: &Op) -> bool {
        self.is_held(op) || self.is_in_standoff && !self.backlog.running.contains_key(&op.key)
    }

    /// Whether a failure on this node holds it back.
    pub fn is_held_here(&self, op: &Op) -> bool {
        self.is_held(op) && !self.held_by_peers.contains(&op.seq)
    }

    /// Whether [`Self::is_held`] is up to date, and no later batch is about to change it.
    pub fn is_settled(&self) -> bool {
        self.underway.is_none() && self.idle_until.is_some() && self.backlog.next_cut().is_none()
            || self.is_in_standoff
    }

    pub fn has_deletes_due(&self) -> bool {
        self.underway.is_none() && self.backlog.current().ops().any(|op| !op.is_put())
    }

    /// What the lease should list.
    pub fn unfinished(&self, has_peers: bool) -> Hidden {
        // The node that commits a directory lists it until then. The others never learn when that is.
        self.unfinished.listed(|dir| has_peers && !self.backlog.below(dir).any(Op::is_commit))
    }

    /// The markers in the store that are going to be withdrawn.
    pub fn standing_markers(&self) -> impl Iterator<Item = &Op> {
        let is_next = |op: &Op| self.backlog.oldest(&op.key).is_some_and(|oldest| oldest.seq == op.seq);
        self.ops().filter(move |op| op.is_standing() && is_next(op) && !self.is_held_here(op))
    }

    /// The overwrites whose save may not be over.
    pub fn mid_save(&self) -> impl Iterator<Item = &Op> {
        self.backlog.open().ops().filter(|op| op.is_guarded)
    }

    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// The journal's share of what has changed, and the changes that were replaced.
    pub fn take_changes(&mut self) -> (Vec<Record>, Vec<Op>) {
        (std::mem::take(&mut self.backlog.records), std::mem::take(&mut self.backlog.replaced))
    }

    /// Notes that `key` is being added to the checkpoint directory `dir`, and returns whether that is
    /// incomplete without it. `is_committed`: it has a marker already.
    pub fn fill(&mut self, dir: &str, key: &str, is_committed: bool, now: Instant) -> bool {
        let is_saved_anew =
            || self.unfinished.has_commit(dir) && self.backlog.below(dir).any(|op| op.is_guarded);
        let fills = (!is_committed || self.unfinished.is_known(dir))
            && !self.backlog.is_being_replaced(key)
            && !is_saved_anew();
        if fills {
            self.unfinished.fill(dir, now);
        }
        fills
    }

    /// The listed directories above `key` will never be whole, nor gone.
    pub fn leave_unfinished(&mut self, key: &str) {
        self.unfinished.leave(key);
    }

    /// Whether `listed` has those directories, and nothing else.
    pub fn is_left_unfinished(&self, listed: &Hidden) -> bool {
        !listed.is_empty() && listed == self.unfinished.left()
    }

    pub fn take_over(&mut self, dir: &str, now: Instant) {
        self.unfinished.take_over(dir, now);
    }

    /// Whether a lost writer may still come back and add to the store.
    pub fn expect_rivals(&mut self, has_rivals: bool) {
        self.has_rivals = has_rivals;
    }

    pub fn push(&mut self, mut op: Op, has_peers: bool, now: Instant) {
        self.met_conflict &= self.backlog.len() > 0;
        op.was_tried |= op.class == Class::Marker && (self.has_rivals || self.met_conflict);
        op.is_contested = op.class == Class::Data && op.is_put() && self.has_rivals;
        op.is_vouched |= op.is_contested;
        if let Some(op) = self.backlog.push(op, has_peers) {
            self.pace.note(op, now);
        }
    }

    /// The commits and deletes that were made after `file` was closed, and before its release, follow it.
    pub fn precede(&mut self, file: &Op) {
        self.backlog.precede(file);
    }

    /// Takes up what a journal holds: its changes in order, its cuts (an overlay has none), and what its
    /// lease listed.
    pub fn restore(&mut self, ops: Vec<Op>, cuts: Option<&[Seq]>, listed: &Hidden, now: Instant) {
        let last = ops.iter().map(|op| op.seq).max();
        let cuts: BTreeSet<_> = cuts.into_iter().flat_map(|cuts| cuts.iter().copied().chain(last)).collect();
        cuts.into_iter().for_each(|through| self.backlog.cut(through, now, now));
        self.cuts_made += 1;
        self.unfinished.tear(listed);
        for mut op in ops {
            let is_placed = op.class == Class::Placed && !op.was_removed;
            let filled =
                op.checkpoint_dir().filter(|_| op.fills).into_iter().chain(is_placed.then(|| op.dir()));
            filled.for_each(|dir| self.unfinished.fill(dir, now));
            // Its program is gone, so no more of its save will come.
            op.is_forced = true;
            self.backlog.restore(op);
        }
    }

    /// A commit was made: what has changed so far is a state that the store should reach.
    pub fn cut(&mut self, through: Seq, now: Instant) {
        self.cut_open(through, now, now + GRACE);
    }

    /// Undoes the cuts from `place` on, because a file that they counted on is gone. Returns whether there were any.
    pub fn uncut(&mut self, place: Seq) -> bool {
        self.backlog.uncut(place)
    }

    fn cut_open(&mut self, through: Seq, now: Instant, ready_at: Instant) {
        self.backlog.cut(through, now, ready_at);
        self.pace.was_cut();
        self.cuts_made += 1;
    }

    /// Ends the pauses of all changes up to `through`, and retries those that failed.
    pub fn hurry(&mut self, through: Seq, now: Instant) {
        self.end_pauses(through);
        for op in self.backlog.ops_mut() {
            if let Progress::Failed(failure) = &mut op.progress {
                failure.retry_at = now;
            }
        }
        self.idle_until = None;
    }

    pub fn end_pauses(&mut self, through: Seq) {
        self.urgent = self.urgent.max(through);
    }

    /// The store is back, so what failed for want of an answer gets its turn again.
    pub fn forget_outage(&mut self) {
        for op in self.backlog.ops_mut() {
            if matches!(&op.progress, Progress::Failed(failure) if !failure.is_lasting) {
                (op.progress, op.failures, self.idle_until) = (Progress::Queued, 0, None);
            }
        }
    }

    /// Makes the changes under `path`, up to `through`, go on even if their save is not over.
    pub fn force(&mut self, path: &str, through: Seq, last_seq: Seq, now: Instant) {
        let is_meant = |op: &Op| op.first <= through && is_within(op.path(), path);
        for op in self.backlog.ops_mut().filter(|op| !op.is_forced && is_meant(op)) {
            (op.is_forced, self.idle_until) = (true, None);
        }
        if self.backlog.open().ops().any(|op| is_meant(op) && (op.is_barrier() || op.is_guarded)) {
            self.cut_open(last_seq, now, now);
        }
    }

    /// The saves that look complete are taken to be.
    pub fn conclude_saves(&mut self, drafts: &Drafts, now: Instant) {
        self.review(drafts, now, true);
    }

    fn review(&mut self, drafts: &Drafts, now: Instant, is_final: bool) {
        std::mem::take(&mut self.backlog.cancelled).iter().for_each(|key| self.unfinished.cancel(key));
        let backlog = &self.backlog;
        let adds = |op: &Op| op.is_checkpoint_part() && (op.fills || op.class == Class::Placed);
        let pending = |dir: &str| match () {
            () if backlog.current().below(dir).any(adds) => Pending::Now,
            () if backlog.below(dir).any(|op| op.is_guarded) && self.unfinished.has_commit(dir) => {
                Pending::Replacement
            }
            () if backlog.below(dir).any(adds) => Pending::Later,
            () if drafts.all().any(|draft| draft.fills && is_within(&draft.path, dir)) => Pending::Later,
            () if backlog
                .below(dir)
                .any(|op| (op.was_removed || !op.is_put()) && op.class != Class::Marker) =>
            {
                Pending::Removal
            }
            () if backlog.below(dir).next().is_some() => Pending::Replacement,
            () => Pending::Nothing,
        };
        let pending: Vec<_> = self.unfinished.filling().map(pending).collect();
        self.unfinished.review(now, is_final, pending);
        self.reviewed = Some(now);
    }

    pub fn clear(&mut self, number: u64) {
        if let Some(clearance) = self.clearance.as_mut().filter(|_| number == self.clearances) {
            (clearance.is_given, self.idle_until) = (true, None);
        }
    }

    pub fn awaits(&self, number: u64) -> bool {
        number == self.clearances && self.clearance.is_some()
    }

    pub fn cancel_all(&self) {
        self.backlog.running.values().for_each(|running| running.cancel.store(true, SeqCst));
    }

    /// The changes that can't do without the `lost` ones, or without another node's files in `broken`.
    pub fn dependents(&self, lost: &[&Op], broken: &Gaps) -> HashSet<Seq> {
        let mut ops: Vec<_> = self.ops().collect();
        ops.sort_by_key(|op| op.seq);
        let mut held = held::find(&ops, &swap::find(&ops, !broken.is_empty()), lost, broken, &self.delivered);
        // A directory that was renamed into place is taken for whole because it is there.
        let placed = ops.iter().filter(|op| op.class == Class::Placed && held.contains(&op.seq));
        let inside: Vec<_> = placed.flat_map(|op| self.backlog.below(op.dir())).map(|op| op.seq).collect();
        held.extend(inside);
        held
    }

    /// Gives up on changes. They stay in the journal until the caller ends them.
    pub fn take_if(&mut self, is_given_up: impl Fn(&Op) -> bool) -> Vec<Op> {
        let places: Vec<_> =
            self.ops().filter(|op| is_given_up(op)).map(|op| (op.key.clone(), op.seq)).collect();
        let taken: Vec<_> = places.iter().filter_map(|(key, seq)| self.backlog.take(key, *seq)).collect();
        for op in &taken {
            let running = self.backlog.running.get(&op.key).filter(|running| running.seq == op.seq);
            running.into_iter().for_each(|running| running.cancel.store(true, SeqCst));
            if let Some(next) = self.backlog.oldest_mut(&op.key).filter(|next| next.seq > op.seq) {
                (next.base, next.was_tried) = (op.base.clone(), op.was_tried);
            }
        }
        if !taken.is_empty() {
            // What the round would hide or destroy was worked out with them.
            (self.underway, self.idle_until) = (None, None);
        }
        taken
    }
}
