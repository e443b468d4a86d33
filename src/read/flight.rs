//! Single flight: the units that are being fetched. A *flight* is the fetch of one unit, and to *board* it is to wait
//! for it.
//!
//! - A unit has at most one flight. Whoever opens it gets the [`Claim`], and everyone else waits.
//! - A flight stays in the table until the cache has taken or refused its bytes, so a unit is never absent from both.
//! - However a claim ends, its waiters are woken.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

use super::ReadError;
use super::content::{Content, length};
use crate::cache::Item;
use crate::origin::Urgency;

#[derive(Clone)]
pub enum Outcome {
    Arrived(Bytes),
    Failed(ReadError),
    /// A pack didn't deliver. Whoever still wants the unit fetches the plain object.
    Withdrawn,
}

pub struct Flight {
    pub content: Arc<Content>,
    pub range: Range<u64>,
    pub urgency: Urgency,
    outcome: SetOnce<Outcome>,
    kept: SetOnce<bool>,
}

impl Flight {
    pub async fn outcome(&self) -> Outcome {
        self.outcome.wait().await.clone()
    }

    /// Waits for the flight's end. True if the cache took its bytes for good.
    pub async fn kept(&self) -> bool {
        *self.kept.wait().await
    }
}

#[derive(Default)]
pub struct Flights(Mutex<FxHashMap<(Item, u64), Arc<Flight>>>);

impl Flights {
    /// A flight for each unit that overlaps `range`, and the claims on those that are new.
    pub fn board(
        self: &Arc<Self>,
        content: &Arc<Content>,
        range: Range<u64>,
        urgency: &Urgency,
    ) -> (Vec<Arc<Flight>>, Vec<Claim>) {
        let (mut flights, mut claims) = (Vec::new(), Vec::new());
        let mut table = self.0.lock();
        for unit in content.units(range) {
            flights.push(match table.entry((content.view, unit.start)) {
                Entry::Occupied(open) => open.get().clone(),
                Entry::Vacant(free) => {
                    let (content, urgency, at) = (content.clone(), urgency.clone(), unit.start);
                    let (outcome, kept) = Default::default();
                    let flight = Arc::new(Flight { content, range: unit, urgency, outcome, kept });
                    claims.push(Claim { flight: flight.clone(), at, table: self.clone(), kept: false });
                    free.insert(flight).clone()
                }
            });
        }
        (flights, claims)
    }

    /// Whether all of `range` is on its way.
    pub fn cover(&self, content: &Content, range: Range<u64>) -> bool {
        let table = self.0.lock();
        content.units(range).all(|unit| table.contains_key(&(content.view, unit.start)))
    }

    /// Waits until the content's present flights have ended.
    pub async fn settle(&self, content: &Content) {
        let open: Vec<_> =
            self.0.lock().values().filter(|f| f.content.view == content.view).cloned().collect();
        for flight in open {
            flight.kept().await;
        }
    }
}

/// The duty to deliver one flight. Dropping it ends the flight.
pub struct Claim {
    pub flight: Arc<Flight>,
    /// Where the unit starts in the object that is being fetched, which may be a pack.
    pub at: u64,
    pub kept: bool,
    table: Arc<Flights>,
}

impl Claim {
    pub fn source_range(&self) -> Range<u64> {
        self.at..self.at + (self.flight.range.end - self.flight.range.start)
    }

    /// Hands checked bytes to the waiters.
    pub fn publish(&self, bytes: Bytes) {
        _ = self.flight.outcome.set(Outcome::Arrived(bytes));
    }

    /// Ends the flight without bytes.
    pub fn abandon(self, outcome: Outcome) {
        // In this order, or a waiter that tries again could board the same flight.
        self.leave_table();
        _ = self.flight.outcome.set(outcome);
    }

    fn leave_table(&self) {
        let mut table = self.table.0.lock();
        if let Entry::Occupied(open) = table.entry((self.flight.content.view, self.flight.range.start))
            && Arc::ptr_eq(open.get(), &self.flight)
        {
            open.remove();
        }
    }
}

pub fn bytes_of(claims: &[Claim]) -> u64 {
    claims.iter().map(|claim| length(&claim.flight.range)).sum()
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.leave_table();
        _ = self.flight.outcome.set(Outcome::Failed(ReadError::Closed));
        _ = self.flight.kept.set(self.kept);
    }
}
