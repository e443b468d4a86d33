//! The retry loop that every request goes through.
//!
//! - `timeout` runs from the last progress before the first failure. Waiting for a slot isn't a failure.
//! - A try that is moving bytes is never cut short.
//! - A silent listing is sent again, but not given up: a store may gather all its pages before it answers.
//! - No slot is held while backing off.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{Fuse, FusedFuture, FutureExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::gate::{Lane, Slot, Ticket};
use super::link::Link;
use super::urgency::Urgency;
use crate::origin::{StoreError, Watch, figures};

/// Keeps sums of deadlines from overflowing.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long a store that has never answered is tried again.
const FIRST_CONTACT: Duration = Duration::from_secs(2);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// Repeats allowed for faults that time doesn't cure: bad replies, new credentials, another region.
const SECOND_CHANCES: u32 = 3;

/// What went wrong with one try.
#[derive(Debug)]
pub enum Fault<A> {
    /// The store answered with an error.
    Answer(A),
    /// No connection was made, so the request had no effect.
    Connect(String),
    /// The connection broke; the request may have had its effect.
    Broken(String),
    /// Nothing moved for too long; the request may have had its effect.
    Stalled,
    /// A success that fails our checks.
    BadReply(String),
    Fatal(StoreError),
}

/// What may get a better answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cure {
    Nothing,
    FewerRequests,
    Time,
    NewCredentials,
    /// The body was damaged on its way.
    Repeating,
}

pub trait Answer: Send + Sync {
    fn cure(&self) -> Cure;
}

/// An origin's part in the loop.
pub trait Service: Clone + Send + Sync + 'static {
    /// What a try is signed and sent with.
    type Session: Send + Sync;
    type Answer: Answer;

    fn contact(&self) -> &Contact;
    fn endpoint(&self) -> &str;
    /// The key as users name it.
    fn url(&self, key: &str) -> String;
    fn session(&self) -> impl Future<Output = Arc<Self::Session>> + Send;
    /// After a try that was `sent` with `used`: whether another session is now in place that may do better.
    fn renew(
        &self,
        kind: Kind,
        answer: &Self::Answer,
        used: &Self::Session,
        sent: Instant,
    ) -> impl Future<Output = bool> + Send;
    fn explain(&self, action: String, answer: Self::Answer) -> StoreError;
}

/// The way to one origin, and how patient we are with it.
#[derive(Clone)]
pub struct Contact {
    pub link: Arc<Link>,
    timeout: Duration,
    /// Whether it has ever answered. Until then, silence most likely means a wrong endpoint.
    reached: Arc<AtomicBool>,
}

impl Contact {
    pub fn new(link: Arc<Link>, timeout: Duration) -> Self {
        Self { link, timeout: timeout.min(LONGEST_TIMEOUT), reached: Arc::default() }
    }

