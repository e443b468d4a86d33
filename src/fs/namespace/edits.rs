//! Making, removing and renaming files, directories and symlinks.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bytes::Bytes;

use super::attributes::Event;
use super::freshness::Freshness;
use super::incomplete::Incomplete;
use super::lock::Use;
use super::subtree::{Views, folder_marker, keep_dir};
use super::tree::{Child, Tree};
use super::{Namespace, View, subtree};
use crate::config::MAX_KEY_BYTES;
use crate::fs::attr::{Attr, node_attr};
use crate::fs::mounted::Mounted;
use crate::fs::node::{Node, NodeState, Owner};
use crate::fs::{CallId, FsError, Result};
use crate::index::{Kind, NodeId};
use crate::origin::{HIDDEN_DIR, SYMLINK_SUFFIX};
use crate::path::{is_within, join, rebase, split};
use crate::write::{Blob, Cause, Place, Then, key_of};

const MOST_NAME_BYTES: usize = 255;

/// Who makes something, with what mode, and by which call.
#[derive(Clone, Copy)]
pub struct Creator {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
    pub call: CallId,
}

/// What something new begins with.
pub enum Start {
    /// Nothing: it is a file that is about to be written.
    Empty,
    Closed(Arc<Blob>),
    /// A copy of another, with its owner, its mtime, and whether that was set.
    Link(Arc<Blob>, Owner, SystemTime, bool),
}

pub enum Made {
    New(Arc<Node>),
    Present(Child),
}

pub struct Edits {
    mount: Arc<Mounted>,
    fresh: Arc<Freshness>,
    names: Arc<Namespace>,
    incomplete: Arc<Incomplete>,
}

