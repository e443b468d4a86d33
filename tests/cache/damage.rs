//! Caches that are damaged, cleared, full or stuck: right bytes, and a cache that comes back.

use std::os::unix::fs::FileExt;

use rig::SmallDisk;

use super::*;

fn is_large_data(path: &Path) -> bool {
    path.parent().is_some_and(|dir| dir.ends_with("objects")) && path.extension().is_none()
}

fn is_data(path: &Path) -> bool {
    is_large_data(path) || path.parent().is_some_and(|dir| dir.ends_with("segments"))
}

/// Applies `harm` to the chosen files, and fails if there are none.
fn each_file(dir: &Path, chosen: fn(&Path) -> bool, harm: impl Fn(&Path, File, u64)) {
    let files: Vec<_> = walk(dir).into_iter().filter(|path| path.is_file() && chosen(path)).collect();
    assert!(!files.is_empty());
    for path in files {
        let file = File::options().write(true).open(&path).unwrap();
        let len = file.metadata().unwrap().len();
        harm(&path, file, len);
    }
}

fn comes_back(rig: &Rig, mut mount: Mount, files: &Files) {
    // A block that waits in RAM is not offered to the disk again, so each try is a new daemon.
    for _ in 0..3 {
        mount = mount.remount();
        if files.fetched(rig, &mount) == 0 {
            return;
        }
    }
    panic!("the cache never filled again");
}

/// Harms a warm cache under a running mount, and again between mounts, with and without passthrough.
fn survives(harm: impl Fn(&Path)) {
    let rig = rig::new!();
    let small = Files::put(&rig, "data", "small", (16, 40 * KIB));
    let files = Files([small.0, Files::put(&rig, "data", "large", (2, 3 * MIB / 2)).0].concat());
    for fast_path in ["passthrough", "off"] {
        let options =
            format!("prefetch=off,fast_path={fast_path},cache_dir={}", rig.path(fast_path).display());
        let blocks = rig.path(fast_path).join("blocks");
        let mount = rig.mount("data", &options);
        files.warm(&mount);
        assert_eq!(files.fetched(&rig, &mount), 0);
        harm(&blocks);
        // A deleted file goes on giving right bytes for as long as the daemon has it open.
        rig::wait_until("the harm is noticed", || files.fetched(&rig, &mount) > 0);
        comes_back(&rig, mount, &files);

        harm(&blocks);
        let mount = rig.mount("data", &options);
        assert!(files.fetched(&rig, &mount) > 0, "the harm went unnoticed");
        comes_back(&rig, mount, &files);
    }
}

#[test]
fn overwritten_bytes() {
    survives(|dir| {
        each_file(dir, is_data, |_, file, len| {
            file.write_all_at(&rig::data(fastrand::u64(..), 9), len / 2).unwrap()
        })
    });
}

#[test]
fn data_deleted_under_its_map() {
    survives(|dir| each_file(dir, is_large_data, |path, _, _| fs::remove_file(path).unwrap()));
}

#[test]
fn data_turned_to_zeros_of_the_right_length() {
    survives(|dir| {
        each_file(dir, is_data, |_, file, len| file.set_len(0).and_then(|()| file.set_len(len)).unwrap())
    });
}

#[test]
fn every_file_cut_short() {
    survives(|dir| each_file(dir, |_| true, |_, file, len| file.set_len(len / 3).unwrap()));
}

#[test]
fn every_file_replaced_by_noise() {
    survives(|dir| {
        each_file(dir, |_| true, |_, file, len| file.write_all_at(&rig::data(len, len as usize), 0).unwrap())
    });
}

#[test]
fn damage_is_counted() {
    let rig = rig::new!();
    let files = Files::put(&rig, "data", "f", LARGE);
    let mount = rig.mount("data", "prefetch=off");
    files.warm(&mount);
    each_file(&rig.cache_dir(), is_large_data, |_, file, _| {
        file.write_all_at(b"not these bytes", 0).unwrap()
    });
    files.read(&mount);
    assert_eq!(mount.figure("cache_corrupt_total"), LARGE.0 as u64);
}

