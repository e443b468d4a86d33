//! What each call does, in the mount and in the store.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use rig::{Kind, MIB, Process, assert_same, data};

use crate::{Mapping, PATHS, errno, files, hold, open_rw, stored, sync_times_out, uploads};

#[test]
fn a_checkpoint_is_stored_and_reads_back_without_a_get() {
    for options in PATHS {
        let (rig, weights) = (rig::new!(), data(1, 20 * MIB + 5));
        let mount = rig.mount("out", options);
        mount.write("step/weights", &weights);
        mount.write("step/empty", b"");
        mount.sync().ok();
        assert_same(&rig.bucket.get("out/step/weights"), &weights);
        assert_eq!(rig.bucket.get("out/step/empty"), b"");
        assert!(rig.proxy.count(Kind::UploadPart) > 1);
        let mount = mount.remount();
        assert_same(&mount.read("step/weights"), &weights);
        assert_eq!(rig.proxy.count(Kind::Get), 0);
        mount.unmount();
        assert_eq!(rig::files_under(rig.spool_dir()).len(), 0);
    }
}

#[test]
fn close_does_not_wait_for_the_store() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, "weights"));
    mount.write("weights", b"bytes");
    gate.wait_for(1);
    assert_eq!(mount.read("weights"), b"bytes");
    assert_eq!((uploads(&mount)["files"].as_u64(), rig.bucket.exists("out/weights")), (Some(1), false));
    gate.open();
    mount.unmount();
    assert_eq!(rig.bucket.get("out/weights"), b"bytes");
}

#[test]
fn sync_straight_after_close_finds_the_object() {
    for options in PATHS {
        let rig = rig::new!();
        let mount = rig.mount("out", options);
        for round in 0..60 {
            let name = format!("file-{}", round % 3);
            open_rw(&mount, &name).write_all(&data(round, 1000)).unwrap();
            mount.sync().ok();
            assert_eq!(rig.bucket.get(&format!("out/{name}")), data(round, 1000), "round {round}");
        }
    }
}

#[test]
fn a_file_renamed_while_open_is_uploaded_once_under_its_final_name() {
    for options in PATHS {
        let rig = rig::new!();
        rig.bucket.put("out/model", "old");
        let mount = rig.mount("out", options);
        let mut file = File::create_new(mount.join(".tmp123")).unwrap();
        file.set_len(3).unwrap();
        file.set_permissions(fs::Permissions::from_mode(0o600)).unwrap();
        fs::rename(mount.join(".tmp123"), mount.join("model")).unwrap();
        mount.sync().ok();
        assert_eq!(rig.bucket.files("out"), files([("model", "old")]));
        file.write_all(b"new").unwrap();
        drop(file);
        mount.sync().ok();
        assert_eq!(stored(&rig), ["out/model"]);
        assert_eq!(rig.bucket.files("out"), files([("model", "new")]));
    }
}

#[test]
fn renaming_what_is_stored_copies_it_in_the_store() {
    let (rig, large) = (rig::new!(), data(2, 18 * MIB));
    rig.set_env("WARMFS_COPY_LIMIT", (10 * MIB).to_string());
    rig.bucket.put("out/old/deep/small", "small");
    let mount = rig.mount("out", "rw");
    mount.write("old/large", &large);
    mount.sync().ok();
    let inode = fs::metadata(mount.join("old/deep/small")).unwrap().ino();
    rig::wait_until("the spool is empty", || uploads(&mount)["spool_bytes"] == 0);
    rig.proxy.reset();
    fs::rename(mount.join("old"), mount.join("new")).unwrap();
    assert_eq!(
        (mount.list(""), mount.list("new")),
        (vec!["new".into()], vec!["deep".into(), "large".into()])
    );
    assert_eq!(fs::metadata(mount.join("new/deep/small")).unwrap().ino(), inode);
    mount.sync().ok();
    assert!(rig.proxy.count(Kind::Copy) == 1 && rig.proxy.count(Kind::CopyPart) > 0);
    assert_same(&mount.read("new/large"), &large);
    assert_eq!((rig.proxy.count(Kind::UploadPart), rig.proxy.count(Kind::Get)), (0, 0));
    assert_eq!(rig.bucket.list("out/old"), [""; 0]);
    assert_same(&rig.bucket.get("out/new/large"), &large);
    assert_eq!(rig.bucket.get("out/new/deep/small"), b"small");
}

