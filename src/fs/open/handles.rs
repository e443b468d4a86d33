//! Opening files, and deciding when they are closed: flush and release. `write/draft.rs` has the states.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::drafts::Drafts;
use super::fast_path::FastPaths;
use super::{HandleId, Io, OpenMode, Opened, RELEASE_LAG};
use crate::cache::SMALL_MAX;
use crate::config::FastPath;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::Namespace;
use crate::fs::namespace::freshness::Freshness;
use crate::fs::namespace::tree::{Child, Use};
use crate::fs::node::{Node, NodeState};
use crate::fs::{FsError, Result};
use crate::index::NodeId;
use crate::read::Format;

pub struct Handle {
    pub node: Use,
    pub mode: OpenMode,
    pub is_backed: bool,
}

pub struct Handles {
    mount: Arc<Mounted>,
    fresh: Arc<Freshness>,
    names: Arc<Namespace>,
    drafts: Arc<Drafts>,
    fast_paths: Arc<FastPaths>,
    open: Mutex<HashMap<HandleId, Arc<Handle>>>,
    next: AtomicU64,
}

impl Handles {
    pub fn new(
        mount: &Arc<Mounted>,
        fresh: &Arc<Freshness>,
        names: &Arc<Namespace>,
        drafts: &Arc<Drafts>,
        fast_paths: &Arc<FastPaths>,
    ) -> Arc<Self> {
        Arc::new(Self {
            mount: mount.clone(),
            fresh: fresh.clone(),
            names: names.clone(),
            drafts: drafts.clone(),
            fast_paths: fast_paths.clone(),
            open: Mutex::default(),
            next: HandleId::first().into(),
        })
    }

    pub async fn open_file(&self, id: NodeId, mode: OpenMode) -> Result<Opened> {
        if self.fast_paths.fast_path() == FastPath::NoOpen {
            return Err(FsError::NoOpen);
        }
        // An append to what another node has since replaced would lose that node's bytes.
        let may_edit = mode.write && self.fresh.horizon().is_some();
        let is_overdue = self.fresh.watches().is_some_and(|watches| watches.opened(id));
        if (self.fresh.asks_every_time() || may_edit || is_overdue) && !mode.truncate {
            Box::pin(self.names.revalidate(id)).await?;
        }
        if !self.mount.is_writable() {
            let can_pass = |child| !matches!(child, Child::Listed(entry) if entry.size <= SMALL_MAX);
            if self.fast_paths.fast_path() != FastPath::Passthrough || !can_pass(self.names.child(id)?) {
                return Ok(Opened {
                    handle: HandleId::NONE,
                    io: Io::Cached { keep_pages: true },
                    wants_flush: false,
                });
            }
        }
        if !mode.write
            && !mode.truncate
            && self.mount.is_writable()
            && self.names.tree.lock().add_reader(id, SMALL_MAX)?
        {
            return Ok(Opened {
                handle: HandleId::COUNTED,
                io: Io::Cached { keep_pages: true },
                wants_flush: false,
            });
        }
        Box::pin(self.open_node(id, mode)).await
    }

    async fn open_node(&self, id: NodeId, mode: OpenMode) -> Result<Opened> {
        let node = Use::of(&self.names.tree, id)?;
        let shared = Arc::clone(&node);
        if mode.write || mode.truncate {
            self.names.admit_change(id)?;
            self.let_close_finish(&node).await;
        }
        if mode.truncate {
            self.room_for_a_file().await?;
        }
        let _turn = shared.turn.lock().await;
        if mode.truncate {
            self.drafts.truncate(&node, 0).await?;
        }
        // Other writers get their draft at the first write, so an open that changes nothing costs nothing.
        // But we won't see the writes of one that must join a passthrough handle.
        let is_direct =
            |state: &NodeState| state.backed.is_some() || state.draft.as_ref().is_some_and(|d| d.is_direct);
        if mode.write && is_direct(&node.state.lock()) {
            self.drafts
                .make_writable(&node, if mode.append && !mode.read { u64::MAX } else { 0 }, u64::MAX)
                .await?;
        }
        let cached = self.fast_paths.cached_backing(&node, mode).await;
        let opened = self.add_handle(node, mode, mode.truncate, cached);
        self.drafts.end_draft_if_closed(&shared);
        Ok(opened)
    }

