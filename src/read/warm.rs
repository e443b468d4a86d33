//! Brings files into the cache that no one is waiting for.
//!
//! - A flight is opened only when its request can start. Until then a reader fetches the unit itself, and
//!   after that it boards the flight and raises its priority, so it never waits behind the queue.
//! - Warmers take their turn in the link's window after readahead, and leave part of the RAM budget to readers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::content::{Content, cut, length};
use super::contents::Contents;
use super::credit::Credit;
use super::fetch::{Fetcher, Route, Start};
use super::flight::{Flight, Outcome, bytes_of};
use super::pass::Pass;
use super::plan::{self, Step};
use super::readahead::MAX_REQUEST_BYTES;
use super::tasks::{Tasks, blocking};
use super::whole::Checker;
use super::{PrefetchError, PrefetchProgress, ReadError, Shard, cached, figures};
use crate::cache::{Cache, Fill};
use crate::index::{Entry, Index};
use crate::origin::{ObjectRef, Priority, Urgency};

/// Reading past this much of a pack costs about as much as one more request.
pub const REQUEST_COST_BYTES: u64 = 256 << 10;

/// The parts that a [`Warmer`] works through.
pub struct Warming {
    pub index: Arc<Index>,
    pub cache: Arc<Cache>,
    pub contents: Arc<Contents>,
    pub fetcher: Arc<Fetcher>,
    pub checker: Arc<Checker>,
    pub tasks: Tasks,
}

pub enum Purpose {
    Requested {
        pin: bool,
        shard: Option<Shard>,
    },
    /// `prefetch=auto`, which goes no faster than the loader earns.
    Guess(Arc<Credit>),
    RestOfFile,
}

impl Purpose {
    fn fill(&self) -> Fill {
        match self {
            Self::Requested { pin: true, .. } => Fill::Pinned,
            Self::Requested { pin: false, .. } => Fill::Requested,
            Self::Guess(_) | Self::RestOfFile => Fill::Speculative,
        }
    }

    fn shard(&self) -> Option<Shard> {
        if let Self::Requested { shard, .. } = self { *shard } else { None }
    }
}

/// A file being warmed. Whoever lets go of it last finishes it.
struct Wanted {
    content: Arc<Content>,
    has_failed: AtomicBool,
}

struct Piece {
    file: Arc<Wanted>,
    range: Range<u64>,
}

/// A piece that is on its way.
struct Boarded {
    piece: Piece,
    flights: Vec<Arc<Flight>>,
    /// Of the flights that it opened itself. The others are someone else's fetches.
    own_bytes: u64,
}

/// What a warmer shares with its tasks.
struct Job {
    warming: Arc<Warming>,
    purpose: Purpose,
    progress: Arc<Mutex<PrefetchProgress>>,
    /// How many files failed, and why the first did.
    failures: Mutex<Option<(u64, ReadError)>>,
    is_abandoned: AtomicBool,
}

pub struct Warmer {
    job: Arc<Job>,
    /// Each returns the pieces that a pack didn't deliver.
    tasks: JoinSet<Result<Vec<Piece>, PrefetchError>>,
    withdrawn: Vec<Piece>,
}

impl Warmer {
    pub fn new(warming: Arc<Warming>, purpose: Purpose, progress: Arc<Mutex<PrefetchProgress>>) -> Self {
        let (failures, is_abandoned) = Default::default();
        let job = Arc::new(Job { warming, purpose, progress, failures, is_abandoned });
        Self { job, tasks: JoinSet::new(), withdrawn: Vec::new() }
    }

    /// Returns when the last request for `files` has started.
    pub async fn warm(&mut self, files: Vec<Entry>) -> Result<(), PrefetchError> {
        for step in plan::steps(&self.job.warming.index, files).await {
            match step {
                Step::Plain(file) => {
                    for piece in self.pieces_of(&file).await? {
                        self.start_plain(piece).await?;
                    }
                }
                Step::Packed(pack, members) => self.warm_stripe(&pack, members).await?,
            }
            self.retry_withdrawn().await?;
        }
        Ok(())
    }

    /// Returns when the last request for `content` has started.
    pub async fn warm_file(&mut self, content: Arc<Content>) -> Result<(), PrefetchError> {
        let whole = std::iter::once(0..content.size()).collect();
        for piece in self.missing_pieces(content, whole).await? {
            self.start_plain(piece).await?;
        }
        Ok(())
    }

    /// Waits until the cache has everything.
    pub async fn finish(&mut self) -> Result<(), PrefetchError> {
        self.retry_withdrawn().await?;
        while let Some(ended) = self.tasks.join_next().await {
            self.withdrawn.extend(ended.map_err(|_| ReadError::Closed)??);
            self.retry_withdrawn().await?;
        }
        let failures = self.job.failures.lock().take();
        failures.map_or(Ok(()), |(failures, first)| Err(PrefetchError::Incomplete { failures, first }))
    }

