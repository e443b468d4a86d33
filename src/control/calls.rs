//! The calls behind `status`, `sync`, `refresh` and `unmount`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Call, History, Host, Place, Reporter, Served, WhenBusy};
use crate::cache::CacheStatus;
use crate::fs::MountStatus;
use crate::metrics::{Figure, Snapshot};

/// Every module's table.
pub const FIGURES: &[&[Figure]] = &[
    crate::origin::figures::FIGURES,
    crate::index::figures::FIGURES,
    crate::cache::figures::FIGURES,
    crate::read::figures::FIGURES,
    crate::write::figures::FIGURES,
    crate::fuse::figures::FIGURES,
];

/// All that a daemon says about itself.
#[derive(Serialize, Deserialize, Default)]
#[serde(default)]
pub struct Status {
    pub version: String,
    /// The keeper's process id.
    pub pid: u32,
    /// 0 from a release that had no keeper.
    pub server_pid: u32,
    pub restarts_total: u64,
    pub last_restart_cause: Option<String>,
    /// Why the server can't be replaced, if it can't.
    pub restart_obstacle: Option<String>,
    pub upgrades_total: u64,
    pub mount_point: PathBuf,
    pub uptime_seconds: f64,
    pub mounts: Vec<MountReport>,
    pub cache: CacheStatus,
    pub figures: Snapshot,
}

#[derive(Serialize, Deserialize, Default)]
#[serde(default)]
pub struct MountReport {
    /// The `NAME` of a `--dir`.
    pub name: Option<String>,
    pub mount_point: PathBuf,
    /// False while uploads drain after an unmount.
    pub mounted: bool,
    #[serde(flatten)]
    pub fs: MountStatus,
}

impl Host {
    pub fn status(&self) -> Status {
        let report = |served: &Served| MountReport {
            name: served.name.clone(),
            mount_point: served.mount_point.clone(),
            mounted: !served.unmounted.is_cancelled(),
            fs: served.fs.status(),
        };
        let History { restarts_total, last_restart_cause, restart_obstacle, upgrades_total, .. } =
            self.steward.history();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: self.keeper_pid,
            server_pid: std::process::id(),
            restarts_total,
            last_restart_cause,
            restart_obstacle,
            upgrades_total,
            mount_point: self.mount_point.clone(),
            uptime_seconds: self.started.elapsed().as_secs_f64(),
            mounts: self.mounts.iter().map(report).collect(),
            cache: self.cache.status(),
            figures: Snapshot::of(FIGURES),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct GetStatus {}

impl Call for GetStatus {
    const NAME: &str = "status";
    type Progress = ();
    type Reply = Status;

    fn concerns(&self) -> Option<Vec<usize>> {
        Some(Vec::new())
    }

    async fn answer(self, host: &Host, _: &Reporter<()>) -> anyhow::Result<Status> {
        Ok(host.status())
    }
}

/// What is still to be uploaded.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Backlog {
    pub files: u64,
    pub bytes: u64,
}

impl Backlog {
    pub(super) fn of<'a>(mounts: impl IntoIterator<Item = &'a Served>) -> Self {
        let owed = mounts.into_iter().map(|served| served.fs.owed());
        owed.fold(Self::default(), |sum, owed| Self {
            files: sum.files + owed.files,
            bytes: sum.bytes + owed.bytes.saturating_sub(owed.sent_bytes),
        })
    }
}

/// Waits until all that was closed under the places is in the store.
#[derive(Serialize, Deserialize)]
pub struct SyncPaths {
    pub places: Vec<Place>,
    pub timeout: Option<Duration>,
}

impl Call for SyncPaths {
    const NAME: &str = "sync";
    type Progress = Backlog;
    type Reply = ();

    fn concerns(&self) -> Option<Vec<usize>> {
        Some(self.places.iter().map(|place| place.mount).collect())
    }

    async fn answer(self, host: &Host, progress: &Reporter<Backlog>) -> anyhow::Result<()> {
        let mounts = host.all_served(&self.places)?;
        let syncs = mounts.iter().zip(&self.places).map(|(served, at)| sync(served, &at.path, self.timeout));
        all_or_causes(progress.during(join_all(syncs), || Backlog::of(mounts.iter().copied())).await)
    }
}

async fn sync(served: &Served, path: &str, timeout: Option<Duration>) -> Result<(), String> {
    let timeout = timeout.unwrap_or(Duration::MAX);
    tokio::select! {
        biased;
        closed = served.closed.wait() => closed.clone(),
        synced = served.fs.sync(path) => synced.map_err(|unsynced| unsynced.to_string()),
        () = tokio::time::sleep(timeout) => {
            let owed = served.fs.unsynced(path).map(|unsynced| format!(": {unsynced}")).unwrap_or_default();
            Err(format!("timed out after {}{owed}", humantime::format_duration(timeout)))
        }
    }
}

/// Fails with every one of the errors.
pub fn all_or_causes(outcomes: impl IntoIterator<Item = Result<(), String>>) -> anyhow::Result<()> {
    let causes: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    if causes.is_empty() { Ok(()) } else { Err(anyhow!(causes.join("\n"))) }
}

/// Lists the places again, so that they show what the store holds now.
#[derive(Serialize, Deserialize)]
pub struct Refresh {
    pub places: Vec<Place>,
}

impl Call for Refresh {
    const NAME: &str = "refresh";
    type Progress = ();
    type Reply = ();

    fn concerns(&self) -> Option<Vec<usize>> {
        Some(self.places.iter().map(|place| place.mount).collect())
    }

    async fn answer(self, host: &Host, _: &Reporter<()>) -> anyhow::Result<()> {
        for place in &self.places {
            host.fs(place.mount)?.refresh(&place.path).await?;
        }
        Ok(())
    }
}

/// Drains, unmounts and closes the mounts whose roots are the places.
#[derive(Serialize, Deserialize)]
pub struct Unmount {
    pub places: Vec<Place>,
    pub timeout: Option<Duration>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Unmounted {
    /// Whether these were the daemon's last mounts.
    pub exiting: bool,
    /// Names the files that stay in the spool.
    pub unsynced: Option<String>,
}

impl Call for Unmount {
    const NAME: &str = "unmount";
    type Progress = Backlog;
    type Reply = Unmounted;

    async fn answer(self, host: &Host, progress: &Reporter<Backlog>) -> anyhow::Result<Unmounted> {
        let mounts = host.all_served(&self.places)?;
        let closed = progress.during(self.close(&mounts), || Backlog::of(mounts.iter().copied())).await?;
        Ok(Unmounted {
            exiting: host.exits_when_closed && host.mounts.iter().all(|served| served.closed.initialized()),
            unsynced: all_or_causes(closed).err().map(|causes| causes.to_string()),
        })
    }
}

impl Unmount {
    async fn close(&self, mounts: &[&Served]) -> anyhow::Result<Vec<Result<(), String>>> {
        let expiry = tokio::time::sleep(self.timeout.unwrap_or(Duration::MAX)).deadline();
        let drained = join_all(mounts.iter().map(|served| sync(served, "", self.timeout))).await;
        for (served, drained) in mounts.iter().zip(drained) {
            served.unmount(WhenBusy::Fail).await?;
            if drained.is_err() {
                served.give_up.cancel();
            }
        }
        // Files closed since the drain began are still owed.
        let closed = mounts.iter().map(|served| async move {
            if tokio::time::timeout_at(expiry, served.closed.wait()).await.is_err() {
                served.give_up.cancel();
            }
            served.closed.wait().await.clone()
        });
        Ok(join_all(closed).await)
    }
}
