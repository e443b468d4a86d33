//! The read path: single flight, readahead, hash checks and prefetching.
//!
//! A read asks the cache. On a miss it boards a flight for each unit that it covers (`flight`), and a task
//! delivers those (`fetch`). Readahead (`streams`) and prefetching (`warm`) open the same flights sooner.
//!
//! - Every byte served belongs to the version that the [`Target`] names.
//! - Nothing here waits for a drive, other than in that drive's queue.
//! - No lock is held across an await, and the table of flights is the innermost one.

mod auto;
mod columns;
mod error;
mod fetch;
pub mod figures;
mod flight;
mod format;
mod parked;
pub mod parquet;
mod pass;
mod plan;
mod prefetch;
mod readahead;
mod request;
mod source;
mod streams;
mod subject;
mod walk;
mod warm;
mod whole;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use error::{PrefetchError, ReadError};
pub use format::Format;
pub use prefetch::PrefetchPlan;
pub use request::*;

use self::auto::Auto;
use self::fetch::{Route, Start};
use self::flight::{Flight, Flights, Outcome};
use self::pass::Passes;
use self::streams::{LargeFile, Streams};
use self::subject::{Proof, Subject, length};
use crate::cache::{Cache, Fill, Group, Item};
use crate::config::{Consistency, Location, Options, Prefetch, Verify};
use crate::index::{Index, NodeId};
use crate::origin::{ObjectRef, Origin, Priority, Urgency};

/// The object version to read.
#[derive(Clone, Debug)]
pub struct Target {
    pub object: ObjectRef,
    /// The index's id for it, if it has one: packs, chunk hashes and `prefetch=auto` need that.
    pub node: Option<NodeId>,
}

/// One mount's reads.
pub struct Reader {
    index: Arc<Index>,
    store: Arc<dyn Origin>,
    cache: Arc<Cache>,
    group: Group,
    verify: Verify,
    has_drive: bool,
    consistency: Consistency,
    flights: Arc<Flights>,
    streams: Streams,
    passes: Passes,
    auto: Auto,
    /// Large files that failed their check after some of them may have been served.
    condemned: Mutex<FxHashSet<Item>>,
    /// Set once an object had the manifest's hash but not its ETag.
    etags_differ: AtomicBool,
    runtime: Handle,
    closing: CancellationToken,
}

impl Reader {
    /// Needs a tokio context.
    pub fn new(
        index: Arc<Index>,
        store: Arc<dyn Origin>,
        cache: Arc<Cache>,
        location: &Location,
        options: &Options,
    ) -> Arc<Self> {
        Arc::new(Self {
            group: cache.group(store.identity(), &location.prefix),
            verify: options.verify,
            has_drive: !options.cache_dirs.is_empty(),
            consistency: options.consistency,
            flights: Arc::default(),
            streams: Streams::new(cache.fetch_budget() / 5 * 2, options.readahead),
            passes: Passes::new(store.read_window().clone(), cache.clone()),
            auto: Auto::new(options.prefetch == Prefetch::Auto),
            condemned: Mutex::default(),
            etags_differ: AtomicBool::new(false),
            runtime: Handle::current(),
            closing: CancellationToken::new(),
            index,
            store,
            cache,
        })
    }

    /// Passes the bytes to `reply` if they are on this node. Never waits on the network or a drive. After `None`, call
    /// [`read`](Self::read).
    pub fn try_read<R>(
        self: &Arc<Self>,
        target: &Target,
        offset: u64,
        len: usize,
        reply: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        let range = clip(target, offset, len);
        if range.is_empty() {
            return Some(reply(&[]));
        }
        let (entry, started) = (self.item(&target.object), Instant::now());
        let hit = self.hit(target, entry)?;
        if hit.may_end_unchecked_file(&range) {
            return None;
        }
        let answer = self.cache.try_read(&hit.view, offset, len, |bytes| {
            figures::DRIVE_WAIT.record(started.elapsed());
            reply(bytes)
        })?;
        self.was_hit(target, hit, range);
        Some(answer)
    }

    /// How the cache may serve the object, if at all.
    fn hit(self: &Arc<Self>, target: &Target, entry: Item) -> Option<Hit> {
        if entry.is_small() {
            return Some(Hit { view: self.trusted(entry), large: None });
        }
        let file = self.large_file(target, entry);
        let subject = file.whole_check.passed().unwrap_or_else(|| file.subject.clone());
        self.ensure_not_condemned(&subject).ok()?;
        let view = if self.verify == Verify::Require { entry.strict() } else { subject.view };
        Some(Hit { view, large: Some((file, subject)) })
    }

