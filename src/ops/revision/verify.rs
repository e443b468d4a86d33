//! `verify`: compares a prefix or a directory with a manifest, by reading every byte.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::local::{self, Links};
use super::{Progress, complete_head, require_complete, stored, write_paths};
use crate::config::{Location, Options, Size};
use crate::manifest::{Digest, File, FileHasher, Files, Head, MAX_PACKED_BYTES, PartsAt};
use crate::origin::{self, Listed, Origin, SYMLINK_SUFFIX, StoreError};

const AT_ONCE: usize = 128;
const LARGE_AT_ONCE: usize = 16;
const LOCAL_AT_ONCE: usize = 32;

/// How a tree differs from its manifest. The lists are sorted.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub ok: bool,
    pub manifest_sha256: Digest,
    pub files: u64,
    pub bytes: u64,
    pub missing: Vec<String>,
    pub changed: Vec<String>,
    pub extra: Vec<String>,
}

enum Finding {
    Same,
    Missing,
    Changed,
}

impl Finding {
    fn of(is_same: bool) -> Self {
        if is_same { Self::Same } else { Self::Changed }
    }
}

impl Report {
    fn new(head: &Head, progress: &Progress) -> Self {
        progress.enter("verifying");
        progress.total_bytes.set(head.total_bytes.unwrap_or_default());
        Self { manifest_sha256: head.sha256, ..Self::default() }
    }

