//! The requests that carry out one job.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::Ledger;
use super::blob::{Blob, Spooled};
use super::queue::{Job, Task};
use super::record::{Multipart, Record};
use super::spool_file::{SpoolFile, checksum};
use crate::store::{ObjectRef, Priority, PutOptions, StoreError, Watch};

/// What a put left under the key.
pub type Outcome = Result<Option<ObjectRef>, StoreError>;

fn local(key: &str) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Local { key: key.to_owned(), cause: error.to_string() }
}

impl Ledger {
    pub(super) async fn transfer(self: Arc<Self>, job: Job) -> (Job, Outcome) {
        let key = self.whole_key(&job.key);
        let outcome = match &job.task {
            Task::Put(blob) => self.put(&job, &key, blob).await.map(Some),
            Task::Delete | Task::Withdraw => self.delete(&job, &key).await.map(|()| None),
            Task::Rescue(blob) => self.rescue(blob).await.map(|()| None),
        };
        (job, outcome)
    }

    async fn delete(&self, job: &Job, key: &str) -> Result<(), StoreError> {
        let was_never_stored = self.state.lock().queue.op(job).is_some_and(|op| !op.overwrites);
        match self.store.delete(key).await {
            // Removing a file whose name the store refuses must end the trouble, not inherit it.
            Err(StoreError::Refused { status: 400 | 414, .. }) if was_never_stored => Ok(()),
            result => result,
        }
    }

    async fn put(self: &Arc<Self>, job: &Job, key: &str, blob: &Arc<Blob>) -> Result<ObjectRef, StoreError> {
        let (inline, stored) = {
            let places = blob.places();
            (places.inline.clone(), places.stored.clone())
        };
        if let Some(bytes) = inline {
            return self.store.put(key, bytes, &PutOptions::default()).await;
        }
        if let Some(source) = stored {
            match self.copy(job, &source, key, blob).await {
                Err(StoreError::Replaced { .. }) => self.update(blob, |blob| blob.places().stored = None),
                result => return result,
            }
        }
        let lost = || io::Error::other("its bytes are gone; remove the file or write it again");
        let file = blob.spool_file().ok_or_else(lost).map_err(local(key))?;
        self.check_recovered(blob).await.map_err(local(key))?;
        let mut watch = Upload::new(self, job, key);
        watch.file = Some((file.generation(), &file));
        let opened = file.open_to_read().map_err(local(key))?;
        self.store.upload(key, opened, blob.len(), &PutOptions::default(), &watch).await
    }

    async fn copy(
        self: &Arc<Self>,
        job: &Job,
        from: &ObjectRef,
        key: &str,
        blob: &Arc<Blob>,
    ) -> Result<ObjectRef, StoreError> {
        if from.key == key {
            return Ok(from.clone());
        }
        let to = self.store.copy(from, key, &Upload::new(self, job, key)).await?;
        let (from, copy, blob) = (from.clone(), to.clone(), blob.clone());
        let moved = self.blocking(move |ledger| {
            if let Some(((cache, from), (_, to))) = ledger.item(&from).zip(ledger.item(&copy)) {
                cache.rekey(&from, &to);
            }
            ledger.update(&blob, |blob| {
                let mut places = blob.places();
                (places.stored, places.node) = (Some(copy), None);
            });
            // The source is deleted next. After a power loss the journal must not send us back to it.
            ledger.journal.sync()
        });
        moved.await.map_err(local(key))?;
        Ok(to)
    }

    async fn check_recovered(self: &Arc<Self>, blob: &Arc<Blob>) -> io::Result<()> {
        let places = || {
            blob.places().spooled.as_ref().filter(|s| s.recovered).and_then(|s| Some((s.file.path(), s.crc?)))
        };
        let Some((path, expected)) = places() else { return Ok(()) };
        let len = blob.len();
        if self.blocking(move |_| checksum(&path, len)).await? != expected {
            return Err(io::Error::other(
                "it is damaged; write it again, or unmount and run `warmfs recover`",
            ));
        }
        blob.places().spooled.iter_mut().for_each(|spooled| spooled.recovered = false);
        Ok(())
    }

