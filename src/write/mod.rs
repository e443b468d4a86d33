//! What the store is owed, and its delivery. `docs/architecture.md` has the promises and the words.
//!
//! - The [`Writer`] is told of each close, rename and delete, and journals it before the call returns.
//! - All decisions are made by `core`, `plan` and `lease`, which do no I/O. The other parts carry them out.
//! - A spool file is deleted or moved only after the journal that no longer needs it is on disk.
//! - Lock order: the caller's tree and nodes, the books, a blob, the journal. None is held across a request
//!   to the store or a write to the spool's drive.

mod aside;
mod blob;
mod books;
mod change;
mod core;
mod dispatch;
mod draft;
pub mod figures;
mod history;
mod janitor;
pub mod journal;
mod lease;
mod op;
mod open;
mod owed;
mod plan;
mod recover;
mod report;
mod room;
mod rules;
mod siblings;
#[cfg(test)]
mod simulation;
mod spool;
mod spool_file;
mod succession;
mod upload;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use self::blob::{Blob, Need, Source};
pub use self::books::on_drive;
use self::books::{Books, vital_task};
use self::change::REWRITE_PAUSE;
pub use self::change::{Cause, Change, Place, Publication, Site};
use self::dispatch::Dispatcher;
use self::janitor::{Janitor, sync_blobs};
pub use self::journal::nanos;
use self::lease::{Keeper, TakingOver};
pub use self::lease::{Peers, notes_dir};
pub use self::op::{Class, key_of};
pub use self::open::{Inherited, Setting, WriterError, open};
pub use self::owed::{Debts, Then};
use self::plan::GRACE;
pub use self::recover::{abandoned, recover};
pub use self::report::{Owed, Unsynced};
pub use self::room::Room;
pub use self::rules::Rules;
pub use self::siblings::Siblings;
pub use self::spool_file::SpoolFile;
use self::spool_file::shows_mappings;
use self::upload::Uploader;

/// The write side of one mount.
pub struct Writer {
    books: Arc<Books>,
    janitor: Arc<Janitor>,
    keeper: Arc<Keeper>,
    debts: Debts,
    shows_mappings: bool,
    /// How long it matters when a key last changed.
    memory: Duration,
    timeout: Duration,
    stop: CancellationToken,
}

impl Writer {
    fn new(books: Arc<Books>, aside: aside::Aside, setting: Setting) -> Self {
        let shelf = setting.shelf();
        let Setting { store, sink, location, options, peers, .. } = setting;
        let janitor = Arc::new(Janitor::new(books.clone(), shelf.clone(), &options));
        Self {
            keeper: Arc::new(Keeper::new(books.clone(), &*store, &*sink, peers.clone(), options.timeout)),
            debts: Debts {
                books: books.clone(),
                uploader: Arc::new(Uploader::new(books.clone(), sink, store, shelf)),
                peers,
                aside: Arc::new(aside),
                room: Room::new(books.clone(), janitor.clone(), &options),
                source: location.to_string(),
            },
            shows_mappings: shows_mappings(books.spool()).unwrap_or(false),
            memory: options
                .metadata_ttl
                .max(options.live_interval)
                .max(REWRITE_PAUSE)
                .saturating_add(options.timeout),
            timeout: options.timeout,
            stop: CancellationToken::new(),
            books,
            janitor,
        }
    }

