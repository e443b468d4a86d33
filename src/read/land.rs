//! Writes fetched units to the cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::mpsc::UnboundedSender;

use super::content::Content;
use super::flight::{Claim, Flight, bytes_of};
use super::parked::park;
use super::pass::{Pass, Passes};
use super::tasks::Tasks;
use crate::cache::{Cache, Fill, Offered, Permit, RUN_BYTES};

pub struct Lander {
    cache: Arc<Cache>,
    passes: Arc<Passes>,
    tasks: Tasks,
    has_drive: bool,
    /// The units that have arrived unparked, and wait for the drive.
    waiting: AtomicU64,
    /// Notified of each unit of a file that can only be checked whole.
    unchecked: UnboundedSender<Arc<Content>>,
}

impl Lander {
    pub fn new(
        cache: Arc<Cache>,
        passes: Arc<Passes>,
        tasks: Tasks,
        has_drive: bool,
        unchecked: UnboundedSender<Arc<Content>>,
    ) -> Self {
        Self { cache, passes, tasks, has_drive, waiting: AtomicU64::new(0), unchecked }
    }

    pub fn has_drive(&self) -> bool {
        self.has_drive
    }

    /// `parks`: the request is readahead.
    pub fn begin<'a>(
        self: &'a Arc<Self>,
        request: Range<u64>,
        fill: Fill,
        pass: &'a Pass,
        parks: bool,
    ) -> Landing<'a> {
        Landing { lander: self, request, fill, pass, parks, run: Run::default() }
    }

    /// Memory in which to park a unit, if a reader is on its way to it and there is some to spare. A file that can only
    /// be checked whole is read back anyway.
    fn room_to_park(&self, Flight { content, range, .. }: &Flight) -> Option<Arc<Permit>> {
        (self.has_drive && !content.is_deferred() && content.parked.awaits(range)).then_some(())?;
        let permit = self.cache.try_reserve_surplus(range.end - range.start);
        if permit.is_none() {
            content.parked.overflow();
        }
        permit.map(Arc::new)
    }

    /// Offers adjacent units to the cache, from `first` on, and returns whether they will stay. They came with all of
    /// `request`.
    pub async fn offer(&self, first: &Flight, units: &[Offered], request: Range<u64>, fill: Fill) -> bool {
        let content = &first.content;
        let kept = self.cache.insert(&content.view, first.range.start, units, request, fill).await;
        content.was_refused.fetch_or(!kept, Relaxed);
        if !content.entry.is_small() {
            self.passes
                .note_offer(units.iter().map(|unit| unit.bytes.len() as u64).sum(), kept && self.has_drive);
        }
        if content.is_deferred() {
            _ = self.unchecked.send(content.clone());
        }
        kept
    }
}

/// Adjacent parked units that have yet to be offered.
#[derive(Default)]
struct Run {
    claims: Vec<Claim>,
    units: Vec<Offered>,
    permits: Vec<Arc<Permit>>,
}

/// The units of one request, as they arrive. Parked ones are in no hurry, so they go to the drive several at a time.
pub struct Landing<'a> {
    lander: &'a Arc<Lander>,
    request: Range<u64>,
    fill: Fill,
    pass: &'a Pass,
    parks: bool,
    run: Run,
}

impl Landing<'_> {
    /// Returns when there is memory for the next unit.
    pub async fn land(&mut self, claim: Claim, unit: Offered) {
        let Flight { content, range, .. } = &*claim.flight;
        let Some(permit) = self.parks.then(|| self.lander.room_to_park(&claim.flight)).flatten() else {
            self.offer_run();
            return self.offer_alone(claim, unit).await;
        };
        park(&self.lander.tasks, content, range.start, unit.bytes.clone(), permit.clone());
        if self.run.claims.last().is_some_and(|last| last.flight.range.end != range.start) {
            self.offer_run();
        }
        self.run.claims.push(claim);
        self.run.units.push(unit);
        self.run.permits.push(permit);
        if bytes_of(&self.run.claims) >= RUN_BYTES {
            self.offer_run();
        }
    }

    fn offer_run(&mut self) {
        let Run { mut claims, units, permits } = std::mem::take(&mut self.run);
        let Some(first) = claims.first().map(|claim| claim.flight.clone()) else { return };
        let (lander, request) = (self.lander.clone(), self.request.clone());
        tokio::spawn(async move {
            let fill = first.content.parked.fill(&first.range);
            let kept = lander.offer(&first, &units, request, fill).await;
            claims.iter_mut().for_each(|claim| claim.kept = kept);
            drop((claims, units, permits));
        });
    }

    /// While the drive is behind, this waits for the offer. The request then takes longer, and the window narrows.
    async fn offer_alone(&self, mut claim: Claim, unit: Offered) {
        let (lander, request, fill, parks) =
            (self.lander.clone(), self.request.clone(), self.fill, self.parks);
        let own = match self.pass.is_streamed && claim.flight.range.end != request.end {
            true if lander.waiting.load(Relaxed) >= lander.passes.width() => None,
            true => lander.cache.try_reserve(unit.bytes.len() as u64).map(Arc::new),
            false => Some(self.pass.permit.clone()),
        };
        let (must_wait, is_small) = (own.is_none(), claim.flight.content.entry.is_small());
        let offer = async move {
            lander.waiting.fetch_add(1, Relaxed);
            claim.kept = lander.offer(&claim.flight, std::slice::from_ref(&unit), request, fill).await;
            lander.waiting.fetch_sub(1, Relaxed);
            if let Some(permit) = own.filter(|_| parks && !(claim.kept && lander.has_drive)) {
                park(&lander.tasks, &claim.flight.content, claim.at, unit.bytes, permit);
            }
            drop(claim);
        };
        // What has arrived is still to be cached when the mount closes. A small file joins its drive's queue at once.
        if is_small {
            return offer.await;
        }
        let offer = tokio::spawn(offer);
        if must_wait {
            _ = offer.await;
        }
    }
}

impl Drop for Landing<'_> {
    fn drop(&mut self) {
        self.offer_run();
    }
}
