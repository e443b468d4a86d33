//! POSIX semantics: names, handles, and this mount's writes laid over the index.
//!
//! | Part | Owns |
//! |---|---|
//! | [`Freshness`] | How old answers may be; the watched directories |
//! | [`Namespace`] | The names that this mount has changed |
//! | [`Incomplete`], [`Edits`], [`Directories`] | Lost nodes' checkpoints; making, removing and renaming; open directories |
//! | [`Reads`], [`FastPaths`] | The reader; the choice of fast path |
//! | [`Drafts`], [`Handles`], [`Writes`] | Files being written; open files; calls through their handles |
//!
//! Each uses only those above it. [`Fs`] has the calls that take several.
//!
//! - A file or directory has heap state (a node) only once it has been changed, or while it is open; small
//!   files that are only read are just counted.
//! - The next server finds all that was changed under one hold of the tree's lock, or none of it. The kernel sends it
//!   the unanswered calls again, so each is either harmless to repeat or noted with its change.
//! - A call awaits before or after its change, never in the middle of it. So it can be abandoned at any await.
//! - Lock order: a node's turn, the tree, nodes' states, the writer's books. Only the turn is held across an await,
//!   or a write to the spool's drive, and several states only under the tree.

mod approach;
mod attr;
mod error;
mod mounted;
mod namespace;
mod node;
mod open;
mod recent_errors;
mod resume;
mod start;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

pub use approach::Approach;
pub use attr::{Attr, AttrChange};
pub use error::{FsError, OpenError, Result};
pub use namespace::edits::Creator;
pub use open::reads::Unread;
pub use open::{HandleId, Io, OpenMode, Opened};
pub use recent_errors::RecentError;
pub use resume::Resuming;
pub use start::open;

use self::attr::{Space, node_attr};
use self::mounted::Mounted;
use self::namespace::attributes::{self, Event, Fields};
use self::namespace::edits::{Edits, Made, Start};
use self::namespace::freshness::Freshness;
use self::namespace::incomplete::Incomplete;
use self::namespace::lock::Use;
use self::namespace::readdir::Directories;
use self::namespace::record::DONE;
use self::namespace::{Namespace, news, times};
use self::node::Owner;
use self::open::drafts::Drafts;
use self::open::fast_path::FastPaths;
use self::open::handles::Handles;
use self::open::reads::Reads;
use self::open::writes::Writes;
use self::recent_errors::RecentErrors;
use crate::config::{Access, Connection, Consistency, FastPath, Location, Options};
use crate::handover::Handover;
use crate::index::{Index, IndexStats, Kind, NodeId, Revision};
use crate::path::join;
use crate::read::{Prefetcher, Reader};
use crate::write::{Blob, Owed, Siblings, Then, Unsynced};

/// What `fs` asks of the kernel.
pub trait Kernel: Send + Sync {
    /// Why passthrough can't be used, if it can't.
    fn passthrough_obstacle(&self) -> Option<String>;
    /// Lets the kernel read and write `file` by itself, for the opens that are answered with this id.
    fn register_backing(&self, file: &File) -> io::Result<u32>;
    fn close_backing(&self, id: u32);
    /// Drops what the kernel has cached of these names and their directories. The receiver fires when done.
    fn invalidate(&self, names: Vec<(NodeId, String)>) -> tokio::sync::oneshot::Receiver<()>;
    /// Makes the kernel ask for these inodes' attributes again.
    fn restat(&self, ids: Vec<NodeId>) -> tokio::sync::oneshot::Receiver<()>;
    /// Whether [`Self::expire`] works. It came with Linux 6.2.
    fn can_expire(&self) -> bool;
    /// Makes the kernel ask for these names again, and keep the pages of those that haven't changed.
    fn expire(&self, dir: NodeId, names: Names) -> tokio::sync::oneshot::Receiver<()>;
}

pub type Names = Box<dyn Iterator<Item = String> + Send>;

