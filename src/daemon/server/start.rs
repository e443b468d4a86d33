//! From a plan to mounts that are served.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use futures_util::future::join_all;

use super::link::Link;
use super::mount_point::MountPoints;
use super::stage::{Stage, attend};
use super::steward::Stewardship;
use super::{BEGAN, DAEMON_SCOPE, Daemon};
use crate::cache::Cache;
use crate::config::{MountPlan, MountSpec, Prefetch};
use crate::control::{
    FIGURES, Host, Listener, MountTable, PROGRESS_INTERVAL, Served, every, resume_prefetches,
};
use crate::daemon::protocol::{HANDED_DESCRIPTOR, Start};
use crate::daemon::{Event, descriptor};
use crate::fs::{Approach, Fs};
use crate::fuse;
use crate::handover::{Handover, Holder};
use crate::read::{PrefetchProgress, PrefetchRequest};
use crate::write::Siblings;

/// How long `_netdev` waits for the store. systemd gives a mount unit 90 s.
const NETWORK_PATIENCE: Duration = Duration::from_secs(60);

/// Mounts that answer the kernel, and not yet commands.
pub(super) struct Opened {
    pub plan: MountPlan,
    pub mount_points: MountPoints,
    pub cache: Arc<Cache>,
    pub mounts: Vec<Served>,
    /// One for each mount. Absent for one that is closed.
    pub sessions: Vec<Option<fuse::Mount>>,
    pub listener: Listener,
    pub metrics: Option<TcpListener>,
    pub started: Instant,
    pub handover: Handover,
}

pub(super) fn mount_scope(position: usize) -> String {
    format!("mount-{position}")
}

