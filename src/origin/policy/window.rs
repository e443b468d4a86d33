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
        self.change(|width| width.cap(limit));
    }

    fn change(&self, change: impl FnOnce(&mut Width)) {
        let Some(width) = &mut *self.0.width.lock() else { return };
        let before = (width.get(), width.has_headroom());
        change(width);
        if (width.get(), width.has_headroom()) != before {
            self.0.gauge.set(width.get() as u64);
            self.0.gate.resize(width.get(), width.has_headroom().then_some(BURST_SHARE));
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
            self.window.change(|width| *began = Some((width.began(in_flight), Instant::now())));
        }
    }

    /// It has moved all its bytes.
    pub fn end(self, bytes: u64) {
        if let Some((round, began)) = self.began {
            self.window.change(|width| width.ended(round, bytes, began.elapsed()));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::origin::{Priority, figures};

    fn fill(window: &Window) -> Vec<Place> {
        let enter = || window.enter(&Urgency::new(Priority::Background)).now_or_never();
        std::iter::from_fn(enter).collect()
    }

    fn run_round(window: &Window) {
        let mut places = fill(window);
        places.iter_mut().for_each(Place::begin);
        places.into_iter().for_each(|place| place.end(1));
    }

    fn refills_one_by_one(window: &Window) -> bool {
        let mut places = fill(window);
        places.pop();
        !fill(window).is_empty()
    }

    #[test]
    fn no_place_is_left_empty_until_the_store_has_stopped_throttling() {
        let window = Window::new(&figures::READ_WINDOW);
        window.set(256, false);
        assert!(!refills_one_by_one(&window));
        window.cap(32);
        run_round(&window);
        assert!(refills_one_by_one(&window));
        (0..20).for_each(|_| run_round(&window));
        assert!(!refills_one_by_one(&window));
    }
}
