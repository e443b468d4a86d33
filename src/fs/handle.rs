//! Opening files, and choosing how the kernel reaches their bytes.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use super::content::Whereabouts;
use super::node::{Backed, Node, NodeState};
use super::tree::{Child, Use};
use super::{Backing, Fs, FsError, Result};
use crate::cache::SMALL_MAX;
use crate::config::{FastPath, Fsync};
use crate::index::NodeId;
use crate::read::Format;
use crate::write::{Blob, Source};

/// A passthrough reader keeps the version that it opened, so on a writable mount it is used only where it pays.
const LEAST_BYTES_TO_PASS_WHEN_WRITABLE: u64 = 16 << 20;
/// A release that is going to follow a close does so within this.
pub(super) const RELEASE_LAG: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

impl HandleId {
    /// For an open that leaves nothing to remember.
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Copy)]
pub struct OpenMode {
    pub read: bool,
    pub write: bool,
    pub append: bool,
    pub truncate: bool,
    pub exclusive: bool,
    /// `O_SYNC` or `O_DSYNC`.
    pub sync: bool,
}

pub enum Io {
    /// Through the page cache.
    Cached {
        keep_pages: bool,
    },
    /// Each read and write comes straight to us. Mappings still use the page cache.
    Direct,
    Passthrough(Arc<dyn Backing>),
}

pub struct Opened {
    pub handle: HandleId,
    pub io: Io,
    pub wants_flush: bool,
}

pub struct Handle {
    pub node: Use,
    pub mode: OpenMode,
    pub is_backed: bool,
}

impl Fs {
    pub async fn open_file(&self, id: NodeId, mode: OpenMode) -> Result<Opened> {
        if self.fast_path() == FastPath::NoOpen {
            return Err(FsError::NoOpen);
        }
        // An append to what another node has since replaced would lose that node's bytes.
        let may_edit = mode.write && self.horizon().is_some();
        let is_overdue = self.watches.get().is_some_and(|watches| watches.opened(id));
        if (self.asks_every_time() || may_edit || is_overdue) && !mode.truncate {
            self.revalidate(id).await?;
        }
        if !self.is_writable() {
            let can_pass = |child| !matches!(child, Child::Listed(entry) if entry.size <= SMALL_MAX);
            if self.fast_path() != FastPath::Passthrough || !can_pass(self.child(id)?) {
                return Ok(Opened {
                    handle: HandleId::NONE,
                    io: Io::Cached { keep_pages: true },
                    wants_flush: false,
                });
            }
        }
        let node = Use::of(&self.tree, id)?;
        let shared = Arc::clone(&node);
        if mode.write || mode.truncate {
            self.let_close_finish(&node).await;
        }
        if mode.truncate {
            self.room_for_a_file().await?;
        }
        let _turn = shared.turn.lock().await;
        if mode.truncate {
            self.truncate(&node, 0).await?;
        }
        // Other writers get their draft at the first write, so an open that changes nothing costs nothing.
        // But we won't see the writes of one that must join a passthrough handle.
        let is_direct =
            |state: &NodeState| state.backed.is_some() || state.draft.as_ref().is_some_and(|d| d.is_direct);
        if mode.write && is_direct(&node.state.lock()) {
            self.make_writable(&node, if mode.append && !mode.read { u64::MAX } else { 0 }, u64::MAX).await?;
        }
        let cached = self.cached_backing(&node, mode).await;
        let opened = self.add_handle(node, mode, mode.truncate, cached);
        self.end_draft_if_closed(&shared);
        Ok(opened)
    }

    /// Passthrough writers can be made to wait only here. An empty file fits even when the wait is in vain.
    pub(super) async fn room_for_a_file(&self) -> Result<()> {
        let _ = self.writer()?.room().wait_for(1).await;
        Ok(())
    }

    /// RELEASE trails `close`. A writer that came in between would take the closed version for its own draft.
    async fn let_close_finish(&self, node: &Node) {
        let is_closing = |state: &NodeState| {
            let flushed_at =
                state.draft.as_ref().and_then(|draft| self.writer.as_ref()?.closing_since(&draft.file));
            state.flushed.len() >= state.writers as usize
                && flushed_at.is_some_and(|at| at.elapsed() < RELEASE_LAG)
        };
        loop {
            let ended = node.draft_ended.notified();
            if !is_closing(&node.state.lock()) {
                return;
            }
            let _ = tokio::time::timeout(RELEASE_LAG / 5, ended).await;
        }
    }

