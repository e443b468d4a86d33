//! Carrying out one step, through the sink.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::blob::{Blob, Spooled};
use super::books::Books;
use super::core::Core;
use super::figures;
use super::janitor::{Shelf, sync_blobs};
use super::journal::Multipart;
use super::op::{Key, Seq};
use super::plan::{Outcome, Step, Task};
use super::spool_file::{SpoolFile, checksum};
use crate::origin::s3::part_size;
use crate::origin::{Fence, Input, ObjectRef, Origin, Priority, Sink, Staged, Staging, StoreError, Watch};

type Result<T> = std::result::Result<T, StoreError>;

const ABORT_AGAIN: Duration = Duration::from_secs(10);

pub struct Uploader {
    books: Arc<Books>,
    sink: Arc<dyn Sink>,
    /// For reading.
    store: Arc<dyn Origin>,
    shelf: Option<Shelf>,
    /// Staged uploads, by key. One is dropped when this mount changes its key: see [`Sink::stage`].
    staged: Mutex<HashMap<Key, (Seq, Upload)>>,
    traffic: Arc<Traffic>,
}

#[derive(Default)]
struct Traffic {
    /// Of the uploads that have not ended.
    sent_bytes: AtomicU64,
    /// Rises with every part and file.
    requests: AtomicU64,
    /// The newest fault that a running request is still retrying.
    retrying: Mutex<Option<(Key, String)>>,
    /// The journal's numbers of open uploads that nobody will complete.
    strays: Mutex<Vec<u64>>,
    has_strays: Notify,
}

struct Upload {
    staged: Staged,
    tracker: Tracker,
    /// What it is a copy of.
    source: Option<ObjectRef>,
    /// Another writer has changed its key, perhaps since it was staged.
    met_conflict: bool,
}

fn local(key: &str) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Local { key: key.to_owned(), cause: error.to_string() }
}

impl Uploader {
    pub fn new(books: Arc<Books>, sink: Arc<dyn Sink>, store: Arc<dyn Origin>, shelf: Option<Shelf>) -> Self {
        // Uploads that were open at a crash are aborted, not resumed.
        let strays = Mutex::new(books.read(|core| core.multiparts().keys().copied().collect()));
        Self {
            books,
            sink,
            store,
            shelf,
            staged: Mutex::default(),
            traffic: Arc::new(Traffic { strays, ..Traffic::default() }),
        }
    }

    pub fn sent_bytes(&self) -> u64 {
        self.traffic.sent_bytes.load(SeqCst)
    }

    /// Rises while uploads are flowing.
    pub fn requests(&self) -> u64 {
        self.traffic.requests.load(SeqCst)
    }

    pub fn retrying(&self) -> Option<(Key, String)> {
        self.traffic.retrying.lock().clone()
    }

    /// Lets go of what was staged for changes that are no longer owed, or for all of them.
    pub fn drop_staged(&self, unless_owed_by: Option<&Core>) {
        self.staged
            .lock()
            .retain(|key, (seq, _)| unless_owed_by.is_some_and(|core| core.plan().has(key, *seq)));
    }

    pub async fn run(&self, step: &Step) -> Outcome {
        let key = self.books.whole_key(&step.key);
        let outcome = match (&step.task, &step.blob) {
            (Task::Fetch(blob), _) => self.fetch(blob).await.map(|()| None),
            (Task::Stage, Some(blob)) => self.stage_ahead(step, &key, blob).await.map(|()| None),
            (Task::Put, Some(blob)) => self.put(step, &key, blob).await.map(Some),
            _ => {
                drop(self.take_staged(step));
                self.delete(step, &key).await.map(|()| None)
            }
        };
        self.traffic.retrying.lock().take_if(|(retried, _)| *retried == step.key);
        match outcome {
            Ok(stored) => {
                figures::FILES.add(u64::from(stored.is_some()));
                figures::BYTES.add(stored.as_ref().map_or(0, |object| object.size));
                Outcome::Done(stored)
            }
            Err(StoreError::Cancelled) => Outcome::Interrupted,
            Err(StoreError::Conflict { .. }) => Outcome::Conflict,
            Err(error) => {
                tracing::warn!("{key} is not in the store yet: {error}");
                figures::FAILURES.add(1);
                Outcome::Failed { cause: error.to_string(), is_lasting: !error.is_unreachable() }
            }
        }
    }

    fn fence(&self, step: &Step) -> Fence {
        let (books, needs_lease) = (self.books.clone(), step.needs_lease);
        let is_open = Arc::new(move || !needs_lease || books.holds_lease());
        Fence { condition: step.condition.clone(), is_strict: step.is_strict, is_open }
    }

