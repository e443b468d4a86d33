//! Finding a name: the slot first, then the index, as fresh as `consistency` asks.

use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::tree::{Child, Slot, Tree};
use super::{Attr, Fs, FsError, Result, watch};
use crate::config::{Access, Consistency, Writers};
use crate::index::{Entry, IndexError, Kind, NodeId};
use crate::path::{is_within, join, split};
use crate::write::key_of;

const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// How long a writable mount waits for a newer listing when it has an expired one.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
const OUTAGE: Duration = Duration::from_secs(5);

/// All that the store had to say about one name.
pub(super) struct Probe<'a> {
    pub parent: NodeId,
    pub dir: String,
    pub name: &'a str,
    answer: Option<Answer<Option<Entry>>>,
}

pub(super) struct Answer<T> {
    pub value: T,
    /// The value is from a request begun at or after this. Absent if it may be of any age.
    pub since: Option<Instant>,
}

impl Probe<'_> {
    pub fn path(&self) -> String {
        join(&self.dir, self.name)
    }
}

impl Fs {
    /// How long the kernel may keep a name and its attributes.
    pub fn lifetime(&self) -> Duration {
        // The index's answer may be as old again, and together they must stay within `metadata_ttl`.
        if self.options.consistency == Consistency::Snapshot {
            FOREVER
        } else {
            self.options.metadata_ttl / 2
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

    pub(super) fn has_peers(&self) -> bool {
        self.options.writers == Writers::Many && self.options.access == Access::Rw
    }

    pub(super) fn asks_every_time(&self) -> bool {
        self.options.consistency == Consistency::Open || self.has_peers()
    }

    /// Answers from before this have expired.
    pub(super) fn horizon(&self) -> Option<Instant> {
        Instant::now()
            .checked_sub(self.lifetime())
            .filter(|_| self.options.consistency != Consistency::Snapshot)
    }

    /// The answer, if it takes no request and no allocation.
    pub fn try_lookup(&self, parent: NodeId, name: &str) -> Option<Result<Option<Attr>>> {
        if !self.is_index_only || self.asks_every_time() {
            return None;
        }
        let entry = self.index.try_lookup(parent, name, self.horizon())?;
        Some(entry.map(|entry| self.attr(&Child::Listed(entry))).transpose())
    }

    pub async fn lookup(&self, parent: NodeId, name: &str) -> Result<Option<Attr>> {
        self.recheck_incomplete(false).await;
        let mut child = self.find(parent, name, self.horizon()).await?;
        if child.is_none() && self.asks_every_time() {
            let path = join(&self.tree.lock().path_of(parent)?, name);
            self.wait_for_peers(&path).await?;
            child = self.find(parent, name, Some(Instant::now())).await?;
        }
        child.map(|child| self.attr(&child)).transpose()
    }

    /// Returns once what other nodes have closed at `path` is in the store.
    pub(super) async fn wait_for_peers(&self, path: &str) -> Result<()> {
        if self.has_peers() {
            let siblings = format!("{}/", split(path).0);
            self.peers.wait_for(|owed| owed == path || owed == siblings).await?;
        }
        Ok(())
    }

    pub(super) async fn find(
        &self,
        parent: NodeId,
        name: &str,
        since: Option<Instant>,
    ) -> Result<Option<Child>> {
        loop {
            let probe = self.probe(parent, name, since).await?;
            if let Some(child) = self.resolve(&mut self.tree.lock(), &probe) {
                return Ok(child);
            }
        }
    }

    /// Asks the store whatever [`Self::resolve`] will need.
    pub(super) async fn probe<'a>(
        &self,
        parent: NodeId,
        name: &'a str,
        since: Option<Instant>,
    ) -> Result<Probe<'a>> {
        let (dir, made_at, must_ask) = {
            let tree = self.tree.lock();
            let dir = tree.path_of(parent)?;
            let is_ours = || !self.is_settled(&tree, &join(&dir, name), since);
            let must_ask = tree.slot(&dir, name).is_none() || !is_ours();
            (dir.clone(), made_at(&tree, &dir), must_ask)
        };
        let answer = match made_at {
            _ if !must_ask => None,
            // It was empty when we made it, unless the index has heard otherwise since.
            Some(made_at) if since.is_none_or(|since| made_at >= since) => {
                let value = self.index.try_lookup(self.index.dir_at(&dir)?, name, Some(made_at)).flatten();
                Some(Answer { value, since: None })
            }
            _ => {
                let listed = self.index.dir_at(&dir)?;
                let old = || self.index.try_lookup(listed, name, made_at).or(made_at.map(|_| None));
                Some(self.patiently(self.index.lookup(listed, name, since), since, old, PATIENCE).await?)
            }
        };
        Ok(Probe { parent, dir, name, answer })
    }

