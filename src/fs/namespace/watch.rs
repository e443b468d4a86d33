//! Sparing the kernel its lookups under `consistency=ttl`, in directories whose files are being read.
//!
//! Such a directory is *watched*: it is listed again before its listing expires, the kernel keeps its files' names,
//! and only the names that changed are expired. Each open pays for one LIST. When the opens stop or a listing is
//! late, all the names are expired and the watch ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::time::{sleep_until, timeout_at};

use crate::fs::Kernel;
use crate::index::{Index, Kind, Listing, NodeId, PAGE_KEYS};

/// How long the kernel keeps a watched name that nothing expires.
pub const LIFETIME: Duration = Duration::from_secs(3600);
/// Below this `metadata_ttl`, a listing would seldom be in time.
pub const LEAST_TTL: Duration = Duration::from_secs(1);
/// A watch begins once opens have paid for this many listings, and saves up for no more.
const LISTINGS_AHEAD: usize = 6;

pub struct Watches {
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
    /// The LISTs that opens have paid for.
    credit: AtomicUsize,
}

fn pages(listing: &Listing) -> usize {
    listing.len().div_ceil(PAGE_KEYS).max(1)
}

impl Watches {
    pub fn new(index: Arc<Index>, kernel: Arc<dyn Kernel>, ttl: Duration) -> Arc<Self> {
        let candidates = Mutex::new((Instant::now(), FxHashMap::default()));
        Arc::new(Self { index, kernel, ttl, watched: RwLock::default(), candidates })
    }

    /// Whether the kernel may keep `name` as `file` for [`LIFETIME`].
    pub fn covers_name(&self, dir: NodeId, name: &str, file: NodeId) -> bool {
        let watched = self.watched.read();
        let entry = watched.get(&dir).and_then(|watch| watch.listing.as_ref()?.find(name));
        entry.is_some_and(|entry| entry.id == file && entry.kind == Kind::File)
    }

    /// The same for a file's attributes. Nobody else can change those, since an id names one version.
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

    /// A name takes its lifetime along to a directory that may not be watched.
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
            tokio::spawn(self.clone().watch(dir, listed_at));
            Watch { listing, valid_until, credit: credit.into() }
        });
    }

    async fn watch(self: Arc<Self>, dir: NodeId, mut listed_at: Instant) {
        sleep_until((listed_at + self.ttl / 2).into()).await;
        loop {
            let deadline = std::mem::replace(&mut listed_at, Instant::now()) + self.ttl;
            let listed = timeout_at(deadline.into(), self.index.list(dir, Some(listed_at))).await;
            let new = listed.ok().and_then(Result::ok).filter(|listing| self.pay(dir, pages(listing)));
            let old = self.change(dir, |watch| std::mem::replace(&mut watch.listing, new.clone())).flatten();
            self.expire(dir, &old, &new).await;
            self.change(dir, |watch| watch.valid_until = listed_at + self.ttl);
            sleep_until((listed_at + self.ttl / 2).into()).await;
            // The answer to a lookup that was on its way may have undone the first.
            self.expire(dir, &old, &new).await;
            if new.is_none() {
                self.watched.write().remove(&dir);
                return;
            }
        }
    }

    fn change<T>(&self, dir: NodeId, change: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        self.watched.write().get_mut(&dir).map(change)
    }

    /// Returns whether there is credit left for another listing.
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