    async fn delete(&self, step: &Step, key: &str) -> Result<()> {
        match self.sink.delete(key, &self.fence(step)).await {
            // The store may refuse to delete a key that it refused to store. That counts as success, so that removing
            // the file ends the error.
            Err(StoreError::Refused { status: 400 | 414, .. }) if !step.overwrites => Ok(()),
            Err(StoreError::Denied { .. }) if matches!(self.store.stat(key).await, Ok(None)) => Ok(()),
            result => result,
        }
    }

    async fn stage_ahead(&self, step: &Step, key: &str, blob: &Arc<Blob>) -> Result<()> {
        if blob.object().is_none_or(|object| object.key != key) {
            let staging = if step.is_swapped { Staging::Always } else { Staging::IfLarge };
            self.keep(step, self.stage(step, key, blob, staging).await?);
        }
        Ok(())
    }

    fn keep(&self, step: &Step, upload: Upload) {
        if upload.staged.is_sent() {
            self.staged.lock().insert(step.key.clone(), (step.seq, upload));
        }
    }

    /// What was staged for this change. Anything else for its key is given up.
    fn take_staged(&self, step: &Step) -> Option<Upload> {
        let (seq, upload) = self.staged.lock().remove(&step.key)?;
        (seq == step.seq).then_some(upload)
    }

    async fn put(&self, step: &Step, key: &str, blob: &Arc<Blob>) -> Result<ObjectRef> {
        if let Some(upload) = self.take_staged(step) {
            let met_conflict = upload.met_conflict;
            let is_void = |error: &StoreError| {
                error.is_upload_gone()
                    || met_conflict
                        && matches!(error, StoreError::Refused { .. } | StoreError::Replaced { .. })
            };
            match self.commit(step, key, blob, upload).await {
                Err(error) if is_void(&error) => tracing::info!("sending {key} again: {error}"),
                outcome => return outcome,
            }
        }
        if let Some(source) = blob.object().filter(|_| blob.places().inline.is_none()) {
            if source.key == key {
                return Ok(source);
            }
            match self.sink.copy(&source, key, &self.fence(step), &self.tracker(step, None)).await {
                Ok(copy) => return self.moved(blob, source, copy).await,
                Err(error) => self.instead_of_copy(blob, error).await?,
            }
        }
        self.commit(step, key, blob, self.stage_local(step, key, blob, Staging::IfLarge).await?).await
    }

    async fn commit(&self, step: &Step, key: &str, blob: &Arc<Blob>, upload: Upload) -> Result<ObjectRef> {
        if step.cancel.load(SeqCst) {
            return Err(StoreError::Cancelled);
        }
        match self.sink.commit(&upload.staged, &self.fence(step), &upload.tracker).await {
            Ok(object) if upload.met_conflict && !self.shows(&object).await? => {
                Err(StoreError::Replaced { key: key.to_owned() })
            }
            Ok(object) => match upload.source {
                Some(source) => self.moved(blob, source, object).await,
                None => Ok(object),
            },
            Err(error) => {
                let is_conflict = matches!(error, StoreError::Conflict { .. });
                if is_conflict
                    && step.was_tried
                    && let Some(object) = self.own_earlier_try(key, blob).await?
                {
                    return Ok(object);
                }
                if !matches!(error, StoreError::Refused { .. }) {
                    self.keep(step, Upload { met_conflict: upload.met_conflict || is_conflict, ..upload });
                }
                Err(error)
            }
        }
    }

    async fn shows(&self, object: &ObjectRef) -> Result<bool> {
        Ok(self.store.stat(&object.key).await?.is_some_and(|found| Some(found.etag) == object.etag))
    }

    /// The object under `key`, if it is small and has just these bytes.
    async fn own_earlier_try(&self, key: &str, blob: &Blob) -> Result<Option<ObjectRef>> {
        let found = match self
            .store
            .read_small(key, blob.len().min(if part_size(blob.len()).is_none() { u64::MAX } else { 0 }))
            .await
        {
            Err(StoreError::TooLarge { .. }) => None,
            found => found?,
        };
        let is_same = |bytes: &[u8]| {
            bytes.len() as u64 == blob.len() && blob.local_bytes().is_ok_and(|ours| ours == bytes)
        };
        Ok(found.filter(|(bytes, _)| is_same(bytes)).map(|(_, listed)| listed.object()))
    }