    /// Passthrough writers can be made to wait only here. An empty file fits even when the wait is in vain.
    pub async fn room_for_a_file(&self) -> Result<()> {
        let _ = self.mount.writer()?.room().wait_for(1).await;
        Ok(())
    }

    /// RELEASE trails `close`. A writer that came in between would take the closed version for its own draft.
    async fn let_close_finish(&self, node: &Node) {
        let is_closing = |state: &NodeState| {
            let flushed_at =
                state.draft.as_ref().and_then(|draft| self.mount.writer.as_ref()?.closing_since(&draft.file));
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
    pub fn add_handle(&self, node: Use, mode: OpenMode, is_fresh: bool, cached: Option<File>) -> Opened {
        let mut state = node.state.lock();
        if self.fast_paths.may_back(&state) {
            state.backed = self.fast_paths.back(&state, mode, is_fresh, cached);
        }
        // Only a mount with passthrough makes handles while read-only, and its kernel can map a direct one.
        let is_sparse = !self.mount.is_writable()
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
        let handle = HandleId(self.next.fetch_add(1, Relaxed));
        self.open.lock().insert(handle, Arc::new(Handle { node, mode, is_backed }));
        Opened { handle, io, wants_flush: mode.write }
    }

    pub fn handle(&self, id: HandleId) -> Result<Arc<Handle>> {
        self.open.lock().get(&id).cloned().ok_or(FsError::BadHandle)
    }

    pub async fn flush(&self, id: HandleId) -> Result<()> {
        let handle = (id != HandleId::COUNTED).then(|| self.handle(id)).transpose()?;
        let Some(handle) = handle.filter(|handle| handle.mode.write) else { return Ok(()) };
        let writer = self.mount.writer()?;
        let path = {
            let state = &mut *handle.node.state.lock();
            state.draft.iter().for_each(|draft| writer.change(|change| change.flush(draft.file.id)));
            if !state.flushed.contains(&id) {
                state.flushed.push(id);
            }
            state.path.clone().filter(|_| state.draft.is_some())
        };
        let Some(path) = path else { return Ok(()) };
        writer.journalled()?;
        writer.announce(&path).await.map_err(FsError::Fleet)
    }

    pub async fn release(&self, file: NodeId, id: HandleId) {
        let reader = |node| Arc::new(Handle { node, mode: OpenMode::default(), is_backed: false });
        let handle = match id {
            HandleId::NONE => None,
            HandleId::COUNTED => Use::of_reader(&self.names.tree, file).map(reader),
            _ => self.open.lock().remove(&id),
        };
        if let Some(handle) = handle {
            Box::pin(self.close(id, handle)).await;
        }
    }

    async fn close(&self, id: HandleId, handle: Arc<Handle>) {
        let node = &handle.node;
        let turn = node.turn.lock().await;
        {
            let state = &mut *node.state.lock();
            state.writers -= u32::from(handle.mode.write);
            state.plain_handles -= u32::from(!handle.is_backed);
            state.backed.iter_mut().for_each(|backed| backed.handles -= u32::from(handle.is_backed));
            state.backed.take_if(|backed| backed.handles == 0);
            state.need.take_if(|_| state.plain_handles == 0);
            self.drafts.unflush(state, id);
        }
        let mut is_mapped = handle.mode.write && self.drafts.end_draft_if_closed(node);
        drop(turn);
        // The kernel lets go of the backing file just after it sends the release.
        for pause_ms in [1, 2, 4, 8, 16] {
            if is_mapped {
                tokio::time::sleep(Duration::from_millis(pause_ms)).await;
                let _turn = node.turn.lock().await;
                is_mapped = self.drafts.end_draft_if_closed(node);
            }
        }
    }

    /// An unmount can discard releases that were on their way. A handle that was never flushed can only have
    /// been cut off by force; its file stays unpublished.
    pub async fn release_closed_handles(&self) {
        let handles: Vec<_> = self.open.lock().iter().map(|(&id, handle)| (id, handle.clone())).collect();
        for (id, handle) in handles {
            let is_flushed = handle.node.state.lock().flushed.contains(&id);
            if is_flushed || !handle.mode.write {
                self.release(handle.node.id, id).await;
            }
        }
        for node in self.drafts.nodes() {
            let _turn = node.turn.lock().await;
            self.drafts.unmapped(&node);
            self.drafts.end_draft_if_closed(&node);
        }
    }
}
