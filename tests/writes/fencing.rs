//! A writer that was declared lost changes nothing that its successor wrote or relies on.

use std::fs;
use std::time::Duration;

use rig::{Action, Gate, Kind, MIB, Mount, Rig, Rule, Signal, data};

use crate::checkpoint::{committed, save};
use crate::{errno, hold, in_parallel, set_aside, uploads};

const GIVEN_UP: &str = "another node has given up on";

#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Frozen,
    CutOff,
}

#[derive(Clone, Copy, PartialEq)]
enum Conditions {
    Honoured,
    Ignored,
}

fn ignore_conditions(rig: &Rig) -> Rule {
    rig.bucket.allow_anonymous(&["s3:*"]);
    rig.proxy.rule(|r| {
        let condition = ["if-match", "if-none-match"].into_iter().find(|name| r.header(name).is_some());
        condition.filter(|_| r.writes()).map_or(Action::Pass, Action::Ignore)
    })
}

fn wait_until_settled(mount: &Mount) {
    rig::wait_until("all is delivered or set aside", || {
        let owed = uploads(mount);
        owed["files"] == 0 || owed["set_aside"] != serde_json::json!([])
    });
}

/// A node is lost halfway through `checkpoint-2`, and returns after another has saved that again.
fn return_after_a_successor(loss: Loss, options: &str, conditions: Conditions) {
    let old = &rig::new!();
    let new = &old.node();
    let (small, large) = (Gate::closed(), Gate::closed());
    let holds = [
        old.proxy.on(|r| r.writes() && r.key == "out/checkpoint-2/weights", Action::Hold(small.clone())),
        old.proxy
            .on(|r| r.kind == Kind::UploadPart && r.key.ends_with("optimizer"), Action::Hold(large.clone())),
    ];
    let ignored = (conditions == Conditions::Ignored).then(|| [old, new].map(ignore_conditions));
    let mount = old.mount("out", options);
    save(&mount, "checkpoint-1", "1");
    mount.sync().ok();
    mount.write("checkpoint-2/optimizer", data(1, 17 * MIB));
    save(&mount, "checkpoint-2", "old");
    fs::remove_dir_all(mount.join("checkpoint-1")).unwrap();
    small.wait_for(1);
    large.wait_for(1);
    rig::wait_until("half is stored", || old.bucket.exists("out/checkpoint-2/config.json"));
    if loss == Loss::Frozen {
        mount.daemon.signal(Signal::SIGSTOP);
    }
    // The held requests are cut, so whatever arrives later was sent after the return.
    old.proxy.set_down(true);
    holds.iter().for_each(Rule::remove);
    small.open();
    large.open();

    let successor = new.mount("out", options);
    assert_eq!(successor.list(""), [".incomplete-checkpoint-2", "checkpoint-1"]);
    successor.write("checkpoint-2/optimizer", "new");
    save(&successor, "checkpoint-2", "new");
    successor.sync().ok();
    let before = new.bucket.files("out");

    old.proxy.set_down(false);
    mount.daemon.signal(Signal::SIGCONT);
    wait_until_settled(&mount);
    let synced = mount.sync();
    assert_eq!(committed(new, "checkpoint-2").as_deref(), Some("new"));
    assert_eq!(committed(new, "checkpoint-1").as_deref(), Some("1"));
    assert!(new.bucket.files("out") == before, "the lost writer changed the bucket");
    synced.fails(1, GIVEN_UP).fails(1, "checkpoint-2/weights");
    assert_eq!(set_aside(&mount, "checkpoint-2/weights"), ("taken_over".into(), b"old".into()));
    assert_eq!(errno(fs::write(mount.join("later"), "later")), Some(libc::EROFS));
    old.warmfs(["unmount", &mount.arg("")]).fails(1, GIVEN_UP);
    assert!(ignored.is_none_or(|rules| rules[0].fired() > 0));
}

