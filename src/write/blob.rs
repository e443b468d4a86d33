//! The bytes of one closed version of a file, wherever they are just now.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

use super::spool_file::{SpoolFile, Stamp};
use crate::index::NodeId;
use crate::origin::ObjectRef;

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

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
}

/// The blob is the start of this file; a writer may have appended more.
pub(super) struct Spooled {
    pub file: Arc<SpoolFile>,
    pub stamp: Stamp,
    pub synced: bool,
    pub crc: Option<u32>,
    /// It outlived a daemon, so `crc` is checked before the upload.
    pub recovered: bool,
}

/// Where to read a blob.
pub enum Source {
    Inline(Bytes),
    /// So many bytes from the start of this file.
    Local(Arc<File>, u64),
    Stored(ObjectRef, Option<NodeId>),
}

impl Blob {
    pub(super) fn new(len: u64, places: Places) -> Arc<Self> {
        Self::restored(NEXT_ID.fetch_add(1, SeqCst), len, places)
    }

    /// One that a journal knows by this id.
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

    pub(super) fn places(&self) -> MutexGuard<'_, Places> {
        self.places.lock()
    }

    pub fn source(&self) -> io::Result<Source> {
        let places = self.places();
        if let Some(bytes) = &places.inline {
            return Ok(Source::Inline(bytes.clone()));
        }
        let local = places.spooled.as_ref().map(|spooled| spooled.file.open_to_read());
        match (local, &places.stored) {
            (Some(Ok(file)), _) => Ok(Source::Local(file, self.len)),
            (_, Some(object)) => Ok(Source::Stored(object.clone(), places.node)),
            (Some(Err(error)), None) => Err(error),
            (None, None) => Err(io::Error::other("its bytes were lost; remove the file or write it again")),
        }
    }

    /// Blocking. For a small one that is on this node.
    pub fn local_bytes(&self) -> io::Result<Bytes> {
        match self.source()? {
            Source::Inline(bytes) => Ok(bytes),
            Source::Local(file, len) => {
                let mut bytes = vec![0; len as usize];
                file.read_exact_at(&mut bytes, 0).map(|()| bytes.into())
            }
            Source::Stored(..) => Err(io::ErrorKind::NotFound.into()),
        }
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

    /// The object, if that is all there is to it.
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

    /// Whether changing the object at a key would take bytes from someone who needs them.
    pub(super) fn depends_on(&self, is_key: impl Fn(&str) -> bool) -> bool {
        self.is_needed()
            && !self.is_local()
            && self.places().stored.as_ref().is_some_and(|it| is_key(&it.key))
    }
}

impl Spooled {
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
