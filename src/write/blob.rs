//! The bytes of one closed version of a file, wherever they are just now.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::journal::{BlobRecord, SpooledRecord};
use super::spool_file::{SpoolFile, Stamp};
use crate::handover::{Handover, Table, Tag};
use crate::index::NodeId;
use crate::origin::ObjectRef;

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// The blobs that the mount's nodes refer to, by id.
pub(super) const BLOBS: Table<u64, SavedBlob> = Table::new(Tag::Blobs);

/// Its bytes never change. They move from the spool to the store, and between keys.
pub struct Blob {
    pub(super) id: u64,
    len: u64,
    needs: AtomicUsize,
    places: Mutex<Places>,
}

#[derive(Default)]
pub(super) struct Places {
    /// A symlink's target, or a directory marker's empty body.
    pub inline: Option<Bytes>,
    pub spooled: Option<Spooled>,
    pub stored: Option<ObjectRef>,
    /// The index's id for `stored`.
    pub node: Option<NodeId>,
    /// The handover in which its changes are recorded, once the blob is [kept](Blob::keep).
    pub kept_in: Handover,
}

/// A blob's places, locked. A change is recorded when this is dropped.
pub(super) struct Locked<'a> {
    blob: &'a Blob,
    places: MutexGuard<'a, Places>,
    has_changed: bool,
}

