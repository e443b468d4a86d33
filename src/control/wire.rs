//! The format on the socket: one JSON value a line.
//!
//! The daemon speaks first, with a [`Greeting`] or a refusal. Then each [`Request`] gets any number of
//! progress lines and one `done` or `error` line. Hanging up cancels the request.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Device;

/// Raised only by a change that an older command would misread.
pub const PROTOCOL: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Request<A> {
    pub call: String,
    pub args: A,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line<P, R> {
    Progress(P),
    Done(R),
    Error(String),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Greeting {
    pub protocol: u32,
    pub mount_point: PathBuf,
    pub mounts: Vec<Offered>,
}

/// One of the daemon's kernel mounts.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Offered {
    pub mount_point: PathBuf,
    pub is_dir: bool,
    pub mounted: bool,
    pub device: Option<Device>,
    /// Tells the daemon's own mount from bind mounts of it and copies in other namespaces.
    pub mount_id: Option<u64>,
}

/// A file or directory in one of a daemon's mounts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The mount's position in `Status::mounts`.
    pub mount: usize,
    /// Relative to the mount's root, which is "".
    pub path: String,
}

pub fn encode(value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}
