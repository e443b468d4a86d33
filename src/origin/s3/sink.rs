//! The sink for S3. An upload in parts that is not completed yet is what stages an object.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::{PutOptions, Store, part_size};
use crate::origin::sink::Body;
use crate::origin::{
    Condition, Fence, HIDDEN_DIR, Input, ObjectRef, Origin, Result, Sink, Staged, Staging, StoreError, Watch,
};

#[derive(Clone)]
pub struct S3Sink {
    store: Store,
    prefix: String,
    honours_conditions: Arc<OnceCell<bool>>,
    keeps_trailing_slash: Arc<OnceCell<bool>>,
}

impl S3Sink {
    /// Sends no request. What the store can do is probed below `prefix` when it first matters.
    pub fn new(store: Store, prefix: &str) -> Self {
        let (honours_conditions, keeps_trailing_slash) = Default::default();
        Self { store, prefix: prefix.to_owned(), honours_conditions, keeps_trailing_slash }
    }

    /// Where a trailing slash would be dropped, a hidden object keeps a directory in being.
    async fn stored_key(&self, key: &str) -> Result<String> {
        let probe = || self.store.keeps_trailing_slash(&self.prefix);
        Ok(match key.ends_with('/') && !*self.keeps_trailing_slash.get_or_try_init(probe).await? {
            true => format!("{key}{HIDDEN_DIR}/dir"),
            false => key.to_owned(),
        })
    }

    /// The condition to send with a write.
    async fn condition(&self, key: &str, fence: &Fence) -> Result<Condition> {
        if fence.condition != Condition::None && self.probe().await? {
            return Ok(fence.condition.clone());
        }
        self.check(key, fence).await.map(|()| Condition::None)
    }

    /// Stands in for a condition, but another writer can still come between this and the write.
    async fn check(&self, key: &str, fence: &Fence) -> Result<()> {
        let expected = match &fence.condition {
            Condition::IfAbsent if fence.is_strict => None,
            Condition::IfMatch(etag) if fence.is_strict => Some(etag),
            _ => return Ok(()),
        };
        match self.store.stat(key).await?.as_ref().map(|listed| &listed.etag) == expected {
            true => Ok(()),
            false => Err(StoreError::Conflict { key: key.to_owned() }),
        }
    }

    async fn options(&self, key: &str, condition: Condition, watch: &dyn Watch) -> Result<PutOptions> {
        let labels = if watch.is_edit() { self.store.labels(key).await? } else { Default::default() };
        Ok(PutOptions { condition, retain_until: None, labels })
    }

    async fn write(&self, staged: &Staged, condition: Condition, watch: &dyn Watch) -> Result<ObjectRef> {
        let (store, key) = (&self.store, &staged.key);
        match &staged.body {
            Body::Sent(_) => store.complete(staged.sent()?, &condition, watch).await,
            Body::Unsent(Input::Bytes(bytes)) => {
                store.put(key, bytes.clone(), &self.options(key, condition, watch).await?).await
            }
            Body::Unsent(Input::File(file, len)) => {
                store
                    .upload(key, file.clone(), *len, &self.options(key, condition, watch).await?, watch)
                    .await
            }
            Body::Unsent(Input::Object(from)) => store.copy(from, key, watch).await,
        }
    }
}

#[async_trait]
impl Sink for S3Sink {
    async fn probe(&self) -> Result<bool> {
        self.honours_conditions.get_or_try_init(|| self.store.honours_conditions(&self.prefix)).await.copied()
    }

    async fn stage(&self, key: &str, input: Input, staging: Staging, watch: &dyn Watch) -> Result<Staged> {
        let key = self.stored_key(key).await?;
        let is_due = |len| len > 0 && staging == Staging::Always;
        let body = match input {
            Input::File(file, len) if is_due(len) || part_size(len).is_some() => Body::Sent(Box::new(
                self.store
                    .stage_file(&key, &file, len, &self.options(&key, Condition::None, watch).await?, watch)
                    .await?,
            )),
            Input::Object(from) if is_due(from.size) => {
                Body::Sent(Box::new(self.store.stage_copy(&from, &key, watch).await?))
            }
            input => Body::Unsent(input),
        };
        Ok(Staged { key, body })
    }

    async fn commit(&self, staged: &Staged, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef> {
        let commit = async {
            let condition = self.condition(&staged.key, fence).await?;
            let is_conditional = condition != Condition::None;
            match self.write(staged, condition, watch).await {
                // A store that has conditions for a PUT may lack them for an upload in parts.
                Err(StoreError::Refused { status: 501, .. }) if is_conditional => {
                    self.check(&staged.key, fence).await?;
                    self.write(staged, Condition::None, watch).await
                }
                outcome => outcome,
            }
        };
        fence.guard(commit).await
    }

    async fn copy(&self, from: &ObjectRef, key: &str, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef> {
        let copy = async {
            self.check(key, fence).await?;
            self.store.copy(from, key, watch).await
        };
        fence.guard(copy).await
    }

    fn impatient(&self, timeout: Duration) -> Arc<dyn Sink> {
        Arc::new(Self { store: self.store.impatient(timeout), ..self.clone() })
    }

    async fn delete(&self, key: &str, fence: &Fence) -> Result<()> {
        fence.guard(async { self.store.delete(&self.stored_key(key).await?).await }).await
    }

    async fn open_uploads(&self, prefix: &str) -> Result<Vec<(String, String)>> {
        let mut uploads = self.store.list_uploads(prefix).await?;
        if uploads.is_empty() && !prefix.is_empty() {
            // MinIO lists none by a prefix. Without one it lists those of all its buckets.
            for upload in self.store.list_uploads("").await.unwrap_or_default() {
                let is_here = upload.key.starts_with(prefix)
                    && self.store.list_uploads(&upload.key).await?.iter().any(|it| it.id == upload.id);
                uploads.extend(is_here.then_some(upload));
            }
        }
        Ok(uploads.into_iter().map(|upload| (upload.key, upload.id)).collect())
    }

    async fn abort(
        &self,
        key: &str,
        id: Option<&str>,
        in_use: &(dyn for<'a> Fn(&'a str) -> bool + Sync),
    ) -> Result<()> {
        if let Some(id) = id {
            return self.store.abort_upload(key, id).await;
        }
        let uploads = match self.store.list_uploads(key).await {
            // Without the permission to list them there is nothing more to try.
            Err(StoreError::Denied { .. } | StoreError::Refused { .. }) => return Ok(()),
            uploads => uploads?,
        };
        for upload in uploads.iter().filter(|upload| upload.key == key) {
            if !in_use(&upload.id) && !self.store.has_parts(key, &upload.id).await? {
                self.store.abort_upload(key, &upload.id).await?;
            }
        }
        Ok(())
    }
}
