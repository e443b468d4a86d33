//! Deciding when a file is finished: flush and release. `write/draft.rs` has the states.

use std::time::Duration;

use super::node::{Node, NodeState};
use super::{Fs, FsError, HandleId, Result};
use crate::index::Kind;
use crate::write::Cause;

impl Fs {
    pub async fn flush(&self, id: HandleId) -> Result<()> {
        let (handle, writer) = (self.handle(id)?, self.writer()?);
        if !handle.mode.write {
            return Ok(());
        }
        let path = {
            let state = &mut *handle.node.state.lock();
            state.draft.iter().for_each(|draft| writer.change(|change| change.flush(draft.file.id)));
            if !state.flushed.contains(&id) {
                state.flushed.push(id);
            }
            state.path.clone().filter(|_| state.draft.is_some())
        };
        let Some(path) = path else { return Ok(()) };
        writer.check_journal()?;
        writer.announce(&path).await.map_err(FsError::Fleet)
    }

    /// The handle has proved to be open, or is gone. If only open ones are left, the file holds nothing back.
    pub(super) fn unflush(&self, state: &mut NodeState, id: HandleId) {
        let was_flushed = state.flushed.extract_if(.., |flushed| *flushed == id).count() > 0;
        if let (Some(draft), Some(writer)) = (&state.draft, &self.writer)
            && was_flushed
            && state.flushed.is_empty()
            && state.writers > 0
        {
            writer.change(|change| change.reopen(draft.file.id));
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
            self.unflush(state, id);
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
            let is_flushed = handle.node.state.lock().flushed.contains(&id);
            if is_flushed || !handle.mode.write {
                self.release(id).await;
            }
        }
        let nodes: Vec<_> = self.drafts.lock().values().cloned().collect();
        for node in nodes {
            let _turn = node.turn.lock().await;
            self.unmapped(&node);
            self.end_draft_if_closed(&node);
        }
    }

    /// The kernel has let go of the node. On a drive that doesn't show mappings, that is the sign of their end.
    pub(super) fn unmapped(&self, node: &Node) {
        let state = &mut *node.state.lock();
        if state.writers == 0 && self.writer.as_ref().is_some_and(|writer| !writer.shows_mappings()) {
            state.draft.iter_mut().for_each(|draft| draft.is_mappable = false);
        }
    }

    /// Publishes the draft unless it has a writer. Returns whether only a mapping is in the way.
    /// The caller has the node's turn.
    pub(super) fn end_draft_if_closed(&self, node: &Node) -> bool {
        let state = &mut *node.state.lock();
        let (Some(draft), Some(writer), 0) = (&state.draft, &self.writer, state.writers) else {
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
        self.drafts.lock().remove(&node.id);
        node.draft_ended.notify_waiters();
        false
    }
}
