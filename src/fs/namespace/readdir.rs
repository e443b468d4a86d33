//! Listing directories.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::commits::MOST_ENTRIES;
use super::freshness::Freshness;
use super::incomplete::Incomplete;
use super::tree::{Child, Tree};
use super::{Namespace, View, entries};
use crate::config::Consistency;
use crate::fs::Result;
use crate::fs::attr::Attr;
use crate::fs::mounted::Mounted;
use crate::fs::open::HandleId;
use crate::handover::{Table, Tag};
use crate::index::{Listing, NodeId, SavedListing};
use crate::path::{join, split};

const STREAMS: Table<HandleId, (Vec<String>, Option<SavedListing>)> = Table::new(Tag::Streams);

/// The names of a directory when its reading began. Offsets into it stay valid whatever changes.
pub struct Snapshot {
    /// The names that come before the listing, and are skipped in it.
    first: Vec<String>,
    skipped: HashSet<String>,
    listing: Option<Listing>,
}

pub struct Directories {
    mount: Arc<Mounted>,
    fresh: Arc<Freshness>,
    names: Arc<Namespace>,
    incomplete: Arc<Incomplete>,
    open: Mutex<HashMap<HandleId, Arc<Snapshot>>>,
    next_handle: AtomicU64,
}

impl Directories {
    pub fn new(
        mount: &Arc<Mounted>,
        fresh: &Arc<Freshness>,
        names: &Arc<Namespace>,
        incomplete: &Arc<Incomplete>,
    ) -> Arc<Self> {
        Arc::new(Self {
            mount: mount.clone(),
            fresh: fresh.clone(),
            names: names.clone(),
            incomplete: incomplete.clone(),
            open: Mutex::default(),
            next_handle: HandleId::first().into(),
        })
    }

    pub fn resume(&self) -> std::io::Result<()> {
        for (handle, (first, listing)) in self.mount.handover.take(STREAMS)? {
            let listing = listing.and_then(|saved| self.mount.index.resume_listing(saved));
            let skipped = first.iter().cloned().collect();
            self.open.lock().insert(handle, Arc::new(Snapshot { first, skipped, listing }));
        }
        Ok(())
    }

    /// Also says whether the kernel may keep the entries.
    pub fn opendir(&self) -> (HandleId, bool) {
        (
            HandleId(self.next_handle.fetch_add(1, Relaxed)),
            self.names.is_index_only && self.mount.options.consistency == Consistency::Snapshot,
        )
    }

    pub fn releasedir(&self, handle: HandleId) {
        if self.open.lock().remove(&handle).is_some() {
            self.mount.handover.remove(STREAMS, &handle);
        }
    }

    /// Fetches what [`Self::entries`] needs.
    pub async fn readdir(&self, id: NodeId, handle: HandleId, offset: u64) -> Result<Arc<Snapshot>> {
        if let Some(snapshot) = self.open.lock().get(&handle).filter(|_| offset > 0) {
            return Ok(snapshot.clone());
        }
        self.incomplete.recheck(false).await;
        let snapshot = loop {
            let dir = self.names.tree.lock().path_of(id)?;
            let mut since = self.fresh.horizon();
            if self.fresh.asks_every_time() {
                if self.mount.has_peers() {
                    self.mount.peers.wait_for(|owed| split(owed).0 == dir).await?;
                }
                since = Some(Instant::now());
            }
            let view = self.names.view(&dir, since).await?;
            let tree = &mut *self.names.tree.lock();
            if tree.path_of(id)? == dir {
                break Arc::new(self.snapshot(tree, &dir, view));
            }
        };
        let saved = || (snapshot.first.clone(), snapshot.listing.as_ref().map(Listing::saved));
        self.mount.handover.record(|batch| batch.put(STREAMS, &handle, &saved()));
        self.open.lock().insert(handle, snapshot.clone());
        Ok(snapshot)
    }

    fn snapshot(&self, tree: &mut Tree, dir: &str, view: View) -> Snapshot {
        self.names.reconcile_dir(tree, dir, &view);
        let mut skipped: HashSet<_> = tree.slots_in(dir).map(|(name, _)| name.to_owned()).collect();
        let is_marker = |name: &str| self.mount.options.commit_markers.matches(&join(dir, name));
        // Markers are listed first. Programs delete a checkpoint in this order, so one that stops halfway leaves no
        // marker.
        if let Some(listing) =
            view.value.as_ref().filter(|it| self.mount.is_writable() && it.len() <= MOST_ENTRIES)
        {
            skipped.extend(
                entries(listing).map(|(name, _)| name).filter(|name| is_marker(name)).map(str::to_owned),
            );
        }
        let mut first: Vec<_> = skipped.iter().cloned().collect();
        first.sort_by_cached_key(|name| (!is_marker(name), name.clone()));
        Snapshot { first, skipped, listing: view.value }
    }

    /// Passes entries, each with the offset of the next, to `add` until it says that it is full.
    pub fn entries(
        &self,
        id: NodeId,
        snapshot: &Snapshot,
        offset: u64,
        mut add: impl FnMut(u64, &str, &Attr) -> bool,
    ) -> Result<()> {
        let listing = snapshot.listing.as_ref();
        for position in offset as usize.. {
            let (name, child) = match position.checked_sub(2) {
                None if position == 0 => (".", Some(self.names.child(id)?)),
                None => ("..", Some(self.parent_of(id)?)),
                Some(at) => {
                    let (name, entry) = match snapshot.first.get(at) {
                        Some(name) => (name.as_str(), listing.and_then(|listing| listing.find(name))),
                        None => match listing.and_then(|listing| listing.get(at - snapshot.first.len())) {
                            Some((name, _)) if snapshot.skipped.contains(name) => continue,
                            Some((name, entry)) => (name, Some(entry)),
                            None => break,
                        },
                    };
                    (name, self.current(id, name, entry)?)
                }
            };
            if let Some(child) = child
                && add(position as u64 + 1, name, &self.names.attr(&child)?)
            {
                break;
            }
        }
        Ok(())
    }

    /// The kernel takes each entry as a lookup, so it must be true now and not only in the snapshot.
    fn current(&self, dir: NodeId, name: &str, listed: Option<crate::index::Entry>) -> Result<Option<Child>> {
        if self.names.is_index_only {
            return Ok(listed.map(Child::Listed));
        }
        let tree = &mut *self.names.tree.lock();
        let dir = tree.path_of(dir)?;
        Ok(match tree.slot(&dir, name) {
            Some(slot) => slot,
            None => listed
                .and_then(|old| {
                    self.mount
                        .index
                        .try_lookup(self.mount.index.dir_at(&dir).ok()?, name, None)
                        .unwrap_or(Some(old))
                })
                .map(|entry| tree.listed(&join(&dir, name), entry)),
        })
    }

    fn parent_of(&self, id: NodeId) -> Result<Child> {
        let tree = self.names.tree.lock();
        tree.get(tree.dir_id(split(&tree.path_of(id)?).0).unwrap_or(NodeId::ROOT))
    }
}