    /// `None` if the tree has changed so that the probe must be repeated.
    pub(super) fn resolve(&self, tree: &mut Tree, probe: &Probe) -> Option<Option<Child>> {
        if tree.path_of(probe.parent).ok()? != probe.dir {
            return None;
        }
        let path = probe.path();
        if let Some(answer) = &probe.answer {
            self.reconcile(tree, &path, answer.value, answer.since);
        }
        match tree.slot(&probe.dir, probe.name) {
            Some(slot) => Some(slot),
            None => Some(probe.answer.as_ref()?.value.map(|entry| tree.listed(&path, entry))),
        }
    }

    /// Whether an answer from `since` or later has seen all that we did at `path`.
    pub(super) fn is_settled(&self, tree: &Tree, path: &str, since: Option<Instant>) -> bool {
        since.is_some_and(|since| self.writer.as_ref().is_none_or(|writer| writer.was_settled(path, since)))
            && !tree.aliases.iter().any(|alias| is_within(path, &alias.real) || is_within(path, &alias.shown))
    }

    /// Drops the slot at `path` if the store has had our change and now says something else, or if the slot
    /// only hides what is gone. Returns whether the name's meaning changed.
    pub(super) fn reconcile(
        &self,
        tree: &mut Tree,
        path: &str,
        entry: Option<Entry>,
        since: Option<Instant>,
    ) -> bool {
        let (dir, name) = split(path);
        let Some(slot) = tree.slot(dir, name).filter(|_| since.is_some()) else { return false };
        let (agrees, is_hiding) = (self.agrees(path, &slot, entry), slot.is_none());
        let is_dropped = (is_hiding || !agrees) && self.is_settled(tree, path, since);
        if is_dropped {
            tree.clear(path);
        }
        is_dropped && !agrees
    }

    fn agrees(&self, path: &str, slot: &Slot, entry: Option<Entry>) -> bool {
        let (Some(child), Some(entry)) = (slot, entry) else { return slot.is_none() && entry.is_none() };
        let same_version = || {
            let ours = match child {
                Child::Node(node) => node.state.lock().blob.as_ref()?.object()?,
                Child::Resting(file) => file.object(&self.location.prefix),
                Child::Listed(_) => return None,
            };
            let is_here = ours.key.strip_prefix(&self.location.prefix) == Some(&key_of(path, entry.kind));
            self.index
                .object(entry.id)
                .map(|theirs| is_here && (ours.size, ours.etag) == (theirs.size, theirs.etag))
        };
        child.kind() == entry.kind && (entry.kind == Kind::Dir || same_version() == Some(true))
    }

    /// A save must go on while the store is away, so a lone writer then makes do with an expired answer.
    pub(super) async fn patiently<T>(
        &self,
        ask: impl Future<Output = Result<T, IndexError>>,
        since: Option<Instant>,
        old: impl FnOnce() -> Option<T>,
        patience: Duration,
    ) -> Result<Answer<T>> {
        let old = if self.is_writable() && !self.has_peers() && since.is_some() { old() } else { None };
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
            tracing::warn!("{} does not answer; using expired listings meanwhile", self.location);
            *self.outage_until.lock() = Some(Instant::now() + OUTAGE);
        }
        Ok(Answer { value: old, since: None })
    }

    fn is_in_outage(&self) -> bool {
        self.is_writable() && self.outage_until.lock().is_some_and(|until| until > Instant::now())
    }

    /// Fails with `Stale` unless the store still has this version under the node's name.
    pub(super) async fn revalidate(&self, id: NodeId) -> Result<()> {
        let Ok(path) = self.tree.lock().path_of(id) else { return Ok(()) };
        let (dir, name) = split(&path);
        self.wait_for_peers(&path).await?;
        let parent = self.tree.lock().dir_id(dir).ok_or(FsError::Stale)?;
        match self.find(parent, name, Some(Instant::now())).await? {
            Some(child) if child.id() == id => Ok(()),
            _ => Err(FsError::Stale),
        }
    }

    pub fn forget(&self, id: NodeId) {
        if self.is_writable() {
            self.tree.lock().forget(id);
            let node = self.drafts.lock().get(&id).cloned();
            node.iter().for_each(|node| self.unmapped(node));
        }
    }
}

pub(super) fn made_at(tree: &Tree, dir: &str) -> Option<Instant> {
    tree.node_at(dir)?.state.lock().made_at
}