    /// The caller has the node's turn.
    pub(super) fn add_handle(
        &self,
        node: Use,
        mode: OpenMode,
        is_fresh: bool,
        cached: Option<File>,
    ) -> Opened {
        let mut state = node.state.lock();
        if self.may_back(&state) {
            state.backed = self.back(&state, mode, is_fresh, cached);
        }
        // Only a mount with passthrough makes handles while read-only, and its kernel can map a direct one.
        let is_sparse = !self.is_writable()
            && state.path.as_deref().is_some_and(|path| Format::of(path) == Format::Parquet);
        let NodeState { backed, draft, plain_handles, writers, has_stale_pages, .. } = &mut *state;
        let io = match backed {
            Some(backed) => {
                backed.handles += 1;
                if let Some(draft) = draft.as_mut().filter(|_| mode.write) {
                    (draft.is_direct, draft.is_dirty) = (true, true);
                    draft.is_mappable |= mode.read;
                }
                Io::Passthrough(backed.backing.clone())
            }
            // The page cache only slows a handle down that can't read or map.
            None if !mode.read && !mode.sync && *plain_handles == 0 => Io::Direct,
            // It would fetch up to 2 MiB past each column, and copy what is read in large pieces anyway.
            None if is_sparse => Io::Direct,
            None => Io::Cached { keep_pages: !std::mem::replace(has_stale_pages, draft.is_some()) },
        };
        let is_backed = backed.is_some();
        *plain_handles += u32::from(!is_backed);
        *writers += u32::from(mode.write);
        *has_stale_pages |= mode.write && !matches!(io, Io::Cached { .. });
        drop(state);
        let handle = self.new_handle_id();
        self.handles.lock().insert(handle, Arc::new(Handle { node, mode, is_backed }));
        Opened { handle, io, wants_flush: mode.write }
    }

    fn may_back(&self, state: &NodeState) -> bool {
        state.backed.is_none() && state.plain_handles == 0 && self.fast_path() == FastPath::Passthrough
    }

    fn worth_passing<'a>(&self, state: &'a NodeState) -> Option<&'a Arc<Blob>> {
        let least = if self.is_writable() { LEAST_BYTES_TO_PASS_WHEN_WRITABLE } else { SMALL_MAX };
        state.blob.as_ref().filter(|blob| blob.len() > least && state.draft.is_none())
    }

    /// The cache's copy, where a reader can be given that. The caller has the node's turn, so its bytes stay the same.
    async fn cached_backing(&self, node: &Node, mode: OpenMode) -> Option<File> {
        let source = {
            let state = node.state.lock();
            self.worth_passing(&state).filter(|_| !mode.write && self.may_back(&state))?.source().ok()?
        };
        let Whereabouts::Stored(target) = source.into() else { return None };
        self.reader.backing(&target).await
    }

    /// Registers the file that the kernel can use by itself, if there is one and that is wise.
    fn back(
        &self,
        state: &NodeState,
        mode: OpenMode,
        is_fresh: bool,
        cached: Option<File>,
    ) -> Option<Backed> {
        let (opened, file) = match &state.draft {
            Some(draft) if draft.is_direct || is_fresh && self.may_write_directly(state, mode) => {
                (draft.file.open_to_read().ok()?, Some(draft.file.clone()))
            }
            None if !mode.write => {
                let blob = self.worth_passing(state)?;
                match (blob.spool_file(), blob.source().ok()?) {
                    (Some(file), Source::Local(opened, len)) if opened.metadata().ok()?.len() == len => {
                        (opened, Some(file))
                    }
                    (_, Source::Stored(..)) => (cached?.into(), None),
                    _ => return None,
                }
            }
            _ => return None,
        };
        let registered = self.kernel.get()?.register_backing(&opened);
        let backing =
            registered.inspect_err(|error| tracing::info!("no passthrough for this file: {error}")).ok()?;
        Some(Backed { backing, file, handles: 0 })
    }

    /// Writes that we don't see can't wait for room, be uploaded while open, or be known to have ended.
    fn may_write_directly(&self, state: &NodeState, mode: OpenMode) -> bool {
        let (Some(writer), Some(path)) = (&self.writer, &state.path) else { return false };
        let is_watched = mode.sync || writer.rules().is_live(path) || self.options.fsync == Fsync::Remote;
        mode.write && !is_watched && (!mode.read || writer.shows_mappings()) && writer.room().is_ample()
    }

    pub(super) fn handle(&self, id: HandleId) -> Result<Arc<Handle>> {
        self.handles.lock().get(&id).cloned().ok_or(FsError::BadHandle)
    }
}