/// The kernel's number for a call, which stays when the call is sent again. Below 2^63, and never 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId(pub u64);

/// Keeps a call that makes, removes or renames on record for the next server. Drop it once the call is answered.
pub struct Unanswered(CallId, Handover);

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.1.remove_later(DONE, &self.0);
    }
}

pub struct Fs {
    pub fresh: Arc<Freshness>,
    pub names: Arc<Namespace>,
    pub edits: Arc<Edits>,
    pub dirs: Arc<Directories>,
    pub reads: Arc<Reads>,
    pub handles: Arc<Handles>,
    pub writes: Arc<Writes>,
    mount: Arc<Mounted>,
    connection: Connection,
    commit: Option<String>,
    incomplete: Arc<Incomplete>,
    drafts: Arc<Drafts>,
    fast_paths: Arc<FastPaths>,
    errors: RecentErrors,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct MountStatus {
    pub source: String,
    pub connection: Connection,
    pub access: Access,
    pub consistency: Consistency,
    pub fast_path: FastPath,
    pub fast_path_reason: String,
    pub index: IndexStats,
    pub revision: Option<Revision>,
    /// The one that the origin is pinned to.
    pub commit: Option<String>,
    /// Surprising facts about the mount, such as files that are not checked.
    pub notices: Vec<String>,
    pub uploads: Owed,
    /// The newest last.
    pub recent_errors: Vec<RecentError>,
}

impl Default for MountStatus {
    fn default() -> Self {
        Self {
            source: String::new(),
            connection: Connection::default(),
            access: Access::Ro,
            consistency: Consistency::Snapshot,
            fast_path: FastPath::Off,
            fast_path_reason: String::new(),
            index: IndexStats::default(),
            revision: None,
            commit: None,
            notices: Vec::new(),
            uploads: Owed::default(),
            recent_errors: Vec::new(),
        }
    }
}

impl Fs {
    fn new(
        mount: Arc<Mounted>,
        connection: Connection,
        source: &resume::Findings,
        reader: Arc<Reader>,
    ) -> Self {
        let fresh = Freshness::new(&mount);
        let names = Namespace::new(&mount, &fresh, source.is_index_only);
        let incomplete = Incomplete::new(&mount, &fresh, &names);
        let edits = Edits::new(&mount, &fresh, &names, &incomplete);
        let dirs = Directories::new(&mount, &fresh, &names, &incomplete);
        let reads = Reads::new(&mount, &names, reader);
        let fast_paths = FastPaths::new(&mount, &reads);
        let drafts = Drafts::new(&mount, &names, &incomplete, &reads);
        let handles = Handles::new(&mount, &fresh, &names, &drafts, &fast_paths);
        let writes = Writes::new(&mount, &names, &drafts, &handles);
        Self {
            fresh,
            names,
            edits,
            dirs,
            reads,
            handles,
            writes,
            mount,
            connection,
            commit: source.commit.clone(),
            incomplete,
            drafts,
            fast_paths,
            errors: RecentErrors::default(),
        }
    }

    /// Starts the uploads and the upkeep.
    pub fn start(&self, siblings: &Arc<Siblings>) {
        if let Some(writer) = &self.mount.writer {
            writer.start(siblings);
            writer.spawn(open::live::tend_drafts(
                self.mount.clone(),
                self.names.clone(),
                self.drafts.clone(),
            ));
            writer.spawn(start::keep_up(self.names.clone(), writer.clone()));
            if writer.rules().uploads {
                writer.spawn(news::merge_attributes(self.names.clone()));
            }
        }
        if self.mount.may_change() && self.mount.stores_attributes() {
            tokio::spawn(news::watch_attributes(Arc::downgrade(&self.names)));
        }
    }

    /// Takes new limits for the link and the spool.
    pub fn set_limits(&self, options: &Options) {
        self.mount.origin.set_limits(options);
        self.mount.writer.iter().for_each(|writer| writer.room().set_limit(options.spool_size));
    }

