//! The read path: single flight, readahead, hash checks and prefetching.
//!
//! A read asks the cache. On a miss it boards a flight for each unit that it covers, and a task delivers those.
//! Readahead and prefetching open the same flights sooner. Each part uses only those below it:
//!
//! | Part | Job |
//! |---|---|
//! | [`Reader`], [`Prefetcher`] | Answer reads; `prefetch` and `evict` |
//! | `Members` | Turn a read of an archive's member into reads of the archive |
//! | `Streams`, `Auto` | Decide what to fetch ahead: within a file; across files |
//! | `Warming` | Fetches whole files that no one waits for |
//! | `Checker` | Checks files that have no chunk hashes |
//! | `Fetcher`, `Lander` | Deliver units to their waiters, and then to the cache |
//! | `Contents` | Says which object a file is, and what its bytes are checked against |
//!
//! - Every byte served belongs to the version that the [`Target`] names.
//! - Nothing here waits for a drive, other than in that drive's queue.
//! - No lock is held across an await, and the table of flights is the innermost one.

mod auto;
mod cached;
mod columns;
mod content;
mod contents;
mod credit;
mod error;
mod excess;
mod fetch;
pub mod figures;
mod flight;
mod format;
mod inflate;
mod inflow;
mod land;
mod likeness;
mod members;
mod parked;
pub mod parquet;
mod pass;
mod plan;
mod prefetch;
mod readahead;
mod request;
mod streams;
mod tasks;
mod walk;
mod warm;
mod whole;

use std::fs::File;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

pub use contents::Target;
pub use error::{PrefetchError, ReadError};
pub use format::Format;
pub use prefetch::{PrefetchPlan, Prefetcher, Prefetching};
pub use request::*;

use self::auto::Auto;
use self::content::{Content, length};
use self::contents::{Contents, LargeFile, Resolved};
use self::fetch::{Fetcher, Route};
use self::land::Lander;
use self::members::Members;
use self::pass::Passes;
use self::streams::Streams;
use self::tasks::Tasks;
use self::warm::Warming;
use self::whole::Checker;
use crate::buffer;
use crate::cache::{self, Cache, Item};
use crate::config::{Location, Options, Prefetch, Verify};
use crate::index::Index;
use crate::origin::Origin;

/// One mount's reads.
pub struct Reader {
    cache: Arc<Cache>,
    verify: Verify,
    contents: Arc<Contents>,
    fetcher: Arc<Fetcher>,
    checker: Arc<Checker>,
    members: Members,
    streams: Streams,
    auto: Arc<Auto>,
    prefetcher: Prefetcher,
    tasks: Tasks,
}

/// How the cache may serve a file.
struct Hit {
    view: Item,
    /// With the chunk hashes that a check of the whole file has added, if any.
    content: Arc<Content>,
}

impl Hit {
    /// The range, if all of it is parked and has passed the checks that the view stands for.
    fn parked(&self, range: Range<u64>) -> Option<Vec<Bytes>> {
        let parts = (self.view == self.content.view).then(|| self.content.parked.get(range.clone()))??;
        cache::figures::RAM_HITS.add(1);
        cache::figures::RAM_HIT_BYTES.add(length(&range));
        Some(parts)
    }
}

