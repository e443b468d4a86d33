//! `publish`: a local directory becomes a revision.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use md5::{Digest as _, Md5};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::assemble::{Supply, Written, assemble};
use super::local::{self, Content, Entry, Links, changed};
use super::target::{Hashes, IN_MEMORY_BYTES, Target, Way};
use super::{Outcome, Progress, Request, some_of};
use crate::config::{AttributeLevel, Location, MAX_KEY_BYTES, Options};
use crate::manifest::{File, FileHasher, Head, MANIFEST_NAME, MAX_PACKED_BYTES};
use crate::origin::{ObjectRef, SYMLINK_SUFFIX, Watch};

const HASH_STEP_BYTES: u64 = 8 << 20;
/// How far hashing may run ahead of an upload. Both then share one read from the disk.
const HASH_LEAD_BYTES: u64 = 256 << 20;

/// Uploads what `location` lacks of `directory`, and completes the revision.
pub async fn publish(
    directory: &Path,
    location: &Location,
    options: &Options,
    request: &Request,
    progress: &Arc<Progress>,
) -> anyhow::Result<Outcome> {
    let root: Arc<Path> = directory.into();
    let entries = progress.unless_stopped(scan(&root, location)).await?;
    let has = |path: &str| entries.binary_search_by(|entry| entry.path.as_str().cmp(path)).is_ok();
    let target =
        Target::for_publishing(location, (&root.to_string_lossy(), has), options, request, progress).await?;
    assemble(Directory { root, entries, level: options.attributes }, target, request.pack, &options.archives)
        .await
}

/// The entries of a tree, if a revision at `location` can hold them all.
async fn scan(root: &Arc<Path>, location: &Location) -> anyhow::Result<Vec<Entry>> {
    let top = root.clone();
    let mut tree = spawn_blocking(move || local::scan(&top, Links::KeepInner)).await??;
    for Entry { path, content } in &tree.entries {
        if location.prefix.len() + path.len() > MAX_KEY_BYTES {
            tree.unfit.push((path.clone(), "would have a key longer than 1024 bytes"));
        } else if matches!(content, Content::File(_)) && path.ends_with(SYMLINK_SUFFIX) {
            tree.unfit.push((path.clone(), "has the ending that marks symlinks in the store"));
        }
    }
    // The manifest of a copied revision is left out; anyone else's file of that name would be lost.
    if fs::symlink_metadata(root.join(MANIFEST_NAME)).is_ok() && !matches!(Head::read(root), Ok(Some(_))) {
        tree.unfit.push((MANIFEST_NAME.to_owned(), "has the name that the manifest needs"));
    }
    if let Some(reasons) = some_of(tree.unfit.iter().map(|(path, reason)| format!("{path:?} {reason}"))) {
        bail!("cannot publish {}: {reasons}", root.display());
    }
    ensure!(!tree.entries.is_empty(), "{} is empty: there is nothing to publish", root.display());
    Ok(tree.entries)
}

struct Directory {
    root: Arc<Path>,
    entries: Vec<Entry>,
    level: AttributeLevel,
}

type Stored = (Hashes, (ObjectRef, Way));

impl Supply for Directory {
    const WITHDRAWS: bool = false;

    fn count(&self) -> usize {
        self.entries.len()
    }

    fn size(&self, number: usize) -> u64 {
        self.entries[number].size()
    }

    async fn take(&self, number: usize, target: &Target) -> anyhow::Result<(File, Bytes)> {
        let entry = &self.entries[number];
        let size = entry.size();
        let (stored, bytes) = if size <= IN_MEMORY_BYTES {
            self.store_from_memory(entry, target).await?
        } else {
            let file = Arc::new(entry.open(&self.root)?);
            let stored = store_from_disk(entry, &file, target).await;
            // First, since a file that shrank fails in other ways too.
            ensure!(entry.is_unchanged(&file), changed(&entry.path));
            (stored?, Bytes::new())
        };
        let file = target.entry(&entry.path, stored.0, stored.1).with(entry.attributes(self.level));
        Ok((file, if size <= MAX_PACKED_BYTES { bytes } else { Bytes::new() }))
    }

    /// The revision must be the tree as it was at one moment, so no file may have changed, come or gone.
    async fn confirm(&self, target: &Target, written: &Written) -> anyhow::Result<()> {
        let now = scan(&self.root, &target.claim.location).await?;
        for number in 0..now.len().max(self.entries.len()) {
            let (before, after) = (self.entries.get(number), now.get(number));
            if before != after {
                let first = before.into_iter().chain(after).map(|entry| entry.path.as_str()).min();
                bail!(changed(first.unwrap_or_default()));
            }
        }
        written.check(target).await
    }
}

impl Directory {
    async fn store_from_memory(&self, entry: &Entry, target: &Target) -> anyhow::Result<(Stored, Bytes)> {
        let (root, owned) = (self.root.clone(), entry.clone());
        let read = move || {
            let bytes = owned.read(&root)?;
            let mut hasher = FileHasher::new(owned.size());
            hasher.update(&bytes);
            anyhow::Ok((hasher.finish(), bytes))
        };
        let (hashes, bytes) = spawn_blocking(read).await??;
        let placed = target.put(&entry.path, bytes.clone(), hashes.0).await?;
        target.progress.done_bytes.add(entry.size());
        Ok(((hashes, placed), bytes))
    }
}

