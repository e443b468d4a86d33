//! Credentials, clock, the store's speed and features, and what a source holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::Check;
use super::drive::per_second;
use crate::config::{Access, MountSpec, Options, Scheme, Size};
use crate::index::{Index, IndexError, Inquiry, NodeId};
use crate::origin::s3::Store;
use crate::origin::{self, ObjectRef, Origin, Priority, Sink, StoreError};

const PATIENCE: Duration = Duration::from_secs(10);
const LISTING_TIME: Duration = Duration::from_secs(20);
const READING_TIME: Duration = Duration::from_secs(3);
const SAMPLE_FILES: usize = 512;
const SAMPLE_BYTES: u64 = 256 << 20;
const PIECE_BYTES: u64 = 8 << 20;
const PARALLEL_READS: usize = 32;
const SMALL_BYTES: u64 = 1 << 20;
/// Signatures are refused at 15 minutes.
const WORRYING_SKEW_SECONDS: u64 = 60;
const DISTANT: Duration = Duration::from_millis(100);

/// What a source holds, and how fast a sample of it arrived.
#[derive(Default, Serialize)]
pub(super) struct Dataset {
    pub source: String,
    pub files: u64,
    pub bytes: u64,
    /// Those of at most 1 MiB.
    pub small_files: u64,
    /// False when the listing was cut short, so that the counts are lower bounds.
    pub counted_all: bool,
    pub has_manifest: bool,
    pub packed: bool,
    pub store_bytes_per_second: u64,
    pub store_requests_per_second: u64,
}

/// All that can be learnt without a bucket to ask.
pub(super) async fn credentials(options: &Options) -> Check {
    match Store::connect("warmfs", options).await {
        Ok(_) => Check::ok("credentials", "not tried: give a source to check them, the clock and the store"),
        Err(error) => Check::warn("credentials", &error, fix(&error, Scheme::S3)),
    }
}

/// Adds this source's checks. Returns what it holds, if that is data to be read.
pub(super) async fn examine(mount: &MountSpec, checks: &mut Vec<Check>) -> Option<Dataset> {
    let MountSpec { source, options, .. } = mount;
    let refusal = |error: &StoreError| refusal(error, source.scheme);
    let (store, sink) = match origin::connect(source, options).await {
        Ok(connected) => (connected.origin.impatient(PATIENCE), connected.sink.impatient(PATIENCE)),
        Err(error) => {
            checks.push(refusal(&error));
            return None;
        }
    };
    checks.extend(server(&*store).await);
    // The index would otherwise be saved in the cache, which may not exist yet.
    let traceless = Options { cache_dirs: Vec::new(), ..options.clone() };
    let index =
        match Index::open(Inquiry::start(store.clone(), source), &traceless, None, &Default::default()).await
        {
            Ok(index) => index,
            Err(error) => {
                checks.push(match error {
                    IndexError::Store(error) => refusal(&error),
                    error => Check::fail("source", error, "mount another prefix, or publish this one again"),
                });
                return None;
            }
        };
    checks.push(Check::ok("credentials", format!("accepted for listing {source}")));
    let sealed = index.revision().is_some_and(|revision| revision.complete);
    let mut dataset = None;
    if options.access == Access::Rw && sealed {
        checks.push(Check::fail(
            "source",
            format!("{source} is a sealed revision"),
            "mount it ro or overlay",
        ));
    } else if options.access == Access::Rw {
        checks.push(writing(&*sink).await);
    } else if options.access == Access::Ro && index.is_empty_prefix() {
        checks.push(Check::fail(
            "source",
            format!("{source} holds no objects"),
            "check the prefix's spelling",
        ));
    } else {
        let mut found = Dataset { source: source.to_string(), has_manifest: sealed, ..Dataset::default() };
        checks.push(survey(&*store, &index, &mut found).await);
        dataset = Some(found);
    }
    index.close().await;
    dataset
}

fn refusal(error: &StoreError, scheme: Scheme) -> Check {
    let about_identity = matches!(error, StoreError::Denied { .. } | StoreError::Config(_));
    Check::fail(if about_identity { "credentials" } else { "store" }, error, fix(error, scheme))
}

fn fix(error: &StoreError, scheme: Scheme) -> &'static str {
    match error {
        _ if !scheme.is_s3() => "correct the source, or the setting that is named",
        StoreError::Denied { action, .. } if action.starts_with("CreateSession") => {
            "give warmfs an identity that has s3express:CreateSession on the bucket"
        }
        StoreError::Denied { .. } | StoreError::Config(_) => {
            "give warmfs an identity that has s3:ListBucket and s3:GetObject on the bucket"
        }
        _ => "correct the source, -o endpoint=URL or -o region=NAME",
    }
}

