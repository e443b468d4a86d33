//! Stores that treat keys or storage classes in their own way.

use std::fs;
use std::os::unix::fs::symlink;

use rig::Action;

use crate::checkpoint::save;
use crate::files;

/// In an archive class, leases and symlinks could not be read back.
#[test]
fn only_files_get_the_storage_class() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,storage_class=REDUCED_REDUNDANCY");
    save(&mount, "checkpoint-1", "1");
    fs::create_dir(mount.join("empty")).unwrap();
    symlink("checkpoint-1", mount.join("last")).unwrap();
    mount.unmount();
    let log = rig.proxy.completed();
    let expected = [
        ("/weights", Some("REDUCED_REDUNDANCY")),
        ("/.metadata", Some("REDUCED_REDUNDANCY")),
        ("/.warmfs/owed/", None),
        ("/.warmfs/mtimes.json", None),
        ("/last.warmfs-symlink", None),
        ("/empty/", None),
    ];
    for (part, class) in expected {
        let puts: Vec<_> = log.iter().filter(|r| r.stores() && r.key.contains(part)).collect();
        assert!(!puts.is_empty(), "nothing was stored as {part}");
        puts.iter().for_each(|put| assert_eq!(put.header("x-amz-storage-class"), class, "{}", put.key));
    }
}

/// AIStore does.
#[test]
fn directories_work_on_a_store_that_drops_a_trailing_slash() {
    let rig = rig::new!();
    rig.bucket.allow_anonymous(&["s3:*"]);
    let dropped = rig.proxy.on(|r| r.key.ends_with('/'), Action::DropSlash);
    let mount = rig.mount("out", "rw");
    fs::create_dir(mount.join("empty")).unwrap();
    mount.write("full/file", "bytes");
    mount.sync().ok();
    assert!(dropped.fired() > 0);
    assert!(!rig.bucket.exists("out/empty") && !rig.bucket.exists("out/full"), "mkdir stored a file");

    let mount = mount.remount();
    assert_eq!(mount.list(""), ["empty", "full"]);
    assert!(mount.list("empty").is_empty());
    assert_eq!(rig::files_under(mount.path()), files([("full/file", "bytes")]));
    fs::remove_dir(mount.join("empty")).unwrap();
    assert_eq!(mount.remount().list(""), ["full"]);
    assert_eq!(rig.bucket.list("out/empty"), [""; 0]);
}
