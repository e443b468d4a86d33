//! From a plan to mounts that are served.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::mount_point::MountPoints;
use super::{Daemon, attend, descriptor};
use crate::cache::Cache;
use crate::config::{MountPlan, MountSpec, Prefetch};
use crate::control::{Backlog, FIGURES, Host, Listener, MountTable, PROGRESS_INTERVAL, Served, every};
use crate::fs::Fs;
use crate::fuse;
use crate::read::{PrefetchProgress, PrefetchRequest};
use crate::write::Siblings;

/// How long `_netdev` waits for the store. systemd gives a mount unit 90 s.
const NETWORK_PATIENCE: Duration = Duration::from_secs(60);

pub struct Launch {
    pub plan: MountPlan,
    pub mount_point: PathBuf,
    /// What a mount point of `/dev/fd/N` names.
    pub descriptor: Option<OwnedFd>,
}

impl Launch {
    /// Must be called before this process opens any descriptor that it keeps.
    pub fn new(plan: MountPlan, mount_point: PathBuf) -> anyhow::Result<Self> {
        let descriptor = descriptor::take(&mount_point)?;
        for spec in &plan.mounts {
            let real = |path: &std::path::Path| path.canonicalize().or_else(|_| std::path::absolute(path));
            let Some(source) = spec.source.directory() else { continue };
            let (source, point) = (real(&source)?, real(&mount_point)?);
            // The daemon would wait for its own answers.
            anyhow::ensure!(
                !source.starts_with(&point) && !point.starts_with(&source),
                "{} and the mount point {} must not lie within each other",
                spec.source,
                mount_point.display()
            );
        }
        Ok(Self { plan, mount_point, descriptor })
    }
}

/// What a daemon has to tell the user.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Notice(String),
    Prefetching(PrefetchProgress),
    Ready { pid: u32 },
    Draining(Backlog),
}

