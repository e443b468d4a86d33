//! One look through the queue for changes that can start.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use super::{
    Facts, GRACE, Job, LARGE_BYTES, MOST_LARGE, MOST_RUNNING, Plan, Queue, SAVE_PAUSE, SHORT_SAVE, Task,
    is_large,
};
use crate::write::batch::Batch;
use crate::write::op::{Class, Op, Phase};

pub(super) struct Pass<'a> {
    queue: &'a Queue,
    facts: &'a Facts<'a>,
    plan: &'a mut Plan,
    keys: HashSet<&'a str>,
    blobs: HashSet<u64>,
    large: usize,
}

impl<'a> Pass<'a> {
    pub fn new(queue: &'a Queue, facts: &'a Facts, plan: &'a mut Plan) -> Self {
        Self { queue, facts, plan, keys: HashSet::new(), blobs: HashSet::new(), large: queue.running_large }
    }

    pub fn scan(&mut self, ops: impl Iterator<Item = &'a Op>, frozen: bool) {
        let queue = self.queue;
        let (mut own_markers, mut frozen_markers) = (None, None);
        let (mut rescues, mut crowded) = (Vec::new(), false);
        for op in ops {
            if queue.running.len() + self.plan.jobs.len() >= MOST_RUNNING {
                return;
            }
            if !self.is_due(op, frozen) || !frozen && queue.frozen.get(&op.key).is_some() {
                continue;
            }
            // Large files of a later checkpoint would take the link from the one that is being finished.
            if op.bytes() >= LARGE_BYTES && (self.large >= MOST_LARGE || !frozen && self.frozen_is_sending())
            {
                crowded = true;
                continue;
            }

            let batch = if frozen { &queue.frozen } else { &queue.open };
            if !frozen && clashes(op, &queue.frozen).next().is_some() {
                continue;
            }
            let old_names = clashes(op, batch).filter(|old| old.blob.is_none() && old.stored);
            let mut obstacle = old_names.min_by_key(|old| (old.phase(), Reverse(old.key.len())));
            if op.overwrites && op.phase() == Phase::Data && op.class == Class::Data {
                let in_frozen = frozen_markers.get_or_insert_with(|| markers_by_dir(&queue.frozen));
                if !frozen && in_frozen.contains_key(op.dir()) {
                    continue;
                }
                let marker = own_markers.get_or_insert_with(|| markers_by_dir(batch)).get(op.dir()).copied();
                obstacle = obstacle.or(marker.filter(|marker| marker.withdrawn && marker.stored));
            }
            let (op, task) = match obstacle {
                Some(obstacle) if !self.has_paused(obstacle, None) => continue,
                Some(obstacle) => (obstacle, Task::Withdraw),
                None => (op, op.blob.as_deref().cloned().map_or(Task::Delete, Task::Put)),
            };
            let is_key = |whole: &str| whole.strip_prefix(self.facts.prefix) == Some(&op.key);
            let is_content = |other: &Arc<_>| matches!(&task, Task::Put(blob) if Arc::ptr_eq(blob, other));
            match op
                .displaced
                .iter()
                .filter_map(Weak::upgrade)
                .find(|b| !is_content(b) && b.depends_on(is_key))
            {
                Some(blob) => rescues.push((op, Task::Rescue(blob))),
                None => self.start(op, task),
            }
        }
        // A copy that could move the bytes has started by now. What is left is an open file that was
        // unlinked, or a cycle of renames.
        if !crowded {
            rescues.into_iter().take(MOST_LARGE).for_each(|(op, task)| self.start(op, task));
        }
    }

    fn frozen_is_sending(&self) -> bool {
        self.queue.frozen.phase(Phase::Data).any(|op| op.failure.is_none())
    }

    fn is_due(&mut self, op: &Op, frozen: bool) -> bool {
        let ready = match self.facts.save_ended {
            _ if op.bytes() < LARGE_BYTES => op.since + GRACE,
            Some(ended) => (ended + SAVE_PAUSE).min(op.since + SHORT_SAVE),
            None => op.since + SHORT_SAVE,
        };
        let pause = (!frozen && op.first > self.queue.urgent).then(|| op.quiet_until.max(ready));
        self.has_paused(op, pause) && !self.queue.running.contains_key(&op.key) && (self.facts.may_upload)(op)
    }

    fn has_paused(&mut self, op: &Op, pause: Option<std::time::Instant>) -> bool {
        let until = pause.max(op.failure.as_ref().map(|failure| failure.retry_at));
        until.filter(|&until| until > self.facts.now).map(|until| self.plan.wake_by(until)).is_none()
    }

    /// Unless its key or its content is in use: one job at a time works on each.
    fn start(&mut self, op: &'a Op, task: Task) {
        let blob = task.blob().map(|blob| blob.id);
        let blob_is_busy =
            blob.is_some_and(|id| self.queue.busy_blobs.contains(&id) || self.blobs.contains(&id));
        if blob_is_busy || self.queue.running.contains_key(&op.key) || !self.keys.insert(&op.key) {
            return;
        }
        self.blobs.extend(blob);
        self.large += usize::from(is_large(&task));
        self.plan.jobs.push(Job { seq: op.seq, key: op.key.clone(), task, cancel: Arc::default() });
    }
}

/// For a put, the changes to a file where it needs a directory, and the other way round. Some stores hide,
/// refuse or misplace one of `a` and `a/b` while they have the other.
fn clashes<'a>(op: &Op, batch: &'a Batch) -> impl Iterator<Item = &'a Op> {
    let above = op.key.match_indices('/').filter_map(|(end, _)| batch.get(&op.key[..end]));
    above.chain(batch.below(&op.key)).take_while(|_| op.blob.is_some())
}

/// A marker of each directory that has one; a withdrawn one if there is a choice.
fn markers_by_dir(batch: &Batch) -> HashMap<&str, &Op> {
    let markers = batch.phase(Phase::Markers).chain(batch.phase(Phase::MarkerDeletes));
    let mut markers: Vec<_> = markers.filter(|op| op.class == Class::Marker).collect();
    markers.sort_by_key(|op| op.withdrawn && op.stored);
    markers.into_iter().map(|op| (op.dir(), op)).collect()
}
