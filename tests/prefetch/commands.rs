//! `prefetch` and `evict` on a plain prefix.

use rig::{Action, Gate, MIB, Process, Reply};
use serde_json::json;

use crate::*;

fn mixed_files() -> Files {
    let mut files = images(60);
    files.extend([("empty".into(), Vec::new()), ("weights".into(), rig::data(1, 20 * MIB + 3))]);
    files
}

#[test]
fn prefetch_fetches_each_byte_once_and_reads_then_fetch_nothing() {
    let (rig, files) = (rig::new!(), mixed_files());
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=off");
    rig.proxy.reset();
    let (count, bytes) = (files.len(), total_bytes(&files));
    let report = |fetched| json!({"files": count, "bytes": bytes, "files_done": count, "bytes_done": bytes, "bytes_fetched": fetched, "background": false});
    let overlapping = ["prefetch", "--json", &mount.arg("c1"), &mount.arg(""), &mount.arg("weights")];
    assert_eq!(rig.warmfs(overlapping).ok().json(), report(bytes));
    assert_eq!(rig.warmfs(overlapping).ok().json(), report(0));
    assert_files(&mount.remount(), &files);
    assert_eq!(rig.proxy.bytes_down(), bytes);
}

#[test]
fn prefetch_all_returns_from_mount_with_everything_resident() {
    let (rig, files) = (rig::new!(), mixed_files());
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=all");
    rig.proxy.reset();
    assert_files(&mount, &files);
    assert_eq!(fetched(&rig), [""; 0]);
    let refused = rig.node().refused_mount(&rig.url("data"), "prefetch=all,cache_size=16M");
    refused.fails(1, "the cache has room for");
}

#[test]
fn an_interrupted_prefetch_stops_and_the_next_resumes() {
    let (rig, files) = (rig::new!(), images(400));
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=off");
    let gate = Gate::closed();
    rig.proxy.on(|r| r.kind == Kind::Get && !r.key.starts_with("data/c0/"), Action::Hold(gate.clone()));
    let command = Process::spawn(rig.command(["prefetch", &mount.arg("")]));
    gate.wait_for(20);
    command.kill();
    gate.open();

    let report = rig.warmfs(["prefetch", "--json", &mount.arg("")]).ok().json();
    assert!(report["bytes_fetched"].as_u64().unwrap() < total_bytes(&files) * 4 / 5, "{report}");
    assert_eq!(fetched(&rig).len(), files.len());
}

#[test]
fn what_another_is_fetching_does_not_count_as_fetched() {
    let (rig, files) = (rig::new!(), images(8));
    store(&rig, &files);
    let (mount, gate, first) = (rig.mount("data", "prefetch=off"), Gate::closed(), "c0/0000.jpg");
    rig.proxy.on(|r| r.kind == Kind::Get, Action::Hold(gate.clone()));
    rig.warmfs(["prefetch", "--background", &mount.arg(first)]).ok();
    gate.wait_for(1);
    let command = Process::spawn(rig.command(["prefetch", "--json", &mount.arg("")]));
    gate.wait_for(files.len());
    gate.open();
    assert_eq!(command.wait().ok().json()["bytes_fetched"], total_bytes(&files) - files[first].len() as u64);
}

#[test]
fn a_list_is_fetched_in_its_order_and_nothing_else_is() {
    let (rig, files) = (rig::new!(), images(40));
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=off");
    let names = ["c3/0007.jpg", "c0/0036.jpg", "c2/0002.jpg"];
    let text =
        format!("\u{feff}./{}\r\n\r\n{}\r\n{}\r\n{}", names[0], mount.arg(names[1]), names[0], names[2]);
    rig.warmfs(["prefetch", &mount.arg(""), "--from-list", &list(&rig, text)]).ok();
    let mut got = fetched(&rig);
    got.sort();
    assert_eq!(got, [names[1], names[2], names[0]]);

    // Requests that start together arrive in any order, so the order shows only beyond the first window.
    let files: Files = (0..300).map(|at| (format!("many/{at:03}"), vec![1; 10])).collect();
    store(&rig, &files);
    let mount = mount.remount();
    let gate = Gate::closed();
    rig.proxy.reset();
    rig.proxy.on(|r| r.kind == Kind::Get, Action::Hold(gate.clone()));
    let backwards = list(&rig, (0..300).rev().map(|at| format!("{at:03}\n")).collect::<String>());
    rig.warmfs(["prefetch", "--background", &mount.arg("many"), "--from-list", &backwards]).ok();
    gate.wait_for(16);
    assert!(fetched(&rig).iter().all(|name| name.as_str() >= "many/284"));
    gate.open();
    rig::wait_until("the background work to end", || fetched(&rig).len() == 300);
}

#[test]
fn bad_input_is_refused_before_any_fetch() {
    let rig = rig::new!();
    store(&rig, &mixed_files());
    let mount = rig.mount("data", "cache_size=16M");
    let root = mount.arg("");
    let too_large = rig.warmfs(["prefetch", &root]).fails(1, "the files need 20.");
    assert!(too_large.stderr.contains("MiB but the cache has room for"), "{too_large}");
    rig.warmfs(["prefetch", &mount.arg("nope")]).fails(1, "no file or directory \"nope\"");
    rig.warmfs(["prefetch", &root, "--from-list", &list(&rig, "c0/0000.jpg\nc0/x")]).fails(1, "\"c0/x\"");
    rig.warmfs(["prefetch", &root, "--from-list", &list(&rig, "\n../x")]).fails(1, "line 2");
    rig.warmfs(["prefetch", &root, &root, "--from-list", "-"]).fails(2, "one PATH");
    rig.warmfs(["prefetch", &root, "--shard", "2/2"]).fails(2, "from 0 to N-1");
    rig.warmfs(["evict", rig.dir("plain").to_str().unwrap()]).fails(1, "not in a warmfs mount");
    assert_eq!(fetched(&rig), [""; 0]);
    let node = rig.node();
    node.warmfs(["prefetch", "--pin", &node.mount("data", "cache_dir=none").arg("c0")])
        .fails(1, "cache_dir=none");
}