impl Daemon {
    /// Returns when every mount is usable. Gives up when `stop` completes.
    pub(super) async fn start(
        launch: Launch,
        exits_when_closed: bool,
        on_event: &impl Fn(Event),
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<Self> {
        let mut stop = std::pin::pin!(stop);
        let stopped = || anyhow!("stopped before the mount was ready");
        let Launch { mut plan, mount_point, mut descriptor } = launch;
        let started = Instant::now();
        let mut mount_points =
            MountPoints::prepare(&mount_point, &plan, |text| on_event(Event::Notice(text)))?;
        let metrics = match plan.daemon.metrics {
            Some(address) => Some(
                tokio::net::TcpListener::bind(address)
                    .await
                    .with_context(|| format!("cannot serve metrics on {address}"))?,
            ),
            None => None,
        };
        let cache = Cache::open(&plan.daemon)?;

        let siblings = Siblings::new();
        let opening = plan.mounts.iter_mut().map(|spec| open(spec, &cache, &siblings, on_event));
        let opened =
            tokio::select! { opened = join_all(opening) => opened, () = &mut stop => vec![Err(stopped())] };
        siblings.complete();
        let (mut trees, mut failure) = (Vec::new(), None);
        for outcome in opened {
            match outcome {
                Ok(fs) => trees.push(fs),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }

        // Bound first, so that a command that sees the mount in the table also finds the daemon.
        let listener =
            Listener::for_mount_point(&mount_points.root).context("cannot open the control socket")?;
        let (mut mounts, mut sessions) = (Vec::new(), Vec::new());
        for (fs, spec) in trees.into_iter().zip(&plan.mounts) {
            if failure.is_none() {
                match mount(&fs, spec, &mut mount_points, descriptor.take()) {
                    Ok((served, session)) => {
                        mounts.push(served);
                        sessions.push((session, spec.options.timeout));
                        continue;
                    }
                    Err(error) => failure = Some(error),
                }
            }
            _ = fs.close().await;
        }

        let (mount_point, answering) = (mount_points.root.clone(), Default::default());
        let host = Arc::new(Host { mount_point, mounts, cache, started, exits_when_closed, answering });
        for (position, (session, writer_grace)) in sessions.into_iter().enumerate() {
            listen(&host, &host.mounts[position]);
            let host = host.clone();
            tokio::spawn(async move { attend(&host.mounts[position], session, writer_grace).await });
        }
        tokio::spawn(listener.serve(host.clone()));
        if let Some(listener) = metrics {
            let host = host.clone();
            tokio::spawn(crate::metrics::serve(listener, move || {
                crate::metrics::exposition(FIGURES, &host.status())
            }));
        }

        let daemon = Self { host, mount_points };
        let outcome = match failure {
            Some(error) => Err(error),
            None => tokio::select! {
                fetched = daemon.prefetch(&plan, on_event) => fetched,
                () = stop => Err(stopped()),
            },
        };
        match outcome {
            Ok(()) => Ok(daemon),
            Err(error) => {
                daemon.give_up();
                _ = daemon.drain().await;
                daemon.close().await;
                Err(error)
            }
        }
    }

    /// One mount after another, so that each is checked against the room that the others leave.
    async fn prefetch(&self, plan: &MountPlan, on_event: &impl Fn(Event)) -> anyhow::Result<()> {
        let wanted = self.host.mounts.iter().zip(&plan.mounts);
        for (served, spec) in wanted.filter(|(_, spec)| spec.options.prefetch == Prefetch::All) {
            let failed = || format!("prefetch=all failed for {}", spec.source);
            let request = PrefetchRequest { paths: vec![String::new()], ..Default::default() };
            on_event(Event::Prefetching(PrefetchProgress::default()));
            let job = served.fs.prefetcher().prefetch(request).await.with_context(failed)?;
            let report = || on_event(Event::Prefetching(job.progress()));
            every(PROGRESS_INTERVAL, report, job.finished()).await.with_context(failed)?;
        }
        Ok(())
    }
}

/// Leaves in `spec` the options that worked.
async fn open(
    spec: &mut MountSpec,
    cache: &Arc<Cache>,
    siblings: &Arc<Siblings>,
    on_event: &impl Fn(Event),
) -> anyhow::Result<Arc<Fs>> {
    let began = Instant::now();
    loop {
        let error = match crate::fs::open(&spec.source, &spec.options, cache.clone(), siblings).await {
            Ok(fs) => {
                let notices = fs.index().notices().into_iter().filter(|_| fs.index().is_offline());
                notices.for_each(|text| on_event(Event::Notice(text)));
                return Ok(fs);
            }
            Err(error) => error,
        };
        if let Some(read_only) = spec.read_only.take_if(|_| error.is_read_only()) {
            let cause = anyhow::Error::from(error);
            on_event(Event::Notice(format!("mounting {} read-only: {cause:#}", spec.source)));
            spec.options = read_only;
        } else if spec.options.netdev && error.is_unreachable() && began.elapsed() < NETWORK_PATIENCE {
            tracing::warn!("waiting for the network to mount {}: {error}", spec.source);
            tokio::time::sleep(Duration::from_secs(1)).await;
        } else {
            return Err(error).with_context(|| format!("cannot mount {}", spec.source));
        }
    }
}

fn mount(
    fs: &Arc<Fs>,
    spec: &MountSpec,
    mount_points: &mut MountPoints,
    descriptor: Option<OwnedFd>,
) -> anyhow::Result<(Served, fuse::Mount)> {
    let mount_point = spec.mount_point(&mount_points.root);
    let handed_device = descriptor.as_ref().map(descriptor::device_of);
    // Another mount may have come while the store was being asked.
    if MountTable::read()?.warmfs_at(&mount_point).is_some() {
        bail!("{} is already mounted", mount_point.display());
    }
    if descriptor.is_none() {
        mount_points.make(spec)?;
    }
    let target = descriptor.map_or_else(|| fuse::Target::Path(mount_point.clone()), fuse::Target::Fd);
    let session = fuse::Mount::start(fs.clone(), target, &spec.options)
        .with_context(|| format!("cannot mount on {}", mount_point.display()))?;
    let entry = MountTable::read()?.warmfs_at(&mount_point).cloned();
    tracing::info!("mounted {} on {}", spec.source, mount_point.display());
    let served = Served {
        name: spec.name.clone(),
        mount_point,
        fs: fs.clone(),
        device: handed_device.unwrap_or(entry.as_ref().map(|entry| entry.device)),
        entry,
        unmounted: CancellationToken::new(),
        give_up: CancellationToken::new(),
        closed: Default::default(),
    };
    Ok((served, session))
}

/// Answers commands that come by the mount's device, until the kernel may give that to another mount.
fn listen(host: &Arc<Host>, served: &Served) {
    match served.device.map(Listener::for_device) {
        Some(Ok(listener)) => {
            tokio::spawn(served.unmounted.clone().run_until_cancelled_owned(listener.serve(host.clone())));
        }
        Some(Err(error)) => tracing::warn!("commands won't find bind mounts of this mount: {error}"),
        None => {}
    }
}
