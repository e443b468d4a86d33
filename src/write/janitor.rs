//! The spool's upkeep: syncing closed files, moving stored ones to the cache, and deleting the rest.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Ledger;
use super::blob::Blob;
use super::change::REWRITE_PAUSE;
use super::queue::SHORT_SAVE;
use super::record::Record;
use super::spool_file::checksum;
use crate::cache::Hold;
use crate::store::ObjectRef;

const TICK: Duration = Duration::from_millis(100);
const LONGEST_UNSYNCED: Duration = Duration::from_secs(10);
/// A checkpoint with more files than this is kept in part.
const MOST_HOLDS: usize = 4096;

pub enum Chore {
    /// Move the blob's spool file to the cache, if it is stored and nothing else needs the file.
    Adopt(Arc<Blob>),
    Evict(ObjectRef),
}

/// The cached files of the newest `keep_local` checkpoints, oldest checkpoint first.
#[derive(Default)]
pub struct Kept(VecDeque<(String, Vec<(String, Hold)>)>);

impl Kept {
    fn add(&mut self, checkpoint: &str, key: &str, hold: Hold, most: usize) {
        let known = self.0.iter().position(|(name, _)| name == checkpoint).and_then(|at| self.0.remove(at));
        let (name, mut holds) = known.unwrap_or_else(|| (checkpoint.to_owned(), Vec::new()));
        holds.retain(|(held, _)| held != key);
        holds.extend((holds.len() < MOST_HOLDS).then(|| (key.to_owned(), hold)));
        self.0.push_back((name, holds));
        self.0.drain(..self.0.len().saturating_sub(most));
    }

    fn remove(&mut self, key: &str) {
        self.0.iter_mut().for_each(|(_, holds)| holds.retain(|(held, _)| held != key));
        self.0.retain(|(_, holds)| !holds.is_empty());
    }
}

impl Ledger {
    pub(super) async fn tidy_often(self: Arc<Self>) {
        let mut was_full = false;
        for round in 0u64.. {
            tokio::time::sleep(TICK).await;
            let has_work = !self.state.lock().chores.is_empty() || self.spool.has_garbage();
            if (has_work || self.journal.is_unsynced() || self.journal.wants_rewrite())
                && let Err(error) = self.blocking(Self::tidy).await
            {
                tracing::warn!("cannot tidy the spool in {}: {error}", self.spool.dir().display());
                tokio::time::sleep(20 * TICK).await;
            }
            if round % 10 == 0 {
                let kept_for = self.options.metadata_ttl.max(self.options.live_interval).max(REWRITE_PAUSE);
                self.state
                    .lock()
                    .recent
                    .retain(|_, at| at.elapsed() < kept_for.saturating_add(self.options.timeout));
                self.warn_when_full(&mut was_full);
            }
        }
    }

    /// Blocking.
    pub(super) fn tidy(&self) -> io::Result<()> {
        let _tidying = self.tidying.lock();
        if self.journal.wants_rewrite() {
            // On a full drive the garbage may be all that stands in the way; the store or the open
            // files have replaced it, so only a crash in this moment could miss it.
            self.rewrite_journal().or_else(|_| {
                self.spool.collect_garbage(|| Ok(()))?;
                self.rewrite_journal()
            })?;
        }
        let chores = std::mem::take(&mut self.state.lock().chores);
        if let Err(error) = self.journal.sync() {
            self.state.lock().chores.extend(chores);
            return Err(error);
        }
        for chore in chores {
            match chore {
                Chore::Adopt(blob) => self.adopt(blob),
                Chore::Evict(object) => {
                    self.state.lock().kept.remove(&object.key);
                    self.item(&object).map(|(cache, item)| cache.evict(&item));
                }
            }
        }
        self.spool.collect_garbage(|| self.journal.sync())?;
        self.progress.notify_waiters();
        Ok(())
    }

    fn adopt(&self, blob: Arc<Blob>) {
        let mut state = self.state.lock();
        let places = blob.places();
        let (Some(object), Some(spooled)) = (places.stored.clone(), &places.spooled) else { return };
        if blob.is_needed() || Arc::strong_count(&spooled.file) > 1 {
            // An open handle or a pending change has the file. Try again, unless only we remember the blob.
            drop(places);
            return state.chores.extend((Arc::strong_count(&blob) > 1).then(|| Chore::Adopt(blob.clone())));
        }
        let (file, stamp) = (spooled.file.clone(), spooled.stamp);
        let opened = file.leave();
        drop((places, state));
        let is_intact = file.look().is_ok_and(|(now, _)| now.len == stamp.len);
        if let (Ok(opened), Some((cache, item)), true) = (opened, self.item(&object), is_intact) {
            let key = object.key.strip_prefix(&self.location.prefix).unwrap_or_default();
            if let Some(checkpoint) = self.checkpoint_of(key).or((!item.is_small()).then_some(key)) {
                let hold = cache.hold(&item);
                self.state.lock().kept.add(checkpoint, &object.key, hold, self.options.keep_local);
            }
            cache.adopt(&item, &file.path());
            if let Some(tier) = cache.shared().filter(|_| self.options.shared_write) {
                self.tasks.spawn(async move { tier.write_through(&item, opened).await });
            }
        }
        blob.places().spooled.take_if(|spooled| Arc::ptr_eq(&spooled.file, &file));
    }

