//! `unlink` and `rmdir`.

use std::time::Instant;

use super::node::NodeState;
use super::readdir::View;
use super::tree::Tree;
use super::{Fs, FsError, Result};
use crate::index::{Kind, NodeId};
use crate::path::{is_within, split};
use crate::write::{Change, Then};

impl Fs {
    pub async fn remove(&self, parent: NodeId, name: &str, is_rmdir: bool) -> Result<()> {
        let writer = self.writer()?;
        loop {
            let probe = self.probe_to_change(parent, name).await?;
            let path = probe.path();
            let view = if is_rmdir { Some(self.view_to_change(&path).await?) } else { None };
            // Another node's marker may be counting on this file, and can't tell a cancelled upload from a
            // finished one.
            if self.has_peers() && writer.is_overdue(&path) {
                let _ = writer.debts().sync(&path, Then::KeepLease).await;
            }
            let tree = &mut *self.tree.lock();
            let Some(child) = self.resolve(tree, &probe) else { continue };
            let child = child.ok_or(FsError::NotFound)?;
            self.check_removable(tree, &path, child.kind(), view.as_ref())?;
            writer.admit(2, true)?;
            let (site, node) = (tree.site(&path, false), tree.node(&path, child));
            tree.keep(node.id);
            tree.times.remove(&path);
            let dir = tree.touch(&probe.dir);
            let (dir_state, state) = (&mut *dir.state.lock(), &mut *node.state.lock());
            writer.change(|change| {
                if let Some((kind, blob)) = state.orphan(change) {
                    keep_dir(change, dir_state);
                    change.delete(&path, kind, &blob, site);
                    (state.plain_handles == 0).then(|| change.forget(&blob));
                }
            });
            self.vacate(tree, &path, node.kind);
            return Ok(writer.check_journal()?);
        }
    }

    /// `view` is given where a directory is expected.
    pub(super) fn check_removable(
        &self,
        tree: &mut Tree,
        path: &str,
        kind: Kind,
        view: Option<&View>,
    ) -> Result<()> {
        match (kind, view) {
            (Kind::Dir, None) => Err(FsError::IsADirectory),
            (Kind::Dir, Some(view)) => {
                self.reconcile_dir(tree, path, view);
                Self::names(tree, path, view).next().map_or(Ok(()), |_| Err(FsError::NotEmpty))
            }
            (_, Some(_)) => Err(FsError::NotADirectory),
            (_, None) => Ok(()),
        }
    }

    /// What is in a directory that is about to be removed or renamed.
    pub(super) async fn view_to_change(&self, dir: &str) -> Result<View> {
        if !self.has_peers() {
            return self.view(dir, self.horizon()).await;
        }
        self.peers.wait_for(|owed| is_within(owed, dir)).await?;
        self.view(dir, Some(Instant::now())).await
    }

    /// Ends a name. One that neither the store nor the index has known leaves no trace.
    pub(super) fn vacate(&self, tree: &mut Tree, path: &str, kind: Kind) {
        let (dir, name) = split(path);
        let since = self.horizon();
        let is_unlisted = || {
            self.index
                .dir_at(dir)
                .is_ok_and(|dir| matches!(self.index.try_lookup(dir, name, since), Some(None)))
        };
        let is_unowed = || self.is_settled(tree, path, since);
        let leaves_no_trace = kind != Kind::Dir && is_unowed() && is_unlisted();
        tree.hide(path);
        if leaves_no_trace {
            tree.clear(path);
        }
    }
}

/// Without a marker a directory would vanish from the store with its last file.
pub(super) fn keep_dir(change: &mut Change, dir: &mut NodeState) {
    if let (Some(path), Some(marker), false) = (&dir.path, &dir.blob, dir.has_marker)
        && !path.is_empty()
    {
        change.keep_dir(path, marker);
        dir.has_marker = true;
    }
}
