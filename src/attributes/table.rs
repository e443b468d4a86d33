//! Rows of attributes, and how they merge. Does no I/O.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::manifest::Digest;
use crate::origin::{Attributes, ObjectRef};

/// A path below the prefix, as the first 61 bits of its SHA-256.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name(u64);

/// The version of an object that a row belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Binding(u64);

/// One attribute of one path: the path's name plus the number of the field, and the field's state.
pub type Row = (u64, State);

/// Of two states for one field, the greater wins. So rows merge to the same table in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct State {
    /// When it was set, in nanoseconds since 1970, and later than the state that its writer knew.
    pub at: u64,
    pub version: Binding,
    /// Absent once it was removed.
    pub value: Option<i64>,
}

fn hash(text: &str) -> u64 {
    u64::from_be_bytes(Digest::of(text.as_bytes()).0.as_chunks().0[0])
}

impl Name {
    pub fn of(path: &str) -> Self {
        Self::of_key(hash(path))
    }

    fn of_key(key: u64) -> Self {
        Self(key & !7)
    }

    pub fn key(self, field: usize) -> u64 {
        self.0 + field as u64
    }
}

impl Binding {
    /// For a directory, and for a file whose upload has not ended.
    pub const ANY: Self = Self(0);

    pub fn to(object: &ObjectRef) -> Self {
        Self(hash(&format!("{} {}", object.size, object.etag.as_deref().unwrap_or_default())).max(1))
    }
}

#[derive(Default)]
pub struct Table(FxHashMap<u64, State>);

impl Table {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the row's name if the row changed the table.
    pub fn merge(&mut self, (key, state): Row) -> Option<Name> {
        let is_news = self.0.get(&key).is_none_or(|known| *known < state);
        is_news.then(|| self.0.insert(key, state)).map(|_| Name::of_key(key))
    }

    pub fn states(&self, name: Name) -> [Option<State>; Attributes::FIELDS] {
        std::array::from_fn(|field| self.0.get(&name.key(field)).copied())
    }

    /// `version` is called only if the path has attributes.
    pub fn get(&self, name: Name, version: impl FnOnce() -> Binding) -> Attributes {
        let states = self.states(name).map(|state| state.filter(|state| state.value.is_some()));
        let version = states.iter().any(Option::is_some).then(version);
        let holds = |state: &State| state.version == Binding::ANY || Some(state.version) == version;
        Attributes::of_values(states.map(|state| state.filter(holds)?.value))
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.0.iter().map(|(key, state)| (*key, *state))
    }
}
