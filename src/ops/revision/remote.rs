//! `publish` from a source: its objects pass through memory, and never touch this machine's disk.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{bail, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::Mutex;

use super::assemble::{Supply, Written, assemble};
use super::attributes::Gathered;
use super::target::{Hashes, IN_MEMORY_BYTES, Target, Way};
use super::{Outcome, Progress, Request, require_complete, some_of, stored};
use crate::config::{Location, MAX_KEY_BYTES, Options};
use crate::manifest::{
    self, Digest, File, FileHasher, Files, Input, MANIFEST_NAME, MAX_PACKED_BYTES, PartsAt, check_path,
};
use crate::origin::{self, Attributes, Listed, ObjectRef, Origin, StoreError, Watch};

/// Copies what `location` lacks of `source`, and completes the revision.
pub async fn publish_source(
    source: &Location,
    location: &Location,
    options: &Options,
    request: &Request,
    progress: &Arc<Progress>,
) -> anyhow::Result<Outcome> {
    let (from, to) = (source.to_string(), location.to_string());
    ensure!(
        !from.starts_with(&to) && !to.starts_with(&from),
        "{from} and {to} must not lie within each other"
    );
    let (remote, input) = progress.unless_stopped(Remote::open(source, options)).await?;
    let unfit = remote.objects.iter().filter_map(|(path, ..)| {
        let is_long = location.prefix.len() + path.len() > MAX_KEY_BYTES;
        Some(format!(
            "{path:?} {}",
            check_path(path).err().or(is_long.then_some("would have a key longer than 1024 bytes"))?
        ))
    });
    if let Some(reasons) = some_of(unfit) {
        bail!("cannot publish {source}: {reasons}");
    }
    ensure!(!remote.objects.is_empty(), "{source} is empty: there is nothing to publish");
    let mut request = request.clone();
    if !request.inputs.contains(&input) {
        request.inputs.push(input);
    }
    let has = |path: &str| remote.objects.binary_search_by(|(own, ..)| own.as_str().cmp(path)).is_ok();
    let target = Target::for_publishing(location, (&from, has), options, &request, progress).await?;
    assemble(remote, target, request.pack, &options.archives).await
}

struct Remote {
    origin: Arc<dyn Origin>,
    /// By path, sorted. Those with a SHA-256 must have that content.
    objects: Vec<(String, ObjectRef, Attributes)>,
}

impl Remote {
    /// A revision is taken as its manifest has it, and anything else as it is listed now.
    async fn open(source: &Location, options: &Options) -> anyhow::Result<(Self, Input)> {
        let (origin, prefix) = (origin::connect(source, options).await?.origin, &source.prefix);
        let mut input = Input {
            source: source.to_string(),
            manifest_sha256: None,
            commit: origin.commit().map(str::to_owned),
        };
        let mut objects = Vec::new();
        match manifest::probe(&*origin, source).await? {
            Some((None, _)) => {
                bail!("cannot publish {source}: {MANIFEST_NAME:?} has the name that the manifest needs")
            }
            Some((head, _)) => {
                let head = Arc::new(require_complete(head, source)?);
                input.manifest_sha256 = Some(head.sha256);
                let mut files =
                    Files::new(head, PartsAt::Store { store: origin.clone(), prefix: prefix.clone() });
                while let Some(batch) = files.next().await? {
                    objects.extend(batch.into_iter().map(|file| {
                        let (attributes, File { path, size, sha256, .. }) = (file.attributes(), file);
                        let key = format!("{prefix}{path}");
                        (
                            path,
                            ObjectRef { key, size, etag: None, version_id: None, sha256: Some(sha256.0) },
                            attributes,
                        )
                    }));
                }
            }
            None => {
                let listing = origin.list_all(prefix).await?;
                stored::refuse_if_owed(&listing, source)?;
                let attributes = Gathered::read(&origin, prefix, &listing, options.attributes).await?;
                let is_data = |(path, listed): &(&str, &Listed)| !path.ends_with('/') || listed.size == 0;
                objects.extend(
                    stored::data(&listing, prefix)
                        .filter(is_data)
                        .map(|(path, it)| (path.to_owned(), it.object(), attributes.of(it))),
                );
            }
        }
        Ok((Self { origin, objects }, input))
    }

    async fn store_large(&self, path: &str, object: &ObjectRef, target: &Target) -> anyhow::Result<File> {
        let (key, size) = (&target.key(path), object.size);
        let mut known =
            object.sha256.map(Digest).and_then(|sha256| Some((sha256, Some(target.base.chunks(sha256)?))));
        let may_be_in_base = object.sha256.is_none() && target.base.has_size(size);
        if known.is_none() && (may_be_in_base || target.candidate(key, size).is_some()) {
            let mut feed = Feed::new(&self.origin, object);
            while feed.hashes.is_none() {
                ensure!(!target.failed.is_cancelled(), StoreError::Cancelled);
                feed.read(IN_MEMORY_BYTES).await?;
            }
            known = feed.hashes;
        }
        if let Some(hashes) = known
            && let Some(obtained) = target.obtain(key, (size, hashes.0), String::new).await?
        {
            target.progress.done_bytes.add(size);
            return Ok(target.entry(path, hashes, obtained));
        }
        target.abort_left_uploads(key).await?;
        let (feed, watch) = (&Mutex::new(Feed::new(&self.origin, object)), &Following(target));
        let begin = move || async move { *feed.lock().await = Feed::new(&self.origin, object) };
        let part = move |range, part_bytes| async move { feed.lock().await.part(range, part_bytes).await };
        let upload = |options| async move {
            target.store.upload_from(key, size, (begin, part), &options, watch).await
        };
        let uploaded = target.write(key, upload).await?;
        let Some(hashes) = feed.lock().await.hashes.take() else { bail!("{path} was not read to its end") };
        Ok(target.entry(path, hashes, (uploaded, Way::Uploaded)))
    }
}

