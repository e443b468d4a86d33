//! What is owed, and waiting until it is not.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::aside::Aside;
use super::books::Books;
use super::core::Core;
use super::lease::{Peers, notes_dir};
use super::op::{Op, Seq};
use super::plan::GRACE;
use super::report::{Failed, MOST_NAMES, Owed, Unsynced};
use super::room::Room;
use super::upload::Uploader;
use crate::path::is_within;

/// What happens to the lease when a wait for the store ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    /// The program goes on writing.
    KeepLease,
    /// Something else may look at the prefix next, so the lease goes if nothing is owed.
    ReleaseLease,
}

pub struct Debts {
    pub(super) books: Arc<Books>,
    pub(super) uploader: Arc<Uploader>,
    pub(super) peers: Arc<Peers>,
    pub(super) aside: Arc<Aside>,
    pub(super) room: Arc<Room>,
    /// `s3://bucket/prefix/`.
    pub(super) source: String,
}

/// The changes under `path` that were made up to `through`.
fn owed<'a>(core: &'a Core, path: &'a str, through: Seq) -> impl Iterator<Item = &'a Op> {
    core.plan().ops().filter(move |op| op.first <= through && is_within(op.path(), path))
}

/// The files there that seem closed, but are not released.
fn closing<'a>(core: &'a Core, path: &'a str, through: Seq) -> impl Iterator<Item = &'a str> {
    let held =
        core.drafts().all().filter(move |draft| draft.progress.hold().is_some_and(|hold| hold <= through));
    held.map(|draft| draft.path.as_str()).filter(move |held| is_within(held, path))
}

impl Debts {
    /// Returns once every file that seems closed now has been released, or has proved to be open.
    pub async fn closes(&self) {
        let through = self.books.read(Core::last_seq);
        self.books.until(|core| closing(core, "", through).next().is_none()).await;
    }

    /// Returns once all that was closed under `path` is in the store, or when all that could be done has been.
    pub async fn sync(&self, path: &str, then: Then) -> Result<(), Unsynced> {
        if !self.books.rules().uploads {
            return Ok(());
        }
        let began = Instant::now();
        let through = self.books.edit(|core| core.hurry(began));
        let (mut was_closing, mut was_owed, mut forced) = (usize::MAX, true, began);
        loop {
            let progress = self.books.progress();
            let outcome = self.books.edit_quietly(|core| {
                let closing = closing(core, path, through).count();
                // A newer change may have replaced one that we forced, and must be forced too.
                if std::mem::replace(&mut was_closing, closing) != closing || forced.elapsed() >= GRACE {
                    forced = Instant::now();
                    core.force(path, through, forced);
                    self.books.wake();
                }
                let is_owed =
                    closing > 0 || owed(core, path, through).next().is_some() || !core.given_up().is_empty();
                // Wait for the note to stop listing these directories. If the node were lost now, it would hide what
                // `sync` called safe.
                if !is_owed && core.conclude(then == Then::ReleaseLease, Instant::now()) {
                    return Some(None);
                }
                if std::mem::replace(&mut was_owed, is_owed) != is_owed {
                    self.books.wake();
                }
                let is_stalled = self.books.stalled().is_some_and(|stall| stall.at >= began);
                (is_stalled || closing == 0 && is_stuck(core, path, through, began))
                    .then(|| Some(self.describe(core, path, through, true)))
            });
            match outcome {
                Some(Some(unsynced)) => return Err(Unsynced { set_aside: self.set_aside(path), ..unsynced }),
                Some(None) => break,
                None => drop(tokio::time::timeout(GRACE, progress).await),
            }
        }
        // A journal that forgot these uploads in a power loss could replay older changes over them.
        let _ = self.books.blocking(|books| books.journal().sync()).await;
        self.unsynced_through(path, through).map_or(Ok(()), Err)
    }

    /// What is owed under `path` just now, or was given up.
    pub fn unsynced(&self, path: &str) -> Option<Unsynced> {
        self.unsynced_through(path, Seq(u64::MAX))
    }

    fn unsynced_through(&self, path: &str, through: Seq) -> Option<Unsynced> {
        let owed = self.books.read(|core| self.describe(core, path, through, false));
        Some(Unsynced { set_aside: self.set_aside(path), ..owed })
            .filter(|it| self.books.rules().uploads && (it.count > 0 || !it.set_aside.is_empty()))
    }

