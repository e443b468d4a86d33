//! The check of a large file whose manifest has no chunk hashes.
//!
//! Under `verify=auto` the file is served as it arrives and checked once it is whole; after a mismatch every
//! read of it fails. Under `verify=require` the first read waits for a pass over the whole file. That pass
//! also hashes each chunk, so what the cache doesn't keep is checked when it is fetched again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::fetch::Route;
use super::readahead::MAX_REQUEST_BYTES;
use super::streams::LargeFile;
use super::subject::{Proof, Subject, cut};
use super::{ReadError, Reader, blocking};
use crate::cache::Cache;
use crate::config::Verify;
use crate::manifest::FileHasher;

/// On success, the subject to serve the file through.
type Verdict = SetOnce<Result<Arc<Subject>, ReadError>>;

#[derive(Default)]
pub struct WholeCheck(Mutex<Option<Arc<Verdict>>>);

impl WholeCheck {
    pub fn passed(&self) -> Option<Arc<Subject>> {
        self.0.lock().as_ref()?.get()?.clone().ok()
    }
}

impl Reader {
    /// Whether all of the file is cached and has been checked, by this mount or an earlier one.
    pub(super) async fn is_checked(&self, subject: &Subject) -> bool {
        self.missing(subject.entry.strict(), 0..subject.size()).await.is_empty()
    }

    /// Whether the file is unchecked, and cached but for what is on its way.
    pub(super) async fn is_due_for_check(&self, subject: &Subject) -> bool {
        self.is_here_or_coming(subject, 0..subject.size()).await && !self.is_checked(subject).await
    }

    pub(super) async fn check_if_whole(self: &Arc<Self>, subject: &Subject) {
        // This runs for each unit, and a scan of the whole block map each time would be quadratic.
        let known_gap = subject.known_gap.load(Relaxed);
        if !self.missing(subject.entry, known_gap..known_gap + 1).await.is_empty() {
            return;
        }
        match self.missing(subject.entry, 0..subject.size()).await.last() {
            Some(gap) => subject.known_gap.store(gap.end - 1, Relaxed),
            None if self.is_checked(subject).await => {}
            None => _ = self.start_check(&self.large_file(&subject.target, subject.entry)).await,
        }
    }

    pub(super) async fn check_whole(
        self: &Arc<Self>,
        file: &Arc<LargeFile>,
    ) -> Result<Arc<Subject>, ReadError> {
        let verdict = self.start_check(file).await;
        self.closing.run_until_cancelled(verdict.wait()).await.ok_or(ReadError::Closed)?.clone()
    }

    /// Fails for a file that failed its check.
    pub(super) fn ensure_not_condemned(&self, subject: &Subject) -> Result<(), ReadError> {
        if subject.is_deferred() && self.condemned.lock().contains(&subject.entry) {
            return Err(ReadError::Corrupt { key: subject.target.object.key.clone() });
        }
        Ok(())
    }

    async fn start_check(self: &Arc<Self>, file: &Arc<LargeFile>) -> Arc<Verdict> {
        let last = file.whole_check.0.lock().clone();
        let still_holds = match last.as_ref().and_then(|verdict| verdict.get()) {
            None | Some(Err(ReadError::Corrupt { .. })) => true,
            // Without chunk hashes, a pass says nothing of blocks that were fetched after it.
            Some(Ok(subject)) => subject.checks_units() || self.is_checked(subject).await,
            Some(Err(_)) => false,
        };
        let mut current = file.whole_check.0.lock();
        let is_newer = |verdict: &&Arc<Verdict>| last.as_ref().is_none_or(|last| !Arc::ptr_eq(last, verdict));
        if let Some(verdict) = current.as_ref().filter(|verdict| still_holds || is_newer(verdict)) {
            return verdict.clone();
        }
        let verdict = current.insert(Arc::default()).clone();
        let (reader, subject, answer) = (self.clone(), file.subject.clone(), verdict.clone());
        self.spawn(async move { _ = answer.set(reader.judge(subject).await) });
        verdict
    }

    async fn judge(self: &Arc<Self>, subject: Arc<Subject>) -> Result<Arc<Subject>, ReadError> {
        let may_be_stale = self.cache.shared().is_some()
            || self.missing(subject.entry, 0..subject.size()).await.first() != Some(&(0..subject.size()));
        let mut verdict = self.hash_file(&subject, Route::USUAL).await;
        // Under `auto` it is too late for a second try: readers may have had the wrong bytes.
        if matches!(verdict, Err(ReadError::Corrupt { .. })) && self.verify == Verify::Require && may_be_stale
        {
            verdict = self.hash_file(&subject, Route::ORIGIN).await;
        }
        if let Err(error @ ReadError::Corrupt { .. }) = &verdict {
            tracing::error!("{error}");
            self.condemned.lock().insert(subject.entry);
        }
        verdict
    }

    /// Reads the whole file, and then marks or drops the cached copy.
    async fn hash_file(
        self: &Arc<Self>,
        subject: &Arc<Subject>,
        route: Route,
    ) -> Result<Arc<Subject>, ReadError> {
        let (entry, size) = (subject.entry, subject.size());
        let is_strict = self.verify == Verify::Require;
        let mut hasher = if is_strict { FileHasher::new(size) } else { FileHasher::whole_only() };
        let step = MAX_REQUEST_BYTES.max(subject.unit_bytes);
        let at_once = (self.cache.fetch_budget() / 4 / step).clamp(1, 16) as usize;
        let load = |range| async move { self.load(subject, range, route, |_| {}).await };
        let mut parts = stream::iter(cut(0..size, step)).map(load).buffered(at_once);
        while let Some(units) = parts.next().await.transpose()? {
            hasher = blocking(move || {
                units.iter().for_each(|unit| hasher.update(unit));
                hasher
            })
            .await?;
        }
        let (digest, chunks) = hasher.finish();
        let is_right = matches!(subject.proof, Proof::Deferred(expected) if expected == digest.0);

        self.flights.settle(subject).await;
        subject.parked.retain(|_| is_right);
        let settle = move |cache: &Cache| {
            if is_right { cache.mark_verified(&entry, 0..size) } else { cache.discard(&entry) }
        };
        self.cache.change(entry, settle).await;
        if !is_right {
            return Err(subject.mismatch());
        }
        Ok(chunks.map_or(subject.clone(), |chunks| {
            let sha256 = chunks.sha256.into_iter().map(|digest| digest.0).collect();
            let proof = Proof::Chunks { chunk_bytes: chunks.size, sha256 };
            Arc::new(Subject::new(subject.target.clone(), entry, proof, self.cache.block_size()))
        }))
    }
}
