//! Sparing the kernel its lookups under `consistency=ttl`, in directories whose files are being read.
//!
//! Such a directory is *watched*: it is listed again before its listing expires, the kernel keeps its files' names,
//! and only the names that changed are expired. Each open of a file earns the watch one LIST request. When the opens
//! stop or a listing is late, all the names are expired and the watch ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::time::{sleep_until, timeout_at};

use crate::fs::Kernel;
use crate::handover::{Handover, Table, Tag};
use crate::index::{Index, Kind, Listing, NodeId, PAGE_KEYS, SavedListing};

/// How long the kernel keeps a watched name that nothing expires.
pub const LIFETIME: Duration = Duration::from_secs(3600);
/// Below this `metadata_ttl`, a listing would seldom be in time.
pub const LEAST_TTL: Duration = Duration::from_secs(1);
/// A watch begins once opens have earned this many listings. It also never saves up more.
const LISTINGS_AHEAD: usize = 6;

/// By directory: the listings from which the kernel may have kept names.
pub const WATCHES: Table<NodeId, Vec<SavedListing>> = Table::new(Tag::Watches);

pub struct Watches {
    handover: Handover,
    index: Arc<Index>,
    kernel: Arc<dyn Kernel>,
    ttl: Duration,
    watched: RwLock<FxHashMap<NodeId, Watch>>,
    /// The opens in other directories since an instant.
    candidates: Mutex<(Instant, FxHashMap<NodeId, usize>)>,
}

struct Watch {
    /// What the kernel may keep names from. Absent before the first listing, and while the watch ends.
    listing: Option<Listing>,
    /// The names that the kernel has kept are true until then.
    valid_until: Instant,
    /// The LIST requests that opens have earned.
    credit: AtomicUsize,
}

fn pages(listing: &Listing) -> usize {
    listing.len().div_ceil(PAGE_KEYS).max(1)
}

impl Watches {
    pub fn new(index: Arc<Index>, kernel: Arc<dyn Kernel>, ttl: Duration, handover: Handover) -> Arc<Self> {
        let candidates = Mutex::new((Instant::now(), FxHashMap::default()));
        Arc::new(Self { handover, index, kernel, ttl, watched: RwLock::default(), candidates })
    }

    /// Ends a watch of the last server's. Until its names are expired, they count as overdue.
    pub fn end_inherited(self: &Arc<Self>, dir: NodeId, listings: Vec<SavedListing>) {
        let watch = Watch { listing: None, valid_until: Instant::now(), credit: 0.into() };
        self.watched.write().insert(dir, watch);
        let watches = self.clone();
        tokio::spawn(async move {
            for saved in listings {
                watches.expire(dir, &watches.index.resume_listing(saved), &None).await;
            }
            watches.end(dir);
        });
    }

    fn record(&self, dir: NodeId, listings: [&Option<Listing>; 2]) {
        let saved = || listings.into_iter().flatten().map(Listing::saved).collect();
        self.handover.record(|batch| batch.put(WATCHES, &dir, &saved()));
    }

    fn end(&self, dir: NodeId) {
        self.handover.remove(WATCHES, &dir);
        self.watched.write().remove(&dir);
    }

    /// Whether the kernel may keep `name` as `file` for [`LIFETIME`].
    pub fn covers_name(&self, dir: NodeId, name: &str, file: NodeId) -> bool {
        let watched = self.watched.read();
        let entry = watched.get(&dir).and_then(|watch| watch.listing.as_ref()?.find(name));
        entry.is_some_and(|entry| entry.id == file && entry.kind == Kind::File)
    }

    /// The same for a file's attributes. They can't go stale: an id names one version, and changes of mode are pushed
    /// to the kernel.
    pub fn covers_attributes(&self, file: NodeId) -> bool {
        self.index.parent(file).is_some_and(|dir| self.watched.read().contains_key(&dir))
    }

    /// Counts an open. Returns whether the kernel may have found the file by a name that is overdue, as after
    /// a freeze.
    pub fn opened(self: &Arc<Self>, file: NodeId) -> bool {
        let Some(dir) = self.index.parent(file) else { return false };
        if let Some(watch) = self.watched.read().get(&dir) {
            watch.credit.fetch_add(1, Relaxed);
            return watch.valid_until < Instant::now();
        }
        let Some(listing) = self.index.try_list(dir, None) else { return false };
        let (since, opens) = &mut *self.candidates.lock();
        if since.elapsed() > self.ttl {
            (*since, *opens) = (Instant::now(), FxHashMap::default());
        }
        let count = opens.entry(dir).or_default();
        *count += 1;
        if *count >= LISTINGS_AHEAD * pages(&listing) {
            self.begin(dir, std::mem::take(count));
        }
        false
    }

