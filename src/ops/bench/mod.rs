//! `bench`: the user's own files read straight from the store, then through a cold and a warm mount.
//!
//! - Nothing is written to the store or to a shared cache.
//! - The cache is a scratch one on the real cache's drives, and is removed afterwards.

pub mod mounted;
pub mod pass;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tempfile::TempDir;

use crate::config::{Location, Options, Prefetch, Size};
use crate::control::Client;
use crate::index::{Index, Inquiry, NodeId};
use crate::metrics::Snapshot;
use crate::origin::{ObjectRef, Origin, Priority, StoreError, figures};
use mounted::Mounted;
use pass::{FileTally, Step, Tally, read_files};

pub struct Plan {
    pub source: Location,
    pub options: Options,
    /// Each `-o` as the user wrote it, for the mount.
    pub written_options: Vec<String>,
    pub max_bytes: u64,
    pub max_files: usize,
    pub readers: usize,
}

#[derive(Serialize)]
pub struct Outcome {
    source: String,
    files: u64,
    bytes: u64,
    /// False if the limits left part of the source unread.
    whole_source: bool,
    readers: usize,
    steps: Vec<Step>,
}

/// The files to read, in a shuffled order.
struct Sample {
    files: Vec<Sampled>,
    whole_source: bool,
}

struct Sampled {
    path: String,
    object: ObjectRef,
    /// Less than its size for the file in which the limit falls.
    bytes: u64,
}

/// `doing` is told the name of each step as it begins.
pub async fn run(mut plan: Plan, doing: impl Fn(&str)) -> anyhow::Result<Outcome> {
    let home = scratch_in(std::env::temp_dir())?;
    let caches = plan.options.cache_dirs.drain(..).map(scratch_in).collect::<anyhow::Result<Vec<_>>>()?;
    plan.options.cache_dirs = caches.iter().map(|cache| cache.path().to_owned()).collect();

    doing("listing");
    let store = crate::origin::connect(&plan.source, &plan.options).await?.origin;
    let index =
        Index::open(Inquiry::start(store.clone(), &plan.source), &plan.options, None, &Default::default())
            .await?;
    let sample = choose(&index, &plan).await;
    index.close().await;
    let sample = sample?;
    ensure!(!sample.files.is_empty(), "{} holds no files; check the prefix", plan.source);

    doing("direct");
    let own_requests = || requests(&Snapshot::of(&[figures::FIGURES]));
    let before = own_requests();
    let (took, direct) = read_direct(&*store, &sample, plan.readers).await?;
    let mut steps = vec![Step::new("direct", took, direct, own_requests() - before)];

    doing("mounting");
    let mount = Mounted::start(&home.path().join("mount"), |command| {
        for options in plan.written_options.iter().chain([&overrides(&plan, &sample)]) {
            command.arg("-o").arg(options);
        }
        command.arg(plan.source.to_string());
    })
    .await?;
    let files: Arc<[_]> = sample.files.iter().map(|file| (mount.path.join(&file.path), file.bytes)).collect();
    let mount_requests = || anyhow::Ok(requests(&Client::connect(&mount.path)?.status()?.figures));
    for name in ["cold", "warm"] {
        doing(name);
        let before = mount_requests()?;
        let (took, read) = read_files(&files, plan.readers).await?;
        ensure!(
            read == direct,
            "the {name} pass read other bytes than the direct one; did the source change?"
        );
        steps.push(Step::new(name, took, read, mount_requests()? - before));
    }
    mount.unmount()?;

    let (source, whole_source) = (plan.source.to_string(), sample.whole_source);
    Ok(Outcome {
        source,
        files: direct.files,
        bytes: direct.bytes,
        whole_source,
        readers: plan.readers,
        steps,
    })
}

/// A new directory on the drive of `dir`, which need not exist yet.
pub fn scratch_in(dir: PathBuf) -> anyhow::Result<TempDir> {
    let existing = dir.ancestors().find(|dir| dir.is_dir()).unwrap_or(&dir);
    let scratch = TempDir::with_prefix_in("warmfs-scratch-", existing);
    scratch.with_context(|| format!("cannot make a directory in {}", existing.display()))
}

async fn choose(index: &Arc<Index>, plan: &Plan) -> anyhow::Result<Sample> {
    let mut sample = Sample { files: Vec::new(), whole_source: true };
    let mut bytes_left = plan.max_bytes;
    let mut walk = index.files_under(NodeId::ROOT, None);
    while let Some(file) = walk.next().await? {
        if bytes_left == 0 || sample.files.len() == plan.max_files {
            sample.whole_source = false;
            break;
        }
        let Some((path, mut object)) = index.path(file.id).zip(index.object(file.id)) else { continue };
        if object.sha256.is_some() {
            // A revision that was copied here has other ETags than its manifest names.
            (object.etag, object.version_id) = (None, None);
        }
        let bytes = file.size.min(bytes_left);
        bytes_left -= bytes;
        sample.whole_source &= bytes == file.size;
        sample.files.push(Sampled { path, object, bytes });
    }
    fastrand::shuffle(&mut sample.files);
    Ok(sample)
}

/// One GET for each file, as a loader with an S3 client of its own would send.
async fn read_direct(
    store: &dyn Origin,
    sample: &Sample,
    readers: usize,
) -> Result<(Duration, Tally), StoreError> {
    let read = async |(number, file): (usize, &Sampled)| {
        let mut tally = FileTally::new(number);
        let mut body = store.read(&file.object, 0..file.bytes, Priority::Demand.into()).await?;
        while let Some(chunk) = body.next().await? {
            tally.add(&chunk);
        }
        Ok(tally.finish())
    };
    let began = Instant::now();
    let reads = stream::iter(sample.files.iter().enumerate()).map(read).buffer_unordered(readers);
    let tallies: Vec<Tally> = reads.try_collect().await?;
    Ok((began.elapsed(), tallies.into_iter().sum()))
}

/// What outranks the user's options, so that the mount touches nothing else and stays near the limits.
fn overrides(plan: &Plan, sample: &Sample) -> String {
    let mut options = "ro,shared_cache=none,metrics=off,cache_dir=none".to_owned();
    for dir in &plan.options.cache_dirs {
        options += &format!(",cache_dir=\"{}\"", dir.display());
    }
    if !sample.whole_source || plan.options.prefetch == Prefetch::All {
        options += ",prefetch=off";
    }
    if sample.files.iter().any(|file| file.bytes < file.object.size) {
        let readahead =
            plan.options.readahead.unwrap_or(u64::MAX).min(plan.max_bytes / 4).max(plan.options.block_size);
        options += &format!(",readahead={readahead}");
    }
    options
}

fn requests(figures: &Snapshot) -> u64 {
    ["store_get_total", "store_head_total", "store_list_total"].iter().map(|name| figures.number(name)).sum()
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { source, files, readers, .. } = self;
        writeln!(f, "{files} files, {}, from {source}, shuffled, {readers} readers\n", Size(self.bytes))?;
        Step::table(&self.steps, f)?;
        if !self.whole_source {
            writeln!(f, "\nThat is part of the source, so the mount didn't prefetch or use packs.")?;
        }
        Ok(())
    }
}
