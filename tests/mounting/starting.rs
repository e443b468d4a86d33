//! `warmfs mount`: a usable tree, or a cause and nothing left behind.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use rig::{Action, Gate, Kind, Process, Rig, Signal, is_mounted, wait_until};

use crate::{arg, has_exited, with_data};

/// Fails the same way in the background and in the foreground.
#[track_caller]
fn assert_refused(rig: &Rig, source: &str, options: &str, code: i32, cause: &str) {
    let point = rig.mount_point();
    rig.warmfs_with(["mount", source, arg(&point)], options).fails(code, cause);
    assert!(!is_mounted(&point));
    rig.refused_mount(source, options).fails(code, cause);
}

#[test]
fn a_wrong_source_is_named() {
    let rig = with_data();
    assert_refused(&rig, "s3://no-such-bucket/data", "", 1, "no-such-bucket");
    assert_refused(&rig, &rig.url("dta"), "", 1, "dta");
    assert_refused(&rig, "http://bucket/data", "", 2, "s3://");
    assert_refused(&rig, "missing.toml", "", 2, "missing.toml");
}

#[test]
fn a_wrong_key_is_named_and_not_shown() {
    let rig = with_data();
    rig.set_env("AWS_SECRET_ACCESS_KEY", "not-the-secret-key");
    let output = rig.refused_mount(&rig.url("data"), "log_level=trace").fails(1, "Signature");
    assert!(!output.stderr.contains("not-the-secret-key"), "{output}");
}

#[test]
fn a_wrong_endpoint_is_named() {
    let rig = with_data();
    let (address, point) = (format!("127.0.0.1:{}", rig::free_port()), rig.mount_point());
    let options = format!("endpoint=http://{address}");
    rig.warmfs_with(["mount", &rig.url("data"), arg(&point)], &options).fails(1, &address);
    assert!(!is_mounted(&point));
}

#[test]
fn a_store_that_is_slow_to_answer_at_first_is_mounted() {
    let rig = with_data();
    let delay = rig.proxy.first(1, |_| true, rig::Action::Delay(std::time::Duration::from_secs(4)));
    assert_eq!(rig.mount("data", "").read("a"), b"alpha");
    assert_eq!(delay.fired(), 1);
}

#[test]
fn a_wrong_option_is_named() {
    let rig = with_data();
    assert_refused(&rig, &rig.url("data"), "cache_sise=1G", 2, "cache_size");
    assert_refused(&rig, &rig.url("data"), "log_file=/no/such/dir/log", 1, "/no/such/dir/log");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    assert_refused(&rig, &rig.url("data"), &format!("metrics={address}"), 1, &address);
    rig.warmfs(["mount", &rig.url("data")]).fails(2, "MOUNTPOINT");
    rig.warmfs(["mount", "--dir", "a=s3://b/p", "s3://b/p", "/mnt"]).fails(2, "only MOUNTPOINT");
    assert_eq!(rig.proxy.total(), 0);
}

#[test]
fn a_wrong_mount_point_is_named() {
    let rig = with_data();
    fs::write(rig.path("file"), "").unwrap();
    rig.dir("cache");
    for (point, cause) in [
        ("missing", "missing does not exist"),
        ("file", "file is not a directory"),
        ("cache", "cache_dir"),
        ("/dev/fd/77", "not an open descriptor"),
    ] {
        rig.warmfs_with(["mount", &rig.url("data"), point], "").fails(1, cause);
    }
    assert!(!rig.path("missing").exists() && !is_mounted(rig.path("")));
}

#[test]
fn one_bad_dir_leaves_nothing_mounted_or_made() {
    let rig = with_data();
    let point = rig.mount_point();
    let (good, bad) = (format!("good={}", rig.url("data")), format!("bad={}", rig.url("typo")));
    rig.warmfs_with(["mount", "--dir", &good, "--dir", &bad, arg(&point)], "").fails(1, "typo");
    assert!(!is_mounted(&point));
    assert_eq!(fs::read_dir(&point).unwrap().count(), 0);
}