impl Supply for Remote {
    const WITHDRAWS: bool = false;

    fn count(&self) -> usize {
        self.objects.len()
    }

    fn size(&self, number: usize) -> u64 {
        self.objects[number].1.size
    }

    async fn take(&self, number: usize, target: &Target) -> anyhow::Result<(File, Bytes)> {
        let (path, object, attributes) = &self.objects[number];
        if object.size > IN_MEMORY_BYTES {
            return Ok((self.store_large(path, object, target).await?.with(*attributes), Bytes::new()));
        }
        let mut feed = Feed::new(&self.origin, object);
        let bytes = feed.read(object.size).await?;
        let Some(hashes) = feed.hashes else { bail!("{path} was not read to its end") };
        let placed = target.put(path, bytes.clone(), hashes.0).await?;
        target.progress.done_bytes.add(object.size);
        Ok((
            target.entry(path, hashes, placed).with(*attributes),
            if object.size <= MAX_PACKED_BYTES { bytes } else { Bytes::new() },
        ))
    }

    async fn confirm(&self, target: &Target, written: &Written) -> anyhow::Result<()> {
        written.check(target).await
    }
}

/// Reads one object in order, and hashes it on the way.
struct Feed {
    object: ObjectRef,
    pieces: BoxStream<'static, anyhow::Result<Bytes>>,
    /// What is left of the last piece.
    piece: Bytes,
    position: u64,
    hasher: Option<FileHasher>,
    /// Set by the read that reaches the end.
    hashes: Option<Hashes>,
    /// Parts that were read on the way to a later one, by their starts.
    passed: HashMap<u64, Bytes>,
}

impl Feed {
    fn new(origin: &Arc<dyn Origin>, object: &ObjectRef) -> Self {
        Self {
            object: object.clone(),
            pieces: stored::pieces(origin, object, None).boxed(),
            piece: Bytes::new(),
            position: 0,
            hasher: Some(FileHasher::new(object.size)),
            hashes: None,
            passed: HashMap::new(),
        }
    }

    /// The next bytes. The last ones are withheld unless the whole has the right hash.
    async fn read(&mut self, most_bytes: u64) -> Result<Bytes, StoreError> {
        let key = self.object.key.clone();
        let bad =
            |problem: &str| StoreError::BadReply { action: format!("GET {key}"), problem: problem.into() };
        let len = most_bytes.min(self.object.size - self.position) as usize;
        let mut bytes = BytesMut::with_capacity(len);
        while bytes.len() < len {
            if self.piece.is_empty() {
                let next = self
                    .pieces
                    .try_next()
                    .await
                    .map_err(|error| error.downcast().unwrap_or(StoreError::Cancelled));
                self.piece = next?.ok_or_else(|| bad("it ended early"))?;
            }
            bytes.extend_from_slice(&self.piece.split_to(self.piece.len().min(len - bytes.len())));
        }
        let (bytes, mut hasher) = (bytes.freeze(), self.hasher.take().ok_or(StoreError::Cancelled)?);
        let hash = move || (hasher.update(&bytes), hasher, bytes);
        let ((), hasher, bytes) =
            tokio::task::spawn_blocking(hash).await.map_err(|_| StoreError::Cancelled)?;
        self.position += len as u64;
        if self.position < self.object.size {
            self.hasher = Some(hasher);
            return Ok(bytes);
        }
        let hashes = hasher.finish();
        if self.object.sha256.is_some_and(|sha256| sha256 != hashes.0.0) {
            return Err(bad("it does not match its SHA-256"));
        }
        self.hashes = Some(hashes);
        Ok(bytes)
    }

    /// One of an upload's parts, which are asked for once each, in roughly their order.
    async fn part(&mut self, range: Range<u64>, part_bytes: u64) -> Result<Bytes, StoreError> {
        if let Some(bytes) = self.passed.remove(&range.start) {
            return Ok(bytes);
        }
        loop {
            let (start, bytes) = (self.position, self.read(part_bytes).await?);
            if start >= range.start {
                return Ok(bytes);
            }
            self.passed.insert(start, bytes);
        }
    }
}

struct Following<'a>(&'a Target);

impl Watch for Following<'_> {
    fn sent(&self, bytes: u64) {
        self.0.progress.done_bytes.add(bytes);
    }

    fn may_commit(&self) -> bool {
        self.0.claim.is_fresh() && !self.cancelled()
    }

    fn cancelled(&self) -> bool {
        self.0.failed.is_cancelled()
    }
}
