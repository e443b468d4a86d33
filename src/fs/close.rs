//! Deciding when a file is finished: flush, release, fsync, and uploads of files that stay open.
//!
//! FLUSH comes at the close of any copy of a descriptor, a forked child's too, and RELEASE a moment after the
//! last. So a flush only holds back `sync`, markers and deletes. The hold ends with the release, which
//! publishes the file, or with proof that the file is still open.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handle::RELEASE_LAG;
use super::node::{Flushed, Node, NodeState};
use super::{Fs, FsError, HandleId, Result};
use crate::config::Fsync;
use crate::index::{Kind, NodeId};
use crate::write::Blob;

const TICK: Duration = Duration::from_millis(100);
/// A large live file is uploaded less often, so that its uploads average no more than this.
const LIVE_BYTES_PER_SECOND: u64 = 10 << 20;

impl Fs {
    pub async fn flush(&self, id: HandleId) -> Result<()> {
        let (handle, ledger) = (self.handle(id)?, self.ledger()?);
        if !handle.mode.write {
            return Ok(());
        }
        let path = {
            let state = &mut *handle.node.state.lock();
            let (at, mut len) = (Instant::now(), 0);
            if let Some(draft) = &mut state.draft {
                ledger.change(|change| change.hold(&draft.file));
                draft.flushed_at = Some(at);
                len = draft.file.look().map_or(u64::MAX, |(stamp, _)| stamp.len);
            }
            state.flushed.retain(|flushed| flushed.handle != id);
            state.flushed.push(Flushed { handle: id, opener: handle.mode.caller, at, len });
            state.path.clone().filter(|_| state.draft.is_some())
        };
        let Some(path) = path else { return Ok(()) };
        ledger.check_journal()?;
        ledger.announce(&path).await.map_err(FsError::Fleet)
    }

    /// Forgets these flushes. If none is left and a writer is, the file holds nothing back.
    pub(super) fn unflush(&self, state: &mut NodeState, is_over: impl Fn(&Flushed) -> bool) {
        let before = state.flushed.len();
        state.flushed.retain(|flushed| !is_over(flushed));
        if let (Some(draft), Some(ledger)) = (&mut state.draft, &self.ledger)
            && before > 0
            && state.flushed.is_empty()
            && state.writers > 0
        {
            draft.flushed_at = None;
            ledger.change(|change| change.lift_hold(&draft.file));
        }
    }

    pub async fn release(&self, id: HandleId) {
        let Some(handle) = self.handles.lock().remove(&id) else { return };
        let node = &handle.node;
        let turn = node.turn.lock().await;
        {
            let state = &mut *node.state.lock();
            state.writers -= u32::from(handle.mode.write);
            state.plain_handles -= u32::from(!handle.is_backed);
            state.backed.iter_mut().for_each(|backed| backed.handles -= u32::from(handle.is_backed));
            state.backed.take_if(|backed| backed.handles == 0);
            state.need.take_if(|_| state.plain_handles == 0);
            self.unflush(state, |flushed| flushed.handle == id);
        }
        let mut is_mapped = handle.mode.write && self.end_draft_if_closed(node);
        drop(turn);
        // The kernel lets go of the backing file just after it sends the release.
        for pause_ms in [1, 2, 4, 8, 16] {
            if is_mapped {
                tokio::time::sleep(Duration::from_millis(pause_ms)).await;
                let _turn = node.turn.lock().await;
                is_mapped = self.end_draft_if_closed(node);
            }
        }
    }

    /// An unmount can discard releases that were on their way. A handle that was never flushed can only have
    /// been cut off by force; its file stays unpublished.
    pub async fn release_closed_handles(&self) {
        let handles: Vec<_> = self.handles.lock().iter().map(|(&id, handle)| (id, handle.clone())).collect();
        for (id, handle) in handles {
            let is_flushed = handle.node.state.lock().flushed.iter().any(|flushed| flushed.handle == id);
            if is_flushed || !handle.mode.write {
                self.release(id).await;
            }
        }
    }

