//! The circuit breaker. One failed request takes every lane out of use; only a background probe brings
//! them back. So readers wait for a dead engine once, and never to find out whether it is back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::backend::{Address, Backend, Fault};
use crate::cache::item::Key;
use crate::cache::{SharedStatus, figures};

/// Nodes start together and read at once, so the first reads wait this long for the first connection.
const FIRST_CONNECTION: Duration = Duration::from_millis(500);
const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// The longest that one request may take, even while others are being answered.
pub const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
/// Waits are counted in ticks, so that a pause of this process isn't blamed on the engine.
const TICK: Duration = Duration::from_millis(50);
const RESTS: std::ops::Range<Duration> = Duration::from_millis(100)..Duration::from_secs(15);
/// After this long without a failure, the pause before reconnecting is reset to its shortest.
const CALM: Duration = Duration::from_secs(60);
const DECLINE_SHOWN: Duration = Duration::from_secs(60);

/// The tier can't help with this request.
pub struct Unavailable;

#[derive(Default)]
struct State {
    backend: Option<Arc<dyn Backend>>,
    /// A bit for each lane in use.
    open_lanes: u64,
    /// The time of the slowest recent answer.
    slowest: Duration,
    problem: Option<String>,
    declined: Option<(String, Instant)>,
}

pub struct Breaker {
    address: Address,
    state: Mutex<State>,
    answers: AtomicU64,
    tripped: Notify,
    first_verdict: CancellationToken,
    first_deadline: Instant,
    stopped: CancellationToken,
}

impl Breaker {
    pub fn start(address: Address) -> Arc<Self> {
        let breaker = Arc::new(Self {
            address,
            state: Mutex::default(),
            answers: AtomicU64::new(0),
            tripped: Notify::new(),
            first_verdict: CancellationToken::new(),
            first_deadline: Instant::now() + FIRST_CONNECTION,
            stopped: CancellationToken::new(),
        });
        let watcher = breaker.clone();
        tokio::spawn(async move { watcher.stopped.run_until_cancelled(watcher.watch()).await });
        breaker
    }

    pub fn stop(&self) {
        self.stopped.cancel();
    }

    pub fn is_up(&self) -> bool {
        let open = self.state.lock().open_lanes != 0;
        open || (!self.first_verdict.is_cancelled() && Instant::now() < self.first_deadline)
    }

