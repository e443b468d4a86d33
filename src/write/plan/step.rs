//! A step: what it asks of the uploader, and what its outcome does to the plan.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::backlog::Running;
use super::launch::Share;
use super::{Facts, Permit, Plan};
use crate::origin::{Condition, ObjectRef};
use crate::write::blob::Blob;
use crate::write::draft::{Failure, Progress};
use crate::write::journal::Record;
use crate::write::op::{Base, Class, Key, Op, Seq};

const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Task {
    Put,
    /// Upload the bytes, but don't complete the upload.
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

/// One request for the uploader. Its outcome must be passed to [`Plan::finish`].
pub struct Step {
    pub seq: Seq,
    pub key: Key,
    pub task: Task,
    pub blob: Option<Arc<Blob>>,
    pub condition: Condition,
    /// If the condition fails, the change is given up.
    pub is_strict: bool,
    /// An earlier attempt may have succeeded unnoticed, so a conflict may be with our own object.
    pub was_tried: bool,
    pub overwrites: bool,
    /// The new content is an edit of the object that it overwrites.
    pub is_edit: bool,
    /// It replaces or commits a checkpoint, so its visible request must be short.
    pub is_swapped: bool,
    pub needs_lease: bool,
    pub cancel: Arc<AtomicBool>,
    share: Share,
}

pub enum Outcome {
    /// For a put, with the object that it stored.
    Done(Option<ObjectRef>),
    /// Cancelled, or stopped by the fence.
    Interrupted,
    Conflict,
    Failed {
        cause: String,
        is_lasting: bool,
    },
}

impl Plan {
    pub(super) fn begin(&mut self, key: Key, task: Task, share: Share, facts: &Facts) -> Option<Step> {
        let op = self.backlog.oldest_mut(&key)?;
        let condition = match &op.base {
            // Nodes may overwrite each other's directory markers and bookkeeping files without harm.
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
            is_edit: op.is_edit && op.overwrites(),
            is_swapped: op.is_guarded || op.overwrites() || op.is_barrier(),
            needs_lease: op.needs_lease() && facts.permit != Permit::Creates,
            cancel: Arc::default(),
            share,
            task,
        };
        op.was_tried |= matches!(step.task, Task::Put);
        op.progress = Progress::Sending(op.failure().cloned());
        // This step overwrites the key, so blobs that were stored under it must be read from the spool from now on.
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
            (next.base, next.was_tried, next.is_contested) = (base, false, false);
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

    /// Records the outcome of a step that staged, fetched or failed.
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
}
