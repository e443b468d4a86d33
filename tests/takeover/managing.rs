//! `upgrade` and `set`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use rig::{Kind, MIB, Mount, Process, Request, Rig};

use crate::{hold, replace_server};

fn serving_binary(mount: &Mount) -> PathBuf {
    fs::read_link(format!("/proc/{}/exe", mount.daemon.server_pid().unwrap())).unwrap()
}

/// By another process: one that this process had open for writing could be inherited by a child, and not run.
fn copy_of_binary(rig: &Rig) -> PathBuf {
    let mut copy = rig.program("cp");
    copy.arg(rig.binary()).arg(rig.path("warmfs-new"));
    rig::run(copy).ok();
    rig.path("warmfs-new")
}

fn upgrade(rig: &Rig, binary: &PathBuf, mount: &Mount) -> rig::Output {
    let mut command = rig.program(binary);
    command.args(["upgrade", &mount.arg("")]);
    rig::run(command)
}

#[test]
fn an_upgrade_hands_open_files_to_the_new_binary_which_may_then_be_deleted() {
    let rig = rig::new!();
    let (mount, new) = (rig.mount("out", "rw"), copy_of_binary(&rig));
    let mut file = File::create(mount.join("a")).unwrap();
    file.write_all(b"old,").unwrap();
    upgrade(&rig, &new, &mount).ok();
    assert_eq!(serving_binary(&mount), new);
    let status = mount.status();
    assert_eq!([&status["upgrades_total"], &status["restarts_total"]], [1, 0]);
    fs::remove_file(&new).unwrap();
    replace_server(&mount);
    assert!(serving_binary(&mount).to_str().unwrap().starts_with(new.to_str().unwrap()));
    file.write_all(b"new").unwrap();
    drop(file);
    mount.unmount();
    assert_eq!(rig.bucket.get("out/a"), b"old,new");
}

/// Sends the call as a binary at `program` would.
fn upgrade_to(mount: &Mount, program: &std::path::Path) -> String {
    use std::io::{BufRead, BufReader};
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::fs::MetadataExt;
    let (device, found) = (fs::metadata(mount.path()).unwrap().dev(), fs::metadata(program).unwrap());
    let name = format!("warmfs/device/{}:{}", libc::major(device), libc::minor(device));
    let args = serde_json::json!({"number": found.ino(), "program": program.as_os_str(), "identity": [found.dev(), found.ino()]});
    rig::wait_for("an answer", || {
        let address = std::os::unix::net::SocketAddr::from_abstract_name(&name).unwrap();
        let mut socket = std::os::unix::net::UnixStream::connect_addr(&address).unwrap();
        writeln!(socket, "{}", serde_json::json!({"call": "upgrade", "args": args})).ok()?;
        BufReader::new(socket).lines().nth(1)?.ok()
    })
}

