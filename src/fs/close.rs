//! Deciding when a file is finished: flush and release.
//!
//! FLUSH comes at the close of any copy of a descriptor, a forked child's too, and RELEASE a moment after the
//! last. So a flush only holds back `sync`, markers and deletes. The hold ends with the release, which
//! publishes the file, or with proof that the file is still open.

use std::time::{Duration, Instant};

use super::handle::RELEASE_LAG;
use super::node::{Flushed, Node, NodeState};
use super::{Fs, FsError, HandleId, Result};
use crate::index::{Kind, NodeId};
use crate::write::Blob;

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

    /// Forgets the overdue flushes of handles that prove to be open. Returns whether other overdue ones remain.
    pub(super) fn review_flushes(&self, node: &Node, path: &str, len: u64) -> bool {
        let mut overdue = node.state.lock().flushed.clone();
        overdue.retain(|flushed| flushed.at.elapsed() > RELEASE_LAG);
        let is_open = |flushed: &Flushed| len > flushed.len || has_open(flushed.opener, node.id, path);
        let (open, closed): (Vec<_>, Vec<_>) = overdue.into_iter().partition(is_open);
        self.unflush(&mut node.state.lock(), |flushed| open.contains(flushed));
        !closed.is_empty()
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
