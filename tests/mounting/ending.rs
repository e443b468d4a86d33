//! Every way a mount ends delivers its files, or keeps and names them.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixDatagram;

use nix::mount::umount;
use rig::{Kind, Process, Reply, Signal, is_mounted, wait_until};

use crate::{arg, hold_upload, with_data};

#[test]
fn unmount_returns_once_the_object_exists_and_the_daemon_is_gone() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/model"));
    mount.write("model", "weights");
    let unmounting = Process::spawn(rig.command(["unmount", &mount.arg(""), "--json"]));
    gate.wait_for(1);
    assert!(unmounting.is_running() && is_mounted(mount.path()));
    gate.open();
    assert_eq!(unmounting.wait().ok().json()["unmounted"], true);
    assert!(!mount.daemon.is_running() && !is_mounted(mount.path()));
    assert_eq!(rig.bucket.get("out/model"), b"weights");
    mount.daemon.wait().ok();
    rig.warmfs(["unmount", &mount.arg("")]).fails(1, "not in a warmfs mount");
}

#[test]
fn signals_unmount_and_drain() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let rig = rig::new!();
        let (mount, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/model"));
        mount.write("model", "weights");
        mount.daemon.signal(Signal::SIGIO);
        mount.daemon.signal(signal);
        wait_until("the mount goes", || !is_mounted(mount.path()));
        gate.wait_for(1);
        mount.daemon.signal(signal);
        assert_eq!(mount.status()["mounts"][0]["mounted"], false);
        gate.open();
        mount.daemon.wait().ok();
        assert_eq!(rig.bucket.get("out/model"), b"weights");
    }
}

#[test]
fn after_plain_umount_the_daemon_drains_and_still_answers() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/dir/model"));
    mount.write("dir/model", "weights");
    wait_until("umount", || umount(mount.path()).is_ok());
    gate.wait_for(1);
    rig.warmfs(["sync", &mount.arg("dir"), "--timeout", "200ms"]).fails(1, "dir/model");
    gate.open();
    mount.daemon.wait().ok();
    assert_eq!(rig.bucket.get("out/dir/model"), b"weights");
}

#[test]
fn a_new_mount_can_start_while_the_last_one_drains() {
    let rig = with_data();
    let (old, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/model"));
    old.write("model", "weights");
    wait_until("umount", || umount(old.path()).is_ok());
    gate.wait_for(1);
    let new = rig.mount_at(old.path(), [rig.url("data")], "");
    assert_eq!(new.status()["pid"], new.daemon.pid());
    gate.open();
    old.daemon.wait().ok();
    assert_eq!(new.read("a"), b"alpha");
    new.unmount();
}

#[test]
fn the_last_daemon_may_exit_while_the_next_one_starts() {
    let rig = with_data();
    let (root, dirs) = (rig.mount_point(), [format!("--dir=out={},rw", rig.url("out"))]);
    let (old, upload) = (rig.mount_at(&root, &dirs, ""), hold_upload(&rig, "out/model"));
    old.write("out/model", "weights");
    wait_until("umount", || umount(&root.join("out")).is_ok());
    upload.wait_for(1);
    let listing = rig::Gate::closed();
    rig.proxy.first(1, |request| request.kind == rig::Kind::List, rig::Action::Hold(listing.clone()));
    std::thread::scope(|scope| {
        let starting = scope.spawn(|| rig.mount_at(&root, &dirs, ""));
        listing.wait_for(1);
        upload.open();
        old.daemon.wait().ok();
        listing.open();
        assert_eq!(starting.join().unwrap().read("out/model"), b"weights");
    });
}

#[test]
fn a_busy_mount_stays_for_unmount_and_goes_lazily_for_sigterm() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let mut file = File::create(mount.join("model")).unwrap();
    rig.warmfs(["unmount", &mount.arg("")]).fails(1, "busy");
    assert!(is_mounted(mount.path()));

    mount.daemon.signal(Signal::SIGTERM);
    wait_until("the mount goes", || !is_mounted(mount.path()));
    file.write_all(b"written afterwards").unwrap();
    drop(file);
    mount.daemon.wait().ok();
    assert_eq!(rig.bucket.get("out/model"), b"written afterwards");
}

#[test]
fn a_reader_cannot_keep_a_terminated_daemon_alive() {
    let rig = with_data();
    let mount = rig.mount("data", "");
    let _reader = File::open(mount.join("a")).unwrap();
    mount.terminate().ok();
    assert!(!is_mounted(mount.path()));
}

