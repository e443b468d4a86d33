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
//! - A call awaits before or after its change, never in the middle of it. So it can be abandoned at any await.
//! - Lock order: a node's turn, the tree, nodes' states, the writer's books. Only the turn is held across an await,
//!   or a write to the spool's drive, and several states only under the tree.

mod attr;
mod error;
mod mounted;
mod namespace;
mod node;
mod open;
mod start;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

pub use attr::{Attr, AttrChange};
pub use error::{FsError, OpenError, Result};
pub use namespace::edits::Creator;
pub use open::reads::Unread;
pub use open::{HandleId, Io, OpenMode, Opened};
pub use start::open;

use self::attr::{Space, node_attr};
use self::mounted::Mounted;
use self::namespace::edits::{Edits, Made};
use self::namespace::freshness::Freshness;
use self::namespace::incomplete::Incomplete;
use self::namespace::readdir::Directories;
use self::namespace::tree::Use;
use self::namespace::{Namespace, times};
use self::node::Owner;
use self::open::drafts::Drafts;
use self::open::fast_path::FastPaths;
use self::open::handles::Handles;
use self::open::reads::Reads;
use self::open::writes::Writes;
use crate::config::{Access, Connection, Consistency, FastPath, Location};
use crate::index::{Index, IndexStats, Kind, NodeId, Revision};
use crate::path::join;
use crate::read::{Prefetcher, Reader};
use crate::write::{Owed, Then, Unsynced};

/// What `fs` asks of the kernel.
pub trait Kernel: Send + Sync {
    /// Why passthrough can't be used, if it can't.
    fn passthrough_obstacle(&self) -> Option<String>;
    fn register_backing(&self, file: &File) -> io::Result<Arc<dyn Backing>>;
    /// Drops what the kernel has cached of these names and their directories. The receiver fires when done.
    fn invalidate(&self, names: Vec<(NodeId, String)>) -> tokio::sync::oneshot::Receiver<()>;
    /// Whether [`Self::expire`] works. It came with Linux 6.2.
    fn can_expire(&self) -> bool;
    /// Makes the kernel ask for these names again, and keep the pages of those that haven't changed.
    fn expire(&self, dir: NodeId, names: Names) -> tokio::sync::oneshot::Receiver<()>;
}

pub type Names = Box<dyn Iterator<Item = String> + Send>;

/// A file that the kernel can read and write by itself, until this is dropped.
pub trait Backing: Send + Sync {
    fn id(&self) -> u32;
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
    /// What goes unchecked that a user may take for checked.
    pub notices: Vec<String>,
    pub uploads: Owed,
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
        }
    }
}

impl Fs {
    fn new(mount: Arc<Mounted>, connection: Connection, commit: Option<String>, reader: Arc<Reader>) -> Self {
        let fresh = Freshness::new(&mount);
        let names = Namespace::new(&mount, &fresh);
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
            commit,
            incomplete,
            drafts,
            fast_paths,
        }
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
            notices: self.mount.index.notices(),
            uploads: self.owed(),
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
        writer.debts().sync(self.names.scope(path), Then::ReleaseLease).await
    }

    pub fn unsynced(&self, path: &str) -> Option<Unsynced> {
        self.mount.writer.as_ref()?.debts().unsynced(self.names.scope(path))
    }

    /// Lists all that is known at or below `path` again. For a file, that is its directory.
    pub async fn refresh(&self, path: &str) -> Result<()> {
        namespace::refresh::refresh(&self.mount, &self.names, &self.incomplete, path).await
    }

    pub async fn lookup(&self, parent: NodeId, name: &str) -> Result<Option<Attr>> {
        self.incomplete.recheck(false).await;
        let mut child = self.names.find(parent, name, self.fresh.horizon()).await?;
        if child.is_none() && self.fresh.asks_every_time() {
            let path = join(&self.names.tree.lock().path_of(parent)?, name);
            self.names.wait_for_peers(&path).await?;
            child = self.names.find(parent, name, Some(Instant::now())).await?;
        }
        child.map(|child| self.names.attr(&child)).transpose()
    }

    pub async fn create(
        &self,
        parent: NodeId,
        name: &str,
        by: Creator,
        mode: OpenMode,
    ) -> Result<(Attr, Opened)> {
        self.handles.room_for_a_file().await?;
        if mode.append {
            self.names.find(parent, name, self.fresh.horizon().map(|_| Instant::now())).await?;
        }
        let file = self.mount.writer()?.create_file()?;
        match self.edits.make(parent, name, Kind::File, by, None).await? {
            Made::Present(_) if mode.exclusive => Err(FsError::Exists),
            // The kernel's idea that there is no such name was out of date.
            Made::Present(_) => Err(FsError::Stale),
            Made::New(node) => {
                // Until it has its handle the draft looks closed, and `tend_drafts` would publish it empty.
                // No one can have the turn before there is a draft.
                let _turn = node.turn.try_lock();
                self.drafts.install(&node, file, 0, mode.append)?;
                let opened = self.handles.add_handle(Use::of(&self.names.tree, node.id)?, mode, true, None);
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
        self.names.tree.lock().enlist(&node)?;
        let draft = {
            let state = &mut *node.state.lock();
            let Owner { uid, gid, mode } = state.owner;
            let (uid, gid, mode) =
                (change.uid.unwrap_or(uid), change.gid.unwrap_or(gid), change.mode.unwrap_or(mode));
            state.owner = Owner { uid, gid, mode };
            state.ctime = SystemTime::now();
            state.atime = change.atime.or(state.atime);
            state.mtime = change.mtime.unwrap_or(state.mtime);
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
            Some(writer) => writer.close().await,
            None => Ok(()),
        }
    }
}
