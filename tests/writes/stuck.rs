//! A change that can't succeed is tried another way, or holds back only what counts on it.

use std::fs;

use rig::{Kind, Mount, Reply, Request, Rig};

use crate::checkpoint::{committed, save};
use crate::{files, hold, in_parallel, uploads};

fn copies(request: &Request) -> bool {
    matches!(request.kind, Kind::Copy | Kind::CopyPart)
}

/// Saves a step, points `latest` at it and prunes the step `pruned`.
fn advance(mount: &Mount, step: &str, pruned: Option<&str>) {
    save(mount, &format!("checkpoint-{step}"), step);
    mount.write("latest", step);
    if let Some(pruned) = pruned {
        fs::remove_dir_all(mount.join(format!("checkpoint-{pruned}"))).unwrap();
    }
}

/// Waits until `step` has committed and `checkpoint-1` is pruned.
fn wait_for_commit(rig: &Rig, step: &str) {
    rig::wait_until("a later checkpoint commits and prunes", || {
        rig.bucket.try_get("out/latest") == Some(step.into())
            && rig.bucket.files("out/checkpoint-1").is_empty()
    });
    assert_eq!(committed(rig, &format!("checkpoint-{step}")).as_deref(), Some(step));
}

fn assert_named(mount: &Mount, path: &str) {
    rig::wait_until("status names the failure", || {
        uploads(mount)["failures"].as_array().unwrap().iter().any(|failure| failure["path"] == path)
    });
    mount.sync().fails(1, path);
}

#[test]
fn a_refused_copy_is_uploaded_instead() {
    in_parallel([Reply::error(501, "NotImplemented"), Reply::error(403, "AccessDenied")], |refusal| {
        let rig = rig::new!();
        rig.bucket.put("out/theirs.tmp", "downloaded");
        let refused = rig.proxy.on(copies, refusal);
        let mount = rig.mount("out", "rw,timeout=5s");
        mount.write("ours.tmp", "written");
        mount.sync().ok();
        for name in ["ours", "theirs"] {
            fs::rename(mount.join(format!("{name}.tmp")), mount.join(name)).unwrap();
        }
        mount.write("_SUCCESS", "");
        mount.sync().ok();
        assert!(refused.fired() > 0);
        let expected = files([("ours", "written"), ("theirs", "downloaded"), ("_SUCCESS", "")]);
        assert_eq!(rig.bucket.files("out"), expected);
    });
}

#[test]
fn a_file_that_is_refused_for_good_holds_back_only_its_own_checkpoint() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    advance(&mount, "1", None);
    mount.sync().ok();
    let is_refused = |r: &Request| r.writes() && r.key == "out/checkpoint-2/weights";
    let refused = rig.proxy.on(is_refused, Reply::error(400, "EntityTooLarge"));
    advance(&mount, "2", Some("1"));
    assert_named(&mount, "checkpoint-2/weights");
    refused.wait_for(2);
    assert_eq!(committed(&rig, "checkpoint-1").as_deref(), Some("1"));
    assert_eq!((committed(&rig, "checkpoint-2"), rig.bucket.get("out/latest")), (None, b"1".into()));

    advance(&mount, "3", None);
    wait_for_commit(&rig, "3");
    assert_eq!(committed(&rig, "checkpoint-2"), None);
    rig.warmfs(["unmount", &mount.arg("")]).fails(1, "checkpoint-2/weights");
    mount.daemon.wait();

    refused.remove();
    rig.warmfs_with(["recover"], "").ok();
    assert_eq!(
        (committed(&rig, "checkpoint-2"), rig.bucket.get("out/latest")),
        (Some("2".into()), b"3".into())
    );
}

/// A mount with one checkpoint stored, beside a file that it has never read.
fn mount_beside_a_source() -> (Rig, Mount) {
    let rig = rig::new!();
    rig.bucket.put("out/archive/source", "source");
    let mount = rig.mount("out", "rw");
    advance(&mount, "1", None);
    mount.sync().ok();
    (rig, mount)
}

#[test]
fn a_rename_of_an_unreadable_object_keeps_its_source_and_lets_checkpoints_commit() {
    let (rig, mount) = mount_beside_a_source();
    let reads_source = |r: &Request| copies(r) || r.kind == Kind::Get && r.key == "out/archive/source";
    let refused = rig.proxy.on(reads_source, Reply::error(403, "InvalidObjectState"));
    fs::rename(mount.join("archive/source"), mount.join("archive/target")).unwrap();
    assert_named(&mount, "archive/target");
    assert!(refused.fired() > 0);
    advance(&mount, "2", None);
    advance(&mount, "3", Some("1"));
    wait_for_commit(&rig, "3");
    rig.warmfs(["unmount", &mount.arg("")]).fails(1, "archive/target");
    mount.daemon.wait();
    assert_eq!(rig.bucket.files("out/archive"), files([("source", "source")]));

    refused.remove();
    rig.warmfs_with(["recover"], "").ok();
    assert_eq!(rig.bucket.files("out/archive"), files([("target", "source")]));
}

#[test]
fn a_rename_whose_source_is_gone_or_replaced_lets_checkpoints_commit() {
    in_parallel([None, Some("someone else's")], |replacement| {
        let (rig, mount) = mount_beside_a_source();
        let gate = hold(&rig, "archive/target");
        fs::rename(mount.join("archive/source"), mount.join("archive/target")).unwrap();
        gate.wait_for(1);
        match replacement {
            Some(bytes) => rig.bucket.put("out/archive/source", bytes),
            None => rig.bucket.delete("out/archive/source"),
        }
        let before = rig.bucket.files("out/archive");
        gate.open();
        assert_named(&mount, "archive/target");
        advance(&mount, "2", None);
        advance(&mount, "3", Some("1"));
        wait_for_commit(&rig, "3");
        rig.warmfs(["unmount", &mount.arg("")]).fails(1, "archive/target");
        assert_eq!(rig.bucket.files("out/archive"), before);
    });
}
