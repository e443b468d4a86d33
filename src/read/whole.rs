//! The check of a large file whose manifest has no chunk hashes.
//!
//! Under `verify=auto` the file is served as it arrives and checked once it is whole; after a mismatch every
//! read of it fails. Under `verify=require` the first read waits for a pass over the whole file. That pass
//! also hashes each chunk, so what the cache doesn't keep is checked when it is fetched again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::UnboundedReceiver;

use super::content::{Content, Proof, cut};
use super::contents::{Contents, LargeFile};
use super::fetch::{Fetcher, Route};
use super::readahead::MAX_REQUEST_BYTES;
use super::tasks::{Tasks, blocking};
use super::{ReadError, cached};
use crate::cache::{Cache, Item};
use crate::config::Verify;
use crate::manifest::FileHasher;

/// On success, the content to serve the file through.
type Verdict = SetOnce<Result<Arc<Content>, ReadError>>;

#[derive(Default)]
pub struct WholeCheck(Mutex<Option<Arc<Verdict>>>);

impl WholeCheck {
    pub fn passed(&self) -> Option<Arc<Content>> {
        self.0.lock().as_ref()?.get()?.clone().ok()
    }
}

pub struct Checker {
    cache: Arc<Cache>,
    fetcher: Arc<Fetcher>,
    tasks: Tasks,
    verify: Verify,
    /// Files that failed their check after some of them may have been served.
    condemned: Mutex<FxHashSet<Item>>,
}

impl Checker {
    pub fn new(cache: Arc<Cache>, fetcher: Arc<Fetcher>, tasks: Tasks, verify: Verify) -> Arc<Self> {
        Arc::new(Self { cache, fetcher, tasks, verify, condemned: Mutex::default() })
    }

    /// Whether all of the file is cached and has been checked, by this mount or an earlier one.
    async fn is_checked(&self, content: &Content) -> bool {
        cached::missing(&self.cache, content.entry.strict(), 0..content.size()).await.is_empty()
    }

    /// Whether the file is unchecked, and cached but for what is on its way.
    pub async fn is_due(&self, content: &Content) -> bool {
        self.fetcher.is_here_or_coming(content, 0..content.size()).await && !self.is_checked(content).await
    }

    /// Starts each file's check when the last of its units has arrived.
    pub async fn check_when_whole(
        self: Arc<Self>,
        mut arrivals: UnboundedReceiver<Arc<Content>>,
        contents: Arc<Contents>,
    ) {
        while let Some(content) = arrivals.recv().await {
            if self.is_whole(&content).await && !self.is_checked(&content).await {
                self.start_check(&contents.large(&content)).await;
            }
        }
    }

    async fn is_whole(&self, content: &Content) -> bool {
        // This runs for each unit, and a scan of the whole block map each time would be quadratic.
        let known_gap = content.known_gap.load(Relaxed);
        if !cached::missing(&self.cache, content.entry, known_gap..known_gap + 1).await.is_empty() {
            return false;
        }
        let gaps = cached::missing(&self.cache, content.entry, 0..content.size()).await;
        gaps.last().inspect(|gap| content.known_gap.store(gap.end - 1, Relaxed)).is_none()
    }

    /// Waits for the file's check, and returns what to serve it through.
    pub async fn check(self: &Arc<Self>, file: &Arc<LargeFile>) -> Result<Arc<Content>, ReadError> {
        let verdict = self.start_check(file).await;
        self.tasks.wait(verdict.wait()).await?.clone()
    }

    /// Fails for a file that failed its check.
    pub fn ensure_not_condemned(&self, content: &Content) -> Result<(), ReadError> {
        if content.is_deferred() && self.condemned.lock().contains(&content.entry) {
            return Err(ReadError::Corrupt { key: content.object.key.clone() });
        }
        Ok(())
    }

    async fn start_check(self: &Arc<Self>, file: &Arc<LargeFile>) -> Arc<Verdict> {
        let last = file.whole_check.0.lock().clone();
        let still_holds = match last.as_ref().and_then(|verdict| verdict.get()) {
            None | Some(Err(ReadError::Corrupt { .. })) => true,
            // Without chunk hashes, a pass says nothing of blocks that were fetched after it.
            Some(Ok(content)) => content.checks_units() || self.is_checked(content).await,
            Some(Err(_)) => false,
        };
        let mut current = file.whole_check.0.lock();
        let is_newer = |verdict: &&Arc<Verdict>| last.as_ref().is_none_or(|last| !Arc::ptr_eq(last, verdict));
        if let Some(verdict) = current.as_ref().filter(|verdict| still_holds || is_newer(verdict)) {
            return verdict.clone();
        }
        let verdict = current.insert(Arc::default()).clone();
        let (checker, content, answer) = (self.clone(), file.content.clone(), verdict.clone());
        self.tasks.spawn(async move { _ = answer.set(checker.judge(content).await) });
        verdict
    }

    async fn judge(self: &Arc<Self>, content: Arc<Content>) -> Result<Arc<Content>, ReadError> {
        let may_be_stale = self.cache.shared().is_some()
            || cached::missing(&self.cache, content.entry, 0..content.size()).await.first()
                != Some(&(0..content.size()));
        let mut verdict = self.hash_file(&content, Route::USUAL).await;
        // Under `auto` it is too late for a second try: readers may have had the wrong bytes.
        if matches!(verdict, Err(ReadError::Corrupt { .. })) && self.verify == Verify::Require && may_be_stale
        {
            verdict = self.hash_file(&content, Route::ORIGIN).await;
        }
        if let Err(error @ ReadError::Corrupt { .. }) = &verdict {
            tracing::error!("{error}");
            self.condemned.lock().insert(content.entry);
        }
        verdict
    }

    /// Reads the whole file, and then marks or drops the cached copy.
    async fn hash_file(
        self: &Arc<Self>,
        content: &Arc<Content>,
        route: Route,
    ) -> Result<Arc<Content>, ReadError> {
        let (entry, size) = (content.entry, content.size());
        let is_strict = self.verify == Verify::Require;
        let mut hasher = if is_strict { FileHasher::new(size) } else { FileHasher::whole_only() };
        let step = MAX_REQUEST_BYTES.max(content.unit_bytes);
        let at_once = (self.cache.fetch_budget() / 4 / step).clamp(1, 16) as usize;
        let load = |range| async move { self.fetcher.load(content, range, route, |_| {}).await };
        let mut parts = stream::iter(cut(0..size, step)).map(load).buffered(at_once);
        while let Some(units) = parts.next().await.transpose()? {
            hasher = blocking(move || {
                units.iter().for_each(|unit| hasher.update(unit));
                hasher
            })
            .await?;
        }
        let (digest, chunks) = hasher.finish();
        let is_right = matches!(content.proof, Proof::Deferred(expected) if expected == digest.0);

        self.fetcher.flights().settle(content).await;
        if !is_right {
            content.parked.retain(Vec::new());
        }
        let settle = move |cache: &Cache| {
            if is_right { cache.mark_verified(&entry, 0..size) } else { cache.discard(&entry) }
        };
        self.cache.change(entry, settle).await;
        if !is_right {
            return Err(content.mismatch());
        }
        Ok(chunks.map_or(content.clone(), |chunks| {
            let sha256 = chunks.sha256.into_iter().map(|digest| digest.0).collect();
            let proof = Proof::Chunks { chunk_bytes: chunks.size, sha256 };
            Arc::new(Content::new(
                content.object.clone(),
                content.node,
                entry,
                proof,
                self.cache.block_size(),
            ))
        }))
    }
}
