//! Reading a file, wherever its bytes are.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use super::following::Following;
use crate::buffer;
use crate::config::Consistency;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::Namespace;
use crate::fs::namespace::tree::Child;
use crate::fs::{FsError, Result};
use crate::index::{Kind, NodeId};
use crate::read::{ReadError, Reader, Target};
use crate::write::Residence;

/// Where a file's bytes are just now.
pub enum Whereabouts {
    Inline(Bytes),
    /// So many bytes from the start of this file.
    Local(Arc<File>, u64),
    Stored(Target),
}

impl From<Residence> for Whereabouts {
    fn from(residence: Residence) -> Self {
        match residence {
            Residence::Inline(bytes) => Self::Inline(bytes),
            Residence::Local(file, len) => Self::Local(file, len),
            Residence::Stored(object, node) => {
                Self::Stored(node.map_or(Target::Object(object), Target::Listed))
            }
        }
    }
}

/// Where the bytes are that could not be read at once.
#[derive(PartialEq)]
pub enum Unread {
    /// Reading them waits for its drive.
    InSpool,
    Elsewhere,
}

pub struct Reads {
    mount: Arc<Mounted>,
    names: Arc<Namespace>,
    reader: Arc<Reader>,
    pub following: Following,
}

impl Reads {
    pub fn new(mount: &Arc<Mounted>, names: &Arc<Namespace>, reader: Arc<Reader>) -> Arc<Self> {
        Arc::new(Self {
            mount: mount.clone(),
            names: names.clone(),
            reader,
            following: Following::new(mount, names),
        })
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub fn whereabouts(&self, id: NodeId) -> Result<Whereabouts> {
        if let Some(later) = self.following.version_of(id) {
            return Ok(Whereabouts::Stored(Target::Listed(later.id)));
        }
        Ok(match self.names.child(id)? {
            Child::Listed(entry) if entry.kind == Kind::Dir => return Err(FsError::IsADirectory),
            Child::Listed(_) => Whereabouts::Stored(Target::Listed(id)),
            Child::Resting(file) => {
                Whereabouts::Stored(Target::Object(file.object(&self.mount.location.prefix)))
            }
            Child::Node(node) => {
                let state = node.state();
                match (&state.draft, &state.blob) {
                    (Some(draft), _) => {
                        Whereabouts::Local(draft.file.open_to_read()?, draft.file.look()?.0.len)
                    }
                    (None, Some(blob)) => blob.residence()?.into(),
                    (None, None) => Whereabouts::Inline(Bytes::new()),
                }
            }
        })
    }

    /// Passes the bytes to `reply` if they are in memory. Otherwise call [`Self::read_parts`].
    pub fn try_read(
        &self,
        id: NodeId,
        offset: u64,
        len: usize,
        reply: impl FnOnce(&[IoSlice]),
    ) -> std::result::Result<(), Unread> {
        match self.whereabouts(id) {
            Ok(Whereabouts::Stored(target)) => {
                self.reader.try_read(&target, offset, len, reply).ok_or(Unread::Elsewhere)
            }
            Ok(Whereabouts::Local(..)) => Err(Unread::InSpool),
            _ => Err(Unread::Elsewhere),
        }
    }

    /// Short only at the end of the file.
    pub async fn read(&self, id: NodeId, offset: u64, len: usize) -> Result<Bytes> {
        self.read_parts(id, offset, len).await.map(buffer::join)
    }

    /// The same bytes, in as many parts as they come in.
    pub async fn read_parts(&self, id: NodeId, offset: u64, len: usize) -> Result<Vec<Bytes>> {
        loop {
            let target = match self.whereabouts(id)? {
                Whereabouts::Stored(target) => target,
                Whereabouts::Local(file, end) => {
                    return Ok(vec![read_local(&file, end, offset, len)?.into()]);
                }
                Whereabouts::Inline(bytes) => {
                    let start = bytes.len().min(offset.try_into().unwrap_or(usize::MAX));
                    return Ok(vec![bytes.slice(start..bytes.len().min(start.saturating_add(len)))]);
                }
            };
            let result = self.reader.read_parts(&target, offset, len).await;
            if let Err(ReadError::Replaced { .. }) = result {
                // Our own rename may have moved the bytes while we were asking for them.
                if !matches!(self.whereabouts(id)?, Whereabouts::Stored(now) if now == target) {
                    continue;
                }
                let path = self.names.tree.lock().path_of(id);
                if let (Ok(path), Consistency::Ttl | Consistency::Open) =
                    (path, self.mount.options.consistency)
                {
                    self.names.invalidate(&path);
                }
            }
            return Ok(result?);
        }
    }

    pub async fn readlink(&self, id: NodeId) -> Result<Bytes> {
        self.read(id, 0, libc::PATH_MAX as usize - 1).await
    }
}

fn read_local(file: &File, end: u64, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; end.saturating_sub(offset).min(len as u64) as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}