async fn store_from_disk(entry: &Entry, file: &Arc<fs::File>, target: &Target) -> anyhow::Result<Stored> {
    let (key, size) = (target.key(&entry.path), entry.size());
    let mut known = None;
    if target.may_have(&key, size) {
        let etag = target.candidate(&key, size).map(|_| EtagHasher::new(size));
        let hashers = hash(entry, file, etag, watch::channel(0).1, target).await?;
        let hashes = hashers.file.finish();
        let etag = || hashers.etag.map(EtagHasher::finish).unwrap_or_default();
        if let Some(obtained) = target.obtain(&key, (size, hashes.0), etag).await? {
            target.progress.done_bytes.add(size);
            return Ok((hashes, obtained));
        }
        known = Some(hashes);
    }
    target.abort_left_uploads(&key).await?;
    let (sent, pace) = watch::channel(0);
    let upload = async {
        let watch = UploadWatch { entry, file, target, sent };
        let (key, watch) = (&key, &watch);
        let upload =
            |options| async move { target.store.upload(key, file.clone(), size, &options, watch).await };
        target.write(key, upload).await
    };
    let hashing = async {
        match known {
            Some(hashes) => Ok(hashes),
            None => hash(entry, file, None, pace, target).await.map(|hashers| hashers.file.finish()),
        }
    };
    let (mut upload, mut hashing) = (std::pin::pin!(upload), std::pin::pin!(hashing));
    // A failed upload ends the hashing, but an upload is never dropped: it has to abort its parts.
    let (object, hashes) = tokio::select! {
        object = &mut upload => (object?, hashing.await?),
        hashes = &mut hashing => (upload.await?, hashes?),
    };
    Ok((hashes, (object, Way::Uploaded)))
}

struct UploadWatch<'a> {
    entry: &'a Entry,
    file: &'a fs::File,
    target: &'a Target,
    sent: watch::Sender<u64>,
}

impl Watch for UploadWatch<'_> {
    fn sent(&self, bytes: u64) {
        self.sent.send_modify(|sent| {
            // An upload that starts over sends bytes twice.
            let new_bytes = bytes.min(self.entry.size() - *sent);
            *sent += new_bytes;
            self.target.progress.done_bytes.add(new_bytes);
        });
    }

    fn may_commit(&self) -> bool {
        self.target.claim.is_fresh() && !self.cancelled()
    }

    fn cancelled(&self) -> bool {
        self.target.failed.is_cancelled() || !self.entry.is_unchanged(self.file)
    }
}

struct Hashers {
    file: FileHasher,
    etag: Option<EtagHasher>,
    buffer: Vec<u8>,
}

/// Reads the whole file, keeping near `sent` for as long as that has a sender.
async fn hash(
    entry: &Entry,
    file: &Arc<fs::File>,
    etag: Option<EtagHasher>,
    mut sent: watch::Receiver<u64>,
    target: &Target,
) -> anyhow::Result<Hashers> {
    let size = entry.size();
    let mut hashers = Hashers { file: FileHasher::new(size), etag, buffer: vec![0; 256 << 10] };
    for start in (0..size).step_by(HASH_STEP_BYTES as usize) {
        ensure!(!target.failed.is_cancelled(), crate::origin::StoreError::Cancelled);
        let _ = sent.wait_for(|sent| start <= sent + HASH_LEAD_BYTES).await;
        let (file, end) = (file.clone(), size.min(start + HASH_STEP_BYTES));
        let step = move || {
            for offset in (start..end).step_by(hashers.buffer.len()) {
                let length = hashers.buffer.len().min((end - offset) as usize);
                let bytes = &mut hashers.buffer[..length];
                file.read_exact_at(bytes, offset)?;
                hashers.file.update(bytes);
                if let Some(etag) = &mut hashers.etag {
                    etag.update(bytes);
                }
            }
            std::io::Result::Ok(hashers)
        };
        hashers = spawn_blocking(step).await?.with_context(|| entry.unreadable())?;
    }
    Ok(hashers)
}

/// Works out the ETag that most stores give an unencrypted upload of ours.
struct EtagHasher {
    /// `None` for a single PUT.
    part_bytes: Option<u64>,
    part: Md5,
    filled: u64,
    part_hashes: Vec<[u8; 16]>,
}

impl EtagHasher {
    fn new(file_bytes: u64) -> Self {
        Self {
            part_bytes: crate::origin::s3::part_size(file_bytes),
            part: Md5::new(),
            filled: 0,
            part_hashes: Vec::new(),
        }
    }

    fn update(&mut self, mut bytes: &[u8]) {
        let part_bytes = self.part_bytes.unwrap_or(u64::MAX);
        while !bytes.is_empty() {
            if self.filled == part_bytes {
                self.part_hashes.push(self.part.finalize_reset().into());
                self.filled = 0;
            }
            let (now, later) = bytes.split_at((bytes.len() as u64).min(part_bytes - self.filled) as usize);
            self.part.update(now);
            self.filled += now.len() as u64;
            bytes = later;
        }
    }

    fn finish(mut self) -> String {
        if self.part_bytes.is_none() {
            return hex::encode(self.part.finalize());
        }
        self.part_hashes.push(self.part.finalize().into());
        format!("{}-{}", hex::encode(Md5::digest(self.part_hashes.as_flattened())), self.part_hashes.len())
    }
}
