use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use rig::{Kind, MIB, Request};

use crate::{WRITABLE, hold, inode, replace_server};

#[test]
fn files_that_are_open_for_writing_carry_on() {
    for options in WRITABLE {
        let (rig, bytes) = (rig::new!(), rig::data(1, 3 * MIB));
        rig.bucket.put("out/old.txt", "first,");
        let mount = rig.mount("out", options);
        let mut new = File::create(mount.join("new")).unwrap();
        let mut appended = File::options().append(true).open(mount.join("old.txt")).unwrap();
        let [mapped, unlinked] =
            ["mapped", "unlinked"].map(|name| File::create_new(mount.join(name)).unwrap());
        mapped.set_len(3000).unwrap();
        // SAFETY: nothing else changes the file.
        let mut mapping = unsafe { memmap2::MmapMut::map_mut(&mapped) }.unwrap();
        drop(mapped);
        fs::remove_file(mount.join("unlinked")).unwrap();
        for (step, piece) in bytes.chunks(MIB).enumerate() {
            new.write_all(piece).unwrap();
            write!(appended, "{step},").unwrap();
            mapping[step * 1000..][..1000].fill(step as u8);
            unlinked.write_all_at(&[step as u8], step as u64).unwrap();
            replace_server(&mount);
        }
        assert_eq!(rig.bucket.files("out").into_keys().collect::<Vec<_>>(), ["old.txt"]);
        let mut back = [9; 3];
        unlinked.read_exact_at(&mut back, 0).unwrap();
        assert_eq!(back, [0, 1, 2]);
        drop((new, appended, mapping, unlinked));
        rig::wait_until("all are closed", || mount.status()["mounts"][0]["uploads"]["open_files"] == 0);
        mount.unmount();
        let expected = [
            ("mapped", [[0; 1000], [1; 1000], [2; 1000]].concat()),
            ("new", bytes),
            ("old.txt", b"first,0,1,2,".into()),
        ];
        assert!(
            rig.bucket.files("out") == expected.map(|(name, bytes)| (name.to_owned(), bytes)).into(),
            "{options}"
        );
        assert_eq!(fs::read_dir(rig.spool_dir()).unwrap().count(), 0);
    }
}

/// A new server's first large request is the one that could meet memory which has never been touched.
#[test]
fn a_write_that_is_being_copied_to_the_server_as_that_dies_is_sent_again() {
    let (rig, bytes) = (rig::new!(), rig::data(1, MIB));
    let mount = rig.mount("out", "rw,fast_path=off");
    let file = File::create(mount.join("a")).unwrap();
    for round in 0..60 {
        let server = nix::unistd::Pid::from_raw(mount.status()["server_pid"].as_i64().unwrap() as i32);
        thread::sleep(Duration::from_millis(25));
        thread::scope(|scope| {
            scope.spawn(|| file.write_all_at(&bytes, 0).unwrap());
            thread::sleep(Duration::from_micros(round * 10));
            nix::sys::signal::kill(server, rig::Signal::SIGKILL).unwrap();
        });
    }
    rig::assert_same(&mount.read("a"), &bytes);
}

#[test]
fn what_only_the_mount_knows_of_a_file_stays() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,metadata_ttl=100ms");
    let names = ["dir", "dir/resting", "dir/ancient"];
    names[1..].iter().for_each(|name| mount.write(name, "bytes"));
    fs::set_permissions(mount.join("dir/resting"), Permissions::from_mode(0o710)).unwrap();
    File::open(mount.join("dir/ancient")).unwrap().set_modified(UNIX_EPOCH - Duration::from_secs(5)).unwrap();
    let facts = || {
        names.map(|name| {
            fs::metadata(mount.join(name)).map(|it| (it.ino(), it.mode(), it.modified().unwrap())).unwrap()
        })
    };
    let before = facts();
    for pause_ms in [0, 2500] {
        mount.sync().ok();
        thread::sleep(Duration::from_millis(pause_ms));
        replace_server(&mount);
        thread::sleep(Duration::from_millis(200));
        assert_eq!(facts(), before);
        assert_eq!(mount.read("dir/resting"), b"bytes");
    }
}

/// With several writers these calls wait for the store after their change, so the server can be killed in between.
#[test]
fn a_call_that_is_sent_again_takes_effect_once() {
    type Call = fn(&rig::Mount) -> std::io::Result<()>;
    let calls: [(Call, &[&str]); 3] = [
        (|mount| fs::create_dir(mount.join("dir")), &["a", "dir"]),
        (|mount| fs::rename(mount.join("a"), mount.join("b")), &["b"]),
        (|mount| std::os::unix::fs::symlink("a", mount.join("link")), &["a", "link"]),
    ];
    for (call, names) in calls {
        let rig = rig::new!();
        rig.bucket.put("out/a", "alpha");
        let (mount, gate) = (rig.mount("out", "rw,writers=many"), hold(&rig, |r: &Request| r.writes()));
        thread::scope(|scope| {
            let caller = scope.spawn(|| call(&mount));
            gate.wait_for(1);
            assert!(!caller.is_finished());
            replace_server(&mount);
            gate.open();
            caller.join().unwrap().unwrap();
        });
        mount.sync().ok();
        assert_eq!(mount.list(""), names);
    }
}

