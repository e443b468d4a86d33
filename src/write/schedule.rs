//! The task that starts what the queue allows and books what comes back.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::janitor::Chore;
use super::op::{Failure, Op, Phase, key_of};
use super::queue::{Facts, Job, Plan, Task};
use super::record::Record;
use super::transfer::Outcome;
use super::{KINDS, Ledger, State, figures};
use crate::config::Writers;
use crate::path::is_within;
use crate::store::StoreError;

/// A pass looks at every waiting change, so a storm of closes must not cause one each.
const PASS_PAUSE: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_secs(3600);
/// How long the frozen batch waits for other nodes before it lets what they may be waiting for go first.
const STANDOFF: Duration = Duration::from_secs(5);

impl Ledger {
    pub(super) async fn schedule(self: Arc<Self>) {
        let mut jobs = JoinSet::new();
        let mut finished = Vec::new();
        loop {
            let plan = self.step(&mut finished);
            for job in plan.jobs {
                jobs.spawn(self.clone().transfer(job));
            }
            if let Some((batch, phase)) = plan.clearance {
                self.spawn(self.clone().seek_clearance(batch, phase));
            }
            self.progress.notify_waiters();
            tokio::time::sleep(PASS_PAUSE).await;
            tokio::select! {
                () = self.stop.cancelled() => break,
                Some(job) = jobs.join_next() => finished.extend(job),
                () = self.work.notified() => {}
                () = tokio::time::sleep_until(plan.wake_at.unwrap_or(Instant::now() + IDLE).into()) => {}
            }
            finished.extend(std::iter::from_fn(|| jobs.try_join_next()).flatten());
        }
        // Cancelled uploads abort their multipart uploads. If the store doesn't answer, the journal remembers.
        self.state.lock().queue.cancel_all();
        let wind_down = async {
            while let Some(job) = jobs.join_next().await {
                job.into_iter().for_each(|(job, outcome)| self.book(&mut self.state.lock(), &job, outcome));
            }
        };
        let _ = tokio::time::timeout(Duration::from_secs(3), wind_down).await;
        jobs.shutdown().await;
    }

    /// Under one lock, so that no one sees a lull between a job's end and its successor's start.
    fn step(&self, finished: &mut Vec<(Job, Outcome)>) -> Plan {
        let lost = self.lost_dirs();
        let state = &mut *self.state.lock();
        finished.drain(..).for_each(|(job, outcome)| self.book(state, &job, outcome));
        let (now, oldest_hold, note) = (Instant::now(), state.holds().map(|(seq, _)| seq).min(), &state.note);
        let is_saving = state.drafts.values().any(|draft| !self.is_live(&draft.path));
        let plan = state.queue.plan(&Facts {
            save_ended: state.last_close.filter(|_| !is_saving),
            now,
            prefix: &self.location.prefix,
            oldest_hold,
            may_upload: &|op| {
                !op.is_checkpoint_part() || self.checkpoint_of(&op.key).is_none_or(|dir| note.lists(dir))
            },
            is_parked: &|op| is_lost_marker(op, &lost),
        });
        let mut records = Vec::new();
        for job in plan.jobs.iter().filter(|job| !matches!(job.task, Task::Rescue(_))) {
            state.recent.insert(job.key.clone(), now);
            let whole_key = self.whole_key(&job.key);
            let displaced =
                state.queue.op(job).into_iter().flat_map(|op| &op.displaced).filter_map(Weak::upgrade);
            // Those that are still in the spool must not be looked for under this key any more.
            for blob in displaced.filter(|blob| blob.spool_file().is_some() || blob.places().inline.is_some())
            {
                if blob.places().stored.take_if(|object| object.key == whole_key).is_some() {
                    records.push(Record::blob(&blob));
                }
            }
        }
        self.commit(state, records);
        plan
    }

