//! Names, sizes and versions: one index answers lookup, stat, readdir and "no such file".
//!
//! `since` asks for an answer from a request begun at or after that instant. With `None` any answer
//! will do, and one that was given holds until [`Index::refresh`]. A complete revision ignores it.
//! Functions that aren't `async` never wait for the network.
//!
//! | Part | Modules |
//! |---|---|
//! | What is known of one prefix | `prefix`, `arena`, `pages`, `record`, `version`, `listing`, `tree`, `state`, `commit`, `builder` |
//! | Asking the store | `fetch`, `heat`, `lister`, `scan`, `plan`, `keyspace`, `walk`, `refresh` |
//! | Manifests and saved indexes | `opening`, `sealed`, `image`, `shelf` |
//! | Taking over from the last server | `resume` |
//! | Revisions above and below the mount | `open`, `part`, `revisions` |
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
mod inquiry;
mod keyspace;
mod lister;
mod listing;
mod node;
mod open;
mod opening;
mod pages;
mod part;
mod plan;
mod prefix;
mod record;
mod refresh;
mod resume;
mod revisions;
mod scan;
mod sealed;
mod shelf;
mod state;
mod tree;
mod version;
mod walk;

use std::borrow::Cow;
use std::sync::{Arc, Weak};
use std::time::Instant;

pub use archive::{Extent, Method, ReadFiles, Zipped, is_zip, scan as scan_archive};
pub use error::{IndexError, Result};
#[cfg(any(test, fuzzing))]
pub use image::fuzz;
pub use inquiry::Inquiry;
pub use listing::{Listing, SavedListing};
pub use node::{Entry, Kind, NodeId};
use part::Part;
pub use plan::PAGE_KEYS;
use revisions::{Revisions, Standing};
pub use walk::Walk;

use crate::manifest::MANIFEST_NAME;
use crate::origin::{Attributes, ObjectRef};
use crate::path::split;

/// The manifest found at or above the prefix.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Revision {
    /// Lower-case hex.
    pub manifest_sha256: String,
    /// If not, the tree comes from LIST.
    pub complete: bool,
    /// The revision's source, if the mount is of a directory in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub above: Option<String>,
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
    /// What shows at the root.
    own: Arc<Part>,
    /// Those below the root. None is looked for in a revision.
    revisions: Revisions,
    notices: open::Notices,
    is_offline: bool,
}

impl Index {
    /// Whether the prefix held no object at all when it was opened.
    pub fn is_empty_prefix(&self) -> bool {
        self.own.prefix.is_empty
    }

    pub fn revision(&self) -> Option<&Revision> {
        self.own.prefix.revision.as_ref()
    }

    /// What goes unchecked that a user may take for checked.
    pub fn notices(&self) -> Vec<String> {
        self.notices.all()
    }

    /// Whether it was opened from a saved index because the store did not answer.
    pub fn is_offline(&self) -> bool {
        self.is_offline
    }

    /// The part that has `id`, and its id there.
    fn part(&self, id: NodeId) -> Option<(Cow<'_, Arc<Part>>, NodeId)> {
        let part = match Part::number_of(id) {
            0 => Cow::Borrowed(&self.own),
            number => Cow::Owned(self.revisions.part(number)?),
        };
        let inner = part.inner(id);
        Some((part, inner))
    }

    /// The same for the entries of `dir`. `None` for a pending revision, which shows none.
    fn inside(&self, dir: NodeId, standing: Standing) -> Option<(Cow<'_, Arc<Part>>, NodeId)> {
        match standing {
            Standing::Plain => self.part(dir),
            Standing::Pending => None,
            Standing::Sealed(part) => {
                let top = part.top;
                Some((Cow::Owned(part), top))
            }
        }
    }

    /// A directory counts as plain until its manifest has been read.
    fn last_inside(&self, dir: NodeId) -> Option<(Cow<'_, Arc<Part>>, NodeId)> {
        self.inside(dir, self.revisions.standing(dir, None).unwrap_or(Standing::Plain))
    }

    pub fn entry(&self, id: NodeId) -> Option<Entry> {
        let (part, inner) = self.part(id)?;
        Some(Entry { id, ..part.prefix.tree.nodes.entry(&part.prefix.record(inner)?).ok()? })
    }

    /// The same, but an archive is a file.
    pub fn plain_entry(&self, id: NodeId) -> Option<Entry> {
        let (part, inner) = self.part(id)?;
        Some(Entry { id, ..part.prefix.tree.nodes.plain_entry(&part.prefix.record(inner)?).ok()? })
    }

