//! The calls behind `prefetch` and `evict`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Call, Host, Reporter};
use crate::read::{EvictRequest, Evicted, PrefetchPlan, PrefetchProgress, PrefetchRequest, Shard};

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

    async fn answer(
        self,
        host: &Host,
        progress: &Reporter<PrefetchProgress>,
    ) -> anyhow::Result<PrefetchProgress> {
        let found_files = AtomicU64::new(0);
        let plan = async {
            let mut plans = Vec::new();
            for selection in self.selections {
                let prefetcher = host.fs(selection.mount)?.prefetcher();
                let request = PrefetchRequest { paths: selection.paths, pin: self.pin, shard: self.shard };
                plans.push(prefetcher.plan(request, &found_files).await?);
            }
            anyhow::Ok(plans)
        };
        let found = || PrefetchProgress { files: found_files.load(Relaxed), ..PrefetchProgress::default() };
        let plans = progress.during(plan, found).await?;
        PrefetchPlan::ensure_room(&plans)?;
        let jobs: Vec<_> = plans.into_iter().map(PrefetchPlan::start).collect();
        let total = || {
            let mut total = PrefetchProgress::default();
            jobs.iter().for_each(|job| total += job.progress());
            total
        };
        if !self.background {
            progress.during(try_join_all(jobs.iter().map(|job| job.finished())), total).await?;
        }
        let reply = total();
        jobs.into_iter().for_each(|job| job.detach());
        Ok(reply)
    }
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

    async fn answer(self, host: &Host, _: &Reporter<()>) -> anyhow::Result<Evicted> {
        let mut total = Evicted::default();
        for selection in self.selections {
            let prefetcher = host.fs(selection.mount)?.prefetcher();
            total += prefetcher.evict(EvictRequest { paths: selection.paths, unpin: self.unpin }).await?;
        }
        Ok(total)
    }
}
