//! What the store is owed, and its delivery: spool, journal and upload order.
//!
//! - The [`Ledger`] is told of each close, rename and delete, and journals it before the call returns.
//! - A spool file is deleted or moved only after the journal that no longer needs it is on disk.
//! - Lock order: the caller's tree and nodes, the ledger's state, a blob, the journal. None is held across a
//!   request to the store.

mod batch;
mod blob;
mod change;
pub mod figures;
mod janitor;
pub mod journal;
mod note;
mod op;
mod open;
mod peers;
mod queue;
mod record;
mod recover;
mod replay;
mod report;
mod room;
mod schedule;
mod spool;
mod spool_file;
mod strays;
mod transfer;
mod wait;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use blob::{Blob, Need, Source};
pub use change::{Change, Publication};
pub use note::notes_dir;
pub use op::{Seq, key_of};
pub use open::{Inherited, LedgerError};
pub use peers::Peers;
pub use record::nanos;
pub use recover::{abandoned, recover};
pub use report::{Owed, Unsynced};
pub use spool_file::SpoolFile;

use crate::cache::{Cache, Group, Item};
use crate::config::{Access, Location, Options};
use crate::index::Kind;
use crate::path::{is_within, split};
use crate::store::{ObjectRef, Store};
use journal::Journal;
use op::{Failure, Key, Op};
use record::{Draft, Multipart, Record};
use spool::Spool;

const KINDS: [Kind; 3] = [Kind::File, Kind::Symlink, Kind::Dir];

pub struct Ledger {
    options: Options,
    location: Location,
    store: Store,
    /// Absent in `recover`.
    cache: Option<(Arc<Cache>, Group)>,
    spool: Arc<Spool>,
    journal: Journal,
    peers: Arc<Peers>,
    state: Mutex<State>,
    /// Held while chores and garbage are in hand, so that the next to tidy sees their room freed.
    tidying: Mutex<()>,
    set_aside: Vec<report::SetAside>,
    has_leases: bool,
    sent_bytes: AtomicU64,
    /// Wakes the scheduler.
    work: Notify,
    /// Wakes the task that keeps our note.
    note_work: Notify,
    /// Wakes the task that syncs closed files.
    sync_work: Notify,
    /// Wakes everyone who waits for uploads, the note or room.
    progress: Notify,
    stop: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Default)]
struct State {
    last_seq: Seq,
    queue: queue::Queue,
    /// Finished puts of a name that changed its kind, while the old kind's delete is owed. They stay in the
    /// journal: from the delete alone, the next mount would conclude that the name is gone.
    successors: BTreeMap<Key, Op>,
    /// By spool file.
    drafts: BTreeMap<u64, Draft>,
    multiparts: BTreeMap<u64, Multipart>,
    /// Those of `multiparts` that no job is working on.
    stray_multiparts: Vec<u64>,
    /// When each key last changed in the store, for as long as that matters.
    recent: BTreeMap<Key, Instant>,
    /// Of the last file closed that is not a live file or a marker: when, and in which directory.
    last_close: Option<Instant>,
    last_dir: Option<Key>,
    /// The last delete that cancelled an upload.
    last_cancel: Option<Seq>,
    largest_file: u64,
    delivered: u64,
    /// A failure that is not one change's own, and stops several.
    stall: Option<Failure>,
    /// The newest failure that found the store out of reach.
    unreachable_at: Option<Instant>,
    /// The newest fault that a running request is still retrying.
    retrying: Option<(Key, String)>,
    note: note::NoteState,
    /// Closed files that are not known to be on disk, with the time of the close; none means "at once".
    unsynced: VecDeque<(Option<Instant>, Weak<Blob>)>,
    chores: Vec<janitor::Chore>,
    kept: janitor::Kept,
}

impl State {
    fn next_seq(&mut self) -> Seq {
        self.last_seq.0 += 1;
        self.last_seq
    }

    /// Whether a change is owed to this name as a file, a symlink or a directory.
    fn owes(&self, path: &str) -> bool {
        KINDS.iter().any(|&kind| self.queue.get(&key_of(path, kind)).is_some())
    }

    /// The files that were closed but are not released yet.
    fn holds(&self) -> impl Iterator<Item = (Seq, &str)> {
        self.drafts.values().filter_map(|draft| Some((draft.flushed?, draft.path.as_str())))
    }
}

impl Ledger {
    pub fn create_file(&self) -> io::Result<Arc<SpoolFile>> {
        SpoolFile::create(&self.spool)
    }

    /// Whether [`SpoolFile::has_writer`] works on this drive.
    pub fn has_leases(&self) -> bool {
        self.has_leases
    }

    /// Fails if a crash now would lose changes.
    pub fn check_journal(&self) -> io::Result<()> {
        self.journal.file().map(drop)
    }

    /// Whether the store had all our changes to `path` before `time`; for a directory, all below it too.
    pub fn was_settled(&self, path: &str, time: Instant) -> bool {
        let state = self.state.lock();
        let is_busy = |key: Key| {
            state.queue.get(&key).is_some() || state.recent.get(&key).is_some_and(|&at| at >= time)
        };
        !(is_busy(key_of(path, Kind::File))
            || is_busy(key_of(path, Kind::Symlink))
            || state.queue.has_below(path)
            || batch::below(&state.recent, path).any(|&at| at >= time)
            || state.drafts.values().any(|draft| is_within(&draft.path, path)))
    }

    fn uploads(&self) -> bool {
        self.options.access != Access::Overlay
    }

    pub fn is_live(&self, path: &str) -> bool {
        self.options.live_files.matches(split(path).1)
    }

    fn whole_key(&self, key: &str) -> String {
        format!("{}{key}", self.location.prefix)
    }

    fn item(&self, object: &ObjectRef) -> Option<(&Arc<Cache>, Item)> {
        self.cache.as_ref().map(|(cache, group)| (cache, Item::new(self.store.identity(), object, *group)))
    }

    /// The innermost directory of `path` that matches `checkpoint_dirs`.
    fn checkpoint_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        let dirs = path.rmatch_indices('/').map(|(end, _)| &path[..end]);
        dirs.into_iter().find(|dir| self.options.checkpoint_dirs.matches(split(dir).1))
    }

    /// Journals `records` with the changes that the queue has dropped. Call it with the state still locked.
    fn commit(&self, state: &mut State, mut records: Vec<Record>) {
        records.extend(state.queue.dropped.iter().map(|op| Record::OpEnded(op.seq)));
        if !records.is_empty() {
            self.journal.append(&records);
        }
        for op in std::mem::take(&mut state.queue.dropped) {
            figures::SKIPPED.add(u64::from(op.bytes() > 0));
            if let Some(blob) = op.blob.as_ref().filter(|blob| blob.object().is_some()) {
                state.chores.push(janitor::Chore::Adopt(Arc::clone(blob)));
            }
        }
    }

    /// Runs disk work off the runtime's threads.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let ledger = self.clone();
        self.tasks.spawn_blocking(move || work(&ledger)).await?
    }
}