#[test]
fn a_background_daemon_keeps_nothing_of_its_caller() {
    let rig = with_data();
    let point = rig.dir("a mount");
    let options = rig.options(&format!(
        "log_file=log,log_level=info,shared_cache=valkey://:hunter2@127.0.0.1:{}",
        rig::free_port()
    ));
    // `cat` ends only when every copy of the pipe is closed.
    let script = r#"ulimit -Sn 256; "$@" 2>&1 7>&1 | cat"#;
    let mut shell = rig.program("sh");
    shell.args(["-c", script, "sh"]).arg(rig.binary());
    shell.args(["mount", &rig.url("data"), "a mount", "--json", "-o", &options]);
    let mounted = rig::run(shell).ok().json();

    assert_eq!(fs::read(point.join("a")).unwrap(), b"alpha");
    assert_eq!(mounted["mount_point"], arg(&point));
    let pid = mounted["pid"].as_u64().unwrap();
    assert_eq!(fs::read_link(format!("/proc/{pid}/cwd")).unwrap(), Path::new("/"));
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
    let files: Vec<_> =
        limits.lines().find(|line| line.contains("open files")).unwrap().split_whitespace().collect();
    assert_eq!(files[3], files[4]);

    let status = rig.warmfs(["status", arg(&point), "--json"]).ok().stdout;
    let public = [format!("/proc/{pid}/cmdline").into(), "/proc/self/mountinfo".into(), rig.path("log")];
    let public = public.map(|path| fs::read_to_string(path).unwrap());
    assert!(public[2].contains("mounted s3://"), "{}", public[2]);
    assert!(!public.concat().contains("hunter2") && !status.contains("hunter2"));

    rig.warmfs(["unmount", arg(&point)]).ok();
    assert!(has_exited(pid) && !is_mounted(&point));
}

#[test]
fn a_live_mount_is_not_mounted_over() {
    let rig = with_data();
    let mount = rig.mount("data", "");
    rig.warmfs_with(["mount", &rig.url("data"), &mount.arg("")], "").fails(1, "already mounted");
    assert_eq!(mount.read("a"), b"alpha");
    mount.unmount();
    assert!(!is_mounted(mount.path()));
}

#[test]
fn prefetch_all_returns_when_everything_is_resident() {
    let rig = with_data();
    let (point, gate) = (rig.mount_point(), Gate::closed());
    rig.proxy.on(|r| r.kind == Kind::Get && r.key == "data/a", Action::Hold(gate.clone()));
    let mounting = Process::spawn(rig.command_with(["mount", &rig.url("data"), arg(&point)], "prefetch=all"));
    gate.wait_for(1);
    assert!(mounting.is_running());
    gate.open();
    mounting.wait().ok();
    rig.proxy.reset();
    assert_eq!(fs::read(point.join("a")).unwrap(), b"alpha");
    assert_eq!(rig.proxy.count(Kind::Get), 0);
}

#[test]
fn prefetch_all_that_cannot_fit_fails_the_mount() {
    let rig = rig::new!();
    rig.bucket.put("data/large", rig::data(1, 24 * rig::MIB));
    let point = rig.mount_point();
    let options = "prefetch=all,cache_size=16M,ram_cache=16M";
    rig.warmfs_with(["mount", &rig.url("data"), arg(&point)], options).fails(1, "prefetch=all");
    assert!(!is_mounted(&point));
}

#[test]
fn an_interrupted_mount_command_takes_its_daemon_along() {
    let rig = with_data();
    let (point, gate) = (rig.mount_point(), Gate::closed());
    rig.proxy.on(|r| r.kind == Kind::Get && r.key == "data/a", Action::Hold(gate.clone()));
    let mounting = Process::spawn(rig.command_with(["mount", &rig.url("data"), arg(&point)], "prefetch=all"));
    gate.wait_for(1);
    let pid = rig.warmfs(["status", arg(&point), "--json"]).json()["pid"].as_u64().unwrap();
    mounting.signal(Signal::SIGINT);
    wait_until("the daemon exits", || has_exited(pid));
    assert!(!is_mounted(&point));
}
