//! A store that refuses or is away, and a spool that fills up.

use std::fs::{self, File};
use std::io::Write;

use rig::{Kind, MIB, Reply, SmallDisk, assert_same, data};

use crate::{PATHS, errno, files, hold, stored, uploads};

#[test]
fn a_save_outlives_a_store_that_is_down_or_refuses() {
    let faults = [
        (None, "check the endpoint"),
        (Some(Reply::error(403, "AccessDenied")), "AccessDenied"),
        (Some(Reply::error(400, "ExpiredToken")), "ExpiredToken"),
    ];
    for (reply, cause) in faults {
        let rig = rig::new!();
        rig.bucket.put("out/old", "old");
        let mount = rig.mount("out", "rw,timeout=1s,metadata_ttl=0s");
        assert_eq!(mount.list(""), ["old"]);
        match reply {
            Some(reply) => drop(rig.proxy.on(|r| r.writes(), reply)),
            None => rig.proxy.set_down(true),
        }
        let saved = [("checkpoint-1/shard", "shard"), ("checkpoint-1/state.json", "{}"), ("plain", "plain")];
        saved.iter().for_each(|(name, text)| mount.write(name, text));
        fs::remove_file(mount.join("old")).unwrap();
        mount.sync().fails(1, cause).fails(1, "checkpoint-1/shard").fails(1, "warmfs recover");
        let owed = uploads(&mount);
        assert!(owed["failed_files"].as_u64() > Some(0) && owed["held_back"] == 2, "{owed}");
        assert_eq!(rig::files_under(mount.path()), files(saved));
        rig.warmfs(["unmount", &mount.arg("")]).fails(1, "plain").fails(1, "warmfs recover");
        mount.daemon.wait();
        rig.warmfs_with(["recover"], "timeout=1s").fails(1, "plain");
        assert_eq!(rig.bucket.files("out"), files([("old", "old")]));

        rig.proxy.clear_rules();
        rig.proxy.set_down(false);
        rig.warmfs_with(["recover"], "").ok();
        assert_eq!(rig.bucket.files("out"), files(saved));
        assert_eq!(
            (rig::files_under(rig.spool_dir()).len(), rig.bucket.list("out/.warmfs/owed")),
            (0, vec![])
        );
    }
}

#[test]
fn a_failed_upload_is_retried_and_removing_it_frees_the_markers() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let refusal = |key: &'static str| {
        rig.proxy.on(move |r| r.key == key && r.stores(), Reply::error(403, "AccessDenied"))
    };
    let (passing, _lasting) = (refusal("out/a"), refusal("out/b"));
    ["a", "b", "c", "_SUCCESS"].iter().for_each(|name| mount.write(name, name));
    mount.sync().fails(1, "_SUCCESS");
    assert_eq!(stored(&rig), ["out/c"]);
    passing.remove();
    rig::wait_until("the upload is retried", || rig.bucket.exists("out/a"));
    fs::remove_file(mount.join("b")).unwrap();
    mount.sync().ok();
    assert_eq!(stored(&rig), ["out/c", "out/a", "out/_SUCCESS"]);
}

#[test]
fn a_mount_that_may_not_write_is_refused() {
    let rig = rig::new!();
    rig.proxy.on(|r| r.kind == Kind::Put, Reply::error(403, "AccessDenied"));
    rig.refused_mount(&rig.url("out"), "rw").fails(1, "cannot write");
}

#[test]
fn a_full_spool_makes_writers_wait_for_uploads() {
    let disk = SmallDisk::new(12 * MIB);
    for limit in ["spool_size=10M".to_owned(), format!("spool_dir={}/spool", disk.path().display())] {
        let rig = rig::new!();
        let (mount, gate) = (rig.mount("out", &format!("rw,{limit}")), hold(&rig, "shard-0"));
        mount.write("shard-0", data(0, 7 * MIB));
        std::thread::scope(|scope| {
            let writer =
                scope.spawn(|| (1..4).for_each(|n| mount.write(&format!("shard-{n}"), data(n, 7 * MIB))));
            rig::wait_until("the spool is nearly full", || mount.daemon.log().contains("80% full"));
            assert!(!writer.is_finished());
            gate.open();
        });
        mount.unmount();
        (0..4).for_each(|n| assert_same(&rig.bucket.get(&format!("out/shard-{n}")), &data(n, 7 * MIB)));
    }
}

#[test]
fn a_full_drive_and_a_refusing_store_lose_nothing_that_was_closed() {
    for options in PATHS {
        let (rig, disk) = (rig::new!(), SmallDisk::new(8 * MIB));
        let options = format!("{options},spool_dir={}/spool", disk.path().display());
        let mount = rig.mount("out", &options);
        rig.proxy.on(|r| r.stores(), Reply::error(403, "AccessDenied"));
        mount.write("first", data(1, 4 * MIB));
        let mut late = File::create(mount.join("late")).unwrap();
        late.write_all(b"late").unwrap();
        assert_eq!(errno(fs::write(mount.join("second"), data(2, 6 * MIB))), Some(libc::ENOSPC));
        fs::remove_file(mount.join("second")).unwrap();
        disk.fill();
        nix::unistd::close(late).unwrap();
        mount.sync().fails(1, "first");
        rig.warmfs(["unmount", &mount.arg("")]).fails(1, "late").fails(1, "warmfs recover");
        mount.daemon.wait();
        disk.fill();
        rig.proxy.clear_rules();
        rig.warmfs_with(["recover"], &options).ok();
        assert_eq!(
            rig.bucket.files("out"),
            [("first".into(), data(1, 4 * MIB)), ("late".into(), b"late".into())].into()
        );
    }
}

#[test]
fn the_cache_gives_way_on_a_shared_drive() {
    let (rig, disk) = (rig::new!(), SmallDisk::new(48 * MIB));
    rig.bucket.put_many((0..6).map(|n| (format!("out/data-{n}"), data(n, 4 * MIB))));
    let dir = disk.path().display();
    let mount = rig.mount("out", &format!("rw,cache_dir={dir}/cache,cache_size=40M,spool_dir={dir}/spool"));
    rig.warmfs(["prefetch", &mount.arg("")]).ok();
    mount.write("weights", data(9, 36 * MIB));
    mount.unmount();
    assert_same(&rig.bucket.get("out/weights"), &data(9, 36 * MIB));
}
