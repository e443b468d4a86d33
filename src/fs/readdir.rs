//! Listing directories.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::commits::MOST_ENTRIES;
use super::lookup::{Answer, PATIENCE, made_at};
use super::tree::{Child, Tree};
use super::{Attr, Fs, HandleId, Result};
use crate::config::Consistency;
use crate::index::{Kind, Listing, NodeId};
use crate::path::{is_within, join, split};

/// What the store has in a directory. No listing means that it is known to have nothing.
pub(super) type View = Answer<Option<Listing>>;

/// The names of a directory when its reading began. Offsets into it stay valid whatever changes.
pub struct Snapshot {
    /// The names that come before the listing, and are skipped in it.
    first: Vec<String>,
    skipped: HashSet<String>,
    listing: Option<Listing>,
}

impl Fs {
    /// Also says whether the kernel may keep the entries.
    pub fn opendir(&self) -> (HandleId, bool) {
        (self.new_handle_id(), self.is_index_only && self.options.consistency == Consistency::Snapshot)
    }

    pub fn releasedir(&self, handle: HandleId) {
        self.dir_handles.lock().remove(&handle);
    }

    /// Fetches what [`Self::entries`] needs.
    pub async fn readdir(&self, id: NodeId, handle: HandleId, offset: u64) -> Result<Arc<Snapshot>> {
        if let Some(snapshot) = self.dir_handles.lock().get(&handle).filter(|_| offset > 0) {
            return Ok(snapshot.clone());
        }
        self.recheck_incomplete(false).await;
        let snapshot = loop {
            let dir = self.tree.lock().path_of(id)?;
            let mut since = self.horizon();
            if self.asks_every_time() {
                if self.has_peers() {
                    self.peers.wait_for(|owed| split(owed).0 == dir).await?;
                }
                since = Some(Instant::now());
            }
            let view = self.view(&dir, since).await?;
            let tree = &mut *self.tree.lock();
            if tree.path_of(id)? == dir {
                break Arc::new(self.snapshot(tree, &dir, view));
            }
        };
        self.dir_handles.lock().insert(handle, snapshot.clone());
        Ok(snapshot)
    }

    fn snapshot(&self, tree: &mut Tree, dir: &str, view: View) -> Snapshot {
        self.reconcile_dir(tree, dir, &view);
        let mut skipped: HashSet<_> = tree.slots_in(dir).map(|(name, _)| name.to_owned()).collect();
        let is_marker = |name: &str| self.options.commit_markers.matches(&join(dir, name));
        // Programs prune a checkpoint in this order. Stopped halfway, they then leave no marker behind.
        if let Some(listing) = view.value.as_ref().filter(|it| self.is_writable() && it.len() <= MOST_ENTRIES)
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
                None if position == 0 => (".", Some(self.child(id)?)),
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
                && add(position as u64 + 1, name, &self.attr(&child)?)
            {
                break;
            }
        }
        Ok(())
    }

    /// The kernel takes each entry as a lookup, so it must be true now and not only in the snapshot.
    fn current(&self, dir: NodeId, name: &str, listed: Option<crate::index::Entry>) -> Result<Option<Child>> {
        if self.is_index_only {
            return Ok(listed.map(Child::Listed));
        }
        let tree = &mut *self.tree.lock();
        let dir = tree.path_of(dir)?;
        Ok(match tree.slot(&dir, name) {
            Some(slot) => slot,
            None => listed
                .and_then(|old| {
                    self.index.try_lookup(self.index.dir_at(&dir).ok()?, name, None).unwrap_or(Some(old))
                })
                .map(|entry| tree.listed(&join(&dir, name), entry)),
        })
    }

    fn parent_of(&self, id: NodeId) -> Result<Child> {
        let tree = self.tree.lock();
        tree.get(tree.dir_id(split(&tree.path_of(id)?).0).unwrap_or(NodeId::ROOT))
    }

    pub(super) async fn view(&self, dir: &str, since: Option<Instant>) -> Result<View> {
        let (made_at, is_alias) = {
            let tree = self.tree.lock();
            (made_at(&tree, dir), tree.aliases.iter().any(|alias| is_within(dir, &alias.shown)))
        };
        if is_alias {
            return Ok(Answer { value: None, since: None });
        }
        let listed = self.index.dir_at(dir)?;
        if made_at.is_some_and(|made_at| since.is_none_or(|since| made_at >= since)) {
            return Ok(Answer { value: self.index.try_list(listed, made_at), since: None });
        }
        let old = self.index.try_list(listed, made_at).map(Some).or(made_at.map(|_| None));
        // A long listing takes long on a healthy store too.
        let patience =
            PATIENCE + Duration::from_millis(old.iter().flatten().map(Listing::len).sum::<usize>() as u64);
        let ask = async { self.index.list(listed, since).await.map(Some) };
        self.patiently(ask, since, || old, patience).await
    }

    /// Returns the names whose meaning changed.
    pub(super) fn reconcile_dir(&self, tree: &mut Tree, dir: &str, view: &View) -> Vec<String> {
        let mut names: Vec<_> = tree.slots_in(dir).map(|(name, _)| name.to_owned()).collect();
        names.retain(|name| {
            let entry = view.value.as_ref().and_then(|listing| listing.find(name));
            self.reconcile(tree, &join(dir, name), entry, view.since)
        });
        names
    }

    /// The names in `dir` and their kinds.
    pub(super) fn names<'a>(
        tree: &'a Tree,
        dir: &'a str,
        view: &'a View,
    ) -> impl Iterator<Item = (&'a str, Kind)> {
        let ours = tree.slots_in(dir).filter_map(|(name, slot)| Some((name, slot?.kind())));
        let listed =
            view.value.iter().flat_map(entries).filter(move |(name, _)| tree.slot(dir, name).is_none());
        ours.chain(listed.map(|(name, entry)| (name, entry.kind)))
    }
}

fn entries(listing: &Listing) -> impl Iterator<Item = (&str, crate::index::Entry)> {
    (0..).map_while(|position| listing.get(position))
}