    pub fn impatient(&self, timeout: Duration) -> Self {
        Self { timeout: self.timeout.min(timeout), ..self.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Get,
    Head,
    List,
    Put,
    Delete,
}

impl Kind {
    pub fn count(self) {
        match self {
            Self::Get => &figures::GETS,
            Self::Head => &figures::HEADS,
            Self::List => &figures::LISTS,
            Self::Put => &figures::PUTS,
            Self::Delete => &figures::DELETES,
        }
        .add(1);
    }

    fn writes(self) -> bool {
        matches!(self, Self::Put | Self::Delete)
    }
}

/// When a try last moved bytes. The request's body holds a clone.
#[derive(Clone)]
pub struct Progress(Arc<Mutex<Instant>>);

impl Progress {
    pub fn touch(&self) {
        *self.0.lock() = Instant::now();
    }

    /// Waits for something on our own side, without that counting as a stall.
    pub async fn excusing(&self, wait: impl Future<Output = ()>) {
        let mut wait = std::pin::pin!(wait);
        while tokio::time::timeout(Duration::from_millis(200), &mut wait).await.is_err() {
            self.touch();
        }
        self.touch();
    }

    /// Returns once nothing has moved for `limit`.
    async fn stalled(&self, limit: Duration) {
        loop {
            let due = *self.0.lock() + limit;
            if due <= Instant::now() {
                return;
            }
            sleep_until(due).await;
        }
    }
}

/// One request and all its tries.
pub struct Call<S> {
    pub service: S,
    kind: Kind,
    key: String,
    pub urgency: Urgency,
    pub ticket: Ticket,
    pub progress: Progress,
    /// Time that the store may need beyond the usual, as for a copy.
    pub allowance: Duration,
    /// Whether a try that seemed to fail may have had its effect.
    pub ambiguous: bool,
    failing_since: Option<Instant>,
    failures: u32,
    stalls: u32,
    second_chances: u32,
}

impl<S: Service> Call<S> {
    pub fn new(service: &S, kind: Kind, key: &str) -> Self {
        let lane = if kind.writes() { Lane::Write } else { Lane::Demand };
        Self::with_urgency(service, kind, key, Urgency::in_lane(lane))
    }

    pub fn with_urgency(service: &S, kind: Kind, key: &str, urgency: Urgency) -> Self {
        Self {
            service: service.clone(),
            kind,
            key: key.to_owned(),
            urgency,
            ticket: Ticket::next(),
            progress: Progress(Arc::new(Mutex::new(Instant::now()))),
            allowance: Duration::ZERO,
            ambiguous: false,
            failing_since: None,
            failures: 0,
            stalls: 0,
            second_chances: 0,
        }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn link(&self) -> &Link {
        &self.service.contact().link
    }

    /// Tries until `send` succeeds. The slot is returned too, for a reply whose body is still to come.
    pub async fn hold<T, F>(
        &mut self,
        watch: &dyn Watch,
        send: impl Fn(Arc<S::Session>) -> F,
    ) -> Result<(T, Slot), StoreError>
    where
        F: Future<Output = Result<T, Fault<S::Answer>>>,
    {
        let mut silent_listing = Fuse::terminated();
        loop {
            let mut slot = self.urgency.enter(&self.link().requests, self.ticket).await;
            let session = self.service.session().await;
            let started = Instant::now();
            self.progress.touch();
            self.kind.count();
            // Boxed, or each caller's future would carry a client's many kilobytes while it queues.
            let mut attempt = Box::pin(send(session.clone()));
            let outcome = tokio::select! {
                biased;
                outcome = &mut attempt => outcome,
                Ok(value) = &mut silent_listing => Ok(value),
                () = self.progress.stalled(self.stall_limit()) => Err(Fault::Stalled),
            };
            if self.kind == Kind::List
                && matches!(outcome, Err(Fault::Stalled))
                && silent_listing.is_terminated()
            {
                silent_listing = attempt.fuse();
            } else {
                drop(attempt);
            }
            if matches!(outcome, Ok(_) | Err(Fault::Answer(_))) {
                self.service.contact().reached.store(true, Relaxed);
                if !self.kind.writes() {
                    figures::LATENCY.record(started.elapsed());
                }
            }
            let fault = match outcome {
                Ok(value) => {
                    slot.served();
                    return Ok((value, slot));
                }
                Err(fault) => fault,
            };
            match &fault {
                Fault::Answer(answer) if answer.cure() == Cure::FewerRequests => self.link().throttled(slot),
                _ => drop(slot),
            }
            match &fault {
                Fault::Answer(answer) if Box::pin(self.renew(answer, &session, started)).await => {
                    figures::RETRIES.add(1)
                }
                _ => Box::pin(self.back_off(fault, watch)).await?,
            }
        }
    }

    /// Bytes arrived, so `timeout` starts anew.
    pub fn advanced(&mut self) {
        self.progress.touch();
        self.failing_since = None;
        self.failures = 0;
    }

    /// How long a try may be silent. It doubles with each stall, so that a slow store gets its time.
    pub fn stall_limit(&self) -> Duration {
        let least = Duration::from_secs(1).min(self.service.contact().timeout);
        let usual = match self.kind {
            // Silence is not tried again before the first answer, so this try may take all of `timeout`.
            _ if !self.service.contact().reached.load(Relaxed) => Duration::from_secs(8),
            Kind::Get | Kind::Head => Duration::from_secs(5).min(self.service.contact().timeout / 4),
            Kind::List | Kind::Put | Kind::Delete => {
                Duration::from_secs(30).min(self.service.contact().timeout / 4)
            }
        };
        let limit = usual.max(least) * (1 << self.stalls.min(10));
        limit.min(self.time_left().max(least)) + self.allowance
    }

    fn time_left(&self) -> Duration {
        let Some(since) = self.failing_since else { return self.service.contact().timeout };
        let reached = self.service.contact().reached.load(Relaxed);
        let patience = if reached {
            self.service.contact().timeout
        } else {
            self.service.contact().timeout.min(FIRST_CONTACT)
        };
        patience.saturating_sub(since.elapsed())
    }

    async fn renew(&mut self, answer: &S::Answer, used: &S::Session, sent: Instant) -> bool {
        let renewed =
            self.second_chances < SECOND_CHANCES && self.service.renew(self.kind, answer, used, sent).await;
        self.second_chances += u32::from(renewed);
        renewed
    }

    /// Waits until the next try is due, or gives up.
    pub async fn back_off(&mut self, fault: Fault<S::Answer>, watch: &dyn Watch) -> Result<(), StoreError> {
        self.failing_since.get_or_insert(*self.progress.0.lock());
        let again = self.is_curable(&fault) && !self.time_left().is_zero();
        let error = self.explain(fault);
        if !again {
            if matches!(
                error,
                StoreError::Unreachable { .. } | StoreError::Denied { .. } | StoreError::BadReply { .. }
            ) {
                figures::FAILURES.add(1);
            }
            return Err(error);
        }
        tracing::debug!("will try again: {error}");
        watch.retrying(&error);
        let longest = (FIRST_BACKOFF * (1 << self.failures.min(10))).min(LONGEST_BACKOFF);
        self.failures += 1;
        sleep(longest.mul_f64(0.25 + 0.75 * fastrand::f64()).min(self.time_left())).await;
        if watch.cancelled() {
            return Err(StoreError::Cancelled);
        }
        figures::RETRIES.add(1);
        Ok(())
    }

    fn is_curable(&mut self, fault: &Fault<S::Answer>) -> bool {
        match fault {
            Fault::Fatal(_) => false,
            Fault::Connect(_) => true,
            Fault::Broken(_) | Fault::Stalled => {
                self.stalls += u32::from(matches!(fault, Fault::Stalled));
                self.ambiguous = true;
                true
            }
            Fault::BadReply(_) => {
                self.ambiguous = true;
                self.takes_second_chance()
            }
            Fault::Answer(answer) => match answer.cure() {
                Cure::Nothing => false,
                Cure::FewerRequests => true,
                // A gateway can fail after the store behind it has acted.
                Cure::Time => {
                    self.ambiguous = true;
                    true
                }
                // Whatever rotates the credentials may be late. A write can fail, since it is safe in the spool. A
                // failed read ends the job, so it waits, unless these credentials have never worked.
                Cure::NewCredentials => !self.kind.writes() && self.link().requests.has_served(),
                Cure::Repeating => self.takes_second_chance(),
            },
        }
    }

    fn takes_second_chance(&mut self) -> bool {
        self.second_chances += 1;
        self.second_chances < SECOND_CHANCES
    }

    pub fn action(&self) -> String {
        format!("{} {}", format!("{:?}", self.kind).to_uppercase(), self.service.url(&self.key))
    }

    fn explain(&self, fault: Fault<S::Answer>) -> StoreError {
        let (action, endpoint) = (self.action(), self.service.endpoint().to_owned());
        match fault {
            Fault::Fatal(error) => error,
            Fault::BadReply(problem) => StoreError::BadReply { action, problem },
            Fault::Connect(cause) | Fault::Broken(cause) => {
                StoreError::Unreachable { action, endpoint, cause }
            }
            Fault::Stalled => StoreError::Unreachable { action, endpoint, cause: "timed out".into() },
            Fault::Answer(answer) => self.service.explain(action, answer),
        }
    }
}
