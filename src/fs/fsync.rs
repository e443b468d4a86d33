//! `fsync`: to the spool's drive, and with `fsync=remote` to the store.

use super::{Fs, HandleId, Result};
use crate::config::Fsync;
use crate::index::NodeId;

impl Fs {
    pub async fn fsync(&self, id: HandleId) -> Result<()> {
        let Some(ledger) = &self.ledger else { return Ok(()) };
        let handle = self.handle(id)?;
        let is_remote = self.options.fsync == Fsync::Remote;
        if is_remote {
            let _turn = handle.node.turn.lock().await;
            // A handle that syncs was not closed, and would otherwise wait for its own release.
            self.unflush(&mut handle.node.state.lock(), |flushed| flushed.handle == id);
            self.snapshot_draft(&handle.node, false).await?;
        }
        let (path, draft, blob) = {
            let state = &mut *handle.node.state.lock();
            state.draft.iter_mut().for_each(|draft| draft.was_fsynced = true);
            (state.path.clone(), state.draft.as_ref().map(|draft| draft.file.clone()), state.blob.clone())
        };
        let sync = ledger.blocking(move |ledger| {
            draft.map_or(Ok(()), |file| file.open_to_read()?.sync_all())?;
            ledger.sync_blobs(blob.as_slice())
        });
        sync.await?;
        match path.filter(|_| is_remote) {
            Some(path) => Ok(ledger.sync(&path).await?),
            None => Ok(()),
        }
    }

    pub async fn fsync_dir(&self, id: NodeId) -> Result<()> {
        let Some(ledger) = &self.ledger else { return Ok(()) };
        ledger.blocking(|ledger| ledger.sync_all()).await?;
        let path = self.tree.lock().path_of(id);
        match path.ok().filter(|_| self.options.fsync == Fsync::Remote) {
            Some(path) => Ok(self.sync(&path).await?),
            None => Ok(()),
        }
    }
}
