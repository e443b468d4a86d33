//! Fetching a manifest, and streaming its entries.

use std::collections::VecDeque;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::head::SNIFF_BYTES;
use super::{File, Head, MANIFEST_NAME, MAX_HEAD_BYTES, ManifestError, Part, PartLines, file};
use crate::config::Location;
use crate::origin::{Listed, ObjectRef, Origin, Priority, StoreError};

const PARTS_AHEAD: usize = 4;
const BATCH_TEXT_BYTES: u64 = 512 << 10;
/// Parts that are not marked as sorted are sorted in memory, so together they get a head's limit.
const MAX_UNSORTED_BYTES: u64 = MAX_HEAD_BYTES;

/// Fetches `_SUCCESS.json` under `location`, normally in one GET. `None`: there is no such object.
/// `Some((None, _))`: it is someone else's.
pub async fn probe(
    store: &dyn Origin,
    location: &Location,
) -> Result<Option<(Option<Head>, Listed)>, ManifestError> {
    let key = format!("{}{MANIFEST_NAME}", location.prefix);
    match store.read_small(&key, MAX_HEAD_BYTES).await {
        Ok(Some((bytes, listed))) => Ok(Some((Head::parse(&bytes, location)?, listed))),
        Ok(None) => Ok(None),
        Err(StoreError::TooLarge { .. }) => {
            let Some(listed) = store.stat(&key).await? else { return Ok(None) };
            let etag = Some(listed.etag.clone());
            let object = ObjectRef { key, size: listed.size, etag, version_id: None, sha256: None };
            let range = 0..listed.size.min(SNIFF_BYTES as u64);
            let mut body = store.read(&object, range, Priority::Demand.into()).await?;
            let mut start = Vec::new();
            while let Some(bytes) = body.next().await? {
                start.extend_from_slice(&bytes);
            }
            Ok(Some((Head::oversized(&start)?, listed)))
        }
        Err(cause) => Err(cause.into()),
    }
}

/// Where a manifest's parts are.
#[derive(Clone)]
pub enum PartsAt {
    Store {
        store: Arc<dyn Origin>,
        prefix: String,
    },
    /// A local copy of a revision.
    Directory(PathBuf),
}

impl PartsAt {
    async fn fetch(self, part: Part) -> Result<PartLines, ManifestError> {
        part.check_size()?;
        let stored = match self {
            Self::Store { store, prefix } => match store
                .read_small(&format!("{prefix}{}", part.path()), part.size)
                .await
            {
                Err(StoreError::TooLarge { .. }) => Err(part.invalid("it is longer than its stated size")),
                fetched => Ok(fetched?.ok_or_else(|| part.invalid("it is missing"))?.0),
            }?,
            Self::Directory(root) => {
                let mut bytes = Vec::new();
                std::fs::File::open(root.join(part.path()))
                    .and_then(|stored| stored.take(part.size + 1).read_to_end(&mut bytes))
                    .map_err(|cause| part.invalid(cause))?;
                Bytes::from(bytes)
            }
        };
        PartLines::open(part, stored)
    }
}

type Batches = mpsc::Sender<Result<Option<Vec<File>>, ManifestError>>;

/// A manifest's entries in batches, strictly ascending by the bytes of their paths.
///
/// The list is whole only once [`Files::next`] has returned `None`. Dropping it stops the work.
pub struct Files {
    batches: mpsc::Receiver<Result<Option<Vec<File>>, ManifestError>>,
    ended: bool,
    _reader: AbortOnDropHandle<()>,
}

impl Files {
    /// Starts reading, so it needs a tokio context.
    pub fn new(head: Arc<Head>, parts_at: PartsAt) -> Self {
        let (sender, batches) = mpsc::channel(2);
        let reader = tokio::spawn(async move {
            let end = read(head, parts_at, &sender).await;
            let _ = sender.send(end.map(|()| None)).await;
        });
        Self { batches, ended: false, _reader: AbortOnDropHandle::new(reader) }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<File>>, ManifestError> {
        if self.ended {
            return Ok(None);
        }
        let batch = self.batches.recv().await.ok_or_else(|| interrupted(()))??;
        self.ended = batch.is_none();
        Ok(batch)
    }
}

fn interrupted<T>(_: T) -> ManifestError {
    ManifestError::invalid(MANIFEST_NAME, "reading it was interrupted")
}

async fn read(head: Arc<Head>, parts_at: PartsAt, out: &Batches) -> Result<(), ManifestError> {
    let invalid = |reason: String| ManifestError::invalid(MANIFEST_NAME, reason);
    let inline = head.files.as_deref().unwrap_or_default();
    let mut count = inline.len() as u64;
    send_all(inline, out).await?;

    let mut fetches = head.parts.iter().map(|part| tokio::spawn(parts_at.clone().fetch(part.clone())));
    let mut ahead = VecDeque::new();
    let mut last_path = String::new();
    let (mut unsorted, mut text_bytes) = (Vec::new(), 0);
    loop {
        ahead.extend(fetches.by_ref().take(PARTS_AHEAD - ahead.len()).map(AbortOnDropHandle::new));
        let Some(fetch) = ahead.pop_front() else { break };
        let mut lines = fetch.await.map_err(interrupted)??;
        loop {
            let decode = {
                let head = head.clone();
                move || (decode_batch(&mut lines, &head, &mut last_path), lines, last_path)
            };
            let batch;
            (batch, lines, last_path) = tokio::task::spawn_blocking(decode).await.map_err(interrupted)?;
            let batch = batch?;
            count += batch.len() as u64;
            if batch.is_empty() {
                break;
            } else if head.sorted {
                out.send(Ok(Some(batch))).await.map_err(interrupted)?;
            } else if text_bytes + lines.text_bytes() <= MAX_UNSORTED_BYTES {
                unsorted.extend(batch);
            } else {
                let limit = MAX_UNSORTED_BYTES >> 20;
                let fix = "sort them by path and set \"sorted\": true";
                return Err(invalid(format!("its parts are over the limit of {limit} MiB of text: {fix}")));
            }
        }
        text_bytes += lines.text_bytes();
    }
    file::sort(&mut unsorted).map_err(invalid)?;
    send_all(&unsorted, out).await?;
    match head.file_count {
        Some(stated) if stated != count => {
            Err(invalid(format!("file_count is {stated}, but it lists {count}")))
        }
        _ => Ok(()),
    }
}

async fn send_all(files: &[File], out: &Batches) -> Result<(), ManifestError> {
    for batch in files.chunks(4096) {
        out.send(Ok(Some(batch.to_vec()))).await.map_err(interrupted)?;
    }
    Ok(())
}

/// The next entries of a part; none at its end.
fn decode_batch(
    lines: &mut PartLines,
    head: &Head,
    last_path: &mut String,
) -> Result<Vec<File>, ManifestError> {
    let (mut batch, start) = (Vec::new(), lines.text_bytes());
    while lines.text_bytes() - start < BATCH_TEXT_BYTES {
        let Some(file) = lines.next_file(head)? else { break };
        if head.sorted && file.path == *last_path {
            return Err(lines.invalid(file::duplicate(&file.path)));
        }
        if head.sorted && file.path < *last_path {
            return Err(lines.invalid(format!("{:?} is out of order, though \"sorted\" is set", file.path)));
        }
        last_path.clone_from(&file.path);
        batch.push(file);
    }
    Ok(batch)
}