    async fn pieces_of(&self, file: &Entry) -> Result<Vec<Piece>, PrefetchError> {
        tokio::task::consume_budget().await;
        let warming = &self.job.warming;
        let parts = plan::share(&warming.index, file, self.job.purpose.shard());
        let Some((parts, content)) = parts.zip(warming.contents.listed(file.id)) else {
            return Ok(Vec::new());
        };
        self.missing_pieces(content, parts).await
    }

    /// What the cache lacks of `parts`, in pieces of one request. A file that lacks nothing is finished.
    async fn missing_pieces(
        &self,
        content: Arc<Content>,
        parts: Vec<Range<u64>>,
    ) -> Result<Vec<Piece>, PrefetchError> {
        let warming = &self.job.warming;
        let step = warming.request_bytes().max(content.unit_bytes);
        // A speculative prefetch is no use of the data, so it must not make it look recently used.
        if matches!(self.job.purpose, Purpose::Requested { .. }) && content.size() > 0 {
            let view = content.view;
            warming.cache.ask(view, move |cache| cache.touch(&view)).await;
        }
        let gaps = cached::unkept(&warming.cache, content.view).await;
        let file = Arc::new(Wanted { content, has_failed: AtomicBool::new(false) });
        let overlaps = parts
            .iter()
            .flat_map(|part| gaps.iter().map(|gap| gap.start.max(part.start)..gap.end.min(part.end)));
        let pieces: Vec<_> = overlaps
            .flat_map(|range| cut(range, step))
            .map(|range| Piece { file: file.clone(), range })
            .collect();
        let missing_bytes: u64 = pieces.iter().map(|piece| length(&piece.range)).sum();
        self.job.progress.lock().bytes_done += parts.iter().map(length).sum::<u64>() - missing_bytes;
        self.job.let_go(file).await?;
        Ok(pieces)
    }

    async fn warm_stripe(
        &mut self,
        pack: &ObjectRef,
        mut members: Vec<(u64, Entry)>,
    ) -> Result<(), PrefetchError> {
        members.sort_unstable_by_key(|(offset, _)| *offset);
        let mut run: Vec<(u64, Piece)> = Vec::new();
        for (offset, file) in members {
            let Some(piece) = self.pieces_of(&file).await?.pop() else { continue };
            if let (Some((start, _)), Some((last_start, last))) = (run.first(), run.last()) {
                // A manifest may place two files on the same bytes; one request reads each byte once.
                let gap = offset.checked_sub(last_start + last.range.end);
                let is_long = offset - start >= self.job.warming.request_bytes();
                if is_long || gap.is_none_or(|gap| gap > REQUEST_COST_BYTES) {
                    self.start_packed(pack, std::mem::take(&mut run)).await?;
                }
            }
            run.push((offset, piece));
        }
        self.start_packed(pack, run).await
    }

    async fn start_packed(
        &mut self,
        pack: &ObjectRef,
        mut run: Vec<(u64, Piece)>,
    ) -> Result<(), PrefetchError> {
        let span_bytes = match &run[..] {
            [] => return Ok(()),
            [_] => return self.start_plain(run.remove(0).1).await,
            [(start, _), .., (last_start, last)] => last_start + last.range.end - start,
        };
        let pass = self.make_room(span_bytes, span_bytes).await?;
        let warming = &self.job.warming;
        let urgency = Urgency::new(Priority::Background);
        let (mut boarded, mut all_claims) = (Vec::new(), Vec::new());
        for (offset, piece) in run {
            let (flights, mut claims) =
                warming.fetcher.flights().board(&piece.file.content, piece.range.clone(), &urgency);
            claims.iter_mut().for_each(|claim| claim.at = offset);
            boarded.push(Boarded { piece, flights, own_bytes: bytes_of(&claims) });
            all_claims.append(&mut claims);
        }
        figures::PREFETCH_BYTES.add(bytes_of(&all_claims));
        let (fetcher, fill) = (warming.fetcher.clone(), self.job.purpose.fill());
        self.start(Box::pin(fetcher.deliver_packed(pack.clone(), all_claims, pass, fill)), boarded);
        Ok(())
    }

    async fn start_plain(&mut self, piece: Piece) -> Result<(), PrefetchError> {
        let content = &piece.file.content;
        let pass = self.make_room(length(&content.widen(piece.range.clone())), content.unit_bytes).await?;
        let warming = &self.job.warming;
        let (flights, claims) = warming.fetcher.flights().board(
            content,
            piece.range.clone(),
            &Urgency::new(Priority::Background),
        );
        let is_readahead = matches!(self.job.purpose, Purpose::RestOfFile);
        let counter = if is_readahead { &figures::READAHEAD_BYTES } else { &figures::PREFETCH_BYTES };
        let own_bytes = bytes_of(&claims);
        counter.add(own_bytes);
        let (fetcher, fill) = (warming.fetcher.clone(), self.job.purpose.fill());
        let delivery = Box::pin(fetcher.deliver(claims, Start::With(pass), fill, Route::USUAL));
        self.start(delivery, vec![Boarded { piece, flights, own_bytes }]);
        Ok(())
    }

