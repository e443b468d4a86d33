//! The spool's upkeep: syncing closed files, moving stored ones to the cache, and deleting the rest.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::blob::Blob;
use super::books::Books;
use super::core::Core;
use super::plan::SHORT_SAVE;
use super::spool::is_full;
use super::spool_file::checksum;
use super::upload::Uploader;
use crate::cache::{Cache, Group, Hold, Item};
use crate::config::Options;
use crate::origin::ObjectRef;

pub const TICK: Duration = Duration::from_millis(100);
const LONGEST_UNSYNCED: Duration = Duration::from_secs(10);
/// A checkpoint with more files than this is kept in part.
const MOST_HOLDS: usize = 4096;

pub enum Chore {
    /// Get a file that was closed at this time onto the drive. No time means at once.
    Sync(Option<Instant>, Weak<Blob>),
    /// Move the blob's spool file to the cache, if it is stored and nothing else needs the file.
    Adopt(Arc<Blob>),
    Evict(ObjectRef),
}

/// A mount's part of the cache.
#[derive(Clone)]
pub struct Shelf {
    pub cache: Arc<Cache>,
    pub group: Group,
    pub store_identity: Arc<str>,
}

impl Shelf {
    pub fn item(&self, object: &ObjectRef) -> Item {
        Item::new(&self.store_identity, object, self.group)
    }
}

/// The cached files of the newest `keep_local` checkpoints, oldest checkpoint first.
#[derive(Default)]
struct Kept(VecDeque<(String, Vec<(String, Hold)>)>);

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

pub struct Janitor {
    books: Arc<Books>,
    /// Absent in `recover`.
    shelf: Option<Shelf>,
    keep_local: usize,
    shared_write: bool,
    kept: Mutex<Kept>,
    /// Closed files that are not known to be on disk, with the time of the close.
    unsynced: Mutex<VecDeque<(Option<Instant>, Weak<Blob>)>>,
    /// Synced files that have no checksum yet.
    unsummed: Mutex<Vec<Weak<Blob>>>,
    chores: Mutex<Vec<Chore>>,
    /// Held during a whole tidy, so that a caller who needs room returns only after another's tidy has freed it.
    tidying: Mutex<()>,
}

impl Janitor {
    pub fn new(books: Arc<Books>, shelf: Option<Shelf>, options: &Options) -> Self {
        let (kept, unsynced, unsummed, chores, tidying) = Default::default();
        let Options { keep_local, shared_write, .. } = *options;
        Self { books, shelf, keep_local, shared_write, kept, unsynced, unsummed, chores, tidying }
    }

    fn collect_chores(&self) {
        for chore in self.books.edit_quietly(Core::take_chores) {
            match chore {
                Chore::Sync(None, blob) => self.unsynced.lock().push_front((None, blob)),
                Chore::Sync(closed, blob) => self.unsynced.lock().push_back((closed, blob)),
                chore => self.chores.lock().push(chore),
            }
        }
    }