    async fn stage(&self, step: &Step, key: &str, blob: &Arc<Blob>, staging: Staging) -> Result<Upload> {
        if let Some(upload) = self.take_staged(step) {
            return Ok(upload);
        }
        if let Some(source) = blob.object().filter(|_| blob.places().inline.is_none()) {
            let tracker = self.tracker(step, None);
            match self.sink.stage(key, Input::Object(source.clone()), staging, &tracker).await {
                Ok(staged) => {
                    return Ok(Upload { staged, tracker, source: Some(source), met_conflict: false });
                }
                Err(error) => self.instead_of_copy(blob, error).await?,
            }
        }
        self.stage_local(step, key, blob, staging).await
    }

    /// After a copy that failed, gets the bytes ready for an upload if that can help.
    async fn instead_of_copy(&self, blob: &Arc<Blob>, error: StoreError) -> Result<()> {
        match error {
            StoreError::Replaced { .. } => self.books.update(blob, |blob| blob.places().stored = None),
            StoreError::Refused { .. } | StoreError::Denied { .. } | StoreError::BadReply { .. } => {
                tracing::info!("uploading what the store will not copy: {error}");
                if !blob.is_local() {
                    self.fetch(blob).await?;
                }
            }
            _ => return Err(error),
        }
        Ok(())
    }

    async fn stage_local(
        &self,
        step: &Step,
        key: &str,
        blob: &Arc<Blob>,
        staging: Staging,
    ) -> Result<Upload> {
        let inline = blob.places().inline.clone();
        let (content, tracker) = match inline {
            Some(bytes) => (Input::Bytes(bytes), self.tracker(step, None)),
            None => {
                let lost = || io::Error::other("its bytes are gone; remove the file or write it again");
                let file = blob.spool_file().ok_or_else(lost).map_err(local(key))?;
                self.check_recovered(step, blob).await.map_err(local(key))?;
                let tracker = self.tracker(step, Some(file.clone()));
                (Input::File(file.open_to_read().map_err(local(key))?, blob.len()), tracker)
            }
        };
        let staged = self.sink.stage(key, content, staging, &tracker).await?;
        if tracker.cancelled() {
            Err(StoreError::Cancelled)
        } else {
            Ok(Upload { staged, tracker, source: None, met_conflict: false })
        }
    }

    /// Books a copy that the store has made.
    async fn moved(&self, blob: &Arc<Blob>, from: ObjectRef, to: ObjectRef) -> Result<ObjectRef> {
        let (shelf, blob, copy) = (self.shelf.clone(), blob.clone(), to.clone());
        let moved = self.books.blocking(move |books| {
            shelf.inspect(|shelf| shelf.cache.rekey(&shelf.item(&from), &shelf.item(&copy)));
            books.update(&blob, |blob| blob.stored_as(copy));
            // The source is deleted next. Sync first, or after a power loss the journal could point at the deleted
            // source.
            books.journal().sync()
        });
        moved.await.map_err(local(&to.key))?;
        Ok(to)
    }

    async fn check_recovered(&self, step: &Step, blob: &Arc<Blob>) -> io::Result<()> {
        let places = || {
            blob.places().spooled.as_ref().filter(|s| s.recovered).and_then(|s| Some((s.file.path(), s.crc?)))
        };
        let Some((path, expected)) = places() else { return Ok(()) };
        let (len, cancel) = (blob.len(), step.cancel.clone());
        if self.books.blocking(move |_| checksum(&path, len, || !cancel.load(SeqCst))).await? != expected {
            return Err(io::Error::other(
                "it is damaged; write it again, or unmount and run `warmfs recover`",
            ));
        }
        blob.places().spooled.iter_mut().for_each(|spooled| spooled.recovered = false);
        Ok(())
    }

    /// Downloads a blob into the spool, for as long as it is needed.
    async fn fetch(&self, blob: &Arc<Blob>) -> Result<()> {
        let Some(object) = blob.object() else { return Ok(()) };
        let local = local(&object.key);
        let file = self.books.blocking(|books| SpoolFile::create(books.spool())).await.map_err(&local)?;
        let download = async {
            let mut out = file.open_to_write().map_err(&local)?;
            let mut body = self.store.read(&object, 0..object.size, Priority::Readahead.into()).await?;
            while let Some(bytes) = body.next().await? {
                if !blob.is_needed() {
                    return Err(StoreError::Cancelled);
                }
                out = self
                    .books
                    .blocking(move |_| out.write_all(&bytes).map(|()| out))
                    .await
                    .map_err(&local)?;
            }
            Ok(())
        };
        match download.await {
            // Someone else has changed the key, so there is nothing left to protect.
            Err(StoreError::Replaced { .. }) => {
                self.books.update(blob, |blob| blob.places().stored = None);
                return Ok(());
            }
            result => result?,
        }
        let spooled = Spooled::new(file.clone(), file.look().map_err(&local)?.0);
        self.books.update(blob, |blob| blob.places().spooled = Some(spooled));
        let blob = blob.clone();
        self.books.blocking(move |books| sync_blobs(books, &[blob])).await.map_err(&local)
    }