#[test]
fn one_bad_file_fails_the_command_and_the_others_are_fetched() {
    let (rig, files) = (rig::new!(), images(20));
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=off");
    let deny = rig.proxy.on(|r| r.key == "data/c0/0004.jpg", Reply::error(403, "AccessDenied"));
    rig.warmfs(["prefetch", &mount.arg("")]).fails(1, "c0/0004.jpg");
    deny.remove();
    rig.proxy.reset();
    assert_files(&mount, &files);
    assert_eq!(fetched(&rig), ["c0/0004.jpg"]);
}

#[test]
fn a_reader_never_waits_behind_a_prefetch() {
    let (rig, files) = (rig::new!(), images(400));
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=off,max_requests=16");
    // The first is queued behind the held requests by now, and the second not yet started.
    let wanted = [files.keys().nth(15).unwrap().clone(), "c3/0399.jpg".into()];
    let (gate, passed) = (Gate::closed(), wanted.clone());
    rig.proxy.on(
        move |r| r.kind == Kind::Get && !passed.iter().any(|name| r.key.ends_with(name)),
        Action::Hold(gate.clone()),
    );
    rig.warmfs(["prefetch", "--background", &mount.arg("")]).ok();
    let first_16: u64 = files.values().take(16).map(|bytes| bytes.len() as u64).sum();
    rig::wait_until("the queue to fill", || mount.figure("read_prefetch_bytes_total") >= first_16);
    let held = fetched(&rig).len();
    for name in &wanted {
        rig::assert_same(&mount.read(name), &files[name]);
    }
    assert!(held <= 16 && fetched(&rig).len() <= 18, "{:?}", fetched(&rig));
    gate.open();
    rig.warmfs(["prefetch", &mount.arg("")]).ok();
    assert_eq!(fetched(&rig).len(), files.len());
}

#[test]
fn shards_are_disjoint_and_cover_the_set() {
    let (rig, files) = (rig::new!(), mixed_files());
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=off");
    rig.proxy.reset();
    for shard in ["0/3", "1/3", "2/3"] {
        let report = rig.warmfs(["prefetch", "--json", "--shard", shard, &mount.arg("")]).ok().json();
        assert_eq!(report["bytes_fetched"], report["bytes"]);
        assert!((4 * MIB as u64..9 * MIB as u64).contains(&report["bytes"].as_u64().unwrap()), "{report}");
    }
    assert_files(&mount, &files);
    assert_eq!(rig.proxy.bytes_down(), total_bytes(&files));
}

#[test]
fn pinned_files_outlast_pressure_remounts_and_evict_until_unpinned() {
    let rig = rig::new!();
    let mut pinned = images(20);
    pinned.insert("c0/weights".into(), rig::data(1, 36 * MIB));
    let others: Files = (0..6).map(|at| (format!("other/{at}"), rig::data(at, 12 * MIB))).collect();
    store(&rig, &pinned);
    store(&rig, &others);
    let mount = rig.mount("data", "prefetch=off,cache_size=80M");
    let classes = ["c0", "c1", "c2", "c3"].map(|class| mount.arg(class));
    let run = |args: &[&str]| {
        rig.warmfs(args.iter().copied().chain(classes.iter().map(String::as_str))).ok().json()
    };
    run(&["prefetch", "--pin", "--json"]);
    assert_eq!(run(&["prefetch", "--pin", "--json"])["bytes_fetched"], 0);
    others.keys().for_each(|name| _ = rig.warmfs(["prefetch", &mount.arg(name)]).ok());

    let mount = mount.remount();
    assert_eq!(run(&["evict", "--json"]), json!({"files": 0, "bytes": 0, "files_kept": 21}));
    rig.proxy.reset();
    assert_files(&mount, &pinned);
    assert_eq!(fetched(&rig), [""; 0]);

    assert_eq!(
        run(&["evict", "--unpin", "--json"]),
        json!({"files": 21, "bytes": total_bytes(&pinned), "files_kept": 0})
    );
    assert_files(&mount.remount(), &pinned);
    assert_eq!(rig.proxy.bytes_down(), total_bytes(&pinned));
}

#[test]
fn paths_and_lists_reach_across_dir_mounts() {
    let (rig, files) = (rig::new!(), images(8));
    store(&rig, &files);
    let dirs = ["c0", "c1"].map(|class| format!("--dir={class}={}", rig.url(&format!("data/{class}"))));
    let mount = rig.mount_at(&rig.mount_point(), dirs, "prefetch=off");
    let names = list(&rig, "c1/0005.jpg\nc0/0000.jpg\n");
    assert_eq!(
        rig.warmfs(["prefetch", "--json", &mount.arg(""), "--from-list", &names]).ok().json()["files"],
        2
    );
    assert_eq!(rig.warmfs(["prefetch", "--json", &mount.arg("")]).ok().json()["files"], 4);
    assert_eq!(rig.warmfs(["evict", "--json", &mount.arg("")]).ok().json()["files"], 4);
}
