//! One listing of a directory or a subtree: sends what its [`Plan`] says, and builds what comes back.
//!
//! - A scan runs only while it has wants. Out of pages, or after a failure, it rests and can go on later.
//! - It belongs to no caller: each request is a task, which starts the next ones.
//! - Lock order: `builder`, `state`, the tree's locks.

use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;

use super::builder::{Builder, Reach};
use super::commit::Policy;
use super::error::{IndexError, Result};
use super::lister::{Lister, Order};
use super::listing::Summary;
use super::plan::{Fault, Plan, Request, Want};
use super::tree::Stamp;
use super::version::Version;
use super::{NodeId, figures};
use crate::origin::{ListPage, ListRequest, StoreError};

/// The credits that a scan starts with. Each page adds one. See [`Scan::spend`].
const FIRST_CREDITS: u64 = 12;
const MAX_REPORTED_PARTIALS: usize = 1024;

pub struct Scan {
    lister: Arc<Lister>,
    /// The whole key prefix.
    prefix: String,
    pub reach: Reach,
    pub began: Stamp,
    state: Mutex<State>,
    builder: Arc<tokio::sync::Mutex<Builder>>,
}

struct State {
    plan: Plan,
    /// Whether a reply is between the plan and the tree.
    is_building: bool,
    /// Set when a reply was lost on the way to the tree, so the scan can never be whole.
    is_broken: bool,
    credits: u64,
    failures: u64,
    last_failure: Option<IndexError>,
    has_keys: bool,
    partials: Vec<(NodeId, Summary)>,
}

impl Scan {
    pub fn new(lister: &Arc<Lister>, dir: NodeId, reach: Reach, policy: Policy) -> Result<Arc<Self>> {
        let tree = &lister.tree;
        let state = State {
            plan: Plan::new(lister.order() == Order::Plain),
            is_building: false,
            is_broken: false,
            credits: FIRST_CREDITS,
            failures: 0,
            last_failure: None,
            has_keys: false,
            partials: Vec::new(),
        };
        Ok(Arc::new(Self {
            lister: lister.clone(),
            prefix: format!("{}{}", lister.prefix, tree.nodes.key(dir)?),
            reach,
            began: tree.now(),
            state: Mutex::new(state),
            builder: Arc::new(Builder::new(tree.clone(), dir, reach, policy).into()),
        }))
    }

    pub fn want(self: &Arc<Self>, want: Want) {
        self.state.lock().plan.want(want);
        self.send_requests();
    }

    pub fn withdraw(&self, path: &str) {
        self.state.lock().plan.withdraw(Some(path));
        self.lister.progress.notify_waiters();
    }

    /// Whether the tree still takes its results.
    fn is_current(&self) -> bool {
        self.began >= self.lister.tree.state().floor && !self.lister.stop.is_cancelled()
    }

    /// Whether it can still bring keys under `path`.
    pub fn is_pending(&self, path: &str) -> bool {
        let state = self.state.lock();
        !state.is_broken && (state.is_building || state.plan.is_pending(path)) && self.is_current()
    }

    /// Whether waiting for it can help with `path`.
    pub fn is_working_on(&self, path: &str) -> bool {
        let state = self.state.lock();
        !state.is_broken && (state.is_building || state.plan.is_working_on(path)) && self.is_current()
    }

    /// Whether it has taken a reply.
    pub fn has_begun(&self) -> bool {
        let state = self.state.lock();
        state.plan.pages() > u64::from(state.is_building)
    }

    pub fn has_keys(&self) -> bool {
        self.state.lock().has_keys
    }

    /// Spends a credit, which lets a caller ask the store directly for a name that this scan will reach later. So
    /// callers that run ahead of a scan add at most a fixed share to its requests.
    pub fn spend(&self, cost: u64) -> bool {
        let mut state = self.state.lock();
        state.credits.checked_sub(cost).map(|left| state.credits = left).is_some()
    }

    pub fn failures(&self) -> u64 {
        self.state.lock().failures
    }

    /// The last failure, if there have been more than `seen`.
    pub fn check(&self, seen: u64) -> Result<()> {
        let state = self.state.lock();
        state.last_failure.as_ref().filter(|_| state.failures > seen).cloned().map_or(Ok(()), Err)
    }

    /// Waits until it has stopped or `is_enough` holds. Fails if it has ever failed.
    pub async fn rested_or(&self, is_enough: impl Fn() -> bool) -> Result<()> {
        loop {
            let mut progress = pin!(self.lister.progress.notified());
            progress.as_mut().enable();
            if !self.is_working_on("") || is_enough() {
                return self.check(0);
            }
            progress.await;
        }
    }

    /// What it has seen so far of directories that aren't whole.
    pub fn partials(&self) -> Vec<(NodeId, Summary)> {
        self.state.lock().partials.clone()
    }

