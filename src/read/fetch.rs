//! Delivers claimed units: from the cache if it has them after all, else the shared tier, else the origin.
//!
//! - A fetch never runs in a waiter's task, so no waiter can cancel it.
//! - A unit is checked, then published, then offered to the cache, each as soon as it has arrived.
//! - Each unit is under a share of the RAM budget until the cache has answered for it.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::join_all;

use super::content::{Content, length};
use super::contents::Contents;
use super::flight::{Claim, Flight, Flights, Outcome, bytes_of};
use super::inflow::{Inflow, Order};
use super::land::Lander;
use super::pass::{Pass, Passes};
use super::tasks::{Tasks, blocking};
use super::{ReadError, cached};
use crate::buffer;
use crate::cache::{Cache, Fill, Item, Offered};
use crate::origin::{ObjectRef, Origin, Priority, StoreError, Urgency};

/// Hashing more than this would hold up the runtime's other tasks.
const INLINE_HASH_BYTES: usize = 1 << 20;

/// Where bytes may come from.
#[derive(Clone, Copy)]
pub struct Route {
    pub shared_tier: bool,
    /// Whatever the key holds now. Only for units that are checked.
    any_version: bool,
    /// Whether `any_version` has been tried the other way.
    has_switched: bool,
}

impl Route {
    pub const USUAL: Self = Self { shared_tier: true, any_version: false, has_switched: false };
    pub const ORIGIN: Self = Self { shared_tier: false, ..Self::USUAL };
}

/// When a fetch may send its request.
pub enum Start {
    /// Someone is waiting.
    Now,
    /// In its turn, as readahead. Units that don't reach the disk are kept for their fetcher.
    InTurn,
    With(Pass),
}

pub struct Fetcher {
    origin: Arc<dyn Origin>,
    cache: Arc<Cache>,
    contents: Arc<Contents>,
    passes: Arc<Passes>,
    lander: Arc<Lander>,
    tasks: Tasks,
    flights: Arc<Flights>,
    /// Set once an object had the manifest's hash but not its ETag.
    etags_differ: AtomicBool,
}

impl Fetcher {
    pub fn new(
        origin: Arc<dyn Origin>,
        cache: Arc<Cache>,
        contents: Arc<Contents>,
        passes: Arc<Passes>,
        lander: Lander,
        tasks: Tasks,
    ) -> Arc<Self> {
        let (lander, (flights, etags_differ)) = (Arc::new(lander), Default::default());
        Arc::new(Self { origin, cache, contents, passes, lander, tasks, flights, etags_differ })
    }

    pub fn flights(&self) -> &Arc<Flights> {
        &self.flights
    }

    pub fn passes(&self) -> &Passes {
        &self.passes
    }

    pub fn lander(&self) -> &Lander {
        &self.lander
    }

