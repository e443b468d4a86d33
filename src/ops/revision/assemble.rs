//! What `publish` and `seal` share: from a claim to a complete manifest, with its packs and parts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{anyhow, bail};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};

use super::packer::Packer;
use super::target::Target;
use super::{Outcome, some_of, stored};
use crate::config::Patterns;
use crate::index::is_zip;
use crate::manifest::{File, Head, MAX_PACKED_BYTES, Part, Status};
use crate::origin::Origin;

/// Files are worked on in any order within a round, and listed when it is over.
const ROUND_FILES: usize = 20_000;
const SMALL_AT_ONCE: usize = 128;
const LARGE_AT_ONCE: usize = 16;
/// A list up to this long stays in `_SUCCESS.json`.
const INLINE_BYTES: usize = 1 << 20;
const PART_TEXT_BYTES: usize = 8 << 20;
/// How long a failed run may spend on each step of leaving things tidy.
const TIDY_TIME: Duration = Duration::from_secs(10);

/// The files of a new revision, numbered in path order.
pub trait Supply: Send + Sync + 'static {
    /// Whether a failed run should remove a pending manifest that it wrote itself.
    const WITHDRAWS: bool;

    fn count(&self) -> usize;

    fn size(&self, number: usize) -> u64;

    /// Makes sure that the file is stored, and describes it. The bytes of a small one come too.
    fn take(
        &self,
        number: usize,
        target: &Target,
    ) -> impl Future<Output = anyhow::Result<(File, Bytes)>> + Send;

    /// The last check before the revision is completed.
    fn confirm(&self, target: &Target, written: &Written) -> impl Future<Output = anyhow::Result<()>>;
}

/// The path and ETag of each file in the manifest. Empty where nothing else can have been writing.
#[derive(Default)]
pub struct Written(BTreeMap<String, Option<String>>);

impl Written {
    /// Fails unless the prefix now holds exactly these.
    pub async fn check(&self, target: &Target) -> anyhow::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let location = &target.claim.location;
        let listing = target.store.list_all(&location.prefix).await?;
        stored::refuse_if_owed(&listing, location)?;
        let is_ours = |path: &str, etag: &str| {
            self.0
                .get(path)
                .is_some_and(|ours| etag.is_empty() || ours.as_ref().is_none_or(|ours| ours == etag))
        };
        let others = stored::data(&listing, &location.prefix)
            .filter(|(path, listed)| !is_ours(path, &listed.etag) && !path.ends_with('/'))
            .map(|(path, _)| path);
        let gone = self.0.keys().filter(|path| stored::position(&listing, &target.key(path)).is_none());
        match some_of(others.chain(gone.map(String::as_str))) {
            Some(names) => bail!("something else changed {location} meanwhile: {names}"),
            None => Ok(()),
        }
    }
}

/// Takes every file of `source` and completes the revision, or else gives the claim up.
pub async fn assemble<S: Supply>(
    source: S,
    target: Target,
    pack: bool,
    archives: &Patterns,
) -> anyhow::Result<Outcome> {
    let (source, target) = (Arc::new(source), Arc::new(target));
    let claim = &target.claim;
    let over = target.progress.stop.child_token();
    let building = async {
        let head = over.run_until_cancelled(build(&source, &target, pack, archives)).await;
        over.cancel();
        head.unwrap_or_else(|| Err(anyhow!("interrupted; the same command resumes")))
    };
    let keeping = claim.keep(&over).inspect(|_| over.cancel());
    let (head, kept) = tokio::join!(building, keeping);
    let outcome = match kept.and(head) {
        Ok(head) => claim.complete(&head, target.retain_until).await.map(|manifest_sha256| Outcome {
            source: claim.location.to_string(),
            manifest_sha256,
            files: target.files.get(),
            bytes: head.total_bytes.unwrap_or_default(),
            uploaded_files: target.uploaded_files.get(),
            uploaded_bytes: target.uploaded_bytes.get(),
            copied_files: target.copied_files.get(),
            packs: head.packs.len() as u64,
            inputs: head.inputs,
            conditional_writes: claim.conditional,
        }),
        Err(cause) => Err(cause),
    };
    if outcome.is_err() {
        target.failed.cancel();
        target.tasks.close();
        let is_quiet = tokio::time::timeout(TIDY_TIME, target.tasks.wait()).await.is_ok();
        // If these fail too, the lease runs out by itself.
        if S::WITHDRAWS && !claim.resumed {
            let _ = tokio::time::timeout(TIDY_TIME, claim.withdraw()).await;
        } else if is_quiet {
            let _ = tokio::time::timeout(TIDY_TIME, claim.release()).await;
        }
    }
    outcome
}

