//! Names, sizes and versions: one index answers lookup, stat, readdir and "no such file".
//!
//! `since` asks for an answer from a request begun at or after that instant. With `None` any answer
//! will do, and one that was given holds until [`Index::refresh`]. A complete revision ignores it.
#![allow(unused_variables)]

pub mod figures;
mod node;

use std::sync::Arc;
use std::time::Instant;

pub use node::{Entry, Kind, NodeId};

use crate::config::{Location, Options};
use crate::store::{ObjectRef, Store, StoreError};

#[derive(Clone, Debug, thiserror::Error)]
pub enum IndexError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("not a directory")]
    NotADirectory,
    #[error("{0:?} cannot be a file name")]
    BadName(String),
}

pub type Result<T> = std::result::Result<T, IndexError>;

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

/// The files known below a directory, at any depth.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub files: u64,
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

/// One directory's entries, sorted by the bytes of their names. Immutable and cheap to clone.
#[derive(Clone)]
pub struct Listing(());

impl Listing {
    pub fn len(&self) -> usize {
        todo!()
    }

    pub fn is_empty(&self) -> bool {
        todo!()
    }

    /// `None` only past the end.
    pub fn get(&self, position: usize) -> Option<(&str, Entry)> {
        todo!()
    }

    pub fn find(&self, name: &str) -> Option<Entry> {
        todo!()
    }

    /// Listings of one directory with equal ids have the same entries.
    pub fn id(&self) -> u64 {
        todo!()
    }
}

/// The regular files below a directory, depth first in name order. Dropping it ends its scan.
pub struct Walk(());

impl Walk {
    pub async fn next(&mut self) -> Result<Option<Entry>> {
        todo!()
    }
}

pub struct Index(());

impl Index {
    /// Returns once the store has answered a first request; listing goes on in the background.
    pub async fn open(
        store: Store,
        location: &Location,
        options: &Options,
        shared: Option<Arc<crate::cache::SharedTier>>,
    ) -> Result<Arc<Self>> {
        todo!()
    }

    /// Whether the prefix held no object at all when it was opened.
    pub fn is_empty_prefix(&self) -> bool {
        todo!()
    }

    pub fn revision(&self) -> Option<&Revision> {
        todo!()
    }

    pub fn entry(&self, id: NodeId) -> Option<Entry> {
        todo!()
    }

    /// The root is its own parent.
    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        todo!()
    }

    pub fn name(&self, id: NodeId) -> Option<&str> {
        todo!()
    }

    pub fn path(&self, id: NodeId) -> Option<String> {
        todo!()
    }

    /// The object behind a file or symlink.
    pub fn object(&self, id: NodeId) -> Option<ObjectRef> {
        todo!()
    }

    /// Empty without a manifest.
    pub fn placement(&self, id: NodeId) -> Placement {
        todo!()
    }

    /// `None` if the store must be asked; `Some(None)` if there is no such name.
    pub fn try_lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Option<Option<Entry>> {
        todo!()
    }

    pub async fn lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Result<Option<Entry>> {
        todo!()
    }

    /// Looks up each part of `path` in turn, without following symlinks.
    pub async fn resolve(&self, path: &str, since: Option<Instant>) -> Result<Option<Entry>> {
        todo!()
    }

    pub fn try_list(&self, dir: NodeId, since: Option<Instant>) -> Option<Listing> {
        todo!()
    }

    /// A directory that isn't in the store is empty. If the future is dropped, the fetch goes on.
    pub async fn list(&self, dir: NodeId, since: Option<Instant>) -> Result<Listing> {
        todo!()
    }

    /// The id of any directory path, in the store or not. Sends no request and makes nothing visible.
    pub fn dir_at(&self, path: &str) -> Result<NodeId> {
        todo!()
    }

    /// What isn't listed yet is scanned in parallel, ahead of the walk.
    pub fn files_under(self: &Arc<Self>, dir: NodeId, since: Option<Instant>) -> Walk {
        todo!()
    }

    /// Sends no request. Takes time in proportion to the directories below `dir`, except at the root.
    pub fn known_totals(&self, dir: NodeId) -> Totals {
        todo!()
    }

    /// Lists again all that is known below `dir`. Returns each name that was added, removed or replaced.
    pub async fn refresh(&self, dir: NodeId) -> Result<Vec<(NodeId, String)>> {
        todo!()
    }

    /// Straight after `open` this covers at least the first page of keys.
    pub fn stats(&self) -> IndexStats {
        todo!()
    }

    /// Stops all scans and saves what `index=reuse` needs.
    pub async fn close(&self) {
        todo!()
    }
}
