//! Follows the reads of large files, and fetches ahead of them.
//!
//! - All windows together fit the RAM budget, unless readers have to wait and the drive has shown that it takes their
//!   blocks. Then they grow as wide as the link needs.
//! - Lock order: a file's policy, then its parked units, the windows, the excess or the likeness.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tokio::sync::OnceCell;

use super::content::{Content, cut, length};
use super::contents::LargeFile;
use super::excess::Excess;
use super::fetch::{Fetcher, Route, Start};
use super::flight::bytes_of;
use super::format::Format;
use super::likeness::Likeness;
use super::readahead::{Advice, MAX_REQUEST_BYTES, Readahead, widest_for_file};
use super::warm::{Purpose, Warmer, Warming};
use super::{PrefetchError, cached, columns, figures};
use crate::cache::{Cache, Fill, Item};
use crate::origin::{Priority, Urgency};

/// A file that isn't read for this long gives up its share of the windows.
const WINDOW_LIFETIME: Duration = Duration::from_secs(5);

/// The window may be this many times the bytes that the drive has taken. That bounds the waste if it stops taking
/// them.
const TRUST: u64 = 8;

/// What is remembered of one file's reads.
#[derive(Default)]
pub struct Followed {
    policy: OnceLock<Mutex<Readahead>>,
    columns_learnt: OnceCell<()>,
    is_filling: AtomicBool,
    /// How much of it the cache had when last asked.
    held_bytes: AtomicU64,
}

pub struct Streams {
    warming: Arc<Warming>,
    windows: Mutex<Windows>,
    excess: Mutex<Excess>,
    likeness: Mutex<Likeness>,
    /// What all windows together may take of the RAM budget.
    ram_bytes: u64,
    /// The `readahead` option.
    most_bytes: Option<u64>,
}

/// The bytes that each cold file has ahead of its readers, and when it was last read.
struct Windows {
    used_bytes: u64,
    by_file: FxHashMap<Item, (u64, Instant)>,
    swept: Instant,
}

impl Windows {
    /// An equal share of the limit, or less while other files still hold more than theirs.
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

impl Streams {
    pub fn new(warming: Arc<Warming>, most_bytes: Option<u64>) -> Self {
        let windows = Windows { used_bytes: 0, by_file: FxHashMap::default(), swept: Instant::now() };
        let ram_bytes = warming.cache.fetch_budget() / 5 * 2;
        let (excess, likeness) = Default::default();
        Self { warming, windows: Mutex::new(windows), excess, likeness, ram_bytes, most_bytes }
    }

