//! `rename`: atomic in the mount, and in the store a put for each object and then a delete.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::node::Node;
use super::readdir::View;
use super::remove::keep_dir;
use super::tree::{Child, Tree};
use super::{Fs, FsError, Result};
use crate::index::{Kind, NodeId};
use crate::path::{is_within, join, rebase, split};
use crate::write::{Cause, Place};

/// What the store has in each directory of a subtree.
pub(super) type Views = HashMap<String, View>;

/// Everything at and below one path, each directory before its contents.
pub(super) type Subtree = Vec<(String, Child)>;

impl Fs {
    pub async fn rename(&self, from: (NodeId, &str), to: (NodeId, &str), may_replace: bool) -> Result<()> {
        let writer = self.writer()?;
        let new_path = loop {
            let (source, target) =
                (self.probe_to_change(from.0, from.1).await?, self.probe_to_change(to.0, to.1).await?);
            let (old_path, new_path) = (source.path(), target.path());
            let Some(child) = self.resolve(&mut self.tree.lock(), &source) else { continue };
            let is_dir = child.ok_or(FsError::NotFound)?.kind() == Kind::Dir;
            let Some(replaced) = self.resolve(&mut self.tree.lock(), &target) else { continue };
            let views = if is_dir { self.survey_to_change(&old_path).await? } else { Views::new() };
            let target_view =
                if is_dir && replaced.is_some() { Some(self.view_to_change(&new_path).await?) } else { None };

            let tree = &mut *self.tree.lock();
            let (Some(child), Some(replaced)) = (self.resolve(tree, &source), self.resolve(tree, &target))
            else {
                continue;
            };
            let Some(subtree) = self.subtree(tree, &old_path, child.ok_or(FsError::NotFound)?, &views) else {
                continue;
            };
            match &replaced {
                Some(_) if !may_replace => return Err(FsError::Exists),
                Some(_) if old_path == new_path => return Ok(()),
                Some(_) if is_dir && target_view.is_none() => continue,
                Some(replaced) => {
                    self.check_removable(tree, &new_path, replaced.kind(), target_view.as_ref())?
                }
                None => {}
            }
            for (path, child) in &subtree {
                self.check_name(&rebase(path, &old_path, &new_path), child.kind())?;
            }
            if let (Some(watches), Some((_, top))) = (self.watches.get(), subtree.first()) {
                watches.renamed(top.id(), to.0, to.1);
            }
            self.move_subtree(tree, subtree, &new_path, replaced, true)?;
            break new_path;
        };
        writer.announce(&new_path).await.map_err(FsError::Fleet)
    }

    async fn survey_to_change(&self, dir: &str) -> Result<Views> {
        if !self.has_peers() {
            return self.survey(dir, self.horizon()).await;
        }
        self.peers.wait_for(|owed| is_within(owed, dir)).await?;
        if let Some(lost) =
            self.peers.lost().iter().find(|lost| lost.dirs.iter().any(|it| is_within(it, dir)))
        {
            return Err(FsError::Fleet(format!(
                "cannot rename {dir}: {} stopped while it owed files there",
                lost.host
            )));
        }
        self.survey(dir, Some(Instant::now())).await
    }

    pub(super) async fn survey(&self, dir: &str, since: Option<Instant>) -> Result<Views> {
        let (mut views, mut level) = (Views::new(), vec![dir.to_owned()]);
        while !level.is_empty() {
            let dirs = level.split_off(level.len().saturating_sub(64));
            let found =
                futures_util::future::try_join_all(dirs.iter().map(|dir| self.view(dir, since))).await?;
            for (dir, view) in dirs.into_iter().zip(found) {
                let tree = &mut *self.tree.lock();
                self.reconcile_dir(tree, &dir, &view);
                let subdirs = Self::names(tree, &dir, &view).filter(|(_, kind)| *kind == Kind::Dir);
                level.extend(subdirs.map(|(name, _)| join(&dir, name)));
                views.insert(dir, view);
            }
        }
        Ok(views)
    }

    /// `None` if a directory has appeared since the survey.
    pub(super) fn subtree(&self, tree: &mut Tree, path: &str, top: Child, views: &Views) -> Option<Subtree> {
        let mut subtree = vec![(path.to_owned(), top)];
        for next in 0.. {
            let Some((dir, child)) = subtree.get(next).cloned() else { break };
            if child.kind() == Kind::Dir {
                let view = views.get(&dir)?;
                for name in Self::names(tree, &dir, view).map(|(name, _)| name.to_owned()).collect::<Vec<_>>()
                {
                    let path = join(&dir, &name);
                    let child = match tree.slot(&dir, &name).flatten() {
                        Some(child) => child,
                        None => tree.listed(&path, view.value.as_ref()?.find(&name)?),
                    };
                    subtree.push((path, child));
                }
            }
        }
        Some(subtree)
    }

