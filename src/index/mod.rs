//! Names, sizes and versions: one index answers lookup, stat, readdir and "no such file".
//!
//! `since` asks for an answer from a request begun at or after that instant. With `None` any answer
//! will do, and one that was given holds until [`Index::refresh`]. A complete revision ignores it.
//! Functions that aren't `async` never wait for the network.
//!
//! | Part | Modules |
//! |---|---|
//! | What is known | `arena`, `record`, `version`, `listing`, `tree`, `commit`, `builder` |
//! | Asking the store | `fetch`, `heat`, `source`, `scan`, `plan`, `keyspace`, `walk`, `refresh` |
//! | Manifests and saved indexes | `open`, `sealed`, `image`, `shelf` |
//! | Archives as directories | `archive` |

mod archive;
mod arena;
mod builder;
mod commit;
mod error;
mod fetch;
pub mod figures;
mod heat;
mod image;
mod keyspace;
mod listing;
mod node;
mod open;
mod plan;
mod record;
mod refresh;
mod scan;
mod sealed;
mod shelf;
mod source;
mod tree;
mod version;
mod walk;

use std::sync::Arc;
use std::time::Instant;

pub use archive::{Extent, Method, ReadFiles, Zipped, is_zip, scan as scan_archive};
use error::blocking;
pub use error::{IndexError, Result};
#[cfg(any(test, fuzzing))]
pub use image::fuzz;
pub use listing::Listing;
use node::is_showable;
pub use node::{Entry, Kind, NodeId};
pub use plan::PAGE_KEYS;
use record::Record;
use tree::{Stamp, Tree};
pub use walk::Walk;

use crate::origin::ObjectRef;

/// The manifest found under the prefix.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Revision {
    /// Lower-case hex.
    pub manifest_sha256: String,
    /// False only under `allow_pending`; the tree then comes from LIST.
    pub complete: bool,
}

/// Totals of what has been listed so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct IndexStats {
    pub files: u64,
    pub bytes: u64,
    /// Those of at most 1 MiB.
    pub small_files: u64,
    pub small_bytes: u64,
    pub dirs: u64,
    /// Keys that can't be shown.
    pub hidden_keys: u64,
    /// Whether every directory has been listed.
    pub complete: bool,
    pub index_bytes: u64,
}

/// The size of the files known below a directory, at any depth.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub bytes: u64,
    /// False if some directory there has not been listed.
    pub complete: bool,
}

/// What a manifest says of a file beyond its [`ObjectRef`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The pack that holds a copy of the file, and the offset of the file's first byte in it.
    pub pack: Option<(ObjectRef, u64)>,
    /// The chunk size, and the SHA-256 of each chunk.
    pub chunks: Option<(u64, Vec<[u8; 32]>)>,
}

pub struct Index {
    tree: Arc<Tree>,
    fetcher: fetch::Fetcher,
    /// Absent unless the mount shows some.
    archives: Option<Arc<archive::Archives>>,
    revision: Option<Revision>,
    is_empty_prefix: bool,
    refreshing: tokio::sync::Mutex<()>,
    shelf: shelf::Shelf,
    saving: open::Saving,
    saves: tokio_util::task::TaskTracker,
}

impl Index {
    /// Whether the prefix held no object at all when it was opened.
    pub fn is_empty_prefix(&self) -> bool {
        self.is_empty_prefix
    }

    pub fn revision(&self) -> Option<&Revision> {
        self.revision.as_ref()
    }

    fn is_sealed(&self) -> bool {
        self.revision.as_ref().is_some_and(|revision| revision.complete)
    }

    fn stamp(&self, since: Option<Instant>) -> Option<Stamp> {
        since.filter(|_| !self.is_sealed()).map(|since| self.tree.stamp(since))
    }

    fn need(&self, since: Option<Instant>) -> Stamp {
        self.stamp(since).unwrap_or(Stamp::ANY)
    }

