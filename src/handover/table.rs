//! The tables of the log, and batches of changes to them.
//!
//! A change is `key length, value length, key, value`, with lengths of 32 bits. A key begins with its table's tag,
//! and the rest is encoded by postcard.

use std::io;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// In place of a value's length.
const REMOVED: u32 = u32::MAX;
/// A batch that was once large gives its memory back.
const KEPT_CAPACITY: usize = 16 << 10;

/// One for each table. The module that owns a table declares its types.
#[derive(Clone, Copy, Debug)]
pub enum Tag {
    // The daemon.
    Plan,
    Began,
    MountPoints,
    Figures,
    Prefetches,
    // A kernel mount.
    Stage,
    Init,
    Source,
    FastPath,
    // Its index.
    Arenas,
    Heads,
    Loose,
    Relisted,
    Answers,
    Changes,
    Parts,
    Archives,
    KeptPlain,
    Notices,
    // Its names and open files.
    Nodes,
    Slots,
    Aliases,
    Times,
    TimesHead,
    Handles,
    Readers,
    Streams,
    Watches,
    Done,
    // Its writer.
    Spool,
    Blobs,
    JournalFiles,
    Unwritten,
    Revoked,
    Succession,
    Peers,
    Supplements,
    Aside,
    // Since version 2. A new tag goes last, so that the others keep their numbers.
    Attributes,
    UnsavedAttributes,
    NoticedTimes,
    Followed,
}

pub struct Table<K, V>(Tag, PhantomData<fn(K, V)>);

impl<K, V> Clone for Table<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Table<K, V> {}

impl<K, V> Table<K, V> {
    pub const fn new(tag: Tag) -> Self {
        Self(tag, PhantomData)
    }

    pub(super) fn tag(self) -> u8 {
        self.0 as u8
    }
}

impl<K: DeserializeOwned, V: DeserializeOwned> Table<K, V> {
    pub(super) fn decode(self, key: &[u8], value: &[u8]) -> io::Result<(K, V)> {
        let row = postcard::from_bytes(key).and_then(|key| Ok((key, postcard::from_bytes(value)?)));
        row.map_err(|error| io::Error::other(format!("cannot read the last server's {:?}: {error}", self.0)))
    }
}

/// Changes that take effect together.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    failure: Option<postcard::Error>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn put<K: Serialize, V: Serialize>(&mut self, table: Table<K, V>, key: &K, value: &V) {
        self.add(table.tag(), key, Some(value));
    }

    pub fn remove<K: Serialize, V>(&mut self, table: Table<K, V>, key: &K) {
        self.add(table.tag(), key, None::<&()>);
    }

    /// Puts or removes.
    pub fn set<K: Serialize, V: Serialize>(&mut self, table: Table<K, V>, key: &K, value: Option<&V>) {
        self.add(table.tag(), key, value);
    }

    fn add(&mut self, tag: u8, key: &impl Serialize, value: Option<&impl Serialize>) {
        let start = self.bytes.len();
        self.bytes.extend([0; 8]);
        self.bytes.push(tag);
        let lengths = [1 + self.encode(key), value.map_or(REMOVED, |value| self.encode(value))];
        self.bytes[start..][..8].copy_from_slice(lengths.map(u32::to_ne_bytes).as_flattened());
    }

    /// Returns how many bytes it added.
    fn encode(&mut self, value: &impl Serialize) -> u32 {
        let start = self.bytes.len();
        if let Err(error) = postcard::to_io(value, &mut self.bytes) {
            self.failure = Some(error);
        }
        (self.bytes.len() - start) as u32
    }

    pub(super) fn bytes(&self) -> io::Result<&[u8]> {
        self.failure.clone().map_or(Ok(&self.bytes), |error| Err(io::Error::other(error)))
    }

    pub(super) fn take_from(&mut self, other: &mut Self) {
        self.bytes.extend_from_slice(&other.bytes);
        other.clear();
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_CAPACITY);
    }
}

/// One change in a batch's bytes.
pub(super) struct Change<'a> {
    pub key: &'a [u8],
    pub is_removal: bool,
    /// All of it, as it was encoded.
    pub bytes: &'a [u8],
}

impl<'a> Change<'a> {
    /// Takes the first one off `batch`.
    pub fn next(batch: &mut &'a [u8]) -> Option<Self> {
        let (key_len, rest) = batch.split_first_chunk()?;
        let (key_len, value_len) = (u32::from_ne_bytes(*key_len), u32::from_ne_bytes(*rest.first_chunk()?));
        let is_removal = value_len == REMOVED;
        let bytes =
            batch.split_off(..8 + key_len as usize + if is_removal { 0 } else { value_len as usize })?;
        Some(Self { key: &bytes[8..][..key_len as usize], is_removal, bytes })
    }

    pub fn value(&self) -> &'a [u8] {
        &self.bytes[8 + self.key.len()..]
    }
}