    /// Blocking.
    pub(super) fn rewrite_journal(&self) -> io::Result<()> {
        self.journal.rewrite(|write| {
            let state = self.state.lock();
            let start = Record::Start { epoch: self.spool.epoch(), next_file: self.spool.next_file_id() };
            let mut records = vec![start, Record::Noted(state.note.listed_dirs())];
            records.extend(state.last_cancel.map(Record::Cancelled));
            records.extend(state.drafts.iter().map(|(&file, draft)| Record::Draft(file, draft.clone())));
            records
                .extend(state.multiparts.iter().map(|(&id, upload)| Record::Multipart(id, upload.clone())));
            records.extend(state.queue.ops().chain(state.successors.values()).flat_map(Record::op));
            write(records)
        })
    }

    /// Most trainers never call fsync, so closed files are synced for them.
    pub(super) async fn sync_closed_files(self: Arc<Self>) {
        let (mut sent, mut flowed_at) = ((0, 0), None);
        loop {
            let _ = tokio::time::timeout(2 * TICK, self.sync_work.notified()).await;
            let files_and_parts = (self.state.lock().delivered, self.sent_bytes.load(SeqCst));
            if std::mem::replace(&mut sent, files_and_parts) < sent {
                flowed_at = Some(Instant::now());
            }
            // A file that is about to be in the store need never reach the drive.
            let is_flowing = flowed_at.is_some_and(|at| at.elapsed() < SHORT_SAVE);
            let delay = if is_flowing { LONGEST_UNSYNCED } else { SHORT_SAVE };
            let due: Vec<_> = {
                let unsynced = &mut self.state.lock().unsynced;
                let count =
                    unsynced.iter().take_while(|(at, _)| at.is_none_or(|at| at.elapsed() >= delay)).count();
                unsynced.drain(..count).filter_map(|(_, blob)| blob.upgrade()).collect()
            };
            if !due.is_empty()
                && let Err(error) = self.blocking(move |ledger| ledger.seal_blobs(&due)).await
            {
                tracing::warn!("cannot sync the spool in {}: {error}", self.spool.dir().display());
            }
        }
    }

    /// Blocking. Makes every closed file, and the journal, survive a power loss.
    pub fn sync_all(&self) -> io::Result<()> {
        let blobs = self.state.lock().queue.blobs();
        self.sync_blobs(&blobs)
    }

    /// Blocking. Makes these blobs, all spool files' names and the journal survive a power loss.
    pub fn sync_blobs(&self, blobs: &[Arc<Blob>]) -> io::Result<()> {
        self.spool.sync_names()?;
        for blob in blobs.iter().filter(|blob| blob.is_needed()) {
            let is_synced = blob.places().spooled.as_ref().is_none_or(|spooled| spooled.synced);
            if let Some(file) = blob.spool_file().filter(|_| !is_synced) {
                // Not just the data: recovery compares the mtime.
                file.open_to_read()?.sync_all()?;
                self.update(blob, |blob| blob.places().spooled.iter_mut().for_each(|s| s.synced = true));
            }
        }
        self.journal.sync()
    }

    /// Blocking. As [`Self::sync_blobs`], and records checksums against later damage.
    pub(super) fn seal_blobs(&self, blobs: &[Arc<Blob>]) -> io::Result<()> {
        self.sync_blobs(blobs)?;
        for blob in blobs.iter().filter(|blob| blob.is_needed()) {
            let has_crc = blob.places().spooled.as_ref().is_none_or(|spooled| spooled.crc.is_some());
            if let Some(file) = blob.spool_file().filter(|_| !has_crc) {
                let (generation, crc) = (file.generation(), checksum(&file.path(), blob.len())?);
                let crc = (generation == file.generation()).then_some(crc);
                self.update(blob, |blob| blob.places().spooled.iter_mut().for_each(|s| s.crc = crc));
            }
        }
        Ok(())
    }
}
