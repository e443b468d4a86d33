//! A server's part in `warmfs run`: the drain, the seal, and the account of what was read and written.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use hex::FromHex;

use super::Daemon;
use super::link::Orders;
use crate::config::Access;
use crate::daemon::logging;
use crate::daemon::protocol::Traffic;
use crate::manifest::{Digest, Input};
use crate::metrics::Counter;
use crate::ops::revision;
use crate::{cache, origin};

/// Waits for the end of the command, and drains.
pub async fn finish(daemon: &Daemon, orders: &mut Orders, traffic: &mut Traffic) -> anyhow::Result<()> {
    let may_seal = orders.finished().await;
    for (served, spec) in daemon.host.mounts.iter().zip(&daemon.specs) {
        let source = spec.source.to_string();
        if spec.options.access == Access::Rw {
            traffic.outputs.push(Input { source, manifest_sha256: None, commit: None });
        } else {
            // A pending manifest says nothing of the bytes that were read.
            let revision = served.fs.index().revision().filter(|revision| revision.complete);
            let digest = revision.and_then(|revision| FromHex::from_hex(&revision.manifest_sha256).ok());
            let commit = served.fs.commit().map(str::to_owned);
            traffic.inputs.push(Input { source, manifest_sha256: digest.map(Digest), commit });
        }
    }
    daemon.drain_unless_interrupted(orders).await?;
    if !may_seal {
        return Ok(());
    }
    let progress = Arc::new(revision::Progress::default());
    let mut sealing = std::pin::pin!(seal(daemon, traffic, &progress));
    tokio::select! {
        sealed = &mut sealing => sealed,
        () = orders.interrupted() => {
            progress.stop.cancel();
            sealing.await
        }
    }
}

/// Hashes come from the cache, where the uploads have just gone.
async fn seal(
    daemon: &Daemon,
    traffic: &mut Traffic,
    progress: &Arc<revision::Progress>,
) -> anyhow::Result<()> {
    let request = revision::Request { inputs: traffic.inputs.clone(), ..Default::default() };
    let written = daemon.specs.iter().filter(|spec| spec.options.access == Access::Rw);
    for (spec, output) in written.zip(&mut traffic.outputs) {
        let cache = Some(daemon.host.cache.clone());
        let sealed = revision::seal(&spec.source, &spec.options, &request, cache, progress).await;
        let sealed = sealed.with_context(|| format!("cannot seal {}", spec.source))?;
        sealed.warning().iter().for_each(logging::say);
        output.manifest_sha256 = Some(sealed.manifest_sha256);
    }
    Ok(())
}

pub fn count(traffic: &mut Traffic) {
    let read = |counters: [(&str, &Counter); 5]| -> BTreeMap<_, _> {
        counters.map(|(name, counter)| (name.to_owned(), counter.get())).into()
    };
    traffic.requests = read([
        ("get", &origin::figures::GETS),
        ("head", &origin::figures::HEADS),
        ("list", &origin::figures::LISTS),
        ("put", &origin::figures::PUTS),
        ("delete", &origin::figures::DELETES),
    ]);
    traffic.bytes = read([
        ("ram", &cache::figures::RAM_HIT_BYTES),
        ("disk", &cache::figures::DISK_HIT_BYTES),
        ("shared", &cache::figures::SHARED_HIT_BYTES),
        ("store", &origin::figures::READ_BYTES),
        ("uploaded", &origin::figures::WRITTEN_BYTES),
    ]);
}
