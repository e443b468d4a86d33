//! Names for what the cache holds.

use std::ops::Range;

use sha2::{Digest as _, Sha256};

use crate::origin::ObjectRef;

/// Objects up to this size are one block, whatever `block_size` is, and are kept in segments.
pub const SMALL_MAX: u64 = 1 << 20;

/// 128 bits of a SHA-256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Key(pub u128);

impl Key {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u32).to_le_bytes());
            hash.update(part);
        }
        Self::from_sha256(&hash.finalize().into())
    }

    fn from_sha256(sha256: &[u8; 32]) -> Self {
        Self(u128::from_le_bytes(std::array::from_fn(|i| sha256[i])))
    }

    pub fn short(self) -> u64 {
        self.0 as u64
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// The mounted prefix that an object was cached for. From [`super::Cache::group`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Group(pub(super) u64);

impl Group {
    pub fn of(store_identity: &str, prefix: &str) -> Self {
        Self(Key::of(&[store_identity.as_bytes(), prefix.as_bytes()]).short())
    }
}

impl std::fmt::Display for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One version of one object, as the cache knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Item {
    pub(super) key: Key,
    pub(super) size: u64,
    pub(super) group: Group,
    sha256: Option<Key>,
    strict: bool,
    /// For an item that is named by its hash: the key that it would have by its object's name.
    object_key: Option<Key>,
}

impl Item {
    /// The ETag names the version where there is one, so that what a mount wrote or read is still
    /// cached once the prefix is sealed. [`Self::strict`] ties the bytes to the manifest's hash.
    pub fn new(store_identity: &str, object: &ObjectRef, group: Group) -> Self {
        let version: &[u8] = match (&object.etag, &object.sha256) {
            (Some(etag), _) => etag.as_bytes(),
            (None, Some(sha256)) => sha256,
            (None, None) => object.version_id.as_deref().unwrap_or_default().as_bytes(),
        };
        let size = object.size;
        let key = Key::of(&[store_identity.as_bytes(), object.key.as_bytes(), version, &size.to_le_bytes()]);
        let sha256 = object.sha256.as_ref().map(Key::from_sha256);
        Self { key, size, group, sha256, strict: false, object_key: None }
    }

    /// One entry for all of a store's objects that have this SHA-256, so that the next revision finds it. Only bytes
    /// that were checked may be put there. What the disk already has under the object's own name is used where it is.
    pub fn by_hash(store_identity: &str, object: &ObjectRef, group: Group) -> Self {
        let named = Self::new(store_identity, object, group);
        let Some(sha256) = &object.sha256 else { return named };
        let key = Key::of(&[store_identity.as_bytes(), sha256, &object.size.to_le_bytes()]);
        Self { key, object_key: Some(named.key), ..named }
    }

    /// The item under its object's name, if this one is named by its hash.
    pub(super) fn as_object(&self) -> Option<Self> {
        self.object_key.map(|key| Self { key, object_key: None, ..*self })
    }

    /// The same entry, seen only where it was checked against the object's SHA-256. Inserting through
    /// this view says that the bytes were checked. No effect on an object without a SHA-256.
    pub fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_small(&self) -> bool {
        self.size <= SMALL_MAX
    }

    pub(super) fn block_at(&self, offset: u64, block_size: u64) -> Range<u64> {
        if self.is_small() {
            return 0..self.size;
        }
        let start = offset - offset % block_size;
        start.min(self.size)..start.saturating_add(block_size).min(self.size)
    }

    /// The blocks that overlap `range`, which lies within the object.
    pub(super) fn blocks(self, range: Range<u64>, block_size: u64) -> impl Iterator<Item = Range<u64>> {
        let at = move |offset| (offset < range.end).then(|| self.block_at(offset, block_size));
        std::iter::successors(at(range.start), move |block| at(block.end))
    }

    /// The hash that bytes must have been checked against, in the strict view.
    pub(super) fn proof(&self) -> Option<Key> {
        self.sha256.filter(|_| self.strict)
    }

    /// Whether this view sees bytes that were checked against `proof`.
    pub(super) fn accepts(&self, proof: Option<Key>) -> bool {
        self.proof().is_none_or(|wanted| proof == Some(wanted))
    }
}

/// Why bytes are offered to the cache, which decides what they may displace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// A reader wants them now or is about to (readahead). Kept in RAM if the disk refuses them.
    Demand,
    /// As `Demand`, but the caller keeps them in memory for that reader, so the page cache need not.
    Parked,
    /// A guess (`prefetch=auto`, a pack's other files): takes only free space and idle revisions'.
    Speculative,
    /// Asked for by name (`prefetch`, a finished upload): displaces whatever is not pinned or held.
    Requested,
    /// As `Requested`, and pins the object.
    Pinned,
}
