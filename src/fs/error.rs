//! Why a call or a mount failed.

use std::io;

use crate::config::Location;
use crate::index::IndexError;
use crate::origin::StoreError;
use crate::read::ReadError;
use crate::write::{Unsynced, WriterError};

pub type Result<T, E = FsError> = std::result::Result<T, E>;

/// The program gets an errno for it; the log gets the text.
#[derive(Debug, thiserror::Error)]
pub enum FsError {
    #[error("no such file or directory")]
    NotFound,
    #[error("the name is taken")]
    Exists,
    #[error("not a directory")]
    NotADirectory,
    #[error("is a directory")]
    IsADirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("the name or its key is too long")]
    NameTooLong,
    #[error("the name is not UTF-8")]
    NotUtf8,
    #[error("the name is reserved")]
    Reserved,
    #[error("an object cannot be this large")]
    TooLarge,
    #[error("the mount is read-only")]
    ReadOnly,
    #[error("a revision cannot be changed")]
    WriteOnce,
    #[error("the file is a running program")]
    Running,
    #[error("no such handle")]
    BadHandle,
    /// The kernel answers this by looking the name up again.
    #[error("the node has been superseded")]
    Stale,
    /// Tells the kernel to open files without asking from now on.
    #[error("opens need no answer")]
    NoOpen,
    #[error("{0}")]
    Fleet(String),
    #[error(transparent)]
    Unsynced(Box<Unsynced>),
    #[error(transparent)]
    Index(#[from] IndexError),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("in the spool: {0}")]
    Spool(#[from] io::Error),
}

impl From<Unsynced> for FsError {
    fn from(unsynced: Unsynced) -> Self {
        Self::Unsynced(Box::new(unsynced))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("there are no objects under {0}; check the prefix, or mount it with -o rw to write there")]
    Empty(Location),
    #[error("{0} is a sealed revision and cannot be mounted rw; use ro or overlay")]
    Sealed(String),
    #[error("verify=require needs a complete manifest, and {0} has none; `warmfs seal` writes one")]
    Unverifiable(Location),
    #[error(
        "{0} is not the revision that was asked for: {found}",
        found = .1.as_ref().map_or("it has no complete manifest".into(), |hash| format!("its manifest's SHA-256 is {hash}"))
    )]
    OtherRevision(Location, Option<String>),
    #[error(
        "archives show as directories only on ro mounts; mount {0} ro, or give `archives` only to another --dir"
    )]
    Archives(Location),
    #[error("cannot write to {0}: {1}")]
    Unwritable(Location, StoreError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Index(#[from] IndexError),
    #[error(transparent)]
    Writer(#[from] WriterError),
    #[error(transparent)]
    Tree(#[from] FsError),
    #[error(transparent)]
    Handover(#[from] io::Error),
}

impl OpenError {
    /// Whether the same mount could work as `ro`.
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Sealed(_) | Self::Index(IndexError::Sealed(_)) | Self::Unwritable(..))
    }

    /// Whether the same mount could work later.
    pub fn is_unreachable(&self) -> bool {
        match self {
            Self::Store(error)
            | Self::Index(IndexError::Store(error))
            | Self::Writer(WriterError::Store(error)) => error.is_unreachable(),
            _ => false,
        }
    }
}
