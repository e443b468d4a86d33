//! Choosing between the kernel's two fast paths, which exclude each other on one mount, and using passthrough.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use super::OpenMode;
use super::reads::{Reads, Whereabouts};
use crate::cache::SMALL_MAX;
use crate::config::{Access, Consistency, FastPath, Fsync};
use crate::fs::mounted::Mounted;
use crate::fs::node::{Backed, Node, NodeState};
use crate::handover::{Table, Tag};
use crate::index::IndexStats;

/// Passthrough saves about as much on this many bytes as no-open saves on one open and release.
const BYTES_WORTH_AN_OPEN: u64 = 256 << 10;

const CHOICE: Table<(), Choice> = Table::new(Tag::FastPath);

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Choice {
    /// Never `Auto`.
    pub path: FastPath,
    pub reason: String,
}

pub struct FastPaths {
    mount: Arc<Mounted>,
    reads: Arc<Reads>,
    chosen: OnceLock<Choice>,
}

impl FastPaths {
    pub fn new(mount: &Arc<Mounted>, reads: &Arc<Reads>) -> Arc<Self> {
        Arc::new(Self { mount: mount.clone(), reads: reads.clone(), chosen: OnceLock::new() })
    }

    pub fn resume(&self) -> std::io::Result<()> {
        self.mount.handover.take_one(CHOICE)?.into_iter().for_each(|choice| _ = self.chosen.set(choice));
        Ok(())
    }

    /// What was chosen, or would be now.
    pub fn choice(&self) -> Choice {
        self.chosen.get().cloned().unwrap_or_else(|| self.choose_fast_path())
    }

    /// Fixed at the first open: the kernel can't go back from no-open.
    pub fn fast_path(&self) -> FastPath {
        let choose = || {
            let choice = self.choose_fast_path();
            self.mount.handover.put(CHOICE, &(), &choice);
            choice
        };
        self.chosen.get_or_init(choose).path
    }

    fn choose_fast_path(&self) -> Choice {
        let no_open_obstacle = match self.mount.options.consistency {
            _ if self.mount.is_writable() => Some("the mount is writable"),
            Consistency::Snapshot => None,
            Consistency::Ttl | Consistency::Open => Some("consistency is not snapshot"),
        };
        let passthrough_obstacle = self.mount.kernel.get().and_then(|kernel| kernel.passthrough_obstacle());
        let passthrough_obstacle = passthrough_obstacle
            .or((self.mount.options.cache_dirs.is_empty() && !self.mount.is_writable())
                .then(|| "there is no disk cache".into()));
        let prefers_no_open = self.mount.options.fast_path == FastPath::Auto && no_open_obstacle.is_none();
        let passthrough_obstacle = passthrough_obstacle
            .or((prefers_no_open && self.mount.index.shows_archives())
                .then(|| "it can't serve the members of archives".into()));
        choose(
            self.mount.options.fast_path,
            no_open_obstacle,
            passthrough_obstacle,
            &self.mount.index.stats(),
        )
    }

    pub fn may_back(&self, state: &NodeState) -> bool {
        state.backed.is_none() && state.plain_handles == 0 && self.fast_path() == FastPath::Passthrough
    }

    /// The cache's copy of the file, if a reader can be passed through to it. The caller has the node's turn, so the
    /// bytes stay the same.
    ///
    /// The kernel binds an inode to that copy while it is open, so this is only for a file that can neither be
    /// written nor grow. Otherwise a writer would need another inode, and locks and readers would miss it.
    pub async fn cached_backing(&self, node: &Node, mode: OpenMode) -> Option<File> {
        let residence = {
            let state = node.state();
            let path =
                state.path.as_ref().filter(|_| !mode.write && !mode.direct && self.may_back(&state))?;
            let is_fixed = match self.mount.options.access {
                Access::Ro => !self.mount.may_grow(node.id),
                Access::Rw => self.mount.index.is_in_revision(path),
                Access::Overlay => false,
            };
            state.blob.as_ref().filter(|blob| is_fixed && blob.len() > SMALL_MAX)?.residence().ok()?
        };
        let Whereabouts::Stored(target) = residence.into() else { return None };
        self.reads.reader().backing(&target).await
    }

    /// Registers a backing file for passthrough, if this open can and should have one.
    pub fn back(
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
            None => (cached?.into(), None),
            _ => return None,
        };
        let registered = self.mount.kernel.get()?.register_backing(&opened);
        let backing =
            registered.inspect_err(|error| tracing::info!("no passthrough for this file: {error}")).ok()?;
        Some(Backed { backing, file, handles: 0 })
    }

    /// The daemon doesn't see passthrough writes. So it can't make them wait for room, or upload the file while it is
    /// open, and it may not notice when they end.
    fn may_write_directly(&self, state: &NodeState, mode: OpenMode) -> bool {
        let (Some(writer), Some(path)) = (&self.mount.writer, &state.path) else { return false };
        let is_watched =
            mode.sync || writer.rules().is_live(path) || self.mount.options.fsync == Fsync::Remote;
        // A backing file keeps `O_DIRECT` and its rules for alignment, also once the program has turned that off.
        mode.write
            && !mode.direct
            && !is_watched
            && (!mode.read || writer.shows_mappings())
            && writer.room().is_ample()
    }
}

fn choose(asked: FastPath, no_open: Option<&str>, passthrough: Option<String>, stats: &IndexStats) -> Choice {
    let large_bytes = stats.bytes.saturating_sub(stats.small_bytes);
    let (path, reason) = match (asked, no_open, passthrough) {
        (FastPath::Off, ..) | (FastPath::NoOpen, None, _) | (FastPath::Passthrough, _, None) => {
            (asked, "set by the fast_path option".to_owned())
        }
        (_, None, Some(obstacle)) => (FastPath::NoOpen, format!("no passthrough: {obstacle}")),
        (_, Some(obstacle), None) => (FastPath::Passthrough, obstacle.to_owned()),
        (_, Some(first), Some(second)) => (FastPath::Off, format!("{first}, and no passthrough: {second}")),
        (_, None, None) if large_bytes > stats.small_files.saturating_mul(BYTES_WORTH_AN_OPEN) => {
            (FastPath::Passthrough, "large files dominate".to_owned())
        }
        (_, None, None) => (FastPath::NoOpen, "small files dominate".to_owned()),
    };
    Choice { path, reason }
}
