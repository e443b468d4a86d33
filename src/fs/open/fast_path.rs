//! Choosing between the kernel's two fast paths, which exclude each other on one mount, and using passthrough.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use super::OpenMode;
use super::reads::{Reads, Whereabouts};
use crate::cache::SMALL_MAX;
use crate::config::{Consistency, FastPath, Fsync};
use crate::fs::mounted::Mounted;
use crate::fs::node::{Backed, Node, NodeState};
use crate::index::IndexStats;
use crate::write::{Blob, Source};

/// A passthrough reader keeps the version that it opened, so on a writable mount it is used only where it pays.
const LEAST_BYTES_TO_PASS_WHEN_WRITABLE: u64 = 16 << 20;
/// Passthrough saves about as much on this many bytes as no-open saves on one open and release.
const BYTES_WORTH_AN_OPEN: u64 = 256 << 10;

#[derive(Clone)]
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

    /// What was chosen, or would be now.
    pub fn choice(&self) -> Choice {
        self.chosen.get().cloned().unwrap_or_else(|| self.choose_fast_path())
    }

    /// Fixed at the first open: the kernel can't go back from no-open.
    pub fn fast_path(&self) -> FastPath {
        self.chosen.get_or_init(|| self.choose_fast_path()).path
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

    fn worth_passing<'a>(&self, state: &'a NodeState) -> Option<&'a Arc<Blob>> {
        let least = if self.mount.is_writable() { LEAST_BYTES_TO_PASS_WHEN_WRITABLE } else { SMALL_MAX };
        state.blob.as_ref().filter(|blob| blob.len() > least && state.draft.is_none())
    }

    /// The cache's copy, where a reader can be given that. The caller has the node's turn, so its bytes stay the same.
    pub async fn cached_backing(&self, node: &Node, mode: OpenMode) -> Option<File> {
        let source = {
            let state = node.state.lock();
            self.worth_passing(&state).filter(|_| !mode.write && self.may_back(&state))?.source().ok()?
        };
        let Whereabouts::Stored(target) = source.into() else { return None };
        self.reads.reader().backing(&target).await
    }

    /// Registers the file that the kernel can use by itself, if there is one and that is wise.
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
        let registered = self.mount.kernel.get()?.register_backing(&opened);
        let backing =
            registered.inspect_err(|error| tracing::info!("no passthrough for this file: {error}")).ok()?;
        Some(Backed { backing, file, handles: 0 })
    }

    /// Writes that we don't see can't wait for room, be uploaded while open, or be known to have ended.
    fn may_write_directly(&self, state: &NodeState, mode: OpenMode) -> bool {
        let (Some(writer), Some(path)) = (&self.mount.writer, &state.path) else { return false };
        let is_watched =
            mode.sync || writer.rules().is_live(path) || self.mount.options.fsync == Fsync::Remote;
        mode.write && !is_watched && (!mode.read || writer.shows_mappings()) && writer.room().is_ample()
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