    /// Runs `check` on every entry of the manifest.
    async fn check_all<F>(
        &mut self,
        files: Files,
        at_once: usize,
        mut check: impl FnMut(File) -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<Finding>> + Send + 'static,
    {
        let batches = stream::try_unfold(files, |mut files| async {
            anyhow::Ok(files.next().await?.map(|batch| (stream::iter(batch).map(anyhow::Ok), files)))
        });
        let findings = batches.try_flatten().map_ok(|file| {
            let (path, size) = (file.path.clone(), file.size);
            let task = AbortOnDropHandle::new(tokio::spawn(check(file)));
            async move { Ok((task.await?.with_context(|| format!("cannot read {path}"))?, path, size)) }
        });
        let mut findings = std::pin::pin!(findings.try_buffer_unordered(at_once));
        while let Some((finding, path, size)) = findings.try_next().await? {
            self.files += u64::from(!path.ends_with('/'));
            self.bytes = self.bytes.saturating_add(size);
            self.record(finding, path);
        }
        Ok(())
    }

    fn record(&mut self, finding: Finding, path: String) {
        match finding {
            Finding::Same => {}
            Finding::Missing => self.missing.push(path),
            Finding::Changed => self.changed.push(path),
        }
    }

    /// A directory that the manifest lacks holds no data, so it is not reported.
    fn finish(mut self, unlisted: impl Iterator<Item = String>) -> Self {
        self.extra.extend(unlisted.filter(|path| !path.ends_with('/')));
        let mut lists = [&mut self.missing, &mut self.changed, &mut self.extra];
        lists.iter_mut().for_each(|list| list.sort_unstable());
        self.ok = lists.iter().all(|list| list.is_empty());
        self
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { missing, changed, extra, files, .. } = self;
        write_paths(f, [("missing", missing), ("changed", changed), ("extra", extra)])?;
        if self.ok {
            write!(f, "all {files} files match, {}", Size(self.bytes))?;
        } else {
            let counts = (missing.len(), changed.len(), extra.len());
            write!(
                f,
                "{} missing, {} changed, {} extra; the manifest lists {files}",
                counts.0, counts.1, counts.2
            )?;
        }
        write!(f, "\nmanifest sha256 {}", self.manifest_sha256)
    }
}

/// Checks the current version of every object, packs included.
pub async fn verify_store(
    location: &Location,
    options: &Options,
    progress: &Arc<Progress>,
) -> anyhow::Result<Report> {
    let store = origin::connect(location, options).await?.origin;
    let head = Arc::new(complete_head(&*store, location).await?);
    let prefix = &location.prefix;
    let listing = store.list_all(prefix).await?;
    let mut is_listed = vec![false; listing.len()];
    let large = Arc::new(Semaphore::new(LARGE_AT_ONCE));
    let mut check = |file: File| {
        let found = stored::position(&listing, &format!("{prefix}{}", file.path)).map(|position| {
            is_listed[position] = true;
            listing[position].clone()
        });
        check_object(store.clone(), file, found, large.clone(), progress.clone())
    };
    let mut report = Report::new(&head, progress);
    let files = Files::new(head.clone(), PartsAt::Store { store: store.clone(), prefix: prefix.clone() });
    report.check_all(files, AT_ONCE, &mut check).await?;

    progress.total_bytes.add(head.packs.iter().fold(0, |sum, pack| sum.saturating_add(pack.size)));
    let packs = stream::iter(&head.packs).map(|pack| {
        let checking =
            check(File { path: pack.path(), size: pack.size, sha256: pack.sha256, ..File::default() });
        async { anyhow::Ok((checking.await?, pack.path())) }
    });
    for (finding, path) in packs.buffer_unordered(LARGE_AT_ONCE).try_collect::<Vec<_>>().await? {
        report.record(finding, path);
    }
    let unlisted = stored::data(&listing, prefix)
        .filter(|(_, listed)| stored::position(&listing, &listed.key).is_some_and(|at| !is_listed[at]));
    Ok(report.finish(unlisted.map(|(path, _)| path.to_owned())))
}

async fn check_object(
    store: Arc<dyn Origin>,
    file: File,
    found: Option<Listed>,
    large: Arc<Semaphore>,
    progress: Arc<Progress>,
) -> anyhow::Result<Finding> {
    let Some(found) = found else { return Ok(Finding::Missing) };
    if found.size != file.size {
        return Ok(Finding::Changed);
    }
    let _turn = if file.size > MAX_PACKED_BYTES { Some(large.acquire().await?) } else { None };
    match stored::sha256(&store, &found.object(), |bytes| progress.done_bytes.add(bytes)).await {
        Err(cause) if matches!(cause.downcast_ref(), Some(StoreError::Replaced { .. })) => {
            Ok(Finding::Changed)
        }
        sha256 => Ok(Finding::of(sha256? == file.sha256)),
    }
}

/// Checks a mount or a local copy against the manifest at `against`, or else against its own.
pub async fn verify_directory(
    directory: &Path,
    against: Option<&Location>,
    options: &Options,
    progress: &Arc<Progress>,
) -> anyhow::Result<Report> {
    let root: Arc<Path> = directory.into();
    let top = root.clone();
    let tree = spawn_blocking(move || local::scan(&top, Links::Keep)).await??;
    let (head, origin) = match against {
        Some(location) => {
            let store = origin::connect(location, options).await?.origin;
            (
                complete_head(&*store, location).await?,
                PartsAt::Store { store: store.clone(), prefix: location.prefix.clone() },
            )
        }
        None => {
            let head = require_complete(Head::read(&root)?, &root.display());
            (head.context("name the revision with --against")?, PartsAt::Directory(root.to_path_buf()))
        }
    };
    let mut unlisted: BTreeSet<String> = tree.entries.into_iter().map(|entry| entry.path).collect();
    unlisted.extend(tree.unfit.into_iter().map(|(path, _)| path));
    let check = |file: File| {
        if !unlisted.remove(&file.path) {
            // It may be reached through a symlink, which then stands for it.
            let ends = file.path.match_indices('/').map(|(end, _)| end).chain([file.path.len()]);
            for end in ends {
                unlisted.remove(&format!("{}{SYMLINK_SUFFIX}", &file.path[..end]));
            }
        }
        let (root, progress) = (root.clone(), progress.clone());
        async move { Ok(spawn_blocking(move || check_file(&root, &file, &progress)).await??) }
    };
    let mut report = Report::new(&head, progress);
    report.check_all(Files::new(Arc::new(head), origin), LOCAL_AT_ONCE, check).await?;
    let shown = |path: String| path.strip_suffix(SYMLINK_SUFFIX).unwrap_or(&path).to_owned();
    Ok(report.finish(unlisted.into_iter().map(shown)))
}

fn check_file(root: &Path, file: &File, progress: &Progress) -> io::Result<Finding> {
    if let Some(link) = file.path.strip_suffix(SYMLINK_SUFFIX)
        && let Ok(target) = fs::read_link(root.join(link))
    {
        return Ok(Finding::of(Digest::of(target.as_os_str().as_bytes()) == file.sha256));
    }
    let compare = || -> io::Result<bool> {
        let mut opened = local::open(&root.join(&file.path))?;
        let metadata = opened.metadata()?;
        if file.is_directory() {
            return Ok(metadata.is_dir());
        }
        if !metadata.is_file() || metadata.len() != file.size {
            return Ok(false);
        }
        let mut buffer = vec![0; file.size.clamp(1, 1 << 20) as usize];
        let mut hasher = FileHasher::whole_only();
        while let length @ 1.. = opened.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
            progress.done_bytes.add(length as u64);
        }
        Ok(hasher.finish().0 == file.sha256)
    };
    match compare() {
        Ok(is_same) => Ok(Finding::of(is_same)),
        Err(cause) => match cause.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG) => Ok(Finding::Missing),
            // How a mount refuses bytes that don't match the manifest.
            Some(libc::EIO | libc::ESTALE) => Ok(Finding::Changed),
            _ => Err(cause),
        },
    }
}