    pub async fn call<T, F>(
        &self,
        name: Key,
        request: impl FnOnce(Arc<dyn Backend>) -> F,
    ) -> Result<T, Unavailable>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        if !self.first_verdict.is_cancelled() {
            let _ = timeout_at(self.first_deadline, self.first_verdict.cancelled()).await;
        }
        let backend = self.state.lock().backend.clone().ok_or(Unavailable)?;
        let lane = 1 << backend.lane_of(name);
        if self.state.lock().open_lanes & lane == 0 {
            return Err(Unavailable);
        }
        let began = Instant::now();
        let outcome = tokio::select! {
            biased;
            outcome = request(backend.clone()) => outcome,
            () = self.give_up(lane, backend.silence()) => Err(Fault::Down("it does not answer".to_owned())),
        };
        if !matches!(outcome, Err(Fault::Down(_))) {
            self.answers.fetch_add(1, Relaxed);
            let mut state = self.state.lock();
            state.slowest = began.elapsed().max(state.slowest - state.slowest / 1024);
        }
        outcome.map_err(|fault| self.note(&backend, fault))
    }

    /// A deep pipeline delays each answer, so a request is given up only when no other is answered either.
    /// An engine that has been slow gets longer: a fleet that left a busy one would swamp the origin.
    async fn give_up(&self, lane: u64, silence: Duration) {
        let (mut waited, mut silent, mut seen) = (Duration::ZERO, Duration::ZERO, self.answers.load(Relaxed));
        let may_wait = |silent| {
            let state = self.state.lock();
            state.open_lanes & lane != 0 && silent < silence.max(state.slowest * 8)
        };
        while waited < REQUEST_PATIENCE && may_wait(silent) {
            sleep(TICK).await;
            let answers = self.answers.load(Relaxed);
            silent = if answers == seen { silent + TICK } else { Duration::ZERO };
            (waited, seen) = (waited + TICK, answers);
        }
    }

    fn note(&self, backend: &Arc<dyn Backend>, fault: Fault) -> Unavailable {
        figures::SHARED_ERRORS.add(1);
        let mut state = self.state.lock();
        match fault {
            Fault::Declined(cause) => {
                if state.declined.as_ref().is_none_or(|(_, when)| when.elapsed() > DECLINE_SHOWN) {
                    tracing::warn!("the shared cache {} takes no data: {cause}", self.address.public());
                    state.declined = Some((cause, Instant::now()));
                }
            }
            // A late failure of an earlier connection says nothing about this one.
            Fault::Down(cause)
                if state.backend.as_ref().is_some_and(|current| Arc::ptr_eq(current, backend)) =>
            {
                self.set(&mut state, None, 0, Some(cause));
                self.tripped.notify_one();
            }
            Fault::Down(_) => {}
        }
        Unavailable
    }

    fn set(
        &self,
        state: &mut State,
        backend: Option<Arc<dyn Backend>>,
        open_lanes: u64,
        problem: Option<String>,
    ) {
        match (&state.problem, &problem) {
            (None, Some(cause)) => {
                tracing::warn!(
                    "the shared cache {} failed: {cause}; using the origin meanwhile",
                    self.address.public()
                );
            }
            (Some(_), None) => tracing::info!("the shared cache {} is back", self.address.public()),
            _ => {}
        }
        (state.backend, state.open_lanes, state.problem) = (backend, open_lanes, problem);
        figures::SHARED_UP.set(u64::from(open_lanes != 0));
    }

    /// The pause before reconnecting grows while failures recur, so an engine that passes probes but stalls under
    /// load costs little.
    async fn watch(&self) {
        let mut rest = RESTS.start;
        loop {
            let whole = self.reconnect().await;
            self.first_verdict.cancel();
            if whole {
                let since = Instant::now();
                self.tripped.notified().await;
                if since.elapsed() > CALM {
                    rest = RESTS.start;
                }
            }
            sleep(rest.mul_f64(0.5 + fastrand::f64())).await;
            rest = (rest * 2).min(RESTS.end);
        }
    }

    /// Returns whether every lane works.
    async fn reconnect(&self) -> bool {
        let (backend, verdicts) = match patiently(self.address.connect()).await {
            Ok(backend) => {
                let verdicts =
                    join_all((0..backend.lanes()).map(|lane| patiently(backend.probe(lane)))).await;
                (Some(backend), verdicts)
            }
            Err(cause) => (None, vec![Err(cause)]),
        };
        let open_lanes =
            verdicts.iter().rev().fold(0, |lanes, verdict| lanes << 1 | u64::from(verdict.is_ok()));
        let problem = verdicts.into_iter().find_map(Result::err);
        let problem = problem
            .map(|cause| if open_lanes == 0 { cause } else { format!("a part of it is down: {cause}") });
        let whole = problem.is_none();
        self.set(&mut self.state.lock(), backend, open_lanes, problem);
        whole
    }

    pub fn status(&self) -> SharedStatus {
        let state = self.state.lock();
        let declined = state.declined.as_ref().filter(|(_, when)| when.elapsed() < DECLINE_SHOWN);
        let problem = (state.problem.clone())
            .or_else(|| state.backend.is_none().then(|| "still connecting".to_owned()))
            .or_else(|| declined.map(|(cause, _)| format!("it takes no data: {cause}")));
        SharedStatus { address: self.address.public(), problem }
    }
}

async fn patiently<T>(step: impl Future<Output = Result<T, Fault>>) -> Result<T, String> {
    let outcome = timeout(PROBE_PATIENCE, step).await.map_err(|_| "it does not answer".to_owned())?;
    outcome.map_err(|(Fault::Down(cause) | Fault::Declined(cause))| cause)
}
