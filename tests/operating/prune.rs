//! `warmfs prune`.

use std::collections::BTreeSet;

use rig::{Action, Bucket, Gate, Kind, MIB, Output, Reply, Request, Rig};

const MARKER: &str = "trainer_state.json";

fn save(rig: &Rig, dirs: &[&str], names: &[&str]) {
    for (dir, name) in dirs.iter().flat_map(|dir| names.iter().map(move |name| (dir, name))) {
        rig.bucket.put(&format!("{dir}/{name}"), format!("{name} of {dir}"));
    }
}

fn with_checkpoints() -> Rig {
    let rig = rig::new!();
    save(
        &rig,
        &["job/checkpoint-1000", "job/checkpoint-90", "job/checkpoint-200"],
        &["model", "rank0/optimizer", MARKER],
    );
    rig
}

fn prune(rig: &Rig, args: &[&str]) -> Output {
    rig.warmfs_with([&["prune", &rig.url("job")], args].concat(), "")
}

fn top(rig: &Rig, prefix: &str) -> Vec<String> {
    let first = |path: String| path.split('/').next().unwrap().to_owned();
    rig.bucket.files(prefix).into_keys().map(first).collect::<BTreeSet<_>>().into_iter().collect()
}

fn changed_keys(rig: &Rig, is_wanted: impl Fn(&Request) -> bool) -> Vec<String> {
    let requests = rig.proxy.completed().into_iter();
    requests.filter(|it| is_wanted(it) && !it.key.contains(".warmfs")).map(|it| it.key.clone()).collect()
}

#[test]
fn the_newest_by_step_stay_and_so_does_all_that_is_no_whole_checkpoint() {
    let rig = rig::new!();
    save(&rig, &["job/checkpoint-50"], &["model"]);
    save(
        &rig,
        &["job/checkpoint-1000", "job/checkpoint-90", "job/checkpoint-200"],
        &["model", "a/b", MARKER],
    );
    save(
        &rig,
        &["job/checkpoint-best", "job/logs", "job/other-run/checkpoint-1", "job2/checkpoint-1"],
        &[MARKER],
    );
    save(&rig, &["job/checkpoint-2000"], &["model"]);
    let before = rig.bucket.files("");
    let plan = prune(&rig, &["--keep", "2", "--dry-run"]).ok().stdout;
    assert!(plan.contains("delete  checkpoint-90 ") && plan.contains("keep    checkpoint-200 "), "{plan}");
    assert_eq!(rig.bucket.files(""), before);
    assert!(!rig.proxy.log().iter().any(|it| it.writes()));

    prune(&rig, &["--keep", "2"]).ok();
    let is_gone =
        |key: &String| key.starts_with("job/checkpoint-90/") || key.starts_with("job/checkpoint-50/");
    assert_eq!(rig.bucket.files(""), before.into_iter().filter(|(key, _)| !is_gone(key)).collect());
    let deleted = changed_keys(&rig, |it| it.kind == Kind::Delete && it.key.contains("-90/"));
    assert_eq!(deleted[0], format!("job/checkpoint-90/{MARKER}"));
    prune(&rig, &["--keep", "0"]).fails(2, "--keep");
}

#[test]
fn without_markers_a_pointer_or_a_later_one_tells_what_is_whole() {
    let rig = rig::new!();
    save(&rig, &["job/global_step1", "job/global_step2", "job/global_step3", "job/global_step4"], &["model"]);
    save(&rig, &["job/iter_001", "job/iter_002", "job/iter_003"], &["model"]);
    save(&rig, &["job/step_1", "job/step_2", "job/step_3"], &[MARKER]);
    rig.bucket.put("job/latest", "global_step2\n");
    rig.bucket.put("job/best.warmfs-symlink", "./step_1");
    prune(&rig, &["--keep", "1"]).ok();
    let dirs: Vec<_> =
        top(&rig, "job/").into_iter().filter(|name| name.ends_with(char::is_numeric)).collect();
    let expected =
        ["global_step2", "global_step3", "global_step4", "iter_002", "iter_003", "step_1", "step_3"];
    assert_eq!(dirs, expected);
}

