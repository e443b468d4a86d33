//! The order in which changes reach the store.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use rig::{Kind, Mount, Rig};

use crate::{PATHS, files, hold, stored, sync_times_out};

fn save(mount: &Mount, step: u32) {
    for name in ["shard-0", "shard-1", ".metadata.tmp"] {
        mount.write(&format!("ckpt-{step}/{name}"), name);
    }
    let dir = mount.join(format!("ckpt-{step}"));
    fs::rename(dir.join(".metadata.tmp"), dir.join(".metadata")).unwrap();
}

/// Every finished write to a file, as "put KEY" or "delete KEY".
fn changes(rig: &Rig) -> Vec<String> {
    let done =
        rig.proxy.completed().into_iter().filter(|r| !r.key.contains(".warmfs/") && !r.key.ends_with('/'));
    let changes = done.filter(|r| r.stores() || r.kind == Kind::Delete);
    changes
        .map(|r| format!("{} {}", if r.stores() { "put" } else { "delete" }, &r.key["out/".len()..]))
        .collect()
}

#[test]
fn markers_and_deletes_wait_for_earlier_files_and_other_files_do_not() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    save(&mount, 1);
    let mount = mount.remount();
    rig.proxy.reset();
    let gate = hold(&rig, "ckpt-2/shard-0");
    save(&mount, 2);
    symlink("ckpt-2", mount.join("last")).unwrap();
    ["shard-0", ".metadata", "shard-1"]
        .iter()
        .for_each(|it| fs::remove_file(mount.join("ckpt-1").join(it)).unwrap());
    mount.write("later", "later");
    sync_times_out(&rig, &mount, "ckpt-2/shard-0");
    rig.warmfs(["sync", &mount.arg("last/shard-0"), "--timeout", "100ms"]).fails(1, "ckpt-2/shard-0");
    rig::wait_until("the other files are stored", || changes(&rig).len() == 2);
    gate.open();
    mount.sync().ok();
    let expected =
        ["put ckpt-2/shard-0", "put ckpt-2/.metadata", "put last.warmfs-symlink", "delete ckpt-1/.metadata"];
    assert_eq!(changes(&rig)[2..6], expected);
    assert_eq!(changes(&rig).len(), 8);
}

#[test]
fn a_directory_rename_copies_markers_last_and_deletes_them_first() {
    let rig = rig::new!();
    rig.bucket.put_many(["a", "state.json", "z"].map(|name| (format!("out/tmp/{name}"), name)));
    let mount = rig.mount("out", "rw");
    fs::rename(mount.join("tmp"), mount.join("final")).unwrap();
    mount.sync().ok();
    assert_eq!(changes(&rig)[2..4], ["put final/state.json", "delete tmp/state.json"]);
}

#[test]
fn saves_that_outrun_the_link_skip_checkpoints_but_the_store_advances() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, "ckpt-1/shard-0"));
    save(&mount, 1);
    sync_times_out(&rig, &mount, "ckpt-1/shard-0");
    for step in 2..=5 {
        save(&mount, step);
        fs::remove_dir_all(mount.join(format!("ckpt-{}", step - 1))).unwrap();
    }
    // The last deletes join the waiting batch only after a pause, which a busy machine could let the upload win.
    sync_times_out(&rig, &mount, "ckpt-1/shard-0");
    gate.open();
    mount.sync().ok();
    let markers: Vec<_> = changes(&rig).into_iter().filter(|change| change.ends_with(".metadata")).collect();
    let expected = ["put ckpt-1/.metadata", "put ckpt-5/.metadata", "delete ckpt-1/.metadata"];
    assert_eq!(markers, expected);
    assert_eq!(rig.bucket.files("out").len(), 3);
}

#[test]
fn a_withdrawn_marker_is_gone_before_its_shards_are_overwritten() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    save(&mount, 1);
    mount.sync().ok();
    rig.proxy.reset();
    fs::remove_file(mount.join("ckpt-1/.metadata")).unwrap();
    save(&mount, 1);
    mount.sync().ok();
    let changes = changes(&rig);
    assert_eq!(
        [&changes[0], &changes[3]],
        ["delete ckpt-1/.metadata", "put ckpt-1/.metadata"],
        "{changes:?}"
    );
}

#[test]
fn unlink_then_create_is_one_overwrite() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    symlink("old", mount.join("last")).unwrap();
    let gate = hold(&rig, "busy");
    mount.sync().ok();
    // With a batch stuck ahead of it, no pause of this test can split the two calls.
    ["busy", "_SUCCESS"].iter().for_each(|name| mount.write(name, ""));
    sync_times_out(&rig, &mount, "busy");
    fs::remove_file(mount.join("last")).unwrap();
    symlink("new", mount.join("last")).unwrap();
    gate.open();
    mount.sync().ok();
    assert_eq!(changes(&rig)[3..], ["put last.warmfs-symlink"]);
    assert_eq!(rig.bucket.get("out/last.warmfs-symlink"), b"new");
}

#[test]
fn live_files_are_uploaded_while_open_and_checkpoints_never() {
    for options in PATHS {
        let rig = rig::new!();
        let mount = rig.mount("out", &format!("{options},live_interval=200ms"));
        let (mut log, mut weights) =
            (File::create(mount.join("train.log")).unwrap(), File::create(mount.join("w")).unwrap());
        weights.write_all(b"half").unwrap();
        for (line, so_far) in [("one\n", "one\n"), ("two\n", "one\ntwo\n")] {
            log.write_all(line.as_bytes()).unwrap();
            rig::wait_until("the log is stored", || {
                rig.bucket.files("out") == files([("train.log", so_far)])
            });
        }
        // This forks, and the child's exit flushes both files. They are still open, and hold nothing back.
        mount.write("_SUCCESS", "");
        mount.sync().ok();
        assert_eq!(rig.bucket.files("out"), files([("train.log", "one\ntwo\n"), ("_SUCCESS", "")]));
    }
}

