//! The process that the user starts. It runs on one thread, and stays small.

mod child;
mod job;
mod launch;
mod lineage;
mod patience;
mod signals;
mod spawn;
mod succession;
mod systemd;

use std::cell::Cell;

use anyhow::anyhow;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;

pub use self::child::{Account, Child};
pub use self::job::Job;
pub use self::launch::Launch;
pub use self::lineage::Lineage;
use self::signals::Signals;
use self::succession::Succession;
use super::protocol::{Order, Word};
use super::{Event, Ground, logging, process};

#[derive(Clone, Copy)]
enum Phase {
    Mounting,
    Mounted,
    Uploading { files: u64 },
}

/// Mounts, and returns when every mount is closed. `cancelled` abandons the start.
pub async fn keep(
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

    let ((orders, to_pass_on), phase) = (mpsc::unbounded_channel(), Cell::new(Phase::Mounting));
    let hear = |word| match word {
        Word::Event(ready @ Event::Ready { .. }) => {
            // A working directory would keep its file system busy.
            _ = std::env::set_current_dir("/");
            phase.set(Phase::Mounted);
            on_event(ready);
            systemd::notify("READY=1\nSTATUS=Mounted");
        }
        Word::Event(Event::Draining(backlog)) => phase.set(Phase::Uploading { files: backlog.files }),
        Word::Event(event) => on_event(event),
        _ => systemd::notify("STOPPING=1"),
    };
    let status = || match phase.get() {
        Phase::Mounting => Some("Mounting".into()),
        Phase::Mounted => None,
        Phase::Uploading { files } => Some(format!("Uploading {files} files")),
    };
    let cancel = async {
        cancelled.await;
        if let Phase::Mounting = phase.get() {
            _ = orders.send(Order::Signal { is_ctrl_c: false });
        }
    };
    let serving = Succession::new(launch, ground, false)?.run(to_pass_on, hear);
    let outcome = tokio::select! {
        outcome = systemd::keeping_alive(serving, status) => outcome,
        (never, ()) = async { tokio::join!(signals.pass_on(&orders), cancel) } => match never {},
    };
    outcome.error.map_or(Ok(()), |error| Err(anyhow!(error)))
}