#[test]
fn a_move_is_a_copy_within_the_store_with_markers_last_in_and_first_out() {
    let rig = with_checkpoints();
    let before = rig.bucket.files("job/");
    let args = ["prune", &rig.url("job"), "--keep", "2", "--to", &rig.url("job/old")];
    let refusal = rig
        .proxy
        .on(|r: &Request| r.key.ends_with("old/checkpoint-90/model"), Reply::error(403, "AccessDenied"));
    rig.warmfs_with(args, "").fails(1, "checkpoint-90");
    assert_eq!(rig.bucket.files("job/"), before);
    refusal.remove();
    rig.proxy.reset();

    for _ in 0..2 {
        rig.warmfs_with(args, "storage_class=REDUCED_REDUNDANCY").ok();
    }
    let moved = |(key, bytes): (String, _)| (key.replace("checkpoint-90", "old/checkpoint-90"), bytes);
    assert_eq!(rig.bucket.files("job/"), before.into_iter().map(moved).collect());
    let changed = changed_keys(&rig, Request::writes);
    assert_eq!(changed[2..4], ["old/", ""].map(|place| format!("job/{place}checkpoint-90/{MARKER}")));
    assert_eq!(
        changed_keys(&rig, |it| it.header("x-amz-storage-class") == Some("REDUCED_REDUNDANCY")).len(),
        3
    );
    assert_eq!(changed_keys(&rig, |it| it.kind == Kind::Get && !it.key.ends_with("_SUCCESS.json")), [""; 0]);
}

#[test]
fn a_move_reaches_another_bucket_and_replaces_nothing_there() {
    let (rig, cold) = (with_checkpoints(), Bucket::fresh());
    let large = rig::data(1, 9 * MIB);
    rig.bucket.put("job/checkpoint-90/large", &large);
    cold.put("job/checkpoint-200/model", "model of job/checkpoint-2x0");
    prune(&rig, &["--keep", "1", "--to", &cold.url("job")])
        .fails(1, "checkpoint-200/model exists, and has other bytes");
    assert_eq!(top(&rig, "job/"), ["checkpoint-1000", "checkpoint-200"]);
    assert_eq!(cold.list("job/checkpoint-200").len(), 1);
    rig::assert_same(&cold.get("job/checkpoint-90/large"), &large);
    assert!(cold.exists(&format!("job/checkpoint-90/{MARKER}")));
}

#[test]
fn a_revision_is_never_touched() {
    let rig = with_checkpoints();
    rig.warmfs_with(["seal", &rig.url("job/checkpoint-90")], "").ok();
    prune(&rig, &["--keep", "1"]).ok();
    assert_eq!(top(&rig, "job/"), ["checkpoint-1000", "checkpoint-90"]);

    save(&rig, &["sealed/run/checkpoint-1", "sealed/run/checkpoint-2"], &[MARKER]);
    rig.warmfs_with(["seal", &rig.url("sealed")], "").ok();
    for source in ["sealed", "sealed/run"] {
        rig.warmfs_with(["prune", &rig.url(source), "--keep", "1"], "").fails(1, "is a revision");
    }
    rig.warmfs_with(["prune", &rig.url(""), "--keep", "1"], "").ok();
    assert_eq!(top(&rig, "sealed/run/"), ["checkpoint-1", "checkpoint-2"]);
}

#[test]
fn a_live_writers_work_stays_and_what_it_leaves_when_lost_is_cleared() {
    let rig = with_checkpoints();
    // It has resumed from an earlier step, and mounts the prefix above.
    let (node, gate) = (rig.node(), Gate::closed());
    let mount = node.mount("", "rw");
    node.proxy.on(
        |r: &Request| r.key.ends_with("large") && r.query("partNumber").is_some(),
        Action::Hold(gate.clone()),
    );
    mount.write("job/checkpoint-150/small", "small");
    mount.write("job/checkpoint-150/large", rig::data(1, 9 * MIB));
    mount.write(&format!("job/checkpoint-150/{MARKER}"), "{}");
    gate.wait_for(1);
    rig::wait_until("the small file is stored", || rig.bucket.exists("job/checkpoint-150/small"));
    let others = rig.bucket.start_upload("job/dataset.tar");

    assert!(prune(&rig, &["--keep", "3"]).ok().stdout.contains("a mount is writing it"));
    assert_eq!((top(&rig, "job/").len(), rig.bucket.open_uploads().len()), (4, 2));

    mount.kill();
    let done = prune(&rig, &["--keep", "3", "--json"]).ok().json();
    assert_eq!(done["uploads"], serde_json::json!(["job/checkpoint-150/large"]), "{done}");
    assert_eq!((rig.bucket.list("job/checkpoint-150"), rig.bucket.list(".warmfs/owed/")), (vec![], vec![]));
    assert_eq!(rig.bucket.open_uploads().into_iter().map(|it| it.key).collect::<Vec<_>>(), [others.key]);

    node.proxy.clear_rules();
    node.warmfs_with(["recover"], "").fails(1, "set aside");
    assert_eq!(top(&rig, "job/"), ["checkpoint-1000", "checkpoint-200", "checkpoint-90"]);
}
