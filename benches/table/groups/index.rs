//! Five million objects, which exist only as a listing or a manifest.

use std::fmt::Write;

use rig::{Action, Kind, MIB, Mount, Reply};
use serde_json::json;

use super::Group;
use crate::bench::{Bench, DISTANT, LOOPBACK, settle, timed};
use crate::datasets::small_file;
use crate::loads;
use crate::row::Row;
use crate::row::Target::{AtMost, Time};

const OBJECTS: usize = 5_000_000;
const PER_DIR: usize = 1000;
const INDEX_BYTES: &str = "bytes an object";
const HEAP: &str = "MiB of heap";
const REQUESTS: &str = "requests";
const FEW_FILES: &str = "5,000 files";

pub const LISTED: Group = Group {
    rows: &[Row::main(
        "index-size",
        "The index of 5 million objects, after `find` and stat over all",
        &[AtMost(100.0, INDEX_BYTES), AtMost(200.0, HEAP)],
    )],
    run: listed,
};

pub const REVISION: Group = Group {
    rows: &[Row::main(
        "index-remount",
        "Second mount of a revision of 5 million files",
        &[Time(2.0, &[FEW_FILES]), AtMost(2.0, REQUESTS)],
    )],
    run: revision,
};

const REMOUNT: &str = "a remount";
const KEEPER: &str = "MiB resident in the keeper";
const KEEPERS_OWN: &str = "MiB of that its own, not the binary's";

pub const TAKEOVER: Group = Group {
    rows: &[Row::main(
        "takeover",
        "The pause when the server is killed, with 5 million files indexed and 1,000 open",
        &[Time(2.0, &[REMOUNT]), AtMost(10.0, KEEPER), AtMost(10.0, KEEPERS_OWN)],
    )],
    run: takeover,
};

/// Sizes don't vary between rounds as times do, so this runs once.
fn listed(bench: &Bench) {
    if bench.round.get() > 0 {
        return;
    }
    let (count, machine) = (bench.scaled(OBJECTS), bench.machine(LOOPBACK));
    machine.proxy.rule(move |request| match request.kind {
        Kind::List => Reply::listing(request, count, |index| {
            let (path, size) = small_file(index, PER_DIR);
            (format!("listed/{path}"), size as u64)
        })
        .into(),
        _ => Action::Pass,
    });
    let mount = bench.mount(&machine, "listed", "");
    let bytes = (0..count).map(|index| small_file(index, PER_DIR).1).sum();
    assert_eq!(loads::find_and_stat(mount.path()), (count, bytes));
    let index_bytes = mount.status()["mounts"][0]["index"]["index_bytes"].as_f64().expect("the index's size");
    bench.sheet.add("index-size", INDEX_BYTES, index_bytes / count as f64);
    let memory = bench.sheet.add_memory("index-size", &mount);
    bench.sheet.add("index-size", HEAP, memory.heap as f64);
}

/// Stores the manifest that `publish` would write for `count` files.
fn store_manifest(bench: &Bench, prefix: &str, count: usize) {
    const PER_PART: usize = 100_000;
    let (mut random, mut parts) = (fastrand::Rng::with_seed(1), Vec::new());
    for first in (0..count).step_by(PER_PART) {
        let mut lines = String::new();
        for (path, size) in (first..count.min(first + PER_PART)).map(|index| small_file(index, PER_DIR)) {
            let [high, low, etag] = [(); 3].map(|()| random.u128(..));
            let hashes = format!(r#""sha256":"{high:032x}{low:032x}","etag":"{etag:032x}""#);
            let _ = writeln!(lines, r#"{{"path":"{path}","size":{size},{hashes}}}"#);
        }
        let part = zstd::bulk::compress(lines.as_bytes(), 1).expect("a compressed part");
        let sha256 = rig::sha256(&part);
        parts.push(json!({"sha256": sha256, "size": part.len()}));
        bench.bucket.put(&format!("{prefix}/.warmfs/parts/{sha256}.jsonl.zst"), part);
    }
    let head =
        json!({"format": 1, "status": "complete", "file_count": count, "sorted": true, "parts": parts});
    bench.bucket.put(&format!("{prefix}/_SUCCESS.json"), head.to_string());
}

/// A mount is of no use until its last file can be found.
fn with_last_file(mount: Mount, count: usize) -> Mount {
    let (path, size) = small_file(count - 1, PER_DIR);
    assert_eq!(mount.join(path).metadata().expect("the last file").len(), size as u64);
    mount
}

fn takeover(bench: &Bench) {
    const SAMPLES: usize = 5;
    let (machine, prefix, count) = (bench.machine(DISTANT), "manifest-many", bench.scaled(OBJECTS));
    bench.once(prefix, || store_manifest(bench, prefix, count));
    // With no-open, the server would know of no open file.
    let mount = || with_last_file(bench.mount(&machine, prefix, "fast_path=off,prefetch=off"), count);
    mount().unmount();
    for _ in 0..SAMPLES {
        let (seconds, mount) = timed(mount);
        bench.sheet.add("takeover", REMOUNT, seconds);
        let open = |index| std::fs::File::open(mount.join(small_file(index, PER_DIR).0)).expect("a file");
        let files: Vec<_> = (0..count).step_by(count / 1000).map(open).collect();
        settle(&machine);
        let server = nix::unistd::Pid::from_raw(mount.daemon.server_pid().expect("a server").cast_signed());
        let (seconds, ()) = timed(|| {
            nix::sys::signal::kill(server, rig::Signal::SIGKILL).expect("killing the server");
            drop(open(count - 2));
        });
        assert_eq!(mount.status()["restarts_total"], 1);
        bench.record("takeover", seconds, &mount);
        for (column, field) in [(KEEPER, "VmHWM"), (KEEPERS_OWN, "RssAnon")] {
            bench.sheet.add(
                "takeover",
                column,
                rig::memory_of(mount.daemon.pid(), field) as f64 / MIB as f64,
            );
        }
        drop(files);
        mount.unmount();
    }
}

fn revision(bench: &Bench) {
    let machine = bench.machine(DISTANT);
    let revisions = [("manifest-many", bench.scaled(OBJECTS)), ("manifest-few", bench.scaled(5000))];
    let mount_and_stat = |prefix, count| with_last_file(bench.mount(&machine, prefix, ""), count);
    for (prefix, count) in revisions {
        bench.once(prefix, || store_manifest(bench, prefix, count));
        let mount = mount_and_stat(prefix, count);
        settle(&machine);
        bench.sheet.add_memory("index-remount", &mount);
        mount.unmount();
    }
    for (prefix, count) in bench.in_turn(&revisions) {
        machine.proxy.reset();
        let (seconds, mount) = timed(|| mount_and_stat(prefix, count));
        if prefix == revisions[0].0 {
            settle(&machine);
            bench.record("index-remount", seconds, &mount);
            bench.sheet.add("index-remount", REQUESTS, machine.proxy.total() as f64);
        } else {
            bench.sheet.add("index-remount", FEW_FILES, seconds);
        }
        mount.unmount();
    }
}