    fn set_aside(&self, path: &str) -> Vec<super::report::SetAside> {
        self.aside.unresolved(path).into_iter().take(MOST_NAMES).collect()
    }

    /// `is_failure`: the wait has failed. If no file is to blame, the report names the lease, which could not be
    /// written.
    fn describe(&self, core: &Core, path: &str, through: Seq, is_failure: bool) -> Unsynced {
        let mut ops: Vec<_> = owed(core, path, through).collect();
        ops.sort_by_key(|op| {
            (op.is_bookkeeping(), op.failure().is_none(), !op.is_put(), op.key.ends_with('/'))
        });
        let name =
            |op: &&Op| if op.is_put() { op.path().to_owned() } else { format!("{} (delete)", op.path()) };
        let closing = closing(core, path, through).map(|held| format!("{held} (being closed)"));
        let mut files: Vec<_> = ops.iter().map(name).chain(closing).collect();
        if files.is_empty() && is_failure {
            files.push(format!("{}{}.json", notes_dir(), core.lease().name(&self.books.spool().id())));
        }
        let count = files.len() as u64;
        files.truncate(MOST_NAMES);
        let failure = ops.iter().copied().chain(core.plan().ops()).find_map(Op::failure);
        let is_held = ops.iter().any(|op| core.plan().is_held(op));
        let lost = self.peers.lost().into_iter().next().filter(|_| is_held && self.books.rules().has_peers);
        let cause = (failure
            .map(|failure| failure.cause.clone())
            .or(self.books.stalled().map(|stall| stall.cause)))
        .or(lost.map(|lost| format!("{} stopped while it owed files; its note is {}", lost.host, lost.note)))
        .or(is_held.then(|| "a file before it is stuck on another node, or in another --dir".into()))
        .or(self.uploader.retrying().map(|(_, cause)| cause));
        let spool_dir = self.books.spool().root().to_owned();
        Unsynced { source: self.source.clone(), count, files, cause, spool_dir, set_aside: Vec::new() }
    }

    pub fn owed(&self) -> Owed {
        let (spool_bytes, room) = self.room.fill();
        let mut owed = Owed {
            spool_dir: Some(self.books.spool().root().into()),
            spool_bytes,
            spool_capacity_bytes: spool_bytes.saturating_add(room),
            sent_bytes: self.uploader.sent_bytes(),
            set_aside: self.aside.all(),
            ..Owed::default()
        };
        let (stall, retrying, mut oldest) = (self.books.stalled(), self.uploader.retrying(), Duration::ZERO);
        self.books.read(|core| {
            owed.open_files = core.drafts().len() as u64;
            for op in core.plan().ops().filter(|op| core.rules().uploads && !op.is_bookkeeping()) {
                owed.files += 1;
                owed.bytes += op.bytes();
                oldest = oldest.max(op.since.elapsed());
                let stalled = stall.as_ref().filter(|_| !op.is_barrier()).map(|stall| &stall.cause);
                let retrying = retrying.as_ref().filter(|(key, _)| *key == op.key).map(|(_, cause)| cause);
                match op.failure().map(|failure| &failure.cause).or(stalled).or(retrying) {
                    Some(cause) => {
                        owed.failed_files += 1;
                        let failed = || Failed { path: op.path().to_owned(), cause: cause.clone() };
                        owed.failures.extend((owed.failures.len() < MOST_NAMES).then(failed));
                    }
                    None => owed.held_back += u64::from(stall.is_some() || core.plan().is_held(op)),
                }
            }
        });
        Owed { oldest_seconds: oldest.as_secs_f64(), ..owed }
    }
}

/// Whether every owed change has failed again since `began`, or is held back by one that has.
fn is_stuck(core: &Core, path: &str, through: Seq, began: Instant) -> bool {
    let has_failed = |op: &Op| op.failure().is_some_and(|failure| failure.at >= began);
    let (plan, mut ops) = (core.plan(), owed(core, path, through).peekable());
    ops.peek().is_some()
        && ops.all(|op| has_failed(op) || plan.is_stalled(op))
        && plan.is_settled()
        && plan.ops().filter(|op| plan.is_held(op) && op.failure().is_some()).all(has_failed)
}
