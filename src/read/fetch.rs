//! Delivers claimed units: from the cache if it has them after all, else the shared tier, else the origin.
//!
//! - A fetch is a task of its own, so no waiter can cancel it.
//! - A unit is checked, then published, then offered to the cache, each as soon as it has arrived.
//! - Each unit is under a share of the RAM budget until the cache has answered for it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::future::join_all;

use super::flight::{Claim, Flight, Outcome};
use super::pass::Pass;
use super::source::{Order, Source};
use super::subject::{Subject, cut, length};
use super::{ReadError, Reader, blocking};
use crate::cache::{Fill, Item};
use crate::origin::{ObjectRef, Place, StoreError};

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
    /// In its turn, as readahead. Units that don't reach the disk are kept for their reader.
    InTurn,
    With(Pass),
}

impl Reader {
    /// Fetches claims on one object, in rising order.
    pub(super) fn fetch(self: &Arc<Self>, claims: Vec<Claim>, start: Start, fill: Fill, route: Route) {
        let Some(first) = claims.first().map(|claim| claim.flight.clone()) else { return };
        let (reader, urgency, unit_bytes) = (self.clone(), first.urgency.clone(), first.subject.unit_bytes);
        self.spawn(async move {
            let parks = matches!(start, Start::InTurn);
            let mut pass = match start {
                Start::Now => reader.passes.for_demand(bytes_of(&claims)).await,
                Start::InTurn => reader.passes.ahead(&urgency, bytes_of(&claims), unit_bytes).await,
                Start::With(pass) => pass,
            };
            let mut runs = adjacent(reader.deliver_cached(claims).await);
            if let [run] = &mut runs[..] {
                let bytes = bytes_of(run);
                pass.place.as_mut().map(Place::begin);
                if reader.fetch_run(std::mem::take(run), fill, route, &pass, parks).await {
                    pass.place.take().into_iter().for_each(|place| place.end(bytes));
                }
            } else {
                join_all(runs.into_iter().map(|run| reader.fetch_run(run, fill, route, &pass, parks))).await;
            }
        });
    }

    /// Fetches claims on small files from one range of a pack, where they lie in rising order.
    pub(super) fn fetch_packed(
        self: &Arc<Self>,
        pack: ObjectRef,
        claims: Vec<Claim>,
        mut pass: Pass,
        fill: Fill,
    ) {
        let reader = self.clone();
        self.spawn(async move {
            let claims = reader.deliver_cached(claims).await;
            if claims.is_empty() {
                return;
            }
            let span_bytes = claims[claims.len() - 1].source_range().end - claims[0].at;
            pass.place.as_mut().map(Place::begin);
            // Each file is checked, so a copy of the revision with other ETags will do.
            let mut source = reader.open_source(any_version(&pack), &claims, Route::USUAL).await;
            let (mut arrived, mut batch, mut problem) = (Vec::new(), Vec::new(), None);
            for claim in claims {
                match reader.take(&mut source, &claim).await.map_err(ReadError::Store).and_then(|bytes| {
                    claim.flight.subject.check_packed(&bytes)?;
                    Ok(bytes)
                }) {
                    Ok(bytes) => {
                        claim.publish(bytes.clone());
                        batch.push((claim.flight.subject.entry.strict(), bytes));
                        arrived.push(claim);
                    }
                    Err(error) => {
                        problem.get_or_insert(error);
                        claim.abandon(Outcome::Withdrawn);
                    }
                }
            }
            drop(source);
            match (problem, pass.place.take()) {
                (Some(problem), _) => {
                    tracing::warn!("reading plain objects in place of the pack {}: {problem}", pack.key)
                }
                (None, place) => place.into_iter().for_each(|place| place.end(span_bytes)),
            }
            let offers = batch.iter().map(|(item, bytes): &(Item, Bytes)| {
                reader.cache.insert(item, 0, bytes.clone(), 0..item.size(), fill)
            });
            arrived.iter_mut().zip(join_all(offers).await).for_each(|(claim, kept)| claim.kept = kept);
        });
    }

