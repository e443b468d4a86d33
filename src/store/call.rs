//! The retry loop that every request goes through.
//!
//! - `timeout` runs from the last progress before the first failure. Waiting for a slot isn't a failure.
//! - A try that is moving bytes is never cut short.
//! - A silent listing is sent again, but not given up: a store may gather all its pages before it answers.
//! - No slot is held while backing off.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aws_sdk_s3::Client;
use futures_util::future::{Fuse, FusedFuture, FutureExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::fault::{Answer, Fault};
use super::gate::{Lane, Slot, Ticket};
use super::session::Session;
use super::{Store, StoreError, Urgency, Watch, arrival, figures};

/// How long a store that has never answered is tried again.
const FIRST_CONTACT: Duration = Duration::from_secs(2);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// Repeats allowed for faults that time doesn't cure: bad replies, new credentials, another region.
const SECOND_CHANCES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Get,
    Head,
    List,
    Put,
    Delete,
}

impl Kind {
    fn count(self) {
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
pub struct Call {
    pub store: Store,
    kind: Kind,
    key: String,
    pub urgency: Urgency,
    pub ticket: Ticket,
    pub progress: Progress,
    /// The payload, for judging throughput.
    pub bytes: u64,
    /// Time that the store may need beyond the usual, as for a copy.
    pub allowance: Duration,
    /// Whether a try that seemed to fail may have had its effect.
    pub ambiguous: bool,
    failing_since: Option<Instant>,
    failures: u32,
    stalls: u32,
    second_chances: u32,
}

impl Call {
    pub fn new(store: &Store, kind: Kind, key: &str) -> Self {
        Self {
            store: store.clone(),
            kind,
            key: key.to_owned(),
            urgency: Urgency::in_lane(if kind.writes() { Lane::Write } else { Lane::Demand }),
            ticket: Ticket::next(),
            progress: Progress(Arc::new(Mutex::new(Instant::now()))),
            bytes: 0,
            allowance: Duration::ZERO,
            ambiguous: false,
            failing_since: None,
            failures: 0,
            stalls: 0,
            second_chances: 0,
        }
    }

    pub async fn run<T, F>(&mut self, watch: &dyn Watch, send: impl Fn(Client) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        Ok(self.hold(watch, send).await?.0)
    }

    /// Like `run`, but keeps the slot, for a reply whose body is still to come.
    pub async fn hold<T, F>(
        &mut self,
        watch: &dyn Watch,
        send: impl Fn(Client) -> F,
    ) -> Result<(T, Slot), StoreError>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let mut silent_listing = Fuse::terminated();
        loop {
            let mut slot = self.urgency.enter(&self.store.link().requests, self.ticket).await;
            let session = self.store.shared.sessions.current().await;
            let started = Instant::now();
            self.progress.touch();
            self.kind.count();
            // The body of a GET is read by our own code, which notes its progress.
            let progress = (self.kind != Kind::Get).then(|| self.progress.clone());
            // Boxed, or each caller's future would carry the SDK's many kilobytes while it queues.
            let mut attempt = Box::pin(arrival::noting(progress, send(session.client.clone())));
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
                self.store.shared.reached.store(true, Relaxed);
                if !self.kind.writes() {
                    figures::LATENCY.record(started.elapsed());
                }
            }
            let fault = match outcome {
                Ok(value) => {
                    slot.served(self.bytes);
                    return Ok((value, slot));
                }
                Err(fault) => fault,
            };
            if matches!(&fault, Fault::Answer(answer) if answer.is_throttle()) {
                figures::THROTTLES.add(1);
                slot.throttled();
            }
            drop(slot);
            match &fault {
                Fault::Answer(answer) if self.renew(answer, &session, started).await => {
                    figures::RETRIES.add(1)
                }
                _ => self.back_off(fault, watch).await?,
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
        let least = Duration::from_secs(1).min(self.store.timeout);
        let usual = match self.kind {
            // Silence is not tried again before the first answer, so this try may take all of `timeout`.
            _ if !self.store.shared.reached.load(Relaxed) => Duration::from_secs(8),
            Kind::Get | Kind::Head => Duration::from_secs(5).min(self.store.timeout / 4),
            Kind::List | Kind::Put | Kind::Delete => Duration::from_secs(30).min(self.store.timeout / 4),
        };
        let limit = usual.max(least) * (1 << self.stalls.min(10));
        limit.min(self.time_left().max(least)) + self.allowance
    }

    fn time_left(&self) -> Duration {
        let Some(since) = self.failing_since else { return self.store.timeout };
        let reached = self.store.shared.reached.load(Relaxed);
        let patience = if reached { self.store.timeout } else { self.store.timeout.min(FIRST_CONTACT) };
        patience.saturating_sub(since.elapsed())
    }

    /// Whether another region or other credentials are now in place for the next try.
    async fn renew(&mut self, answer: &Answer, used: &Session, started: Instant) -> bool {
        let sessions = &self.store.shared.sessions;
        let renewed = if self.second_chances >= SECOND_CHANCES {
            false
        } else if let Some(region) = answer.other_region(&used.region) {
            sessions.move_to(region);
            true
        } else if answer.is_denial() || (self.kind == Kind::Head && answer.status == 400) {
            // To HEAD, AWS reports an expired token as a bare 400.
            sessions.reload(used, started).await
        } else {
            false
        };
        self.second_chances += u32::from(renewed);
        renewed
    }

    /// Waits until the next try is due, or gives up.
    pub async fn back_off(&mut self, fault: Fault, watch: &dyn Watch) -> Result<(), StoreError> {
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

    fn is_curable(&mut self, fault: &Fault) -> bool {
        match fault {
            Fault::Fatal(_) => false,
            Fault::Connect(_) => true,
            Fault::Broken(_) | Fault::Stalled => {
                self.stalls += u32::from(matches!(fault, Fault::Stalled));
                self.ambiguous = true;
                true
            }
            Fault::Answer(answer) if answer.is_transient() => {
                // A gateway can fail after the store behind it has acted.
                self.ambiguous |= !answer.is_throttle();
                true
            }
            // Whatever rotates the credentials may be late. A write is safe in the spool meanwhile, but
            // a failed read ends the job, so it waits, unless these credentials never worked.
            Fault::Answer(answer) if answer.is_expiry() => {
                !self.kind.writes() && self.store.link().requests.has_served()
            }
            Fault::Answer(answer) if !answer.is_damaged_body() => false,
            Fault::Answer(_) | Fault::BadReply(_) => {
                self.ambiguous |= matches!(fault, Fault::BadReply(_));
                self.second_chances += 1;
                self.second_chances < SECOND_CHANCES
            }
        }
    }

    pub fn action(&self) -> String {
        format!("{} s3://{}/{}", format!("{:?}", self.kind).to_uppercase(), self.store.bucket(), self.key)
    }

    fn explain(&self, fault: Fault) -> StoreError {
        let action = self.action();
        let endpoint = self.store.shared.sessions.endpoint().to_owned();
        match fault {
            Fault::Fatal(error) => error,
            Fault::BadReply(problem) => StoreError::BadReply { action, problem },
            Fault::Connect(cause) | Fault::Broken(cause) => {
                StoreError::Unreachable { action, endpoint, cause }
            }
            Fault::Stalled => StoreError::Unreachable { action, endpoint, cause: "timed out".into() },
            Fault::Answer(answer) => {
                let cause = answer.to_string();
                let action =
                    if answer.is_to_session { format!("CreateSession for {action}") } else { action };
                if answer.code == "NoSuchBucket" {
                    StoreError::NoBucket { bucket: self.store.bucket().to_owned(), endpoint }
                } else if answer.is_denial() {
                    StoreError::Denied { action, cause }
                } else if answer.is_transient() {
                    StoreError::Unreachable { action, endpoint, cause }
                } else if answer.is_to_session {
                    // Callers would take its status for a word about their key.
                    StoreError::Config(format!("the store refused {action}: {cause}"))
                } else {
                    StoreError::Refused { action, status: answer.status, code: answer.code, cause }
                }
            }
        }
    }
}
