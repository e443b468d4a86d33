//! POSIX semantics: names, handles, and this mount's writes laid over the index.
//!
//! - A file or directory has heap state (a node) only while it is open or once it has been changed.
//! - A call awaits before or after its change, never in the middle of it. So it can be abandoned at any await.
//! - Lock order: a node's turn, the tree, nodes' states, the writer's books. Only the turn is held across an await,
//!   and several states only under the tree.

mod attr;
mod close;
mod commits;
mod content;
mod create;
mod draft;
mod error;
mod fast_path;
mod fsync;
mod handle;
mod incomplete;
mod live;
mod lookup;
mod node;
mod readdir;
mod refresh;
mod remove;
mod rename;
mod resting;
mod start;
mod times;
mod tree;
mod watch;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use attr::{Attr, AttrChange};
pub use create::Creator;
pub use error::{FsError, OpenError, Result};
pub use handle::{HandleId, Io, OpenMode, Opened};

use crate::config::{Access, Connection, Consistency, FastPath, Location, Options};
use crate::index::{Index, IndexStats, Kind, NodeId, Revision};
use crate::path::split;
use crate::read::{Prefetcher, Reader};
use crate::write::{Owed, Peers, Then, Unsynced, Writer};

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
    location: Location,
    options: Options,
    connection: Connection,
    index: Arc<Index>,
    reader: Reader,
    peers: Arc<Peers>,
    /// Absent on a read-only mount.
    writer: Option<Arc<Writer>>,
    /// Whether the index alone answers for every name.
    is_index_only: bool,
    tree: Arc<Mutex<tree::Tree>>,
    handles: Mutex<HashMap<HandleId, Arc<handle::Handle>>>,
    dir_handles: Mutex<HashMap<HandleId, Arc<readdir::Snapshot>>>,
    next_handle: AtomicU64,
    /// The nodes that have a draft.
    drafts: Mutex<HashMap<NodeId, Arc<node::Node>>>,
    kernel: OnceLock<Arc<dyn Kernel>>,
    /// Absent unless names expire with `metadata_ttl` alone.
    watches: OnceLock<Arc<watch::Watches>>,
    fast_path: OnceLock<fast_path::Choice>,
    /// Until then the store is taken to be away, and expired listings are used without waiting.
    outage_until: Mutex<Option<Instant>>,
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
            uploads: Owed::default(),
        }
    }
}

impl Fs {
    pub fn location(&self) -> &Location {
        &self.location
    }

    pub fn index(&self) -> &Arc<Index> {
        &self.index
    }

    pub fn prefetcher(&self) -> &Prefetcher {
        self.reader.prefetcher()
    }

    /// How long a call waits for a store that doesn't answer.
    pub fn timeout(&self) -> std::time::Duration {
        self.options.timeout
    }

    pub fn is_writable(&self) -> bool {
        self.writer.is_some()
    }

    /// Must precede the first request.
    pub fn attach(&self, kernel: Arc<dyn Kernel>) {
        let ttl = self.options.metadata_ttl;
        if self.options.consistency == Consistency::Ttl
            && !self.has_peers()
            && ttl >= watch::LEAST_TTL
            && kernel.can_expire()
        {
            let _ = self.watches.set(watch::Watches::new(self.index.clone(), kernel.clone(), ttl));
        }
        let _ = self.kernel.set(kernel);
    }

    pub fn status(&self) -> MountStatus {
        let choice = self.fast_path.get().cloned().unwrap_or_else(|| self.choose_fast_path());
        MountStatus {
            source: self.location.to_string(),
            connection: self.connection.clone(),
            access: self.options.access,
            consistency: self.options.consistency,
            fast_path: choice.path,
            fast_path_reason: choice.reason,
            index: self.index.stats(),
            revision: self.index.revision().cloned(),
            uploads: self.owed(),
        }
    }

    pub fn owed(&self) -> Owed {
        Owed {
            lost_writers: self.peers.lost(),
            ..self.writer.as_ref().map(|it| it.debts().owed()).unwrap_or_default()
        }
    }

    /// Returns once all that was closed under `path` is in the store, or an upload has failed.
    pub async fn sync(&self, path: &str) -> Result<(), Unsynced> {
        let Some(writer) = &self.writer else { return Ok(()) };
        self.save_times(writer);
        writer.debts().sync(self.scope(path), Then::ReleaseLease).await
    }

    /// What a symlink in `path` leads to may be anywhere in the mount.
    fn scope<'a>(&self, path: &'a str) -> &'a str {
        let tree = self.tree.lock();
        let is_link = |path: &str| {
            let (dir, name) = split(path);
            let listed = || Some(self.index.try_lookup(self.index.dir_at(dir).ok()?, name, None)??.kind);
            tree.node_at(path).map(|node| node.kind).or_else(listed) == Some(Kind::Symlink)
        };
        let above = path.match_indices('/').map(|(end, _)| &path[..end]);
        if above.chain([path]).any(is_link) { "" } else { path }
    }

    pub fn unsynced(&self, path: &str) -> Option<Unsynced> {
        self.writer.as_ref()?.debts().unsynced(self.scope(path))
    }

    /// For after the unmount. Waits for no upload.
    pub async fn close(&self) -> Result<(), Unsynced> {
        self.reader.close();
        self.index.close().await;
        match &self.writer {
            Some(writer) => writer.close().await,
            None => Ok(()),
        }
    }

    fn writer(&self) -> Result<&Arc<Writer>> {
        self.writer.as_ref().ok_or(FsError::ReadOnly)
    }

    fn new_handle_id(&self) -> HandleId {
        HandleId(self.next_handle.fetch_add(1, Relaxed))
    }
}
