//! What is owed, and waiting until it is not.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::note::note_path;
use super::op::{Class, Op, Phase, Seq};
use super::queue::GRACE;
use super::report::{Failed, MOST_NAMES, Owed, Unsynced};
use super::{Ledger, State};
use crate::path::is_within;
use crate::store::HIDDEN_DIR;

fn is_bookkeeping(op: &Op) -> bool {
    op.class == Class::Snapshot && op.dir() == HIDDEN_DIR
}

impl State {
    /// The changes under `path` that were made up to `through`.
    fn owed<'a>(&'a self, path: &'a str, through: Seq) -> impl Iterator<Item = &'a Op> {
        self.queue.ops().filter(move |op| op.first <= through && is_within(op.path(), path))
    }

    fn held<'a>(&'a self, path: &'a str, through: Seq) -> impl Iterator<Item = &'a str> {
        self.holds().filter(move |&(seq, held)| seq <= through && is_within(held, path)).map(|(_, held)| held)
    }
}

impl Ledger {
    /// Returns once all that was closed under `path` is in the store, or when all that could be done has been.
    pub async fn sync(self: &Arc<Self>, path: &str) -> Result<(), Unsynced> {
        if !self.uploads() {
            return Ok(());
        }
        let began = Instant::now();
        let through = {
            let state = &mut *self.state.lock();
            state.queue.hurry(state.last_seq, began);
            state.last_seq
        };
        self.work.notify_one();
        let mut ticket = None;
        loop {
            let progress = self.progress.notified();
            {
                let state = &mut *self.state.lock();
                if state.owed(path, through).next().is_none() && state.held(path, through).next().is_none() {
                    // Were the node lost now, a stale note would hide what we have just called safe.
                    let ticket = *ticket.get_or_insert_with(|| self.want_fresh_note(state));
                    if state.note.is_fresh(ticket) {
                        break;
                    }
                }
                if self.is_stuck(state, path, through, began) {
                    return Err(self.describe(state, path, through));
                }
            }
            let _ = tokio::time::timeout(GRACE, progress).await;
        }
        // A journal that forgot these uploads in a power loss could replay older changes over them.
        let _ = self.blocking(|ledger| ledger.journal.sync()).await;
        Ok(())
    }

    fn is_stuck(&self, state: &State, path: &str, through: Seq, began: Instant) -> bool {
        let failed = |op: &Op| op.failure.as_ref().is_some_and(|failure| failure.at >= began);
        let has_barrier = || state.owed(path, through).any(|op| op.is_barrier() || op.overwrites);
        let is_out_of_reach = state.unreachable_at.is_some_and(|at| at >= began);
        (is_out_of_reach || !state.queue.is_advancing())
            && (state.stall.as_ref().is_some_and(|stall| stall.at >= began)
                || state.owed(path, through).any(failed)
                || (state.queue.frozen_ops().any(failed) || state.queue.is_suspended()) && has_barrier())
    }

    /// What is owed under `path` just now.
    pub fn unsynced(&self, path: &str) -> Option<Unsynced> {
        let state = self.state.lock();
        Some(self.describe(&state, path, state.last_seq))
            .filter(|unsynced| unsynced.count > 0 && self.uploads())
    }

    fn describe(&self, state: &State, path: &str, through: Seq) -> Unsynced {
        let mut ops: Vec<_> = state.owed(path, through).collect();
        ops.sort_by_key(|op| {
            (is_bookkeeping(op), op.failure.is_none(), op.blob.is_none(), op.key.ends_with('/'))
        });
        let name = |op: &&Op| {
            if op.blob.is_some() { op.path().to_owned() } else { format!("{} (delete)", op.path()) }
        };
        let held =
            state.held(path, through).map(|held| format!("{held} (closed, but still mapped or inherited)"));
        let mut files: Vec<_> = ops.iter().map(name).chain(held).collect();
        if files.is_empty() && !state.note.is_absent() {
            files.push(note_path(&self.spool));
        }
        let count = files.len() as u64;
        files.truncate(MOST_NAMES);
        let failure = ops.iter().copied().chain(state.queue.ops()).find_map(|op| op.failure.as_ref());
        let lost = self.peers.lost().into_iter().next().filter(|_| state.queue.is_suspended());
        let cause = (failure.or(state.stall.as_ref()).map(|failure| failure.cause.clone()))
            .or(lost
                .map(|lost| format!("{} stopped while it owed files; its note is {}", lost.host, lost.note)))
            .or(state.retrying.as_ref().map(|(_, cause)| cause.clone()));
        Unsynced {
            source: self.location.to_string(),
            count,
            files,
            cause,
            spool_dir: self.spool.root().to_owned(),
        }
    }

    pub fn owed(&self) -> Owed {
        let (spool_bytes, room) = self.spool_fill();
        let mut owed = Owed {
            spool_bytes,
            spool_capacity_bytes: spool_bytes.saturating_add(room),
            sent_bytes: self.sent_bytes.load(SeqCst),
            set_aside: self.set_aside.clone(),
            ..Owed::default()
        };
        let state = self.state.lock();
        owed.open_files = state.drafts.len() as u64;
        let (mut barriers, mut oldest) = (0, Duration::ZERO);
        for op in state.queue.ops().filter(|op| self.uploads() && !is_bookkeeping(op)) {
            owed.files += 1;
            owed.bytes += op.bytes();
            oldest = oldest.max(op.since.elapsed());
            let needs_note = op.phase() == Phase::Data && self.checkpoint_of(&op.key).is_some();
            let failure = op.failure.as_ref().or(state.stall.as_ref().filter(|_| needs_note));
            let retrying = state.retrying.as_ref().filter(|(key, _)| *key == op.key).map(|(_, cause)| cause);
            match failure.map(|failure| &failure.cause).or(retrying) {
                Some(cause) => {
                    owed.failed_files += 1;
                    let failed = || Failed { path: op.path().to_owned(), cause: cause.clone() };
                    owed.failures.extend((owed.failures.len() < MOST_NAMES).then(failed));
                }
                None => barriers += u64::from(op.is_barrier()),
            }
        }
        owed.oldest_seconds = oldest.as_secs_f64();
        if owed.failed_files > 0 || state.stall.is_some() || state.queue.is_suspended() {
            owed.held_back = barriers;
        }
        owed
    }

    /// Whether a closed file at `path` has outlived the grace period without reaching the store.
    pub fn is_overdue(&self, path: &str) -> bool {
        self.state.lock().queue.get(path).is_some_and(|op| op.blob.is_some() && op.since.elapsed() > GRACE)
    }
}
