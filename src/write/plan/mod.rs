//! The planner: it turns what is owed into steps. It does no I/O and reads no clock.
//!
//! A commit *cuts* the changes made so far into a batch, and so does a pause after deletes or overwrites.
//! One batch at a time is delivered, in [rounds](round). Files that can harm nothing start early. A change
//! that fails is left in its batch with [all that it holds back](held), and the next batch is merged in.

mod backlog;
mod batch;
mod held;
mod launch;
mod pace;
mod round;
mod swap;
mod unfinished;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use self::backlog::{Backlog, Running};
pub use self::held::Gaps;
use self::launch::{Launch, Load, Share};
use self::round::{Planner, Round};
use self::unfinished::{Pending, Unfinished};
use super::blob::Blob;
use super::draft::{Draft, Drafts, Failure, Progress};
use super::journal::Record;
use super::op::{Base, Class, Key, Op, Seq};
use crate::path::is_within;
use crate::store::{Condition, ObjectRef};

/// Temporary names are gone, and a prune is complete, within this.
pub const GRACE: Duration = Duration::from_millis(400);
/// A save that is longer than this is uploaded alongside.
pub const SHORT_SAVE: Duration = Duration::from_secs(3);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// How often what is held back or unfinished is looked at again.
const REVIEW: Duration = Duration::from_millis(200);
/// A decision that comes this late shows that the node was frozen.
const FREEZE: Duration = Duration::from_millis(500);
/// How long a batch waits for other nodes before it takes in the next, for which they may be waiting.
const STANDOFF: Duration = Duration::from_secs(5);
/// A put that is stuck in another mount holds back the deletes made within this time, as a move's would be.
const LONGEST_MOVE: Duration = Duration::from_secs(600);

/// Directories that are not whole, each with the marker that shows when it is, if one alone does. The
/// directory's own path with a `/` stands for any marker in it.
pub type Hidden = BTreeMap<String, Option<String>>;

#[derive(Clone)]
pub enum Task {
    Put,
    /// Send the bytes, but show nothing.
    Stage,
    Delete,
    /// Delete a marker that is about to be put again.
    Withdraw,
    /// Download what the key holds now, because a renamed or open file would lose it.
    Fetch(Arc<Blob>),
}

impl Task {
    pub fn is_visible(&self) -> bool {
        !matches!(self, Self::Stage | Self::Fetch(_))
    }
}

/// Each must come back through [`Plan::finish`].
pub struct Step {
    pub seq: Seq,
    pub key: Key,
    pub task: Task,
    pub blob: Option<Arc<Blob>>,
    pub condition: Condition,
    /// If the condition fails, the change is given up.
    pub is_strict: bool,
    /// What is in the way may be an earlier try.
    pub was_tried: bool,
    pub overwrites: bool,
    /// Its commit must be quick.
    pub is_swapped: bool,
    pub needs_lease: bool,
    pub cancel: Arc<AtomicBool>,
    share: Share,
}

pub enum Outcome {
    /// With what a put left under the key.
    Done(Option<ObjectRef>),
    /// Cancelled, or stopped by the fence.
    Interrupted,
    Conflict,
    Failed {
        cause: String,
        is_lasting: bool,
    },
}

/// What the other nodes of a `writers=many` job must have done with the files that they had closed.
#[derive(Clone, Debug, PartialEq)]
pub enum Gate {
    /// Stored or staged them. These directories are to be swapped.
    Staged(Vec<String>),
    /// Withdrawn their markers from these directories. Each comes with whether our own commit has ended its save.
    Withdrawn(Vec<(String, bool)>),
    /// As `Staged`, but stored those in these directories.
    Stored(Vec<String>),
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
    fn lists(&self, dir: &str, unless: Option<&String>) -> bool {
        self.listed.get(dir).is_some_and(|listed| listed.is_none() || listed.as_ref() == unless)
    }
}

