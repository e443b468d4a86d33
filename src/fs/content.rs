//! Reading and changing the bytes of files.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use super::node::Node;
use super::tree::Child;
use super::{Fs, FsError, HandleId, Result};
use crate::config::Consistency;
use crate::index::{Kind, NodeId};
use crate::read::{ReadError, Target};
use crate::write::{Source, SpoolFile};

/// S3's limit for one object.
const MOST_BYTES: u64 = 5 << 40;

/// Where a file's bytes are just now.
pub(super) enum Whereabouts {
    Inline(Bytes),
    /// So many bytes from the start of this file.
    Local(Arc<File>, u64),
    Stored(Target),
}

impl From<Source> for Whereabouts {
    fn from(source: Source) -> Self {
        match source {
            Source::Inline(bytes) => Self::Inline(bytes),
            Source::Local(file, len) => Self::Local(file, len),
            Source::Stored(object, node) => Self::Stored(node.map_or(Target::Object(object), Target::Listed)),
        }
    }
}

impl Fs {
    fn whereabouts(&self, id: NodeId) -> Result<Whereabouts> {
        Ok(match self.child(id)? {
            Child::Listed(entry) if entry.kind == Kind::Dir => return Err(FsError::IsADirectory),
            Child::Listed(_) => Whereabouts::Stored(Target::Listed(id)),
            Child::Resting(file) => Whereabouts::Stored(Target::Object(file.object(&self.location.prefix))),
            Child::Node(node) => {
                let state = node.state.lock();
                match (&state.draft, &state.blob) {
                    (Some(draft), _) => {
                        Whereabouts::Local(draft.file.open_to_read()?, draft.file.look()?.0.len)
                    }
                    (None, Some(blob)) => blob.source()?.into(),
                    (None, None) => Whereabouts::Inline(Bytes::new()),
                }
            }
        })
    }

    /// Passes the bytes to `reply` if they are on this node. Otherwise call [`Self::read`].
    pub fn try_read(&self, id: NodeId, offset: u64, len: usize, reply: impl FnOnce(&[u8])) -> Option<()> {
        match self.whereabouts(id).ok()? {
            Whereabouts::Stored(target) => self.reader.try_read(&target, offset, len, reply),
            Whereabouts::Local(file, end) => {
                read_local(&file, end, offset, len).ok().map(|bytes| reply(&bytes))
            }
            Whereabouts::Inline(_) => None,
        }
    }

    /// Short only at the end of the file.
    pub async fn read(&self, id: NodeId, offset: u64, len: usize) -> Result<Bytes> {
        loop {
            let target = match self.whereabouts(id)? {
                Whereabouts::Stored(target) => target,
                Whereabouts::Local(file, end) => return Ok(read_local(&file, end, offset, len)?.into()),
                Whereabouts::Inline(bytes) => {
                    let start = bytes.len().min(offset.try_into().unwrap_or(usize::MAX));
                    return Ok(bytes.slice(start..bytes.len().min(start.saturating_add(len))));
                }
            };
            let result = self.reader.read(&target, offset, len).await;
            if let Err(ReadError::Replaced { .. }) = result {
                // Our own rename may have moved the bytes while we were asking for them.
                if !matches!(self.whereabouts(id)?, Whereabouts::Stored(now) if now == target) {
                    continue;
                }
                let path = self.tree.lock().path_of(id);
                if let (Ok(path), Consistency::Ttl | Consistency::Open) = (path, self.options.consistency) {
                    self.invalidate(&path);
                }
            }
            return Ok(result?);
        }
    }

    pub async fn readlink(&self, id: NodeId) -> Result<Bytes> {
        self.read(id, 0, libc::PATH_MAX as usize - 1).await
    }

