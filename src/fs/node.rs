//! The heap state of one open or changed file, symlink or directory.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use super::Backing;
use super::open::HandleId;
use crate::config::Options;
use crate::index::{Kind, NodeId};
use crate::write::{Blob, Cause, Change, Need, Place, Publication, Site, SpoolFile};

pub struct Node {
    pub id: NodeId,
    pub kind: Kind,
    /// Held by whoever opens the file, changes its content or ends its draft.
    pub turn: tokio::sync::Mutex<()>,
    pub state: Mutex<NodeState>,
    pub draft_ended: tokio::sync::Notify,
}

#[derive(Clone, Copy)]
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
    /// What was around its name when that was last changed or opened for writing.
    pub site: Site,
    /// Keeps an unlinked file readable through its plain handles.
    pub need: Option<Need>,
    /// Writes have gone around the kernel's page cache.
    pub has_stale_pages: bool,
    /// For a directory that we made: when. Until then nothing was in it, so the store need not be asked.
    pub made_at: Option<Instant>,
    pub has_marker: bool,
}

/// The spool file that takes a file's writes.
pub struct Draft {
    pub file: Arc<SpoolFile>,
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
    pub backing: Arc<dyn Backing>,
    /// Absent for a file of the cache.
    pub file: Option<Arc<SpoolFile>>,
    pub handles: u32,
}

impl Draft {
    pub fn new(file: Arc<SpoolFile>, floor: u64) -> Self {
        Self {
            file,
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
    /// The store keeps no owner or mode, so whatever comes from there has these.
    pub fn by_default(options: &Options, kind: Kind) -> Self {
        let mode = match kind {
            Kind::File => options.file_mode,
            Kind::Dir => options.dir_mode,
            Kind::Symlink => 0o777,
        };
        Self { uid: options.uid, gid: options.gid, mode }
    }
}