#[test]
fn a_file_that_only_a_child_still_has_open_is_passed_over_and_stored_when_it_ends() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let mut trace = File::create(mount.join("trace")).unwrap();
    trace.write_all(b"trace").unwrap();
    let mut child = std::process::Command::new("sleep").arg("600").stdout(trace).spawn().unwrap();
    mount.write("_SUCCESS", "");
    let waited = rig.warmfs(["sync", &mount.arg(""), "--timeout", "20s"]);
    let early = stored(&rig);
    child.kill().and_then(|()| child.wait()).unwrap();
    waited.ok();
    assert_eq!(early, ["out/_SUCCESS"]);
    rig::wait_until("the file is stored", || rig.bucket.exists("out/trace"));
    assert_eq!(rig.bucket.get("out/trace"), b"trace");
}

#[test]
fn the_markers_of_many_directories_are_stored_in_parallel() {
    let rig = rig::new!();
    let (mount, _gate) = (rig.mount("out", "rw"), hold(&rig, "state.json"));
    (0..40).for_each(|run| mount.write(&format!("run-{run}/state.json"), "{}"));
    // None is ever answered, so these are all under way at once.
    rig::wait_until("several markers are held", || {
        let puts = rig.proxy.requests(Kind::Put);
        let markers = puts.iter().map(|put| &put.key).filter(|key| key.ends_with("state.json"));
        markers.collect::<BTreeSet<_>>().len() >= 4
    });
}

#[test]
fn rapid_appends_collapse_and_do_not_starve_a_marker() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let (mut written, mut count) = (Vec::new(), 0);
    let mut append = || {
        let event = format!("event {count}\n");
        let mut file = OpenOptions::new().create(true).append(true).open(mount.join("x.tfevents.1")).unwrap();
        file.write_all(event.as_bytes()).unwrap();
        written.extend(event.bytes());
        count += 1;
        count
    };
    append();
    mount.write("_SUCCESS", "");
    while append() < 500 || !stored(&rig).contains(&"out/_SUCCESS".into()) {}
    mount.sync().ok();
    assert_eq!(rig.bucket.get("out/x.tfevents.1"), written);
    assert!(stored(&rig).len() <= 6, "{:?}", stored(&rig));
}

#[test]
fn with_remote_fsync_the_store_has_the_file_when_fsync_returns() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,fsync=remote");
    let mut file = File::create(mount.join("file")).unwrap();
    for (part, so_far) in [("one", "one"), ("two", "onetwo")] {
        file.write_all(part.as_bytes()).unwrap();
        file.sync_all().unwrap();
        assert_eq!(rig.bucket.get("out/file"), so_far.as_bytes());
    }
    drop(file);
    mount.unmount();
    assert_eq!(stored(&rig).len(), 2);
}

#[test]
fn a_marker_that_is_synced_while_open_waits_for_earlier_files() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw,fsync=remote"), hold(&rig, "shard"));
    mount.write("shard", "weights");
    let mut marker = File::create(mount.join("latest")).unwrap();
    marker.write_all(b"1").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| marker.sync_all().unwrap());
        gate.wait_for(1);
        std::thread::sleep(Duration::from_secs(1));
        gate.open();
    });
    assert_eq!(changes(&rig), ["put shard", "put latest"]);
}

#[test]
fn remote_fsync_does_not_wait_for_its_own_file_to_close() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,fsync=remote");
    // With its opener gone, nothing else shows that the file is still open.
    let path = mount.join("file");
    let mut file = std::thread::spawn(|| File::create(path).unwrap()).join().unwrap();
    file.write_all(b"one").unwrap();
    drop(file.try_clone().unwrap());
    let syncing = std::thread::spawn(move || file.sync_all().map(|()| file));
    rig::wait_until("fsync returns", || syncing.is_finished());
    assert_eq!(rig.bucket.get("out/file"), b"one");
    syncing.join().unwrap().unwrap();
}

#[test]
fn the_newest_checkpoints_stay_resident() {
    let rig = rig::new!();
    let (weights, shard) = (rig::data(1, 6 * rig::MIB), rig::data(2, 4 * rig::MIB));
    rig.bucket.put_many((0..12).map(|number| (format!("out/data/{number}"), &shard)));
    let mount = rig.mount("out", "rw,cache_size=32M,keep_local=1,fast_path=off");
    for step in 1..=2 {
        mount.write(&format!("checkpoint-{step}/weights"), &weights);
        mount.sync().ok();
        rig::wait_until("the spool is empty", || crate::uploads(&mount)["spool_bytes"] == 0);
    }
    rig.warmfs(["evict", &mount.arg("")]).ok();
    (0..12).for_each(|number| drop(mount.read(&format!("data/{number}"))));
    rig.proxy.reset();
    rig::assert_same(&mount.read("checkpoint-2/weights"), &weights);
    assert_eq!(rig.proxy.count(Kind::Get), 0);
    rig::assert_same(&mount.read("checkpoint-1/weights"), &weights);
    assert!(rig.proxy.count(Kind::Get) > 0);
}
