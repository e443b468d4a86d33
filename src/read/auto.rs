//! `prefetch=auto`: warms what a loader is walking.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::PrefetchError;
use super::content::Content;
use super::credit::Credit;
use super::prefetch::{BATCH_FILES, next_batch};
use super::walk::{Scope, Walks};
use super::warm::{Purpose, Warmer, Warming};
use crate::cache::Cache;
use crate::index::{Entry, Kind, NodeId};

/// How long it is believed that a directory doesn't fit, or that the cache is full.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(600);
const MAX_JOBS: usize = 4;

enum Standing {
    Running,
    TooLarge(Instant),
}

struct State {
    walks: Walks<NodeId>,
    scopes: FxHashMap<Scope<NodeId>, Standing>,
    cache_was_full: Option<Instant>,
}

pub struct Auto {
    /// `None` unless `prefetch=auto`.
    state: Option<Mutex<State>>,
    jobs: AtomicUsize,
    credit: Arc<Credit>,
    warming: Arc<Warming>,
}

impl Auto {
    pub fn new(warming: Arc<Warming>, is_on: bool) -> Arc<Self> {
        let state =
            || Mutex::new(State { walks: Walks::new(), scopes: FxHashMap::default(), cache_was_full: None });
        Arc::new(Self { state: is_on.then(state), jobs: 0.into(), credit: Arc::new(Credit::new()), warming })
    }

    pub fn keep_awake(&self) {
        if self.jobs.load(Relaxed) > 0 {
            self.credit.note_read();
        }
    }

    /// Notes a cold file, and returns the scope to start warming because of it.
    fn scope_to_start(&self, file: NodeId, ancestors: impl Iterator<Item = NodeId>) -> Option<Scope<NodeId>> {
        let mut state = self.state.as_ref()?.lock();
        let State { walks, scopes, cache_was_full } = &mut *state;
        let ancestors: Vec<_> = ancestors.collect();
        let walked = walks.on_cold_file(file, ancestors.iter().copied());
        let is_fresh = |refused: &Instant| refused.elapsed() < REFUSAL_LIFETIME;
        let is_open = |scope: &&Scope<_>| {
            scopes.get(scope).is_none_or(|s| matches!(s, Standing::TooLarge(at) if !is_fresh(at)))
        };
        let is_running = |scope| matches!(scopes.get(&scope), Some(Standing::Running));
        let scope = *walked.iter().rev().find(is_open)?;
        let (Scope::Dir(dir) | Scope::Tree(dir)) = scope;
        let is_covered = ancestors.iter().skip_while(|id| **id != dir).any(|id| is_running(Scope::Tree(*id)));
        if is_covered || self.jobs.load(Relaxed) >= MAX_JOBS || cache_was_full.as_ref().is_some_and(is_fresh)
        {
            return None;
        }
        scopes.retain(|_, standing| !matches!(standing, Standing::TooLarge(at) if !is_fresh(at)));
        scopes.insert(scope, Standing::Running);
        if self.jobs.fetch_add(1, Relaxed) == 0 {
            self.credit.open();
        }
        self.keep_awake();
        Some(scope)
    }

    fn job_ended(&self, scope: Scope<NodeId>, outcome: &Result<(), PrefetchError>) {
        let Some(mut state) = self.state.as_ref().map(Mutex::lock) else { return };
        state.scopes.remove(&scope);
        state.walks.forget(scope);
        match outcome {
            Err(PrefetchError::TooLarge { .. }) => {
                _ = state.scopes.insert(scope, Standing::TooLarge(Instant::now()))
            }
            Err(PrefetchError::NotKept(_)) => state.cache_was_full = Some(Instant::now()),
            _ => {}
        }
        self.jobs.fetch_sub(1, Relaxed);
    }

    /// Notes that a small file was read, or most of a large one. `was_cold` if that took a fetch.
    pub fn file_was_read(self: &Arc<Self>, content: &Content, was_cold: bool) {
        if self.jobs.load(Relaxed) > 0 {
            self.credit.earn(content.size());
        }
        let (Some(file), index) = (content.node.filter(|_| was_cold), &self.warming.index) else { return };
        let up = |dir: &NodeId| index.parent(*dir).filter(|_| *dir != NodeId::ROOT);
        let Some(scope) = self.scope_to_start(file, std::iter::successors(index.parent(file), up)) else {
            return;
        };
        let auto = self.clone();
        self.warming.tasks.spawn(async move {
            let outcome = auto.warm_scope(scope).await;
            tracing::debug!("prefetch=auto of {scope:?} ended: {outcome:?}");
            auto.job_ended(scope, &outcome);
        });
    }

    async fn warm_scope(&self, scope: Scope<NodeId>) -> Result<(), PrefetchError> {
        let (index, room_bytes) = (&self.warming.index, self.warming.cache.room());
        let ensure_fits = |needed_bytes| match needed_bytes > room_bytes {
            true => Err(PrefetchError::TooLarge { needed_bytes, room_bytes }),
            false => Ok(()),
        };
        let footprint = |file: &Entry| Cache::footprint(file.size);
        let mut warmer =
            Warmer::new(self.warming.clone(), Purpose::Guess(self.credit.clone()), Arc::default());
        match scope {
            Scope::Dir(dir) => {
                let listing = index.list(dir, None).await?;
                let files = |positions: std::ops::Range<usize>| {
                    let entries =
                        positions.filter_map(|position| listing.get(position)).map(|(_, entry)| entry);
                    entries.filter(|entry| entry.kind == Kind::File).collect::<Vec<_>>()
                };
                let batches = (0..listing.len()).step_by(BATCH_FILES).map(|start| start..start + BATCH_FILES);
                let mut needed_bytes = 0;
                for batch in batches.clone() {
                    needed_bytes += files(batch).iter().map(footprint).sum::<u64>();
                    ensure_fits(needed_bytes)?;
                    tokio::task::yield_now().await;
                }
                for batch in batches {
                    warmer.warm(files(batch)).await?;
                }
            }
            // Waiting for the whole listing would waste the start of the epoch, so the totals are those
            // known so far, and are asked for again until they are final.
            Scope::Tree(dir) => {
                let mut walk = index.files_under(dir, None);
                let (mut is_final, mut walked_bytes) = (false, 0);
                while let Some(files) = next_batch(&mut walk).await? {
                    if !is_final {
                        let totals = index.known_totals(dir);
                        ensure_fits(totals.bytes)?;
                        is_final = totals.complete;
                    }
                    walked_bytes += files.iter().map(footprint).sum::<u64>();
                    ensure_fits(walked_bytes)?;
                    warmer.warm(files).await?;
                }
            }
        }
        warmer.finish().await
    }
}