    /// Downloads a blob into the spool.
    async fn rescue(self: &Arc<Self>, blob: &Arc<Blob>) -> Result<(), StoreError> {
        let Some(object) = blob.object() else { return Ok(()) };
        let local = local(&object.key);
        let file = self.create_file().map_err(&local)?;
        let download = async {
            let mut out = file.open_to_write().map_err(&local)?;
            let mut body = self.store.get(&object, 0..object.size, Priority::Readahead).await?;
            while let Some(bytes) = body.next().await? {
                out = self.blocking(move |_| out.write_all(&bytes).map(|()| out)).await.map_err(&local)?;
            }
            Ok(())
        };
        match download.await {
            // Someone else has changed the key, so there is nothing left to protect.
            Err(StoreError::Replaced { .. }) => {
                self.update(blob, |blob| blob.places().stored = None);
                return Ok(());
            }
            result => result?,
        }
        let spooled = Spooled::new(file.clone(), file.look().map_err(&local)?.0);
        self.update(blob, |blob| blob.places().spooled = Some(spooled));
        let blob = blob.clone();
        self.blocking(move |ledger| ledger.sync_blobs(&[blob])).await.map_err(&local)
    }

    /// Changes where a blob is, and journals that.
    pub(super) fn update(&self, blob: &Blob, change: impl FnOnce(&Blob)) {
        let state = &mut *self.state.lock();
        change(blob);
        self.commit(state, vec![Record::blob(blob)]);
    }
}

/// Follows one upload or copy.
struct Upload<'a> {
    ledger: &'a Ledger,
    job: &'a Job,
    key: &'a str,
    /// The file being read, and its generation at the start.
    file: Option<(u64, &'a SpoolFile)>,
    /// The number of our open multipart upload in the journal, or 0.
    multipart: AtomicU64,
    sent_bytes: AtomicU64,
}

impl<'a> Upload<'a> {
    fn new(ledger: &'a Ledger, job: &'a Job, key: &'a str) -> Self {
        Self { ledger, job, key, file: None, multipart: 0.into(), sent_bytes: 0.into() }
    }

    fn record(&self, id: Option<&str>) {
        let state = &mut *self.ledger.state.lock();
        if id.is_none() {
            let earlier = self.multipart.swap(state.next_seq().0, SeqCst);
            state.stray_multiparts.extend((earlier != 0).then_some(earlier));
        }
        let number = self.multipart.load(SeqCst);
        let upload = Multipart { key: self.key.to_owned(), id: id.map(str::to_owned) };
        state.multiparts.insert(number, upload.clone());
        self.ledger.commit(state, vec![Record::Multipart(number, upload)]);
    }
}

impl Watch for Upload<'_> {
    fn multipart_starting(&self) {
        self.record(None);
    }

    fn multipart_started(&self, id: &str) {
        self.record(Some(id));
    }

    fn multipart_ended(&self) {
        let number = self.multipart.swap(0, SeqCst);
        let state = &mut *self.ledger.state.lock();
        state.multiparts.remove(&number);
        self.ledger.commit(state, vec![Record::MultipartEnded(number)]);
    }

    fn sent(&self, bytes: u64) {
        self.sent_bytes.fetch_add(bytes, SeqCst);
        self.ledger.sent_bytes.fetch_add(bytes, SeqCst);
    }

    fn retrying(&self, error: &StoreError) {
        self.ledger.state.lock().retrying = Some((self.job.key.clone(), error.to_string()));
    }

    fn may_commit(&self) -> bool {
        !self.cancelled()
    }

    fn cancelled(&self) -> bool {
        self.job.cancel.load(SeqCst)
            || self.file.is_some_and(|(generation, file)| file.generation() != generation)
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.ledger.sent_bytes.fetch_sub(*self.sent_bytes.get_mut(), SeqCst);
        if let number @ 1.. = *self.multipart.get_mut() {
            self.ledger.state.lock().stray_multiparts.push(number);
        }
    }
}
