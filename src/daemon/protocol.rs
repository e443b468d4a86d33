//! What a keeper and its servers say to each other. After an upgrade they are of different releases, so fields are
//! only added, with defaults, and a message that isn't understood is passed over.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::control::{Backlog, History};
use crate::manifest::Input;
use crate::read::PrefetchProgress;

/// The name of the descriptor of a mount point of `/dev/fd/N`.
pub const HANDED_DESCRIPTOR: &str = "descriptor";

/// Where a daemon runs.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Ground {
    Foreground,
    Background,
}

/// What a daemon has to tell the user.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Notice(String),
    Prefetching(PrefetchProgress),
    Ready { pid: u32 },
    Draining(Backlog),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    /// A [`crate::config::MountPlan`].
    pub plan: serde_json::Value,
    pub mount_point: OsString,
    pub ground: Ground,
    /// The mounts last until [`Order::Finish`].
    pub is_job: bool,
    pub keeper_pid: u32,
    /// Environment variables that are sent here and not at the exec, where other processes could read them.
    pub variables: Vec<(OsString, OsString)>,
    /// The version of the state to take over. Absent for the first server.
    pub state_version: Option<u32>,
    /// The last server may have had other namespaces.
    pub has_moved: bool,
}

/// From the keeper. A server gets `Start`, any number of `Inherit` and `History`, `Go`, and then the others.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Start(Box<Start>),
    /// Comes with a descriptor.
    Inherit(String),
    History(History),
    Go,
    Signal {
        is_ctrl_c: bool,
    },
    Finish {
        seal: bool,
    },
}

/// From a server.
#[derive(Serialize, Deserialize)]
pub enum Word {
    /// The server can do what `Start` asks, and will keep state of this version. It has changed nothing yet.
    Fit(u32),
    /// Comes with a descriptor.
    Hold(String),
    Release(String),
    Forfeit(String),
    Event(Event),
    Stopping,
    /// Comes with the new program. The number is the command's.
    Upgrade(u64),
    /// The server's last message.
    Done(Outcome),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub error: Option<String>,
    pub traffic: Traffic,
}

/// What a job's mounts read and wrote.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub inputs: Vec<Input>,
    pub outputs: Vec<Input>,
    pub requests: BTreeMap<String, u64>,
    pub bytes: BTreeMap<String, u64>,
}
