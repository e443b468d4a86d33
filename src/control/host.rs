//! What a daemon shows to commands.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::wire::{Greeting, Offered, PROTOCOL, Place};
use super::{Backlog, DetachError, Device, MountEntry, Steward, WhenBusy};
use crate::cache::Cache;
use crate::fs::Fs;
use crate::handover::Handover;

/// One kernel mount. It is mounted, then drains, then is closed.
pub struct Served {
    /// The `NAME` of a `--dir`.
    pub name: Option<String>,
    pub mount_point: PathBuf,
    pub fs: Arc<Fs>,
    /// `None` for a mount that someone else made and handed over as a descriptor.
    pub entry: Option<MountEntry>,
    pub device: Option<Device>,
    pub unmounted: CancellationToken,
    /// Ends the drain and leaves what is owed in the spool.
    pub give_up: CancellationToken,
    /// The error names the files that didn't reach the store.
    pub closed: SetOnce<Result<(), String>>,
}

impl Served {
    pub async fn unmount(&self, when_busy: WhenBusy) -> Result<(), DetachError> {
        if self.unmounted.is_cancelled() {
            return Ok(());
        }
        let (entry, unmounted) = (self.entry.clone(), self.unmounted.clone());
        // One task, so that a caller who goes away can't come between the two steps.
        let steps = tokio::task::spawn_blocking(move || {
            entry.map_or(Ok(()), |entry| entry.detach(when_busy)).inspect(|()| unmounted.cancel())
        });
        // The kernel ends the connection first, and then takes seconds to drop a million inodes. The daemon may be
        // gone by then, so the answer to a command can't wait for that.
        self.unmounted
            .run_until_cancelled(steps)
            .await
            .map_or(Ok(()), |done| done.map_err(std::io::Error::from)?)
    }
}

pub struct Host {
    pub mount_point: PathBuf,
    pub mounts: Vec<Served>,
    pub cache: Arc<Cache>,
    pub steward: Arc<dyn Steward>,
    pub handover: Handover,
    pub keeper_pid: u32,
    pub started: Instant,
    /// False under `warmfs run`, which lives as long as its command.
    pub exits_when_closed: bool,
    /// Calls whose replies should be sent before the process exits.
    pub answering: TaskTracker,
}

impl Host {
    fn served(&self, mount: usize) -> anyhow::Result<&Served> {
        self.mounts.get(mount).context("the daemon has no such mount")
    }

    pub fn all_served(&self, places: &[Place]) -> anyhow::Result<Vec<&Served>> {
        places.iter().map(|place| self.served(place.mount)).collect()
    }

    pub fn fs(&self, mount: usize) -> anyhow::Result<&Arc<Fs>> {
        Ok(&self.served(mount)?.fs)
    }

    pub fn backlog(&self) -> Backlog {
        Backlog::of(&self.mounts)
    }

    pub(super) fn greeting(&self) -> Greeting {
        let offer = |served: &Served| Offered {
            mount_point: served.mount_point.clone(),
            is_dir: served.name.is_some(),
            mounted: !served.unmounted.is_cancelled(),
            device: served.device,
            mount_id: served.entry.as_ref().map(|entry| entry.id),
        };
        let mounts = self.mounts.iter().map(offer).collect();
        Greeting { protocol: PROTOCOL, mount_point: self.mount_point.clone(), mounts }
    }
}