impl Daemon {
    /// Returns when every mount is usable. Gives up when `stop` completes.
    pub(super) async fn start(
        mut plan: MountPlan,
        start: &Start,
        link: &Arc<Link>,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<Self> {
        let approaches: Vec<_> = plan.mounts.iter().map(approach).collect();
        let mut stop = std::pin::pin!(stop);
        let stopped = || anyhow!("stopped before the mount was ready");
        let (holder, restarts, started) =
            (link.clone() as Arc<dyn Holder>, plan.daemon.restart, Instant::now());
        let (handover, on_event) =
            (Handover::begin(&holder, DAEMON_SCOPE, restarts), &|event| link.show(event));
        handover.put(BEGAN, &(), &started.into());
        let mut descriptor = link.inherited(HANDED_DESCRIPTOR).map(OwnedFd::from);
        if descriptor.is_none() {
            fuse::check_device()?;
        }
        let mut mount_points =
            MountPoints::prepare(start.mount_point.as_ref(), &plan, |text| on_event(Event::Notice(text)))?;
        let bind = |address| {
            TcpListener::bind(address).with_context(|| format!("cannot serve metrics on {address}"))
        };
        let metrics = plan.daemon.metrics.map(bind).transpose()?;
        metrics.iter().for_each(|socket| handover.hold("metrics", socket));
        let cache = Cache::open(&plan.daemon)?;
        cache
            .status()
            .drives
            .into_iter()
            .filter_map(|it| it.notice)
            .for_each(|it| on_event(Event::Notice(it)));

        let (siblings, holder) = (Siblings::new(), &holder);
        let opening = plan.mounts.iter_mut().zip(approaches).enumerate().map(|(position, (spec, first))| {
            let begin = move || Handover::begin(holder, &mount_scope(position), restarts);
            open(spec, first, &cache, &siblings, begin, on_event)
        });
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
        let listener = Listener::for_mount_point(&mount_points.root, &handover)
            .context("cannot open the control socket")?;
        let (mut mounts, mut sessions) = (Vec::new(), Vec::new());
        for (fs, spec) in trees.into_iter().zip(&plan.mounts) {
            if failure.is_none() {
                match mount(&fs, spec, &mut mount_points, descriptor.take()) {
                    Ok((served, session)) => {
                        mounts.push(served);
                        sessions.push(Some(session));
                        continue;
                    }
                    Err(error) => failure = Some(error),
                }
            }
            _ = fs.close().await;
        }

        mount_points.keep(&handover);
        let opened =
            Opened { plan, mount_points, cache, mounts, sessions, listener, metrics, started, handover };
        let daemon = Self::serve(opened, start, link)?;
        let outcome = match failure {
            Some(error) => Err(error),
            None => tokio::select! {
                fetched = daemon.prefetch(on_event) => fetched,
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

    /// Starts the tasks that answer commands, and see each mount through its end.
    pub(super) fn serve(opened: Opened, start: &Start, link: &Arc<Link>) -> anyhow::Result<Self> {
        let Opened { plan, mount_points, cache, mounts, sessions, listener, metrics, started, handover } =
            opened;
        crate::metrics::carry_over(FIGURES, &handover)?;
        let host = Arc::new(Host {
            mount_point: mount_points.root.clone(),
            mounts,
            cache,
            steward: Stewardship::new(link, &handover, &plan)?,
            handover,
            keeper_pid: start.keeper_pid,
            started,
            exits_when_closed: !start.is_job,
            answering: Default::default(),
        });
        for (position, session) in sessions.into_iter().enumerate() {
            listen(&host, &host.mounts[position], start.has_moved);
            let (host, writer_grace) = (host.clone(), plan.mounts[position].options.timeout);
            session.map(|it| {
                tokio::spawn(async move { attend(&host.mounts[position], it, writer_grace).await })
            });
        }
        tokio::spawn(listener.serve(host.clone()));
        if let Some(socket) = metrics {
            socket.set_nonblocking(true)?;
            let (socket, host) = (tokio::net::TcpListener::from_std(socket)?, host.clone());
            tokio::spawn(crate::metrics::serve(socket, move || {
                crate::metrics::exposition(FIGURES, &host.status())
            }));
        }
        resume_prefetches(&host)?;
        Ok(Self { host, specs: plan.mounts, mount_points, link: link.clone() })
    }

    /// One mount after another, so that each is checked against the room that the others leave.
    async fn prefetch(&self, on_event: &impl Fn(Event)) -> anyhow::Result<()> {
        let wanted = self.host.mounts.iter().zip(&self.specs);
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

fn approach(spec: &MountSpec) -> Approach {
    Approach::start(&spec.source, &spec.options)
}

/// Leaves in `spec` the options that worked.
async fn open(
    spec: &mut MountSpec,
    mut attempt: Approach,
    cache: &Arc<Cache>,
    siblings: &Arc<Siblings>,
    begin: impl Fn() -> Handover,
    on_event: &impl Fn(Event),
) -> anyhow::Result<Arc<Fs>> {
    let began = Instant::now();
    loop {
        let error =
            match crate::fs::open(attempt, &spec.source, &spec.options, cache.clone(), siblings, &begin())
                .await
            {
                Ok(fs) => {
                    fs.warnings().into_iter().for_each(|text| on_event(Event::Notice(text)));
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
        attempt = approach(spec);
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
    let device = handed_device.unwrap_or(entry.as_ref().map(|entry| entry.device));
    Ok((
        Stage::mounted(entry, device, fs.handover()).served(spec.name.clone(), mount_point, fs.clone()),
        session,
    ))
}

/// Answers commands that come by the mount's device, until the kernel may give that to another mount.
fn listen(host: &Arc<Host>, served: &Served, has_moved: bool) {
    let handover = served.fs.handover().clone();
    let listener = match served.device {
        Some(_) if handover.is_resumed() && !has_moved => Listener::inherited(&handover).ok(),
        Some(device) => Listener::for_device(device, &handover)
            .inspect_err(|error| tracing::warn!("commands won't find bind mounts of this mount: {error}"))
            .ok(),
        None => None,
    };
    if let Some(listener) = listener {
        let serving = served.unmounted.clone().run_until_cancelled_owned(listener.serve(host.clone()));
        tokio::spawn(async move {
            serving.await;
            Listener::release(&handover);
        });
    }
}
