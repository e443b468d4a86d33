//! What the driver has another process do, because it needs a volume's credentials in the environment.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tonic::Code;

use super::refusal::Refusal;
use crate::config::{MountPlan, MountSpec};
use crate::control::encode;
use crate::daemon::background::Parent;
use crate::daemon::keeper::{Lineage, keep};
use crate::daemon::{Event, Ground, Launch, logging, process};
use crate::origin::{self, ListRequest, StoreError};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Task {
    /// Finds out whether the credentials can list the source.
    Check,
    /// Each of these two answers when the mount is served, and stays as its keeper.
    Mount,
    TakeOver,
    /// Uploads what a daemon left in the spool.
    Deliver,
}

#[derive(Serialize, Deserialize)]
struct Order {
    task: Task,
    plan: MountPlan,
    /// The mount's directory.
    dir: PathBuf,
}

pub struct Worker {
    pub plan: MountPlan,
    pub dir: PathBuf,
    pub environment: Vec<(OsString, OsString)>,
}

impl Worker {
    /// Blocking. The worker gives up if this process ends first, except in a takeover.
    /// It keeps `lock` for as long as it lives.
    pub fn run(self, task: Task, lock: Option<File>) -> Result<(), Refusal> {
        let (mut channel, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("warmfs").args(["csi-worker", "--"]).arg(&self.dir).env_clear().envs(self.environment);
        command.stdin(OwnedFd::from(theirs)).stdout(lock.map_or_else(Stdio::null, Stdio::from));
        // SAFETY: setsid is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
        let mut child = command.spawn()?;
        drop(command);
        channel.write_all(
            &encode(&Order { task, plan: self.plan, dir: self.dir }).map_err(std::io::Error::from)?,
        )?;
        let mut line = String::new();
        _ = BufReader::new(&channel).read_line(&mut line);
        match (serde_json::from_str(&line), task) {
            (Ok(Ok(())), Task::Mount | Task::TakeOver) => {
                Ok(_ = std::thread::Builder::new().spawn(move || child.wait()))
            }
            (Ok(outcome), _) => {
                child.wait()?;
                outcome
            }
            (Err(_), _) => {
                Err(Refusal::new(Code::Internal, format!("a worker ended early: {}", child.wait()?)))
            }
        }
    }
}

/// The whole life of a worker.
pub async fn work() -> anyhow::Result<()> {
    _ = nix::sys::prctl::set_name(c"warmfs");
    let (parent, Order { task, plan, dir }) = Parent::attach()?;
    let tell = |outcome: Result<(), Refusal>| parent.tell(&outcome);
    let spec = plan.mounts.first().context("there is nothing to mount")?.clone();
    let errand = async {
        match task {
            Task::Check => check(&spec).await,
            _ => deliver(&spec).await,
        }
    };
    match task {
        Task::Check | Task::Deliver => {
            logging::start(&plan.daemon, Ground::Foreground)?;
            process::prepare();
            tokio::select! { outcome = errand => tell(outcome), () = parent.gone() => {} }
        }
        Task::Mount | Task::TakeOver => {
            let on_event = |event| match event {
                Event::Ready { .. } => tell(Ok(())),
                Event::Notice(text) => tracing::warn!("{text}"),
                _ => {}
            };
            // Giving up a takeover would unmount what pods are using.
            let abandoned = async {
                if matches!(task, Task::Mount) { parent.gone().await } else { std::future::pending().await }
            };
            if let Err(error) = be_keeper(plan, &dir, task, on_event, abandoned).await {
                tracing::warn!("{}: {error:#}", spec.source);
                tell(Err(Refusal::new(Code::FailedPrecondition, format!("{error:#}"))));
            }
        }
    }
    Ok(())
}

async fn be_keeper(
    plan: MountPlan,
    dir: &Path,
    task: Task,
    on_event: impl Fn(Event),
    cancelled: impl Future,
) -> anyhow::Result<()> {
    let mut launch = Launch::new(dir.join("mnt"), || Ok(plan))?;
    launch.lineage = Some(Lineage::at(dir, matches!(task, Task::TakeOver))?);
    keep(launch, Ground::Foreground, on_event, cancelled).await
}

async fn check(MountSpec { source, options, .. }: &MountSpec) -> Result<(), Refusal> {
    let first = ListRequest { prefix: source.prefix.clone(), max_keys: Some(1), ..ListRequest::default() };
    let listed = async {
        let origin = origin::connect(source, options).await?.origin;
        origin.impatient(std::time::Duration::from_secs(10)).list(&first).await
    };
    listed.await.map(drop).map_err(|error| {
        let code = match error {
            StoreError::NoSource(_) => Code::NotFound,
            StoreError::Denied { .. } => Code::PermissionDenied,
            StoreError::Unreachable { .. } => Code::Unavailable,
            _ => Code::FailedPrecondition,
        };
        Refusal::new(code, error.to_string())
    })
}

async fn deliver(spec: &MountSpec) -> Result<(), Refusal> {
    let recovered = crate::write::recover(&spec.options)
        .await
        .map_err(|it| Refusal::new(Code::Internal, it.to_string()))?;
    let problems: Vec<_> = recovered.problems().map(|problem| problem.to_string()).collect();
    match recovered.in_use {
        0 if recovered.is_whole() => Ok(()),
        0 => Err(Refusal::new(Code::Unavailable, problems.join("\n"))),
        _ => Err(Refusal::new(Code::Unavailable, "another process has its spool")),
    }
}
