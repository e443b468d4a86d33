//! What is remembered about large files that are being read, and the readahead that follows from it.
//!
//! - Under the no-open fast path there is no open or release, so the table is bounded and the least recently
//!   read file drops out. That costs its streams their width and nothing else.
//! - All windows together fit the RAM budget, until the drive has shown that it takes their blocks. Then they
//!   are as wide as the link needs.
//! - Lock order: a file's policy, then its parked units or the windows.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::OnceCell;

use super::fetch::{Route, Start};
use super::format::Format;
use super::readahead::{MAX_REQUEST_BYTES, Readahead};
use super::subject::{Subject, cut, length};
use super::warm::{Purpose, Warmer};
use super::whole::WholeCheck;
use super::{PrefetchError, Reader, Target, cached_bytes, figures};
use crate::cache::{Cache, Fill, Item};
use crate::origin::{Priority, Urgency};

const TRACKED_FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A file that isn't read for this long gives up its share of the windows.
const WINDOW_LIFETIME: Duration = Duration::from_secs(5);

/// Each byte that the drive has taken earns a window of so many. If it stops taking them, they are fetched in vain.
const TRUST: u64 = 8;

pub struct LargeFile {
    pub subject: Arc<Subject>,
    pub whole_check: WholeCheck,
    pub policy: Mutex<Readahead>,
    pub columns_learnt: OnceCell<()>,
    is_filling: AtomicBool,
    /// How much of it the cache had when last asked.
    held_bytes: AtomicU64,
}

pub struct Streams {
    files: Mutex<LruCache<Item, Arc<LargeFile>>>,
    windows: Mutex<Windows>,
    /// What all windows together may take of the RAM budget.
    ram_bytes: u64,
    /// The `readahead` option.
    most_bytes: Option<u64>,
}

impl Streams {
    pub fn new(ram_bytes: u64, most_bytes: Option<u64>) -> Self {
        let windows = Windows { used_bytes: 0, by_file: FxHashMap::default(), swept: Instant::now() };
        Self {
            files: Mutex::new(LruCache::sparse(TRACKED_FILES)),
            windows: Mutex::new(windows),
            ram_bytes,
            most_bytes,
        }
    }
}

/// The bytes that each cold file has ahead of its readers, and when it was last read.
struct Windows {
    used_bytes: u64,
    by_file: FxHashMap<Item, (u64, Instant)>,
    swept: Instant,
}

impl Windows {
    /// An equal share, as far as the others have let go of theirs.
    fn allowance(&mut self, file: &Item, budget_bytes: u64, now: Instant) -> u64 {
        if now.saturating_duration_since(self.swept) > WINDOW_LIFETIME / 5 {
            self.by_file.retain(|_, (_, read)| now.saturating_duration_since(*read) < WINDOW_LIFETIME);
            self.used_bytes = self.by_file.values().map(|(bytes, _)| bytes).sum();
            self.swept = now;
        }
        let own = self.by_file.get(file).map(|(bytes, _)| *bytes);
        let files = self.by_file.len() as u64 + u64::from(own.is_none());
        (budget_bytes / files).min(budget_bytes.saturating_sub(self.used_bytes - own.unwrap_or(0)))
    }

    fn set(&mut self, file: Item, bytes: u64, now: Instant) {
        let before = match bytes {
            0 => self.by_file.remove(&file),
            _ => self.by_file.insert(file, (bytes, now)),
        };
        self.used_bytes = self.used_bytes + bytes - before.map_or(0, |(bytes, _)| bytes);
    }
}

impl Reader {
    pub(super) fn large_file(self: &Arc<Self>, target: &Target, entry: Item) -> Arc<LargeFile> {
        // The strict view is the key because it tells two hashes for one ETag apart.
        if let Some(file) = self.streams.files.lock().get(&entry.strict()) {
            return file.clone();
        }
        let widest_bytes = self.streams.ram_bytes.min(self.streams.most_bytes.unwrap_or(u64::MAX));
        let file = Arc::new(LargeFile {
            subject: self.subject(target.clone(), entry),
            whole_check: WholeCheck::default(),
            policy: Mutex::new(Readahead::new(entry.size(), Format::of(&target.object.key), widest_bytes)),
            columns_learnt: OnceCell::new(),
            is_filling: AtomicBool::new(false),
            held_bytes: AtomicU64::new(0),
        });
        self.streams.files.lock().get_or_insert(entry.strict(), || file).clone()
    }

    /// Shows one read to the policy and acts on its advice. `subject` is how the file is being served.
    pub(super) fn follow(self: &Arc<Self>, file: &Arc<LargeFile>, subject: &Arc<Subject>, read: Range<u64>) {
        let now = Instant::now();
        let advice = file.policy.lock().on_read(read, self.allowance(subject, now));
        if !advice.ahead.is_empty() {
            self.read_ahead(subject, advice.ahead, advice.request_bytes);
        }
        let was_cold = subject.was_cold.load(Relaxed);
        if was_cold {
            let policy = file.policy.lock();
            subject.parked.retain(|unit| policy.awaits(unit));
            self.streams.windows.lock().set(subject.entry, policy.ahead_bytes(), now);
        }
        self.auto.keep_awake();
        if advice.read_through {
            // The page cache may have hidden parts of the pass, and only a whole file gets passthrough.
            self.fill_rest(file, subject);
            self.file_was_read(&subject.target, was_cold);
        }
    }

