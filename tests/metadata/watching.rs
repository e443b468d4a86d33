//! Under `consistency=ttl`, the kernel keeps the names in a directory whose files are being read.

use std::thread::sleep;
use std::time::Duration;

use rig::{Action, Gate, Kind, Mount, Rig, Signal};

use crate::{numbered, on_list, size, wait_for_rest};

const FILES: usize = 200;
/// Longer than `metadata_ttl`.
const PAUSE: Duration = Duration::from_millis(2500);

fn read_all(mount: &Mount) {
    numbered("dir/", FILES).iter().for_each(|name| assert_eq!(mount.read(name), b"old"));
}

/// A mount on which every file has been read, in a directory that was watched by then.
fn watched(options: &str) -> (Rig, Mount) {
    let rig = rig::new!();
    rig.bucket.put_many(numbered("data/dir/", FILES).into_iter().map(|key| (key, "old")));
    let mount = rig.mount("data", &format!("{options},metadata_ttl=2s,prefetch=off"));
    read_all(&mount);
    sleep(PAUSE / 2);
    read_all(&mount);
    (rig, mount)
}

fn requests(mount: &Mount) -> u64 {
    mount.figure("fuse_requests_total")
}

fn lists_of(rig: &Rig, prefix: &str) -> usize {
    let log = rig.proxy.log();
    log.iter().filter(|it| it.kind == Kind::List && it.query("prefix").as_deref() == Some(prefix)).count()
}

#[test]
fn the_directory_above_a_watched_one_is_listed_before_a_reader_asks() {
    let (rig, _mount) = watched("consistency=ttl");
    rig.proxy.reset();
    sleep(PAUSE);
    assert!(lists_of(&rig, "data/") > 0);
}

#[test]
fn an_unchanged_directory_costs_no_lookup_for_each_file_after_it_expired() {
    for options in ["rw", "consistency=ttl"] {
        let (_rig, mount) = watched(options);
        // The first `stat` after a read asks for the access time.
        let stat_all =
            || numbered("dir/", FILES).iter().for_each(|name| assert_eq!(size(&mount, name), Some(3)));
        stat_all();
        sleep(PAUSE);
        let before = requests(&mount);
        stat_all();
        let spent = requests(&mount) - before;
        assert!(spent < 10, "{spent} requests with {options}");
    }
}

#[test]
fn a_watch_lists_nothing_before_it_is_due() {
    let rig = rig::new!();
    rig.bucket.put_many(numbered("data/dir/", FILES).into_iter().map(|key| (key, "old")));
    let mount = rig.mount("data", "consistency=ttl,metadata_ttl=10m,prefetch=off");
    mount.list("dir");
    wait_for_rest(&rig);
    rig.proxy.reset();
    read_all(&mount);
    assert_eq!(rig.proxy.count(Kind::List), 0);
}

#[test]
fn changes_to_a_watched_directory_show_within_the_ttl() {
    let (rig, mount) = watched("rw");
    rig.bucket.put_many(["data/dir/00100", "data/dir/added"].map(|key| (key, "newer")));
    rig.bucket.delete("data/dir/00101");
    sleep(PAUSE);
    let sizes = ["dir/00100", "dir/00101", "dir/00102", "dir/added"].map(|name| size(&mount, name));
    assert_eq!(sizes, [Some(5), None, Some(3), Some(5)]);
    assert_eq!(mount.read("dir/00100"), b"newer");
}

#[test]
fn a_watch_ends_with_the_reads_and_leaves_no_name_behind() {
    let (rig, mount) = watched("consistency=ttl");
    rig.proxy.reset();
    rig::wait_until("the listings end", || {
        let before = rig.proxy.total();
        sleep(PAUSE);
        rig.proxy.total() == before
    });
    let lists = ["data/dir/", "data/"].map(|prefix| lists_of(&rig, prefix));
    assert!(lists.iter().all(|count| *count <= 7), "{lists:?} LISTs");
    rig.bucket.put("data/dir/00100", "newer");
    assert_eq!(size(&mount, "dir/00100"), Some(5));
}

#[test]
fn a_late_listing_leaves_no_name_behind() {
    let (rig, mount) = watched("consistency=ttl");
    // From inside the directory, whose own name expires as ever.
    let dir = std::fs::File::open(mount.join("dir")).unwrap();
    let gate = Gate::closed();
    let held = gate.clone();
    on_list(&rig, move |_| Action::Hold(held.clone()));
    rig.bucket.put("data/dir/00100", "newer");
    sleep(PAUSE);
    std::thread::scope(|scope| {
        let stat = scope.spawn(|| nix::sys::stat::fstatat(&dir, "00100", nix::fcntl::AtFlags::empty()));
        sleep(PAUSE / 5);
        gate.open();
        assert_eq!(stat.join().unwrap().unwrap().st_size, 5);
    });
}

#[test]
fn an_open_after_a_freeze_gets_the_new_version() {
    let (rig, mount) = watched("consistency=ttl");
    mount.daemon.signal(Signal::SIGSTOP);
    rig.bucket.put("data/dir/00100", "newer");
    sleep(PAUSE);
    mount.daemon.signal(Signal::SIGCONT);
    assert_eq!(mount.read("dir/00100"), b"newer");
}

#[test]
fn a_file_that_was_moved_out_of_a_watched_directory_expires_as_ever() {
    let (rig, mount) = watched("rw");
    std::fs::rename(mount.join("dir/00100"), mount.join("moved")).unwrap();
    mount.sync().ok();
    rig.bucket.put("data/moved", "newer");
    sleep(PAUSE);
    assert_eq!(size(&mount, "moved"), Some(5));
}