    fn tracker(&self, step: &Step, file: Option<Arc<SpoolFile>>) -> Tracker {
        Tracker {
            books: self.books.clone(),
            traffic: self.traffic.clone(),
            key: step.key.clone(),
            cancel: step.cancel.clone(),
            is_edit: step.is_edit,
            file: file.map(|file| (file.generation(), file)),
            multipart: Mutex::new(None),
            sent_bytes: 0.into(),
        }
    }

    pub async fn abort_strays_often(&self) {
        loop {
            match self.abort_strays().await {
                Ok(()) => self.traffic.has_strays.notified().await,
                Err(error) => {
                    tracing::warn!("cannot abort an abandoned multipart upload: {error}");
                    tokio::time::sleep(ABORT_AGAIN).await;
                }
            }
        }
    }

    /// An upload's id is journalled before its first part is sent. So an upload of ours whose id we never learnt has
    /// no parts.
    pub async fn abort_strays(&self) -> Result<()> {
        let in_use = |id: &str| {
            self.books.read(|core| core.multiparts().values().any(|it| it.id.as_deref() == Some(id)))
        };
        let (strays, mut outcome) = (self.traffic.strays.lock().clone(), Ok(()));
        for number in strays {
            if let Some(Multipart { key, id }) =
                self.books.read(|core| core.multiparts().get(&number).cloned())
            {
                match self.sink.abort(&key, id.as_deref(), &in_use).await {
                    Err(error) if error.is_unreachable() => return Err(error),
                    Err(error) => {
                        outcome = Err(error);
                        continue;
                    }
                    Ok(()) => self.books.edit_quietly(|core| core.end_multipart(number)),
                }
            }
            self.traffic.strays.lock().retain(|&stray| stray != number);
        }
        outcome
    }
}

/// Follows one upload or copy. If that is left open, dropping this has it aborted.
struct Tracker {
    books: Arc<Books>,
    traffic: Arc<Traffic>,
    key: Key,
    cancel: Arc<AtomicBool>,
    is_edit: bool,
    /// The file being read, and its generation at the start.
    file: Option<(u64, Arc<SpoolFile>)>,
    /// The journal's number for its open multipart upload.
    multipart: Mutex<Option<u64>>,
    sent_bytes: AtomicU64,
}

impl Tracker {
    fn record(&self, id: Option<&str>) {
        let upload = Multipart { key: self.books.whole_key(&self.key), id: id.map(str::to_owned) };
        let number = *self.multipart.lock();
        let number = self.books.edit_quietly(|core| core.set_multipart(number, upload));
        *self.multipart.lock() = Some(number);
    }

    fn abandon(&self) {
        if let Some(number) = self.multipart.lock().take() {
            self.traffic.strays.lock().push(number);
            self.traffic.has_strays.notify_one();
        }
    }
}

impl Watch for Tracker {
    fn multipart_starting(&self) {
        self.abandon();
        self.record(None);
    }

    fn multipart_started(&self, id: &str) {
        self.record(Some(id));
    }

    fn multipart_ended(&self) {
        let number = self.multipart.lock().take();
        number.into_iter().for_each(|number| self.books.edit_quietly(|core| core.end_multipart(number)));
    }

    fn sent(&self, bytes: u64) {
        self.sent_bytes.fetch_add(bytes, SeqCst);
        self.traffic.sent_bytes.fetch_add(bytes, SeqCst);
        self.traffic.requests.fetch_add(1, SeqCst);
    }

    fn retrying(&self, error: &StoreError) {
        *self.traffic.retrying.lock() = Some((self.key.clone(), error.to_string()));
    }

    fn is_edit(&self) -> bool {
        self.is_edit
    }

    fn may_commit(&self) -> bool {
        !self.cancelled()
    }

    fn cancelled(&self) -> bool {
        self.cancel.load(SeqCst)
            || self.file.as_ref().is_some_and(|(at_start, file)| file.generation() != *at_start)
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.traffic.sent_bytes.fetch_sub(*self.sent_bytes.get_mut(), SeqCst);
        self.abandon();
    }
}
