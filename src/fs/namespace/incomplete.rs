//! Showing a checkpoint that a lost node left half uploaded as `.incomplete-NAME`.
//!
//! At first only this mount's view changes, so the name comes back if the node returns and finishes. The directory is
//! renamed in the store only when a program here needs the name or changes the directory.

use std::sync::Arc;
use std::time::Instant;

use super::freshness::{Freshness, PATIENCE};
use super::tree::Child;
use super::{Namespace, Probe, subtree};
use crate::config::Access;
use crate::fs::mounted::Mounted;
use crate::fs::{FsError, Result};
use crate::index::{Kind, NodeId};
use crate::path::{is_within, join, rebase, split};
use crate::write::{Class, Rules};

#[derive(Clone)]
pub struct Alias {
    pub real: String,
    pub shown: String,
    checked: Instant,
}

impl Alias {
    pub fn new((real, shown): (String, String)) -> Self {
        Self { real, shown, checked: Instant::now() }
    }
}

/// Accelerate resumes from the entry whose name has the highest first number, so `checkpoint_N` gets a 0 in front.
fn shown_name(name: &str) -> String {
    let is_sorted_by_number =
        name.strip_prefix("checkpoint_").is_some_and(|number| number.parse::<u64>().is_ok());
    format!(".incomplete-{}{name}", if is_sorted_by_number { "0-" } else { "" })
}

pub struct Incomplete {
    mount: Arc<Mounted>,
    fresh: Arc<Freshness>,
    names: Arc<Namespace>,
}

impl Incomplete {
    pub fn new(mount: &Arc<Mounted>, fresh: &Arc<Freshness>, names: &Arc<Namespace>) -> Arc<Self> {
        Arc::new(Self { mount: mount.clone(), fresh: fresh.clone(), names: names.clone() })
    }

    pub async fn hide(&self) -> Result<()> {
        for (real, unless) in self.mount.peers.incomplete_dirs() {
            if let Some(marker) = unless
                && self.has_marker(&marker).await?
            {
                continue;
            }
            let is_nested = self.names.tree.lock().aliases.iter().any(|alias| is_within(&real, &alias.real));
            let entry = self.mount.index.resolve(&real, None).await?;
            let Some(entry) = entry.filter(|entry| entry.kind == Kind::Dir && !is_nested && !real.is_empty())
            else {
                continue;
            };
            let (dir, name) = split(&real);
            let mut shown = join(dir, &shown_name(name));
            for attempt in 2.. {
                if self.mount.index.resolve(&shown, None).await?.is_none() {
                    break;
                }
                shown = join(dir, &format!("{}.{attempt}", shown_name(name)));
            }
            let views = subtree::survey(&self.names, &real, None).await?;
            let tree = &mut *self.names.tree.lock();
            // If our own spool has changes there, the directory is this mount's, and is not hidden.
            if tree.slot(dir, name).is_some() {
                continue;
            }
            let top = tree.listed(&real, entry);
            let Some(subtree) = subtree::collect(tree, &real, top, &views) else { continue };
            tracing::warn!("{real} was left half uploaded by a node that is gone; showing it as {shown}");
            tree.dir_node(dir);
            subtree::reslot(tree, subtree, &shown)
                .into_iter()
                .for_each(|(node, path)| tree.edit(&node).path = Some(path));
            self.mount.peers.set_hidden(&real, true);
            tree.aliases.push(Alias::new((real, shown)));
        }
        Ok(())
    }

    /// A directory's path with a `/` stands for any marker in it.
    async fn has_marker(&self, marker: &str) -> Result<bool> {
        let Some(dir) = marker.strip_suffix('/') else {
            return Ok(self.mount.index.resolve(marker, None).await?.is_some());
        };
        let (listing, rules) = (
            self.mount.index.list(self.mount.index.dir_at(dir)?, None).await?,
            Rules::new("", &self.mount.options),
        );
        let mut entries = (0..).map_while(|position| listing.get(position));
        Ok(entries.any(|(name, entry)| rules.class_of(&join(dir, name), entry.kind) == Class::Marker))
    }

