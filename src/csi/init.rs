//! The first process of the driver's container. When that ends, the kernel kills every daemon in it. So it does no
//! work: it runs the driver as its child, and starts another when that one dies.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::daemon::say;

/// Each start pauses the mounts for a moment, so a driver that can't work is tried seldom.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

/// A driver starts with these blocked, so that one can't end it before it has seen to its mounts.
pub fn stop_signals() -> SigSet {
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT])
}

/// Returns after SIGTERM, once no mount is served from this container.
pub fn supervise(driver: impl Fn() -> Command) -> anyhow::Result<()> {
    stop_signals().thread_block()?;
    let signal = std::thread::spawn(|| stop_signals().wait());
    let (mut running, mut next_start) = (None, Some(Instant::now()));
    loop {
        std::thread::sleep(POLL);
        if next_start.take_if(|at| *at <= Instant::now()).is_some() {
            running = Some(Pid::from_raw(driver().spawn()?.id().cast_signed()));
        }
        if let Some(pid) = running.filter(|_| signal.is_finished()) {
            _ = kill(pid, Signal::SIGTERM);
        }
        // Daemons whose driver has ended are children of this process too.
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => break,
                Err(_) if signal.is_finished() => return Ok(()),
                Err(_) => break,
                Ok(status) if status.pid() == running => {
                    running = None;
                    next_start = match status {
                        WaitStatus::Exited(_, 0) => None,
                        WaitStatus::Exited(..) => Some(Instant::now() + PAUSE_AFTER_FAILURE),
                        _ => Some(Instant::now()),
                    };
                    next_start.inspect(|_| say(format_args!("the driver will be started again: {status:?}")));
                }
                Ok(_) => {}
            }
        }
    }
}
