//! Taking over the last server's mounts. A failure here leaves them as they are, for the next to try.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::try_join_all;

use super::link::Link;
use super::mount_point::MountPoints;
use super::stage::Stage;
use super::start::{Opened, mount_scope};
use super::steward::Stewardship;
use super::{BEGAN, DAEMON_SCOPE, Daemon};
use crate::cache::Cache;
use crate::config::MountSpec;
use crate::control::Listener;
use crate::daemon::logging;
use crate::daemon::protocol::Start;
use crate::fs::{Fs, Resuming};
use crate::fuse;
use crate::handover::{Handover, Holder, missing};
use crate::write::Siblings;

impl Daemon {
    pub(super) async fn resume(start: &Start, link: &Arc<Link>) -> anyhow::Result<Self> {
        let holder: Arc<dyn Holder> = link.clone();
        let handover = Handover::resume(&holder, DAEMON_SCOPE)?;
        let plan = Stewardship::inherited_plan(&handover)?;
        logging::set_level(plan.daemon.log_level);
        let mount_points = MountPoints::inherited(&handover)?;
        let (cache, siblings) = (Cache::open(&plan.daemon)?, Siblings::new());
        let one = async |(position, spec): (usize, &MountSpec)| {
            let handover = Handover::resume(&holder, &mount_scope(position))?;
            let resumed = resume(spec, &handover, &cache, &siblings).await;
            resumed.with_context(|| format!("at {}", spec.source))
        };
        let trees = try_join_all(plan.mounts.iter().enumerate().map(one)).await?;
        let (mut mounts, mut sessions) = (Vec::new(), Vec::new());
        for ((fs, stage), spec) in trees.into_iter().zip(&plan.mounts) {
            fs.start(&siblings);
            let session = (!stage.is_closed())
                .then(|| fuse::Mount::start(fs.clone(), fuse::Target::Held, &spec.options));
            sessions.push(session.transpose().with_context(|| format!("cannot serve {}", spec.source))?);
            mounts.push(stage.served(spec.name.clone(), spec.mount_point(&mount_points.root), fs));
        }
        siblings.complete();
        let listener = match start.has_moved {
            true => Listener::for_mount_point(&mount_points.root, &handover)?,
            false => Listener::inherited(&handover)?,
        };
        let metrics = plan.daemon.metrics.map(|_| handover.file("metrics")).transpose()?;
        let metrics = metrics.map(|socket| std::os::fd::OwnedFd::from(socket).into());
        let started = handover.take_one(BEGAN)?.ok_or_else(|| missing("age"))?.into();
        let opened =
            Opened { plan, mount_points, cache, mounts, sessions, listener, metrics, started, handover };
        Self::serve(opened, start, link)
    }
}

async fn resume(
    spec: &MountSpec,
    handover: &Handover,
    cache: &Arc<Cache>,
    siblings: &Arc<Siblings>,
) -> anyhow::Result<(Arc<Fs>, Stage)> {
    let (stage, resuming, began) = (Stage::inherited(handover)?, Resuming::new(handover)?, Instant::now());
    let connected = loop {
        match resuming.connect(&spec.source, &spec.options).await {
            Err(error) if error.is_unreachable() && began.elapsed() < spec.options.timeout => {
                tracing::warn!("waiting for {} to take its mount over: {error}", spec.source);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            connected => break connected?,
        }
    };
    if stage.is_closed() {
        ["spool-", "kernel-"].into_iter().for_each(|prefix| handover.release(prefix));
    }
    let mount = (&spec.source, &spec.options);
    Ok((resuming.finish(connected, mount, cache.clone(), siblings, stage.is_closed()).await?, stage))
}