    fn send_requests(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !state.is_broken
            && self.is_current()
            && let Some(request) = state.plan.next_request()
        {
            tokio::spawn(self.clone().exchange(request, state.plan.is_plain()));
        }
    }

    async fn exchange(self: Arc<Self>, request: Request, is_plain: bool) {
        let sent = ListRequest {
            prefix: self.prefix.clone(),
            delimiter: self.reach == Reach::Shallow,
            start_after: request.start_after.as_ref().map(|key| format!("{}{key}", self.prefix)),
            token: request.token.clone(),
            max_keys: request.max_keys,
        };
        let reply = self.lister.stop.run_until_cancelled(self.lister.store.list(&sent)).await;
        let Some(reply) = reply else { return };
        let mut builder = self.builder.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || {
            if let Err(error) = self.take(&mut builder, &request, is_plain, reply) {
                let mut state = self.state.lock();
                state.is_broken = true;
                state.note_failure(error);
            }
            let partials = builder.partials().take(MAX_REPORTED_PARTIALS).collect();
            let mut state = self.state.lock();
            (state.is_building, state.partials) = (false, partials);
            drop((state, builder));
            self.send_requests();
            self.lister.progress.notify_waiters();
        });
    }

    fn take(
        &self,
        builder: &mut Builder,
        request: &Request,
        was_plain: bool,
        reply: std::result::Result<ListPage, StoreError>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_broken || state.plan.is_done() || was_plain != state.plan.is_plain() {
            return Ok(());
        }
        let page = match reply {
            Ok(page) => page,
            Err(StoreError::Refused { .. }) if request.start_after.is_some() => {
                return self.start_plainly(&mut state, builder);
            }
            Err(cause) => {
                state.plan.fail(request);
                state.note_failure(cause.into());
                return Ok(());
            }
        };
        let objects = self.relative(page.objects.iter().map(|object| &object.key))?;
        let prefixes = self.relative(page.prefixes.iter())?;
        let keys = objects.len() + prefixes.len();
        figures::LISTED_KEYS.add(keys as u64);
        let verdict = Plan::judge(request, keys, page.next.is_none());
        let order = self.lister.order();
        if !was_plain && (order == Order::Plain || order == Order::Unknown && verdict == Some(false)) {
            return self.start_plainly(&mut state, builder);
        }
        let spans = match state.plan.absorb(request, &objects, &prefixes, page.next.as_deref()) {
            Ok(spans) => spans,
            Err(Fault::Disorder) => return self.start_plainly(&mut state, builder),
            Err(Fault::Endless(problem)) => return Err(self.bad_listing(problem)),
        };
        if verdict == Some(true) {
            self.lister.learn(Order::Sorted);
        }
        state.credits += 1;
        state.has_keys |= keys > 0;
        state.is_building = true;
        let pending = state.plan.pending();
        drop(state);

        let is_new = |key: &str| spans.iter().any(|span| span.contains(key));
        builder.begin_batch();
        let mut prefixes = prefixes.into_iter().filter(|prefix| is_new(prefix)).peekable();
        for (key, object) in objects.into_iter().zip(&page.objects).filter(|(key, _)| is_new(key)) {
            while let Some(prefix) = prefixes.next_if(|prefix| *prefix < key) {
                builder.add(prefix, None)?;
            }
            builder.add(key, Some(&Version::of(object)))?;
        }
        prefixes.try_for_each(|prefix| builder.add(prefix, None))?;
        // A directory is whole before the scan ends only if the store's order is proven.
        let is_sorted = self.lister.order() == Order::Sorted;
        builder.close(self.began, |path| {
            pending.is_empty()
                || self.reach == Reach::Shallow && !path.is_empty()
                || is_sorted && !pending.iter().any(|span| span.overlaps(path, path))
        })
    }

    fn start_plainly(&self, state: &mut State, builder: &mut Builder) -> Result<()> {
        self.lister.learn(Order::Plain);
        state.plan = state.plan.plainly();
        builder.reset();
        Ok(())
    }

    fn relative<'a>(&self, keys: impl Iterator<Item = &'a String>) -> Result<Vec<&'a str>> {
        let keys: Option<_> = keys.map(|key| key.strip_prefix(&self.prefix)).collect();
        keys.ok_or_else(|| self.bad_listing("it holds a key from outside the prefix"))
    }

    fn bad_listing(&self, problem: &'static str) -> IndexError {
        IndexError::BadListing { prefix: self.prefix.clone(), problem }
    }
}

impl State {
    fn note_failure(&mut self, error: IndexError) {
        tracing::debug!("a listing has stopped: {error}");
        self.failures += 1;
        self.last_failure = Some(error);
    }
}
