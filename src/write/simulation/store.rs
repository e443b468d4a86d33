//! The model store.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use crate::origin::{Condition, ObjectRef};
use crate::write::lease::Note;

/// What a file holds: the save that wrote it, and for a pointer the directory that it names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag {
    pub save: u32,
    pub target: String,
}

impl Tag {
    pub fn encode(&self) -> Bytes {
        format!("{} {}", self.save, self.target).into()
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let parts = str::from_utf8(bytes).ok().and_then(|text| text.split_once(' '));
        parts.map_or_else(Self::default, |(save, target)| Self {
            save: save.parse().unwrap(),
            target: target.into(),
        })
    }
}

#[derive(Clone, Hash)]
pub struct Object {
    pub tag: Tag,
    pub size: u64,
    pub etag: String,
}

impl Object {
    pub fn reference(&self, key: &str) -> ObjectRef {
        let etag = Some(self.etag.clone());
        ObjectRef { key: key.to_owned(), size: self.size, etag, version_id: None, sha256: None }
    }
}

#[derive(Default)]
pub struct Store {
    pub objects: BTreeMap<String, Object>,
    /// By key, each with its ETag.
    pub notes: BTreeMap<String, (String, Arc<Note>)>,
    /// Counts the writes.
    pub version: u64,
}

pub fn holds(condition: &Condition, etag: Option<&String>) -> bool {
    match condition {
        Condition::None => true,
        Condition::IfAbsent => etag.is_none(),
        Condition::IfMatch(expected) => etag == Some(expected),
    }
}

impl Store {
    fn new_etag(&mut self) -> String {
        self.version += 1;
        self.version.to_string()
    }

    pub fn put(&mut self, key: &str, tag: Tag, size: u64) -> ObjectRef {
        let object = Object { tag, size, etag: self.new_etag() };
        let reference = object.reference(key);
        self.objects.insert(key.to_owned(), object);
        reference
    }

    pub fn delete(&mut self, key: &str) {
        self.version += 1;
        self.objects.remove(key);
    }

    pub fn set_note(&mut self, key: &str, note: Option<Note>) -> String {
        let etag = self.new_etag();
        _ = match note {
            Some(note) => self.notes.insert(key.to_owned(), (etag.clone(), Arc::new(note))),
            None => self.notes.remove(key),
        };
        etag
    }

    /// Whether a mount would hide `dir` if every writer were lost now.
    pub fn hides(&self, dir: &str) -> bool {
        let is_there = |marker: &str| match marker.ends_with('/') {
            true => self.objects.contains_key(&format!("{marker}{}", super::trainer::MARKER)),
            false => self.objects.contains_key(marker),
        };
        let hides = |note: &Note| note.unless.get(dir).is_none_or(|marker| !is_there(marker));
        self.notes.values().any(|(_, note)| note.checkpoints.contains(dir) && hides(note))
    }
}
