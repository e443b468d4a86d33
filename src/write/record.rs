//! The journal's records, and the state that they add up to.
//!
//! Each record sets or clears one entry, so replay needs no policy and replaying twice is harmless.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::blob::Blob;
use super::op::{Class, Op, Seq};
use super::spool_file::Stamp;
use crate::store::ObjectRef;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// Opens every journal. Data files below `next_file` that no record names are garbage.
    Start {
        epoch: String,
        next_file: u64,
    },
    Draft(u64, Draft),
    DraftEnded(u64),
    Blob(u64, BlobRecord),
    Op(Seq, OpRecord),
    OpEnded(Seq),
    /// This delete cancelled an upload.
    Cancelled(Seq),
    Multipart(u64, Multipart),
    MultipartEnded(u64),
    /// The checkpoint directories that our note in the store is known to list.
    Noted(BTreeSet<String>),
}

/// A spool file that is being written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draft {
    pub path: String,
    /// Set when it seems to have been closed, while its release is awaited.
    pub flushed: Option<Seq>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlobRecord {
    pub len: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inline: Option<Vec<u8>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spooled: Option<SpooledRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpooledRecord {
    pub file: u64,
    pub stamp: Stamp,
    pub synced: bool,
    pub crc: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredRecord {
    pub key: String,
    pub etag: Option<String>,
    pub version_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpRecord {
    pub key: String,
    pub first: Seq,
    pub class: Class,
    /// Absent for a delete.
    pub blob: Option<u64>,
    pub mtime_ns: u64,
    pub overwrites: bool,
    pub withdrawn: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<String>,
}

/// A multipart upload that may be open in the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Multipart {
    /// The whole key.
    pub key: String,
    /// Absent until the store has answered.
    pub id: Option<String>,
}

pub fn nanos(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |age| age.as_nanos().try_into().unwrap_or(u64::MAX))
}

impl Record {
    pub fn blob(blob: &Blob) -> Self {
        let places = blob.places();
        let record = BlobRecord {
            len: blob.len(),
            inline: places.inline.as_ref().map(|bytes| bytes.to_vec()),
            spooled: places.spooled.as_ref().map(|spooled| SpooledRecord {
                file: spooled.file.id,
                stamp: spooled.stamp,
                synced: spooled.synced,
                crc: spooled.crc,
            }),
            stored: places.stored.clone().map(|ObjectRef { key, etag, version_id, .. }| StoredRecord {
                key,
                etag,
                version_id,
            }),
        };
        Self::Blob(blob.id, record)
    }

    /// The change and its content.
    pub fn op(op: &Op) -> impl Iterator<Item = Self> + use<> {
        let record = OpRecord {
            key: op.key.to_string(),
            first: op.first,
            class: op.class,
            blob: op.blob.as_ref().map(|blob| blob.id),
            mtime_ns: nanos(op.mtime),
            overwrites: op.overwrites,
            withdrawn: op.withdrawn,
            follows: op.follows.as_deref().map(str::to_owned),
        };
        op.blob.as_ref().map(|blob| Self::blob(blob)).into_iter().chain([Self::Op(op.seq, record)])
    }
}

/// What a journal says.
#[derive(Debug, Default)]
pub struct Replayed {
    pub epoch: Option<String>,
    pub next_file: u64,
    /// Every data file that a record has named.
    pub named_files: BTreeSet<u64>,
    pub drafts: BTreeMap<u64, Draft>,
    pub blobs: BTreeMap<u64, BlobRecord>,
    pub ops: BTreeMap<Seq, OpRecord>,
    pub last_cancel: Option<Seq>,
    pub multiparts: BTreeMap<u64, Multipart>,
    pub noted: BTreeSet<String>,
    /// Bytes follow the last good frame.
    pub torn: bool,
}

impl Replayed {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Start { epoch, next_file } => (self.epoch, self.next_file) = (Some(epoch), next_file),
            Record::Draft(file, draft) => {
                self.named_files.insert(file);
                self.drafts.insert(file, draft);
            }
            Record::DraftEnded(file) => drop(self.drafts.remove(&file)),
            Record::Blob(id, blob) => {
                self.named_files.extend(blob.spooled.map(|spooled| spooled.file));
                self.blobs.insert(id, blob);
            }
            Record::Op(seq, op) => drop(self.ops.insert(seq, op)),
            Record::OpEnded(seq) => drop(self.ops.remove(&seq)),
            Record::Cancelled(seq) => self.last_cancel = Some(seq),
            Record::Multipart(id, upload) => drop(self.multiparts.insert(id, upload)),
            Record::MultipartEnded(id) => drop(self.multiparts.remove(&id)),
            Record::Noted(dirs) => self.noted = dirs,
        }
    }
}
