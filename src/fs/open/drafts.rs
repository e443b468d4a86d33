//! Giving a writer a draft, and publishing it once it is closed.
//!
//! A closed version never changes. A writer gets a draft: an empty spool file, a copy, or, as long as it only
//! appends, the closed version's own file.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::HandleId;
use super::reads::{Reads, Whereabouts};
use crate::fs::attr::node_attr;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::Namespace;
use crate::fs::namespace::incomplete::Incomplete;
use crate::fs::namespace::tree::Tree;
use crate::fs::node::{Draft, Node, NodeState};
use crate::fs::{FsError, Result};
use crate::index::{Kind, NodeId};
use crate::write::{Blob, Cause, Remains, SpoolFile, taken_bytes};

/// S3's limit for one object.
const MOST_BYTES: u64 = 5 << 40;
const DOWNLOAD_STEP: usize = 4 << 20;

/// How to get a draft that may be changed.
enum Step {
    Done,
    /// Write on at the end of this closed file.
    Share(Arc<SpoolFile>),
    Copy(u64),
    HandOver(Arc<SpoolFile>, u64),
    Supersede,
}

pub struct Drafts {
    mount: Arc<Mounted>,
    names: Arc<Namespace>,
    incomplete: Arc<Incomplete>,
    reads: Arc<Reads>,
    /// Those that have a draft.
    nodes: Mutex<HashMap<NodeId, Arc<Node>>>,
}

impl Drafts {
    pub fn new(
        mount: &Arc<Mounted>,
        names: &Arc<Namespace>,
        incomplete: &Arc<Incomplete>,
        reads: &Arc<Reads>,
    ) -> Arc<Self> {
        Arc::new(Self {
            mount: mount.clone(),
            names: names.clone(),
            incomplete: incomplete.clone(),
            reads: reads.clone(),
            nodes: Mutex::default(),
        })
    }