    /// Offers a unit's bytes to the cache, and returns whether they will stay. They came with all of `request`.
    pub(super) async fn offer(
        self: &Arc<Self>,
        flight: &Flight,
        bytes: Bytes,
        request: Range<u64>,
        fill: Fill,
    ) -> bool {
        let (subject, start) = (&flight.subject, flight.range.start);
        let block_bytes = if subject.entry.is_small() { subject.size() } else { self.cache.block_size() };
        let mut kept = true;
        for block in cut(flight.range.clone(), block_bytes) {
            let part = bytes.slice((block.start - start) as usize..(block.end - start) as usize);
            // A slice that stays in RAM would keep the whole unit alive, unseen by the budget.
            let part = if part.len() < bytes.len() { self.copy(&[part]) } else { part };
            kept &= self.cache.insert(&subject.view, block.start, part, request.clone(), fill).await;
        }
        subject.was_refused.fetch_or(!kept, Relaxed);
        if !subject.entry.is_small() {
            self.passes.note_offer(bytes.len() as u64, kept && self.has_drive);
        }
        if subject.is_deferred() {
            self.check_if_whole(subject).await;
        }
        kept
    }

    /// Delivers what the cache holds, and returns the other claims. It holds a unit if another flight has
    /// just ended, if a read covers more than its miss, or if the unit was stored without a check.
    async fn deliver_cached(self: &Arc<Self>, claims: Vec<Claim>) -> Vec<Claim> {
        let mut left = Vec::with_capacity(claims.len());
        for claim in claims {
            let flight = claim.flight.clone();
            if let Some(bytes) = flight.subject.parked.get(flight.range.start) {
                claim.publish(bytes);
                continue;
            }
            match self.load_cached(&flight).await {
                Some(bytes) => claim.publish(bytes),
                None => left.push(claim),
            }
        }
        left
    }

    async fn load_cached(&self, Flight { subject, range, .. }: &Flight) -> Option<Bytes> {
        let found = self.cache.load(subject.view, range.clone()).await;
        if found.is_some() || !subject.checks_units() {
            return found;
        }
        let (entry, range) = (subject.entry, range.clone());
        let bytes = self.cache.load(entry, range.clone()).await?;
        match checked(subject, range.start, bytes).await {
            Ok(bytes) => {
                self.cache.change(entry, move |cache| cache.mark_verified(&entry, range)).await;
                return Some(bytes);
            }
            Err(error) => tracing::warn!("dropping the cached copy: {error}"),
        }
        self.cache.change(entry, move |cache| cache.discard(&entry)).await;
        None
    }

    /// Fetches adjacent units with one request, and tries another route where that can help. Returns whether
    /// all of them arrived.
    async fn fetch_run(
        self: &Arc<Self>,
        claims: Vec<Claim>,
        fill: Fill,
        mut route: Route,
        pass: &Pass,
        parks: bool,
    ) -> bool {
        let (Some(first), Some(last)) = (claims.first(), claims.last()) else { return true };
        let (subject, request) =
            (first.flight.subject.clone(), first.flight.range.start..last.flight.range.end);
        subject.was_cold.store(true, Relaxed);
        route.shared_tier &= self.cache.shared().is_some();
        route.any_version = subject.checks_units() && self.etags_differ.load(Relaxed);
        let (mut runs, mut is_whole) = (vec![(claims, route)], true);
        while let Some((claims, route)) = runs.pop() {
            let (mut from_origin, mut of_other_version) = (Vec::new(), Vec::new());
            let may_switch = subject.checks_units() && !route.has_switched;
            let mut source = match self.version_to_fetch(&subject, route).await {
                Ok(object) => self.open_source(object, &claims, route).await,
                Err(error) => Err(error),
            };
            for claim in claims {
                match self.take_checked(&mut source, &claim).await {
                    Ok(bytes) => {
                        self.etags_differ.fetch_or(route.any_version, Relaxed);
                        claim.publish(bytes.clone());
                        self.land(claim, bytes, (request.clone(), fill), pass, parks).await;
                    }
                    Err(ReadError::Corrupt { .. }) if route.shared_tier => from_origin.push(claim),
                    // A copy of a revision has the same bytes under other ETags.
                    Err(error) if error.is_gone() && may_switch => of_other_version.push(claim),
                    // The version that the manifest names may still be there, beneath a newer one.
                    Err(ReadError::Corrupt { .. })
                        if route.any_version && may_switch && subject.target.object.version_id.is_some() =>
                    {
                        of_other_version.push(claim)
                    }
                    Err(error) => {
                        is_whole = false;
                        claim.abandon(Outcome::Failed(error));
                    }
                }
            }
            let again = |claims, route| adjacent(claims).into_iter().map(move |run| (run, route));
            runs.extend(again(from_origin, Route { shared_tier: false, ..route }));
            runs.extend(again(
                of_other_version,
                Route { any_version: !route.any_version, has_switched: true, ..route },
            ));
        }
        is_whole
    }