    /// Starts the uploads and the upkeep.
    pub fn start(&self, siblings: &Arc<Siblings>) {
        let Debts { books, uploader, peers, aside, room, .. } = &self.debts;
        if peers.has_predecessors() {
            books.edit(|core| core.expect_succession());
        }
        siblings.join(books);
        let dispatcher = Dispatcher {
            books: books.clone(),
            uploader: uploader.clone(),
            keeper: self.keeper.clone(),
            peers: peers.clone(),
            siblings: siblings.clone(),
            aside: aside.clone(),
        };
        books.tasks().spawn(vital_task(dispatcher.run(self.stop.clone())));
        self.spawn(self.janitor.clone().tidy_often());
        self.spawn(self.janitor.clone().sync_closed_files(uploader.clone()));
        self.spawn(self.janitor.clone().sum_synced_files());
        if self.rules().has_peers {
            self.spawn(self.keeper.clone().remove_supplements_often());
        }
        self.spawn(aside.clone().collect_often(books.clone()));
        let (books, uploader, room, memory) = (books.clone(), uploader.clone(), room.clone(), self.memory);
        self.spawn(async move { Uploader::abort_strays_often(&uploader).await });
        self.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                room.warn_when_full();
                if let Some(time) = Instant::now().checked_sub(memory) {
                    books.edit_quietly(|core| core.forget_before(time));
                }
            }
        });
    }

    /// Runs `task` until the writer closes.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.books.tasks().spawn(self.stop.clone().run_until_cancelled_owned(vital_task(task)));
    }

    /// Runs disk work off the runtime's threads.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.books.blocking(|_| work()).await
    }

    pub fn rules(&self) -> &Rules {
        self.books.rules()
    }

    pub fn debts(&self) -> &Debts {
        &self.debts
    }

    pub fn room(&self) -> &Arc<Room> {
        &self.debts.room
    }

    /// Blocking.
    pub fn create_file(&self) -> io::Result<Arc<SpoolFile>> {
        SpoolFile::create(self.books.spool())
    }

    /// Whether [`SpoolFile::has_writer`] sees a mapping on this drive.
    pub fn shows_mappings(&self) -> bool {
        self.shows_mappings
    }

    /// Blocking. To be asked before a call takes its locks. Fails unless the journal can take so many changes.
    pub fn admit(&self, changes: usize, is_delete: bool) -> io::Result<()> {
        self.check_standing()?;
        self.books.reserve(changes, is_delete)
    }

    /// Fails once another node has taken over.
    pub fn check_standing(&self) -> io::Result<()> {
        if self.books.read(|core| core.is_revoked()) {
            let source = &self.debts.source;
            let cause =
                format!("another node took over {source} while this one was silent; mount it again to write");
            return Err(io::Error::new(io::ErrorKind::ReadOnlyFilesystem, cause));
        }
        Ok(())
    }

    /// After a crash, all that `make` did has happened or none of it. This waits for no drive: see [`Self::flush`].
    pub fn change<T>(&self, make: impl FnOnce(&mut Change) -> T) -> T {
        let made = self.books.edit_in_memory(|core| core.change(Instant::now(), make));
        self.books.wake();
        made
    }

    /// Blocking. Puts the changes so far in the journal. The caller has let go of the tree and the nodes' states.
    pub fn flush(&self) {
        self.books.flush();
    }

    /// The same, but fails if a crash now would lose changes.
    pub fn journalled(&self) -> io::Result<()> {
        self.flush();
        self.books.journal().check()
    }

    /// Whether the store had all our changes to `path` before `time`; for a directory, all below it too.
    pub fn was_settled(&self, path: &str, time: Instant) -> bool {
        self.books.read(|core| core.was_settled(path, time))
    }

    /// When a descriptor of `file` was last closed, if it may turn out to have been the last.
    pub fn closing_since(&self, file: &SpoolFile) -> Option<Instant> {
        self.books
            .read(|core| core.drafts().get(file.id).filter(|draft| draft.progress.hold().is_some())?.flushed)
    }

    /// Whether a closed file at `path` has outlived the grace period without reaching the store.
    pub fn is_overdue(&self, path: &str) -> bool {
        self.books
            .read(|core| core.plan().get(path).is_some_and(|op| op.is_put() && op.since.elapsed() > GRACE))
    }

    /// With `writers=many`, returns once other nodes can tell that we owe `path`, or no longer do.
    pub async fn announce(&self, path: &str) -> Result<(), String> {
        let is_shared = self.rules().has_peers && !self.rules().is_live(path);
        if is_shared { self.keeper.announce(path).await } else { Ok(()) }
    }

    /// Makes a lost writer's directory ours.
    pub async fn take_over(&self, dir: &str) -> Result<TakingOver, String> {
        self.keeper.take_over(dir).await
    }

    /// Makes an open file as it stands, a closed one, and the journal survive a power loss.
    pub async fn sync_file(&self, draft: Option<Arc<SpoolFile>>, blob: Option<Arc<Blob>>) -> io::Result<()> {
        let sync = move |books: &Books| {
            if let Some(file) = draft {
                let stamp = file.look()?.0;
                file.open_to_read()?.sync_all()?;
                books
                    .edit_quietly(|core| core.change(Instant::now(), |change| change.synced(file.id, stamp)));
            }
            sync_blobs(books, blob.as_slice())
        };
        self.books.blocking(sync).await
    }

    /// The same for every closed file.
    pub async fn sync_closed(&self) -> io::Result<()> {
        self.debts.closes().await;
        self.books.blocking(sync_owed).await
    }

    /// Stops without waiting for uploads. The spool is removed if it owes nothing, and synced otherwise.
    pub async fn close(&self) -> Result<(), Unsynced> {
        let (books, janitor) = (&self.books, self.janitor.clone());
        self.stop.cancel();
        books.tasks().close();
        books.tasks().wait().await;
        let finish = books.blocking(move |books| {
            let tidied = janitor.tidy();
            if books.read(|core| core.is_done()) {
                books.spool().remove()
            } else {
                tidied.and(sync_owed(books))
            }
        });
        if let Err(error) = finish.await {
            tracing::error!("cannot close the spool in {}: {error}", books.spool().dir().display());
        }
        // The last files may still be on their way to the shared tier.
        let _ = timeout(self.timeout, books.tasks().wait()).await;
        self.janitor.release_kept();
        books.spool().unlock();
        self.debts.unsynced("").map_or(Ok(()), Err)
    }
}

/// Blocking.
fn sync_owed(books: &Books) -> io::Result<()> {
    let blobs: Vec<_> =
        books.read(|core| core.plan().ops().filter_map(|op| op.blob.as_deref().cloned()).collect());
    sync_blobs(books, &blobs)
}