#[test]
fn a_rename_during_the_upload_leaves_only_the_new_name() {
    let (rig, large) = (rig::new!(), data(3, 17 * MIB));
    let (mount, gate) = (rig.mount("out", "rw"), rig::Gate::closed());
    rig.proxy.on(|r| r.kind == Kind::UploadPart && r.key == "out/a.tmp", rig::Action::Hold(gate.clone()));
    mount.write("a.tmp", &large);
    gate.wait_for(1);
    fs::rename(mount.join("a.tmp"), mount.join("a")).unwrap();
    gate.open();
    mount.unmount();
    assert_eq!(rig.bucket.files("out"), [("a".to_owned(), large)].into());
    assert_eq!(rig.bucket.open_uploads().len(), 0);
}

#[test]
fn a_rename_does_not_overtake_the_upload_of_its_target() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    mount.write("a.part", "whole");
    mount.sync().ok();
    let gate = rig::Gate::closed();
    rig.proxy.first(1, |r| r.kind == Kind::Put && r.key == "out/a", rig::Action::Hold(gate.clone()));
    mount.write("a", "");
    gate.wait_for(1);
    fs::rename(mount.join("a.part"), mount.join("a")).unwrap();
    sync_times_out(&rig, &mount, "a");
    gate.open();
    mount.sync().ok();
    assert_eq!((mount.read("a"), rig.bucket.files("out")), (b"whole".into(), files([("a", "whole")])));
}

#[test]
fn stored_files_can_swap_names() {
    let rig = rig::new!();
    rig.bucket.put_many([("out/a", "first"), ("out/b", "second")]);
    let mount = rig.mount("out", "rw");
    for (from, to) in [("a", "t"), ("b", "a"), ("t", "b")] {
        fs::rename(mount.join(from), mount.join(to)).unwrap();
    }
    mount.sync().ok();
    assert_eq!(rig.bucket.files("out"), files([("a", "second"), ("b", "first")]));
}

#[test]
fn stored_objects_can_be_appended_to_edited_and_truncated() {
    for options in PATHS {
        let rig = rig::new!();
        rig.bucket.put_many(
            ["append", "edit", "cut", "replace", "touch"].map(|name| (format!("out/{name}"), "0123")),
        );
        let mount = rig.mount("out", options);
        mount.write("replace", "new");
        drop(open_rw(&mount, "touch"));
        assert_eq!(rig.proxy.count(Kind::Get), 0);
        OpenOptions::new().append(true).open(mount.join("append")).unwrap().write_all(b"45").unwrap();
        open_rw(&mount, "edit").write_all_at(b"x", 1).unwrap();
        nix::unistd::truncate(&mount.join("cut"), 2).unwrap();
        mount.sync().ok();
        let expected =
            [("append", "012345"), ("edit", "0x23"), ("cut", "01"), ("replace", "new"), ("touch", "0123")];
        assert_eq!(rig.bucket.files("out"), files(expected));
        assert!(!stored(&rig).contains(&"out/touch".into()));
    }
}