    /// Takes in the nodes that have the last server's drafts, once their handles are counted.
    pub fn resume(&self, nodes: Vec<Arc<Node>>, remains: &mut Remains) -> Result<()> {
        for node in nodes {
            let (_turn, writer) = (node.turn.try_lock(), self.mount.writer()?);
            self.nodes.lock().insert(node.id, node.clone());
            let (file, successor, is_mappable) = {
                let tree = self.names.tree.lock();
                let state = node.state();
                let Some(draft) = &state.draft else { continue };
                tree.change(writer, |change| {
                    change.situate(draft.file.id, state.site, state.published.is_some())
                });
                (draft.file.clone(), draft.successor, draft.is_mappable)
            };
            if let Some(successor) = successor.map(|id| remains.file(id)).transpose()?
                && file.was_handed_to(&successor)
            {
                self.install(&node, successor, 0, false)?;
            }
            // Other drafts without a writer stay open: the kernel may resend the call that opens them.
            is_mappable.then(|| self.end_draft_if_closed(&node));
        }
        Ok(())
    }

    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.nodes.lock().values().cloned().collect()
    }

    pub fn forget(&self, id: NodeId) {
        let node = self.nodes.lock().get(&id).cloned();
        node.iter().for_each(|node| self.unmapped(node));
    }

    /// Returns a draft in which all from `from` on may change, and which has the first `keep` bytes.
    /// The caller has the node's turn.
    pub async fn make_writable(&self, node: &Arc<Node>, from: u64, keep: u64) -> Result<Arc<SpoolFile>> {
        let writer = self.mount.writer()?;
        let path = node.state().path.clone();
        if let Some(path) = &path {
            self.incomplete.claim(path).await?;
        }
        loop {
            let step = next_step(&node.state(), from, keep)?;
            if !matches!(step, Step::Done) {
                writer.admit(1, keep == 0)?;
            }
            match step {
                Step::Done => {
                    // Recovery must know of the draft before its file changes.
                    writer.flush();
                    return node.state().draft.as_ref().map(|it| it.file.clone()).ok_or(FsError::Stale);
                }
                Step::Supersede => return Err(self.supersede(node)),
                Step::Share(file) => self.install(node, file.clone(), file.look()?.0.len, true)?,
                Step::HandOver(file, floor) => {
                    writer.room().wait_for(taken_bytes(&file.open_to_read()?.metadata()?).min(floor)).await?;
                    // This runs inline: if the call were abandoned at an await here, the node would be left with the
                    // copy.
                    let file =
                        file.hand_over(floor, |id| self.edit_draft(node, |it| it.successor = Some(id)))?;
                    self.install(node, file, 0, keep > 0)?;
                }
                Step::Copy(len) => self.install(node, self.copy_of(node.id, len).await?, 0, keep > 0)?,
            }
        }
    }

    /// A new spool file with the first `len` bytes of a file. The caller has its node's turn.
    pub async fn copy_of(&self, id: NodeId, len: u64) -> Result<Arc<SpoolFile>> {
        let writer = self.mount.writer()?;
        let local = match (len > 0).then(|| self.reads.whereabouts(id)).transpose()? {
            Some(Whereabouts::Local(file, _)) => Some(file),
            _ => None,
        };
        let taken = local.as_ref().map(|file| file.metadata()).transpose()?.as_ref().map(taken_bytes);
        writer.room().wait_for(taken.unwrap_or(len).min(len)).await?;
        let copy = writer.create_file()?;
        match local {
            Some(from) => self.copy(from, &copy, len).await?,
            None => self.download(id, &copy, len).await?,
        }
        Ok(copy)
    }

    pub async fn copy(&self, from: Arc<File>, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        let to = to.clone();
        Ok(self.mount.writer()?.blocking(move || to.fill_from(&from, len)).await?)
    }

    async fn download(&self, id: NodeId, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        for offset in (0..len).step_by(DOWNLOAD_STEP) {
            let (bytes, to) =
                (self.reads.read(id, offset, DOWNLOAD_STEP.min((len - offset) as usize)).await?, to.clone());
            self.mount.writer()?.blocking(move || to.write(&bytes, offset)).await?;
        }
        Ok(())
    }

    /// Makes `file` the node's draft. `is_edit` counts only if it had none. The caller has the node's turn.
    pub fn install(&self, node: &Arc<Node>, file: Arc<SpoolFile>, floor: u64, is_edit: bool) -> Result<()> {
        debug_assert!(node.turn.try_lock().is_err(), "a draft was begun without its node's turn");
        let tree = &mut *self.names.tree.lock();
        tree.enlist(node)?;
        let state = &mut *tree.edit(node);
        let overwrites = state.published.is_some();
        state.site = state.path.as_ref().map(|path| tree.site(path, !overwrites)).unwrap_or_default();
        if state.draft.is_none() {
            tree.note_version(node.kind, state, None);
        }
        tree.change(self.mount.writer()?, |change| match (&state.draft, &state.path) {
            (Some(draft), _) => change.move_draft(draft.file.id, file.id),
            (None, Some(path)) => change.draft(file.id, path, state.site, overwrites),
            (None, None) => {}
        });
        match &mut state.draft {
            Some(draft) => {
                if draft.successor.take() == Some(file.id) {
                    state.backed.iter_mut().for_each(|backed| backed.file = Some(file.clone()));
                }
                (draft.file, draft.floor) = (file, floor);
            }
            None => state.draft = Some(Draft { is_edit, ..Draft::new(file, floor) }),
        }
        self.nodes.lock().insert(node.id, node.clone());
        Ok(())
    }

    fn edit_draft(&self, node: &Node, change: impl FnOnce(&mut Draft)) {
        let tree = self.names.tree.lock();
        tree.edit(node).draft.as_mut().map(change);
    }

    /// For a reader that a server of state version 1 has passed through to a file of the cache, which must not change.
    /// The kernel binds an inode to one backing file for as long as it is open. So the name goes to a new
    /// node, which the kernel finds when it retries, and the readers keep the version that they opened.
    fn supersede(&self, old: &Arc<Node>) -> FsError {
        let tree = &mut *self.names.tree.lock();
        if tree.enlist(old).is_ok() {
            let state = &mut *tree.edit(old);
            if let Some(path) = state.path.take() {
                let (blob, published) = (state.blob.clone(), state.published.take());
                let node = tree.add(
                    old.kind,
                    NodeState { blob, published, ..NodeState::new(&path, state.mtime, state.owner) },
                );
                tree.place(&path, node);
            }
        }
        FsError::Stale
    }

    pub fn write_draft(
        &self,
        node: &Node,
        file: &SpoolFile,
        offset: u64,
        data: &[u8],
        by: Option<HandleId>,
    ) -> io::Result<()> {
        file.write(data, offset)?;
        if !node.mark_dirty() {
            return Ok(());
        }
        let tree = self.names.tree.lock();
        let state = &mut *tree.edit(node);
        match (by, &self.mount.writer) {
            // A write proves that its handle is still open, even if it was flushed.
            (Some(id), _) => self.unflush(&tree, state, id),
            // The end of a mapping writes its pages back, and the release follows with no flush of its own.
            (None, Some(writer)) if !state.flushed.is_empty() => {
                tree.change(writer, |change| change.flush(file.id))
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// The caller has the node's turn, and ends the draft if there is no writer.
    pub async fn truncate(&self, node: &Arc<Node>, size: u64) -> Result<()> {
        end_of(size, 0)?;
        let len = node_attr(node)?.size;
        if size == len && size > 0 {
            return Ok(());
        }
        let file = self.make_writable(node, size.min(len), size).await?;
        file.open_to_write()?.set_len(size)?;
        file.look()?;
        self.edit_draft(node, |draft| (draft.is_dirty, draft.is_edit) = (true, draft.is_edit && size > 0));
        Ok(())
    }

    /// Forgets a handle's flush, because it has proved to be open or was released. If the remaining writers are all
    /// open, later commits stop waiting for the file.
    pub fn unflush(&self, tree: &Tree, state: &mut NodeState, id: HandleId) {
        let was_flushed = state.flushed.extract_if(.., |flushed| *flushed == id).count() > 0;
        if let (Some(draft), Some(writer)) = (&state.draft, &self.mount.writer)
            && was_flushed
            && state.flushed.is_empty()
            && state.writers > 0
        {
            tree.change(writer, |change| change.reopen(draft.file.id));
        }
    }

    /// The kernel has forgotten the node. On a drive where mappings can't be detected, this shows that they have
    /// ended.
    pub fn unmapped(&self, node: &Node) {
        let tree = self.names.tree.lock();
        let state = &mut *tree.edit(node);
        if state.writers == 0 && self.mount.writer.as_ref().is_some_and(|writer| !writer.shows_mappings()) {
            state.draft.iter_mut().for_each(|draft| draft.is_mappable = false);
        }
    }

    /// Publishes the draft unless it has a writer. Returns whether only a mapping is in the way.
    /// The caller has the node's turn.
    pub fn end_draft_if_closed(&self, node: &Node) -> bool {
        let may_be_closed = matches!(*node.state(), NodeState { draft: Some(_), writers: 0, .. });
        may_be_closed && self.end_draft_in(&self.names.tree.lock(), node)
    }

    /// The same, under the tree's lock.
    pub fn end_draft_in(&self, tree: &Tree, node: &Node) -> bool {
        let state = &mut *tree.edit(node);
        let (Some(draft), Some(writer), 0) = (&state.draft, &self.mount.writer, state.writers) else {
            return false;
        };
        if draft.is_mappable && (!writer.shows_mappings() || draft.file.has_writer()) {
            tree.change(writer, |change| change.mapped(draft.file.id));
            return true;
        }
        let (stamp, mtime) = match draft.file.look() {
            Ok(found) => found,
            Err(error) => {
                tracing::error!("the spool file of {:?} is gone: {error}", state.path);
                return false;
            }
        };
        let Some(draft) = state.draft.take() else { return false };
        state.mtime = mtime;
        state.ctime = crate::fs::attr::shown_ctime(state.ctime, mtime);
        writer.room().saw(stamp.len);
        tree.change(writer, |change| {
            if draft.is_dirty {
                state.blob = Some(change.closed_version(draft.file.clone(), stamp));
            }
            let place = change.end_draft(draft.file.id);
            // If its last snapshot is still owed, publish it again even if unchanged: commits wait for closed files,
            // and not for snapshots.
            if draft.is_dirty
                || state.path.as_ref().is_some_and(|path| change.owed_since(path, Kind::File).is_some())
            {
                state.publish(
                    change,
                    Kind::File,
                    place,
                    if draft.is_edit { Cause::Edited } else { Cause::Written },
                );
            }
        });
        self.nodes.lock().remove(&node.id);
        node.draft_ended.notify_waiters();
        false
    }
}

pub fn end_of(offset: u64, len: u64) -> Result<u64> {
    offset.checked_add(len).filter(|&end| end <= MOST_BYTES).ok_or(FsError::TooLarge)
}

fn next_step(state: &NodeState, from: u64, keep: u64) -> io::Result<Step> {
    let len = state.closed_len();
    Ok(match (&state.draft, &state.backed) {
        (Some(draft), _) if from >= draft.floor => Step::Done,
        (Some(draft), backed) if draft.is_direct || backed.is_some() => {
            Step::HandOver(draft.file.clone(), draft.floor)
        }
        (Some(draft), _) => Step::Copy(draft.file.look()?.0.len.min(keep)),
        (None, Some(backed)) => match &backed.file {
            Some(file) => Step::Share(file.clone()),
            None => Step::Supersede,
        },
        (None, None) => {
            match state.blob.as_deref().and_then(Blob::spool_file).filter(|_| from >= len && len > 0) {
                Some(file) if file.look()?.0.len == len => Step::Share(file),
                _ => Step::Copy(len.min(keep)),
            }
        }
    })
}