impl Reader {
    /// Needs a tokio context.
    pub fn new(
        index: Arc<Index>,
        origin: Arc<dyn Origin>,
        cache: Arc<Cache>,
        location: &Location,
        options: &Options,
    ) -> Self {
        let (tasks, verify, has_drive) = (Tasks::new(), options.verify, !options.cache_dirs.is_empty());
        let contents = Arc::new(Contents::new(index.clone(), origin.clone(), &cache, location, options));
        let passes = Arc::new(Passes::new(origin.read_window().clone(), cache.clone()));
        let (unchecked, arrivals) = tokio::sync::mpsc::unbounded_channel();
        let lander = Lander::new(cache.clone(), passes.clone(), tasks.clone(), has_drive, unchecked);
        let fetcher = Fetcher::new(origin, cache.clone(), contents.clone(), passes, lander, tasks.clone());
        let checker = Checker::new(cache.clone(), fetcher.clone(), tasks.clone(), verify);
        tasks.spawn(checker.clone().check_when_whole(arrivals, contents.clone()));
        let members = Members::new(index.clone());
        let warming = Arc::new(Warming {
            index,
            cache: cache.clone(),
            contents: contents.clone(),
            fetcher: fetcher.clone(),
            checker: checker.clone(),
            tasks: tasks.clone(),
        });
        Self {
            streams: Streams::new(warming.clone(), options.readahead),
            auto: Auto::new(warming.clone(), options.prefetch == Prefetch::Auto),
            prefetcher: Prefetcher::new(warming, has_drive, options.consistency),
            members,
            cache,
            verify,
            contents,
            fetcher,
            checker,
            tasks,
        }
    }

    pub fn prefetcher(&self) -> &Prefetcher {
        &self.prefetcher
    }

    /// Passes the bytes to `reply` if they are on this node. Never waits on the network or a drive. After `None`, call
    /// [`read`](Self::read).
    pub fn try_read<R>(
        &self,
        target: &Target,
        offset: u64,
        len: usize,
        reply: impl FnOnce(&[IoSlice]) -> R,
    ) -> Option<R> {
        self.members.find(self, target).is_none().then_some(())?;
        let (file, started) = (self.contents.resolve(target)?, Instant::now());
        let (hit, range) = (self.hit(&file)?, clip(&file, offset, len));
        if range.is_empty() {
            return Some(reply(&[]));
        } else if hit.content.may_end_unchecked(&range) {
            return None;
        }
        let answer = match hit.parked(range.clone()) {
            Some(parts) => reply(&buffer::slices(&parts)),
            None => self.cache.try_read(&hit.view, offset, len, |bytes| {
                figures::DRIVE_WAIT.record(started.elapsed());
                reply(&[IoSlice::new(bytes)])
            })?,
        };
        self.was_hit(&file, &hit.content, range);
        Some(answer)
    }

    /// Clipped at the end of the file, and otherwise never short. Dropping the future ends no fetch.
    pub async fn read(&self, target: &Target, offset: u64, len: usize) -> Result<Bytes, ReadError> {
        self.read_parts(target, offset, len).await.map(buffer::join)
    }

    /// The same, without the copy that joins the units of a read which lies across several.
    pub async fn read_parts(
        &self,
        target: &Target,
        offset: u64,
        len: usize,
    ) -> Result<Vec<Bytes>, ReadError> {
        match self.members.find(self, target) {
            Some(member) => Ok(vec![Box::pin(member.read(offset, len)).await?]),
            None => self.read_object(target, offset, len).await,
        }
    }

    async fn read_object(&self, target: &Target, offset: u64, len: usize) -> Result<Vec<Bytes>, ReadError> {
        let file = self.contents.resolve(target).ok_or(ReadError::NoObject)?;
        let range = clip(&file, offset, len);
        if range.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(parts) = self.read_from_node(&file, range.clone()).await {
            return Ok(parts);
        }
        let _wait = Wait::begin();
        let parts = match &file {
            Resolved::Small(content) => {
                let boarded = |_| self.auto.file_was_read(content, true);
                self.fetcher.load(content, range.clone(), Route::USUAL, boarded).await
            }
            Resolved::Large(file) => self.load_large(file, range.clone()).await,
        }?;
        figures::SERVED_BYTES.add(length(&range));
        figures::MISS_BYTES.add(length(&range));
        Ok(parts)
    }

    /// The cache's file for a large object that is whole and checked, and so fit for passthrough.
    pub async fn backing(&self, target: &Target) -> Option<File> {
        self.members.find(self, target).is_none().then_some(())?;
        let Resolved::Large(file) = self.contents.resolve(target)? else { return None };
        self.checker.ensure_not_condemned(&file.content).ok()?;
        let view = self.trusted(file.content.entry);
        let found = self.cache.ask(view, move |cache| cache.whole_file(&view)).await?;
        found.inspect(|_| self.auto.file_was_read(&file.content, false))
    }