impl Deref for Locked<'_> {
    type Target = Places;

    fn deref(&self) -> &Places {
        &self.places
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Places {
        self.has_changed = true;
        &mut self.places
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.has_changed {
            self.kept_in.record(|batch| batch.put(BLOBS, &self.blob.id, &SavedBlob::of(self.blob.len, self)));
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedBlob {
    len: u64,
    inline: Option<Vec<u8>>,
    /// With [`Spooled::recovered`].
    spooled: Option<(SpooledRecord, bool)>,
    stored: Option<ObjectRef>,
    node: Option<NodeId>,
}

impl SavedBlob {
    fn of(len: u64, places: &Places) -> Self {
        Self {
            len,
            inline: places.inline.as_ref().map(|bytes| bytes.to_vec()),
            spooled: places.spooled.as_ref().map(|spooled| (spooled.record(), spooled.recovered)),
            stored: places.stored.clone(),
            node: places.node,
        }
    }

    /// A spool file that isn't among `files` has moved to the cache.
    pub fn resume(self, id: u64, files: &BTreeMap<u64, Arc<SpoolFile>>, handover: &Handover) -> Arc<Blob> {
        let Self { len, inline, spooled, stored, node } = self;
        let spooled = spooled.and_then(|(SpooledRecord { file, stamp, synced, crc }, recovered)| {
            Some(Spooled { file: files.get(&file)?.clone(), stamp, synced, crc, recovered })
        });
        let places = Places { inline: inline.map(Into::into), spooled, stored, node, ..Places::default() };
        let blob = Blob::restored(id, len, places);
        blob.keep(handover);
        blob
    }
}

impl From<BlobRecord> for SavedBlob {
    fn from(BlobRecord { len, inline, spooled, stored }: BlobRecord) -> Self {
        let (spooled, stored) =
            (spooled.map(|record| (record, true)), stored.map(|stored| stored.object(len)));
        Self { len, inline, spooled, stored, node: None }
    }
}

/// The blob is the start of this file; a writer may have appended more.
pub(super) struct Spooled {
    pub file: Arc<SpoolFile>,
    pub stamp: Stamp,
    pub synced: bool,
    pub crc: Option<u32>,
    /// It was recovered from a dead daemon's spool, so `crc` is checked before the upload.
    pub recovered: bool,
}

/// Where to read a blob.
pub enum Residence {
    Inline(Bytes),
    /// So many bytes from the start of this file.
    Local(Arc<File>, u64),
    Stored(ObjectRef, Option<NodeId>),
}

impl Blob {
    pub(super) fn new(len: u64, places: Places) -> Arc<Self> {
        Self::restored(NEXT_ID.fetch_add(1, SeqCst), len, places)
    }

    /// A blob with the id that a journal gives it.
    pub(super) fn restored(id: u64, len: u64, places: Places) -> Arc<Self> {
        Arc::new(Self { id, len, needs: 0.into(), places: Mutex::new(places) })
    }

    /// No new blob gets an id that a journal has used.
    pub(super) fn skip_ids(through: u64) {
        NEXT_ID.fetch_max(through.min(u64::MAX / 2) + 1, SeqCst);
    }

    pub fn inline(bytes: Bytes) -> Arc<Self> {
        Self::new(bytes.len() as u64, Places { inline: Some(bytes), ..Places::default() })
    }

    pub fn stored(object: ObjectRef, node: Option<NodeId>) -> Arc<Self> {
        Self::new(object.size, Places { stored: Some(object), node, ..Places::default() })
    }

    /// All that `file` held when `stamp` was taken.
    pub fn spooled(file: Arc<SpoolFile>, stamp: Stamp) -> Arc<Self> {
        Self::new(stamp.len, Places { spooled: Some(Spooled::new(file, stamp)), ..Places::default() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn places(&self) -> Locked<'_> {
        Locked { blob: self, places: self.places.lock(), has_changed: false }
    }

    /// Records it for the next server, for as long as it lives. Returns the id by which that finds it.
    pub fn keep(&self, handover: &Handover) -> u64 {
        let mut places = self.places();
        if !places.kept_in.is_on() {
            places.kept_in = handover.clone();
        }
        self.id
    }

    pub fn residence(&self) -> io::Result<Residence> {
        let places = self.places();
        if let Some(bytes) = &places.inline {
            return Ok(Residence::Inline(bytes.clone()));
        }
        let local = places.spooled.as_ref().map(|spooled| spooled.file.open_to_read());
        match (local, &places.stored) {
            (Some(Ok(file)), _) => Ok(Residence::Local(file, self.len)),
            (_, Some(object)) => Ok(Residence::Stored(object.clone(), places.node)),
            (Some(Err(error)), None) => Err(error),
            (None, None) => Err(io::Error::other("its bytes were lost; remove the file or write it again")),
        }
    }

    /// Blocking. For a small one that is on this node.
    pub fn local_bytes(&self) -> io::Result<Bytes> {
        match self.residence()? {
            Residence::Inline(bytes) => Ok(bytes),
            Residence::Local(file, len) => {
                let mut bytes = vec![0; len as usize];
                file.read_exact_at(&mut bytes, 0).map(|()| bytes.into())
            }
            Residence::Stored(..) => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Whether it would survive a power loss.
    pub fn is_durable(&self) -> bool {
        let places = self.places();
        places.stored.is_some() || places.spooled.as_ref().is_none_or(|spooled| spooled.synced)
    }

    pub fn object(&self) -> Option<ObjectRef> {
        self.places().stored.clone()
    }

    /// The spool file, unless it is on its way to the cache. It stays in the spool while this is held.
    pub fn spool_file(&self) -> Option<Arc<SpoolFile>> {
        self.places().spooled.as_ref().map(|spooled| spooled.file.clone()).filter(|file| file.is_home())
    }

    /// Keeps the bytes reachable, also when the key that holds them is overwritten or deleted.
    pub fn need(self: &Arc<Self>) -> Need {
        self.needs.fetch_add(1, SeqCst);
        Need(self.clone())
    }

    pub(super) fn is_needed(&self) -> bool {
        self.needs.load(SeqCst) > 0
    }

    pub(super) fn is_needed_twice(&self) -> bool {
        self.needs.load(SeqCst) > 1
    }

    /// Whether its bytes are on this node, and stay there while it is needed.
    pub(super) fn is_local(&self) -> bool {
        let places = self.places();
        places.inline.is_some() || places.spooled.as_ref().is_some_and(|spooled| spooled.file.is_home())
    }

    /// The stored object, if the blob has no spool file and nothing needs it.
    pub fn only_object(&self) -> Option<ObjectRef> {
        let places = self.places();
        places.stored.clone().filter(|_| places.spooled.is_none() && !self.is_needed())
    }

    pub(super) fn stored_as(&self, object: ObjectRef) {
        let mut places = self.places();
        if places.stored.as_ref() != Some(&object) {
            (places.stored, places.node) = (Some(object), None);
        }
    }

    /// Whether the blob is needed, and exists only under a key that passes the test.
    pub(super) fn depends_on(&self, is_key: impl Fn(&str) -> bool) -> bool {
        self.is_needed()
            && !self.is_local()
            && self.places().stored.as_ref().is_some_and(|it| is_key(&it.key))
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.places.get_mut().kept_in.remove_later(BLOBS, &self.id);
    }
}

impl Spooled {
    pub fn record(&self) -> SpooledRecord {
        SpooledRecord { file: self.file.id, stamp: self.stamp, synced: self.synced, crc: self.crc }
    }

    pub fn new(file: Arc<SpoolFile>, stamp: Stamp) -> Self {
        Self { file, stamp, synced: false, crc: None, recovered: false }
    }
}

pub struct Need(Arc<Blob>);

impl Deref for Need {
    type Target = Arc<Blob>;

    fn deref(&self) -> &Arc<Blob> {
        &self.0
    }
}

impl Drop for Need {
    fn drop(&mut self) {
        self.0.needs.fetch_sub(1, SeqCst);
    }
}
