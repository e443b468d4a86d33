//! What was acknowledged is delivered, whatever drive the spool is on and however full that is.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use rig::{GIB, MIB, Mount, Rig, SmallDisk, assert_same, data};

use crate::{Mapping, PATHS, errno, files, hold, in_parallel, open_rw, uploads};

/// Writes through `mapping` only after the daemon has had every chance to take the file for finished.
fn write_late(rig: &Rig, mount: &Mount, mut mapping: Mapping) {
    mount.write("witness", "");
    rig::wait_until("a later file is stored", || rig.bucket.exists("out/witness"));
    rig.warmfs(["sync", &mount.arg(""), "--timeout", "20s"]).ok();
    mapping.bytes().copy_from_slice(&data(1, MIB));
    drop(mapping);
    rig::wait_until("the file is released", || uploads(mount)["open_files"] == 0);
    mount.sync().ok();
    assert_same(&rig.bucket.get("out/array"), &data(1, MIB));
    assert_same(&mount.read("array"), &data(1, MIB));
}

#[test]
fn a_mapping_that_outlives_close_loses_nothing_on_overlayfs() {
    in_parallel([false, true], |is_second_handle| {
        let rig = rig::new!();
        rig.use_overlayfs();
        let mount = rig.mount("out", "rw");
        let first = is_second_handle.then(|| File::create(mount.join("array")).unwrap());
        let file = open_rw(&mount, "array");
        file.set_len(MIB as u64).unwrap();
        let mapping = Mapping::new(&file, MIB);
        drop((file, first));
        write_late(&rig, &mount, mapping);
    });
}

#[test]
fn a_file_that_was_fsynced_is_delivered_although_its_release_never_came() {
    in_parallel(PATHS, |options| {
        let rig = rig::new!();
        let mount = rig.mount("out", options);
        let mut file = open_rw(&mount, "tmp");
        file.write_all(b"model").and_then(|()| file.sync_all()).unwrap();
        // The copy keeps the release from the daemon, as a kill just after `close` does.
        let _copy = file.try_clone().unwrap();
        drop(file);
        fs::rename(mount.join("tmp"), mount.join("model")).unwrap();
        File::open(mount.path()).unwrap().sync_all().unwrap();
        mount.kill();
        rig.warmfs_with(["recover"], "").ok();
        assert_eq!(rig.bucket.files("out"), files([("model", "model")]));
    });
}

#[test]
fn a_file_that_changed_after_its_fsync_is_set_aside() {
    in_parallel(PATHS, |options| {
        let rig = rig::new!();
        let mount = rig.mount("out", options);
        let mut file = open_rw(&mount, "model");
        file.write_all(b"synced").and_then(|()| file.sync_all()).unwrap();
        file.write_all_at(b"un", 0).unwrap();
        mount.kill();
        rig.warmfs_with(["recover"], "").fails(1, "model");
        assert_ne!(rig.bucket.try_get("out/model"), Some(b"unnced".into()));
    });
}

#[test]
fn on_a_full_drive_calls_fail_or_are_delivered_and_recovery_needs_no_room() {
    in_parallel([false, true], |by_mounting| {
        let (rig, disk) = (rig::new!(), SmallDisk::new(16 * MIB));
        let options = format!("rw,consistency=snapshot,spool_dir={}/spool", disk.path().display());
        // Long names use up whatever the journal has in reserve.
        let name = |number: usize| format!("{number:0200}");
        let mount = rig.mount("out", &options);
        mount.write(&name(0), "renamed");
        mount.sync().ok();
        rig.proxy.set_down(true);
        mount.write("owed", "owed");
        rig::wait_until("the file is released", || uploads(&mount)["open_files"] == 0);
        disk.fill();
        let mut renames = 0;
        while renames < 3000 {
            let renamed = fs::rename(mount.join(name(renames)), mount.join(name(renames + 1)));
            if renamed.is_err() {
                assert_eq!(errno(renamed), Some(libc::ENOSPC));
                break;
            }
            renames += 1;
        }
        mount.kill();
        disk.fill();
        rig.proxy.set_down(false);
        if by_mounting {
            mount.remount().unmount();
        } else {
            rig.warmfs_with(["recover"], &options).ok();
        }
        let found = rig.bucket.files("out");
        assert!(
            found == files([(&name(renames), "renamed"), ("owed", "owed")]),
            "{renames}: {:?}",
            found.keys()
        );
    });
}

