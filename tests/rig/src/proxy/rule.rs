//! What can be done to a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::reply::Reply;
use super::request::Request;
use crate::wait::wait_until;

#[derive(Clone)]
pub enum Action {
    Pass,
    /// Passes the request late, even if its client has gone by then.
    Delay(Duration),
    /// Passes the request once the gate opens. If its client goes first, the store never sees it.
    Hold(Gate),
    /// Answers in the store's place.
    Reply(Reply),
    /// The same, with the body in a hundred pieces that are spread over this time.
    Drip(Reply, Duration),
    /// Resets the connection; the store never sees the request.
    Reset,
    /// The store acts at once, and its reply waits for the gate.
    HoldReply(Gate),
    /// The store acts, and the connection is reset in place of its reply.
    LoseReply,
    /// Closes the connection after this many bytes of the reply's body, and always before its last.
    CutBody(usize),
    /// Sends as much as `CutBody`, and the rest once the gate opens.
    StallBody(usize, Gate),
    /// Changes the store's reply: see [`Action::edit`].
    Edit(Arc<dyn Fn(&mut Reply) + Send + Sync>),
    /// A store that ignores this header or query parameter. The request goes on unsigned, so call
    /// [`Bucket::allow_anonymous`](crate::Bucket::allow_anonymous) first.
    Ignore(&'static str),
    /// A store that drops a key's trailing slash. The request goes on unsigned, as with `Ignore`.
    DropSlash,
}

impl Action {
    pub fn edit(change: impl Fn(&mut Reply) + Send + Sync + 'static) -> Self {
        Self::Edit(Arc::new(change))
    }
}

impl From<Reply> for Action {
    fn from(reply: Reply) -> Self {
        Self::Reply(reply)
    }
}

/// A handle on an installed rule. Dropping it leaves the rule in force.
#[derive(Clone)]
pub struct Rule(Arc<RuleState>);

struct RuleState {
    decide: Box<dyn Fn(&Request) -> Action + Send + Sync>,
    fired: AtomicUsize,
    removed: AtomicBool,
}

impl Rule {
    pub(super) fn new(decide: impl Fn(&Request) -> Action + Send + Sync + 'static) -> Self {
        Self(Arc::new(RuleState { decide: Box::new(decide), fired: 0.into(), removed: false.into() }))
    }

    pub(super) fn decide(&self, request: &Request) -> Option<Action> {
        if self.0.removed.load(Ordering::SeqCst) {
            return None;
        }
        let action = Some((self.0.decide)(request)).filter(|action| !matches!(action, Action::Pass))?;
        self.0.fired.fetch_add(1, Ordering::SeqCst);
        Some(action)
    }

    /// How many requests it did not pass.
    pub fn fired(&self) -> usize {
        self.0.fired.load(Ordering::SeqCst)
    }

    /// Returns once it has fired `count` times.
    #[track_caller]
    pub fn wait_for(&self, count: usize) {
        wait_until("a proxy rule to fire", || self.fired() >= count);
    }

    pub fn remove(&self) {
        self.0.removed.store(true, Ordering::SeqCst);
    }
}

/// Holds requests until a test opens it. It then stays open.
#[derive(Clone)]
pub struct Gate(Arc<GateState>);

#[derive(Default)]
struct GateState {
    open: Mutex<bool>,
    opened: Condvar,
    arrivals: AtomicUsize,
}

impl Gate {
    pub fn closed() -> Self {
        Self(Arc::default())
    }

    pub fn open(&self) {
        *self.0.open.lock() = true;
        self.0.opened.notify_all();
    }

    /// Returns once `count` requests have reached the gate.
    #[track_caller]
    pub fn wait_for(&self, count: usize) {
        wait_until("requests to reach a gate", || self.0.arrivals.load(Ordering::SeqCst) >= count);
    }

    /// Whether the gate opened before the request was `abandoned`.
    pub(super) fn pass(&self, abandoned: impl Fn() -> bool) -> bool {
        self.0.arrivals.fetch_add(1, Ordering::SeqCst);
        let mut open = self.0.open.lock();
        while !*open && !abandoned() {
            self.0.opened.wait_for(&mut open, Duration::from_millis(100));
        }
        !abandoned()
    }
}
