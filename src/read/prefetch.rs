//! `prefetch` and `evict`: work on the files that a user names.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::sync::SetOnce;
use tokio_util::sync::DropGuard;

use super::content::length;
use super::tasks::blocking;
use super::warm::{Purpose, Warmer, Warming};
use super::{
    EvictRequest, Evicted, PrefetchError, PrefetchProgress, PrefetchRequest, ReadError, cached, plan,
};
use crate::cache::{Cache, Item};
use crate::config::Consistency;
use crate::index::{Entry, Index, IndexError, Kind, NodeId, Walk};

/// A directory's files are handled so many at a time, however many it has.
pub(super) const BATCH_FILES: usize = 2048;
const LOOKUPS_AT_ONCE: usize = 64;

#[derive(Clone)]
pub struct Prefetcher {
    warming: Arc<Warming>,
    has_drive: bool,
    consistency: Consistency,
}

/// A prefetch that has been sized and not yet started.
pub struct PrefetchPlan {
    prefetcher: Prefetcher,
    roots: Arc<[Entry]>,
    since: Option<Instant>,
    purpose: Purpose,
    totals: PrefetchProgress,
    /// What it adds to the cache's pinned bytes or must fit beside them.
    needed_bytes: u64,
}

/// A running prefetch. Dropping it stops the work; what was fetched stays cached.
pub struct Prefetching {
    progress: Arc<Mutex<PrefetchProgress>>,
    outcome: Arc<SetOnce<Result<(), PrefetchError>>>,
    _stop: DropGuard,
}

impl Prefetcher {
    pub(super) fn new(warming: Arc<Warming>, has_drive: bool, consistency: Consistency) -> Self {
        Self { warming, has_drive, consistency }
    }

    /// Finds the files, refuses a set that cannot stay resident, and starts fetching.
    /// `prefetch=all` is a request for the path `""`.
    pub async fn prefetch(&self, request: PrefetchRequest) -> Result<Prefetching, PrefetchError> {
        let plan = self.plan(request, &AtomicU64::new(0)).await?;
        PrefetchPlan::ensure_room(std::slice::from_ref(&plan))?;
        Ok(plan.start())
    }

    /// `found_files` rises meanwhile.
    pub async fn plan(
        &self,
        request: PrefetchRequest,
        found_files: &AtomicU64,
    ) -> Result<PrefetchPlan, PrefetchError> {
        if request.pin && !self.has_drive {
            return Err(PrefetchError::NoDrive);
        }
        let since = self.since();
        let roots = self.find(request.paths, since, found_files).await?;
        let named_files = roots.iter().filter(|root| root.kind != Kind::Dir).count() as u64;
        let (mut totals, mut needed_bytes) = (PrefetchProgress::default(), 0);
        let mut files = Files::new(&self.warming.index, &roots, since);
        let has_pins = self.warming.cache.status().pinned_bytes > 0;
        while let Some(batch) = files.next().await? {
            for file in batch {
                tokio::task::consume_budget().await;
                let Some(parts) = plan::share(&self.warming.index, &file, request.shard) else { continue };
                let bytes = parts.iter().map(length).sum();
                totals += PrefetchProgress { files: 1, bytes, ..PrefetchProgress::default() };
                found_files.fetch_add(u64::from(totals.files > named_files), Relaxed);
                let item = self.item_of(&file).filter(|_| has_pins);
                if !match item {
                    Some(item) => cached::is_pinned(&self.warming.cache, item).await,
                    None => false,
                } {
                    needed_bytes += Cache::footprint(bytes);
                }
            }
        }
        let purpose = Purpose::Requested { pin: request.pin, shard: request.shard };
        Ok(PrefetchPlan { prefetcher: self.clone(), roots, since, purpose, totals, needed_bytes })
    }

    pub async fn evict(&self, request: EvictRequest) -> Result<Evicted, PrefetchError> {
        let since = self.since();
        let mut files = Files::new(
            &self.warming.index,
            &self.find(request.paths, since, &AtomicU64::new(0)).await?,
            since,
        );
        let mut evicted = Evicted::default();
        while let Some(batch) = files.next().await? {
            let prefetcher = self.clone();
            let evict_batch = move || {
                let items =
                    batch.iter().filter(|file| file.size > 0).filter_map(|file| prefetcher.item_of(file));
                items.for_each(|item| evicted += prefetcher.evict_item(&item, request.unpin));
                evicted
            };
            evicted = blocking(evict_batch).await?;
        }
        Ok(evicted)
    }

    fn evict_item(&self, item: &Item, unpin: bool) -> Evicted {
        let bytes = cached::bytes(&self.warming.cache, item);
        if unpin {
            self.warming.cache.set_pinned(item, false);
        }
        self.warming.cache.evict(item);
        match (bytes, cached::bytes(&self.warming.cache, item)) {
            (0, _) => Evicted::default(),
            (_, 0) => Evicted { files: 1, bytes, files_kept: 0 },
            _ => Evicted { files_kept: 1, ..Evicted::default() },
        }
    }

    /// Outside a snapshot, a command acts on what the store holds when it is given.
    fn since(&self) -> Option<Instant> {
        (self.consistency != Consistency::Snapshot).then(Instant::now)
    }