    fn was_hit(self: &Arc<Self>, target: &Target, hit: Hit, range: Range<u64>) {
        figures::SERVED_BYTES.add(length(&range));
        match hit.large {
            None if range.start == 0 => self.file_was_read(target, false),
            // Readahead for a file that awaits its check would store blocks that no read may use.
            Some((file, subject)) if !(self.verify == Verify::Require && subject.is_deferred()) => {
                self.follow(&file, &subject, range)
            }
            _ => {}
        }
    }

    /// What `try_read` would have served, could it have waited for the drive.
    async fn read_from_drive(
        self: &Arc<Self>,
        target: &Target,
        entry: Item,
        range: Range<u64>,
    ) -> Option<Bytes> {
        let (hit, started) = (self.hit(target, entry)?, Instant::now());
        if let Some((_, subject)) = &hit.large
            && self.ends_unchecked_file(subject, &range).await
        {
            return None;
        }
        let bytes = self.cache.load(hit.view, range.clone()).await?;
        figures::DRIVE_WAIT.record(started.elapsed());
        self.was_hit(target, hit, range);
        Some(bytes)
    }

    /// Clipped at the end of the file, and otherwise never short. Dropping the future ends no fetch.
    pub async fn read(
        self: &Arc<Self>,
        target: &Target,
        offset: u64,
        len: usize,
    ) -> Result<Bytes, ReadError> {
        let range = clip(target, offset, len);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let entry = self.item(&target.object);
        if let Some(bytes) = self.read_from_drive(target, entry, range.clone()).await {
            return Ok(bytes);
        }
        let _wait = Wait::begin();
        let units = if entry.is_small() {
            let subject = self.subject(target.clone(), entry);
            self.load(&subject, range.clone(), Route::USUAL, |_| self.file_was_read(target, true)).await
        } else {
            self.load_large(&self.large_file(target, entry), range.clone()).await
        }?;
        figures::SERVED_BYTES.add(length(&range));
        figures::MISS_BYTES.add(length(&range));
        Ok(self.join(units))
    }

    fn join(&self, parts: Vec<Bytes>) -> Bytes {
        if let [only] = &parts[..] { only.clone() } else { self.copy(&parts) }
    }

    /// The parts, one after another, in a buffer of their own.
    fn copy(&self, parts: &[impl AsRef<[u8]>]) -> Bytes {
        let mut buffer = self.cache.buffer(parts.iter().map(|part| part.as_ref().len()).sum());
        parts.iter().for_each(|part| _ = buffer.fill(part.as_ref()));
        buffer.freeze()
    }

    /// The cache's file for a large object that is whole and checked, and so fit for passthrough.
    pub async fn backing(self: &Arc<Self>, target: &Target) -> Option<File> {
        let entry = self.item(&target.object);
        if entry.is_small() || self.condemned.lock().contains(&entry) {
            return None;
        }
        let view = self.trusted(entry);
        self.cache
            .ask(view, move |cache| cache.whole_file(&view))
            .await?
            .inspect(|_| self.file_was_read(target, false))
    }

    /// Ends every fetch.
    pub fn close(&self) {
        self.closing.cancel();
    }

    async fn load_large(
        self: &Arc<Self>,
        file: &Arc<LargeFile>,
        range: Range<u64>,
    ) -> Result<Vec<Bytes>, ReadError> {
        let mut subject = file.subject.clone();
        self.ensure_not_condemned(&subject)?;
        if subject.is_deferred() && self.verify == Verify::Require {
            subject = self.check_whole(file).await?;
        }
        self.learn_columns(file, &subject).await;
        let boarded = |is_own_fetch| {
            self.follow(file, &subject, range.clone());
            if is_own_fetch {
                self.follow_miss(file, &subject, range.start);
            }
        };
        let units = self.load(&subject, range.clone(), Route::USUAL, boarded).await?;
        if self.ends_unchecked_file(&subject, &range).await {
            self.check_whole(file).await?;
        }
        Ok(units)
    }

    /// Such a read waits for the check, so that a program which reads a bad file through gets an error.
    async fn ends_unchecked_file(&self, subject: &Subject, read: &Range<u64>) -> bool {
        subject.is_deferred() && read.end == subject.size() && self.is_due_for_check(subject).await
    }

