//! Opening files, and deciding when they are closed: flush and release. `write/draft.rs` has the states.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::drafts::Drafts;
use super::fast_path::FastPaths;
use super::{HandleId, Io, OpenMode, Opened, RELEASE_LAG};
use crate::cache::SMALL_MAX;
use crate::config::FastPath;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::Namespace;
use crate::fs::namespace::freshness::Freshness;
use crate::fs::namespace::lock::Use;
use crate::fs::namespace::record::READERS;
use crate::fs::namespace::tree::Child;
use crate::fs::node::{Node, NodeState};
use crate::fs::{CallId, FsError, Result};
use crate::handover::{Table, Tag};
use crate::index::NodeId;
use crate::read::Format;

const HANDLES: Table<HandleId, (NodeId, OpenMode, Io)> = Table::new(Tag::Handles);

const COUNTED_IO: Io = Io::Cached { keep_pages: true };

pub struct Handle {
    pub node: Use,
    pub mode: OpenMode,
    io: Io,
}

impl Handle {
    /// Adds it to its node's counts, or takes it out.
    fn count(&self, state: &mut NodeState, step: i32) {
        let of_its_kind = match (self.io, &mut state.backed) {
            (Io::Passthrough(_), Some(backed)) => &mut backed.handles,
            _ => &mut state.plain_handles,
        };
        *of_its_kind = of_its_kind.saturating_add_signed(step);
        state.writers = state.writers.saturating_add_signed(step * i32::from(self.mode.write));
    }

    fn opened(&self, handle: HandleId) -> Opened {
        Opened { handle, io: self.io, wants_flush: self.mode.write, is_direct: self.mode.direct }
    }
}