    /// Gives their names back to directories that no lost node's note lists any more.
    pub async fn recheck(&self, now: bool) {
        let since = if now || self.mount.has_peers() { Some(Instant::now()) } else { self.fresh.horizon() };
        {
            let aliases = &mut self.names.tree.lock().aliases;
            if !aliases.iter().any(|alias| since.is_some_and(|since| alias.checked < since)) {
                return;
            }
            aliases.iter_mut().for_each(|alias| alias.checked = Instant::now());
        }
        let _ = tokio::time::timeout(PATIENCE, self.mount.peers.read()).await;
        // A node that has come back is still uploading, so the directory is incomplete while any note lists it.
        // But the other ranks of our own job must find the directory that one of them has taken over.
        let listed = if self.mount.has_peers() {
            self.mount.peers.incomplete_dirs().into_iter().map(|(dir, _)| dir).collect()
        } else {
            self.mount.peers.unfinished_dirs()
        };
        let aliases = self.names.tree.lock().aliases.clone();
        aliases
            .iter()
            .filter(|alias| !listed.contains(&alias.real))
            .for_each(|alias| self.unhide(alias, true));
    }

    fn unhide(&self, alias: &Alias, tell_kernel: bool) {
        {
            let tree = &mut *self.names.tree.lock();
            if tree.aliases.extract_if(.., |known| known.real == alias.real).next().is_none() {
                return;
            }
            for dir in tree.dirs_with_slots(&alias.shown) {
                for (name, slot) in tree.slots_in(&dir) {
                    let path = rebase(&join(&dir, name), &alias.shown, &alias.real);
                    if let Some(Child::Node(node)) = slot {
                        tree.edit(&node).path = Some(path);
                    }
                }
            }
            if let Some(node) = tree.node_at(&alias.shown) {
                tree.edit(node).path = Some(alias.real.clone());
            }
            tree.clear(&alias.shown);
            tree.clear(&alias.real);
        }
        self.mount.peers.set_hidden(&alias.real, false);
        if tell_kernel {
            self.names.invalidate(&alias.shown);
            self.names.invalidate(&alias.real);
        }
    }

    /// To be called before `path` is changed.
    pub async fn claim(&self, path: &str) -> Result<()> {
        loop {
            let is_touched = |alias: &&Alias| {
                is_within(path, &alias.shown) || is_within(path, &alias.real) || is_within(&alias.real, path)
            };
            let Some(alias) = self.names.tree.lock().aliases.iter().find(is_touched).cloned() else {
                return Ok(());
            };
            let _taking_over = match self.mount.options.access {
                Access::Rw => {
                    Some(self.mount.writer()?.take_over(&alias.real).await.map_err(FsError::Fleet)?)
                }
                _ => None,
            };
            // If every rank moved the remains away, one's deletes could hit another's new shards. So with several
            // writers the new checkpoint is saved over the remains.
            let keeps_its_name = self.mount.has_peers() && is_within(path, &alias.real);
            self.unhide(&alias, keeps_its_name);
            while !keeps_its_name && !self.set_aside(&alias).await? {}
        }
    }

    /// Returns false if it must be tried again.
    async fn set_aside(&self, alias: &Alias) -> Result<bool> {
        let (dir, name) = split(&alias.real);
        let parent = self.names.tree.lock().dir_id(dir).ok_or(FsError::Stale)?;
        // Its writer may have come back and stored more before it was shut out.
        let now = Some(Instant::now());
        let (probe, views) = (
            self.names.probe(parent, name, now).await?,
            subtree::survey(&self.names, &alias.real, now).await?,
        );
        subtree::admit(self.mount.writer()?, &self.names, &views)?;
        let tree = &mut *self.names.tree.lock();
        let subtree = match self.names.resolve(tree, &probe) {
            Some(Some(top)) if tree.node_at(&alias.shown).is_none() => {
                subtree::collect(tree, &alias.real, top, &views)
            }
            Some(_) => return Ok(true),
            None => None,
        };
        subtree.map_or(Ok(false), |subtree| {
            subtree::move_to(&self.mount, &self.names, tree, subtree, &alias.shown, None, false)
                .map(|()| true)
        })
    }

    /// As [`Namespace::probe_current`], for a name that is about to be made, removed or renamed.
    pub(super) async fn probe_to_change<'a>(&self, parent: NodeId, name: &'a str) -> Result<Probe<'a>> {
        let path = join(&self.names.tree.lock().path_of(parent)?, name);
        self.claim(&path).await?;
        self.names.probe_current(parent, name).await
    }
}
