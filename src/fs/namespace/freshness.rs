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
use crate::index::{IndexError, Kind, NodeId};

const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// How long a writable mount waits for a newer listing when it has an expired one.
pub const PATIENCE: Duration = Duration::from_secs(2);
const OUTAGE: Duration = Duration::from_secs(5);

pub struct Freshness {
    mount: Arc<Mounted>,
    /// Absent unless names expire with `metadata_ttl` alone.
    watches: OnceLock<Arc<watch::Watches>>,
    /// Until then the store is taken to be away, and expired listings are used without waiting.
    outage_until: Mutex<Option<Instant>>,
}

impl Freshness {
    pub fn new(mount: &Arc<Mounted>) -> Arc<Self> {
        Arc::new(Self { mount: mount.clone(), watches: OnceLock::new(), outage_until: Mutex::default() })
    }

    pub fn attach(&self, kernel: &Arc<dyn Kernel>) {
        let Mounted { options, index, .. } = &*self.mount;
        let is_by_ttl = options.consistency == Consistency::Ttl && !self.mount.has_peers();
        if is_by_ttl && options.metadata_ttl >= watch::LEAST_TTL && kernel.can_expire() {
            let _ =
                self.watches.set(watch::Watches::new(index.clone(), kernel.clone(), options.metadata_ttl));
        }
    }

    pub fn watches(&self) -> Option<&Arc<watch::Watches>> {
        self.watches.get()
    }

    /// How long the kernel may keep a name and its attributes.
    pub fn lifetime(&self) -> Duration {
        // The index's answer may be as old again, and together they must stay within `metadata_ttl`.
        if self.mount.options.consistency == Consistency::Snapshot {
            FOREVER
        } else {
            self.mount.options.metadata_ttl / 2
        }
    }

    pub fn name_lifetime(&self, dir: NodeId, name: &str, attr: &Attr) -> Duration {
        self.lifetime_if_watched(|watches| watches.covers_name(dir, name, attr.id))
    }

    pub fn attr_lifetime(&self, attr: &Attr) -> Duration {
        self.lifetime_if_watched(|watches| attr.kind == Kind::File && watches.covers_attributes(attr.id))
    }

    fn lifetime_if_watched(&self, covers: impl FnOnce(&watch::Watches) -> bool) -> Duration {
        match self.watches.get() {
            Some(watches) if covers(watches) => self.lifetime().max(watch::LIFETIME),
            _ => self.lifetime(),
        }
    }

    pub fn absence_lifetime(&self) -> Duration {
        if self.asks_every_time() || self.is_in_outage() { Duration::ZERO } else { self.lifetime() }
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

    /// A save must go on while the store is away, so a lone writer then makes do with an expired answer.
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
            // Enough to set a listing going.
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

    fn is_in_outage(&self) -> bool {
        self.mount.is_writable() && self.outage_until.lock().is_some_and(|until| until > Instant::now())
    }
}
