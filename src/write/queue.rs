//! The order in which changes reach the store. A policy: it does no I/O and reads no clock.
//!
//! Changes gather in the *open* batch, where a newer change to a key replaces the older one. Once that batch
//! has a marker or a delete, all up to the last of them is *frozen* and carried out in [`Phase`]s: data, then
//! markers, then deletes. That takes the store from one past state of the mount to a later one, so:
//!
//! - no marker or delete overtakes a file that was closed before it;
//! - a checkpoint that is pruned while still in the open batch is never uploaded;
//! - a frozen checkpoint is finished even if it was pruned since, so the store advances on any link.
//!
//! Data in the open batch starts at once, unless the frozen batch is in its way.

mod pass;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::batch::Batch;
use super::blob::Blob;
use super::op::{Class, Failure, Key, Op, Phase, Seq};
use pass::Pass;

/// Temporary names are gone, and a prune is complete, within this.
pub const GRACE: Duration = Duration::from_millis(400);
/// A large upload would take CPU from a save that is still going on, so it waits for a pause of this length.
/// It needs no `GRACE`: it shows nothing for a while anyway, and is cancelled by a rename.
const SAVE_PAUSE: Duration = Duration::from_millis(20);
/// A save that is longer than this is uploaded alongside.
pub const SHORT_SAVE: Duration = Duration::from_secs(3);
/// Markers and deletes that never pause for `GRACE` are frozen after this.
const LONGEST_BURST: Duration = Duration::from_secs(5);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(30);
const LARGE_BYTES: u64 = 16 << 20;
const MOST_RUNNING: usize = 192;
const MOST_LARGE: usize = 8;

pub struct Job {
    pub seq: Seq,
    pub key: Key,
    pub task: Task,
    pub cancel: Arc<AtomicBool>,
}

#[derive(Clone)]
pub enum Task {
    Put(Arc<Blob>),
    Delete,
    /// Delete ahead of its turn: a marker whose files are about to be overwritten, or what held a name
    /// that has changed between file and directory.
    Withdraw,
    /// Download what the key holds now, because a renamed or open file would lose it.
    Rescue(Arc<Blob>),
}

impl Task {
    fn blob(&self) -> Option<&Arc<Blob>> {
        match self {
            Self::Put(blob) | Self::Rescue(blob) => Some(blob),
            Self::Delete | Self::Withdraw => None,
        }
    }
}

#[derive(Default)]
pub struct Plan {
    pub jobs: Vec<Job>,
    /// The frozen batch with this number waits for [`Queue::grant_clearance`] to enter this phase.
    pub clearance: Option<(u64, Phase)>,
    pub wake_at: Option<Instant>,
}

/// What the policy must know of the world.
pub struct Facts<'a> {
    pub now: Instant,
    pub prefix: &'a str,
    /// The oldest file that was closed but is not released yet.
    pub oldest_hold: Option<Seq>,
    /// When the last file was closed. Absent while one is being written.
    pub save_ended: Option<Instant>,
    pub may_upload: &'a dyn Fn(&Op) -> bool,
    /// Markers that must stay behind when a batch is frozen.
    pub is_parked: &'a dyn Fn(&Op) -> bool,
}

/// The markers and deletes of the open batch.
#[derive(Clone, Copy)]
struct Burst {
    first: Seq,
    last: Seq,
    began: Instant,
    ended: Instant,
}

struct Running {
    seq: Seq,
    cancel: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Queue {
    open: Batch,
    frozen: Batch,
    burst: Option<Burst>,
    /// Counts freezes and thaws.
    batch_number: u64,
    /// The directory that was being written when the last frozen marker or delete was made.
    pub frozen_follows: Option<Key>,
    asked: Option<Phase>,
    cleared: Option<Phase>,
    /// Changes up to here skip every pause.
    urgent: Seq,
    running: HashMap<Key, Running>,
    busy_blobs: HashSet<u64>,
    running_large: usize,
    /// Changes that were replaced, for the journal. Their content lives until this is drained.
    pub dropped: Vec<Op>,
}

impl Queue {
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.frozen.ops().chain(self.open.ops())
    }

    /// The content of every put.
    pub fn blobs(&self) -> Vec<Arc<Blob>> {
        self.ops().filter_map(|op| op.blob.as_deref().cloned()).collect()
    }

    pub fn frozen_ops(&self) -> impl Iterator<Item = &Op> {
        self.frozen.ops()
    }

    /// The newest change to `key`.
    pub fn get(&self, key: &str) -> Option<&Op> {
        self.open.get(key).or_else(|| self.frozen.get(key))
    }

    pub fn has_below(&self, path: &str) -> bool {
        self.open.below(path).chain(self.frozen.below(path)).next().is_some()
    }

