//! Archives as directories.
//!
//! An archive stays a file in its directory's listing, so its id names one version, and is only shown as a directory.
//! When it is first entered, its members become records below a *top* directory that no caller sees. Each member
//! names its archive and its offset there.

mod graft;
mod scan;
mod table;
mod tables;

use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::sync::{OnceCell, Semaphore};

pub use self::scan::{is_zip, scan};
pub use self::table::{Method, Zipped};
pub use self::tables::Tables;
use super::error::{IndexError, Result, blocking};
use super::listing::Summary;
use super::record::Nodes;
use super::{Kind, NodeId};
use crate::handover::{Table, Tag};

/// A scan keeps a thread, and reads as fast as the link allows.
const SCANS_AT_ONCE: usize = 16;

/// Those that have been entered, by arena and id: the top and the totals of each.
pub const ARCHIVES: Table<(u32, NodeId), (NodeId, Summary)> = Table::new(Tag::Archives);

/// The read path, which is above the index. A scan goes through it, and so fills the cache.
#[async_trait]
pub trait ReadFiles: Send + Sync {
    async fn read(&self, file: NodeId, offset: u64, len: usize) -> Result<Bytes>;
}

/// Where a member's bytes are.
#[derive(Clone, Debug)]
pub struct Extent {
    pub archive: NodeId,
    /// In a zip, that of the member's own header.
    pub offset: u64,
    pub size: u64,
    pub zipped: Option<Zipped>,
    /// The target of a symlink in a tar, which has no bytes.
    pub link: Option<Bytes>,
}

pub struct Archives {
    nodes: Arc<Nodes>,
    prefix: String,
    tables: Arc<Tables>,
    /// The archive that is the whole source, if one is. Its top is the root.
    source: Option<NodeId>,
    /// What the mount adds to these ids.
    base: u64,
    files: OnceLock<Weak<dyn ReadFiles>>,
    /// Of each archive that has been entered: its top, or why it is damaged.
    entered: RwLock<FxHashMap<NodeId, Arc<OnceCell<Result<NodeId>>>>>,
    totals: Mutex<Summary>,
    scans: Semaphore,
}

impl Archives {
    pub fn new(
        nodes: Arc<Nodes>,
        prefix: &str,
        tables: Tables,
        source: Option<NodeId>,
        base: u64,
    ) -> Arc<Self> {
        let (files, entered, totals) = Default::default();
        let (prefix, tables, scans) = (prefix.into(), Arc::new(tables), Semaphore::new(SCANS_AT_ONCE));
        Arc::new(Self { nodes, prefix, tables, source, base, files, entered, totals, scans })
    }

    /// Takes in the last server's rows of [`ARCHIVES`].
    pub fn resume(&self, entered: Vec<(NodeId, (NodeId, Summary))>) {
        for (archive, (top, totals)) in entered {
            self.entered.write().insert(archive, Arc::new(Ok(top).into()));
            self.totals.lock().add(&totals);
        }
    }

    pub fn attach(&self, files: Weak<dyn ReadFiles>) {
        _ = self.files.set(files);
    }

    pub fn source(&self) -> Option<NodeId> {
        self.source
    }

    /// Of the archives that have been entered.
    pub fn totals(&self) -> Summary {
        *self.totals.lock()
    }

    /// The archive that `id` is, or lies in.
    pub fn holder(&self, id: NodeId) -> Option<NodeId> {
        let records = std::iter::successors(self.nodes.get(id).ok(), |record| {
            (record.id != NodeId::ROOT).then(|| self.nodes.get(record.parent).ok())?
        });
        self.source
            .or_else(|| records.filter(|record| self.nodes.is_archive(record)).map(|record| record.id).next())
    }

    /// The directory that has the listing of `dir`. `None` for an archive that has to be entered first.
    pub fn listed_as(&self, dir: NodeId) -> Option<NodeId> {
        if !self.nodes.contains(dir)
            || !self.nodes.get(dir).is_ok_and(|record| self.nodes.is_archive(&record))
        {
            return Some(dir);
        }
        self.entered.read().get(&dir)?.get()?.clone().ok()
    }

    /// The inverse.
    pub fn shown_as(&self, dir: NodeId) -> NodeId {
        let top = self.nodes.get(dir).ok().filter(|record| record.name.is_empty() && dir != NodeId::ROOT);
        top.map_or(dir, |top| top.parent)
    }

    pub fn extent(&self, id: NodeId) -> Option<Extent> {
        let record =
            self.nodes.contains(id).then(|| self.nodes.get(id))?.ok().filter(|it| it.kind != Kind::Dir)?;
        let version = self.nodes.version(&record).ok().filter(|version| version.is_member())?;
        let (archive, offset) = version.pack?;
        let link = version.version_id.map(|link| Bytes::copy_from_slice(link.as_bytes()));
        Some(Extent { archive, offset, size: version.size, zipped: version.zipped, link })
    }

    /// If the future is dropped, the work goes on. Damage is remembered, and a failed read is not.
    pub async fn enter(self: &Arc<Self>, archive: NodeId) -> Result<()> {
        let (archives, cell) = (self.clone(), self.entered.write().entry(archive).or_default().clone());
        let enter = async move {
            let open = async || match archives.open(archive).await {
                opened @ (Ok(_) | Err(IndexError::BadArchive { .. })) => Ok(opened),
                Err(error) => Err(error),
            };
            cell.get_or_try_init(open).await?.clone().map(drop)
        };
        tokio::spawn(enter).await?
    }

    async fn open(self: &Arc<Self>, archive: NodeId) -> Result<NodeId> {
        let _turn = self.scans.acquire().await;
        let object = self.nodes.object(&self.nodes.get(archive)?, &self.prefix)?;
        let files = self.files.get().and_then(Weak::upgrade).ok_or(IndexError::Closed)?;
        let shown = NodeId(self.base + archive.0);
        let (table, archives) = (self.tables.get(shown, &object, files).await?, self.clone());
        blocking(move || {
            let nodes = &archives.nodes;
            let top = if archives.source.is_some() { NodeId::ROOT } else { nodes.add_dir(archive, "")? };
            let grafted = table::read(table, object.size)
                .and_then(|members| graft::graft(nodes, archive, top, members));
            let totals = grafted.map_err(|error| tables::blame(&object.key, error))?;
            if totals.hidden > 0 {
                tracing::warn!("{} members of {} cannot be shown", totals.hidden, object.key);
            }
            archives.totals.lock().add(&totals);
            nodes.arena.handover().put(ARCHIVES, &(nodes.arena.id, archive), &(top, totals));
            Ok(top)
        })
        .await
    }
}
