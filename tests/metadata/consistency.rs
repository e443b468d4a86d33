//! When changes made by others show.

use std::os::unix::fs::MetadataExt;
use std::thread::sleep;
use std::time::Duration;

use rig::{Action, Gate, Kind, Mount, Rig};

use crate::{Mock, figure, numbered, size, wait_for_rest, walk};

const BEFORE: [&str; 4] = ["dir/changed", "dir/same", "gone/deep/file", "removed"];
const AFTER: [&str; 4] = ["added", "dir/changed", "dir/same", "new/deep/file"];

fn mount_before(options: &str) -> (Rig, Mount) {
    let rig = rig::new!();
    rig.bucket.put_many(BEFORE.map(|path| (format!("data/{path}"), "old")));
    let mount = rig.mount("data", options);
    assert_eq!(walk(mount.path()), BEFORE);
    assert_eq!((mount.read("dir/changed"), size(&mount, "added")), (b"old".to_vec(), None));
    (rig, mount)
}

fn change(rig: &Rig) {
    rig.bucket
        .put_many(["added", "dir/changed", "new/deep/file"].map(|path| (format!("data/{path}"), "newer")));
    rig.bucket.delete("data/removed");
    rig.bucket.delete("data/gone/deep/file");
}

#[track_caller]
fn assert_after(mount: &Mount) {
    assert_eq!((mount.read("added"), mount.read("dir/changed")), (b"newer".to_vec(), b"newer".to_vec()));
    assert_eq!((size(mount, "removed"), size(mount, "gone")), (None, None));
    assert_eq!(walk(mount.path()), AFTER);
}

fn inodes(mount: &Mount) -> [u64; 2] {
    ["dir", "dir/same"].map(|path| mount.join(path).metadata().unwrap().ino())
}

#[test]
fn a_snapshot_holds_until_refresh() {
    let (rig, mount) = mount_before("metadata_ttl=1ms");
    let before = inodes(&mount);
    change(&rig);
    rig.proxy.reset();
    assert_eq!(walk(mount.path()), BEFORE);
    assert_eq!(
        (size(&mount, "dir/changed"), size(&mount, "added"), size(&mount, "new")),
        (Some(3), None, None)
    );
    assert_eq!(rig.proxy.total(), 0);

    rig.warmfs(["refresh", &mount.arg("")]).ok();
    assert_after(&mount);
    assert_eq!(inodes(&mount), before);
    assert_eq!((figure(&mount, "files"), figure(&mount, "dirs")), (4, 3));
}

#[test]
fn a_refresh_of_a_directory_leaves_the_rest_alone() {
    let (rig, mount) = mount_before("");
    change(&rig);
    rig.warmfs(["refresh", &mount.arg("dir")]).ok();
    assert_eq!(mount.read("dir/changed"), b"newer");
    assert_eq!(walk(mount.path()), BEFORE);
}

#[test]
fn a_failed_refresh_changes_nothing_and_can_be_repeated() {
    let (rig, mount) = mount_before("timeout=1s");
    change(&rig);
    rig.proxy.set_down(true);
    assert_eq!(rig.warmfs(["refresh", &mount.arg("")]).code, Some(1));
    assert_eq!(walk(mount.path()), BEFORE);
    rig.proxy.set_down(false);
    rig.warmfs(["refresh", &mount.arg("")]).ok();
    assert_after(&mount);
}

#[test]
fn a_refresh_asks_again_about_names_in_a_directory_too_large_to_list() {
    let rig = rig::new!();
    let is_added = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let added = is_added.clone();
    crate::on_list(&rig, move |request| {
        let count = 50_000_000 + usize::from(added.load(std::sync::atomic::Ordering::Relaxed));
        rig::Reply::listing(request, count, |number| (format!("data/{number:08}"), 1)).into()
    });
    let mount = rig.mount("data", "consistency=ttl,metadata_ttl=1h");
    assert_eq!(size(&mount, "50000000"), None);
    wait_for_rest(&rig);
    is_added.store(true, std::sync::atomic::Ordering::Relaxed);
    rig.proxy.reset();
    rig.warmfs(["refresh", &mount.arg("")]).ok();
    assert_eq!(size(&mount, "50000000"), Some(1));
    assert!(rig.proxy.total() < 20, "{} requests", rig.proxy.total());
}

#[test]
fn a_new_mount_sees_the_store_as_it_is() {
    let (rig, mount) = mount_before("");
    change(&rig);
    assert_after(&mount.remount());
}

#[test]
fn ttl_trusts_a_listing_for_that_long() {
    let (rig, mount) = mount_before("consistency=ttl,metadata_ttl=1h");
    change(&rig);
    assert_eq!(walk(mount.path()), BEFORE);

    let (rig, mount) = mount_before("consistency=ttl,metadata_ttl=200ms");
    let before = inodes(&mount);
    change(&rig);
    // The daemon's answer and the kernel's copy of it can each be nearly that old.
    sleep(Duration::from_millis(500));
    assert_after(&mount);
    assert_eq!(inodes(&mount), before);
}

#[test]
fn a_save_does_not_wait_while_a_listing_that_still_holds_is_renewed() {
    let ((rig, mount), gate) = (mount_before("rw,metadata_ttl=20s"), Gate::closed());
    sleep(Duration::from_millis(10_100));
    change(&rig);
    rig.proxy.on(|request| request.kind == Kind::List, Action::Hold(gate.clone()));
    for shard in ["dir/shard-0", "dir/shard-1", "shard-2"] {
        std::fs::write(mount.join(shard), shard).unwrap();
    }
    gate.wait_for(2);
    assert!(!mount.daemon.log().contains("does not answer"), "it waited until it gave up");

    gate.open();
    mount.sync().ok();
    assert_eq!(rig.bucket.get("data/dir/shard-1"), b"dir/shard-1");
    assert_eq!(mount.read("added"), b"newer");
}

#[test]
fn an_answer_from_an_old_listing_lasts_only_for_the_rest_of_the_ttl() {
    for options in ["rw", "consistency=ttl"] {
        let (rig, mount) = mount_before(&format!("{options},metadata_ttl=4s"));
        change(&rig);
        sleep(Duration::from_secs(3));
        ["added", "removed", "dir/changed", "gone"].into_iter().for_each(|path| _ = size(&mount, path));
        sleep(Duration::from_millis(1100));
        assert_after(&mount);
    }
}

#[test]
fn open_asks_the_store_each_time() {
    let (rig, mount) = mount_before("consistency=open,metadata_ttl=1h");
    let before = inodes(&mount);
    change(&rig);
    for path in ["added", "dir/changed", "new/deep/file"] {
        assert_eq!(mount.read(path), b"newer");
    }
    for path in ["removed", "gone/deep/file"] {
        assert_eq!(std::fs::File::open(mount.join(path)).unwrap_err().kind(), std::io::ErrorKind::NotFound);
    }
    assert_eq!(inodes(&mount), before);
    assert_eq!(rig.proxy.count(Kind::Head), 0);
}

#[test]
fn relisting_an_unchanged_directory_takes_no_space() {
    let rig = rig::new!();
    Mock::new(numbered("data/", 1200)).serve(&rig);
    let mount = rig.mount("data", "consistency=ttl,metadata_ttl=1ms");
    mount.list("");
    wait_for_rest(&rig);
    let (bytes, requests) = (figure(&mount, "index_bytes"), rig.proxy.total());
    rig::wait_until("several relists", || mount.list("").len() == 1200 && rig.proxy.total() > requests + 10);
    assert_eq!(figure(&mount, "index_bytes"), bytes);
}
