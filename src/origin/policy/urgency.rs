//! How much a request is wanted, which can change while it queues.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::gate::{Gate, Lane, Slot, Ticket};

/// Who waits for a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Demand,
    Readahead,
    Background,
}

impl From<Priority> for Lane {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Demand => Self::Demand,
            Priority::Readahead => Self::Readahead,
            Priority::Background => Self::Background,
        }
    }
}

/// A priority that can be raised later. Clones share it.
#[derive(Clone, Debug)]
pub struct Urgency(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    lane: Mutex<Lane>,
    raised: Notify,
}

impl Urgency {
    pub fn new(priority: Priority) -> Self {
        Self::in_lane(priority.into())
    }

    pub(super) fn in_lane(lane: Lane) -> Self {
        Self(Arc::new(Shared { lane: lane.into(), raised: Notify::new() }))
    }

    /// Moves the requests that use this to a more urgent queue. Never lowers; callable from any thread.
    pub fn raise(&self, priority: Priority) {
        let raised = Lane::from(priority);
        let mut lane = self.0.lane.lock();
        if raised < *lane {
            *lane = raised;
            drop(lane);
            self.0.raised.notify_waiters();
        }
    }

    /// Returns once someone is waiting for the request.
    pub async fn demanded(&self) {
        loop {
            let raised = self.0.raised.notified();
            if *self.0.lane.lock() == Lane::Demand {
                return;
            }
            raised.await;
        }
    }

    pub(super) async fn enter(&self, gate: &Gate, ticket: Ticket) -> Slot {
        loop {
            let raised = self.0.raised.notified();
            let lane = *self.0.lane.lock();
            tokio::select! {
                biased;
                slot = gate.enter(lane, ticket) => return slot,
                () = raised => {}
            }
        }
    }
}

impl From<Priority> for Urgency {
    fn from(priority: Priority) -> Self {
        Self::new(priority)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_raised_request_passes_older_ones() {
        let gate = Gate::fixed(1);
        let held = gate.enter(Lane::Demand, Ticket::next()).await;
        let (older, raised) = (Urgency::new(Priority::Readahead), Urgency::new(Priority::Background));
        let mut first = older.enter(&gate, Ticket::next()).boxed();
        let mut second = raised.enter(&gate, Ticket::next()).boxed();
        assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
        raised.raise(Priority::Demand);
        raised.raise(Priority::Background);
        assert!((&mut second).now_or_never().is_none());
        drop(held);
        assert!((&mut first).now_or_never().is_none());
        assert!(second.now_or_never().is_some());
    }
}