    /// Publishes the draft unless it has a writer. Returns whether only a mapping is in the way.
    /// The caller has the node's turn.
    pub(super) fn end_draft_if_closed(&self, node: &Node) -> bool {
        let state = &mut *node.state.lock();
        let (Some(draft), Some(ledger), 0) = (&state.draft, &self.ledger, state.writers) else {
            return false;
        };
        if draft.is_mappable && draft.file.has_writer() {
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
        if draft.is_dirty {
            state.blob = Some(Blob::spooled(draft.file.clone(), stamp));
        }
        state.mtime = mtime;
        state.ctime = state.ctime.max(mtime.min(std::time::SystemTime::now()));
        ledger.change(|change| {
            let first = change.end_draft(&draft.file);
            // An unchanged snapshot that is still owed must now be waited for like any closed file.
            if draft.is_dirty
                || state.path.as_ref().is_some_and(|path| change.place_of(path, Kind::File).is_some())
            {
                state.publish(change, Kind::File, first, false);
            }
            state.blob.iter().filter(|_| draft.was_fsynced).for_each(|blob| change.sync_soon(blob));
        });
        self.drafts.lock().remove(&node.id);
        node.draft_ended.notify_waiters();
        false
    }

    /// Publishes a draft as it stands. The caller has the node's turn.
    async fn snapshot_draft(&self, node: &Node, as_closed: bool) -> Result<()> {
        let ledger = self.ledger()?;
        let draft = node.state.lock().draft.as_ref().map(|it| (it.file.clone(), it.is_direct, it.is_dirty));
        let Some((own, is_direct, is_dirty)) = draft.filter(|&(.., is_dirty)| is_dirty || as_closed) else {
            return Ok(());
        };
        let (stamp, mtime) = own.look()?;
        let blob = if is_direct {
            // We can't keep the kernel from changing those bytes.
            let copy = ledger.create_file()?;
            self.copy(own.open_to_read()?, &copy, stamp.len).await?;
            Blob::spooled(copy.clone(), copy.look()?.0)
        } else {
            Blob::spooled(own.clone(), stamp)
        };
        let state = &mut *node.state.lock();
        if let Some(draft) = &mut state.draft {
            (draft.is_dirty, draft.snapshot_at) = (is_direct, Instant::now());
            draft.floor = if is_direct { draft.floor } else { stamp.len };
        }
        (state.blob, state.mtime) = (if is_dirty { Some(blob) } else { state.blob.take() }, mtime);
        state.flushed.retain(|_| !as_closed);
        ledger.change(|change| {
            let first = as_closed.then(|| change.lift_hold(&own)).flatten();
            state.publish(change, Kind::File, first, !as_closed);
        });
        Ok(())
    }

    pub async fn fsync(&self, id: HandleId) -> Result<()> {
        let Some(ledger) = &self.ledger else { return Ok(()) };
        let handle = self.handle(id)?;
        let is_remote = self.options.fsync == Fsync::Remote;
        if is_remote {
            let _turn = handle.node.turn.lock().await;
            self.snapshot_draft(&handle.node, false).await?;
        }
        let (path, draft, blob) = {
            let state = &mut *handle.node.state.lock();
            state.draft.iter_mut().for_each(|draft| draft.was_fsynced = true);
            (state.path.clone(), state.draft.as_ref().map(|draft| draft.file.clone()), state.blob.clone())
        };
        let sync = ledger.blocking(move |ledger| {
            draft.map_or(Ok(()), |file| file.open_to_read()?.sync_all())?;
            ledger.sync_blobs(blob.as_slice())
        });
        sync.await?;
        match path.filter(|_| is_remote) {
            Some(path) => Ok(ledger.sync(&path).await?),
            None => Ok(()),
        }
    }

    pub async fn fsync_dir(&self, id: NodeId) -> Result<()> {
        let Some(ledger) = &self.ledger else { return Ok(()) };
        ledger.blocking(|ledger| ledger.sync_all()).await?;
        let path = self.tree.lock().path_of(id);
        match path.ok().filter(|_| self.options.fsync == Fsync::Remote) {
            Some(path) => Ok(self.sync(&path).await?),
            None => Ok(()),
        }
    }

    pub(super) async fn tend_drafts(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            let nodes: Vec<_> = self.drafts.lock().values().cloned().collect();
            for node in nodes {
                if let Err(error) = self.tend(&node).await {
                    tracing::warn!("cannot upload an open file: {error}");
                }
            }
        }
    }

    async fn tend(&self, node: &Node) -> Result<()> {
        let Ok(_turn) = node.turn.try_lock() else { return Ok(()) };
        self.end_draft_if_closed(node);
        let (path, file, snapshot_at, mut overdue) = {
            let state = node.state.lock();
            let (Some(path), Some(draft)) = (&state.path, &state.draft) else { return Ok(()) };
            (path.clone(), draft.file.clone(), draft.snapshot_at, state.flushed.clone())
        };
        let len = file.look()?.0.len;
        overdue.retain(|flushed| flushed.at.elapsed() > RELEASE_LAG);
        let is_open = |flushed: &Flushed| len > flushed.len || has_open(flushed.opener, node.id, &path);
        let (open, closed): (Vec<_>, Vec<_>) = overdue.into_iter().partition(is_open);
        self.unflush(&mut node.state.lock(), |flushed| open.contains(flushed));
        let interval = self.options.live_interval.max(Duration::from_secs(len / LIVE_BYTES_PER_SECOND));
        if self.ledger()?.is_live(&path) && (!closed.is_empty() || snapshot_at.elapsed() >= interval) {
            // A log that a child has inherited may never be released, so what it has so far ends its hold.
            self.snapshot_draft(node, !closed.is_empty()).await?;
        }
        Ok(())
    }
}

/// Whether the thread `caller` has this file open for writing. Doesn't touch the mount.
fn has_open(caller: u32, id: NodeId, path: &str) -> bool {
    let is_writer = |entry: std::fs::DirEntry| {
        std::fs::read_link(entry.path()).ok().filter(|target| target.ends_with(path))?;
        let info =
            std::fs::read_to_string(format!("/proc/{caller}/fdinfo/{}", entry.file_name().display())).ok()?;
        let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let flags = i32::from_str_radix(field("flags:")?, 8).ok()?;
        (field("ino:")?.parse() == Ok(id.0) && flags & libc::O_ACCMODE != libc::O_RDONLY).then_some(())
    };
    std::fs::read_dir(format!("/proc/{caller}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .find_map(is_writer)
        .is_some()
}
