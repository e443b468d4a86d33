//! Turns keys into directories.
//!
//! Keys may come in any order. A directory stays open until its caller says that no more keys can come
//! for it, so with sorted keys only a few are open at a time. Keys are relative to the top directory.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::commit::{Children, Policy};
use super::error::Result;
use super::listing::Summary;
use super::node::{is_showable, shown_as};
use super::record::encode_file;
use super::tree::{Stamp, Tree};
use super::version::Version;
use super::{Kind, NodeId};
use crate::origin::HIDDEN_DIR;

const LOGGED_KEYS: u32 = 10;

/// Which directories a listing is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The top one alone.
    Shallow,
    Deep,
    /// Those at any depth that have been listed before.
    Known,
}

pub struct Builder {
    tree: Arc<Tree>,
    top: NodeId,
    reach: Reach,
    policy: Policy,
    /// By path, with its closing `/`.
    open: BTreeMap<String, Open>,
    batch: u64,
    logged_keys: u32,
    record: Vec<u8>,
}

struct Open {
    id: NodeId,
    /// `None` if its listing is not wanted.
    children: Option<Children>,
    summary: Summary,
    batch: u64,
}

impl Open {
    fn push(&mut self, batch: u64, child: NodeId, kind: Kind, size: u64) {
        let Some(children) = &mut self.children else { return };
        match children.runs.last_mut() {
            Some(run) if self.batch == batch => run.push(child.slot()),
            _ => children.runs.push(vec![child.slot()]),
        }
        self.batch = batch;
        self.summary.count(kind, size);
    }
}

impl Builder {
    pub fn new(tree: Arc<Tree>, top: NodeId, reach: Reach, policy: Policy) -> Self {
        Self { tree, top, reach, policy, open: BTreeMap::new(), batch: 0, logged_keys: 0, record: Vec::new() }
    }

    /// Forgets the open directories.
    pub fn reset(&mut self) {
        self.open.clear();
    }

    /// The keys that follow may belong anywhere among those before.
    pub fn begin_batch(&mut self) {
        self.batch += 1;
    }

    /// Adds an object, or without a `version` the common prefix that stands for a directory.
    pub fn add(&mut self, key: &str, version: Option<&Version>) -> Result<()> {
        let (path, leaf) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
        if !self.open.contains_key(path) && !self.open_path(path, key)? {
            return Ok(());
        }
        let (Some(version), Some(dir)) = (version, self.open.get_mut(path)) else { return Ok(()) };
        let Some(children) = &mut dir.children else { return Ok(()) };
        if let Some((name, kind)) = shown_as(leaf, version.size) {
            let id = if kind == Kind::Dir {
                // Its keys sort before this one, so it is listed already, or will be when it is entered.
                children.folder_markers.push(self.tree.folder_marker(dir.id, leaf, version)?.slot());
                self.tree.dir(dir.id, name)?
            } else {
                encode_file(&mut self.record, dir.id, kind, name, version)?;
                self.tree.file(dir.id, name, &self.record)?
            };
            dir.push(self.batch, id, kind, version.size);
            return Ok(());
        }
        if leaf.is_empty() {
            children.marker_mtime = Some(version.mtime);
        }
        if !leaf.is_empty() || version.size > 0 {
            self.hide(path, key);
        }
        Ok(())
    }

    /// Opens each directory on `path`. False if one of them can't be shown.
    fn open_path(&mut self, path: &str, key: &str) -> Result<bool> {
        self.open_top()?;
        let mut end = 0;
        for name in path.split_terminator('/') {
            let parent_path = &path[..end];
            end += name.len() + 1;
            if self.open.contains_key(&path[..end]) {
                continue;
            }
            if !is_showable(name) {
                if name != HIDDEN_DIR {
                    self.hide(parent_path, key);
                }
                return Ok(false);
            }
            let Some(parent) = self.open.get_mut(parent_path) else { return Ok(false) };
            let id = self.tree.dir(parent.id, name)?;
            parent.push(self.batch, id, Kind::Dir, 0);
            self.begin(&path[..end], id)?;
        }
        Ok(true)
    }

    fn open_top(&mut self) -> Result<()> {
        if self.open.is_empty() { self.begin("", self.top) } else { Ok(()) }
    }

    fn begin(&mut self, path: &str, id: NodeId) -> Result<()> {
        let is_wanted = match (self.reach, self.policy) {
            (Reach::Shallow, _) => id == self.top,
            (Reach::Known, _) => self.tree.listing(id)?.is_some(),
            (Reach::Deep, Policy::Keep) => self.tree.listing(id)?.is_none(),
            (Reach::Deep, Policy::Renew) => true,
        };
        let open =
            Open { id, children: is_wanted.then(Children::default), summary: Summary::default(), batch: 0 };
        self.open.insert(path.into(), open);
        Ok(())
    }

    fn hide(&mut self, path: &str, key: &str) {
        let Some(Open { id, children: Some(children), .. }) = self.open.get_mut(path) else { return };
        children.hidden += 1;
        // Only a first listing logs, or a `ttl` mount would say the same for weeks.
        if self.logged_keys < LOGGED_KEYS && matches!(self.tree.listing(*id), Ok(None)) {
            self.logged_keys += 1;
            let top = self.tree.nodes.key(self.top).unwrap_or_default();
            tracing::warn!("the key {:?} cannot be shown as a file", top + key);
        }
    }

    /// Commits the open directories for whose paths `is_whole` holds. It must then hold below them too.
    pub fn close(&mut self, stamp: Stamp, is_whole: impl Fn(&str) -> bool) -> Result<()> {
        self.open_top()?;
        let whole: Vec<_> = self.open.extract_if(.., |path, _| is_whole(path)).map(|(_, dir)| dir).collect();
        // Children first, so that whoever sees a directory finds its time and its listing there.
        for dir in whole.into_iter().rev() {
            if let Some(children) = dir.children {
                self.tree.commit(dir.id, children, stamp, self.policy)?;
            }
        }
        Ok(())
    }

    /// What the open directories hold so far.
    pub fn partials(&self) -> impl Iterator<Item = (NodeId, Summary)> {
        self.open.values().map(|dir| (dir.id, dir.summary))
    }
}