    fn record(&self, id: NodeId) -> Option<Record<'_>> {
        self.tree.nodes.contains(id).then(|| self.tree.nodes.get(id))?.ok()
    }

    pub fn entry(&self, id: NodeId) -> Option<Entry> {
        self.tree.nodes.entry(&self.record(id)?).ok()
    }

    /// The same, but an archive is a file.
    pub fn plain_entry(&self, id: NodeId) -> Option<Entry> {
        self.tree.nodes.plain_entry(&self.record(id)?).ok()
    }

    /// The root is its own parent.
    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        let parent = self.record(id)?.parent.max(NodeId::ROOT);
        Some(self.archives.as_ref().map_or(parent, |archives| archives.shown_as(parent)))
    }

    pub fn shows_archives(&self) -> bool {
        self.archives.is_some()
    }

    /// Gives the index a way to read archives, and enters the one that is the whole source.
    pub async fn attach(&self, files: std::sync::Weak<dyn ReadFiles>) -> Result<()> {
        let Some(archives) = &self.archives else { return Ok(()) };
        archives.attach(files);
        match archives.source() {
            Some(source) => archives.enter(source).await,
            None => Ok(()),
        }
    }

    /// The archive that `id` is, or lies in.
    pub fn archive_of(&self, id: NodeId) -> Option<NodeId> {
        self.archives.as_ref()?.holder(id)
    }

    /// `None` unless `id` is a member of an archive.
    pub fn extent(&self, id: NodeId) -> Option<Extent> {
        self.archives.as_ref()?.extent(id)
    }

    /// The directory that has the listing of `dir`. `None` for an archive that has not been entered.
    fn listed_as(&self, dir: NodeId) -> Option<NodeId> {
        self.archives.as_ref().map_or(Some(dir), |archives| archives.listed_as(dir))
    }

    async fn enter(&self, dir: NodeId) -> Result<NodeId> {
        if let (None, Some(archives)) = (self.listed_as(dir), &self.archives) {
            archives.enter(dir).await?;
        }
        self.listed_as(dir).ok_or(IndexError::NotADirectory)
    }

    pub fn path(&self, id: NodeId) -> Option<String> {
        let mut path = self.tree.nodes.key(self.record(id)?.id).ok()?;
        path.truncate(path.trim_end_matches('/').len());
        Some(path)
    }

    /// The object behind a file or symlink.
    pub fn object(&self, id: NodeId) -> Option<ObjectRef> {
        let record = self.record(id).filter(|record| record.kind != Kind::Dir)?;
        self.tree.nodes.object(&record, &self.fetcher.source.prefix).ok()
    }

    /// Empty without a manifest.
    pub fn placement(&self, id: NodeId) -> Placement {
        let record = self.record(id).filter(|record| record.kind != Kind::Dir && self.is_sealed());
        record
            .and_then(|record| self.tree.nodes.placement(&record, &self.fetcher.source.prefix).ok())
            .unwrap_or_default()
    }

    /// `None` if [`Index::lookup`] is needed; `Some(None)` if there is no such name.
    pub fn try_lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Option<Option<Entry>> {
        self.known(self.listed_as(dir)?, name, self.need(since)).ok()?
    }

    fn known(&self, dir: NodeId, name: &str, need: Stamp) -> Result<Option<Option<Entry>>> {
        if is_showable(name) { self.tree.answer(dir, name, need) } else { Ok(Some(None)) }
    }

    pub async fn lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Result<Option<Entry>> {
        let since = self.stamp(since).map(|since| since.min(self.tree.now()));
        let dir = self.enter(dir).await?;
        loop {
            match self.known(dir, name, since.unwrap_or(Stamp::ANY))? {
                Some(answer) => return Ok(answer),
                None => self.fetch(dir, Some(name), since).await?,
            }
        }
    }

    /// Looks up each part of `path` in turn, without following symlinks.
    pub async fn resolve(&self, path: &str, since: Option<Instant>) -> Result<Option<Entry>> {
        let mut found = self.entry(NodeId::ROOT);
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let Some(dir) = found.filter(|entry| entry.kind == Kind::Dir) else { return Ok(None) };
            found = self.lookup(dir.id, name, since).await?;
        }
        Ok(found)
    }

    /// `None` if [`Index::list`] is needed.
    pub fn try_list(&self, dir: NodeId, since: Option<Instant>) -> Option<Listing> {
        self.tree
            .fresh_listing(self.listed_as(dir)?, self.need(since))
            .ok()?
            .filter(|listing| self.tree.is_sound(listing))
    }

    /// When the request for the directory's last listing began.
    pub fn listed_at(&self, dir: NodeId) -> Option<Instant> {
        Some(self.tree.instant(self.tree.listing(self.listed_as(dir)?).ok()??.1))
    }

    /// A directory that isn't in the store is empty. If the future is dropped, the fetch goes on.
    pub async fn list(&self, dir: NodeId, since: Option<Instant>) -> Result<Listing> {
        let since = self.stamp(since).map(|since| since.min(self.tree.now()));
        let dir = self.enter(dir).await?;
        loop {
            match self.tree.fresh_listing(dir, since.unwrap_or(Stamp::ANY))? {
                Some(listing) if self.tree.is_sound(&listing) => return Ok(listing),
                Some(listing) => {
                    let tree = self.tree.clone();
                    return blocking(move || tree.check(&listing).map(|()| listing)).await;
                }
                None => self.fetch(dir, None, since).await?,
            }
        }
    }

    async fn fetch(&self, dir: NodeId, name: Option<&str>, since: Option<Stamp>) -> Result<()> {
        if !self.is_sealed() {
            return self.fetcher.fetch(dir, name, since).await;
        }
        // Only a directory from `dir_at` lacks a listing here, and the revision has nothing in it.
        let tree = self.tree.clone();
        blocking(move || tree.commit(dir, commit::Draft::default(), tree.now(), commit::Policy::Keep)).await
    }

    /// The id of any directory path, in the store or not. Sends no request and makes nothing visible.
    pub fn dir_at(&self, path: &str) -> Result<NodeId> {
        path.split('/').filter(|name| !name.is_empty()).try_fold(NodeId::ROOT, |parent, name| {
            if !is_showable(name) {
                return Err(IndexError::BadName(name.into()));
            }
            let known =
                || self.try_lookup(parent, name, None).flatten().filter(|entry| entry.kind == Kind::Dir);
            match self.archives.as_ref().and_then(|_| known()) {
                Some(dir) => Ok(dir.id),
                // The path was found in an earlier version of the archive.
                None if self.archive_of(parent).is_some() => Err(IndexError::Replaced),
                None => self.tree.dir(parent, name),
            }
        })
    }

    /// What isn't listed yet is scanned in parallel, ahead of the walk.
    pub fn files_under(self: &Arc<Self>, dir: NodeId, since: Option<Instant>) -> Walk {
        Walk::new(self.clone(), dir, since)
    }

    /// Sends no request. Takes time in proportion to the directories below `dir`, except at the root.
    pub fn known_totals(&self, dir: NodeId) -> Totals {
        let (summary, complete) = self.tree.totals_under(dir).unwrap_or_default();
        Totals { bytes: summary.bytes, complete }
    }

    /// Straight after `open` this covers at least the first page of keys.
    pub fn stats(&self) -> IndexStats {
        let (mut totals, mut complete) = self.tree.totals_under(NodeId::ROOT).unwrap_or_default();
        match &self.archives {
            Some(archives) if archives.source().is_some() => (totals, complete) = (archives.totals(), true),
            Some(archives) => totals.hidden += archives.totals().hidden,
            None => {}
        }
        if !complete {
            totals.add(&self.fetcher.unfinished());
        }
        let listing::Summary { files, dirs, hidden, small_files, bytes, small_bytes } = totals;
        let index_bytes = self.tree.nodes.arena.len();
        IndexStats {
            files,
            bytes,
            small_files,
            small_bytes,
            dirs,
            hidden_keys: hidden,
            complete,
            index_bytes,
        }
    }
}

#[cfg(test)]
mod tests;
