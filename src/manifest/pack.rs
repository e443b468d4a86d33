//! Packs: plain tar archives that hold a second copy of small files.

use std::io;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Digest;
use crate::origin::HIDDEN_DIR;

const TAR_BLOCK: usize = 512;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pack {
    pub sha256: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_id: Option<String>,
}

impl Pack {
    /// Its key below the revision's prefix.
    pub fn path(&self) -> String {
        format!("{HIDDEN_DIR}/packs/{}.tar", self.sha256)
    }
}

/// Builds one pack in memory. The same files give the same bytes, so a resumed run finds its packs.
pub struct PackBuilder(tar::Builder<Vec<u8>>);

impl Default for PackBuilder {
    fn default() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }
}

impl PackBuilder {
    /// Returns the offset of the file's first byte.
    pub fn add(&mut self, path: &str, bytes: &[u8]) -> io::Result<u64> {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        self.0.append_data(&mut header, path, bytes)?;
        Ok(self.bytes() - bytes.len().next_multiple_of(TAR_BLOCK) as u64)
    }

    pub fn bytes(&self) -> u64 {
        self.0.get_ref().len() as u64
    }

    pub fn finish(self) -> io::Result<(Pack, Bytes)> {
        let bytes = self.0.into_inner()?;
        let pack =
            Pack { sha256: Digest::of(&bytes), size: bytes.len() as u64, etag: None, version_id: None };
        Ok((pack, bytes.into()))
    }
}