    /// Expires a renamed file's name. It would keep its long lifetime in the new directory, which may not be watched.
    pub fn renamed(&self, file: NodeId, dir: NodeId, name: &str) {
        if self.index.entry(file).is_some_and(|entry| entry.kind == Kind::File) {
            drop(self.kernel.expire(dir, Box::new([name.to_owned()].into_iter())));
        }
    }

    fn begin(self: &Arc<Self>, dir: NodeId, credit: usize) {
        let Some(horizon) = Instant::now().checked_sub(self.ttl / 2) else { return };
        let listed_at = self.index.listed_at(dir).map_or(horizon, |at| at.max(horizon));
        let Some(valid_until) = listed_at.checked_add(self.ttl) else { return };
        let listing = self.index.try_list(dir, Some(horizon));
        self.watched.write().entry(dir).or_insert_with(|| {
            self.record(dir, [&listing, &None]);
            tokio::spawn(self.clone().watch(dir, listed_at));
            Watch { listing, valid_until, credit: credit.into() }
        });
    }

    async fn watch(self: Arc<Self>, dir: NodeId, mut listed_at: Instant) {
        sleep_until((listed_at + self.ttl / 2).into()).await;
        loop {
            let deadline = std::mem::replace(&mut listed_at, Instant::now()) + self.ttl;
            self.renew_above(dir, listed_at);
            let listed = timeout_at(deadline.into(), self.index.list(dir, Some(listed_at))).await;
            let new = listed.ok().and_then(Result::ok).filter(|listing| self.pay(dir, pages(listing)));
            let old = self.change(dir, |watch| watch.listing.clone()).flatten();
            if new.is_some() && new.as_ref().map(Listing::id) != old.as_ref().map(Listing::id) {
                self.record(dir, [&old, &new]);
            }
            self.change(dir, |watch| watch.listing.clone_from(&new));
            self.expire(dir, &old, &new).await;
            self.change(dir, |watch| watch.valid_until = listed_at + self.ttl);
            sleep_until((listed_at + self.ttl / 2).into()).await;
            // Expire them again: a lookup that was answered during the first pass may have brought an old name back.
            self.expire(dir, &old, &new).await;
            if new.is_none() {
                return self.end(dir);
            }
        }
    }

    /// The kernel looks up the directories on the way to `dir` whenever they expire, and every reader would wait for
    /// their listings. So those of one page are listed now, unless another watch has just done that.
    fn renew_above(&self, dir: NodeId, now: Instant) {
        let since = now.checked_sub(self.ttl / 4);
        let parent = |&dir: &NodeId| self.index.parent(dir).filter(|_| dir != NodeId::ROOT);
        for above in std::iter::successors(parent(&dir), parent) {
            if self.index.try_list(above, None).is_some_and(|listing| pages(&listing) == 1) {
                let index = self.index.clone();
                tokio::spawn(async move { index.list(above, since).await.is_ok() });
            }
        }
    }

    fn change<T>(&self, dir: NodeId, change: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        self.watched.write().get_mut(&dir).map(change)
    }

    /// Spends the credit for one listing. Returns whether there is enough for another.
    fn pay(&self, dir: NodeId, pages: usize) -> bool {
        let pay = |watch: &mut Watch| {
            let credit = watch.credit.get_mut();
            *credit = (*credit).min(LISTINGS_AHEAD * pages).saturating_sub(pages);
            *credit >= pages
        };
        self.change(dir, pay) == Some(true)
    }

    /// Expires the files of `old` that `new` doesn't have.
    async fn expire(&self, dir: NodeId, old: &Option<Listing>, new: &Option<Listing>) {
        let (new, new_id) = (new.clone(), new.as_ref().map(Listing::id));
        let Some(old) = old.clone().filter(|old| Some(old.id()) != new_id) else { return };
        let names = (0..old.len()).filter_map(move |position| {
            let (name, entry) = old.get(position)?;
            let stays = new.as_ref().and_then(|new| new.find(name)).is_some_and(|now| now.id == entry.id);
            (entry.kind == Kind::File && !stays).then(|| name.to_owned())
        });
        let _ = self.kernel.expire(dir, Box::new(names)).await;
    }
}