impl Edits {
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
        })
    }

    pub async fn make_empty_file(&self, parent: NodeId, name: &str, by: Creator) -> Result<Attr> {
        self.make_closed(parent, name, Kind::File, by, Bytes::new()).await
    }

    pub async fn mkdir(&self, parent: NodeId, name: &str, by: Creator) -> Result<Attr> {
        let attr = self.make_closed(parent, name, Kind::Dir, by, Bytes::new()).await?;
        if self.mount.has_peers() {
            let path = self.names.tree.lock().path_of(attr.id)?;
            self.mount.writer()?.debts().sync(&path, Then::KeepLease).await?;
        }
        Ok(attr)
    }

    pub async fn symlink(&self, parent: NodeId, name: &str, by: Creator, target: Bytes) -> Result<Attr> {
        let attr =
            self.make_closed(parent, name, Kind::Symlink, Creator { mode: 0o777, ..by }, target).await?;
        let path = self.names.tree.lock().path_of(attr.id)?;
        self.mount.writer()?.announce(&path).await.map_err(FsError::Fleet)?;
        Ok(attr)
    }

    async fn make_closed(
        &self,
        parent: NodeId,
        name: &str,
        kind: Kind,
        by: Creator,
        body: Bytes,
    ) -> Result<Attr> {
        match self.make(parent, name, kind, by, Start::Closed(Blob::inline(body))).await? {
            Made::New(node) => {
                self.mount.writer()?.journalled()?;
                node_attr(&node)
            }
            // The name was absent when the kernel looked: ranks are racing to make one directory.
            Made::Present(child)
                if self.mount.has_peers() && (kind, child.kind()) == (Kind::Dir, Kind::Dir) =>
            {
                self.names.attr(&child)
            }
            Made::Present(_) => Err(FsError::Exists),
        }
    }

    pub async fn make(
        &self,
        parent: NodeId,
        name: &str,
        kind: Kind,
        by: Creator,
        start: Start,
    ) -> Result<Made> {
        let writer = self.mount.writer()?;
        let made_before = self.names.tree.lock().done_before(by.call);
        if let Some(id) = made_before {
            return Ok(Made::New(Arc::clone(&*Use::of(&self.names.tree, id)?)));
        }
        loop {
            let probe = self.incomplete.probe_to_change(parent, name).await?;
            let path = probe.path();
            self.check_name(&path, kind)?;
            let admitted = writer.admit(1, false);
            let tree = &mut *self.names.tree.lock();
            match self.names.resolve(tree, &probe) {
                None => continue,
                Some(Some(child)) => return Ok(Made::Present(child)),
                Some(None) => {}
            }
            self.mount.admit_change(&path)?;
            admitted?;
            let within = tree.touch(&probe.dir).state().owner;
            let now = if kind == Kind::Dir { tree.times.tick(&path) } else { SystemTime::now() };
            let mut state = NodeState::new(&path, now, self.owner_for(by, kind, within));
            let (mut cause, mut set_mtime) = (Cause::Written, None);
            match start {
                Start::Empty => {}
                Start::Closed(blob) => state.blob = Some(blob),
                Start::Link(blob, owner, mtime, is_set) => {
                    (state.blob, state.owner, state.mtime) = (Some(blob), owner, mtime);
                    // Programs commit by `link` because it never replaces a file. An edit's upload has the same rule.
                    (cause, set_mtime) = (Cause::Edited, is_set.then_some(mtime));
                }
            }
            (state.made_at, state.has_marker) = ((kind == Kind::Dir).then(Instant::now), true);
            state.site = tree.site(&path, true);
            tree.note_version(kind, &state, set_mtime);
            tree.change(writer, |change| state.publish(change, kind, Place::Now, cause));
            let node = tree.add(kind, state);
            tree.place(&path, node.clone());
            tree.do_once(by.call, node.id);
            return Ok(Made::New(node));
        }
    }

    fn owner_for(&self, by: Creator, kind: Kind, within: Owner) -> Owner {
        const SET_GID: u16 = libc::S_ISGID as u16;
        match within.mode & SET_GID {
            _ if !self.mount.options.allow_other => {
                Owner { mode: by.mode, ..Owner::by_default(&self.mount.options, kind) }
            }
            0 => Owner { uid: by.uid, gid: by.gid, mode: by.mode },
            _ => Owner {
                uid: by.uid,
                gid: within.gid,
                mode: by.mode | if kind == Kind::Dir { SET_GID } else { 0 },
            },
        }
    }

    /// Refuses now what the store would refuse, or the index hide, later.
    fn check_name(&self, path: &str, kind: Kind) -> Result<()> {
        let name = split(path).1;
        if name.len() > MOST_NAME_BYTES
            || self.mount.location.prefix.len() + key_of(path, kind).len() > MAX_KEY_BYTES
        {
            return Err(FsError::NameTooLong);
        }
        if name == HIDDEN_DIR || name.ends_with(SYMLINK_SUFFIX) { Err(FsError::Reserved) } else { Ok(()) }
    }

    pub async fn remove(&self, parent: NodeId, name: &str, is_rmdir: bool, call: CallId) -> Result<()> {
        let writer = self.mount.writer()?;
        while self.names.tree.lock().done_before(call).is_none() {
            let probe = self.incomplete.probe_to_change(parent, name).await?;
            let path = probe.path();
            let view = if is_rmdir { Some(self.view_to_change(&path).await?) } else { None };
            // Finish the upload first. Another node's marker may be waiting for this file, and that node can't tell a
            // cancelled upload from a finished one.
            if self.mount.has_peers() && writer.is_overdue(&path) {
                let _ = writer.debts().sync(&path, Then::KeepLease).await;
            }
            let admitted = writer.admit(3, true);
            let tree = &mut *self.names.tree.lock();
            let Some(child) = self.names.resolve(tree, &probe) else { continue };
            let child = child.ok_or(FsError::NotFound)?;
            self.mount.admit_change(&path)?;
            self.check_removable(tree, &path, child.kind(), view.as_ref())?;
            admitted?;
            let (site, node) = (tree.site(&path, false), tree.node(&path, child));
            tree.keep(node.id);
            tree.times.remove(&path);
            tree.note(&path, Event::Removed);
            let (dir, marker) =
                (tree.touch(&probe.dir), is_rmdir.then(|| folder_marker(&self.mount, &path)).flatten());
            let (dir_state, state) = (&mut *tree.edit(&dir), &mut *tree.edit(&node));
            tree.change(writer, |change| {
                if let Some((kind, blob)) = state.orphan(change) {
                    keep_dir(change, dir_state);
                    change.delete(&path, kind, &blob, site);
                    marker.iter().for_each(|(path, blob)| change.delete(path, Kind::File, blob, site));
                    (state.plain_handles == 0).then(|| change.forget(&blob));
                }
            });
            self.names.vacate(tree, &path, node.kind);
            tree.do_once(call, node.id);
            break;
        }
        Ok(writer.journalled()?)
    }

    /// `view` is given where a directory is expected.
    fn check_removable(&self, tree: &mut Tree, path: &str, kind: Kind, view: Option<&View>) -> Result<()> {
        match (kind, view) {
            (Kind::Dir, None) => Err(FsError::IsADirectory),
            (Kind::Dir, Some(view)) => {
                self.names.reconcile_dir(tree, path, view);
                Namespace::names(tree, path, view).next().map_or(Ok(()), |_| Err(FsError::NotEmpty))
            }
            (_, Some(_)) => Err(FsError::NotADirectory),
            (_, None) => Ok(()),
        }
    }

    /// What is in a directory that is about to be removed or renamed.
    async fn view_to_change(&self, dir: &str) -> Result<View> {
        if !self.mount.has_peers() {
            return self.names.view(dir, self.fresh.horizon()).await;
        }
        self.mount.peers.wait_for(|owed| is_within(owed, dir)).await?;
        self.names.view(dir, Some(Instant::now())).await
    }

    pub async fn rename(
        &self,
        from: (NodeId, &str),
        to: (NodeId, &str),
        may_replace: bool,
        call: CallId,
    ) -> Result<()> {
        let writer = self.mount.writer()?;
        let new_path = loop {
            if self.names.tree.lock().done_before(call).is_some() {
                break join(&self.names.tree.lock().path_of(to.0)?, to.1);
            }
            let (source, target) = (
                self.incomplete.probe_to_change(from.0, from.1).await?,
                self.incomplete.probe_to_change(to.0, to.1).await?,
            );
            let (old_path, new_path) = (source.path(), target.path());
            let Some(child) = self.names.resolve(&mut self.names.tree.lock(), &source) else { continue };
            let is_dir = child.ok_or(FsError::NotFound)?.kind() == Kind::Dir;
            let Some(replaced) = self.names.resolve(&mut self.names.tree.lock(), &target) else { continue };
            let views = if is_dir { self.survey_to_change(&old_path).await? } else { Views::new() };
            let target_view =
                if is_dir && replaced.is_some() { Some(self.view_to_change(&new_path).await?) } else { None };
            let admitted = subtree::admit(writer, &self.names, &views);

            let tree = &mut *self.names.tree.lock();
            let (Some(child), Some(replaced)) =
                (self.names.resolve(tree, &source), self.names.resolve(tree, &target))
            else {
                continue;
            };
            let Some(subtree) = subtree::collect(tree, &old_path, child.ok_or(FsError::NotFound)?, &views)
            else {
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
                let moved = rebase(path, &old_path, &new_path);
                self.check_name(&moved, child.kind())?;
                self.mount.admit_change(path).and_then(|()| self.mount.admit_change(&moved))?;
            }
            admitted?;
            if let (Some(watches), Some((_, top))) = (self.fresh.watches(), subtree.first()) {
                watches.renamed(top.id(), to.0, to.1);
            }
            subtree::move_to(&self.mount, &self.names, tree, subtree, &new_path, replaced, true)?;
            tree.do_once(call, to.0);
            break new_path;
        };
        writer.journalled()?;
        writer.announce(&new_path).await.map_err(FsError::Fleet)
    }

    async fn survey_to_change(&self, dir: &str) -> Result<Views> {
        if !self.mount.has_peers() {
            return subtree::survey(&self.names, dir, self.fresh.horizon()).await;
        }
        self.mount.peers.wait_for(|owed| is_within(owed, dir)).await?;
        if let Some(lost) =
            self.mount.peers.lost().iter().find(|lost| lost.dirs.iter().any(|it| is_within(it, dir)))
        {
            return Err(FsError::Fleet(format!(
                "cannot rename {dir}: {} stopped while it owed files there",
                lost.host
            )));
        }
        subtree::survey(&self.names, dir, Some(Instant::now())).await
    }
}
