//! Aborting the multipart uploads that a crash or a failed abort left open.

use std::sync::Arc;
use std::time::Duration;

use super::Ledger;
use super::record::{Multipart, Record};
use crate::store::StoreError;

impl Ledger {
    pub(super) async fn abort_strays_often(self: Arc<Self>) {
        loop {
            if let Err(error) = self.abort_strays().await {
                tracing::warn!("cannot abort an abandoned multipart upload: {error}");
            }
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
    }

    pub(super) async fn abort_strays(&self) -> Result<(), StoreError> {
        loop {
            let Some((number, upload)) = ({
                let state = self.state.lock();
                state.stray_multiparts.last().map(|&number| (number, state.multiparts.get(&number).cloned()))
            }) else {
                return Ok(());
            };
            match upload {
                Some(Multipart { key, id: Some(id) }) => self.store.abort_upload(&key, &id).await?,
                Some(Multipart { key, id: None }) => self.abort_unnamed(&key).await?,
                None => {}
            }
            let state = &mut *self.state.lock();
            state.stray_multiparts.retain(|&stray| stray != number);
            state.multiparts.remove(&number);
            self.commit(state, vec![Record::MultipartEnded(number)]);
        }
    }

    /// No part is sent before the id is journalled, so an upload of ours whose id we never learnt has none.
    async fn abort_unnamed(&self, key: &str) -> Result<(), StoreError> {
        let uploads = match self.store.list_uploads(key).await {
            // Without the permission to list them there is nothing more to try.
            Err(StoreError::Denied { .. } | StoreError::Refused { .. }) => return Ok(()),
            uploads => uploads?,
        };
        for upload in uploads.iter().filter(|upload| upload.key == key) {
            let in_use =
                self.state.lock().multiparts.values().any(|ours| ours.id.as_ref() == Some(&upload.id));
            if !in_use && !self.store.has_parts(key, &upload.id).await? {
                self.store.abort_upload(key, &upload.id).await?;
            }
        }
        Ok(())
    }
}
