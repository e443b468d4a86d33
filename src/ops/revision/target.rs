//! Writing the objects of a claimed revision.
//!
//! Every write is conditional on what the listing showed, so one that is still in flight from a
//! run that lost its claim fails rather than replacing the winner's object.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail};
use bytes::Bytes;
use futures_util::TryFutureExt;
use md5::{Digest as _, Md5};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::base::Base;
use super::claim::{Claim, Vacancy};
use super::{Progress, Request, some_of, stored};
use crate::config::{Location, Options};
use crate::manifest::{Chunks, Digest, File};
use crate::metrics::Counter;
use crate::origin::s3::{PutOptions, Store};
use crate::origin::{Listed, ObjectRef, Origin, StoreError};

const WRITE_TRIES: usize = 4;
/// A file up to this size is read once, into memory.
pub const IN_MEMORY_BYTES: u64 = 8 << 20;

pub type Hashes = (Digest, Option<Chunks>);

/// How an object got into the revision.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// An earlier run left it.
    Found,
    Copied,
    Uploaded,
}

pub struct Target {
    pub store: Store,
    pub claim: Claim,
    /// What the prefix held just before it was claimed, sorted by key.
    pub listing: Vec<Listed>,
    pub base: Base,
    pub retain_until: Option<SystemTime>,
    pub progress: Arc<Progress>,
    /// Directory markers are not counted as files.
    pub files: Counter,
    pub uploaded_files: Counter,
    pub uploaded_bytes: Counter,
    pub copied_files: Counter,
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
            base: Base::default(),
            retain_until: None,
            progress: progress.clone(),
            files: Counter::new(),
            uploaded_files: Counter::new(),
            uploaded_bytes: Counter::new(),
            copied_files: Counter::new(),
            failed: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Claims `location` for `publish`, if it holds nothing but paths that `source` has.
    pub async fn for_publishing(
        location: &Location,
        (source, has): (&str, impl Fn(&str) -> bool),
        options: &Options,
        request: &Request,
        progress: &Arc<Progress>,
    ) -> anyhow::Result<Self> {
        let retain_until =
            request.lock.map(|lock| SystemTime::now().checked_add(lock).context("--lock is too long"));
        let retain_until = retain_until.transpose()?;
        let store = Store::at(location, options).await?;
        let base = match &request.base {
            Some(base) => progress
                .unless_stopped(Base::load(&store, base, location))
                .await
                .with_context(|| format!("--base {base}"))?,
            None => Base::default(),
        };
        let vacancy = progress.unless_stopped(Vacancy::find(location, options, progress)).await?;
        let listing = progress.unless_stopped(store.list_all(&location.prefix).err_into()).await?;
        stored::refuse_if_owed(&listing, location)?;
        let paths = stored::data(&listing, &location.prefix).map(|(path, _)| path);
        if let Some(names) = some_of(paths.filter(|path| !path.ends_with('/') && !has(path))) {
            bail!("{location} holds objects that {source} lacks: {names}; delete them, or use a new prefix");
        }
        let claim = vacancy.claim("publish", &request.inputs).await?;
        progress.enter("publishing");
        Ok(Self { retain_until, base, ..Self::new(store, claim, listing, progress) })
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

    /// Whether it is worth hashing a file first, to learn if it has to be uploaded.
    pub fn may_have(&self, key: &str, size: u64) -> bool {
        self.candidate(key, size).is_some() || self.base.has_size(size)
    }

    /// Makes `key` hold the content with this hash without an upload, if that can be done. `etag` is the one that an
    /// upload would get.
    pub async fn obtain(
        &self,
        key: &str,
        (size, sha256): (u64, Digest),
        etag: impl FnOnce() -> String,
    ) -> anyhow::Result<Option<(ObjectRef, Way)>> {
        if let Some(listed) = self.candidate(key, size)
            && let Some(object) = self.reuse(listed, &etag(), sha256).await?
        {
            return Ok(Some((object, Way::Found)));
        }
        let Some(source) = self.base.object(size, sha256) else { return Ok(None) };
        if self.failed.is_cancelled() {
            bail!(StoreError::Cancelled);
        }
        // Few stores take a condition on a copy, so the fresh claim is all that keeps a rival's object safe.
        self.claim.ensure_fresh().await?;
        let object = match self.store.copy(&source, key, &()).await {
            Err(error) if !error.is_unreachable() => {
                tracing::info!("uploading what the store will not copy: {error}");
                return Ok(None);
            }
            copied => copied?,
        };
        if let Some(until) = self.retain_until {
            self.store.retain(&object, until).await?;
        }
        Ok(Some((object, Way::Copied)))
    }

    /// Counts a file that is in place, and returns its entry.
    pub fn entry(&self, path: &str, (sha256, chunks): Hashes, (object, way): (ObjectRef, Way)) -> File {
        let ObjectRef { size, etag, version_id, .. } = object;
        let file = File { path: path.into(), size, sha256, etag, version_id, chunks, ..File::default() };
        if way == Way::Uploaded && !file.is_directory() {
            self.uploaded_files.add(1);
            self.uploaded_bytes.add(size);
        }
        self.copied_files.add((way == Way::Copied).into());
        file
    }

    /// Parts that a killed run left behind are billed. Not every store or key may list them.
    pub async fn abort_left_uploads(&self, key: &str) -> anyhow::Result<()> {
        if self.claim.resumed {
            for upload in self.store.list_uploads(key).await.unwrap_or_default() {
                if upload.key == key {
                    self.store.abort_upload(key, &upload.id).await?;
                }
            }
        }
        Ok(())
    }

    /// Makes `path` hold `bytes`.
    pub async fn put(&self, path: &str, bytes: Bytes, sha256: Digest) -> anyhow::Result<(ObjectRef, Way)> {
        let key = self.key(path);
        let etag = || hex::encode(Md5::digest(&bytes));
        if let Some(obtained) = self.obtain(&key, (bytes.len() as u64, sha256), etag).await? {
            return Ok(obtained);
        }
        let put = |options| {
            let (key, bytes) = (&key, bytes.clone());
            async move { self.store.put(key, bytes, &options).await }
        };
        Ok((self.write(&key, put).await?, Way::Uploaded))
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
    async fn reuse(&self, listed: &Listed, etag: &str, sha256: Digest) -> anyhow::Result<Option<ObjectRef>> {
        let is_right = listed.etag.eq_ignore_ascii_case(etag)
            || stored::sha256(&self.store.origin(), &listed.object(), drop).await? == sha256;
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
            match upload(PutOptions { condition, retain_until: self.retain_until, ..PutOptions::default() })
                .await
            {
                Err(StoreError::Conflict { .. }) => {
                    etag = self.store.stat(key).await?.map(|listed| listed.etag);
                    // Renew after reading the ETag. If the claim is still ours then, the object can't be a
                    // successor's.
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