#[derive(Default)]
pub struct Decision {
    pub steps: Vec<Step>,
    /// To be answered by [`Plan::clear`] with this number.
    pub gate: Option<(u64, Gate)>,
    pub wake_at: Option<Instant>,
}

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

    /// Whether a failure on this node holds it back.
    pub fn is_held_here(&self, op: &Op) -> bool {
        self.is_held(op) && !self.held_by_peers.contains(&op.seq)
    }

    /// Whether [`Self::is_held`] is up to date, and no later batch is about to change it.
    pub fn is_settled(&self) -> bool {
        self.underway.is_none() && self.idle_until.is_some() && self.backlog.next_cut().is_none()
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
        op.is_vouched |= op.class == Class::Data && op.is_put() && self.has_rivals;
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

    /// Decides what starts now.
    pub fn decide(&mut self, facts: &Facts) -> Decision {
        let (now, mut decision) = (facts.now, Decision::default());
        if self.ticks_at.is_some_and(|at| now > at + FREEZE) {
            self.pace.thaw(now);
            self.unfinished.thaw(now);
        }
        self.pace.see_peers(facts.others.are_committing);
        match self.pace.cut_at(facts.drafts) {
            Some((at, has_save_ended)) if at <= now => {
                self.backlog.open_ops_mut().for_each(|op| op.is_forced |= has_save_ended);
                self.cut_open(facts.last_seq, now, now);
            }
            due => decision.wake_by(due.map(|(at, _)| at)),
        }
        let hold = facts.drafts.oldest_hold();
        if std::mem::replace(&mut self.compacted, (self.cuts_made, hold)) != self.compacted {
            self.backlog.compact(hold.unwrap_or(Seq(u64::MAX)));
        }
        self.advance(facts, hold, &mut decision);
        if self.reviewed.is_none_or(|at| now >= at + REVIEW) || self.backlog.cancelled.len() > 1000 {
            self.review(facts.drafts, now, false);
        }
        if self.launch(facts, &mut decision) && self.pace.cut_at(facts.drafts).is_none() {
            self.pace.wait_for_cut(now, false);
            decision.wake_by(Some(if self.urgent > Seq(0) { now + REVIEW } else { now + GRACE }));
        }
        let is_waiting = self.has_unfinished() || hold.is_some() || self.pace.cut_at(facts.drafts).is_some();
        self.ticks_at = (is_waiting || !self.backlog.current().is_empty()).then(|| now + REVIEW);
        decision.wake_by(self.ticks_at);
        decision
    }

    /// Finds the next round, in the current batch or in the next that is ready.
    fn advance(&mut self, facts: &Facts, hold: Option<Seq>, decision: &mut Decision) {
        let (now, current) = (facts.now, self.backlog.current());
        if let Some(underway) = &mut self.underway {
            let is_owed = |key: &str, seq: Seq| {
                current.get(key).is_some_and(|op| op.seq == seq && op.failure().is_none())
            };
            while underway.waiting.pop_front_if(|(key, seq, _)| !is_owed(key, *seq)).is_some() {}
            if !underway.waiting.is_empty() || !underway.running.is_empty() {
                return;
            }
            (self.underway, self.idle_until) = (None, None);
        }
        loop {
            if self.idle_until.is_none_or(|until| until <= now) {
                self.idle_until = Some(now + REVIEW);
                if self.find_round(facts, decision) {
                    return;
                }
            }
            let is_awaited = self.clearance.as_ref().is_some_and(|clearance| {
                let is_stuck_behind = |op: &Op| {
                    op.is_guarded
                        || op.is_commit()
                            && (matches!(clearance.gate, Gate::Committed(_))
                                || op.class == Class::Marker && op.overwrites())
                };
                now < clearance.asked + STANDOFF || !self.backlog.later_ops().any(is_stuck_behind)
            });
            let takes_away =
                |op: &Op| op.is_guarded || !op.is_put() && self.backlog.current().get(&op.key).is_some();
            let is_awaited =
                is_awaited || self.is_retrying() && self.backlog.batches()[1].ops().any(takes_away);
            let Some(cut) =
                self.backlog.next_cut().filter(|cut| !is_awaited && hold.is_none_or(|it| it > cut.through))
            else {
                return;
            };
            let is_urgent = self.backlog.batches()[1].ops().any(|op| op.first <= self.urgent);
            if now < cut.ready_at && !is_urgent {
                return decision.wake_by(Some(cut.ready_at));
            }
            self.backlog.merge(0);
            (self.idle_until, self.clearance) = (None, None);
        }
    }

    /// Whether the current batch may be about to make a checkpoint whole. No other is taken away meanwhile.
    fn is_retrying(&self) -> bool {
        self.backlog.current().ops().any(|op| op.is_retrying() && op.is_checkpoint_part())
    }

    /// Returns whether a round is under way now, or waits only for the lease.
    fn find_round(&mut self, facts: &Facts, decision: &mut Decision) -> bool {
        // A commit or a delete is tried again in its turn. A file is tried beside the rounds: it may take long.
        for op in self.backlog.ops_mut().filter(|op| op.is_barrier()) {
            if matches!(&op.progress, Progress::Failed(failure) if failure.retry_at <= facts.now) {
                op.progress = Progress::Queued;
            }
        }
        let round = self.next_round(facts);
        // Before the first merge, what an earlier daemon tore is still in a waiting batch.
        let backlog = &self.backlog;
        let batch = if backlog.current().cut.is_some() { backlog.current() } else { &backlog.batches()[1] };
        self.unfinished.mend(batch);
        let Some(mut round) = round else {
            self.clearance = None;
            return false;
        };
        // Nothing is hidden before its steps can follow.
        if !round.hides.is_empty() && facts.permit == Permit::Nothing {
            self.idle_until = None;
            return true;
        }
        if let Some(gate) = round.gate.take().filter(|_| facts.has_peers) {
            if self.clearance.as_ref().is_none_or(|clearance| clearance.gate != gate) {
                self.clearances += 1;
                decision.gate = Some((self.clearances, gate.clone()));
                self.clearance = Some(Clearance { gate, asked: facts.now, is_given: false });
            }
            if self.clearance.as_ref().is_some_and(|clearance| !clearance.is_given) {
                return false;
            }
        } else {
            self.clearance = None;
        }
        self.unfinished.tear(&round.hides);
        round.named.iter().for_each(|dir| self.unfinished.commit(dir));
        if round.is_destructive {
            self.review(facts.drafts, facts.now, true);
        }
        let waiting = std::mem::take(&mut round.steps).into();
        self.underway = Some(Underway { round, waiting, running: HashSet::new() });
        true
    }

    fn next_round(&mut self, facts: &Facts) -> Option<Round> {
        let batch = self.backlog.current();
        let mut ops: Vec<_> = batch.ops().filter(|op| !op.is_put() || op.class != Class::Snapshot).collect();
        let swaps = swap::find(&ops, facts.has_peers);
        let is_removed_later = |op: &Op, times: &[Instant]| {
            let before = &times[..times.partition_point(|&at| at <= op.made)];
            !op.is_put() && before.last().is_some_and(|&at| op.made < at + LONGEST_MOVE)
        };
        let mut stuck = ops.clone();
        stuck.retain(|op| op.failure().is_some() || is_removed_later(op, &facts.elsewhere.stuck));
        self.held = held::find(&ops, &swaps, &stuck, &facts.others.broken, &self.delivered);

        self.held_by_peers = match facts.others.broken.is_empty() {
            true => HashSet::new(),
            false => &self.held - &held::find(&ops, &swaps, &stuck, &Gaps::default(), &self.delivered),
        };

        // What only waits holds the same things back, but is nobody's fault.
        let failed = stuck.len();
        for swap in swaps.iter().filter(|swap| !swap.is_closed && !swap.files.iter().any(|op| op.is_forced)) {
            let since = swap.files.iter().map(|op| op.since).min().unwrap_or(facts.now);
            stuck.extend(swap.ops().filter(|_| facts.now < self.pace.save_end(since, facts.drafts)));
        }
        // The end of its save has come after all.
        let is_closed_later = |swap: &&swap::Swap| {
            let closes =
                |op: &Op| op.is_commit() && op.class == Class::Marker && is_within(swap.dir, op.dir());
            !swap.is_closed && self.backlog.later_ops().any(closes)
        };
        stuck.extend(swaps.iter().filter(is_closed_later).flat_map(swap::Swap::ops));
        if self.is_retrying() {
            let (begun, others): (Vec<_>, Vec<_>) =
                swaps.iter().partition(|swap| swap.has_begun(&self.unfinished));
            let in_begun: HashSet<_> = begun.iter().flat_map(|swap| swap.ops()).map(|op| op.seq).collect();
            stuck.extend(others.iter().flat_map(|swap| swap.ops()));
            stuck.extend(ops.iter().filter(|op| !op.is_put() && !in_begun.contains(&op.seq)));
        }
        // Another node may have got further with the next save, and its files must not get this one's marker.
        let is_overtaken = |op: &Op| {
            let is_newer = |later: &Op| {
                later.is_guarded && is_within(later.dir(), op.dir()) || later.is_put() && later.key == op.key
            };
            let is_rewritten = |draft: &Draft| {
                draft.overwrites
                    && !draft.class.is_log()
                    && draft.opened > op.made
                    && is_within(&draft.path, op.dir())
            };
            op.is_put()
                && op.class == Class::Marker
                && (self.backlog.later_ops().any(is_newer) || facts.drafts.all().any(is_rewritten))
        };
        let may_be_moved =
            |op: &Op| !op.is_put() && facts.elsewhere.stored_before.is_some_and(|at| at <= op.made);
        stuck.extend(ops.iter().filter(|op| may_be_moved(op) || facts.has_peers && is_overtaken(op)));
        let waiting = match stuck.len() > failed {
            true => &held::find(&ops, &swaps, &stuck, &facts.others.broken, &self.delivered),
            false => &self.held,
        };

        ops.retain(|op| !waiting.contains(&op.seq));
        let can_go =
            |swap: &&swap::Swap| swap.is_staged && swap.files.iter().all(|op| !waiting.contains(&op.seq));
        let mut swaps: Vec<_> = swaps.iter().filter(can_go).cloned().collect();
        swaps.iter_mut().for_each(|swap| swap.deletes.retain(|op| op.failure().is_none()));
        Planner {
            batch,
            prefix: facts.prefix,
            ops,
            swaps: swaps.iter().collect(),
            unfinished: &self.unfinished,
            others: facts.others,
        }
        .next()
    }

    /// Returns whether something needs the open batch to be cut.
    fn launch(&mut self, facts: &Facts, decision: &mut Decision) -> bool {
        let mut launch = Launch {
            backlog: &self.backlog,
            unfinished: &self.unfinished,
            facts,
            load: &mut self.load,
            urgent: self.urgent,
            save_ended: self.pace.last_close(facts.drafts),
            started: Vec::new(),
            wake_at: None,
        };
        let mut is_sending = false;
        if let Some(Underway { round, waiting, running }) = &mut self.underway {
            let listed = round.is_destructive.then(|| self.unfinished.listed(|_| false));
            let is_covered = round.hides.iter().all(|(dir, unless)| facts.lists(dir, unless.as_ref()))
                && listed.is_none_or(|listed| facts.maybe_listed.keys().all(|dir| listed.contains_key(dir)));
            for _ in 0..waiting.len() {
                let Some((key, seq, task)) = waiting.pop_front_if(|_| is_covered && !launch.is_full()) else {
                    break;
                };
                match self.backlog.current().get(&key).filter(|op| op.seq == seq && op.failure().is_none()) {
                    Some(op) if matches!(task, Task::Stage) && op.is_staged() => {}
                    Some(op) if launch.start(op, &task) => _ = running.insert(key),
                    Some(_) => waiting.push_back((key, seq, task)),
                    None => {}
                }
            }
            is_sending = round.gate.is_none() && !round.is_destructive;
        }
        let wants_cut = launch.start_early(is_sending);
        decision.wake_by(launch.wake_at);
        for (key, task, share) in launch.started {
            decision.steps.extend(self.begin(key, task, share, facts));
        }
        wants_cut
    }

    fn begin(&mut self, key: Key, task: Task, share: Share, facts: &Facts) -> Option<Step> {
        let op = self.backlog.oldest_mut(&key)?;
        let condition = match &op.base {
            // Any node may store the same directory or bookkeeping, and no harm done.
            _ if key.ends_with('/') || op.is_bookkeeping() => Condition::None,
            Base::Absent => Condition::IfAbsent,
            Base::Version(etag) => Condition::IfMatch(etag.clone()),
            Base::Unknown => Condition::None,
        };
        let step = Step {
            seq: op.seq,
            key: key.clone(),
            blob: op.blob.as_deref().cloned(),
            condition,
            is_strict: facts.is_strict || op.is_edit,
            was_tried: op.was_tried,
            overwrites: op.overwrites(),
            is_swapped: op.is_guarded || op.overwrites() || op.is_barrier(),
            needs_lease: op.needs_lease() && facts.permit != Permit::Creates,
            cancel: Arc::default(),
            share,
            task,
        };
        op.was_tried |= matches!(step.task, Task::Put);
        op.progress = Progress::Sending(op.failure().cloned());
        // What is still in the spool must not be looked for under this key any more.
        let displaced = op.displaced.iter().filter_map(Weak::upgrade).filter(|_| step.task.is_visible());
        let is_here = |object: &mut ObjectRef| object.key.strip_prefix(facts.prefix) == Some(&key);
        let is_put = |old: &Arc<Blob>| matches!((&step.task, &step.blob), (Task::Put, Some(new)) if Arc::ptr_eq(new, old));
        let moved = displaced.filter(|blob| {
            !is_put(blob) && blob.is_local() && blob.places().stored.take_if(is_here).is_some()
        });
        let records: Vec<_> = moved.map(|blob| Record::blob(&blob)).collect();
        self.backlog.records.extend(records);
        let running =
            Running { seq: step.seq, is_invisible: !step.task.is_visible(), cancel: step.cancel.clone() };
        self.backlog.running.insert(key, running);
        Some(step)
    }

    /// Returns the change if the step completed it.
    pub fn finish(&mut self, step: &Step, outcome: Outcome, now: Instant) -> Option<Op> {
        self.backlog.running.remove(&step.key);
        self.load.end(step.share);
        self.underway.as_mut().map(|underway| underway.running.remove(&step.key));
        if self.backlog.current().get(&step.key).is_some() {
            self.idle_until = None;
        }
        match outcome {
            Outcome::Done(stored) if step.task.is_visible() => return self.changed(step, stored),
            outcome => self.set_back(step, outcome, now),
        }
        None
    }

    fn changed(&mut self, step: &Step, stored: Option<ObjectRef>) -> Option<Op> {
        let is_withdrawal = matches!(step.task, Task::Withdraw);
        let done = if is_withdrawal { None } else { self.backlog.take(&step.key, step.seq) };
        let base =
            stored.as_ref().map_or(Base::Absent, |it| it.etag.clone().map_or(Base::Unknown, Base::Version));
        let mut records = Vec::new();
        if let (Some(blob), Some(object)) = (&step.blob, stored) {
            blob.stored_as(object);
            records.push(Record::blob(blob));
        }
        if let Some(next) = self.backlog.oldest_mut(&step.key) {
            (next.base, next.was_tried) = (base, false);
            match is_withdrawal {
                true if next.seq == step.seq => next.progress = Progress::Staged,
                true => {}
                false => next.first = next.unsent,
            }
            records.extend(Record::op(next));
        }
        if let Some(op) = &done {
            records.push(Record::OpEnded(op.seq));
            self.delivered.add(op, !self.held.is_empty());
            self.unfinished.stored(op);
            self.reviewed = self.reviewed.filter(|_| !op.is_commit());
        }
        self.backlog.records.extend(records);
        done
    }

    /// Books a step that changed nothing that a reader can see.
    fn set_back(&mut self, step: &Step, outcome: Outcome, now: Instant) {
        if matches!(outcome, Outcome::Conflict) && !std::mem::replace(&mut self.met_conflict, true) {
            self.backlog.ops_mut().for_each(|op| op.was_tried |= op.class == Class::Marker);
        }
        let Some(op) = self.backlog.oldest_mut(&step.key) else { return };
        let is_same = op.seq == step.seq;
        let progress = match (outcome, &step.task) {
            (Outcome::Done(_), Task::Stage) => Progress::Staged,
            (Outcome::Conflict, _) => {
                // Between two live mounts, the last upload wins.
                op.base = Base::Unknown;
                op.is_guarded |= op.class == Class::Data && op.is_vouched;
                if op.is_guarded {
                    self.pace.wait_for_cut(now, true);
                }
                Progress::Queued
            }
            (Outcome::Failed { is_lasting: true, .. }, Task::Withdraw) => {
                op.stays = true;
                Progress::Staged
            }
            (Outcome::Failed { cause, is_lasting }, _) => {
                op.failures += 1;
                let pause = Duration::from_millis(500 << op.failures.min(8)).min(LONGEST_RETRY_PAUSE);
                Progress::Failed(Failure { cause, at: now, retry_at: now + pause, is_lasting })
            }
            (Outcome::Done(_) | Outcome::Interrupted, _) => Progress::Queued,
        };
        if is_same {
            op.progress = progress;
        }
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

impl Decision {
    pub fn wake_by(&mut self, time: Option<Instant>) {
        self.wake_at = self.wake_at.into_iter().chain(time).min();
    }
}
