//! Carrying out the lease's requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::announce::Announced;
use super::peers::{load, remove};
use super::{BEAT, Note, Peers, Reply, Request, notes_dir};
use crate::handover::{Handover, Table, Tag};
use crate::origin::{Condition, Fence, Origin, Sink, StoreError};
use crate::write::books::Books;
use crate::write::core::{Core, Errand};
use crate::write::op::Key;
use crate::write::plan::{Gate, Hidden};

const LOOKS_AT_ONCE: usize = 64;
/// A request that takes longer than this is of no use to the lease any more.
const PATIENCE: Duration = Duration::from_secs(12);

/// The path in each supplement that may be in the store, by number.
const SUPPLEMENTS: Table<u32, String> = Table::new(Tag::Supplements);

pub struct Renewer {
    books: Arc<Books>,
    store: Arc<dyn Origin>,
    sink: Arc<dyn Sink>,
    peers: Arc<Peers>,
    announced: Mutex<Announced>,
    /// Held while supplements are being removed, so that the note is released only after them.
    removing: tokio::sync::Mutex<()>,
    /// The journal's last record of whether the lease is held, and of the directories that it lists.
    listed: Mutex<(bool, Hidden)>,
    /// Since when the store has been out of reach.
    failing_since: Mutex<Option<Instant>>,
    timeout: Duration,
}

/// Keeps a directory listed on our lease until the system call that takes it over has made its change.
pub struct TakingOver {
    books: Arc<Books>,
    dir: String,
}

impl Drop for TakingOver {
    fn drop(&mut self) {
        self.books.edit(|core| core.take_over(&self.dir, Instant::now()));
    }
}

impl Renewer {
    pub fn new(
        books: Arc<Books>,
        store: &dyn Origin,
        sink: &dyn Sink,
        peers: Arc<Peers>,
        timeout: Duration,
    ) -> Self {
        let (announced, removing, listed, failing_since) = Default::default();
        let (store, sink) = (store.impatient(PATIENCE), sink.impatient(PATIENCE));
        Self { books, store, sink, peers, announced, removing, listed, failing_since, timeout }
    }

    fn stem(&self) -> String {
        let name = self.books.read(|core| core.lease().name(&self.books.spool().id()));
        self.books.whole_key(&format!("{}{name}", notes_dir()))
    }

    pub async fn run(&self, errand: Errand) -> Result<(), StoreError> {
        self.books.flushed().await;
        let began = Instant::now();
        let is_write = matches!(errand, Errand::Lease(Request::Write(..) | Request::Release));
        let outcome = match errand {
            Errand::Lease(request) => self.request(request).await,
            Errand::Look(keys) => self.look(keys).await,
            Errand::Succeed(taken) => {
                taken.iter().for_each(|dir| self.peers.set_hidden(dir, false));
                let outcome = self.peers.succeed(&*self.sink).await;
                self.books.edit(|core| core.succeeded(outcome.as_ref().ok().cloned(), Instant::now()));
                outcome.map(drop)
            }
        };
        // An unreachable store is reported only after `timeout`.
        let failing_since = &mut *self.failing_since.lock();
        *failing_since =
            if outcome.is_ok() { failing_since.filter(|_| !is_write) } else { failing_since.or(Some(began)) };
        let is_news = |error: &&StoreError| {
            !error.is_unreachable() || failing_since.is_some_and(|at| at.elapsed() >= self.timeout)
        };
        match &outcome {
            Ok(()) if is_write => self.books.end_stall(),
            Err(error) if is_news(&error) => self.books.stall(error),
            _ => {}
        }
        outcome
    }

    async fn request(&self, request: Request) -> Result<(), StoreError> {
        let (stem, began) = (self.stem(), Instant::now());
        let key = format!("{stem}.json");
        // Sync the journal before the note shrinks. If a power loss left the journal with more directories than the
        // note, recovery would conclude that a successor had revoked the lease.
        let listed = self.books.read(|core| (core.lease().record().is_held, core.lease().listed().clone()));
        let before = std::mem::replace(&mut *self.listed.lock(), listed.clone());
        if before.0 && !listed.0 || before.1.keys().any(|dir| !listed.1.contains_key(dir)) {
            let _ = self.books.blocking(|books| books.journal().sync()).await;
        }
        let outcome = match &request {
            Request::Read => load(&*self.store, &key).await.map(Reply::Found),
            &Request::Write(ref note, ref condition, deadline) => {
                let fence = Fence {
                    is_open: Arc::new(move || Instant::now() < deadline),
                    ..Fence::on(condition.clone())
                };
                self.write(&key, note, &fence, began).await
            }
            Request::Release => {
                self.announced.lock().writing(&[]);
                self.remove_supplements(true).await;
                remove(&*self.sink, &key).await.map(Reply::Released)
            }
        };
        let (reply, outcome) = match outcome {
            Ok(reply) => (reply, Ok(())),
            Err(StoreError::Conflict { .. }) => (Reply::Conflict, Ok(())),
            Err(StoreError::Cancelled) => {
                let (action, endpoint) = (format!("renewing {key}"), self.store.identity().to_owned());
                (Reply::Failed, Err(StoreError::Unreachable { action, endpoint, cause: "timed out".into() }))
            }
            Err(error) => (Reply::Failed, Err(error)),
        };
        *self.listed.lock() = self.books.edit(|core| {
            core.answer(reply, Instant::now());
            (core.lease().record().is_held, core.lease().listed().clone())
        });
        outcome
    }