#[test]
fn a_writer_that_returns_leaves_its_successors_checkpoint_alone() {
    let cases = [(Loss::Frozen, "rw"), (Loss::CutOff, "rw"), (Loss::CutOff, "rw,writers=many")];
    in_parallel(cases, |(loss, options)| return_after_a_successor(loss, options, Conditions::Honoured));
}

#[test]
fn the_fence_holds_on_a_store_that_ignores_conditions() {
    in_parallel([Loss::Frozen, Loss::CutOff], |loss| {
        return_after_a_successor(loss, "rw", Conditions::Ignored)
    });
}

/// A node that died owing half of `checkpoint-2`, two new files, an overwrite and a prune.
fn die_owing() -> Rig {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    save(&mount, "checkpoint-1", "1");
    mount.write("settings.txt", "first");
    mount.sync().ok();
    let gates = [hold(&rig, "weights"), hold(&rig, ".txt")];
    save(&mount, "checkpoint-2", "old");
    ["report.txt", "contested.txt", "settings.txt"].iter().for_each(|name| mount.write(name, "old"));
    fs::remove_dir_all(mount.join("checkpoint-1")).unwrap();
    gates.iter().for_each(|gate| gate.wait_for(1));
    rig::wait_until("half is stored", || rig.bucket.exists("out/checkpoint-2/config.json"));
    rig::wait_until("all files are released", || uploads(&mount)["open_files"] == 0);
    mount.kill();
    rig.proxy.clear_rules();
    rig
}

#[test]
fn recovery_beside_an_idle_successor_adds_but_never_replaces_or_deletes() {
    let lost = die_owing();
    let _successor = lost.node().mount("out", "rw");
    let report = lost.warmfs_with(["recover"], "");
    assert_eq!(committed(&lost, "checkpoint-1").as_deref(), Some("1"));
    assert_eq!(committed(&lost, "checkpoint-2").as_deref(), Some("old"));
    assert_eq!(lost.bucket.get("out/report.txt"), b"old");
    assert_eq!(lost.bucket.get("out/settings.txt"), b"first");
    report.fails(1, "settings.txt").fails(1, "checkpoint-1/weights");
}

#[test]
fn recovery_after_a_successor_has_written_adds_only_new_plain_files() {
    let lost = die_owing();
    let successor = lost.node().mount("out", "rw");
    successor.write("contested.txt", "new");
    successor.sync().ok();
    let mut expected = lost.bucket.files("out");
    expected.insert("report.txt".into(), b"old".into());
    let report = lost.warmfs_with(["recover"], "");
    assert_eq!(lost.bucket.files("out"), expected);
    report.fails(1, GIVEN_UP).fails(1, "checkpoint-2/weights").fails(1, "contested.txt");
    let kept = rig::files_under(lost.spool_dir().join("set-aside"));
    assert!(kept.values().any(|bytes| bytes == b"old"), "{kept:?}");
}

#[test]
fn a_writer_that_was_cut_off_before_it_had_a_lease_looks_before_it_writes() {
    let old = rig::new!();
    let mount = old.mount("out", "rw");
    fs::create_dir(mount.join("checkpoint-1")).unwrap();
    mount.sync().ok();
    assert!(mount.list("checkpoint-1").is_empty());
    old.proxy.set_down(true);
    save(&mount, "checkpoint-1", "old");
    assert_eq!(old.bucket.list("out/.warmfs/owed/"), [""; 0]);

    let successor = old.node().mount("out", "rw");
    save(&successor, "checkpoint-1", "new");
    successor.unmount();
    // Only a silence of over 10 s makes a writer doubt its place.
    std::thread::sleep(Duration::from_secs(11));
    old.proxy.set_down(false);
    wait_until_settled(&mount);
    let synced = mount.sync();
    assert_eq!(committed(&old, "checkpoint-1").as_deref(), Some("new"));
    synced.fails(1, "checkpoint-1/weights");
    assert_eq!(set_aside(&mount, "checkpoint-1/weights").1, b"old");
}
