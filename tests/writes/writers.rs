//! Several nodes that write one checkpoint, and nodes that are lost with their spool.

use std::path::Path;
use std::{fs, io};

use rig::{Mount, Rig};

use crate::{files, hold, stored, sync_times_out, uploads};

const MANY: &str = "rw,writers=many";

fn pair() -> (Rig, Mount, Rig, Mount) {
    let first = rig::new!();
    let second = first.node();
    let mounts = (first.mount("out", MANY), second.mount("out", MANY));
    (first, mounts.0, second, mounts.1)
}

fn write_shards(ranks: [&Mount; 2], dir: &str) {
    ranks.iter().enumerate().for_each(|(rank, mount)| mount.write(&format!("{dir}/shard-{rank}"), "shard"));
}

#[test]
fn a_marker_and_a_delete_wait_for_another_nodes_shard() {
    let (fast, rank0, slow, rank1) = pair();
    rank0.write("old", "old");
    rank0.sync().ok();
    let gate = hold(&slow, "shard-1");
    write_shards([&rank0, &rank1], "step-1");
    rank0.write("step-1/.metadata", "both");
    fs::remove_file(rank0.join("old")).unwrap();
    fast.warmfs(["sync", &rank0.arg(""), "--timeout", "4s"]).fails(1, ".metadata");
    assert_eq!(fast.bucket.files("out"), files([("old", "old"), ("step-1/shard-0", "shard")]));
    gate.open();
    rank0.sync().ok();
    let whole =
        files([("step-1/.metadata", "both"), ("step-1/shard-0", "shard"), ("step-1/shard-1", "shard")]);
    assert_eq!(fast.bucket.files("out"), whole);
    assert_eq!(rig::files_under(rank1.path()), whole);
}

#[test]
fn opening_listing_and_renaming_wait_for_what_another_node_has_closed() {
    type Check = fn(&Mount);
    let checks: [Check; 3] = [
        |mount| assert_eq!(mount.read("tmp/shard-1"), b"shard"),
        |mount| assert_eq!(mount.list("tmp"), ["shard-0", "shard-1"]),
        |mount| {
            fs::rename(mount.join("tmp"), mount.join("final")).unwrap();
            assert_eq!(mount.list("final"), ["shard-0", "shard-1"]);
        },
    ];
    for check in checks {
        let (fast, rank0, slow, rank1) = pair();
        let gate = hold(&slow, "shard-1");
        write_shards([&rank0, &rank1], "tmp");
        fast.proxy.reset();
        std::thread::scope(|scope| {
            let checking = scope.spawn(|| check(&rank0));
            let looks = || fast.proxy.log().iter().filter(|r| r.target.contains("owed")).count();
            rig::wait_until("it waits for the other node", || looks() > 6 || checking.is_finished());
            gate.open();
        });
    }
}

#[test]
fn what_another_node_has_just_written_can_be_removed_or_renamed() {
    type Change = fn(&Path) -> io::Result<()>;
    let changes: [(&str, Change); 3] = [
        ("unlinked", |dir| fs::remove_file(dir.join("part"))),
        ("renamed", |dir| fs::rename(dir.join("part"), dir.join("final"))),
        ("removed", |dir| fs::remove_dir_all(dir)),
    ];
    let (rig, rank0, _other, rank1) = pair();
    for (dir, change) in changes {
        fs::create_dir(rank0.join(dir)).unwrap();
        rank1.write(&format!("{dir}/part"), "part");
        assert_eq!(rank0.list(dir), ["part"]);
        assert_eq!(rank0.read(&format!("{dir}/part")), b"part");
        change(&rank0.join(dir)).unwrap();
    }
    rank0.sync().ok();
    assert_eq!(rig.bucket.files("out"), files([("renamed/final", "part")]));
}

#[test]
fn a_file_that_another_node_keeps_open_holds_nothing_back() {
    let (fast, rank0, _slow, rank1) = pair();
    let _open = fs::File::create(rank1.join("trace.bin")).unwrap();
    rig::wait_until("the note is stored", || !fast.bucket.list("out/.warmfs/owed/").is_empty());
    rank0.write("_SUCCESS", "");
    rank0.sync().ok();
    assert_eq!(stored(&fast), ["out/_SUCCESS"]);
}