    pub async fn tidy_often(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            self.collect_chores();
            let (janitor, journal, spool) = (self.clone(), self.books.journal(), self.books.spool());
            let has_work = !self.chores.lock().is_empty() || spool.has_garbage();
            if (has_work || journal.is_unsynced() || journal.wants_rewrite())
                && let Err(error) = self.books.blocking(move |_| janitor.tidy()).await
            {
                tracing::warn!("cannot tidy the spool in {}: {error}", spool.dir().display());
                tokio::time::sleep(20 * TICK).await;
            }
        }
    }

    /// Blocking.
    pub fn tidy(&self) -> io::Result<()> {
        let _tidying = self.tidying.lock();
        let (journal, spool) = (self.books.journal(), self.books.spool());
        let rewritten = if journal.wants_rewrite() { self.books.rewrite_journal() } else { Ok(()) };
        if rewritten.as_ref().is_err_and(is_full) && journal.check().is_err() {
            // The drive is full, and deleting the garbage may make room for a new journal. That is normally done only
            // after a sync, but the store or newer files have replaced it, so only a crash in this moment could need
            // it.
            spool.collect_garbage(|| Ok(()))?;
            self.books.rewrite_journal()?;
        }
        self.collect_chores();
        let chores = std::mem::take(&mut *self.chores.lock());
        if let Err(error) = journal.sync() {
            self.chores.lock().extend(chores);
            return Err(error);
        }
        for chore in chores {
            match (chore, &self.shelf) {
                (Chore::Adopt(blob), _) => self.adopt(blob),
                (Chore::Evict(object), Some(shelf)) => {
                    self.kept.lock().remove(&object.key);
                    shelf.cache.evict(&shelf.item(&object));
                }
                _ => {}
            }
        }
        spool.collect_garbage(|| journal.sync())?;
        self.books.progressed();
        rewritten
    }

    fn adopt(&self, blob: Arc<Blob>) {
        // Under the lock, so that no change starts to need the file while it moves to the cache.
        let leaving = self.books.read(|_| {
            let places = blob.places();
            let (object, spooled) = (places.stored.clone()?, places.spooled.as_ref()?);
            let is_free = !blob.is_needed() && Arc::strong_count(&spooled.file) == 1;
            Some(is_free.then(|| (object, spooled.file.clone(), spooled.file.leave())))
        });
        let Some(leaving) = leaving else { return };
        let Some((object, file, opened)) = leaving else {
            // An open handle or a pending change still uses the file. Try again later, unless nothing else refers to
            // the blob.
            return self
                .chores
                .lock()
                .extend((Arc::strong_count(&blob) > 1).then(|| Chore::Adopt(blob.clone())));
        };
        let is_intact = file.look().is_ok_and(|(now, _)| now.len == blob.len());
        if let (Ok(opened), Some(shelf), true) = (opened, &self.shelf, is_intact) {
            let (rules, item) = (self.books.rules(), shelf.item(&object));
            let key = object.key.strip_prefix(&rules.prefix).unwrap_or_default();
            if let Some(checkpoint) = rules.checkpoint_of(key).or((!item.is_small()).then_some(key)) {
                self.kept.lock().add(checkpoint, &object.key, shelf.cache.hold(&item), self.keep_local);
            }
            shelf.cache.adopt(&item, &file.path());
            if let Some(tier) = shelf.cache.shared().filter(|_| self.shared_write) {
                self.books.tasks().spawn(async move { tier.write_through(&item, opened).await });
            }
        }
        blob.places().spooled.take_if(|spooled| Arc::ptr_eq(&spooled.file, &file));
    }

    /// Blocking. Asks the cache for `bytes` of the spool's drive, and for the kept checkpoints too if `is_short`
    /// still holds.
    pub fn take_from_cache(&self, bytes: u64, is_short: impl Fn() -> bool) {
        let Some(Shelf { cache, .. }) = self.shelf.as_ref().filter(|_| is_short()) else { return };
        cache.give_way(self.books.spool().dir(), bytes);
        if is_short() {
            self.release_kept();
            cache.give_way(self.books.spool().dir(), bytes);
        }
    }

    pub fn release_kept(&self) {
        *self.kept.lock() = Kept::default();
    }

    /// Most trainers never call fsync, so closed files are synced for them.
    pub async fn sync_closed_files(self: Arc<Self>, uploader: Arc<Uploader>) {
        let (mut requests, mut flowed_at) = (0, None);
        loop {
            tokio::time::sleep(TICK).await;
            if std::mem::replace(&mut requests, uploader.requests()) < requests {
                flowed_at = Some(Instant::now());
            }
            // While uploads are flowing, wait longer: a file that is about to be in the store need never reach the
            // drive.
            let is_flowing = flowed_at.is_some_and(|at| at.elapsed() < SHORT_SAVE);
            let delay = if is_flowing { LONGEST_UNSYNCED } else { SHORT_SAVE };
            let due: Vec<_> = {
                let unsynced = &mut *self.unsynced.lock();
                unsynced.retain(|(_, blob)| blob.strong_count() > 0);
                unsynced.shrink_to(2 * unsynced.len());
                let count =
                    unsynced.iter().take_while(|(at, _)| at.is_none_or(|at| at.elapsed() >= delay)).count();
                unsynced.drain(..count).map(|(_, blob)| blob).collect()
            };
            let blobs: Vec<_> =
                due.iter().filter_map(Weak::upgrade).filter(|blob| blob.is_needed()).collect();
            if blobs.is_empty() {
                continue;
            }
            match self.books.blocking(move |books| sync_blobs(books, &blobs)).await {
                Ok(()) => self.unsummed.lock().extend(due),
                Err(error) => {
                    tracing::warn!("cannot sync the spool in {}: {error}", self.books.spool().dir().display())
                }
            }
        }
    }

    /// Records checksums, to detect later damage. It is a separate task, so that a huge file doesn't delay the
    /// syncing.
    pub async fn sum_synced_files(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            let due = std::mem::take(&mut *self.unsummed.lock());
            if !due.is_empty() {
                let sum = move |books: &Books| {
                    due.iter().filter_map(Weak::upgrade).try_for_each(|it| sum(books, &it))
                };
                _ = self
                    .books
                    .blocking(sum)
                    .await
                    .inspect_err(|error| tracing::warn!("cannot read the spool: {error}"));
            }
        }
    }
}

/// Blocking. Makes these blobs, all spool files' names and the journal survive a power loss.
pub fn sync_blobs(books: &Books, blobs: &[Arc<Blob>]) -> io::Result<()> {
    books.spool().sync_names()?;
    for blob in blobs.iter().filter(|blob| blob.is_needed()) {
        let is_synced = blob.places().spooled.as_ref().is_none_or(|spooled| spooled.synced);
        if let Some(file) = blob.spool_file().filter(|_| !is_synced) {
            // Not just the data: recovery compares the mtime.
            file.open_to_read()?.sync_all()?;
            books.update(blob, |blob| blob.places().spooled.iter_mut().for_each(|s| s.synced = true));
        }
    }
    books.journal().sync()
}

/// Blocking. Stops when the file is stored or removed, or the mount ends.
fn sum(books: &Books, blob: &Blob) -> io::Result<()> {
    let has_crc = blob.places().spooled.as_ref().is_none_or(|spooled| spooled.crc.is_some());
    let Some(file) = blob.spool_file().filter(|_| !has_crc) else { return Ok(()) };
    let generation = file.generation();
    match checksum(&file.path(), blob.len(), || blob.is_needed() && !books.tasks().is_closed()) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
        crc => {
            let crc = Some(crc?).filter(|_| generation == file.generation());
            books.update(blob, |blob| blob.places().spooled.iter_mut().for_each(|s| s.crc = crc));
        }
    }
    Ok(())
}
