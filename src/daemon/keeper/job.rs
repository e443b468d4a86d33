//! A whole job: mount, run a command, drain, seal.
//!
//! The command is the keeper's child. Schedulers send SIGTERM to every process of a job, and a separate daemon would
//! unmount while the command saves its last checkpoint.

use std::cell::Cell;
use std::time::Instant;

use nix::sys::signal::Signal;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::child::{Child, FORWARDED};
use super::signals::Signals;
use super::succession::Succession;
use crate::daemon::protocol::{Order, Traffic, Word};
use crate::daemon::{Event, Ground, Launch, logging, process};

pub struct Job {
    pub launch: Launch,
    pub child: Child,
    pub seal: bool,
}

/// What `--report` writes. It is filled in as far as the job gets.
#[derive(Default, Serialize)]
pub struct JobReport {
    pub exit_code: u8,
    pub command_exit_code: Option<u8>,
    pub error: Option<String>,
    mount_seconds: f64,
    prefetch_seconds: f64,
    command_seconds: f64,
    publish_seconds: f64,
    #[serde(flatten)]
    traffic: Traffic,
}

impl Job {
    /// `on_event` hears of the start, and then of the drain.
    pub async fn run(self, on_event: impl Fn(Event)) -> JobReport {
        let mut report = JobReport::default();
        if let Err(error) = self.steps(&mut report, on_event).await {
            report.error = Some(format!("{error:#}"));
        }
        report.exit_code = report.command_exit_code.filter(|_| report.error.is_none()).unwrap_or(1);
        report
    }

    async fn steps(self, report: &mut JobReport, on_event: impl Fn(Event)) -> anyhow::Result<()> {
        let began = Instant::now();
        logging::start(&self.launch.plan.daemon, Ground::Foreground)?;
        let inherited = process::prepare();
        let mut signals = Signals::catch(FORWARDED)?;

        let ((orders, to_pass_on), mounted) = (mpsc::unbounded_channel(), Cell::new(None));
        let (is_ready, has_ended) = (CancellationToken::new(), CancellationToken::new());
        let hear = |word| {
            let Word::Event(event) = word else { return };
            match event {
                Event::Prefetching(_) => mounted.set(mounted.get().or(Some(Instant::now()))),
                Event::Ready { .. } => is_ready.cancel(),
                _ => {}
            }
            on_event(event);
        };
        let succession = Succession::new(self.launch, Ground::Foreground, true)?;
        let serving = async { (succession.run(to_pass_on, hear).await, has_ended.cancel()).0 };
        let command = async {
            let stop =
                async { while matches!(signals.next().await.signal, Signal::SIGUSR1 | Signal::SIGUSR2) {} };
            let may_run = tokio::select! {
                () = is_ready.cancelled() => true,
                () = has_ended.cancelled() => false,
                () = stop => {
                    _ = orders.send(Order::Signal { is_ctrl_c: false });
                    false
                }
            };
            let ready = Instant::now();
            let mounted = mounted.get().unwrap_or(ready);
            report.mount_seconds = (mounted - began).as_secs_f64();
            report.prefetch_seconds = (ready - mounted).as_secs_f64();
            if may_run {
                report.command_exit_code = Some(self.child.run(inherited, &mut signals).await);
                report.command_seconds = ready.elapsed().as_secs_f64();
            }
            let ended = Instant::now();
            _ = orders.send(Order::Finish { seal: self.seal && report.command_exit_code == Some(0) });
            has_ended.run_until_cancelled(signals.pass_on(&orders)).await;
            report.publish_seconds = if may_run { ended.elapsed().as_secs_f64() } else { 0.0 };
        };
        let (outcome, ()) = tokio::join!(serving, command);
        let unrun =
            report.command_exit_code.is_none().then(|| "stopped before the mount was ready".to_owned());
        (report.error, report.traffic) = (outcome.error.or(unrun), outcome.traffic);
        Ok(())
    }
}
