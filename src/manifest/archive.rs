//! The stored table of a tar's members, which spares each mount a scan.

use serde::{Deserialize, Serialize};

use super::Digest;
use crate::origin::HIDDEN_DIR;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArchiveTable {
    /// The SHA-256 of the tar.
    pub archive: Digest,
    pub sha256: Digest,
    pub size: u64,
}

impl ArchiveTable {
    pub const MOST_BYTES: u64 = 1 << 30;

    /// Its key below the revision's prefix.
    pub fn path(&self) -> String {
        format!("{HIDDEN_DIR}/archives/{}.jsonl.zst", self.sha256)
    }
}