    /// Has a unit offered to the cache, and returns when there is memory for the next.
    async fn land(
        self: &Arc<Self>,
        mut claim: Claim,
        bytes: Bytes,
        (request, fill): (Range<u64>, Fill),
        pass: &Pass,
        parks: bool,
    ) {
        let is_last = claim.flight.range.end == request.end;
        let own = match pass.is_streamed && !is_last {
            true => self.passes.set_down(bytes.len() as u64).map(Arc::new),
            false => Some(pass.permit.clone()),
        };
        let (reader, must_wait) = (self.clone(), own.is_none());
        // Not tied to this task, so that what has arrived is still cached when the mount closes.
        let offer = tokio::spawn(async move {
            claim.kept = reader.passes.land(reader.offer(&claim.flight, bytes.clone(), request, fill)).await;
            if let Some(permit) = own.filter(|_| parks && !(claim.kept && reader.has_drive)) {
                reader.park(&claim.flight.subject, claim.at, bytes, permit);
            }
            drop(claim);
        });
        if must_wait {
            _ = offer.await;
        }
    }

    async fn version_to_fetch(&self, subject: &Subject, route: Route) -> Result<ObjectRef, StoreError> {
        let object = &subject.target.object;
        if route.any_version {
            return Ok(any_version(object));
        }
        let is_named = object.etag.is_some() || object.version_id.is_some();
        if is_named || subject.checks_units() || subject.size() <= subject.unit_bytes {
            return Ok(object.clone());
        }
        // Nothing else would stop two requests from reading two versions.
        let look = async || {
            let listed = self.store.stat(&object.key).await?;
            Ok(listed.ok_or_else(|| StoreError::Replaced { key: object.key.clone() })?.object().etag)
        };
        Ok(ObjectRef { etag: subject.seen_etag.get_or_try_init(look).await?.clone(), ..object.clone() })
    }

    /// A source that spans `claims`, of which there is at least one.
    async fn open_source(
        &self,
        object: ObjectRef,
        claims: &[Claim],
        route: Route,
    ) -> Result<Source, StoreError> {
        let (first, last) = (&claims[0], &claims[claims.len() - 1]);
        let item = self.item(&object);
        let order = Order { store: self.store.clone(), object, urgency: first.flight.urgency.clone() };
        let range = first.at..last.source_range().end;

        match self.cache.shared().filter(|tier| route.shared_tier && tier.is_up()) {
            Some(tier) => Ok(Source::shared(&order, range, item, &self.cache, tier)),
            None => Source::origin(&order, range).await,
        }
    }

    /// Once a source has failed, it fails the same way for every later claim.
    async fn take(
        &self,
        source: &mut Result<Source, StoreError>,
        claim: &Claim,
    ) -> Result<Bytes, StoreError> {
        let taken =
            source.as_mut().map_err(|error| error.clone())?.take(claim.source_range(), &self.cache).await;
        taken.inspect_err(|error| *source = Err(error.clone()))
    }

    async fn take_checked(
        &self,
        source: &mut Result<Source, StoreError>,
        claim: &Claim,
    ) -> Result<Bytes, ReadError> {
        let (subject, offset) = (claim.flight.subject.clone(), claim.flight.range.start);
        let bytes = self
            .take(source, claim)
            .await
            .map_err(|error| ReadError::of_store(error, &subject.target.object))?;
        checked(&subject, offset, bytes).await
    }
}

async fn checked(subject: &Arc<Subject>, offset: u64, unit: Bytes) -> Result<Bytes, ReadError> {
    if subject.checks_units() && unit.len() > INLINE_HASH_BYTES {
        let subject = subject.clone();
        return blocking(move || subject.check(offset, &unit).map(|()| unit)).await?;
    }
    subject.check(offset, &unit).map(|()| unit)
}

fn bytes_of(claims: &[Claim]) -> u64 {
    claims.iter().map(|claim| length(&claim.flight.range)).sum()
}

fn any_version(object: &ObjectRef) -> ObjectRef {
    ObjectRef { etag: None, version_id: None, ..object.clone() }
}

/// Splits claims into runs with no gaps.
fn adjacent(claims: Vec<Claim>) -> Vec<Vec<Claim>> {
    let mut runs: Vec<Vec<Claim>> = Vec::new();
    for claim in claims {
        match runs.last_mut() {
            Some(run) if run.last().is_some_and(|last| last.source_range().end == claim.at) => {
                run.push(claim)
            }
            _ => runs.push(vec![claim]),
        }
    }
    runs
}
