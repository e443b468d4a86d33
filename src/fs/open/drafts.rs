//! Giving a writer a draft, and publishing it once it is closed.
//!
//! A closed version never changes. A writer gets a draft: an empty spool file, a copy, or, as long as it only
//! appends, the closed version's own file.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::HandleId;
use super::reads::Reads;
use crate::fs::attr::node_attr;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::Namespace;
use crate::fs::namespace::incomplete::Incomplete;
use crate::fs::node::{Draft, Node, NodeState};
use crate::fs::{FsError, Result};
use crate::index::{Kind, NodeId};
use crate::write::{Blob, Cause, Source, SpoolFile};

/// S3's limit for one object.
const MOST_BYTES: u64 = 5 << 40;
/// To change a larger file under passthrough readers, we leave them the old node rather than copy it.
const MOST_BYTES_TO_HAND_OVER: u64 = 16 << 20;
const DOWNLOAD_STEP: usize = 4 << 20;

/// What it takes to get a draft that may be changed.
enum Step {
    Done,
    /// Write on at the end of this closed file.
    Share(Arc<SpoolFile>),
    Copy(Option<Source>, u64),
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
        let path = node.state.lock().path.clone();
        if let Some(path) = &path {
            self.incomplete.claim(path).await?;
        }
        loop {
            let step = next_step(&node.state.lock(), from, keep)?;
            if !matches!(step, Step::Done) {
                writer.admit(1, keep == 0)?;
            }
            match step {
                Step::Done => {
                    // Recovery must know of the draft before its file changes.
                    writer.flush();
                    return node.state.lock().draft.as_ref().map(|it| it.file.clone()).ok_or(FsError::Stale);
                }
                Step::Supersede => return Err(self.supersede(node)),
                Step::Share(file) => self.install(node, file.clone(), file.look()?.0.len, true)?,
                Step::HandOver(file, floor) => {
                    writer.room().wait_for(floor).await?;
                    // Not off-thread: were this call abandoned halfway, the node would be left with the copy.
                    let file = file.hand_over(floor)?;
                    node.state.lock().backed.iter_mut().for_each(|backed| backed.file = Some(file.clone()));
                    self.install(node, file, 0, keep > 0)?;
                }
                Step::Copy(source, len) => {
                    writer.room().wait_for(len).await?;
                    let file = writer.create_file()?;
                    match source.filter(|_| len > 0) {
                        None => {}
                        Some(Source::Local(from, _)) => self.copy(from, &file, len).await?,
                        Some(_) => self.download(node.id, &file, len).await?,
                    }
                    self.install(node, file, 0, keep > 0)?;
                }
            }
        }
    }

    pub async fn copy(&self, from: Arc<File>, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        let to = to.clone();
        Ok(self.mount.writer()?.blocking(move || to.fill_from(&from, len)).await?)
    }

    async fn download(&self, id: NodeId, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        for offset in (0..len).step_by(DOWNLOAD_STEP) {
            let (bytes, to) =
                (self.reads.read(id, offset, DOWNLOAD_STEP.min((len - offset) as usize)).await?, to.clone());
            self.mount.writer()?.blocking(move || to.open_to_write()?.write_all_at(&bytes, offset)).await?;
        }
        to.count(len);
        Ok(())
    }

    /// Makes `file` the node's draft. `is_edit` counts only if it had none. The caller has the node's turn.
    pub fn install(&self, node: &Arc<Node>, file: Arc<SpoolFile>, floor: u64, is_edit: bool) -> Result<()> {
        debug_assert!(node.turn.try_lock().is_err(), "a draft was begun without its node's turn");
        let tree = &mut *self.names.tree.lock();
        tree.enlist(node)?;
        let state = &mut *node.state.lock();
        let overwrites = state.published.is_some();
        state.site = state.path.as_ref().map(|path| tree.site(path, !overwrites)).unwrap_or_default();
        self.mount.writer()?.change(|change| match (&state.draft, &state.path) {
            (Some(draft), _) => change.move_draft(draft.file.id, file.id),
            (None, Some(path)) => change.draft(file.id, path, state.site, overwrites),
            (None, None) => {}
        });
        match &mut state.draft {
            Some(draft) => (draft.file, draft.floor) = (file, floor),
            None => state.draft = Some(Draft { is_edit, ..Draft::new(file, floor) }),
        }
        self.nodes.lock().insert(node.id, node.clone());
        Ok(())
    }

    /// The kernel binds an inode to one backing file for as long as it is open. So the name goes to a new
    /// node, which the kernel finds when it retries, and the readers keep the version that they opened.
    fn supersede(&self, old: &Arc<Node>) -> FsError {
        let tree = &mut *self.names.tree.lock();
        if tree.enlist(old).is_ok() {
            let state = &mut *old.state.lock();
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
        file.open_to_write()?.write_all_at(data, offset)?;
        file.count(file.counted_bytes().max(offset + data.len() as u64));
        let state = &mut *node.state.lock();
        state.draft.iter_mut().for_each(|draft| draft.is_dirty = true);
        match (by, &self.mount.writer) {
            // A handle that writes was not closed, whatever flushed it.
            (Some(id), _) => self.unflush(state, id),
            // The end of a mapping writes its pages back, and the release follows with no flush of its own.
            (None, Some(writer)) if !state.flushed.is_empty() => {
                writer.change(|change| change.flush(file.id))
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
        if self.mount.options.spool_size.is_some() {
            self.mount.writer()?.room().wait_for(size.saturating_sub(len)).await?;
        }
        let file = self.make_writable(node, size.min(len), size).await?;
        file.open_to_write()?.set_len(size)?;
        file.count(size);
        node.state
            .lock()
            .draft
            .iter_mut()
            .for_each(|draft| (draft.is_dirty, draft.is_edit) = (true, draft.is_edit && size > 0));
        Ok(())
    }

    /// The handle has proved to be open, or is gone. If only open ones are left, the file holds nothing back.
    pub fn unflush(&self, state: &mut NodeState, id: HandleId) {
        let was_flushed = state.flushed.extract_if(.., |flushed| *flushed == id).count() > 0;
        if let (Some(draft), Some(writer)) = (&state.draft, &self.mount.writer)
            && was_flushed
            && state.flushed.is_empty()
            && state.writers > 0
        {
            writer.change(|change| change.reopen(draft.file.id));
        }
    }

    /// The kernel has let go of the node. On a drive that doesn't show mappings, that is the sign of their end.
    pub fn unmapped(&self, node: &Node) {
        let state = &mut *node.state.lock();
        if state.writers == 0 && self.mount.writer.as_ref().is_some_and(|writer| !writer.shows_mappings()) {
            state.draft.iter_mut().for_each(|draft| draft.is_mappable = false);
        }
    }

    /// Publishes the draft unless it has a writer. Returns whether only a mapping is in the way.
    /// The caller has the node's turn.
    pub fn end_draft_if_closed(&self, node: &Node) -> bool {
        let state = &mut *node.state.lock();
        let (Some(draft), Some(writer), 0) = (&state.draft, &self.mount.writer, state.writers) else {
            return false;
        };
        if draft.is_mappable && (!writer.shows_mappings() || draft.file.has_writer()) {
            writer.change(|change| change.mapped(draft.file.id));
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
        state.ctime = state.ctime.max(mtime.min(std::time::SystemTime::now()));
        writer.room().saw(stamp.len);
        writer.change(|change| {
            if draft.is_dirty {
                state.blob = Some(change.closed_version(draft.file.clone(), stamp));
            }
            let place = change.end_draft(draft.file.id);
            // An unchanged snapshot that is still owed must now be waited for like any closed file.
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
        (Some(draft), _) => {
            let len = draft.file.look()?.0.len.min(keep);
            Step::Copy(Some(Source::Local(draft.file.open_to_read()?, len)), len)
        }
        (None, Some(backed)) => match &backed.file {
            Some(file) if from >= len || len <= MOST_BYTES_TO_HAND_OVER => Step::Share(file.clone()),
            _ => Step::Supersede,
        },
        (None, None) => {
            match state.blob.as_deref().and_then(Blob::spool_file).filter(|_| from >= len && len > 0) {
                Some(file) if file.look()?.0.len == len => Step::Share(file),
                _ => Step::Copy(
                    state.blob.as_deref().filter(|_| keep > 0).map(Blob::source).transpose()?,
                    len.min(keep),
                ),
            }
        }
    })
}
