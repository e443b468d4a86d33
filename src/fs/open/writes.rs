//! Calls that change a file through its handle, and `fsync`: to the spool's drive, and with `fsync=remote` to the store.

use std::io;
use std::sync::Arc;

use super::drafts::{Drafts, end_of};
use super::handles::Handles;
use super::{HandleId, live};
use crate::config::Fsync;
use crate::fs::Result;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::lock::Use;
use crate::fs::namespace::{Namespace, attributes, times};
use crate::index::NodeId;
use crate::write::Then;

pub struct Writes {
    mount: Arc<Mounted>,
    names: Arc<Namespace>,
    drafts: Arc<Drafts>,
    handles: Arc<Handles>,
}

impl Writes {
    pub fn new(
        mount: &Arc<Mounted>,
        names: &Arc<Namespace>,
        drafts: &Arc<Drafts>,
        handles: &Arc<Handles>,
    ) -> Arc<Self> {
        Arc::new(Self {
            mount: mount.clone(),
            names: names.clone(),
            drafts: drafts.clone(),
            handles: handles.clone(),
        })
    }

    /// Writes if that waits for nothing but the drive. Otherwise call [`Self::write`].
    pub fn try_write(&self, id: HandleId, offset: u64, data: &[u8], by_mapping: bool) -> Option<()> {
        let (handle, writer) = (self.handles.handle(id).ok()?, self.mount.writer.as_ref()?);
        let _turn = handle.node.turn.try_lock().ok()?;
        let file = handle.node.state().draft.as_ref().filter(|draft| offset >= draft.floor)?.file.clone();
        let growth = file.growth(end_of(offset, data.len() as u64).ok()?, data.len() as u64);
        (growth == 0 || writer.room().left() >= growth).then_some(())?;
        self.drafts.write_draft(&handle.node, &file, offset, data, (!by_mapping).then_some(id)).ok()?;
        writer.flush();
        Some(())
    }

    pub async fn write(&self, id: HandleId, offset: u64, data: Vec<u8>, by_mapping: bool) -> Result<()> {
        let (handle, writer) = (self.handles.handle(id)?, self.mount.writer()?);
        let end = end_of(offset, data.len() as u64)?;
        let _turn = handle.node.turn.lock().await;
        let file = self.drafts.make_writable(&handle.node, offset, u64::MAX).await?;
        writer.room().wait_for(file.growth(end, data.len() as u64)).await?;
        let write =
            || self.drafts.write_draft(&handle.node, &file, offset, &data, (!by_mapping).then_some(id));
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

    /// `flags` are those of fallocate(2).
    pub async fn fallocate(&self, id: HandleId, offset: u64, len: u64, flags: i32) -> Result<()> {
        use nix::fcntl::{FallocateFlags, fallocate};
        let (handle, flags) = (self.handles.handle(id)?, FallocateFlags::from_bits_retain(flags));
        let end = end_of(offset, len)?;
        let _turn = handle.node.turn.lock().await;
        let zeroes =
            flags.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE);
        let file =
            self.drafts.make_writable(&handle.node, if zeroes { offset } else { u64::MAX }, u64::MAX).await?;
        if !flags.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE) {
            self.mount.writer()?.room().wait_for(end.saturating_sub(file.look()?.0.len).min(len)).await?;
        }
        handle.node.mark_dirty();
        fallocate(file.open_to_write()?, flags, offset as i64, len as i64).map_err(io::Error::from)?;
        Ok(file.look().map(drop)?)
    }

    pub async fn fsync(&self, file: NodeId, id: HandleId) -> Result<()> {
        let Some(writer) = &self.mount.writer else { return Ok(()) };
        let node = Use::of(&self.names.tree, file)?;
        let is_remote = self.mount.options.fsync == Fsync::Remote;
        if is_remote {
            let _turn = node.turn.lock().await;
            // An `fsync` proves that the handle is open. If it still counted as closing, this call would wait for its
            // own release.
            {
                let tree = self.names.tree.lock();
                self.drafts.unflush(&tree, &mut tree.edit(&node), id);
            }
            live::snapshot(&self.mount, &self.names, &self.drafts, &node, false).await?;
        }
        let (path, draft, blob) = {
            let state = node.state();
            (state.path.clone(), state.draft.as_ref().map(|draft| draft.file.clone()), state.blob.clone())
        };
        writer.check_standing()?;
        writer.sync_file(draft, blob).await?;
        for segment in path.iter().flat_map(|path| attributes::save(&self.names, writer, path)) {
            writer.sync_file(None, Some(segment)).await?;
        }
        match path.filter(|_| is_remote) {
            Some(path) => Ok(self.names.sync(writer, &path, Then::KeepLease).await?),
            None => Ok(()),
        }
    }

    pub async fn fsync_dir(&self, id: NodeId) -> Result<()> {
        let Some(writer) = &self.mount.writer else { return Ok(()) };
        writer.check_standing()?;
        let path = self.names.tree.lock().path_of(id);
        path.iter().for_each(|path| drop(attributes::save(&self.names, writer, path)));
        writer.sync_closed().await?;
        match path.ok().filter(|_| self.mount.options.fsync == Fsync::Remote) {
            Some(path) => {
                times::save(&self.names, writer);
                Ok(self.names.sync(writer, &path, Then::KeepLease).await?)
            }
            None => Ok(()),
        }
    }
}
