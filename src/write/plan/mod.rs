//! The planner: it turns the changes that the store is owed into steps. It does no I/O and reads no clock.
//!
//! A commit *cuts* the changes made so far into a batch, and so does a pause after deletes or overwrites. One batch
//! at a time is delivered, in [rounds](round). Files that overwrite no checkpoint start early. A change that fails is
//! left in its batch with [all that it holds back](held), and the next batch is merged in.
//!
//! - A *commit* is a put that tells readers that a checkpoint is whole: a *marker* inside the checkpoint, a *pointer*
//!   that names it from outside, or a directory that is renamed into place.
//! - A *save* is the series of writes that makes one checkpoint.
//! - To *stage* a file is to upload its parts without completing the upload, so that readers still see the old
//!   object.
//! - To *withdraw* a marker is to delete it while the files below it are replaced. It is put again afterwards.
//! - A directory is *listed* when our lease names it as unfinished. If this node is lost, other mounts hide it.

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

/// How long a change waits before it is sent. Programs rename temporary files and finish a prune within this.
pub const GRACE: Duration = Duration::from_millis(400);
/// A large file's upload waits for the end of its save, but at most this long.
pub const SHORT_SAVE: Duration = Duration::from_secs(3);
/// Directories that are not whole in the store. The value is a marker whose presence proves the directory whole after
/// all, if there is exactly one such marker. `dir/` as the value means any marker in `dir`.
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
    /// We have waited too long for another node to withdraw its marker, while one of our own changes has failed for
    /// good. That node may in turn be waiting for our change.
    is_in_standoff: bool,
    /// The changes of the current batch that failed, or that a failure holds back.
    held: HashSet<Seq>,
    /// The part of `held` that only another node's missing files hold back.
    held_by_peers: HashSet<Seq>,
    /// The current batch had no step that could start. It is not searched again before this time, unless it changes.
    idle_until: Option<Instant>,
    reviewed: Option<Instant>,
    /// When the next decision is due at the latest.
    ticks_at: Option<Instant>,
    /// The number of cuts and the oldest hold at the last `compact`, which runs again only when one of them changes.
    compacted: (usize, Option<Seq>),
    cuts_made: usize,
    urgent: Seq,
    /// A lost writer may come back, or a put has met a conflict. In both cases the store may have markers that this
    /// mount has not seen.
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

    /// Whether `op` can't be delivered until some failure ends, so that `sync` should not wait for it.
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

    /// The directories that our lease should list as unfinished.
    pub fn unfinished(&self, has_peers: bool) -> Hidden {
        // If another node commits the directory, we never learn when. So our entry says that any marker there ends
        // it.
        self.unfinished.listed(|dir| has_peers && !self.backlog.below(dir).any(Op::is_commit))
    }

    /// The markers in the store that are going to be withdrawn.
    pub fn standing_markers(&self) -> impl Iterator<Item = &Op> {
        let is_next = |op: &Op| self.backlog.oldest(&op.key).is_some_and(|oldest| oldest.seq == op.seq);
        self.ops().filter(move |op| op.is_standing() && is_next(op) && !self.is_held_here(op))
    }

    /// The overwrites in the open batch, whose save may still be going on.
    pub fn mid_save(&self) -> impl Iterator<Item = &Op> {
        self.backlog.open().ops().filter(|op| op.is_guarded)
    }

    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Takes the new journal records, and the changes that newer ones have replaced.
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

    /// Keeps the listed directories above `key` on the lease for good, because the change to `key` was given up.
    pub fn leave_unfinished(&mut self, key: &str) {
        self.unfinished.leave(key);
    }

    /// Whether `listed` is exactly the set of directories that [`Self::leave_unfinished`] has kept.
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

    /// Makes `file` the last file before each later commit and delete. They were queued between its close and its
    /// release, when it was not yet known to be closed.
    pub fn precede(&mut self, file: &Op) {
        self.backlog.precede(file);
    }

    /// Loads a journal's state: its changes in order, its cuts (an overlay has none), and the directories that its
    /// lease listed. `saves_go_on`: the programs that made the changes are still running.
    pub fn restore(
        &mut self,
        ops: Vec<Op>,
        cuts: Option<&[Seq]>,
        listed: &Hidden,
        saves_go_on: bool,
        now: Instant,
    ) {
        let last = ops.iter().map(|op| op.seq).max().filter(|_| !saves_go_on);
        let cuts: BTreeSet<_> = cuts.into_iter().flat_map(|cuts| cuts.iter().copied().chain(last)).collect();
        let last_cut = cuts.last().copied();
        cuts.into_iter().for_each(|through| self.backlog.cut(through, now, now));
        self.cuts_made += 1;
        self.unfinished.tear(listed);
        for mut op in ops {
            let is_placed = op.class == Class::Placed && !op.was_removed;
            let filled =
                op.checkpoint_dir().filter(|_| op.fills).into_iter().chain(is_placed.then(|| op.dir()));
            filled.for_each(|dir| self.unfinished.fill(dir, now));
            // If the program is gone, there is no point in waiting for the rest of its save.
            op.is_forced = !saves_go_on;
            if saves_go_on && last_cut < Some(op.seq) {
                self.pace.note(&op, now);
            }
            self.backlog.restore(op);
        }
    }

    /// Ends the open batch at a commit, so that the store passes through the state that the mount has now.
    pub fn cut(&mut self, through: Seq, now: Instant) {
        self.cut_open(through, now, now + GRACE);
    }

    /// Undoes the cuts from `place` on, because a file that they included was renamed or removed. Returns whether
    /// there were any.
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

    /// Queues the changes again that failed only because the store did not answer. Called when it answers again.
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

    /// Stops listing the directories that have nothing more to upload, without waiting to see if their saves go on.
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

    /// The changes that must not be delivered without the `lost` ones, or without another node's files in `broken`.
    pub fn dependents(&self, lost: &[&Op], broken: &Gaps) -> HashSet<Seq> {
        let mut ops: Vec<_> = self.ops().collect();
        ops.sort_by_key(|op| op.seq);
        let mut held = held::find(&ops, &swap::find(&ops, !broken.is_empty()), lost, broken, &self.delivered);
        // Programs treat a directory that was renamed into place as whole once it exists, so none of its files may
        // appear.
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
            // The current round was planned with these changes, so it must be planned again.
            (self.underway, self.idle_until) = (None, None);
        }
        taken
    }
}