    /// Ends every fetch.
    pub fn close(&self) {
        self.tasks.close();
    }

    fn hit(&self, file: &Resolved) -> Option<Hit> {
        let file = match file {
            Resolved::Small(content) => {
                return Some(Hit { view: self.trusted(content.entry), content: content.clone() });
            }
            Resolved::Large(file) => file,
        };
        let content = file.whole_check.passed().unwrap_or_else(|| file.content.clone());
        self.checker.ensure_not_condemned(&content).ok()?;
        let view = if self.verify == Verify::Require { content.entry.strict() } else { content.view };
        Some(Hit { view, content })
    }

    fn was_hit(&self, file: &Resolved, content: &Arc<Content>, range: Range<u64>) {
        figures::SERVED_BYTES.add(length(&range));
        match file {
            Resolved::Small(_) if range.start == 0 => self.auto.file_was_read(content, false),
            // Readahead for a file that awaits its check would store blocks that no read may use.
            Resolved::Large(file) if !(self.verify == Verify::Require && content.is_deferred()) => {
                self.follow(file, content, range)
            }
            _ => {}
        }
    }

    /// What `try_read` would have served, could it have waited for the drive.
    async fn read_from_node(&self, file: &Resolved, range: Range<u64>) -> Option<Vec<Bytes>> {
        let (hit, started) = (self.hit(file)?, Instant::now());
        if self.ends_unchecked_file(&hit.content, &range).await {
            return None;
        }
        let parts = match hit.parked(range.clone()) {
            Some(parts) => parts,
            None => {
                let bytes = self.cache.load(hit.view, range.clone()).await?;
                figures::DRIVE_WAIT.record(started.elapsed());
                vec![bytes]
            }
        };
        self.was_hit(file, &hit.content, range);
        Some(parts)
    }

    async fn load_large(&self, file: &Arc<LargeFile>, range: Range<u64>) -> Result<Vec<Bytes>, ReadError> {
        let mut content = file.content.clone();
        self.checker.ensure_not_condemned(&content)?;
        if content.is_deferred() && self.verify == Verify::Require {
            content = self.checker.check(file).await?;
        }
        self.streams.learn_columns(file, &content).await;
        let boarded = |is_own_fetch| {
            self.follow(file, &content, range.clone());
            if is_own_fetch {
                self.streams.follow_miss(file, &content, range.start);
            }
        };
        let started = Instant::now();
        let units = self.fetcher.load(&content, range.clone(), Route::USUAL, boarded).await?;
        self.streams.note_wait(started.elapsed());
        if self.ends_unchecked_file(&content, &range).await {
            self.checker.check(file).await?;
        }
        Ok(units)
    }

    fn follow(&self, file: &Arc<LargeFile>, content: &Arc<Content>, read: Range<u64>) {
        match self.streams.follow(file, content, read) {
            true => {
                self.auto.file_was_read(content, content.was_cold.load(std::sync::atomic::Ordering::Relaxed))
            }
            false => self.auto.keep_awake(),
        }
    }

    /// Such a read waits for the check, so that a program which reads a bad file through gets an error.
    async fn ends_unchecked_file(&self, content: &Content, read: &Range<u64>) -> bool {
        content.may_end_unchecked(read) && self.checker.is_due(content).await
    }

    /// The view that holds only bytes which have passed every check that this mount makes.
    fn trusted(&self, entry: Item) -> Item {
        if self.verify == Verify::Off { entry } else { entry.strict() }
    }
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

fn clip(file: &Resolved, offset: u64, len: usize) -> Range<u64> {
    let size = match file {
        Resolved::Small(content) => content.size(),
        Resolved::Large(file) => file.content.size(),
    };
    offset..offset.saturating_add(len as u64).min(size)
}
