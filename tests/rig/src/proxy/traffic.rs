//! Counters and the request log.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::Proxy;
use super::request::{Kind, Request};

/// A logged request and its outcome. Derefs to the request.
#[derive(Clone, Debug)]
pub struct Exchange {
    request: Arc<Request>,
    pub arrived: Instant,
    /// When the store or a rule answered.
    pub answered: Option<Instant>,
    /// `None` while unanswered, and for a request that was reset.
    pub status: Option<u16>,
}

impl Deref for Exchange {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

#[derive(Default)]
pub(super) struct Traffic {
    in_flight: usize,
    peak_in_flight: usize,
    counts: HashMap<Kind, usize>,
    bytes_down: u64,
    bytes_up: u64,
    log: Vec<Arc<Mutex<Exchange>>>,
    log_is_off: bool,
}

/// One request's part in the figures. It is in flight until [`land`](Self::land) or drop.
pub(super) struct Flight<'a> {
    traffic: &'a Mutex<Traffic>,
    exchange: Arc<Mutex<Exchange>>,
    pub request: Arc<Request>,
    landed: bool,
}

impl<'a> Flight<'a> {
    pub fn begin(traffic: &'a Mutex<Traffic>, mut request: Request) -> Self {
        let mut figures = traffic.lock();
        figures.in_flight += 1;
        figures.peak_in_flight = figures.peak_in_flight.max(figures.in_flight);
        *figures.counts.entry(request.kind).or_default() += 1;
        request.in_flight = figures.in_flight;
        let request = Arc::new(request);
        let exchange =
            Exchange { request: request.clone(), arrived: Instant::now(), answered: None, status: None };
        let exchange = Arc::new(Mutex::new(exchange));
        if !figures.log_is_off {
            figures.log.push(exchange.clone());
        }
        Self { traffic, exchange, request, landed: false }
    }

    pub fn answer(&self, status: u16) {
        let mut exchange = self.exchange.lock();
        (exchange.status, exchange.answered) = (Some(status), Some(Instant::now()));
    }

    pub fn count_down(&self, bytes: usize) {
        if self.request.kind == Kind::Get && matches!(self.exchange.lock().status, Some(200 | 206)) {
            self.traffic.lock().bytes_down += bytes as u64;
        }
    }

    pub fn count_up(&self, bytes: usize) {
        if matches!(self.request.kind, Kind::Put | Kind::UploadPart) {
            self.traffic.lock().bytes_up += bytes as u64;
        }
    }

    /// Called before the last byte is sent, or the client's next request could count as one too many.
    pub fn land(&mut self) {
        if !std::mem::replace(&mut self.landed, true) {
            self.traffic.lock().in_flight -= 1;
        }
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.land();
    }
}

/// All figures count from the last [`reset`](Self::reset).
impl Proxy {
    /// Zeroes the counters and empties the log. Rules and the link stay.
    pub fn reset(&self) {
        let mut traffic = self.shared.traffic.lock();
        let Traffic { in_flight, log_is_off, .. } = *traffic;
        *traffic = Traffic { in_flight, log_is_off, ..Traffic::default() };
    }

    /// Keeps only the counters from now on, for long runs.
    pub fn stop_logging(&self) {
        self.shared.traffic.lock().log_is_off = true;
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.shared.traffic.lock().counts.get(&kind).copied().unwrap_or(0)
    }

    /// Requests of every kind.
    pub fn total(&self) -> usize {
        self.shared.traffic.lock().counts.values().sum()
    }

    /// Object bytes sent to clients. Headers, listings and errors don't count.
    pub fn bytes_down(&self) -> u64 {
        self.shared.traffic.lock().bytes_down
    }

    /// Object bytes passed to the store.
    pub fn bytes_up(&self) -> u64 {
        self.shared.traffic.lock().bytes_up
    }

    pub fn in_flight(&self) -> usize {
        self.shared.traffic.lock().in_flight
    }

    pub fn peak_in_flight(&self) -> usize {
        self.shared.traffic.lock().peak_in_flight
    }

    /// Every request, in order of arrival.
    pub fn log(&self) -> Vec<Exchange> {
        let log = self.shared.traffic.lock().log.clone();
        log.iter().map(|exchange| exchange.lock().clone()).collect()
    }

    /// The requests of one kind, in order of arrival.
    pub fn requests(&self, kind: Kind) -> Vec<Exchange> {
        self.log().into_iter().filter(|exchange| exchange.kind == kind).collect()
    }

    /// The requests that got a 2xx status, in the order in which they were answered.
    pub fn completed(&self) -> Vec<Exchange> {
        let mut log = self.log();
        log.retain(|exchange| matches!(exchange.status, Some(200..300)));
        log.sort_by_key(|exchange| exchange.answered);
        log
    }

    /// The keys that appeared in the store, in order.
    pub fn stored_keys(&self) -> Vec<String> {
        self.completed().iter().filter(|exchange| exchange.stores()).map(|put| put.key.clone()).collect()
    }
}