    /// How far all streams of this file together may be read ahead.
    fn allowance(&self, subject: &Subject, now: Instant) -> u64 {
        let Streams { ram_bytes, most_bytes, windows, .. } = &self.streams;
        // Twice what can be in flight, so that one slow request doesn't leave the link idle behind it.
        let link_bytes = 2 * self.passes.width() * MAX_REQUEST_BYTES;
        let wanted_bytes = link_bytes.max(most_bytes.unwrap_or(0)).min(self.passes.landed_bytes() * TRUST);
        let budget_bytes = match wanted_bytes > *ram_bytes && subject.was_cold.load(Relaxed) {
            true => wanted_bytes.min(self.cache.recent_room() / 4).max(*ram_bytes),
            false => *ram_bytes,
        };
        windows.lock().allowance(&subject.entry, budget_bytes, now).min(most_bytes.unwrap_or(link_bytes))
    }

    /// Notes that the read at `offset`, already followed, had to start a fetch of its own.
    pub(super) fn follow_miss(self: &Arc<Self>, file: &Arc<LargeFile>, subject: &Arc<Subject>, offset: u64) {
        let entry = subject.entry;
        let held_bytes = || {
            self.cache.at_once(|cache| cached_bytes(cache, &entry)).unwrap_or_else(|| {
                let (cache, asker) = (self.cache.clone(), file.clone());
                self.spawn(async move {
                    let held = cache.ask(entry, move |cache| cached_bytes(cache, &entry)).await;
                    asker.held_bytes.store(held.unwrap_or(0), Relaxed);
                });
                file.held_bytes.load(Relaxed)
            })
        };
        if file.policy.lock().on_miss(offset, held_bytes) {
            self.fill_rest(file, subject);
        }
    }

    /// Starts fetching what is missing of `range`.
    fn read_ahead(self: &Arc<Self>, subject: &Arc<Subject>, range: Range<u64>, request_bytes: u64) {
        let request_bytes = request_bytes.next_multiple_of(subject.unit_bytes);
        if let Some(gaps) = self.cache.at_once(|cache| cache.missing(&subject.view, range.clone())) {
            return self.fetch_ahead(subject, gaps, request_bytes);
        }
        let (reader, subject) = (self.clone(), subject.clone());
        self.spawn(async move {
            reader.fetch_ahead(&subject, reader.missing(subject.view, range).await, request_bytes)
        });
    }

    fn fetch_ahead(self: &Arc<Self>, subject: &Arc<Subject>, gaps: Vec<Range<u64>>, request_bytes: u64) {
        for request in gaps.into_iter().flat_map(|gap| cut(subject.widen(gap), request_bytes)) {
            let (_, claims) = self.flights.board(subject, request, &Urgency::new(Priority::Readahead));
            figures::READAHEAD_BYTES.add(claims.iter().map(|claim| length(&claim.flight.range)).sum());
            self.fetch(claims, Start::InTurn, Fill::Demand, Route::USUAL);
        }
    }

    /// Completes the cache's copy in the background, also with blocks that a slow drive left in RAM.
    fn fill_rest(self: &Arc<Self>, file: &Arc<LargeFile>, subject: &Arc<Subject>) {
        let is_useful =
            self.streams.most_bytes != Some(0) && Cache::footprint(subject.size()) <= self.cache.room();
        if !is_useful || file.is_filling.swap(true, Relaxed) {
            return;
        }
        let (reader, file, subject) = (self.clone(), file.clone(), subject.clone());
        self.spawn(async move {
            if let Err(error) = reader.warm_rest(subject).await {
                tracing::debug!("stopped reading ahead: {error}");
            }
            file.is_filling.store(false, Relaxed);
        });
    }

    async fn warm_rest(self: &Arc<Self>, subject: Arc<Subject>) -> Result<(), PrefetchError> {
        if self.is_here_or_coming(&subject, 0..subject.size()).await {
            self.flights.settle(&subject).await;
        }
        let (entry, bytes) = (subject.entry, self.unkept(subject.view).await.iter().map(length).sum());
        // A cache that refused some of it for want of space would do so again.
        let has_space = self.cache.ask(entry, move |cache| cache.has_space_for(&entry, bytes));
        if bytes == 0 || subject.was_refused.load(Relaxed) && has_space.await != Some(true) {
            return Ok(());
        }
        let mut warmer = Warmer::new(self.clone(), Purpose::RestOfFile, Arc::default());
        warmer.warm_file(subject).await?;
        warmer.finish().await
    }
}
