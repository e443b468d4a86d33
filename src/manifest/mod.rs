//! The revision and pack formats, which `docs/formats.md` specifies.
//!
//! - [`Head`] is `_SUCCESS.json`. It lists the files itself, or names the parts that do.
//! - [`Files`] yields every file once, in the byte order of paths, in bounded memory.
//! - Nothing leaves this module unchecked: paths stay below the prefix, chunk lists fit their
//!   files, and places lie inside their packs.

mod archive;
mod digest;
mod error;
mod file;
mod head;
mod pack;
mod part;
mod reader;
#[cfg(test)]
mod tests;

pub use archive::ArchiveTable;
pub use digest::{Digest, FileHasher};
pub use error::ManifestError;
pub use file::{Chunks, File, Place, check_path};
pub use head::{Head, Holder, Input, Status};
pub use pack::{Pack, PackBuilder};
pub use part::{Part, PartLines};
pub use reader::{Files, PartsAt, probe};

/// The manifest's name, directly under a revision's prefix.
pub const MANIFEST_NAME: &str = "_SUCCESS.json";

/// The only format that this version reads and writes.
pub const FORMAT: u64 = 1;

/// The largest `_SUCCESS.json`. Longer lists go in parts.
pub const MAX_HEAD_BYTES: u64 = 64 << 20;

/// Files up to this size go in packs.
pub const MAX_PACKED_BYTES: u64 = 1 << 20;
