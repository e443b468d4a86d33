//! Servers, faults and mounts for the tests and benchmarks.
//!
//! Everything blocks, and panics with the cause when it fails. Nothing outlives the test process.
//!
//! ```ignore
//! use rig::{Action, Gate, Kind, Reply};
//!
//! let rig = rig::new!();                        // a fresh bucket, a proxy before it, private directories
//! let shard = rig::data(1, 5 * rig::MIB);       // seeded bytes
//! rig.bucket.put("data/shard", &shard);         // an independent client that bypasses the proxy
//!
//! let cut = rig.proxy.first(1, |r| r.kind == Kind::Get, Action::CutBody(1000));
//! let mount = rig.mount("data", "prefetch=off");              // prefix, options
//! rig::assert_same(&mount.read("shard"), &shard);
//! assert_eq!(cut.fired(), 1);
//! assert_eq!(rig.proxy.count(Kind::Head), 0);
//! let mount = mount.remount();                  // same cache, spool, options and mount point
//!
//! let gate = Gate::closed();
//! rig.proxy.on(|r| r.kind == Kind::Put && r.key == "out/a", Action::Hold(gate.clone()));
//! let out = rig.mount("out", "rw");
//! out.write("a", b"bytes");
//! gate.wait_for(1);
//! gate.open();
//! out.sync().ok();
//!
//! rig.proxy.on(|r| r.kind == Kind::Put, Reply::error(403, "AccessDenied"));
//! rig.warmfs_with(["publish", "/some/dir", &rig.url("rev")], "timeout=2s").fails(1, "denied");
//! let other = rig.node();                       // a second machine: same bucket, own proxy, cache, spool
//! ```
//!
//! [`Proxy`] has the rules, link settings, counters and request log; [`Mount`] the signals and status.
//! `RIG_STORE` picks the [`Server`]. `RIG_SETTING` is `pid-namespace`, `overlayfs` or `both`,
//! and calls [`Node::use_pid_namespace`], [`Node::use_overlayfs`] or both on every rig.

mod bucket;
mod data;
mod mount;
mod node;
mod process;
mod proxy;
mod scratch;
mod server;
mod sidecar;
mod slow;
mod wait;

pub use bucket::{Bucket, OpenUpload};
pub use data::{GIB, KIB, MIB, assert_same, data, files_under, sha256, write_file};
pub use mount::Mount;
pub use nix::sys::signal::Signal;
pub use node::{Node, Rig};
pub use process::{Output, Process, free_port, memory_of, run};
pub use proxy::{Action, Exchange, Filter, Gate, Headers, Kind, Link, Proxy, Reply, Request, Rule};
pub use scratch::{Freezer, SmallDisk, TempDir, is_mounted};
pub use server::{Endpoint, SecureServer, Server};
pub use slow::SlowDir;
pub use wait::{PATIENCE, wait_for, wait_until};

/// A [`Rig`] around the `warmfs` that Cargo built for this test, on a fresh [`Bucket`] or the given one.
#[macro_export]
macro_rules! new {
    () => {
        $crate::new!($crate::Bucket::fresh())
    };
    ($bucket:expr) => {
        $crate::Rig::new(env!("CARGO_BIN_EXE_warmfs"), $bucket)
    };
}
