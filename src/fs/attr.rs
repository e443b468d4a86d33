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

pub struct AttrChange {
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<SystemTime>,
    pub mtime: Option<SystemTime>,
    /// The program named no time.
    pub is_mtime_now: bool,
}

pub struct Space {
    pub used_bytes: u64,
    /// What can be written without waiting for an upload.
    pub free_bytes: u64,
    pub files: u64,
}

/// A write moves both times, but only the mtime records it. The result must not vary with how the daemon holds the
/// file, or with the clock: `tar` takes a new ctime for a concurrent writer.
pub fn shown_ctime(ctime: SystemTime, mtime: SystemTime) -> SystemTime {
    if mtime > ctime && mtime <= SystemTime::now() { mtime } else { ctime }
}

pub fn node_attr(node: &Node) -> Result<Attr> {
    let state = node.state();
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
        ctime: shown_ctime(state.ctime, mtime),
        owner: state.owner,
        is_linked: state.path.is_some(),
    })
}
