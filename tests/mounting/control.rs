//! How commands find their daemon, and what they ask of it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use nix::mount::MsFlags;
use nix::sys::stat::{major, minor};
use rig::{Signal, is_mounted};
use serde_json::{Value, json};

use crate::{arg, hold_upload, with_data};

#[test]
fn any_spelling_of_a_path_finds_the_daemon_with_no_environment() {
    let rig = rig::new!();
    rig.bucket.put("data/dir/a", "alpha");
    let mount = rig.mount("data", "");
    std::os::unix::fs::symlink(mount.join("dir"), rig.path("link")).unwrap();
    let paths = [".", "a", "../dir/", "no/such/file", "../../link/a", &mount.arg("")].map(String::from);
    for path in paths {
        let mut status = rig.command(["status", &path, "--json"]);
        status.env_clear().current_dir(mount.join("dir"));
        assert_eq!(rig::run(status).ok().json()["pid"], mount.daemon.pid(), "{path}");
    }
    for command in ["status", "sync", "refresh", "unmount"] {
        rig.warmfs([command, arg(&rig.path(""))]).fails(1, "not in a warmfs mount");
    }
    rig.warmfs(["unmount", &mount.arg("dir")]).fails(1, "not a mount point");
}

#[test]
fn a_frozen_daemon_does_not_freeze_commands() {
    let rig = with_data();
    let mount = rig.mount("data", "");
    let watch = rig::Process::spawn(rig.command(["status", "--watch", &mount.arg("")]));
    std::thread::sleep(std::time::Duration::from_millis(500));
    mount.daemon.signal(Signal::SIGSTOP);
    rig.warmfs(["sync", &mount.arg("never/looked/up")]).fails(1, "does not answer");
    watch.wait().fails(1, "does not answer");
    mount.daemon.signal(Signal::SIGCONT);
    mount.unmount();
}

#[test]
fn sync_waits_only_for_its_path_also_through_a_bind_mount() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold_upload(&rig, "out/slow/model"));
    mount.write("slow/model", "weights");
    mount.write("quick/model", "weights");
    rig.warmfs(["sync", &mount.arg("quick")]).ok();
    assert!(rig.bucket.exists("out/quick/model"));

    let view = rig.mount_point();
    nix::mount::mount(Some(&mount.join("slow")), &view, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .unwrap();
    rig.warmfs(["sync", arg(&view), "--timeout", "200ms"]).fails(1, "timed out").fails(1, "slow/model");
    gate.wait_for(1);
    gate.open();
    rig.warmfs(["unmount", arg(&view)]).ok();
    assert!(rig.bucket.exists("out/slow/model") && !is_mounted(&view));
    assert_eq!(mount.read("slow/model"), b"weights");
}

#[test]
fn refresh_shows_what_the_store_holds_now() {
    let rig = with_data();
    rig.bucket.put("data/gone", "old");
    let mount = rig.mount("data", "");
    assert_eq!(mount.list(""), ["a", "gone"]);
    assert_eq!(mount.read("a"), b"alpha");
    assert!(!mount.join("new").exists());
    rig.bucket.put_many([("data/a", "another alpha"), ("data/new", "new")]);
    rig.bucket.delete("data/gone");
    assert_eq!(mount.list(""), ["a", "gone"]);

    assert_eq!(rig.warmfs(["refresh", &mount.arg(""), "--json"]).ok().json()["refreshed"], true);
    assert_eq!((mount.read("a"), mount.read("new")), (b"another alpha".into(), b"new".into()));
    assert!(!mount.join("gone").exists());
    assert_eq!(mount.list(""), ["a", "new"]);
}

/// What a later version of the command may send.
#[test]
fn unknown_fields_are_passed_over_and_unknown_calls_named() {
    let rig = with_data();
    let mount = rig.mount("data", "");
    let device = fs::metadata(mount.path()).unwrap().dev();
    let name = format!("@warmfs/device/{}:{}", major(device), minor(device));
    // The name has a suffix if the device's last daemon still held it.
    let own_sockets: Vec<_> = fs::read_dir(format!("/proc/{}/fd", mount.daemon.pid()))
        .unwrap()
        .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok())
        .collect();
    let name = rig::wait_for("the daemon's socket", || {
        fs::read_to_string("/proc/net/unix").unwrap().lines().find_map(|line| {
            let [.., inode, path] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            let is_own = own_sockets.contains(&format!("socket:[{inode}]").into());
            (is_own && path.starts_with(&name)).then(|| path[1..].to_owned())
        })
    });
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    let mut lines = BufReader::new(&socket).lines();
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    assert_eq!(next()["done"]["protocol"], 1);
    let mut ask = |request: Value| {
        writeln!(&socket, "{request}").unwrap();
        next()
    };

    assert!(ask(json!({"call": "defragment", "args": {}}))["error"].as_str().unwrap().contains("defragment"));
    let stray = ask(json!({"call": "refresh", "args": {"places": [{"mount": 7, "path": ""}]}}));
    assert!(stray["error"].as_str().unwrap().contains("no such mount"));
    let status = ask(json!({"call": "status", "args": {"depth": 2}, "trace": true}));
    assert_eq!(status["done"]["pid"], mount.daemon.pid());
    assert!(ask(json!("status"))["error"].as_str().unwrap().contains("malformed"));
    mount.unmount();
}