#[test]
fn a_call_that_waits_for_the_journal_is_not_repeated_and_not_lost() {
    let (rig, drive) = (rig::new!(), rig::Freezer::new());
    rig.bucket.put_many([("out/a", "alpha"), ("out/b", "beta")]);
    let mount = rig.mount("out", &format!("rw,spool_dir={}/spool", drive.path().display()));
    mount.write("room", "");
    mount.sync().ok();
    let id = inode(mount.join("a"));
    drive.freeze();
    thread::scope(|scope| {
        let caller = scope.spawn(|| fs::rename(mount.join("a"), mount.join("c")));
        rig::wait_until("it is booked", || mount.status()["mounts"][0]["uploads"]["files"] != 0);
        let killer = scope.spawn(|| mount.kill_server());
        thread::sleep(Duration::from_millis(300));
        drive.thaw();
        killer.join().unwrap();
        caller.join().unwrap().unwrap();
    });
    assert_eq!(inode(mount.join("c")), id);
    mount.unmount();
    assert_eq!(rig.bucket.files("out").into_keys().collect::<Vec<_>>(), ["b", "c", "room"]);
}

#[test]
fn an_upload_is_taken_up_again_and_its_marker_still_waits() {
    let (rig, bytes) = (rig::new!(), rig::data(3, 40 * MIB));
    let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, |r: &Request| r.body_bytes() > MIB));
    mount.write("checkpoint-1/model.bin", &bytes);
    gate.wait_for(1);
    replace_server(&mount);
    mount.write("checkpoint-1/trainer_state.json", "{}");
    let sync = rig::Process::spawn(rig.command(["sync", &mount.arg("")]));
    thread::sleep(Duration::from_millis(1500));
    replace_server(&mount);
    assert!(sync.is_running() && !rig.bucket.exists("out/checkpoint-1/trainer_state.json"));
    gate.open();
    sync.wait().ok();
    assert!(rig.bucket.files("out") == rig::files_under(mount.path()));
    mount.unmount();
    assert!(rig.bucket.open_uploads().is_empty());
    assert_eq!(rig.bucket.list("out/.warmfs/owed/"), [""; 0]);
}

#[test]
fn a_checkpoint_that_is_being_overwritten_stays_whole_in_the_store() {
    let rig = rig::new!();
    let names = ["checkpoint-1/a.bin", "checkpoint-1/b.bin", "checkpoint-1/trainer_state.json"];
    rig.bucket.put_many(names.map(|name| (format!("out/{name}"), "old")));
    let mount = rig.mount("out", "rw");
    let is_all =
        |text: &str| rig.bucket.files("out") == names.map(|name| (name.to_owned(), text.into())).into();
    mount.write(names[0], "new");
    let mut open = File::create(mount.join(names[1])).unwrap();
    replace_server(&mount);
    thread::sleep(Duration::from_secs(3));
    assert!(is_all("old"));
    open.write_all(b"new").unwrap();
    drop(open);
    mount.write(names[2], "new");
    mount.sync().ok();
    assert!(is_all("new"));
}

#[test]
fn a_save_goes_on_while_the_store_is_away() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    mount.write("one", "1");
    rig.proxy.set_down(true);
    replace_server(&mount);
    mount.write("two", "2");
    assert_eq!(mount.read("one"), b"1");
    rig.proxy.set_down(false);
    rig::wait_until("they are stored", || rig.bucket.files("out").len() == 2);
}

#[test]
fn a_file_stays_though_the_last_listing_is_from_before_its_upload() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,metadata_ttl=1h");
    assert!(mount.list("").is_empty());
    mount.write("a", "alpha");
    mount.sync().ok();
    replace_server(&mount);
    assert_eq!(mount.list(""), ["a"]);
    assert!(rig.proxy.requests(Kind::Get).iter().all(|request| request.key != "out/a"));
}

#[test]
fn the_spool_stays_locked_between_two_servers_and_is_free_once_the_keeper_is_killed() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, |r: &Request| r.key == "out/a"));
    mount.write("a", "alpha");
    gate.wait_for(1);
    // The keeper alone.
    let keeper = nix::unistd::Pid::from_raw(mount.daemon.pid().cast_signed());
    nix::sys::signal::kill(keeper, rig::Signal::SIGSTOP).unwrap();
    mount.kill_server();
    assert_eq!(rig.warmfs_with(["recover", "--json"], "").json()["in_use"], 1);
    mount.daemon.signal(rig::Signal::SIGCONT);
    assert_eq!(mount.read("a"), b"alpha");
    mount.kill();
    gate.open();
    rig.warmfs_with(["recover"], "").ok();
    assert_eq!(rig.bucket.get("out/a"), b"alpha");
}
