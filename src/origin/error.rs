//! Why a request failed. Failures are classified once, here; callers match on variants.

/// The code for reading an object that has to be restored first.
pub(super) const ARCHIVED: &str = "InvalidObjectState";
/// The code for a commit of something that is no longer staged.
pub(super) const UPLOAD_GONE: &str = "NoSuchUpload";

/// A failed call, after whatever retries made sense. The text names the cause and what to check.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// An option, a profile or the credentials can't be used.
    #[error("{0}")]
    Config(String),
    /// There is no such bucket, directory, repository or container.
    #[error("{0}")]
    NoSource(String),
    /// The credentials are wrong, expired or lack a permission.
    #[error("the store denied {action}: {cause}; {advice}")]
    Denied { action: String, cause: String, advice: &'static str },
    /// The version asked for is gone: the key was overwritten or deleted.
    #[error("{key} was replaced or deleted in the store")]
    Replaced { key: String },
    /// The condition of a write didn't hold.
    #[error("another writer created or changed {key} first")]
    Conflict { key: String },
    /// The caller's [`Watch`](super::Watch) asked for it.
    #[error("the upload was cancelled")]
    Cancelled,
    /// No connection, no answer, or only 5xx answers, for the whole `timeout`.
    #[error("{action} failed at {endpoint}: {cause}; check the endpoint, the network and the store's health")]
    Unreachable { action: String, endpoint: String, cause: String },
    /// The store understood the request and won't serve it.
    #[error("the store refused {action}: {cause}")]
    Refused { action: String, status: u16, code: String, cause: String },
    /// An answer that can't be trusted, such as a wrong range.
    #[error("the store gave a bad answer to {action}: {problem}")]
    BadReply { action: String, problem: String },
    #[error("{key} has {size} bytes, more than the {limit} allowed")]
    TooLarge { key: String, size: u64, limit: u64 },
    /// The file being uploaded couldn't be read, or is shorter than stated.
    #[error("cannot read the local copy of {key}: {cause}")]
    Local { key: String, cause: String },
}

impl StoreError {
    /// Whether the same call may succeed later with nothing changed on this side.
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Unreachable { .. })
    }

    /// Whether the object is there, but in a storage class that can't be read or copied from.
    pub fn is_archived(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if code == ARCHIVED)
    }

    /// Whether the store no longer has the upload that was staged.
    pub fn is_upload_gone(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if code == UPLOAD_GONE)
    }

    pub(super) fn endless_listing(identity: &str, prefix: &str) -> Self {
        Self::BadReply {
            action: format!("LIST {identity}/{prefix}"),
            problem: "its pages go round in a circle".into(),
        }
    }

    /// The HTTP status of a refusal.
    pub(super) fn status(&self) -> Option<u16> {
        match self {
            Self::Refused { status, .. } => Some(*status),
            _ => None,
        }
    }
}
