//! `fsync`: to the spool's drive, and with `fsync=remote` to the store.

use super::{Fs, HandleId, Result};
use crate::config::Fsync;
use crate::index::NodeId;
use crate::write::Then;

impl Fs {
    pub async fn fsync(&self, id: HandleId) -> Result<()> {
        let Some(writer) = &self.writer else { return Ok(()) };
        let handle = self.handle(id)?;
        let is_remote = self.options.fsync == Fsync::Remote;
        if is_remote {
            let _turn = handle.node.turn.lock().await;
            // A handle that syncs was not closed, and would otherwise wait for its own release.
            self.unflush(&mut handle.node.state.lock(), id);
            self.snapshot_draft(&handle.node, false).await?;
        }
        let (path, draft, blob) = {
            let state = handle.node.state.lock();
            (state.path.clone(), state.draft.as_ref().map(|draft| draft.file.clone()), state.blob.clone())
        };
        writer.check_standing()?;
        writer.sync_file(draft, blob).await?;
        match path.filter(|_| is_remote) {
            Some(path) => Ok(writer.debts().sync(&path, Then::KeepLease).await?),
            None => Ok(()),
        }
    }

    pub async fn fsync_dir(&self, id: NodeId) -> Result<()> {
        let Some(writer) = &self.writer else { return Ok(()) };
        writer.check_standing()?;
        writer.sync_closed().await?;
        let path = self.tree.lock().path_of(id);
        match path.ok().filter(|_| self.options.fsync == Fsync::Remote) {
            Some(path) => {
                self.save_times(writer);
                Ok(writer.debts().sync(&path, Then::KeepLease).await?)
            }
            None => Ok(()),
        }
    }
}
