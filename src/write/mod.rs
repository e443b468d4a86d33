//! What the store is owed, and its delivery. `docs/semantics.md` has the promises, `docs/architecture.md` the words.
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
mod inventory;
mod janitor;
pub mod journal;
mod lease;
mod op;
mod open;
mod owed;
mod plan;
mod recover;
mod report;
mod resume;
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

pub use self::blob::{Blob, Need, Residence};
pub use self::books::on_drive;
use self::books::{Books, vital_task};
use self::change::REWRITE_PAUSE;
pub use self::change::{Cause, Change, Place, Publication, Site};
use self::dispatch::Dispatcher;
pub use self::inventory::{SpoolEntry, set_aside_files, spools};
use self::janitor::{Janitor, sync_blobs};
pub use self::journal::nanos;
pub use self::lease::{Holder, Peers, notes_dir};
use self::lease::{Renewer, TakingOver};
pub use self::op::{Class, key_of, path_of};
pub use self::open::{Inherited, Setting, WriterError, open};
pub use self::owed::{Debts, Then};
use self::plan::GRACE;
pub use self::recover::{abandoned, recover};
pub use self::report::{Owed, Unsynced};
pub use self::resume::{Remains, resume};
pub use self::room::Room;
pub use self::rules::Rules;
pub use self::siblings::Siblings;
pub use self::spool::{check_spool_dir, has_spools};
use self::spool_file::shows_mappings;
pub use self::spool_file::{SpoolFile, taken_bytes};
use self::upload::Uploader;
use crate::handover::{Batch, Handover, Table, Tag};

/// The last change that the first server inherited from a dead mount.
const INHERITED: Table<(), op::Seq> = Table::new(Tag::Succession);

/// The write side of one mount.
pub struct Writer {
    books: Arc<Books>,
    janitor: Arc<Janitor>,
    renewer: Arc<Renewer>,
    debts: Debts,
    shows_mappings: bool,
    /// How long the time of a key's last change is remembered.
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
            renewer: Arc::new(Renewer::new(books.clone(), &*store, &*sink, peers.clone(), options.timeout)),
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

    /// Blocking. From now on, records in the handover what the next server needs. Call it before [`Self::start`].
    pub fn keep(&self, handover: &Handover) -> io::Result<()> {
        let books = &self.books;
        books.keep(handover)?;
        self.debts.aside.keep_in(handover);
        self.renewer.resume(handover)?;
        if !handover.is_resumed() {
            books.spool().keep(handover);
            handover.put(resume::SPOOL, &(), &books.spool().dir().into());
            handover.put(INHERITED, &(), &books.read(|core| core.last_seq()));
        }
        Ok(())
    }

    /// Starts the uploads and the upkeep.
    pub fn start(&self, siblings: &Arc<Siblings>) {
        let Debts { books, uploader, peers, aside, room, .. } = &self.debts;
        if peers.has_predecessors() {
            let inherited = books.handover().take_one(INHERITED).ok().flatten();
            books.edit(|core| core.expect_succession(inherited.unwrap_or(core.last_seq())));
        }
        siblings.join(books);
        let dispatcher = Dispatcher {
            books: books.clone(),
            uploader: uploader.clone(),
            renewer: self.renewer.clone(),
            peers: peers.clone(),
            siblings: siblings.clone(),
            aside: aside.clone(),
        };
        books.tasks().spawn(vital_task(dispatcher.run(self.stop.clone())));
        self.spawn(self.janitor.clone().tidy_often());
        self.spawn(self.janitor.clone().sync_closed_files(uploader.clone()));
        self.spawn(self.janitor.clone().sum_synced_files());
        if self.rules().has_peers {
            self.spawn(self.renewer.clone().remove_supplements_often());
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

    /// Blocking. For an overlay: a notice if other overlays of the same prefix exist.
    pub fn other_overlays(&self) -> Option<String> {
        inventory::other_overlays(self.books.spool())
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

    /// Blocking. Fails unless the journal has room for this many changes. Call it before a system call takes its
    /// locks.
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

    /// Applies the changes of `make` so that, after a crash, all or none have happened. It waits for no drive: see
    /// [`Self::flush`]. The caller must call [`Self::commit`] before it unlocks the tree.
    pub fn change<T>(&self, make: impl FnOnce(&mut Change) -> T) -> T {
        self.books.journal().hold();
        let made = self.books.edit_in_memory(|core| core.change(Instant::now(), make));
        self.books.wake();
        made
    }

    /// The next server finds both `batch` and the changes so far, or neither.
    pub fn commit(&self, batch: &mut Batch) {
        self.books.journal().commit(batch);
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

    /// Whether all our changes to `path`, and to anything below it, were in the store before `time`.
    pub fn was_settled(&self, path: &str, time: Instant) -> bool {
        self.books.read(|core| core.was_settled(path, time))
    }

    /// Whether the store is still owed a change of `path` as one of these kinds.
    pub fn owes(&self, path: &str, kinds: &[crate::index::Kind]) -> bool {
        let is_owed =
            |core: &core::Core| kinds.iter().any(|kind| core.plan().get(&key_of(path, *kind)).is_some());
        self.rules().uploads && self.books.read(is_owed)
    }

    /// Blocking. A blob of these bytes, for a file of bookkeeping.
    pub fn spool(&self, bytes: &[u8]) -> io::Result<Arc<Blob>> {
        self.admit(1, false)?;
        let file = self.create_file()?;
        file.write(bytes, 0)?;
        Ok(Blob::spooled(file.clone(), file.look()?.0))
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
        if is_shared { self.renewer.announce(path).await } else { Ok(()) }
    }

    /// Makes a lost writer's directory ours.
    pub async fn take_over(&self, dir: &str) -> Result<TakingOver, String> {
        self.renewer.take_over(dir).await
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
        books.handover().release("spool-");
        self.debts.unsynced("").map_or(Ok(()), Err)
    }
}

/// Blocking.
fn sync_owed(books: &Books) -> io::Result<()> {
    let blobs: Vec<_> =
        books.read(|core| core.plan().ops().filter_map(|op| op.blob.as_deref().cloned()).collect());
    sync_blobs(books, &blobs)
}
