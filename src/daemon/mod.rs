//! The life of a daemon: start-up, signals, drain and unmount.
//!
//! - A start that fails leaves nothing mounted, and no directory that it made for a `--dir`.
//! - However a mount ends, its uploads are drained before it is closed. What can't be delivered stays in
//!   the spool and is named.
//! - A mount is unmounted only if the mount table still shows it as ours.

pub mod background;
mod child;
mod dead_mount;
mod descriptor;
mod job;
pub mod logging;
mod mount_point;
pub mod process;
mod signals;
mod start;
mod systemd;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nix::sys::signal::Signal;

pub use self::child::{Account, Child};
pub use self::dead_mount::clear_dead;
pub use self::job::Job;
pub use self::logging::say;
use self::mount_point::MountPoints;
use self::signals::Signals;
pub use self::start::{Event, Launch};
use crate::control::{Host, Served, WhenBusy, all_or_causes};
use crate::fuse;

/// How long readers keep a mount that we have unmounted, lazily or while another namespace has a copy.
const READER_GRACE: Duration = Duration::from_secs(3);
/// How long replies to commands may delay the exit.
const REPLY_GRACE: Duration = Duration::from_secs(2);

/// Mounts that are being served.
struct Daemon {
    host: Arc<Host>,
    mount_points: MountPoints,
}

/// Where a daemon runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Ground {
    Foreground,
    Background,
}

/// Mounts and serves until every mount is closed. `cancelled` abandons the start.
pub async fn serve(
    launch: Launch,
    ground: Ground,
    on_event: impl Fn(Event),
    cancelled: impl Future,
) -> anyhow::Result<()> {
    logging::start(&launch.plan.daemon, ground)?;
    process::prepare();
    // Nobody has a terminal to close on a background daemon, but log rotation may send it SIGHUP.
    let hang_up = (ground == Ground::Foreground).then_some(Signal::SIGHUP);
    if hang_up.is_none() {
        process::ignore(Signal::SIGHUP);
    }
    let mut signals = Signals::catch([Signal::SIGTERM, Signal::SIGINT].into_iter().chain(hang_up))?;

    let stop = async {
        tokio::select! { _ = signals.next() => {}, _ = cancelled => {} }
    };
    let starting = Daemon::start(launch, true, &on_event, stop);
    let daemon = systemd::keeping_alive(starting, || "Mounting".into()).await?;
    // A working directory would keep its file system busy.
    _ = std::env::set_current_dir("/");
    on_event(Event::Ready { pid: std::process::id() });
    systemd::notify("READY=1\nSTATUS=Mounted");

    let all_unmounted = join_all(daemon.host.mounts.iter().map(|served| served.unmounted.cancelled()));
    tokio::select! {
        _ = all_unmounted => {}
        caught = signals.next() => tracing::info!("unmounting on {}", caught.signal),
    }
    systemd::notify("STOPPING=1");
    let draining = daemon.drain_unless_interrupted(&mut signals);
    let status = || format!("Uploading {} files", daemon.host.backlog().files);
    let drained = systemd::keeping_alive(draining, status).await;
    daemon.close().await;
    drained
}

impl Daemon {
    /// Unmounts whatever is still mounted, and waits until each mount has drained and closed.
    async fn drain(&self) -> anyhow::Result<()> {
        for served in &self.host.mounts {
            if let Err(error) = served.unmount(WhenBusy::Lazy).await {
                tracing::error!("{error}");
                served.unmounted.cancel();
            }
        }
        let closed = join_all(self.host.mounts.iter().map(|served| served.closed.wait())).await;
        all_or_causes(closed.into_iter().cloned())
    }

    /// Only Ctrl-C cuts a drain short: a shutdown sends SIGTERM after its `umount`, and some supervisors
    /// send it twice.
    async fn drain_unless_interrupted(&self, signals: &mut Signals) -> anyhow::Result<()> {
        let mut drain = std::pin::pin!(self.drain());
        tokio::select! {
            drained = &mut drain => return drained,
            () = signals.interrupted() => self.give_up(),
        }
        drain.await
    }

    fn give_up(&self) {
        self.host.mounts.iter().for_each(|served| served.give_up.cancel());
    }

    /// The last step, after [`Self::drain`].
    async fn close(self) {
        self.host.cache.close().await;
        drop(self.mount_points);
        self.host.answering.close();
        _ = tokio::time::timeout(REPLY_GRACE, self.host.answering.wait()).await;
    }
}

/// Sees one mount through its end. Files open for writing keep a lazily unmounted one for `writer_grace`.
async fn attend(served: &Served, mount: fuse::Mount, writer_grace: Duration) {
    let outstayed = async {
        served.unmounted.cancelled().await;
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
    let closed = served.fs.close().await.map_err(|unsynced| unsynced.to_string());
    match &closed {
        Ok(()) => tracing::info!("closed {}", served.mount_point.display()),
        // The files are named when the daemon exits.
        Err(_) => tracing::error!("closed {} with uploads left in the spool", served.mount_point.display()),
    }
    _ = served.closed.set(closed);
}