    fn item_of(&self, file: &Entry) -> Option<Item> {
        self.warming.contents.listed(file.id).map(|content| content.entry)
    }

    /// The files and directories at `paths`, in order, without those that another of them includes.
    async fn find(
        &self,
        paths: Vec<String>,
        since: Option<Instant>,
        found_files: &AtomicU64,
    ) -> Result<Arc<[Entry]>, PrefetchError> {
        let resolve = |path: String| async move {
            tokio::task::consume_budget().await;
            let index = &self.warming.index;
            match index.resolve(&path, since).await {
                // An archive is cached as one file.
                Ok(Some(entry)) => {
                    Ok(index.archive_of(entry.id).and_then(|id| index.plain_entry(id)).unwrap_or(entry))
                }
                Ok(None) | Err(IndexError::NotADirectory | IndexError::BadName(_)) => {
                    Err(PrefetchError::NotFound(path))
                }
                Err(error) => Err(error.into()),
            }
        };
        let mut found = stream::iter(paths).map(resolve).buffered(LOOKUPS_AT_ONCE);
        let (mut roots, mut ids) = (Vec::new(), FxHashSet::default());
        while let Some(entry) = found.next().await.transpose()? {
            found_files.fetch_add(u64::from(entry.kind == Kind::File), Relaxed);
            roots.extend((entry.kind != Kind::Symlink && ids.insert(entry.id)).then_some(entry));
        }
        if roots.iter().any(|root| root.kind == Kind::Dir) {
            let up = |id: &NodeId| self.warming.index.parent(*id).filter(|_| *id != NodeId::ROOT);
            roots.retain(|root| !std::iter::successors(up(&root.id), up).any(|dir| ids.contains(&dir)));
        }
        Ok(roots.into())
    }
}

impl PrefetchPlan {
    /// Fails unless the plans, which share one cache, can all stay resident.
    pub fn ensure_room(plans: &[Self]) -> Result<(), PrefetchError> {
        let needed_bytes = plans.iter().map(|plan| plan.needed_bytes).sum();
        match plans.first().map(|plan| plan.prefetcher.warming.cache.room()) {
            Some(room_bytes) if needed_bytes > room_bytes => {
                Err(PrefetchError::TooLarge { needed_bytes, room_bytes })
            }
            _ => Ok(()),
        }
    }

    pub fn start(self) -> Prefetching {
        let (progress, outcome) = (Arc::new(Mutex::new(self.totals)), Arc::new(SetOnce::new()));
        let warming = &self.prefetcher.warming;
        let stop = warming.tasks.stop_token();
        let mut warmer = Warmer::new(warming.clone(), self.purpose, progress.clone());
        let mut files = Files::new(&warming.index, &self.roots, self.since);
        let work = stop.clone().run_until_cancelled_owned(async move {
            while let Some(batch) = files.next().await? {
                warmer.warm(batch).await?;
            }
            warmer.finish().await
        });
        let answer = outcome.clone();
        tokio::spawn(async move {
            let ended =
                work.await.map(|ended| ended.inspect_err(|error| tracing::warn!("prefetch failed: {error}")));
            _ = answer.set(ended.unwrap_or(Err(ReadError::Closed.into())));
        });
        Prefetching { progress, outcome, _stop: stop.drop_guard() }
    }
}

impl Prefetching {
    pub fn progress(&self) -> PrefetchProgress {
        *self.progress.lock()
    }

    /// Waits for the end. Cancel-safe, so it can race a progress timer.
    pub async fn finished(&self) -> Result<PrefetchProgress, PrefetchError> {
        self.outcome.wait().await.clone().map(|()| self.progress())
    }
}

/// The files at and below some roots, in order. Named files that follow each other come as one batch, so
/// that however they are shuffled, each stripe of a pack is read once.
struct Files {
    index: Arc<Index>,
    roots: Arc<[Entry]>,
    since: Option<Instant>,
    position: usize,
    walk: Option<Walk>,
}

impl Files {
    fn new(index: &Arc<Index>, roots: &Arc<[Entry]>, since: Option<Instant>) -> Self {
        Self { index: index.clone(), roots: roots.clone(), since, position: 0, walk: None }
    }

    async fn next(&mut self) -> Result<Option<Vec<Entry>>, IndexError> {
        loop {
            if let Some(walk) = &mut self.walk
                && let Some(batch) = next_batch(walk).await?
            {
                return Ok(Some(batch));
            }
            self.walk = None;
            let rest = &self.roots[self.position..];
            let Some(first) = rest.first() else { return Ok(None) };
            if first.kind == Kind::Dir {
                self.walk = Some(self.index.files_under(first.id, self.since));
                self.position += 1;
                continue;
            }
            let named: Vec<_> = rest.iter().copied().take_while(|root| root.kind != Kind::Dir).collect();
            self.position += named.len();
            return Ok(Some(named));
        }
    }
}

pub(super) async fn next_batch(walk: &mut Walk) -> Result<Option<Vec<Entry>>, IndexError> {
    let mut batch = Vec::new();
    while batch.len() < BATCH_FILES
        && let Some(file) = walk.next().await?
    {
        batch.push(file);
    }
    Ok(Some(batch).filter(|batch| !batch.is_empty()))
}
