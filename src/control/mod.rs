//! The socket protocol between commands and a running daemon.
//!
//! - A command finds its daemon from the mount table alone. It makes no call on the mount, which may be
//!   hung or dead, and reads no environment variable.
//! - The daemon obeys only its own user and root, and in calls about a mount's files also their owner.
//! - A command talks only to a daemon run by root, by the command's user, or by the owner of the mount.
//! - The keeper holds the sockets. If a server dies, a command asks the next one again, so calls can be repeated.
//! - A daemon outlives upgrades of the binary, so calls and fields are only ever added. Readers ignore
//!   fields they don't know and give defaults to those they miss.

mod address;
mod calls;
mod client;
mod detach;
mod host;
mod manage;
mod reading;
mod server;
mod table;
mod wire;

pub use calls::*;
pub use client::{Client, ClientError};
pub use detach::{DetachError, WhenBusy};
pub use host::{Host, Served};
pub use manage::{History, Set, Steward, Upgrade};
pub use reading::{Evict, Prefetch, Selection, resume_prefetches};
pub use server::{Call, Listener, PROGRESS_INTERVAL, Reporter, every};
pub use table::{Device, MountEntry, MountTable, descriptor_named};
pub use wire::{Place, encode};