#[test]
fn an_unlinked_file_stays_readable_while_open() {
    let (rig, bytes) = (rig::new!(), data(4, 3 * MIB));
    rig.bucket.put("out/stored", &bytes);
    let mount = rig.mount("out", "rw");
    let (mut reader, writer) = (File::open(mount.join("stored")).unwrap(), open_rw(&mount, "scratch"));
    ["stored", "scratch"].iter().for_each(|name| fs::remove_file(mount.join(name)).unwrap());
    writer.write_all_at(b"kept", 0).unwrap();
    mount.sync().ok();
    let (mut read, mut kept) = (Vec::new(), [0; 4]);
    reader.read_to_end(&mut read).unwrap();
    writer.read_exact_at(&mut kept, 0).unwrap();
    assert_same(&read, &bytes);
    assert_eq!((&kept, writer.metadata().unwrap().nlink()), (b"kept", 0));
    drop((reader, writer));
    mount.unmount();
    assert_eq!(rig.bucket.files("out"), files([]));
}

#[test]
fn a_mapping_that_outlives_close_is_passed_over_and_stored_when_it_ends() {
    for options in PATHS {
        let rig = rig::new!();
        let mount = rig.mount("out", options);
        let file = open_rw(&mount, "array");
        file.set_len(8192).unwrap();
        let mut mapping = Mapping::new(&file, 8192);
        drop(file);
        mount.write("_SUCCESS", "");
        rig.warmfs(["sync", &mount.arg(""), "--timeout", "20s"]).ok();
        assert_eq!(stored(&rig), ["out/_SUCCESS"]);
        mapping.bytes().copy_from_slice(&data(6, 8192));
        assert_same(&mount.read("array"), &data(6, 8192));
        drop(mapping);
        rig::wait_until("the file is stored", || stored(&rig).len() > 1);
        assert_eq!(stored(&rig), ["out/_SUCCESS", "out/array"]);
        assert_same(&rig.bucket.get("out/array"), &data(6, 8192));
    }
}

#[test]
fn symlinks_and_empty_directories_survive_a_remount() {
    let rig = rig::new!();
    rig.bucket.put("out/implied/only", "x");
    let mount = rig.mount("out", "rw");
    mount.write("target", "bytes");
    symlink("target", mount.join("last")).unwrap();
    fs::create_dir_all(mount.join("empty/gone")).unwrap();
    fs::remove_dir(mount.join("empty/gone")).unwrap();
    fs::remove_file(mount.join("implied/only")).unwrap();
    let mount = mount.remount_with("ro,cache_dir=none");
    assert_eq!(mount.list(""), ["empty", "implied", "last", "target"]);
    assert_eq!((mount.list("empty"), mount.read("last")), (vec![], b"bytes".into()));
    assert_eq!(fs::read_link(mount.join("last")).unwrap().as_os_str(), "target");
}

#[test]
fn attributes_change_without_an_upload() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,metadata_ttl=0s");
    mount.write("file", "bytes");
    let written = fs::metadata(mount.join("file")).unwrap();
    mount.sync().ok();
    let uploaded = fs::metadata(mount.join("file")).unwrap();
    assert_eq!((uploaded.modified().unwrap(), uploaded.ino()), (written.modified().unwrap(), written.ino()));
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000);
    fs::set_permissions(mount.join("file"), fs::Permissions::from_mode(0o700)).unwrap();
    std::os::unix::fs::chown(mount.join("file"), Some(7), Some(8)).unwrap();
    open_rw(&mount, "file").set_modified(time).unwrap();
    mount.sync().ok();
    let now = fs::metadata(mount.join("file")).unwrap();
    assert_eq!((now.mode() & 0o777, now.uid(), now.gid(), now.modified().unwrap()), (0o700, 7, 8, time));
    assert_eq!(stored(&rig), ["out/file"]);
}

