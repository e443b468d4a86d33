//! The cache's part of `warmfs status`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheStatus {
    pub ram_bytes: u64,
    pub ram_limit_bytes: u64,
    /// Allocated on all drives, by all daemons that use them.
    pub disk_bytes: u64,
    pub disk_limit_bytes: u64,
    pub pinned_bytes: u64,
    pub drives: Vec<DriveStatus>,
    pub shared: Option<SharedStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DriveStatus {
    pub path: PathBuf,
    pub bytes: u64,
    /// The least of those of the daemons that use it.
    pub limit_bytes: u64,
    /// Says so if their limits differ.
    pub notice: Option<String>,
    pub pinned_bytes: u64,
    /// Why the drive is passed over at the moment.
    pub problem: Option<String>,
    pub recent_latency_micros: u64,
    pub usual_latency_micros: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SharedStatus {
    /// The URL without its user and password.
    pub address: String,
    /// Why the tier, or a part of it, is passed over at the moment.
    pub problem: Option<String>,
}
