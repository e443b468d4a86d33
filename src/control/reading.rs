//! The calls behind `prefetch` and `evict`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};

use super::{Call, Host, Reporter};
use crate::handover::{Handover, Table, Tag};
use crate::read::{
    EvictRequest, Evicted, PrefetchPlan, PrefetchProgress, PrefetchRequest, Prefetching, Shard,
};

/// The background prefetches, as JSON, each under a random number.
const PREFETCHES: Table<u64, String> = Table::new(Tag::Prefetches);

/// Files and directories in one mount.
#[derive(Serialize, Deserialize)]
pub struct Selection {
    pub mount: usize,
    pub paths: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Prefetch {
    pub selections: Vec<Selection>,
    pub pin: bool,
    pub shard: Option<Shard>,
    /// Answer as soon as the work has started.
    pub background: bool,
}

impl Call for Prefetch {
    const NAME: &str = "prefetch";
    type Progress = PrefetchProgress;
    type Reply = PrefetchProgress;

    fn concerns(&self) -> Option<Vec<usize>> {
        Some(self.selections.iter().map(|selection| selection.mount).collect())
    }

    async fn answer(
        self,
        host: &Host,
        progress: &Reporter<PrefetchProgress>,
    ) -> anyhow::Result<PrefetchProgress> {
        let (found_files, request) =
            (AtomicU64::new(0), self.background.then(|| serde_json::to_string(&self)));
        let found = || PrefetchProgress { files: found_files.load(Relaxed), ..PrefetchProgress::default() };
        let jobs = progress.during(self.start(host, &found_files), found).await?;
        let total = || {
            let mut total = PrefetchProgress::default();
            jobs.iter().for_each(|job| total += job.progress());
            total
        };
        let Some(request) = request.transpose()? else {
            progress.during(try_join_all(jobs.iter().map(|job| job.finished())), total).await?;
            return Ok(total());
        };
        let (reply, number) = (total(), fastrand::u64(..));
        host.handover.put(PREFETCHES, &number, &request);
        tokio::spawn(see_through(host.handover.clone(), number, jobs));
        Ok(reply)
    }
}

impl Prefetch {
    async fn start(self, host: &Host, found_files: &AtomicU64) -> anyhow::Result<Vec<Prefetching>> {
        let mut plans = Vec::new();
        for selection in self.selections {
            let request = PrefetchRequest { paths: selection.paths, pin: self.pin, shard: self.shard };
            plans.push(host.fs(selection.mount)?.prefetcher().plan(request, found_files).await?);
        }
        PrefetchPlan::ensure_room(&plans)?;
        Ok(plans.into_iter().map(PrefetchPlan::start).collect())
    }
}

/// A job logs its own failure.
async fn see_through(handover: Handover, number: u64, jobs: Vec<Prefetching>) {
    join_all(jobs.iter().map(Prefetching::finished)).await;
    handover.remove(PREFETCHES, &number);
}

/// Starts again those that the last server had in the background. What it had cached is skipped.
pub fn resume_prefetches(host: &Arc<Host>) -> anyhow::Result<()> {
    for (number, request) in host.handover.take(PREFETCHES)? {
        let (host, request) = (host.clone(), serde_json::from_str::<Prefetch>(&request)?);
        tokio::spawn(async move {
            let jobs = request.start(&host, &AtomicU64::new(0)).await;
            let jobs = jobs.inspect_err(|error| tracing::warn!("cannot resume a prefetch: {error:#}"));
            see_through(host.handover.clone(), number, jobs.unwrap_or_default()).await;
        });
    }
    Ok(())
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evict {
    pub selections: Vec<Selection>,
    pub unpin: bool,
}

impl Call for Evict {
    const NAME: &str = "evict";
    type Progress = ();
    type Reply = Evicted;

    fn concerns(&self) -> Option<Vec<usize>> {
        Some(self.selections.iter().map(|selection| selection.mount).collect())
    }

    async fn answer(self, host: &Host, _: &Reporter<()>) -> anyhow::Result<Evicted> {
        let mut total = Evicted::default();
        for selection in self.selections {
            let prefetcher = host.fs(selection.mount)?.prefetcher();
            total += prefetcher.evict(EvictRequest { paths: selection.paths, unpin: self.unpin }).await?;
        }
        Ok(total)
    }
}
