//! What `stat`, `chmod`, `chown`, `utimens` and `statfs` ask and answer.

use std::time::SystemTime;

use super::Result;
use super::node::{Node, Owner};
use crate::index::{Kind, NodeId};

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

pub fn node_attr(node: &Node) -> Result<Attr> {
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
