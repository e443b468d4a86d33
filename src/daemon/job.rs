//! A whole job: mount, run a command, drain, seal.
//!
//! The mounts are served by this process. A separate daemon would get the SIGTERM that schedulers send to
//! every process of a job, and unmount while the command saves its last checkpoint.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use hex::FromHex;
use nix::sys::signal::Signal;
use serde::Serialize;

use super::child::{Child, FORWARDED};
use super::signals::Signals;
use super::{Daemon, Event, Ground, Launch, logging, process};
use crate::config::{Access, MountSpec};
use crate::manifest::{Digest, Input};
use crate::ops::revision;
use crate::{cache, origin};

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
    inputs: Vec<Input>,
    outputs: Vec<Input>,
    requests: BTreeMap<&'static str, u64>,
    bytes: BTreeMap<&'static str, u64>,
}

impl Job {
    /// `on_event` hears of the start, and then of the drain.
    pub async fn run(self, on_event: impl Fn(Event)) -> JobReport {
        let mut report = JobReport::default();
        let outcome = self.steps(&mut report, on_event).await;
        report.exit_code = report.command_exit_code.filter(|_| outcome.is_ok()).unwrap_or(1);
        report.error = outcome.err().map(|error| format!("{error:#}"));
        report.count_traffic();
        report
    }

    async fn steps(self, report: &mut JobReport, on_event: impl Fn(Event)) -> anyhow::Result<()> {
        let began = Instant::now();
        logging::start(&self.launch.plan.daemon, Ground::Foreground)?;
        let inherited = process::prepare();
        let mut signals = Signals::catch(FORWARDED)?;
        let specs = self.launch.plan.mounts.clone();

        let mounted = Cell::new(None);
        let watch = |event| {
            if matches!(event, Event::Prefetching(_)) && mounted.get().is_none() {
                mounted.set(Some(Instant::now()));
            }
            on_event(event);
        };
        let stop =
            async { while matches!(signals.next().await.signal, Signal::SIGUSR1 | Signal::SIGUSR2) {} };
        let started = Daemon::start(self.launch, false, &watch, stop).await;
        let ready = Instant::now();
        let mounted = mounted.get().unwrap_or(ready);
        report.mount_seconds = (mounted - began).as_secs_f64();
        report.prefetch_seconds = (ready - mounted).as_secs_f64();
        let daemon = started?;
        on_event(Event::Ready { pid: std::process::id() });
        for (served, spec) in daemon.host.mounts.iter().zip(&specs) {
            let source = spec.source.to_string();
            if spec.options.access == Access::Rw {
                report.outputs.push(Input { source, manifest_sha256: None, commit: None });
            } else {
                // A pending manifest says nothing of the bytes that were read.
                let revision = served.fs.index().revision().filter(|revision| revision.complete);
                let digest = revision.and_then(|revision| FromHex::from_hex(&revision.manifest_sha256).ok());
                let commit = served.fs.commit().map(str::to_owned);
                report.inputs.push(Input { source, manifest_sha256: digest.map(Digest), commit });
            }
        }

        let exit_code = self.child.run(inherited, &mut signals).await;
        report.command_exit_code = Some(exit_code);
        report.command_seconds = ready.elapsed().as_secs_f64();

        let ended = Instant::now();
        let tick = || on_event(Event::Draining(daemon.host.backlog()));
        let drain = daemon.drain_unless_interrupted(&mut signals);
        let mut outcome = crate::control::every(crate::control::PROGRESS_INTERVAL, tick, drain).await;
        if self.seal && exit_code == 0 && outcome.is_ok() {
            let progress = Arc::new(revision::Progress::default());
            let mut sealing = std::pin::pin!(seal(&daemon, &specs, report, &progress));
            outcome = tokio::select! {
                sealed = &mut sealing => sealed,
                () = signals.interrupted() => {
                    progress.stop.cancel();
                    sealing.await
                }
            };
        }
        report.publish_seconds = ended.elapsed().as_secs_f64();
        daemon.close().await;
        outcome
    }
}

/// Hashes come from the cache, where the uploads have just gone.
async fn seal(
    daemon: &Daemon,
    specs: &[MountSpec],
    report: &mut JobReport,
    progress: &Arc<revision::Progress>,
) -> anyhow::Result<()> {
    let request = revision::Request { inputs: report.inputs.clone(), ..Default::default() };
    let written = specs.iter().filter(|spec| spec.options.access == Access::Rw);
    for (spec, output) in written.zip(&mut report.outputs) {
        let cache = Some(daemon.host.cache.clone());
        let sealed = revision::seal(&spec.source, &spec.options, &request, cache, progress).await;
        let sealed = sealed.with_context(|| format!("cannot seal {}", spec.source))?;
        sealed.warning().iter().for_each(logging::say);
        output.manifest_sha256 = Some(sealed.manifest_sha256);
    }
    Ok(())
}

impl JobReport {
    fn count_traffic(&mut self) {
        self.requests = BTreeMap::from([
            ("get", origin::figures::GETS.get()),
            ("head", origin::figures::HEADS.get()),
            ("list", origin::figures::LISTS.get()),
            ("put", origin::figures::PUTS.get()),
            ("delete", origin::figures::DELETES.get()),
        ]);
        self.bytes = BTreeMap::from([
            ("ram", cache::figures::RAM_HIT_BYTES.get()),
            ("disk", cache::figures::DISK_HIT_BYTES.get()),
            ("shared", cache::figures::SHARED_HIT_BYTES.get()),
            ("store", origin::figures::READ_BYTES.get()),
            ("uploaded", origin::figures::WRITTEN_BYTES.get()),
        ]);
    }
}
