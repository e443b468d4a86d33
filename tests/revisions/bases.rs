//! Revisions that cost what changed: `publish --base`, `diff`, `revision=` and the cache by hash.

use super::*;

fn dataset() -> Files {
    let small = (0..1000).map(|n| (format!("d{}/f{n:04}", n % 7), rig::data(n, 8000)));
    small.chain([("large".into(), rig::data(5000, 10 * MIB))]).collect()
}

fn publish_next(rig: &Rig, files: &Files) -> Output {
    let dir = directory(rig, "next", files);
    rig.warmfs_with(["publish", &dir, &rig.url("next"), "--base", &rig.url("rev"), "--json"], "")
}

fn read_all(mount: &rig::Mount, expected: &Files) {
    let mut found = rig::files_under(mount.path());
    found.remove("_SUCCESS.json");
    assert!(found == *expected, "the mount has other files");
}

#[test]
fn a_change_of_one_percent_costs_under_three_each_way_and_the_base_can_go() {
    let (rig, mut files) = (rig::new!(), dataset());
    published(&rig, &files, &["--pack"]);
    let base = rig.mount("rev", "");
    read_all(&base, &files);
    base.unmount();
    files.values_mut().take(1000).step_by(50).for_each(|bytes| bytes.reverse());
    let large = files.remove("large").unwrap();
    files.insert("renamed".into(), large);
    let total = files.values().map(Vec::len).sum::<usize>() as f64;

    rig.proxy.reset();
    let outcome = publish_next(&rig, &files).ok().json();
    assert_eq!((&outcome["uploaded_files"], &outcome["copied_files"]), (&json!(20), &json!(981)));
    let is_pack = |request: &&rig::Exchange| request.key.contains("/packs/");
    assert_eq!(rig.proxy.requests(Kind::Copy).iter().filter(is_pack).count(), 1);
    let sent = rig.proxy.bytes_up() as f64 / total;
    assert!(sent <= 0.03, "{sent} of the bytes were sent");

    rig.bucket.delete_all("rev/");
    rig.proxy.reset();
    let next = rig.mount("next", "");
    read_all(&next, &files);
    let fetched = rig.proxy.bytes_down() as f64 / total;
    assert!(fetched <= 0.03, "{fetched} of the bytes were fetched");

    assert_eq!(rig.warmfs(["evict", &next.arg("renamed"), "--json"]).ok().json()["bytes"], 10 * MIB);

    verify(&rig, &rig.url("next")).ok();
    let other = rig.node();
    read_all(&other.mount("next", ""), &files);
    assert!(other.proxy.count(Kind::Get) < 300, "the packs were not used");
}

#[test]
fn an_object_of_the_base_that_was_altered_is_not_copied() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    rig.bucket.put("rev/a.txt", rig::data(99, 100));
    rig.bucket.delete("rev/large");
    rig.proxy.on(
        |request| request.kind == Kind::Copy && request.key == "next/a/b.bin",
        rig::Reply::error(501, "NotImplemented"),
    );
    assert_eq!(publish_next(&rig, &files).ok().json()["copied_files"], 1);
    verify(&rig, &rig.url("next")).ok();
}

#[test]
fn a_base_that_cannot_be_used_is_refused_before_any_write() {
    let rig = rig::new!();
    publish_next(&rig, &sample(1)).fails(1, "has no warmfs manifest");
    publish(&rig, &text(rig.path("next")), &["--base", "s3://elsewhere/rev"]).fails(1, "same bucket");
    assert!(rig.bucket.list("").is_empty());
}

#[test]
fn diff_reads_only_the_manifests() {
    let (rig, mut files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    files.remove("a.txt");
    files.extend([("large".into(), vec![1; 10]), ("z".into(), vec![2; 5])]);
    publish_next(&rig, &files).ok();
    rig.proxy.reset();
    let diff = |to: &str, flags: &[&str]| {
        rig.warmfs_with([&["diff", &rig.url("rev"), &rig.url(to)], flags].concat(), "")
    };
    let found = diff("next", &["--json"]).fails(1, "").json();
    assert_eq!(rig.proxy.total(), 2);
    let lists = json!([
        found["added"],
        found["removed"],
        found["changed"],
        found["unchanged_files"],
        found["new_bytes"]
    ]);
    assert_eq!(lists, json!([["z"], ["a.txt"], ["large"], 3, 15]));
    assert!(diff("next", &[]).stdout.starts_with("added   z\nremoved a.txt\nchanged large\n1 added"));
    diff("rev", &[]).ok();
    diff("nothing", &[]).fails(1, "has no warmfs manifest");
}

#[test]
fn a_named_revision_is_the_only_one_that_mounts() {
    let rig = rig::new!();
    let hash = published(&rig, &sample(1), &[])["manifest_sha256"].as_str().unwrap().to_owned();
    rig.mount("rev", &format!("revision={}", hash.to_uppercase())).unmount();
    rig.refused_mount(&rig.url("rev"), &format!("revision={}", "0".repeat(64))).fails(1, &hash);
    rig.bucket.put("plain/file", "x");
    rig.refused_mount(&rig.url("plain"), &format!("revision={hash}")).fails(1, "has no complete manifest");
    rig.refused_mount(&rig.url("rev"), "revision=main").fails(2, "64 hex digits");
}

/// `verify=off` caches as format 1's first release did: under the object's name.
#[test]
fn what_is_cached_under_an_objects_name_still_hits_and_can_be_unpinned() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    let mount = rig.mount("rev", "verify=off");
    rig.warmfs(["prefetch", "--pin", &mount.arg("")]).ok();
    let mount = mount.remount_with("");
    rig.proxy.reset();
    read_all(&mount, &files);
    assert_eq!(rig.proxy.count(Kind::Get), 0);
    rig.warmfs(["evict", "--unpin", &mount.arg("")]).ok();
    rig::wait_until("nothing is pinned", || mount.status()["cache"]["pinned_bytes"] == 0);
    read_all(&mount.remount(), &files);
    assert!(rig.proxy.count(Kind::Get) >= 4);
}
