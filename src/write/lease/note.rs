//! A lease as the bucket holds it: `.warmfs/owed/ID.json`.
//!
//! Fields may be added, since older readers skip those that they don't know.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::origin::HIDDEN_DIR;
use crate::path::{is_within, split};
use crate::write::op::Seq;
use crate::write::plan::Hidden;

pub const FORMAT: u64 = 1;

pub fn notes_dir() -> String {
    format!("{HIDDEN_DIR}/owed/")
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    pub format: u64,
    pub host: String,
    /// Rises with every write by its holder.
    pub beat: u64,
    /// The holder's last change when the note was composed.
    pub clock: Seq,
    /// Directories that are not whole in the store.
    pub checkpoints: BTreeSet<String>,
    /// By directory: a marker that proves it whole if it exists.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unless: BTreeMap<String, String>,
    /// Only with `writers=many`.
    pub files: Vec<OwedFile>,
    /// Only with `writers=many`: directories with a stored marker that the holder is going to withdraw.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub replacing: BTreeSet<String>,
    /// Only with `writers=many`: directories where the holder is in the middle of overwriting files.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub saving: BTreeSet<String>,
    /// This is the lease's first write, and the holder may not have received the store's answer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_first: bool,
    /// Set by a mount that found the holder silent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked: Option<Revoked>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Revoked {
    /// A successor may be reading what is there. The holder may only add to it.
    Mounted,
    /// A successor is writing. The holder must keep out of every checkpoint.
    Writing,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OwedFile {
    /// With a trailing `/`, any file directly in that directory.
    pub path: String,
    /// When it was closed; absent while it is open.
    pub closed: Option<Seq>,
    pub marker: bool,
    /// It waits only for the directory's marker to be withdrawn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub staged: bool,
    /// It has failed, or a failure holds it back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stuck: bool,
    /// Another node's missing file holds it back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}

impl Note {
    pub fn encode(&self) -> bytes::Bytes {
        serde_json::to_vec(self).unwrap_or_default().into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(bytes).ok().filter(|note| note.format == FORMAT)
    }

    pub fn is_empty(&self) -> bool {
        self.checkpoints.is_empty() && self.files.is_empty()
    }

    pub fn hidden(&self) -> Hidden {
        self.checkpoints.iter().map(|dir| (dir.clone(), self.unless.get(dir).cloned())).collect()
    }

    pub fn hide(&mut self, dirs: Hidden) {
        self.checkpoints = dirs.keys().cloned().collect();
        self.unless = dirs.into_iter().filter_map(|(dir, marker)| Some((dir, marker?))).collect();
    }

    /// The directories that its holder was writing.
    pub fn dirs(&self) -> BTreeSet<String> {
        let files = self.files.iter().map(|file| split(&file.path).0);
        let outside = files.filter(|dir| !self.checkpoints.iter().any(|it| is_within(dir, it)));
        outside.map(str::to_owned).chain(self.checkpoints.iter().cloned()).collect()
    }

    /// The note as it should be after revoking at `level`. At `Writing`, only the directories that are still `hidden`
    /// stay. `None` means that the note can be deleted: its holder knows that it had one, and takes its absence as
    /// the revocation.
    pub fn revoke(&self, level: Revoked, is_hidden: impl Fn(&str) -> bool) -> Option<Self> {
        let mut note = Self { revoked: self.revoked.max(Some(level)), ..self.clone() };
        if level == Revoked::Writing {
            note.hide(self.hidden().into_iter().filter(|(dir, _)| is_hidden(dir)).collect());
            (note.files, note.replacing, note.saving) = Default::default();
        }
        Some(note).filter(|note| level == Revoked::Mounted || note.is_first || !note.is_empty())
    }
}