    fn book(&self, state: &mut State, job: &Job, outcome: Outcome) {
        let now = Instant::now();
        let mut records = Vec::new();
        state.retrying.take_if(|(key, _)| *key == job.key);
        state.recent.insert(job.key.clone(), now);
        let result = match outcome {
            Ok(stored) => {
                if let (Task::Put(blob), Some(object)) = (&job.task, stored) {
                    let mut places = blob.places();
                    if places.stored.as_ref() != Some(&object) {
                        (places.stored, places.node) = (Some(object), None);
                    }
                    drop(places);
                    records.push(Record::blob(blob));
                    state.chores.push(Chore::Adopt(blob.clone()));
                    figures::FILES.add(1);
                    figures::BYTES.add(blob.len());
                }
                Ok(())
            }
            Err(StoreError::Cancelled) => Err(None),
            Err(error) => {
                tracing::warn!("{} is not in the store yet: {error}", self.whole_key(&job.key));
                figures::FAILURES.add(1);
                state.unreachable_at = error.is_unreachable().then_some(now).or(state.unreachable_at);
                Err(Some(error.to_string()))
            }
        };
        let done = state.queue.finish(job, result, now);
        if let Some(op) = done {
            state.delivered += 1;
            if op.phase() == Phase::Markers {
                self.want_fresh_note(state);
            }
            let path = op.path().to_owned();
            if op.blob.is_some() && state.queue.get(&op.key).is_none() && state.owes(&path) {
                state.successors.insert(op.key.clone(), op);
            } else {
                records.push(Record::OpEnded(op.seq));
            }
            if !state.owes(&path) {
                let ended = KINDS.iter().filter_map(|&kind| state.successors.remove(&key_of(&path, kind)));
                records.extend(ended.map(|op| Record::OpEnded(op.seq)));
            }
        }
        self.commit(state, records);
    }

    /// The directories that lost nodes were writing together with this one.
    fn lost_dirs(&self) -> Vec<String> {
        let lost = if self.options.writers == Writers::Many { self.peers.lost() } else { Vec::new() };
        lost.into_iter().flat_map(|writer| writer.dirs).collect()
    }

    /// Lets the frozen batch enter `phase` once other nodes and our note are ready for that.
    async fn seek_clearance(self: Arc<Self>, batch: u64, phase: Phase) {
        while self.state.lock().queue.is_current(batch) {
            let ready = async {
                if self.options.writers == Writers::Many {
                    self.peers.wait_for(|_| true, phase > Phase::Markers).await?;
                }
                // The note must not call a checkpoint incomplete once it is the only one left.
                if phase > Phase::Markers {
                    self.fresh_note().await;
                }
                Ok(())
            };
            let standoff = async {
                tokio::time::sleep(STANDOFF).await;
                while self.options.writers == Writers::One || !self.state.lock().queue.blocks_open_batch() {
                    tokio::time::sleep(STANDOFF).await;
                }
            };
            let ready = tokio::select! {
                ready = ready => ready.map(|()| true),
                () = standoff => Ok(false),
            };
            match ready {
                Ok(ready) => return self.admit(batch, phase, ready),
                Err(error) => self.stall(&error),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn admit(&self, batch: u64, phase: Phase, ready: bool) {
        let (lost, now) = (self.lost_dirs(), Instant::now());
        let state = &mut *self.state.lock();
        let queue = &mut state.queue;
        if !queue.is_current(batch) {
            return;
        }
        if queue
            .frozen_follows
            .as_ref()
            .is_some_and(|dir| lost.iter().any(|lost| is_in_checkpoint(dir, lost)))
        {
            queue.suspend(now);
        } else if !ready || queue.frozen_ops().any(|op| is_lost_marker(op, &lost)) {
            queue.thaw(now);
        } else {
            queue.grant_clearance(batch, phase);
        }
        state.stall = None;
        self.commit(state, Vec::new());
        self.work.notify_one();
    }

    pub(super) fn stall(&self, error: &StoreError) {
        tracing::warn!("uploads to {} are stalled: {error}", self.location);
        let now = Instant::now();
        let state = &mut *self.state.lock();
        state.stall = Some(Failure { cause: error.to_string(), at: now, retry_at: now, count: 1 });
        self.progress.notify_waiters();
    }

    /// Lets held markers and deletes go on when a lost node returns or its note is cleared.
    pub(super) async fn watch_lost_writers(self: Arc<Self>) {
        let mut known = self.lost_dirs();
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if !self.lost_dirs().is_empty() {
                let _ = self.peers.read().await;
            }
            let lost = self.lost_dirs();
            if known.iter().any(|dir| !lost.contains(dir)) {
                self.state.lock().queue.resume(Instant::now());
                self.work.notify_one();
            }
            known = lost;
        }
    }
}

fn is_in_checkpoint(dir: &str, checkpoint: &str) -> bool {
    dir == checkpoint || !checkpoint.is_empty() && is_within(dir, checkpoint)
}

fn is_lost_marker(op: &Op, lost: &[String]) -> bool {
    op.phase() == Phase::Markers && lost.iter().any(|lost| is_in_checkpoint(op.dir(), lost))
}