    /// The root is its own parent.
    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        let (part, inner) = self.part(id)?;
        Some(if id == NodeId::ROOT { id } else { part.outer(part.prefix.parent(inner)?) })
    }

    pub fn shows_archives(&self) -> bool {
        self.own.prefix.archives.is_some()
    }

    /// Gives the index a way to read archives, and enters the one that is the whole source.
    pub async fn attach(&self, files: Weak<dyn ReadFiles>) -> Result<()> {
        self.revisions.attach(files.clone());
        self.own.prefix.attach(files).await
    }

    /// The archive that `id` is, or lies in.
    pub fn archive_of(&self, id: NodeId) -> Option<NodeId> {
        let (part, inner) = self.shows_archives().then(|| self.part(id))??;
        Some(part.outer(part.prefix.archive_of(inner)?))
    }

    /// `None` unless `id` is a member of an archive.
    pub fn extent(&self, id: NodeId) -> Option<Extent> {
        let (part, inner) = self.shows_archives().then(|| self.part(id))??;
        part.prefix.extent(inner).map(|extent| Extent { archive: part.outer(extent.archive), ..extent })
    }

    pub fn path(&self, id: NodeId) -> Option<String> {
        let (part, inner) = self.part(id)?;
        let mut path = part.seat.shown(part.prefix.tree.nodes.key(part.prefix.record(inner)?.id).ok()?)?;
        path.truncate(path.trim_end_matches('/').len());
        Some(path)
    }

    /// The object behind a file or symlink.
    pub fn object(&self, id: NodeId) -> Option<ObjectRef> {
        self.part(id).and_then(|(part, inner)| part.prefix.object(inner))
    }

    /// HOT. Those that a manifest, or the origin itself, gives a file.
    pub fn attributes(&self, id: NodeId) -> Attributes {
        self.part(id)
            .and_then(|(part, inner)| Some(part.prefix.record(inner)?.attributes()))
            .unwrap_or_default()
    }

    /// HOT. Whether the last part of its path passes `test`.
    pub fn has_name(&self, id: NodeId, test: impl FnOnce(&str) -> bool) -> bool {
        self.part(id).is_some_and(|(part, inner)| part.prefix.record(inner).is_some_and(|it| test(it.name)))
    }

    /// The object that marks the directory at `path` in Hadoop's way, as last listed.
    pub fn folder_marker(&self, path: &str) -> Option<ObjectRef> {
        let (part, inner) = self.part(self.dir_at(path).ok()?)?;
        part.prefix.object(part.prefix.tree.marker_of(&part.prefix.record(inner)?)?)
    }

    /// The names that have come or gone since the last call, each with its directory. No name stands for a
    /// directory's first listing.
    pub fn take_movements(&self) -> Vec<(NodeId, Option<String>)> {
        std::mem::take(&mut self.own.prefix.tree.movements.lock())
    }

    /// Empty without a manifest.
    pub fn placement(&self, id: NodeId) -> Placement {
        self.part(id).map(|(part, inner)| part.prefix.placement(inner)).unwrap_or_default()
    }

    /// `None` if [`Index::lookup`] is needed; `Some(None)` if there is no such name.
    pub fn try_lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Option<Option<Entry>> {
        let Some((part, dir)) = self.inside(dir, self.revisions.standing(dir, since)?) else {
            return Some(None);
        };
        Some(part.prefix.try_lookup(dir, name, since)?.map(|entry| part.shown(entry)))
    }

    pub async fn lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Result<Option<Entry>> {
        let look = async |inside: Option<(Cow<'_, Arc<Part>>, NodeId)>| match inside {
            Some((part, dir)) => Ok(part.prefix.lookup(dir, name, since).await?.map(|it| part.shown(it))),
            None => Ok::<_, IndexError>(None),
        };
        // The answer mostly brings the whole listing, and so tells whether there is a manifest.
        if let None | Some(Standing::Plain) = self.revisions.standing(dir, None) {
            let plain = look(self.part(dir)).await?;
            if let Standing::Plain = self.revisions.enter(dir, since).await? {
                return Ok(plain);
            }
        }
        look(self.inside(dir, self.revisions.enter(dir, since).await?)).await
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
        match self.inside(dir, self.revisions.standing(dir, since)?) {
            Some((part, dir)) => Some(part.prefix.try_list(dir, since)?.in_part(part.base)),
            None => Some(Listing::empty(&self.own.prefix.tree.nodes, dir)),
        }
    }

    /// When the request for the directory's last listing began.
    pub fn listed_at(&self, dir: NodeId) -> Option<Instant> {
        self.part(dir).and_then(|(part, inner)| part.prefix.listed_at(inner))
    }

    /// A directory that isn't in the store is empty. If the future is dropped, the fetch goes on.
    pub async fn list(&self, dir: NodeId, since: Option<Instant>) -> Result<Listing> {
        let list = async |inside: Option<(Cow<'_, Arc<Part>>, NodeId)>| match inside {
            Some((part, dir)) => Ok(part.prefix.list(dir, since).await?.in_part(part.base)),
            None => Ok::<_, IndexError>(Listing::empty(&self.own.prefix.tree.nodes, dir)),
        };
        if let None | Some(Standing::Plain) = self.revisions.standing(dir, None) {
            let plain = list(self.part(dir)).await?;
            if let Standing::Plain = self.revisions.enter(dir, since).await? {
                return Ok(plain);
            }
        }
        list(self.inside(dir, self.revisions.enter(dir, since).await?)).await
    }

    /// The id of any directory path, in the store or not. Sends no request and makes nothing visible.
    pub fn dir_at(&self, path: &str) -> Result<NodeId> {
        path.split('/').filter(|name| !name.is_empty()).try_fold(NodeId::ROOT, |parent, name| {
            let inside = self.last_inside(parent).or_else(|| self.part(parent));
            let (part, parent) = inside.ok_or(IndexError::NotADirectory)?;
            Ok(part.outer(part.prefix.dir_in(parent, name)?))
        })
    }

    /// Whether `path` is at or in a revision below the root that has been entered.
    pub fn is_in_revision(&self, path: &str) -> bool {
        self.revisions.holds(path)
    }

    /// To be asked before `path` is changed in the store. False at or in a revision that has been entered.
    ///
    /// A manifest that this mount writes seals nothing here: the rest of a copy may be yet to come.
    pub fn admit_change(&self, path: &str) -> bool {
        let (dir, name) = split(path);
        if self.revisions.holds(path) {
            return false;
        }
        if name == MANIFEST_NAME {
            self.revisions.keep_plain(dir);
        }
        true
    }

    /// What isn't listed yet is scanned in parallel, ahead of the walk.
    pub fn files_under(self: &Arc<Self>, dir: NodeId, since: Option<Instant>) -> Walk {
        Walk::new(self.clone(), dir, since)
    }

    /// Sends no request. Takes time in proportion to the directories below `dir`, except at the root.
    pub fn known_totals(&self, dir: NodeId) -> Totals {
        let (summary, complete) =
            self.last_inside(dir).map(|(part, dir)| part.totals(dir)).unwrap_or_default();
        Totals { bytes: summary.bytes, complete }
    }

    /// Straight after `open` this covers at least the first page of keys.
    pub fn stats(&self) -> IndexStats {
        let (totals, complete) = self.own.prefix.all_totals(self.own.totals(self.own.top));
        let listing::Summary { files, dirs, hidden, small_files, bytes, small_bytes } = totals;
        let index_bytes = self.own.prefix.tree.nodes.arena.len() + self.revisions.index_bytes();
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

    /// Lists again all that is known below `dir`. Returns each name that was added, removed or replaced,
    /// also by an earlier call that failed.
    pub async fn refresh(&self, dir: NodeId) -> Result<Vec<(NodeId, String)>> {
        if Part::number_of(dir) != 0 {
            return Ok(Vec::new());
        }
        let prefix = &self.own.prefix;
        let mut changes = prefix.refresh(dir).await?;
        // All that is in a directory changes with its manifest.
        let resealed = changes.iter().filter(|(dir, name)| name == MANIFEST_NAME && *dir != NodeId::ROOT);
        let resealed: Vec<_> = resealed.filter_map(|(dir, _)| prefix.record(*dir)).collect();
        changes.extend(resealed.iter().map(|dir| (dir.parent, dir.name.to_owned())));
        Ok(changes)
    }

    /// The kernel has been told of these changes from [`Self::refresh`]. Until then the next server would return them again.
    pub fn forget_changes(&self, changes: Vec<(NodeId, String)>) {
        self.own.prefix.tree.change().forget_changes(changes);
    }

    pub fn resume_listing(&self, saved: SavedListing) -> Option<Listing> {
        Some(Listing::resume(&self.part(NodeId(saved.base))?.0.prefix.tree.nodes, saved))
    }

    /// Stops all scans and saves what later mounts can use.
    pub async fn close(&self) {
        self.own.prefix.close().await;
    }
}

#[cfg(test)]
mod tests;