#[test]
fn directory_mtimes_follow_write_order_across_remounts() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let names = ["c", "a", "d", "b"];
    let gate = hold(&rig, "c/weights");
    names.iter().for_each(|name| mount.write(&format!("{name}/weights"), name));
    rig::wait_until("the others are stored", || stored(&rig).len() == 3);
    gate.open();
    mount.unmount();
    let mount = rig.node().mount("out", "rw");
    mount.write("later/weights", "later");
    let times = names
        .iter()
        .chain(&["later"])
        .map(|name| fs::metadata(mount.join(name)).unwrap().modified().unwrap());
    assert!(times.is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn refusals_have_the_errno_that_programs_expect() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    mount.write("dir/file", "bytes");
    let at = |name: &str| mount.join(name);
    assert_eq!(errno(File::create_new(at("dir/file"))), Some(libc::EEXIST));
    assert_eq!(errno(fs::remove_dir(at("dir"))), Some(libc::ENOTEMPTY));
    assert_eq!(nix::unistd::mkfifo(&at("fifo"), nix::sys::stat::Mode::S_IRWXU), Err(nix::Error::EPERM));
    assert_eq!(errno(fs::create_dir(at(".warmfs"))), Some(libc::EINVAL));
    assert_eq!(errno(File::create(at("a.warmfs-symlink"))), Some(libc::EINVAL));
    assert_eq!(errno(File::create(at(&"n".repeat(256)))), Some(libc::ENAMETOOLONG));
    assert_eq!(
        errno(fs::create_dir_all(at(&format!("{}/", "d".repeat(250)).repeat(5)))),
        Some(libc::ENAMETOOLONG)
    );
    assert_eq!(errno(File::create(mount.join(OsStr::from_bytes(b"\xff")))), Some(libc::EILSEQ));
    assert_eq!(errno(open_rw(&mount, "huge").set_len(6 << 40)), Some(libc::EFBIG));
    // MinIO refuses some of those directories; removing them must clear that.
    mount.sync();
    fs::remove_dir_all(at(&"d".repeat(250))).unwrap();
    let read_only = mount.remount_with("ro");
    assert_eq!(errno(OpenOptions::new().write(true).open(read_only.join("dir/file"))), Some(libc::EROFS));
}

#[test]
fn locks_exclude_each_other() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let (first, second) = (open_rw(&mount, "lock"), open_rw(&mount, "lock"));
    first.try_lock().unwrap();
    assert!(second.try_lock().is_err());
    let lock = |file: &File, l_start| {
        let range = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start, l_len: 10, l_pid: 0 };
        nix::fcntl::fcntl(file, nix::fcntl::F_OFD_SETLK(&range))
    };
    assert_eq!(
        [lock(&first, 0), lock(&second, 5), lock(&second, 10)],
        [Ok(0), Err(nix::Error::EAGAIN), Ok(0)]
    );
}

#[test]
fn statfs_shows_the_room_in_the_spool() {
    let rig = rig::new!();
    let (mount, _gate) = (rig.mount("out", "rw,spool_size=64M"), hold(&rig, "file"));
    let free =
        || nix::sys::statvfs::statvfs(mount.path()).map(|it| it.blocks_available() * it.fragment_size());
    assert_eq!(free(), Ok(64 * MIB as u64));
    mount.write("file", data(7, 4 * MIB));
    assert_eq!(free(), Ok(60 * MIB as u64));
}

#[test]
fn an_overlay_keeps_its_writes_on_this_node() {
    let rig = rig::new!();
    rig.bucket.put_many([("data/a", "a"), ("data/b", "b"), ("data/c", "c")]);
    let mount = rig.mount("data", "overlay");
    mount.write("cache/new", "new");
    fs::remove_file(mount.join("a")).unwrap();
    fs::rename(mount.join("b"), mount.join("moved")).unwrap();
    open_rw(&mount, "c").write_all_at(b"+", 1).unwrap();
    let expected = files([("cache/new", "new"), ("moved", "b"), ("c", "c+")]);
    assert_eq!(rig::files_under(mount.path()), expected);
    mount.unmount();
    rig.warmfs_with(["recover"], "").ok();
    assert_eq!(rig::files_under(mount.remount().path()), expected);
    assert!(!rig.proxy.log().iter().any(|request| request.writes()));
}

