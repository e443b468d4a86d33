//! What outlives a daemon, and which directories are refused.

use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn a_mount_after_kill_9_hits_from_its_first_read() {
    let rig = rig::new!();
    let files = Files([Files::mixed(&rig).0, Files::put(&rig, "data", "tiny", (400, 100)).0].concat());
    let mount = rig.mount("data", "prefetch=off");
    files.warm(&mount);
    mount.kill();
    assert_eq!(files.fetched(&rig, &rig.mount("data", "prefetch=off")), 0);
}

#[test]
fn what_was_read_just_before_an_unmount_is_kept() {
    let rig = rig::new!();
    let files = Files::put(&rig, "data", "large", (1, 12 * MIB));
    let mount = rig.mount("data", "");
    // Holds the cache's writes back until the reader and the mount are gone.
    let ledger = File::open(rig.cache_dir().join("blocks/ledger")).unwrap();
    ledger.lock().unwrap();
    files.read(&mount);
    rig::wait_until("umount", || nix::mount::umount(mount.path()).is_ok());
    std::thread::sleep(std::time::Duration::from_millis(300));
    ledger.unlock().unwrap();
    mount.daemon.wait().ok();
    assert_eq!(files.fetched(&rig, &rig.mount("data", "")), 0);
}

#[test]
fn kills_in_the_middle_of_a_fill_leave_no_wrong_byte() {
    let rig = rig::new!();
    let files = Files([Files::put(&rig, "data", "shard", (2, 24 * MIB)).0, Files::mixed(&rig).0].concat());
    for _ in 0..6 {
        let mount = rig.mount("data", "prefetch=off");
        let goal = (allocated(&rig.cache_dir()) + 8 * MIB as u64).min(files.bytes());
        std::thread::scope(|scope| {
            scope.spawn(|| files.0.iter().try_for_each(|(name, _)| fs::read(mount.join(name)).map(drop)));
            rig::wait_until("the fill is under way", || allocated(&rig.cache_dir()) >= goal);
            mount.kill();
        });
    }
    let mount = rig.mount("data", "prefetch=off");
    assert!(files.fetched(&rig, &mount) < files.bytes());
    assert_eq!(files.fetched(&rig, &mount.remount()), 0);
}

#[test]
fn the_cache_is_private_but_a_shared_directory_keeps_its_mode() {
    let rig = rig::new!();
    let files = Files::mixed(&rig);
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
    let (own, shared) = (rig.dir("own"), rig.dir("shared"));
    rig::write_file(shared.join("notes"), b"someone's");
    for dir in [&own, &shared] {
        fs::set_permissions(dir, fs::Permissions::from_mode(0o755)).unwrap();
        files.warm(&rig.mount("data", &format!("cache_dir={}", dir.display())));
        assert!(walk(&dir.join("blocks")).iter().all(|path| mode(path) & 0o077 == 0));
    }
    assert_eq!([&own, &shared, &shared.join("blocks")].map(|dir| mode(dir)), [0o700, 0o755, 0o700]);
}

#[test]
fn another_users_directory_and_a_plain_file_are_refused() {
    let rig = rig::new!();
    rig.bucket.put("data/a", b"a");
    let (foreign, file) = (rig.dir("foreign"), rig.path("file"));
    std::os::unix::fs::chown(&foreign, Some(54321), None).unwrap();
    rig::write_file(&file, b"");
    for (dir, cause) in [(&foreign, "belongs to another user"), (&file, "Not a directory")] {
        rig.refused_mount(&rig.url("data"), &format!("cache_dir={}", dir.display())).fails(1, cause);
    }
    assert!(walk(&foreign).is_empty());
}

#[test]
fn a_newer_format_is_refused_by_name_and_left_untouched() {
    let rig = rig::new!();
    rig.bucket.put("data/a", b"a");
    rig::write_file(rig.cache_dir().join("blocks/format"), b"warmfs cache format 2\n");
    rig::write_file(rig.cache_dir().join("blocks/segments/00000001"), b"a later layout");
    let state = || (walk(&rig.cache_dir()), rig::files_under(rig.cache_dir()));
    let before = state();
    rig.refused_mount(&rig.url("data"), "").fails(1, "cache format 2");
    assert_eq!(state(), before);
}
