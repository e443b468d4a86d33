//! Making revisions and checking them: `publish`, `seal` and `verify`.
//!
//! - `_SUCCESS.json` is pending before the first byte of data is written, and complete after the last.
//! - A complete manifest is never replaced, and no data is ever deleted.
//! - An object that is already there counts only once its content is known to be right.

mod archives;
mod assemble;
mod attributes;
mod base;
mod claim;
mod diff;
mod local;
mod packer;
mod publish;
mod remote;
mod seal;
pub(super) mod stored;
mod target;
mod verify;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, bail};
use parking_lot::Mutex;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::config::{Location, Options, Size};
use crate::manifest::{self, Digest, Head, Input};
use crate::metrics::Gauge;
use crate::origin::{self, Origin};
pub use diff::diff;
pub use publish::publish;
pub use remote::publish_source;
pub use seal::seal;
pub use verify::{verify_directory, verify_store};

/// What a new revision gets beside its files.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub pack: bool,
    /// Object Lock retention, counted from the start of the run.
    pub lock: Option<Duration>,
    pub inputs: Vec<Input>,
    /// A revision in the same bucket, from which files that have not changed are copied.
    pub base: Option<Location>,
}

/// How far a job is, and the way to stop it.
pub struct Progress {
    pub phase: Mutex<&'static str>,
    pub total_bytes: Gauge,
    pub done_bytes: Gauge,
    /// Ends `publish` and `seal` in good order, so that the next run can start at once.
    pub stop: CancellationToken,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            phase: Mutex::new("listing"),
            total_bytes: Gauge::new(),
            done_bytes: Gauge::new(),
            stop: CancellationToken::new(),
        }
    }
}

impl Progress {
    fn enter(&self, phase: &'static str) {
        *self.phase.lock() = phase;
    }

    async fn unless_stopped<T>(&self, step: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        self.stop.run_until_cancelled(step).await.context("interrupted")?
    }
}

/// A revision that was completed.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub source: String,
    pub manifest_sha256: Digest,
    pub files: u64,
    pub bytes: u64,
    /// Of the files, not of packs and parts. The rest were in the store already, or in the base.
    pub uploaded_files: u64,
    pub uploaded_bytes: u64,
    /// From the base, within the store.
    pub copied_files: u64,
    pub packs: u64,
    pub inputs: Vec<Input>,
    /// Whether the store itself kept other writers out.
    pub conditional_writes: bool,
}

impl Outcome {
    pub fn warning(&self) -> Option<&'static str> {
        (!self.conditional_writes).then_some(
            "this store lacks conditional writes, so it cannot keep two publishers of one prefix apart \
             for certain; run one at a time",
        )
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} is complete: {} files, {}", self.source, self.files, Size(self.bytes))?;
        if self.uploaded_files > 0 {
            write!(f, "; uploaded {} files, {}", self.uploaded_files, Size(self.uploaded_bytes))?;
        }
        if self.copied_files > 0 {
            write!(f, "; copied {} files from the base", self.copied_files)?;
        }
        if self.packs > 0 {
            write!(f, "; {} {}", self.packs, if self.packs == 1 { "pack" } else { "packs" })?;
        }
        write!(f, "\nmanifest sha256 {}", self.manifest_sha256)
    }
}

/// Names complete revisions by their manifest hashes.
pub async fn resolve_inputs(sources: &[Location], options: &Options) -> anyhow::Result<Vec<Input>> {
    let mut inputs = Vec::new();
    for source in sources {
        let store = origin::connect(source, options).await?.origin;
        let head = complete_head(&*store, source).await.with_context(|| format!("--input {source}"))?;
        let input = Input {
            source: source.to_string(),
            manifest_sha256: Some(head.sha256),
            commit: store.commit().map(str::to_owned),
        };
        if !inputs.contains(&input) {
            inputs.push(input);
        }
    }
    Ok(inputs)
}

async fn complete_head(store: &dyn Origin, location: &Location) -> anyhow::Result<Head> {
    require_complete(manifest::probe(store, location).await?.and_then(|(head, _)| head), location)
}

fn require_complete(head: Option<Head>, place: &dyn fmt::Display) -> anyhow::Result<Head> {
    match head {
        Some(head) if head.is_complete() => Ok(head),
        Some(_) => bail!("{place} is a pending revision: its manifest is not complete"),
        None => bail!("{place} has no warmfs manifest; `warmfs publish` and `warmfs seal` write one"),
    }
}

/// The first few of some names, for a message.
fn some_of(names: impl IntoIterator<Item = impl fmt::Display>) -> Option<String> {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(5).map(|name| name.to_string()).collect();
    match names.count() {
        0 if shown.is_empty() => None,
        0 => Some(shown.join(", ")),
        more => Some(format!("{} and {more} more", shown.join(", "))),
    }
}

/// One line for each path, after the word for its list.
fn write_paths(f: &mut fmt::Formatter, lists: [(&str, &Vec<String>); 3]) -> fmt::Result {
    for (word, path) in lists.into_iter().flat_map(|(word, paths)| paths.iter().map(move |path| (word, path)))
    {
        if path.contains(char::is_control) {
            writeln!(f, "{word:8}{path:?}")?;
        } else {
            writeln!(f, "{word:8}{path}")?;
        }
    }
    Ok(())
}
