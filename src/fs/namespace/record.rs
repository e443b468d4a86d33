//! The tree as the next server finds it. All that was changed under one hold of its lock is recorded as one.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::resting::SavedResting;
use crate::fs::node::{Backed, Draft, NodeState, Owner};
use crate::fs::{CallId, HandleId};
use crate::handover::{Batch, Handover, Moment, Table, Tag, Time};
use crate::index::{Kind, NodeId};
use crate::write::{Blob, Remains, Site};

pub const NODES: Table<NodeId, SavedNode> = Table::new(Tag::Nodes);
/// By path.
pub const SLOTS: Table<String, SavedSlot> = Table::new(Tag::Slots);
/// The real path and the shown one of each.
pub const ALIASES: Table<(), Vec<(String, String)>> = Table::new(Tag::Aliases);
/// The open files that the tree only counts.
pub const READERS: Table<HandleId, NodeId> = Table::new(Tag::Readers);
/// The calls that have taken effect and may not have been answered, each with its node.
pub const DONE: Table<CallId, NodeId> = Table::new(Tag::Done);

/// What has changed since the lock was taken.
#[derive(Default)]
pub struct Unrecorded {
    pub nodes: RefCell<Vec<NodeId>>,
    pub paths: Vec<String>,
    pub batch: Batch,
    pub has_told_writer: Cell<bool>,
    /// Backing files to close after this batch is committed. Until then the handover still refers to them.
    pub spent_backings: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub enum SavedSlot {
    Hidden,
    Node { id: NodeId, is_placed: bool },
    Resting(SavedResting),
}

/// Without the counts of handles, which follow from those.
#[derive(Serialize, Deserialize)]
pub struct SavedNode {
    pub kind: Kind,
    pub is_kept: bool,
    path: Option<String>,
    owner: Owner,
    mtime: Time,
    atime: Option<Time>,
    ctime: Time,
    blob: Option<u64>,
    published: Option<(Kind, u64)>,
    draft: Option<SavedDraft>,
    backed: Option<(u32, Option<u64>)>,
    flushed: Vec<HandleId>,
    site: Site,
    need: Option<u64>,
    has_stale_pages: bool,
    made_at: Option<Moment>,
    has_marker: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedDraft {
    file: u64,
    successor: Option<u64>,
    floor: u64,
    is_direct: bool,
    is_mappable: bool,
    is_edit: bool,
    snapshot_at: Moment,
}

impl SavedNode {
    /// Also has its blobs recorded.
    pub fn of(kind: Kind, is_kept: bool, state: &NodeState, handover: &Handover) -> Self {
        let draft =
            |&Draft { ref file, successor, floor, is_direct, is_mappable, is_edit, snapshot_at, .. }| {
                let (file, snapshot_at) = (file.id, snapshot_at.into());
                SavedDraft { file, successor, floor, is_direct, is_mappable, is_edit, snapshot_at }
            };
        Self {
            kind,
            is_kept,
            path: state.path.clone(),
            owner: state.owner,
            mtime: state.mtime.into(),
            atime: state.atime.map(Into::into),
            ctime: state.ctime.into(),
            blob: state.blob.as_ref().map(|blob| blob.keep(handover)),
            published: state.published.as_ref().map(|(kind, blob)| (*kind, blob.keep(handover))),
            draft: state.draft.as_ref().map(draft),
            backed: state.backed.as_ref().map(|it| (it.backing, it.file.as_ref().map(|file| file.id))),
            flushed: state.flushed.clone(),
            site: state.site,
            need: state.need.as_ref().map(|blob| blob.keep(handover)),
            has_stale_pages: state.has_stale_pages,
            made_at: state.made_at.map(Into::into),
            has_marker: state.has_marker,
        }
    }

    pub fn resume(self, remains: &mut Remains) -> io::Result<NodeState> {
        let draft = self.draft.map(|saved| {
            let SavedDraft { file, successor, floor, is_direct, is_mappable, is_edit, snapshot_at } = saved;
            // Writes aren't recorded, so it counts as changed.
            let changed = Draft::new(remains.file(file)?, floor);
            let snapshot_at = snapshot_at.into();
            io::Result::Ok(Draft { successor, is_direct, is_mappable, is_edit, snapshot_at, ..changed })
        });
        let backed = self.backed.map(|(backing, file)| {
            io::Result::Ok(Backed { backing, file: file.map(|id| remains.file(id)).transpose()?, handles: 0 })
        });
        let blob =
            |id: Option<u64>| -> io::Result<Option<Arc<Blob>>> { id.map(|id| remains.blob(id)).transpose() };
        Ok(NodeState {
            path: self.path,
            owner: self.owner,
            mtime: self.mtime.into(),
            atime: self.atime.map(Into::into),
            ctime: self.ctime.into(),
            blob: blob(self.blob)?,
            published: self.published.map(|it| it.0).zip(blob(self.published.map(|it| it.1))?),
            draft: draft.transpose()?,
            backed: backed.transpose()?,
            plain_handles: 0,
            writers: 0,
            flushed: self.flushed,
            site: self.site,
            need: blob(self.need)?.as_ref().map(Blob::need),
            has_stale_pages: self.has_stale_pages,
            made_at: self.made_at.map(Into::into),
            has_marker: self.has_marker,
        })
    }
}
