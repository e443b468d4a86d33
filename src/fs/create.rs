//! Making files, directories and symlinks.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bytes::Bytes;

use super::attr::node_attr;
use super::lookup::Probe;
use super::node::{Node, NodeState, Owner};
use super::tree::{Child, Use};
use super::{Attr, Fs, FsError, OpenMode, Opened, Result};
use crate::config::MAX_KEY_BYTES;
use crate::index::{Kind, NodeId};
use crate::origin::{HIDDEN_DIR, SYMLINK_SUFFIX};
use crate::path::{join, split};
use crate::write::{Blob, Cause, Place, Then, key_of};

const MOST_NAME_BYTES: usize = 255;

/// Who makes something, and with what mode.
#[derive(Clone, Copy)]
pub struct Creator {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
}

enum Made {
    New(Arc<Node>),
    Present(Child),
}

impl Fs {
    pub async fn create(
        &self,
        parent: NodeId,
        name: &str,
        by: Creator,
        mode: OpenMode,
    ) -> Result<(Attr, Opened)> {
        self.room_for_a_file().await?;
        if mode.append {
            self.find(parent, name, self.horizon().map(|_| Instant::now())).await?;
        }
        let file = self.writer()?.create_file()?;
        match self.make(parent, name, Kind::File, by, None).await? {
            Made::Present(_) if mode.exclusive => Err(FsError::Exists),
            // The kernel's idea that there is no such name was out of date.
            Made::Present(_) => Err(FsError::Stale),
            Made::New(node) => {
                // No one else can know the node yet, so there is no need for its turn.
                self.install(&node, file, 0, mode.append)?;
                let opened = self.add_handle(Use::of(&self.tree, node.id)?, mode, true, None);
                self.end_draft_if_closed(&node);
                Ok((node_attr(&node)?, opened))
            }
        }
    }

    pub async fn make_empty_file(&self, parent: NodeId, name: &str, by: Creator) -> Result<Attr> {
        self.make_closed(parent, name, Kind::File, by, Bytes::new()).await
    }

    pub async fn mkdir(&self, parent: NodeId, name: &str, by: Creator) -> Result<Attr> {
        let attr = self.make_closed(parent, name, Kind::Dir, by, Bytes::new()).await?;
        if self.has_peers() {
            let path = self.tree.lock().path_of(attr.id)?;
            self.writer()?.debts().sync(&path, Then::KeepLease).await?;
        }
        Ok(attr)
    }

    pub async fn symlink(&self, parent: NodeId, name: &str, by: Creator, target: Bytes) -> Result<Attr> {
        let attr =
            self.make_closed(parent, name, Kind::Symlink, Creator { mode: 0o777, ..by }, target).await?;
        let path = self.tree.lock().path_of(attr.id)?;
        self.writer()?.announce(&path).await.map_err(FsError::Fleet)?;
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
        match self.make(parent, name, kind, by, Some(Blob::inline(body))).await? {
            Made::New(node) => node_attr(&node),
            // The name was absent when the kernel looked: ranks are racing to make one directory.
            Made::Present(child) if self.has_peers() && (kind, child.kind()) == (Kind::Dir, Kind::Dir) => {
                self.attr(&child)
            }
            Made::Present(_) => Err(FsError::Exists),
        }
    }

    async fn make(
        &self,
        parent: NodeId,
        name: &str,
        kind: Kind,
        by: Creator,
        blob: Option<Arc<Blob>>,
    ) -> Result<Made> {
        let writer = self.writer()?;
        loop {
            let probe = self.probe_to_change(parent, name).await?;
            let path = probe.path();
            self.check_name(&path, kind)?;
            let tree = &mut *self.tree.lock();
            match self.resolve(tree, &probe) {
                None => continue,
                Some(Some(child)) => return Ok(Made::Present(child)),
                Some(None) => {}
            }
            writer.admit(1, false)?;
            let within = tree.touch(&probe.dir).state.lock().owner;
            let now = if kind == Kind::Dir { tree.times.tick(&path) } else { SystemTime::now() };
            let mut state =
                NodeState { blob, ..NodeState::new(&path, now, self.owner_for(by, kind, within)) };
            (state.made_at, state.has_marker) = ((kind == Kind::Dir).then(Instant::now), true);
            state.site = tree.site(&path, true);
            writer.change(|change| state.publish(change, kind, Place::Now, Cause::Written));
            let node = tree.add(kind, state);
            tree.place(&path, node.clone());
            writer.check_journal()?;
            return Ok(Made::New(node));
        }
    }

    fn owner_for(&self, by: Creator, kind: Kind, within: Owner) -> Owner {
        const SET_GID: u16 = libc::S_ISGID as u16;
        match within.mode & SET_GID {
            _ if !self.options.allow_other => {
                Owner { mode: by.mode, ..Owner::by_default(&self.options, kind) }
            }
            0 => Owner { uid: by.uid, gid: by.gid, mode: by.mode },
            _ => Owner {
                uid: by.uid,
                gid: within.gid,
                mode: by.mode | if kind == Kind::Dir { SET_GID } else { 0 },
            },
        }
    }

    /// As [`Self::probe`], for a name that is about to be made, removed or renamed.
    pub(super) async fn probe_to_change<'a>(&self, parent: NodeId, name: &'a str) -> Result<Probe<'a>> {
        let path = join(&self.tree.lock().path_of(parent)?, name);
        self.claim(&path).await?;
        self.probe(parent, name, self.horizon()).await
    }

    /// Refuses now what the store would refuse, or the index hide, later.
    pub(super) fn check_name(&self, path: &str, kind: Kind) -> Result<()> {
        let name = split(path).1;
        if name.len() > MOST_NAME_BYTES
            || self.location.prefix.len() + key_of(path, kind).len() > MAX_KEY_BYTES
        {
            return Err(FsError::NameTooLong);
        }
        if name == HIDDEN_DIR || name.ends_with(SYMLINK_SUFFIX) { Err(FsError::Reserved) } else { Ok(()) }
    }
}
