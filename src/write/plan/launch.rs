//! One pass through the backlog that starts the steps which can run now.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::round::{clashes, needed};
use super::unfinished::Unfinished;
use super::{Facts, GRACE, Permit, SHORT_SAVE, Task};
use crate::write::draft::Progress;
use crate::write::op::{Class, Key, Op, Seq};

/// A large upload would take CPU from a save that is still going on, so it waits for a pause of this length. It need
/// not wait for `GRACE`: it is invisible until it completes, and a rename cancels it.
const SAVE_PAUSE: Duration = Duration::from_millis(20);
const LARGE_BYTES: u64 = 16 << 20;
const MOST_RUNNING: usize = 192;
const MOST_LARGE: usize = 8;

/// What the running steps use.
#[derive(Default)]
pub struct Load {
    blobs: HashSet<u64>,
    large: usize,
}

impl Load {
    fn of(op_blob: Option<(u64, u64)>, task: &Task) -> Option<(u64, u64)> {
        match task {
            Task::Put | Task::Stage => op_blob,
            Task::Fetch(blob) => Some((blob.id, blob.len())),
            Task::Delete | Task::Withdraw => None,
        }
    }

    pub fn end(&mut self, share: Share) {
        share.blob.map(|id| self.blobs.remove(&id));
        self.large -= usize::from(share.is_large);
    }
}

/// One step's part of the [`Load`].
#[derive(Clone, Copy)]
pub struct Share {
    blob: Option<u64>,
    is_large: bool,
}

pub struct Launch<'a> {
    pub backlog: &'a Backlog,
    pub unfinished: &'a Unfinished,
    pub facts: &'a Facts<'a>,
    pub load: &'a mut Load,
    /// Changes up to here skip every pause.
    pub urgent: Seq,
    /// When the last file was closed. Absent while one is being written.
    pub save_ended: Option<Instant>,
    pub started: Vec<(Key, Task, Share)>,
    pub wake_at: Option<Instant>,
}

impl Launch<'_> {
    pub fn is_full(&self) -> bool {
        self.backlog.running.len() + self.started.len() >= MOST_RUNNING
    }

    /// Starts the step, unless another step uses its key or its blob, or the lease does not allow it. Returns whether
    /// it did.
    pub fn start(&mut self, op: &Op, task: &Task) -> bool {
        // If the lease says that any marker makes this directory whole, our own commit waits until it stops saying
        // so. Ours may be only the first of several.
        let is_listed = |dir: &str| {
            self.facts.listed.get(dir).is_some_and(|unless| {
                unless.is_none() || !op.is_commit() || self.unfinished.torn().contains_key(dir)
            })
        };
        let is_covered = match self.facts.permit {
            _ if !task.is_visible() => true,
            Permit::Nothing => false,
            Permit::Logs => !op.needs_lease(),
            Permit::All => !op.is_checkpoint_part() || self.unfinished.above(&op.key).all(is_listed),
            Permit::Creates => true,
        };
        // A long upload can be staged without the lease. Only the request that completes it must wait.
        let is_upload = matches!(task, Task::Put) && op.blob.as_ref().is_some_and(|blob| blob.is_local());
        if !is_covered && is_upload && op.bytes() >= LARGE_BYTES && !op.is_staged() {
            self.start(op, &Task::Stage);
        }
        let content = Load::of(op.blob.as_ref().map(|blob| (blob.id, blob.len())), task);
        let is_sent = matches!(task, Task::Put) && op.is_staged();
        let is_large = !is_sent && content.is_some_and(|(_, len)| len >= LARGE_BYTES);
        let share = Share { blob: content.map(|(id, _)| id), is_large };
        let can_start = is_covered
            && (!is_large || self.load.large < MOST_LARGE)
            && share.blob.is_none_or(|id| !self.load.blobs.contains(&id))
            && !self.backlog.running.contains_key(&op.key)
            && self.started.iter().all(|(key, ..)| *key != op.key);
        if can_start {
            self.load.blobs.extend(share.blob);
            self.load.large += usize::from(is_large);
            self.started.push((op.key.clone(), task.clone(), share));
        }
        can_start
    }

    /// Starts the files that need not wait for their batch's turn, and those that are tried again. Returns
    /// whether one in the open batch can only go on once that batch is cut.
    pub fn start_early(&mut self, current_is_sending: bool) -> bool {
        let (batches, mut wants_cut) = (self.backlog.batches(), false);
        for (at, batch) in batches.iter().enumerate() {
            for op in
                batch.ops().filter(|op| !op.is_barrier() && !matches!(op.progress, Progress::Sending(_)))
            {
                if self.is_full() {
                    return wants_cut;
                }
                let is_retry = op.failure().is_some();
                // Large files of a later checkpoint would take the link from the one that is being finished.
                let must_yield = op.bytes() >= LARGE_BYTES && at > 0 && current_is_sending;
                if at == 0 && !is_retry && op.class != Class::Snapshot || must_yield || !self.is_due(op) {
                    continue;
                }
                let is_behind = batches.iter().take(at).any(|earlier| earlier.get(&op.key).is_some());
                // A blob is read from the last key that it was stored under, so its puts under two names must keep
                // their order.
                let is_shared = at > 0 && op.blob.as_ref().is_some_and(|blob| blob.is_needed_twice());
                let is_entangled = is_behind
                    || is_shared
                    || batches.iter().take(at + 1).any(|batch| clashes(op, batch).next().is_some())
                    || needed(op, &Task::Put, self.facts.prefix).is_some();
                let must_wait =
                    op.is_guarded || is_entangled || at == 0 && op.class == Class::Data && op.overwrites();
                if !must_wait {
                    self.start(op, &Task::Put);
                } else if !is_behind
                    && !is_shared
                    && !op.is_staged()
                    && (is_retry || op.bytes() >= LARGE_BYTES)
                {
                    self.start(op, &Task::Stage);
                }
                wants_cut |= is_entangled && batch.cut.is_none();
            }
        }
        wants_cut
    }

    fn is_due(&mut self, op: &Op) -> bool {
        let ready = match self.save_ended {
            _ if op.bytes() < LARGE_BYTES => op.since + GRACE,
            Some(ended) => (ended + SAVE_PAUSE).min(op.since + SHORT_SAVE),
            None => op.since + SHORT_SAVE,
        };
        let pause = (op.first > self.urgent).then(|| op.quiet_until.max(ready));
        let until =
            pause.max(op.failure().map(|failure| failure.retry_at)).filter(|&until| until > self.facts.now);
        self.wake_at = self.wake_at.into_iter().chain(until).min();
        until.is_none()
    }
}
