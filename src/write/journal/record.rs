//! The journal's records, and the state that they add up to.
//!
//! Each record sets or clears one entry, so replay needs no policy and replaying twice is harmless.
//! Within format 1 a record may gain fields, which must have defaults. There can be no new kind of record.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Not;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::origin::ObjectRef;
use crate::write::blob::{Blob, Spooled};
use crate::write::op::{Base, Class, Op, Seq};
use crate::write::spool_file::Stamp;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// Opens every journal, and is repeated when it changes.
    #[serde(rename = "start")]
    Head(Head),
    Draft(u64, DraftRecord),
    DraftEnded(u64),
    Blob(u64, BlobRecord),
    Op(Seq, OpRecord),
    OpEnded(Seq),
    /// No longer written, and means nothing.
    Cancelled(Seq),
    Multipart(u64, Multipart),
    MultipartEnded(u64),
    /// The directories that our note in the store is known to list.
    Noted(BTreeSet<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub epoch: String,
    /// Data files below this that no record names are garbage.
    pub next_file: u64,
    /// Where the batches end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cuts: Vec<Seq>,
    /// Absent in journals of older releases, whose writers had a note only while it listed a directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<LeaseRecord>,
    /// The directories that the note hides only while they lack a marker, each with that marker.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub markers: BTreeMap<String, String>,
    /// The changes after this one wait until lost writers are shut out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub succeeds_after: Option<Seq>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub term: u64,
    /// If it was held and the note is missing, a successor has revoked it.
    pub is_held: bool,
}

/// A spool file that is being written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DraftRecord {
    pub path: String,
    /// Set when it seems to have been closed, while its release is awaited.
    pub flushed: Option<Seq>,
    /// What it looked like at its last `fsync`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub synced: Option<Stamp>,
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClassRecord {
    Data,
    Live,
    Snapshot,
    Marker,
    Link,
    Directory,
    Kept,
}

/// The fields are those of [`Op`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpRecord {
    pub key: String,
    pub first: Seq,
    pub class: ClassRecord,
    /// Makes a marker a pointer, and a directory one that was renamed into place.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub special: bool,
    /// Absent for a delete.
    pub blob: Option<u64>,
    pub mtime_ns: u64,
    pub overwrites: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    pub withdrawn: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Seq>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<usize>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub fills: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub edit: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub vouched: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub guarded: bool,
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
            spooled: places.spooled.as_ref().map(Spooled::record),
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
            class: match op.class {
                Class::Data => ClassRecord::Data,
                Class::Live => ClassRecord::Live,
                Class::Snapshot => ClassRecord::Snapshot,
                Class::Marker | Class::Pointer => ClassRecord::Marker,
                Class::Link => ClassRecord::Link,
                Class::Directory | Class::Placed => ClassRecord::Directory,
                Class::Kept => ClassRecord::Kept,
            },
            special: matches!(op.class, Class::Pointer | Class::Placed),
            blob: op.blob.as_ref().map(|blob| blob.id),
            mtime_ns: nanos(op.mtime),
            overwrites: op.overwrites(),
            etag: if let Base::Version(etag) = &op.base { Some(etag.clone()) } else { None },
            withdrawn: op.was_removed,
            follows: op.follows.as_deref().map(str::to_owned),
            after: Some(op.after).filter(|after| after.0 > 0),
            checkpoint: op.checkpoint,
            fills: op.fills,
            edit: op.is_edit,
            vouched: op.is_vouched,
            guarded: op.is_guarded,
        };
        op.blob.as_ref().map(|blob| Self::blob(blob)).into_iter().chain([Self::Op(op.seq, record)])
    }
}

impl StoredRecord {
    pub fn object(self, size: u64) -> ObjectRef {
        ObjectRef { key: self.key, size, etag: self.etag, version_id: self.version_id, sha256: None }
    }
}

impl OpRecord {
    pub fn op(&self, seq: Seq, blob: Option<&Arc<Blob>>, now: Instant) -> Op {
        let class = match (self.class, self.special) {
            (ClassRecord::Data, _) => Class::Data,
            (ClassRecord::Live, _) => Class::Live,
            (ClassRecord::Snapshot, _) => Class::Snapshot,
            (ClassRecord::Marker, false) => Class::Marker,
            (ClassRecord::Marker, true) => Class::Pointer,
            (ClassRecord::Link, _) => Class::Link,
            (ClassRecord::Directory, false) => Class::Directory,
            (ClassRecord::Directory, true) => Class::Placed,
            (ClassRecord::Kept, _) => Class::Kept,
        };
        let unnamed = if self.overwrites { Base::Unknown } else { Base::Absent };
        Op {
            first: self.first,
            unsent: self.first,
            mtime: SystemTime::UNIX_EPOCH + Duration::from_nanos(self.mtime_ns),
            base: self.etag.clone().map_or(unnamed, Base::Version),
            // Its upload may have ended just before the crash.
            was_tried: true,
            was_removed: self.withdrawn,
            follows: self.follows.as_deref().map(Into::into),
            after: self.after.unwrap_or_default(),
            checkpoint: self.checkpoint,
            fills: self.fills,
            is_edit: self.edit,
            is_vouched: self.vouched,
            is_guarded: self.guarded,
            ..Op::new(seq, self.key.as_str().into(), class, blob, now)
        }
    }
}

/// What a journal says.
#[derive(Debug, Default)]
pub struct Replayed {
    pub head: Head,
    /// Every data file that a record has named.
    pub named_files: BTreeSet<u64>,
    pub drafts: BTreeMap<u64, DraftRecord>,
    pub blobs: BTreeMap<u64, BlobRecord>,
    pub ops: BTreeMap<Seq, OpRecord>,
    pub multiparts: BTreeMap<u64, Multipart>,
    pub noted: BTreeSet<String>,
    /// Where the last good frame ends.
    pub len: u64,
    /// Bytes follow it.
    pub torn: bool,
}

impl Replayed {
    /// Whether `record` would change nothing.
    pub fn has(&self, record: &Record) -> bool {
        match record {
            Record::Blob(id, blob) => self.blobs.get(id) == Some(blob),
            Record::Op(seq, op) => self.ops.get(seq) == Some(op),
            Record::Multipart(id, upload) => self.multiparts.get(id) == Some(upload),
            _ => false,
        }
    }

    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Head(head) => self.head = head,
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
            Record::Cancelled(_) => {}
            Record::Multipart(id, upload) => drop(self.multiparts.insert(id, upload)),
            Record::MultipartEnded(id) => drop(self.multiparts.remove(&id)),
            Record::Noted(dirs) => self.noted = dirs,
        }
    }
}
