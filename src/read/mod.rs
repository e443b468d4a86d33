//! The read path: single flight, readahead, hash checks and prefetching.

pub mod figures;
mod request;

use std::fs::File;
use std::sync::Arc;

use bytes::Bytes;

pub use request::*;

use crate::cache::Cache;
use crate::config::{Location, Options};
use crate::index::{Index, NodeId};
use crate::store::{ObjectRef, Store, StoreError};

/// The object version to read.
#[derive(Clone, Debug)]
pub struct Target {
    pub object: ObjectRef,
    /// The index's id for it, if it has one: packs, chunk hashes and `prefetch=auto` need that.
    pub node: Option<NodeId>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{key} was replaced or deleted in the store")]
    Replaced { key: String },
    #[error("{key} does not match the SHA-256 in the manifest")]
    Corrupt { key: String },
    #[error(transparent)]
    Store(StoreError),
    #[error("the mount is closing")]
    Closed,
}

/// Why `prefetch` or `evict` failed. The text is for the user.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PrefetchError {
    #[error("{0}: no such file or directory in the store")]
    NotFound(String),
}

/// One mount's reads.
pub struct Reader {}

impl Reader {
    /// Needs a tokio context.
    pub fn new(_: Arc<Index>, _: Store, _: Arc<Cache>, _: &Location, _: &Options) -> Arc<Self> {
        todo!()
    }

    /// Passes the bytes to `reply` if they are on this node, and drives readahead either way. Never waits
    /// on the network. After `None`, call [`read`](Self::read).
    pub fn try_read<R>(
        self: &Arc<Self>,
        _: &Target,
        _offset: u64,
        _len: usize,
        _reply: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        todo!()
    }

    /// Clipped at the end of the file, and otherwise never short. Dropping the future ends no fetch.
    pub async fn read(self: &Arc<Self>, _: &Target, _offset: u64, _len: usize) -> Result<Bytes, ReadError> {
        todo!()
    }

    /// The cache's file for a large object that is whole and checked, and so fit for passthrough.
    pub fn backing(self: &Arc<Self>, _: &Target) -> Option<File> {
        todo!()
    }

    /// Finds the files, refuses a set that cannot stay resident, and starts fetching.
    /// `prefetch=all` is a request for the path `""`.
    pub async fn prefetch(self: &Arc<Self>, _: PrefetchRequest) -> Result<Prefetching, PrefetchError> {
        todo!()
    }

    pub async fn evict(self: &Arc<Self>, _: EvictRequest) -> Result<Evicted, PrefetchError> {
        todo!()
    }

    /// Ends every fetch.
    pub fn close(&self) {
        todo!()
    }
}

/// A running prefetch. Dropping it stops the work; what was fetched stays cached.
pub struct Prefetching {}

impl Prefetching {
    pub fn progress(&self) -> PrefetchProgress {
        todo!()
    }

    /// Waits for the end. Cancel-safe, so it can race a progress timer.
    pub async fn finished(&self) -> Result<PrefetchProgress, PrefetchError> {
        todo!()
    }

    /// Lets the work go on with no one waiting, for `--background`. A failure is logged.
    pub fn detach(self) {
        todo!()
    }
}
