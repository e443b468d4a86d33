//! Reading and changing the bytes of files.
//!
//! A closed version never changes. A writer gets a draft: an empty spool file, a copy, or, as long as it only
//! appends, the closed version's own file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use super::node::{Draft, Node, NodeState};
use super::tree::Child;
use super::{Fs, FsError, HandleId, Result};
use crate::config::Consistency;
use crate::index::NodeId;
use crate::read::{ReadError, Target};
use crate::write::{Blob, Source, SpoolFile};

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

impl Fs {
    fn source(&self, id: NodeId) -> Result<Source> {
        match self.child(id)? {
            Child::Listed(_) => {
                Ok(Source::Stored(self.index.object(id).ok_or(FsError::IsADirectory)?, Some(id)))
            }
            Child::Node(node) => {
                let state = node.state.lock();
                Ok(match (&state.draft, &state.blob) {
                    (Some(draft), _) => Source::Local(draft.file.open_to_read()?, draft.file.look()?.0.len),
                    (None, Some(blob)) => blob.source()?,
                    (None, None) => Source::Inline(Bytes::new()),
                })
            }
        }
    }

    /// Passes the bytes to `reply` if they are on this node. Otherwise call [`Self::read`].
    pub fn try_read(&self, id: NodeId, offset: u64, len: usize, reply: impl FnOnce(&[u8])) -> Option<()> {
        match self.source(id).ok()? {
            Source::Stored(object, node) => {
                self.reader.try_read(&Target { object, node }, offset, len, reply)
            }
            Source::Local(file, end) => read_local(&file, end, offset, len).ok().map(|bytes| reply(&bytes)),
            Source::Inline(_) => None,
        }
    }

    /// Short only at the end of the file.
    pub async fn read(&self, id: NodeId, offset: u64, len: usize) -> Result<Bytes> {
        loop {
            let (object, node) = match self.source(id)? {
                Source::Stored(object, node) => (object, node),
                Source::Local(file, end) => return Ok(read_local(&file, end, offset, len)?.into()),
                Source::Inline(bytes) => {
                    let start = bytes.len().min(offset.try_into().unwrap_or(usize::MAX));
                    return Ok(bytes.slice(start..bytes.len().min(start.saturating_add(len))));
                }
            };
            let target = Target { object, node };
            let result = self.reader.read(&target, offset, len).await;
            if let Err(ReadError::Replaced { .. }) = result {
                // Our own rename may have moved the bytes while we were asking for them.
                if !matches!(self.source(id)?, Source::Stored(object, _) if object == target.object) {
                    continue;
                }
                let path = self.tree.lock().path_of(id);
                if let (Ok(path), Consistency::Ttl | Consistency::Open) = (path, self.options.consistency) {
                    self.invalidate(&path);
                }
            }
            return Ok(result?);
        }
    }

    pub async fn readlink(&self, id: NodeId) -> Result<Bytes> {
        self.read(id, 0, libc::PATH_MAX as usize - 1).await
    }

    /// Writes if that takes no waiting. Otherwise call [`Self::write`].
    pub fn try_write(&self, id: HandleId, offset: u64, data: &[u8], by_mapping: bool) -> Option<()> {
        let (handle, ledger) = (self.handle(id).ok()?, self.ledger.as_ref()?);
        let _turn = handle.node.turn.try_lock().ok()?;
        let file =
            handle.node.state.lock().draft.as_ref().filter(|draft| offset >= draft.floor)?.file.clone();
        let growth = end_of(offset, data.len() as u64).ok()?.saturating_sub(file.counted_bytes());
        (growth == 0 || ledger.spool_fill().1 >= growth).then_some(())?;
        self.write_draft(&handle.node, &file, offset, data, (!by_mapping).then_some(id)).ok()
    }

