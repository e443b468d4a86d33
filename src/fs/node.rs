//! The heap state of one open or changed file, symlink or directory.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::namespace::record::Unrecorded;
use super::open::HandleId;
use crate::config::Options;
use crate::index::{Kind, NodeId};
use crate::origin::Attributes;
use crate::write::{Blob, Cause, Change, Need, Place, Publication, Site, SpoolFile};

pub struct Node {
    pub id: NodeId,
    pub kind: Kind,
    /// Held by whoever opens the file, changes its content or ends its draft.
    pub turn: tokio::sync::Mutex<()>,
    state: Mutex<NodeState>,
    pub draft_ended: tokio::sync::Notify,
}

impl Node {
    pub fn new(id: NodeId, kind: Kind, state: NodeState) -> Arc<Self> {
        let (turn, draft_ended) = Default::default();
        Arc::new(Self { id, kind, turn, state: Mutex::new(state), draft_ended })
    }

    pub fn state(&self) -> impl Deref<Target = NodeState> {
        self.state.lock()
    }

    /// The state changes only under the tree's lock, which has `unrecorded`.
    pub fn edit(&self, unrecorded: &Unrecorded) -> MutexGuard<'_, NodeState> {
        unrecorded.nodes.borrow_mut().push(self.id);
        self.state.lock()
    }

    /// HOT. Its draft has been written. Returns whether a handle seems closed.
    pub fn mark_dirty(&self) -> bool {
        let state = &mut *self.state.lock();
        state.draft.iter_mut().for_each(|draft| draft.is_dirty = true);
        !state.flushed.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
}

pub struct NodeState {
    /// Absent once it is unlinked.
    pub path: Option<String>,
    pub owner: Owner,
    pub mtime: SystemTime,
    pub atime: Option<SystemTime>,
    pub ctime: SystemTime,
    /// The last closed version; for a directory, its marker. A new file has none yet.
    pub blob: Option<Arc<Blob>>,
    /// What the store has, or is owed, under this name. It differs from `blob` for a new file that was
    /// renamed over another: the old object stays until the new one is closed.
    pub published: Option<(Kind, Arc<Blob>)>,
    pub draft: Option<Draft>,
    /// Set while passthrough handles are open. The kernel then allows no other kind of handle or file.
    pub backed: Option<Backed>,
    pub plain_handles: u32,
    pub writers: u32,
    /// Writers that seem closed, but are not released.
    pub flushed: Vec<HandleId>,
    /// What was known of the directories above it when it was last changed or opened for writing.
    pub site: Site,
    /// Keeps an unlinked file readable through its plain handles.
    pub need: Option<Need>,
    /// Writes have gone around the kernel's page cache.
    pub has_stale_pages: bool,
    /// When this mount made the directory. It was empty then, so the store need not be asked about older entries.
    pub made_at: Option<Instant>,
    pub has_marker: bool,
}

/// The spool file that takes a file's writes.
pub struct Draft {
    pub file: Arc<SpoolFile>,
    /// The id that its inode is getting in [`SpoolFile::hand_over`].
    pub successor: Option<u64>,
    /// Closed versions share the bytes below this, so those must not change.
    pub floor: u64,
    /// Changed since the last snapshot. Always true while `is_direct`.
    pub is_dirty: bool,
    /// The kernel writes the file itself, by passthrough.
    pub is_direct: bool,
    /// A mapping may be writing it, also after the last release.
    pub is_mappable: bool,
    /// It began with what the name held, so it must not replace another writer's version.
    pub is_edit: bool,
    pub snapshot_at: Instant,
}

pub struct Backed {
    /// From [`super::Kernel::register_backing`].
    pub backing: u32,
    /// Absent for a file of the cache.
    pub file: Option<Arc<SpoolFile>>,
    pub handles: u32,
}

impl Draft {
    pub fn new(file: Arc<SpoolFile>, floor: u64) -> Self {
        Self {
            file,
            successor: None,
            floor,
            is_dirty: true,
            is_direct: false,
            is_mappable: false,
            is_edit: false,
            snapshot_at: Instant::now(),
        }
    }
}

impl NodeState {
    pub fn new(path: &str, mtime: SystemTime, owner: Owner) -> Self {
        Self {
            path: Some(path.to_owned()),
            owner,
            mtime,
            atime: None,
            ctime: mtime,
            blob: None,
            published: None,
            draft: None,
            backed: None,
            plain_handles: 0,
            writers: 0,
            flushed: Vec::new(),
            site: Site::default(),
            need: None,
            has_stale_pages: false,
            made_at: None,
            has_marker: false,
        }
    }

    /// For something that the store has or is owed.
    pub fn closed(path: &str, kind: Kind, blob: Arc<Blob>, mtime: SystemTime, owner: Owner) -> Self {
        Self { blob: Some(blob.clone()), published: Some((kind, blob)), ..Self::new(path, mtime, owner) }
    }

    pub fn closed_len(&self) -> u64 {
        self.blob.as_ref().map_or(0, |blob| blob.len())
    }

    /// Owes the store `blob` under this name, in place of what was there.
    pub fn publish(&mut self, change: &mut Change, kind: Kind, place: Place, cause: Cause) {
        let (Some(path), Some(blob)) = (&self.path, &self.blob) else { return };
        let old = self.published.replace((kind, blob.clone()));
        let replaces = old.as_ref().filter(|(old_kind, _)| *old_kind == kind).map(|(_, old)| old);
        if let Some((old_kind, old)) = old.as_ref().filter(|(old_kind, _)| *old_kind != kind) {
            change.delete(path, *old_kind, old, self.site);
        }
        change.put(Publication {
            path,
            kind,
            blob,
            mtime: self.mtime,
            replaces,
            site: self.site,
            cause,
            place,
        });
        old.iter().filter(|(_, old)| !Arc::ptr_eq(old, blob)).for_each(|(_, old)| change.forget(old));
    }

    /// Takes the name away. Returns what the store has or is owed under it.
    pub fn orphan(&mut self, change: &mut Change) -> Option<(Kind, Arc<Blob>)> {
        self.path = None;
        self.ctime = SystemTime::now();
        self.need = self.blob.as_ref().filter(|_| self.plain_handles > 0).map(Blob::need);
        if let Some(draft) = &self.draft {
            change.drop_draft(draft.file.id);
        }
        self.published.take()
    }
}

impl Owner {
    /// The owner and mode of something that has no stored attributes.
    pub fn by_default(options: &Options, kind: Kind) -> Self {
        let mode = match kind {
            Kind::File => options.file_mode,
            Kind::Dir => options.dir_mode,
            Kind::Symlink => 0o777,
        };
        Self { uid: options.uid, gid: options.gid, mode }
    }

    /// Applies stored attributes. Anyone who can write the bucket can store a mode, so setuid and a file's setgid are
    /// dropped.
    pub fn with(self, attributes: Attributes, kind: Kind) -> Self {
        let mode = match kind {
            Kind::File => attributes.mode.map(|mode| mode & 0o1777),
            Kind::Dir => attributes.mode.map(|mode| mode & 0o7777),
            Kind::Symlink => None,
        };
        let mode = match (mode.unwrap_or(self.mode), attributes.executable.filter(|_| kind == Kind::File)) {
            (mode, Some(true)) if mode & 0o111 == 0 => mode | (mode & 0o444) >> 2,
            (mode, Some(false)) => mode & !0o111,
            (mode, _) => mode,
        };
        Self { uid: attributes.uid.unwrap_or(self.uid), gid: attributes.gid.unwrap_or(self.gid), mode }
    }
}