async fn build<S: Supply>(
    source: &Arc<S>,
    target: &Arc<Target>,
    pack: bool,
    archives: &Patterns,
) -> anyhow::Result<Head> {
    let claim = &target.claim;
    let sizes = (0..source.count()).map(|number| source.size(number));
    let total_bytes = sizes.clone().sum();
    target.progress.total_bytes.set(total_bytes);
    let mut packer = (pack || target.base.is_packed())
        .then(|| Packer::new(sizes.filter(|&size| size <= MAX_PACKED_BYTES).sum()));
    let (mut list, mut written) = (List::default(), Written::default());
    let mut tars = BTreeMap::new();
    let may_have_rivals = S::WITHDRAWS || claim.resumed || !claim.conditional;
    for start in (0..source.count()).step_by(ROUND_FILES) {
        let numbers = start..source.count().min(start + ROUND_FILES);
        for file in round(source, target, numbers, &mut packer).await? {
            if may_have_rivals {
                written.0.insert(file.path.clone(), file.etag.clone());
            }
            target.files.add((!file.is_directory()).into());
            // A zip has a table of its own.
            if file.size > 0 && archives.matches(&file.path) && !is_zip(&file.path) {
                tars.insert(file.sha256.0, file.clone());
            }
            list.add(file, target).await?;
        }
    }
    let mut head = list.finish(target).await?;
    if let Some(packer) = packer {
        head.packs = packer.finish(target).await?;
    }
    target.progress.enter("indexing archives");
    head.archives = super::archives::store_tables(tars.into_values().collect(), target).await?;
    target.progress.enter("checking");
    source.confirm(target, &written).await?;
    head.status = Status::Complete;
    head.created = Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
    head.location = Some(claim.location.to_string());
    head.inputs.clone_from(&claim.inputs);
    head.file_count = Some(source.count() as u64);
    head.total_bytes = Some(total_bytes);
    Ok(head)
}

/// Small files come back in order, for the packs. Large ones run beside them, so as not to hold them up.
async fn round<S: Supply>(
    source: &Arc<S>,
    target: &Arc<Target>,
    numbers: Range<usize>,
    packer: &mut Option<Packer>,
) -> anyhow::Result<Vec<File>> {
    let (small, large): (Vec<_>, Vec<_>) =
        numbers.partition(|&number| source.size(number) <= MAX_PACKED_BYTES);
    let take = |number| {
        let (source, shared) = (source.clone(), target.clone());
        let task = target.tasks.spawn(async move { source.take(number, &shared).await });
        async { task.await? }
    };
    let small = async {
        let (mut taken, mut files) = (stream::iter(small).map(take).buffered(SMALL_AT_ONCE), Vec::new());
        while let Some((mut file, bytes)) = taken.try_next().await? {
            if let Some(packer) = packer.as_mut().filter(|_| file.size > 0) {
                file.pack = Some(packer.add(&file, &bytes, target).await?);
            }
            files.push(file);
        }
        anyhow::Ok(files)
    };
    let large = stream::iter(large).map(take).buffer_unordered(LARGE_AT_ONCE).map_ok(|(file, _)| file);
    let (mut files, large): (_, Vec<_>) = tokio::try_join!(small, large.try_collect())?;
    files.extend(large);
    files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}

/// The manifest's entries: in the head while they are few, then in parts.
#[derive(Default)]
struct List {
    inline: Vec<File>,
    lines: Vec<u8>,
    parts: Vec<Part>,
}

impl List {
    async fn add(&mut self, file: File, target: &Target) -> anyhow::Result<()> {
        serde_json::to_writer(&mut self.lines, &file)?;
        self.lines.push(b'\n');
        if self.fits_inline() {
            self.inline.push(file);
        } else if self.lines.len() >= PART_TEXT_BYTES {
            self.store_part(target).await?;
        }
        Ok(())
    }

    fn fits_inline(&self) -> bool {
        self.parts.is_empty() && self.lines.len() <= INLINE_BYTES
    }

    async fn store_part(&mut self, target: &Target) -> anyhow::Result<()> {
        let (part, bytes) = Part::encode(&self.lines)?;
        target.put(&part.path(), bytes, part.sha256).await?;
        self.parts.push(part);
        self.lines.clear();
        Ok(())
    }

    async fn finish(mut self, target: &Target) -> anyhow::Result<Head> {
        let mut head = Head::default();
        if self.fits_inline() {
            head.files = Some(self.inline);
            return Ok(head);
        }
        if !self.lines.is_empty() {
            self.store_part(target).await?;
        }
        (head.parts, head.sorted) = (self.parts, true);
        Ok(head)
    }
}
