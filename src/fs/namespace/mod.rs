//! Resolving names: this mount's own changes come first, and then the index.

pub mod attributes;
mod commits;
pub mod edits;
pub mod freshness;
pub mod incomplete;
pub mod lock;
pub mod news;
pub mod readdir;
pub mod record;
pub mod refresh;
mod resting;
mod subtree;
pub mod times;
pub mod tree;
mod watch;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::Mutex;

use self::freshness::{Freshness, PATIENCE};
use self::lock::TreeLock;
use self::tree::{Child, Slot, Tree};
use super::attr::{Attr, node_attr, shown_ctime};
use super::mounted::Mounted;
use super::{FsError, Result};
use crate::index::{Entry, Kind, Listing, NodeId, PAGE_KEYS};
use crate::origin::HIDDEN_DIR;
use crate::path::{is_within, join, split};
use crate::write::{Then, Unsynced, Writer, key_of};

/// What the store has in a directory. `None` means that it is known to be empty.
pub type View = Answer<Option<Listing>>;

/// All that the store had to say about one name.
struct Probe<'a> {
    pub parent: NodeId,
    pub dir: String,
    pub name: &'a str,
    answer: Option<Answer<Option<Entry>>>,
    /// Set if the answer is from before the horizon.
    expires: Option<Instant>,
}

pub struct Answer<T> {
    pub value: T,
    /// The value is from a request begun at or after this. Absent if it may be of any age.
    pub since: Option<Instant>,
}

impl Probe<'_> {
    pub fn path(&self) -> String {
        join(&self.dir, self.name)
    }
}

/// When all of a directory's names were last known.
struct Knowledge {
    dir: String,
    /// The directory in the index, and how many names it has there.
    listed: NodeId,
    names: usize,
    at: Instant,
}

fn made_at(tree: &Tree, dir: &str) -> Option<Instant> {
    tree.node_at(dir)?.state().made_at
}

pub struct Namespace {
    mount: Arc<Mounted>,
    fresh: Arc<Freshness>,
    /// A change holds this lock from its last check of a name until the writer has it.
    pub(super) tree: Arc<TreeLock>,
    /// Held while the directories' times are written out, so that versions reach the writer in order.
    saving_times: Mutex<()>,
    /// The same for attributes.
    saving_attributes: Mutex<()>,
    /// Whether anything was looked at since others' attributes were last read.
    is_in_use: AtomicBool,
    /// Whether the index alone answers for every name.
    is_index_only: bool,
}

impl Namespace {
    pub fn new(mount: &Arc<Mounted>, fresh: &Arc<Freshness>, is_index_only: bool) -> Arc<Self> {
        Arc::new(Self {
            mount: mount.clone(),
            fresh: fresh.clone(),
            tree: TreeLock::new(Tree::new(mount)),
            saving_times: Mutex::default(),
            saving_attributes: Mutex::default(),
            is_in_use: false.into(),
            is_index_only,
        })
    }

    /// The answer, if it takes no request and no allocation.
    pub fn try_lookup(&self, parent: NodeId, name: &str) -> Option<Result<Option<Attr>>> {
        if !self.is_index_only || self.fresh.asks_every_time() {
            return None;
        }
        let entry = self.mount.index.try_lookup(parent, name, self.fresh.horizon())?;
        Some(entry.map(|entry| self.attr(&Child::Listed(entry))).transpose())
    }

    /// Returns once what other nodes have closed at `path` is in the store.
    pub async fn wait_for_peers(&self, path: &str) -> Result<()> {
        if self.mount.has_peers() {
            let siblings = format!("{}/", split(path).0);
            self.mount.peers.wait_for(|owed| owed == path || owed == siblings).await?;
        }
        Ok(())
    }

    pub async fn find(&self, parent: NodeId, name: &str, since: Option<Instant>) -> Result<Option<Child>> {
        Ok(self.find_by(|| self.probe(parent, name, since)).await?.0)
    }

    /// As [`Self::find`], with an answer as new as `consistency` asks. Also gives when that expires, if it is sooner
    /// than usual.
    pub async fn find_current(&self, parent: NodeId, name: &str) -> Result<(Option<Child>, Option<Instant>)> {
        self.find_by(|| self.probe_current(parent, name)).await
    }

