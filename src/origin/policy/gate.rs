//! A limit on how many may proceed at once, and the order in which the rest get their turn.
//!
//! - Demand goes first, and a few slots are kept free for it.
//! - Writes are sure of a quarter of the slots, and share what reads leave with background work.
//! - A window that finds its own width refills with background work in bursts, which cost less CPU than single starts.
//! - Within a lane the lowest ticket goes first, so a retry doesn't lose its place.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::limit::Limit;
use crate::origin::figures;

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Demand,
    Readahead,
    Write,
    Background,
}

/// A place in time: lower is older.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

impl Ticket {
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

#[derive(Clone)]
pub struct Gate(Arc<Mutex<State>>);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Turns,
    /// Its slots stand for requests, and show in the figures.
    Requests,
    /// Demand is let through, and takes no slot from the rest.
    Window,
}

struct State {
    limit: Limit,
    role: Role,
    has_served: bool,
    /// One in so many slots must be free before background work goes on.
    burst_share: Option<usize>,
    is_awaiting_burst: bool,
    running: [usize; 4],
    /// The second ticket tells apart waiters that share the first.
    waiting: [BTreeMap<(Ticket, Ticket), oneshot::Sender<()>>; 4],
}

impl State {
    fn in_flight(&self) -> usize {
        self.running.iter().sum()
    }

    fn unawaited(&self) -> usize {
        self.in_flight() - self.running[Lane::Demand as usize]
    }

    /// The lane whose turn it is, counting one more waiter in the lane `newcomer`.
    fn next_lane(&self, newcomer: Option<Lane>) -> Option<Lane> {
        let limit = self.limit.get();
        let waits = |lane: Lane| newcomer == Some(lane) || !self.waiting[lane as usize].is_empty();
        if self.role == Role::Window {
            let first = [Lane::Demand, Lane::Readahead, Lane::Write, Lane::Background]
                .into_iter()
                .find(|it| waits(*it));
            let has_room = |lane: &Lane| {
                self.unawaited() < limit && !(*lane == Lane::Background && self.is_awaiting_burst)
            };
            return first.filter(|lane| *lane == Lane::Demand || has_room(lane));
        }
        let free = limit.checked_sub(self.in_flight()).filter(|free| *free > 0)?;
        let running = |lane: Lane| self.running[lane as usize];
        let kept_for_demand = if limit < 4 { 0 } else { limit.div_ceil(32) };
        if waits(Lane::Write) && running(Lane::Write) < limit / 4 {
            Some(Lane::Write)
        } else if waits(Lane::Demand) {
            Some(Lane::Demand)
        } else if free + running(Lane::Demand) <= kept_for_demand {
            None
        } else if waits(Lane::Readahead) {
            Some(Lane::Readahead)
        } else {
            [Lane::Write, Lane::Background]
                .into_iter()
                .filter(|lane| waits(*lane))
                .min_by_key(|lane| running(*lane))
        }
    }

    fn start(&mut self, lane: Lane) {
        self.running[lane as usize] += 1;
        if self.role == Role::Requests {
            figures::IN_FLIGHT.add(1);
        }
        self.is_awaiting_burst |= self.burst_share.is_some() && self.unawaited() >= self.limit.get();
    }

    fn admit(&mut self) {
        let limit = self.limit.get();
        self.is_awaiting_burst &=
            self.burst_share.is_some_and(|share| self.unawaited() + limit.div_ceil(share) > limit);
        while let Some(lane) = self.next_lane(None) {
            let Some((_, waiter)) = self.waiting[lane as usize].pop_first() else { return };
            self.start(lane);
            // If the waiter has gone, its slot is being dropped and gives this back.
            let _ = waiter.send(());
        }
    }
}

impl Gate {
    pub fn fixed(slots: usize) -> Self {
        Self::new(Limit::fixed(slots), Role::Turns)
    }

    pub fn of_requests(limit: Limit) -> Self {
        let gate = Self::new(Limit::fixed(1), Role::Requests);
        gate.set_limit(limit);
        gate
    }

    /// For a gate of requests.
    pub fn set_limit(&self, limit: Limit) {
        figures::LIMIT.set(limit.get() as u64);
        let mut state = self.0.lock();
        state.limit = limit;
        state.admit();
    }

    pub fn of_window(slots: usize, burst_share: Option<usize>) -> Self {
        let gate = Self::new(Limit::fixed(slots), Role::Window);
        gate.resize(slots, burst_share);
        gate
    }