    fn policy<'a>(&self, LargeFile { content, followed, .. }: &'a LargeFile) -> MutexGuard<'a, Readahead> {
        let widest_bytes = self.ram_bytes.min(self.most_bytes.unwrap_or(u64::MAX));
        let new = || {
            let (key, size) = (&content.object.key, content.size());
            let head_start_bytes = self.likeness.lock().take_head_start(key);
            Mutex::new(Readahead::new(size, Format::of(key), widest_bytes).with_head_start(head_start_bytes))
        };
        followed.policy.get_or_init(new).lock()
    }

    /// Until a Parquet file's footer has been read, each call looks for it again.
    pub async fn learn_columns(&self, file: &LargeFile, content: &Arc<Content>) {
        if Format::of(&content.object.key) == Format::Parquet {
            let learn = async || {
                let chunks = columns::chunks(&self.warming.fetcher, content).await;
                chunks.map(|chunks| self.policy(file).expect_chunks(chunks)).ok_or(())
            };
            _ = file.followed.columns_learnt.get_or_try_init(learn).await;
        }
    }

    /// Shows one read to the policy and acts on its advice. `content` is how the file is being served. Returns
    /// whether most of the file has now been read, through to its end.
    pub fn follow(&self, file: &Arc<LargeFile>, content: &Arc<Content>, read: Range<u64>) -> bool {
        let now = Instant::now();
        let allowance = self.allowance(content, length(&read), now);
        let advice = self.policy(file).on_read(read, allowance);
        if content.was_cold.load(Relaxed) {
            let policy = self.policy(file);
            content.parked.retain(policy.awaited());
            self.windows.lock().set(content.entry, policy.ahead_bytes(), now);
        }
        // Only now, so that its units are awaited however soon they arrive.
        if !advice.ahead.is_empty() {
            self.read_ahead(content, advice.clone());
        }
        if advice.wants_rest {
            self.fill_rest(file, content);
        }
        if advice.read_through {
            self.likeness.lock().was_read_through(&content.object.key, content.size());
        }
        advice.read_through
    }

    /// Notes how long a read had to wait for a fetch.
    pub fn note_wait(&self, waited: Duration) {
        self.excess.lock().on_wait(waited);
    }

    /// How far all streams of this file together may be read ahead, after a read of `read_bytes`.
    fn allowance(&self, content: &Content, read_bytes: u64, now: Instant) -> u64 {
        let (Self { ram_bytes, most_bytes, windows, .. }, passes) = (self, self.warming.fetcher.passes());
        // Twice what can be in flight, so that one slow request doesn't leave the link idle behind it.
        let link_bytes = 2 * passes.width() * MAX_REQUEST_BYTES;
        let earned_bytes = match content.was_cold.load(Relaxed) {
            true => {
                self.excess.lock().on_read(read_bytes, *ram_bytes, link_bytes).max(most_bytes.unwrap_or(0))
            }
            false => 0,
        };
        let wanted_bytes = earned_bytes.min(passes.landed_bytes() * TRUST);
        let budget_bytes = match wanted_bytes > *ram_bytes {
            true => wanted_bytes.min(self.warming.cache.recent_room() / 4).max(*ram_bytes),
            false => *ram_bytes,
        };
        let own_bytes = most_bytes.unwrap_or(link_bytes.min(widest_for_file(content.size())));
        windows.lock().allowance(&content.entry, budget_bytes, now).min(own_bytes)
    }

    /// Notes that the read at `offset`, already followed, had to start a fetch of its own.
    pub fn follow_miss(&self, file: &Arc<LargeFile>, content: &Arc<Content>, offset: u64) {
        let (entry, cache) = (content.entry, &self.warming.cache);
        let held_bytes = || {
            cache.at_once(|cache| cached::bytes(cache, &entry)).unwrap_or_else(|| {
                let (cache, asker) = (cache.clone(), file.clone());
                self.warming.tasks.spawn(async move {
                    let held = cache.ask(entry, move |cache| cached::bytes(cache, &entry)).await;
                    asker.followed.held_bytes.store(held.unwrap_or(0), Relaxed);
                });
                file.followed.held_bytes.load(Relaxed)
            })
        };
        if self.policy(file).on_miss(offset, held_bytes) {
            self.fill_rest(file, content);
        }
    }

    /// Starts fetching what is missing of the advised range.
    fn read_ahead(&self, content: &Arc<Content>, advice: Advice) {
        let range = advice.ahead.clone();
        if let Some(gaps) = self.warming.cache.at_once(|cache| cache.missing(&content.view, range.clone())) {
            return fetch_ahead(&self.warming.fetcher, content, gaps, &advice);
        }
        let (warming, content) = (self.warming.clone(), content.clone());
        self.warming.tasks.spawn(async move {
            let gaps = cached::missing(&warming.cache, content.view, range).await;
            fetch_ahead(&warming.fetcher, &content, gaps, &advice)
        });
    }

    /// Completes the cache's copy in the background, also with blocks that a slow drive left in RAM.
    fn fill_rest(&self, file: &Arc<LargeFile>, content: &Arc<Content>) {
        let fits = || Cache::footprint(content.size()) <= self.warming.cache.room();
        if self.most_bytes == Some(0) || !fits() || file.followed.is_filling.swap(true, Relaxed) {
            return;
        }
        let (warming, file, content) = (self.warming.clone(), file.clone(), content.clone());
        self.warming.tasks.spawn(async move {
            if let Err(error) = warm_rest(warming, content).await {
                tracing::debug!("stopped reading ahead: {error}");
            }
            file.followed.is_filling.store(false, Relaxed);
        });
    }
}

fn fetch_ahead(fetcher: &Arc<Fetcher>, content: &Arc<Content>, gaps: Vec<Range<u64>>, advice: &Advice) {
    let (request_bytes, mut is_due) =
        (advice.request_bytes.next_multiple_of(content.unit_bytes), advice.is_due);
    for request in gaps.into_iter().flat_map(|gap| cut(content.widen(gap), request_bytes)) {
        let priority = if is_due { Priority::Demand } else { Priority::Readahead };
        let (_, claims) = fetcher.flights().board(content, request, &Urgency::new(priority));
        is_due &= claims.is_empty();
        figures::READAHEAD_BYTES.add(bytes_of(&claims));
        fetcher.fetch(claims, Start::InTurn, Fill::Demand, Route::USUAL);
    }
}

async fn warm_rest(warming: Arc<Warming>, content: Arc<Content>) -> Result<(), PrefetchError> {
    let Warming { cache, fetcher, .. } = &*warming;
    if fetcher.is_here_or_coming(&content, 0..content.size()).await {
        fetcher.flights().settle(&content).await;
    }
    let (entry, bytes) = (content.entry, cached::unkept(cache, content.view).await.iter().map(length).sum());
    // A cache that refused some of it for want of space would do so again.
    let has_space = cache.ask(entry, move |cache| cache.has_space_for(&entry, bytes));
    if bytes == 0 || content.was_refused.load(Relaxed) && has_space.await != Some(true) {
        return Ok(());
    }
    let mut warmer = Warmer::new(warming.clone(), Purpose::RestOfFile, Arc::default());
    warmer.warm_file(content).await?;
    warmer.finish().await
}