pub struct Handles {
    mount: Arc<Mounted>,
    fresh: Arc<Freshness>,
    names: Arc<Namespace>,
    drafts: Arc<Drafts>,
    fast_paths: Arc<FastPaths>,
    open: Mutex<HashMap<HandleId, Arc<Handle>>>,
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
        })
    }

    pub fn resume(&self) -> Result<()> {
        for (id, (node, mode, io)) in self.mount.handover.take(HANDLES)? {
            let handle = Handle { node: Use::of(&self.names.tree, node)?, mode, io };
            let tree = self.names.tree.lock();
            handle.count(&mut tree.edit(&handle.node), 1);
            self.open.lock().insert(id, Arc::new(handle));
        }
        Ok(())
    }

    /// What the last server did for `call`, if it got as far as a handle.
    pub fn opened_before(&self, call: CallId) -> Option<(NodeId, Opened)> {
        let id = self.mount.handover.is_resumed().then_some(HandleId::of(call))?;
        self.open.lock().get(&id).map(|handle| (handle.node.id, handle.opened(id)))
    }

    pub async fn open_file(&self, id: NodeId, mode: OpenMode, call: CallId) -> Result<Opened> {
        if let Some((_, opened)) = self.opened_before(call) {
            return Ok(opened);
        }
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
                    is_direct: false,
                });
            }
        }
        if mode.read
            && !mode.write
            && !mode.truncate
            && self.mount.is_writable()
            && self.names.tree.lock().add_reader(id, HandleId::counted(call), SMALL_MAX)?
        {
            return Ok(Opened {
                handle: HandleId::counted(call),
                io: COUNTED_IO,
                wants_flush: false,
                is_direct: false,
            });
        }
        Box::pin(self.open_node(id, mode, call)).await
    }

    async fn open_node(&self, id: NodeId, mode: OpenMode, call: CallId) -> Result<Opened> {
        let node = Use::of(&self.names.tree, id)?;
        let shared = Arc::clone(&node);
        if mode.write || mode.truncate {
            self.names.admit_change(id)?;
            self.let_close_finish(&node).await;
        }
        if mode.truncate {
            self.room_for_a_file().await?;
        }
        let _turn = match mode.truncate && !mode.write {
            true => self.turn_unless_running(&shared).await?,
            false => shared.turn.lock().await,
        };
        if mode.truncate {
            self.drafts.truncate(&node, 0).await?;
        }
        // Other writers get their draft at the first write, so an open that changes nothing costs nothing.
        // But we won't see the writes of one that must join a passthrough handle.
        let is_direct =
            |state: &NodeState| state.backed.is_some() || state.draft.as_ref().is_some_and(|d| d.is_direct);
        if mode.write && is_direct(&node.state()) {
            self.drafts
                .make_writable(&node, if mode.append && !mode.read { u64::MAX } else { 0 }, u64::MAX)
                .await?;
        }
        let cached = self.fast_paths.cached_backing(&node, mode).await;
        let opened = self.add_handle(call, node, mode, mode.truncate, cached);
        self.drafts.end_draft_if_closed(&shared);
        Ok(opened)
    }

    /// The kernel refuses a writer of a running program before it asks us, but `O_RDONLY | O_TRUNC` only after we
    /// would have emptied the file. A program that has just ended is given time for its release to arrive.
    async fn turn_unless_running<'a>(&self, node: &'a Node) -> Result<tokio::sync::MutexGuard<'a, ()>> {
        let began = Instant::now();
        loop {
            let turn = node.turn.lock().await;
            if !self.open.lock().values().any(|handle| handle.node.id == node.id && handle.mode.runs()) {
                return Ok(turn);
            } else if began.elapsed() >= RELEASE_LAG {
                return Err(FsError::Running);
            }
            drop(turn);
            tokio::time::sleep(RELEASE_LAG / 25).await;
        }
    }

    /// An open is the only moment at which a passthrough writer can be made to wait for room. It succeeds even if
    /// none is freed, since an empty file fits.
    pub async fn room_for_a_file(&self) -> Result<()> {
        let _ = self.mount.writer()?.room().wait_for(1).await;
        Ok(())
    }

    /// RELEASE arrives after `close` has returned. A writer that opened in between would continue the closed
    /// version's draft, so it waits.
    async fn let_close_finish(&self, node: &Node) {
        let is_closing = |state: &NodeState| {
            let flushed_at =
                state.draft.as_ref().and_then(|draft| self.mount.writer.as_ref()?.closing_since(&draft.file));
            state.flushed.len() >= state.writers as usize
                && flushed_at.is_some_and(|at| at.elapsed() < RELEASE_LAG)
        };
        loop {
            let ended = node.draft_ended.notified();
            if !is_closing(&node.state()) {
                return;
            }
            let _ = tokio::time::timeout(RELEASE_LAG / 5, ended).await;
        }
    }

    /// The caller has the node's turn.
    pub fn add_handle(
        &self,
        call: CallId,
        node: Use,
        mode: OpenMode,
        is_fresh: bool,
        cached: Option<File>,
    ) -> Opened {
        let (shared, tree) = (Arc::clone(&node), &mut *self.names.tree.lock());
        let mut state = tree.edit(&shared);
        if self.fast_paths.may_back(&state) {
            state.backed = self.fast_paths.back(&state, mode, is_fresh, cached);
        }
        // A read-only mount has handles only with passthrough, and such a kernel can also map a direct handle.
        let is_sparse = !self.mount.is_writable()
            && state.path.as_deref().is_some_and(|path| Format::of(path) == Format::Parquet);
        let NodeState { backed, draft, plain_handles, has_stale_pages, .. } = &mut *state;
        let io = match backed {
            Some(backed) => {
                if let Some(draft) = draft.as_mut().filter(|_| mode.write) {
                    (draft.is_direct, draft.is_dirty) = (true, true);
                    draft.is_mappable |= mode.read;
                }
                Io::Passthrough(backed.backing)
            }
            // The page cache only slows a handle down that can't read or map.
            None if mode.write && !mode.read && !mode.sync && *plain_handles == 0 => Io::Direct,
            // The page cache would read up to 2 MiB past each column. Parquet readers use large reads, and don't need
            // it.
            None if is_sparse => Io::Direct,
            None => Io::Cached { keep_pages: !std::mem::replace(has_stale_pages, draft.is_some()) },
        };
        *has_stale_pages |= mode.write && !matches!(io, Io::Cached { .. });
        let (id, handle) = (HandleId::of(call), Arc::new(Handle { node, mode, io }));
        handle.count(&mut state, 1);
        tree.unrecorded.batch.put(HANDLES, &id, &(shared.id, mode, io));
        let opened = handle.opened(id);
        self.open.lock().insert(id, handle);
        opened
    }

    pub fn handle(&self, id: HandleId) -> Result<Arc<Handle>> {
        self.open.lock().get(&id).cloned().ok_or(FsError::BadHandle)
    }

    pub async fn flush(&self, id: HandleId) -> Result<()> {
        let handle = (!id.is_counted()).then(|| self.handle(id)).transpose()?;
        let Some(handle) = handle.filter(|handle| handle.mode.write) else { return Ok(()) };
        let writer = self.mount.writer()?;
        let path = {
            let tree = self.names.tree.lock();
            let state = &mut *tree.edit(&handle.node);
            state.draft.iter().for_each(|draft| tree.change(writer, |change| change.flush(draft.file.id)));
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
        let mode = OpenMode { read: true, ..OpenMode::default() };
        let reader = |node| Arc::new(Handle { node, mode, io: COUNTED_IO });
        let handle = match id {
            HandleId::NONE => None,
            _ if id.is_counted() => Use::of_reader(&self.names.tree, file, id).map(reader),
            _ => self.open.lock().remove(&id),
        };
        if let Some(handle) = handle {
            Box::pin(self.close(id, handle)).await;
        }
    }

    async fn close(&self, id: HandleId, handle: Arc<Handle>) {
        let node = &handle.node;
        let turn = node.turn.lock().await;
        // Under one hold of the lock: a release that is sent again does nothing once the handle is gone.
        let mut is_mapped = {
            let tree = &mut *self.names.tree.lock();
            let mut state = tree.edit(node);
            handle.count(&mut state, -1);
            let spent = state.backed.take_if(|backed| backed.handles == 0);
            tree.unrecorded.spent_backings.extend(spent.map(|backed| backed.backing));
            if state.plain_handles == 0 {
                state.need = None;
            }
            self.drafts.unflush(tree, &mut state, id);
            drop(state);
            match id.is_counted() {
                true => tree.unrecorded.batch.remove(READERS, &id),
                false => tree.unrecorded.batch.remove(HANDLES, &id),
            }
            handle.mode.write && self.drafts.end_draft_in(tree, node)
        };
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
            let is_flushed = handle.node.state().flushed.contains(&id);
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