    async fn write(
        &self,
        key: &str,
        note: &Note,
        fence: &Fence,
        began: Instant,
    ) -> Result<Reply, StoreError> {
        let stored = self.sink.put(key, note.encode(), fence).await?;
        self.announced.lock().written(&note.files, began);
        Ok(Reply::Written(stored.etag.unwrap_or_default()))
    }

    /// Must be called under the same lock of the books under which the note was composed.
    pub fn composed(&self, errand: &Errand) {
        if let Errand::Lease(Request::Write(note, ..)) = errand {
            self.announced.lock().writing(&note.files);
        }
    }

    async fn look(&self, keys: Vec<Key>) -> Result<(), StoreError> {
        let look = |key: Key| async move {
            let found = self.store.stat(&self.books.whole_key(&key)).await?;
            Ok::<_, StoreError>(found.map(|listed| (key, listed.etag)))
        };
        let found: Result<Vec<_>, _> =
            stream::iter(keys).map(look).buffer_unordered(LOOKS_AT_ONCE).try_collect().await;
        let seen = found.as_ref().ok().map(|found| found.iter().flatten().cloned().collect());
        self.books.edit(|core| core.looked(seen, Instant::now()));
        found.map(drop)
    }

    /// Waits until the other nodes meet `gate`, and then lets the current batch go on.
    pub async fn pass(&self, number: u64, gate: &Gate) {
        let superseded = self.books.until(|core| !core.plan().awaits(number));
        let passed = async {
            while let Err(error) = self.peers.pass(gate).await {
                self.books.stall(&error);
                tokio::time::sleep(BEAT).await;
            }
            self.books.edit(|core| core.clear(number));
        };
        tokio::select! { () = superseded => {}, () = passed => {} }
    }

    /// Returns once other nodes can see that we owe `path`, or once we no longer owe it.
    pub async fn announce(&self, path: &str) -> Result<(), String> {
        let is_known = |core: &Core| self.announced.lock().has(path) || !core.owes_or_writes(path);
        let mut has_tried = false;
        loop {
            let can_add = |core: &Core| !has_tried && core.lease().allows_steps(Instant::now());
            self.books.until_stalled(|core| is_known(core) || can_add(core)).await?;
            if self.books.read(is_known) {
                return Ok(());
            }
            has_tried = true;
            let host = crate::config::host_name();
            let Some((number, note)) = self.announced.lock().add(path, &host, Instant::now()) else {
                continue;
            };
            self.books.handover().put(SUPPLEMENTS, &number, &path.to_owned());
            let key = format!("{}.{number}.json", self.stem());
            let stored = self.sink.put(&key, note.encode(), &Fence::on(Condition::None)).await;
            self.announced.lock().added(number, stored.is_ok(), Instant::now());
        }
    }

    pub async fn remove_supplements_often(self: Arc<Self>) {
        loop {
            tokio::time::sleep(BEAT).await;
            self.remove_supplements(false).await;
        }
    }

    async fn remove_supplements(&self, all: bool) {
        let _removing = self.removing.lock().await;
        let stem = &self.stem();
        let spent = self.books.read(|core| self.announced.lock().take_spent(all, |path| core.owes(path)));
        let remove = |number| async move {
            if let Err(error) = remove(&*self.sink, &format!("{stem}.{number}.json")).await {
                tracing::warn!("a writer's note is left in the bucket: {error}");
            }
            self.books.handover().remove(SUPPLEMENTS, &number);
            self.announced.lock().removed(number, Instant::now());
        };
        join_all(spent.into_iter().map(remove)).await;
    }

    /// Takes over a lost writer's directory: adds it to our note, and then removes it from theirs.
    pub async fn take_over(&self, dir: &str) -> Result<TakingOver, String> {
        self.books.edit(|core| core.want(dir));
        let taking = TakingOver { books: self.books.clone(), dir: dir.to_owned() };
        self.books.until_stalled(|core| core.lease().listed().contains_key(dir) || core.is_revoked()).await?;
        self.peers.set_hidden(dir, false);
        let takeover = self.peers.succeed(&*self.sink).await.map_err(|error| error.to_string())?;
        tokio::time::sleep_until(takeover.quiet_at.unwrap_or_else(Instant::now).into()).await;
        Ok(taking)
    }

    /// Takes over the supplements of the last server, on which other nodes may be counting.
    pub fn resume(&self, handover: &Handover) -> std::io::Result<()> {
        for (number, path) in handover.take(SUPPLEMENTS)? {
            self.announced.lock().inherit(number, path, Instant::now());
        }
        Ok(())
    }

    /// Removes the supplements of an earlier daemon.
    pub async fn clear_supplements(&self) -> Result<(), StoreError> {
        let stem = format!("{}.", self.stem());
        for listed in self.store.list_all(&stem).await? {
            if listed.size > 0 && listed.key != format!("{stem}json") {
                remove(&*self.sink, &listed.key).await?;
            }
        }
        Ok(())
    }
}