    /// The bytes of `range`, one part for each unit. `boarded` runs before the wait, and is told whether
    /// this call had to start a fetch.
    async fn load(
        self: &Arc<Self>,
        subject: &Arc<Subject>,
        range: Range<u64>,
        route: Route,
        boarded: impl FnOnce(bool),
    ) -> Result<Vec<Bytes>, ReadError> {
        let (mut flights, is_own_fetch) = self.demand(subject, range.clone(), route);
        boarded(is_own_fetch);
        let mut parts = Vec::with_capacity(flights.len());
        flights.reverse();
        while let Some(flight) = flights.pop() {
            let unit = &flight.range;
            let wanted = range.start.max(unit.start) - unit.start..range.end.min(unit.end) - unit.start;
            match flight.outcome().await {
                Outcome::Arrived(bytes) => {
                    parts.push(bytes.slice(wanted.start as usize..wanted.end as usize))
                }
                Outcome::Failed(error) => return Err(error),
                Outcome::Withdrawn => flights.extend(self.demand(subject, unit.clone(), route).0),
            }
        }
        Ok(parts)
    }

    fn demand(
        self: &Arc<Self>,
        subject: &Arc<Subject>,
        range: Range<u64>,
        route: Route,
    ) -> (Vec<Arc<Flight>>, bool) {
        let (flights, claims) = self.flights.board(subject, range, &Urgency::new(Priority::Demand));
        flights.iter().for_each(|flight| flight.urgency.raise(Priority::Demand));
        let is_own_fetch = !claims.is_empty();
        self.fetch(claims, Start::Now, Fill::Demand, route);
        (flights, is_own_fetch)
    }

    fn item(&self, object: &ObjectRef) -> Item {
        Item::new(self.store.identity(), object, self.group)
    }

    /// What a drive that is stuck has counts as missing.
    async fn missing(&self, item: Item, range: Range<u64>) -> Vec<Range<u64>> {
        let asked = range.clone();
        self.cache
            .ask(item, move |cache| cache.missing(&item, asked.clone()))
            .await
            .unwrap_or_else(|| vec![range])
    }

    async fn unkept(&self, item: Item) -> Vec<Range<u64>> {
        let whole = || std::iter::once(0..item.size()).collect();
        self.cache.ask(item, move |cache| cache.unkept(&item)).await.unwrap_or_else(whole)
    }

    /// Whether all of `range` is cached or on its way.
    async fn is_here_or_coming(&self, subject: &Subject, range: Range<u64>) -> bool {
        // A unit leaves the flights only for the cache, so they are asked first.
        let absent: Vec<_> =
            subject.units(range.clone()).filter(|unit| !self.flights.cover(subject, unit.clone())).collect();
        let gaps = self.missing(subject.view, range).await;
        let is_in_gap = |unit: &Range<u64>| {
            gaps.get(gaps.partition_point(|gap| gap.end <= unit.start))
                .is_some_and(|gap| gap.start < unit.end)
        };
        !absent.iter().any(is_in_gap)
    }

    /// The view that holds only bytes which have passed every check that this mount makes.
    fn trusted(&self, entry: Item) -> Item {
        if self.verify == Verify::Off { entry } else { entry.strict() }
    }

    fn subject(&self, target: Target, entry: Item) -> Arc<Subject> {
        let proof =
            target.object.sha256.filter(|_| self.verify != Verify::Off).map_or(Proof::None, |sha256| {
                let node = target.node.filter(|_| !entry.is_small());
                Proof::new(entry.size(), sha256, node.and_then(|node| self.index.placement(node).chunks))
            });
        Arc::new(Subject::new(target, entry, proof, self.cache.block_size()))
    }

    /// Runs `work` until it is done or the mount closes. May be called from any thread.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }
}

struct Hit {
    view: Item,
    large: Option<(Arc<LargeFile>, Arc<Subject>)>,
}

impl Hit {
    fn may_end_unchecked_file(&self, read: &Range<u64>) -> bool {
        self.large.as_ref().is_some_and(|(_, subject)| subject.is_deferred() && read.end == subject.size())
    }
}

/// Blocking.
fn cached_bytes(cache: &Cache, item: &Item) -> u64 {
    item.size() - cache.missing(item, 0..item.size()).iter().map(length).sum::<u64>()
}

/// Shows a read as waiting, and records the wait however it ends.
struct Wait(Instant);

impl Wait {
    fn begin() -> Self {
        figures::WAITING.add(1);
        Self(Instant::now())
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        figures::WAITING.sub(1);
        figures::STORE_WAIT.record(self.0.elapsed());
    }
}

fn clip(target: &Target, offset: u64, len: usize) -> Range<u64> {
    offset..offset.saturating_add(len as u64).min(target.object.size)
}

/// Runs disk or hash work off the runtime's threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ReadError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| ReadError::Closed)
}
