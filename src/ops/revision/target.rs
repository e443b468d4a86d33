//! Writing the objects of a claimed revision.
//!
//! Every write is conditional on what the listing showed, so one that is still in flight from a
//! run that lost its claim fails rather than replacing the winner's object.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail};
use bytes::Bytes;
use md5::{Digest as _, Md5};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::claim::Claim;
use super::{Progress, stored};
use crate::manifest::Digest;
use crate::metrics::Counter;
use crate::origin::s3::{PutOptions, Store};
use crate::origin::{Listed, ObjectRef, Origin, StoreError};

const WRITE_TRIES: usize = 4;

pub struct Target {
    pub store: Store,
    pub claim: Claim,
    /// What the prefix held just before it was claimed, sorted by key.
    pub listing: Vec<Listed>,
    pub retain_until: Option<SystemTime>,
    pub progress: Arc<Progress>,
    /// Directory markers are not counted as files.
    pub files: Counter,
    pub uploaded_files: Counter,
    pub uploaded_bytes: Counter,
    /// Cancelled when the run has failed. Tasks are waited for, not dropped, so that they can abort
    /// their multipart uploads and none is left writing when the claim is released.
    pub failed: CancellationToken,
    pub tasks: TaskTracker,
}

impl Target {
    pub fn new(store: Store, claim: Claim, listing: Vec<Listed>, progress: &Arc<Progress>) -> Self {
        Self {
            store,
            claim,
            listing,
            retain_until: None,
            progress: progress.clone(),
            files: Counter::new(),
            uploaded_files: Counter::new(),
            uploaded_bytes: Counter::new(),
            failed: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    pub fn key(&self, path: &str) -> String {
        format!("{}{path}", self.claim.location.prefix)
    }

    /// The object at `key` before this run, if it has this size and so may be the right one.
    pub fn candidate(&self, key: &str, size: u64) -> Option<&Listed> {
        self.listed(key).filter(|listed| listed.size == size)
    }

    fn listed(&self, key: &str) -> Option<&Listed> {
        self.listing.get(stored::position(&self.listing, key)?)
    }

    /// Makes `path` hold `bytes`. Returns the object, and whether it had to be uploaded.
    pub async fn put(&self, path: &str, bytes: Bytes, sha256: Digest) -> anyhow::Result<(ObjectRef, bool)> {
        let key = self.key(path);
        if let Some(listed) = self.candidate(&key, bytes.len() as u64)
            && let Some(object) = self.reuse(listed, &hex::encode(Md5::digest(&bytes)), sha256).await?
        {
            return Ok((object, false));
        }
        let put = |options| {
            let (key, bytes) = (&key, bytes.clone());
            async move { self.store.put(key, bytes, &options).await }
        };
        Ok((self.write(&key, put).await?, true))
    }

    /// Stores a pack in the background.
    pub fn put_later(
        self: &Arc<Self>,
        path: String,
        bytes: Bytes,
        sha256: Digest,
    ) -> JoinHandle<anyhow::Result<ObjectRef>> {
        let target = self.clone();
        self.tasks.spawn(async move { Ok(target.put(&path, bytes, sha256).await?.0) })
    }

    /// Takes a listed object into the revision if it holds the right bytes. An ETag made from their
    /// MD5 shows that; other ETags show nothing either way, so then the object is read.
    pub async fn reuse(
        &self,
        listed: &Listed,
        etag: &str,
        sha256: Digest,
    ) -> anyhow::Result<Option<ObjectRef>> {
        let is_right = listed.etag.eq_ignore_ascii_case(etag)
            || stored::sha256(&self.store, &listed.object(), drop).await? == sha256;
        if !is_right {
            return Ok(None);
        }
        let object = self.version_of(listed).await?;
        if let Some(until) = self.retain_until {
            self.store.retain(&object, until).await?;
        }
        Ok(Some(object))
    }

    /// Adds the version id, which a listing lacks.
    pub async fn version_of(&self, listed: &Listed) -> anyhow::Result<ObjectRef> {
        let seen = listed.object();
        if !self.claim.versioned {
            return Ok(seen);
        }
        let now = self.store.head_version(&listed.key).await?;
        Ok(now.filter(|now| now.etag == seen.etag).ok_or(StoreError::Replaced { key: seen.key })?)
    }

    /// Runs `upload` with the right condition, again if an earlier run's write got in between.
    pub async fn write<F>(&self, key: &str, upload: impl Fn(PutOptions) -> F) -> anyhow::Result<ObjectRef>
    where
        F: Future<Output = Result<ObjectRef, StoreError>>,
    {
        let mut etag = self.listed(key).map(|listed| listed.etag.clone());
        for _ in 0..WRITE_TRIES {
            if self.failed.is_cancelled() {
                bail!(StoreError::Cancelled);
            }
            self.claim.ensure_fresh().await?;
            let condition = self.claim.condition(etag.clone());
            match upload(PutOptions { condition, retain_until: self.retain_until }).await {
                Err(StoreError::Conflict { .. }) => {
                    etag = self.store.stat(key).await?.map(|listed| listed.etag);
                    // After the look, so that what it saw can't be a successor's object.
                    self.claim.renew().await?;
                }
                Err(StoreError::Cancelled) if !self.claim.is_fresh() => {}
                Err(cause @ StoreError::Refused { .. }) if self.retain_until.is_some() => {
                    return Err(cause).context("--lock needs a bucket with Object Lock enabled");
                }
                done => return Ok(done?),
            }
        }
        bail!("something else keeps writing {key}")
    }
}
