//! What `prefetch` and `evict` ask and answer. These cross the control socket and appear in `--json`.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Files to bring into the cache.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PrefetchRequest {
    /// Files and directories inside the mount, `""` for its root. They are fetched in this order.
    pub paths: Vec<String>,
    pub pin: bool,
    pub shard: Option<Shard>,
}

/// One of `count` disjoint parts of a set of files. Nodes that take one each cover the set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// From 0.
    pub index: u32,
    pub count: u32,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.split_once('/').and_then(|(index, count)| {
            Some(Self { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
        });
        numbers
            .filter(|shard| shard.index < shard.count)
            .ok_or_else(|| "expected I/N with I from 0 to N-1, such as 0/8".to_owned())
    }
}

/// How far a prefetch has come. The totals are fixed before the first byte is fetched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PrefetchProgress {
    pub files: u64,
    pub bytes: u64,
    pub files_done: u64,
    pub bytes_done: u64,
    /// The part of `bytes_done` that was neither cached nor on its way there.
    pub bytes_fetched: u64,
}

impl std::ops::AddAssign for PrefetchProgress {
    fn add_assign(&mut self, other: Self) {
        self.files += other.files;
        self.bytes += other.bytes;
        self.files_done += other.files_done;
        self.bytes_done += other.bytes_done;
        self.bytes_fetched += other.bytes_fetched;
    }
}

/// Files to drop from the cache.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EvictRequest {
    /// Files and directories inside the mount, `""` for its root.
    pub paths: Vec<String>,
    /// Whether pinned files go too.
    pub unpin: bool,
}

/// What an eviction dropped, and what it had to leave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evicted {
    pub files: u64,
    pub bytes: u64,
    /// Pinned, or held as one of the newest checkpoints.
    pub files_kept: u64,
}

impl std::ops::AddAssign for Evicted {
    fn add_assign(&mut self, other: Self) {
        self.files += other.files;
        self.bytes += other.bytes;
        self.files_kept += other.files_kept;
    }
}