    /// The bytes of `range`, one part for each unit. `boarded` is called before the wait, with whether this call had
    /// to start a fetch.
    pub async fn load(
        self: &Arc<Self>,
        content: &Arc<Content>,
        range: Range<u64>,
        route: Route,
        boarded: impl FnOnce(bool),
    ) -> Result<Vec<Bytes>, ReadError> {
        let (mut flights, is_own_fetch) = self.demand(content, range.clone(), route);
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
                Outcome::Withdrawn => flights.extend(self.demand(content, unit.clone(), route).0),
            }
        }
        Ok(parts)
    }

    fn demand(
        self: &Arc<Self>,
        content: &Arc<Content>,
        range: Range<u64>,
        route: Route,
    ) -> (Vec<Arc<Flight>>, bool) {
        let (flights, claims) = self.flights.board(content, range, &Urgency::new(Priority::Demand));
        flights.iter().for_each(|flight| flight.urgency.raise(Priority::Demand));
        let is_own_fetch = !claims.is_empty();
        self.fetch(claims, Start::Now, Fill::Demand, route);
        (flights, is_own_fetch)
    }

    /// Whether all of `range` is cached or on its way.
    pub async fn is_here_or_coming(&self, content: &Content, range: Range<u64>) -> bool {
        // Check the flights before the cache. A unit moves from one to the other, so the opposite order could miss it
        // in both.
        let absent: Vec<_> =
            content.units(range.clone()).filter(|unit| !self.flights.cover(content, unit.clone())).collect();
        let gaps = cached::missing(&self.cache, content.view, range).await;
        let is_in_gap = |unit: &Range<u64>| {
            gaps.get(gaps.partition_point(|gap| gap.end <= unit.start))
                .is_some_and(|gap| gap.start < unit.end)
        };
        !absent.iter().any(is_in_gap)
    }

    /// Fetches claims on one object, in rising order, in a task of their own.
    pub fn fetch(self: &Arc<Self>, claims: Vec<Claim>, start: Start, fill: Fill, route: Route) {
        if !claims.is_empty() {
            self.tasks.spawn(self.clone().deliver(claims, start, fill, route));
        }
    }

    /// The same in the caller's task, which only the mount's end may cancel.
    pub async fn deliver(self: Arc<Self>, claims: Vec<Claim>, start: Start, fill: Fill, route: Route) {
        let Some(first) = claims.first().map(|claim| claim.flight.clone()) else { return };
        let parks = matches!(start, Start::InTurn);
        let pass = match start {
            Start::Now => self.passes.for_demand(bytes_of(&claims)).await,
            Start::InTurn => {
                self.passes.ahead(&first.urgency, bytes_of(&claims), first.content.unit_bytes).await
            }
            Start::With(pass) => pass,
        };
        drop(first);
        let claims = self.deliver_cached(claims).await;
        if claims.chunk_by(are_adjacent).count() == 1 {
            pass.begin();
            self.fetch_run(claims, fill, route, &pass, parks, true).await;
        } else {
            let runs = adjacent(claims).into_iter();
            join_all(runs.map(|run| self.fetch_run(run, fill, route, &pass, parks, false))).await;
        }
    }

    /// As [`Self::deliver`], for claims on small files from one range of a pack, where they lie in rising order.
    pub async fn deliver_packed(
        self: Arc<Self>,
        pack: ObjectRef,
        claims: Vec<Claim>,
        pass: Pass,
        fill: Fill,
    ) {
        let claims = self.deliver_cached(claims).await;
        if claims.is_empty() {
            return;
        }
        let span_bytes = claims[claims.len() - 1].source_range().end - claims[0].at;
        pass.begin();
        // Each file is checked, so a copy of the revision with other ETags will do.
        let mut source = self.open_source(&any_version(&pack), &claims, Route::USUAL).await;
        let (mut arrived, mut batch, mut problem) = (Vec::new(), Vec::new(), None);
        for claim in claims {
            match self.take(&mut source, &claim).await.map_err(ReadError::Store).and_then(|file| {
                claim.flight.content.check_packed(&file.bytes)?;
                Ok(file)
            }) {
                Ok(file) => {
                    claim.publish(file.bytes.clone());
                    batch.push((claim.flight.content.entry.strict(), file));
                    arrived.push(claim);
                }
                Err(error) => {
                    problem.get_or_insert(error);
                    claim.abandon(Outcome::Withdrawn);
                }
            }
        }
        drop(source);
        pass.end(problem.is_none().then_some(span_bytes));
        if let Some(problem) = problem {
            tracing::warn!("reading plain objects in place of the pack {}: {problem}", pack.key)
        }
        let offers = batch.iter().map(|(item, file): &(Item, Offered)| {
            self.cache.insert(item, 0, std::slice::from_ref(file), 0..item.size(), fill)
        });
        arrived.iter_mut().zip(join_all(offers).await).for_each(|(claim, kept)| claim.kept = kept);
    }

    /// Delivers what the cache holds, and returns the other claims. It holds a unit if another flight has
    /// just ended, if a read covers more than its miss, or if the unit was stored without a check.
    async fn deliver_cached(self: &Arc<Self>, claims: Vec<Claim>) -> Vec<Claim> {
        let mut left = Vec::with_capacity(claims.len());
        for claim in claims {
            let flight = claim.flight.clone();
            if let Some(parts) = flight.content.parked.get(flight.range.clone()) {
                claim.publish(buffer::join(parts));
                continue;
            }
            match self.load_cached(&flight).await {
                Some(bytes) => claim.publish(bytes),
                None => left.push(claim),
            }
        }
        left
    }

    async fn load_cached(&self, Flight { content, range, .. }: &Flight) -> Option<Bytes> {
        // The entry has all that the view has, so the usual miss takes one look.
        let bytes = self.cache.load(content.entry, range.clone()).await?;
        if !content.checks_units() {
            return Some(bytes);
        }
        Box::pin(self.check_cached(content, range.clone(), bytes)).await
    }

    async fn check_cached(&self, content: &Arc<Content>, range: Range<u64>, bytes: Bytes) -> Option<Bytes> {
        if let found @ Some(_) = self.cache.load(content.view, range.clone()).await {
            return found;
        }
        let entry = content.entry;
        match checked(content, range.start, bytes).await {
            Ok(bytes) => {
                self.cache.change(entry, move |cache| cache.mark_verified(&entry, range)).await;
                return Some(bytes);
            }
            Err(error) => tracing::warn!("dropping the cached copy: {error}"),
        }
        self.cache.change(entry, move |cache| cache.discard(&entry)).await;
        None
    }

    /// Fetches adjacent units with one request, and tries another route where that can help. `is_alone`: no other run
    /// shares the pass, so it can end with this run's last byte.
    async fn fetch_run(
        self: &Arc<Self>,
        claims: Vec<Claim>,
        fill: Fill,
        mut route: Route,
        pass: &Pass,
        parks: bool,
        is_alone: bool,
    ) {
        let (Some(first), Some(last)) = (claims.first(), claims.last()) else { return };
        let (content, request) =
            (first.flight.content.clone(), first.flight.range.start..last.flight.range.end);
        content.was_cold.store(true, Relaxed);
        route.shared_tier &= self.cache.shared().is_some();
        route.any_version = content.checks_units() && self.etags_differ.load(Relaxed);
        let (mut first_run, mut runs, mut left_bytes) = (Some((claims, route)), Vec::new(), length(&request));
        let mut landing = self.lander.begin(request.clone(), fill, pass, parks);
        while let Some((claims, route)) = first_run.take().or_else(|| runs.pop()) {
            let (mut from_origin, mut of_other_version) = (Vec::new(), Vec::new());
            let may_switch = content.checks_units() && !route.has_switched;
            let mut source = match self.version_to_fetch(&content, route).await {
                Ok(object) => self.open_source(&object, &claims, route).await,
                Err(error) => Err(error),
            };
            for claim in claims {
                match self.take_checked(&mut source, &claim).await {
                    Ok(unit) => {
                        self.etags_differ.fetch_or(route.any_version, Relaxed);
                        claim.publish(unit.bytes.clone());
                        left_bytes -= unit.bytes.len() as u64;
                        if is_alone && left_bytes == 0 {
                            pass.end(Some(length(&request)));
                        }
                        landing.land(claim, unit).await;
                    }
                    Err(ReadError::Corrupt { .. }) if route.shared_tier => from_origin.push(claim),
                    // A copy of a revision has the same bytes under other ETags.
                    Err(error) if error.is_gone() && may_switch => of_other_version.push(claim),
                    // The version that the manifest names may still be there, beneath a newer one.
                    Err(ReadError::Corrupt { .. })
                        if route.any_version && may_switch && content.object.version_id.is_some() =>
                    {
                        of_other_version.push(claim)
                    }
                    Err(error) => claim.abandon(Outcome::Failed(error)),
                }
            }
            let again = |claims, route| adjacent(claims).into_iter().map(move |run| (run, route));
            runs.extend(again(from_origin, Route { shared_tier: false, ..route }));
            runs.extend(again(
                of_other_version,
                Route { any_version: !route.any_version, has_switched: true, ..route },
            ));
        }
    }

    async fn version_to_fetch<'a>(
        &self,
        content: &'a Content,
        route: Route,
    ) -> Result<Cow<'a, ObjectRef>, StoreError> {
        let object = &content.object;
        if route.any_version {
            return Ok(Cow::Owned(any_version(object)));
        }
        let is_named = object.etag.is_some() || object.version_id.is_some();
        if is_named || content.checks_units() || content.size() <= content.unit_bytes {
            return Ok(Cow::Borrowed(object));
        }
        // Pin the ETag that is seen first. Otherwise two requests could read two versions.
        let look = async || {
            let listed = self.origin.stat(&object.key).await?;
            Ok(listed.ok_or_else(|| StoreError::Replaced { key: object.key.clone() })?.object().etag)
        };
        let etag = Box::pin(content.seen_etag.get_or_try_init(look)).await?.clone();
        Ok(Cow::Owned(ObjectRef { etag, ..object.clone() }))
    }

    /// A source that spans `claims`, of which there is at least one.
    async fn open_source(
        &self,
        object: &ObjectRef,
        claims: &[Claim],
        route: Route,
    ) -> Result<Inflow, StoreError> {
        let (first, last) = (&claims[0], &claims[claims.len() - 1]);
        let (range, urgency) = (first.at..last.source_range().end, first.flight.urgency.clone());
        match self.cache.shared().filter(|tier| route.shared_tier && tier.is_up()) {
            Some(tier) => {
                let order = Order { origin: self.origin.clone(), object: object.clone(), urgency };
                Ok(Inflow::shared(order, range, self.contents.item(object), &self.cache, tier))
            }
            None => Ok(Inflow::origin(range.start, self.origin.read(object, range, urgency).await?)),
        }
    }

    /// Once a source has failed, it fails the same way for every later claim.
    async fn take(
        &self,
        source: &mut Result<Inflow, StoreError>,
        claim: &Claim,
    ) -> Result<Offered, StoreError> {
        let inflow = source.as_mut().map_err(|error| error.clone())?;
        let Flight { content, range, .. } = &*claim.flight;
        let taken = async {
            inflow.skip_to(claim.at, self.cache.block_size()).await?;
            inflow.take(length(range), self.lander.has_drive() && !content.entry.is_small()).await
        };
        taken.await.inspect_err(|error| *source = Err(error.clone()))
    }

    async fn take_checked(
        &self,
        source: &mut Result<Inflow, StoreError>,
        claim: &Claim,
    ) -> Result<Offered, ReadError> {
        let (content, offset) = (claim.flight.content.clone(), claim.flight.range.start);
        let Offered { bytes, crcs } =
            self.take(source, claim).await.map_err(|error| ReadError::of_store(error, &content.object))?;
        Ok(Offered { bytes: checked(&content, offset, bytes).await?, crcs })
    }
}

async fn checked(content: &Arc<Content>, offset: u64, unit: Bytes) -> Result<Bytes, ReadError> {
    if content.checks_units() && unit.len() > INLINE_HASH_BYTES {
        let content = content.clone();
        return blocking(move || content.check(offset, &unit).map(|()| unit)).await?;
    }
    content.check(offset, &unit).map(|()| unit)
}

fn any_version(object: &ObjectRef) -> ObjectRef {
    ObjectRef { etag: None, version_id: None, ..object.clone() }
}

fn are_adjacent(first: &Claim, second: &Claim) -> bool {
    first.source_range().end == second.at
}

/// Splits claims into runs with no gaps.
fn adjacent(claims: Vec<Claim>) -> Vec<Vec<Claim>> {
    let mut runs: Vec<Vec<Claim>> = Vec::new();
    for claim in claims {
        match runs.last_mut() {
            Some(run) if run.last().is_some_and(|last| are_adjacent(last, &claim)) => run.push(claim),
            _ => runs.push(vec![claim]),
        }
    }
    runs
}
