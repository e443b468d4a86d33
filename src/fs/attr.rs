//! `stat`, `chmod`, `chown`, `utimens` and `statfs`.

use std::time::SystemTime;

use super::node::{Node, Owner};
use super::tree::{Child, Use};
use super::{Fs, Result};
use crate::index::{Entry, Kind, NodeId};

#[derive(Clone, Copy)]
pub struct Attr {
    pub id: NodeId,
    pub kind: Kind,
    pub size: u64,
    pub atime: SystemTime,
    pub mtime: SystemTime,
    pub ctime: SystemTime,
    pub owner: Owner,
    pub is_linked: bool,
}

/// Only the size ever reaches the store.
pub struct AttrChange {
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<SystemTime>,
    pub mtime: Option<SystemTime>,
}

pub struct Space {
    pub used_bytes: u64,
    /// What can be written without waiting for an upload.
    pub free_bytes: u64,
    pub files: u64,
}

impl Fs {
    pub fn getattr(&self, id: NodeId) -> Result<Attr> {
        self.attr(&self.child(id)?)
    }

    pub(super) fn child(&self, id: NodeId) -> Result<Child> {
        match self.is_index_only {
            true => self.index.entry(id).map(Child::Listed).ok_or(super::FsError::Stale),
            false => self.tree.lock().get(id),
        }
    }

    /// Takes the tree's lock.
    pub(super) fn attr(&self, child: &Child) -> Result<Attr> {
        match child {
            Child::Node(node) => node_attr(node),
            Child::Resting(file) => {
                let (owner, mtime) = (file.owner(), file.mtime());
                let ctime = file.ctime().max(mtime.min(SystemTime::now()));
                Ok(Attr {
                    id: file.id(),
                    kind: Kind::File,
                    size: file.size(),
                    atime: mtime,
                    mtime,
                    ctime,
                    owner,
                    is_linked: true,
                })
            }
            Child::Listed(entry) => Ok(self.listed_attr(entry)),
        }
    }

    fn listed_attr(&self, &Entry { id, kind, size, mtime }: &Entry) -> Attr {
        let recorded = || self.tree.lock().times.of(&self.index.path(id)?);
        let mtime = (kind == Kind::Dir).then(recorded).flatten().unwrap_or(mtime);
        let owner = Owner::by_default(&self.options, kind);
        Attr { id, kind, size, atime: mtime, mtime, ctime: mtime, owner, is_linked: true }
    }

    pub async fn setattr(&self, id: NodeId, change: AttrChange) -> Result<Attr> {
        self.writer()?;
        let node = Use::of(&self.tree, id)?;
        let _turn = node.turn.lock().await;
        if let Some(size) = change.size {
            self.truncate(&node, size).await?;
        }
        self.tree.lock().enlist(&node)?;
        {
            let state = &mut *node.state.lock();
            let Owner { uid, gid, mode } = state.owner;
            let (uid, gid, mode) =
                (change.uid.unwrap_or(uid), change.gid.unwrap_or(gid), change.mode.unwrap_or(mode));
            state.owner = Owner { uid, gid, mode };
            state.ctime = SystemTime::now();
            state.atime = change.atime.or(state.atime);
            state.mtime = change.mtime.unwrap_or(state.mtime);
            if let (Some(draft), Some(mtime)) = (&state.draft, change.mtime) {
                draft.file.open_to_read()?.set_modified(mtime)?;
            }
        }
        self.end_draft_if_closed(&node);
        node_attr(&node)
    }

    pub fn space(&self) -> Space {
        let stats = self.index.stats();
        let (spooled_bytes, free_bytes) = self.writer.as_ref().map_or((0, 0), |writer| writer.room().fill());
        Space {
            used_bytes: stats.bytes.saturating_add(spooled_bytes),
            free_bytes,
            files: stats.files + stats.dirs,
        }
    }
}

pub(super) fn node_attr(node: &Node) -> Result<Attr> {
    let state = node.state.lock();
    let (size, mtime) = match &state.draft {
        // Under passthrough only the spool file knows.
        Some(draft) => draft.file.look().map(|(stamp, mtime)| (stamp.len, mtime))?,
        None => (state.closed_len(), state.mtime),
    };
    Ok(Attr {
        id: node.id,
        kind: node.kind,
        size,
        atime: state.atime.unwrap_or(mtime),
        mtime,
        ctime: state.ctime.max(mtime.min(SystemTime::now())),
        owner: state.owner,
        is_linked: state.path.is_some(),
    })
}
