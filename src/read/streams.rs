//! What is remembered about large files that are being read, and the readahead that follows from it.
//!
//! - Under the no-open fast path there is no open or release, so the table is bounded and the least recently
//!   read file drops out. That costs its streams their width and nothing else.
//! - All windows together fit the RAM budget, since the disk may refuse any of their blocks.
//! - Lock order: a file's policy, then its parked units or the windows.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::OnceCell;

use super::fetch::Route;
use super::format::Format;
use super::readahead::Readahead;
use super::subject::{Subject, cut, length};
use super::warm::{Purpose, Warmer};
use super::whole::WholeCheck;
use super::{Reader, Target, figures};
use crate::cache::{Cache, Fill, Item};
use crate::store::{Priority, Urgency};

const TRACKED_FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A file that isn't read for this long gives up its share of the windows.
const WINDOW_LIFETIME: Duration = Duration::from_secs(5);

pub struct LargeFile {
    pub subject: Arc<Subject>,
    pub whole_check: WholeCheck,
    pub policy: Mutex<Readahead>,
    pub columns_learnt: OnceCell<()>,
    is_filling: AtomicBool,
}

pub struct Streams {
    files: Mutex<LruCache<Item, Arc<LargeFile>>>,
    windows: Mutex<Windows>,
}

impl Streams {
    pub fn new(window_budget_bytes: u64) -> Self {
        let (by_file, swept) = (FxHashMap::default(), Instant::now());
        let windows = Windows { budget_bytes: window_budget_bytes, used_bytes: 0, by_file, swept };
        Self { files: Mutex::new(LruCache::sparse(TRACKED_FILES)), windows: Mutex::new(windows) }
    }
}

/// The bytes that each cold file has ahead of its readers, and when it was last read.
struct Windows {
    budget_bytes: u64,
    used_bytes: u64,
    by_file: FxHashMap<Item, (u64, Instant)>,
    swept: Instant,
}

impl Windows {
    /// An equal share, as far as the others have let go of theirs.
    fn allowance(&mut self, file: &Item, now: Instant) -> u64 {
        if now.saturating_duration_since(self.swept) > WINDOW_LIFETIME / 5 {
            self.by_file.retain(|_, (_, read)| now.saturating_duration_since(*read) < WINDOW_LIFETIME);
            self.used_bytes = self.by_file.values().map(|(bytes, _)| bytes).sum();
            self.swept = now;
        }
        let own = self.by_file.get(file).map(|(bytes, _)| *bytes);
        let files = self.by_file.len() as u64 + u64::from(own.is_none());
        (self.budget_bytes / files).min(self.budget_bytes.saturating_sub(self.used_bytes - own.unwrap_or(0)))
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
        let widest_bytes = self.streams.windows.lock().budget_bytes.min(self.readahead_bytes);
        let file = Arc::new(LargeFile {
            subject: self.subject(target.clone(), entry),
            whole_check: WholeCheck::default(),
            policy: Mutex::new(Readahead::new(entry.size(), Format::of(&target.object.key), widest_bytes)),
            columns_learnt: OnceCell::new(),
            is_filling: AtomicBool::new(false),
        });
        self.streams.files.lock().get_or_insert(entry.strict(), || file).clone()
    }

    /// Shows one read to the policy and acts on its advice. `subject` is how the file is being served.
    pub(super) fn follow(self: &Arc<Self>, file: &Arc<LargeFile>, subject: &Arc<Subject>, read: Range<u64>) {
        let now = Instant::now();
        let limit_bytes =
            self.streams.windows.lock().allowance(&subject.entry, now).min(self.readahead_bytes);
        let advice = file.policy.lock().on_read(read, limit_bytes);
        if !advice.ahead.is_empty()
            && let Some(reached) = self.read_ahead(subject, advice.ahead.clone(), advice.request_bytes)
        {
            file.policy.lock().put_back(reached.max(advice.ahead.start)..advice.ahead.end);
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

    /// Notes that the read at `offset`, already followed, had to start a fetch of its own.
    pub(super) fn follow_miss(self: &Arc<Self>, file: &Arc<LargeFile>, subject: &Arc<Subject>, offset: u64) {
        if file.policy.lock().on_miss(offset, || self.cached_bytes(&subject.entry)) {
            self.fill_rest(file, subject);
        }
    }

    /// Starts fetching what is missing of `range`. If memory runs out, returns how far it got.
    fn read_ahead(
        self: &Arc<Self>,
        subject: &Arc<Subject>,
        range: Range<u64>,
        request_bytes: u64,
    ) -> Option<u64> {
        let request_bytes = request_bytes.next_multiple_of(subject.unit_bytes);
        for gap in self.cache.missing(&subject.view, range) {
            for request in cut(subject.widen(gap), request_bytes) {
                if self.flights.cover(subject, request.clone()) {
                    continue;
                }
                let Some(permit) = self.cache.try_reserve(length(&request)) else {
                    return Some(request.start);
                };
                let (_, claims) = self.flights.board(subject, request, &Urgency::new(Priority::Readahead));
                figures::READAHEAD_BYTES.add(claims.iter().map(|claim| length(&claim.flight.range)).sum());
                self.fetch(claims, Some(permit), Fill::Demand, Route::USUAL);
            }
        }
        None
    }

    /// Completes the cache's copy in the background, also with blocks that a slow drive left in RAM.
    fn fill_rest(self: &Arc<Self>, file: &Arc<LargeFile>, subject: &Arc<Subject>) {
        let is_useful = self.readahead_bytes > 0
            && self.could_keep_rest(subject)
            && Cache::footprint(subject.size()) <= self.cache.room();
        if !is_useful || file.is_filling.swap(true, Relaxed) {
            return;
        }
        let (reader, file, subject) = (self.clone(), file.clone(), subject.clone());
        self.spawn(async move {
            if reader.is_here_or_coming(&subject, 0..subject.size()) {
                reader.flights.settle(&subject).await;
            }
            let filled = async {
                let mut warmer = Warmer::new(reader.clone(), Purpose::RestOfFile, Arc::default());
                warmer.warm_file(subject.clone()).await?;
                warmer.finish().await
            };
            if reader.could_keep_rest(&subject)
                && let Err(error) = filled.await
            {
                tracing::debug!("stopped reading ahead: {error}");
            }
            file.is_filling.store(false, Relaxed);
        });
    }

    /// False for a whole file. A cache that refused some of it for want of space would do so again.
    fn could_keep_rest(&self, subject: &Subject) -> bool {
        let bytes: u64 = self.cache.unkept(&subject.view).iter().map(length).sum();
        bytes > 0 && (!subject.was_refused.load(Relaxed) || self.cache.has_space_for(&subject.entry, bytes))
    }
}
