//! Why a read or a prefetch failed.

use crate::config::Size;
use crate::index::IndexError;
use crate::origin::{ObjectRef, StoreError};

#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    /// Another lookup may find a newer version.
    #[error("{key} was replaced or deleted in the store")]
    Replaced { key: String },
    #[error("{key} does not match the SHA-256 in the manifest or listing")]
    Corrupt { key: String },
    #[error("cannot read {path} from its archive: {problem}")]
    BadMember { path: String, problem: &'static str },
    #[error(transparent)]
    Store(StoreError),
    #[error("the index has no object for this file")]
    NoObject,
    #[error("the mount is closing")]
    Closed,
}

impl ReadError {
    pub(super) fn of_store(error: StoreError, object: &ObjectRef) -> Self {
        match error {
            // A manifest names the only version there can be, so looking again would not help.
            StoreError::Replaced { key } if object.sha256.is_none() => Self::Replaced { key },
            other => Self::Store(other),
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self, Self::Replaced { .. } | Self::Store(StoreError::Replaced { .. }))
    }

    /// Whether other files would fail in the same way, each after a long wait.
    pub(super) fn is_general(&self) -> bool {
        matches!(self, Self::Closed | Self::Store(StoreError::Unreachable { .. }))
    }
}

/// Why `prefetch` or `evict` failed. The text is for the user.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PrefetchError {
    #[error("there is no file or directory {0:?} in the mounted prefix")]
    NotFound(String),
    #[error(
        "the files need {} but the cache has room for {}; raise cache_size, name fewer files, or unpin \
         others with `warmfs evict --unpin`, or with `warmfs cache clear --unpin` if their objects are gone",
        Size(*.needed_bytes), Size(*.room_bytes)
    )]
    TooLarge { needed_bytes: u64, room_bytes: u64 },
    #[error("pinning needs a cache drive, and this mount has cache_dir=none")]
    NoDrive,
    #[error("the cache did not keep {0}: its drive is full, slow or failing; see `warmfs status`")]
    NotKept(String),
    #[error("{failures} of the files could not be fetched; the first: {first}")]
    Incomplete { failures: u64, first: ReadError },
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Index(#[from] IndexError),
}