#[test]
fn a_deleted_cache_dir_is_made_again_by_the_running_mount() {
    let rig = rig::new!();
    let (before, after) = (Files::mixed(&rig), Files::put(&rig, "data", "later", LARGE));
    let mount = rig.mount("data", "prefetch=off");
    before.warm(&mount);
    rig::wait_until("the directory is removed", || fs::remove_dir_all(rig.cache_dir()).is_ok());
    rig::wait_until("the loss is noticed", || before.fetched(&rig, &mount) > 0);
    rig::wait_until("the cache is back", || rig.cache_dir().join("blocks/ledger").exists());
    after.read(&mount);
    assert_eq!(after.fetched(&rig, &mount.remount()), 0);
}

#[test]
fn a_drive_filled_from_outside_is_given_space_back_and_used_again() {
    let (rig, disk) = (rig::new!(), SmallDisk::new(64 * MIB));
    let (files, later) = (Files::mixed(&rig), Files::put(&rig, "data", "later", LARGE));
    let cache_dir = disk.path().join("cache");
    let mount = rig.mount("data", &format!("prefetch=off,cache_size=100%,cache_dir={}", cache_dir.display()));
    files.warm(&mount);
    disk.fill();
    rig::wait_until("the cache has shrunk", || allocated(&cache_dir) < 6 * MIB as u64);
    disk.fill();
    assert!(files.fetched(&rig, &mount) > 0);
    rig::wait_until("status names the drive", || drive_problem(&mount).is_some());

    disk.free();
    later.read(&mount);
    assert_eq!(later.fetched(&rig, &mount.remount()), 0);
}

#[test]
fn a_drive_that_is_full_at_mount_time_is_used_once_it_has_room() {
    let (rig, disk) = (rig::new!(), SmallDisk::new(64 * MIB));
    let (files, later) = (Files::mixed(&rig), Files::put(&rig, "data", "later", LARGE));
    disk.fill();
    let mount = rig.mount("data", &format!("prefetch=off,cache_dir={}/cache", disk.path().display()));
    files.read(&mount);
    assert!(drive_problem(&mount).is_some());
    disk.free();
    rig::wait_until("the drive is back", || drive_problem(&mount).is_none());
    later.warm(&mount);
}

#[test]
fn reads_go_on_while_writes_to_the_drive_hang() {
    let rig = rig::new!();
    let [before, during, after] = ["a", "b", "c"].map(|stem| Files::put(&rig, "data", stem, LARGE));
    let mount = rig.mount("data", "prefetch=off");
    before.warm(&mount);

    // Every write to the cache waits for this lock, as it would for a stalled drive.
    let ledger = File::open(rig.cache_dir().join("blocks/ledger")).unwrap();
    ledger.lock().unwrap();
    during.read(&mount);
    rig::wait_until("status names the drive", || drive_problem(&mount).is_some());
    assert_eq!(before.fetched(&rig, &mount), 0);

    ledger.unlock().unwrap();
    rig::wait_until("the drive is back", || drive_problem(&mount).is_none());
    after.read(&mount);
    let mount = mount.remount();
    assert_eq!([before, during, after].map(|files| files.fetched(&rig, &mount)), [0; 3]);
}

#[test]
fn a_frozen_drive_stops_no_call_that_can_do_without_it() {
    for access in ["ro", "rw"] {
        let rig = rig::new!();
        // More readers than the mount has threads.
        let readers = 2 + std::thread::available_parallelism().map_or(32, usize::from).min(32);
        let before = Files::put(&rig, "data", "before", (1, 2 * MIB));
        let during =
            [(readers, 2 * MIB), (readers, KIB)].map(|it| Files::put(&rig, "data", &it.1.to_string(), it).0);
        let drive = rig::Freezer::new();
        let mount =
            rig.mount("data", &format!("{access},prefetch=off,cache_dir={}/cache", drive.path().display()));
        before.warm(&mount);
        drive.freeze();
        let read = |(name, bytes): (String, Vec<u8>)| {
            let path = mount.join(name);
            std::thread::spawn(move || fs::read(path).is_ok_and(|found| found == bytes))
        };
        let reads: Vec<_> = during.concat().into_iter().chain(before.0).map(read).collect();
        // Thawed first, also when this fails: nothing could end the daemon otherwise.
        let frozen = drive;
        rig::wait_until("the reads end", || reads.iter().all(std::thread::JoinHandle::is_finished));
        assert!(reads.into_iter().all(|read| read.join().unwrap()));
        rig::wait_until("status names the drive", || drive_problem(&mount).is_some());
        nix::sys::statvfs::statvfs(mount.path()).unwrap();
        drop(frozen);
    }
}