    async fn find_by<'a, P: Future<Output = Result<Probe<'a>>>>(
        &self,
        probe: impl Fn() -> P,
    ) -> Result<(Option<Child>, Option<Instant>)> {
        loop {
            let probe = probe().await?;
            if let Some(child) = self.resolve(&mut self.tree.lock(), &probe) {
                return Ok((child, probe.expires));
            }
        }
    }

    /// While a listing that still holds is renewed, it goes on answering. On a link that uploads fill, the request
    /// would stall the save for as long as it queues behind them.
    async fn probe_current<'a>(&self, parent: NodeId, name: &'a str) -> Result<Probe<'a>> {
        // The block drops the unfinished probe, which may hold a request's slot.
        let (known_at, expires) = {
            let mut renewed = pin!(self.probe(parent, name, self.fresh.horizon()));
            // Polling once starts the listing in the background.
            if let Some(probe) = renewed.as_mut().now_or_never() {
                return probe;
            }
            // A lookup doesn't list a large directory again.
            let known = self.knowledge(parent).filter(|known| known.names < PAGE_KEYS);
            match known.and_then(|known| Some((known.at, self.fresh.expiry(known.at)?))) {
                Some(span) => span,
                None => return renewed.await,
            }
        };
        Ok(Probe { expires: Some(expires), ..self.probe(parent, name, Some(known_at)).await? })
    }

    /// `None` if the directory was neither listed nor made here.
    fn knowledge(&self, id: NodeId) -> Option<Knowledge> {
        let (made_at, dir) = {
            let tree = self.tree.lock();
            let dir = tree.path_of(id).ok()?;
            (made_at(&tree, &dir), dir)
        };
        let (index, listed) = (&self.mount.index, self.mount.index.dir_at(&dir).ok()?);
        let names = index.try_list(listed, None).map_or(0, |listing| listing.len());
        Some(Knowledge { dir, listed, names, at: index.listed_at(listed).max(made_at)? })
    }

    /// Asks the store whatever [`Self::resolve`] will need.
    async fn probe<'a>(&self, parent: NodeId, name: &'a str, since: Option<Instant>) -> Result<Probe<'a>> {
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
                let value = self
                    .mount
                    .index
                    .try_lookup(self.mount.index.dir_at(&dir)?, name, Some(made_at))
                    .flatten();
                Some(Answer { value, since: None })
            }
            _ => {
                let listed = self.mount.index.dir_at(&dir)?;
                let old = || self.mount.index.try_lookup(listed, name, made_at).or(made_at.map(|_| None));
                Some(
                    self.fresh
                        .patiently(self.mount.index.lookup(listed, name, since), since, old, PATIENCE)
                        .await?,
                )
            }
        };
        Ok(Probe { parent, dir, name, answer, expires: None })
    }

    /// `None` if the tree has changed so that the probe must be repeated.
    fn resolve(&self, tree: &mut Tree, probe: &Probe) -> Option<Option<Child>> {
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

    /// Whether a listing from `since` or later reflects all our changes to `path`.
    fn is_settled(&self, tree: &Tree, path: &str, since: Option<Instant>) -> bool {
        since.is_some_and(|since| {
            self.mount.writer.as_ref().is_none_or(|writer| writer.was_settled(path, since))
        }) && !tree.aliases.iter().any(|alias| is_within(path, &alias.real) || is_within(path, &alias.shown))
    }

    /// Drops the slot at `path` if the store has had our change and has changed again since, or if the slot hides a
    /// name that the store no longer has. Returns whether the name now resolves differently.
    fn reconcile(&self, tree: &mut Tree, path: &str, entry: Option<Entry>, since: Option<Instant>) -> bool {
        let (dir, name) = split(path);
        news::notice_movements(self, tree);
        let Some(slot) = tree.slot(dir, name).filter(|_| since.is_some()) else { return false };
        let (agrees, is_hiding) = (self.agrees(path, &slot, entry), slot.is_none());
        let is_dropped = (is_hiding || !agrees) && self.is_settled(tree, path, since);
        if is_dropped {
            tree.clear(path);
        }
        if is_dropped && is_hiding == entry.is_some() {
            tree.notice(dir);
        }
        is_dropped && !agrees
    }

    fn agrees(&self, path: &str, slot: &Slot, entry: Option<Entry>) -> bool {
        let (Some(child), Some(entry)) = (slot, entry) else { return slot.is_none() && entry.is_none() };
        let same_version = || {
            let ours = match child {
                Child::Node(node) => node.state().blob.as_ref()?.object()?,
                Child::Resting(file) => file.object(&self.mount.location.prefix),
                Child::Listed(_) => return None,
            };
            let is_here =
                ours.key.strip_prefix(&self.mount.location.prefix) == Some(&key_of(path, entry.kind));
            self.mount
                .index
                .object(entry.id)
                .map(|theirs| is_here && (ours.size, ours.etag) == (theirs.size, theirs.etag))
        };
        child.kind() == entry.kind && (entry.kind == Kind::Dir || same_version() == Some(true))
    }

    /// Fails with `Stale` unless the store still has this version under the node's name.
    pub async fn revalidate(&self, id: NodeId) -> Result<()> {
        let Ok(path) = self.tree.lock().path_of(id) else { return Ok(()) };
        let (dir, name) = split(&path);
        self.wait_for_peers(&path).await?;
        let parent = self.tree.lock().dir_id(dir).ok_or(FsError::Stale)?;
        match self.find(parent, name, Some(Instant::now())).await? {
            Some(child) if child.id() == id => Ok(()),
            _ => Err(FsError::Stale),
        }
    }

    async fn view(&self, dir: &str, since: Option<Instant>) -> Result<View> {
        let (made_at, is_alias) = {
            let tree = self.tree.lock();
            (made_at(&tree, dir), tree.aliases.iter().any(|alias| is_within(dir, &alias.shown)))
        };
        if is_alias {
            return Ok(Answer { value: None, since: None });
        }
        let listed = self.mount.index.dir_at(dir)?;
        if made_at.is_some_and(|made_at| since.is_none_or(|since| made_at >= since)) {
            return Ok(Answer { value: self.mount.index.try_list(listed, made_at), since: None });
        }
        let old = self.mount.index.try_list(listed, made_at).map(Some).or(made_at.map(|_| None));
        // A long listing takes long on a healthy store too.
        let patience =
            PATIENCE + Duration::from_millis(old.iter().flatten().map(Listing::len).sum::<usize>() as u64);
        let ask = async { self.mount.index.list(listed, since).await.map(Some) };
        self.fresh.patiently(ask, since, || old, patience).await
    }

    /// Returns the names whose meaning changed.
    fn reconcile_dir(&self, tree: &mut Tree, dir: &str, view: &View) -> Vec<String> {
        news::notice_movements(self, tree);
        let mut names: Vec<_> = tree.slots_in(dir).map(|(name, _)| name.to_owned()).collect();
        names.retain(|name| {
            let entry = view.value.as_ref().and_then(|listing| listing.find(name));
            self.reconcile(tree, &join(dir, name), entry, view.since)
        });
        names
    }

    /// The names in `dir` and their kinds.
    fn names<'a>(tree: &'a Tree, dir: &'a str, view: &'a View) -> impl Iterator<Item = (&'a str, Kind)> {
        let ours = tree.slots_in(dir).filter_map(|(name, slot)| Some((name, slot?.kind())));
        let listed =
            view.value.iter().flat_map(entries).filter(move |(name, _)| tree.slot(dir, name).is_none());
        ours.chain(listed.map(|(name, entry)| (name, entry.kind)))
    }

    /// Removes a name. If neither the store nor the index ever had it, no slot is needed to hide it.
    fn vacate(&self, tree: &mut Tree, path: &str, kind: Kind) {
        let (dir, name) = split(path);
        let since = self.fresh.horizon();
        let is_unlisted = || {
            self.mount
                .index
                .dir_at(dir)
                .is_ok_and(|dir| matches!(self.mount.index.try_lookup(dir, name, since), Some(None)))
        };
        let is_unowed = || self.is_settled(tree, path, since);
        let leaves_no_trace = kind != Kind::Dir && is_unowed() && is_unlisted();
        tree.hide(path);
        if leaves_no_trace {
            tree.clear(path);
        }
    }

    /// To be called before a node is changed, or opened for that.
    pub fn admit_change(&self, id: NodeId) -> Result<()> {
        let path = self.tree.lock().path_of(id);
        path.map_or(Ok(()), |path| self.mount.admit_change(&path))
    }

    pub fn getattr(&self, id: NodeId) -> Result<Attr> {
        self.attr(&self.child(id)?)
    }

    pub fn child(&self, id: NodeId) -> Result<Child> {
        match self.is_index_only {
            true => self.mount.index.entry(id).map(Child::Listed).ok_or(super::FsError::Stale),
            false => self.tree.lock().get(id),
        }
    }

    /// Takes the tree's lock.
    pub fn attr(&self, child: &Child) -> Result<Attr> {
        if !self.is_in_use.load(Relaxed) {
            self.is_in_use.store(true, Relaxed);
        }
        if child.kind() == Kind::Dir {
            news::notice_movements(self, &mut self.tree.lock());
        }
        match child {
            Child::Node(node) => node_attr(node),
            Child::Resting(file) => {
                let (owner, mtime) = (file.owner(), file.mtime());
                let ctime = shown_ctime(file.ctime(), mtime);
                Ok(Attr {
                    id: file.id(),
                    kind: Kind::File,
                    size: file.size(),
                    atime: mtime,
                    mtime,
                    ctime,
                    owner,
                    is_linked: true,
                })
            }
            Child::Listed(entry) => Ok(self.listed_attr(entry)),
        }
    }

    fn listed_attr(&self, entry: &Entry) -> Attr {
        let (&Entry { id, kind, size, mtime: stored }, (owner, set)) =
            (entry, self.mount.listed_attributes(entry));
        let (mtime, ctime) = match (kind == Kind::Dir).then(|| self.mount.index.path(id)).flatten() {
            Some(dir) => [self.tree.lock().times.of(&dir, set, stored); 2].into(),
            None => set.map_or((stored, stored), |mtime| (mtime, shown_ctime(stored, mtime))),
        };
        Attr { id, kind, size, atime: mtime, mtime, ctime, owner, is_linked: true }
    }

    /// Returns once all that was closed under `path` is in the store with its attributes, or an upload has failed.
    pub async fn sync(&self, writer: &Writer, path: &str, then: Then) -> Result<(), Unsynced> {
        let synced = writer.debts().sync(path, then).await;
        attributes::save(self, writer, path);
        if synced.is_ok() && self.mount.attributes.is_used() {
            writer.debts().sync(HIDDEN_DIR, then).await?;
        }
        synced
    }

    /// Makes the kernel look `path` up again, soon.
    pub fn invalidate(&self, path: &str) {
        let (dir, name) = split(path);
        let dir: Option<NodeId> = self.tree.lock().dir_id(dir);
        if let (Some(kernel), Some(dir)) = (self.mount.kernel.get(), dir) {
            drop(kernel.invalidate(vec![(dir, name.to_owned())]));
        }
    }

    /// The part of the mount that a `sync` of `path` must cover. A symlink in `path` may lead anywhere.
    pub fn scope<'a>(&self, path: &'a str) -> &'a str {
        let tree = self.tree.lock();
        let is_link = |path: &str| {
            let (dir, name) = split(path);
            let listed =
                || Some(self.mount.index.try_lookup(self.mount.index.dir_at(dir).ok()?, name, None)??.kind);
            tree.node_at(path).map(|node| node.kind).or_else(listed) == Some(Kind::Symlink)
        };
        let above = path.match_indices('/').map(|(end, _)| &path[..end]);
        if above.chain([path]).any(is_link) { "" } else { path }
    }
}

fn entries(listing: &Listing) -> impl Iterator<Item = (&str, Entry)> {
    (0..).map_while(|position| listing.get(position))
}