    pub fn handover(&self) -> &Handover {
        &self.mount.handover
    }

    pub fn unanswered(&self, call: CallId) -> Unanswered {
        Unanswered(call, self.mount.handover.clone())
    }

    pub fn location(&self) -> &Location {
        &self.mount.location
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    pub fn index(&self) -> &Arc<Index> {
        &self.mount.index
    }

    pub fn prefetcher(&self) -> &Prefetcher {
        self.reads.reader().prefetcher()
    }

    /// How long a call waits for a store that doesn't answer.
    pub fn timeout(&self) -> std::time::Duration {
        self.mount.options.timeout
    }

    /// Whether `uid=` names this user. A CSI volume's number belongs to its pod, and means nobody on the node.
    pub fn belongs_to(&self, uid: u32) -> bool {
        self.mount.options.uid == uid && self.mount.options.cache_scope.is_none()
    }

    /// The warnings to print when mounting.
    pub fn warnings(&self) -> Vec<String> {
        let offline = self.mount.index.notices().into_iter().filter(|_| self.mount.index.is_offline());
        offline.chain(self.mount.notices.iter().cloned()).collect()
    }

    /// Logs a failure whose errno doesn't tell its cause, and keeps it for `status`. `name` is in the directory `id`.
    pub fn note_error(&self, id: NodeId, name: Option<&str>, error: &FsError) {
        let path = self.names.tree.lock().path_of(id).unwrap_or_else(|_| "(a removed file)".into());
        self.errors.add(name.map(|name| join(&path, name)).unwrap_or(path), error.to_string());
    }

    pub fn is_writable(&self) -> bool {
        self.mount.is_writable()
    }

    /// Must precede the first request.
    pub fn attach(&self, kernel: Arc<dyn Kernel>) {
        self.fresh.attach(&kernel);
        let _ = self.mount.kernel.set(kernel);
    }

    pub fn status(&self) -> MountStatus {
        let choice = self.fast_paths.choice();
        MountStatus {
            source: self.mount.location.to_string(),
            connection: self.connection.clone(),
            access: self.mount.options.access,
            consistency: self.mount.options.consistency,
            fast_path: choice.path,
            fast_path_reason: choice.reason,
            index: self.mount.index.stats(),
            revision: self.mount.index.revision().cloned(),
            commit: self.commit.clone(),
            notices: [
                self.mount.index.notices(),
                self.mount.attributes.notices(),
                self.mount.notices.clone(),
            ]
            .concat(),
            uploads: self.owed(),
            recent_errors: self.errors.all(),
        }
    }

    pub fn owed(&self) -> Owed {
        Owed {
            lost_writers: self.mount.peers.lost(),
            ..self.mount.writer.as_ref().map(|it| it.debts().owed()).unwrap_or_default()
        }
    }

    /// Returns once all that was closed under `path` is in the store, or an upload has failed.
    pub async fn sync(&self, path: &str) -> Result<(), Unsynced> {
        let Some(writer) = &self.mount.writer else { return Ok(()) };
        times::save(&self.names, writer);
        self.names.sync(writer, self.names.scope(path), Then::ReleaseLease).await
    }

    pub fn unsynced(&self, path: &str) -> Option<Unsynced> {
        self.mount.writer.as_ref()?.debts().unsynced(self.names.scope(path))
    }

    /// Lists all that is known at or below `path` again. For a file, that is its directory.
    pub async fn refresh(&self, path: &str) -> Result<()> {
        namespace::refresh::refresh(&self.mount, &self.names, &self.incomplete, path).await
    }

    /// Also gives when the answer expires, if that is sooner than usual.
    pub async fn lookup(&self, parent: NodeId, name: &str) -> Result<(Option<Attr>, Option<Instant>)> {
        self.incomplete.recheck(false).await;
        let (mut child, expires) = self.names.find_current(parent, name).await?;
        if child.is_none() && self.fresh.asks_every_time() {
            let path = join(&self.names.tree.lock().path_of(parent)?, name);
            self.names.wait_for_peers(&path).await?;
            child = self.names.find(parent, name, Some(Instant::now())).await?;
        }
        Ok((child.map(|child| self.names.attr(&child)).transpose()?, expires))
    }

    /// Whether a `stat` must first ask the store what others have changed.
    pub fn is_overdue(&self, attr: &Attr) -> bool {
        match attr.kind {
            Kind::Dir => news::listing_due(&self.names, attr.id).is_some(),
            _ => self.mount.may_grow(attr.id),
        }
    }

    /// Sends no request.
    pub fn known_attr(&self, id: NodeId) -> Result<Attr> {
        let attr = self.names.getattr(id)?;
        Ok(self.reads.following.version_of(id).map_or(attr, |it| Attr {
            size: it.size,
            mtime: it.mtime,
            ..attr
        }))
    }

    pub async fn recent_attr(&self, id: NodeId, kind: Kind) -> Result<Attr> {
        match kind {
            Kind::Dir => self.fresh.briefly(news::relist(&self.names, id)).await,
            _ => {
                self.fresh
                    .briefly(self.reads.following.catch_up(id, self.reads.reader(), self.fresh.horizon()))
                    .await
            }
        }
        self.known_attr(id)
    }

    /// An object has one name, so a link is a copy.
    pub async fn link(&self, id: NodeId, parent: NodeId, name: &str, call: CallId) -> Result<Attr> {
        let (writer, done) = (self.mount.writer()?, self.names.tree.lock().done_before(call));
        if let Some(id) = done {
            return self.names.getattr(id);
        }
        // Another node may have made this commit a moment ago.
        let path = join(&self.names.tree.lock().path_of(parent)?, name);
        let is_commit = writer.rules().class_of(&path, Kind::File).is_commit();
        let since = self.fresh.horizon().map(|horizon| if is_commit { Instant::now() } else { horizon });
        if self.names.find(parent, name, since).await?.is_some() {
            return Err(FsError::Exists);
        }
        let node = Use::of(&self.names.tree, id)?;
        let turn = node.turn.lock().await;
        let Attr { kind, size, owner, mtime, .. } = node_attr(&node)?;
        let blob = match kind {
            Kind::Dir => return Err(FsError::IsADirectory),
            Kind::Symlink => Blob::inline(self.reads.readlink(id).await?),
            Kind::File => {
                let copy = self.drafts.copy_of(id, size).await?;
                Blob::spooled(copy.clone(), copy.look()?.0)
            }
        };
        let (is_set, was_safe) = {
            let (tree, state) = (self.names.tree.lock(), node.state());
            (
                tree.set_mtime(&state).is_some(),
                state.draft.is_some() || state.blob.as_ref().is_some_and(|it| it.is_durable()),
            )
        };
        drop(turn);
        let (by, start) = (
            Creator { uid: owner.uid, gid: owner.gid, mode: owner.mode, call },
            Start::Link(blob.clone(), owner, mtime, is_set),
        );
        let Made::New(made) = self.edits.make(parent, name, kind, by, start).await? else {
            return Err(FsError::Exists);
        };
        writer.journalled()?;
        // The program may have synced the original and be about to remove it, so the copy must be as durable.
        if was_safe {
            writer.sync_file(None, Some(blob)).await?;
        }
        writer.announce(&path).await.map_err(FsError::Fleet)?;
        node_attr(&made)
    }

    pub async fn create(
        &self,
        parent: NodeId,
        name: &str,
        by: Creator,
        mode: OpenMode,
    ) -> Result<(Attr, Opened)> {
        if let Some((id, opened)) = self.handles.opened_before(by.call) {
            return Ok((self.names.getattr(id)?, opened));
        }
        self.handles.room_for_a_file().await?;
        if mode.append {
            self.names.find(parent, name, self.fresh.horizon().map(|_| Instant::now())).await?;
        }
        let file = self.mount.writer()?.create_file()?;
        match self.edits.make(parent, name, Kind::File, by, Start::Empty).await? {
            Made::Present(_) if mode.exclusive => Err(FsError::Exists),
            // The kernel's idea that there is no such name was out of date.
            Made::Present(_) => Err(FsError::Stale),
            Made::New(node) => {
                // Take the turn now: until it has its handle the draft looks closed, and `tend_drafts` would publish
                // it empty. The turn is free unless the last server began this draft.
                let _turn = match node.turn.try_lock() {
                    Ok(turn) => turn,
                    Err(_) => node.turn.lock().await,
                };
                self.drafts.install(&node, file, 0, mode.append)?;
                let used = Use::of(&self.names.tree, node.id)?;
                let opened = self.handles.add_handle(by.call, used, mode, true, None);
                self.drafts.end_draft_if_closed(&node);
                Ok((node_attr(&node)?, opened))
            }
        }
    }

    pub async fn setattr(&self, id: NodeId, change: AttrChange) -> Result<Attr> {
        self.mount.writer()?;
        self.names.admit_change(id)?;
        let node = Use::of(&self.names.tree, id)?;
        let _turn = node.turn.lock().await;
        if let Some(size) = change.size {
            self.drafts.truncate(&node, size).await?;
        }
        let draft = {
            let tree = &mut *self.names.tree.lock();
            tree.enlist(&node)?;
            let state = &mut *tree.edit(&node);
            let Owner { uid, gid, mode } = state.owner;
            let (uid, gid, mode) =
                (change.uid.unwrap_or(uid), change.gid.unwrap_or(gid), change.mode.unwrap_or(mode));
            state.owner = Owner { uid, gid, mode };
            state.ctime = SystemTime::now();
            state.atime = change.atime.or(state.atime);
            state.mtime = change.mtime.unwrap_or(state.mtime);
            let AttrChange { mode, uid, gid, mtime, size, .. } = change;
            // Two mtimes are not stored as set: the one that the kernel sends with a truncation, and "now" for a file
            // that is being written.
            let set = mtime.filter(|_| size.is_none() && !(change.is_mtime_now && state.draft.is_some()));
            let fields = Fields::of(mode.is_some(), uid.is_some(), gid.is_some(), mtime.is_some());
            state
                .path
                .iter()
                .filter(|_| fields != Fields::default())
                .for_each(|path| tree.note(path, Event::Set(fields, set)));
            state.draft.as_ref().map(|draft| draft.file.clone())
        };
        if let (Some(file), Some(mtime)) = (draft, change.mtime) {
            file.open_to_read()?.set_modified(mtime)?;
        }
        self.drafts.end_draft_if_closed(&node);
        node_attr(&node)
    }

    /// Blocking. To follow each call that may have changed something, before it is answered.
    pub fn flush_journal(&self) {
        self.mount.writer.iter().for_each(|writer| writer.flush());
    }

    pub fn forget(&self, id: NodeId) {
        self.reads.following.forget(id);
        if self.mount.is_writable() {
            self.names.tree.lock().forget(id);
            self.drafts.forget(id);
        }
    }

    pub fn space(&self) -> Space {
        let stats = self.mount.index.stats();
        let (spooled_bytes, free_bytes) =
            self.mount.writer.as_ref().map_or((0, 0), |writer| writer.room().fill());
        Space {
            used_bytes: stats.bytes.saturating_add(spooled_bytes),
            free_bytes,
            files: stats.files + stats.dirs,
        }
    }

    /// For after the unmount. Waits for no upload.
    pub async fn close(&self) -> Result<(), Unsynced> {
        self.reads.reader().close();
        self.mount.index.close().await;
        match &self.mount.writer {
            Some(writer) => {
                attributes::save(&self.names, writer, "");
                writer.close().await
            }
            None => Ok(()),
        }
    }
}
