//! Writes fetched units to the cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;

use super::content::{Content, cut};
use super::flight::{Claim, Flight};
use super::parked::park;
use super::pass::{Pass, Passes};
use super::tasks::Tasks;
use crate::cache::{Cache, Fill};

pub struct Lander {
    cache: Arc<Cache>,
    passes: Arc<Passes>,
    tasks: Tasks,
    has_drive: bool,
    /// The units that have arrived, and wait for the drive.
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

    /// Starts offering a unit to the cache, and returns when there is memory for the next. While the drive is behind,
    /// this waits for the offer. The request then takes longer, and the window narrows.
    pub async fn land(
        self: &Arc<Self>,
        mut claim: Claim,
        bytes: Bytes,
        (request, fill): (Range<u64>, Fill),
        pass: &Pass,
        parks: bool,
    ) {
        let own = match pass.is_streamed && claim.flight.range.end != request.end {
            true if self.waiting.load(Relaxed) >= self.passes.width() => None,
            true => self.cache.try_reserve(bytes.len() as u64).map(Arc::new),
            false => Some(pass.permit.clone()),
        };
        let fill = if parks && self.try_park(&claim.flight, &bytes) { Fill::Parked } else { fill };
        let (lander, must_wait, is_small) =
            (self.clone(), own.is_none(), claim.flight.content.entry.is_small());
        let offer = async move {
            lander.waiting.fetch_add(1, Relaxed);
            claim.kept = lander.offer(&claim.flight, bytes.clone(), request, fill).await;
            lander.waiting.fetch_sub(1, Relaxed);
            if let Some(permit) =
                own.filter(|_| parks && fill != Fill::Parked && !(claim.kept && lander.has_drive))
            {
                park(&lander.tasks, &claim.flight.content, claim.at, bytes, permit);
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

    /// Parks a unit for a reader that is on its way to it, if there is memory to spare. A file that can only be checked
    /// whole is read back anyway.
    fn try_park(&self, Flight { content, range, .. }: &Flight, bytes: &Bytes) -> bool {
        let is_wanted = self.has_drive && !content.is_deferred() && content.parked.awaits(range);
        let permit = is_wanted.then(|| self.cache.try_reserve_surplus(bytes.len() as u64)).flatten();
        permit.map(|permit| park(&self.tasks, content, range.start, bytes.clone(), permit.into())).is_some()
    }

    /// Offers a unit's bytes to the cache, and returns whether they will stay. They came with all of `request`.
    pub async fn offer(&self, flight: &Flight, bytes: Bytes, request: Range<u64>, fill: Fill) -> bool {
        let (content, start) = (&flight.content, flight.range.start);
        let block_bytes = if content.entry.is_small() { content.size() } else { self.cache.block_size() };
        let mut kept = true;
        for block in cut(flight.range.clone(), block_bytes) {
            let part = bytes.slice((block.start - start) as usize..(block.end - start) as usize);
            // A slice that stays in RAM would keep the whole unit alive, unseen by the budget.
            let part = if part.len() < bytes.len() { self.cache.copy(&[part]) } else { part };
            kept &= self.cache.insert(&content.view, block.start, part, request.clone(), fill).await;
        }
        content.was_refused.fetch_or(!kept, Relaxed);
        if !content.entry.is_small() {
            self.passes.note_offer(bytes.len() as u64, kept && self.has_drive);
        }
        if content.is_deferred() {
            _ = self.unchecked.send(content.clone());
        }
        kept
    }
}