    /// One task delivers a request's claims and lands its pieces, side by side: a flight holds its bytes until it has
    /// been landed, and a streamed request has no budget for those.
    fn start(&mut self, delivery: BoxFuture<'static, ()>, boarded: Vec<Boarded>) {
        let job = self.job.clone();
        self.tasks.spawn(async move {
            let (delivered, landed) = join(job.warming.tasks.wait(delivery), job.land(boarded)).await;
            delivered?;
            landed
        });
    }

    async fn retry_withdrawn(&mut self) -> Result<(), PrefetchError> {
        while let Some(piece) = self.withdrawn.pop() {
            self.start_plain(piece).await?;
        }
        Ok(())
    }

    /// Waits until a request for `bytes` may start. Fails if an earlier one has ended the job.
    async fn make_room(&mut self, bytes: u64, unit_bytes: u64) -> Result<Pass, PrefetchError> {
        let warming = &self.job.warming;
        if let Purpose::Guess(credit) = &self.job.purpose {
            credit.spend(bytes.max(REQUEST_COST_BYTES)).await?;
        }
        let pass =
            warming.fetcher.passes().ahead(&Urgency::new(Priority::Background), bytes, unit_bytes).await;
        while let Some(ended) = self.tasks.try_join_next() {
            self.withdrawn.extend(ended.map_err(|_| ReadError::Closed)??);
        }
        Ok(pass)
    }
}

/// Readers may have boarded its flights, so those go on.
impl Drop for Warmer {
    fn drop(&mut self) {
        self.job.is_abandoned.store(true, Relaxed);
        self.tasks.detach_all();
    }
}

impl Warming {
    /// A power of two that leaves room in memory for several requests at once.
    fn request_bytes(&self) -> u64 {
        1 << (self.cache.fetch_budget() / 16).min(MAX_REQUEST_BYTES).ilog2()
    }
}

impl Job {
    /// Sees the pieces of one request into the cache, and returns those that must be fetched again.
    async fn land(&self, boarded: Vec<Boarded>) -> Result<Vec<Piece>, PrefetchError> {
        let (mut withdrawn, mut landed) = (Vec::new(), Vec::new());
        'pieces: for Boarded { piece, flights, own_bytes } in boarded {
            for flight in flights {
                let is_kept = flight.kept().await;
                match flight.outcome().await {
                    // The flight may have been another's, whose offer to the cache had less priority than ours. So
                    // offer it again.
                    Outcome::Arrived(bytes) => {
                        if !is_kept
                            && !Box::pin(self.warming.fetcher.lander().offer(
                                &flight,
                                &[bytes.into()],
                                flight.range.clone(),
                                self.purpose.fill(),
                            ))
                            .await
                        {
                            return Err(PrefetchError::NotKept(flight.content.object.key.clone()));
                        }
                    }
                    Outcome::Failed(error) => self.fail(&piece.file, error)?,
                    Outcome::Withdrawn => {
                        withdrawn.push(piece);
                        continue 'pieces;
                    }
                }
            }
            let bytes = length(&piece.range);
            *self.progress.lock() += PrefetchProgress {
                bytes_done: bytes,
                bytes_fetched: own_bytes.min(bytes),
                ..Default::default()
            };
            landed.push(piece.file);
        }
        for file in landed.into_iter().take_while(|_| !self.is_abandoned.load(Relaxed)) {
            self.let_go(file).await?;
        }
        Ok(withdrawn)
    }

    /// One bad file doesn't end the job, but a store that is down does.
    fn fail(&self, file: &Wanted, error: ReadError) -> Result<(), PrefetchError> {
        if error.is_general() {
            return Err(error.into());
        }
        if !file.has_failed.swap(true, Relaxed) {
            self.failures.lock().get_or_insert((0, error)).0 += 1;
        }
        Ok(())
    }

    async fn let_go(&self, file: Arc<Wanted>) -> Result<(), PrefetchError> {
        let Some(file) = Arc::into_inner(file).filter(|file| !file.has_failed.load(Relaxed)) else {
            return Ok(());
        };
        let (warming, content) = (&self.warming, &file.content);
        let Purpose::Requested { pin, .. } = self.purpose else { return Ok(()) };
        if content.is_deferred()
            && warming.checker.is_due(content).await
            && let Err(error) = Box::pin(warming.checker.check(&warming.contents.large(content))).await
        {
            return self.fail(&file, error);
        }
        if let Err(error) = warming.checker.ensure_not_condemned(content) {
            return self.fail(&file, error);
        }
        if pin && content.size() > 0 && !cached::is_pinned(&warming.cache, content.entry).await {
            let (cache, entry) = (warming.cache.clone(), content.entry);
            if !blocking(move || cache.set_pinned(&entry, true)).await? {
                return Err(PrefetchError::NotKept(content.object.key.clone()));
            }
        }
        self.progress.lock().files_done += 1;
        Ok(())
    }
}