    /// `commits`: a program did this, so a directory counts as renamed into place.
    pub(super) fn move_subtree(
        &self,
        tree: &mut Tree,
        subtree: Subtree,
        to: &str,
        replaced: Option<Child>,
        commits: bool,
    ) -> Result<()> {
        let Some((from, kind)) = subtree.first().map(|(path, child)| (path.clone(), child.kind())) else {
            return Ok(());
        };
        let writer = self.writer()?;
        writer.admit(2 * subtree.len() + 1, false)?;
        let old_sites: Vec<_> = subtree.iter().map(|(path, _)| tree.site(path, false)).collect();
        let replaced = replaced.map(|child| tree.node(to, child));
        replaced.iter().for_each(|node| tree.keep(node.id));
        let (old_dir, new_dir) = (tree.touch(split(&from).0), tree.touch(split(to).0));
        tree.times.rename(&from, to);
        let moves = Self::reslot(tree, subtree, to);
        let is_placed = commits && kind == Kind::Dir;
        let new_sites: Vec<_> = moves.iter().map(|(_, path)| tree.site(path, false)).collect();
        if is_placed {
            tree.mark_placed(to);
        }

        let mut old_dir = (old_dir.id != new_dir.id).then(|| old_dir.state.lock());
        let mut replaced = replaced.as_ref().map(|node| node.state.lock());
        let mut states = Vec::new();
        for (((node, new_path), old_site), new_site) in moves.iter().zip(old_sites).zip(new_sites) {
            let mut state = node.state.lock();
            state.site = new_site;
            states.push((node.kind, new_path, old_site, state));
        }
        // Markers that vouch for each other must arrive in the order in which they were written, and the
        // directory that commits them all comes last.
        states.sort_by_key(|(_, new_path, _, state)| (*new_path == to, state.mtime));
        writer.change(|change| {
            let mut inherited = replaced.as_mut().and_then(|state| state.orphan(change));
            if is_placed {
                change.begin_placing(to);
            }
            let mut deletes = Vec::new();
            for (kind, new_path, old_site, state) in &mut states {
                let Some(old_path) = state.path.replace(new_path.to_string()) else { continue };
                let place = change.owed_since(&old_path, *kind).map_or(Place::Now, Place::Renamed);
                let old = std::mem::replace(&mut state.published, inherited.take_if(|_| *new_path == to));
                let (site, overwrites) = (state.site, state.published.is_some());
                let cause = match () {
                    () if is_placed && *new_path == to => Cause::Placed,
                    // Of a live file that is still open there may only be a snapshot; it stays one.
                    () if state.draft.is_some() && writer.rules().is_live(new_path) => {
                        Cause::Snapshot { is_edit: false }
                    }
                    () => Cause::Written,
                };
                state.publish(change, *kind, place, cause);
                // After that, so that a file which proves to be closed takes the place of its older version.
                if let Some(draft) = &mut state.draft {
                    draft.is_edit = false;
                    change.draft(draft.file.id, new_path, site, overwrites);
                }
                (state.has_marker, state.ctime) = (true, SystemTime::now());
                deletes.extend(old.map(|old| (old_path, old, *old_site)));
            }
            old_dir.iter_mut().filter(|_| !deletes.is_empty()).for_each(|dir| keep_dir(change, dir));
            deletes.iter().for_each(|(path, (kind, blob), site)| change.delete(path, *kind, blob, *site));
        });
        self.vacate(tree, &from, kind);
        Ok(writer.check_journal()?)
    }

    /// Moves the slots, and returns each node with its new path. The nodes' own paths are the caller's to set.
    pub(super) fn reslot(tree: &mut Tree, subtree: Subtree, to: &str) -> Vec<(Arc<Node>, String)> {
        let from = subtree.first().map(|(path, _)| path.clone()).unwrap_or_default();
        let now = Instant::now();
        let one = |(path, child): (String, Child)| {
            let (node, new_path) = (tree.node(&path, child), rebase(&path, &from, to));
            // All that is in it has a slot now.
            node.state.lock().made_at = (node.kind == Kind::Dir).then_some(now);
            tree.hide(&path);
            tree.place(&new_path, node.clone());
            (node, new_path)
        };
        subtree.into_iter().map(one).collect()
    }
}
