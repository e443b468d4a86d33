//! Giving a writer a draft.
//!
//! A closed version never changes. A writer gets a draft: an empty spool file, a copy, or, as long as it only
//! appends, the closed version's own file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::node::{Draft, Node, NodeState};
use super::{Fs, FsError, Result};
use crate::index::NodeId;
use crate::write::{Blob, Source, SpoolFile};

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

impl Fs {
    /// Returns a draft in which all from `from` on may change, and which has the first `keep` bytes.
    /// The caller has the node's turn.
    pub(super) async fn make_writable(
        &self,
        node: &Arc<Node>,
        from: u64,
        keep: u64,
    ) -> Result<Arc<SpoolFile>> {
        let writer = self.writer()?;
        let path = node.state.lock().path.clone();
        if let Some(path) = &path {
            self.claim(path).await?;
        }
        loop {
            let step = next_step(&node.state.lock(), from, keep)?;
            if !matches!(step, Step::Done) {
                writer.admit(1, keep == 0)?;
            }
            match step {
                Step::Done => {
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

    pub(super) async fn copy(&self, from: Arc<File>, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        let to = to.clone();
        Ok(self.writer()?.blocking(move || to.fill_from(&from, len)).await?)
    }

    async fn download(&self, id: NodeId, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        for offset in (0..len).step_by(DOWNLOAD_STEP) {
            let (bytes, to) =
                (self.read(id, offset, DOWNLOAD_STEP.min((len - offset) as usize)).await?, to.clone());
            self.writer()?.blocking(move || to.open_to_write()?.write_all_at(&bytes, offset)).await?;
        }
        to.count(len);
        Ok(())
    }

    /// Makes `file` the node's draft. `is_edit` counts only if it had none.
    pub(super) fn install(
        &self,
        node: &Arc<Node>,
        file: Arc<SpoolFile>,
        floor: u64,
        is_edit: bool,
    ) -> Result<()> {
        let tree = &mut *self.tree.lock();
        tree.enlist(node)?;
        let state = &mut *node.state.lock();
        let overwrites = state.published.is_some();
        state.site = state.path.as_ref().map(|path| tree.site(path, !overwrites)).unwrap_or_default();
        self.writer()?.change(|change| match (&state.draft, &state.path) {
            (Some(draft), _) => change.move_draft(draft.file.id, file.id),
            (None, Some(path)) => change.draft(file.id, path, state.site, overwrites),
            (None, None) => {}
        });
        match &mut state.draft {
            Some(draft) => (draft.file, draft.floor) = (file, floor),
            None => state.draft = Some(Draft { is_edit, ..Draft::new(file, floor) }),
        }
        self.drafts.lock().insert(node.id, node.clone());
        Ok(())
    }

    /// The kernel binds an inode to one backing file for as long as it is open. So the name goes to a new
    /// node, which the kernel finds when it retries, and the readers keep the version that they opened.
    fn supersede(&self, old: &Arc<Node>) -> FsError {
        let tree = &mut *self.tree.lock();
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
