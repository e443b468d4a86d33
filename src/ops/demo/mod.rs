//! `demo`: a whole job against an embedded store.
//!
//! It uses none of the user's credentials, options or caches, and leaves nothing behind.

mod memory;
mod server;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use serde::Serialize;

use super::bench::mounted::Mounted;
use super::bench::pass::{FileTally, Step, Tally, read_files};
use super::bench::scratch_in;
use crate::config::Size;
pub use server::Server;

const BUCKET: &str = "demo";
/// About what a cloud store in the same region takes to answer.
const LATENCY: Duration = Duration::from_millis(20);
const CLASSES: usize = 10;
const SAMPLES: usize = 2000;
const READERS: usize = 8;
const CHECKPOINT: &str = "checkpoint-1/model.bin";
const CHECKPOINT_BYTES: usize = 64 << 20;

#[derive(Serialize)]
pub struct Outcome {
    store_latency_seconds: f64,
    files: u64,
    bytes: u64,
    checkpoint_bytes: u64,
    steps: Vec<Step>,
}

/// `doing` is told the name of each step as it begins.
pub async fn run(doing: impl Fn(&str)) -> anyhow::Result<Outcome> {
    doing("making a dataset");
    let home = scratch_in(std::env::temp_dir())?;
    let server = Server::start(LATENCY).await?;
    let mount_point = home.path().join("mount");
    let (mut files, mut tallies) = (Vec::new(), Vec::new());
    for number in 0..SAMPLES {
        let key = format!("dataset/class-{}/{number:05}.bin", number % CLASSES);
        let bytes = random_bytes(fastrand::usize(4 << 10..12 << 10));
        let mut tally = FileTally::new(number);
        tally.add(&bytes);
        tallies.push(tally.finish());
        files.push((mount_point.join(&key), u64::MAX));
        server.memory.insert(BUCKET, key, bytes);
    }
    let (files, dataset) = (Arc::from(files), tallies.into_iter().sum::<Tally>());
    let checkpoint = random_bytes(CHECKPOINT_BYTES);

    let mut timer = Timer { server: &server, doing: &doing, steps: Vec::new() };
    let mount = timer.time("mount", (0, 0), mount(&server, home.path(), &mount_point)).await?;
    for name in ["cold read", "warm read"] {
        let (_, read) = timer.time(name, (dataset.files, dataset.bytes), read_files(&files, READERS)).await?;
        ensure!(read == dataset, "the {name} gave other bytes than the store holds");
    }
    let path = mount_point.join("output").join(CHECKPOINT);
    timer.time("save", (1, checkpoint.len() as u64), save(&path, &checkpoint)).await?;
    timer.time("unmount", (0, 0), async { mount.unmount() }).await?;
    let stored = server.memory.get(BUCKET, &format!("output/{CHECKPOINT}"));
    ensure!(stored.as_ref() == Some(&checkpoint), "the store doesn't hold the checkpoint that was saved");

    Ok(Outcome {
        store_latency_seconds: LATENCY.as_secs_f64(),
        files: dataset.files,
        bytes: dataset.bytes,
        checkpoint_bytes: checkpoint.len() as u64,
        steps: timer.steps,
    })
}

struct Timer<'a> {
    server: &'a Server,
    doing: &'a dyn Fn(&str),
    steps: Vec<Step>,
}

impl Timer<'_> {
    async fn time<T>(
        &mut self,
        name: &'static str,
        (files, bytes): (u64, u64),
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        (self.doing)(name);
        let (began, before) = (Instant::now(), self.server.requests());
        let value = work.await?;
        let (seconds, requests) = (began.elapsed().as_secs_f64(), self.server.requests() - before);
        self.steps.push(Step { name, seconds, files, bytes, requests });
        Ok(value)
    }
}

async fn mount(server: &Server, home: &Path, mount_point: &Path) -> anyhow::Result<Mounted> {
    Mounted::start(mount_point, |command| {
        for name in server.rival_variables() {
            command.env_remove(name);
        }
        command.envs(server.variables.clone()).env("AWS_CONFIG_FILE", "/dev/null");
        command.env("WARMFS_CACHE_DIR", home.join("cache")).env("WARMFS_SPOOL_DIR", home.join("spool"));
        command
            .arg(format!("--dir=dataset=s3://{BUCKET}/dataset"))
            .arg(format!("--dir=output=s3://{BUCKET}/output,rw"));
    })
    .await
}

async fn save(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let written =
        path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, bytes));
    written.with_context(|| format!("cannot write {}", path.display()))
}

fn random_bytes(len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes.into()
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (files, bytes, millis) = (self.files, Size(self.bytes), LATENCY.as_millis());
        writeln!(f, "{files} files, {bytes}, in an embedded S3 store that takes {millis} ms to answer\n")?;
        Step::table(&self.steps, f)?;
        writeln!(
            f,
            "\nBoth reads gave the right bytes, and the {} checkpoint is in the store.",
            Size(self.checkpoint_bytes)
        )
    }
}
