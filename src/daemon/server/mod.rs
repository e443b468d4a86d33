//! The keeper's child, which does all the work. It may be killed at any moment.

mod job;
mod link;
mod mount_point;
mod resume;
mod stage;
mod start;
mod steward;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::join_all;

use self::link::{Link, Orders};
use self::mount_point::MountPoints;
use super::channel::Receiver;
use super::protocol::{Outcome, Start, Traffic, Word};
use super::{Event, logging, process};
use crate::config::{MountPlan, MountSpec};
use crate::control::{Host, PROGRESS_INTERVAL, WhenBusy, all_or_causes, every};
use crate::handover::{Moment, READABLE, Table, Tag, VERSION};

/// How long replies to commands may delay the exit.
const REPLY_GRACE: Duration = Duration::from_secs(2);
const DAEMON_SCOPE: &str = "daemon";
/// When the first server started.
const BEGAN: Table<(), Moment> = Table::new(Tag::Began);

/// Mounts that are being served.
struct Daemon {
    host: Arc<Host>,
    specs: Vec<MountSpec>,
    mount_points: MountPoints,
    link: Arc<Link>,
}

/// The server's `main`. Call it before any thread is started. Once the keeper is connected, errors are sent to it.
pub fn run(runtime: impl FnOnce() -> anyhow::Result<tokio::runtime::Runtime>) -> anyhow::Result<()> {
    // Otherwise the process would be named after the descriptor number from which it was started.
    _ = nix::sys::prctl::set_name(c"warmfs");
    let (link, start, mut receiver) = {
        // Under `warmfs run` the command could read the credentials in our memory, so forbid that until the mode is
        // known.
        _ = nix::sys::prctl::set_dumpable(false);
        Link::attach()?
    };
    _ = nix::sys::prctl::set_dumpable(!start.is_job);
    // SAFETY: no thread has been started yet.
    start.variables.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    let mut outcome = Outcome::default();
    let served = prepare(&start, &link, &mut receiver).and_then(|plan| {
        let (orders, runtime) = (link.listen(receiver)?, runtime()?);
        let served = runtime.block_on(serve(plan, &start, &link, orders, &mut outcome.traffic));
        // Dropping the tasks would answer their calls with errors. After a failed takeover the next server must
        // answer them.
        std::mem::forget(runtime);
        served
    });
    outcome.error = served.err().map(|error| format!("{error:#}"));
    job::count(&mut outcome.traffic);
    link.tell(&Word::Done(outcome), None);
    Ok(())
}

/// Blocking. Runs every check that is possible while the old server still serves, and then waits for that to end.
fn prepare(start: &Start, link: &Link, receiver: &mut Receiver) -> anyhow::Result<MountPlan> {
    let found = start.state_version.unwrap_or(VERSION);
    ensure!(
        READABLE.contains(&found),
        "the mount's state has version {found}, and this warmfs takes over only versions {} to {VERSION}",
        READABLE.start()
    );
    let plan: MountPlan =
        serde_json::from_value(start.plan.clone()).context("cannot read the mount's options")?;
    logging::start(&plan.daemon, start.ground)?;
    process::prepare();
    link.tell(&Word::Fit(VERSION), None);
    link.wait_for_turn(receiver).map(|()| plan)
}

async fn serve(
    plan: MountPlan,
    start: &Start,
    link: &Arc<Link>,
    mut orders: Orders,
    traffic: &mut Traffic,
) -> anyhow::Result<()> {
    let daemon = match start.state_version {
        None => Daemon::start(plan, start, link, async { drop(orders.next().await) }).await?,
        Some(_) => Daemon::resume(start, link).await?,
    };
    link.drop_inherited();
    if !start.is_job {
        // A working directory would keep its file system busy.
        _ = std::env::set_current_dir("/");
    }
    link.show(Event::Ready { pid: start.keeper_pid });
    let outcome = if start.is_job {
        job::finish(&daemon, &mut orders, traffic).await
    } else {
        tokio::select! {
            _ = join_all(daemon.host.mounts.iter().map(|served| served.unmounted.cancelled())) => {}
            _ = orders.next() => tracing::info!("unmounting on a signal"),
        }
        link.tell(&Word::Stopping, None);
        link.show(Event::Draining(daemon.host.backlog()));
        daemon.drain_unless_interrupted(&mut orders).await
    };
    daemon.close().await;
    outcome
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
    async fn drain_unless_interrupted(&self, orders: &mut Orders) -> anyhow::Result<()> {
        let tick = || self.link.show(Event::Draining(self.host.backlog()));
        let mut drain = std::pin::pin!(every(PROGRESS_INTERVAL, tick, self.drain()));
        tokio::select! {
            drained = &mut drain => return drained,
            () = orders.interrupted() => self.give_up(),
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