#[test]
fn unmount_does_not_wait_for_the_checksum_of_a_removed_file() {
    let (rig, disk) = (rig::new!(), SmallDisk::new(2 * GIB));
    let mount = rig.mount("out", &format!("rw,spool_dir={}/spool", disk.path().display()));
    let gate = hold(&rig, "sparse");
    File::create(mount.join("sparse")).unwrap().set_len(1 << 40).unwrap();
    gate.wait_for(1);
    // With the upload held, only the checksum can keep the daemon busy.
    let idle = mount.daemon.cpu_seconds();
    rig::wait_until("the checksum is under way", || mount.daemon.cpu_seconds() > idle + 0.5);
    fs::remove_file(mount.join("sparse")).unwrap();
    gate.open();
    mount.unmount();
    assert_eq!(rig.bucket.files("out").len(), 0);
}

#[test]
fn a_frozen_spool_stops_only_the_calls_that_change_something() {
    for options in super::PATHS {
        // More of each kind of change than the daemon has threads of either kind.
        let count = 2 + std::thread::available_parallelism().map_or(32, usize::from).min(32);
        let (rig, cold) = (rig::new!(), rig::data(1, 3 * rig::MIB));
        rig.bucket.put("out/stored/cold", &cold);
        let drive = rig::Freezer::new();
        let mount = rig.mount("out", &format!("{options},spool_dir={}/spool", drive.path().display()));
        // Each has a directory of its own, which the kernel locks for it.
        let changes: [fn(&std::path::Path) -> std::io::Result<()>; 5] = [
            |dir| fs::write(dir.join("new"), "new"),
            |dir| fs::create_dir(dir.join("made")),
            |dir| fs::rename(dir.join("old"), dir.join("renamed")),
            |dir| fs::remove_file(dir.join("old")),
            |dir| fs::File::options().append(true).open(dir.join("old"))?.write_all(b"er"),
        ];
        let dirs =
            || (0..count).flat_map(|at| (0..changes.len()).map(move |kind| (kind, format!("{kind}-{at}"))));
        dirs().for_each(|(_, dir)| mount.write(&format!("{dir}/old"), b"old"));
        mount.sync().ok();

        let (drive, requests) = (drive, || mount.figure("fuse_requests_total"));
        drive.freeze();
        let before = requests();
        let change = |(kind, dir): (usize, String)| {
            let dir = mount.join(dir);
            std::thread::spawn(move || changes[kind](&dir))
        };
        let writers: Vec<_> = dirs().map(change).collect();
        rig::wait_until("the changes have reached the daemon", || {
            requests() >= before + writers.len() as u64
        });
        let stored = mount.join("stored");
        let reader = std::thread::spawn(move || {
            nix::sys::statvfs::statvfs(&stored).unwrap();
            (fs::read_dir(&stored).unwrap().count(), fs::read(stored.join("cold")).unwrap())
        });
        rig::wait_until("the reader ends", || reader.is_finished());
        assert!(reader.join().unwrap() == (1, cold));
        assert!(
            !writers.iter().any(|writer| writer.is_finished()),
            "a change returned before it was journalled"
        );

        drive.thaw();
        writers.into_iter().for_each(|writer| writer.join().unwrap().unwrap());
        mount.sync().ok();
        assert_eq!(rig.bucket.get("out/0-0/new"), b"new");
        assert_eq!(rig.bucket.get("out/2-0/renamed"), b"old");
        assert_eq!(rig.bucket.get("out/4-0/old"), b"older");
    }
}
