//! The stages of a mount's end: unmounting, draining and closing.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::control::{Device, MountEntry, Served};
use crate::fs::Fs;
use crate::fuse;
use crate::handover::{Handover, Table, Tag, missing};

/// How long readers keep a mount that we have unmounted, lazily or while another namespace has a copy.
const READER_GRACE: Duration = Duration::from_secs(3);

const STAGE: Table<(), Stage> = Table::new(Tag::Stage);

#[derive(Default, Serialize, Deserialize)]
pub struct Stage {
    pub entry: Option<MountEntry>,
    pub device: Option<Device>,
    is_unmounted: bool,
    has_given_up: bool,
    /// Set when closing begins, since the next server can't resume a close halfway.
    closed: Option<Result<(), String>>,
}

impl Stage {
    pub fn mounted(entry: Option<MountEntry>, device: Option<Device>, handover: &Handover) -> Self {
        let stage = Self { entry, device, ..Self::default() };
        handover.put(STAGE, &(), &stage);
        stage
    }

    pub fn inherited(handover: &Handover) -> std::io::Result<Self> {
        handover.take_one(STAGE)?.ok_or_else(|| missing("mount"))
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub fn served(self, name: Option<String>, mount_point: PathBuf, fs: Arc<Fs>) -> Served {
        let [unmounted, give_up] = [self.is_unmounted || self.is_closed(), self.has_given_up].map(|is_set| {
            let token = CancellationToken::new();
            is_set.then(|| token.cancel());
            token
        });
        let (entry, device, closed) = (self.entry, self.device, tokio::sync::SetOnce::new_with(self.closed));
        Served { name, mount_point, fs, entry, device, unmounted, give_up, closed }
    }

    fn record(served: &Served, closed: Option<Result<(), String>>) {
        let (is_unmounted, has_given_up) = (served.unmounted.is_cancelled(), served.give_up.is_cancelled());
        let stage =
            Self { entry: served.entry.clone(), device: served.device, is_unmounted, has_given_up, closed };
        served.fs.handover().put(STAGE, &(), &stage);
    }
}

/// Sees one mount through its end. Files open for writing keep a lazily unmounted one for `writer_grace`.
pub async fn attend(served: &Served, mount: fuse::Mount, writer_grace: Duration) {
    let outstayed = async {
        served.unmounted.cancelled().await;
        Stage::record(served, None);
        let unmounted = Instant::now();
        tokio::time::sleep(READER_GRACE).await;
        while served.fs.owed().open_files > 0 && unmounted.elapsed() < writer_grace {
            tokio::time::sleep(READER_GRACE / 10).await;
        }
    };
    let drain = async {
        tokio::select! { () = mount.ended() => served.unmounted.cancel(), () = outstayed => {} }
        // Closing says what is left.
        _ = served.fs.sync("").await;
    };
    served.give_up.run_until_cancelled(drain).await;
    Stage::record(served, Some(served.fs.unsynced("").map_or(Ok(()), |unsynced| Err(unsynced.to_string()))));
    // Release the connection, or programs that still use it would hang: no later server will serve this mount.
    mount.release();
    let closed = served.fs.close().await.map_err(|unsynced| unsynced.to_string());
    match &closed {
        Ok(()) => tracing::info!("closed {}", served.mount_point.display()),
        // The files are named when the daemon exits.
        Err(_) => tracing::error!("closed {} with uploads left in the spool", served.mount_point.display()),
    }
    _ = served.closed.set(closed);
}
