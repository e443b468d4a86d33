//! Starting and ending mounts, and talking to their daemons.

mod control;
mod ending;
mod helpers;
mod layout;
mod namespace;
mod privilege;
mod starting;

use std::path::Path;

use rig::{Action, Gate, Kind, Rig};

/// A machine whose bucket holds `data/a`.
fn with_data() -> Rig {
    let rig = rig::new!();
    rig.bucket.put("data/a", "alpha");
    rig
}

fn arg(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Keeps uploads of `key` from the store until the gate opens.
fn hold_upload(rig: &Rig, key: &'static str) -> Gate {
    let gate = Gate::closed();
    rig.proxy.on(move |r| r.kind == Kind::Put && r.key == key, Action::Hold(gate.clone()));
    gate
}

/// An orphan stays a zombie where nothing reaps it.
fn has_exited(pid: u64) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}