/// A program that says `word` to its keeper, and ends when that has said `Go`.
fn pretender(rig: &Rig, name: &str, word: &str) -> PathBuf {
    let source = format!(
        "use std::io::*; use std::os::fd::FromRawFd;
        fn main() {{
            let mut socket = unsafe {{ std::fs::File::from_raw_fd(0) }};
            writeln!(socket, \"[false,{{}}]\", {word:?}).unwrap();
            BufReader::new(socket).lines().find(|line| line.as_ref().map_or(true, |it| it.contains(\"\\\"Go\\\"\")));
            std::process::exit(3)
        }}"
    );
    rig::write_file(rig.path("pretender.rs"), source);
    let mut rustc = std::process::Command::new(std::path::Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.arg(rig.path("pretender.rs")).arg("-o").arg(rig.path(name));
    rig::run(rustc).ok();
    rig.path(name)
}

#[test]
fn the_old_binary_carries_on_if_the_new_one_cannot() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let (mut file, server) = (File::create(mount.join("a")).unwrap(), mount.daemon.server_pid());
    let refuses = pretender(&rig, "refuses", r#"{"Done":{"error":"it takes over only version 9"}}"#);
    for (program, cause) in [("/bin/false".into(), "exited with code 1"), (refuses, "only version 9")] {
        let answer = upgrade_to(&mount, &program);
        assert!(answer.contains("the old binary carries on") && answer.contains(cause), "{answer}");
        assert_eq!(mount.daemon.server_pid(), server);
    }
    let answer = upgrade_to(&mount, &pretender(&rig, "dies", r#"{"Fit":1}"#));
    assert!(answer.contains("the old binary carries on: it exited with code 3"), "{answer}");
    assert_eq!(serving_binary(&mount), rig.binary().canonicalize().unwrap());
    file.write_all(b"alpha").unwrap();
    drop(file);
    mount.unmount();
    assert_eq!(rig.bucket.get("out/a"), b"alpha");
}

#[test]
fn set_refuses_by_name_and_changes_nothing() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "alpha");
    let mount = rig.mount("data", "cache_size=1G");
    let set = |options| rig.warmfs(["set", &mount.arg(""), "-o", options]);
    set("cache_size=2G,rw,block_size=2M").fails(2, "rw, block_size can't change while mounted");
    set("cache_size=much").fails(2, "cache_size");
    set("cache_sise=2G").fails(2, "cache_size");
    set("").fails(2, "name the options");
    set("cache_size=2G,cache_low=95%").fails(1, "above cache_high");
    assert_eq!(mount.status()["cache"]["drives"][0]["limit_bytes"], 1 << 30);
}

#[test]
fn the_cache_the_spool_and_the_log_level_change_and_stay_changed() {
    let rig = rig::new!();
    rig.bucket.put_many((0..8).map(|n| (format!("out/{n}"), rig::data(n, 4 * MIB))));
    let mount = rig.mount("out", "rw,cache_size=1G");
    rig::files_under(mount.path());
    let server = mount.daemon.server_pid();
    rig.warmfs(["set", &mount.arg(""), "-o", "cache_size=16M,spool_size=5M", "-o", "log_level=info"]).ok();
    assert_eq!(mount.daemon.server_pid(), server);
    rig::wait_until("it shrinks", || {
        mount.status()["cache"]["drives"][0]["bytes"].as_u64() <= Some(16 << 20)
    });
    for _ in 0..2 {
        let status = mount.status();
        assert_eq!(status["cache"]["drives"][0]["limit_bytes"], 16 << 20);
        assert_eq!(status["mounts"][0]["uploads"]["spool_capacity_bytes"], 5 << 20);
        replace_server(&mount);
    }
    mount.unmount();
    assert!(mount.daemon.log().contains("INFO closed"), "{}", mount.daemon.log());
}

#[test]
fn limits_on_the_link_change_for_transfers_that_are_under_way() {
    let (rig, bytes) = (rig::new!(), rig::data(1, 8 * MIB));
    rig.bucket.put_many((0..40).map(|n| (format!("out/small/{n}"), "x")).chain([("out/tiny".into(), "")]));
    rig.bucket.put("out/large", &bytes);
    let mount = rig.mount("out", "rw,prefetch=off,read_limit=10K,upload_limit=10K");
    let set = |options| rig.warmfs(["set", &mount.arg(""), "-o", options]).ok();
    mount.write("new", &bytes);
    let commands = [["prefetch", &mount.arg("large")], ["sync", &mount.arg("")]]
        .map(|it| Process::spawn(rig.command(it)));
    rig::wait_until("both have begun", || rig.proxy.count(Kind::Get) > 0 && rig.proxy.bytes_up() > 10_000);
    set("read_limit=none,upload_limit=none,max_requests=3");
    commands.iter().for_each(|command| drop(command.wait().ok()));

    let gate = hold(&rig, |r: &Request| r.kind == Kind::Get);
    rig.proxy.reset();
    let prefetch = Process::spawn(rig.command(["prefetch", &mount.arg("small")]));
    gate.wait_for(3);
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(rig.proxy.count(Kind::Get), 3);
    set("max_requests=20");
    gate.wait_for(19);
    gate.open();
    prefetch.wait().ok();
}