    /// Writes if that takes no waiting. Otherwise call [`Self::write`].
    pub fn try_write(&self, id: HandleId, offset: u64, data: &[u8], by_mapping: bool) -> Option<()> {
        let (handle, writer) = (self.handle(id).ok()?, self.writer.as_ref()?);
        let _turn = handle.node.turn.try_lock().ok()?;
        let file =
            handle.node.state.lock().draft.as_ref().filter(|draft| offset >= draft.floor)?.file.clone();
        let growth = end_of(offset, data.len() as u64).ok()?.saturating_sub(file.counted_bytes());
        (growth == 0 || writer.room().left() >= growth).then_some(())?;
        self.write_draft(&handle.node, &file, offset, data, (!by_mapping).then_some(id)).ok()
    }

    pub async fn write(&self, id: HandleId, offset: u64, data: Vec<u8>, by_mapping: bool) -> Result<()> {
        let (handle, writer) = (self.handle(id)?, self.writer()?);
        let end = end_of(offset, data.len() as u64)?;
        let _turn = handle.node.turn.lock().await;
        let file = self.make_writable(&handle.node, offset, u64::MAX).await?;
        writer.room().wait_for(end.saturating_sub(file.counted_bytes())).await?;
        let write = || self.write_draft(&handle.node, &file, offset, &data, (!by_mapping).then_some(id));
        // Filling a hole takes room without growing the file, and others share the drive.
        for _ in 0..100 {
            match write() {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    writer.room().wait_for(data.len() as u64).await?
                }
                result => return Ok(result?),
            }
        }
        Ok(write()?)
    }

    fn write_draft(
        &self,
        node: &Node,
        file: &SpoolFile,
        offset: u64,
        data: &[u8],
        by: Option<HandleId>,
    ) -> io::Result<()> {
        file.open_to_write()?.write_all_at(data, offset)?;
        file.count(file.counted_bytes().max(offset + data.len() as u64));
        let state = &mut *node.state.lock();
        state.draft.iter_mut().for_each(|draft| draft.is_dirty = true);
        match (by, &self.writer) {
            // A handle that writes was not closed, whatever flushed it.
            (Some(id), _) => self.unflush(state, id),
            // The end of a mapping writes its pages back, and the release follows with no flush of its own.
            (None, Some(writer)) if !state.flushed.is_empty() => {
                writer.change(|change| change.flush(file.id))
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// The caller has the node's turn, and ends the draft if there is no writer.
    pub(super) async fn truncate(&self, node: &Arc<Node>, size: u64) -> Result<()> {
        end_of(size, 0)?;
        let len = super::attr::node_attr(node)?.size;
        if size == len && size > 0 {
            return Ok(());
        }
        if self.options.spool_size.is_some() {
            self.writer()?.room().wait_for(size.saturating_sub(len)).await?;
        }
        let file = self.make_writable(node, size.min(len), size).await?;
        file.open_to_write()?.set_len(size)?;
        file.count(size);
        node.state
            .lock()
            .draft
            .iter_mut()
            .for_each(|draft| (draft.is_dirty, draft.is_edit) = (true, draft.is_edit && size > 0));
        Ok(())
    }

    /// `flags` are those of fallocate(2).
    pub async fn fallocate(&self, id: HandleId, offset: u64, len: u64, flags: i32) -> Result<()> {
        use nix::fcntl::{FallocateFlags, fallocate};
        let (handle, flags) = (self.handle(id)?, FallocateFlags::from_bits_retain(flags));
        let end = end_of(offset, len)?;
        let _turn = handle.node.turn.lock().await;
        let zeroes =
            flags.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE);
        let file = self.make_writable(&handle.node, if zeroes { offset } else { u64::MAX }, u64::MAX).await?;
        if !flags.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE) {
            self.writer()?.room().wait_for(end.saturating_sub(file.look()?.0.len).min(len)).await?;
        }
        handle.node.state.lock().draft.iter_mut().for_each(|draft| draft.is_dirty = true);
        fallocate(file.open_to_write()?, flags, offset as i64, len as i64).map_err(io::Error::from)?;
        Ok(file.look().map(drop)?)
    }
}

fn end_of(offset: u64, len: u64) -> Result<u64> {
    offset.checked_add(len).filter(|&end| end <= MOST_BYTES).ok_or(FsError::TooLarge)
}

fn read_local(file: &File, end: u64, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; end.saturating_sub(offset).min(len as u64) as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}
