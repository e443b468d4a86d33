//! How old an answer may be, in the kernel and in the index, as `consistency` asks.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{Answer, watch};
use crate::config::Consistency;
use crate::fs::attr::Attr;
use crate::fs::mounted::Mounted;
use crate::fs::{Kernel, Result};
use crate::index::{IndexError, Kind, NodeId, SavedListing};

const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// How long a writable mount waits for a newer listing when it has an expired one.
pub const PATIENCE: Duration = Duration::from_secs(2);
const OUTAGE: Duration = Duration::from_secs(5);

pub struct Freshness {
    mount: Arc<Mounted>,
    /// Absent unless names expire with `metadata_ttl` alone.
    watches: OnceLock<Arc<watch::Watches>>,
    /// The last server's, until the kernel is attached.
    inherited_watches: Mutex<Vec<(NodeId, Vec<SavedListing>)>>,
    /// Until then the store is taken to be away, and expired listings are used without waiting.
    outage_until: Mutex<Option<Instant>>,
    /// Until then a `stat` doesn't wait for the store.
    hurried_until: Mutex<Option<Instant>>,
}

impl Freshness {
    pub fn new(mount: &Arc<Mounted>) -> Arc<Self> {
        let (watches, inherited_watches, outage_until, hurried_until) = Default::default();
        Arc::new(Self { mount: mount.clone(), watches, inherited_watches, outage_until, hurried_until })
    }

    pub fn resume(&self) -> std::io::Result<()> {
        *self.inherited_watches.lock() = self.mount.handover.take(watch::WATCHES)?;
        Ok(())
    }

    pub fn attach(&self, kernel: &Arc<dyn Kernel>) {
        let Mounted { options, index, handover, .. } = &*self.mount;
        if self.is_by_ttl() && options.metadata_ttl >= watch::LEAST_TTL && kernel.can_expire() {
            let new =
                || watch::Watches::new(index.clone(), kernel.clone(), options.metadata_ttl, handover.clone());
            let watches = self.watches.get_or_init(new);
            self.inherited_watches
                .lock()
                .drain(..)
                .for_each(|(dir, saved)| watches.end_inherited(dir, saved));
        }
    }

    pub fn watches(&self) -> Option<&Arc<watch::Watches>> {
        self.watches.get()
    }

    /// How long the kernel may keep a name and its attributes.
    pub fn lifetime(&self) -> Duration {
        // Half, because the index's answer may be just as old, and the two ages together must stay within
        // `metadata_ttl`.
        if self.mount.options.consistency == Consistency::Snapshot {
            FOREVER
        } else {
            self.mount.options.metadata_ttl / 2
        }
    }

    /// The same for an answer that is older than usual, and so `expires` sooner.
    pub fn lifetime_until(&self, expires: Option<Instant>) -> Duration {
        let left = expires.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        self.lifetime().min(left)
    }

    /// When what was known at `known_at` stops holding, if it may be used until then.
    pub fn expiry(&self, known_at: Instant) -> Option<Instant> {
        let expiry = known_at.checked_add(self.mount.options.metadata_ttl);
        expiry.filter(|&at| self.is_by_ttl() && at > Instant::now())
    }

    fn is_by_ttl(&self) -> bool {
        self.mount.options.consistency == Consistency::Ttl && !self.mount.has_peers()
    }

    pub fn name_lifetime(&self, dir: NodeId, name: &str, attr: &Attr, expires: Option<Instant>) -> Duration {
        self.lifetime_if_watched(expires, |watches| {
            watches.covers_name(dir, name, attr.id) && !self.mount.may_grow(attr.id)
        })
    }

    pub fn attr_lifetime(&self, attr: &Attr) -> Duration {
        self.lifetime_if_watched(None, |watches| {
            attr.kind == Kind::File && watches.covers_attributes(attr.id) && !self.mount.may_grow(attr.id)
        })
    }

    fn lifetime_if_watched(
        &self,
        expires: Option<Instant>,
        covers: impl FnOnce(&watch::Watches) -> bool,
    ) -> Duration {
        match self.watches.get() {
            Some(watches) if covers(watches) => self.lifetime().max(watch::LIFETIME),
            _ => self.lifetime_until(expires),
        }
    }

    pub fn absence_lifetime(&self, expires: Option<Instant>) -> Duration {
        if self.asks_every_time() || self.is_in_outage() {
            Duration::ZERO
        } else {
            self.lifetime_until(expires)
        }
    }

    pub fn asks_every_time(&self) -> bool {
        self.mount.options.consistency == Consistency::Open || self.mount.has_peers()
    }

    /// Answers from before this have expired.
    pub fn horizon(&self) -> Option<Instant> {
        Instant::now()
            .checked_sub(self.lifetime())
            .filter(|_| self.mount.options.consistency != Consistency::Snapshot)
    }

    /// Waits only briefly for the store if there is an expired answer to fall back on. A single writer's save must go
    /// on during an outage.
    pub async fn patiently<T>(
        &self,
        ask: impl Future<Output = Result<T, IndexError>>,
        since: Option<Instant>,
        old: impl FnOnce() -> Option<T>,
        patience: Duration,
    ) -> Result<Answer<T>> {
        let old =
            if self.mount.is_writable() && !self.mount.has_peers() && since.is_some() { old() } else { None };
        let Some(old) = old else { return Ok(Answer { value: ask.await?, since }) };
        let is_in_outage = self.is_in_outage();
        let answer = match is_in_outage {
            // Polling once starts the listing in the background.
            true => ask.now_or_never(),
            false => tokio::time::timeout(patience, ask).await.ok(),
        };
        if let Some(Ok(value)) = answer {
            return Ok(Answer { value, since });
        }
        if !is_in_outage {
            tracing::warn!("{} does not answer; using expired listings meanwhile", self.mount.location);
            *self.outage_until.lock() = Some(Instant::now() + OUTAGE);
        }
        Ok(Answer { value: old, since: None })
    }

    /// Runs work that only makes a `stat` more recent. The `stat` doesn't fail with it, or wait long for it.
    pub async fn briefly(&self, work: impl Future<Output = Result<()>>) {
        let is_hurried =
            self.is_in_outage() || self.hurried_until.lock().is_some_and(|it| it > Instant::now());
        if !is_hurried && !matches!(tokio::time::timeout(PATIENCE, work).await, Ok(Ok(()))) {
            *self.hurried_until.lock() = Some(Instant::now() + OUTAGE);
        }
    }

    fn is_in_outage(&self) -> bool {
        self.mount.is_writable() && self.outage_until.lock().is_some_and(|until| until > Instant::now())
    }
}
