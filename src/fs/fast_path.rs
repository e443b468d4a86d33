//! Choosing between the kernel's two fast paths, which exclude each other on one mount.

use super::Fs;
use crate::config::{Consistency, FastPath};
use crate::index::IndexStats;

/// Passthrough saves about as much on this many bytes as no-open saves on one open and release.
const BYTES_WORTH_AN_OPEN: u64 = 256 << 10;

#[derive(Clone)]
pub struct Choice {
    /// Never `Auto`.
    pub path: FastPath,
    pub reason: String,
}

impl Fs {
    /// Fixed at the first open: the kernel can't go back from no-open.
    pub(super) fn fast_path(&self) -> FastPath {
        self.fast_path.get_or_init(|| self.choose_fast_path()).path
    }

    pub(super) fn choose_fast_path(&self) -> Choice {
        let no_open_obstacle = match self.options.consistency {
            _ if self.is_writable() => Some("the mount is writable"),
            Consistency::Snapshot => None,
            Consistency::Ttl | Consistency::Open => Some("consistency is not snapshot"),
        };
        let passthrough_obstacle = self.kernel.get().and_then(|kernel| kernel.passthrough_obstacle());
        let passthrough_obstacle = passthrough_obstacle
            .or((self.options.cache_dirs.is_empty() && !self.is_writable())
                .then(|| "there is no disk cache".into()));
        choose(self.options.fast_path, no_open_obstacle, passthrough_obstacle, &self.index.stats())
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