/// Says nothing where the server doesn't answer: listing will report that.
async fn server(store: &dyn Origin) -> Vec<Check> {
    let Ok(Some(mut info)) = store.server_info().await else { return Vec::new() };
    // The first request also paid for the connection.
    for _ in 0..4 {
        info.latency = store
            .server_info()
            .await
            .ok()
            .flatten()
            .map_or(info.latency, |again| again.latency.min(info.latency));
    }
    let name = info.name.as_deref().unwrap_or("the server");
    let finding = format!("{name} in {} answers in {:.1?}", info.region, info.latency);
    let latency = if info.latency > DISTANT {
        Check::warn("store", finding, "use a store nearer to this machine, or -o prefetch=all")
    } else {
        Check::ok("store", finding)
    };
    let clock = info.clock_skew_seconds.map(|skew| {
        let finding = format!("{} s from the store's", skew.unsigned_abs());
        if skew.unsigned_abs() < WORRYING_SKEW_SECONDS {
            return Check::ok("clock", finding);
        }
        Check::warn("clock", finding + "; stores refuse requests at 900 s", "timedatectl set-ntp true")
    });
    [latency].into_iter().chain(clock).collect()
}

async fn writing(sink: &dyn Sink) -> Check {
    match sink.probe().await {
        Ok(true) => Check::ok("writing", "allowed, and the store honours conditional writes"),
        Ok(false) => Check::warn(
            "writing",
            "allowed, but the store lacks conditional writes",
            "never run two publish or seal commands on one prefix at once",
        ),
        Err(error) => Check::fail(
            "writing",
            error,
            "allow writes there (s3:PutObject and s3:DeleteObject in S3), or mount ro",
        ),
    }
}

async fn survey(store: &dyn Origin, index: &Arc<Index>, dataset: &mut Dataset) -> Check {
    let mut sample = Vec::new();
    match tokio::time::timeout(LISTING_TIME, count(index, dataset, &mut sample)).await {
        Ok(Ok(())) => dataset.counted_all = true,
        Ok(Err(error)) => {
            return Check::warn("reading", error, "run doctor again; if it stays, check the store");
        }
        Err(_) => {}
    }
    match read_sample(store, &sample, dataset).await {
        Ok(()) => {
            let (rate, requests) = (Size(dataset.store_bytes_per_second), dataset.store_requests_per_second);
            Check::ok("reading", format!("a sample came at {rate}/s, {requests} requests a second"))
        }
        Err(error) if error.is_archived() => {
            Check::warn("reading", error, "restore the archived objects, or mount a prefix without them")
        }
        Err(error) => Check::warn("reading", error, "allow reads there (s3:GetObject in S3)"),
    }
}

/// Counts the files, and keeps a uniform sample of them.
async fn count(
    index: &Arc<Index>,
    dataset: &mut Dataset,
    sample: &mut Vec<ObjectRef>,
) -> Result<(), IndexError> {
    let mut walk = index.files_under(NodeId::ROOT, None);
    while let Some(file) = walk.next().await? {
        dataset.files += 1;
        dataset.bytes = dataset.bytes.saturating_add(file.size);
        dataset.small_files += u64::from(file.size <= SMALL_BYTES);
        if fastrand::u64(..dataset.files) < SAMPLE_FILES as u64 {
            dataset.packed |= index.placement(file.id).pack.is_some();
            if sample.len() == SAMPLE_FILES {
                sample.swap_remove(fastrand::usize(..SAMPLE_FILES));
            }
            sample.extend(index.object(file.id));
        }
    }
    Ok(())
}

async fn read_sample(
    store: &dyn Origin,
    sample: &[ObjectRef],
    dataset: &mut Dataset,
) -> Result<(), StoreError> {
    let pieces = sample.iter().flat_map(|object| {
        let starts = (0..object.size).step_by(PIECE_BYTES as usize);
        starts.map(move |start| (object, start..object.size.min(start + PIECE_BYTES)))
    });
    let mut asked_bytes = 0;
    let pieces = pieces.take_while(|(_, range)| {
        asked_bytes += range.end - range.start;
        asked_bytes <= SAMPLE_BYTES
    });
    // Counted as it arrives, so that a slow link still gives a figure when time is up.
    let (bytes, requests) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let read = async |(object, range)| {
        let mut body = store.read(object, range, Priority::Demand.into()).await?;
        while let Some(part) = body.next().await? {
            bytes.set(bytes.get() + part.len() as u64);
        }
        requests.set(requests.get() + 1);
        Ok::<_, StoreError>(())
    };
    let began = Instant::now();
    let reads = stream::iter(pieces).map(read).buffer_unordered(PARALLEL_READS);
    let outcomes: Vec<_> = reads.take_until(tokio::time::sleep(READING_TIME)).collect().await;
    dataset.store_bytes_per_second = per_second(bytes.get(), began);
    dataset.store_requests_per_second = per_second(requests.get(), began);
    outcomes.into_iter().collect()
}