#[test]
fn a_lost_node_holds_back_only_its_own_checkpoint() {
    let (fast, rank0, slow, rank1) = pair();
    rank0.write("step-1/.metadata", "1");
    rank0.sync().ok();
    let gate = hold(&slow, "shard-1");
    write_shards([&rank0, &rank1], "step-2");
    gate.wait_for(1);
    rank1.kill();
    rank0.write("step-2/.metadata", "2");
    rank0.write("latest", "step-2");
    fs::remove_dir_all(rank0.join("step-1")).unwrap();
    rank0.sync().fails(1, "stopped while it owed files");
    let lost = uploads(&rank0)["lost_writers"][0].clone();
    assert_eq!(lost["dirs"], serde_json::json!(["step-2"]));
    assert_eq!(fast.bucket.files("out"), files([("step-1/.metadata", "1"), ("step-2/shard-0", "shard")]));

    ["step-3/shard-0", "step-3/.metadata"].iter().for_each(|name| rank0.write(name, "3"));
    rank0.write("latest", "step-3");
    rig::wait_until("the next checkpoint commits", || !fast.bucket.exists("out/step-1/.metadata"));
    assert_eq!(
        (fast.bucket.get("out/latest"), fast.bucket.exists("out/step-2/.metadata")),
        (b"step-3".into(), false)
    );

    // The node comes back.
    slow.proxy.clear_rules();
    slow.warmfs_with(["recover"], "").ok();
    rig::wait_until("the marker follows", || fast.bucket.exists("out/step-2/.metadata"));
    assert!(fast.bucket.exists("out/step-2/shard-1"));
    rank0.unmount();
}

/// A node that stored `checkpoint-1`, and died with half of `checkpoint-2` and of `other` uploaded.
fn lose_a_node() -> Rig {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    mount.write("checkpoint-1/weights", "1");
    mount.sync().ok();
    hold(&rig, "slow");
    for name in ["checkpoint-2/weights", "checkpoint-2/slow", "other/fast", "other/slow"] {
        mount.write(name, "2");
    }
    sync_times_out(&rig, &mount, "checkpoint-2/slow");
    rig::wait_until("half is stored", || stored(&rig).len() == 3);
    mount.kill();
    rig.proxy.clear_rules();
    rig
}

#[test]
fn a_half_uploaded_checkpoint_shows_as_incomplete_until_it_is_saved_again() {
    let lost = lose_a_node();
    let (fresh, shown) = (lost.node(), [".incomplete-checkpoint-2", "checkpoint-1", "other"]);
    assert_eq!(fresh.mount("out", "ro").list(""), shown);
    let mount = fresh.mount("out", "rw");
    assert_eq!(
        (mount.list(""), mount.read(".incomplete-checkpoint-2/weights")),
        (shown.map(String::from).into(), b"2".into())
    );
    assert!(fresh.bucket.exists("out/checkpoint-2/weights"));

    mount.write("checkpoint-2/weights", "again");
    let expected = files([
        (".incomplete-checkpoint-2/weights", "2"),
        ("checkpoint-1/weights", "1"),
        ("checkpoint-2/weights", "again"),
        ("other/fast", "2"),
    ]);
    assert_eq!(rig::files_under(mount.remount().path()), expected);
    assert_eq!((fresh.bucket.files("out"), fresh.bucket.list("out/.warmfs/owed")), (expected, vec![]));

    // The old node's shards must not get into the new checkpoint.
    lost.warmfs_with(["recover"], "").fails(1, "another node has given up on");
    assert!(!fresh.bucket.exists("out/checkpoint-2/slow") && fresh.bucket.exists("out/other/slow"));
}

#[test]
fn an_incomplete_checkpoint_gets_its_name_back_when_the_node_delivers() {
    let lost = lose_a_node();
    let mount = lost.node().mount("out", "ro");
    assert_eq!(mount.list("")[0], ".incomplete-checkpoint-2");
    lost.warmfs_with(["recover"], "").ok();
    lost.warmfs(["refresh", &mount.arg("")]).ok();
    assert_eq!(mount.list(""), ["checkpoint-1", "checkpoint-2", "other"]);
    assert_eq!(mount.list("checkpoint-2"), ["slow", "weights"]);
}

#[test]
fn an_incomplete_checkpoint_can_be_removed_or_saved_over_by_many() {
    let lost = lose_a_node();
    let ranks = [lost.node().mount("out", MANY), lost.node().mount("out", MANY)];
    assert_eq!(ranks[1].list("")[0], ".incomplete-checkpoint-2");
    write_shards([&ranks[0], &ranks[1]], "checkpoint-2");
    ranks[0].write("checkpoint-2/.metadata", "");
    ranks[0].sync().ok();
    assert_eq!(ranks[1].list(""), ["checkpoint-1", "checkpoint-2", "other"]);
    assert_eq!(ranks[1].list("checkpoint-2"), [".metadata", "shard-0", "shard-1", "weights"]);

    let lost = lose_a_node();
    let mount = lost.node().mount("out", "rw");
    fs::remove_dir_all(mount.join(".incomplete-checkpoint-2")).unwrap();
    assert_eq!(mount.remount().list(""), ["checkpoint-1", "other"]);
}

#[test]
fn a_checkpoint_that_a_live_node_is_uploading_keeps_its_name() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, "slow"));
    ["checkpoint-1/fast", "checkpoint-1/slow"].iter().for_each(|name| mount.write(name, "1"));
    gate.wait_for(1);
    rig::wait_until("half is stored", || stored(&rig).len() == 1);
    assert_eq!(rig.node().mount("out", "ro").list(""), ["checkpoint-1"]);
}