#[test]
fn a_refused_upload_fails_sync_and_unmount_and_is_recovered() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,timeout=2s");
    let refusal =
        rig.proxy.on(|r| r.kind == Kind::Put && r.key == "out/model", Reply::error(403, "AccessDenied"));
    mount.write("model", "weights");
    mount.write("other", "fine");
    assert_eq!(rig.warmfs(["sync", &mount.arg(""), "--json"]).fails(1, "model").json()["synced"], false);
    rig.warmfs(["unmount", &mount.arg("")]).fails(1, "model").fails(1, "warmfs recover");
    assert!(!mount.daemon.is_running() && !is_mounted(mount.path()));
    assert_eq!(mount.daemon.wait().code, Some(1));
    assert_eq!(rig.bucket.get("out/other"), b"fine");
    assert_eq!(rig.warmfs_with(["recover"], "timeout=2s").code, Some(1));

    assert!(refusal.fired() > 0);
    refusal.remove();
    rig.warmfs_with(["recover", "--json"], "").ok().json();
    assert_eq!(rig.bucket.get("out/model"), b"weights");
}

#[test]
fn unmount_gives_up_at_its_timeout() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/model"));
    mount.write("model", "weights");
    gate.wait_for(1);
    rig.warmfs(["sync", &mount.arg(""), "--timeout", "soon"]).fails(2, "soon");
    rig.warmfs(["unmount", &mount.arg(""), "--timeout", "300ms"])
        .fails(1, "model")
        .fails(1, "warmfs recover");
    assert!(!mount.daemon.is_running() && !is_mounted(mount.path()));
    gate.open();
    rig.warmfs_with(["recover"], "").ok();
    assert_eq!(rig.bucket.get("out/model"), b"weights");
}

#[test]
fn mounting_again_clears_a_dead_mount_and_replays_its_spool() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/model"));
    mount.write("model", "weights");
    gate.wait_for(1);
    let _reader = File::open(mount.join("model")).unwrap();
    mount.kill();
    mount.sync().fails(1, "has died");
    gate.open();

    let mount = mount.remount();
    assert!(mount.daemon.log().contains("cleared a dead mount"));
    mount.unmount();
    assert_eq!(rig.bucket.get("out/model"), b"weights");
    assert!(!is_mounted(mount.path()));
}

#[test]
fn unmount_clears_a_dead_mount_and_fails_if_it_owes_files() {
    let rig = with_data();
    for (prefix, options) in [("data", "ro"), ("idle", "rw")] {
        let mount = rig.mount(prefix, options);
        mount.kill();
        rig.warmfs(["unmount", &mount.arg("")]).ok();
        assert!(!is_mounted(mount.path()));
    }

    // A name that only begins like our own directory's is the user's.
    let (mount, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/.warmfs-model"));
    mount.write(".warmfs-model", "weights");
    gate.wait_for(1);
    mount.kill();
    let next_step = format!("warmfs recover -o spool_dir={}", arg(&rig.spool_dir()));
    rig.warmfs(["unmount", &mount.arg("")]).fails(1, ".warmfs-model").fails(1, &next_step);
    assert!(!is_mounted(mount.path()));
}

#[test]
fn systemd_hears_of_readiness_and_of_the_drain() {
    let rig = rig::new!();
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    systemd.set_read_timeout(Some(rig::PATIENCE)).unwrap();
    let hear = |wanted: &str| {
        let mut message = [0; 256];
        while {
            let len = systemd.recv(&mut message).unwrap();
            !String::from_utf8_lossy(&message[..len]).contains(wanted)
        } {}
    };
    rig.set_env("NOTIFY_SOCKET", rig.path("notify"));
    let (point, gate) = (rig.mount_point(), hold_upload(&rig, "out/model"));
    let daemon =
        Process::spawn(rig.command_with(["mount", "--foreground", &rig.url("out"), arg(&point)], "rw"));
    hear("READY=1");
    rig::write_file(point.join("model"), "weights");
    daemon.signal(Signal::SIGTERM);
    hear("STOPPING=1");
    hear("EXTEND_TIMEOUT_USEC=");
    hear("EXTEND_TIMEOUT_USEC=");
    gate.open();
    daemon.wait().ok();
    assert_eq!(rig.bucket.get("out/model"), b"weights");
}