#[test]
fn an_overlay_has_no_other_writers_to_wait_for() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "a");
    let mount = rig.mount("data", "overlay,writers=many");
    let path = mount.join("new");
    let writing = std::thread::spawn(|| fs::write(path, "new"));
    rig::wait_until("close returns", || writing.is_finished());
    assert_eq!(rig::files_under(mount.path()), files([("a", "a"), ("new", "new")]));
}

#[test]
fn another_writers_change_shows_once_ours_is_stored() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,metadata_ttl=200ms");
    ["changed", "removed", "dir/removed"].iter().for_each(|name| mount.write(name, "ours"));
    mount.sync().ok();
    rig.bucket.put("out/changed", "theirs");
    rig.bucket.delete("out/removed");
    rig.bucket.delete_all("out/dir/");
    rig::wait_until("the mount follows", || mount.list("") == ["changed"]);
    rig::wait_until("the new bytes show", || mount.read("changed") == b"theirs");
}

#[test]
fn refresh_updates_a_writable_snapshot() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,consistency=snapshot");
    mount.write("dir/file", "ours");
    mount.sync().ok();
    rig.bucket.put_many([("out/dir/file", "theirs"), ("out/dir/new", "new")]);
    assert_eq!(rig::files_under(mount.path()), files([("dir/file", "ours")]));
    rig.warmfs(["refresh", &mount.arg("")]).ok();
    assert_eq!(rig::files_under(mount.path()), files([("dir/file", "theirs"), ("dir/new", "new")]));
}

#[test]
fn small_files_that_are_only_being_read_survive_what_happens_to_their_names() {
    let (rig, names) = (rig::new!(), ["removed", "replaced", "synced", "closed"]);
    names.iter().for_each(|name| rig.bucket.put(&format!("out/{name}"), name.as_bytes()));
    let mount = rig.mount("out", "rw,prefetch=off");
    let open = || names.map(|name| File::open(mount.join(name)).unwrap());
    let (first, [removed, replaced, synced, closed]) = (open(), open());
    drop(closed);
    synced.sync_all().unwrap();
    mount.write("new", "new");
    fs::rename(mount.join("new"), mount.join("replaced")).unwrap();
    ["removed", "synced"].iter().for_each(|name| fs::remove_file(mount.join(name)).unwrap());
    drop(first);
    mount.sync().ok();
    assert_eq!(rig.bucket.files("out"), files([("closed", "closed"), ("replaced", "new")]));
    for (file, name) in [removed, replaced, synced].into_iter().zip(names) {
        assert_eq!(std::io::read_to_string(file).unwrap(), name);
    }
    rig::wait_until("the spool lets go of their bytes", || crate::uploads(&mount)["spool_bytes"] == 0);
}

#[test]
fn no_open_changes_a_program_while_it_runs() {
    for options in PATHS {
        let (rig, program) = (rig::new!(), fs::read("/bin/sleep").unwrap());
        let mount = rig.mount("out", options);
        let path = mount.join("sleep");
        // Not written by this process, whose other threads' children would inherit the descriptor for a moment.
        let mut copy = rig.program("cp");
        copy.arg("/bin/sleep").arg(&path);
        Process::spawn(copy).wait().ok();
        let open =
            |access| nix::fcntl::open(&path, access | OFlag::O_TRUNC | OFlag::O_CLOEXEC, Mode::empty());

        let mut sleep = rig.program(&path);
        sleep.arg("600");
        let running = Process::spawn(sleep);
        for _server in 0..2 {
            for access in [OFlag::O_WRONLY, OFlag::O_RDWR, OFlag::O_RDONLY] {
                assert_eq!(open(access).err(), Some(Errno::ETXTBSY), "{access:?}");
                assert_same(&mount.read("sleep"), &program);
            }
            mount.kill_server();
        }
        running.kill();
        open(OFlag::O_RDONLY).unwrap();
        assert_eq!(mount.read("sleep"), b"");
    }
}