    fn new(limit: Limit, role: Role) -> Self {
        let state = State {
            limit,
            role,
            has_served: false,
            burst_share: None,
            is_awaiting_burst: false,
            running: [0; 4],
            waiting: Default::default(),
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub async fn enter(&self, lane: Lane, ticket: Ticket) -> Slot {
        let slot =
            Slot { gate: self.clone(), lane, place: (ticket, Ticket::next()), outcome: Outcome::Unknown };
        let admitted = {
            let mut state = self.0.lock();
            if state.waiting.iter().all(BTreeMap::is_empty) && state.next_lane(Some(lane)).is_some() {
                state.start(lane);
                return slot;
            }
            let (sender, admitted) = oneshot::channel();
            state.waiting[lane as usize].insert(slot.place, sender);
            state.admit();
            admitted
        };
        let _ = admitted.await;
        slot
    }

    pub fn slots(&self) -> usize {
        self.0.lock().limit.get()
    }

    /// How many slots are held by work that no reader is waiting for.
    pub fn unawaited(&self) -> usize {
        self.0.lock().unawaited()
    }

    pub fn resize(&self, slots: usize, burst_share: Option<usize>) {
        let mut state = self.0.lock();
        (state.limit, state.burst_share) = (Limit::fixed(slots), burst_share);
        state.admit();
    }

    /// Whether any request has succeeded yet.
    pub fn has_served(&self) -> bool {
        self.0.lock().has_served
    }
}

enum Outcome {
    Unknown,
    Served,
    Throttled,
}

/// A place at the gate, from the time it is asked for. Dropping it lets the next one in.
pub struct Slot {
    gate: Gate,
    lane: Lane,
    place: (Ticket, Ticket),
    outcome: Outcome,
}

impl Slot {
    pub fn lane(&self) -> Lane {
        self.lane
    }

    pub fn served(&mut self) {
        self.outcome = Outcome::Served;
    }

    pub fn throttled(&mut self) {
        self.outcome = Outcome::Throttled;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.gate.0.lock();
        if state.waiting[self.lane as usize].remove(&self.place).is_some() {
            return;
        }
        let in_flight = state.in_flight();
        match self.outcome {
            Outcome::Unknown => {}
            Outcome::Throttled => state.limit.throttled(in_flight),
            Outcome::Served => {
                state.has_served = true;
                state.limit.served();
            }
        }
        state.running[self.lane as usize] -= 1;
        if state.role == Role::Requests {
            figures::IN_FLIGHT.sub(1);
            figures::LIMIT.set(state.limit.get() as u64);
        }
        state.admit();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::BoxFuture;

    use super::*;

    /// Enters, or else joins the queue.
    fn enter(gate: &Gate, lane: Lane, ticket: Ticket) -> Result<Slot, BoxFuture<'_, Slot>> {
        let mut entering = gate.enter(lane, ticket).boxed();
        (&mut entering).now_or_never().ok_or(entering)
    }

    fn fill(gate: &Gate, lane: Lane) -> Vec<Slot> {
        std::iter::from_fn(|| enter(gate, lane, Ticket::next()).ok()).collect()
    }

    fn queue(gate: &Gate, lane: Lane, ticket: Ticket) -> BoxFuture<'_, Slot> {
        enter(gate, lane, ticket).err().expect("the gate is full")
    }

    #[test]
    fn other_work_leaves_room_for_demand() {
        for lane in [Lane::Readahead, Lane::Write, Lane::Background] {
            let gate = Gate::fixed(64);
            let others = fill(&gate, lane);
            assert_eq!((others.len(), fill(&gate, Lane::Demand).len()), (62, 2));
        }
    }

    #[test]
    fn a_full_window_takes_background_work_again_in_a_burst_and_readahead_at_once() {
        let gate = Gate::of_window(32, Some(4));
        let mut running = fill(&gate, Lane::Background);
        running.truncate(25);
        assert_eq!((fill(&gate, Lane::Background).len(), fill(&gate, Lane::Readahead).len()), (0, 7));
        running.truncate(24);
        assert_eq!(fill(&gate, Lane::Background).len(), 8);
    }

    #[test]
    fn a_flood_of_reads_does_not_starve_a_write() {
        let gate = Gate::fixed(8);
        let mut reads = fill(&gate, Lane::Demand);
        let _read = queue(&gate, Lane::Demand, Ticket::next());
        let write = queue(&gate, Lane::Write, Ticket::next());
        reads.pop();
        assert!(write.now_or_never().is_some());
    }

    #[test]
    fn the_oldest_ticket_goes_first_and_a_leaver_frees_its_place() {
        let gate = Gate::fixed(1);
        let [oldest, older, young] = [(); 3].map(|()| Ticket::next());
        let held = fill(&gate, Lane::Demand);
        let mut last = queue(&gate, Lane::Demand, young);
        let admitted_unseen = queue(&gate, Lane::Demand, older);
        drop(queue(&gate, Lane::Demand, oldest));
        drop(held);
        assert!((&mut last).now_or_never().is_none());
        drop(admitted_unseen);
        assert!(last.now_or_never().is_some());
    }
}
