//! Starting and stopping a ledger.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::blob::Blob;
use super::journal::{self, Journal};
use super::note::{NoteState, note_path};
use super::op::{Seq, path_of};
use super::peers::{Peers, load_note};
use super::recover::deliver;
use super::report::{Recovered, Unsynced};
use super::spool::{Found, Header, Spool, SpoolError, at};
use super::spool_file::{SpoolFile, lease};
use super::{Ledger, State, replay};
use crate::cache::{Cache, Group};
use crate::config::{Access, Location, Options, Writers};
use crate::index::Kind;
use crate::store::{Store, StoreError};

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error(transparent)]
    Spool(#[from] SpoolError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A change that an earlier mount left, which the tree must show.
pub struct Inherited {
    pub path: String,
    pub kind: Kind,
    /// Absent for a delete.
    pub blob: Option<Arc<Blob>>,
    pub mtime: SystemTime,
}

/// What a ledger works with.
pub(super) struct Setting {
    pub store: Store,
    pub location: Location,
    pub options: Options,
    pub cache: Option<(Arc<Cache>, Group)>,
    pub peers: Arc<Peers>,
}

impl Ledger {
    /// Takes over the spool that a dead mount of the same tree left, or makes one.
    pub async fn open(
        store: &Store,
        location: &Location,
        options: &Options,
        cache: &Arc<Cache>,
        peers: &Arc<Peers>,
    ) -> Result<(Arc<Self>, Vec<Inherited>), LedgerError> {
        let header = Header {
            bucket: location.bucket.clone(),
            prefix: location.prefix.clone(),
            store_identity: store.identity().to_owned(),
            overlay: options.access == Access::Overlay,
            connection: store.connection(),
            storage_class: options.storage_class.clone(),
            sse: options.sse.clone(),
            sse_kms_key: options.sse_kms_key.clone(),
            upload_checksum: options.upload_checksum,
            writers: options.writers,
        };
        let mut abandoned = Vec::new();
        for found in Spool::find(&options.spool_dir, |found| found.is_same_tree(&header))? {
            match found {
                Found::Abandoned(spool, header) => abandoned.push((spool, header)),
                Found::Unusable(error) => tracing::warn!("{error}"),
                Found::InUse => {}
            }
        }
        let inherited = abandoned.pop().map(|(spool, _)| spool);
        // Left for a later `recover`, what these owe could overwrite what this mount writes.
        let mut earlier = Recovered::default();
        for (spool, header) in abandoned.into_iter().filter(|_| !header.overlay) {
            deliver(spool, &header, options, &mut earlier).await?;
        }
        earlier.problems().for_each(|problem| tracing::warn!("{problem}"));
        let is_new = inherited.is_none();
        let spool = inherited.map_or_else(|| Spool::create(&options.spool_dir), Ok)?;
        spool.write_header(&header)?;
        let cache = Some((cache.clone(), cache.group(store.identity(), &location.prefix)));
        let (store, location, options, peers) =
            (store.clone(), location.clone(), options.clone(), peers.clone());
        let ledger = Self::load(spool, Setting { store, location, options, cache, peers }, is_new).await?;
        ledger.set_aside.iter().for_each(|entry| tracing::warn!("set aside after a crash: {entry}"));
        let inherit = |op: &super::op::Op| {
            let (path, kind) = path_of(&op.key);
            (
                op.seq,
                Inherited { path: path.to_owned(), kind, blob: op.blob.as_deref().cloned(), mtime: op.mtime },
            )
        };
        let changes: std::collections::BTreeMap<_, _> =
            ledger.state.lock().queue.ops().map(inherit).collect();
        Ok((ledger, changes.into_values().collect()))
    }

    pub(super) async fn load(
        spool: Arc<Spool>,
        setting: Setting,
        is_new: bool,
    ) -> Result<Arc<Self>, LedgerError> {
        let Setting { store, location, options, cache, peers } = setting;
        let dir = spool.dir().to_owned();
        let replayed = journal::read(&dir).map_err(at(&dir))?;
        let note_key = format!("{}{}", location.prefix, note_path(&spool));
        let may_have_note = !is_new && options.access != Access::Overlay;
        let note =
            if may_have_note { load_note(&store, &note_key).await? } else { None }.map(|(note, _)| note);
        peers.set_own_key(note_key);
        let listed = note.as_ref().map(|note| note.checkpoints.clone()).unwrap_or_default();
        let taken_over: BTreeSet<_> = replayed.noted.difference(&listed).cloned().collect();

        let build = move || {
            let thorough = cache.is_none();
            let (ops, set_aside) =
                replay::replay(&spool, &replayed, &location.prefix, &taken_over, thorough)?;
            let numbers = replayed.ops.keys().map(|seq| seq.0).chain(replayed.multiparts.keys().copied());
            let last_seq = Seq(numbers.max().unwrap_or(0).min(u64::MAX / 2))
                .max(note.as_ref().map_or(Seq(0), |n| n.clock));
            let mut state = State {
                last_seq,
                stray_multiparts: replayed.multiparts.keys().copied().collect(),
                multiparts: replayed.multiparts,
                note: note.map(|note| NoteState::inherited(note.beat)).unwrap_or_default(),
                ..State::default()
            };
            let now = Instant::now();
            for op in ops {
                state.unsynced.extend(op.blob.as_deref().map(|blob| (None, Arc::downgrade(blob))));
                state.queue.push(op, now);
            }
            state.queue.hurry(last_seq, now);
            let has_leases = lease(&*SpoolFile::create(&spool)?.open_to_read()?).is_ok();
            let ledger = Self {
                journal: Journal::new(spool.dir()),
                state: Mutex::new(state),
                options,
                location,
                store,
                cache,
                spool,
                peers,
                set_aside,
                has_leases,
                tidying: Mutex::default(),
                sent_bytes: 0.into(),
                work: Default::default(),
                note_work: Default::default(),
                sync_work: Default::default(),
                progress: Default::default(),
                stop: Default::default(),
                tasks: Default::default(),
            };
            // On a drive too full for a second journal the old one still holds, and uploads can free room.
            match ledger.rewrite_journal() {
                Err(error) if is_new || error.kind() != std::io::ErrorKind::StorageFull => Err(error),
                _ => Ok(ledger),
            }
        };
        let built = tokio::task::spawn_blocking(build).await.map_err(std::io::Error::from).flatten();
        Ok(Arc::new(built.map_err(at(&dir))?))
    }

    /// Starts the uploads and the upkeep.
    pub fn start(self: &Arc<Self>) {
        self.spawn(self.clone().tidy_often());
        self.spawn(self.clone().sync_closed_files());
        if self.uploads() {
            self.tasks.spawn(self.clone().schedule());
            self.spawn(self.clone().keep_note());
            self.spawn(self.clone().abort_strays_often());
        }
        if self.uploads() && self.options.writers == Writers::Many {
            self.spawn(self.clone().watch_lost_writers());
        }
    }

    /// Runs `task` until the ledger closes.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    /// Stops without waiting for uploads. The spool is removed if it owes nothing, and synced otherwise.
    pub async fn close(self: &Arc<Self>) -> Result<(), Unsynced> {
        const LAST_REQUESTS: Duration = Duration::from_secs(5);
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let _ = tokio::time::timeout(LAST_REQUESTS, self.abort_strays()).await;
        if self.uploads() && self.state.lock().queue.ops().next().is_none() {
            self.want_fresh_note(&mut self.state.lock());
            let _ = tokio::time::timeout(LAST_REQUESTS, self.write_note()).await;
        }
        let finish = self.blocking(|ledger| {
            let tidied = ledger.tidy();
            let state = ledger.state.lock();
            let blobs = state.queue.blobs();
            let owes_nothing = state.queue.ops().next().is_none() && state.drafts.is_empty();
            let is_done = owes_nothing && state.multiparts.is_empty() && state.note.is_absent();
            drop(state);
            if is_done {
                ledger.spool.remove()
            } else {
                tidied.and(ledger.seal_blobs(&blobs)).and(ledger.journal.sync())
            }
        });
        if let Err(error) = finish.await {
            tracing::error!("cannot close the spool in {}: {error}", self.spool.dir().display());
        }
        // The last files may still be on their way to the shared tier.
        let _ = tokio::time::timeout(self.options.timeout, self.tasks.wait()).await;
        self.state.lock().kept = Default::default();
        self.spool.unlock();
        self.unsynced("").map_or(Ok(()), Err)
    }
}