    pub async fn write(&self, id: HandleId, offset: u64, data: Vec<u8>, by_mapping: bool) -> Result<()> {
        let (handle, ledger) = (self.handle(id)?, self.ledger()?);
        let end = end_of(offset, data.len() as u64)?;
        let _turn = handle.node.turn.lock().await;
        let file = self.make_writable(&handle.node, offset, u64::MAX).await?;
        ledger.room_for(end.saturating_sub(file.counted_bytes())).await?;
        let write = || self.write_draft(&handle.node, &file, offset, &data, (!by_mapping).then_some(id));
        // Filling a hole takes room without growing the file, and others share the drive.
        for _ in 0..100 {
            match write() {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    ledger.room_for(data.len() as u64).await?
                }
                result => return Ok(result?),
            }
        }
        Ok(write()?)
    }

    fn write_draft(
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
        // A handle that writes was not closed, whatever flushed it.
        self.unflush(state, |flushed| Some(flushed.handle) == by);
        Ok(())
    }

    /// The caller has the node's turn, and ends the draft if there is no writer.
    pub(super) async fn truncate(&self, node: &Arc<Node>, size: u64) -> Result<()> {
        end_of(size, 0)?;
        let len = super::attr::node_attr(node)?.size;
        if size == len && size > 0 {
            return Ok(());
        }
        if self.options.spool_size.is_some() {
            self.ledger()?.room_for(size.saturating_sub(len)).await?;
        }
        let file = self.make_writable(node, size.min(len), size).await?;
        file.open_to_write()?.set_len(size)?;
        file.count(size);
        node.state.lock().draft.iter_mut().for_each(|draft| draft.is_dirty = true);
        Ok(())
    }

    /// `flags` are those of fallocate(2).
    pub async fn fallocate(&self, id: HandleId, offset: u64, len: u64, flags: i32) -> Result<()> {
        use nix::fcntl::{FallocateFlags, fallocate};
        let (handle, flags) = (self.handle(id)?, FallocateFlags::from_bits_retain(flags));
        let end = end_of(offset, len)?;
        let _turn = handle.node.turn.lock().await;
        let zeroes =
            flags.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE);
        let file = self.make_writable(&handle.node, if zeroes { offset } else { u64::MAX }, u64::MAX).await?;
        if !flags.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE) {
            self.ledger()?.room_for(end.saturating_sub(file.look()?.0.len).min(len)).await?;
        }
        handle.node.state.lock().draft.iter_mut().for_each(|draft| draft.is_dirty = true);
        fallocate(file.open_to_write()?, flags, offset as i64, len as i64).map_err(io::Error::from)?;
        Ok(file.look().map(drop)?)
    }

    /// Returns a draft in which all from `from` on may change, and which has the first `keep` bytes.
    /// The caller has the node's turn.
    pub(super) async fn make_writable(
        &self,
        node: &Arc<Node>,
        from: u64,
        keep: u64,
    ) -> Result<Arc<SpoolFile>> {
        let ledger = self.ledger()?;
        let path = node.state.lock().path.clone();
        if let Some(path) = &path {
            self.claim(path).await?;
        }
        loop {
            let step = next_step(&node.state.lock(), from, keep)?;
            match step {
                Step::Done => {
                    return node.state.lock().draft.as_ref().map(|it| it.file.clone()).ok_or(FsError::Stale);
                }
                Step::Supersede => return Err(self.supersede(node)),
                Step::Share(file) => self.install(node, file.clone(), file.look()?.0.len)?,
                Step::HandOver(file, floor) => {
                    ledger.room_for(floor).await?;
                    // Not off-thread: were this call abandoned halfway, the node would be left with the copy.
                    let file = file.hand_over(floor)?;
                    node.state.lock().backed.iter_mut().for_each(|backed| backed.file = Some(file.clone()));
                    self.install(node, file, 0)?;
                }
                Step::Copy(source, len) => {
                    ledger.room_for(len).await?;
                    let file = ledger.create_file()?;
                    match source.filter(|_| len > 0) {
                        None => {}
                        Some(Source::Local(from, _)) => self.copy(from, &file, len).await?,
                        Some(_) => self.download(node.id, &file, len).await?,
                    }
                    self.install(node, file, 0)?;
                }
            }
        }
    }

    pub(super) async fn copy(&self, from: Arc<File>, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        let to = to.clone();
        Ok(self.ledger()?.blocking(move |_| to.fill_from(&from, len)).await?)
    }

    async fn download(&self, id: NodeId, to: &Arc<SpoolFile>, len: u64) -> Result<()> {
        for offset in (0..len).step_by(DOWNLOAD_STEP) {
            let (bytes, to) =
                (self.read(id, offset, DOWNLOAD_STEP.min((len - offset) as usize)).await?, to.clone());
            self.ledger()?.blocking(move |_| to.open_to_write()?.write_all_at(&bytes, offset)).await?;
        }
        to.count(len);
        Ok(())
    }

    /// Makes `file` the node's draft.
    pub(super) fn install(&self, node: &Arc<Node>, file: Arc<SpoolFile>, floor: u64) -> Result<()> {
        let tree = &mut *self.tree.lock();
        tree.enlist(node)?;
        let state = &mut *node.state.lock();
        self.ledger()?.change(|change| match (&state.draft, &state.path) {
            (Some(draft), _) => change.move_draft(&draft.file, &file),
            (None, Some(path)) => {
                change.draft(&file, path);
                // A mapping is writing a file that was closed.
                if !state.flushed.is_empty() {
                    change.hold(&file);
                }
            }
            (None, None) => {}
        });
        match &mut state.draft {
            Some(draft) => (draft.file, draft.floor) = (file, floor),
            None => state.draft = Some(Draft::new(file, floor)),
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

fn end_of(offset: u64, len: u64) -> Result<u64> {
    offset.checked_add(len).filter(|&end| end <= MOST_BYTES).ok_or(FsError::TooLarge)
}

fn read_local(file: &File, end: u64, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; end.saturating_sub(offset).min(len as u64) as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}