    /// Adds a change, and returns it unless it came to nothing.
    pub fn push(&mut self, mut op: Op, now: Instant) -> Option<&Op> {
        let (first, seq, key, is_barrier) = (op.first, op.seq, op.key.clone(), op.is_barrier());
        if let Some(older) = self.open.remove(&key) {
            self.replace(&mut op, older);
        } else if let Some(frozen) = self.frozen.get(&key) {
            op.stored = frozen.stored || frozen.blob.is_some();
            op.overwrites = frozen.blob.is_some();
        }
        if op.blob.is_some() || op.stored {
            self.open.insert(op);
        }
        // Also for a delete that only cancelled an upload: an earlier marker or delete may have counted on
        // that file, and must now wait for what took its place.
        if is_barrier && self.open.has_barriers() {
            self.extend_burst(first, now);
            self.extend_burst(seq, now);
        }
        if self.frozen.get(&key).is_some_and(|frozen| frozen.failure.is_some()) {
            self.thaw(now);
        }
        self.open.get(&key)
    }

    fn replace(&mut self, op: &mut Op, mut older: Op) {
        let running = self.running.get(&op.key).filter(|running| running.seq == older.seq);
        if let (Some(running), None) = (self.running.get(&op.key), &op.blob) {
            running.cancel.store(self.frozen.get(&op.key).is_none(), SeqCst);
        }
        op.absorb(&mut older, running.is_some());
        self.dropped.push(older);
    }

    fn extend_burst(&mut self, seq: Seq, now: Instant) {
        let burst = self.burst.get_or_insert(Burst { first: seq, last: seq, began: now, ended: now });
        (burst.first, burst.last, burst.ended) = (burst.first.min(seq), burst.last.max(seq), now);
    }

    /// Puts the frozen batch back into the open one. The newer changes can then replace those that are stuck.
    pub fn thaw(&mut self, now: Instant) {
        for op in self.frozen.take_if(|_| true) {
            if op.is_barrier() {
                self.extend_burst(op.first, now);
                self.extend_burst(op.seq, now);
            }
            match self.open.remove(&op.key) {
                Some(mut newer) => {
                    self.replace(&mut newer, op);
                    self.open.insert(newer);
                }
                None => self.open.insert(op),
            }
        }
        self.batch_number += 1;
    }

    /// Thaws, and freezes nothing until another marker or delete comes or [`Self::resume`] is called.
    pub fn suspend(&mut self, now: Instant) {
        let newer = self.burst.is_some();
        self.thaw(now);
        self.burst = self.burst.filter(|_| newer);
    }

    pub fn resume(&mut self, now: Instant) {
        let barriers = self.open.ops().filter(|op| op.is_barrier());
        for seq in barriers.flat_map(|op| [op.first, op.seq]).collect::<Vec<_>>() {
            self.extend_burst(seq, now);
        }
    }

    /// Whether another node could be waiting for something that is stuck behind the frozen batch.
    pub fn blocks_open_batch(&self) -> bool {
        let deleting = self.frozen.current_phase() > Some(Phase::Markers);
        let blocked =
            |op: &Op| self.frozen.get(&op.key).is_some() || op.overwrites && op.class == Class::Data;
        deleting && self.open.has(Phase::Markers) || self.open.phase(Phase::Data).any(blocked)
    }

    /// Whether markers or deletes are kept back by [`Self::suspend`] or by parking.
    pub fn is_suspended(&self) -> bool {
        self.frozen.is_empty() && self.burst.is_none() && self.open.has_barriers()
    }

    /// Whether a change that has not failed yet is under way.
    pub fn is_advancing(&self) -> bool {
        let has_failed = |key| {
            [&self.frozen, &self.open].iter().any(|b| b.get(key).is_some_and(|op| op.failure.is_some()))
        };
        self.running.keys().any(|key| !has_failed(key))
    }

    pub fn op(&self, job: &Job) -> Option<&Op> {
        [self.frozen.get(&job.key), self.open.get(&job.key)]
            .into_iter()
            .flatten()
            .find(|op| op.seq == job.seq)
    }

    pub fn is_current(&self, batch_number: u64) -> bool {
        self.batch_number == batch_number
    }

    pub fn grant_clearance(&mut self, batch_number: u64, phase: Phase) {
        if self.is_current(batch_number) {
            self.cleared = Some(phase);
        }
    }

    /// Ends the pauses of all changes up to `seq`, and retries those that failed.
    pub fn hurry(&mut self, seq: Seq, now: Instant) {
        self.urgent = self.urgent.max(seq);
        for op in self.frozen.ops_mut().chain(self.open.ops_mut()) {
            op.failure.iter_mut().for_each(|failure| failure.retry_at = now);
        }
    }

