//! Why the index has no answer. None of these means "no such file".

use tokio::task::JoinError;

use crate::config::Location;
use crate::manifest::ManifestError;
use crate::origin::StoreError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum IndexError {
    #[error("cannot take over the index: {0}")]
    Lost(String),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Manifest(ManifestError),
    #[error(
        "{0} is a pending revision: its _SUCCESS.json is not complete. Wait for its publisher or run \
         it again, or mount what is there with -o allow_pending"
    )]
    Pending(Location),
    #[error("{0} is a sealed revision and cannot be mounted rw, at any depth; use ro or overlay")]
    Sealed(Location),
    #[error("the store's listing of {prefix:?} cannot be trusted: {problem}")]
    BadListing { prefix: String, problem: &'static str },
    #[error("cannot read the archive {key}: {cause}")]
    BadArchive { key: String, cause: String },
    /// Of an archive that is being scanned.
    #[error("{0}")]
    Unread(String),
    #[error("the archive was replaced")]
    Replaced,
    #[error("the saved index is damaged and has been removed; mount again to rebuild it")]
    Damaged,
    #[error("the index cannot grow: {0}")]
    Full(String),
    #[error("not a directory")]
    NotADirectory,
    #[error("{0:?} cannot be a file name")]
    BadName(String),
    #[error("the mount is closing")]
    Closed,
}

impl IndexError {
    /// Whether a manifest would fail in the same way if it were asked for again.
    pub(super) fn is_lasting(&self) -> bool {
        matches!(
            self,
            Self::Manifest(_) | Self::Store(StoreError::Denied { .. } | StoreError::Refused { .. })
        )
    }
}

impl From<ManifestError> for IndexError {
    fn from(error: ManifestError) -> Self {
        match error {
            ManifestError::Store(cause) => Self::Store(cause),
            other => Self::Manifest(other),
        }
    }
}

impl From<JoinError> for IndexError {
    fn from(_: JoinError) -> Self {
        Self::Closed
    }
}

pub type Result<T> = std::result::Result<T, IndexError>;

/// Runs work that may take the tree's edit lock or touch the disk.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
