//! The transfers that nobody is waiting for, in one direction of a link: as many at once as fill it.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::gate::{Gate, Lane, Slot, Ticket};
use super::urgency::Urgency;
use super::width::Width;
use crate::metrics::Gauge;

/// Background work resumes when one in this many places is free. The width has a third to spare, so the link stays
/// full meanwhile.
const BURST_SHARE: usize = 4;

#[derive(Clone)]
pub struct Window(Arc<Shared>);

struct Shared {
    gate: Gate,
    /// Absent where the user has fixed it.
    width: Mutex<Option<Width>>,
    gauge: &'static Gauge,
}

impl Window {
    pub(super) fn new(gauge: &'static Gauge) -> Self {
        Self(Arc::new(Shared { gate: Gate::of_window(1, None), width: Mutex::default(), gauge }))
    }

    /// Unless it `is_fixed` at `most`, it finds its width anew.
    pub(super) fn set(&self, most: usize, is_fixed: bool) {
        let width = &mut *self.0.width.lock();
        *width = (!is_fixed).then(|| Width::new(most));
        let first = width.as_ref().map_or(most, Width::get);
        self.0.gauge.set(first as u64);
        self.0.gate.resize(first, width.as_ref().map(|_| BURST_SHARE));
    }

    /// How many transfers it lets run just now.
    pub fn width(&self) -> usize {
        self.0.gate.slots()
    }

    /// Waits for a turn, or until someone is waiting for the transfer after all.
    pub async fn enter(&self, urgency: &Urgency) -> Place {
        let slot = urgency.enter(&self.0.gate, Ticket::next()).await;
        Place { window: self.clone(), slot, began: None }
    }

    /// Those with the oldest ticket go first.
    pub(in crate::origin) async fn enter_with(&self, ticket: Ticket) -> Place {
        Place { window: self.clone(), slot: self.0.gate.enter(Lane::Write, ticket).await, began: None }
    }

    pub(super) fn cap(&self, limit: usize) {
        // A window that the store has narrowed has nothing to spare.
        self.change(None, |width| width.cap(limit));
    }

    fn change(&self, burst_share: Option<usize>, change: impl FnOnce(&mut Width)) {
        let Some(width) = &mut *self.0.width.lock() else { return };
        let before = width.get();
        change(width);
        if width.get() != before {
            self.0.gauge.set(width.get() as u64);
            self.0.gate.resize(width.get(), burst_share);
        }
    }
}

/// One transfer's place in a window. Dropping it lets the next one in.
pub struct Place {
    window: Window,
    slot: Slot,
    began: Option<(u64, Instant)>,
}

impl Place {
    /// The transfer starts now. Only one that is timed can move the window.
    pub fn begin(&mut self) {
        let (in_flight, began) = (self.window.0.gate.unawaited(), &mut self.began);
        if self.slot.lane() != Lane::Demand {
            self.window
                .change(Some(BURST_SHARE), |width| *began = Some((width.began(in_flight), Instant::now())));
        }
    }

    /// It has moved all its bytes.
    pub fn end(self, bytes: u64) {
        if let Some((round, began)) = self.began {
            self.window.change(Some(BURST_SHARE), |width| width.ended(round, bytes, began.elapsed()));
        }
    }
}