    fn freeze(&mut self, facts: &Facts, plan: &mut Plan) {
        let Some(burst) = self.burst.filter(|_| self.frozen.is_empty()) else { return };
        let due = (burst.ended + GRACE).min(burst.began + LONGEST_BURST);
        if facts.oldest_hold.is_some_and(|hold| hold < burst.last) {
            return;
        }
        if burst.first > self.urgent && facts.now < due {
            return plan.wake_by(due);
        }
        let due = |op: &Op| op.first <= burst.last && op.class != Class::Snapshot && !(facts.is_parked)(op);
        self.open.take_if(due).into_iter().for_each(|op| self.frozen.insert(op));
        let barriers = self.frozen.ops().filter(|op| op.is_barrier());
        self.frozen_follows = barriers.max_by_key(|op| op.seq).and_then(|op| op.follows.clone());
        (self.burst, self.asked, self.cleared) = (None, None, None);
        self.batch_number += 1;
    }

    /// Decides what starts now. Each job must come back through [`Self::finish`].
    pub fn plan(&mut self, facts: &Facts) -> Plan {
        let mut plan = Plan::default();
        self.freeze(facts, &mut plan);
        let mut pass = Pass::new(self, facts, &mut plan);
        let phase = self.frozen.current_phase();
        // One clearance covers all three kinds of delete.
        let needed = phase.filter(|&phase| phase != Phase::Data).map(|phase| phase.min(Phase::MarkerDeletes));
        match phase {
            Some(Phase::Markers) if self.cleared >= needed => {
                // Markers may vouch for each other, so they go one by one; a run of symlinks goes together.
                let links =
                    self.frozen.phase(Phase::Markers).take_while(|op| op.class == Class::Link).count();
                pass.scan(self.frozen.phase(Phase::Markers).take(links.max(1)), true);
            }
            Some(phase) if self.cleared >= needed => pass.scan(self.frozen.phase(phase), true),
            _ => {}
        }
        pass.scan(self.open.phase(Phase::Data), false);
        if self.cleared < needed && self.asked < needed {
            self.asked = needed;
            plan.clearance = needed.map(|phase| (self.batch_number, phase));
        }
        plan.jobs.iter().for_each(|job| self.begin(job));
        plan
    }

    fn op_mut(&mut self, job: &Job) -> Option<&mut Op> {
        [self.frozen.get_mut(&job.key), self.open.get_mut(&job.key)]
            .into_iter()
            .flatten()
            .find(|op| op.seq == job.seq)
    }

    fn begin(&mut self, job: &Job) {
        self.running.insert(job.key.clone(), Running { seq: job.seq, cancel: job.cancel.clone() });
        self.busy_blobs.extend(job.task.blob().map(|blob| blob.id));
        self.running_large += usize::from(is_large(&job.task));
        if let (Task::Put(_), Some(op)) = (&job.task, self.op_mut(job)) {
            op.stored = true;
        }
    }

    pub fn cancel_all(&self) {
        self.running.values().for_each(|running| running.cancel.store(true, SeqCst));
    }

    /// Returns the change if the job completed it. `Err(None)` means "start again", with no fault.
    pub fn finish(&mut self, job: &Job, outcome: Result<(), Option<String>>, now: Instant) -> Option<Op> {
        self.running.remove(&job.key);
        job.task.blob().map(|blob| self.busy_blobs.remove(&blob.id));
        self.running_large -= usize::from(is_large(&job.task));
        match (outcome, &job.task) {
            (Ok(()), Task::Put(_) | Task::Delete) => {
                let is_home = |batch: &&mut Batch| batch.get(&job.key).is_some_and(|op| op.seq == job.seq);
                let home = [&mut self.frozen, &mut self.open].into_iter().find(is_home);
                let done = home.and_then(|batch| batch.remove(&job.key));
                if let Some(newer) = self.open.get_mut(&job.key) {
                    newer.first = newer.unsent;
                }
                return done;
            }
            (Ok(()), Task::Withdraw) => self.op_mut(job).into_iter().for_each(|op| op.stored = false),
            (Ok(()), Task::Rescue(_)) | (Err(None), _) => {}
            (Err(Some(cause)), _) => {
                let op = self.op_mut(job)?;
                let count = op.failure.as_ref().map_or(1, |failure| failure.count + 1);
                let pause = Duration::from_millis(500 << count.min(8)).min(LONGEST_RETRY_PAUSE);
                op.failure = Some(Failure { cause, at: now, retry_at: now + pause, count });
                if self.frozen.get(&job.key).is_some() && self.open.get(&job.key).is_some() {
                    self.thaw(now);
                }
            }
        }
        None
    }
}

fn is_large(task: &Task) -> bool {
    task.blob().is_some_and(|blob| blob.len() >= LARGE_BYTES)
}

impl Plan {
    fn wake_by(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }
}
